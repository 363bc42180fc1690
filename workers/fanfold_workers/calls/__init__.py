"""`source.map(fn)`: a stage of calls before the batch. docs/architecture.md explains it."""

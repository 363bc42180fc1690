"""The data that every role shares: jobs, stored rows, states, limits and errors. No I/O."""

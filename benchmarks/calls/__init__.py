"""A paid call for every row, to a local service whose limit the job is not told."""

"""What every process runs on: its lease, its consumer threads and its loops."""

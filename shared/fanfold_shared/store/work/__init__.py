"""Runs and shards, from the claim to the run's end."""

"""Runs roles in a process: embedded, supervised, with signals and a health check."""

"""Dry runs: the engine's own attempts over a sample of the source, each of them rolled back.

Read `whole.py`, and then `sampling.py` and `rollback.py`.
"""

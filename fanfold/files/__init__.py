"""Reads CSV, Excel and Parquet files, for reconciliations and as a job's source.

Only `kinds` is imported with Fanfold. DuckDB is loaded when a file is first read.
"""

"""`format: parquet`, which DuckDB reads and writes.

DuckDB is given only descriptors that the task has opened, so it follows no link, expands no glob,
and stays within the task's confinement.
"""

"""Records as typed columns of JSON, which is how they get into DuckDB."""

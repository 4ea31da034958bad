"""Room for what grows with the number of files, so that memory does not."""

import sqlite3


def scratch_tables(*tables: str) -> sqlite3.Connection:
    """A database that spills from 2 MB of memory into a temporary file, which has no name."""
    database = sqlite3.connect("", check_same_thread=False)
    database.execute("PRAGMA journal_mode = OFF")
    for table in tables:
        database.execute(f"CREATE TABLE {table}")
    return database

"""Connections to DuckDB, and calls to them that can be cancelled."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import duckdb

from streamgrid.records.columns.types import literal

T = TypeVar("T")
Connection = duckdb.DuckDBPyConnection

_INTERRUPT_EVERY = 0.02


def connect(timezone: str = "UTC") -> Connection:
    """A database in memory that uses one thread, loads nothing and never spills to disk."""
    connection = duckdb.connect(
        config={
            "threads": 1,
            "temp_directory": "",
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_community_extensions": False,
            "allow_persistent_secrets": False,
            "enable_external_file_cache": False,
            "python_enable_replacements": False,
        }
    )
    connection.execute(
        f"SET GLOBAL TimeZone = {literal(timezone)}; SET GLOBAL Calendar = 'gregorian';"
        "SET enable_progress_bar = false"
    )
    return connection


def sandbox(memory: int, timezone: str = "UTC") -> Connection:
    """A database for a user's query, which reaches nothing outside and keeps its settings."""
    connection = connect(timezone)
    connection.execute(
        f"SET memory_limit = '{memory:d}B'; SET enable_external_access = false;"
        "SET disabled_filesystems = 'LocalFileSystem'; SET lock_configuration = true"
    )
    return connection


async def interruptibly(connection: Connection, function: Callable[[], T]) -> T:
    """Calls `function` in a thread. If this is cancelled, it interrupts what that is running."""
    call = asyncio.ensure_future(asyncio.to_thread(function))
    try:
        return await asyncio.shield(call)
    finally:
        while not call.done():  # DuckDB forgets an interrupt that comes between two statements
            connection.interrupt()
            await asyncio.wait([call], timeout=_INTERRUPT_EVERY)
        if not call.cancelled():
            call.exception()


def gist(error: Exception) -> str:
    """The first line of an error, without DuckDB's name for its kind."""
    line = str(error).partition("\n")[0]
    return line.partition(" Error: ")[2] or line

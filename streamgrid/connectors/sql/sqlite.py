"""SQLite, whose transactions lock the whole file."""

import os
import sqlite3
import string
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from streamgrid.api import TaskError, TransientError
from streamgrid.connectors.sql.database import Column, Database
from streamgrid.connectors.sql.rows import Cell, Kind
from streamgrid.connectors.sql.target import Target
from streamgrid.errors import cause_of

_LOCK_TIMEOUT = 0.5
_PASSING = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_INTERRUPT,
)
_TYPES = {Kind.BOOLEAN: "INTEGER", Kind.INTEGER: "INTEGER", Kind.FLOAT: "REAL", Kind.BYTES: "BLOB"}
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_creating = threading.Lock()
"""To close any descriptor of a file drops all of this process's locks on it."""


class Sqlite(Database):
    BEGIN = ("BEGIN IMMEDIATE",)
    INSERT = "INSERT OR ABORT"
    MARK = "?"

    def __init__(self, path: str, target: Target) -> None:
        if target.schema:
            raise TaskError(
                "table: SQLite has no schemas; put double quotes around a name with a dot"
            )
        super().__init__(target, path)
        self._connection: sqlite3.Connection | None = None

    def interrupt(self) -> None:
        if connection := self._connection:
            with suppress(sqlite3.ProgrammingError):  # it has just been closed
                connection.interrupt()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    @contextmanager
    def _session(self, writer: str) -> Iterator[None]:
        try:
            self._connection = self._connection or self._connect()
            self._execute("PRAGMA synchronous = EXTRA")
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING:
                raise TransientError(f"cannot write to {self.name}: {error}") from None
            raise self.failure(error) from None
        except OSError as error:
            raise self.failure(cause_of(error)) from None
        finally:
            self._roll_back()

    def _connect(self) -> sqlite3.Connection:
        """A new file is private, and SQLite gives its journal the same mode."""
        path = Path(os.path.realpath(self.name))
        with _creating, suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
        if not path.is_file():
            raise self.failure("it is not a regular file")
        uri = f"{path.as_uri()}?mode=rw"
        return sqlite3.connect(uri, timeout=_LOCK_TIMEOUT, isolation_level=None, uri=True)

    @property
    def _in_transaction(self) -> bool:
        return bool(self._connection and self._connection.in_transaction)

    def _execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        assert self._connection
        self.active_at = time.monotonic()
        return self._connection.execute(statement, values).fetchall()

    def _begin_altering(self) -> None:
        self._begin()

    def _columns_of(self, table: str) -> dict[str, Column]:
        found = self._execute("SELECT name, type, dflt_value FROM pragma_table_info(?)", [table])
        return {
            self._fold(name): Column(name, type.upper(), default is not None)
            for name, type, default in found
        }

    def _fold(self, name: str) -> str:
        return name.translate(_LOWER)

    def _fault_in_name(self, name: str) -> str | None:
        return None if name and "\0" not in name else "a name cannot be empty or hold NUL"

    def _type_for(self, kind: Kind) -> str:
        return _TYPES.get(kind, "TEXT")

    def _add_column(self, statement: str) -> str | None:
        try:
            self._execute(statement)
        except sqlite3.OperationalError as error:
            if "too many columns" not in str(error):
                raise
            return "it has as many as SQLite allows"
        return None

    def _binder_for(self, column: Column) -> Callable[[Cell], Any]:
        is_text = any(word in column.type for word in ("TEXT", "CHAR", "CLOB"))

        def bind(cell: Cell) -> Any:
            if type(cell) is list:
                return float(cell[1]) if cell[0] == Kind.FLOAT and not is_text else cell[1]
            return repr(cell) if is_text and type(cell) is float else cell  # or it keeps 15 digits

        return bind

    def _insert(self, names: Sequence[str], values: list[list[Any]]) -> Iterator[tuple[int, str]]:
        statement = self._insertion(names)
        self._execute(f"EXPLAIN {statement}", values[0])  # an error in this is no row's fault
        for index, row in enumerate(values):
            try:
                self._execute(statement, row)
            except (sqlite3.IntegrityError, sqlite3.DataError) as error:
                yield index, str(error)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:  # as of a function in a check
                    raise
                yield index, str(error)

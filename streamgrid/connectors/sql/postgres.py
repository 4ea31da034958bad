"""PostgreSQL. Values go as text, which the server reads as the type of their column."""

import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus

from streamgrid.api import TransientError
from streamgrid.connectors.sql.database import Column, Database, Position
from streamgrid.connectors.sql.rows import Cell, Kind
from streamgrid.connectors.sql.target import Target

_MAX_NAME = 63
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
_ALTERING = int.from_bytes(b"strmgrid")
"""The advisory lock under which tables are created and altered."""
_PASSING = ("08", "25", "40", "53", "55P03", "57", "58")
"""The beginnings of the SQLSTATEs of a server that is going down, read-only, full or contended."""
_MISTAKES = ("0A", "3F", "42501", "42703", "42809", "42P01", "55")
"""Those of a right or a table that no row could satisfy. Any other is blamed on the row."""
_REFUSED_LOGIN = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|does not exist|permission denied"
    "|not permitted to log in|certificate|private key|not support SSL|channel binding|invalid "
)
"""libpq has no SQLSTATE for a login that fails."""
_COLUMNS = """
    SELECT attname, format_type(coalesce(nullif(typbasetype, 0), atttypid), NULL),
        atthasdef OR attidentity <> '' OR typdefault IS NOT NULL OR relkind NOT IN ('r', 'p'),
        relkind IN ('r', 'p') AND NOT (relrowsecurity OR relhasrules)
    FROM pg_attribute
    JOIN pg_type ON pg_type.oid = atttypid
    JOIN pg_class ON pg_class.oid = attrelid
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
"""
_SETTINGS = """
    SELECT set_config('application_name', $1, true), set_config('synchronous_commit',
        replace(current_setting('synchronous_commit'), 'off', 'on'), true)
"""
_EVICTION = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = $1 AND usename = session_user AND pid <> pg_backend_pid()
"""


class Postgres(Database):
    BEGIN = (
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET CONSTRAINTS ALL IMMEDIATE; "
        "SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '60s'; "
        "SET LOCAL TimeZone = 'UTC'",
    )
    INSERT = "INSERT"
    MARK = "$"

    def __init__(self, login: dict[str, str], target: Target) -> None:
        super().__init__(target, f"PostgreSQL at {login['host']}:{login.get('port', 5432)}")
        self._login = login
        self._connection: psycopg.Connection[Any] | None = None
        self._socket: socket.socket | None = None
        self._application = ""
        self._can_copy = False
        for name in filter(None, (target.schema, target.table)):
            if len(name.encode()) > _MAX_NAME:
                raise self.failure(f"a name has at most {_MAX_NAME} bytes")

    def interrupt(self) -> None:
        if own := self._socket:
            with suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for each in (self._connection, self._socket):
            if each is not None:
                each.close()
        self._connection = self._socket = None

    @contextmanager
    def _session(self, writer: str) -> Iterator[None]:
        self._application = f"streamgrid {writer}"
        if self._connection is None:
            self._connect()
        try:
            yield
        except psycopg.Error as error:
            if not _passes(error):
                raise self.failure(_explain(error)) from None
            self.close()
            raise TransientError(f"cannot write to {self.name}: {_explain(error)}") from None
        finally:
            self._roll_back()

    def _connect(self) -> None:
        try:
            self._connection = psycopg.connect(
                make_conninfo("", **self._login),
                autocommit=True,
                prepare_threshold=None,  # a pooler may give each transaction another session
                cursor_factory=psycopg.RawCursor,
            )
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0].rpartition(" failed: ")[2]
            cause = cause.removeprefix("FATAL:").strip()
            if _REFUSED_LOGIN.search(str(error)):
                raise self.failure(cause) from None
            raise TransientError(f"cannot reach {self.name}: {cause}") from None
        self._socket = socket.socket(fileno=os.dup(self._connection.fileno()))

    @property
    def _in_transaction(self) -> bool:
        connection = self._connection
        return bool(connection and connection.info.transaction_status != TransactionStatus.IDLE)

    def _cursor(self) -> psycopg.Cursor[Any]:
        assert self._connection
        self.active_at = time.monotonic()
        return self._connection.cursor()

    def _execute(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        with self._cursor() as cursor:
            cursor.execute(statement.encode(), values or None)
            return cursor.fetchall() if cursor.description else []

    def _begin(self) -> None:
        super()._begin()
        self._execute(_SETTINGS, [self._application])

    def _begin_altering(self) -> None:
        self._begin()
        self._execute(f"SELECT pg_advisory_xact_lock({_ALTERING})")

    def _lock_position(self, writer: str) -> Position:
        """An instance that froze or vanished in mid-transaction would keep the lock for long."""
        try:
            return super()._lock_position(writer)
        except psycopg.errors.LockNotAvailable:
            self._roll_back()
            with suppress(psycopg.errors.InsufficientPrivilege):
                self._execute(_EVICTION, [self._application])
            raise

    def _columns_of(self, table: str) -> dict[str, Column]:
        found = self._execute(_COLUMNS, [self.target.in_schema(table)])
        if found and table == self.target.table:
            self._can_copy = found[0][3] and not self.target.key
        return {each[0]: Column(*each[:3]) for each in found}

    def _fold(self, name: str) -> str:
        return name

    def _fault_in_name(self, name: str) -> str | None:
        if not 0 < len(name.encode()) <= _MAX_NAME or "\0" in name:
            return f"a name has 1 to {_MAX_NAME} bytes, and no NUL"
        return "PostgreSQL keeps that name for itself" if name in _SYSTEM_COLUMNS else None

    def _type_for(self, kind: Kind) -> str:
        return kind.value

    def _add_column(self, statement: str) -> str | None:
        try:
            with self._savepoint():
                self._execute(statement)
        except psycopg.errors.TooManyColumns as error:
            return _explain(error)
        return None

    def _binder_for(self, column: Column) -> Callable[[Cell], Any]:
        return _as_array if column.type.endswith("[]") else _BINDERS.get(column.type, _as_text)

    def _insert(
        self, names: Sequence[str], values: list[list[Any]], first: int = 0
    ) -> Iterator[tuple[int, str]]:
        """One row spoils a whole statement, so halves are tried until it is found."""
        try:
            with self._savepoint(), self._cursor() as cursor:
                if self._can_copy:
                    statement = f"COPY {self._table} ({', '.join(names)}) FROM STDIN"
                    with cursor.copy(statement.encode()) as copy:
                        for row in values:
                            copy.write_row(row)
                elif len(values) == 1:
                    cursor.execute(self._insertion(names).encode(), values[0])
                else:
                    cursor.executemany(self._insertion(names).encode(), values)
            return
        except psycopg.Error as error:
            if not self._is_fault_of_a_row(error):
                raise
            reason = _explain(error)
        if half := len(values) // 2:
            yield from self._insert(names, values[:half], first)
            yield from self._insert(names, values[half:], first + half)
        else:
            yield first, reason

    def _is_fault_of_a_row(self, error: psycopg.Error) -> bool:
        if error.diag.source_function == "ExecWithCheckOptions":  # a policy, and not a right
            return True
        lacks_index = self.target.key and isinstance(error, psycopg.errors.InvalidColumnReference)
        return not (lacks_index or _passes(error) or (error.sqlstate or "").startswith(_MISTAKES))

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        self._execute("SAVEPOINT attempt")
        try:
            yield
        except psycopg.Error as error:
            if not _passes(error):
                self._execute("ROLLBACK TO attempt; RELEASE attempt")
            raise
        self._execute("RELEASE attempt")


def _passes(error: psycopg.Error) -> bool:
    if error.sqlstate:
        return error.sqlstate.startswith(_PASSING)
    return isinstance(error, psycopg.OperationalError)


def _explain(error: psycopg.Error) -> str:
    message = error.diag.message_primary or str(error).partition("\n")[0]
    if isinstance(error, psycopg.errors.InvalidColumnReference) and "ON CONFLICT" in message:
        return "upsert needs a primary key or a unique index on exactly its columns"
    column = re.search(r"^COPY .*?, line \d+, (column [^:]+):", error.diag.context or "")
    return f"{message} ({column[1]})" if column else message


def _as_text(cell: Cell) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, list):
        return cell[1]
    return "\\x" + cell.hex() if isinstance(cell, bytes) else str(cell).lower()


def _as_integer(cell: Cell) -> str | None:
    """3.0 is a whole number, though PostgreSQL would not read it as one."""
    if cell is None or type(cell) in (int, str):
        return _as_text(cell)
    return re.sub(r"\.0+$", "", _as_text(cell) or "")


def _as_bytes(cell: Cell) -> str | None:
    if cell is None or isinstance(cell, bytes):
        return _as_text(cell)
    return _as_text((_as_text(cell) or "").encode())


def _as_json(cell: Cell) -> str | None:
    is_json = isinstance(cell, list) and cell[0] in (Kind.JSON, Kind.FLOAT, Kind.DECIMAL)
    text = _as_text(cell)
    return text if is_json or isinstance(cell, int | float | None) else json.dumps(text)


def _as_array(cell: Cell) -> str | None:
    def literal(value: Any) -> str:
        if isinstance(value, list):
            return "{" + ",".join(map(literal, value)) + "}"
        text = value if isinstance(value, str) else json.dumps(value)
        return "NULL" if value is None else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'

    if isinstance(cell, list) and cell[0] == Kind.JSON and cell[1].startswith("["):
        with suppress(RecursionError, UnicodeError):  # the server then refuses it as it is
            exact = json.loads(cell[1], parse_float=str, parse_int=str)
            if not any(isinstance(each, dict) for each in exact):
                return literal(exact).encode().decode()
    return _as_text(cell)


_BINDERS = {
    **dict.fromkeys(("smallint", "integer", "bigint"), _as_integer),
    **dict.fromkeys(("json", "jsonb"), _as_json),
    "bytea": _as_bytes,
}

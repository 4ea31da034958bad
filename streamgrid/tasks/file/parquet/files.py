"""Reads Parquet files, and makes them of staged rows. Every call blocks."""

import errno
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import duckdb

from streamgrid.files.confinement import unfollowed
from streamgrid.records.columns.types import (
    MAX_DIGITS,
    NULL,
    Type,
    as_sql,
    distinct_names,
    literal,
    quoted,
)
from streamgrid.tasks.file.parquet.appending import changed_by_union, type_after, types_of
from streamgrid.tasks.sql.database import Connection, connect, gist
from streamgrid.tasks.sql.results import Result

_DAMAGED = "it is cut short, damaged, or not Parquet"
_ROW_GROUP = 32 * 2**20
_LEAST_BUFFER = 2**20
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EFBIG, errno.ESTALE, errno.EROFS)


class ParquetFile(AbstractContextManager["ParquetFile"]):
    """One use of DuckDB. Its failures are raised as OSError, as those of any file are."""

    def __init__(self) -> None:
        self._connection = _database().cursor()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def interrupt(self) -> None:
        """Any thread may call this."""
        self._connection.interrupt()

    def count_rows(self, descriptor: int) -> int:
        with _as_os_error(_DAMAGED):
            query = f"SELECT num_rows FROM parquet_file_metadata({_path(descriptor)})"
            return int(self._connection.execute(query).fetchall()[0][0])

    def read(self, descriptor: int, offset: int) -> tuple[list[str], Iterator[list[Any]]]:
        """The names of the columns, and batches of the records from this one on."""
        with _as_os_error(_DAMAGED):
            self._refuse_long_decimals(descriptor)
            result = Result(self._connection.execute(f"FROM {_scan(descriptor)} OFFSET {offset:d}"))

        def batches() -> Iterator[list[Any]]:
            with _as_os_error(_DAMAGED):
                yield from result

        return result.names, batches()

    def check(self, path: Path) -> None:
        with open(path, "rb", 0, opener=unfollowed) as file:
            self.count_rows(file.fileno())
            with _as_os_error(_DAMAGED):
                self._refuse_long_decimals(file.fileno())

    def write(
        self, descriptor: int, staged: Path, saved: Mapping[str, Any], original: Path | None = None
    ) -> None:
        """Fills an empty file with the rows of any `original`, and then those that were staged."""
        with ExitStack() as stack, _as_os_error("DuckDB could not write it"):
            rows = stack.enter_context(open(staged, "rb", 0, opener=unfollowed))
            if original:
                file = stack.enter_context(open(original, "rb", 0, opener=unfollowed))
                query = self._appended(file.fileno(), rows.fileno(), saved)
            else:
                query = _staged_rows(rows.fileno(), saved, {})
            self._connection.execute(
                f"COPY ({query}) TO {_path(descriptor)} (FORMAT parquet, COMPRESSION zstd, "
                f"ROW_GROUP_SIZE {_rows_in_group(rows.fileno(), saved)}, USE_TMP_FILE false)"
            )

    def _refuse_long_decimals(self, descriptor: int) -> None:
        """DuckDB would read them as floats, and so drop most of their digits."""
        query = f"SELECT name, precision FROM parquet_schema({_path(descriptor)})"
        for name, digits in self._connection.execute(query).fetchall():
            if (digits or 0) > MAX_DIGITS:
                raise OSError(
                    f'its column "{name}" has decimals of {digits} digits, and at most '
                    f"{MAX_DIGITS} can be read exactly; write that column as text"
                )

    def _appended(self, original: int, staged: int, saved: Mapping[str, Any]) -> str:
        """A query for the rows of both. A column that no one type holds exactly becomes JSON."""
        old = f"FROM {_scan(original)}"
        earlier = types_of(self._connection, old)
        chosen = {
            name.lower(): type_after(earlier[name.lower()], kind)
            for _, name, kind in _columns(saved)
            if name.lower() in earlier
        }
        alike = {name: chosen.get(name) or str(kind) for name, kind in earlier.items()}
        mixed = {name for name, sql in chosen.items() if not sql}
        new = _staged_rows(staged, saved, alike | dict.fromkeys(mixed, "JSON"))
        if mixed:
            old = self._with_json(old, mixed)
        if inexact := {*changed_by_union(self._connection, old, new)}:
            old, new = (self._with_json(each, inexact) for each in (old, new))
        return f"{old} UNION ALL BY NAME {new}"

    def _with_json(self, query: str, lowered: Collection[str]) -> str:
        names = (
            quoted(name) for name in self._connection.sql(query).columns if name.lower() in lowered
        )
        changes = ", ".join(f"to_json({name}) AS {name}" for name in names)
        return f"SELECT * REPLACE ({changes}) FROM ({query})"


@cache
def _database() -> Connection:
    """It takes far longer to start a database than to read a small file."""
    return connect()


def _columns(saved: Mapping[str, Any]) -> list[tuple[str, str, Type]]:
    """The field, the name and the type of each column that the staged rows are to have."""
    types: Mapping[str, Type] = saved.get("published") or saved["types"]
    return [*zip(types, distinct_names([*types]), types.values(), strict=True)]


def _staged_rows(descriptor: int, saved: Mapping[str, Any], chosen: Mapping[str, str]) -> str:
    """A query for the staged rows. `chosen` has types for the columns of an original."""
    numbers = {name: str(number) for number, name in enumerate(saved["types"])}
    filler = "", next(iter(chosen), "_"), NULL  # a file must have a column
    arrays, columns = {"rows": "BIGINT"}, []
    for field, name, kind in _columns(saved) or [filler]:
        sql = chosen.get(name.lower()) or as_sql(kind, stored=True)
        if number := numbers.get(field):
            arrays[number] = f"{sql}[]"
        value = f"unnest({quoted(number)})" if number else f"NULL::{sql}"
        columns.append((value, quoted(name)))
    layout = ", ".join(f"{literal(key)}: {literal(sql)}" for key, sql in arrays.items())
    lines = (
        f"read_json({_path(descriptor)}, format = 'newline_delimited', columns = {{{layout}}}, "
        f"maximum_object_size = {max(saved.get('longest', 0), _LEAST_BUFFER)})"
    )
    values = ", ".join(f"{value} AS c{at}" for at, (value, _) in enumerate(columns))
    names = ", ".join(f"c{at} AS {name}" for at, (_, name) in enumerate(columns))
    return f"SELECT {names} FROM (SELECT unnest(range(rows)), {values} FROM {lines})"


def _rows_in_group(descriptor: int, saved: Mapping[str, Any]) -> int:
    """A group is held in memory, so it has fewer rows where they are wide."""
    rows = saved.get("rows", 0)
    width = os.fstat(descriptor).st_size // max(rows, 1) + 8 * len(saved["types"]) + 1
    return max(1, min(122_880, _ROW_GROUP // width))


def _scan(descriptor: int) -> str:
    return f"read_parquet({_path(descriptor)}, hive_partitioning = false)"


def _path(descriptor: int) -> str:
    return f"'/dev/fd/{descriptor:d}'"


@contextmanager
def _as_os_error(problem: str) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, UnicodeError) as error:
        for code in _OF_THE_DISK:
            if isinstance(error, duckdb.IOException) and os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from None
        cause = re.sub(r"""['"]?/dev/fd/\d+['"]?""", "...", gist(error))
        raise OSError(f"{problem} ({cause})") from None

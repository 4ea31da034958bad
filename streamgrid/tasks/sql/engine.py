"""Runs a query over the rows of one window."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import duckdb

from streamgrid.errors import BadRecordError, OptionError
from streamgrid.records.columns.types import DURATION, MOMENT, as_sql, literal, quoted
from streamgrid.records.timestamps import as_text
from streamgrid.tasks.sql import layout
from streamgrid.tasks.sql.database import gist, sandbox
from streamgrid.tasks.sql.held_rows import Chunk, in_stretches
from streamgrid.tasks.sql.layout import FILLER, Column, Tables
from streamgrid.tasks.sql.query import Query
from streamgrid.tasks.sql.results import Result

_STRETCH = 2**20
_TO_CHECK = 64 * 2**20


class Engine:
    """Its methods block. Its errors keep the job's checkpoint, so a mended job can be resumed."""

    def __init__(self, query: Query, memory: int, timezone: str) -> None:
        self.connection = sandbox(memory, timezone)
        self.header: list[str] = []
        self.tables: Tables = {}
        self._query = query
        self._known: Tables | None = None

    def run(
        self, known: Tables, chunks: Mapping[str, Sequence[bytes]], bounds: Mapping[str, int]
    ) -> Iterator[list[dict[str, Any]]]:
        """Raises MemoryError, and BadRecordError for any other failure of the query."""
        connection = self.connection
        try:
            if known != self._known:
                self.tables = layout.fit(connection, self._query, known, has_bounds=bool(bounds))
                self._known = known
            connection.begin()
            for table in chunks.keys() & self.tables.keys():
                columns = layout.columns_of(self.tables[table], self._query)
                given = {name: at for name, at in bounds.items() if name not in known[table]}
                for chunk in in_stretches(chunks[table], _STRETCH):
                    self._insert(table, columns, chunk, given)
            result = Result(connection.execute(self._query.text))
            self.header = [name for name in result.names if name != FILLER]
            for records in result:
                for record in records if FILLER in result.names else ():
                    del record[FILLER]
                yield records
            connection.rollback()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except (duckdb.Error, OptionError) as error:
            raise BadRecordError(_explained(error, bounds)) from None

    def _insert(
        self, table: str, columns: Sequence[Column], chunk: Chunk, bounds: Mapping[str, int]
    ) -> None:
        """The values are bound as parameters, so none of them is ever taken for SQL."""
        expressions, values = [], []
        for field, _, kind in columns:
            column = chunk.column(field)
            if kind == MOMENT and field.lower() in bounds:
                column = b",".join([b'"%b"' % as_text(bounds[field.lower()]).encode()] * chunk.rows)
            # The strict reader also refuses a nested record that lacks a field.
            reader = "from_json" if "STRUCT" in (sql := as_sql(kind)) else "from_json_strict"
            expression = f"unnest({reader}(?, {literal(json.dumps([sql]))}))"
            if kind == DURATION:
                expression = f"to_microseconds(({expression} * 1e6)::BIGINT)"
            expressions.append(expression)
            values.append(f"[{column.decode()}]")
        statement = f"INSERT INTO {quoted(table)} SELECT {', '.join(expressions)}"
        self.connection.execute(statement, values)


def check(query: Query, *, has_bounds: bool) -> None:
    """Raises OptionError for what is wrong with the query whatever its tables may hold."""
    with sandbox(_TO_CHECK) as connection:
        try:
            layout.fit(connection, query, {}, has_bounds=has_bounds)
        except duckdb.Error as error:
            is_sure = "GROUP BY" in gist(error) or layout.has_ambiguous_bound(error)
            if is_sure or isinstance(error, duckdb.CatalogException):
                raise OptionError("query", gist(error)) from None


def _explained(error: Exception, bounds: Mapping[str, int]) -> str:
    window = f" in the window from {as_text(min(bounds.values()))}" if bounds else ""
    if isinstance(error, duckdb.ConversionException):
        return f"its query failed{window}: {gist(error)}; try_cast gives NULL for such values"
    if isinstance(error, duckdb.BinderException):
        excerpt = "".join(str(error).partition("\nLINE ")[1:])
        advice = "to give a field another type, cast it or set types"
        return f"its query does not fit its records: {gist(error)} ({advice}){excerpt}"
    return f"its query failed{window}: {gist(error)}"

"""Lays out a query's tables, so that it can run before each of its fields has had a value.

Which table a name belongs to is known only to DuckDB's binder. So while that refuses the query,
each small change that might answer its complaint is tried, and the first that does is kept.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import duckdb

from streamgrid.errors import OptionError
from streamgrid.records.columns.types import (
    DURATION,
    MOMENT,
    NULL,
    TEXT,
    TIME_TEXT,
    Type,
    as_sql,
    distinct_names,
    quoted,
)
from streamgrid.tasks.records.window_option import BOUNDS
from streamgrid.tasks.sql.database import Connection, gist
from streamgrid.tasks.sql.query import Query

Tables = dict[str, dict[str, Type]]
"""The type of each field of each table."""

FILLER = "(no columns)"
"""A table must have a column."""

_MISSING = re.compile(
    "not found|not have a column|does not exist on|before it is defined|not find key", re.I
)
_MAX_CHANGES = 500


class Column(NamedTuple):
    field: str
    name: str
    type: Type


def columns_of(fields: Mapping[str, Type], query: Query) -> list[Column]:
    """Of fields that differ only in case, the one that the query spells keeps its name."""
    by_claim = sorted(fields, key=lambda field: field not in query.names)
    names = dict(zip(by_claim, distinct_names(by_claim), strict=True))
    for field in by_claim:
        if field in query.names and names[field] != field:
            raise OptionError(
                "query", f'SQL cannot tell "{field}" from a field in another case; rename one'
            )
    columns = [Column(field, names[field], kind) for field, kind in fields.items()]
    return columns or [Column(FILLER, FILLER, NULL)]


def create(connection: Connection, query: Query, tables: Tables) -> None:
    for table, fields in tables.items():
        columns = (
            f"{quoted(name)} {'INTERVAL' if kind == DURATION else as_sql(kind)}"
            for _, name, kind in columns_of(fields, query)
        )
        connection.execute(f"CREATE OR REPLACE TABLE {quoted(table)} ({', '.join(columns)})")


def fit(connection: Connection, query: Query, known: Tables, *, has_bounds: bool) -> Tables:
    """Creates the tables, with what the query needs beyond what is `known`. Raises duckdb.Error."""
    tables = {name: known.get(name, {}) for name in query.tables}
    if has_bounds and query.has_outer_join:
        # The bounds are NULL on the side that has no match, so the query must say which it means.
        for bound in sorted(name for name in query.names if name.lower() in BOUNDS):
            tables = {name: _with_column(fields, bound, MOMENT) for name, fields in tables.items()}
    error = _complaint(connection, query, tables)
    for _ in range(_MAX_CHANGES):
        if not isinstance(error, duckdb.BinderException):
            break
        for changed in _changes(query, tables, gist(error), has_bounds):
            after = _complaint(connection, query, changed)
            if not after or (_place(after) != _place(error) and not _is_doubled(after)):
                tables, error = changed, after
                break
        else:
            break
    if error:
        raise error
    return tables


def has_ambiguous_bound(error: duckdb.Error) -> bool:
    """Whether the query uses a bound of its window that several of its tables have."""
    return "Ambiguous" in gist(error) and any(f'"{name}"' in gist(error).lower() for name in BOUNDS)


def _is_doubled(error: duckdb.Error) -> bool:
    return "Ambiguous" in gist(error) and not has_ambiguous_bound(error)


def _complaint(connection: Connection, query: Query, tables: Tables) -> duckdb.Error | None:
    create(connection, query, tables)
    try:
        connection.sql(query.text)  # which binds it, and runs nothing
    except duckdb.Error as error:
        return error
    return None


def _place(error: duckdb.Error) -> tuple[str, str]:
    return gist(error), str(error).partition("\nLINE ")[2]


def _changes(query: Query, tables: Tables, complaint: str, has_bounds: bool) -> Iterator[Tables]:
    """A table that has had no records is the likeliest to lack a field."""
    named = [name for name in sorted(query.names) if f'"{name.lower()}"' in complaint.lower()]
    for table, fields in sorted(tables.items(), key=lambda item: len(item[1])):
        if _MISSING.search(complaint):
            for name in named:
                kind = MOMENT if has_bounds and name.lower() in BOUNDS else NULL
                yield from (tables | {table: each} for each in _with(fields, name, kind))
        elif '"NULL"' in complaint:  # functions of time will not guess at a type
            yield from (tables | {table: each} for each in _retyped(fields, query, NULL, MOMENT))
        elif "TIME ZONE" in complaint:
            yield from (tables | {table: each} for each in _retyped(fields, query, TIME_TEXT, TEXT))


def _with_column(fields: dict[str, Type], name: str, kind: Type) -> dict[str, Type]:
    return fields if name.lower() in map(str.lower, fields) else fields | {name: kind}


def _with(fields: dict[str, Type], name: str, kind: Type) -> Iterator[dict[str, Type]]:
    """The fields with one more, which is among them or within one of them."""
    if name.lower() not in map(str.lower, fields):
        yield fields | {name: kind}
    for field, inner in fields.items():
        if isinstance(inner, dict):
            yield from (fields | {field: each} for each in _with(inner, name, NULL))


def _retyped(
    fields: dict[str, Type], query: Query, old: Type, new: Type
) -> Iterator[dict[str, Type]]:
    names = {name.lower() for name in query.names}
    for field, kind in fields.items():
        if kind == old and field.lower() in names:
            yield fields | {field: new}

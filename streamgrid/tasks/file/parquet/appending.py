"""Chooses the types in which new rows follow those of a file, so that no value is changed.

DuckDB's UNION would make 1 of true, and round a large whole number to go with 0.5.
"""

from collections.abc import Iterator

from duckdb.sqltypes import DuckDBPyType

from streamgrid.records.columns.types import NULL, Type, as_sql, quoted
from streamgrid.tasks.sql.database import Connection

_NUMBERS = ("tinyint", "smallint", "integer", "bigint", "hugeint", "float", "double", "decimal")


def type_after(before: DuckDBPyType, kind: Type) -> str | None:
    """The type for new values in a column of type `before`, or None if they are of another kind."""
    if kind == NULL or before.id == "varchar":  # which JSON is too
        return str(before)
    if isinstance(kind, list):
        item = type_after(_children(before)["child"], kind[0]) if before.id == "list" else None
        return item and f"{item}[]"
    if isinstance(kind, dict):
        if before.id != "struct":
            return None
        known = _children(before)
        fields = {
            name: type_after(known[name.lower()], each)
            if name.lower() in known
            else as_sql(each, stored=True)
            for name, each in kind.items()
        }
        if None in fields.values():
            return None
        listed = ", ".join(f"{quoted(name)} {sql}" for name, sql in fields.items())
        return f"STRUCT({listed})" if fields else str(before)
    sql = as_sql(kind, stored=True)
    return sql if _family(sql) == _family(before.id) else None


def changed_by_union(connection: Connection, *queries: str) -> Iterator[str]:
    """The columns, in lower case, in which a union of these would change some value."""
    common = types_of(connection, " UNION ALL BY NAME ".join(queries))
    for query in queries:
        for name, own in types_of(connection, query).items():
            if str(own) != str(common[name]):
                back = f"try_cast(try_cast({quoted(name)} AS {common[name]}) AS {own})"
                changed = f"SELECT 1 FROM ({query}) WHERE {back} IS DISTINCT FROM {quoted(name)}"
                if connection.execute(f"{changed} LIMIT 1").fetchall():
                    yield name


def types_of(connection: Connection, query: str) -> dict[str, DuckDBPyType]:
    """The names are in lower case."""
    table = connection.sql(query)
    return {name.lower(): kind for name, kind in zip(table.columns, table.types, strict=True)}


def _children(kind: DuckDBPyType) -> dict[str, DuckDBPyType]:
    return {name.lower(): each for name, each in kind.children if isinstance(each, DuckDBPyType)}


def _family(sql: str) -> str:
    name = sql.lower().partition("(")[0]
    if name.removeprefix("u") in _NUMBERS:
        return "number"
    return "timestamp" if name == "date" or name.startswith("timestamp") else name

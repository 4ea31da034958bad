"""Turns the rows that DuckDB gives into records."""

from collections.abc import Callable, Iterator
from typing import Any

from duckdb.sqltypes import DuckDBPyType

from streamgrid.records.columns.types import distinct_names
from streamgrid.records.formats import json_lines
from streamgrid.tasks.sql.database import Connection

Convert = Callable[[Any], Any]

_ROWS_AT_ONCE = 1024


class Result:
    """The result of the latest statement, which DuckDB computes as it is taken."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.names = distinct_names([each[0] for each in connection.description])
        types = zip(self.names, (each[1] for each in connection.description), strict=True)
        self._converters = {name: convert for name, kind in types if (convert := _converter(kind))}

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        while rows := self._connection.fetchmany(_ROWS_AT_ONCE):
            records = [dict(zip(self.names, row, strict=True)) for row in rows]
            for name, convert in self._converters.items():
                for record in records:
                    record[name] = _applied(convert, record[name])
            yield records


def _converter(kind: DuckDBPyType) -> Convert | None:
    """DuckDB gives JSON and its largest numbers as text, and some lists as tuples."""
    if str(kind) == "JSON":
        return lambda text: json_lines.read(text.encode())
    if kind.id == "bignum":
        return int
    if kind.id not in ("list", "array", "struct", "map"):
        return None
    inner = {
        name: _converter(each) for name, each in kind.children if isinstance(each, DuckDBPyType)
    }
    if not (any(inner.values()) or kind.id == "array"):
        return None
    if kind.id == "struct":
        return lambda fields: {name: _applied(inner[name], each) for name, each in fields.items()}
    if kind.id == "map":
        return lambda pairs: {key: _applied(inner["value"], each) for key, each in pairs.items()}
    return lambda items: [_applied(inner["child"], each) for each in items]


def _applied(convert: Convert | None, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)

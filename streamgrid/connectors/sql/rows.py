"""Records as rows, and the blocks in which a sink holds those. No I/O.

A block is a stored format: the msgpack of each field's kind, and of the rows, which are themselves
a list of maps in msgpack, compressed with zlib. A value that msgpack lacks is `[kind, text]`.
"""

import math
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import StrEnum
from typing import Any
from uuid import UUID

from msgspec import Raw, msgpack

from streamgrid.connectors.brokers import payloads

MAX_FIELDS = 1000

Cell = bool | int | float | str | bytes | list[str] | None
Row = dict[str, Cell]


class Kind(StrEnum):
    """What a field holds, by the name of its type in PostgreSQL."""

    BOOLEAN = "boolean"
    INTEGER = "bigint"
    FLOAT = "double precision"
    DECIMAL = "numeric"
    TEXT = "text"
    BYTES = "bytea"
    MOMENT = "timestamptz"
    LOCAL_MOMENT = "timestamp"
    DATE = "date"
    TIME = "timetz"
    LOCAL_TIME = "time"
    DURATION = "interval"
    UUID = "uuid"
    JSON = "jsonb"


Kinds = dict[str, Kind | None]
"""None is the kind of a field that has only been null."""

_NUMBERS = [Kind.INTEGER, Kind.FLOAT, Kind.DECIMAL]
_NATIVE: dict[type, Kind | None] = {
    type(None): None,
    bool: Kind.BOOLEAN,
    int: Kind.INTEGER,
    float: Kind.FLOAT,
    str: Kind.TEXT,
    bytes: Kind.BYTES,
}
_INTEGERS = range(-(2**63), 2**63)
_split = msgpack.Decoder(tuple[Kinds, memoryview]).decode


class BlockBuilder:
    def __init__(self, key: Iterable[str]) -> None:
        self._key = key
        self._rows: list[Raw] = []
        self._shapes: dict[tuple[tuple[str, ...], tuple[Kind | None, ...]], None] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, record: Any) -> None:
        """Raises ValueError, with the reason for a reject."""
        if not isinstance(record, dict):
            raise ValueError(f"it is of type {type(record).__name__}, and a row needs named fields")
        if len(record) > MAX_FIELDS:
            raise ValueError(f"it has {len(record)} fields, over the limit of {MAX_FIELDS}")
        for name in self._key:
            if record.get(name) is None:
                raise ValueError(f'it has no value for "{name}", by which rows are upserted')
        row, kinds = dict(record), list[Kind | None]()
        for name, value in record.items():
            if type(name) is not str:
                raise ValueError(f"the name of its field {name!r:.80} is not text")
            if (base := type(value)) in _NATIVE and (base is not int or value in _INTEGERS):
                kinds.append(_NATIVE[base])
            else:
                kind, row[name] = _cell_of(value)
                kinds.append(kind)
        try:
            self._rows.append(Raw(msgpack.encode(row)))
        except UnicodeEncodeError:
            raise ValueError("its text has a lone surrogate, which is not Unicode") from None
        self._shapes[tuple(row), tuple(kinds)] = None

    def finish(self) -> bytes:
        kinds = merged(dict(zip(*shape, strict=True)) for shape in self._shapes)
        return msgpack.encode((kinds, zlib.compress(msgpack.encode(self._rows), 1)))


def kinds_in(block: bytes) -> Kinds:
    return _split(block)[0]


def rows_in(block: bytes) -> list[Row]:
    rows: list[Row] = msgpack.decode(zlib.decompress(_split(block)[1]))
    return rows


def merged(several: Iterable[Mapping[str, Kind | None]]) -> Kinds:
    """For each field, a kind that holds all of its values."""
    kinds: Kinds = {}
    for each in several:
        for name, kind in each.items():
            kinds[name] = _wider(kinds.get(name), kind)
    return kinds


def record_of(row: Row) -> dict[str, Any]:
    """The record that the row was made of, as nearly as a rejects file can tell."""
    return {name: _value_of(*cell) if type(cell) is list else cell for name, cell in row.items()}


def _value_of(kind: str, text: str) -> Any:
    if kind == Kind.JSON:
        try:
            return payloads.decode(text.encode(), "json")
        except ValueError:  # it is nested too deep
            return text
    return Decimal(text) if kind in _NUMBERS else text


def _wider(one: Kind | None, other: Kind | None) -> Kind | None:
    if one is None or other is None or one is other:
        return one or other
    if one in _NUMBERS and other in _NUMBERS:
        return max(one, other, key=_NUMBERS.index)
    return Kind.JSON if Kind.JSON in (one, other) else Kind.TEXT


def _cell_of(value: Any) -> tuple[Kind, Cell]:
    if isinstance(value, bytearray):
        return Kind.BYTES, bytes(value)
    if isinstance(value, int) and int(value) in _INTEGERS:
        return Kind.INTEGER, int(value)
    kind, text = _as_text(value)
    return kind, [kind.value, text]


def _as_text(value: Any) -> tuple[Kind, str]:
    match value:
        case float():  # which remembers its digits
            fits = not math.isfinite(value) or Decimal(str(value)) == Decimal(repr(float(value)))
            return Kind.FLOAT if fits else Kind.DECIMAL, str(value)
        case int() | Decimal():
            return Kind.DECIMAL, str(Decimal(value))
        case datetime():
            return Kind.MOMENT if value.tzinfo else Kind.LOCAL_MOMENT, value.isoformat()
        case date():
            return Kind.DATE, value.isoformat()
        case time():
            return Kind.TIME if value.tzinfo else Kind.LOCAL_TIME, value.isoformat()
        case timedelta():
            return Kind.DURATION, f"P{value.days}DT{value.seconds}.{value.microseconds:06}S"
        case UUID():
            return Kind.UUID, str(value)
        case dict() | list() | tuple() | set() | frozenset() | deque():
            return Kind.JSON, (payloads.encode(value, "json") or b"").decode()
    return Kind.TEXT, str(value)

"""Brings values into the few forms that columns hold, and writes a column as JSON for DuckDB."""

import json
import math
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from types import NoneType
from typing import Any, Literal
from uuid import UUID

import msgspec

from streamgrid.records.batch import Column
from streamgrid.records.columns.types import BOOL, FLOAT, LONG, MIXED, MOMENT, TEXT, Type
from streamgrid.records.formats import json_lines
from streamgrid.records.number_spelling import BASES, type_of
from streamgrid.records.timestamps import Timestamps, as_datetime

TypeName = Literal["text", "int", "float", "bool", "timestamp", "json"]
DECLARED: dict[TypeName, Type] = {
    "text": TEXT,
    "int": LONG,
    "float": FLOAT,
    "bool": BOOL,
    "timestamp": MOMENT,
    "json": MIXED,
}
Convert = Callable[[Any], Any]
UNFIT = (ValueError, TypeError, ArithmeticError, RecursionError)
"""What is raised for a value that a column cannot take."""

_AS_THEY_ARE = {NoneType, bool, int, float, datetime, date, UUID}
_encode = msgspec.json.Encoder().encode


def simplified(column: Column) -> Column:
    """Raises one of UNFIT."""
    classes = set(map(type, column))
    if classes <= {str, NoneType}:
        "".join(filter(None, column)).encode()
        return column
    return column if classes <= _AS_THEY_ARE else [*map(_simplified, column)]


def as_json(column: Column) -> bytes:
    """The simplified values with commas between them, and no brackets around them."""
    classes = set(map(type, column))
    is_direct = classes <= _AS_THEY_ARE | {str} and (
        float not in classes or all(math.isfinite(each) for each in column if type(each) is float)
    )
    return _encode(column if is_direct else [*map(_spelt_out, column)])[1:-1]


def converter(name: TypeName, timestamps: Timestamps) -> Convert:
    """A function that gives a value this type, or raises one of UNFIT."""
    converters: dict[TypeName, Convert] = {
        "text": _text,
        "int": _whole,
        "float": float,
        "bool": _truth,
        "timestamp": lambda value: as_datetime(timestamps(value)),
        "json": lambda value: value,
    }
    return converters[name]


def _simplified(value: Any) -> Any:
    if (exact := type(value)) in _AS_THEY_ARE:
        return value
    if exact in BASES:
        return _simplified(BASES[exact](value))
    match value:
        case str():
            return value.encode().decode()
        case dict():
            return {_simplified(_text(key)): _simplified(item) for key, item in value.items()}
        case list() | tuple() | deque() | set() | frozenset():
            return [*map(_simplified, value)]
        case bytes() | bytearray():
            return bytes(value)
        case Decimal():
            return value if value.is_finite() else float(value)
        case timedelta() | time(tzinfo=None):
            return value
    return _simplified(_text(value))


def _spelt_out(value: Any) -> Any:
    match value:
        case float() if not math.isfinite(value):
            return msgspec.Raw(json.dumps(value))
        case dict():
            return {key: _spelt_out(item) for key, item in value.items()}
        case list():
            return [*map(_spelt_out, value)]
        case bytes():
            return "\\x" + value.hex(" ").replace(" ", "\\x") if value else ""
        case timedelta():
            return value.total_seconds()
    return value


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    written = json_lines.write(value)
    text: str = json_lines.read(written) if written.startswith(b'"') else written.decode()
    return text


def _whole(value: Any) -> int:
    if type_of(value) not in (int, str, float, Decimal) or not abs(float(value)) < 2**64:
        raise ValueError(f"{value!r:.80} is not a whole number of 64 bits")
    number = int(value)
    if not (-(2**63) < number < 2**63 and (isinstance(value, str) or number == value)):
        raise ValueError(f"{value!r:.80} is not a whole number of 64 bits")
    return number


def _truth(value: Any) -> bool:
    if (word := _text(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError(f"{value!r:.80} is neither true nor false")
    return word in ("true", "1")

"""The type of a column, and how it widens to take more values. Types are a stored format.

A type is one of the names below, a pair of the digits before and after a decimal point, a list of
its items' type, or a dict of its fields' types. No type is changed once it is made.
"""

from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import reduce
from itertools import chain
from types import NoneType
from typing import Any
from uuid import UUID

from streamgrid.records.batch import Column
from streamgrid.records.number_spelling import BASES

Type = str | tuple[int, int] | list["Type"] | dict[str, "Type"]

NULL, BOOL, FLOAT, TEXT, BYTES, ID = "null", "bool", "float", "text", "bytes", "uuid"
DATE, LOCAL, MOMENT, CLOCK, DURATION = "date", "local", "moment", "clock", "duration"
INT, LONG, HUGE = "int", "long", "huge"
"""Whole numbers that a float holds exactly, those of 64 bits, and those of 38 digits."""
TIME_TEXT = "time text"
"""Text that has so far always been a time with its zone."""
OBJECT = "object"
"""Records whose keys will not do as the names of fields."""
MIXED = "mixed"
"""Values that no one type holds exactly."""

MAX_DIGITS = 38
MAX_FIELDS = 250

_DIGITS: dict[Any, tuple[int, int]] = {INT: (16, 0), LONG: (19, 0), HUGE: (MAX_DIGITS, 0)}
_WHOLE = ((2**53, INT), (2**63 - 1, LONG), (10**MAX_DIGITS - 1, HUGE))
_LADDERS: Sequence[Sequence[Type]] = (
    (INT, LONG, HUGE),
    (INT, FLOAT),
    (DATE, LOCAL, MOMENT),
    (TIME_TEXT, MOMENT),
    (TIME_TEXT, TEXT),
)
_SIMPLE = {bool: BOOL, float: FLOAT, str: TEXT, bytes: BYTES, UUID: ID, date: DATE} | {
    timedelta: DURATION,
    NoneType: NULL,
}
_SQL = {
    NULL: '"NULL"',
    BOOL: "BOOLEAN",
    INT: "BIGINT",
    LONG: "BIGINT",
    HUGE: "HUGEINT",
    FLOAT: "DOUBLE",
    TEXT: "VARCHAR",
    BYTES: "BLOB",
    ID: "UUID",
    DATE: "DATE",
    CLOCK: "TIME",
    LOCAL: "TIMESTAMP",
    MOMENT: "TIMESTAMPTZ",
    TIME_TEXT: "TIMESTAMPTZ",
    DURATION: "DOUBLE",
    OBJECT: "JSON",
    MIXED: "JSON",
}
_STORED = _SQL | {NULL: "VARCHAR", HUGE: f"DECIMAL({MAX_DIGITS}, 0)"}
"""DuckDB would round a HUGEINT in Parquet, and not every tool reads a column without a type."""


def type_of(column: Column) -> Type:
    """The narrowest type that holds all of these values, which must be simplified."""
    classes = set(map(type, column)) - {NoneType}
    types = (_type_of(each, [value for value in column if type(value) is each]) for each in classes)
    return reduce(widened, [NULL, *sorted(types, key=repr)])


def widened(one: Type, other: Type) -> Type:
    if one == other or other == NULL:
        return one
    if one == NULL:
        return other
    if isinstance(one, list) and isinstance(other, list):
        return [widened(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        names = one | other
        if not _are_names(names):
            return OBJECT
        return {name: widened(one.get(name, NULL), other.get(name, NULL)) for name in names}
    if isinstance(one, list | dict) or isinstance(other, list | dict):
        are_records = all(each == OBJECT or isinstance(each, dict) for each in (one, other))
        return OBJECT if are_records else MIXED
    if isinstance(one, tuple) or isinstance(other, tuple):
        digits = _DIGITS.get(one, one), _DIGITS.get(other, other)
        if isinstance(digits[0], tuple) and isinstance(digits[1], tuple):
            return _decimal(max(digits[0][0], digits[1][0]), max(digits[0][1], digits[1][1]))
        return FLOAT if FLOAT in digits else MIXED
    for ladder in _LADDERS:
        if one in ladder and other in ladder:
            return max(one, other, key=ladder.index)
    return MIXED


def as_sql(kind: Type, *, stored: bool = False) -> str:
    """The type that DuckDB reads such JSON as: for a query, or to be `stored` in Parquet."""
    match kind:
        case str():
            return (_STORED if stored else _SQL)[kind]
        case tuple():
            return f"DECIMAL({MAX_DIGITS}, {kind[1]})"
        case list():
            return f"{as_sql(kind[0], stored=stored)}[]"
    fields = (f"{quoted(name)} {as_sql(each, stored=stored)}" for name, each in kind.items())
    return f"STRUCT({', '.join(fields)})" if kind else "JSON"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def distinct_names(names: Sequence[str]) -> list[str]:
    """DuckDB takes no notice of case, so a name that is taken in any case gets a number."""
    own, taken, distinct = {name.lower() for name in names}, set[str](), []
    for name in names:
        stem = chosen = name.replace("\0", "_") or "_"
        number = 0
        while chosen.lower() in taken or (chosen != name and chosen.lower() in own):
            chosen = f"{stem}_{(number := number + 1)}"
        taken.add(chosen.lower())
        distinct.append(chosen)
    return distinct


def _type_of(exact: type, values: Column) -> Type:
    base = BASES.get(exact, exact)
    if base is int:
        size = max(max(values), -min(values))
        return next((kind for most, kind in _WHOLE if size <= most), MIXED)
    if base is Decimal:
        whole = max(value.adjusted() + 1 for value in values)
        return _decimal(max(whole, 0), max(0, *(-value.as_tuple().exponent for value in values)))
    if base is datetime:
        return MOMENT if any(value.tzinfo for value in values) else LOCAL
    if base is time:
        return CLOCK
    if base is list:
        return [type_of([*chain.from_iterable(values)])]
    if base is dict:
        if not _are_names(names := dict.fromkeys(chain.from_iterable(values))):
            return OBJECT
        return {name: type_of([value.get(name) for value in values]) for name in names}
    return _SIMPLE[base]


def _decimal(whole: int, fraction: int) -> Type:
    return (whole, fraction) if whole + fraction <= MAX_DIGITS else MIXED


def _are_names(keys: Iterable[str]) -> bool:
    names = [*keys]
    return len(names) <= MAX_FIELDS and distinct_names(names) == names

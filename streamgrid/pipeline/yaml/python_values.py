"""A dict from a program, copied into the plain values that its YAML would have given."""

import os
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any

from streamgrid.pipeline.yaml.parser import MAX_DEPTH, MAX_VALUES, Place, YamlError

_MAX_BITS = 3000
"""Python will not print an integer of a few thousand digits."""


class PythonTree:
    """What `Tree` is for a file. Text stays as it is, and a value's line is its turn in order."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.lines: dict[Place, int] = {}
        self.spellings: dict[Place, str] = {}
        self.problems: dict[Place, YamlError] = {}
        self.value = self._build(given, ())

    def _build(self, value: Any, place: Place) -> Any:
        self.lines[place] = line = len(self.lines) + 1
        if len(place) > MAX_DEPTH:
            raise YamlError(line, f"values are nested more than {MAX_DEPTH} deep, or in a loop")
        if line > MAX_VALUES:
            raise YamlError(line, f"there are more than {MAX_VALUES} values; use fewer")
        try:
            if isinstance(value, Mapping):
                return {key: self._build(item, (*place, key)) for key, item in _entries(value)}
            if isinstance(value, list | tuple):
                return [self._build(item, (*place, at)) for at, item in enumerate(value)]
            plain = _scalar(value)
        except ValueError as error:
            self.problems[place] = YamlError(line, str(error))
            return None
        if isinstance(plain, int | float):
            self.spellings[place] = _spelling(plain)
        return plain


def _entries(mapping: Mapping[Any, Any]) -> list[tuple[str, Any]]:
    entries = {}
    for given, item in mapping.items():
        if (plain := _scalar(given)) is None:
            raise ValueError("a key must be text, and not None")
        if (key := plain if isinstance(plain, str) else _spelling(plain)) in entries:
            raise ValueError(f'the key "{key}" is there twice; remove one')
        entries[key] = item
    return [*entries.items()]


def _scalar(value: Any) -> str | int | float | None:
    match value:
        case None | bool():
            return value
        case Enum():
            return _scalar(value.value)
        case str():
            return str.__str__(value)
        case os.PathLike():
            return os.fsdecode(value)
        case Integral() if int(value).bit_length() > _MAX_BITS:
            raise ValueError("this number is too long; give it as text")
        case Integral():
            return int(value)
        case Real():
            return float(value)
        case Decimal():
            return str(value)
        case timedelta():
            return value.total_seconds()
        case date() | time():
            return value.isoformat()
    if callable(value):
        raise ValueError('code cannot be sent as an object; put it in a module, as "module:name"')
    raise ValueError(
        f"a pipeline cannot hold a value of type {type(value).__name__}; "
        "use text, a number, a list or a dict"
    )


def _spelling(number: int | float) -> str:
    return str(number).lower()

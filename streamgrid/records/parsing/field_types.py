"""The types that parsed fields can be given."""

import re
from collections.abc import Callable
from typing import Any, Literal

from streamgrid.records.number_spelling import Number, read_float, read_int, written
from streamgrid.records.timestamps import Timestamps, as_text

FieldType = Literal["text", "int", "float", "bool", "time"]
Converter = Callable[[Any], Any]

_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)((?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)").fullmatch
_WHOLE = re.compile(r"[-+]?[0-9]+").fullmatch
_DECIMAL = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?").fullmatch
_MISSING = (None, "", "-")
_TRUTHS = {"true": True, "false": False}


def converter(kind: FieldType, timestamps: Timestamps) -> Converter:
    """The converter raises ValueError."""

    def to_time(value: Any) -> str | None:
        return None if value in _MISSING else as_text(timestamps(value))

    return {"text": _to_text, "int": to_int, "float": _to_float, "bool": _to_bool}.get(
        kind, to_time
    )


def as_number(text: str) -> Number | str:
    """The number that the text is in JSON, or else the text."""
    if not (found := _JSON_NUMBER(text)):
        return text
    return read_float(text) if found[1] else read_int(text)


def spelling(value: Any) -> str:
    """The text that equals the value. Raises ValueError if there is none."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Number):
        return written(value)
    raise ValueError(f"{value!r:.80} is neither text nor a number")


def _to_text(value: Any) -> str | None:
    return None if value is None else spelling(value)


def to_int(value: Any) -> int | None:
    if type(value) is str and value.isdecimal():
        return int(value)
    return None if (text := _checked(value, _WHOLE, "a whole number")) is None else int(text)


def _to_float(value: Any) -> float | None:
    return None if (text := _checked(value, _DECIMAL, "a number")) is None else float(text)


def _to_bool(value: Any) -> bool | None:
    text = _checked(value, lambda text: text.lower() in _TRUTHS, "true or false")
    return None if text is None else _TRUTHS[text.lower()]


def _checked(value: Any, fits: Callable[[str], object], kind: str) -> str | None:
    if value is None or (text := spelling(value).strip()) in _MISSING:
        return None
    if not fits(text):
        raise ValueError(f"{value!r:.80} is not {kind}")
    return text

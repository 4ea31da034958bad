"""What a compiled expression calls: the functions that it may name, and its `==` and `in`.

Nothing here changes its arguments, which batches share.
"""

import math
import re
from collections.abc import Callable
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NoReturn

from streamgrid.records.expressions.privacy import digest, mask, mask_ip
from streamgrid.records.number_spelling import Number, written
from streamgrid.records.timestamps import Timestamps, as_datetime

CONSTANTS = {"true": True, "false": False, "null": None}

_timestamps = lru_cache(64)(Timestamps)

_TRUTHS = {"true": True, "false": False}
_FIRST_OF_NUMBERS = frozenset("0123456789+-.,\N{MINUS SIGN}")


def matches(text: str, pattern: str) -> bool:
    return re.search(pattern, text) is not None


def extract(text: str, pattern: str) -> str | None:
    """The first group of the first match, or all of it if there is no group."""
    return found[min(1, found.re.groups)] if (found := re.search(pattern, text)) else None


def replace(text: str | None, old: str, new: str) -> str | None:
    return None if text is None else text.replace(old, new)


def regex_replace(text: str | None, pattern: str, new: str) -> str | None:
    return None if text is None else re.sub(pattern, new, text)


def timestamp(value: Any, format: str | None = None, timezone: str = "UTC") -> datetime:
    return as_datetime(_timestamps(format, timezone)(value))


_BUILT_IN = (abs, all, any, bool, float, int, len, list, max, min, round, sorted, str, sum)
_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    *_BUILT_IN,
    *(math.ceil, math.floor, math.log, math.sqrt),
    *(extract, mask, mask_ip, matches, regex_replace, replace, timestamp),
)
FUNCTIONS = {function.__name__: function for function in _FUNCTIONS} | {"hash": digest}

METHODS = frozenset(
    {name for name in dir(str) if not name.startswith("_")}
    | {"get", "items", "keys", "values", "decode", "hex"}
    | {"date", "isoformat", "strftime", "timestamp", "total_seconds", "weekday"}
)


def equal(one: Any, other: Any) -> Any:
    """Text equals the number, or the truth value, that is written that way.

    Whether 94105 is a number or text is often a guess, by a reader or by whoever wrote the file.
    """
    if type(one) is str:
        return one == other if type(other) is str else _spells(one, other)
    return _spells(other, one) if type(other) is str else one == other


def among(value: Any, container: Any) -> bool:
    if value in container:
        return True
    if isinstance(container, str | bytes) or (type(value) is str and not may_spell(value)):
        return False
    if type(value) in (int, float) and isinstance(container, list | tuple | set):
        return written(value) in container
    return any(equal(value, each) for each in container if type(each) is not type(value))


def as_truth(value: Any) -> Any:
    """The truth value that text spells. Anything else is left as it is."""
    return _TRUTHS.get(value.lower(), value) if type(value) is str else value


def refuse_as_test() -> NoReturn:
    raise ValueError('the text "false" would count as true; write == true, or != "" for any text')


def may_spell(text: str) -> bool:
    """Whether the text could equal a number or a truth value."""
    return text.lstrip()[:1] in _FIRST_OF_NUMBERS or text.lower() in _TRUTHS


def _spells(text: str, value: Any) -> bool:
    if isinstance(value, bool):
        return _TRUTHS.get(text.lower()) is value
    if isinstance(value, Number):
        return text == written(value)
    if isinstance(value, date):
        raise TypeError("a time is never equal to text; turn it into text with strftime() or str()")
    return False

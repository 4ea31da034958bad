"""Durations, sizes and rates as people write them. Inside, all are seconds and bytes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PREFIXES = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY_PREFIXES = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_BYTES = {f"{prefix}B": scale for prefix, scale in (_PREFIXES | _BINARY_PREFIXES).items()}
_BYTES_PER_SECOND = {f"{unit}/s": float(scale) for unit, scale in _BYTES.items()} | {
    prefix + unit: scale / 8 for prefix, scale in _PREFIXES.items() for unit in ("bit/s", "bps")
}
_MAX = 1e30
"""This is beyond any real quantity, and far enough from infinity to be scaled and rounded."""
_QUANTITY = re.compile(r"\s*((?>\d+\.?\d*|\.\d+))\s*+(\S*)\s*")


def _parse(value: object, units: Mapping[str, float], expected: str) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _MAX:
        return float(value)
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match and float(match[1]) < _MAX and (not match[2] or match[2] in units):
        return float(match[1]) * units.get(match[2], 1)
    raise ValueError(f"{value!r} is not {expected}")


def parse_duration(value: object) -> float:
    return _parse(value, _SECONDS, "a duration such as 500ms, 10s, 5min or 2h")


def parse_size(value: object) -> int:
    return round(_parse(value, _BYTES, "a size such as 512KB or 4MiB"))


def parse_rate(value: object) -> float:
    return _parse(value, _BYTES_PER_SECOND, "a rate such as 512KB/s (bytes) or 100Mbit/s (bits)")


def parse_share(value: object) -> float:
    if (share := _parse(value, {"%": 0.01}, "a share such as 2%")) >= 1:
        raise ValueError(f"{value!r} is the whole or more; write a share like 2%")
    return share


def format_size(size: float) -> str:
    for prefix in ("T", "G", "M", "K"):
        if size >= _PREFIXES[prefix]:
            return f"{size / _PREFIXES[prefix]:.1f} {prefix}B"
    return f"{size:.0f} B"


def format_rate(rate: float) -> str:
    return f"{format_size(rate)}/s"


def format_duration(seconds: float) -> str:
    if round(seconds, 1) < 60:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


@dataclass(frozen=True)
class Parsed:
    """An annotation that has pydantic read a value with `parse`, without importing pydantic."""

    name: str
    parse: Callable[[object], object]
    json_types: tuple[str, ...] = ("string", "number")
    """With none, the schema is that of the annotated type."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_before_validator_function(self.parse, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        if not self.json_types:
            return dict(handler(schema))
        return {"type": list(self.json_types), "format": self.name}


Duration = Annotated[float, Parsed("duration", parse_duration)]
"""An option written like `500ms` or `10s`, received as seconds."""

Size = Annotated[int, Parsed("size", parse_size)]
"""An option written like `512KB` or `4MiB`, received as bytes."""

Rate = Annotated[float, Parsed("rate", parse_rate)]
"""An option written like `512KB/s` or `100Mbit/s`, received as bytes a second."""

Share = Annotated[float, Parsed("share", parse_share)]
"""An option written like `2%` or `0.02`, received as a fraction."""

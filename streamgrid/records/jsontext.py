"""One record as one line of JSON. msgspec does the work, and `json` what msgspec will not."""

import json
import math
from collections import deque
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import PurePath
from typing import Any

import msgspec

UNREADABLE = (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError)
UNWRITABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)


def _simplify(value: object) -> object:
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, PurePath | Fraction | complex):
        return str(value)
    raise TypeError(f"JSON has no form for {type(value).__name__}")


_decoder = msgspec.json.Decoder()
_encoder = msgspec.json.Encoder(enc_hook=_simplify, decimal_format="number")
write_lines = _encoder.encode_lines


def read(line: bytes) -> Any:
    """Also takes NaN, lone surrogates, and numbers of any size. Raises one of UNREADABLE."""
    try:
        return _decoder.decode(line)
    except msgspec.DecodeError:
        return json.loads(line.decode(), parse_float=_float, parse_int=_int)


def read_all(text: bytes) -> list[Any]:
    """Of lines that are known to hold one value each."""
    try:
        return _decoder.decode_lines(text)
    except msgspec.DecodeError:
        return list(map(read, text.split(b"\n")[:-1]))


def read_fields(lines: Sequence[bytes], names: tuple[str, ...]) -> dict[str, list[Any]] | None:
    """Just these top-level fields, as columns. None unless each line is plainly one object."""
    try:
        rows = list(map(_projection(names), lines))
    except UNREADABLE:
        return None
    return {name: _column_getter(at)(rows) for at, name in enumerate(names)}


def write(value: object) -> bytes:
    """Raises one of UNWRITABLE."""
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # a lone surrogate, which only an escape can spell
        return json.dumps(value, separators=(",", ":"), default=msgspec.to_builtins).encode()


@lru_cache(256)
def _projection(names: tuple[str, ...]) -> Callable[[bytes], Any]:
    renames = {f"f{at}": name for at, name in enumerate(names)}
    fields = [(field, Any, None) for field in renames]
    return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=renames, gc=False)).decode


@cache
def _column_getter(at: int) -> Callable[[list[Any]], list[Any]]:
    """Twice as fast as `attrgetter`, since the interpreter specialises the lookup."""
    getter: Callable[[list[Any]], list[Any]] = eval(f"lambda rows: [row.f{at} for row in rows]")
    return getter


def _float(text: str) -> float | Decimal:
    if math.isfinite(number := float(text)):
        return number
    try:
        return Decimal(text)
    except ArithmeticError:
        return number


def _int(text: str) -> int | Decimal:
    try:
        return int(text)
    except ValueError:  # more digits than Python will convert
        return Decimal(text)

"""One record as one line of JSON. msgspec does the work, and `json` what msgspec will not.

A number that would be written differently is read as one that keeps its spelling.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec.structs import astuple

from streamgrid.records.number_spelling import Spelt, read_float, read_int, spelt, written

UNREADABLE = (ValueError, ArithmeticError, RecursionError, msgspec.DecodeError)
UNWRITABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)

_NOT_FINITE = {"nan", "inf", "-inf"}
_MINUS_ZERO = re.compile(rb"-0(?![^,}\]\s])(?<![^:,\[\s]-0)")
"""The one integer whose spelling msgspec loses. It has no hook for those."""


def _simplify(value: object) -> object:
    if isinstance(value, Spelt):
        return None if value.plain in _NOT_FINITE else msgspec.Raw(value.plain)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, PurePath | Fraction | complex):
        return str(value)
    raise TypeError(f"JSON has no form for {type(value).__name__}")


_quick_decoder = msgspec.json.Decoder()
_decoder = msgspec.json.Decoder(float_hook=read_float)
_lenient_decoder = json.JSONDecoder(
    parse_float=read_float, parse_int=read_int, parse_constant=lambda word: spelt(word, word)
)
_encoder = msgspec.json.Encoder(enc_hook=_simplify, decimal_format="number")
write_lines = _encoder.encode_lines


def read(line: bytes) -> Any:
    """Reads even NaN, lone surrogates, and numbers of any size. Raises one of UNREADABLE."""
    if not _MINUS_ZERO.search(line):
        with suppress(msgspec.DecodeError):
            return _decoder.decode(line)
    return _lenient_decoder.decode(line.decode())


def read_all(text: bytes) -> list[Any]:
    """Reads lines that are known to hold one value each.

    Where they come out again as they are, no number has a spelling to keep. To try that costs
    less than to look at each number, and the first line tells whether it is worth trying.
    """
    with suppress(msgspec.DecodeError):
        for part in (text[: text.find(b"\n") + 1], text):
            if write_lines(values := _quick_decoder.decode_lines(part)) != part:
                break
        else:
            return values
        if not _MINUS_ZERO.search(text):
            return _decoder.decode_lines(text)
    return list(map(read, text.split(b"\n")[:-1]))


def read_fields(
    lines: Sequence[bytes] | bytes, names: tuple[str, ...]
) -> dict[str, list[Any]] | None:
    """Reads just these top-level fields as columns, if each line is plainly one object.

    Lines that are known to hold one value each may be given as one text, which is quicker.
    A field that begins with a float is cut out as text, for `read_all` to take all at once.
    """
    try:
        head = lines[: lines.find(b"\n") + 1] if isinstance(lines, bytes) else b"".join(lines[:1])
        first = _projection(names, frozenset()).decode(head or b"{}")
        floats = frozenset(at for at, value in enumerate(astuple(first)) if type(value) is float)
        reader = _projection(names, floats)
        if isinstance(lines, bytes):
            rows = reader.decode_lines(lines)
        else:
            rows = [*map(reader.decode, lines)]
        columns = {name: _column_getter(at)(rows) for at, name in enumerate(names)}
        for at in floats:
            columns[names[at]] = read_all(b"\n".join([*columns[names[at]], b""]))
    except UNREADABLE:
        return None
    return columns


def write(value: object) -> bytes:
    """Raises one of UNWRITABLE."""
    try:
        return _encoder.encode(value)
    except (TypeError, ValueError):
        return _write_in_parts(value)


def _write_in_parts(value: object) -> bytes:
    """Writes even lone surrogates, ints of any length, and keys that have a spelling."""
    match value:
        case str() if not value.isascii():
            return json.dumps(value).encode()
        case int() if type(value) is int:
            return written(value).encode()
        case dict():
            pairs = (b"%b:%b" % (_write_key(key), write(item)) for key, item in value.items())
            return b"{%b}" % b",".join(pairs)
        case list() | tuple() | set() | frozenset() | deque():
            return b"[%b]" % b",".join(map(write, value))
    return _encoder.encode(value)


def _write_key(key: object) -> bytes:
    if isinstance(key, str | Spelt):
        return write(str(key))
    return _encoder.encode({key: 0}).removeprefix(b"{").removesuffix(b":0}")


@lru_cache(256)
def _projection(names: tuple[str, ...], as_text: frozenset[int]) -> msgspec.json.Decoder[Any]:
    renames = {f"f{at}": name for at, name in enumerate(names)}
    fields = [
        (field, msgspec.Raw, msgspec.Raw(b"null")) if at in as_text else (field, Any, None)
        for at, field in enumerate(renames)
    ]
    row = msgspec.defstruct("Row", fields, rename=renames, gc=False)
    return msgspec.json.Decoder(row, float_hook=read_float)


@cache
def _column_getter(at: int) -> Callable[[list[Any]], list[Any]]:
    """This is twice as fast as `attrgetter`, since the interpreter specialises the lookup."""
    getter: Callable[[list[Any]], list[Any]] = eval(f"lambda rows: [row.f{at} for row in rows]")
    return getter

"""Batches to frames, and back.

A payload of records opens with where they came from: a length, then the source, the lines, the
header, whether they are partial aggregates, and when their file was modified.
"""

import gc
import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from streamgrid.errors import TaskError
from streamgrid.protocol import value_codec
from streamgrid.protocol.frames import MAX_PAYLOAD, PIECE, Frame, Kind
from streamgrid.records.batch import JsonLines, PartialAggregates, Records, Values
from streamgrid.records.formats import json_lines

MAX_WHOLE = 2**20
"""A batch of up to this many bytes arrives as it was emitted."""

_LENGTH = struct.Struct("!I")
_write = msgspec.msgpack.Encoder().encode
_read_origin = msgspec.msgpack.Decoder(
    tuple[bytes, int | list[int], list[bytes], bool, float | None]
).decode


def accept(batch: object) -> bytes | Records:
    if isinstance(batch, Records):
        return batch
    if isinstance(batch, list):
        return Values(batch)
    if isinstance(batch, bytes | bytearray | memoryview):
        return bytes(batch)
    raise TaskError(
        f"ctx.emit() takes bytes or a list of records, not {type(batch).__name__}; "
        "encode text, and put a single record in a list"
    )


def accept_bytes(data: object, call: str, limit: int) -> bytes:
    """Checks what a task has passed to `ctx.CALL()`, which sends it whole."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TaskError(f"ctx.{call}() takes bytes, not {type(data).__name__}")
    if len(whole := bytes(data)) > limit:
        raise TaskError(f"ctx.{call}() takes at most {limit} bytes at a time, not {len(whole)}")
    return whole


def pack(batch: bytes | Records, *, as_json: bool = False) -> list[Frame]:
    """The frames share nothing that the task could still change.

    An empty batch has none, unless it has a header.
    """
    if isinstance(batch, Records):
        return _pack_records(batch, as_json) if batch or batch.header else []
    if 0 < len(batch) <= MAX_WHOLE:
        return [Frame(Kind.BYTES, payload=batch)]
    pieces = (memoryview(batch)[at : at + PIECE] for at in range(0, len(batch), PIECE))
    return [Frame(Kind.BYTES, payload=piece) for piece in pieces]


def unpack(frame: Frame) -> bytes | Records:
    if frame.kind is Kind.BYTES:
        return bytes(frame.payload)
    if isinstance(frame.parsed, Records):
        return frame.parsed
    start = _LENGTH.size + _LENGTH.unpack_from(frame.payload)[0]
    name, lines, header, is_partial, modified = _read_origin(frame.payload[_LENGTH.size : start])
    if frame.kind is Kind.JSON_LINES:
        batch: Records = JsonLines.of(bytes(frame.payload[start:]))
    else:
        kind = PartialAggregates if is_partial else Values
        batch = kind(value_codec.decode(memoryview(frame.payload)[start:]))
    batch.source, *batch.header = (each.decode(errors="surrogatepass") for each in (name, *header))
    batch.lines = range(lines, lines + len(batch)) if isinstance(lines, int) else lines
    batch.modified = modified
    return batch


def as_given(batch: bytes | Records) -> Any:
    """The batch as a user's task gets it."""
    if isinstance(batch, bytes):
        return batch
    return batch.items if isinstance(batch, Values) else batch.decoded()


def _pack_records(batch: Records, as_json: bool) -> list[Frame]:
    kind, body = _body_of(batch, as_json)
    if len(body) > (MAX_WHOLE if kind is Kind.JSON_LINES else PIECE) and len(batch) > 1:
        step = max(1, len(batch) * PIECE // len(body) * 3 // 4)
        parts = (batch[at : at + step] for at in range(0, len(batch), step))
        return [frame for part in parts for frame in _pack_records(part, as_json)]
    name, *header = (each.encode(errors="surrogatepass") for each in (batch.source, *batch.header))
    is_partial = isinstance(batch, PartialAggregates)
    origin = _write((name, _briefly(batch.lines), header, is_partial, batch.modified))
    if len(payload := b"".join((_LENGTH.pack(len(origin)), origin, body))) > MAX_PAYLOAD:
        raise TaskError(f"a record of {len(payload)} bytes is over the limit of {MAX_PAYLOAD}")
    parsed = batch.compact() if isinstance(batch, JsonLines) else None
    return [Frame(kind, payload=payload, parsed=parsed)]


def _body_of(batch: Records, as_json: bool) -> tuple[Kind, bytes]:
    if isinstance(batch, JsonLines):
        return Kind.JSON_LINES, batch.text
    items = batch.items  # writing them comes first, since that refuses whatever is circular
    text = _written(json_lines.write_lines, items) if as_json else None
    if text and (_are_flat(items) or value_codec.is_plain(items)):
        return Kind.JSON_LINES, text
    if (data := _written(value_codec.encode_plain, items)) and value_codec.is_plain(items):
        return Kind.RECORDS, data
    return Kind.RECORDS, value_codec.encode(items, "batch")


def _written(write: Callable[[Any], bytes], items: list[Any]) -> bytes | None:
    try:
        return write(items)
    except (*json_lines.UNWRITABLE, OverflowError):
        return None


def _are_flat(items: list[Any]) -> bool:
    """The garbage collector tracks any dict that holds a list, a dict, or a user's object."""
    return not any(map(gc.is_tracked, items))


def _briefly(lines: Sequence[int]) -> int | Sequence[int]:
    return lines.start if isinstance(lines, range) else lines

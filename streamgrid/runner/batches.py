"""Batches to the payloads of frames, and back."""

from typing import Any

from streamgrid.errors import TaskError
from streamgrid.protocol import values
from streamgrid.protocol.frames import MAX_PAYLOAD, PIECE, Frame, Kind

Payloads = list[bytes | memoryview]

MAX_WHOLE = 2**20
"""Up to this many bytes arrive as they were emitted."""


def split(batch: object) -> tuple[Kind, Payloads]:
    """The payloads share nothing that the task could still change. An empty batch has none."""
    if isinstance(batch, list):
        return Kind.RECORDS, _split_records(batch) if batch else []
    if isinstance(batch, bytes | bytearray | memoryview):
        data = bytes(batch)
        if 0 < len(data) <= MAX_WHOLE:
            return Kind.BYTES, [data]
        return Kind.BYTES, [memoryview(data)[at : at + PIECE] for at in range(0, len(data), PIECE)]
    raise TaskError(
        f"ctx.emit() takes bytes or a list of records, not {type(batch).__name__}; "
        "encode text, and put a single record in a list"
    )


def batch_of(frame: Frame) -> Any:
    return bytes(frame.payload) if frame.kind is Kind.BYTES else values.decode(frame.payload)


def _split_records(records: list[Any]) -> Payloads:
    data = values.encode(records, "batch")
    if len(data) > PIECE and len(records) > 1:
        step = max(1, len(records) * PIECE // len(data) * 3 // 4)
        parts = (records[at : at + step] for at in range(0, len(records), step))
        return [payload for part in parts for payload in _split_records(part)]
    if len(data) > MAX_PAYLOAD:
        raise TaskError(f"a record of {len(data)} bytes is over the limit of {MAX_PAYLOAD}")
    return [data]

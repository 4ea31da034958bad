"""Packs messages into batches, and compresses those as hard as the link leaves time for."""

import math
import struct
import time
from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec

from streamgrid.errors import TaskError
from streamgrid.tasks.compression import zstd

T = TypeVar("T")

_HEADER = struct.Struct("!cI")
"""A batch's kind and length. A channel may deliver a large batch in several pieces."""
_PLAIN, _NEW_STREAM, _SAME_STREAM = b"P", b"N", b"S"
"""Batches share a zstd stream, so that small ones compress well too."""
_LARGEST = 32 * 2**20
_LEVELS, _COSTS = (0, 1, 3, 6, 9), (0, 1, 1.4, 5, 10)
"""zstd's levels, and how long each takes beside the first. At 0 nothing is compressed."""
_PERIOD = 0.25
_HOLD_OFF = 5.0
"""For this long after the link has been full, it is taken to be too slow for plain batches."""
_FASTER_THAN_ZSTD = 150e6


class Packer:
    def __init__(self) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._stream: zstd.ZstdCompressor | None = None
        self._level = 0

    def pack(self, messages: Sequence[object], level: int) -> bytes:
        data, kind = self._encode(messages), _SAME_STREAM
        if not level:
            return _HEADER.pack(_PLAIN, len(data)) + data
        if self._stream is None or level != self._level:
            self._stream, self._level, kind = zstd.ZstdCompressor(level), level, _NEW_STREAM
        data = self._stream.compress(data, zstd.ZstdCompressor.FLUSH_BLOCK)
        return _HEADER.pack(kind, len(data)) + data


class Unpacker(Generic[T]):
    def __init__(self, decoder: msgspec.msgpack.Decoder[list[T]], peer: str) -> None:
        self._decode, self._peer = decoder.decode, peer
        self._stream = zstd.ZstdDecompressor()
        self._begun = b""

    def unpack(self, piece: bytes) -> list[T]:
        """Returns nothing until it has had the last piece of a batch."""
        try:
            batch, self._begun = self._begun + piece, b""
            (kind, length), body = _HEADER.unpack_from(batch), memoryview(batch)[_HEADER.size :]
            if len(body) < length <= _LARGEST:
                self._begun = batch
                return []
            if kind == _NEW_STREAM:
                self._stream = zstd.ZstdDecompressor()
            return self._decode(body if kind == _PLAIN else self._stream.decompress(body, _LARGEST))
        except (TypeError, EOFError, struct.error, zstd.ZstdError, msgspec.DecodeError) as error:
            raise TaskError(
                f"it was sent something that {self._peer} would not ({error})"
            ) from None


class LevelControl:
    """Raises the level while the sender waits for the link, and lowers it while the link waits.

    It does not lower a level that takes little of the time, as among small files, since the link
    would be no busier for it and the next large file would need it again.
    """

    def __init__(self) -> None:
        self.receiver_load = 0.0
        """A sender that waits for a busy receiver gains nothing by compressing."""
        self.rate = 0.0
        """The packed bytes that have lately been sent in a second."""
        self._step = _LEVELS.index(3)
        self._began: float | None = None
        self._packing = self._waiting = self._size = 0.0
        self._link_was_full_at = -math.inf

    @property
    def level(self) -> int:
        return _LEVELS[self._step]

    def note_batch(self, size: int, packing: float) -> None:
        """`packing` is CPU time, which does not grow when the machine is busy with other work."""
        self._began = self._began or time.monotonic()
        self._size += size
        self._packing += packing

    def note_wait(self, seconds: float) -> None:
        """Says how long the latest batch had to wait for room."""
        if self._began is None:
            return
        self._waiting += seconds
        if (period := (now := time.monotonic()) - self._began) < _PERIOD:
            return
        self.rate, has_waited = self._size / period, self._waiting > 0.1 * period
        if self.rate > _FASTER_THAN_ZSTD:
            self._step = max(self._step - 1, 0)
        elif has_waited and self.receiver_load < 0.85:
            self._link_was_full_at = now
            self._step += self._could_afford_more()
        elif not has_waited and self._packing > 0.4 * period:
            may_be_plain = now > self._link_was_full_at + _HOLD_OFF
            self._step -= self._step > (0 if may_be_plain else 1)
        self.pause()

    def pause(self) -> None:
        """A time in which there is nothing to send says nothing of the link."""
        self._began, self._packing, self._waiting, self._size = None, 0.0, 0.0, 0.0

    def _could_afford_more(self) -> bool:
        if self._step in (0, len(_LEVELS) - 1):
            return self._step == 0
        cost, next_cost = _COSTS[self._step : self._step + 2]
        return self._waiting > self._packing * next_cost / cost

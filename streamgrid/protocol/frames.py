"""Frames, the unit on every connection between workers: kind, number, length, lineage, payload."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Self

from streamgrid.errors import ProtocolError

HEADER = struct.Struct("!BQIh")
NO_LINEAGE = -1
MAX_PAYLOAD = 16 * 2**20
"""Only a single large record makes a frame this big."""
PIECE = 256 * 2**10
"""Anything too large for one frame is cut into pieces of this size."""
MAX_PIECE = 2**20
"""The largest payload on a socket. A bond cuts larger frames up."""


class Kind(IntEnum):
    # From producer to consumer: numbered, and kept until consumed.
    BYTES = 1
    RECORDS = 2
    END = 3
    BARRIER = 4
    JSON_LINES = 5
    TICK = 6
    ACCESS = 7
    BREAK = 8
    """Marks the boundary between two files in a stream of bytes."""
    # About a channel's present connection.
    READY = 16
    RESUME = 17
    ACK = 18
    MARK = 19
    """Its number is a count of frames, and its payload a moment by the consumer's clock."""
    # Outside any channel.
    MESSAGE = 32
    CHUNK = 33
    PING = 34
    PONG = 35
    # On the connections of a bond, which carry all of the above.
    PIECE = 48
    """Its number is the offset of its payload in the bond's stream."""
    RECEIPT = 49
    """Its number is how many bytes have been read from this connection."""
    WIDTH = 50
    """Its number is how many connections the sender wants on this path."""

    @property
    def is_numbered(self) -> bool:
        return self < Kind.READY


class Frame(NamedTuple):
    kind: Kind
    number: int = 0
    payload: bytes | memoryview = b""
    lineage: int = NO_LINEAGE
    """Which of the paths from a source the frame has come by."""
    parsed: object = None
    """Spares a consumer in the same process from reading the payload. It is never sent."""

    @property
    def header(self) -> bytes:
        return HEADER.pack(self.kind, self.number, len(self.payload), self.lineage)

    @property
    def size(self) -> int:
        return HEADER.size + len(self.payload)


_POSITION, _RECEIPT = struct.Struct("!QQd"), struct.Struct("!QQII")
_MOMENT = struct.Struct("!d")


class ConsumerPosition(NamedTuple):
    """Where a consumer is: the payload of RESUME and ACK."""

    consumed: int
    """The number of frames handed to the task."""
    received: int
    """The number of frames that have arrived whole."""
    clock: float = 0.0
    """The consumer's monotonic time."""

    def pack(self) -> bytes:
        return _POSITION.pack(*self)

    @classmethod
    def unpack(cls, payload: bytes | memoryview) -> Self:
        if len(payload) < _POSITION.size:
            raise ProtocolError("a position is cut short")
        consumed, received, clock = _POSITION.unpack_from(payload)
        return cls(consumed, received, _finite(clock))


def pack_moment(moment: float) -> bytes:
    return _MOMENT.pack(moment)


def unpack_moment(payload: bytes | memoryview) -> float:
    if len(payload) < _MOMENT.size:
        raise ProtocolError("a mark is cut short")
    return _finite(*_MOMENT.unpack_from(payload))


def _finite(time: float) -> float:
    if not abs(time) < 2**64:
        raise ProtocolError(f"{time} is not a time")
    return time


class Receipt(NamedTuple):
    """The payload of RECEIPT."""

    arrived: int
    """The first byte of the bond's stream that has not arrived."""
    limit: int
    """The first byte for which there is no room."""
    held_for: float
    """The seconds from the last read until this receipt."""
    reordered: int
    """How many packets the kernel has seen arrive out of order."""

    def pack(self) -> bytes:
        microseconds = min(round(self.held_for * 1e6), 2**32 - 1)
        return _RECEIPT.pack(self.arrived, self.limit, microseconds, self.reordered)

    @classmethod
    def unpack(cls, payload: bytes | memoryview) -> Self:
        if len(payload) < _RECEIPT.size:
            raise ProtocolError("a receipt is cut short")
        arrived, limit, microseconds, reordered = _RECEIPT.unpack_from(payload)
        return cls(arrived, limit, microseconds / 1e6, reordered)


class FrameParser:
    """Cuts a socket's bytes into frames. They are read straight into `buffer()`."""

    _READ_AHEAD = 16 * 2**10

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(self._READ_AHEAD))
        self._start = self._end = 0
        self._awaited = HEADER.size

    @property
    def partial(self) -> int:
        """How many bytes have come of a frame that is not whole yet."""
        return self._end - self._start

    def buffer(self) -> memoryview:
        """Returns free space for several small frames, or for exactly the rest of a large one.

        So large frames all pass through the same memory, which stays in the processor's cache.
        """
        size = max(self._awaited, self._READ_AHEAD)
        if self._start or size > len(self._buffer):
            partial = self._buffer[self._start : self._end]
            if size > len(self._buffer):
                self._buffer = memoryview(bytearray(size))
            self._buffer[: len(partial)] = partial
            self._start, self._end = 0, len(partial)
        return self._buffer[self._end : size]

    def advance(self, count: int) -> Iterator[Frame]:
        """Yields the frames that `count` more bytes in the buffer complete."""
        self._end += count
        while self._end - self._start >= HEADER.size:
            kind, number, length, lineage = _read_header(self._buffer, self._start, MAX_PIECE)
            self._awaited = HEADER.size + length
            stop = self._start + self._awaited
            if stop > self._end:
                return
            payload = bytes(self._buffer[stop - length : stop])
            self._start, self._awaited = stop, HEADER.size
            yield Frame(kind, number, payload, lineage)


class FrameAssembler:
    """Cuts a bond's stream into frames. A payload that comes as one piece is not copied."""

    def __init__(self) -> None:
        self._header: tuple[Kind, int, int, int] | None = None
        self._parts: list[bytes | memoryview] = []
        self._missing = HEADER.size

    def feed(self, data: bytes | memoryview) -> Iterator[Frame]:
        """`data` is not copied until its frame is whole, so it must not change."""
        at = 0
        while len(data) - at >= self._missing:
            stop = at + self._missing
            self._parts.append(data if stop - at == len(data) else memoryview(data)[at:stop])
            whole, self._parts, at = b"".join(self._parts), [], stop
            if self._header is None:
                self._header = _read_header(whole, 0, MAX_PAYLOAD)
                self._missing = self._header[2]
            else:
                kind, number, _, lineage = self._header
                self._header, self._missing = None, HEADER.size
                yield Frame(kind, number, whole, lineage)
        if at < len(data):
            self._parts.append(memoryview(data)[at:])
            self._missing -= len(data) - at
            if len(self._parts) > _MAX_PARTS:
                self._parts = [b"".join(self._parts)]


def _read_header(data: bytes | memoryview, at: int, largest: int) -> tuple[Kind, int, int, int]:
    code, number, length, lineage = HEADER.unpack_from(data, at)
    if code not in _KINDS:
        raise ProtocolError(f"unknown kind of frame {code}")
    if length > largest:
        raise ProtocolError(f"a frame of {length} bytes is over the limit of {largest}")
    return _KINDS[code], number, length, lineage


_KINDS = {kind.value: kind for kind in Kind}
_MAX_PARTS = 2**14
"""Beyond this they are joined, so that tiny pieces take no more memory than large ones."""

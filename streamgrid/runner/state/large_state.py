"""State of any size as a stream of bounded pieces. This is a stored format.

A piece is a header and a payload. A small value is one WHOLE piece. A large container is an OPEN
piece, which holds an empty one of its kind; then its items, in runs, or singly if they are large
themselves; and then CLOSE. A mapping's items are its keys and values by turns.

So no buffer ever holds all of a state, and a large `bytes` is not even copied. A state travels as
chunks of these pieces, to a successor and to or from a checkpoint alike: see `EncodedState.send`
and `receive_state`.
"""

import struct
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from itertools import chain, islice
from typing import Any

from streamgrid.errors import ProtocolError, StreamgridError
from streamgrid.protocol import value_codec
from streamgrid.protocol.checkpoints import StateHandle
from streamgrid.protocol.frames import PIECE

Buffer = bytes | memoryview

LARGE = 2**20
_RUN = 8192
_SCALAR = 9
_LOOKS = 512
_SAMPLE = 32
_HEADER = struct.Struct("!BQ")
_MAPPINGS = frozenset({dict, Counter, OrderedDict, defaultdict})
_DIVISIBLE = _MAPPINGS | {list, tuple, set, frozenset, deque, str, bytes, bytearray}


class _Op(IntEnum):
    WHOLE = 1
    OPEN = 2
    RUN = 3
    BYTES = 4
    CLOSE = 5


class DamagedStateError(StreamgridError):
    """A stored state is gone, or is not what was stored."""


class EncodedState:
    """A state as it was at one instant. Raises UnencodableError if it cannot travel."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.is_empty = not state
        self._buffers: list[Buffer] = []
        try:
            self._add(state, value_codec.MAX_DEPTH)
        except value_codec.UnencodableError:
            value_codec.encode(state, "ctx.state")  # which can point at the culprit
            raise
        self.size = sum(map(len, self._buffers))

    def chunks(self) -> Iterator[Buffer]:
        for buffer in self._buffers:
            yield from (memoryview(buffer)[at : at + PIECE] for at in range(0, len(buffer), PIECE))

    async def send(self, write: Callable[[Buffer], Awaitable[None]]) -> None:
        for chunk in self.chunks():
            await write(chunk)

    def decoded(self) -> dict[str, Any]:
        assembler = StateAssembler()
        for chunk in self.chunks():
            assembler.feed(chunk)
        return assembler.finish()

    def _add(self, value: Any, depth: int) -> None:
        if depth == 0:
            raise value_codec.UnencodableError("ctx.state is nested too deeply")
        if type(value) not in _DIVISIBLE or weigh(value) <= LARGE:
            self._put(_Op.WHOLE, value_codec.encode(value))
            return
        self._put(_Op.OPEN, value_codec.encode(_emptied(value)))
        if isinstance(value, str):
            for at in range(0, len(value), LARGE):
                self._put(_Op.WHOLE, value_codec.encode(value[at : at + LARGE]))
        elif isinstance(value, bytes | bytearray):
            data = memoryview(bytes(value))
            for at in range(0, len(data), LARGE):
                self._put(_Op.BYTES, data[at : at + LARGE])
        else:
            paired = type(value) in _MAPPINGS
            items = iter(value.items() if paired else value)
            while run := list(islice(items, _RUN)):
                self._add_run(run, paired, depth - 1)
        self._put(_Op.CLOSE, b"")

    def _add_run(self, run: list[Any], paired: bool, depth: int) -> None:
        if weigh(run) <= LARGE:
            self._put(
                _Op.RUN, value_codec.encode(list(chain.from_iterable(run)) if paired else run)
            )
        elif half := len(run) // 2:
            self._add_run(run[:half], paired, depth)
            self._add_run(run[half:], paired, depth)
        else:
            for item in run[0] if paired else run:
                self._add(item, depth)

    def _put(self, op: _Op, payload: Buffer) -> None:
        self._buffers += _HEADER.pack(op, len(payload)), payload


class StateAssembler:
    """Rebuilds a state from its chunks, however they are cut. Damage raises ProtocolError."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._open: list[tuple[Any, list[Any]]] = [(None, [])]

    def feed(self, chunk: Buffer) -> None:
        self._unread += chunk
        while len(self._unread) >= _HEADER.size:
            op, length = _HEADER.unpack_from(self._unread)
            if (end := _HEADER.size + length) > len(self._unread):
                return
            payload = bytes(memoryview(self._unread)[_HEADER.size : end])
            del self._unread[:end]
            try:
                self._take(_Op(op), payload)
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                raise ProtocolError(f"cannot decode a state: {error!r}") from None

    def finish(self) -> dict[str, Any]:
        match self._open:
            case [(None, [dict() as state])] if not self._unread:
                return state
        raise ProtocolError("a state is cut short")

    def _take(self, op: _Op, payload: bytes) -> None:
        empty, items = self._open[-1]
        match op:
            case _Op.WHOLE:
                items.append(value_codec.decode(payload))
            case _Op.OPEN:
                self._open.append((value_codec.decode(payload), []))
            case _Op.RUN:
                items += value_codec.decode(payload)
            case _Op.BYTES:
                items.append(payload)
            case _Op.CLOSE:
                self._open[-2][1].append(_filled(empty, items))
                self._open.pop()


async def receive_state(
    read: Callable[[], Awaitable[Buffer]], stored_as: StateHandle | None = None
) -> dict[str, Any]:
    await receive_chunks(read, (assembler := StateAssembler()).feed, stored_as)
    return assembler.finish()


async def receive_chunks(
    read: Callable[[], Awaitable[Buffer]],
    feed: Callable[[Buffer], None],
    stored_as: StateHandle | None = None,
) -> None:
    """Reads chunks up to an empty one. A state that has been stored must match its handle.

    Only the checksum can say that a state is damaged. Decoding may fail for want of memory.
    """
    size, crc32 = 0, 0
    trouble: ProtocolError | None = None
    while chunk := await read():
        if stored_as:
            size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
        try:
            if not trouble:
                feed(chunk)
        except ProtocolError as error:
            trouble = error
    if stored_as and (size, crc32) != (stored_as.size, stored_as.crc32):
        raise DamagedStateError("its saved state does not match its checksum")
    if trouble:
        raise trouble


def weigh(value: object, looks: int = _LOOKS) -> int:
    """About how many bytes `value` would be once encoded.

    It scales up a sample of each container, so that it takes the same time for any size.
    """
    if isinstance(value, bytes | bytearray | str):
        return len(value)
    if not isinstance(value, Collection) or not len(value):
        return _SCALAR
    if looks < 1:
        return _SCALAR * len(value)
    sample = _sample(value, min(looks, _SAMPLE))
    looks = (looks - 1) // len(sample)
    weight = sum(weigh(item, looks) for item in sample)
    if isinstance(value, Mapping):
        weight += sum(weigh(value[key], looks) for key in sample)
    return weight * len(value) // len(sample)


def _sample(items: Collection[object], count: int) -> Sequence[object]:
    if isinstance(items, list | tuple):
        return items[:: -(-len(items) // count)]
    return list(islice(items, count))


def _emptied(container: Any) -> Any:
    if isinstance(container, defaultdict):
        return defaultdict(container.default_factory)
    return deque(maxlen=container.maxlen) if isinstance(container, deque) else type(container)()


def _filled(empty: Any, items: list[Any]) -> Any:
    if isinstance(empty, str | bytes | bytearray):
        return empty.join(items)
    if isinstance(empty, deque):
        return deque(items, empty.maxlen)
    if not isinstance(empty, Mapping):
        return type(empty)(items)
    update: Any = OrderedDict.update if isinstance(empty, OrderedDict) else dict.update
    update(empty, zip(items[::2], items[1::2], strict=True))  # a Counter's own would add up
    return empty

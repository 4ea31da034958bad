"""A task's state on its way to and from the coordinator's checkpoints.

A small state rides in reports and orders. A large one gets a bond of its own, straight from the
runner, so that it uses every uplink and never queues in front of its worker's heartbeats.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from streamgrid.concurrency import Backoff
from streamgrid.errors import ConnectError, ProtocolError
from streamgrid.protocol import messages
from streamgrid.protocol.checkpoints import StateHandle
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import (
    Accepted,
    FetchState,
    JoinBond,
    Message,
    Refused,
    RunnerSetup,
    StateGone,
    Stored,
    StoreKeyed,
    StoreState,
)
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.runner.state.keyed.blocks import send_block
from streamgrid.runner.state.large_state import (
    Buffer,
    DamagedStateError,
    EncodedState,
    StateAssembler,
    receive_chunks,
)
from streamgrid.transport.multipath.bonds import Bonds
from streamgrid.transport.net import dial
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.devices import is_this_host
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security.tls import Tls

INLINE = 16 * 2**10
_HEAD_START = 1.0
"""A transfer that is over within these seconds costs the dearer uplinks not even a handshake."""


class StateGoneError(ConnectError):
    """The coordinator no longer has what some changes were to build on."""


@dataclass
class CheckpointClient:
    setup: RunnerSetup
    tls: Tls
    limiter: RateLimiter
    bonds: Bonds
    uplinks: Callable[[], Sequence[Uplink] | None]
    """Returns those that are usable now."""

    async def store(self, state: EncodedState, task: str, epoch: int, round: int) -> StateHandle:
        """Raises ConnectError if the coordinator does not take the state."""
        if state.size <= INLINE:
            data = b"".join(state.chunks())
            return StateHandle(state.size, zlib.crc32(data), data)
        crc32 = 0

        async def write(chunk: Buffer) -> None:
            nonlocal crc32
            crc32 = zlib.crc32(chunk, crc32)
            bond.send(Frame(Kind.CHUNK, payload=chunk))
            await bond.drain()

        async with self._asking(StoreState(self.setup.job, task, epoch, round, state.size)) as bond:
            if isinstance(answer := await bond.receive_message(), Accepted):
                await state.send(write)
                answer = await bond.receive_message()
        return StateHandle(state.size, crc32, file=_file_in(answer))

    async def store_keyed(
        self, request: StoreKeyed, blocks: AsyncIterator[bytes], inline: int
    ) -> StateHandle:
        """Returns the file's handle with the blocks added, or holds up to `inline` bytes itself.

        Raises ConnectError if the coordinator does not take them.
        """
        first = b""
        while len(first) <= inline:
            if (block := await anext(blocks, None)) is None:
                return StateHandle(len(first), zlib.crc32(first), first)
            first += block
        size, crc32 = (request.log.size, request.log.crc32) if request.log else (0, 0)
        async with self._asking(request) as bond:
            if isinstance(answer := await bond.receive_message(), Accepted):
                block = first
                while block:
                    size, crc32 = size + len(block), zlib.crc32(block, crc32)
                    await send_block(bond, block)
                    block = await anext(blocks, b"")
                bond.send(Frame(Kind.CHUNK))
                answer = await bond.receive_message()
        return StateHandle(size, crc32, file=_file_in(answer))

    async def fetch(self, task: str, handle: StateHandle) -> dict[str, Any]:
        await self.fetch_into(task, handle, (assembler := StateAssembler()).feed)
        return assembler.finish()

    async def fetch_into(
        self, task: str, handle: StateHandle, feed: Callable[[Buffer], None]
    ) -> None:
        """Waits for the coordinator for as long as it takes. Raises DamagedStateError."""
        backoff, once = Backoff(0.05, 2.0), _FedOnce(feed)
        while True:
            with suppress(ConnectError):
                await self._read(task, handle, once.feed)
                return
            once.rewind()
            await backoff.pause()

    async def _read(self, task: str, handle: StateHandle, feed: Callable[[Buffer], None]) -> None:
        if handle.file is None:
            chunks = iter([handle.data or b""])

            async def read() -> bytes:
                return next(chunks, b"")

            await receive_chunks(read, feed, handle)
            return
        async with self._asking(FetchState(self.setup.job, task, handle.file, handle.size)) as bond:
            await receive_chunks(partial(_next_chunk, bond), feed, handle)

    @asynccontextmanager
    async def _asking(self, request: Message) -> AsyncIterator[Connection]:
        bond = await self.bonds.open(_Dialler(self, time.monotonic()))
        try:
            bond.send_message(request)
            yield bond
        finally:
            bond.send_message(Accepted())  # or the coordinator would wait for us to dial again
            bond.abort()


class _FedOnce:
    """Passes over what an earlier try has brought. Changes made twice would reorder the keys."""

    def __init__(self, feed: Callable[[Buffer], None]) -> None:
        self._feed = feed
        self._position = self._fed = 0
        self._trouble: ProtocolError | None = None

    def rewind(self) -> None:
        self._position = 0

    def feed(self, chunk: Buffer) -> None:
        if self._trouble:
            raise self._trouble
        known, self._position = self._fed - self._position, self._position + len(chunk)
        if known < len(chunk):
            self._fed = self._position
            try:
                self._feed(memoryview(chunk)[known:])
            except ProtocolError as error:
                self._trouble = error
                raise


@dataclass
class _Dialler:
    client: CheckpointClient
    began: float

    def paths(self) -> list[Path]:
        address, uplinks = self.client.setup.coordinator, self.client.uplinks()
        if uplinks is None or is_this_host(Address.parse(address).host):
            return [Path(address)]
        return [Path(address, uplink=each) for each in uplinks]

    async def dial(self, path: Path, request: JoinBond) -> Connection:
        client = self.client
        if path.uplink and any(each.cost < path.uplink.cost for each in client.uplinks() or ()):
            await asyncio.sleep(max(0.0, self.began + _HEAD_START - time.monotonic()))
        return await dial.dial_checkpoints(
            client.tls, client.setup.worker, path, client.limiter, request
        )


def _file_in(answer: Message) -> str:
    if isinstance(answer, StateGone):
        raise StateGoneError(answer.reason)
    if not isinstance(answer, Stored):
        raise ConnectError(answer.reason if isinstance(answer, Refused) else "no receipt came")
    return answer.file


async def _next_chunk(bond: Connection) -> Buffer:
    await asyncio.sleep(0)  # many chunks may be waiting, and the runner has other work too
    frame = await bond.receive(Kind.CHUNK, Kind.MESSAGE)
    if frame.kind is Kind.CHUNK:
        return frame.payload
    if isinstance(message := messages.decode(frame.payload), Refused):
        raise DamagedStateError(f"its saved state is gone: {message.reason}")
    raise messages.unexpected(message)

"""What a moving task takes with it, and how that crosses to its successor.

The successor leads the `rendezvous`. While the task still runs, its keyed state is copied ahead.
Once it has parked come the snapshot, the rest of the keyed state and `ctx.state`, in chunks. Then,
for each output, come the frames that its consumer has yet to take, which is why a task need never
emit the same thing twice. They go newest first: the consumer is still taking the oldest, and
whatever it has taken need not be sent at all. An empty chunk ends each of these parts.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal
from streamgrid.errors import ConnectError, TaskError, UnreachableError
from streamgrid.protocol import messages
from streamgrid.protocol.assignments import Order, Peer
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import (
    Accepted,
    AwaitState,
    CaughtUp,
    PassEnded,
    RunnerSetup,
    StateFollows,
)
from streamgrid.protocol.status import CopyProgress, Counters
from streamgrid.runner.instance.channels import Channels
from streamgrid.runner.instance.events import HandOver
from streamgrid.runner.instance.failures import StrandedError
from streamgrid.runner.state.keyed.blocks import BlockReader, send_block
from streamgrid.runner.state.keyed.chain import ChainPosition
from streamgrid.runner.state.keyed.changes import Capture
from streamgrid.runner.state.keyed.copy_ahead import CopyAhead
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.runner.state.large_state import Buffer, receive_chunks, receive_state
from streamgrid.transport.channel.buffers import Inbox, Outbox
from streamgrid.transport.net.connection import Connection
from streamgrid.units import format_duration


class InputPosition(Struct, frozen=True):
    consumed: int
    ended: bool


class HandoverSnapshot(Struct, frozen=True):
    """All that a task takes with it, but for its state and its frames."""

    counters: Counters
    inputs: dict[str, InputPosition]
    emitted: dict[str, int]
    """How many frames each output has been given."""
    barrier: int
    """The latest round that the task has passed."""
    result: bytes | None
    """Set if the coroutine has returned, and only its last frames are left to deliver."""
    chain: ChainPosition


class ArrivedTask(NamedTuple):
    snapshot: HandoverSnapshot
    state: dict[str, Any]
    parked_at: float
    """When the task parked, by the successor's clock."""


class _Copy(NamedTuple):
    successor: int
    ahead: CopyAhead
    task: asyncio.Task[None]


class Succession:
    """An instance's connections to its predecessor and to its successors."""

    def __init__(
        self,
        setup: RunnerSetup,
        channels: Channels,
        background: BackgroundTasks,
        store: KeyedStore,
        changed: Signal,
    ) -> None:
        self._store = store
        self._changed = changed
        self._copy: _Copy | None = None
        self._idle_since: int | None = None
        """What had been received when the copy caught up, until the task has parked."""
        self._setup = setup
        self._rendezvous = channels.rendezvous
        self._channels = channels
        self._background = background
        self._from_predecessor: Connection | None = None
        self._to_successors: dict[int, Connection] = {}
        self._preparing: int | None = None
        """The epoch of the successor that is making its connections."""
        self._calling: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._stop_copying()
        for connection in (*self._to_successors.values(), self._from_predecessor):
            if connection:
                connection.abort()

    # As a successor.

    @property
    def bytes_received(self) -> int:
        received = self._from_predecessor.bytes_received if self._from_predecessor else 0
        return self._idle_since or received

    async def take_over(
        self, order: Order, predecessor: Peer, on_prepared: Callable[[], None]
    ) -> ArrivedTask:
        """Puts the channels where the predecessor's were, and returns the rest of the task."""
        try:
            async with asyncio.timeout(limit := self._setup.connect_timeout):
                connection = await self._prepare(order, predecessor)
        except TimeoutError:
            raise TaskError(
                f'worker "{self._setup.worker}" could not make its connections within its '
                f"connect_timeout of {format_duration(limit)}"
            ) from None
        try:
            asked_at = time.monotonic()
            connection.send_message(AwaitState(predecessor.epoch, order.epoch))
            await connection.receive_message()
            round_trip = time.monotonic() - asked_at
            header = await self._receive_copy(connection, on_prepared)
            return await self._receive(connection, header, round_trip)
        except ConnectError as error:
            raise TaskError(f'the hand-over from "{predecessor.worker}" broke: {error}') from None
        finally:
            connection.abort()

    async def _prepare(self, order: Order, predecessor: Peer) -> Connection:
        peers, prepare = (order.inputs | order.outputs).values(), self._channels.prepare
        await prepare(peer for peer in peers if peer.worker != predecessor.worker)
        try:
            await prepare(peer for peer in peers if peer.worker == predecessor.worker)
            self._from_predecessor = await self._rendezvous.connect(predecessor, is_only_try=True)
        except UnreachableError as error:
            raise StrandedError(str(error)) from None
        self._from_predecessor.expect_data()
        return self._from_predecessor

    async def _receive_copy(
        self, connection: Connection, on_caught_up: Callable[[], None]
    ) -> StateFollows:
        reader = BlockReader(self._store)
        while True:
            frame = await connection.receive(Kind.CHUNK, Kind.MESSAGE)
            if frame.kind is Kind.CHUNK:
                reader.feed(frame.payload)
                await asyncio.sleep(0)
                continue
            match message := messages.decode(frame.payload):
                case PassEnded():
                    connection.send_message(Accepted())
                case CaughtUp():
                    self._idle_since = connection.bytes_received
                    on_caught_up()
                case StateFollows():
                    self._idle_since = None
                    return message
                case _:
                    raise messages.unexpected(message)

    async def _receive(
        self, connection: Connection, header: StateFollows, round_trip: float
    ) -> ArrivedTask:
        async def read() -> Buffer:
            return (await connection.receive(Kind.CHUNK)).payload

        parked_at = time.monotonic() - round_trip / 2 - header.parked_for
        await receive_chunks(read, (encoded := bytearray()).extend)
        snapshot = msgspec.msgpack.decode(encoded, type=HandoverSnapshot)
        await receive_chunks(read, (reader := BlockReader(self._store)).feed)
        reader.finish()
        state = await receive_state(read)
        for name, position in snapshot.inputs.items():
            self._channels.inputs[name].inbox = Inbox(position.consumed, position.ended)
        for name, emitted in snapshot.emitted.items():
            backlog = deque[Frame]()
            while (frame := await connection.receive(*Kind)).kind is not Kind.CHUNK:
                backlog.appendleft(frame)
            self._channels.outputs[name].outbox = Outbox(emitted - len(backlog), backlog)
        return ArrivedTask(snapshot, state, parked_at)

    # As a predecessor.

    @property
    def copy_progress(self) -> CopyProgress | None:
        return self._copy.ahead.progress if self._copy else None

    def slows_task(self) -> bool:
        return self._copy is not None and self._copy.ahead.holds_task

    def follow(self, order: Order) -> None:
        successor = order.successor
        if self._copy and self._copy.successor != (
            successor.epoch if successor else order.park_for
        ):
            self.dismiss(self._copy.successor)
        if successor and successor.epoch == self._preparing:
            return
        self._stop_calling()
        self._preparing = successor.epoch if successor else None
        is_awaited = successor and successor.epoch not in self._to_successors
        if successor and is_awaited and self._rendezvous.calls_back(successor):
            self._calling = self._background.spawn(self._call_back(successor))
        self._copy_if_ordered()

    def expect_successor(self, request: AwaitState, connection: Connection) -> None:
        if request.successor == self._preparing:
            self._stop_calling()
        self.dismiss(request.successor)
        live = {epoch: each for epoch, each in self._to_successors.items() if not each.lost}
        self._to_successors = live | {request.successor: connection}
        connection.expect_data()  # or a guest's receipts would use up its quota
        connection.send_message(Accepted())
        self._copy_if_ordered()

    def hand_over(self, parked: HandOver, counters: Counters, chain: ChainPosition) -> None:
        """The task must stay parked until `dismiss` or `close`, since its frames are read later."""
        inboxes = {name: receiver.inbox for name, receiver in self._channels.inputs.items()}
        snapshot = HandoverSnapshot(
            counters,
            {name: InputPosition(inbox.consumed, inbox.ended) for name, inbox in inboxes.items()},
            {name: sender.outbox.emitted for name, sender in self._channels.outputs.items()},
            parked.barrier,
            parked.result,
            chain,
        )
        if (connection := self._to_successors.get(parked.successor)) and (copy := self._copy):
            copy.task.cancel()
            rest = copy.ahead.last_pass()
            sending = self._background.spawn(self._send(connection, snapshot, parked, rest))
            sending.add_done_callback(lambda _: rest.close())
            self._copy = copy._replace(task=sending)

    def dismiss(self, successor: int) -> None:
        if self._copy and self._copy.successor == successor:
            self._stop_copying()
        if connection := self._to_successors.pop(successor, None):
            connection.abort()

    def _copy_if_ordered(self) -> None:
        """Nothing is sent to a successor before an order names it."""
        successor = self._preparing
        if successor and not self._copy and (connection := self._to_successors.get(successor)):
            ahead = CopyAhead(self._store, connection, self._changed.notify)
            self._copy = _Copy(successor, ahead, self._background.spawn(ahead.run()))

    def _stop_copying(self) -> None:
        if copy := self._copy:
            self._copy = None
            copy.task.cancel()
            copy.ahead.close()

    async def _call_back(self, successor: Peer) -> None:
        backoff = Backoff(0.01, 0.1)
        await self._rendezvous.give_head_start(successor)
        while True:
            with suppress(ConnectError):
                connection, request = await self._rendezvous.call_back(successor, AwaitState)
                self.expect_successor(request, connection)
                return
            await backoff.pause()

    def _stop_calling(self) -> None:
        if self._calling:
            self._calling.cancel()

    async def _send(
        self, connection: Connection, snapshot: HandoverSnapshot, parked: HandOver, rest: Capture
    ) -> None:
        async def write(chunk: Buffer) -> None:
            connection.send(Frame(Kind.CHUNK, payload=chunk))
            await connection.drain()

        # A broken connection is the successor's to report: only it knows whether it got everything.
        with suppress(ConnectError):
            connection.send_message(StateFollows(time.monotonic() - parked.parked_at))
            for part in [(msgspec.msgpack.encode(snapshot), 0)], rest.blocks():
                for block, _ in part:
                    await send_block(connection, block)
                connection.send(Frame(Kind.CHUNK))
            await parked.state.send(write)
            connection.send(Frame(Kind.CHUNK))
            for name in snapshot.emitted:
                outbox = self._channels.outputs[name].outbox
                for frame in reversed(outbox.frames):
                    if frame.number < outbox.consumed:
                        break
                    connection.send(frame)
                    await connection.drain()
                connection.send(Frame(Kind.CHUNK))

"""What a moving task takes with it, and how that crosses to its successor.

The successor dials its predecessor, if it can. First come the snapshot and the state, in chunks.
Then, for each output, come the frames that its consumer has yet to take, which is why a task need
never emit the same thing twice. They go newest first: the consumer is still taking the oldest, and
whatever it has taken need not be sent at all. An empty chunk ends the state, and each output.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal
from streamgrid.errors import ConnectError, TaskError, UnreachableError
from streamgrid.protocol import messages
from streamgrid.protocol.assignments import Order, Peer
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import Accepted, AwaitState, OfferState, RunnerSetup, StateFollows
from streamgrid.protocol.status import Counters
from streamgrid.runner.instance.channels import Channels, Dial
from streamgrid.runner.instance.events import HandOver
from streamgrid.runner.instance.failures import StrandedError
from streamgrid.runner.state.large_state import Buffer, receive_state
from streamgrid.transport.channel.buffers import Inbox, Outbox
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.dial import REACH_TIMEOUT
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


class ArrivedTask(NamedTuple):
    snapshot: HandoverSnapshot
    state: dict[str, Any]
    parked_at: float
    """When the task parked, by the successor's clock."""


class Succession:
    """An instance's connections to its predecessor and to its successors."""

    def __init__(
        self, setup: RunnerSetup, dial: Dial, channels: Channels, background: BackgroundTasks
    ) -> None:
        self._setup = setup
        self._dial = dial
        self._channels = channels
        self._background = background
        self._changed = Signal()
        self._from_predecessor: Connection | None = None
        self._to_successors: dict[int, Connection] = {}
        self._preparing: Peer | None = None

    def close(self) -> None:
        for connection in (*self._to_successors.values(), self._from_predecessor):
            if connection:
                connection.abort()

    # As a successor.

    @property
    def bytes_received(self) -> int:
        return self._from_predecessor.bytes_received if self._from_predecessor else 0

    def expect_predecessor(self, connection: Connection) -> None:
        if self._from_predecessor:
            connection.abort()
        else:
            self._from_predecessor = connection
            self._changed.notify()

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
            on_prepared()
            return await self._receive(connection, round_trip)
        except ConnectError as error:
            raise TaskError(f'the hand-over from "{predecessor.worker}" broke: {error}') from None
        finally:
            connection.abort()

    async def _prepare(self, order: Order, predecessor: Peer) -> Connection:
        peers, prepare = (order.inputs | order.outputs).values(), self._channels.prepare
        await prepare(peer for peer in peers if peer.worker != predecessor.worker)
        try:
            await prepare(peer for peer in peers if peer.worker == predecessor.worker)
            return await self._meet(predecessor)
        except UnreachableError as error:
            raise StrandedError(str(error)) from None

    async def _meet(self, predecessor: Peer) -> Connection:
        if predecessor.listens:
            self._from_predecessor = await self._dial(predecessor)
        await self._changed.within(2 * REACH_TIMEOUT, lambda: self._from_predecessor)
        if not self._from_predecessor:
            raise UnreachableError(
                f'worker "{predecessor.worker}" did not get through to "{self._setup.worker}"'
            )
        self._from_predecessor.expect_data()
        return self._from_predecessor

    async def _receive(self, connection: Connection, round_trip: float) -> ArrivedTask:
        async def read() -> Buffer:
            return (await connection.receive(Kind.CHUNK)).payload

        header = await connection.receive_message()
        if not isinstance(header, StateFollows):
            raise messages.unexpected(header)
        parked_at = time.monotonic() - round_trip / 2 - header.parked_for
        snapshot = msgspec.msgpack.decode(await read(), type=HandoverSnapshot)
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

    def follow(self, order: Order) -> None:
        """A worker that does not listen has to dial a successor while that prepares."""
        earlier, self._preparing = self._preparing, order.successor
        if order.successor and order.successor != earlier and not self._setup.listens:
            self._background.spawn(self._call_on(order.successor))

    def expect_successor(self, request: AwaitState, connection: Connection) -> None:
        self.dismiss(request.successor)
        live = {epoch: each for epoch, each in self._to_successors.items() if not each.lost}
        self._to_successors = live | {request.successor: connection}
        connection.expect_data()  # or a guest's receipts would use up its quota
        connection.send_message(Accepted())

    def hand_over(self, parked: HandOver, counters: Counters) -> None:
        """The task must stay parked until `dismiss` or `close`, since its frames are read later."""
        inboxes = {name: receiver.inbox for name, receiver in self._channels.inputs.items()}
        snapshot = HandoverSnapshot(
            counters,
            {name: InputPosition(inbox.consumed, inbox.ended) for name, inbox in inboxes.items()},
            {name: sender.outbox.emitted for name, sender in self._channels.outputs.items()},
            parked.barrier,
            parked.result,
        )
        if connection := self._to_successors.get(parked.successor):
            self._background.spawn(self._send(connection, snapshot, parked))

    def dismiss(self, successor: int) -> None:
        if connection := self._to_successors.pop(successor, None):
            connection.abort()

    async def _call_on(self, successor: Peer) -> None:
        backoff = Backoff(0.01, 0.1)
        while self._preparing == successor:
            with suppress(ConnectError), ExitStack() as on_failure:
                connection = await self._dial(successor)
                on_failure.callback(connection.abort)
                connection.send_message(OfferState(successor.epoch))
                if isinstance(request := await connection.receive_message(), AwaitState):
                    self.expect_successor(request, connection)
                    on_failure.pop_all()
                    return
            await backoff.pause()

    async def _send(
        self, connection: Connection, snapshot: HandoverSnapshot, parked: HandOver
    ) -> None:
        async def write(chunk: Buffer) -> None:
            connection.send(Frame(Kind.CHUNK, payload=chunk))
            await connection.drain()

        # A broken connection is the successor's to report: only it knows whether it got everything.
        with suppress(ConnectError):
            connection.send_message(StateFollows(time.monotonic() - parked.parked_at))
            connection.send(Frame(Kind.CHUNK, payload=msgspec.msgpack.encode(snapshot)))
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

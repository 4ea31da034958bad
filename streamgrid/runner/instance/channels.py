"""One instance's channels, and keeping them connected.

A frame goes from its connection to an inbox, and from there to the task. The machine hears of an
input only when a barrier or the end comes to its head.

Of a channel's two instances, the one with the higher epoch leads the `rendezvous`. A task that has
just started or moved has the highest, so nobody has to learn where it went before data can flow.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import msgspec

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal
from streamgrid.errors import ConnectError, ProtocolError, TaskError, UnreachableError
from streamgrid.protocol.assignments import Order, Peer
from streamgrid.protocol.checkpoints import Round
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import Attach, RunnerSetup
from streamgrid.protocol.status import ChannelStatus, PathState, PathStatus
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance.rendezvous import Dial, Rendezvous
from streamgrid.transport.channel.flow_control import SendWindow
from streamgrid.transport.channel.sender_receiver import ChannelEnd, ChannelReceiver, ChannelSender
from streamgrid.transport.net.connection import Connection

TICK = 1.0
_LASTING_TICKS = 2
"""A peer that has finished or moved hangs up a moment before our order says so."""
_TIME_FOR_BOTH_TO_DIAL = 2.0
"""Until then, a new stream is in no trouble just because one end cannot reach the other."""
_MARKERS = (Kind.BARRIER, Kind.END)


class Channels:
    def __init__(
        self,
        order: Order,
        setup: RunnerSetup,
        dial: Dial,
        changed: Signal,
        tell: Callable[[ev.Event], None],
    ) -> None:
        def broken(peer: str, reason: str) -> None:
            tell(_inconsistent(peer, reason))

        self.inputs = {
            name: ChannelReceiver(
                partial(self._on_input, name), partial(broken, name), setup.max_window
            )
            for name in order.inputs
        }
        for name, peer in order.inputs.items():
            self.inputs[name].inbox.ended = peer.finished  # as it had, at the checkpoint
        self.outputs = {
            name: ChannelSender(
                SendWindow(setup.max_window, live=order.live), changed.notify, partial(broken, name)
            )
            for name in order.outputs
        }
        self._ends: dict[str, ChannelEnd] = {**self.inputs, **self.outputs}
        self._reply_sender: ChannelSender | None = None
        self._reply_receiver: ChannelReceiver | None = None
        for name in order.duplex:
            if name in self.inputs:
                self.inputs[name].reverse = self._reply_sender = ChannelSender(
                    SendWindow(setup.max_window), changed.notify, partial(broken, name)
                )
            else:
                self.outputs[name].reverse = self._reply_receiver = ChannelReceiver(
                    self._on_reply, partial(broken, name), setup.max_window
                )
        self._order = order
        self.rendezvous = Rendezvous(setup, order.epoch, dial, changed)
        self._changed = changed
        self._tell = tell
        self._background = BackgroundTasks(lambda error: tell(ev.Failed(error)))
        self._open = self._discards_input = False
        self._flowing: dict[str, ChannelReceiver] = {}
        """The inputs that the machine does not know to be at a barrier or at their end."""
        self._peers: dict[str, Peer] = {}
        self._troubled_ticks = Counter[str]()
        self._earlier_connections = Counter[str]()
        """How many connections each channel had had when its peer last changed its address."""
        self._connectors: dict[int, asyncio.Task[None]] = {}
        """By the epoch of the peer."""

    @property
    def connected(self) -> bool:
        started = (self._ends[name] for name, peer in self._peers.items() if peer.epoch)
        return all(end.connected or end.released for end in started)

    @property
    def inputs_ended(self) -> bool:
        return all(receiver.inbox.ended for receiver in self.inputs.values())

    @property
    def delivered(self) -> bool:
        """A producer whose stream has ended has returned, and wants no more replies."""
        if self._reply_sender and self._reply_sender.outbox.held and not self.inputs_ended:
            return False
        return not any(sender.outbox.held for sender in self.outputs.values())

    @property
    def troubles(self) -> dict[str, str]:
        """Why there is no connection, for each task with which there should be one."""
        return {
            name: end.trouble
            for name, end in self._ends.items()
            if end.trouble and not end.released
        }

    @property
    def silent(self) -> tuple[str, ...]:
        ends = self._ends.items()
        return tuple(name for name, end in ends if end.connection and end.connection.is_silent)

    @property
    def lasting_troubles(self) -> dict[str, str]:
        """The troubles that a user should hear of."""
        return {
            name: trouble
            for name, trouble in self.troubles.items()
            if self._troubled_ticks[name] >= _LASTING_TICKS
            and not (name in self.inputs and self.inputs[name].inbox.ended)
        }

    @property
    def unreached(self) -> tuple[str, ...]:
        """The tasks in lasting trouble that were never connected at their present addresses."""
        return tuple(
            name
            for name in self.troubles
            if self._troubled_ticks[name] >= _LASTING_TICKS
            and self._ends[name].connections == self._earlier_connections[name]
        )

    def input_status(self) -> tuple[ChannelStatus, ...]:
        return tuple(
            ChannelStatus(
                name,
                self._order.task,
                end.connected,
                end.connections,
                end.bytes_received,
                end.inbox.queued,
            )
            for name, end in self.inputs.items()
        )

    def path_status(self) -> dict[str, tuple[PathStatus, ...]]:
        """A producer knows all but the paths that its consumer has failed to dial."""
        paths = {
            name: tuple(
                path for path in end.paths() if name in self.outputs or path.state is PathState.DOWN
            )
            for name, end in self._ends.items()
        }
        return {name: each for name, each in paths.items() if each}

    def reply_sender(self) -> ChannelSender:
        if self._reply_sender is None:
            raise TaskError(
                "it calls ctx.reply(), for which it needs exactly one input, from a task that has "
                "no other consumer, and both tasks need movable=False"
            )
        for receiver in self.inputs.values():
            receiver.open_reverse()
        return self._reply_sender

    def reply_receiver(self) -> ChannelReceiver:
        if self._reply_receiver is None:
            raise TaskError(
                "it reads ctx.replies, for which it needs exactly one consumer, which has no other "
                "input, and both tasks need movable=False"
            )
        for sender in self.outputs.values():
            sender.open_reverse()
        return self._reply_receiver

    async def prepare(self, peers: Iterable[Peer]) -> None:
        """Connects to `peers` ahead of a move. These connections fence nothing until `open`."""

        async def prepare_one(peer: Peer) -> None:
            try:
                connection = await self.rendezvous.connect(peer, is_only_try=True)
                self.rendezvous.keep(peer.epoch, connection)
            except ConnectError:
                if _identity(peer) in map(_identity, self._neighbours.values()):  # still there
                    raise

        try:
            async with asyncio.TaskGroup() as group:
                for peer in filter(_is_running, peers):
                    group.create_task(prepare_one(peer))
        except* ConnectError as failures:
            raise failures.exceptions[0] from None

    def open(self) -> None:
        self._open, self._flowing = True, dict(self.inputs)
        self._background.spawn(self._tick())
        self.follow(self._order)

    def follow(self, order: Order) -> None:
        """Takes note of peers that have started, moved or finished."""
        self._order = order
        if not self._open:
            return
        for name, peer in self._neighbours.items():
            end, earlier = self._ends[name], self._peers.get(name, Peer())
            self._peers[name] = peer
            if peer.addresses != earlier.addresses:
                self._earlier_connections[name] = end.connections
            end.fence(peer.epoch)
            if peer.finished and not end.released:
                end.release()
        self._follow_peers()

    def accept(self, attach: Attach, connection: Connection) -> None:
        name = attach.producer if attach.consumer == self._order.task else attach.consumer
        if self._open and name in self._ends:
            self._ends[name].bind(connection, attach.epoch)
        else:
            connection.abort()

    def check_inputs(self) -> None:
        """Tells the machine of each barrier or end that has newly come to the head of an input."""
        while event := self._next_marker():
            self._tell(event)

    def drop_barrier(self, name: str) -> None:
        self._flowing[name] = self.inputs[name]
        self.inputs[name].take()
        asyncio.get_running_loop().call_soon(self.check_inputs)

    def discard_input(self, discards: bool) -> None:
        self._discards_input = discards
        self._discard_replies()
        asyncio.get_running_loop().call_soon(self.check_inputs)

    def broadcast(self, frame: Frame) -> None:
        for sender in self.outputs.values():
            sender.put(frame)

    def close(self) -> None:
        self._background.cancel()
        for end in self._ends.values():
            end.release()
        self.rendezvous.close()

    @property
    def _neighbours(self) -> dict[str, Peer]:
        return self._order.inputs | self._order.outputs

    def _on_input(self, name: str) -> None:
        """An end that is not connected has had no frame, and may be in the midst of `follow`."""
        receiver = self.inputs[name]
        head = receiver.inbox.head
        if head and receiver.connected and (head.kind in _MARKERS or self._discards_input):
            self.check_inputs()
        self._changed.notify()

    def _on_reply(self) -> None:
        self._discard_replies()
        self._changed.notify()

    def _discard_replies(self) -> None:
        """A consumer that waited to reply to a task that has returned would take no more input."""
        while self._discards_input and self._reply_receiver and self._reply_receiver.inbox:
            self._reply_receiver.take()

    def _next_marker(self) -> ev.Event | None:
        if self._discards_input:
            for receiver in self.inputs.values():
                while receiver.inbox.ready:
                    receiver.take()
        for name, receiver in self._flowing.items():
            head = receiver.inbox.head
            if receiver.inbox.ended or (head and head.kind in _MARKERS):
                del self._flowing[name]
                if head and head.kind is Kind.BARRIER:
                    return _read_barrier(name, head)
                return ev.EndArrived(name)
        return None

    def _follow_peers(self) -> None:
        """Has one connector for each instance that a channel leads to, or is about to."""
        order = self._order
        arriving = (each for each in order.arriving.items() if each[1].epoch > order.epoch)
        peers = (*self._neighbours.items(), *arriving)
        wanted = {peer.epoch: (name, peer) for name, peer in peers if _is_running(peer)}
        for epoch in [epoch for epoch in self._connectors if epoch not in wanted]:
            self._connectors.pop(epoch).cancel()
        for epoch, (name, peer) in wanted.items():
            is_leader = epoch < order.epoch
            if epoch not in self._connectors and (is_leader or self.rendezvous.calls_back(peer)):
                connector = self._keep_connected if is_leader else self._keep_calling
                self._connectors[epoch] = self._background.spawn(connector(name, peer))

    async def _keep_connected(self, name: str, peer: Peer) -> None:
        end, me = self._ends[name], self._order
        edge = (name, me.task) if name in self.inputs else (me.task, name)
        backoff, began = Backoff(0.01, 1.0), time.monotonic()

        def needs_another() -> bool:
            """A peer calls back only if it has no connection, so it has given up on this one."""
            present = end.connection
            return present is None or bool(present.trouble and self.rendezvous.has_spare(peer))

        while end.peer_epoch == peer.epoch:  # a newer instance of the peer leads
            try:
                connection = await self.rendezvous.connect(peer)
            except ConnectError as error:
                _note_failure(end, error, began)
            else:
                connection.send_message(Attach(*edge, me.epoch, peer.epoch))
                connections = end.connections
                end.bind(connection, peer.epoch)
                await self._changed.until(needs_another)
                if end.connections > connections:
                    backoff.reset()
            await backoff.pause()

    async def _keep_calling(self, name: str, peer: Peer) -> None:
        end = self._ends[name]

        def is_served() -> bool:
            return end.peer_epoch > peer.epoch or (
                end.peer_epoch == peer.epoch and end.connection is not None
            )

        while True:
            await self._changed.until(lambda: not is_served())
            async with asyncio.TaskGroup() as group:
                calling = group.create_task(self._call_back(name, peer))
                await self._changed.until(is_served)
                calling.cancel()

    async def _call_back(self, name: str, peer: Peer) -> None:
        end, backoff, began = self._ends[name], Backoff(0.01, 1.0), time.monotonic()
        await self.rendezvous.give_head_start(peer)
        while True:
            try:
                connection, _ = await self.rendezvous.call_back(peer, Attach)
            except ConnectError as error:
                if isinstance(error, UnreachableError) and end.peer_epoch == peer.epoch:
                    _note_failure(end, error, began)
            else:
                with ExitStack() as unless_bound:
                    unless_bound.callback(connection.abort)
                    if connection.guest:  # only an order can say that its move is committed
                        await self._changed.until(lambda: end.peer_epoch >= peer.epoch)
                    unless_bound.pop_all()
                end.bind(connection, peer.epoch)
            await backoff.pause()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            for sender in self.outputs.values():
                sender.tick()
            ticks = self._troubled_ticks
            self._troubled_ticks = Counter({name: ticks[name] + 1 for name in self.troubles})
            self.check_inputs()
            self._tell(ev.Ticked())


def _note_failure(end: ChannelEnd, error: ConnectError, began: float) -> None:
    """A path that once worked may come back by itself. One that never has may be a mistake."""
    if end.connected:
        return
    if end.connections or not isinstance(error, UnreachableError):
        end.trouble = str(error)
    elif time.monotonic() > began + _TIME_FOR_BOTH_TO_DIAL:
        end.trouble = f"{error}; unless the network is down, check its --advertise and any firewall"


def _is_running(peer: Peer) -> bool:
    return bool(peer.epoch) and not peer.finished


def _identity(peer: Peer) -> tuple[int, bool]:
    """A peer's addresses and uplinks may change under a connection."""
    return peer.epoch, peer.finished


def _read_barrier(input: str, barrier: Frame) -> ev.Event:
    try:
        return ev.BarrierArrived(input, msgspec.msgpack.decode(barrier.payload, type=Round))
    except msgspec.DecodeError as error:
        return _inconsistent(input, f"cannot decode a barrier: {error}")


def _inconsistent(peer: str, reason: str) -> ev.Failed:
    return ev.Failed(ProtocolError(f'its stream with "{peer}" is inconsistent: {reason}'))

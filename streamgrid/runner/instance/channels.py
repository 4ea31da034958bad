"""One instance's channels, and keeping them connected.

A frame goes from its connection to an inbox, and from there to the task. The machine hears of an
input only when a barrier or the end comes to its head.

Of a channel's two instances, the one with the higher epoch dials. A task that has just started or
moved has the highest, so nobody else has to learn where it went before data can flow. But a worker
that does not listen has to dial one that does.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import msgspec

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal
from streamgrid.errors import ConnectError, ProtocolError, UnreachableError
from streamgrid.protocol.assignments import Order, Peer
from streamgrid.protocol.checkpoints import Round
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import Attach, RunnerSetup
from streamgrid.protocol.status import ChannelStatus, PathState, PathStatus
from streamgrid.runner.instance import events as ev
from streamgrid.transport.channel.flow_control import SendWindow
from streamgrid.transport.channel.sender_receiver import ChannelEnd, ChannelReceiver, ChannelSender
from streamgrid.transport.net.connection import Connection

Dial = Callable[[Peer], Awaitable[Connection]]
TICK = 1.0
_LASTING_TICKS = 2
"""A peer that has finished or moved hangs up a moment before our order says so."""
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
            name: ChannelSender(SendWindow(setup.max_window), changed.notify, partial(broken, name))
            for name in order.outputs
        }
        self._ends: dict[str, ChannelEnd] = {**self.inputs, **self.outputs}
        self._order = order
        self._setup = setup
        self._dial = dial
        self._changed = changed
        self._tell = tell
        self._background = BackgroundTasks(lambda error: tell(ev.Failed(error)))
        self._open = self._discards_input = False
        self._flowing: dict[str, ChannelReceiver] = {}
        """The inputs that the machine does not know to be at a barrier or at their end."""
        self._prepared: dict[int, Connection] = {}
        """Connections that were dialled ahead of a move, by the epoch of the peer."""
        self._peers: dict[str, Peer] = {}
        self._troubled_ticks = Counter[str]()
        self._diallers: dict[str, asyncio.Task[None]] = {}

    @property
    def connected(self) -> bool:
        started = (self._ends[name] for name, peer in self._peers.items() if peer.epoch)
        return all(end.connected or end.released for end in started)

    @property
    def inputs_ended(self) -> bool:
        return all(receiver.inbox.ended for receiver in self.inputs.values())

    @property
    def delivered(self) -> bool:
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

    async def prepare(self, peers: Iterable[Peer]) -> None:
        """Dials `peers` ahead of a move. These connections fence nothing until `open`."""

        async def prepare_one(peer: Peer) -> None:
            try:
                self._prepared[peer.epoch] = await self._dial(peer)
            except ConnectError:
                if _identity(peer) in map(_identity, self._neighbours.values()):  # still there
                    raise

        try:
            async with asyncio.TaskGroup() as group:
                for peer in peers:
                    if (
                        peer.epoch
                        and (peer.listens or not self._setup.listens)
                        and not peer.finished
                    ):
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
            if name in self._peers and _identity(peer) == _identity(self._peers[name]):
                continue
            self._peers[name] = peer
            if dialler := self._diallers.pop(name, None):
                dialler.cancel()
            self._ends[name].fence(peer.epoch)
            if peer.finished:
                self._ends[name].release()
            elif peer.epoch and self._is_ours_to_dial(peer):
                self._diallers[name] = self._background.spawn(self._keep_connected(name, peer))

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
        asyncio.get_running_loop().call_soon(self.check_inputs)

    def broadcast(self, frame: Frame) -> None:
        for sender in self.outputs.values():
            sender.put(frame)

    def close(self) -> None:
        self._background.cancel()
        for end in self._ends.values():
            end.release()
        for connection in self._prepared.values():
            connection.abort()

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

    def _is_ours_to_dial(self, peer: Peer) -> bool:
        if peer.worker == self._setup.worker or peer.listens == self._setup.listens:
            return peer.epoch < self._order.epoch
        return peer.listens

    async def _keep_connected(self, name: str, peer: Peer) -> None:
        end, me = self._ends[name], self._order
        edge = (name, me.task) if name in self.inputs else (me.task, name)
        backoff = Backoff(0.01, 1.0)
        while end.peer_epoch == peer.epoch:  # a newer instance of the peer does its own dialling
            try:
                connection = self._prepared.pop(peer.epoch, None) or await self._dial(peer)
            except ConnectError as error:
                end.trouble = None if end.connected else _explain(error, end)
            else:
                connection.send_message(Attach(*edge, me.epoch, peer.epoch))
                connections = end.connections
                end.bind(connection, peer.epoch)
                await self._changed.until(lambda: end.connection is None)
                if end.connections > connections:
                    backoff.reset()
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


def _explain(error: ConnectError, end: ChannelEnd) -> str:
    """A path that once worked may come back by itself. One that never has may be a mistake."""
    is_suspect = isinstance(error, UnreachableError) and not end.connections
    return f"{error}; check its --advertise and any firewall" if is_suspect else str(error)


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

"""A bond as a Connection: it feeds the machine from real connections, and does as that says."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from msgspec.structs import replace

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import MAX_PAYLOAD, Frame, FrameAssembler, Kind
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.protocol.status import PathState, PathStatus
from streamgrid.transport.multipath.machine import SILENCE, BondMachine
from streamgrid.transport.multipath.path import MAX_CONNECTIONS, PathKey
from streamgrid.transport.multipath.subflow import Subflow
from streamgrid.transport.net.connection import Connection, Listener, LocalConnection
from streamgrid.transport.net.devices import ADDRESS_LOST
from streamgrid.transport.net.rate_limit import JobLimit

PATIENCE = 30.0
"""For how long a bond waits with no connection. One that has a listener waits for ever."""
_MAX_CONNECTIONS = 4 * MAX_CONNECTIONS
_POLL_KERNEL_EVERY = 0.09
_CHECK_ADDRESS_AFTER = 0.5
_SILENT = f"nothing arrived for {SILENCE:g} s (a dead path, or a busy task)"


def _nothing() -> None:
    pass


class Bond(Connection):
    def __init__(self, capacity: int, on_end: Callable[["Bond"], None]) -> None:
        super().__init__()
        self.name = secrets.token_hex(16)
        """Only the two ends know it, so it is also the right to add a connection."""
        self.far_name = ""
        self.machine = BondMachine(capacity, time.monotonic())
        self.on_review: Callable[[], None] = _nothing
        """This is called when more or fewer connections may be needed, and at the end."""
        self._on_end = on_end
        self._most_unread = 2 * capacity + MAX_PAYLOAD
        """Credit counts bytes, and a tiny frame takes up many times its size."""
        self._members: dict[Subflow, _Member] = {}
        self._assembler = FrameAssembler()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._polled_at = self._alone_since = time.monotonic()
        self._is_flushing = False
        self._next_portion_at = 0.0

    @property
    def is_connected(self) -> bool:
        return bool(self._members)

    @property
    def alone_for(self) -> float:
        """The seconds for which the bond has been waiting for a connection."""
        return 0.0 if self._members or self.lost else time.monotonic() - self._alone_since

    @property
    def has_room_for_connection(self) -> bool:
        return len(self._members) < _MAX_CONNECTIONS

    @property
    def horizon(self) -> float:
        return self.machine.horizon

    @property
    def round_trip(self) -> float | None:
        return self.machine.round_trip

    @property
    def is_silent(self) -> bool:
        return self.machine.is_silent(time.monotonic())

    @property
    def is_sending(self) -> bool:
        return not self.machine.outgoing.has_all_arrived

    def paths(self) -> tuple[PathStatus, ...]:
        """A way that is connected from the other end has not failed, and is only counted."""
        now, shown = time.monotonic(), []
        for path in self.machine.paths.values():
            if path.subflows or not self.machine.is_redundant(path):
                shown.append(path.status(now))
            elif path.bytes_sent:
                shown.append(replace(path.status(now), state=PathState.CLOSED, error=None))
        if self.machine.is_throttled(now):
            return tuple(replace(each, throttled=each.state is PathState.ACTIVE) for each in shown)
        return tuple(shown)

    def add(self, connection: Connection, key: PathKey, accepted_on: Uplink | None) -> None:
        """Takes ownership of a connection whose far end has joined the bond too."""
        if self.lost:
            connection.abort()
            return
        self.job_limit = connection.job_limit
        subflow = self.machine.add(key, accepted_on, connection.bytes_sent, time.monotonic())
        self._members[subflow] = member = _Member(self, connection, subflow)
        if self.quota is None:
            connection.expect_data()
        self._interrupt(None)
        connection.listen(member)

    def drop(self, subflow: Subflow, reason: str) -> None:
        """Closes one connection. What it had in flight goes again on another."""
        if member := self._members.pop(subflow, None):
            member.connection.abort()
            self.machine.remove(subflow, reason, time.monotonic())
            if not self._members:
                self._alone_since = time.monotonic()
                self._interrupt(reason)
            self._flush()
            self.on_review()

    def note_dial_failure(self, reason: str, *, is_final: bool) -> None:
        if not self._members:
            (self._lose if is_final else self._interrupt)(reason)

    def expect_data(self) -> None:
        super().expect_data()
        for member in self._members.values():
            member.connection.expect_data()

    async def receive(self, *kinds: Kind) -> Frame:
        frame = await super().receive(*kinds)
        self._flush()
        return frame

    def _transmit(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            self.machine.outgoing.write(frame.header)
            self.machine.outgoing.write(frame.payload)
        self._flush()

    def _hang_up(self) -> None:
        members, self._members = self._members, {}
        for subflow, member in members.items():
            member.connection.abort()
            self.machine.remove(subflow, self.lost or "", time.monotonic())
        if self._timer:
            self._timer.cancel()
        self._on_end(self)
        self.on_review()
        self.on_review = _nothing  # a cycle would keep the buffers until the next full collection

    def _take(self, subflow: Subflow, frame: Frame) -> None:
        try:
            for data in self.machine.receive(subflow, frame, time.monotonic()):
                for whole in self._assembler.feed(data):
                    self._deliver(whole)
                    if self._unread_bytes > self._most_unread:
                        raise ProtocolError("the peer sent too many frames that nobody takes")
        except ProtocolError as error:
            self._lose(str(error))
        if frame.kind is Kind.WIDTH:
            self.on_review()

    def _note_read(self, member: "_Member") -> None:
        connection, stream = member.connection, self.machine.incoming
        partial = connection.partial_frame
        self.bytes_received = max(self.bytes_received, stream.arrived + stream.held + partial)
        if self.quota is not None and self.bytes_received > self.quota:
            self._lose("a guest sent data that it was not asked for")
            return
        self.machine.note_read(
            member.subflow, connection.bytes_received, time.monotonic(), mid_frame=partial > 0
        )
        self._flush()

    def _flush(self) -> None:
        """A connection may fail as it is written to, so this can be called from within itself."""
        if self.lost or self._is_flushing:
            return
        now, machine, members = time.monotonic(), self.machine, len(self._members)
        machine.make_room(self._unread_bytes, now)
        self._is_flushing = True
        for subflow, frames in self._frames_due(now).items():
            if member := self._members.get(subflow):
                member.connection.send(*frames)
                subflow.writable = member.connection.writable
        self._is_flushing = False
        if len(self._members) != members:
            self._flush()
            return
        self._wake_at(machine.wake_at, now)
        if machine.awaits_allowance:
            self._wake_at(self._next_portion_at, now)
        was_writable, self.writable = self.writable, machine.wants_more
        if self.writable and not was_writable:
            self._became_writable()

    def _frames_due(self, now: float) -> dict[Subflow, list[Frame]]:
        """Under a limit, each bond sends a portion and then waits, so a job's bonds take turns."""
        if not (self.job_limit and (portion := self.job_limit.next_portion())):
            return self.machine.transmit(now)
        frames = self.machine.transmit(now, portion if now >= self._next_portion_at else 0)
        if size := sum(map(_size_of_data, frames.values())):
            self._next_portion_at = now + self.job_limit.note_sent(size)
        return frames

    def _wake_at(self, when: float, now: float) -> None:
        if when < self._timer_at:
            if self._timer:
                self._timer.cancel()
            # The loop counts whole milliseconds, and must not ring before the machine's time.
            self._timer = self._loop.call_later(max(0.0, when - now) + 0.001, self._ring)
            self._timer_at = when

    def _ring(self) -> None:
        now, self._timer_at = time.monotonic(), math.inf
        if now >= self._polled_at + _POLL_KERNEL_EVERY:
            self._polled_at = now
            for member in self._members.values():
                member.poll_kernel(now)
        silent = self.machine.tick(now)
        self._flush()
        for subflow in silent:
            self.drop(subflow, _SILENT)
        for subflow, member in list(self._members.items()):
            if subflow.silent_for > _CHECK_ADDRESS_AFTER and member.connection.has_lost_address:
                self.drop(subflow, ADDRESS_LOST)
        if not self._listener and self.alone_for > PATIENCE:
            self._lose(self.trouble or "the connection was closed")
        self.on_review()


class LocalBond(Bond):
    """Joins two tasks of one runner, for a stream that is to be paced as it is on a network."""

    @classmethod
    def pair(cls, capacity: int, limit: JobLimit) -> tuple[Self, Self]:
        near, far = cls(capacity, lambda _: None), cls(capacity, lambda _: None)
        for bond, end in zip((near, far), LocalConnection.pair(), strict=True):
            end.job_limit = limit
            bond.add(end, PathKey(Path(), dialled_here=bond is near), None)
        return near, far

    def drop(self, subflow: Subflow, reason: str) -> None:
        """It has only the one connection, and can get no other."""
        self._lose(reason)


def _size_of_data(frames: Iterable[Frame]) -> int:
    return sum(frame.size for frame in frames if frame.kind is Kind.PIECE and frame.payload)


@dataclass
class _Member(Listener):
    bond: Bond
    connection: Connection
    subflow: Subflow

    def poll_kernel(self, now: float) -> None:
        self.subflow.health = self.connection.poll_kernel(now)
        if pace := self.subflow.pace:
            self.connection.pace(pace)

    def frame_received(self, frame: Frame) -> None:
        self.bond._take(self.subflow, frame)

    def read_ended(self) -> None:
        self.bond._note_read(self)

    def connection_writable(self) -> None:
        self.subflow.writable = True
        self.bond._flush()

    def connection_lost(self, reason: str) -> None:
        self.bond.drop(self.subflow, reason)

"""The two ends of a channel, each with its buffer and whichever connection it has at the moment.

On every new connection the consumer says where it is and the producer goes on from there, so a
start and a migration of either end are the same step. The consumer also says how much it will
hold, and fails a stream that brings more. Between two runners the connection is a bond, which
rides out the failures of the network by itself.

Replies are a second channel, which runs the other way on the same connection. A producer and a
consumer send different kinds of frame, so a frame's kind says which of the two it belongs to.
"""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from streamgrid.concurrency import Stopwatch
from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import ConsumerPosition, Frame, Kind, pack_moment, unpack_moment
from streamgrid.protocol.status import PathState, PathStatus
from streamgrid.transport.channel.buffers import Inbox, Outbox
from streamgrid.transport.channel.flow_control import DEFAULT_CAP, SendWindow
from streamgrid.transport.channel.marks import Marks, PeerClock
from streamgrid.transport.net.connection import Connection, Listener, LocalConnection

_MAX_STALE_CONNECTIONS = 10
_IDLE = 0.001
_WRITE = 4 * 2**20
_TRICKLE, _ACK_DELAY = 8 * 2**10, 0.01
"""So few bytes can wait this long to be acknowledged, which halves a slow stream's packets."""


class ChannelEnd(Listener):
    def __init__(self, on_change: Callable[[], None], on_error: Callable[[str], None]) -> None:
        self.connection: Connection | None = None
        self.peer_epoch = 0
        self.connected = False
        """The peer has been heard on the present connection, which is not interrupted."""
        self.connections = 0
        """How often `connected` has become true."""
        self.released = False
        """The peer has finished, so this end needs no more connections."""
        self.trouble: str | None = None
        """Why the last connection was lost, or the present one is interrupted."""
        self.reverse: ChannelEnd | None = None
        """This side's end of the channel for replies, if there may be any."""
        self._is_reverse_open = False
        self._on_change = on_change
        self._on_error = on_error
        self._earlier_bytes = 0
        self._last_paths: tuple[PathStatus, ...] = ()
        self._is_greeted = self._flush_due = False

    @property
    def bytes_received(self) -> int:
        """The total over all connections so far."""
        return self._earlier_bytes + (self.connection.bytes_received if self.connection else 0)

    def paths(self) -> tuple[PathStatus, ...]:
        """An end that has been released still has its last counts to report."""
        if self.released:
            return tuple(replace(path, state=PathState.CLOSED) for path in self._last_paths)
        return self.connection.paths() if self.connection else ()

    def fence(self, epoch: int) -> None:
        """Shuts out every instance of the peer that is older than `epoch`."""
        if epoch > self.peer_epoch:
            self.peer_epoch = epoch
            self._unbind()

    def bind(self, connection: Connection, peer_epoch: int) -> None:
        """Replaces the present connection, unless the new one leads to a fenced instance."""
        if self.released or peer_epoch < self.peer_epoch:
            connection.abort()
            return
        self._unbind()
        self.connection, self.peer_epoch = connection, peer_epoch
        self.trouble = connection.trouble or self.trouble
        self._greet(connection)
        self._bind_reverse()
        connection.expect_data()
        connection.listen(self)

    def open_reverse(self) -> None:
        """The channel for replies sends nothing, not even a greeting, until either side uses it."""
        if not self._is_reverse_open:
            self._is_reverse_open = True
            self._bind_reverse()

    def release(self) -> None:
        self.released = True
        self._unbind()
        if self.reverse:
            self.reverse.release()

    def frame_received(self, frame: Frame) -> None:
        assert self.connection
        try:
            self._handle(self.connection, frame)
        except ProtocolError as error:
            self._unbind()
            self._on_error(str(error))
            return
        if self.connection and not self._is_greeted:
            self._is_greeted = True
            self.connection_interrupted(self.connection.trouble)
            self._flush_soon()
        else:
            self._on_change()

    def connection_interrupted(self, reason: str | None) -> None:
        self.connected = self._is_greeted and reason is None
        self.connections += self.connected
        self.trouble = None if self.connected else reason or self.trouble
        self._on_change()

    def connection_writable(self) -> None:
        self._flush_soon()
        if self.reverse and self.reverse.connection:
            self.reverse.connection.writable = True
            self.reverse.connection_writable()

    def connection_lost(self, reason: str) -> None:
        self.trouble = reason
        self._unbind()

    def _unbind(self) -> None:
        if self.connection:
            self._earlier_bytes += self.connection.bytes_received
            self._last_paths = self.connection.paths()
            self.connection.abort()
        self.connection, self.connected, self._is_greeted = None, False, False
        if self.reverse and self.reverse.connection:
            self.reverse._unbind()
        self._on_change()

    def _bind_reverse(self) -> None:
        if self.reverse and self._is_reverse_open and self.connection:
            self.reverse.bind(_SharedConnection(self, self.connection), self.peer_epoch)

    def _pass_to_reverse(self, frame: Frame) -> None:
        assert self.reverse
        self.open_reverse()
        if self.reverse.connection:
            self.reverse.frame_received(frame)

    def _flush_soon(self) -> None:
        """Whatever else comes up in this turn of the loop goes out in the same write."""
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self._flush_due = False
        if self.connection and self._is_greeted:
            self._flush(self.connection)

    @abstractmethod
    def _greet(self, connection: Connection) -> None: ...
    @abstractmethod
    def _handle(self, connection: Connection, frame: Frame) -> None: ...
    @abstractmethod
    def _flush(self, connection: Connection) -> None: ...


class _SharedConnection(Connection):
    """A channel's connection, as its replies use it. They take turns with the channel to write."""

    def __init__(self, owner: ChannelEnd, connection: Connection) -> None:
        super().__init__()
        self._owner = owner
        self._connection = connection

    @property
    def horizon(self) -> float:
        return self._connection.horizon

    def _transmit(self, frames: Sequence[Frame]) -> None:
        self._connection.send(*frames)
        self.writable = self._connection.writable

    def _hang_up(self) -> None:
        if self.lost and self._owner.connection is self._connection:
            self._owner.connection_lost(self.lost)


class ChannelSender(ChannelEnd):
    def __init__(
        self, window: SendWindow, on_change: Callable[[], None], on_error: Callable[[str], None]
    ) -> None:
        super().__init__(on_change, on_error)
        self.outbox = Outbox()
        self.backed_up = Stopwatch()
        """Runs while the window is full, or a frame has waited a whole tick to be taken."""
        self._window = window
        self._last_flush = 0.0
        self._stale_connections = 0
        self._awaited: int | None = None
        self._peer_clock = PeerClock()
        self._marked = 0
        self._put_at: deque[float] = deque()
        """When each frame in the outbox of a live channel was put there."""

    @property
    def round_trip(self) -> float | None:
        return self.connection.round_trip if self.connection else None

    @property
    def capped_window(self) -> int | None:
        """The size of the window, while it is as large as it may be."""
        return self._window.size if self._window.is_capped else None

    @property
    def delay(self) -> float:
        """The seconds that a frame takes on a full path, or that a late one has taken so far."""
        waited = time.monotonic() - self._put_at[0] if self._put_at else 0.0
        return max(waited, self.connection.horizon if self.connection else 0.0)

    @property
    def portion(self) -> int:
        return self._window.portion

    def has_room(self, overdraft: int = 0) -> bool:
        return self.outbox.held < self._window.usable + overdraft

    def put(self, frame: Frame) -> None:
        if self.released:
            return
        self.outbox.put(frame)
        if self._window.is_live:
            self._put_at.append(time.monotonic())
            self._review_oldest()
        if not self.has_room():
            self.backed_up.set(True)
        if time.monotonic() - self._last_flush > _IDLE:
            self._flush_now()
        else:
            self._flush_soon()

    def mark(self, lag: float, *, ahead: int = 0) -> None:
        """Tells the consumer the age of the latest frame, or of one that is so many `ahead`.

        A full connection takes one mark for each frame, so the window bounds those too.
        """
        frames, connection = self.outbox.emitted + ahead, self.connection
        if connection and self.connected and (connection.writable or frames != self._marked):
            self._marked = frames
            moment = self._peer_clock.convert(time.monotonic() - lag, self.round_trip or 0.0)
            connection.send(Frame(Kind.MARK, frames, pack_moment(moment)))

    def tick(self) -> None:
        """Call this about once a second."""
        awaited, self._awaited = self._awaited, self.outbox.consumed if self.outbox.held else None
        if awaited == self.outbox.consumed:
            self.backed_up.set(True)

    def release(self) -> None:
        self.outbox = Outbox()
        self._review_oldest()
        self.backed_up.set(False)
        super().release()

    def _greet(self, connection: Connection) -> None:
        self._window.reset(local=isinstance(connection, LocalConnection))
        self._peer_clock = PeerClock()
        connection.send(Frame(Kind.READY))

    def _handle(self, connection: Connection, frame: Frame) -> None:
        if frame.kind is (Kind.ACK if self._is_greeted else Kind.RESUME):
            position = ConsumerPosition.unpack(frame.payload)
            if frame.kind is Kind.RESUME:
                if self._is_stale(position):
                    self.connection_lost("an abandoned connection arrived late")
                    return
                self.outbox.rewind(position.received)
                self._window.limit_to(frame.number)
            held = self.outbox.held
            self.outbox.acknowledge(position.consumed)
            now = time.monotonic()
            self._peer_clock.observe(position.clock, now)
            self._window.observe(held - self.outbox.held, connection.horizon, now)
            if self._put_at:
                self._review_oldest()
            if self.outbox.held < held or not self.has_room():
                self.backed_up.set(not self.has_room())
            self._flush_soon()
        elif self.reverse and frame.kind in (Kind.READY, Kind.BYTES):
            self._pass_to_reverse(frame)
        else:
            raise ProtocolError(f"a producer got an unexpected {frame.kind.name} frame")

    def _review_oldest(self) -> None:
        while len(self._put_at) > self.outbox.emitted - self.outbox.consumed:
            self._put_at.popleft()
        now, horizon = time.monotonic(), self.connection.horizon if self.connection else 0.0
        self._window.observe_oldest(now - self._put_at[0] if self._put_at else 0.0, horizon, now)

    def _is_stale(self, position: ConsumerPosition) -> bool:
        """A connection that the consumer gave up on may still arrive, but not again and again."""
        self._stale_connections = (
            self._stale_connections + 1 if position.consumed < self.outbox.consumed else 0
        )
        return 0 < self._stale_connections <= _MAX_STALE_CONNECTIONS

    def _flush(self, connection: Connection) -> None:
        while connection.writable and (frames := self._next_write()):
            connection.send(*frames)
            self._last_flush = time.monotonic()

    def _next_write(self) -> list[Frame]:
        frames, size = [], 0
        while size < _WRITE and (frame := self.outbox.next_to_send(self._window.sendable)):
            frames.append(frame)
            size += frame.size
        return frames


class ChannelReceiver(ChannelEnd):
    def __init__(
        self,
        on_change: Callable[[], None],
        on_error: Callable[[str], None],
        window: int = DEFAULT_CAP,
    ) -> None:
        super().__init__(on_change, on_error)
        self.inbox = Inbox()
        self.input_ready = Stopwatch()
        """Runs while a frame has arrived that the task has yet to take."""
        self.marks = Marks()
        self._window = window
        self._unacknowledged = 0
        self._withheld_from: int | None = None
        self._bytes_of_marks = self._counted = 0

    @property
    def bytes_received(self) -> int:
        """Marks come while nothing moves, so they do not count, once they are known to be marks."""
        self._counted = max(self._counted, super().bytes_received - self._bytes_of_marks)
        return self._counted

    def take(self) -> Frame:
        frame = self.inbox.take()
        self._acknowledge(frame)
        self.input_ready.set(bool(self.inbox))
        if self.marks.waiting:
            self.marks.advance(self.inbox.consumed, time.monotonic())
        return frame

    def withhold_credit(self, withholds: bool) -> None:
        """Meanwhile the producer does not hear what is taken, so only barriers can follow that."""
        if withholds and self._withheld_from is None:
            self._withheld_from = self.inbox.consumed
        elif not withholds and self._withheld_from is not None:
            self._unacknowledged += self.inbox.consumed > self._withheld_from
            self._withheld_from = None
            self._flush_soon()

    def _acknowledge(self, frame: Frame) -> None:
        if frame.kind is Kind.END or self._unacknowledged + frame.size > _TRICKLE:
            self._flush_soon()
        elif not self._unacknowledged:
            asyncio.get_running_loop().call_later(_ACK_DELAY, self._flush_now)
        self._unacknowledged += frame.size

    def _greet(self, connection: Connection) -> None:
        self._send_position(connection, Kind.RESUME, self._window)

    def _handle(self, connection: Connection, frame: Frame) -> None:
        if frame.kind.is_numbered:
            if not self.inbox.has_room(frame, self._window):
                raise ProtocolError(f"its producer overran the window of {self._window} bytes")
            self.inbox.receive(frame)
            self.input_ready.set(True)
        elif frame.kind is Kind.MARK:
            self._bytes_of_marks += frame.size
            self.marks.add(frame.number, unpack_moment(frame.payload))
            self.marks.advance(self.inbox.consumed, time.monotonic())
            self._acknowledge(frame)  # so that the producer reads our clock anew
        elif self.reverse and frame.kind in (Kind.RESUME, Kind.ACK):
            self._pass_to_reverse(frame)
        elif frame.kind is not Kind.READY:
            raise ProtocolError(f"a consumer got an unexpected {frame.kind.name} frame")

    def _flush(self, connection: Connection) -> None:
        if self._unacknowledged and connection.writable:
            self._send_position(connection, Kind.ACK)

    def _send_position(self, connection: Connection, kind: Kind, window: int = 0) -> None:
        self._unacknowledged = 0
        consumed = self.inbox.consumed if self._withheld_from is None else self._withheld_from
        position = ConsumerPosition(consumed, self.inbox.received, time.monotonic())
        connection.send(Frame(kind, window, position.pack()))

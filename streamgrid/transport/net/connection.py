"""Connections, which carry frames: what all have in common, and the in-process kind."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

from streamgrid.concurrency import Signal
from streamgrid.errors import ConnectError, ProtocolError
from streamgrid.protocol import messages
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import Message
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.status import PathStatus
from streamgrid.transport.net.rate_limit import JobLimit
from streamgrid.transport.net.tcp_health import TcpHealth

_UNREAD_OVERHEAD = 128
"""Roughly the memory that a waiting frame takes beyond its bytes."""


class Listener(ABC):
    @abstractmethod
    def frame_received(self, frame: Frame) -> None: ...
    @abstractmethod
    def connection_writable(self) -> None: ...
    @abstractmethod
    def connection_lost(self, reason: str) -> None: ...

    def read_ended(self) -> None:  # noqa: B027
        """The connection has delivered all that it has for now."""

    def connection_interrupted(self, reason: str | None) -> None:  # noqa: B027
        """The connection carries nothing for now, and will lose nothing. None ends that."""


class Connection(ABC):
    """Never stops reading. Frames are awaited one by one until a listener takes over."""

    def __init__(self) -> None:
        self.bytes_sent = self.bytes_received = 0
        self.uplink: Uplink | None = None
        """The uplink of this worker by which the connection was accepted, if it has named one."""
        self.guest: str | None = None
        """The id of the far end's worker token, if the far end is a guest."""
        self.quota: int | None = None
        """How many more bytes a guest may send before its data is expected."""
        self.job_limit: JobLimit | None = None
        """The limit that a bond must keep to, if it uses this connection."""
        self.writable = True
        self.lost: str | None = None
        """Why the connection is of no more use."""
        self.trouble: str | None = None
        """Why the connection is interrupted."""
        self._unread: deque[Frame] = deque()
        self._unread_bytes = 0
        self._listener: Listener | None = None
        self._changed = Signal()

    @property
    def horizon(self) -> float:
        """The seconds' worth of data that the connection needs on its way, to be full."""
        return 0.0

    @property
    def round_trip(self) -> float | None:
        return None

    @property
    def is_silent(self) -> bool:
        """Whether the peer's answers are long overdue."""
        return False

    @property
    def is_sending(self) -> bool:
        """Whether some of what was sent is not yet known to have arrived."""
        return False

    @property
    def has_lost_address(self) -> bool:
        """Whether this host no longer has the connection's address, which raises no error."""
        return False

    @property
    def partial_frame(self) -> int:
        """How many of `bytes_received` belong to a frame that is not whole yet."""
        return 0

    def paths(self) -> tuple[PathStatus, ...]:
        return ()

    def poll_kernel(self, now: float) -> TcpHealth | None:
        """Says how TCP is doing, and changes its congestion control if that would help."""
        return None

    def pace(self, rate: float) -> None:  # noqa: B027
        """Has the kernel send no burst faster than `rate`."""

    def use_bbr(self) -> None:  # noqa: B027
        """Takes BBR from the start, for a connection that has no time to find out about loss."""

    def send(self, *frames: Frame) -> None:
        """The payloads are not copied, so they must not change."""
        if self.lost is None:
            for frame in frames:
                self.bytes_sent += frame.size
            self._transmit(frames)

    def send_message(self, message: Message) -> None:
        self.send(Frame(Kind.MESSAGE, payload=messages.encode(message)))

    async def drain(self) -> None:
        await asyncio.sleep(0)
        await self._changed.until(lambda: self.writable or self.lost)
        if self.lost:
            raise ConnectError(self.lost)

    async def receive(self, *kinds: Kind) -> Frame:
        await self._changed.until(lambda: self._unread or self.lost)
        if not self._unread:
            raise ConnectError(self.lost)
        frame = self._next_unread()
        if frame.kind not in kinds:
            raise ProtocolError(f"unexpected {frame.kind.name} frame")
        return frame

    async def receive_message(self) -> Message:
        return messages.decode((await self.receive(Kind.MESSAGE)).payload)

    def expect_data(self) -> None:
        self.quota = None

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        while self._unread and self._listener:
            listener.frame_received(self._next_unread())
        self._end_read()
        if self.lost and self._listener:
            listener.connection_lost(self.lost)

    def abort(self) -> None:
        """Drops the connection and whatever is in flight. Its listener hears no more."""
        self._listener = None
        self._unread.clear()
        self._lose("the connection was closed")

    @abstractmethod
    def _transmit(self, frames: Sequence[Frame]) -> None: ...

    @abstractmethod
    def _hang_up(self) -> None: ...

    def _deliver(self, frame: Frame) -> None:
        if self._listener:
            self._listener.frame_received(frame)
        elif self.lost is None:
            self._unread.append(frame)
            self._unread_bytes += frame.size + _UNREAD_OVERHEAD
            self._changed.notify()

    def _next_unread(self) -> Frame:
        frame = self._unread.popleft()
        self._unread_bytes -= frame.size + _UNREAD_OVERHEAD
        return frame

    def _end_read(self) -> None:
        if self._listener and self.lost is None:
            self._listener.read_ended()

    def _interrupt(self, reason: str | None) -> None:
        if reason != self.trouble:
            self.trouble = reason
            if self._listener:
                self._listener.connection_interrupted(reason)

    def _became_writable(self) -> None:
        self.writable = True
        self._changed.notify()
        if self._listener:
            self._listener.connection_writable()

    def _lose(self, reason: str) -> None:
        if self.lost is None:
            self.lost = reason
            self._hang_up()
            self._changed.notify()
            if self._listener:
                self._listener.connection_lost(reason)


class LocalConnection(Connection):
    """Joins two tasks of one runner. Payloads are passed, not copied."""

    _other: "LocalConnection"

    @staticmethod
    def pair() -> tuple["LocalConnection", "LocalConnection"]:
        near, far = LocalConnection(), LocalConnection()
        near._other, far._other = far, near
        return near, far

    def _transmit(self, frames: Sequence[Frame]) -> None:
        asyncio.get_running_loop().call_soon(self._other._arrive, frames)

    def _arrive(self, frames: Sequence[Frame]) -> None:
        for frame in frames:
            self.bytes_received += frame.size
            self._deliver(frame)
        self._end_read()

    def _hang_up(self) -> None:
        asyncio.get_running_loop().call_soon(self._other._lose, "the connection was closed")

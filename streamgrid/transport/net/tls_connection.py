"""A connection over TLS.

OpenSSL reads and writes the socket itself. An asyncio transport would copy every byte through
two more buffers on the way.
"""

import asyncio
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

from streamgrid.errors import ConnectError, ProtocolError, cause_of
from streamgrid.protocol.frames import Frame, FrameParser
from streamgrid.transport.net.congestion import Tuner
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.devices import is_withdrawn
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.net.tcp_health import TcpHealth
from streamgrid.transport.security.tls import guest_in

_RECORD = 16 * 2**10
_READ_PER_TURN = 4 * 2**20
_GUEST_QUOTA = 64 * 2**10
_CORK: int | None = getattr(socket, "TCP_CORK", None)


class TlsConnection(Connection):
    def __init__(self, sock: ssl.SSLSocket, limiter: RateLimiter) -> None:
        """Takes ownership of a socket that does not block, and has not shaken hands yet."""
        super().__init__()
        self._sock = sock
        self._fd = sock.fileno()
        self._host: str = sock.getsockname()[0]
        self._loop = asyncio.get_running_loop()
        self._parser = FrameParser()
        self._unsent: deque[bytes | bytearray | memoryview] = deque()
        self._corked = False
        self._tuner = Tuner(sock)
        self._limiter = limiter.of(sock)
        self.job_limit = limiter.job_limit
        # This is called for every record, so the Python wrapper around it is skipped if it can be.
        self._read_record: Callable[[int, memoryview], int] = getattr(sock, "_sslobj", sock).read  # type: ignore[assignment]
        with suppress(OSError):  # a socket that is already dead fails the handshake instead
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def has_lost_address(self) -> bool:
        return is_withdrawn(self._host)

    @property
    def partial_frame(self) -> int:
        return self._parser.partial

    def poll_kernel(self, now: float) -> TcpHealth | None:
        return self._tuner.poll(now)

    def pace(self, rate: float) -> None:
        self._tuner.pace(rate)

    def use_bbr(self) -> None:
        self._tuner.use_bbr()

    async def shake_hands(self) -> None:
        while True:
            ready = asyncio.Event()
            try:
                self._sock.do_handshake()
                break
            except ssl.SSLWantReadError:
                self._loop.add_reader(self._fd, ready.set)
            except ssl.SSLWantWriteError:
                self._loop.add_writer(self._fd, ready.set)
            except OSError as error:
                _clear_error_queue()
                raise ConnectError(_cause_of(error)) from None
            await ready.wait()
            self._unwatch()
        if guest := guest_in(self._sock.getpeercert()):
            self.guest, self.quota = guest.id, _GUEST_QUOTA
        self._loop.add_reader(self._fd, self._read)

    def _read(self) -> None:
        """Leaves the rest for the next turn of the loop, but never inside OpenSSL, unseen."""
        stop_at = self.bytes_received + _READ_PER_TURN
        try:
            while not self.lost and (self.bytes_received < stop_at or self._sock.pending()):
                buffer = self._parser.buffer()[: self._limiter.portion]
                filled, more = (
                    self._fill(buffer) if self.quota is None else self._fill_within_quota(buffer)
                )
                self.bytes_received += filled
                delay = self._limiter.note_received(filled)
                for frame in self._parser.advance(filled):
                    self._deliver(frame)
                if delay and not self.lost:
                    self._loop.remove_reader(self._fd)
                    self._loop.call_later(delay, self._read_again)
                if delay or not more:
                    break
        except (OSError, ProtocolError) as error:
            self._lose(_cause_of(error))
        self._end_read()

    def _read_again(self) -> None:
        if not self.lost:
            self._loop.add_reader(self._fd, self._read)
            self._read()

    def _fill_within_quota(self, buffer: memoryview) -> tuple[int, bool]:
        if not self.quota:
            raise ProtocolError("a guest sent data that it was not asked for")
        filled, more = self._fill(buffer[: self.quota])
        self.quota -= filled
        return filled, more

    def _fill(self, buffer: memoryview) -> tuple[int, bool]:
        """Returns how many bytes were read, and whether there may be more."""
        filled, size, read = 0, len(buffer), self._read_record
        try:
            while filled < size:
                if not (count := read(size - filled, buffer[filled:])):
                    raise ssl.SSLEOFError
                filled += count
        except ssl.SSLWantReadError:
            return filled, False
        except OSError:
            _clear_error_queue()
            if not filled:  # otherwise it is raised again once those bytes are delivered
                raise
        return filled, True

    def _transmit(self, frames: Sequence[Frame]) -> None:
        small = bytearray()  # headers and short payloads share a record
        for frame in frames:
            small += frame.header
            if len(frame.payload) < _RECORD:
                small += frame.payload
            else:
                self._unsent += small, frame.payload
                small = bytearray()
        if small:
            self._unsent.append(small)
        if self.writable:
            self._write()

    def _write(self) -> None:
        bulk, delay = len(self._unsent) > 1 or len(self._unsent[0]) > _RECORD, 0.0
        try:
            self._cork(bulk)
            with suppress(ssl.SSLWantWriteError):  # OpenSSL goes on from there, given the same part
                while self._unsent and not delay:
                    part = memoryview(self._unsent[0])
                    sent = self._sock.send(part[: self._limiter.portion])
                    self._unsent.popleft()
                    if sent < len(part):
                        self._unsent.appendleft(part[sent:])
                    delay = self._limiter.note_sent(sent)
            self._cork(False)
        except OSError as error:
            _clear_error_queue()
            self._lose(_cause_of(error))
            return
        if delay:
            self.writable = False
            self._loop.remove_writer(self._fd)
            self._loop.call_later(delay, self._write_again)
        elif self._unsent and self.writable:
            self.writable = False
            self._loop.add_writer(self._fd, self._write)
        elif not self._unsent and not self.writable:
            self._loop.remove_writer(self._fd)
            self._became_writable()

    def _write_again(self) -> None:
        if self._unsent:
            self._loop.add_writer(self._fd, self._write)
        elif not self.lost:
            self._became_writable()

    def _cork(self, on: bool) -> None:
        """Has the kernel send many records as one packet, rather than wake the peer for each."""
        if _CORK and on != self._corked:
            self._sock.setsockopt(socket.IPPROTO_TCP, _CORK, on)
            self._corked = on

    def _hang_up(self) -> None:
        self._unwatch()
        self._unsent.clear()
        with suppress(OSError):  # a reset, so that the kernel sends nothing more on a slow link
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._sock.close()

    def _unwatch(self) -> None:
        self._loop.remove_reader(self._fd)
        self._loop.remove_writer(self._fd)


def _clear_error_queue() -> None:
    """Keeps one connection's failure from breaking another (CPython's gh-148594).

    OpenSSL has one queue of errors for each thread, and blames what is left in it on whichever
    connection next has to wait. The ssl module empties it as it begins a session.
    """
    _spare_context().wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)


@cache
def _spare_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


def _cause_of(error: Exception) -> str:
    """Connections end with a reset, which OpenSSL calls a violation of its protocol."""
    is_hang_up = isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError)
    return "the connection was closed" if is_hang_up else cause_of(error)

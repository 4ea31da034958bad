"""A TCP peer as an endpoint: one connection for the whole stream, or lines from any number."""

import fcntl
import os
import selectors
import socket
import struct
import termios
import time
from contextlib import suppress
from functools import partial

from streamgrid.errors import TaskError, cause_of
from streamgrid.spooling.endpoints import LIVE_BUFFER, Endpoint, EndpointHost, spawn
from streamgrid.spooling.endpoints.ports import listen_on, place_of
from streamgrid.spooling.endpoints.syslog_framing import Framing
from streamgrid.spooling.protocol import BLOCK
from streamgrid.units import format_duration

MAX_CONNECTIONS = 256
_CONNECT_WITHIN, _RETRY_EVERY = 10.0, 0.25
_TIME_TO_OBJECT = 5.0
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 12}


class _Tcp(Endpoint):
    name = "its connection"

    def __init__(self, host: str, port: int, listens: bool, deadline: float) -> None:
        self._address, self._listens, self._deadline = (host, port), listens, deadline
        self._place = place_of(host, port)
        self._listener: socket.socket | None = None

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        self._host, self._is_sink = host, is_sink
        if self._listens:
            self._listener = listen_on(*self._address)

    def _new_connection(self) -> tuple[socket.socket, str]:
        """Also names the peer, which sees a reset and not an end if this process dies."""
        sock, (peer, *_) = self._listener.accept() if self._listener else self._dial()
        sock.settimeout(None)
        _reset_on_close(sock, True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.is_live:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, LIVE_BUFFER)
        for name, value in _KEEPALIVE.items():
            with suppress(AttributeError):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return sock, peer

    def _dial(self) -> tuple[socket.socket, tuple[str, int]]:
        try:
            sock = socket.create_connection(self._address, _CONNECT_WITHIN)
        except OSError as error:
            self._host.note_outage(self._unreached(error))
            raise
        except UnicodeError as error:  # no host can have that name
            raise TaskError(self._unreached(error)) from None
        self._host.note_outage(None)
        return sock, self._address

    def _unreached(self, error: Exception) -> str:
        return f"cannot connect to {self._place}: {cause_of(error)}"


class TcpStream(_Tcp):
    """A connection that breaks fails the job, since TCP cannot say how much the peer has had."""

    _sock: socket.socket | None = None
    _read_error: OSError | None = None

    def read(self) -> bytes:
        try:
            return self._connected().recv(BLOCK)
        except OSError as error:
            raise self._broken(error) from None

    def write(self, data: bytes) -> None:
        try:
            self._connected().sendall(data)
        except OSError as error:
            raise self._broken(error) from None

    def finish(self) -> bytes:
        sock = self._connected()
        try:
            if self._is_sink:
                self._confirm_delivery(sock)
            _reset_on_close(sock, False)
            sock.close()
        except OSError as error:
            raise self._broken(self._read_error or error) from None
        return b""

    def _confirm_delivery(self, sock: socket.socket) -> None:
        """A peer that closes without having read everything sends a reset."""
        sock.shutdown(socket.SHUT_WR)
        while _is_unacknowledged(sock) and not self._read_error:
            if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
            time.sleep(0.01)
        self._replies.join(_TIME_TO_OBJECT)
        if self._read_error:
            raise self._read_error

    def _connected(self) -> socket.socket:
        give_up_at = time.monotonic() + self._deadline
        while self._sock is None:
            try:
                self._sock, _ = self._new_connection()
            except OSError as error:
                if time.monotonic() > give_up_at:
                    tried = f"after trying for {format_duration(self._deadline)}"
                    raise TaskError(f"{tried}: {self._unreached(error)}") from None
                time.sleep(_RETRY_EVERY)
                continue
            if self._listener:
                self._listener.close()
            if self._is_sink:
                self._replies = spawn(self._discard, self._sock)
        return self._sock

    def _discard(self, sock: socket.socket) -> None:
        try:
            while sock.recv(BLOCK):
                pass
        except OSError as error:
            self._read_error = error
            self._host.fail(str(self._broken(error)))

    def _broken(self, error: OSError) -> TaskError:
        return TaskError(f"its connection at {self._place} broke: {cause_of(error)}")


class TcpLines(_Tcp):
    """An endless source. Lines are passed on whole, so those of several senders do not mix."""

    resumable = True

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        super().start(host, is_sink=is_sink)
        self._selector = selectors.DefaultSelector()
        self._senders: dict[socket.socket, Framing] = {}
        self._is_down = self._is_stopped = False
        if self._listener:
            self._listener.setblocking(False)
            self._selector.register(self._listener, selectors.EVENT_READ, self._admit)

    def read(self) -> bytes:
        lines = b""
        while not (lines or self._is_stopped):
            lines = self._poll()
        return lines

    def stop_reading(self) -> None:
        """Later senders are refused, so they know that their lines were not taken."""
        self._is_stopped, is_heard_from = True, bool(self._senders)
        if self._listener:
            with selectors.DefaultSelector() as waiting:
                waiting.register(self._listener, selectors.EVENT_READ)
                is_heard_from |= bool(waiting.select(0))
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RD)
        if is_heard_from:
            self._host.warn(
                "it was ended with a sender still connected, and lacks whatever was on its way then"
            )

    def close(self) -> None:
        """A sender that is still connected sees a reset."""
        self._selector.close()
        for sock in filter(None, (self._listener, *self._senders)):
            sock.close()

    def _poll(self, timeout: float | None = None) -> bytes:
        """Each socket in the selector has a function, which may return some lines."""
        if not self._selector.get_map():
            self._admit()
            return b""
        return b"".join(key.data() or b"" for key, _ in self._selector.select(timeout))

    def _admit(self) -> None:
        try:
            sock, peer = self._new_connection()
        except OSError as error:
            if not (self._listener or self._is_down):
                self._host.warn(
                    f"it cannot reach {self._place}, and keeps trying: {cause_of(error)}"
                )
            self._is_down = True
            time.sleep(_RETRY_EVERY)
            return
        self._is_down = False
        if len(self._senders) < MAX_CONNECTIONS:
            self._senders[sock] = Framing(self._host.warn)
            self._selector.register(sock, selectors.EVENT_READ, partial(self._take, sock, peer))
        else:
            self._host.warn(f"it refused a sender, having {MAX_CONNECTIONS} already")
            sock.close()

    def _take(self, sock: socket.socket, peer: str) -> bytes:
        framing = self._senders[sock]
        try:
            if data := sock.recv(BLOCK):
                return framing.feed(data)
        except OSError as error:
            cause = cause_of(error)
            self._host.warn(f"a connection broke, perhaps with lines on their way: {cause}")
            rest = b""
        else:
            _reset_on_close(sock, False)
            rest = framing.finish()
        self._selector.unregister(sock)
        del self._senders[sock]
        sock.close()
        if not self._listener:
            time.sleep(_RETRY_EVERY)
        return rest


def _reset_on_close(sock: socket.socket, on: bool) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", on, 0))


def _is_unacknowledged(sock: socket.socket) -> bool:
    with suppress(OSError):  # only Linux tells
        return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
    return False

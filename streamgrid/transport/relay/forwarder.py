"""The process in which a relay copies bytes between pairs of sockets, knowing nothing of them.

The daemon passes each pair with a third socket, its *leash*. The pair ends when either process
closes the leash or dies. The process reports the bytes that it has forwarded, and nothing else.
"""

import asyncio
import fcntl
import math
import os
import resource
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import msgspec
import uvloop

from streamgrid.child_process import guarded
from streamgrid.errors import ConnectError
from streamgrid.protocol.paths import Usage
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net.congestion import Tuner
from streamgrid.transport.net.fd_passing import receive_groups
from streamgrid.transport.net.rate_limit import RateLimiter

SILENT_FOR = 120.0
"""The seconds after which a pair that carries nothing is taken to have lost both of its ends."""
_TICK = 0.1
_CHUNK = 256 * 2**10
_MAX_UNSENT = 128 * 2**10
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
"""A Python that was built with old headers, as conda's is, lacks the name for Linux's number."""
_MAX_SPARE = 8
_DESCRIPTORS = 10_240


class _Pipe:
    """Holds bytes on their way from one socket to another, without their leaving the kernel."""

    def __init__(self) -> None:
        self._out, self._in = os.pipe()
        with suppress(OSError):  # a user may have only so much in pipes
            fcntl.fcntl(self._in, fcntl.F_SETPIPE_SZ, _CHUNK)

    def fill(self, source: socket.socket, size: int) -> int:
        return os.splice(source.fileno(), self._in, size, flags=os.SPLICE_F_NONBLOCK)

    def drain(self, sink: socket.socket, size: int) -> int:
        return os.splice(self._out, sink.fileno(), size, flags=os.SPLICE_F_NONBLOCK)

    def close(self) -> None:
        os.close(self._out)
        os.close(self._in)


class _Buffer:
    """Does the work of a `_Pipe` on systems that have no splice."""

    def fill(self, source: socket.socket, size: int) -> int:
        self._data = memoryview(source.recv(size))
        return len(self._data)

    def drain(self, sink: socket.socket, size: int) -> int:
        return sink.send(self._data[-size:])

    def close(self) -> None:
        pass


class Forwarder:
    def __init__(
        self, limiter: RateLimiter, report: Callable[[Usage], None], report_after: float = math.inf
    ) -> None:
        """`report` is called at each tick, and whenever `report_after` more bytes have passed."""
        self.limiter = limiter
        self.pairs: set[_Pair] = set()
        self._report, self._report_after = report, report_after
        self._unreported = 0
        self._spare: list[_Pipe | _Buffer] = []

    def add(self, one: socket.socket, other: socket.socket, leash: socket.socket) -> None:
        try:
            self.pairs.add(_Pair(self, one, other, leash))
        except OSError:  # an uplink has used its budget
            for sock in (one, other, leash):
                sock.close()

    def tick(self, now: float) -> None:
        self._flush()
        for pair in list(self.pairs):
            pair.tick(now)

    def lend(self) -> _Pipe | _Buffer:
        """Only a direction that is held up keeps its pipe, so idle pairs need none."""
        if self._spare:
            return self._spare.pop()
        return _Pipe() if hasattr(os, "splice") else _Buffer()

    def take_back(self, empty: _Pipe | _Buffer) -> None:
        if len(self._spare) < _MAX_SPARE:
            self._spare.append(empty)
        else:
            empty.close()

    def count(self, size: int) -> None:
        self._unreported += size
        if self._unreported >= self._report_after:
            self._flush()

    def _flush(self) -> None:
        self._unreported = 0
        if usage := self.limiter.take_usage():
            self._report(usage)


class _Side:
    """One of a pair's sockets, with the limits of the uplink that it uses."""

    def __init__(self, sock: socket.socket, limiter: RateLimiter) -> None:
        self.sock = sock
        self.limiter = limiter.of(sock)
        self.tuner = Tuner(sock)
        with suppress(OSError):  # a socket that is already dead fails its first read instead
            self.reset_on_close(True)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT)

    def reset_on_close(self, resets: bool) -> None:
        """A reset reaches the peer at once, where an orderly end waits behind unsent bytes."""
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))

    def has_failed(self) -> bool:
        """A socket that is not being read has no other way to say so."""
        return bool(self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


class _Pair:
    def __init__(
        self, forwarder: Forwarder, one: socket.socket, other: socket.socket, leash: socket.socket
    ) -> None:
        self._forwarder = forwarder
        self._leash = leash
        self._moved_at = time.monotonic()
        self._sides = [_Side(sock, forwarder.limiter) for sock in (one, other)]
        self._directions = [
            _Direction(forwarder, source, sink, self.close)
            for source, sink in permutations(self._sides)
        ]
        asyncio.get_running_loop().add_reader(leash.fileno(), self.close)

    def tick(self, now: float) -> None:
        for direction in self._directions:
            if direction.has_moved or direction.held:
                direction.sink.tuner.poll(now)
            if direction.has_moved:
                direction.has_moved, self._moved_at = False, now
        if now - self._moved_at > SILENT_FOR or any(side.has_failed() for side in self._sides):
            self.close()

    def close(self) -> None:
        self._forwarder.pairs.remove(self)
        asyncio.get_running_loop().remove_reader(self._leash.fileno())
        self._leash.close()  # first, so that an end that dials again finds its place free
        for direction in self._directions:
            direction.stop()
        for side in self._sides:
            side.sock.close()


class _Direction:
    """It reads only while it holds nothing, so a slow sink pushes back on the source at once."""

    def __init__(
        self, forwarder: Forwarder, source: _Side, sink: _Side, end: Callable[[], None]
    ) -> None:
        self.sink = sink
        self.held = 0
        self.has_moved = False
        self._forwarder, self._source, self._end = forwarder, source, end
        self._portion = min(side.limiter.portion or _CHUNK for side in (source, sink))
        self._loop = asyncio.get_running_loop()
        self._pipe: _Pipe | _Buffer | None = None
        self._resume_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._resume()

    def stop(self) -> None:
        self._loop.remove_reader(self._source.sock.fileno())
        self._loop.remove_writer(self.sink.sock.fileno())
        if self._timer:
            self._timer.cancel()
        if self._pipe:
            self._pipe.close()

    def _resume(self) -> None:
        self._loop.add_reader(self._source.sock.fileno(), self._read)

    def _resume_when_due(self) -> None:
        self._timer = self._loop.call_later(self._resume_at - time.monotonic(), self._resume)

    def _read(self) -> None:
        source, sink = self._source, self.sink
        try:
            self._pipe = self._pipe or self._forwarder.lend()
            self.held = size = self._pipe.fill(source.sock, self._portion)
            if not size:
                sink.reset_on_close(False)  # an orderly end loses no byte
                raise EOFError
            delay = max(source.limiter.note_received(size), sink.limiter.note_sent(size))
            self._drain()
        except BlockingIOError:
            return
        except (OSError, EOFError):
            self._end()
            return
        self._forwarder.count(size)
        if self.held or delay:
            self._resume_at = time.monotonic() + delay
            self._loop.remove_reader(source.sock.fileno())
            if self.held:
                self._loop.add_writer(sink.sock.fileno(), self._write)
            else:
                self._resume_when_due()

    def _write(self) -> None:
        try:
            self._drain()
        except OSError:
            self._end()
            return
        if not self.held:
            self._loop.remove_writer(self.sink.sock.fileno())
            self._resume_when_due()

    def _drain(self) -> None:
        assert self._pipe
        with suppress(BlockingIOError):
            self.held -= self._pipe.drain(self.sink.sock, self.held)
            self.has_moved = True
        if not self.held:
            self._forwarder.take_back(self._pipe)
            self._pipe = None


async def serve(control: socket.socket, unix_socket: socket.socket) -> None:
    """Returns when the daemon is gone."""
    daemon = await ControlConnection.over(control)
    rate_limit_file, report_after = msgspec.msgpack.decode(await daemon.receive_bytes())
    forwarder = Forwarder(
        RateLimiter(Path(rate_limit_file)),
        lambda usage: daemon.send_bytes(msgspec.msgpack.encode(usage)),
        report_after,
    )
    receive_groups(unix_socket, 3, lambda socks, _: forwarder.add(*socks))
    hang_up = asyncio.create_task(daemon.receive_bytes())
    while not hang_up.done():
        await asyncio.wait([hang_up], timeout=_TICK)
        forwarder.tick(time.monotonic())
    await hang_up


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < most:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


if __name__ == "__main__":
    with guarded() as sockets, suppress(ConnectError):
        _raise_descriptor_limit()
        uvloop.new_event_loop().run_until_complete(serve(*sockets))

"""Accepting on a port that anyone can reach, at a bounded cost in descriptors, memory and log.

Only so many connections may have yet to prove the token. A real peer is through in a round trip or
two, so when there are too many, the one that has waited longest is shed: refusing the newest would
let silent ones lock everybody out.
"""

import asyncio
import math
import resource
import socket
import ssl
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import TypeVar

from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import ConnectError, ProtocolError, cause_of
from streamgrid.protocol.preamble import MAGIC, PREAMBLE_SIZE
from streamgrid.transport.net.addresses import receive_exactly
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT

T = TypeVar("T")

MAX_UNPROVEN = 256
_WARN_EVERY = 60.0


class PendingHandshakes:
    def __init__(self, on_shed: Callable[[str], None] = lambda host: None) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        unlimited = descriptors == resource.RLIM_INFINITY
        self._places = MAX_UNPROVEN if unlimited else min(MAX_UNPROVEN, descriptors // 4)
        self._on_shed = on_shed
        self._hosts: dict[asyncio.Timeout, str] = {}  # oldest first

    async def hold(self, sock: socket.socket, greeting: Awaitable[T]) -> T:
        """Awaits `greeting`, which must close `sock` if cancelled. Raises ConnectError if shed."""
        try:
            async with asyncio.timeout(None) as place:
                if len(self._hosts) >= self._places:
                    self._shed()
                self._hosts[place] = _host_of(sock)
                try:
                    return await greeting
                finally:
                    self._hosts.pop(place, None)
        except TimeoutError:
            if place.expired():
                raise ConnectError("too many connections have yet to prove the token") from None
            raise

    def _shed(self) -> None:
        """A host with most of the places loses its own oldest, so that its flood sheds no other."""
        [(busiest, count)] = Counter(self._hosts.values()).most_common(1)
        hogged = count > self._places / 2
        oldest = next(place for place, host in self._hosts.items() if host == busiest or not hogged)
        oldest.reschedule(0)
        self._on_shed(self._hosts.pop(oldest))


def _host_of(sock: socket.socket) -> str:
    try:
        return str(sock.getpeername()[0])
    except OSError:  # it has already hung up
        return "unknown"


async def serve(
    port: socket.socket,
    greet: Callable[[socket.socket], Awaitable[object]],
    duty: str = "prove the token",
) -> None:
    """Gives each connection to `greet`, which passes it on or closes it, even if cancelled."""
    # Runners import this module but keep no log, and structlog would slow every runner's start.
    from streamgrid.logging_setup import log, log_crash

    loop = asyncio.get_running_loop()
    crowded = _throttled(
        log.warning, f"too many connections have yet to {duty}; dropping the oldest"
    )
    failing = _throttled(log.warning, "cannot accept a connection")
    handshakes = PendingHandshakes(lambda host: crowded(host=host))

    async def receive(sock: socket.socket) -> None:
        try:
            await handshakes.hold(sock, greet(sock))
        except (OSError, ConnectError, ProtocolError) as error:
            log.debug("dropped a connection", cause=cause_of(error))

    async with BackgroundTasks(log_crash) as greetings:
        while True:
            try:
                sock, _ = await loop.sock_accept(port)
            except OSError as error:  # such as running out of descriptors, which may pass
                failing(cause=cause_of(error))
                await asyncio.sleep(0.1)
            else:
                greetings.spawn(receive(sock))
                await asyncio.sleep(0)  # or a full backlog is accepted before any of it is shed


async def serve_tls(
    port: socket.socket,
    context: ssl.SSLContext,
    on_proven: Callable[[asyncio.StreamReader, asyncio.StreamWriter], None],
    on_preamble: Callable[[socket.socket, bytes], Awaitable[None]],
) -> None:
    """Passes on each connection that completes the handshake, or opens with a preamble instead."""

    async def greet(sock: socket.socket) -> None:
        with ExitStack() as on_failure:
            on_failure.enter_context(sock)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                is_plain = await _peek(sock) == MAGIC[:1]
                preamble = await receive_exactly(sock, PREAMBLE_SIZE) if is_plain else None
            if preamble:
                await on_preamble(sock, preamble)
                return
            on_failure.pop_all()
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), on_proven),
            sock,
            ssl=context,
            ssl_handshake_timeout=HANDSHAKE_TIMEOUT,
        )

    await serve(port, greet)


async def _peek(sock: socket.socket) -> bytes:
    """Returns the first byte, and leaves it to be read."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(sock.fileno())
    return sock.recv(1, socket.MSG_PEEK)


def _throttled(warn: Callable[..., object], event: str) -> Callable[..., None]:
    """Strangers can cause `event` at will, so it is logged now and then, with a running count."""
    times, logged_at = 0, -math.inf

    def note(**details: str) -> None:
        nonlocal times, logged_at
        times += 1
        if time.monotonic() - logged_at >= _WARN_EVERY:
            logged_at = time.monotonic()
            warn(event, times=times, **details)

    return note

"""Opening a connection between two workers: the preamble, then TLS, then a hello."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from streamgrid.errors import ConnectError, ProtocolError, RejectedError, UnreachableError, cause_of
from streamgrid.protocol import VERSION
from streamgrid.protocol.messages import Accepted, Hello, Message
from streamgrid.protocol.paths import Path, Ticket
from streamgrid.protocol.preamble import (
    ANSWER_SIZE,
    CHECKPOINTS,
    DAEMON,
    Preamble,
    PreambleAnswer,
    tag,
)
from streamgrid.transport.net.addresses import Address, connect, receive_exactly
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.net.tls_connection import TlsConnection
from streamgrid.transport.relay.dialling import dial_through
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT, Role, Tls

REACH_TIMEOUT = 3.0


async def dial(
    tls: Tls,
    origin: str,
    target: str,
    path: Path,
    route: bytes,
    limiter: RateLimiter,
    request: Message,
    ticket: Ticket | None = None,
) -> Connection:
    """Connects worker `origin` to whoever serves `route` on worker `target`.

    `request` goes out with the hello, which saves a round trip. A relay needs a `ticket`.
    """
    preamble = Preamble(tag(origin), tag(target), route).pack()
    place = f'worker "{target}" {place_of(path)}'
    limiter = _limiter_for(limiter, preamble)
    try:
        sock, answer = await _exchange_preamble(path, preamble, ticket, limiter)
    except (OSError, ProtocolError, UnreachableError) as error:
        raise UnreachableError(
            f'worker "{origin}" cannot reach {place}: {cause_of(error)}'
        ) from None
    try:
        if answer is PreambleAnswer.NO_SUCH_JOB:
            raise RejectedError("it is not running this job")
        async with _tls_connection(tls.dialling, sock, Role.WORKER.hostname, limiter) as connection:
            connection.send_message(Hello(VERSION, preamble))
            connection.send_message(request)
            await connection.receive_message()
    except ConnectError as error:
        sock.close()
        raise type(error)(f'{place} did not accept worker "{origin}": {error}') from None
    return connection


async def dial_checkpoints(
    tls: Tls, origin: str, path: Path, limiter: RateLimiter, request: Message
) -> Connection:
    """Connects a runner of worker `origin` to the coordinator's checkpoint server."""
    preamble = Preamble(tag(origin), DAEMON, CHECKPOINTS).pack()
    try:
        device = path.uplink.device if path.uplink else None
        with await connect(Address.parse(path.address), HANDSHAKE_TIMEOUT, device) as sock:
            await asyncio.get_running_loop().sock_sendall(sock, preamble)
            async with _tls_connection(
                tls.dialling, sock, Role.COORDINATOR.hostname, limiter.for_coordinator()
            ) as connection:
                connection.send_message(Hello(VERSION, preamble))
                connection.send_message(request)
                await connection.receive_message()
    except (OSError, ConnectError) as error:
        raise UnreachableError(
            f"cannot reach the coordinator at {path.address}: {cause_of(error)}"
        ) from None
    return connection


async def accept(
    tls: Tls, sock: socket.socket, preamble: bytes, limiter: RateLimiter
) -> tuple[Connection, Message]:
    """Does the other side of `dial`, once the daemon has answered the preamble.

    Returns the connection and its request.
    """
    async with _tls_connection(
        tls.accepting, sock, None, _limiter_for(limiter, preamble)
    ) as connection:
        if await connection.receive_message() != Hello(VERSION, preamble):
            raise ProtocolError("the hello does not repeat the preamble")
        request = await connection.receive_message()
    connection.send_message(Accepted())
    return connection, request


def place_of(path: Path) -> str:
    return f'through "{path.relay}"' if path.relay else f"at {path.address}"


def _limiter_for(limiter: RateLimiter, preamble: bytes) -> RateLimiter:
    """A connection within one worker is neither counted nor limited."""
    origin, target, *_ = Preamble.unpack(preamble)
    return limiter if origin != target else RateLimiter()


async def _exchange_preamble(
    path: Path, preamble: bytes, ticket: Ticket | None, limiter: RateLimiter
) -> tuple[socket.socket, PreambleAnswer]:
    if ticket:
        sock = await dial_through(ticket, path, Preamble.unpack(preamble))
    else:
        device = path.uplink.device if path.uplink else None
        sock = await connect(Address.parse(path.address), REACH_TIMEOUT, device)
    try:
        async with asyncio.timeout(REACH_TIMEOUT):
            if not ticket:
                await asyncio.get_running_loop().sock_sendall(sock, preamble)
            answer = PreambleAnswer.unpack(await receive_exactly(sock, ANSWER_SIZE))
        if answer is PreambleAnswer.WRONG_WORKER:
            raise ProtocolError("another worker answers there")
        limiter.of(sock)  # a spent uplink fails here, or it would look like the far end's refusal
    except BaseException:
        sock.close()
        raise
    return sock, answer


@asynccontextmanager
async def _tls_connection(
    context: ssl.SSLContext, sock: socket.socket, server: str | None, limiter: RateLimiter
) -> AsyncIterator[Connection]:
    """Yields a connection that is aborted unless the block ends in time. Raises ConnectError."""
    try:
        with sock, ExitStack() as on_failure:
            sock.getpeername()  # given a socket that has been reset, Python 3.11 leaves it unclosed
            secured = context.wrap_socket(
                sock, server is None, do_handshake_on_connect=False, server_hostname=server
            )
            on_failure.enter_context(secured)
            secured.getpeername()  # if it was reset just now, it has not been wrapped
            connection = TlsConnection(secured, limiter)
            on_failure.callback(connection.abort)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await connection.shake_hands()
                yield connection
            on_failure.pop_all()
    except (OSError, ProtocolError) as error:
        raise ConnectError(cause_of(error)) from None

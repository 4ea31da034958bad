"""Opening a wire between two workers: the preamble, then TLS, then a hello."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streamgrid.errors import ConnectError, ProtocolError, StreamgridError, cause_of
from streamgrid.protocol import VERSION
from streamgrid.protocol.messages import Accepted, Hello
from streamgrid.protocol.preamble import ANSWER_SIZE, Answer, Preamble, tag
from streamgrid.transport.addresses import Address, connect, receive_exactly
from streamgrid.transport.tls import HANDSHAKE_TIMEOUT, Role, Tls
from streamgrid.transport.wire import NetworkWire, Wire

REACH_TIMEOUT = 3.0
_UNSENT_LIMIT = 128 * 2**10


class UnreachableError(ConnectError):
    """Not even the worker's daemon answered, so the path or the address is at fault."""


async def dial(tls: Tls, origin: str, target: str, address: str, route: bytes) -> Wire:
    """A wire from worker `origin` to whoever serves `route` on worker `target`."""
    preamble = Preamble(tag(origin), tag(target), route).pack()
    place = f'worker "{target}" at {address}'
    try:
        sock, answer = await _knock(Address.parse(address), preamble)
    except (OSError, ProtocolError) as error:
        raise UnreachableError(
            f'worker "{origin}" cannot reach {place}: {cause_of(error)}'
        ) from None
    try:
        if answer is Answer.NO_SUCH_JOB:
            sock.close()
            raise ConnectError("it is not running this job")
        with _new_wire(sock) as wire:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await asyncio.get_running_loop().create_connection(
                    lambda: wire, sock=sock, ssl=tls.dialling, server_hostname=Role.WORKER.hostname
                )
                wire.send_message(Hello(VERSION, preamble))
                await wire.receive_message()
        return wire
    except (OSError, StreamgridError) as error:
        raise ConnectError(f'{place} did not accept worker "{origin}": {cause_of(error)}') from None


async def accept(tls: Tls, sock: socket.socket, preamble: bytes) -> Wire:
    """The other side of `dial`, for a socket whose preamble the daemon has answered."""
    try:
        with _new_wire(sock) as wire:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                loop = asyncio.get_running_loop()
                await loop.connect_accepted_socket(lambda: wire, sock, ssl=tls.accepting)
                if await wire.receive_message() != Hello(VERSION, preamble):
                    raise ProtocolError("the hello does not repeat the preamble")
    except (OSError, ProtocolError) as error:
        raise ConnectError(cause_of(error)) from None
    wire.send_message(Accepted())
    return wire


async def _knock(address: Address, preamble: bytes) -> tuple[socket.socket, Answer]:
    async with asyncio.timeout(REACH_TIMEOUT):
        sock = await connect(address)
        try:
            await asyncio.get_running_loop().sock_sendall(sock, preamble)
            answer = Answer.unpack(await receive_exactly(sock, ANSWER_SIZE))
            if answer is Answer.WRONG_WORKER:
                raise ProtocolError("another worker answers there")
        except BaseException:
            sock.close()
            raise
    return sock, answer


@contextmanager
def _new_wire(sock: socket.socket) -> Iterator[NetworkWire]:
    """A wire for `sock`, aborted unless the block completes."""
    # Keeps unsent data out of the kernel, where it would sit ahead of every ping.
    with suppress(AttributeError, OSError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_LIMIT)
    wire = NetworkWire()
    try:
        yield wire
    except BaseException:
        wire.abort()
        raise

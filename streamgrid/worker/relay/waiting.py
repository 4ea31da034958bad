"""The connections that a worker with no port keeps at its relays, so that it can be dialled."""

import asyncio
import socket
from collections.abc import Callable, Iterable, Sequence

from streamgrid.concurrency import BackgroundTasks, Backoff
from streamgrid.errors import ConnectError, ProtocolError, cause_of
from streamgrid.logging_setup import log
from streamgrid.protocol.paths import Ticket, Uplink
from streamgrid.protocol.preamble import PREAMBLE_SIZE, Preamble
from streamgrid.protocol.relaying import PING, PING_EVERY, covers
from streamgrid.transport.net.addresses import receive_exactly
from streamgrid.transport.relay.dialling import wait_at

_EACH = 2
"""The connections for each ticket and uplink. One is there while the other is being replaced."""
_SILENT_FOR = 1.5 * PING_EVERY

_Post = tuple[bytes, tuple[str, ...], Uplink | None]
"""A ticket's secret, its relay's addresses, and the uplink to leave by."""


class WaitingConnections:
    def __init__(
        self,
        name: str,
        admit: Callable[[socket.socket, bytes], None],
        background: BackgroundTasks,
    ) -> None:
        """`admit` answers a preamble as the worker's port would, and may detach the socket."""
        self._name = name
        self._admit = admit
        self._background = background
        self._keepers: dict[_Post, list[asyncio.Task[None]]] = {}

    def follow(self, tickets: Iterable[Ticket], uplinks: Sequence[Uplink | None]) -> None:
        """Takes the tickets of all jobs, and the uplinks that may be used now."""
        wanted = {
            (ticket.secret, ticket.addresses, uplink): ticket
            for ticket in tickets
            if ticket.ends.get(self._name) == ()
            for uplink in uplinks
        }
        for post in [post for post in self._keepers if post not in wanted]:
            for keeper in self._keepers.pop(post):
                keeper.cancel()
        for post, ticket in wanted.items():
            if post not in self._keepers:
                self._keepers[post] = [
                    self._background.spawn(self._keep_one(ticket, post[-1], logs=not number))
                    for number in range(_EACH)
                ]

    async def _keep_one(self, ticket: Ticket, uplink: Uplink | None, *, logs: bool) -> None:
        backoff, last_error = Backoff(0.05, 2.0), ""
        while True:
            try:
                with await wait_at(ticket, self._name, uplink) as sock:
                    last_error = ""
                    preamble = await _until_dialled(sock)
                    if not covers(ticket, Preamble.unpack(preamble)):
                        raise ProtocolError("it asked for what the ticket does not cover")
                    self._admit(sock, preamble)
                backoff.reset()
            except (OSError, ConnectError, ProtocolError) as error:
                # A connection that merely ends is replaced, and only a failure to do so is news.
                is_news = logs and not isinstance(error, OSError)
                if is_news and last_error != (last_error := cause_of(error)):
                    log.warning("cannot wait at a relay", relay=ticket.relay, cause=last_error)
                await backoff.pause()


async def _until_dialled(sock: socket.socket) -> bytes:
    """Answers the relay's pings until a preamble comes, and returns that."""
    while True:
        async with asyncio.timeout(_SILENT_FOR):
            if (first := await receive_exactly(sock, len(PING))) != PING:
                return first + await receive_exactly(sock, PREAMBLE_SIZE - len(first))
            await asyncio.get_running_loop().sock_sendall(sock, PING)

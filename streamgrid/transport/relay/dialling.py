"""Showing a ticket at a relay, in order to reach the far end or to be reached by it."""

import asyncio
import socket
from contextlib import ExitStack

from streamgrid.errors import ProtocolError, UnreachableError, cause_of
from streamgrid.protocol import relaying
from streamgrid.protocol.paths import Path, Ticket, Uplink
from streamgrid.protocol.preamble import ANSWER_SIZE, RELAY, Preamble, PreambleAnswer, route_to, tag
from streamgrid.protocol.relaying import Claim
from streamgrid.transport.net.addresses import Address, connect, receive_exactly

_REACH_TIMEOUT = 3.0
_VERDICT_TIMEOUT = 15.0
"""This is longer than a relay waits for the ticket and then for the far end."""


async def dial_through(ticket: Ticket, path: Path, preamble: Preamble) -> socket.socket:
    """Returns a socket to the far worker's port, which has had `preamble`. Its answer comes next.

    Raises UnreachableError.
    """
    way = path.address or (path.far_uplink.device if path.far_uplink else "")
    return await _claim(ticket, path.uplink, Claim(preamble, False, tag(way)))


async def wait_at(ticket: Ticket, worker: str, uplink: Uplink | None) -> socket.socket:
    """Returns a socket by which the other end can reach `worker`. Raises UnreachableError."""
    [other] = ticket.ends.keys() - {worker}
    preamble = Preamble(tag(worker), tag(other), route_to(ticket.job, 0))
    return await _claim(ticket, uplink, Claim(preamble, True, tag(uplink.device if uplink else "")))


async def _claim(ticket: Ticket, uplink: Uplink | None, claim: Claim) -> socket.socket:
    failures = []
    for address in ticket.addresses:
        try:
            return await _claim_at(Address.parse(address), ticket, uplink, claim)
        except (OSError, ProtocolError) as error:
            failures.append(f"at {address}: {cause_of(error)}")
    causes = "; ".join(failures) or "at all: it has --no-listen, and a relay must listen"
    raise UnreachableError(f'cannot reach relay "{ticket.relay}" {causes}')


async def _claim_at(
    address: Address, ticket: Ticket, uplink: Uplink | None, claim: Claim
) -> socket.socket:
    send = asyncio.get_running_loop().sock_sendall
    with ExitStack() as on_failure:
        sock = await connect(address, _REACH_TIMEOUT, uplink.device if uplink else None)
        on_failure.enter_context(sock)
        async with asyncio.timeout(_REACH_TIMEOUT):
            await send(sock, Preamble(claim.preamble.origin, tag(ticket.relay), RELAY).pack())
            answer = PreambleAnswer.unpack(await receive_exactly(sock, ANSWER_SIZE))
            if answer is not PreambleAnswer.PROCEED:
                raise ProtocolError("another worker answers there")
            challenge = await receive_exactly(sock, relaying.CHALLENGE_SIZE)
        async with asyncio.timeout(_VERDICT_TIMEOUT):
            await send(sock, claim.signed(ticket.secret, challenge))
            verdict = await receive_exactly(sock, relaying.VERDICT_SIZE)
        if verdict != relaying.GRANTED:
            raise UnreachableError(f'relay "{ticket.relay}" {relaying.cause_in(verdict)}')
        on_failure.pop_all()
    return sock

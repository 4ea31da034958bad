"""The relay: checks tickets, finds the far end, and has the two sockets joined.

One coroutine owns each connection from its challenge to its end. Once it has shown a ticket, it
counts against that ticket, and is cancelled if the ticket is withdrawn.
"""

import asyncio
import hmac
import resource
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConfigError, ConnectError, ProtocolError, cause_of
from streamgrid.protocol import relaying
from streamgrid.protocol.paths import Ticket, Uplink
from streamgrid.protocol.preamble import ANSWER_SIZE, RELAYED, Preamble, PreambleAnswer, tag
from streamgrid.protocol.relaying import ANY, GRANTED, PING, Claim
from streamgrid.transport.net.accept import PendingHandshakes
from streamgrid.transport.net.addresses import Address, connect, receive_exactly
from streamgrid.transport.net.devices import device_of

MAX_CONNECTIONS = 1024
"""One ticket may have a quarter of these."""
_TICKET_TIMEOUT = 3.0
"""How long a claim waits for its ticket, since a dialler may have had its assignment first."""
_CLAIM_TIMEOUT = 5.0
_STEP_TIMEOUT = 3.0
_FAR_END_TIMEOUT = 8.0
_PING_TIMEOUT = 10.0

Forward = Callable[[socket.socket, socket.socket], Awaitable[None]]
"""Joins two sockets until either ends, or it is cancelled."""


class _RefusedError(Exception):
    """Its message is for the claimant, and follows the relay's name."""


class _Waiting(NamedTuple):
    sock: socket.socket
    worker: bytes
    uplink: bytes


@dataclass
class _Meeting:
    """A ticket, and the connections that have shown it."""

    ticket: Ticket
    connections: list[asyncio.Task[None]] = field(default_factory=list)
    waiting: list[_Waiting] = field(default_factory=list)

    def close(self) -> None:
        for connection in self.connections:
            connection.cancel()


class Relay:
    def __init__(self, name: str, forward: Forward, background: BackgroundTasks) -> None:
        self.uplinks: Sequence[Uplink | None] = [None]
        """Those that may be used now, the cheapest first. None stands for the system's routing."""
        self._name = name
        self._forward = forward
        self._background = background
        self._handshakes = PendingHandshakes()
        self._changed = Signal()
        self._meetings: dict[str, dict[bytes, _Meeting]] = {}
        """They are kept by job, and then by the ticket's secret."""
        self._objection: str | None = None
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        is_unlimited = descriptors == resource.RLIM_INFINITY
        self._places = MAX_CONNECTIONS if is_unlimited else min(MAX_CONNECTIONS, descriptors // 2)

    def assign(self, job: str, tickets: Iterable[Ticket]) -> None:
        """Takes all of a job's tickets. One that is left out is withdrawn."""
        earlier = self._meetings.pop(job, {})
        for ticket in tickets:
            if ticket.relay == self._name:
                meeting = earlier.pop(ticket.secret, None) or _Meeting(ticket)
                meeting.ticket = ticket
                self._meetings.setdefault(job, {})[ticket.secret] = meeting
        for meeting in earlier.values():
            meeting.close()
        self._changed.notify()

    def refuse(self, objection: str | None) -> None:
        """Ends all forwarding, and gives this cause to ticket holders. None lets it go on."""
        self._objection = objection
        if objection:
            for meeting in self._all_meetings():
                meeting.close()

    def adopt(self, sock: socket.socket, _: bytes) -> None:
        serving = self._background.spawn(self._serve(sock))
        serving.add_done_callback(lambda _: sock.close())  # it may be cancelled before it begins

    def _all_meetings(self) -> Iterator[_Meeting]:
        return (meeting for job in self._meetings.values() for meeting in job.values())

    async def _serve(self, sock: socket.socket) -> None:
        with sock, suppress(OSError, ConnectError, ProtocolError):
            sock.setblocking(False)
            try:
                meeting, claim = await self._handshakes.hold(sock, self._challenge(sock))
                with self._place_in(meeting):
                    await (self._keep_waiting if claim.waits else self._join)(sock, meeting, claim)
            except _RefusedError as refusal:
                await _send(sock, relaying.refusal(str(refusal)))

    async def _challenge(self, sock: socket.socket) -> tuple[_Meeting, Claim]:
        challenge = secrets.token_bytes(relaying.CHALLENGE_SIZE)
        async with asyncio.timeout(_CLAIM_TIMEOUT):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await _send(sock, challenge)
            signed = await receive_exactly(sock, relaying.CLAIM_SIZE)
        claim = Claim.unpack(signed)

        def proven() -> _Meeting | None:
            for meeting in self._all_meetings():
                if relaying.covers(meeting.ticket, claim.preamble) and hmac.compare_digest(
                    signed, claim.signed(meeting.ticket.secret, challenge)
                ):
                    return meeting
            return None

        await self._changed.within(_TICKET_TIMEOUT, proven)
        if not (meeting := proven()):
            raise _RefusedError("has no such ticket from the coordinator")
        return meeting, claim

    @contextmanager
    def _place_in(self, meeting: _Meeting) -> Iterator[None]:
        if self._objection:
            raise _RefusedError(self._objection)
        if len(meeting.connections) >= (most := self._places // 4):
            raise _RefusedError(f"has {most} connections for this ticket, which is its limit")
        if sum(len(each.connections) for each in self._all_meetings()) >= self._places:
            raise _RefusedError(f"has {self._places} connections, which is its limit")
        task = asyncio.current_task()
        assert task
        meeting.connections.append(task)
        try:
            yield
        finally:
            meeting.connections.remove(task)

    async def _keep_waiting(self, sock: socket.socket, meeting: _Meeting, claim: Claim) -> None:
        """Offers the connection to diallers, except while it is being asked for a sign of life."""
        waiting = _Waiting(sock, claim.preamble.origin, claim.way)
        await _send(sock, GRANTED)
        while True:
            meeting.waiting.append(waiting)
            self._changed.notify()
            try:
                if await self._changed.within(
                    relaying.PING_EVERY, lambda: waiting not in meeting.waiting
                ):
                    return
            finally:
                with suppress(ValueError):
                    meeting.waiting.remove(waiting)
            async with asyncio.timeout(_PING_TIMEOUT):
                await _send(sock, PING)
                await receive_exactly(sock, len(PING))

    async def _join(self, near: socket.socket, meeting: _Meeting, claim: Claim) -> None:
        [name] = (end for end in meeting.ticket.ends if tag(end) == claim.preamble.target)
        try:
            async with asyncio.timeout(_FAR_END_TIMEOUT):
                far, answer = await (
                    self._dial(addresses, name, claim, device_of(near))
                    if (addresses := meeting.ticket.ends[name])
                    else self._rouse(meeting, name, claim)
                )
        except TimeoutError:
            raise _RefusedError(f'cannot reach worker "{name}": timed out') from None
        with far:
            await _send(near, GRANTED + answer.pack())
            if answer is PreambleAnswer.PROCEED:
                await self._forward(near, far)

    async def _dial(
        self, addresses: Sequence[str], name: str, claim: Claim, came_by: str | None
    ) -> tuple[socket.socket, PreambleAnswer]:
        """Tries the uplink that the dialler came by first, since that one is known to work."""
        if not (wanted := [each for each in addresses if claim.way in (ANY, tag(each))]):
            raise _RefusedError(f'does not have that address of worker "{name}" in the ticket')
        devices = [uplink.device if uplink else None for uplink in self.uplinks]
        devices.sort(key=lambda device: device != came_by)
        opening = Preamble(tag(self._name), tag(name), RELAYED).pack() + claim.preamble.pack()
        failures = []
        for device, address in product(devices, wanted):
            try:
                far = await connect(Address.parse(address), _STEP_TIMEOUT, device)
                return far, await _greet(far, opening)
            except (OSError, ProtocolError, ConfigError) as error:
                failures.append(f"at {address}: {cause_of(error)}")
        causes = "; ".join(failures) or "by any uplink: all are down"
        raise _RefusedError(f'cannot reach worker "{name}" {causes}')

    async def _rouse(
        self, meeting: _Meeting, name: str, claim: Claim
    ) -> tuple[socket.socket, PreambleAnswer]:
        """Takes the connection that gave the latest sign of life, and the next if that is dead."""

        def suitable() -> list[_Waiting]:
            own = (each for each in meeting.waiting if each.worker == claim.preamble.target)
            return [each for each in own if claim.way in (ANY, each.uplink)]

        while await self._changed.within(_STEP_TIMEOUT, suitable):
            meeting.waiting.remove(waiting := suitable()[-1])
            far = socket.socket(fileno=waiting.sock.detach())
            self._changed.notify()
            with suppress(OSError, ProtocolError):
                return far, await _greet(far, claim.preamble.pack())
        by = "" if claim.way == ANY else " by that uplink"
        raise _RefusedError(f'has no connection from worker "{name}"{by}')


async def _greet(far: socket.socket, opening: bytes) -> PreambleAnswer:
    """Closes the socket unless the worker that `opening` names answers."""
    with ExitStack() as on_failure:
        on_failure.enter_context(far)
        far.setblocking(False)
        async with asyncio.timeout(_STEP_TIMEOUT):
            await _send(far, opening)
            answer = PreambleAnswer.unpack(await receive_exactly(far, ANSWER_SIZE))
        if answer is PreambleAnswer.WRONG_WORKER:
            raise ProtocolError("another worker answers there")
        on_failure.pop_all()
    return answer


async def _send(sock: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, data)

"""The paths by which a runner can reach another, and the dialling of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from streamgrid.errors import ConnectError, UnreachableError
from streamgrid.protocol.assignments import HANDOVER, Assignment, Peer
from streamgrid.protocol.messages import JoinBond, RunnerSetup
from streamgrid.protocol.paths import Path, Ticket, Uplink
from streamgrid.protocol.preamble import route_to
from streamgrid.transport.net import dial
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.devices import is_this_host
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security.tls import Tls

_MOST_RELAYED = 48
"""Each path keeps a connection open, and a bond must have room left to widen those in use."""
_WayIn = tuple[str, Uplink | None]
"""How a relay can get to the peer: by an address, or by an uplink from which it waits."""


@dataclass
class PeerDialler:
    """Dials `peer` for the instance that has `epoch`."""

    setup: RunnerSetup
    tls: Tls
    limiter: RateLimiter
    assignment: Callable[[], Assignment]
    """Returns the latest one, since relays, uplinks and addresses change while a stream runs."""
    epoch: int
    peer: Peer

    def paths(self) -> list[Path]:
        tickets = [*filter(None, map(self._ticket_for, self._look_up_peer()))]
        peer, named = self.peer, self.assignment().uplinks
        uplinks = (None,) if named is None else named
        if peer.worker == self.setup.worker:
            return [Path(address) for address in peer.addresses[:1]]
        if not uplinks:
            return [Path(each) for each in peer.addresses if is_this_host(Address.parse(each).host)]
        direct = [
            Path(address, None, uplink, _uplink_with(address, peer))
            for uplink in uplinks
            for address in peer.addresses
        ]
        waits = not all(ticket.ends[peer.worker] for ticket in tickets)
        relayed = [
            Path(address, ticket.relay, uplink, far_uplink)
            for uplink, (address, far_uplink) in _pairs(uplinks, _ways_in(peer, waits=waits))
            for ticket in tickets
        ]
        return direct + relayed[:_MOST_RELAYED]

    async def dial(self, path: Path, request: JoinBond) -> Connection:
        setup, peer = self.setup, self.peer
        route = route_to(setup.job, peer.index, setup.attempt)
        ticket = self._ticket_for(path.relay)
        if path.relay and not ticket:
            raise UnreachableError(f'"{path.relay}" no longer relays for this stream')
        connection = await dial.dial(
            self.tls, setup.worker, peer.worker, path, route, self.limiter, request, ticket
        )
        if connection.guest not in (None, peer.guest):
            connection.abort()
            raise ConnectError(
                f"worker token {connection.guest} answers {dial.place_of(path)} "
                f'in place of "{peer.worker}"'
            )
        return connection

    def _ticket_for(self, relay: str | None) -> Ticket | None:
        ends, tickets = {self.setup.worker, self.peer.worker}, self.assignment().tickets
        return next((t for t in tickets if t.relay == relay and t.ends.keys() == ends), None)

    def _look_up_peer(self) -> tuple[str, ...]:
        """Returns the relays that the stream or the hand-over may pass through."""
        for order in self.assignment().orders:
            if order.epoch == self.epoch:
                streams = (*order.inputs.items(), *order.outputs.items(), *order.arriving.items())
                handovers = (HANDOVER, order.predecessor), (HANDOVER, order.successor)
                for name, peer in (*streams, *handovers):
                    if peer and peer.epoch == self.peer.epoch and not peer.finished:
                        self.peer = peer
                        return order.relays.get(name, ())
                if order.park_for == self.peer.epoch:
                    return order.relays.get(HANDOVER, ())
        return ()


def _pairs(
    uplinks: Sequence[Uplink | None], ways_in: Sequence[_WayIn]
) -> list[tuple[Uplink | None, _WayIn]]:
    """Any one pair may be all that works. The first few pairs use each uplink of either end."""
    fewer = min(len(uplinks), len(ways_in))
    places = product(range(len(uplinks)), range(len(ways_in)))
    return [
        (uplinks[near], ways_in[far])
        for near, far in sorted(places, key=lambda pair: (pair[0] - pair[1]) % fewer)
    ]


def _ways_in(peer: Peer, *, waits: bool) -> list[_WayIn]:
    ways: list[_WayIn] = [
        ("" if waits else uplink.addresses[0], uplink)
        for uplink in peer.uplinks
        if uplink.addresses or waits
    ]
    return ways or [("", None)]


def _uplink_with(address: str, peer: Peer) -> Uplink | None:
    return next((uplink for uplink in peer.uplinks if address in uplink.addresses), None)

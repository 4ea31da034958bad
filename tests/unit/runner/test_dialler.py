"""The paths that a runner lists for a stream through relays."""

from itertools import product
from types import SimpleNamespace

import pytest

from streamgrid.protocol.assignments import Assignment, Peer
from streamgrid.protocol.paths import Ticket, Uplink
from streamgrid.runner.dialler import PeerDialler


def ways(near, far, relays):
    """Each letter names an uplink or a relay. Neither end listens."""
    peer = Peer(epoch=2, worker="b", listens=False, uplinks=tuple(map(Uplink, far)))
    order = SimpleNamespace(
        epoch=1,
        inputs={},
        outputs={"sink": peer},
        arriving={},
        predecessor=None,
        successor=None,
        relays={"sink": tuple(relays)},
    )
    tickets = tuple(Ticket("job", relay, (), {"a": (), "b": ()}, b"") for relay in relays)
    assignment = Assignment("job", (order,), tickets=tickets, uplinks=tuple(map(Uplink, near)))
    dialler = PeerDialler(SimpleNamespace(worker="a"), None, None, lambda: assignment, 1, peer)
    return [(each.uplink.device, each.far_uplink.device, each.relay) for each in dialler.paths()]


@pytest.mark.parametrize(("near", "far"), [("a", "xy"), ("ab", "xy"), ("abc", "xy"), ("ab", "xyz")])
def test_every_pair_of_uplinks_has_a_way_through_every_relay(near, far):
    assert sorted(ways(near, far, "rs")) == list(product(near, far, "rs"))


def test_a_list_that_is_cut_short_has_each_uplink_at_each_relay():
    near, far, relays = "abcd", "wxyz", "12345678"
    listed = ways(near, far, relays)
    assert len(listed) < len(near) * len(far) * len(relays)
    assert {(uplink, relay) for *ends, relay in listed for uplink in ends} == {
        *product(near + far, relays)
    }

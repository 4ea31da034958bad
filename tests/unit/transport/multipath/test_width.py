"""How many connections a path opens."""

import pytest

from streamgrid.protocol.paths import Path
from streamgrid.protocol.status import Remedy
from streamgrid.transport.multipath.far_loss import FarLoss
from streamgrid.transport.multipath.path import MAX_CONNECTIONS, BondedPath, PathKey
from streamgrid.transport.net.tcp_health import TcpHealth

ROUND_TRIP, TICK = 0.1, 0.05
CLEAN = TcpHealth(ROUND_TRIP, ROUND_TRIP, 0.0, False, 0, False, False, "cubic", None)
BBR_REFUSED = CLEAN._replace(loss=0.001, lossy=True, held_back=True, refusal=Remedy.ALLOW_BBR)


def widths(health, rate_at_width, seconds=30):
    """Returns a path that always has more to send, and its width at each tick."""
    path, seen = BondedPath(PathKey(Path("far:1"), dialled_here=True), 0.0), []
    path.standby = None
    path.full.set(True, 0.0)
    for tick in range(round(seconds / TICK)):
        while len(path.subflows) < path.width:
            subflow = path.add(0, tick * TICK)
            subflow.health, subflow.growing = health, False
            path.delay.observe(ROUND_TRIP)
        path.delivered.total += rate_at_width(path.width) * TICK
        path.tick(tick * TICK)
        seen.append(path.width)
    return path, seen


@pytest.mark.parametrize(
    "health",
    [
        CLEAN,
        CLEAN._replace(lossy=True, loss=0.01, algorithm="bbr"),
        BBR_REFUSED._replace(round_trip=2 * ROUND_TRIP),
        CLEAN._replace(cramped=True, round_trip=2 * ROUND_TRIP),
    ],
    ids=["clean", "BBR copes", "loss behind a queue", "a full buffer behind a queue"],
)
def test_one_connection_is_enough(health):
    assert set(widths(health, lambda width: width * 1e5)[1]) == {1}


def test_a_lossy_path_without_bbr_widens_and_names_the_remedy():
    path, _ = widths(BBR_REFUSED, lambda width: width * 1e5)
    assert (path.width, path.status(30).remedy) == (MAX_CONNECTIONS, Remedy.ALLOW_BBR)


def test_connections_that_gain_nothing_are_closed_and_seldom_tried_again():
    _, seen = widths(CLEAN._replace(cramped=True), lambda width: min(width, 4) * 1e6, seconds=120)
    assert max(seen) == 10
    assert seen.count(4) > 0.9 * len(seen)


def test_a_path_that_outgrows_every_buffer_names_the_remedy():
    path, _ = widths(CLEAN._replace(cramped=True), lambda width: width * 1e6)
    assert path.status(30).remedy is Remedy.RAISE_WMEM


def far_losses(times):
    losses = FarLoss()
    for time in times:
        losses.note(time, ROUND_TRIP)
    return losses


def test_one_overflow_beyond_a_relay_is_not_taken_for_a_lossy_hop():
    losses = far_losses(tick / 100 for tick in range(30))
    assert not losses.is_recurrent(0.3)
    assert not losses.is_frequent(0.3, ROUND_TRIP)


def test_rare_losses_beyond_a_relay_are_recurrent_but_not_frequent():
    losses = far_losses([0, 3, 6, 9, 12])
    assert losses.is_recurrent(12)
    assert not losses.is_frequent(12, ROUND_TRIP)
    assert not losses.is_recurrent(60)


def test_frequent_losses_beyond_a_relay_count_only_while_they_last():
    losses = far_losses(tick / 5 for tick in range(10))
    assert losses.is_frequent(2, ROUND_TRIP)
    assert not losses.is_frequent(5, ROUND_TRIP)

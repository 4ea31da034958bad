"""Which paths a bond uses, and how well it fills them. Time is virtual, so nothing is timed."""

import pytest

from streamgrid.protocol.paths import Path, Uplink
from streamgrid.protocol.status import Standby
from tests.unit.transport.multipath.scripted_network import STEP, Bottleneck, Network

RATE = 500_000
DIRECT = Path("far:1")
FIBRE = Path("far:1", uplink=Uplink("fibre"))
METERED = Path("far:1", uplink=Uplink("lte", metered=True))
BACKUP = Path("far:1", uplink=Uplink("lte", backup=True))


def via(relay):
    return Path("far:1", relay)


@pytest.fixture
def net():
    return Network()


def stream(net, seconds, source_rate=None, each_step=lambda: None):
    """Returns the rate at which the far end has received."""
    began, before = net.now, len(net.far.received)

    def feed():
        each_step()
        if source_rate:
            net.near.write(round(source_rate * STEP))
        while not source_rate and net.near.machine.wants_more:
            net.near.write(2**16)
        return net.now >= began + seconds

    net.run_until(feed)
    return (len(net.far.received) - before) / seconds


def test_unequal_relays_add_up(net):
    net.connect_by(DIRECT, RATE / 10, delay=0.005)
    net.connect_by(via("r1"), RATE / 3, delay=0.03)
    net.connect_by(via("r2"), RATE, delay=0.1)
    stream(net, 7)
    assert stream(net, 5) > 0.95 * RATE * (1 / 10 + 1 / 3 + 1)


def test_a_window_grows_to_fill_a_long_link_within_a_few_round_trips(net):
    net.connect_by(DIRECT, 8 * RATE, delay=0.1)
    stream(net, 2.5)
    assert stream(net, 1) > 0.9 * 8 * RATE


def test_a_deep_queue_is_kept_short(net):
    uplink, waits = Bottleneck(RATE), []
    net.connect_by(DIRECT, 100 * RATE, bottleneck=uplink)
    stream(net, 3)
    assert stream(net, 7, each_step=lambda: waits.append(uplink.free_at - net.now)) > 0.95 * RATE
    assert max(waits) < 0.15


def test_relays_behind_the_same_uplink_are_dropped(net):
    uplink = Bottleneck(RATE)
    _, *relayed = (
        net.connect_by(path, 100 * RATE, bottleneck=uplink)
        for path in (DIRECT, via("r1"), via("r2"))
    )
    stream(net, 8)
    assert [wire.path.standby for wire in relayed] == [Standby.SHARED] * 2
    assert stream(net, 5) > 0.95 * RATE


def test_a_relay_that_adds_next_to_nothing_is_dropped(net):
    net.connect_by(DIRECT, 4 * RATE)
    slow = net.connect_by(via("r1"), RATE / 25)
    stream(net, 8)
    assert slow.path.standby is Standby.NO_GAIN


@pytest.mark.parametrize("costly", [via("r1"), METERED])
def test_a_slow_source_takes_no_costly_path_although_that_is_shorter(net, costly):
    net.connect_by(FIBRE, RATE, delay=0.05)
    spare = net.connect_by(costly, RATE, delay=0.005)
    assert stream(net, 10, source_rate=RATE / 2) > 0.45 * RATE
    assert spare.path.bytes_sent == 0


@pytest.mark.parametrize("costly", [via("r1"), METERED])
def test_a_costly_path_is_taken_while_data_waits_and_no_longer(net, costly):
    net.connect_by(FIBRE, RATE)
    spare = net.connect_by(costly, RATE)
    stream(net, 4)
    assert stream(net, 3) > 1.9 * RATE
    stream(net, 5, source_rate=RATE / 4)
    assert spare.path.standby is Standby.UNNEEDED


def test_a_dropped_relay_is_tried_again_when_the_direct_link_slows(net):
    uplink = Bottleneck(RATE)
    direct = net.connect_by(DIRECT, 100 * RATE, bottleneck=uplink)
    relayed = net.connect_by(via("r1"), 100 * RATE, bottleneck=uplink)
    stream(net, 8)
    assert relayed.path.standby
    direct.forth.rate = RATE / 5
    stream(net, 6)
    assert stream(net, 3) > 0.9 * RATE


def test_a_backup_carries_data_only_while_nothing_else_works(net):
    fibre, backup = net.connect_by(FIBRE, RATE), net.connect_by(BACKUP, RATE)
    stream(net, 5)
    assert backup.path.bytes_sent == 0
    fibre.silence()
    assert stream(net, 3) > RATE / 2
    fibre.silence(False)
    stream(net, 2)
    sent = backup.path.bytes_sent
    assert stream(net, 2) > 0.9 * RATE
    assert backup.path.bytes_sent == sent


def test_a_queue_that_others_keep_does_not_squeeze_the_stream_out(net):
    uplink = Bottleneck(RATE)
    direct = net.connect_by(DIRECT, 100 * RATE, bottleneck=uplink)
    stream(net, 2)
    rival = []

    def keep_a_window_queued():
        rival[:] = [leaves_at for leaves_at in rival if leaves_at > net.now]
        while len(rival) < 30:
            rival.append(uplink.pass_through(RATE / 100, net.now))

    stream(net, 15, each_step=keep_a_window_queued)
    assert direct.path.delay.contended
    assert stream(net, 5, each_step=keep_a_window_queued) > RATE / 4


def test_relays_are_tried_only_while_the_link_is_slower_than_the_allowance(net):
    direct = net.connect_by(DIRECT, 2 * RATE, delay=0.04)
    relayed = net.connect_by(via("r1"), 4 * RATE, delay=0.04)
    net.near.allowance = 3000
    stream(net, 2)
    assert stream(net, 6) == pytest.approx(3000 / STEP, rel=0.1)
    assert net.near.machine.is_throttled(net.now)
    assert not relayed.path.bytes_sent
    direct.forth.rate = RATE / 2
    stream(net, 6)
    assert stream(net, 3) > RATE


def test_a_link_that_is_slower_than_the_allowance_is_not_called_throttled(net):
    net.connect_by(DIRECT, RATE)
    net.near.allowance = round(2 * RATE * STEP)
    stream(net, 2)
    assert not net.near.machine.is_throttled(net.now)

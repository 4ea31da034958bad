"""What two BondMachines guarantee, whatever their windows, rates and choice of paths."""

from random import Random

import pytest

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import Frame, Kind, Receipt
from streamgrid.protocol.paths import Path
from streamgrid.transport.multipath.machine import SILENCE
from tests.unit.transport.multipath.scripted_network import CAPACITY, Network


@pytest.fixture
def net():
    return Network()


def is_mid_piece(wire):
    return wire.forth.parser.partial > 100


def test_pieces_that_overtake_each_other_are_put_in_order_both_ways(net):
    net.connect("fibre", delay=0.005)
    net.connect("lte", delay=0.08)
    for end in net.ends:
        end.write(3 * 10**6)
    net.run_until(lambda: net.far.machine.incoming.held)
    net.deliver()


def test_a_connection_that_dies_in_the_middle_of_a_piece_loses_nothing(net):
    doomed, _ = net.connect("fibre", rate=1e5), net.connect("lte", rate=1e5)
    net.near.write(300_000)
    net.run_until(lambda: net.far.received and is_mid_piece(doomed))
    net.kill(doomed)
    net.deliver()


def test_a_bond_with_no_connection_goes_on_once_it_has_one(net):
    only = net.connect("fibre", rate=1e5)
    net.near.write(200_000)
    net.run_until(lambda: net.far.received and is_mid_piece(only))
    net.kill(only)
    net.near.write(1000)
    net.run(3 * SILENCE)
    net.connect("fibre")
    net.deliver()


def test_a_silent_connection_is_worked_around_long_before_it_is_given_up(net):
    quiet, other = net.connect("fibre", rate=1e5), net.connect("lte")
    net.near.write(10**6)
    net.run_until(lambda: is_mid_piece(quiet))
    quiet.silence()
    net.deliver(within=SILENCE / 2)
    net.run(2 * SILENCE)
    assert net.wires == [other]


def test_the_last_bytes_of_a_stream_do_not_wait_on_a_silent_connection(net):
    fast, _ = net.connect("fibre", delay=0.005), net.connect("lte", delay=0.05)
    net.run(1.0)
    fast.silence()
    net.near.write(10)
    net.deliver(within=SILENCE / 4)


def test_what_a_silent_connection_brings_after_all_is_not_delivered_again(net):
    late, _ = net.connect("fibre", rate=1e5), net.connect("lte")
    net.near.write(500_000)
    net.run_until(lambda: is_mid_piece(late))
    late.silence()
    net.deliver()
    read = late.forth.read
    late.silence(False)
    net.run(2.0)
    assert late.forth.read > read + 100
    assert net.has_delivered


def test_bytes_whose_receipts_were_lost_are_not_delivered_again(net):
    deaf = net.connect("fibre")
    deaf.back.is_silent = True
    net.near.write(1000)
    net.deliver()
    net.kill(deaf)
    net.connect("fibre")
    net.near.write(1000)
    net.deliver()


def test_an_idle_connection_is_kept(net):
    wires = [net.connect("fibre"), net.connect("lte")]
    net.run(3 * SILENCE)
    assert net.wires == wires


def test_a_link_that_is_often_silent_for_too_long_makes_progress(net):
    net.near.write(300_000)
    for _ in range(2):
        wire, before = net.connect("radio", rate=8000, delay=0.1), len(net.far.received)
        net.run(10.0)
        wire.silence()
        net.run_until(lambda: not net.wires)
        assert len(net.far.received) > before + 40_000
    assert net.near.written.startswith(net.far.received)


def test_a_receiver_that_takes_nothing_holds_its_capacity_and_then_goes_on(net):
    net.connect("fibre", rate=1e7)
    net.far.is_taking = False
    net.near.write(2 * CAPACITY)
    net.run(2 * SILENCE)
    assert len(net.far.received) == CAPACITY
    net.far.is_taking = True
    net.deliver()


def test_credit_that_was_lost_with_its_connection_is_given_again(net):
    wire = net.connect("fibre", rate=1e7)
    net.far.is_taking = False
    net.near.write(2 * CAPACITY)
    net.run_until(lambda: len(net.far.received) == CAPACITY)
    net.run(0.1)
    wire.silence()
    net.far.is_taking = True
    net.run(0.1)
    net.kill(wire)
    net.connect("fibre", rate=1e7)
    net.deliver()


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_lost_or_repeated_while_connections_come_go_and_fall_silent(net, seed):
    dice = Random(seed)
    for _ in range(40):
        event = dice.choice(["connect", "connect", "write", "write", "kill", "silence", "mend"])
        wire = dice.choice(net.wires or [None])
        if event == "connect" or not wire:
            net.connect(dice.choice("abc"), dice.choice([1e4, 1e5, 1e6]), dice.uniform(0, 0.2))
        elif event == "write":
            dice.choice(net.ends).write(dice.choice([1, 3000, 100_000]))
        elif event == "kill":
            net.kill(wire)
        elif event == "silence":
            dice.choice(wire.lanes).is_silent = True
        else:
            wire.silence(False)
        net.run(dice.expovariate(5))
    net.connect("d")
    net.deliver()
    net.run(1.0)
    assert net.has_delivered


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (Frame(Kind.BYTES), "unexpected BYTES"),
        (Frame(Kind.PIECE, CAPACITY, b"a"), "credit"),
        (Frame(Kind.RECEIPT, 0, b"short"), "cut short"),
        (Frame(Kind.RECEIPT, 10**6, Receipt(0, 0, 0, 0).pack()), "1000000 bytes acknowledged"),
        (Frame(Kind.RECEIPT, 0, Receipt(1, 0, 0, 0).pack()), "byte 1 acknowledged"),
    ],
)
def test_a_frame_that_no_bond_would_send_is_refused(net, frame, complaint):
    subflow = net.connect("fibre").forth.subflow
    with pytest.raises(ProtocolError, match=complaint):
        net.far.machine.receive(subflow, frame, net.now)


@pytest.mark.parametrize("size", [0, 10**7])
def test_a_bond_is_silent_only_once_all_of_its_connections_are(net, size):
    fibre, dish = net.connect("fibre"), net.connect("dish", rate=1e5, delay=0.3)
    machine = net.near.machine
    net.near.write(size)
    net.run(2.0)
    fibre.silence()
    net.run_until(lambda: machine.is_silent(net.now) or net.now > 8.0)
    assert not machine.is_silent(net.now)
    dish.silence()
    net.run_until(lambda: machine.is_silent(net.now), within=SILENCE)


@pytest.mark.parametrize("size", [0, 10**7])
def test_a_peer_that_vanishes_from_every_path_is_soon_found_silent(net, size):
    wires = net.connect("fibre"), net.connect_by(Path(relay="r1"))
    net.near.write(size)
    net.run(2.0)
    for wire in wires:
        wire.silence()
    net.run_until(lambda: net.near.machine.is_silent(net.now), within=2.5)

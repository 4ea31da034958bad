import asyncio
import random
from collections import deque

import pytest

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import ConsumerPosition, Frame, Kind
from streamgrid.transport.channel.buffers import Inbox, Outbox
from streamgrid.transport.channel.flow_control import MIN_WINDOW, SendWindow
from streamgrid.transport.channel.sender_receiver import (
    ChannelReceiver,
    ChannelSender,
)
from streamgrid.transport.net.connection import Connection, LocalConnection


@pytest.mark.parametrize("seed", range(50))
def test_nothing_is_lost_or_repeated_through_drops_and_moves(seed):
    dice, window = random.Random(seed), 4000
    outbox, inbox, forward, acks = Outbox(), Inbox(), deque(), deque()
    payloads = [b"%d " % number * dice.randint(1, 300) for number in range(200)]
    unsent, taken = deque(payloads), []
    while len(taken) < len(payloads):
        event = dice.choices(
            ["emit", "send", "arrive", "take", "ack", "drop", "move producer", "move consumer"],
            [20, 20, 20, 20, 20, 1, 1, 1],
        )[0]
        if event == "emit" and unsent and outbox.held < window:
            outbox.put(Frame(Kind.BYTES, payload=unsent.popleft()))
        elif event == "send" and (frame := outbox.next_to_send(window)):
            forward.append(frame)
        elif event == "arrive" and forward:
            assert inbox.has_room(forward[0], window)
            inbox.receive(forward.popleft())
        elif event == "take" and inbox:
            taken.append(inbox.take().payload)
            acks.append(inbox.consumed)
        elif event == "ack" and acks:
            outbox.acknowledge(acks.popleft())
        elif event in ("drop", "move producer", "move consumer"):
            if event == "move producer":
                outbox = Outbox(outbox.consumed, outbox.frames)
            if event == "move consumer":
                inbox = Inbox(inbox.consumed)
            forward, acks = deque(), deque()
            outbox.rewind(inbox.received)
            outbox.acknowledge(inbox.consumed)
        assert inbox.queued <= window + max(map(len, payloads))
    assert taken == payloads


def test_an_empty_window_admits_one_frame_and_the_end_needs_no_credit():
    outbox = Outbox()
    for _ in range(2):
        outbox.put(Frame(Kind.BYTES, payload=bytes(1000)))
    outbox.put(Frame(Kind.END))
    assert [outbox.next_to_send(1).number, outbox.next_to_send(1)] == [0, None]
    outbox.acknowledge(1)
    assert [outbox.next_to_send(1).kind for _ in range(2)] == [Kind.BYTES, Kind.END]


def test_impossible_positions_are_errors_not_guesses():
    with pytest.raises(ProtocolError, match="frame 1 instead of frame 0"):
        Inbox().receive(Frame(Kind.BYTES, 1))
    with pytest.raises(ProtocolError, match="cannot resume at frame 4"):
        Outbox(consumed=5).rewind(4)
    with pytest.raises(ProtocolError, match="frame 1 acknowledged"):
        Outbox().acknowledge(1)


def drive(window, rate, round_trip, clock, cycles):
    """Delivers what the window and the link allow. Returns the last cycle's rate."""
    for _ in range(cycles):
        delivered = min(window.size, rate * round_trip)
        clock[0] = now = clock[0] + round_trip
        window.observe(delivered, round_trip, now)
    return delivered / round_trip


def test_the_window_fills_a_long_link_then_shrinks_when_it_slows():
    window, clock = SendWindow(), [0.0]
    assert drive(window, 12.5e6, 0.1, clock, cycles=8) == 12.5e6
    assert 2 * 1.25e6 <= window.size < 4 * 1.25e6
    drive(window, 512e3, 0.1, clock, cycles=50)
    assert window.size == MIN_WINDOW


def test_the_window_stops_at_its_cap():
    window = SendWindow(cap=2**21)
    drive(window, 1e9, 0.1, [0.0], cycles=20)
    assert window.size == 2**21


def test_the_window_is_small_only_while_both_ends_share_a_runner():
    window, sizes = SendWindow(), []
    for local in (True, False):
        window.reset(local=local)
        drive(window, 1e9, 0.1, [0.0], cycles=20)
        sizes.append(window.size)
    assert sizes[0] <= 4 * MIN_WINDOW < sizes[1]


class BlackHole(Connection):
    def _transmit(self, frames):
        pass

    def _hang_up(self):
        pass


@pytest.fixture(params=["producer", "consumer"])
def end(request):
    callbacks = lambda: None, pytest.fail
    return (
        ChannelSender(SendWindow(), *callbacks)
        if request.param == "producer"
        else ChannelReceiver(*callbacks)
    )


async def test_an_older_epoch_is_shut_out(end):
    old, stale = BlackHole(), BlackHole()
    end.bind(old, 3)
    end.fence(5)
    end.bind(stale, 3)
    assert old.lost
    assert stale.lost
    assert end.connection is None


async def test_an_interrupted_connection_is_kept_and_is_trouble_while_that_lasts():
    sender = ChannelSender(SendWindow(), lambda: None, pytest.fail)
    sender.bind(connection := BlackHole(), 1)
    connection._deliver(Frame(Kind.RESUME, 2**20, ConsumerPosition(0, 0).pack()))
    connection._interrupt("nothing arrived")
    assert (sender.connected, sender.trouble) == (False, "nothing arrived")
    connection._interrupt(None)
    assert (sender.connected, sender.trouble, sender.connections) == (True, None, 2)
    assert sender.connection is connection


async def test_a_connection_that_the_consumer_abandoned_is_dropped_when_it_arrives_late():
    sender = ChannelSender(SendWindow(), lambda: None, pytest.fail)
    sender.outbox = Outbox(consumed=7)
    sender.bind(late := BlackHole(), 1)
    sender.frame_received(Frame(Kind.RESUME, payload=ConsumerPosition(3, 3).pack()))
    assert late.lost


@pytest.mark.parametrize(
    ("kind", "size"), [(Kind.BYTES, 2**20), (Kind.BYTES, 0), (Kind.BARRIER, 2**20), (Kind.END, 0)]
)
async def test_a_consumer_holds_no_more_than_its_window_whatever_is_sent(kind, size):
    errors, payload = [], bytes(size)
    receiver = ChannelReceiver(lambda: None, errors.append, 16 * 2**20)
    receiver.bind(connection := BlackHole(), 1)
    for number in range(60 * 2**20 // (size + 256)):
        if not connection.lost:
            receiver.frame_received(Frame(kind, number, payload))
    assert connection.lost
    assert errors == [f"its producer overran the window of {16 * 2**20} bytes"]


async def test_a_producer_keeps_to_a_consumers_smaller_window():
    sender = ChannelSender(SendWindow(), lambda: None, pytest.fail)
    receiver = ChannelReceiver(lambda: None, pytest.fail, 2**16)
    for _ in range(40):
        sender.put(Frame(Kind.BYTES, payload=bytes(2**14)))
    for end, connection in zip((sender, receiver), LocalConnection.pair(), strict=True):
        end.bind(connection, 1)
    while receiver.inbox.consumed < 40:
        await asyncio.sleep(0)
        assert receiver.inbox.queued <= 2**16
        if receiver.inbox:
            receiver.take()

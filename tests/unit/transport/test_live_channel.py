"""Marks, which measure lag, and what keeps little on its way on a live channel."""

import asyncio
import time

import pytest

from streamgrid.protocol.frames import Frame, Kind
from streamgrid.transport.channel.flow_control import MIN_LIVE_WINDOW, SendWindow
from streamgrid.transport.channel.marks import Marks, PeerClock
from streamgrid.transport.channel.sender_receiver import ChannelReceiver, ChannelSender
from streamgrid.transport.net.connection import LocalConnection
from tests.testbed.cluster import within


@pytest.mark.parametrize("offset", [-86400.0, 0.0, 3600.0])
def test_a_peers_clock_is_read_through_queues_whatever_it_shows(offset):
    clock = PeerClock()
    for now, delay in enumerate([0.3, 0.02, 1.5, 0.4]):
        clock.observe(now - delay + offset, now)
    assert clock.convert(10.0, round_trip=0.04) == pytest.approx(10.0 + offset, abs=0.005)


def test_a_peers_clock_is_followed_as_it_falls_behind():
    clock = PeerClock()
    for now in range(86400):
        clock.observe(now * 0.9999, now)
    assert clock.convert(86399, 0.0) == pytest.approx(86399 * 0.9999, abs=0.005)


def test_lag_is_what_the_latest_mark_took_and_grows_while_none_passes():
    marks = Marks()
    marks.add(3, 100.0)
    marks.advance(2, 100.1)
    assert marks.lag(100.1) is None
    marks.advance(3, 100.25)
    assert marks.lag(100.6) == 0.25
    assert 9 < marks.lag(110.0) < 10


def test_behind_a_late_frame_a_live_window_holds_only_what_was_lately_taken():
    window = SendWindow(live=True)
    assert window.size == MIN_LIVE_WINDOW
    for now, consumed in (0.0, 1), (0.1, 90_000), (0.45, 2000), (0.5, 3000):
        window.observe(consumed, 0.1, now)
    window.observe_oldest(0.15, horizon=0.1, now=0.5)
    assert window.usable == window.size > 90_000
    window.observe_oldest(0.25, horizon=0.1, now=0.5)
    assert window.usable == 5000
    window.observe_oldest(0.55, horizon=0.1, now=0.8)
    assert window.usable == 0


async def connected():
    sender = ChannelSender(SendWindow(live=True), lambda: None, pytest.fail)
    receiver = ChannelReceiver(lambda: None, pytest.fail)
    for end, connection in zip((sender, receiver), LocalConnection.pair(), strict=True):
        end.bind(connection, 1)
    assert await within(5, lambda: sender.connected)
    return sender, receiver


async def test_a_mark_counts_once_the_frames_before_it_are_taken():
    sender, receiver = await connected()
    sender.put(Frame(Kind.BYTES, payload=b"old"))
    sender.mark(60.0)
    assert await within(5, lambda: receiver.marks.waiting and receiver.inbox)
    assert receiver.marks.lag(time.monotonic()) is None
    receiver.take()
    assert 60 <= receiver.marks.lag(time.monotonic()) < 90


async def test_a_full_connection_takes_one_mark_for_each_frame():
    sender, receiver = await connected()
    sender.put(Frame(Kind.BYTES, payload=b"old"))
    assert await within(5, lambda: receiver.inbox)
    sender.connection.writable = False
    for lag in 60.0, 600.0:
        sender.mark(lag)
    assert await within(5, lambda: receiver.marks.waiting)
    receiver.take()
    assert 60 <= receiver.marks.lag(time.monotonic()) < 90


async def test_the_delay_of_a_live_channel_follows_a_frame_that_is_not_taken():
    sender, receiver = await connected()
    sender.put(Frame(Kind.BYTES, payload=b"late"))
    assert await within(5, lambda: receiver.inbox and sender.delay > 0.05)
    receiver.take()
    assert await within(5, lambda: sender.delay < 0.05)


async def test_marks_do_not_make_a_stream_that_stands_still_seem_to_move():
    sender, receiver = await connected()
    before = receiver.bytes_received
    sender.mark(0.0)
    assert await within(5, lambda: receiver.marks.lag(time.monotonic()) is not None)
    assert receiver.bytes_received == before
    sender.put(frame := Frame(Kind.BYTES, payload=b"data"))
    assert await within(5, lambda: receiver.inbox)
    receiver.connection_lost("it was cut")
    assert receiver.bytes_received == before + frame.size


async def test_withheld_credit_stops_data_and_lets_barriers_pass():
    sender, receiver = await connected()
    receiver.withhold_credit(True)
    for kind, size in (Kind.BYTES, MIN_LIVE_WINDOW), (Kind.TICK, 25), (Kind.BARRIER, 0):
        sender.put(Frame(kind, payload=bytes(size)))
        assert await within(5, lambda: receiver.inbox)
        assert receiver.take().kind is kind
        await asyncio.sleep(0)
    assert not sender.has_room()
    receiver.withhold_credit(False)
    assert await within(5, sender.has_room)

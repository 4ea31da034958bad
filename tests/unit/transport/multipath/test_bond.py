"""One end of a bond, whose far end the test plays."""

import asyncio

import pytest

from streamgrid.errors import ConnectError
from streamgrid.protocol.frames import HEADER, Frame, Kind, Receipt
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.transport.multipath import bond as bond_module
from streamgrid.transport.multipath.bond import Bond
from streamgrid.transport.multipath.path import PathKey
from streamgrid.transport.multipath.stream import INITIAL_CREDIT
from streamgrid.transport.net.connection import Connection, Listener

CAPACITY = 2 * INITIAL_CREDIT
FRAME = Frame(Kind.CHUNK, 7, b"0123456789")
ENCODED = FRAME.header + FRAME.payload


class Scripted(Connection):
    def __init__(self):
        super().__init__()
        self.sent = []
        self.fails_on_write = False

    @property
    def pieces(self):
        return [each for each in self.sent if each.kind is Kind.PIECE and each.payload]

    @property
    def credit(self):
        return max(Receipt.unpack(e.payload).limit for e in self.sent if e.kind is Kind.RECEIPT)

    def bring(self, *frames):
        for frame in frames:
            self.bytes_received += frame.size
            self._deliver(frame)
        self._end_read()

    def reset(self):
        self._lose("reset")

    def _transmit(self, frames):
        if self.fails_on_write:
            self.reset()
        else:
            self.sent += frames

    def _hang_up(self):
        pass


class Recorder(Listener):
    def __init__(self):
        self.events = []

    def frame_received(self, frame):
        self.events.append(frame)

    def connection_writable(self):
        pass

    def connection_interrupted(self, reason):
        self.events.append(("interrupted", reason))

    def connection_lost(self, reason):
        self.events.append(("lost", reason))


@pytest.fixture
async def bond():
    yield (bond := Bond(CAPACITY, lambda _: None))
    bond.abort()


def connect(bond, device="fibre", quota=None):
    connection = Scripted()
    connection.quota = quota
    bond.add(connection, PathKey(Path("far:1", uplink=Uplink(device)), True), None)
    return connection


async def test_a_frame_is_put_together_from_pieces_on_several_connections(bond):
    first, second = connect(bond), connect(bond, "lte")
    second.bring(Frame(Kind.PIECE, 5, ENCODED[5:] + ENCODED[:3]))
    first.bring(Frame(Kind.PIECE, 0, ENCODED[:8]))
    assert await bond.receive(Kind.CHUNK) == FRAME


async def test_a_listener_hears_of_an_interruption_only_while_there_is_no_connection(bond):
    first, second = connect(bond), connect(bond, "lte")
    bond.listen(listener := Recorder())
    first.reset()
    assert listener.events == []
    second.reset()
    bond.note_dial_failure("no route", is_final=False)
    connect(bond).bring(Frame(Kind.PIECE, 0, ENCODED))
    bond.note_dial_failure("refused", is_final=True)
    assert listener.events == [*(("interrupted", e) for e in ("reset", "no route", None)), FRAME]


async def test_a_refusal_ends_a_bond_that_has_no_connection(bond):
    connect(bond).reset()
    bond.note_dial_failure("refused", is_final=True)
    with pytest.raises(ConnectError, match="refused"):
        await bond.receive()


async def test_what_a_failed_write_held_goes_at_once_on_another_connection(bond):
    broken = connect(bond)
    broken.fails_on_write = True
    sound = connect(bond, "lte")
    bond.send(FRAME)
    assert broken.lost
    assert sound.pieces == [Frame(Kind.PIECE, 0, ENCODED)]


async def test_only_a_bond_with_no_listener_tires_of_having_no_connection(bond, monkeypatch):
    monkeypatch.setattr(bond_module, "PATIENCE", 0.0)
    bond.listen(Recorder())
    connect(bond).reset()
    unheard = Bond(CAPACITY, lambda _: None)
    connect(unheard).reset()
    with pytest.raises(ConnectError, match="reset"):
        await unheard.receive()
    assert not bond.lost


async def test_a_writer_is_held_back_until_the_bond_is_lost(bond):
    connect(bond)
    bond.send(Frame(Kind.CHUNK, payload=bytes(4 * CAPACITY)))
    assert not bond.writable
    asyncio.get_running_loop().call_soon(bond.abort)
    with pytest.raises(ConnectError):
        await bond.drain()


async def test_frames_that_nobody_takes_use_up_the_credit(bond):
    connection, frame = connect(bond), Frame(Kind.CHUNK, payload=bytes(CAPACITY // 4 - HEADER.size))
    for number in range(4):
        connection.bring(Frame(Kind.PIECE, number * frame.size, frame.header + frame.payload))
    assert connection.credit == CAPACITY
    for _ in range(4):
        await bond.receive(Kind.CHUNK)
    assert connection.credit > 1.5 * CAPACITY


async def test_tiny_frames_that_nobody_takes_cannot_multiply_the_credit(monkeypatch):
    monkeypatch.setattr(bond_module, "MAX_PAYLOAD", 0)
    bond = Bond(INITIAL_CREDIT, lambda _: None)
    flood = Frame(Kind.CHUNK).header * (INITIAL_CREDIT // HEADER.size)
    connect(bond).bring(Frame(Kind.PIECE, 0, flood))
    assert bond.lost == "the peer sent too many frames that nobody takes"


@pytest.mark.parametrize(
    ("frame", "complaint"),
    [
        (Frame(Kind.PIECE, CAPACITY, b"a"), "credit"),
        (Frame(Kind.PIECE, 0, b"\xff" * HEADER.size), "unknown kind of frame"),
        (Frame(Kind.PIECE, 0, HEADER.pack(Kind.CHUNK, 0, 2**31, 0)), "over the limit"),
        (FRAME, "unexpected CHUNK"),
    ],
)
async def test_a_bad_frame_ends_the_bond_and_all_of_its_connections(bond, frame, complaint):
    first, second = connect(bond), connect(bond, "lte")
    first.bring(frame, Frame(Kind.PIECE, 0, ENCODED))
    with pytest.raises(ConnectError, match=complaint):
        await bond.receive(Kind.CHUNK)
    assert first.lost
    assert second.lost


async def test_a_guest_has_one_quota_for_all_of_its_connections(bond):
    bond.quota = 100
    connect(bond, quota=100).bring(Frame(Kind.PIECE, 1, bytes(60)))
    assert not bond.lost
    connect(bond, "lte", quota=100).bring(Frame(Kind.PIECE, 100, bytes(60)))
    assert bond.lost == "a guest sent data that it was not asked for"


async def test_expecting_data_lifts_the_quota_of_present_and_later_connections(bond):
    bond.quota = 100
    present = connect(bond, quota=100)
    assert present.quota == 100
    bond.expect_data()
    assert (present.quota, connect(bond, "lte", quota=100).quota) == (None, None)


async def test_a_connection_that_comes_after_the_end_is_closed(bond):
    bond.abort()
    assert connect(bond).lost
    assert not bond.is_connected

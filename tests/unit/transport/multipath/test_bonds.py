"""Bonds between two sets of them in one process, over connections that pass frames."""

import asyncio
import gc
import weakref
from collections import defaultdict

import pytest

from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import ConnectError, RejectedError, UnreachableError
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import BondJoined, JoinBond, Refused
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.transport.multipath import bonds
from streamgrid.transport.multipath.bonds import MAX_UNCLAIMED, Bonds
from streamgrid.transport.multipath.machine import SILENCE
from streamgrid.transport.net.connection import LocalConnection
from streamgrid.transport.net.tcp_health import TcpHealth

CAPACITY = 2**21
FIBRE, LTE = (Path("far:1", uplink=Uplink(device)) for device in ("fibre", "lte"))
LONG_UPLINK = Uplink("x" * 50_000)


class Site:
    """A dialler, and the process that it dials."""

    def __init__(self, background):
        self.near, self.far = Bonds(CAPACITY, background), Bonds(CAPACITY, background)
        self.listed, self.errors = [FIBRE, LTE], {}
        self.dialled = defaultdict(list)
        self.accepted = []
        self.far_guest = self.far_uplink = None
        self._background = background

    def paths(self):
        return list(self.listed)

    async def dial(self, path, request):
        if error := self.errors.get(path):
            raise type(error)(*error.args)
        connection = self.call(request)
        connection.guest = self.far_guest
        self.dialled[path].append(connection)
        return connection

    def call(self, request, guest=None):
        near, far = LocalConnection.pair()
        far.guest, far.quota, far.uplink = guest, guest and 2**16, self.far_uplink
        self._background.spawn(self._accept(far, request))
        return near

    async def ask(self, request, guest=None):
        return await self.call(request, guest).receive_message()

    async def open(self):
        bond = await self.near.open(self)
        await until(lambda: self.is_up(bond, *(set(self.listed) - self.errors.keys())))
        return bond, self.accepted.pop()

    def is_up(self, bond, *paths):
        up = {status.uplink for status in bond.paths() if status.connections}
        return up == {path.uplink.device for path in paths}

    async def _accept(self, connection, request):
        if bond := await self.far.accept(connection, request):
            self.accepted.append(bond)


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(bonds, "_LIST_EVERY", 0)
    crashes = []
    async with BackgroundTasks(crashes.append) as background:
        yield (site := Site(background))
        site.near.close()
        site.far.close()
    assert not crashes


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def assert_carries(sender, receiver):
    sender.send(Frame(Kind.CHUNK, payload=b"across"))
    assert (await receiver.receive(Kind.CHUNK)).payload == b"across"


async def test_all_paths_join_one_bond_that_carries_both_ways(site):
    near, far = await site.open()
    assert not site.accepted
    assert site.is_up(far, FIBRE, LTE)
    await assert_carries(near, far)
    await assert_carries(far, near)


async def test_one_path_is_enough_and_the_other_says_why_it_is_down(site):
    site.errors[FIBRE] = UnreachableError("no route")
    near, far = await site.open()
    await assert_carries(near, far)
    assert [status.error for status in near.paths()] == ["no route", None]
    site.errors.clear()
    await until(lambda: site.is_up(near, FIBRE, LTE))


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (UnreachableError("timed out"), UnreachableError("no route; timed out")),
        (UnreachableError("no route"), UnreachableError("no route")),
        (RejectedError("no such job"), RejectedError("no such job")),
    ],
)
async def test_a_bond_that_no_path_reaches_fails_with_the_most_telling_cause(
    site, second, expected
):
    site.errors = {FIBRE: UnreachableError("no route"), LTE: second}
    with pytest.raises(ConnectError) as failure:
        await site.near.open(site)
    assert repr(failure.value) == repr(expected)


async def test_a_bond_with_no_path_says_so(site):
    site.listed = []
    with pytest.raises(ConnectError, match="there is no path"):
        await site.near.open(site)


async def test_frames_keep_their_order_while_every_connection_is_reset_and_dialled_again(site):
    near, far = await site.open()
    frames = [Frame(Kind.CHUNK, number, bytes([number]) * 50_000) for number in range(100)]
    near.send(*frames)
    for frame in frames:
        assert await far.receive(Kind.CHUNK) == frame
        if frame.number % 20 == 0:
            for connections in site.dialled.values():
                connections[-1]._lose("reset")
    assert len(site.dialled[FIBRE]) > 1
    assert not site.accepted


async def test_a_connection_that_has_backed_off_is_replaced_once_a_dial_gets_through(site):
    site.listed = [FIBRE]
    near, far = await site.open()
    [old] = site.dialled[FIBRE]
    health = TcpHealth(0.01, 0.01, 0.0, False, 0, False, False, "cubic", None, timed_out=True)
    old._transmit = old._deliver = lambda _: None
    old._end_read, old.poll_kernel = lambda: None, lambda _: health
    async with asyncio.timeout(SILENCE / 2):
        await assert_carries(near, far)
    assert old.lost
    assert [status.connections for status in near.paths()] == [1]


async def test_a_bond_learns_that_its_far_end_has_gone(site):
    near, far = await site.open()
    far.abort()
    with pytest.raises(ConnectError, match="closed"):
        await near.receive()


async def test_a_bond_whose_paths_are_all_withdrawn_says_why_and_waits_for_one(site):
    near, far = await site.open()
    site.listed = []
    await until(lambda: not near.is_connected)
    assert near.trouble == "uplink lte is no longer available"
    site.listed = [LTE]
    await assert_carries(near, far)
    assert near.trouble is None


@pytest.mark.parametrize(
    ("withdrawn", "what"),
    [
        (Path("far:1", "r1", FIBRE.uplink), 'relay "r1"'),
        (Path("far:1", "r2", LTE.uplink), "uplink lte"),
        (Path("far:2", None, FIBRE.uplink, Uplink("dsl")), "the far end's uplink dsl"),
        (Path("far:2", None, FIBRE.uplink), "far:2"),
    ],
)
async def test_a_withdrawn_path_names_the_part_that_has_gone(site, withdrawn, what):
    site.listed = [FIBRE, Path("far:1", "r2", FIBRE.uplink), withdrawn]
    near, _ = await site.open()
    await until(lambda: all(path.connections for path in near.paths()))
    site.listed.pop()
    await until(lambda: any(path.error for path in near.paths()))
    assert [path.error for path in near.paths()] == [None, None, f"{what} is no longer available"]


async def test_a_path_that_is_withdrawn_after_it_has_failed_keeps_its_error(site):
    site.errors[LTE] = UnreachableError("timed out")
    near, _ = await site.open()
    await until(lambda: near.paths()[1].error)
    site.listed = []
    await until(lambda: not near.is_connected)
    assert near.paths()[1].error == "timed out"


async def test_withdrawn_paths_are_closed_in_the_order_in_which_they_were_listed(site):
    site.listed = paths = [Path("far:1", uplink=Uplink(device)) for device in "abcdefgh"]
    near, _ = await site.open()
    drop, dropped = near.drop, []
    owners = {path.subflows[0]: key.path for key, path in near.machine.paths.items()}

    def note_drop(subflow, reason):
        dropped.append(owners[subflow])
        drop(subflow, reason)

    near.drop, site.listed = note_drop, []
    await until(lambda: not near.is_connected)
    assert dropped == paths


async def test_a_lost_bond_is_freed_without_the_collector(site):
    site.errors[FIBRE] = UnreachableError("no route")
    gc.disable()
    try:
        near, far = await site.open()
        near.send(Frame(Kind.CHUNK, payload=bytes(10**6)))
        ends = weakref.ref(near), weakref.ref(far)
        far.abort()
        del near, far
        await until(lambda: not any(end() for end in ends))
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("sender", "is_named", "guest"),
    [
        ("first", True, "other"),
        ("first", False, "other"),
        ("first", True, None),
        ("x", True, "own"),
    ],
)
async def test_only_its_own_far_end_may_join_a_bond(site, sender, is_named, guest):
    name = (await site.ask(JoinBond("first", "", FIBRE), "own")).name
    answer = await site.ask(JoinBond(sender, name if is_named else "", LTE), guest)
    assert isinstance(answer, Refused)
    assert await site.ask(JoinBond("first", name, LTE), "own") == BondJoined(name, None)


async def test_a_guest_may_not_describe_its_path_at_any_length(site):
    answer = await site.ask(JoinBond("first", "", Path(uplink=LONG_UPLINK)), "guest")
    assert answer == Refused("the description of the path is too long")
    assert not site.accepted


async def test_a_guest_may_not_describe_its_uplink_at_any_length(site):
    site.far_guest, site.far_uplink = "guest", LONG_UPLINK
    with pytest.raises(ConnectError, match="too long"):
        await site.near.open(site)


async def test_a_guest_that_opens_bond_after_bond_loses_its_own_oldest_unclaimed_ones(site):
    guests = ["other", None, "busy", *["busy"] * (MAX_UNCLAIMED + 2)]
    for number, guest in enumerate(guests):
        connection = site.call(JoinBond(str(number), "", FIBRE), guest)
        await connection.receive_message()
        connection.abort()
        if number == 2:
            site.accepted[-1].expect_data()
    assert [number for number, bond in enumerate(site.accepted) if bond.lost] == [3, 4]

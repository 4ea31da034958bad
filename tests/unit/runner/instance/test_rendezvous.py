"""The two ends of a channel, of which either, both or neither can dial."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import UnreachableError
from streamgrid.protocol.assignments import Order, Peer
from streamgrid.protocol.messages import Attach
from streamgrid.runner.instance import channels, rendezvous
from streamgrid.runner.instance.channels import Channels
from streamgrid.transport.net.connection import LocalConnection

READ, WRITE = Peer("a", ("a:1",), epoch=1), Peer("b", ("b:1",), epoch=2)


class Pair:
    """Task "write" on worker "b" leads. A dial to a worker waits while its gate is shut."""

    def __init__(self, background):
        self.changed, self.dials, self.walled = Signal(), [], set()
        self.gates = {"a": asyncio.Event(), "b": asyncio.Event()}
        self.orders = {
            "a": Order("read", 1, None, {}, {}, {"write": WRITE}),
            "b": Order("write", 2, None, {}, {"read": READ}, {}),
        }
        self.ends = {
            worker: Channels(order, self._setup(worker), self._dial, self.changed, self._tell)
            for worker, order in self.orders.items()
        }
        self.sender, self.receiver = self.ends["a"].outputs["write"], self.ends["b"].inputs["read"]
        self._background = background

    def open(self, *gates):
        for worker in gates:
            self.gates[worker].set()
        for end in self.ends.values():
            end.open()

    async def until(self, condition):
        assert await self.changed.within(5, condition)

    async def until_connected(self):
        await self.until(lambda: self.sender.connected and self.receiver.connected)

    def _setup(self, worker):
        return SimpleNamespace(worker=worker, listens=True, max_window=2**20)

    def _tell(self, _):
        self.changed.notify()

    async def _dial(self, peer):
        self.dials.append(peer.worker)
        self.changed.notify()
        if peer.worker in self.walled:
            raise UnreachableError(f"cannot reach {peer.worker}")
        await self.gates[peer.worker].wait()
        near, far = LocalConnection.pair()
        self._background.spawn(self._route(self.ends[peer.worker], far))
        return near

    async def _route(self, end, connection):
        purpose = await connection.receive_message()
        if isinstance(purpose, Attach):
            end.accept(purpose, connection)
        else:
            end.rendezvous.keep(purpose.epoch, connection)


@pytest.fixture
async def pair(monkeypatch):
    monkeypatch.setattr(rendezvous, "HEAD_START", 0.01)
    monkeypatch.setattr(channels, "TICK", 0.01)
    monkeypatch.setattr(channels, "_TIME_FOR_BOTH_TO_DIAL", 0.05)
    async with BackgroundTasks(lambda _: None) as background:
        yield (pair := Pair(background))
        for end in pair.ends.values():
            end.close()


async def test_a_leader_that_gets_through_is_not_called(pair):
    pair.open("a", "b")
    await pair.until_connected()
    assert pair.dials == ["a"]


async def test_a_leader_that_gets_no_answer_is_called_back_each_time(pair):
    pair.open("b")
    await pair.until_connected()
    pair.sender.connection_lost("reset")
    await pair.until_connected()
    assert pair.receiver.connections == 2


async def test_two_dials_that_get_through_together_make_one_connection(pair):
    pair.open()
    await pair.until(lambda: len(pair.dials) == 2)
    for gate in pair.gates.values():
        gate.set()
    await pair.until_connected()
    assert (pair.sender.connections, pair.receiver.connections, len(pair.dials)) == (1, 1, 2)


async def test_a_call_replaces_a_connection_only_once_that_is_interrupted(pair):
    pair.open("a")
    await pair.until_connected()
    first, (call, far) = pair.receiver.connection, LocalConnection.pair()
    pair.ends["b"].rendezvous.keep(1, call)
    await asyncio.sleep(0)
    assert pair.receiver.connection is first
    first._interrupt("silence")
    assert await far.receive_message() == Attach("read", "write", 2, 1)


async def test_only_a_peer_that_was_never_reached_where_it_is_counts_as_unreached(pair):
    pair.walled, leader = {"a", "b"}, pair.ends["b"]
    pair.open("a", "b")
    await pair.until(lambda: all(end.unreached for end in pair.ends.values()))
    advice = "cannot reach a; unless the network is down, check its --advertise and any firewall"
    assert leader.lasting_troubles == {"read": advice}

    pair.walled = set()
    await pair.until_connected()
    pair.walled = {"a", "b"}
    pair.sender.connection_lost("reset")
    await pair.until(lambda: leader.lasting_troubles == {"read": "cannot reach a"})
    assert leader.unreached == ()

    leader.follow(replace(pair.orders["b"], inputs={"read": replace(READ, addresses=("a:2",))}))
    assert leader.unreached == ("read",)

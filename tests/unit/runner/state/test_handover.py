import asyncio
from types import SimpleNamespace

import pytest

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import TaskError
from streamgrid.protocol.assignments import Peer
from streamgrid.protocol.messages import Accepted, AwaitState, CallBack
from streamgrid.runner.instance.rendezvous import Rendezvous
from streamgrid.runner.state.handover import Succession
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.transport.net.connection import LocalConnection


@pytest.fixture
async def predecessor():
    """It is on a worker that does not listen. Both ends of each of its dials join `calls`."""
    calls, crashes = asyncio.Queue(), []

    async def dial(_):
        near, far = LocalConnection.pair()
        calls.put_nowait((near, far))
        return near

    async with BackgroundTasks(crashes.append) as background:
        setup = SimpleNamespace(worker="a", listens=False)
        channels = SimpleNamespace(rendezvous=Rendezvous(setup, 1, dial, Signal()))
        succession = Succession(setup, channels, background, KeyedStore(), Signal())
        yield SimpleNamespace(succession=succession, calls=calls, background=background)
    assert not crashes


async def offer(predecessor):
    predecessor.succession.follow(SimpleNamespace(successor=Peer(epoch=2)))
    near, far = await predecessor.calls.get()
    assert await far.receive_message() == CallBack(1, 2)
    return near, far


async def test_a_successor_that_asks_again_keeps_only_its_latest_connection(predecessor):
    (first, _), (second, _) = LocalConnection.pair(), LocalConnection.pair()
    for connection in (first, second):
        predecessor.succession.expect_successor(AwaitState(1, 2), connection)
    assert first.lost
    assert not second.lost


async def test_an_offer_that_is_taken_up_keeps_its_connection(predecessor):
    near, far = await offer(predecessor)
    far.send_message(AwaitState(1, 2))
    assert await far.receive_message() == Accepted()
    assert not near.lost


async def test_an_offer_that_gets_a_wrong_answer_is_closed_before_the_next(predecessor):
    near, far = await offer(predecessor)
    far.send_message(Accepted())
    await predecessor.calls.get()
    assert near.lost


async def test_an_unanswered_offer_ends_with_its_instance(predecessor):
    near, _ = await offer(predecessor)
    await predecessor.background.close()
    assert near.lost


async def test_a_successor_gives_up_after_its_connect_timeout():
    setup = SimpleNamespace(worker="b", connect_timeout=0.1)
    channels = SimpleNamespace(rendezvous=None, prepare=lambda _: asyncio.Event().wait())
    order = SimpleNamespace(inputs={}, outputs={})
    with pytest.raises(TaskError, match=r"within its connect_timeout of 0\.1 s"):
        await Succession(setup, channels, None, KeyedStore(), Signal()).take_over(
            order, Peer("a", epoch=1), pytest.fail
        )

"""Two real instances in this process, of which the consumer replies to the producer."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from streamgrid import ConfigError, StopReason, TaskError, task, tasks
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import Order, Peer, Phase
from streamgrid.protocol.checkpoints import Round
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.messages import Credentials, RunnerSetup
from streamgrid.runner.instance.driver import Instance
from streamgrid.testing import run_task
from streamgrid.transport.net.connection import LocalConnection

WINDOW = 2**19
BLOCK = bytes(2**16)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


class Pair:
    def __init__(self, duplex):
        setup = RunnerSetup("job", "a", Credentials("", "", b""), None, WINDOW, 30, "")
        spec = TaskSpec("ask", value_codec.encode({}), movable=False)
        ask = Order("ask", 1, spec, {}, {}, {"answer": Peer("a", epoch=2)})
        spec = replace(spec, uses="answer", inputs=("ask",))
        answer = Order("answer", 2, spec, {}, {"ask": Peer("a", epoch=1)}, {})
        if duplex:
            ask, answer = replace(ask, duplex=("answer",)), replace(answer, duplex=("ask",))
        self.connections, self._accepting = [], []
        self.producer, self.consumer = self.both = [
            Instance(order, setup, self._dial, None, None, lambda: None) for order in (ask, answer)
        ]

    def order(self, instance, **changes):
        instance.follow(replace(instance.machine.order, **changes))

    async def result(self, instance):
        await until(lambda: instance.machine.phase in (Phase.FINISHED, Phase.FAILED))
        assert instance.report().error is None
        return value_codec.decode(instance.machine.result)

    async def checkpoint(self, round):
        for instance in self.both:
            self.order(instance, round=round)
        await until(lambda: all(each.report().ack for each in self.both))
        assert all(each.report().ack.snapshot for each in self.both)

    async def until_replies_back_up(self):
        await until(lambda: self.consumer.channels.connected)
        await until(lambda: not self.consumer.channels.reply_sender().has_room())

    async def _dial(self, peer):
        async def accept():
            self.producer.channels.accept(await far.receive_message(), far)

        near, far = LocalConnection.pair()
        self.connections.append((near, far))
        self._accepting.append(asyncio.create_task(accept()))
        return near


@pytest.fixture
async def start(monkeypatch):
    async with AsyncExitStack() as stack:

        def start(ask, answer, duplex=True):
            found = {"ask": task(movable=False)(ask), "answer": task(movable=False)(answer)}
            monkeypatch.setattr(tasks, "find_to_run", found.get)
            pair = Pair(duplex)
            for instance in pair.both:
                stack.push_async_callback(instance.retire, StopReason.CANCELLED)
            return pair

        yield start


async def echo(ctx):
    async for batch in ctx.input:
        await ctx.reply(batch)


async def take(ctx, count):
    return [await anext(ctx.replies) for _ in range(count)]


async def test_replies_keep_their_boundaries_and_end_when_the_consumer_has_finished(start):
    sent = [b"one", b"", bytes(16 * 2**20), b"two"]

    async def ask(ctx):
        return [len(data) async for data in ctx.replies]

    async def answer(ctx):
        for data in sent:
            await ctx.reply(data)

    pair = start(ask, answer)
    await pair.result(pair.consumer)
    pair.order(pair.producer, outputs={"answer": Peer(epoch=2, finished=True)})
    assert await pair.result(pair.producer) == [*map(len, sent)]


@pytest.mark.parametrize("seed", range(5))
async def test_replies_arrive_once_and_in_order_over_connections_that_break(start, seed):
    dice = random.Random(seed)
    sent = [dice.randbytes(dice.choice([1, 100, 200_000])) for _ in range(300)]

    async def ask(ctx):
        taking = asyncio.create_task(take(ctx, len(sent)))
        for data in sent:
            await ctx.emit(data)
            if pair.connections and dice.random() < 0.1:
                dice.choice(pair.connections[-1])._lose("it broke")
        return await taking == sent

    pair = start(ask, echo)
    assert await pair.result(pair.producer)
    assert len(pair.connections) > 2


async def test_an_overdrawn_producer_still_takes_replies(start):
    may_take = asyncio.Event()

    async def take_later(ctx):
        await may_take.wait()
        return len(await take(ctx, 400))

    async def ask(ctx):
        taking = asyncio.create_task(take_later(ctx))
        for _ in range(400):
            await ctx.emit(BLOCK)
        return await taking

    pair = start(ask, echo)
    await pair.until_replies_back_up()
    pair.order(pair.producer, round=Round(1, open=True))
    await until(lambda: pair.producer.channels.outputs["answer"].outbox.held > 4 * WINDOW)
    may_take.set()
    assert await pair.result(pair.producer) == 400


async def test_a_subtask_that_waits_to_reply_is_bounded_and_holds_up_no_checkpoint(start):
    async def ask(ctx):
        await ctx.wait(asyncio.Event().wait())

    async def flood(ctx):
        while True:
            await ctx.reply(BLOCK)

    async def answer(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(flood(ctx))
            await anext(ctx.input)

    pair = start(ask, answer)
    await pair.until_replies_back_up()
    assert pair.consumer.channels.reply_sender().outbox.held < WINDOW + 2 * len(BLOCK)
    await pair.checkpoint(Round(1, open=True))


async def test_a_consumer_reaches_the_barrier_of_a_producer_that_has_halted(start):
    async def ask(ctx):
        await ctx.emit(b"go")
        await ctx.wait(asyncio.Event().wait())

    async def answer(ctx):
        async for _ in ctx.input:
            for _ in range(40):
                await ctx.reply(BLOCK)

    pair = start(ask, answer)
    await pair.until_replies_back_up()
    await pair.checkpoint(Round(1, open=True, halt=True))


async def test_replies_to_a_producer_that_has_returned_are_discarded(start):
    async def ask(ctx):
        await ctx.emit(bytes(8 * 2**20))

    pair = start(ask, echo)
    await pair.result(pair.consumer)
    assert pair.consumer.ctx.counters.bytes_in == 8 * 2**20


async def test_a_stream_without_replies_sends_nothing_for_them(start):
    async def ask(ctx):
        await ctx.emit(b"data")

    async def answer(ctx):
        return [batch async for batch in ctx.input]

    sent = []
    for duplex in (True, False):
        pair = start(ask, answer, duplex)
        await pair.result(pair.producer)
        sent.append([end.bytes_sent for end in pair.connections[0]])
    assert sent[0] == sent[1]


@pytest.mark.parametrize(
    ("data", "problem"),
    [("text", "takes bytes, not str"), (bytearray(16 * 2**20 + 1), "takes at most 16777216 bytes")],
    ids=["text", "large"],
)
def test_what_cannot_be_a_reply_is_refused(data, problem):
    @task(movable=False)
    async def answer(ctx):
        await ctx.reply(data)

    with pytest.raises(TaskError, match=problem):
        run_task(answer, [b"ask"])


def test_the_harness_lists_replies_and_says_what_it_cannot_run():
    async def ask(ctx):
        await take(ctx, 1)

    assert run_task(task(movable=False)(echo), [b"a", b"b"]).replies == [b"a", b"b"]
    with pytest.raises(TaskError, match="both tasks need movable=False"):
        run_task(task(echo), [b"a"])
    with pytest.raises(ConfigError, match=r"needs its consumer for ctx\.replies"):
        run_task(task(movable=False)(ask))

import asyncio

import pytest

from streamgrid import TaskError, task
from streamgrid.concurrency import Signal
from streamgrid.runner.context.notifications import PAGE, NotificationQueue
from streamgrid.testing import run_task


async def test_an_item_is_given_again_until_it_is_handled():
    queue = NotificationQueue(Signal())
    waiting = asyncio.create_task(queue.fetch(0))
    await asyncio.sleep(0)
    queue.put(b"a")
    queue.put(b"b")
    assert await waiting == await queue.fetch(0) == (0, [b"a", b"b"])
    assert await queue.fetch(1) == await queue.fetch(0) == (1, [b"b"])


@pytest.mark.parametrize("size", [0, 2**20, PAGE])
async def test_the_queue_and_its_pages_are_bounded(size):
    queue = NotificationQueue(Signal())
    while queue.has_room():
        queue.put(bytes(size))
    assert queue.queued * max(size, 32) <= 3 * PAGE
    _, page = await queue.fetch(0)
    assert 0 < len(page) * max(size, 32) <= PAGE
    await queue.fetch(len(page))
    assert queue.has_room()


def test_only_a_task_that_stays_where_it_is_may_notify():
    async def tell(ctx):
        await ctx.notify(b"news")
        await ctx.notified()
        return "told"

    assert run_task(task(movable=False)(tell)).result == "told"
    with pytest.raises(TaskError, match="needs movable=False"):
        run_task(task(tell))

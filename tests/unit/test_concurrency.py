import asyncio

from streamgrid.concurrency import BackgroundTasks


async def test_closing_ends_a_task_that_is_spawned_meanwhile():
    background, spawned = BackgroundTasks(print), []

    async def hand_on():
        try:
            await asyncio.Event().wait()
        finally:
            spawned.append(background.spawn(asyncio.Event().wait()))

    background.spawn(hand_on())
    await asyncio.sleep(0)
    async with asyncio.timeout(5):
        await background.close()
    assert spawned[0].cancelled()

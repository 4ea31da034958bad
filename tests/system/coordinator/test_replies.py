import pytest

TASKS = """
import asyncio

from streamgrid import Context, task

@task(movable=False)
async def ask(ctx: Context, count: int = 1) -> int:
    await ctx.emit([count])
    taken = 0
    async for data in ctx.replies:
        assert data == taken.to_bytes(4) * 2**14
        taken += 1
        if taken % 8 == 0:
            await ctx.emit([taken])
    return taken

@task(movable=False)
async def answer(ctx: Context) -> None:
    [count] = await anext(ctx.input)
    for number in range(count):
        await ctx.reply(number.to_bytes(4) * 2**14)

@task
async def movable_answer(ctx: Context) -> None:
    await ctx.reply(b"")

@task(movable=False)
async def quiet(ctx: Context) -> None:
    await ctx.wait(asyncio.Event().wait())
"""


def talker(uses, *inputs, worker="a", **options):
    return {"uses": f"talkers:{uses}", "inputs": inputs, "worker": worker, "with": options}


async def test_replies_reach_a_worker_behind_nat_through_broken_connections(make_bed):
    bed = await make_bed("a", "b", rate=2e7, shut_in=["a"])
    bed.write("talkers.py", TASKS)
    tasks = {"ask": talker("ask", count=300), "answer": talker("answer", "ask", worker="b")}
    job = await bed.submit(tasks, scheduler="static")
    await bed.until(job, lambda status: status.tasks["ask"].bytes_out > 100)
    bed.links.cut_connections()
    status = await bed.client.wait(job)
    assert (status.error, status.restarts, status.tasks["ask"].result) == (None, 0, 300)


@pytest.mark.slow
async def test_replies_between_the_wrong_tasks_fail_the_job(make_bed):
    bed = await make_bed("a")
    bed.write("talkers.py", TASKS)
    quiet, listener = talker("quiet"), talker("quiet", "x")
    for tasks, problem in [
        ({"x": quiet, "y": talker("movable_answer", "x")}, "it calls ctx.reply()"),
        ({"x": talker("ask"), "y": listener, "z": listener}, "it reads ctx.replies"),
        ({"x": talker("ask"), "y": quiet, "z": talker("quiet", "x", "y")}, "it reads ctx.replies"),
    ]:
        status = await bed.client.wait(await bed.submit(tasks))
        assert problem in status.error
        assert status.restarts == 0

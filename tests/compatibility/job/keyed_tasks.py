import asyncio
import os
import zlib

from streamgrid import task

BLOCKS = 40


def block(number):
    return b"%0999d\n" % number * 100


@task(event_time=True)
async def remember(ctx):
    """Its state is large enough to be saved as changes. It makes some once it has been saved."""
    seen, ballast = ctx.keyed(), ctx.keyed("ballast")
    time = ctx.event_time(lateness=0)
    ends = ctx.timers("ends", time)

    async def change(saved):
        if saved.get("latest") == 599 and 0 in ballast:
            del ballast[0]
            ballast[1] = b"changed"
            ctx.progress(1, 1)

    if not ctx.resumed:
        ballast.update((number, "x" * 100) for number in range(800))
        ctx.on_commit(change)
    async for batch in ctx.input:
        time.advance(record["time"] for record in batch)
        for record in batch:
            ctx.state["latest"] = record["time"]
            seen.setdefault((record["host"], record["time"] // 400), []).append(record["bytes"])
            ends.set(record["host"], record["time"] // 400 * 400 + 400)
        for host, end in ends.due():
            seen[host] = seen.get(host, 0) + sum(seen.pop((host, end // 400 - 1)))
    return dict(seen), len(ballast), ballast[1]


@task(role="source")
async def feed(ctx):
    while (sent := ctx.state.get("sent", 0)) < BLOCKS:
        await ctx.emit(block(sent))
        ctx.state["sent"] = sent + 1
    if "SAMPLE_HALTS_AT" in os.environ:
        await ctx.wait(asyncio.Event().wait())


@task
async def crawl(ctx):
    """While a sample is being made, it is so slow that a backlog builds up."""
    async for data in ctx.input:
        ctx.state["crc32"] = zlib.crc32(data, ctx.state.get("crc32", 0))
        if "SAMPLE_HALTS_AT" in os.environ:
            await asyncio.sleep(len(data) / 400_000)
    return ctx.state.get("crc32")

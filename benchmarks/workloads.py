"""Tasks that benchmarks and tests ship beside their pipelines."""

import asyncio
import os
import random
import zlib

from streamgrid import Context, task


def add(sums: dict[str, int], data: bytes) -> None:
    """Keeps the same figures as the built-in `checksum`."""
    sums["crc32"] = zlib.crc32(data, sums.get("crc32", 0))
    sums["length"] = sums.get("length", 0) + len(data)


@task(role="source")
async def noise(ctx: Context, until: str, block: int = 256 * 2**10) -> dict[str, int]:
    """Sends blocks that all differ until the file `until` exists. Returns their checksum."""
    sums, pool = ctx.state.setdefault("sums", {}), os.urandom(2 * block)
    while not (sums and os.path.exists(until)):
        start = random.randrange(block)
        add(sums, data := pool[start : start + block])
        await ctx.emit(data)
        await ctx.safe_point()
    return sums


@task(role="transform")
async def scramble(ctx: Context) -> dict[str, dict[str, int]]:
    """Stateful, and never the same twice: a rerun of any batch would change its checksums."""
    taken, given = ctx.state.setdefault("taken", {}), ctx.state.setdefault("given", {})
    async for batch in ctx.input:
        add(taken, batch)
        cut = random.randrange(len(batch))
        for part in (batch[cut:], os.urandom(random.randint(1, 64)) + batch[:cut]):
            add(given, part)
            await ctx.emit(part)
    return {"taken": taken, "given": given}


@task(role="sink")
async def stalled(ctx: Context, until: str) -> int:
    """Takes 100 MB, then nothing until the file `until` exists."""
    async for batch in ctx.input:
        ctx.state["length"] = ctx.state.get("length", 0) + len(batch)
        while ctx.state["length"] >= 10**8 and not os.path.exists(until):
            await asyncio.sleep(0.05)
    return ctx.state["length"]

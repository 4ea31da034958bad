"""The tasks of the benchmark. They log with the machine's monotonic clock, which all share."""

import asyncio
import math
import random
import time
from contextlib import suppress
from pathlib import Path

from streamgrid import task

TICK = 0.005
CHANGES = 5000
"""So many entries change each second, and so many are in the hot set."""
_AHEAD = 0.03
"""A busy task works on a tick until it is this old, so that the next is always waiting."""
_PIECE = 100
_BATCH = 2000


def key_of(number):
    return "user-" + str(number).zfill(7)


def value_of(shape, number):
    """With its key, each is about 100 bytes when encoded."""
    if shape == "dicts":
        return {"visits": 0, "bytes": number, "page": str(number).rjust(56)}
    return str(number).rjust(88)


@task(role="source")
async def clock(ctx):
    ctx.never_ends()
    due = time.monotonic()
    while True:
        await ctx.emit([{"at": due}])
        due += TICK
        await ctx.wait(asyncio.sleep(due - time.monotonic()))


@task
async def holder(ctx, shape: str, entries: int, is_busy: bool, churn: str):
    """Fills its state flat out, and rewrites it while the file `churn` says how many a second.

    Otherwise it changes entries at random, or if it `is_busy`, those of a hot set flat out.
    """
    state, dice = ctx.keyed(), random.Random()

    def change(numbers):
        for number in numbers:
            if shape == "dicts":
                state[key_of(number)]["visits"] += 1
            else:
                state[key_of(number)] = value_of(shape, number + ctx.state["done"])
        ctx.state["done"] += len(numbers)

    ctx.state.setdefault("done", 0)
    async for batch in ctx.input:
        until, most = batch[-1]["at"] + _AHEAD, 0.0
        with suppress(FileNotFoundError, ValueError):
            most = float(Path(churn).read_text()) * TICK * len(batch)
        if len(state) < entries:
            while (first := len(state)) < entries and time.monotonic() < until:
                for number in range(first, min(first + _PIECE, entries)):
                    state[key_of(number)] = value_of(shape, number)
        elif most or is_busy:
            step, last = 1 if most else entries // CHANGES, ctx.state["done"] + (most or math.inf)
            while (first := ctx.state["done"]) < last and time.monotonic() < until:
                change([number * step % entries for number in range(first, first + _PIECE)])
        else:
            change([dice.randrange(entries) for _ in range(round(CHANGES * TICK * len(batch)))])
        await ctx.emit([{"done": ctx.state["done"], "entries": len(state)}])


@task(role="source")
async def visits(ctx, entries: int, is_busy: bool, filled: str):
    """Sends one record for each group, and then records as `holder` makes changes."""
    ctx.never_ends()

    def records(numbers):
        return [{"user": key_of(number), "bytes": 1000, "at": 1.7e9} for number in numbers]

    while (first := ctx.state.get("next", 0)) < entries:
        await ctx.emit(records(range(first, min(first + _BATCH, entries))))
        ctx.state["next"] = first + _BATCH
        await ctx.safe_point()
    Path(filled).touch()
    hot = records(range(0, entries, entries // CHANGES))
    while is_busy:
        for first in range(0, len(hot), _BATCH):
            await ctx.emit(hot[first : first + _BATCH])
            await ctx.safe_point()
    dice, due = random.Random(), time.monotonic()
    while True:
        await ctx.emit(records(dice.randrange(entries) for _ in range(round(CHANGES * TICK))))
        due += TICK
        await ctx.wait(asyncio.sleep(due - time.monotonic()))


@task(role="sink")
async def sink(ctx, log: str):
    with open(log, "a", buffering=1) as file:
        async for batch in ctx.input:
            for record in batch:
                print(time.monotonic(), record["done"], record["entries"], file=file)


@task
async def bystander(ctx, log: str):
    """Shares a runner with the state, and logs each turn that it gets."""
    ctx.never_ends()
    with open(log, "a", buffering=1) as file:
        while True:
            print(time.monotonic(), file=file)
            await ctx.wait(asyncio.sleep(TICK))

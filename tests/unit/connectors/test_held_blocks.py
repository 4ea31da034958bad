"""Held blocks belong to an instance, whatever its key."""

import pytest

from streamgrid import TaskError, task
from streamgrid.connectors.held_blocks import HeldBlocks
from streamgrid.testing import run_task


def test_they_keep_their_order_through_moves_and_crashes():
    @task
    async def delay(ctx):
        held = HeldBlocks(ctx)
        async for batch in ctx.input:
            held.add(batch[0]["k"].encode(), ctx.input_since)
            if len(held) > 2:
                await ctx.emit(held.pop())
        return held.size

    outcome = run_task(delay, [[{"k": letter}] for letter in "abcde"], key="k")
    assert (outcome.data, outcome.result) == (b"abc", 2)


def test_they_are_never_dealt_out_to_other_instances():
    @task
    async def rescaled(ctx):
        HeldBlocks(ctx)
        ctx.inherit([{}], ["k"])

    with pytest.raises(TaskError, match="its parallelism and key cannot change"):
        run_task(rescaled)

import asyncio
import os
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

from streamgrid import task

TOTAL = 1000
KEEPSAKE = {
    "types": [(1, 2.5), {"a"}, 2**80, None, Decimal("1.10"), Fraction(1, 3)],
    "time": datetime(2006, 7, 31, tzinfo=UTC),
    "too large to ride in a report": bytes(17_000),
}


@task
async def source(ctx):
    """Returns where it went on from, and whether its state was whole."""
    is_whole = ctx.state.setdefault("keepsake", KEEPSAKE) == KEEPSAKE
    began = ctx.state.setdefault("sent", 0)
    while (sent := ctx.state["sent"]) < TOTAL:
        if str(sent) == os.environ.get("SAMPLE_HALTS_AT"):
            await ctx.wait(asyncio.Event().wait())
        await ctx.emit(
            [{"time": n, "host": f"h{n % 7}", "bytes": n} for n in range(sent, sent + 100)]
        )
        ctx.state["sent"] += 100
        ctx.progress(ctx.state["sent"], TOTAL)
    return began, is_whole


def double(row):
    return row | {"bytes": 2 * row["bytes"]}


@task
async def collect(ctx):
    rows = ctx.state.setdefault("rows", [])
    async for batch in ctx.input:
        rows += [
            tuple(row[key] for key in ("host", "n", "bytes", "largest") if key in row)
            for row in batch
        ]
    return sorted(rows)

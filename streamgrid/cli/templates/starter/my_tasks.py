"""Modules beside the pipeline are shipped to whichever workers run it."""

from streamgrid import Context, task


@task
async def count_lines(ctx: Context) -> int:
    """Passes bytes on, and returns how many lines they held."""
    ctx.state.setdefault("lines", 0)  # ctx.state moves with the task; local variables do not
    async for chunk in ctx.input:
        ctx.state["lines"] += chunk.count(b"\n")
        await ctx.emit(chunk)
    return int(ctx.state["lines"])

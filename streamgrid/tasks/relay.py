"""`relay`."""

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints
from streamgrid.api.record_context import FileBoundary, RecordContext
from streamgrid.records.batch import Records


@with_hints(lambda _: PlanHints(passes=True, deterministic=True))
@task(role="transform")
async def relay(ctx: RecordContext) -> None:
    """Passes everything on. Moving it changes the path that the data takes."""
    async for event in ctx.events:
        if isinstance(event, bytes | Records):
            await ctx.emit(event)
        elif isinstance(event, FileBoundary):
            ctx.end_file()

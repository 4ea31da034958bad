"""Tasks that pass their input on unchanged."""

import zlib

from streamgrid.api import Context, task
from streamgrid.api.definition import shaped
from streamgrid.api.records import RecordContext
from streamgrid.api.shape import Shape
from streamgrid.records.batch import Records
from streamgrid.tasks.common import expect_bytes


@shaped(lambda _: Shape(passes=True))
@task(role="transform")
async def relay(ctx: RecordContext) -> None:
    """Passes everything on. Moving it changes the path that the data takes."""
    async for event in ctx.events:
        if isinstance(event, bytes | Records):
            await ctx.emit(event)


@shaped(lambda _: Shape("bytes", "bytes"))
@task(role="transform")
async def checksum(ctx: Context) -> dict[str, int]:
    """Passes bytes on, and returns their CRC-32 and length."""
    sums: dict[str, int] = ctx.state.setdefault("sums", {"crc32": 0, "length": 0})
    async for batch in ctx.input:
        sums["crc32"] = zlib.crc32(expect_bytes(ctx, batch), sums["crc32"])
        sums["length"] += len(batch)
        await ctx.emit(batch)
    return sums

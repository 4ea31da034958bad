"""Tasks that pass their input on unchanged."""

import zlib

from streamgrid.api import Context, TaskError, task


@task(role="transform")
async def relay(ctx: Context) -> None:
    """Passes everything on. Moving it changes the path that the data takes."""
    async for batch in ctx.input:
        await ctx.emit(batch)


@task(role="transform")
async def checksum(ctx: Context) -> dict[str, int]:
    """Passes bytes on, and returns their CRC-32 and length."""
    sums: dict[str, int] = ctx.state.setdefault("sums", {"crc32": 0, "length": 0})
    async for batch in ctx.input:
        sums["crc32"] = zlib.crc32(expect_bytes(ctx, batch), sums["crc32"])
        sums["length"] += len(batch)
        await ctx.emit(batch)
    return sums


def expect_bytes(ctx: Context, batch: object) -> bytes:
    if not isinstance(batch, bytes):
        raise TaskError(f'it takes bytes, but "{ctx.input.origin}" sends records')
    return batch

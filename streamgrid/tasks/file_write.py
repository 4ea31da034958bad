"""`file.write`. Data goes to a hidden draft, which gets the file's name last of all."""

import asyncio
from typing import Literal

from streamgrid.api import Context, OutputPath, StopReason, task
from streamgrid.tasks.disk import Disk
from streamgrid.tasks.draft import Draft, IfExists
from streamgrid.tasks.fixed import keep_fixed
from streamgrid.tasks.passing import expect_bytes


@task(movable=False, role="sink")
async def write(
    ctx: Context, path: OutputPath, format: Literal["bytes"] = "bytes", if_exists: IfExists = "fail"
) -> str:
    """Writes a file, which appears under its name only when complete. Returns its path."""
    keep_fixed(ctx, appending=if_exists == "append")
    # Syncs have a thread of their own, so that writing goes on while a checkpoint is made.
    with Disk(ctx, path, "write") as disk, Disk(ctx, path, "write") as syncer:
        draft = Draft(disk, path, if_exists, ctx.state)

        async def make_durable() -> None:
            await disk.call(draft.flush)
            await syncer.call(draft.sync)

        try:
            ctx.temporary_file(await disk.call(draft.locate, f"{ctx.job}/{ctx.name}"))
            if await disk.call(draft.was_published):
                await disk.call(draft.settle)
                return path
            await disk.call(draft.open)
            while await disk.call(draft.copy_some_of_original):
                pass
            ctx.on_checkpoint(make_durable)
            async for batch in ctx.input:
                if draft.gather(expect_bytes(ctx, batch)):
                    await disk.call(draft.flush)
            await make_durable()
            await disk.call(draft.seal)
            await ctx.ready_to_commit()
            await disk.call(draft.publish)
        finally:
            if ctx.stop_reason is StopReason.CANCELLED:
                await asyncio.to_thread(draft.remove)
            await disk.call(draft.close)
    return path

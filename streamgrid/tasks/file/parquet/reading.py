"""Sends the rows of a Parquet file. The state's `offset` counts rows."""

from collections.abc import Callable

from streamgrid.api.record_context import RecordContext
from streamgrid.records.batch import Values
from streamgrid.tasks.file.io_thread import Disk
from streamgrid.tasks.file.parquet.files import ParquetFile


async def send_rows(
    ctx: RecordContext, disk: Disk, path: str, descriptor: int, on_progress: Callable[[float], None]
) -> None:
    state, parquet = ctx.state, await disk.call(ParquetFile)
    try:
        rows = await disk.call(parquet.count_rows, descriptor)
        header, batches = await disk.call(parquet.read, descriptor, state["offset"])
        if not rows:
            await ctx.emit(Values([], path, header=header))
        while records := await disk.call(next, batches, None):
            first = state["offset"] + 1
            await ctx.emit(Values(records, path, range(first, first + len(records)), header))
            state["offset"] += len(records)
            on_progress(state["offset"] / max(rows, state["offset"]))
            await ctx.safe_point()
        if state["offset"] != rows:
            raise disk.failure(f"it is damaged: it has {state['offset']:,} rows, not {rows:,}")
    finally:
        parquet.interrupt()  # if the task was cancelled
        await disk.call(parquet.close)

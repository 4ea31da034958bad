"""The task before a recording of a source with `max_lag`. It sends everything, in its own time.

Its spool holds bytes as they are, or else batches of records, each after its length. Beside the
state keys of a Buffer, these are a stored format.

records   whether the spool holds records
breaks    the offsets at which one file ends and another follows
came      the Unix times at which the first and the last of the unsent data came into the job
"""

import asyncio
import struct
import time
from functools import partial

from streamgrid.api import TaskError, task
from streamgrid.api.record_context import FileBoundary
from streamgrid.api.spool_context import SpoolContext
from streamgrid.concurrency import subtask
from streamgrid.files.durability import make_lasting_folder
from streamgrid.records.batch import Records
from streamgrid.spooling.arrival_times import ArrivalTimes
from streamgrid.spooling.protocol import BLOCK
from streamgrid.tasks.live.buffer import Buffer, pack_records, unpack_records
from streamgrid.tasks.live.precedence import PRECEDENCE

_LENGTH = struct.Struct("!I")
_NEARLY_FULL = 0.9
_STEPS = 1000


@task(movable=False, role="transform")
async def backlog(ctx: SpoolContext, max_backlog: int) -> None:
    """Takes its input at once, and sends it with what a live stream leaves of the link."""
    queue = _Backlog(ctx, max_backlog)
    await queue.open()
    async with subtask(queue.keep_sending()):
        async for event in ctx.events:
            if isinstance(event, bytes | Records):
                await queue.put(event)
            elif isinstance(event, FileBoundary):
                queue.put_break()
        await ctx.wait(queue.until_sent())


class _Backlog:
    def __init__(self, ctx: SpoolContext, capacity: int) -> None:
        self._ctx, self._state, self._capacity = ctx, ctx.state, capacity
        self._buffer = Buffer(ctx, capacity)
        self._breaks: list[int] = ctx.state.setdefault("breaks", [])
        self._arrivals = ArrivalTimes()
        self._synced: int = ctx.state["end"]

    async def open(self) -> None:
        buffer = self._buffer
        if not await buffer.open(checked=False):
            raise TaskError(f"the backlog that it had in {buffer.folder} has been lost")
        await asyncio.to_thread(make_lasting_folder, buffer.folder)
        if buffer.unsent:
            buffer.spool.truncate(self._state["end"])
            self._recall_arrivals()
        else:
            buffer.spool.reset(self._state["end"])
        self._ctx.on_checkpoint(self._make_durable)

    async def put(self, batch: bytes | Records) -> None:
        buffer, since = self._buffer, self._ctx.input_since
        is_records = isinstance(batch, Records)
        if self._state.setdefault("records", is_records) != is_records:
            raise TaskError(f'"{self._ctx.input.origin}" sends both bytes and records')
        if isinstance(batch, Records):
            batch = _LENGTH.pack(len(data := pack_records(batch))) + data
        await buffer.on_disk(partial(buffer.spool.append, batch))
        self._state["end"] = buffer.spool.end
        self._arrivals.add(buffer.spool.end, since)
        self._review()
        await buffer.until_room()

    def put_break(self) -> None:
        self._breaks.append(self._state["end"])
        self._review()

    async def until_sent(self) -> None:
        await self._buffer.changed.until(lambda: not (self._buffer.unsent or self._breaks))

    async def keep_sending(self) -> None:
        ctx, buffer = self._ctx, self._buffer
        while True:
            await buffer.changed.until(lambda: buffer.unsent or self._breaks)
            if buffer.unsent < _NEARLY_FULL * self._capacity:
                await PRECEDENCE.give_way()
            await ctx.until_room()
            if self._breaks and self._breaks[0] == self._state["head"]:
                ctx.end_file()
                del self._breaks[0]
            else:
                batch, size = await buffer.on_disk(self._read)
                await ctx.emit(batch)
                self._state["head"] += size
            self._review()

    def _read(self) -> tuple[bytes | Records, int]:
        """Returns the next batch, and the size that it has in the spool."""
        spool, head = self._buffer.spool, self._state["head"]
        if self._state["records"]:
            (length,) = _LENGTH.unpack(spool.read(head, _LENGTH.size))
            return unpack_records(spool.read(head + _LENGTH.size, length)), _LENGTH.size + length
        stop = self._breaks[0] if self._breaks else self._state["end"]
        data = spool.read(head, min(self._ctx.outlet.portion or BLOCK, BLOCK, stop - head))
        return data, len(data)

    def _recall_arrivals(self) -> None:
        """Takes the saved backlog to have come at an even rate."""
        now, unix_now = time.monotonic(), time.time()
        first, last = (now - max(0.0, unix_now - each) for each in self._state["came"])
        for step in range(_STEPS):
            end = self._state["head"] + self._buffer.unsent * (step + 1) // _STEPS
            self._arrivals.add(end, first + (last - first) * step / _STEPS)
        self._review()

    def _review(self) -> None:
        state, arrivals = self._state, self._arrivals
        arrivals.release(state["head"])
        first, last = arrivals.of(state["head"]), arrivals.of(state["end"] - 1)
        if first is not None and last is not None:
            shift = time.time() - time.monotonic()
            state["came"] = [first + shift, last + shift]
        self._ctx.note_backlog(first)
        self._buffer.changed.notify()

    async def _make_durable(self) -> None:
        self._synced = await asyncio.to_thread(self._buffer.spool.sync, self._synced)

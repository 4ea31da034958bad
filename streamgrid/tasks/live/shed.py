"""The task before a live consumer of a source with `max_lag`. It drops what would come too late.

Beside the state keys of a Buffer and of a LiveQueue, these are a stored format.

cutter   the state of the cutter, if the input is bytes
job      the job that last used the spool
"""

import time
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from streamgrid.api import task
from streamgrid.api.record_context import FileBoundary
from streamgrid.api.spool_context import SpoolContext
from streamgrid.concurrency import subtask
from streamgrid.records.batch import Records
from streamgrid.records.gaps import Gap, LiveCut
from streamgrid.spooling.protocol import BLOCK
from streamgrid.tasks.input_checks import keep_fixed
from streamgrid.tasks.live.buffer import Buffer, pack_records, unpack_records
from streamgrid.tasks.live.pieces import Lines, Piece
from streamgrid.tasks.live.precedence import PRECEDENCE
from streamgrid.tasks.live.queue import Entry, EntryKind, LiveQueue, Parcel
from streamgrid.tasks.live.video import Frames

_RECORDS_AT_ONCE = 4096
"""About so many bytes of records are sent or dropped together."""
_BEHIND = 0.15
"""Once its data has waited these seconds for a link, a live stream claims it from recordings."""


@task(movable=False, role="transform")
async def shed(ctx: SpoolContext, max_lag: float, cut_at: LiveCut, max_backlog: int) -> None:
    """Takes its input at once, and sends whatever of it can still arrive within `max_lag`."""
    keep_fixed(ctx, cut_at=cut_at)
    saved = ctx.state.setdefault("cutter", {})
    cutter = Frames(saved, ctx.warn) if cut_at == "keyframes" else Lines(saved)
    stream = _LiveStream(ctx, max_lag, Buffer(ctx, max_backlog))
    await stream.open()
    try:
        async with subtask(stream.keep_sending()):
            async for event in ctx.events:
                if isinstance(event, bytes):
                    await stream.put(_of_bytes(cutter.feed(event)))
                elif isinstance(event, Records):
                    await stream.put(_of_records(event))
                elif isinstance(event, FileBoundary):
                    await stream.put([*_of_bytes(cutter.finish()), Entry(EntryKind.BREAK)])
            await stream.put(_of_bytes(cutter.finish()))
            await ctx.wait(stream.until_sent())
    finally:
        PRECEDENCE.claim(stream, False)
    if gap := ctx.state.get("gap"):
        stream.log(Gap(*gap))


def _of_bytes(pieces: Iterable[Piece]) -> list[Entry]:
    return [Entry(EntryKind.BYTES, 0.0, *piece) for piece in pieces]


def _of_records(batch: Records) -> list[Entry]:
    step = max(1, len(batch) * _RECORDS_AT_ONCE // len(pack_records(batch)))
    parts = (batch[at : at + step] for at in range(0, len(batch) or 1, step))
    return [Entry(EntryKind.RECORDS, 0.0, pack_records(part)) for part in parts]


class _LiveStream:
    """Its clock is the wall clock as it began, and then steady, so that times outlast a restart."""

    _queue: LiveQueue

    def __init__(self, ctx: SpoolContext, max_lag: float, buffer: Buffer) -> None:
        self._ctx, self._max_lag, self._buffer = ctx, max_lag, buffer
        self._zero = time.time() - time.monotonic()
        self._first: Entry | None = None
        self._is_emitting = False

    async def open(self) -> None:
        """The spool is not synced: what a power cut takes from it would be too old anyway."""
        ctx, state, buffer = self._ctx, self._ctx.state, self._buffer
        if not await buffer.open(checked=True):
            ctx.warn("it has lost the data that it had yet to send as its machine went down")
            state.update(head=state["end"], resend=[], surplus=0)
        if not buffer.spool.start <= state["end"] <= buffer.spool.end:
            buffer.spool.reset(state["end"])
        if not (ctx.is_repeatable and state.setdefault("job", ctx.job) == ctx.job):
            buffer.spool.truncate(state["end"])
            state["job"] = ctx.job
        self._queue = LiveQueue(buffer.spool, state, self._count, is_repeatable=ctx.is_repeatable)
        await buffer.on_disk(self._review)

    async def put(self, entries: Iterable[Entry]) -> None:
        at = self._zero + self._ctx.input_since
        for entry in entries:
            await self._buffer.on_disk(partial(self._queue.put, replace(entry, at=at)))
        await self._buffer.on_disk(self._review)
        await self._buffer.until_room()

    async def until_sent(self) -> None:
        """No input comes to push out what is too old, and the consumer may never take it."""
        buffer = self._buffer
        while not await buffer.changed.within(
            self._max_lag, lambda: not (self._first or self._is_emitting)
        ):
            await buffer.on_disk(self._review)

    async def keep_sending(self) -> None:
        ctx, buffer = self._ctx, self._buffer
        while True:
            await buffer.changed.until(lambda: self._first)
            await ctx.until_room()
            if parcel := await buffer.on_disk(self._take):
                self._is_emitting = True
                await self._send(parcel)
                self._is_emitting = False
                await buffer.on_disk(self._review)

    def log(self, gap: Gap) -> None:
        print(f"{self._ctx.name} dropped {self._by_wall_clock(gap)}")

    def _take(self) -> Parcel | None:
        self._review()
        return self._queue.take(min(self._ctx.outlet.portion, BLOCK)) if self._first else None

    async def _send(self, parcel: Parcel) -> None:
        ctx, entry = self._ctx, parcel.entry
        if parcel.follows_gap:
            self.log(parcel.follows_gap)
        if parcel.follows_break or entry.kind is EntryKind.BREAK:
            ctx.end_file()
        await ctx.emit(
            unpack_records(entry.data) if entry.kind is EntryKind.RECORDS else entry.data
        )

    def _review(self) -> None:
        """Data needs some of its time to cross the link, but is allowed half of it for waiting."""
        now, outlet = self._zero + time.monotonic(), self._ctx.outlet
        first = self._queue.expire(now, self._max_lag - min(outlet.delay, self._max_lag / 2))
        self._first = first
        self._ctx.note_backlog(first.at - self._zero if first else None)
        is_behind = first is not None and now - first.at > min(_BEHIND, self._max_lag / 4)
        PRECEDENCE.claim(self, is_behind and outlet.is_sending)
        self._buffer.changed.notify()

    def _count(self, gap: Gap, is_new: bool) -> None:
        self._ctx.count_gap(self._by_wall_clock(gap), is_new=is_new)

    def _by_wall_clock(self, gap: Gap) -> Gap:
        shift = time.time() - time.monotonic() - self._zero
        return Gap(round(gap.began + shift, 3), round(gap.ended + shift, 3), gap.size)

"""What the live task and the backlog task share: a spool that their input goes into at once.

Neither holds up its source, so neither holds up the other. These state keys are a stored format.

spool   the spool's folder
head    the offset in the spool of what is to be sent next
end     the offset at which the spool ends
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from streamgrid.api import TaskError
from streamgrid.api.spool_context import SpoolContext
from streamgrid.concurrency import Signal, first_of
from streamgrid.errors import cause_of
from streamgrid.files.full_disk import FullDiskError, needs_room
from streamgrid.protocol import value_codec
from streamgrid.records.batch import JsonLines, Records, Values
from streamgrid.spooling.spool import Spool
from streamgrid.tasks.spool_client import check_saved_spool
from streamgrid.units import format_size

T = TypeVar("T")

_MAX_NOMINAL = 2**30
"""A spool is freed a sixteenth of its capacity at a time, so it is told of no more than this."""


class Buffer:
    """Whoever adds to the spool or moves its head notifies `changed`."""

    spool: Spool

    def __init__(self, ctx: SpoolContext, capacity: int) -> None:
        if ctx.private_folder is None:
            raise TaskError("it needs a worker to hold its spool; run it in a job")
        check_saved_spool(ctx)
        self.changed = Signal()
        self.folder = Path(ctx.state.setdefault("spool", str(ctx.private_folder)))
        self._ctx, self._capacity = ctx, capacity
        self._committed: int = ctx.state.setdefault("head", 0)
        self._has_warned = False
        ctx.state.setdefault("end", 0)
        ctx.temporary_file(self.folder)

    @property
    def unsent(self) -> int:
        return int(self._ctx.state["end"] - self._ctx.state["head"])

    async def open(self, *, checked: bool) -> bool:
        """Says whether the spool still has all that the saved state refers to."""
        state, size = self._ctx.state, min(self._capacity, _MAX_NOMINAL)
        await self.on_disk(lambda: self.folder.mkdir(0o700, parents=True, exist_ok=True))
        self.spool = await asyncio.to_thread(
            Spool, self.folder, size, state["end"], checked=checked
        )
        self._ctx.on_commit(self._release)
        return (
            not self.unsent or self.spool.start <= state["head"] <= state["end"] <= self.spool.end
        )

    async def on_disk(self, work: Callable[[], T]) -> T:
        """Waits while the disk is full. `work` must change nothing if it raises OSError."""

        async def attempt() -> T:
            try:
                return work()
            except OSError as error:
                kind = FullDiskError if needs_room(error) else TaskError
                raise kind(f"cannot use its spool in {self.folder}: {cause_of(error)}") from None

        return await self._ctx.retry(attempt)

    async def until_room(self) -> None:
        """What has been sent is freed by a checkpoint, whose barrier must be let through."""
        if self._has_room():
            return
        if self.unsent >= self._capacity and not self._has_warned:
            self._has_warned = True
            limit = format_size(self._capacity)
            self._ctx.warn(f"it has reached its max_backlog of {limit}, which holds up the source")
        await self._ctx.wait(self._until_room_or_barrier())

    async def _until_room_or_barrier(self) -> None:
        await self.changed.until(lambda: self.unsent < self._capacity)
        await first_of(self.changed.until(self._has_room), self._ctx.until_barrier_due())

    def _has_room(self) -> bool:
        return self.spool.end - self._committed < self._capacity

    async def _release(self, saved: dict[str, Any]) -> None:
        self._committed = saved["head"]
        self.spool.release(self._committed)
        self.changed.notify()


def pack_records(batch: Records) -> bytes:
    is_json = isinstance(batch, JsonLines)
    return value_codec.encode([is_json, batch.items, batch.source, [*batch.lines], [*batch.header]])


def unpack_records(data: bytes) -> Records:
    is_json, *parts = value_codec.decode(data)
    return JsonLines(*parts) if is_json else Values(*parts)

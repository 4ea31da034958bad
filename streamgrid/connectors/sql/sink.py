"""`sql.write`: rows wait in the task's state until a checkpoint covers them, and are then written.

Invariant: only blocks that no restart can take back reach the database, so every instance of this
writer that ever runs means the same rows by a block's number.

A subtask writes, and so goes on while the task is held for a stop. Only the task's own coroutine
changes the state or rejects a row. Beside those of `HeldBlocks`, these keys are a stored format.

writer    a random id, under which the database keeps this instance's position
job       the job that last delivered a block
rejected  by block and row, why held rows have been rejected ahead of their block
"""

import asyncio
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from streamgrid.api import Context
from streamgrid.concurrency import subtask
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.held_blocks import HeldBlocks, expect_records
from streamgrid.connectors.sql import rows
from streamgrid.connectors.sql.database import (
    LOST,
    Database,
    Delivery,
    Position,
    Refusals,
    RowRefusedError,
)

T = TypeVar("T")

SILENCE = 60.0
"""A statement that has had no answer for these seconds is given up, and tried again."""
LAST_CHECKPOINT = 15.0
"""How long the end of the input waits for a checkpoint, in a region that may never have one."""
_STEP = 2**20
"""This much is worth a checkpoint of its own, and is taken while earlier rows are being written."""
_SLOWED_RATE = 4 * 2**20
_LOOK_EVERY = 0.1
_TIME_TO_CLOSE = 1.0


class SqlSink:
    def __init__(self, ctx: Context, database: Database, spool: int) -> None:
        self._ctx = ctx
        self._database = database
        self._spool = max(spool, _STEP)
        self._backlog = Backlog(ctx, spool)
        self._changed = self._backlog.changed
        self._held = HeldBlocks(ctx)
        self._thread = ThreadPoolExecutor(1, "sql.write")
        self._writer: str = ctx.state.setdefault("writer", uuid.uuid4().hex)
        self._rejected: Refusals = ctx.state.setdefault("rejected", {})
        self._inherited = range(self._held.delivered, self._held.taken)
        self._covered = self._written = self._held.delivered
        """How many blocks a checkpoint is known to cover, and how many of those are written."""
        self._confirmed = 0
        """The least position that the database can have, unless it has lost a transaction."""
        self._settled = 0
        """How many a checkpoint has as delivered."""
        self._uncovered_size = self._held.size
        self._refused: Refusals = {}
        self._objection: RowRefusedError | None = None
        self._skips = self._has_connected = self._has_failed = self._has_gap = False

    async def run(self) -> None:
        self._ctx.on_commit(self._commit)
        self._ctx.note_backlog(self._held.since)
        if self._held:
            self._ctx.request_checkpoint()
        try:
            async with subtask(self._keep_writing()):
                await self._take_input()
                await self._finish()
        finally:
            self._database.interrupt()
            closed = asyncio.wrap_future(self._thread.submit(self._database.close))
            self._thread.shutdown(wait=False)
            await asyncio.wait([closed], timeout=_TIME_TO_CLOSE)

    # The task's own coroutine.

    async def _take_input(self) -> None:
        ctx = self._ctx
        while True:
            await self._settle()
            if not self._has_room():
                await ctx.wait(self._changed.until(lambda: self._has_news() or self._has_room()))
                continue
            try:
                async with asyncio.timeout(_LOOK_EVERY if self._held else None):
                    batch = await anext(ctx.input, None)
            except TimeoutError:
                continue
            if batch is None:
                return
            expect_records(ctx, batch)
            await self._hold(batch)

    def _has_room(self) -> bool:
        """With nothing to write, it must take input, since the next barrier comes behind that."""
        if self._backlog.is_stalled:
            return self._held.size < self._spool
        return self._written >= self._covered or self._uncovered_size < _STEP

    async def _hold(self, batch: list[Any]) -> None:
        ctx, builder = self._ctx, rows.BlockBuilder(self._database.target.key)
        for record in batch:
            try:
                builder.add(record)
            except ValueError as error:
                await ctx.reject(record, str(error))
        if not builder:
            return
        self._held.add(block := builder.finish(), ctx.input_since)
        self._uncovered_size += len(block)
        ctx.note_backlog(self._held.since)
        if self._uncovered_size >= _STEP:
            ctx.request_checkpoint()
        if (excess := self._uncovered_size / self._spool) > 1:  # the checkpoint is late
            pause = len(block) / _SLOWED_RATE * excess**4
            await ctx.wait(self._changed.within(pause, lambda: self._uncovered_size < self._spool))

    async def _finish(self) -> None:
        """Writes the last rows before the job commits, while a bad one can still be resumed."""
        ctx, held = self._ctx, self._held
        if self._covered < held.taken:
            ctx.request_checkpoint()
            await ctx.wait(
                self._changed.within(LAST_CHECKPOINT, lambda: self._covered == held.taken)
            )
        await self._deliver_what_is_covered()
        await ctx.ready_to_commit()
        self._cover(held.taken)
        await self._deliver_what_is_covered()

    async def _deliver_what_is_covered(self) -> None:
        def is_done() -> bool:
            return self._has_connected and self._held.delivered >= self._covered

        while not is_done():
            await self._ctx.wait(self._changed.until(lambda: self._has_news() or is_done()))
            await self._settle()

    def _has_news(self) -> bool:
        return bool(self._objection or self._has_gap) or self._held.delivered < self._written

    async def _settle(self) -> None:
        """Rejects what the database has refused, and lets go of the blocks that it has."""
        ctx, held = self._ctx, self._held
        if self._has_gap:
            ctx.warn(f"{self._database.name} lacks rows that it had confirmed, or is another one")
            self._has_gap = False
        if objection := self._objection:
            number, index = objection.place
            await ctx.reject(rows.record_of(rows.rows_in(held[number])[index]), objection.reason)
            self._rejected[objection.place] = objection.reason
            self._objection, self._skips = None, True
            self._changed.notify()
        if not (written := range(held.delivered, self._written)):
            return
        refused, flawed = self._refused, {number for number, _ in self._refused}
        for number in written:
            if number in flawed:
                for index, row in enumerate(rows.rows_in(held[number])):
                    if (number, index) in refused and not self._rejected.pop((number, index), None):
                        await ctx.reject(rows.record_of(row), refused[number, index])
            held.pop()
            ctx.state["job"] = ctx.job
            ctx.note_backlog(held.since)

    # The commit hook.

    async def _commit(self, saved: dict[str, Any]) -> None:
        """Waits for the rows to be written if they can be, so that a stop leaves none behind."""
        self._settled = saved["delivered"]
        self._cover(saved["taken"])
        await self._changed.until(lambda: self._written >= saved["taken"] or self._is_held_up())

    def _cover(self, count: int) -> None:
        self._uncovered_size -= sum(len(self._held[each]) for each in range(self._covered, count))
        self._covered = max(self._covered, count)
        self._changed.notify()

    def _is_held_up(self) -> bool:
        return self._backlog.is_stalled or self._has_failed or self._objection is not None

    # The subtask that writes.

    async def _keep_writing(self) -> None:
        try:
            self._check(await self._call(partial(self._database.position, self._writer)))
            self._has_connected = True
            while True:
                self._changed.notify()
                await self._changed.until(
                    lambda: self._written < self._covered and not self._objection
                )
                await self._write(range(self._written, self._covered))
        finally:
            self._has_failed = True
            self._changed.notify()

    async def _write(self, numbers: range) -> None:
        task, rejected = f"{self._ctx.job} {self._ctx.name}", dict(self._rejected)
        blocks = {number: self._held[number] for number in numbers}
        delivery = Delivery(
            self._writer, task, blocks, rejected, self._confirmed, self._settled, self._skips
        )
        try:
            position = await self._call(partial(self._database.write, delivery))
        except RowRefusedError as objection:
            self._objection = objection
        else:
            self._refused, self._written = position.refused, numbers.stop
            self._confirmed = numbers.stop

    def _check(self, position: Position) -> None:
        """Compares the database's position with the state that this instance began from."""
        if position.blocks > self._inherited.stop:
            raise self._database.failure(
                "it has rows that this task wrote after the checkpoint from which the job was "
                "resumed, so another job has gone on from there already"
            )
        self._confirmed = min(position.blocks, self._inherited.start)
        if position.blocks < self._inherited.start:
            if self._ctx.state["job"] == self._ctx.job:
                raise self._database.failure(LOST)
            self._has_gap = True

    async def _call(self, function: Callable[[], T]) -> T:
        async def attempt() -> T:
            database.active_at = time.monotonic()
            call = asyncio.wrap_future(self._thread.submit(function))
            try:
                while not (await asyncio.wait([call], timeout=SILENCE / 10))[0]:
                    if time.monotonic() - database.active_at > SILENCE:
                        database.interrupt()
                return call.result()
            finally:
                call.cancel()

        database = self._database
        return await self._backlog.retry(attempt)

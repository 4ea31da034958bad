"""`http.write`: gather records into batches, and post one at a time until the server has each.

There is no safe point while a request is new, so a move or a stop seldom repeats one. Once it has
failed or is slow, checkpoints must go on, and they keep it as unsent.

A record is kept as its JSON. Each batch that waits is one of the `HeldBlocks`, as lines that are
compressed with zlib. That is a stored format, as are these keys of the task's state.

unsent    the batch that is being sent, as a list of the parts into which it has been split
gathered  the batch that is being gathered
"""

import asyncio
import time
import zlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from streamgrid.api import Context
from streamgrid.connectors.backlog import Backlog
from streamgrid.connectors.brokers import payloads
from streamgrid.connectors.held_blocks import HeldBlocks, expect_records
from streamgrid.connectors.http.options import Batch

PATIENCE = 2.0
"""How long a request may hold up checkpoints and moves."""
_LOOK_EVERY, _GLANCE = 0.1, 0.001
_OVERHEAD = 100


class Refusal(NamedTuple):
    reason: str
    is_too_large: bool


Post = Callable[[Sequence[bytes]], Awaitable[Refusal | None]]


class HttpSink:
    def __init__(self, ctx: Context, post: Post, batch: Batch, spool: int) -> None:
        self._ctx = ctx
        self._post = post
        self._batch = batch
        self._spool = spool
        self._backlog = Backlog(ctx, spool)
        self._held = HeldBlocks(ctx)
        self._unsent: list[list[bytes]] = ctx.state.setdefault("unsent", [])
        self._gathered: list[bytes] = ctx.state.setdefault("gathered", [])
        self._gathered_size = _size_of(self._gathered)
        self._max_size = batch.size
        """It shrinks when the server finds a request too large."""
        self._unsent_since = self._gathered_since = self._due_at = time.monotonic()
        self._credit = 0
        """How much it may take before it sends the next batch of a backlog."""
        self._has_ended = False

    async def run(self) -> None:
        while True:
            self._note_waiting()
            if self._unsent:
                await self._send_part()
            elif self._held:
                self._unsent_since = self._held.since or self._unsent_since
                self._unsent.append(zlib.decompress(block := self._held.pop()).split(b"\n"))
                await self._take_a_share(len(block))
            elif self._gathered and (self._has_ended or time.monotonic() >= self._due_at):
                self._seal()
            elif self._has_ended:
                return
            else:
                await self._take(self._due_at - time.monotonic() if self._gathered else None)

    async def _take_a_share(self, delivered: int) -> None:
        """It takes half as much as it delivers, so that barriers come while a backlog shrinks."""
        self._credit = min(self._credit, 0) + delivered // 2 if self._held else 0
        await self._ctx.safe_point()
        while self._credit > 0 and not self._has_ended:
            before = self._held.size
            if not await self._take(_GLANCE):
                break
            self._credit -= self._held.size - before

    async def _send_part(self) -> None:
        """One record spoils a whole request, so halves are tried until it is found."""
        part = self._unsent[0]
        is_over_limit = len(part) > 1 and _size_of(part) > self._max_size
        refusal = None if is_over_limit else await self._see_through(part)
        if (is_over_limit or refusal) and (half := len(part) // 2):
            if refusal and refusal.is_too_large:
                self._max_size = max(_size_of(part[:half]), _size_of(part[half:]))
            self._unsent[:1] = part[:half], part[half:]
            return
        if refusal:
            await self._ctx.reject(_record_of(part[0]), refusal.reason)
        del self._unsent[0]
        if self._unsent:
            await self._ctx.safe_point()

    async def _see_through(self, part: list[bytes]) -> Refusal | None:
        """Awaits a request. If that stalls, input is taken until it is answered."""
        backlog = self._backlog
        work = asyncio.create_task(backlog.retry(partial(self._post, part)))
        work.add_done_callback(lambda _: backlog.changed.notify())
        try:
            await backlog.changed.within(PATIENCE, lambda: work.done() or backlog.is_stalled)
            while not work.done():
                if self._has_room():
                    await self._take(_LOOK_EVERY)
                else:
                    await self._ctx.wait(asyncio.wait([work], timeout=_LOOK_EVERY))
            return work.result()
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    def _has_room(self) -> bool:
        """A server that is merely slow earns it room for about one batch."""
        room = self._spool if self._backlog.is_stalled else min(self._spool, self._batch.size)
        return not self._has_ended and self._held.size + _OVERHEAD * len(self._held) < room

    async def _take(self, patience: float | None) -> bool:
        """Takes one batch of the input, and says whether one came in time."""
        ctx = self._ctx
        try:
            async with asyncio.timeout(patience):
                batch = await anext(ctx.input, None)
        except TimeoutError:
            return False
        expect_records(ctx, batch)
        self._has_ended = batch is None
        for record in batch or ():
            try:
                line = payloads.encode(record, "json") or b"null"
            except ValueError as error:
                await ctx.reject(record, str(error))
            else:
                self._gather(line)
        self._note_waiting()
        return not self._has_ended

    def _gather(self, line: bytes) -> None:
        if self._gathered and self._gathered_size + len(line) + 1 > self._max_size:
            self._seal()
        if not self._gathered:
            self._gathered_since = self._ctx.input_since
            self._due_at = time.monotonic() + self._batch.time
        self._gathered.append(line)
        self._gathered_size += len(line) + 1
        if len(self._gathered) >= self._batch.count:
            self._seal()

    def _seal(self) -> None:
        self._held.add(zlib.compress(b"\n".join(self._gathered), 1), self._gathered_since)
        self._gathered.clear()
        self._gathered_size = _size_of(self._gathered)

    def _note_waiting(self) -> None:
        gathered_since = self._gathered_since if self._gathered else None
        since = self._unsent_since if self._unsent else self._held.since or gathered_since
        self._ctx.note_backlog(since)


def _size_of(records: Sequence[bytes]) -> int:
    """The size of their array, which is one byte more than that of their lines."""
    return sum(map(len, records)) + len(records) + 1


def _record_of(line: bytes) -> Any:
    try:
        return payloads.decode(line, "json")
    except ValueError:  # it is nested too deep
        return line.decode()

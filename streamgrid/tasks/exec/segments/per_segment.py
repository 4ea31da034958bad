"""Runs a command on each segment. These keys of the state are a stored format.

queue     [number, data] of the present segment, and of those that wait
output    the command's output for the present segment, once it has succeeded
sent      how much of that output has been sent
workers   the workers on which the command has been started for the present segment
pieces    the pieces of a segment that is arriving from `cut`
next      the next segment's number, if there is no parallelism and so it has its own `Cutter`
tar       whether the outputs are members of an archive
"""

from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import nullcontext
from typing import Any

from streamgrid.api import TaskError
from streamgrid.api.spool_context import SpoolContext
from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.tasks.exec.process import pipe_through
from streamgrid.tasks.exec.segments import joiner
from streamgrid.tasks.exec.segments.cutter import LIMIT, MAX_SEGMENT, CutAt, Cutter, piece_of
from streamgrid.tasks.exec.segments.joiner import Join
from streamgrid.tasks.input_checks import expect_bytes
from streamgrid.user_commands import Program

NUMBER = "STREAMGRID_SEGMENT"
_PIECE = 2**18
_IN_HAND = 2
"""One segment arrives while the command works on another."""
_INTERRUPTIONS = 2
"""After so many moves a segment is finished in place, or frequent moves would let none finish."""


async def run_each(
    ctx: SpoolContext, program: Program, size: int, cut_at: CutAt, join: Join | None
) -> None:
    segments = _Segments(ctx, join)
    async with BackgroundTasks(ctx.fail) as reading:
        reading.spawn(segments.read(Cutter(ctx, size, cut_at) if ctx.parallelism == 1 else None))
        await segments.work(program)
    if join == "tar" and ctx.parallelism == 1:
        await ctx.emit(joiner.TAR_END)


class _Segments:
    def __init__(self, ctx: SpoolContext, join: Join | None) -> None:
        self._ctx, self._state, self._join = ctx, ctx.state, join
        if "queue" not in ctx.state:
            ctx.state.update(queue=deque(), output=None, sent=0, workers=[], pieces=[], next=0)
            ctx.state["tar"] = join == "tar"
        if ctx.state.get("tar", False) != (join == "tar"):
            raise TaskError("it was saved with another join; change that back, or start afresh")
        self._queue: deque[list[Any]] = ctx.state["queue"]
        self._changed = Signal()
        self._ended = False

    async def read(self, cutter: Cutter | None) -> None:
        ctx = self._ctx
        await self._until_room()
        async for batch in ctx.input:
            if cutter:
                self._number(cutter.feed(expect_bytes(ctx, batch), ctx.input.origin))
            else:
                self._assemble(batch)
            await self._until_room()
        self._number(cutter.finish() if cutter else ())
        self._ended = True
        await self._until_room()

    async def work(self, program: Program) -> None:
        ctx, state, queue = self._ctx, self._state, self._queue
        while True:
            await ctx.wait(self._changed.until(lambda: queue or self._ended))
            if not queue:
                return
            if state["output"] is None:
                if state["workers"][-1:] != [ctx.worker]:
                    state["workers"].append(ctx.worker)
                with ctx.unsaveable() if len(state["workers"]) > _INTERRUPTIONS else nullcontext():
                    state["output"] = await ctx.wait(_run(ctx, program, self._join, *queue[0]))
                queue[0][1] = b""
            await self._send(queue[0][0], state["output"])
            queue.popleft()
            state.update(output=None, sent=0, workers=[])
            self._changed.notify()

    async def _until_room(self) -> None:
        """Also wakes `work` for the segments that have come. This is a safe point."""
        self._changed.notify()
        await self._ctx.wait(self._changed.until(lambda: len(self._queue) < _IN_HAND))

    def _number(self, segments: Iterable[bytes]) -> None:
        for data in segments:
            self._queue.append([self._state["next"], data])
            self._state["next"] += 1

    def _assemble(self, records: list[dict[str, Any]]) -> None:
        pieces = self._state["pieces"]
        for record in records:
            pieces.append(record["data"])
            if record["last"]:
                self._queue.append([record["segment"], b"".join(pieces)])
                pieces.clear()

    async def _send(self, number: int, output: bytes) -> None:
        """Even an empty output is sent, since the join waits for it."""
        ctx, state = self._ctx, self._state
        while True:
            piece, ctx.lineage = piece_of(number, output, state["sent"], _PIECE), 0
            await ctx.emit([piece] if ctx.parallelism > 1 else piece["data"])
            if piece["last"]:
                return
            state["sent"] += _PIECE
            await ctx.safe_point()


async def _run(
    ctx: SpoolContext, program: Program, join: Join | None, number: int, data: bytes
) -> bytes:
    output = bytearray()

    async def give() -> AsyncIterator[bytes]:
        yield data

    async def take(chunk: bytes) -> None:
        output.extend(chunk)
        if len(output) > MAX_SEGMENT:
            raise TaskError(f"its output is over {LIMIT}; make the segments smaller")

    numbered = program._replace(env={**program.env, NUMBER: str(number)})
    try:
        await pipe_through(numbered, give(), take, ctx.note_silence)
        if join is None and number:
            joiner.check_output(data, output)
    except TaskError as error:
        raise TaskError(f"segment {number}: {error}") from None
    return joiner.tar_member(number, output) if join == "tar" else bytes(output)

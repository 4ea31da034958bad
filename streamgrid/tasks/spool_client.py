"""A task's side of its spool server. These keys of the task's state are a stored format.

offset   how many bytes of its spool a source has emitted, or a sink has passed to its spool server
spool    the spool server's folder
warned   how many of the spool server's warnings the task has passed on
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from streamgrid.api import TaskError
from streamgrid.api.spool_context import SpoolContext, SpoolServerInfo
from streamgrid.concurrency import BackgroundTasks, Signal, first_of
from streamgrid.errors import OptionError, StreamgridError, cause_of
from streamgrid.files.confinement import path_of
from streamgrid.files.permissions import Access
from streamgrid.records.batch import JsonLines
from streamgrid.spooling.arrival_times import ArrivalTimes
from streamgrid.spooling.protocol import BLOCK, HEADER, OpenRequest, SpoolMessage, SpoolOp, pack
from streamgrid.spooling.spool import LEAST_CAPACITY, Spool, sync
from streamgrid.tasks.input_checks import expect_bytes

_SERVER_SOCKETS = "streamgrid-*/end"
_HURRY = 0.2
"""A live sink that must wait for checkpoints asks for one this often."""


class EndpointSpec(NamedTuple):
    capacity: int
    endpoint: str = ""
    options: dict[str, Any] = {}


def check_spool(size: int) -> None:
    if size < LEAST_CAPACITY:
        raise OptionError("spool", "it must be at least 1MiB")


def check_port(port: int) -> None:
    if not 0 < port < 2**16:
        raise OptionError("port", "it must be from 1 to 65535")


@asynccontextmanager
async def never_ending(ctx: SpoolContext) -> AsyncIterator[None]:
    """For a source whose spool has the only copy of its data, and outlasts its spool server.

    A draining job takes a source's exception for its end, and would then remove the spool.
    """
    ctx.never_ends()
    try:
        yield
    except Exception as error:
        ctx.fail(error)
        await asyncio.Future()  # until that cancels the task


async def run_source(ctx: SpoolContext, spec: EndpointSpec, *, as_records: bool = False) -> None:
    """Sends all that the endpoint gives, or has given by the time that the job drains.

    With `as_records`, the endpoint gives one JSON object on each line.
    """
    async with _connected(ctx, await _find_server(ctx), spec, is_sink=False) as client:
        _, _, access = await ctx.wait(client.receive())
        ctx.restrict(msgspec.msgpack.decode(access, type=Access))
        async with BackgroundTasks(ctx.fail) as closing:
            closing.spawn(client.close_when_draining())
            unfinished = b""
            while (message := await ctx.wait(client.receive()))[0] is SpoolOp.DATA:
                _, arrived, data = message
                if as_records:
                    lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
                    data = lines + newline
                ctx.note_backlog(arrived / 1e6)
                await ctx.emit(JsonLines.of(data) if as_records else data)
                ctx.note_backlog(None)
                ctx.state["offset"] += len(data)


async def run_sink(ctx: SpoolContext, spec: EndpointSpec) -> bytes:
    """Gives the endpoint all of the input, and returns the endpoint's result."""
    server = await _find_server(ctx)
    async with AsyncExitStack() as stack:
        try:
            client = await stack.enter_async_context(_connected(ctx, server, spec, is_sink=True))
            progress = _SinkProgress(ctx, client, spec.capacity)
            await progress.update()
        except TaskError as error:
            if server.is_ending and ctx.is_live and ctx.is_repeatable:
                return await _drop_the_rest(ctx, error)
            if server.is_ending and "spool" in ctx.state:
                await _spool_the_rest(ctx, spec)
            raise
        listening = await stack.enter_async_context(BackgroundTasks(ctx.fail))
        listening.spawn(progress.follow())
        if ctx.is_live:
            listening.spawn(progress.hurry_checkpoints())
        ctx.on_checkpoint(progress.make_durable)
        ctx.on_commit(progress.note_commit)
        async for batch in ctx.input:
            client.send(SpoolOp.DATA, payload=expect_bytes(ctx, batch))
            ctx.state["offset"] += len(batch)
            progress.note_batch()
            await ctx.wait(progress.until_room())
        progress.note_end()
        await progress.until_spooled()
        await ctx.ready_to_commit()
        client.send(SpoolOp.CLOSE, ctx.state["offset"])
        return await ctx.wait(progress.result())


def check_saved_spool(ctx: SpoolContext) -> None:
    """Saved state comes from the coordinator, so it may name no folder but one of the spools."""
    if ctx.confinement.is_confined and ctx.private_folder and "spool" in ctx.state:
        spool = Path(ctx.state["spool"])
        if spool.parent != ctx.private_folder.parent or spool.name == "..":
            raise TaskError(f"its saved spool {spool} is not in its worker's state directory")


async def _find_server(ctx: SpoolContext) -> SpoolServerInfo:
    check_saved_spool(ctx)
    return await ctx.spool_server()


@contextmanager
def _checked(path: str) -> Iterator[str]:
    """Yields the way to a spool server's socket, and refuses that of any other program."""
    descriptor = os.open(path, getattr(os, "O_PATH", os.O_RDONLY))
    try:
        if not path_of(descriptor).readlink().match(_SERVER_SOCKETS):
            raise TaskError(f"{path} is not the socket of a streamgrid command")
        yield str(path_of(descriptor))
    finally:
        os.close(descriptor)


async def _drop_the_rest(ctx: SpoolContext, loss: TaskError) -> bytes:
    """The endpoint is gone. All of its input is live, and would be too late for any other."""
    ctx.warn(str(loss))
    async for _ in ctx.input:
        pass
    return b""


async def _spool_the_rest(ctx: SpoolContext, spec: EndpointSpec) -> None:
    """The endpoint is gone. What the job still holds, such as open windows, stays in the spool."""
    folder, offset = Path(ctx.state["spool"]), ctx.state.setdefault("offset", 0)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    spool = Spool(folder, spec.capacity, offset)
    spool.truncate(min(offset, spool.end))

    async def make_durable() -> None:
        await asyncio.to_thread(sync, folder)

    ctx.on_checkpoint(make_durable)
    async for batch in ctx.input:
        await asyncio.to_thread(spool.append, expect_bytes(ctx, batch))
        ctx.state["offset"] += len(batch)
    await make_durable()
    await ctx.ready_to_commit()  # by when the job's other sinks have had everything too


class _SpoolClient(NamedTuple):
    ctx: SpoolContext
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, op: SpoolOp, offset: int = 0, payload: bytes = b"") -> None:
        """On a broken connection this does nothing, and `receive` raises the error."""
        for part in () if self.writer.is_closing() else pack(op, offset, payload):
            self.writer.write(part)

    async def receive(self) -> SpoolMessage:
        while True:
            try:
                op, offset, length = HEADER.unpack(await self.reader.readexactly(HEADER.size))
                payload = await self.reader.readexactly(length)
            except (OSError, asyncio.IncompleteReadError):
                raise StreamgridError("its spool server has gone") from None
            if op == SpoolOp.FAILED:
                raise TaskError(payload.decode())
            if op == SpoolOp.WARNING:
                self.ctx.warn(payload.decode())
                self.ctx.state["warned"] = offset
            elif op == SpoolOp.SILENCE:
                self.ctx.note_silence(offset)
            elif op == SpoolOp.OUTAGE:
                self.ctx.note_outage(payload.decode())
            else:
                return SpoolOp(op), offset, payload

    async def close_when_draining(self) -> None:
        await self.ctx.until_draining()
        self.send(SpoolOp.CLOSE)

    async def commit(self, saved: dict[str, Any]) -> None:
        self.send(SpoolOp.COMMIT, saved["offset"])


@asynccontextmanager
async def _connected(
    ctx: SpoolContext, server: SpoolServerInfo, spec: EndpointSpec, *, is_sink: bool
) -> AsyncIterator[_SpoolClient]:
    if server.folder:
        ctx.temporary_file(ctx.state.setdefault("spool", str(server.folder)))
    key, _, path = server.address.partition("@")
    try:
        with _checked(path) if ctx.confinement.is_confined else nullcontext(path) as way:
            client = _SpoolClient(ctx, *await asyncio.open_unix_connection(way, limit=2 * BLOCK))
    except OSError as error:
        if not server.is_client:
            raise StreamgridError(f"cannot reach its spool server: {cause_of(error)}") from None
        if isinstance(error, PermissionError):
            raise TaskError(
                f'worker "{ctx.worker}" may not open {path}; set TMPDIR to a folder open to it'
            ) from None
        raise TaskError(
            "the streamgrid command that started the job has gone, or is not on the machine of "
            f'worker "{ctx.worker}" ({path}: {cause_of(error)})'
        ) from None
    try:
        request = OpenRequest(
            key=key,
            is_sink=is_sink,
            resumed=ctx.resumed,
            warned=ctx.state.get("warned", 0),
            folder=ctx.state.get("spool"),
            repeatable=is_sink and ctx.is_repeatable,
            live=ctx.is_live,
            is_ending=server.is_ending,
            **spec._asdict(),
        )
        client.send(
            SpoolOp.OPEN, ctx.state.setdefault("offset", 0), msgspec.msgpack.encode(request)
        )
        ctx.on_commit(client.commit)
        ctx.save_every = spec.capacity / 2
        yield client
    finally:
        client.writer.transport.abort()
        ctx.note_silence(0)
        ctx.note_outage(None)


class _SinkProgress:
    """How far a sink's spool server has come.

    A live sink gives no credit while its endpoint is behind, so that what the endpoint has no time
    for is dropped at the source. It still takes what has been sent, and so holds up no barrier.
    """

    def __init__(self, ctx: SpoolContext, client: _SpoolClient, capacity: int) -> None:
        self._ctx = ctx
        self._client = client
        self._capacity = capacity
        self._changed = Signal()
        self._offsets = {SpoolOp.SPOOLED: -1, SpoolOp.DELIVERED: 0}
        self._committed = 0
        self._result: bytes | None = None
        self._arrivals = ArrivalTimes()
        self._has_ended = False

    @property
    def _deliverable(self) -> int:
        return self._ctx.state["offset"] if self._ctx.is_repeatable else self._committed

    def note_batch(self) -> None:
        self._arrivals.add(self._ctx.state["offset"], self._ctx.input_since)
        self._review()

    def note_end(self) -> None:
        """The producer cannot finish without its credit, and a recording would wait for that."""
        self._has_ended = True
        self._review()

    async def hurry_checkpoints(self) -> None:
        while True:
            await self._changed.until(lambda: self._deliverable < self._ctx.state["offset"])
            self._ctx.request_checkpoint()
            await asyncio.sleep(_HURRY)

    async def follow(self) -> None:
        while self._result is None:
            await self.update()

    async def update(self) -> None:
        op, self._offsets[op], payload = await self._client.receive()
        self._result = payload if op is SpoolOp.DONE else None
        self._review()

    async def until_spooled(self) -> None:
        offset = self._ctx.state["offset"]
        await self._changed.until(lambda: self._offsets[SpoolOp.SPOOLED] >= offset)

    async def make_durable(self) -> None:
        """No other job can use a sink's spool, so it is synced only if it holds the only copy."""
        await self.until_spooled()
        if self._ctx.has_only_copy and (folder := self._ctx.state.get("spool")):
            await asyncio.to_thread(sync, Path(folder))

    async def until_room(self) -> None:
        """A spool that is full of uncommitted data takes more, so that a barrier can get here."""
        offset, offsets = self._ctx.state["offset"], self._offsets

        def has_room() -> bool:
            return bool(offset - offsets[SpoolOp.DELIVERED] < self._capacity)

        def is_stuck() -> bool:
            return not has_room() and offsets[SpoolOp.DELIVERED] >= self._deliverable

        await self._changed.until(lambda: offset - offsets[SpoolOp.SPOOLED] <= 4 * BLOCK)
        while not has_room():
            await self._changed.until(lambda: has_room() or is_stuck())
            unstuck = self._changed.until(lambda: not is_stuck())
            await first_of(unstuck, self._ctx.until_barrier_due())
            if is_stuck():
                return

    async def result(self) -> bytes:
        await self._changed.until(lambda: self._result is not None)
        return self._result or b""

    async def note_commit(self, saved: dict[str, Any]) -> None:
        self._committed = saved["offset"]
        self._review()

    def _review(self) -> None:
        self._arrivals.release(delivered := self._offsets[SpoolOp.DELIVERED])
        self._ctx.note_backlog(self._arrivals.of(delivered))
        if self._ctx.is_live:
            self._ctx.withhold_credit(delivered < self._deliverable and not self._has_ended)
        self._changed.notify()

"""`folder.write`. The destination itself says how far it has come.

Its state has only `mount`, so that a restart never writes under the mount point of a missing disk.
"""

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

from annotated_types import Ge

from streamgrid.api import OutputPath, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.concurrency import Signal, subtask
from streamgrid.tasks.file.io_thread import Disk
from streamgrid.tasks.folder.destination.opening import Destination
from streamgrid.tasks.folder.destination.receiver import Receiver
from streamgrid.tasks.folder.party import party

_COMMIT_EVERY = 1.0
_BYTES_AHEAD, _BATCHES_AHEAD = 8 * 2**20, 256
"""So much is taken ahead of the disk, which keeps the link busy while a commit renames files."""


@with_hints(lambda _: PlanHints(), Traits(listens_to="folder.read"))
@task(role="sink", movable=False, replayable=True)
async def write(
    ctx: RecordContext,
    path: OutputPath,
    delete: bool = False,
    max_delete: Annotated[int, Ge(0)] | None = None,
    dry_run: bool = False,
) -> None:
    """Makes a folder hold what `folder.read` sends. Each file appears whole and verified."""
    label, mount = f"{ctx.worker}:{path.rstrip('/') or '/'}", ctx.state.get("mount")
    destination = Destination(path, ctx.confinement, label, delete, max_delete, dry_run, mount)
    if (greeting := await anext(ctx.input, None)) is None:
        return
    with Disk(ctx, path, "write") as disk, Disk(ctx, path, "write") as syncing:
        syncing.has_worked = True
        async with party(ctx, disk, partial(Receiver, destination, greeting)) as receiver:
            ctx.state["mount"] = receiver.opened.mount
            ctx.request_checkpoint()
            await _Conversation(ctx, disk, syncing, receiver).hold()


@dataclass
class _Conversation:
    _ctx: RecordContext
    _disk: Disk
    _syncing: Disk
    """Files go on arriving while the ones before them are synced."""
    _receiver: Receiver
    _changed: Signal = field(default_factory=Signal)
    _replying: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def hold(self) -> None:
        ctx, receiver = self._ctx, self._receiver
        async with subtask(self._commit()), subtask(self._work()):
            async for batch in ctx.input:
                receiver.batches.append(batch)
                self._changed.notify()
                if self._is_behind():
                    await ctx.wait(self._changed.until(lambda: not self._is_behind()))

    def _is_behind(self) -> bool:
        batches = self._receiver.batches.copy()
        has_enough = len(batches) >= _BATCHES_AHEAD or sum(map(len, batches)) >= _BYTES_AHEAD
        return has_enough or self._receiver.is_full

    async def _work(self) -> None:
        while True:
            await self._disk.call_with_room(self._receiver.step)
            await self._reply()
            await self._changed.until(lambda: self._receiver.has_work)

    async def _commit(self) -> None:
        receiver = self._receiver
        while True:
            await self._changed.until(lambda: receiver.wants_commit)
            await self._changed.within(_COMMIT_EVERY, lambda: receiver.awaits_commit)
            batch = await self._disk.call_with_room(receiver.begin_commit)
            try:
                await self._syncing.call(batch.run)
            except Exception:
                receiver.has_failed_sync = True
                raise
            await self._disk.call(receiver.end_commit)
            await self._reply()

    async def _reply(self) -> None:
        self._changed.notify()
        async with self._replying:
            while self._receiver.replies:
                await self._ctx.reply(self._receiver.replies.popleft())

"""`folder.read`. Its state holds only the totals of earlier attempts, under the names in _KEPT."""

import asyncio
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from streamgrid.api import InputPath, OutputPath, TaskError, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.concurrency import subtask
from streamgrid.errors import OptionError, printable
from streamgrid.files.durability import closing
from streamgrid.tasks.file.io_thread import Disk
from streamgrid.tasks.folder import receipts as receipts_file
from streamgrid.tasks.folder.events import Action, Change, Event, Problem, Receipt, Tally
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.tasks.folder.party import party
from streamgrid.tasks.folder.source.removal import Ledger
from streamgrid.tasks.folder.source.report import Report
from streamgrid.tasks.folder.source.sender import Sender, Source
from streamgrid.units import Duration

_KEPT = "sent", "sent_bytes", "transferred", "deleted", "removed"
_LEDGER = "removals.ledger1"
_TALLY_EVERY = 0.2
_EVENTS_AT_ONCE = 500


def _hints(options: Mapping[str, Any]) -> PlanHints:
    try:
        Excludes([*map(os.fsencode, options["exclude"])])
    except ValueError as error:
        raise OptionError("exclude", str(error)) from None
    return PlanHints()


@with_hints(_hints, Traits(speaks_to="folder.write"))
@task(role="source", movable=False, replayable=True)
async def read(
    ctx: RecordContext,
    path: InputPath,
    exclude: Names = [],  # noqa: B006
    checksum: bool = False,
    watch: bool = False,
    settle: Duration = 10.0,
    remove_source: bool = False,
    receipts: OutputPath = "",
    itemize: bool = False,
    _notify: Literal["", "events", "receipts"] = "",
    _destinations: int = 1,
    _run: str = "",
) -> dict[str, int]:
    """Sends a folder to `folder.write`, leaving out what that already has.

    The command and the loader set the last three options. `_run` is the same for all the tasks that
    send one folder to its `_destinations`.
    """
    ledger = None
    if remove_source:
        own = ctx.private_folder if _destinations > 1 else None
        ledger = Ledger(own and own.with_name(_LEDGER), _run or ctx.job, _destinations)
    source = Source(
        path,
        partial(ctx.confinement.open_folder, writes=remove_source),
        exclude,
        checksum,
        settle if watch else None,
        ledger,
        has_receipts=bool(receipts) or _notify == "receipts",
    )
    if receipts and Path(os.path.realpath(receipts)).is_relative_to(os.path.realpath(path)):
        raise OptionError(
            "receipts", "the file is inside the folder that is sent; put it elsewhere"
        )
    tally = Tally(**{name: ctx.state.get(name, 0) for name in _KEPT})
    report = Report(tally, itemizes=itemize)
    with Disk(ctx, path, "read") as disk:
        async with party(ctx, disk, partial(Sender, source, report)) as sender:
            await _Conversation(ctx, disk, sender, report, receipts, bool(_notify)).hold()
    if tally.problems:
        if _destinations > 1 and not _run:
            await ctx.ready_to_commit()  # so that the job's other destinations finish first
        raise TaskError(report.verdict())
    return {name: getattr(tally, name) for name in ("files", *_KEPT)}


@dataclass
class _Conversation:
    _ctx: RecordContext
    _disk: Disk
    _sender: Sender
    _report: Report
    _receipts: str
    _notifies: bool
    _heard: asyncio.Event = field(default_factory=asyncio.Event)
    _told: Tally = field(default_factory=Tally)
    _told_at: float = -math.inf

    async def hold(self) -> None:
        ctx, sender = self._ctx, self._sender
        await ctx.emit(sender.hello)
        async with subtask(self._listen()):
            while not sender.is_done:
                self._heard.clear()
                batch, rest = await ctx.wait(self._disk.call(sender.speak))
                if batch:
                    before = ctx.blocked.seconds
                    await ctx.emit(batch)
                    sender.level.note_wait(ctx.blocked.seconds - before)
                await self._tell()
                if rest and not sender.is_done:
                    await ctx.wait(self._rest(rest))
        self._told_at = -math.inf
        await self._tell()
        if self._notifies:
            await ctx.notified()

    async def _listen(self) -> None:
        async for batch in self._ctx.replies:
            if receipts := await self._disk.call(self._sender.hear, batch):
                await self._record(receipts)
            await self._disk.call(self._sender.acknowledge)
            self._heard.set()
        raise TaskError("its consumer has ended first; it must feed a folder.write")

    async def _rest(self, seconds: float) -> None:
        if self._report.tally != self._told:
            seconds = min(seconds, _TALLY_EVERY)
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._heard.wait()

    async def _record(self, receipts: list[Receipt]) -> None:
        if self._receipts:
            with Disk(self._ctx, self._receipts, "write") as disk:
                await disk.call_with_room(self._append, receipts)
        else:
            await self._notify(receipts)
            await self._ctx.notified()

    def _append(self, receipts: list[Receipt]) -> None:
        confinement = self._ctx.confinement
        parent, name = os.path.split(confinement.resolve(self._receipts, writes=True))
        with closing(confinement.open_folder(parent, writes=True)) as folder:
            receipts_file.append(folder, name, receipts, self._sender.destination)

    async def _tell(self) -> None:
        ctx, queue = self._ctx, self._report.events
        events: list[Event] = [queue.popleft() for _ in range(len(queue))]
        if time.monotonic() >= self._told_at + _TALLY_EVERY and self._report.tally != self._told:
            self._told, self._told_at = copy(self._report.tally), time.monotonic()
            ctx.state.update({name: getattr(self._told, name) for name in _KEPT})
            ctx.progress(self._told.done_bytes, self._told.wanted_bytes)
            events.append(self._told)
        if self._notifies:
            await self._notify(events)
            return
        for event in events:
            if isinstance(event, Problem):
                ctx.warn(str(event))
            elif isinstance(event, Change) and event.action is Action.BACKUP:
                ctx.warn(event.sentence())
            if isinstance(event, Change | Problem):
                print(printable(str(event)))

    async def _notify(self, events: Sequence[Event]) -> None:
        for at in range(0, len(events), _EVENTS_AT_ONCE):
            await self._ctx.notify(msgspec.msgpack.encode(events[at : at + _EVENTS_AT_ONCE]))

"""The loop that sends whatever is added to some logs. These keys of its state are a stored format.

files    a `Position` for each file on disk, in the order in which to read them
kinds    the type that each CSV column has had so far
habits   a `LogFormat` for each log
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from streamgrid.api.record_context import RecordContext
from streamgrid.concurrency import subtask
from streamgrid.errors import TransientError, cause_of
from streamgrid.records.formats.decoder import holds_event
from streamgrid.records.formats.options import ReadOptions
from streamgrid.tasks.file import glob
from streamgrid.tasks.file.follow import loss_warnings, rewrites, start_positions
from streamgrid.tasks.file.follow.discovery import Discovery
from streamgrid.tasks.file.follow.file_bytes import MovedError
from streamgrid.tasks.file.follow.line_emitter import Emitter
from streamgrid.tasks.file.follow.open_handles import Handles
from streamgrid.tasks.file.follow.positions import Position, has_more, is_closed, is_compressed
from streamgrid.tasks.file.follow.rewrites import OverwriteCheck
from streamgrid.tasks.file.follow.rotation import Survey
from streamgrid.tasks.file.follow.unread import Unread
from streamgrid.tasks.file.io_thread import Disk

T = TypeVar("T")
R = TypeVar("R")

POLL = 0.1
GRACE = 5.0
"""The seconds that a rotated file must be quiet before its writer is taken to have left it."""
_SHARE_OF_TIME = 0.05
_BLOCKS_PER_TURN = 32
_WATCH_EVERY = 0.25


class Follower:
    """With `to_end`, the follower sends what the files hold by now, and then returns."""

    def __init__(
        self, ctx: RecordContext, path: str, rotated: str | None, reading: ReadOptions, to_end: bool
    ) -> None:
        self._ctx, self._path, self._to_end = ctx, path, to_end
        self._disk = Disk(ctx, path, "read")
        self._emitter = Emitter(ctx, reading, is_one_log=not glob.is_glob(path))
        self._discover = partial(Discovery, path, rotated, ctx.confinement)
        self._handles = Handles(ctx.confinement)
        self._overwrites = OverwriteCheck(self._handles)
        self._unread = Unread()
        self._latest: Survey | None = None
        self._waited_since: dict[int, float] = {}

    async def run(self) -> None:
        if not self._to_end:
            self._ctx.never_ends()
        with self._disk:
            try:
                if "files" not in self._ctx.state:
                    self._ctx.state["files"] = await self._first_positions()
                async with subtask(self._watch_growth()):
                    while await self._take_turn():
                        pass
            finally:
                await self._disk.call(self._handles.keep, ())

    async def _first_positions(self) -> list[Position]:
        ctx = self._ctx
        if not ctx.private_folder:
            return await self._begin()
        ctx.temporary_file(ctx.private_folder)
        path, owner = ctx.private_folder / start_positions.NAME, f"{ctx.job}/{ctx.name}"
        with Disk(ctx, str(path), "use its start file") as disk:
            disk.has_worked = True  # an error here is not a mistake in the pipeline
            try:
                positions = await disk.call(start_positions.read, path, owner)
            except ValueError:
                raise disk.failure("it is damaged; start the job afresh") from None
            if positions is None:
                positions = await self._begin()
                await disk.call(start_positions.write, path, positions)
        return positions

    async def _begin(self) -> list[Position]:
        """Files that were rotated before the job began are skipped."""
        ctx, call = self._ctx, self._disk.call
        if await call(os.path.isdir, self._path):
            raise self._disk.failure("it is a folder; name one file, or a glob")
        if await call(os.path.exists, self._path) and not await call(os.path.isfile, self._path):
            raise self._disk.failure("it is not a regular file")
        while not (survey := await call(self._survey, [])):
            await asyncio.sleep(POLL)
        if {self._path, os.path.dirname(self._path)} & survey.unreadable:
            raise self._disk.failure("permission denied")
        for position in survey.positions:
            if not survey.entries[position["number"]].named:
                position["skipped"] = True
        if all(map(is_closed, survey.positions)):
            ctx.warn(f"there was no {ctx.worker}:{self._path} when it began, so it waited for one")
        return survey.positions

    async def _take_turn(self) -> bool:
        """Surveys the files and sends some of what is new. Returns whether to go on."""
        ctx, began = self._ctx, time.monotonic()
        survey = await self._at_safe_point(self._survey, ctx.state["files"])
        pause = max(POLL, min(GRACE, (time.monotonic() - began) / _SHARE_OF_TIME))
        if survey:
            await self._adopt(survey)
            sent = sum(position["offset"] for position in survey.positions)
            caught_up = await self._send_all(survey)
            ctx.note_backlog(self._unread.since)
            await self._check_for_overwrites(survey.positions)
            if self._to_end and caught_up and not survey.is_waiting:
                for position in survey.positions:
                    await self._emitter.close(position)
                return False
            if not caught_up and sent != sum(position["offset"] for position in survey.positions):
                return True
        await ctx.wait(asyncio.sleep(pause))
        return True

    async def _watch_growth(self) -> None:
        """On a slow link a turn is long, and what is written meanwhile is older than the next."""
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            if growing := self._unread.growing:
                for position, size in await self._disk.call(self._sizes, growing):
                    self._unread.see(position, size, time.monotonic())
            self._ctx.note_backlog(self._unread.since)

    def _sizes(self, positions: list[Position]) -> list[tuple[Position, int]]:
        sizes = []
        for position in positions:
            with suppress(OSError):  # the next survey deals with it
                status = self._ctx.confinement.status(position["name"])
                if status.st_ino == position["identity"][0]:
                    sizes.append((position, status.st_size))
        return sizes

    def _survey(self, positions: list[Position]) -> Survey | None:
        with suppress(MovedError):
            return Survey(self._discover, self._handles, positions, self._latest)
        return None

    async def _adopt(self, survey: Survey) -> None:
        ctx, known = self._ctx, self._latest.unreadable if self._latest else set()
        for name in sorted(survey.unreadable - known):
            ctx.warn(f"it may not read {ctx.worker}:{name}, which is left out until it may")
        warned = self._latest.possible_gaps if self._latest else set()
        for gap in (*survey.gaps, *sorted(survey.possible_gaps - warned)):
            self._warn_of_gap(gap)
        for name in sorted(survey.repeats):
            ctx.warn(
                f"{ctx.worker}:{name} is read from its beginning, so if it was trimmed and is not "
                "a new log, lines may come twice; rotate it by renaming"
            )
        rewrites.limit_cuts(survey.positions)
        for position in survey.lost:
            await self._emitter.close(position)
        self._emitter.forget_all_but({position["log"] for position in survey.positions})
        ctx.state["files"], self._latest = survey.positions, survey
        self._unread.adopt(survey.positions, time.monotonic())

    async def _send_all(self, survey: Survey) -> bool:
        """Returns whether it has caught up. A log's later files wait for its earlier ones."""
        behind: set[str] = set()
        rotated: dict[str, Position] = {}
        """For each log, the latest of its earlier files, if that holds an unfinished event."""
        caught_up = True
        self._expect_partitions(survey.positions)
        for position in survey.positions:
            if is_closed(position) or position["log"] in behind:
                continue
            if has_more(position):
                if earlier := rotated.pop(position["log"], None):
                    await self._flush(earlier)
                self._ctx.switch_partition(_partition(position))
            elif self._emitter.has_timed_out(position, survey.made):
                await self._flush(position)
            if is_at_end := await self._send(position, survey):
                self._unread.reach_end(position)
            if not (is_at_end and await self._close_if_finished(position, survey)):
                caught_up = False
                behind.add(position["log"])
            elif not position["live"] and holds_event(position["decoder"]):
                rotated[position["log"]] = position
        return caught_up

    async def _flush(self, position: Position) -> None:
        self._ctx.switch_partition(_partition(position))
        await self._emitter.flush(position)

    def _expect_partitions(self, positions: list[Position]) -> None:
        behind = {_partition(position) for position in positions if has_more(position)}
        caught_up = {_partition(each) for each in positions if not is_closed(each)} - behind
        self._ctx.expect_partitions(behind=sorted(behind), caught_up=sorted(caught_up))

    async def _send(self, position: Position, survey: Survey) -> bool:
        """Sends some blocks of one file. Returns whether that has reached its present end."""
        for _ in range(_BLOCKS_PER_TURN):
            if not has_more(position):
                return True
            try:
                block = await self._at_safe_point(self._handles.next_block, position)
            except MovedError:
                return False
            await self._emitter.pass_on(position, block)
            if "raw" in position and position.pop("end", None) is not None:
                continue  # the trailing zeros of a binary file are data
            if block.damage:
                if survey.quiet_for(survey.entries[position["number"]]) < GRACE:
                    return False  # the file may still be being compressed
                self._warn_of_gap(loss_warnings.DAMAGED.format(block.damage, **position))
            if block.is_last:
                return True
        return False

    async def _close_if_finished(self, position: Position, survey: Survey) -> bool:
        """Closes a rotated file that its writer has left. Returns whether the next may be read."""
        if position["live"]:
            return True
        number, now = position["number"], time.monotonic()
        is_final = self._to_end or position.get("is_copy") or is_compressed(position)
        if is_final or survey.quiet_for(survey.entries[number]) >= GRACE:
            await self._emitter.close(position)
            self._waited_since.pop(number, None)
        elif position.get("mid_line"):
            return now - self._waited_since.setdefault(number, now) > 2 * GRACE
        return True

    async def _check_for_overwrites(self, positions: list[Position]) -> None:
        if not (position := self._overwrites.choose(positions)):
            return
        if await self._at_safe_point(self._overwrites.finds_change, position):
            self._warn_of_gap(loss_warnings.OVERWRITTEN.format(**position))
            position["sum"] = [position["offset"], 0]
            position.pop("cuts", None)

    async def _at_safe_point(self, function: Callable[[T], R], argument: T) -> R:
        """Makes a blocking call during which the task may be saved, so it must change no state."""

        def attempt() -> R:
            try:
                return function(argument)
            except OSError as error:
                place = f"{error.filename}: " if error.filename else ""
                raise self._disk.failure(place + cause_of(error), TransientError) from None

        return await self._ctx.wait(self._disk.call(attempt))

    def _warn_of_gap(self, gap: str) -> None:
        self._ctx.warn(f"gap: {self._ctx.worker}:{gap}")


def _partition(position: Position) -> str:
    """A log's rotated files follow each other in time, but two live files need not."""
    return position["name"] if position["live"] else position["log"]

"""Writes a stream as many files: which file each record goes in, and when a file is complete.

These keys of the task's state are a stored format.

shelf       the name of the hidden folders that hold the pending files
watermark   the state of the `Watermark`
rest        the unfinished line, if the format is bytes
crowded     the task has warned of too many open files
open        the `PartFile`s that are being filled, by id, the least recently used first
done        the `PartFile`s that are complete and perhaps not yet published, by id, in order
next_id     the id of the next file to be opened
next_seq    the number of the next file to be complete
types       the columns of the Parquet files that are complete
"""

import asyncio
import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import lru_cache
from typing import Any, NamedTuple

from streamgrid.api import StopReason
from streamgrid.api.record_context import Event, RecordContext
from streamgrid.files.name_template import NameTemplate, format_field
from streamgrid.records.batch import Problems, Records, Reject
from streamgrid.records.formats.encoder import WriteOptions
from streamgrid.records.timestamps import Timestamps, microseconds, zone_named
from streamgrid.records.windowing.watermarks import Tick, Watermark
from streamgrid.tasks.file.io_thread import MODE_NOT_KEPT, Disk
from streamgrid.tasks.file.output_encoding import encoder_for
from streamgrid.tasks.file.parquet.staging import carry_on
from streamgrid.tasks.file.rolling.options import Roll
from streamgrid.tasks.file.rolling.pending_files import PartFile, PendingFiles
from streamgrid.tasks.file.rolling.publish import Publisher
from streamgrid.tasks.input_checks import expect_bytes, refuse_bytes, whole_lines

MAX_OPEN = 1000

_LOOK_EVERY = 0.2


class BucketKey(NamedTuple):
    """Records with the same key share a file. The fields are those of `PartFile`."""

    before: str
    after: str
    period: int


class BucketAssigner:
    def __init__(self, template: NameTemplate, roll: Roll) -> None:
        self.fields = (*template.fields, *filter(None, [roll.time_field]))
        self._period_of, self._zone = roll.periods(), zone_named(roll.timezone)
        self._template, self._time_field = template, roll.time_field
        self._timestamps = Timestamps(roll.time_format, roll.timezone)

    def key_at(self, now: int) -> BucketKey:
        """The key of data that has no fields to go by."""
        start, _ = self._period_of(now)
        return BucketKey(*self._template.around_seq((), start, self._zone), start)

    def assign(
        self, batch: Records, now: int, problems: Problems
    ) -> tuple[Iterator[tuple[BucketKey, Records]], list[int]]:
        """Returns the records grouped by key, and their event times."""
        if not self.fields:
            return iter([(self.key_at(now), batch)]), []
        around_seq = lru_cache(None)(self._template.around_seq)
        rows: dict[BucketKey, list[int]] = {}
        times = []
        for row, values in enumerate(zip(*batch.columns(self.fields), strict=True)):
            try:
                moment = self._time(values[-1]) if self._time_field else now
                texts = tuple(map(format_field, values[:-1] if self._time_field else values))
                start, _ = self._period_of(moment)
                key = BucketKey(*around_seq(texts, start, self._zone), start)
            except ValueError as error:
                problems[row] = str(error)
            else:
                rows.setdefault(key, []).append(row)
                times.append(moment)
        groups = ((key, _some(batch, some)) for key, some in rows.items())
        return groups, times if self._time_field else []

    def _time(self, value: object) -> int:
        try:
            return self._timestamps(value)
        except ValueError as error:
            raise ValueError(
                f'its time, in "{self._time_field}", cannot be read: {error}'
            ) from None


def _some(batch: Records, rows: list[int]) -> Records:
    if len(rows) == len(batch):
        return batch
    lines = [batch.lines[row] for row in rows] if batch.lines else ()
    return type(batch)([batch.items[row] for row in rows], batch.source, lines)


class RollingPolicy:
    """Decides when a file is begun and when it is complete. It only queues writes."""

    def __init__(
        self, saved: dict[str, Any], pending: PendingFiles, writing: WriteOptions, roll: Roll
    ) -> None:
        self.watermark = -math.inf
        self.is_crowded = False
        """A file has been completed early, to make room."""
        self.guarded = 0
        """The number of cells that got a ' in front, and have yet to be reported."""
        self.open: dict[int, PartFile] = saved.setdefault("open", {})
        self.done: dict[int, PartFile] = saved.setdefault("done", {})
        saved.setdefault("next_id", 1)
        saved.setdefault("next_seq", 1)
        self._saved, self._pending, self._writing = saved, pending, writing
        self._size, self._idle_timeout = roll.size or math.inf, roll.idle_timeout
        self._period = microseconds(roll.period or 0)
        self._period_of = roll.periods()
        self._by_key = {_key_of(part): part for part in self.open.values()}
        self._used_at = dict.fromkeys(self.open, time.monotonic())

    def add_records(self, key: BucketKey, batch: Records) -> list[Reject]:
        """A batch that does not fit is halved, down to the record that starts the next file."""
        rejects, batches = [], [batch]
        while batches:
            records, part = batches.pop(), self._by_key.get(key)
            problems: Problems = {}
            saved = deepcopy(part["encoder"]) if part else {}
            encoder = encoder_for(self._writing, saved)
            data = encoder.encode(records, problems)
            if len(problems) == len(records):
                rejects += records.rejects(problems)
            elif len(data) <= self._room(key) or (len(records) == 1 and not part):
                rejects += records.rejects(problems)
                self.guarded += encoder.guarded
                part = part or self._begin(key)
                part.update({"encoder": saved, "widened": encoder.has_outgrown_header})
                self._add(key, data)
            elif len(records) > 1:
                batches += records[len(records) // 2 :], records[: len(records) // 2]
            elif part:
                self._complete(part)
                batches.append(records)
        return rejects

    def add_lines(self, key: BucketKey, data: bytes) -> None:
        start = 0
        while start < len(data):
            end = len(data)
            if end - start > (room := self._room(key)):
                end = data.rfind(b"\n", start, start + max(0, int(room))) + 1
            if not end and (part := self._by_key.get(key)):
                self._complete(part)
                continue
            end = end or data.find(b"\n", start) + 1 or len(data)
            self._add(key, data[start:end])
            start = end

    def complete_due(self, clock: int) -> None:
        """A quiet file is left open while its period is the present one."""
        quiet_since = time.monotonic() - self._idle_timeout
        present = range(*self._period_of(clock))
        for id, part in list(self.open.items()):
            is_present = part["period"] in present
            is_quiet = self._used_at[id] <= quiet_since and not is_present
            if is_quiet or part["due"] <= self.watermark:
                self._complete(part)

    def complete_all(self) -> None:
        for part in list(self.open.values()):
            self._complete(part)

    def _room(self, key: BucketKey) -> float:
        return self._size - (part["length"] if (part := self._by_key.get(key)) else 0)

    def _add(self, key: BucketKey, data: bytes) -> None:
        part = self._by_key.get(key) or self._begin(key)
        self.open.pop(id := part["id"], None)
        self.open[id], self._used_at[id] = part, time.monotonic()
        self._pending.add(part, data)
        if part["length"] >= self._size:
            self._complete(part)

    def _begin(self, key: BucketKey) -> PartFile:
        if len(self.open) >= MAX_OPEN:
            self._complete(next(iter(self.open.values())))
            self.is_crowded = True
        due = self._period_of(key.period)[1] if self._period else math.inf
        if due <= self.watermark < math.inf:  # late records share a file for a period
            due = self.watermark + self._period
        part = self._by_key[key] = PartFile(
            id=self._saved["next_id"],
            before=key.before,
            after=key.after,
            period=key.period,
            due=due,
            length=0,
            encoder={},
        )
        self._saved["next_id"] += 1
        return part

    def _complete(self, part: PartFile) -> None:
        del self.open[id := part["id"]], self._used_at[id], self._by_key[_key_of(part)]
        if self._writing.format == "parquet":
            carry_on(self._saved.setdefault("types", {}), part["encoder"])
        part["seq"] = self._saved["next_seq"]
        self._saved["next_seq"] += 1
        self.done[id] = part
        self._pending.finish(part)


def _key_of(part: PartFile) -> BucketKey:
    return BucketKey(part["before"], part["after"], part["period"])


class RollingWriter:
    def __init__(
        self, ctx: RecordContext, path: str, writing: WriteOptions, roll: Roll, mode: int | None
    ) -> None:
        template = roll.template(path, writing.format)
        mark = hashlib.blake2b(f"{ctx.job}/{ctx.name}".encode(), digest_size=8).hexdigest()
        self._ctx, self._writing, self._roll, self._folder = ctx, writing, roll, template.folder
        self._is_new = "shelf" not in ctx.state
        # Publishing has a thread of its own, so that writing goes on while a file is compressed.
        self._disk, self._publishing_disk = Disk(ctx, path, "write"), Disk(ctx, path, "write")
        name = ctx.state.setdefault("shelf", f".streamgrid-{mark}")
        self._pending = PendingFiles(self._disk, template.folder, name)
        self._buckets = BucketAssigner(template, roll)
        self._policy = RollingPolicy(ctx.state, self._pending, writing, roll)
        self._publisher = Publisher(self._publishing_disk, self._pending, writing, path, mode)
        self._publishing, self._being_published = asyncio.Lock(), 0
        saved, lateness = ctx.state.setdefault("watermark", {}), microseconds(roll.lateness)
        self._watermark = Watermark(ctx.job, ctx.lineages or 1, lateness, None, saved)

    async def run(self) -> str:
        ctx, pending, policy = self._ctx, self._pending, self._policy
        with self._disk, self._publishing_disk:
            try:
                ctx.temporary_file(pending.staging)
                parts = policy.open.values(), policy.done.values()
                await self._disk.call_with_room(pending.restore, *parts, is_new=self._is_new)
                self._disk.has_worked = self._publishing_disk.has_worked = True
                ctx.on_checkpoint(self._make_durable)
                ctx.on_commit(self._commit)
                await self._write_all()
            finally:
                await self._publishing_disk.call(time.monotonic)  # waits for the call in progress
                await self._disk.call(pending.close)
        return self._folder

    async def _write_all(self) -> None:
        try:
            await self._fill()
            self._policy.complete_all()
            await self._make_durable()
            await self._ctx.ready_to_commit()
            await self._commit(self._ctx.state)
        except asyncio.CancelledError:
            if self._ctx.stop_reason is StopReason.CANCELLED:  # no restart can repeat this
                await self._make_durable()
                await self._commit(self._ctx.state)
            raise

    async def _fill(self) -> None:
        ctx, policy = self._ctx, self._policy
        while True:
            event = None
            try:
                async with asyncio.timeout(_LOOK_EVERY if policy.open else None):
                    event = await anext(ctx.events)
            except TimeoutError:
                pass
            except StopAsyncIteration:
                break
            now = microseconds(time.time())
            policy.watermark = self._watermark.time if self._roll.time_field else now
            await self._take(event, now)
            if self._roll.time_field:
                policy.watermark = self._watermark.time
            policy.complete_due(now)
            if self._pending.is_full:
                await self._disk.call_with_room(self._pending.flush)
            if self._publishing.locked() and len(policy.done) > 2 * self._being_published:
                await ctx.wait(self._publish(()))  # or else complete files could pile up for ever
        if rest := whole_lines(ctx.state, b"", last=True):
            policy.add_lines(self._buckets.key_at(microseconds(time.time())), rest)

    async def _take(self, event: Event | None, now: int) -> None:
        ctx = self._ctx
        if isinstance(event, Tick) and self._roll.time_field:
            self._watermark.hear(event, time.time(), float)
        elif isinstance(event, bytes | Records) and self._writing.format == "bytes":
            lines = whole_lines(ctx.state, expect_bytes(ctx, event))
            self._policy.add_lines(self._buckets.key_at(now), lines)
        elif isinstance(event, Records):
            await self._take_records(event, now)
        else:
            refuse_bytes(ctx, event)

    async def _take_records(self, batch: Records, now: int) -> None:
        ctx = self._ctx
        problems: Problems = {}
        ctx.look_for([*self._buckets.fields, *(self._writing.columns or ())], batch)
        groups, times = self._buckets.assign(batch, now, problems)
        await ctx.reject_all(batch.rejects(problems))
        for key, group in groups:
            await ctx.reject_all(self._policy.add_records(key, group))
        ctx.count_guarded(self._policy.guarded)
        self._policy.guarded = 0
        self._watermark.advance(ctx.lineage, times, time.time())
        if self._policy.is_crowded and not ctx.state.get("crowded"):
            ctx.state["crowded"] = True
            ctx.warn(
                f"it has had over {MAX_OPEN:,} files to fill at once, so some are small; "
                "put fields with fewer values in its path"
            )

    async def _make_durable(self) -> None:
        await self._disk.call_with_room(self._pending.sync)

    async def _commit(self, saved: dict[str, Any]) -> None:
        await self._publish(saved["done"].values())

    async def _publish(self, parts: Iterable[PartFile]) -> None:
        state, publisher = self._ctx.state, self._publisher
        async with self._publishing:
            if not (due := [part for part in parts if part["id"] in state["done"]]):
                return
            self._being_published = len(due)
            were_modes_kept = publisher.are_modes_kept
            for part in due:
                await self._publishing_disk.call_with_room(
                    publisher.publish, part, self._ctx.access
                )
            if were_modes_kept and not publisher.are_modes_kept:
                self._ctx.warn(MODE_NOT_KEPT.format(f"{self._ctx.worker}:{self._folder}"))
            await self._publishing_disk.call(publisher.sync_folders)
            for part in due:
                del state["done"][part["id"]]
            state["next_seq"] = max(state["next_seq"], publisher.next_seq)

"""The part of a running task's context that is about records: bad ones, late ones, and ticks."""

import asyncio
import time
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from streamgrid.api import Batch
from streamgrid.api.record_context import Event
from streamgrid.errors import BadRecordError, StreamgridError, TaskError
from streamgrid.protocol import value_codec
from streamgrid.records import rejects
from streamgrid.records.batch import JsonLines, Problems, Records, Reject
from streamgrid.records.expressions.field_names import has_values
from streamgrid.records.windowing.watermarks import (
    TICK_EVERY,
    Expected,
    Live,
    SourceEvent,
    Switch,
    Tick,
)
from streamgrid.runner.context import batch_framing
from streamgrid.runner.context.task_context import RunningContext

T = TypeVar("T")

LIVE_AFTER = 5.0
"""A source that shows no sign of an end is taken to be live once it has sent for this long."""


class RunningRecordContext(RunningContext):
    _latest_source = ""
    _latest: tuple[Sequence[Any], Sequence[int]] = (), ()
    _expected: dict[str, bool] | None = None
    _partition: str | None = None
    _said_live: Live | None = None
    _will_end = False

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        ticker = None if self._channels.inputs else asyncio.create_task(self._tick_while_free())
        try:
            result = await super().run(coroutine)
        finally:
            if ticker:
                ticker.cancel()
        if not self._said_live:  # or it may have been ended at any record, and must deliver
            self._refuse_keyless()
        return result

    def reject(self, record: Any, reason: str) -> Coroutine[Any, Any, None]:
        return self._pacer.calls.watch(self._reject(record, reason))

    async def emit_to(self, batch: Records, outputs: Sequence[str]) -> None:
        await self._emit(batch, outputs)

    async def reject_all(self, bad: Sequence[Reject]) -> None:
        if not bad:
            return
        if self._wiring.only_late or not self._wiring.rejects:
            raise BadRecordError(rejects.describe(bad[0]))
        await self._keep(bad)
        self._count(rejected=self._other_counts.rejected + len(bad))

    def end_file(self) -> None:
        self._router.send(self._router.pack_break(), self.lineage)

    def unsendable(self, batch: Records) -> Problems:
        problems: Problems = {}
        for row in range(len(batch)):
            try:
                batch_framing.pack(batch[row : row + 1])
            except StreamgridError as error:
                problems[row] = str(error)
        return problems

    def pack(self, records: list[Any]) -> bytes:
        return value_codec.encode_quickly(records)

    def unpack(self, data: bytes) -> list[Any]:
        records: list[Any] = value_codec.decode(data)
        return records

    def top_up(self, latest: Records, size: float) -> Records:
        while True:
            latest = self._inputs.top_up(latest, self.lineage, size)
            if (notice := self._inputs.take_notice()) is None:
                return latest
            if isinstance(notice, Live):
                self._say_live(notice)
            else:
                self.restrict(notice)

    @property
    def is_halting(self) -> bool:
        barriers = self._machine.barriers
        return barriers.pending and barriers.round.halt

    def tick(self, tick: Tick) -> None:
        self._router.tick(tick)

    def never_ends(self) -> None:
        super().never_ends()
        self._say_live(Live())

    def progress(self, done: int, total: int) -> None:
        super().progress(done, total)
        self._will_end = True

    def expect_partitions(self, behind: Iterable[str], caught_up: Iterable[str] = ()) -> None:
        self._check_is_source("expect_partitions")
        if isinstance(behind, str) or isinstance(caught_up, str):
            raise TaskError("ctx.expect_partitions() takes lists of names; put the name in a list")
        self._will_end = True  # unless it says that it never does
        if not self._wiring.ticks:
            return
        expected = {_name(each): False for each in caught_up} | {
            _name(each): True for each in behind
        }
        before, self._expected = self._expected, expected
        if before is None:
            self._say(Expected(expected))
        elif expected != before:
            changed = dict(expected.items() - before.items())
            self._say(Expected(changed, [*before.keys() - expected.keys()]))

    def switch_partition(self, name: str) -> None:
        self._check_is_source("switch_partition")
        if self._wiring.ticks and name != self._partition:
            self._partition = name
            self._say(Switch(_name(name)))

    async def keep_late(self, late: Sequence[Reject], lateness: float) -> None:
        if not self._wiring.rejects:
            place_and_record = rejects.describe(late[0]).rpartition("\n")[0]
            raise BadRecordError(
                f"{place_and_record}\n"
                "to set late records aside and go on, give this task rejects: /PATH and a worker"
            )
        await self._keep(late)
        counts = self._other_counts
        self._count(late=counts.late + len(late), lateness=max(counts.lateness, lateness))

    def count_guarded(self, cells: int) -> None:
        self._count(guarded=self._other_counts.guarded + cells)

    def look_for(self, fields: Sequence[str], batch: Records) -> None:
        unseen = self._other_counts.unseen
        if batch and (sought := [name for name in fields if unseen is None or name in unseen]):
            columns = zip(sought, batch.columns(sought), strict=True)
            absent = (name for name, column in columns if not has_values(column))
            self._count(unseen=tuple(dict.fromkeys(absent)))

    async def _reject(self, record: Any, reason: str) -> None:
        line = next((n for each, n in zip(*self._latest, strict=False) if each is record), None)
        await self.reject_all(
            [Reject(str(reason), record, self._latest_source if line else "", line)]
        )

    async def _keep(self, records: Sequence[Reject]) -> None:
        self._check_may_send()
        await self._send(self._router.pack_rejects(JsonLines([*map(rejects.as_line, records)])))

    async def _emit(self, batch: Batch | Records, outputs: Sequence[str] = ()) -> None:
        if self._router.joins and self._other_counts.keyless != ():
            self._look_for_keys(batch_framing.accept(batch))
        await super()._emit(batch, outputs)

    def _look_for_keys(self, batch: bytes | Records) -> None:
        if isinstance(batch, Records) and batch:
            keyless = self._other_counts.keyless or self._router.joins
            self._count(keyless=tuple(name for name in keyless if not _has_field(batch, name)))

    def _refuse_keyless(self) -> None:
        """Records without a join's key all go to one instance, and miss those they should meet."""
        keyless = self._other_counts.keyless or ()
        joins = self._router.joins
        if name := next((each for each in keyless if each in joins), None):
            raise TaskError(
                f'"{self._wiring.group or self.name}" has no field "{name}", which is the key of '
                f'"{joins[name]}"; give it that field with a map task, or change the key'
            )

    async def _next_event(self) -> Event:
        event = await super()._next_event()
        match event:
            case Tick(source_event=Live() as live) if not self._wiring.ticks:
                self._say_live(live)
        return event

    def _check_is_source(self, call: str) -> None:
        if self._channels.inputs:
            raise TaskError(f"it calls ctx.{call}(), which is for a task that has no inputs")

    def _say_live(self, live: Live) -> None:
        if self._said_live not in (live, Live()):
            self._said_live = live
            self._say(live)

    def _say(self, source_event: SourceEvent) -> None:
        self.tick(Tick(0, 0.0, source_event=source_event))

    def _as_given(self, batch: bytes | Records) -> Any:
        given = super()._as_given(batch)
        if isinstance(batch, Records) and batch.lines:
            self._latest_source, self._latest = batch.source, (given.copy(), batch.lines)
        return given

    async def _tick_while_free(self) -> None:
        """Time in which a source is held up, or is moving, is not time in which it is idle."""
        sent_for = 0.0
        while self._wiring.ticks or not (self._said_live or self._will_end):
            await asyncio.sleep(TICK_EVERY)
            if self._machine.held or self._returned:
                continue
            sent_for += TICK_EVERY if self._bytes_out else 0.0
            if sent_for >= LIVE_AFTER and not self._will_end:
                self._say_live(Live(is_guess=True))
            if self._wiring.ticks and not (self._pacer.emits or self._pacer.is_overdrawn):
                self.tick(Tick(0, TICK_EVERY, time.time()))


def _has_field(batch: Records, name: str) -> bool:
    return has_values(*batch.columns([name])) or any(name in each for each in batch.decoded())


def _name(partition: object) -> str:
    """The name of a file need not be UTF-8."""
    return str(partition).encode(errors="backslashreplace").decode()

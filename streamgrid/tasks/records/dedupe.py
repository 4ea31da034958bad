"""`dedupe`. Its tables, and these keys of its state, are a stored format.

seen        a table of each key, with the times of its records that were passed on
expiry      a table of each pair of such a time and its key, if there is `within`
watermark   how far the records' own time has come
clock       without `time_field`, the latest time of arrival
warned      a record has come too late to be checked, and the job has been told
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError, listing
from streamgrid.records.batch import Column, Problems, Records
from streamgrid.records.expressions import field_names
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.partitioning import fields_of, keys_of
from streamgrid.records.timestamps import SECOND, Timestamps, microseconds
from streamgrid.records.windowing.watermarks import (
    Tick,
    Watermark,
    lateness_option,
    merge_watermarks,
)
from streamgrid.tasks.input_checks import blaming, gather, keep_fixed, refuse_bytes
from streamgrid.units import Duration

SEEN, EXPIRY = "seen", "expiry"


@dataclass(frozen=True)
class _Options:
    """Raises OptionError."""

    by: Sequence[str]
    within: float | None
    time_field: str | None
    time_format: str | None
    timezone: str
    lateness: float | None
    idle_timeout: float | None

    def __post_init__(self) -> None:
        if not self.by:
            raise OptionError("by", "name at least one field")
        if objection := field_names.objection(self.by):
            raise OptionError("by", objection)
        if self.within is not None and self.within < 0.001:
            raise OptionError("within", "it must be 1ms or more")
        if self.time_field and not self.within:
            raise OptionError("time_field", "it is what within goes by; set within too")
        for name in () if self.time_field else ("time_format", "lateness", "idle_timeout"):
            if getattr(self, name) is not None:
                raise OptionError(name, "it is for event time; set time_field too")
        with blaming("timezone"):
            Timestamps(None, self.timezone)
        with blaming("time_format"):
            Timestamps(self.time_format)


class _Memory:
    """The records that were passed on. Without `within`, no time counts and none is forgotten."""

    def __init__(self, ctx: RecordContext, within: float | None) -> None:
        self._seen, self._expiry = ctx.table(SEEN, Table), ctx.table(EXPIRY, TimedTable)
        self._within = within and microseconds(within)

    def admit(self, key: Any, at: int, watermark: float) -> bool:
        """What has expired by `watermark` is ignored, so it does not matter when that is done."""
        earlier = self._seen.rows.get(key)
        if not (within := self._within):
            if earlier is None:
                self._store(key, ())
            return earlier is None
        for each in earlier or ():
            if abs(at - each) < within and each + within > watermark:
                return False
        if at not in (earlier or ()):
            self._store(key, (*(earlier or ()), at))
            self._expiry.before_write([(at, key)])
            self._expiry.rows[at, key] = None
        return True

    def forget(self, watermark: float) -> None:
        while self._within and self._expiry.rows:
            if (at := self._expiry.earliest) + self._within > watermark:
                return
            for _, key in list(self._expiry.by_time[at]):
                self._expiry.remove((at, key))
                if left := tuple(each for each in self._seen.rows[key] if each != at):
                    self._store(key, left)
                else:
                    self._seen.remove(key)

    def _store(self, key: Any, times: tuple[int, ...]) -> None:
        self._seen.before_write((key,))
        self._seen.rows[key] = times


class _Arrival:
    def __init__(self, ctx: RecordContext) -> None:
        self._state = ctx.state

    @property
    def reached(self) -> float:
        return float(self._state.get("clock", 0))

    def hear(self, tick: Tick) -> None:
        pass

    def read(self, batch: Records, problems: Problems) -> Column:
        """The time never goes back, whatever the clock of the worker that the task has moved to."""
        self._state["clock"] = max(self._state.get("clock", 0), microseconds(time.time()))
        return [self._state["clock"]] * len(batch)

    def advance(self, times: Column) -> Column:
        return times


class _EventTime:
    def __init__(self, ctx: RecordContext, field: str, options: _Options) -> None:
        self._ctx, self._field = ctx, field
        self._timestamps = Timestamps(options.time_format, options.timezone)
        allowed = options.within if options.lateness is None else options.lateness
        saved = ctx.state.setdefault("watermark", {})
        self._watermark = Watermark(
            ctx.job, ctx.lineages or 1, microseconds(allowed or 0), options.idle_timeout, saved
        )

    @property
    def reached(self) -> float:
        return self._watermark.time

    def hear(self, tick: Tick) -> None:
        """When every source is idle or has ended, all is kept for what may come after."""
        self._watermark.hear(tick, time.time(), lambda: -math.inf)

    def read(self, batch: Records, problems: Problems) -> Column:
        times: Column = []
        for row, value in enumerate(batch.columns([self._field])[0]):
            try:
                times.append(self._timestamps(value))
            except ValueError as error:
                times.append(None)
                problems.setdefault(row, f'its time, in "{self._field}", cannot be read: {error}')
        return times

    def advance(self, times: Column) -> Column:
        ctx, watermark = self._ctx, self._watermark
        marks = watermark.advance(ctx.lineage, times, time.time())
        lag = max((mark - at for mark, at in zip(marks, times, strict=True)), default=0)
        if 0 < lag < math.inf and "warned" not in ctx.state:
            ctx.state["warned"] = True
            ctx.warn(
                "a record came so late that what it may repeat was forgotten; such records are "
                f"passed on, and {lateness_option((lag + watermark.lateness) / SECOND)} would "
                "have covered this one"
            )
        return marks


def _record_key(options: Mapping[str, Any], fields: Sequence[str]) -> Callable[[str, Any], Any]:
    def of_entry(table: str, key: Any) -> Any:
        values = fields_of(key[1] if table == EXPIRY else key, options["by"])
        return values[fields[0]] if len(fields) == 1 else tuple(values[name] for name in fields)

    return of_entry


def _hints(options: Mapping[str, Any]) -> PlanHints:
    by, field = tuple(gather(_Options, options).by), options["time_field"]
    fields = (*by, field) if field else by
    return PlanHints("records", "records", True, fields, groups_by=by, event_time=bool(field))


@with_hints(_hints, Traits(record_key=_record_key))
@task(role="transform")
async def dedupe(
    ctx: RecordContext,
    by: Names,
    within: Duration | None = None,
    time_field: str | None = None,
    time_format: str | None = None,
    timezone: str = "UTC",
    lateness: Duration | None = None,
    idle_timeout: Duration | None = None,
) -> None:
    """Passes on the first record with each key, and drops those that repeat it."""
    options = _Options(by, within, time_field, time_format, timezone, lateness, idle_timeout)
    _take_over(ctx)
    keep_fixed(ctx, by=by, time_field=time_field, within="a limit" if within else "no limit")
    memory = _Memory(ctx, within)
    clock = _EventTime(ctx, time_field, options) if time_field else _Arrival(ctx)
    async for event in ctx.events:
        refuse_bytes(ctx, event)
        if isinstance(event, Tick):
            clock.hear(event)
        elif isinstance(event, Records):
            ctx.look_for(by, event)
            problems = _keyless(event, by)
            times = [
                at for row, at in enumerate(clock.read(event, problems)) if row not in problems
            ]
            await ctx.reject_all(event.rejects(problems))
            batch = event.without(problems)
            verdicts = [*map(memory.admit, keys_of(batch, by).values, times, clock.advance(times))]
            memory.forget(clock.reached)
            await ctx.emit(batch.select(verdicts))


def _keyless(batch: Records, by: Sequence[str]) -> Problems:
    """Records without a key would all be taken for repeats of the first."""
    (keys, unfit), none = keys_of(batch, by), None if len(by) == 1 else (None,) * len(by)
    missing = f"it has no {listing(by)}, so it cannot be told from other records"
    return {row: missing for row, key in enumerate(keys) if key == none} | {
        row: f"a list or a record cannot be a key: {keys[row]!r:.80}" for row in unfit
    }


def _take_over(ctx: RecordContext) -> None:
    """Merges the states of the instances that the task had before it was rescaled."""
    inherited, ctx.inherited = ctx.inherited, None
    if not inherited:
        return
    for state in inherited.states:
        ctx.state.update(state, clock=max(ctx.state.get("clock", 0), state.get("clock", 0)))
    if any(marks := [state.get("watermark", {}) for state in inherited.states]):
        # No window can be opened twice here, so the later watermarks need not stay as floors.
        ctx.state["watermark"] = merge_watermarks(marks, ())

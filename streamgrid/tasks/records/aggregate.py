"""`aggregate`, its `window` option, and the combiner that the loader puts before its instances."""

import asyncio
import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import Annotated, Any, ClassVar

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError, TaskError
from streamgrid.records.batch import Column, PartialAggregates, Problems, Records, Values
from streamgrid.records.expressions import field_names
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.partitioning import fields_of, keys_of
from streamgrid.records.timestamps import SECOND, Timestamps, as_text, microseconds, zone_named
from streamgrid.records.windowing.accumulators import Accumulator, Accumulators
from streamgrid.records.windowing.calendars import Calendar, needs_calendar, offset_for
from streamgrid.records.windowing.watermarks import SKEW, Tick, Watermark, lateness_option
from streamgrid.records.windowing.windows import Arrivals, ByCalendar, Sessions, Sliding, Windows
from streamgrid.tasks.input_checks import blaming, keep_fixed, record_batches, refuse_bytes
from streamgrid.tasks.records import aggregate_state
from streamgrid.tasks.records.aggregate_state import ENDS, GROUPS, SESSIONS
from streamgrid.units import Duration, Parsed, parse_duration

MAX_OVERLAP = 1000
_LONGEST = 100 * 366 * 86400
_MONTH = 366 * 86400 / 12
_MONTHS = re.compile(r"\s*(\d{1,9})\s*(?:(mo|months?)|y|years?)\s*")

_BOUNDS = ("window_start", "window_end")
_ROWS_AT_ONCE = 1000
_LOOKALIKES = {"years": (1800, 2200), "a spreadsheet's days": (30_000, 60_000)}
"""Numbers in these ranges are more likely years or days than seconds since 1970."""

MAX_GROUPS = 20_000


def _parse_length(value: object) -> float | str:
    if isinstance(value, str) and (found := _MONTHS.fullmatch(value)):
        return f"{int(found[1]) * (1 if found[2] else 12)}mo"
    try:
        return parse_duration(value)
    except ValueError as error:
        raise ValueError(f"{error}, or whole months or years such as 3mo or 1y") from None


Length = Annotated[float | str, Parsed("duration", _parse_length)]
"""Seconds, or months as in "3mo"."""


@dataclass(frozen=True)
class Window:
    __pydantic_config__: ClassVar = {"extra": "forbid"}

    size: Length | None = None
    slide: Length | None = None
    gap: Duration | None = None
    time_field: str | None = None
    time_format: str | None = None
    timezone: str = "UTC"
    lateness: Duration | None = None
    idle_timeout: Duration | None = None

    def check(self) -> None:
        """Raises OptionError."""
        for name in ("size", "slide", "gap", "idle_timeout"):
            length = getattr(self, name)
            if length is not None and not 0.001 <= _seconds(length) <= _LONGEST:
                raise OptionError(f"window.{name}", "it must be from 1ms to a hundred years")
        if bool(self.size) == bool(self.gap) or (self.gap and self.slide):
            raise OptionError("window", "give size, size and slide, or gap for sessions")
        if self.size and self.slide:
            _check_slide(self.size, self.slide)
        for name in () if self.time_field else ("time_format", "lateness", "idle_timeout"):
            if getattr(self, name):
                raise OptionError(f"window.{name}", "it is for event time; set time_field too")
        with blaming("window.timezone"):
            Timestamps(None, self.timezone)
        with blaming("window.time_format"):
            Timestamps(self.time_format)

    @property
    def essence(self) -> dict[str, Any]:
        """The options that saved windows depend on."""
        names = ("size", "slide", "gap", "time_field")
        return {name: value for name in names if (value := getattr(self, name))}

    def open(self, ctx: RecordContext, accumulators: Accumulators) -> Windows:
        """Saved windows go on in the zone that they were cut in, which is UTC if none is named."""
        saved = ctx.state.setdefault("windows", {})
        if self.gap:
            tables = ctx.table(SESSIONS, Table), ctx.table(ENDS, TimedTable)
            return Sessions(microseconds(self.gap), accumulators, saved, *tables)
        assert self.size
        zone = zone_named(saved.setdefault("timezone", "UTC" if ctx.resumed else self.timezone))
        size, slide = _count(self.size), _count(self.slide or self.size)
        in_months = isinstance(self.size, str)
        if in_months or needs_calendar(slide, zone):
            return ByCalendar(Calendar(zone, size, slide, in_months=in_months), accumulators)
        return Sliding(size, slide, offset_for(slide, zone), accumulators)


def _check_slide(size: float | str, slide: float | str) -> None:
    if isinstance(size, str) != isinstance(slide, str):
        raise OptionError(
            "window.slide", "months differ in length; give both in months, or neither"
        )
    if not _seconds(size) / MAX_OVERLAP <= _seconds(slide) <= _seconds(size):
        raise OptionError("window.slide", f"it must be from 1/{MAX_OVERLAP} of size up to size")


def _count(length: float | str) -> int:
    """The length in months, or else in microseconds."""
    return int(length.removesuffix("mo")) if isinstance(length, str) else microseconds(length)


def _seconds(length: float | str) -> float:
    return _count(length) * _MONTH if isinstance(length, str) else length


def _hints(options: Mapping[str, Any]) -> PlanHints:
    by, values, window = tuple(options["by"] or ()), options["values"], options["window"]
    _check(by, values, window)
    timed = (window.time_field,) if window and window.time_field else ()
    accumulators = Accumulators(values, {})
    fields = (*by, *accumulators.fields, *timed)
    combiner = "aggregate.combine" if accumulators.are_additive and not window else None
    return PlanHints(
        "records",
        "records",
        fields=fields,
        groups_by=by,
        event_time=bool(timed),
        keeps_late=bool(timed),
        begins_lineage=True,
        combiner=combiner,
    )


@with_hints(_hints, Traits(record_key=aggregate_state.record_key))
@task(role="transform")
async def aggregate(
    ctx: RecordContext,
    values: dict[str, str],
    by: Names | None = None,
    window: Window | None = None,
) -> None:
    """Counts, sums and averages for each group: over the whole input, or in windows of time."""
    _check(by := by or [], values, window)
    earlier = aggregate_state.earlier_states(ctx)
    keep_fixed(ctx, by=by, values=values, window=window and window.essence)
    table = ctx.table(GROUPS, TimedTable if window and window.size else Table)
    groups = _Groups(ctx, by, Accumulators(values, ctx.state.setdefault("tallies", {}), table))
    windows = window.open(ctx, groups.accumulators) if window else None
    options = {"values": values, "by": by, "window": window}
    while earlier:
        aggregate_state.take_over(ctx, earlier.pop(0), options, groups.accumulators, windows)
    if window and windows:
        await _in_windows(ctx, groups, windows, window)
    else:
        await _over_all(ctx, groups)
    await ctx.emit(Values([], header=_header(by, values, window)))


@task(role="transform")
async def combine(
    ctx: RecordContext, values: dict[str, str], by: Names, window: None = None
) -> None:
    """Sums records ahead of the exchange, where that is exact, and passes on any other batch."""
    keep_fixed(ctx, by=by, values=values)
    accumulators = Accumulators(values, ctx.state.setdefault("tallies", {}))
    fields = [*by, *accumulators.fields]

    async def flush() -> None:
        sums = [[fields_of(key, by), accumulators.take_parts(key)] for key in [*accumulators.rows]]
        await ctx.emit(PartialAggregates(sums))

    async for batch in record_batches(ctx):
        batch.columns(fields)  # all in one pass
        ctx.look_for(fields, batch)
        keys, unfit = keys_of(batch, by)
        if not (unfit or field_names.objection(by, batch)) and (
            columns := accumulators.read_whole(batch)
        ):
            accumulators.add(keys, columns)
        else:
            await ctx.emit(batch)
        if len(accumulators.rows) > MAX_GROUPS:
            await flush()
    await flush()


class _Groups:
    """Reads batches into columns, and sends finished groups as rows."""

    def __init__(self, ctx: RecordContext, by: Sequence[str], accumulators: Accumulators) -> None:
        self.by, self.accumulators = by, accumulators
        self._ctx = ctx
        self.fields = [*by, *accumulators.fields]

    async def read(self, batch: Records, problems: Problems, *extra: Column) -> list[Column]:
        """The keys, the `extra` columns and the values, without the records that are bad."""
        batch.columns(self.fields)  # all in one pass
        self._ctx.look_for(self.fields, batch)
        if objection := field_names.objection(self.by, batch):
            raise TaskError(f"by: {objection}")
        keys, unfit = keys_of(batch, self.by)
        for row in unfit:
            problems.setdefault(row, f"a list or a record cannot name a group: {keys[row]!r:.80}")
        columns = [keys, *extra, *self.accumulators.read(batch, problems)]
        if not problems:
            return columns
        await self._ctx.reject_all(batch.rejects(problems))
        good = [row not in problems for row in range(len(batch))]
        return [list(compress(column, good)) for column in columns]

    async def close(self, windows: Windows, watermark: float) -> None:
        await self.send(
            {name: as_text(at, windows.zone) for name, at in zip(_BOUNDS, bounds, strict=True)}
            | fields_of(key, self.by)
            | values
            for key, *bounds, values in windows.close(watermark)
        )

    async def send(self, rows: Iterator[dict[str, Any]]) -> None:
        """Taking a row must remove it from the state."""
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            self._ctx.lineage = 0
            await self._ctx.emit(some)
            await self._ctx.safe_point()


async def _over_all(ctx: RecordContext, groups: _Groups) -> None:
    accumulators = groups.accumulators
    if not (groups.by or ctx.resumed):
        accumulators.begin(())  # as in SQL, an empty input has a count too
    async for batch in record_batches(ctx):
        if isinstance(batch, PartialAggregates):
            for key, (_, parts) in zip(keys_of(batch, groups.by).values, batch.items, strict=True):
                accumulators.absorb(key, parts)
        else:
            keys, *values = await groups.read(batch, {})
            accumulators.add(keys, values)
    await groups.send(
        fields_of(key, groups.by) | accumulators.pop(key) for key in list(accumulators.rows)
    )


async def _in_windows(
    ctx: RecordContext, groups: _Groups, windows: Windows, window: Window
) -> None:
    if (zone := ctx.state["windows"].get("timezone", window.timezone)) != window.timezone:
        _warn_once(
            ctx,
            "timezone",
            f"its saved windows were cut in {zone}, so the rest are too; "
            f"start the job afresh to have them in {window.timezone}",
        )
    if window.time_field:
        await _ByEventTime(ctx, groups, windows, window).run()
    else:
        await _by_arrival(ctx, groups, windows)
    await groups.close(windows, math.inf)


class _ByEventTime:
    """Puts records in windows by a field of their own, and closes those by the watermark."""

    def __init__(
        self, ctx: RecordContext, groups: _Groups, windows: Windows, window: Window
    ) -> None:
        assert window.time_field
        self._ctx, self._groups, self._windows = ctx, groups, windows
        self._field, self._has_format = window.time_field, bool(window.time_format)
        self._timestamps = Timestamps(window.time_format, window.timezone)
        allowed = None if window.lateness is None else microseconds(window.lateness)
        saved = ctx.state.setdefault("watermark", {})
        self._watermark = Watermark(ctx.job, ctx.lineages or 1, allowed, window.idle_timeout, saved)

    async def run(self) -> None:
        await self._groups.close(self._windows, self._watermark.time)
        async for event in self._ctx.events:
            refuse_bytes(self._ctx, event)
            if isinstance(event, Records):
                await self._take(event)
            elif isinstance(event, Tick):
                self._hear(event)
            await self._groups.close(self._windows, self._watermark.time)

    async def _take(self, batch: Records) -> None:
        problems: Problems = {}
        raw_times, *_ = batch.columns([self._field, *self._groups.fields])  # all in one pass
        moments = _times(raw_times, self._field, self._timestamps, problems)
        keys, times, *values = await self._groups.read(batch, problems, moments)
        if times and "doubted" not in self._ctx.state:
            self._doubt(times)
        watermarks = self._watermark.advance(self._ctx.lineage, times, time.time())
        watermarks = self._watermark.floored(watermarks, lambda: batch.without(problems))
        arrivals = Arrivals(keys, times, watermarks, values)
        if late := self._windows.add(arrivals):
            await self._keep(batch.without(problems), late, arrivals)
        if (stray := self._watermark.stray) is not None:
            _warn_once(
                self._ctx,
                "ahead",
                f'a record has {as_text(stray)} in "{self._field}", which is ahead of the '
                "clock; such records are counted, but close no window before its time. If they "
                "should not be ahead, check timezone, time_format and the clocks",
            )
        if repeated := self._timestamps.repeated:
            _warn_once(
                self._ctx,
                f"repeated {repeated.date()}",
                f'a record has {repeated} in "{self._field}", which came twice as the clocks went '
                "back; such times are all taken for the first, so windows near them may be wrong. "
                "To tell them apart, write times with their offset, or in UTC",
            )

    def _doubt(self, first_times: Column) -> None:
        self._ctx.state["doubted"] = True
        for kind, (low, high) in () if self._has_format else _LOOKALIKES.items():
            if low * SECOND <= min(first_times) and max(first_times) <= high * SECOND:
                self._ctx.warn(
                    f'"{self._field}" looks like {kind}, but is read as seconds since 1970; '
                    'set time_format, as in "%Y" or s, or turn it into a time with map'
                )

    async def _keep(self, batch: Records, late: set[int], arrivals: Arrivals) -> None:
        marks, times, allowed = arrivals.watermarks, arrivals.times, self._watermark.lateness_at
        lags = {row: (marks[row] + allowed(marks[row]) - times[row]) / SECOND for row in late}
        reasons = {
            row: f"it came late; {lateness_option(lag)} would have held it"
            for row, lag in lags.items()
        }
        await self._ctx.keep_late(batch.rejects(reasons), max(lags.values()))

    def _hear(self, tick: Tick) -> None:
        watermark = self._watermark
        watermark.hear(tick, time.time(), lambda: self._windows.last_end(_clock() + SKEW))
        if not tick.source_event and watermark.speaks_for_all(tick.lineage):
            self._ctx.tick(tick._replace(lineage=0))


async def _by_arrival(ctx: RecordContext, groups: _Groups, windows: Windows) -> None:
    def now() -> int:
        """The time never goes back, whatever the clock of the worker that the task has moved to."""
        moment: int = max(ctx.state.get("clock", 0), _clock())
        ctx.state["clock"] = moment
        return moment

    while True:
        await groups.close(windows, now())
        left = (windows.first_end - now()) / SECOND
        try:
            async with asyncio.timeout(left if math.isfinite(left) else None):
                event = await anext(ctx.events)
        except TimeoutError:
            continue
        except StopAsyncIteration:
            return
        refuse_bytes(ctx, event)
        if isinstance(event, Records):
            keys, *values = await groups.read(event, {})
            times = [now()] * len(keys)
            windows.add(Arrivals(keys, times, times, values))


def _times(raw_times: Column, field: str, timestamps: Timestamps, problems: Problems) -> Column:
    times = []
    for row, value in enumerate(raw_times):
        try:
            times.append(timestamps(value))
        except ValueError as error:
            times.append(0)
            problems[row] = f'its time, in "{field}", cannot be read: {error}'
    return times


def _clock() -> int:
    return microseconds(time.time())


def _warn_once(ctx: RecordContext, subject: str, message: str) -> None:
    if subject not in (warned := ctx.state.setdefault("warned", set())):
        warned.add(subject)
        ctx.warn(message)


def _header(by: Iterable[str], values: Iterable[str], window: Window | None) -> list[str]:
    return [*(_BOUNDS if window else ()), *by, *values]


def _check(by: Sequence[str], values: Mapping[str, str], window: Window | None) -> None:
    if not values:
        raise OptionError("values", "name at least one, as in {n: count()}")
    if objection := field_names.objection(by):
        raise OptionError("by", objection)
    for name in (header := _header(by, values, window)):
        if header.count(name) > 1:
            option = "values" if name in values else "by"
            raise OptionError(option, f'the output would have two fields called "{name}"')
    for name, text in values.items():
        with blaming(f"values.{name}"):
            Accumulator(text, {})
    if window:
        window.check()

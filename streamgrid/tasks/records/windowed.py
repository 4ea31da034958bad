"""Takes a task's input into windows, and closes them by the watermark or by the clock."""

import asyncio
import math
import time
from typing import Protocol

from streamgrid.api.record_context import RecordContext
from streamgrid.records.batch import Column, Problems, Records
from streamgrid.records.timestamps import SECOND, Timestamps, as_text, microseconds
from streamgrid.records.windowing.watermarks import SKEW, Tick, Watermark, lateness_option
from streamgrid.records.windowing.windows import Arrivals, Windows
from streamgrid.tasks.input_checks import refuse_bytes
from streamgrid.tasks.records.window_option import Window

_LOOKALIKES = {"years": (1800, 2200), "a spreadsheet's days": (30_000, 60_000)}
"""Numbers in these ranges are more likely years or days than seconds since 1970."""


class Windowed(Protocol):
    """What a task does with the records of its windows."""

    fields: list[str]
    """The fields that `read` will ask a batch for."""

    async def read(self, batch: Records, problems: Problems, *extra: Column) -> list[Column]:
        """The keys, the `extra` columns and the values, without the records that are bad."""

    async def close(self, windows: Windows, watermark: float) -> None:
        """Sends the rows of the windows that end by `watermark`."""


async def in_windows(ctx: RecordContext, task: Windowed, windows: Windows, window: Window) -> None:
    if (zone := ctx.state["windows"].get("timezone", window.timezone)) != window.timezone:
        warn_once(
            ctx,
            "timezone",
            f"its saved windows were cut in {zone}, so the rest are too; "
            f"start the job afresh to have them in {window.timezone}",
        )
    if window.time_field:
        await _ByEventTime(ctx, task, windows, window).run()
    else:
        await _by_arrival(ctx, task, windows)
    await task.close(windows, math.inf)


class _ByEventTime:
    """Puts records in windows by a field of their own, and closes those by the watermark."""

    def __init__(
        self, ctx: RecordContext, task: Windowed, windows: Windows, window: Window
    ) -> None:
        assert window.time_field
        self._ctx, self._task, self._windows = ctx, task, windows
        self._field, self._has_format = window.time_field, bool(window.time_format)
        self._timestamps = Timestamps(window.time_format, window.timezone)
        allowed = None if window.lateness is None else microseconds(window.lateness)
        saved = ctx.state.setdefault("watermark", {})
        self._watermark = Watermark(ctx.job, ctx.lineages or 1, allowed, window.idle_timeout, saved)

    async def run(self) -> None:
        await self._task.close(self._windows, self._watermark.time)
        async for event in self._ctx.events:
            refuse_bytes(self._ctx, event)
            if isinstance(event, Records):
                await self._take(event)
            elif isinstance(event, Tick):
                self._hear(event)
            await self._task.close(self._windows, self._watermark.time)

    async def _take(self, batch: Records) -> None:
        problems: Problems = {}
        raw_times, *_ = batch.columns([self._field, *self._task.fields])  # all in one pass
        moments = _times(raw_times, self._field, self._timestamps, problems)
        keys, times, *values = await self._task.read(batch, problems, moments)
        if times and "doubted" not in self._ctx.state:
            self._doubt(times)
        watermarks = self._watermark.advance(self._ctx.lineage, times, time.time())
        watermarks = self._watermark.floored(watermarks, lambda: batch.without(problems))
        arrivals = Arrivals(keys, times, watermarks, values)
        if late := self._windows.add(arrivals):
            await self._keep(batch.without(problems), late, arrivals)
        if (stray := self._watermark.stray) is not None:
            warn_once(
                self._ctx,
                "ahead",
                f'a record has {as_text(stray)} in "{self._field}", which is ahead of the '
                "clock; such records are counted, but close no window before its time. If they "
                "should not be ahead, check timezone, time_format and the clocks",
            )
        if repeated := self._timestamps.repeated:
            warn_once(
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


async def _by_arrival(ctx: RecordContext, task: Windowed, windows: Windows) -> None:
    def now() -> int:
        """The time never goes back, whatever the clock of the worker that the task has moved to."""
        moment: int = max(ctx.state.get("clock", 0), _clock())
        ctx.state["clock"] = moment
        return moment

    while True:
        await task.close(windows, now())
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
            keys, *values = await task.read(event, {})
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


def warn_once(ctx: RecordContext, subject: str, message: str) -> None:
    if subject not in (warned := ctx.state.setdefault("warned", set())):
        warned.add(subject)
        ctx.warn(message)

"""The `window` option of `aggregate` and `sql`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.timestamps import Timestamps, microseconds, zone_named
from streamgrid.records.windowing.calendars import Calendar, needs_calendar, offset_for
from streamgrid.records.windowing.windows import ByCalendar, Groups, Sessions, Sliding, Windows
from streamgrid.tasks.input_checks import blaming
from streamgrid.units import Duration, Parsed, parse_duration

BOUNDS = ("window_start", "window_end")
SESSIONS, ENDS = "sessions", "ends"
"""The tables in which session windows are kept."""

MAX_OVERLAP = 1000
_LONGEST = 100 * 366 * 86400
_MONTH = 366 * 86400 / 12
_MONTHS = re.compile(r"\s*(\d{1,9})\s*(?:(mo|months?)|y|years?)\s*")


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

    def open(self, ctx: RecordContext, groups: Groups) -> Windows:
        """Saved windows go on in the zone that they were cut in, which is UTC if none is named."""
        saved = ctx.state.setdefault("windows", {})
        if self.gap:
            tables = ctx.table(SESSIONS, Table), ctx.table(ENDS, TimedTable)
            return Sessions(microseconds(self.gap), groups, saved, *tables)
        assert self.size
        zone = zone_named(saved.setdefault("timezone", "UTC" if ctx.resumed else self.timezone))
        size, slide = _count(self.size), _count(self.slide or self.size)
        in_months = isinstance(self.size, str)
        if in_months or needs_calendar(slide, zone):
            return ByCalendar(Calendar(zone, size, slide, in_months=in_months), groups)
        return Sliding(size, slide, offset_for(slide, zone), groups)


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

"""A job's `--max-rate` and `--max-time`, as people write them."""

import re
import time
from bisect import bisect_left

from msgspec.structs import replace

from streamgrid.errors import ConfigError
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.rate_schedule import DAY, RateSchedule
from streamgrid.units import parse_duration, parse_rate

_LEAST_RATE = 8000
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])")
_BETWEEN_ENTRIES = re.compile(r"(?<![\s,])\s++(?=\S*[:,])")
"""A rate may have a space before its unit."""
_WEEK, _WEEKS_AHEAD = 7 * DAY, 520


def parse_max_rate(value: object) -> RateSchedule:
    """Reads a rate, or a timetable in this machine's zone. Raises ValueError."""
    if not (isinstance(value, str) and (":" in value or "," in value.partition(" ")[2])):
        return RateSchedule(((0, _parse_limit(value)),))
    rates: dict[int, float | None] = {}
    for entry in _BETWEEN_ENTRIES.split(value.strip()):
        when, comma, rate = entry.partition(",")
        if not comma:
            raise ValueError(f"{entry!r} is not a time and a rate, such as 08:00,20Mbit/s")
        if not (match := _TIME_OF_DAY.fullmatch(when)):
            raise ValueError(f"{when!r} is not a time of day from 00:00 to 23:59")
        if (second := 3600 * int(match[1]) + 60 * int(match[2])) in rates:
            raise ValueError(f"the timetable has {when} twice")
        rates[second] = _parse_limit(rate)
    return RateSchedule(tuple(sorted(rates.items())), _utc_offsets(int(time.time())))


def parse_max_time(value: object) -> float:
    """Raises ValueError."""
    if not (seconds := parse_duration(value)):
        raise ValueError("a time limit must be more than 0; leave it out to have none")
    return seconds


def with_limits(
    spec: JobSpec, max_rate: RateSchedule | float | str | None, max_time: float | str | None
) -> JobSpec:
    """Puts the limits that are given in place of the job's own. Raises ConfigError."""
    try:
        if max_rate is not None:
            schedule = max_rate if isinstance(max_rate, RateSchedule) else parse_max_rate(max_rate)
            spec = replace(spec, max_rate=schedule)
        return spec if max_time is None else replace(spec, max_time=parse_max_time(max_time))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def _parse_limit(value: object) -> float | None:
    if isinstance(value, str) and value.strip().lower() == "off":
        return None
    if not (rate := parse_rate(value)):
        raise ValueError(
            "a rate of 0 could mean a pause or no limit; write off for no limit, "
            "or end the job with --max-time and start it again later"
        )
    if rate < _LEAST_RATE:
        raise ValueError(f"{value!r} is below the least rate, which is 8KB/s (64kbit/s)")
    return rate


def _utc_offsets(now: int) -> tuple[tuple[int, int], ...]:
    """Lists this machine's present offset, and each change to it in the next ten years."""

    def offset_at(moment: int) -> int:
        return time.localtime(moment).tm_gmtoff

    offsets = [(now, offset_at(now))]
    for start in range(now, now + _WEEKS_AHEAD * _WEEK, _WEEK):
        if (offset := offset_at(start + _WEEK)) != offsets[-1][1]:
            week = range(start, start + _WEEK)
            into = bisect_left(week, True, key=lambda at: offset_at(at) != offsets[-1][1])
            offsets.append((start + into, offset))
    return tuple(offsets)

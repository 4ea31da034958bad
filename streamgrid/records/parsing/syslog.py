"""Syslog: RFC 5424, and RFC 3164 as it is sent and as rsyslog and journalctl write it."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any

from streamgrid.records.parsing.patterns import QUOTED, Fields
from streamgrid.records.timestamps import Timestamps, as_text

FIELDS = (
    *("time", "host", "program", "pid", "message"),
    *("facility", "severity", "message_id", "data"),
)
YearOf = Callable[[int, int], int]
"""Says in which year a month and a day are."""

_FACILITIES = (
    *("kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron"),
    *("authpriv", "ftp", "ntp", "audit", "alert", "clock", *(f"local{n}" for n in range(8))),
)
_SEVERITIES = ("emerg", "alert", "crit", "err", "warning", "notice", "info", "debug")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CLOCK_ERROR = timedelta(days=2)
_LEAP_YEARS_APART = 8

_PRIORITY = r"(?:<(\d{1,3})>)?"
_TRADITIONAL = re.compile(
    rf"""{_PRIORITY}
    (?: ({"|".join(_MONTHS)}) \ +(\d\d?) (?:\ (\d{{4}}))? \ (\d\d:\d\d:\d\d(?:\.\d+)?)
      | (\d{{4}}-\d\d-\d\dT[^ ]+) )
    (?: \ ([^ \[]++) (?<![^:]:) )?  # what ends in one colon is a program, and not a host
    (?: \ ([^ \[]+?) (?:\[([^ \]]*)\])? : (?=\ |\Z|(?<=\]:)) )?
    (?: \ | \Z | (?<=\]:) ) (.*)""",
    re.ASCII | re.DOTALL | re.VERBOSE,
).fullmatch
_PARAMETER = re.compile(rf' ([^ ="\]]+)="({QUOTED})"', re.DOTALL)
_ELEMENT = re.compile(rf'\[([^ ="\]]+)((?: [^ ="\]]+="{QUOTED}")*)\]', re.DOTALL)
_MODERN = re.compile(
    rf"{_PRIORITY}1 ([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) ([^ ]+) "
    rf'(-|(?:\[[^ ="\]]+(?: [^ ="\]]+="{QUOTED}")*\])+)(?: \ufeff?(.*))?',
    re.ASCII | re.DOTALL,
).fullmatch
_ESCAPE = re.compile(r'\\(["\\\]])')


class Syslog:
    def __init__(self, zone: str, year_of: YearOf) -> None:
        self._timestamps, self._year_of = Timestamps(None, zone), year_of

    def __call__(self, text: str) -> Fields:
        if found := _TRADITIONAL(text):
            priority, month, day, year, clock, time, host, program, pid, message = found.groups()
            if not time:
                number = _MONTHS.index(month) + 1
                time = f"{year or self._year_of(number, int(day))}-{number:02}-{day:0>2}T{clock}"
            more = {}
        elif found := _MODERN(text):
            *header, message = found.groups()
            priority, time, host, program, pid, kind, data = (
                None if each == "-" else each for each in header
            )
            more = {"message_id": kind, "data": data and _structured(data)}
        else:
            raise ValueError("it is not syslog, which begins with a time such as Mar  1 12:00:00")
        fields = {
            "time": time and as_text(self._timestamps(time)),
            "host": host,
            "program": program,
            "pid": int(pid) if pid and pid.isdecimal() else pid or None,
            "message": message or "",
        }
        if priority:
            facility, severity = divmod(int(priority), len(_SEVERITIES))
            if facility >= len(_FACILITIES):
                raise ValueError(f"<{priority}> is not a priority of syslog")
            fields.update(facility=_FACILITIES[facility], severity=_SEVERITIES[severity])
        return fields | more


@lru_cache(1024)
def latest_year(written_by: date, month: int, day: int) -> int:
    """The last year in which that day had come, allowing for zones and for a wrong clock."""
    limit = written_by + _CLOCK_ERROR
    for year in range(limit.year, limit.year - _LEAP_YEARS_APART - 1, -1):
        with suppress(ValueError):
            if datetime(year, month, day).date() <= limit:
                return year
    raise ValueError(f"there is no {_MONTHS[month - 1]} {day}")


def running_year(reached: int, month: int) -> tuple[int, int]:
    """The year of a line in a log that has `reached` a month, and the month that it reaches now.

    Those months count from the year 0. A line of the month before is taken to be a straggler.
    """
    own = reached - 1 + (month - reached) % 12
    return own // 12, max(reached, own)


def _structured(text: str) -> dict[str, dict[str, Any]]:
    """A parameter that is repeated gives a list."""
    data: dict[str, dict[str, Any]] = {}
    for name, parameters in _ELEMENT.findall(text):
        values: dict[str, list[str]] = {}
        for key, value in _PARAMETER.findall(parameters):
            values.setdefault(key, []).append(_ESCAPE.sub(r"\1", value))
        own = {key: each if len(each) > 1 else each[0] for key, each in values.items()}
        data.setdefault(name, {}).update(own)
    return data

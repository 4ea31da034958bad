"""The usual spellings of a moment, as microseconds since 1970. An ambiguous one is refused."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

SECOND = 10**6
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_FIRST, _LAST = -6 * 10**16, 25 * 10**16
"""Within what `datetime` can hold, with room for a window on either side."""

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{6})?")
_YEAR_FIRST = re.compile(r"^(\d{4})[/.-](\d\d?)[/.-](\d\d?)\b")
_ZONE_NAME = re.compile(r"(.*\d) ?([A-Z]{1,5})")
_WITH_MONTH_NAMES = (
    "%d/%b/%Y:%H:%M:%S %z",  # web servers
    "%a, %d %b %Y %H:%M:%S %z",  # mail
    "%a, %d %b %Y %H:%M:%S",  # HTTP, once its GMT is off
    "%a %b %d %H:%M:%S %Y",  # ctime
    "%d %b %Y %H:%M:%S",
)


class Timestamps:
    """`format` is a unit of Unix time or a strptime pattern. `zone` is for times that name none."""

    def __init__(self, format: str | None = None, zone: str = "UTC") -> None:
        if format and format not in _UNITS and "%" not in format:
            raise ValueError(
                f'"{format}" is not a time format; use s, ms, us, ns, or a pattern like %d/%m/%Y'
            )
        self._unit = _UNITS.get(format or "")
        self._pattern = None if self._unit else format
        self._zone = _zone_named(zone)
        self._from_text = lru_cache(1024)(self._parse)

    def __call__(self, value: Any) -> int:
        """Raises ValueError."""
        if isinstance(value, str):
            moment = self._from_text(value.strip())
        elif type(value) in (int, float, Decimal):
            moment = self._from_text(str(value)) if self._pattern else self._from_number(value)
        elif isinstance(value, date):
            whole = value if isinstance(value, datetime) else datetime.combine(value, time())
            moment = self._from_datetime(whole)
        else:
            raise ValueError("it is missing" if value is None else f"{value!r:.80} is not a time")
        if not _FIRST < moment < _LAST:
            raise ValueError(f"{value!r:.80} is out of range; check time_format")
        return moment

    def _from_number(self, number: Any) -> int:
        if not (size := abs(number)) < 1e22:
            raise ValueError(f"{number} is not a time")
        if not (unit := self._unit):
            if (1e7 < size < 1e8 or 1e13 < size < 1e14) and _COMPACT_DATE.fullmatch(str(number)):
                raise ValueError(f"{number} may be a date or a Unix time; set time_format")
            unit = 10**9 if size < 1e11 else 10**6 if size < 1e14 else 10**3 if size < 1e17 else 1
        return number * unit // 1000 if type(number) is int else round(number * unit / 1000)

    def _from_datetime(self, moment: datetime) -> int:
        aware = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
        return (aware - _EPOCH) // _MICROSECOND

    def _parse(self, text: str) -> int:
        if self._pattern:
            return self._from_datetime(datetime.strptime(text, self._pattern))
        if _NUMBER.fullmatch(text):
            return self._from_number(Decimal(text) if "." in text else int(text))
        if moment := _read(text):
            return self._from_datetime(moment)
        if (named := _ZONE_NAME.fullmatch(text)) and (moment := _read(named[1])):
            return self._from_datetime(self._in_zone(moment, named[2]))
        raise ValueError(
            f"{text!r:.80} is not a time that can be read only one way; "
            'set time_format, as in "%d/%m/%Y %H:%M"'
        )

    def _in_zone(self, moment: datetime, name: str) -> datetime:
        """An abbreviation is not unique, but it does tell apart the hour that comes twice."""
        if moment.tzinfo:
            return moment
        if name in ("UTC", "GMT", "Z"):
            return moment.replace(tzinfo=UTC)
        for fold in (0, 1):
            if (local := moment.replace(tzinfo=self._zone, fold=fold)).tzname() == name:
                return local
        raise ValueError(
            f'"{name}" is not a name of {self._zone}; set timezone, as in Europe/Paris'
        )


def as_datetime(moment: int) -> datetime:
    return _EPOCH + moment * _MICROSECOND


@lru_cache(256)
def as_text(moment: int) -> str:
    return as_datetime(moment).isoformat().replace("+00:00", "Z")


def _zone_named(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise ValueError(f'there is no time zone "{name}"; name one like Europe/Paris') from None


def _read(text: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if (tidy := _YEAR_FIRST.sub(lambda m: f"{m[1]}-{m[2]:0>2}-{m[3]:0>2}", text)) != text:
        return _read(tidy)
    for pattern in () if text[:4].isdigit() else _WITH_MONTH_NAMES:
        with suppress(ValueError):
            return datetime.strptime(text, pattern)
    return None

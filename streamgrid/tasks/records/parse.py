"""`parse`, which turns a field of text into fields. This key of its state is a stored format.

months   with `year`, the month that each source has reached, counted from the year 0
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import partial
from typing import Any, Literal

from streamgrid.api import task
from streamgrid.api.decorator import with_hints
from streamgrid.api.options import Names
from streamgrid.api.plan_hints import PlanHints
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError, suggest
from streamgrid.records.batch import Column, Problems, Records, Values
from streamgrid.records.parsing import access_log, patterns, syslog
from streamgrid.records.parsing.field_types import Converter, FieldType, converter, to_int
from streamgrid.records.parsing.patterns import Fields, Parser
from streamgrid.records.reshaping import without
from streamgrid.records.timestamps import Timestamps
from streamgrid.tasks.input_checks import blaming, gather, record_batches

LogFormat = Literal["combined", "syslog", "logfmt", "json"]
_YEARS = range(1970, 3000)
_MAX_DIGITS = 100
"""`int` refuses a number that is far longer."""


class _Years:
    """Gives syslog's times their years, by `first` if it is known, or else by their file's age."""

    _source: str
    _written_by: date

    def __init__(self, first: int | None, state: dict[str, Any]) -> None:
        self._first, self._state = first, state

    def turn_to(self, batch: Records) -> None:
        self._source = batch.source
        self._written_by = datetime.fromtimestamp(batch.modified or time.time(), UTC).date()

    def __call__(self, month: int, day: int) -> int:
        if self._first is None:
            return syslog.latest_year(self._written_by, month, day)
        months = self._state.setdefault("months", {})
        reached = months.get(self._source, self._first * 12 + month - 1)
        year, months[self._source] = syslog.running_year(reached, month)
        return year


@dataclass(frozen=True)
class _Options:
    format: LogFormat | None
    pattern: str | None
    types: Mapping[str, FieldType] | None
    extra: list[str] | None
    time_format: str | None
    timezone: str
    year: int | None

    def converters(self) -> dict[str, Converter]:
        types = self.types or {}
        with blaming("timezone"):
            Timestamps(None, self.timezone)
        if self.time_format and "time" not in types.values():
            raise OptionError("time_format", "it is for fields of type time; name one in types")
        with blaming("time_format"):
            timestamps = Timestamps(self.time_format, self.timezone)
        return {name: converter(kind, timestamps) for name, kind in types.items()}

    def parser(self, year_of: syslog.YearOf) -> Parser:
        if (self.format is None) == (self.pattern is None):
            raise OptionError("format", "parse takes either format, as in combined, or pattern")
        for name, owner in (("extra", "combined"), ("year", "syslog")):
            if getattr(self, name) is not None and self.format != owner:
                raise OptionError(name, f"it is for format: {owner}; remove it")
        if self.pattern is not None:
            return self._by_pattern(self.pattern)
        if self.format == "combined":
            return self._combined(self.extra or [])
        if self.format == "syslog":
            if self.year is not None and self.year not in _YEARS:
                raise OptionError("year", "write it in full, as in 2024")
            self._check_types(syslog.FIELDS)
            return syslog.Syslog(self.timezone, year_of)
        return patterns.parse_logfmt if self.format == "logfmt" else patterns.parse_json

    def _by_pattern(self, text: str) -> Parser:
        with blaming("pattern"):
            pattern = patterns.compile_pattern(text)
        if not pattern.groupindex:
            raise OptionError("pattern", r"it names no field; write a group like (?P<status>\d+)")
        self._check_types(pattern.groupindex)
        return patterns.ByPattern(pattern)

    def _combined(self, extra: list[str]) -> Parser:
        for name in (names := [*access_log.FIELDS, *extra]):
            if names.count(name) > 1:
                raise OptionError("extra", f'there would be two fields called "{name}"')
        self._check_types(names)
        return partial(access_log.parse_with_extras, extra) if extra else access_log.parse_combined

    def _check_types(self, names: Collection[str]) -> None:
        for name in self.types or ():
            if name not in names:
                raise OptionError(f"types.{name}", f"no such field is made; {suggest(name, names)}")


def _hints(options: Mapping[str, Any]) -> PlanHints:
    given = gather(_Options, options)
    given.converters()
    given.parser(_Years(None, {}))
    return PlanHints("records", "records", fields=(options["field"],))


@with_hints(_hints)
@task(role="transform")
async def parse(
    ctx: RecordContext,
    format: LogFormat | None = None,
    pattern: str | None = None,
    field: str = "line",
    keep: bool = False,
    types: dict[str, FieldType] | None = None,
    extra: Names | None = None,
    time_format: str | None = None,
    timezone: str = "UTC",
    year: int | None = None,
) -> None:
    """Turns a line of a log into fields, by a known format or by a regular expression."""
    options = _Options(format, pattern, types, extra, time_format, timezone, year)
    years = _Years(year, ctx.state)
    converters, parser = options.converters(), options.parser(years)
    if year and ctx.parallelism > 1:
        raise OptionError("year", "it follows each file from line to line; remove parallelism")
    async for batch in record_batches(ctx):
        problems: Problems = {}
        years.turn_to(batch)
        (texts,), has_only_text = batch.columns([field]), _has_only(batch, field)
        rows = _parsed(parser, texts, field, problems)
        for name, convert in converters.items():
            _convert(rows, name, convert, problems)
        if keep or not has_only_text:
            others = batch.decoded() if keep else without(batch.decoded(), [field])
            rows = [own | new for own, new in zip(others, rows, strict=True)]
        output = Values(rows, batch.source, batch.lines, (), batch.modified).without(problems)
        ctx.look_for([*converters], output)
        if has_only_text:  # a blank line holds nothing that could be lost
            problems = {row: why for row, why in problems.items() if not _is_blank(texts[row])}
        await ctx.reject_all(batch.rejects(problems))
        await ctx.emit(output)


def _parsed(parser: Parser, texts: Column, field: str, bad: Problems) -> Column:
    if isinstance(parser, patterns.ByPattern) and (every := parser.parse_all(texts)):
        return every
    rows: list[Fields] = []
    for text in texts:
        try:
            if type(text) is not str:
                cause = "is missing" if text is None else "is not text"
                raise ValueError(f'"{field}" {cause}; set field to the one that has the text')
            rows.append(parser(text))
        except ValueError as error:
            bad[len(rows)] = str(error)
            rows.append({})
    return rows


def _convert(rows: list[Fields], name: str, convert: Converter, problems: Problems) -> None:
    if convert is to_int and _are_digits(rows, name):
        for fields in rows:
            fields[name] = int(fields[name])
        return
    for row, fields in enumerate(rows):
        if name in fields:
            try:
                fields[name] = convert(fields[name])
            except ValueError as error:
                problems.setdefault(row, f'"{name}" cannot be read: {error}')


def _are_digits(rows: list[Fields], name: str) -> bool:
    try:
        texts = [fields[name] for fields in rows]
        return "".join(texts).isdecimal() and all(texts) and max(map(len, texts)) <= _MAX_DIGITS
    except (KeyError, TypeError):
        return False


def _is_blank(text: object) -> bool:
    return isinstance(text, str) and not text.strip()


def _has_only(batch: Records, field: str) -> bool:
    """Whether no record has more than the text, which is so for the lines of a file."""
    is_flat = isinstance(batch, Values) and "." not in field
    return is_flat and max(map(len, batch.items), default=0) <= 1

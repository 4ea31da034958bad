"""One stream of bytes to batches of records, and to the rejects that are not."""

import codecs
import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from streamgrid.records.batch import JsonLines, Records, Reject, Values
from streamgrid.records.formats import json_lines
from streamgrid.records.formats.csv.column_types import Kind, TypeInference
from streamgrid.records.formats.csv.reader import CsvReader
from streamgrid.records.formats.json_array import ItemCutter
from streamgrid.records.formats.lines import Lines, Splitter
from streamgrid.records.formats.multiline import Joiner
from streamgrid.records.formats.options import ReadOptions

_ADVICE = {
    "jsonl": "jsonl takes one object on each line",
    "json": "json takes an array of objects",
}
_LINE_BREAK = re.compile(rb"[\r\n]\s*")


class Decoder:
    """`fields` are the fields that will be asked for, which is only a matter of speed.

    `kinds` is saved too, and shared by the streams of one task: what each CSV column holds.
    """

    def __init__(
        self,
        options: ReadOptions,
        source: str,
        saved: dict[str, Any],
        kinds: dict[str, Kind],
        fields: Sequence[str] = (),
        prior: TypeInference | None = None,
    ) -> None:
        self._format, self._source, self._fields = options.format, source, fields
        self._splitter = Splitter(
            source,
            options.encoding,
            options.max_record,
            saved.setdefault("lines", {}),
            any_end=options.format != "lines",
        )
        self._csv = CsvReader(options, self._splitter, saved.setdefault("table", {}), kinds, prior)
        self._cutter = self._joiner = None
        if options.format == "json":
            self._cutter = ItemCutter(source, options.max_record, saved.setdefault("array", {}))
        if options.multiline:
            start, event = re.compile(options.multiline.start), saved.setdefault("event", {})
            self._joiner = Joiner(start, source, options.max_record, event)

    def take_warnings(self) -> list[str]:
        """The warnings of the latest `feed`."""
        warnings, self._csv.warnings = self._csv.warnings, []
        return self._splitter.warnings + warnings

    def count(self, data: bytes, inference: TypeInference, *, last: bool = False) -> bool:
        """Counts a CSV's cells instead of reading them. Returns False if that is not needed."""
        lines = self._splitter.feed(data, last=last)
        if not (lines.items or lines.cut or last):
            return True
        return self._csv.count(lines, inference, last=last)

    def feed(self, data: bytes, *, last: bool = False) -> tuple[Records, list[Reject]]:
        if self._cutter:
            items = self._cutter.feed(self._splitter.as_utf8(data, last), last=last)
            return self._sift(self._only_text(items)), sorted(items.rejects, key=attrgetter("line"))
        lines = self._splitter.feed(data, last=last)
        if self._joiner:
            return self._as_events(self._joiner.feed(lines, last=last))
        batch: Records = Values([])
        if self._format == "csv" and (lines.items or lines.cut or last):
            batch = self._csv.feed(lines, last=last)
        elif lines.items:
            text = self._only_text(lines)
            batch = self._as_objects(text) if self._format == "jsonl" else self._as_lines(text)
        return batch, sorted(lines.rejects, key=attrgetter("line"))

    def flush(self) -> tuple[Records, list[Reject]]:
        """Gives up waiting for more lines of the latest event of `multiline`."""
        assert self._joiner
        return self._as_events(self._joiner.feed(Lines([], (), []), last=True))

    def _as_events(self, events: Lines) -> tuple[Records, list[Reject]]:
        text = self._only_text(events)
        records = [{"line": item[:-1].decode()} for item in text.items]
        rejects = sorted(events.rejects, key=attrgetter("line"))
        return Values(records, self._source, text.numbers), rejects

    def _only_text(self, lines: Lines) -> Lines:
        if _is_utf8(lines.text or b"".join(lines.items)):
            return lines
        items, numbers = [], []
        for number, item in zip(lines.numbers, lines.items, strict=True):
            if _is_utf8(item):
                items.append(item)
                numbers.append(number)
            else:
                lines.rejects.append(Reject(self._splitter.not_text, item, self._source, number))
        return Lines(items, numbers, lines.rejects)

    def _as_lines(self, lines: Lines) -> Records:
        texts = (lines.text or b"".join(lines.items)).decode().replace("\r\n", "\n").split("\n")
        return Values([{"line": text} for text in texts[:-1]], self._source, lines.numbers)

    def _as_objects(self, lines: Lines) -> Records:
        items = (
            lines.items if lines.text else [item.rstrip(b"\r\n") + b"\n" for item in lines.items]
        )
        batch = JsonLines(items, self._source, lines.numbers)
        if lines.text:
            batch.text = lines.text
        return batch if batch.check(self._fields) else self._sift(lines)

    def _sift(self, lines: Lines) -> Records:
        items, numbers = [], []
        for number, item in zip(lines.numbers, lines.items, strict=True):
            item = item.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")  # files may be joined
            if not item.strip():
                continue
            if problem := _flaw(item):
                reason = f"{problem}; {_ADVICE[self._format]}"
                lines.rejects.append(Reject(reason, item, self._source, number))
            else:
                items.append((_LINE_BREAK.sub(b"", item) if self._cutter else item) + b"\n")
                numbers.append(number)
        return JsonLines(items, self._source, numbers)


def holds_event(saved: dict[str, Any]) -> bool:
    """Whether a decoder with this state has something to `flush`."""
    return bool(saved.get("event"))


def is_mid_line(saved: dict[str, Any]) -> bool:
    return bool(saved["lines"]["rest"])


def _flaw(line: bytes) -> str | None:
    try:
        value = json_lines.read(line)
    except json_lines.UNREADABLE as error:
        cause = getattr(error, "msg", "it is nested too deeply").lower()
        where = f" at character {error.pos + 1}" if hasattr(error, "pos") else ""
        return f"it is not valid JSON ({cause.removesuffix(' at')}{where})"
    return None if isinstance(value, dict) else "it is JSON, but not an object"


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False

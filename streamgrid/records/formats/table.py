"""The lines of a CSV as records."""

import csv
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.records.batch import Problems, Reject, Values
from streamgrid.records.formats.cells import Cells, Kind
from streamgrid.records.formats.layout import Layout, work_out
from streamgrid.records.formats.options import Reading
from streamgrid.records.formats.splitting import Lines

_UNDECODED = re.compile("[\udc80-\udcff]")
_CUT = "\ud800"
"""Stands in for a line that was too long. No input decodes to it."""
_LARGEST_SAMPLE = 2**20

_Row = tuple[int, int, list[str] | str]
"""Where it starts and stops among the lines, and its cells or else what is wrong with it."""


class Table:
    """Holds back lines until it has a sample, and after that while a quoted cell is open.

    held      those lines
    numbers   theirs
    layout    as a list, once it is known
    """

    def __init__(
        self, reading: Reading, source: str, saved: dict[str, Any], kinds: dict[str, Kind]
    ) -> None:
        self._reading, self._source, self._saved, self._kinds = reading, source, saved, kinds
        self._layout: Layout | None = None
        if known := saved.get("layout"):
            self._layout = Layout(*known)._replace(cells=[Cells(*each) for each in known[-1]])

    def feed(self, lines: Lines, not_text: str, *, last: bool) -> Values:
        """Adds to the rejects of `lines`."""
        held: list[str] = self._saved.setdefault("held", [])
        numbers: list[int] = self._saved.setdefault("numbers", [])
        held += (item.decode(errors="surrogateescape") for item in lines.items)
        numbers += lines.numbers
        for number, is_odd in lines.cut:
            at = bisect(numbers, number)
            held.insert(at, f'{_CUT},"\n' if is_odd else f"{_CUT}\n")  # it opens or closes a cell
            numbers.insert(at, number)
        if not (layout := self._layout or self._look_at(held, numbers, not_text, last=last)):
            return Values([])

        def reject(start: int, stop: int, reason: str) -> None:
            if kept := "".join(line for line in held[start:stop] if _CUT not in line):
                raw = kept.encode(errors="surrogateescape")
                lines.rejects.append(Reject(reason, raw, self._source, numbers[start]))

        spoilt, width, done = _UNDECODED.search("".join(held)), len(layout.names), 0
        spans, rows = [], []
        for start, done, cells in self._rows(held, layout, last=last):
            if isinstance(cells, str):
                reject(start, done, cells)
            elif not (text := "".join(cells)).strip() or _repeats(layout.names, cells):
                continue
            elif _CUT in text:
                reject(start, done, "a line of this row is too long; raise max_record")
            elif spoilt and _UNDECODED.search(text):
                reject(start, done, not_text)
            elif len(cells) < width or "".join(cells[width:]).strip():
                reject(start, done, _misfit(len(cells), layout))
            else:
                spans.append((start, done))
                rows.append(cells)
        problems: Problems = {}
        records = _records(rows, layout, problems)
        for row, reason in problems.items():
            reject(*spans[row], reason)
        batch = Values(records, self._source, [numbers[start] for start, _ in spans])
        del held[:done], numbers[:done]
        return batch.without(problems)

    def _look_at(
        self, held: list[str], numbers: list[int], not_text: str, *, last: bool
    ) -> Layout | None:
        wanted = max(self._reading.sample, self._reading.header_line or 0)
        size, sample = 0, []
        for line in held[:wanted]:
            if size < _LARGEST_SAMPLE:
                sample.append(line)
                size += len(line)
        if len(sample) < wanted and size < _LARGEST_SAMPLE and not last:
            return None
        if not (self._reading.columns or self._reading.header_line):
            self._refuse_cut_header(held[:1])
        if not (layout := work_out(sample, self._reading, self._source, self._kinds)):
            if last and not "".join(held).strip(",;\t \r\n"):
                return None
            raise TaskError(f"{self._source} has no header in its first lines; set header_line")
        self._refuse_cut_header(layout.names if self._reading.header_line else held[: layout.skip])
        if _UNDECODED.search("".join(layout.names)):
            raise TaskError(f"{self._source}:{layout.skip}: {not_text}")
        del held[: layout.skip], numbers[: layout.skip]
        self._saved["layout"] = [*layout[:-1], [list(each) for each in layout.cells]]
        self._layout = layout
        return layout

    def _rows(self, held: Sequence[str], layout: Layout, *, last: bool) -> Iterator[_Row]:
        """Stops short of a row whose quoted cell may yet be closed."""
        start = 0
        while start < len(held):
            base = start
            reader = csv.reader(
                islice(held, base, None),
                delimiter=layout.delimiter,
                skipinitialspace=layout.spaced,
                strict=True,
            )
            try:
                for cells in reader:
                    yield start, (start := base + reader.line_num), cells
            except csv.Error as error:
                if "end of data" not in str(error):
                    problem = "a quoted cell goes on after its closing quote; write a quote as two"
                    stop = self._end_of_bad_row(held, start, last=last)
                else:
                    problem = "a quote is opened and not closed within max_record"
                    is_hopeless = last or sum(map(len, held[start:])) > self._reading.max_record
                    stop = start + 1 if is_hopeless else None
                if stop is None:
                    return
                yield start, (start := stop), problem

    def _end_of_bad_row(self, held: Sequence[str], start: int, *, last: bool) -> int | None:
        """Where its quotes pair up, so that no line of a cell passes for a row. None is not yet."""
        quotes = size = 0
        for at in range(start, len(held)):
            quotes, size = quotes + held[at].count('"'), size + len(held[at])
            if size > self._reading.max_record:
                return start + 1
            if quotes % 2 == 0:
                return at + 1
        return start + 1 if last else None

    def _refuse_cut_header(self, texts: Sequence[str]) -> None:
        if any(_CUT in text for text in texts):
            raise TaskError(f"{self._source}: its header is too long; raise max_record")


def _records(rows: Sequence[list[str]], layout: Layout, problems: Problems) -> list[dict[str, Any]]:
    given = zip(layout.names, layout.cells, zip(*rows, strict=False), strict=False)
    columns = [cells.read(name, column, problems) for name, cells, column in given]
    return [dict(zip(layout.names, row, strict=True)) for row in zip(*columns, strict=True)]


def _repeats(names: Sequence[str], cells: list[str]) -> bool:
    """As where files were joined."""
    return (
        len(names) > 1
        and names[0] in cells[0]
        and [cell.strip("\ufeff \t") for cell in cells[: len(names)]] == names
    )


def _misfit(count: int, layout: Layout) -> str:
    header = f"the header on line {layout.skip} has" if layout.skip else "columns names"
    return (
        f"the row has {count} cell{'s' * (count != 1)}, but {header} {len(layout.names)}; "
        f"if the delimiter is not {layout.delimiter!r}, or that is not the header, "
        "set delimiter, header_line or columns"
    )

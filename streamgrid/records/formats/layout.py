"""Works out from a CSV's first lines its delimiter, its header, and what each column holds."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from streamgrid.errors import TaskError, suggest
from streamgrid.records.formats.cells import Cells, is_number, kind_of, marks_in
from streamgrid.records.formats.options import LARGEST_MAX_RECORD, Reading

_DELIMITERS = ",;\t|"
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)

csv.field_size_limit(max(csv.field_size_limit(), 2 * LARGEST_MAX_RECORD))


class Layout(NamedTuple):
    delimiter: str
    spaced: bool
    """Each delimiter has a space after it, as when typed by hand."""
    skip: int
    """The lines before the first record."""
    names: Sequence[str]
    cells: Sequence[Cells]


class _Row(NamedTuple):
    end: int
    """The number of its last line."""
    cells: list[str]

    @property
    def width(self) -> int:
        """Without the empty cells at its end, with which spreadsheets pad."""
        return max((at for at, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def work_out(lines: Sequence[str], reading: Reading, source: str) -> Layout | None:
    """None if there is no header among `lines`. Raises TaskError if they leave it in doubt."""
    declared = _DECLARATION.fullmatch(lines[0]) if lines else None
    start = reading.header_line - 1 if reading.header_line else bool(declared)
    delimiter = reading.delimiter or (declared[1] if declared else None)
    delimiter = delimiter or _guess_delimiter(lines, start, reading, source)
    if not (rows := _table(lines, start, delimiter, reading)):
        return None
    spaced = len(rows[0].cells) > 1 and all(cell.startswith(" ") for cell in rows[0].cells[1:])
    if spaced:
        rows = _table(lines, start, delimiter, reading, spaced=True)
    if reading.columns and not reading.header_line:
        names, skip = list(reading.columns), int(start)
    else:
        names, skip = list(reading.columns or _names(rows[0], source)), rows[0].end
    body = [row.cells for row in rows if row.end > skip and row.cells != names]
    samples = [[cells[at] for cells in body if at < len(cells)] for at in range(len(names))]
    return Layout(
        delimiter, spaced, skip, names, _cells(names, samples, delimiter, reading, source)
    )


def _table(
    lines: Sequence[str], start: int, delimiter: str, reading: Reading, *, spaced: bool = False
) -> list[_Row]:
    """The rows that are not blank, from the header on. A title is a first cell by itself."""
    reader, rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced), []
    with suppress(csv.Error):
        for cells in reader:
            if (row := _Row(start + reader.line_num, cells)).width:
                rows.append(row)
    if reading.header_line or reading.columns:
        return rows
    titles = next((at for at, row in enumerate(rows) if row.width > 1), 0)
    below = Counter(len(row.cells) > 1 for row in rows[titles:])
    return (
        rows[titles:] if below[True] > below[False] and len(rows) - titles > titles // 2 else rows
    )


def _guess_delimiter(lines: Sequence[str], start: int, reading: Reading, source: str) -> str:
    """The one that gives the most rows the width of their header."""
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _table(lines, start, delimiter, reading)
        if rows and (width := len(reading.columns or rows[0].cells)) > 1:
            scores[delimiter] = sum(len(row.cells) == width for row in rows)
    best = [each for each, score in scores.items() if score == max(scores.values()) and score]
    if len(best) > 1:
        raise TaskError(
            f"{source}: its columns may be parted by {best[0]!r} or by {best[1]!r}; set delimiter"
        )
    return best[0] if best else ","


def _names(header: _Row, source: str) -> list[str]:
    names = [cell.strip() for cell in header.cells[: header.width]]
    place = f"{source}:{header.end}"
    if all(is_number(name) for name in names if name):
        raise TaskError(
            f"{place}: this has only numbers, so it is hardly a header; name the columns with "
            "columns, and if it is one give its line as header_line"
        )
    names = [name or f"column_{at}" for at, name in enumerate(names, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise TaskError(
            f'{place}: the header has "{twice[0]}" twice; give other names as columns, '
            f"with header_line: {header.end}"
        )
    return names


def _cells(
    names: Sequence[str],
    samples: Sequence[Sequence[str]],
    delimiter: str,
    reading: Reading,
    source: str,
) -> list[Cells]:
    types = dict.fromkeys(names, reading.types) if reading.types == "text" else reading.types or {}
    for name in types.keys() - set(names):
        raise TaskError(f'{source} has no column "{name}" for types; {suggest(name, names)}')
    kinds = [
        types.get(name) or kind_of(sample) for name, sample in zip(names, samples, strict=True)
    ]
    if reading.decimal:
        return [Cells(kind, reading.decimal, sure=True) for kind in kinds]
    proofs = [
        () if kind == "text" else marks_in(sample)
        for kind, sample in zip(kinds, samples, strict=True)
    ]
    in_all = {mark for proof in proofs for mark in proof}
    return [
        Cells(kind, _mark(set(proof) or in_all, delimiter))
        for kind, proof in zip(kinds, proofs, strict=True)
    ]


def _mark(proved: set[str], delimiter: str) -> str | None:
    """Where commas part the columns, "1,5" is as likely a list. Semicolons go with either mark."""
    if delimiter == "," or not (proved or delimiter == ";"):
        return "."
    return proved.pop() if len(proved) == 1 else None

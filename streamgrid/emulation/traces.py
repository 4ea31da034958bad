"""Trace files: a link's bandwidth over time, as rows of `seconds,mbit_per_s`."""

import bisect
import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from streamgrid.errors import ConfigError
from streamgrid.pipeline.document import read_text
from streamgrid.protocol.status import Sample

HEADER = ("seconds", "mbit_per_s")
_MBIT = 1e6 / 8
_MAX_SIZE = 64 * 2**20
_MAX_LINE = 10_000
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)


class Trace(NamedTuple):
    """Each rate holds until the next time, and the last for a second. Then it begins again."""

    times: list[float]
    rates: list[float]
    """In bytes a second."""

    @property
    def length(self) -> float:
        return self.times[-1] + 1

    def rate_at(self, time: float) -> float:
        return self.rates[max(bisect.bisect_right(self.times, time % self.length) - 1, 0)]


def read_trace(path: Path) -> Trace:
    """Also as spreadsheets save it: with semicolons or tabs, and then with decimal commas."""
    lines = enumerate(re.split("\r\n|\r|\n", read_text(path, _MAX_SIZE)), start=1)
    splits = ((each, _cells(line.lower(), each)) for _, line in lines for each in ",;\t")
    delimiter, header = next((split for split in splits if {*HEADER} <= {*split[1]}), ("", []))
    if not header:
        raise ConfigError(f"{path}: a trace needs the header {','.join(HEADER)}")
    columns, width = [header.index(name) for name in HEADER], len(header)
    trace, decimal_mark = Trace([], []), "." if delimiter == "," else ","
    for number, line in lines:
        if not any(cells := _cells(line, delimiter)):
            continue
        texts = [
            cells[column].replace(decimal_mark, ".") for column in columns if column < len(cells)
        ]
        values = [float(text) for text in texts if _NUMBER.fullmatch(text)]
        if len(values) < 2 or any(cells[width:]) or math.inf in values:
            raise ConfigError(
                f"{path}:{number}: expected seconds and Mbit/s, both 0 or more, not {line!r:.60}"
            )
        if trace.times and values[0] <= trace.times[-1]:
            raise ConfigError(f"{path}:{number}: seconds must rise from row to row")
        trace.times.append(values[0])
        trace.rates.append(values[1] * _MBIT)
    if not trace.times:
        raise ConfigError(f"{path}: the trace has no rows")
    return trace


def spell_trace(samples: Sequence[Sample], start: float, end: float) -> str:
    """Runs from `start` to `end`, so that traces that share those stay in step."""
    rows = {round(time - start, 3): value for time, value in [*samples, (end, samples[-1].value)]}
    lines = (f"{seconds:.3f},{rate / _MBIT:.6f}" for seconds, rate in rows.items())
    return "\n".join([",".join(HEADER), *lines, ""])


def _cells(line: str, delimiter: str) -> list[str]:
    [cells] = csv.reader([line[:_MAX_LINE]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in cells]

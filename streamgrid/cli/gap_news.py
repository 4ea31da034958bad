"""The lines that say when `max_lag` drops data. No I/O.

The first gap is told at once. While more follow, each line sums those since the line before, and
the lines come ever further apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from streamgrid.protocol.status import JobStatus, TaskStatus
from streamgrid.units import format_size

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 60.0


@dataclass
class _Told:
    dropped: int = 0
    gaps: int = 0
    at: float = -math.inf
    pause: float = _FIRST_PAUSE


class GapNews:
    def __init__(self) -> None:
        self._told = defaultdict[str, _Told](_Told)

    def lines(self, status: JobStatus) -> Iterator[str]:
        """Takes each status of a job in turn."""
        now = status.elapsed
        for name, task in status.tasks.items():
            told = self._told[name]
            if task.latest_gaps and task.dropped > told.dropped and now >= told.at + told.pause:
                yield f"{name} {_news(task, told)}"
                goes_on = now < told.at + 2 * told.pause
                pause = min(2 * told.pause, _LONGEST_PAUSE) if goes_on else _FIRST_PAUSE
                self._told[name] = _Told(task.dropped, task.gaps, now, pause)


def _news(task: TaskStatus, told: _Told) -> str:
    latest, size = task.latest_gaps[-1], task.dropped - told.dropped
    if size == latest.size:
        return f"dropped {latest}"
    new = task.gaps - told.gaps
    if new <= 0:
        return f"dropped {format_size(size)} more; the gap is now {latest}"
    gaps = f"{new:,} new gap{'s' * (new != 1)}"
    return f"dropped {format_size(size)}, with {gaps}; the latest is {latest}"

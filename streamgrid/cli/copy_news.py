"""The lines that say how far a copy of keyed state has come. No I/O.

There is a line for each further tenth of the first pass and for each later pass, but never two in
quick succession. A copy that is very slow still has a line now and then.
"""

import math
from collections.abc import Hashable

from streamgrid.protocol.status import JobStatus
from streamgrid.protocol.status_text import describe_copies

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class CopyNews:
    def __init__(self) -> None:
        self._told: dict[str, tuple[Hashable, float]] = {}
        """For each job, the stage that was told last, and when."""

    def lines(self, status: JobStatus) -> list[str]:
        """Takes each status of a job in turn."""
        stage = tuple(
            (name, copy.passes, copy.passes == 1 and 10 * copy.done // max(copy.total, 1))
            for name, task in status.tasks.items()
            if (copy := task.copy)
        )
        told, at = self._told.get(status.id, (None, -math.inf))
        pause = _LONGEST_PAUSE if stage == told else _SHORTEST_PAUSE
        if not stage or status.elapsed < at + pause:
            return []
        self._told[status.id] = stage, status.elapsed
        return describe_copies(status)

"""The watermark as users' tasks see it."""

import math
from collections.abc import Callable, Iterable

from streamgrid.errors import TaskError
from streamgrid.records.batch import Records
from streamgrid.records.timestamps import SECOND, microseconds
from streamgrid.records.windowing.watermarks import Watermark


class EventTime:
    """How far the times in a task's records have surely come, in seconds since 1970."""

    def __init__(
        self,
        watermark: Watermark,
        latest: Callable[[], tuple[Records | None, int | None]],
        has_ended: Callable[[], bool],
        clock: Callable[[], float],
    ) -> None:
        """`latest` returns the batch that the task has taken last, and its lineage."""
        self._watermark, self._latest, self._has_ended = watermark, latest, has_ended
        self._clock = clock

    @property
    def watermark(self) -> float:
        """A record before this time is late. It is infinite once the input has ended."""
        return math.inf if self._has_ended() else self._watermark.time / SECOND

    def advance(self, times: Iterable[float]) -> list[float]:
        """Takes the time of each record of the latest batch, and returns the watermark for each.

        That is the watermark as the record arrived, which does not depend on how it was batched.
        """
        moments, (batch, lineage) = [*map(microseconds, times)], self._latest()
        if len(moments) != (count := len(batch) if batch else 0):
            raise TaskError(
                f"advance() takes one time for each of the {count} records of the latest batch, "
                f"and not {len(moments)}"
            )
        if not batch:
            return []
        marks = self._watermark.advance(lineage, moments, self._clock())
        return [mark / SECOND for mark in self._watermark.floored(marks, lambda: batch)]

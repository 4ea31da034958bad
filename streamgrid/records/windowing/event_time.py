"""The watermark as users' tasks see it."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.records.batch import Records
from streamgrid.records.keyed.timers import as_seconds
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
        on_advance: Callable[[float], None],
    ) -> None:
        """`latest` returns the batch that the task has taken last, and its lineage.

        `on_advance` is told the greatest time in that batch.
        """
        self._watermark, self._latest, self._has_ended = watermark, latest, has_ended
        self._clock, self._on_advance = clock, on_advance

    @property
    def watermark(self) -> float:
        """A record before this time is late. It is infinite once the input has ended."""
        return math.inf if self._has_ended() else self._watermark.time / SECOND

    def advance(self, times: Iterable[float | None]) -> list[float]:
        """Takes the time of each record of the latest batch, and returns the watermark for each.

        That is the watermark as the record arrived, which does not depend on how it was batched.
        None stands for a record that has no time.
        """
        if not isinstance(times, Iterable):
            raise TaskError(
                f"advance() takes the times of all records of a batch, and not {times!r:.80}"
            )
        moments, (batch, lineage) = _moments([*times]), self._latest()
        if len(moments) != (count := len(batch) if batch else 0):
            raise TaskError(
                f"advance() takes one time for each of the {count} records of the latest batch, "
                f"and not {len(moments)}"
            )
        if not batch:
            return []
        marks = self._watermark.advance(lineage, moments, self._clock())
        self._on_advance(max(moments) / SECOND)
        return [mark / SECOND for mark in self._watermark.floored(marks, lambda: batch)]


def _moments(times: list[Any]) -> list[Any]:
    if {*map(type, times)} <= {int, float}:
        with suppress(ValueError, OverflowError):
            return [*map(microseconds, times)]
    return [-math.inf if time is None else _moment(time) for time in times]


def _moment(time: object) -> int:
    if math.isinf(seconds := as_seconds(time, "a record")):
        raise TaskError("the time of a record cannot be infinite; use None if it has no time")
    return microseconds(seconds)

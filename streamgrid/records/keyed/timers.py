"""Timers for users' tasks."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.records.keyed.tables import TimedTable

_LONGEST_CHAIN = 10_000
"""Once the input has ended, one key's timers may fire so often beyond all that it held."""


class Timers:
    """A set of pairs of a key and a time, in seconds since 1970. It is part of the keyed state."""

    def __init__(
        self,
        table: TimedTable,
        now: Callable[[], float],
        check_key: Callable[[Any], None],
        ended_at: Callable[[], float] = lambda: -math.inf,
    ) -> None:
        """`ended_at` returns the time, by their clock, that the input reached before it ended."""
        self._table, self._now, self._check_key, self._ended_at = table, now, check_key, ended_at
        self._horizon: float | None = None
        self._fired_beyond = Counter[Hashable]()

    def __len__(self) -> int:
        return len(self._table.rows)

    @property
    def earliest(self) -> float:
        """The time of the first timer, or infinity if there is none."""
        return float(self._table.earliest)

    @property
    def now(self) -> float:
        """The time by their clock. It is infinite once the task's input has ended."""
        return self._now()

    @property
    def has_due(self) -> bool:
        return bool(self._table.rows) and self.earliest <= self._now()

    def set(self, key: Hashable, at: float) -> None:
        """A key may have timers at many times. Setting one twice changes nothing."""
        if (timer := (as_seconds(at, "a timer"), key)) not in self._table.rows:
            self._check_key(key)
            self._table.before_write((timer,))
            self._table.rows[timer] = None

    def cancel(self, key: Hashable, at: float) -> None:
        """It is no error if there is no such timer."""
        self._table.remove((as_seconds(at, "a timer"), key))

    def due(self) -> Iterator[tuple[Any, float]]:
        """Yields the key and the time of each timer that is due, earliest first.

        Each is removed as it is yielded, so the loop may have safe points. A timer that the loop
        sets is yielded too, if it is due by the time at which the loop began.
        """
        table, now = self._table, self._now()
        if now == math.inf and self._horizon is None:
            self._horizon = max([self._ended_at(), *table.by_time])
        while table.rows and (at := table.earliest) <= now:
            for timer in list(table.by_time[at]):
                if timer in table.rows:
                    table.remove(timer)
                    if self._horizon is not None and (at > self._horizon or at == math.inf):
                        self._refuse_endless_chain(timer[1])
                    yield timer[1], timer[0]

    def _refuse_endless_chain(self, key: Hashable) -> None:
        self._fired_beyond[key] += 1
        if self._fired_beyond[key] > _LONGEST_CHAIN:
            raise TaskError(
                f"its input has ended, so every timer is due, and the timer for {key!r:.80} has "
                f"set the next {_LONGEST_CHAIN:,} times; set none once `now` is infinite"
            )


def as_seconds(time: Any, subject: str) -> float:
    """Raises TaskError unless `time` is a number."""
    if type(time) in (int, float) and not math.isnan(time):
        seconds: float = time
        return seconds
    if hasattr(time, "__float__") and not math.isnan(time):
        return float(time)
    advice = "; call its .timestamp()" if hasattr(time, "timestamp") else ""
    raise TaskError(f"the time of {subject} is in seconds since 1970, and not {time!r:.80}{advice}")

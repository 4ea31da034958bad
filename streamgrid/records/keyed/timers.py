"""Timers for users' tasks."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from streamgrid.records.keyed.tables import TimedTable


class Timers:
    """A set of pairs of a key and a time, in seconds since 1970. It is part of the keyed state."""

    def __init__(
        self, table: TimedTable, now: Callable[[], float], check_key: Callable[[Any], None]
    ) -> None:
        self._table, self._now, self._check_key = table, now, check_key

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
        if type(at) not in (int, float):
            at = float(at)
        if math.isnan(at):
            raise ValueError("a timer cannot be set for NaN")
        if (timer := (at, key)) not in self._table.rows:
            self._check_key(key)
            self._table.before_write((timer,))
            self._table.rows[timer] = None

    def cancel(self, key: Hashable, at: float) -> None:
        """It is no error if there is no such timer."""
        self._table.remove((at, key))

    def due(self) -> Iterator[tuple[Any, float]]:
        """Yields the key and the time of each timer that is due, earliest first.

        Each is removed as it is yielded, so the loop may have safe points. A timer that the loop
        sets is yielded too, if it is due by the time at which the loop began.
        """
        table, now = self._table, self._now()
        while table.rows and (at := table.earliest) <= now:
            for timer in list(table.by_time[at]):
                if timer in table.rows:
                    table.remove(timer)
                    yield timer[1], timer[0]

"""Which groups each record belongs to, and when each closes. Times are microseconds.

A window holds its start and not its end, and is closed once the watermark has reached its end.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import UTC, tzinfo
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from streamgrid.records.batch import Column
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.windowing.calendars import Calendar

_AT_ONCE = 2**16
"""Bounds the memory for a batch whose records are each in many windows."""


class Arrivals(NamedTuple):
    """A batch, as columns."""

    keys: Column
    times: Sequence[int]
    watermarks: Sequence[float]
    values: Sequence[Column]


class ClosedWindow(NamedTuple):
    key: Any
    start: int
    end: int
    values: dict[str, Any]


class Groups(Protocol):
    """What the open windows hold: accumulators, or the records themselves."""

    table: Table
    """It has a row for each group."""

    def add(self, groups: Sequence[Hashable], columns: Sequence[Column]) -> None: ...
    def take_parts(self, group: Hashable) -> list[Any]: ...
    def absorb(self, group: Hashable, parts: Sequence[Any]) -> None: ...
    def pop(self, group: Hashable) -> dict[str, Any]: ...


class Windows(ABC):
    zone: tzinfo = UTC
    """The zone in which the bounds of the windows are written."""

    def __init__(self, contents: Groups) -> None:
        self._contents = contents

    @abstractmethod
    def add(self, arrivals: Arrivals) -> set[int]:
        """Returns the rows that were too late for a window."""

    @abstractmethod
    def close(self, watermark: float) -> Iterator[ClosedWindow]:
        """Yields windows by their ends. Each is forgotten as it is taken, so the rest can wait."""

    @property
    @abstractmethod
    def first_end(self) -> float:
        """No open window ends before this."""

    @abstractmethod
    def last_end(self, horizon: int) -> float:
        """The latest end among the open windows that start by `horizon`."""

    def _accumulate(
        self, arrivals: Arrivals, rows: Sequence[int], groups: Sequence[Hashable]
    ) -> None:
        columns = arrivals.values
        if len(rows) < len(arrivals.keys):
            columns = [[column[row] for row in rows] for column in columns]
        self._contents.add(groups, columns)


class _Scheduled(Windows):
    """Windows whose bounds are the same for every key. One that starts later ends no earlier.

    A group is the pair of a window's start and a key, so its table must be a TimedTable.
    """

    def __init__(self, end_of: Callable[[int], int], contents: Groups) -> None:
        super().__init__(contents)
        assert isinstance(contents.table, TimedTable)
        self._end_of, self._groups = end_of, contents.table

    def close(self, watermark: float) -> Iterator[ClosedWindow]:
        while self._groups.rows and (end := self._end_of(self._groups.earliest)) <= watermark:
            for group in list(self._groups.by_time[self._groups.earliest]):
                yield ClosedWindow(group[1], group[0], end, self._contents.pop(group))

    @property
    def first_end(self) -> float:
        return self._end_of(self._groups.earliest) if self._groups.rows else math.inf

    def last_end(self, horizon: int) -> float:
        begun = [start for start in self._groups.by_time if start <= horizon]
        return self._end_of(max(begun)) if begun else -math.inf


class Sliding(_Scheduled):
    """Windows that start `offset` before each multiple of `slide`. They may also tumble."""

    def __init__(self, size: int, slide: int, offset: int, contents: Groups) -> None:
        super().__init__(lambda start: start + size, contents)
        self._size, self._slide, self._offset = size, slide, offset

    def add(self, arrivals: Arrivals) -> set[int]:
        keys, times, watermarks, _ = arrivals
        size, slide, offset, late = self._size, self._slide, self._offset, set()
        for back in range(0, size, slide):
            rows, groups = [], []
            for row, time in enumerate(times):
                if (end := (start := time - (time + offset) % slide - back) + size) <= time:
                    continue
                if end <= watermarks[row]:
                    late.add(row)
                else:
                    rows.append(row)
                    groups.append((start, keys[row]))
            self._accumulate(arrivals, rows, groups)
        return late


class ByCalendar(_Scheduled):
    """Windows of local days, parts of days or months, which differ in length."""

    def __init__(self, calendar: Calendar, contents: Groups) -> None:
        super().__init__(calendar.end_of, contents)
        self._calendar, self.zone = calendar, calendar.zone

    def add(self, arrivals: Arrivals) -> set[int]:
        rows, groups, late = [], [], set()
        for row, (key, time, watermark) in enumerate(zip(*arrivals[:3], strict=True)):
            for start, end in self._calendar.spans(time):
                if end <= watermark:
                    late.add(row)
                else:
                    rows.append(row)
                    groups.append((start, key))
            if len(rows) >= _AT_ONCE or row == len(arrivals.keys) - 1:
                self._contents.add(groups, [[each[at] for at in rows] for each in arrivals.values])
                rows, groups = [], []
        return late


_START, _END, _NUMBER = range(3)
_start_of, _end_of = itemgetter(_START), itemgetter(_END)
Session = tuple[int, int, int]


class Sessions(Windows):
    """A session holds a key's records that are less than `gap` apart, and ends `gap` after them.

    A group is the pair of a session's number and its key.
    """

    def __init__(
        self,
        gap: int,
        contents: Groups,
        saved: dict[str, Any],
        sessions: Table,
        ends: TimedTable,
    ) -> None:
        """`sessions` has each key's sessions in order, and `ends` a time for each group.

        That time is where the session once ended. It may since have grown, or been merged away.
        """
        super().__init__(contents)
        self._gap, self._saved, self._sessions, self._ends = gap, saved, sessions, ends

    def add(self, arrivals: Arrivals) -> set[int]:
        rows, groups, late = [], [], set()
        merges: list[tuple[Hashable, Hashable]] = []
        changed: dict[Hashable, tuple[Session, ...]] = {}
        for row, (key, time, watermark) in enumerate(zip(*arrivals[:3], strict=True)):
            own = changed.get(key) or self._sessions.rows.get(key, ())
            first = bisect_right(own, time, key=_end_of)
            met = own[first : bisect_left(own, time + self._gap, key=_start_of)]
            if time < watermark and not (
                met and met[0][_START] <= time and watermark < met[0][_END]
            ):
                late.add(row)
                continue
            start, end, number = met[0] if met else self._begin(key, time)
            end = max(time + self._gap, met[-1][_END] if met else end)
            changed[key] = (*own[:first], (min(start, time), end, number), *own[first + len(met) :])
            if len(met) > 1:
                merges += (((other[_NUMBER], key), (number, key)) for other in met[1:])
            rows.append(row)
            groups.append((number, key))
        self._sessions.before_write(changed)
        self._sessions.rows.update(changed)
        self._accumulate(arrivals, rows, groups)
        for group, into in merges:
            self._contents.absorb(into, self._contents.take_parts(group))
        return late

    def close(self, watermark: float) -> Iterator[ClosedWindow]:
        while self._ends.rows and (end := self._ends.earliest) <= watermark:
            for entry in sorted(self._ends.by_time[end], key=lambda entry: entry[1][0]):
                self._ends.remove(entry)
                number, key = group = entry[1]
                own = self._sessions.rows.get(key, ())
                for at, (start, own_end, own_number) in enumerate(own):
                    if own_number != number:
                        continue
                    if own_end > end:
                        self._look_again(own_end, group)
                    else:
                        self._set(key, own[:at] + own[at + 1 :])
                        yield ClosedWindow(key, start, end, self._contents.pop(group))
                    break

    @property
    def first_end(self) -> float:
        return float(self._ends.earliest)

    def last_end(self, horizon: int) -> float:
        sessions = (each for own in self._sessions.rows.values() for each in own)
        return max((each[_END] for each in sessions if each[_START] <= horizon), default=-math.inf)

    def adopt(self, key: Hashable, sessions: tuple[Session, ...]) -> None:
        """Takes over a key's sessions. Their groups are for the caller to add."""
        self._set(key, sessions)
        for session in sessions:
            self._look_again(session[_END], (session[_NUMBER], key))

    def _begin(self, key: Hashable, time: int) -> Session:
        number = self._saved["begun"] = self._saved.get("begun", 0) + 1
        self._look_again(time + self._gap, (number, key))
        return time, time + self._gap, number

    def _look_again(self, time: int, group: tuple[int, Hashable]) -> None:
        self._ends.before_write([entry := (time, group)])
        self._ends.rows[entry] = None

    def _set(self, key: Hashable, sessions: tuple[Session, ...]) -> None:
        if sessions:
            self._sessions.before_write((key,))
            self._sessions.rows[key] = sessions
        else:
            self._sessions.remove(key)

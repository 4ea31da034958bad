"""The tables of keyed state.

Their dicts are plain, so that a built-in task can work on them at full speed. It must call
`before_write` or `before_removal` first, and must store only values that cannot change.
"""

import heapq
import math
from collections.abc import Collection, Hashable, Iterator
from typing import Any, Protocol

from streamgrid.records.keyed.key_order import KeyOrder

MANY = 2**17
"""Going through more entries than this in one step would hold up the stream."""
_UNLISTED = 4096
_STALE_TIMES = 1000


class Watcher(Protocol):
    def before_write(self, keys: Collection[Hashable]) -> None: ...
    def before_removal(self, key: Hashable) -> None: ...


class Table:
    def __init__(self) -> None:
        self.rows: dict[Any, Any] = {}
        """Every key, oldest first, with its value."""
        self.columns: dict[str, dict[Any, Any]] = {}
        """Further values for some of the keys. None of them is None, or goes before its row."""
        self._watchers: tuple[Watcher, ...] = ()
        self._order: KeyOrder | None = None
        self._list_at = MANY

    def keys_in_slices(self, size: int) -> Iterator[list[Hashable]]:
        """The keys as they are now, oldest first, however the table changes later."""
        return (self._order or KeyOrder(self.rows)).slices(size)

    def dismantle(self) -> list[dict[Any, Any] | list[Any]]:
        """Returns all that is large in a table that is done with, to be emptied bit by bit."""
        lists = [self._order.added, self._order.removed] if self._order else []
        return [*lists, *self.columns.values(), self.rows]

    def column(self, name: str) -> dict[Any, Any]:
        return self.columns.setdefault(name, {})

    def watch(self, watcher: Watcher) -> None:
        self._watchers += (watcher,)

    def unwatch(self, watcher: Watcher) -> None:
        self._watchers = tuple(each for each in self._watchers if each is not watcher)

    def before_write(self, keys: Collection[Any]) -> None:
        if len(self.rows) > self._list_at:
            self._order = self._order or KeyOrder(self.rows)
            self._order.catch_up()
            self._list_at = len(self.rows) + _UNLISTED
        for watcher in self._watchers:
            watcher.before_write(keys)

    def before_removal(self, key: Any) -> None:
        if self._order:
            self._order.before_removal(key)
            self._list_at -= 1
            if self._order.is_wasteful:
                self._order, self._list_at = None, MANY
        for watcher in self._watchers:
            watcher.before_removal(key)

    def remove(self, key: Hashable) -> None:
        if key in self.rows:
            self.before_removal(key)
            del self.rows[key]
            for column in self.columns.values():
                column.pop(key, None)


class TimedTable(Table):
    """Each key is a pair of a time and anything else, and the earliest are quick to find."""

    def __init__(self) -> None:
        super().__init__()
        self.by_time: dict[Any, dict[tuple[Any, Any], None]] = {}
        self._times: list[Any] = []
        """A heap, which may also hold times that have no keys any more."""

    @property
    def earliest(self) -> Any:
        """Infinity if the table is empty."""
        while self._times and self._times[0] not in self.by_time:
            heapq.heappop(self._times)
        return self._times[0] if self._times else math.inf

    def dismantle(self) -> list[dict[Any, Any] | list[Any]]:
        return [*self.by_time.values(), *super().dismantle()]

    def before_write(self, keys: Collection[Any]) -> None:
        by_time, rows = self.by_time, self.rows
        distinct = dict.fromkeys(keys) if len(keys) > 1 else keys
        for key in distinct:
            if key not in rows:
                if (time := key[0]) not in by_time:
                    by_time[time] = {}
                    heapq.heappush(self._times, time)
                by_time[time][key] = None
        Table.before_write(self, distinct)

    def before_removal(self, key: Any) -> None:
        Table.before_removal(self, key)
        del (keys := self.by_time[key[0]])[key]
        if not keys:
            del self.by_time[key[0]]
            if len(self._times) > 2 * len(self.by_time) + _STALE_TIMES:
                self._times = sorted(self.by_time)

"""What has changed in a store, and reading that out as blocks while the task runs on. No I/O."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import compress, islice, repeat
from operator import is_not
from typing import Any

from streamgrid.records.keyed.tables import MANY, Table, TimedTable
from streamgrid.runner.state.keyed.blocks import Block, Op, pack_list, spare_the_collector
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.runner.state.large_state import LARGE, weigh

_AT_ONCE = 2048
_FEW = 1000
_ABSENT = object()


class Changes:
    """The keys of one table that have been removed, and those that have been written since."""

    def __init__(self, table: Table, *, may_give_up: bool) -> None:
        self.written: dict[Hashable, None] = {}
        self.removed: set[Hashable] = set()
        self.is_whole = False
        """So much has changed that it is no longer tracked, and all of the table counts."""
        self._table, self._may_give_up = table, may_give_up
        self._rows_at_first, self._review_at = len(table.rows), _FEW
        table.watch(self)

    def __len__(self) -> int:
        return len(self._table.rows) if self.is_whole else len(self.written) + len(self.removed)

    def before_write(self, keys: Collection[Hashable]) -> None:
        written = self.written
        for key in keys:
            written[key] = None
        if len(written) > self._review_at:
            self._review_at = len(written) + _FEW
            self._review()

    def before_removal(self, key: Hashable) -> None:
        self.written.pop(key, None)
        self.removed.add(key)
        if not len(self.removed) % _FEW:
            self._review()

    def stop(self) -> None:
        self._table.unwatch(self)

    def give_up(self) -> None:
        self.stop()
        self.written, self.removed, self.is_whole = {}, set(), True

    def add_earlier(self, earlier: "Changes | None") -> None:
        """Takes over changes that came before these. None stands for the whole table."""
        if earlier is None or self.is_whole:
            self.give_up()
            return
        for key in self.removed:
            earlier.written.pop(key, None)
        earlier.written.update(self.written)
        earlier.removed.update(self.removed)
        self.written, self.removed = earlier.written, earlier.removed
        self._rows_at_first = earlier._rows_at_first

    def _review(self) -> None:
        """Growth is no reason to give up, since that would send the older entries again."""
        if (count := len(self.written) + len(self.removed)) > _FEW and self._may_give_up:
            rows = len(self._table.rows)
            if 2 * (count - max(rows - self._rows_at_first, 0)) > rows:
                self.give_up()


class TableReading:
    """The changes of one table, or all of it.

    If it is `pinned`, it reads the values as they were when it began, and so keeps each that is
    about to change. Otherwise it reads whatever each key has when its turn comes.
    """

    def __init__(self, name: str, table: Table, changes: Changes | None, *, pinned: bool) -> None:
        self.changes = changes
        self.count = len(table.rows if changes is None else changes)
        self._name, self._table, self._is_pinned = name, table, pinned
        self._unread = table.keys_in_slices(_AT_ONCE) if changes is None else iter(())
        self._columns = {"": table.rows} | table.columns
        self._kept: dict[str, dict[Hashable, Any]] = {column: {} for column in self._columns}
        if self.count > MANY:
            spare_the_collector()
        if pinned:
            table.watch(self)

    def before_write(self, keys: Collection[Hashable]) -> None:
        wanted = keys if self.changes is None else filter(self.changes.written.__contains__, keys)
        if fresh := set(wanted).difference(self._kept[""]):
            for name, column in self._columns.items():
                absent = None if name else _ABSENT
                self._kept[name].update((key, column.get(key, absent)) for key in fresh)

    def before_removal(self, key: Hashable) -> None:
        self.before_write((key,))

    def close(self) -> None:
        self._table.unwatch(self)

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        """Yields each block, with the number of entries in it."""
        if self.changes is None:
            yield self._block(Op.BEGIN), 0
            for keys in self._unread:
                yield from self._write(keys)
            return
        for keys in _slices(self.changes.removed):
            yield self._block(Op.REMOVE, pack_list(keys)), len(keys)
        if not self._is_pinned:  # a copy keeps what it gets, and removing twice would reorder keys
            self.changes.removed.clear()
        for keys in _slices(self.changes.written):
            yield from self._write(keys)

    def _write(self, keys: list[Hashable]) -> Iterator[tuple[bytes, int]]:
        values = self._read("", keys, _ABSENT)
        if len(keys) > 1 and weigh(values) > LARGE:
            yield from self._write(keys[: len(keys) // 2])
            yield from self._write(keys[len(keys) // 2 :])
            return
        count, present = len(keys), [*map(is_not, values, repeat(_ABSENT))]
        if not all(present):
            keys, values = [*compress(keys, present)], [*compress(values, present)]
        columns = {
            name: pack_list(self._read(name, keys, None))
            for name, column in self._columns.items()
            if name and (column or self._kept[name])
        }
        yield self._block(Op.WRITE, pack_list(keys), pack_list(values), columns), count

    def _read(self, column: str, keys: list[Hashable], absent: object) -> list[Any]:
        values = map(self._columns[column].get, keys, [absent] * len(keys))
        return [*(map(kept.get, keys, values) if (kept := self._kept[column]) else values)]

    def _block(self, op: Op, *lists: Any) -> bytes:
        return Block(op, self._name, isinstance(self._table, TimedTable), *lists).pack()


class Capture:
    """A reading of every table of a store, all begun at one instant. Close it after use."""

    def __init__(self, readings: dict[str, TableReading]) -> None:
        self.readings = readings
        self.count = sum(each.count for each in readings.values())
        self.is_whole = all(each.changes is None for each in readings.values())
        self.is_empty = not (self.count or any(each.changes is None for each in readings.values()))

    @classmethod
    def of_all(cls, store: KeyedStore) -> "Capture":
        tables = store.tables.items()
        return cls({name: TableReading(name, each, None, pinned=False) for name, each in tables})

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        for reading in self.readings.values():
            yield from reading.blocks()

    def close(self) -> None:
        for reading in self.readings.values():
            reading.close()


class Tracker:
    """What one copy of a store lacks. A table that it is not tracking is lacking as a whole."""

    def __init__(self, store: KeyedStore, *, may_give_up: bool) -> None:
        self.changes: dict[str, Changes] = {}
        self._store, self._may_give_up = store, may_give_up

    @property
    def count(self) -> int:
        tables = self._store.tables.items()
        return sum(len(self.changes.get(name, table.rows)) for name, table in tables)

    def begin(self) -> None:
        """Takes the copy to lack nothing."""
        self.reset()
        for name, table in self._store.tables.items():
            self.changes[name] = Changes(table, may_give_up=self._may_give_up)

    def reset(self) -> None:
        """Takes the copy to lack everything."""
        while self.changes:
            self.changes.popitem()[1].stop()

    def capture(self, *, pinned: bool) -> Capture:
        """Returns what the copy lacks, and takes it to be about to get that."""
        known = {name: each for name, each in self.changes.items() if not each.is_whole}
        self.begin()
        return Capture(
            {
                name: TableReading(name, table, known.get(name), pinned=pinned)
                for name, table in self._store.tables.items()
            }
        )

    def take_back(self, capture: Capture) -> None:
        """The copy did not get the latest capture after all, or only some of it."""
        capture.close()
        for name, reading in capture.readings.items():
            if name in self.changes:
                self.changes[name].add_earlier(reading.changes)


def _slices(keys: Iterable[Hashable]) -> Iterator[list[Hashable]]:
    rest = iter(keys)
    while some := [*islice(rest, _AT_ONCE)]:
        yield some

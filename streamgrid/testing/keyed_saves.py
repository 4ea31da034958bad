"""Saves keyed state as checkpoints do, and checks that the saves add up to what the task holds."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from streamgrid.protocol import value_codec
from streamgrid.records.keyed.tables import Table
from streamgrid.runner.state.keyed.blocks import BlockReader
from streamgrid.runner.state.keyed.changes import Tracker
from streamgrid.runner.state.keyed.mapping import KeyedMapping
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.testing.differences import same

_REMEMBERED = 1000
"""So many of the latest closed values are compared again at later saves."""


class KeyedSaves:
    def __init__(self, blocks: tuple[bytes, ...]) -> None:
        self.blocks = blocks
        """A base, and then the changes up to each later save."""
        self.store, self._sum = _WatchedStore(), KeyedStore()
        for store in self.store, self._sum:
            BlockReader(store).feed(b"".join(blocks))
        self._tracker = Tracker(self.store, may_give_up=True)
        self._tracker.begin()

    def save(self) -> str | None:
        """Call this just after a flush. Describes a change that the saves lack, if there is one."""
        changes = self._tracker.capture(pinned=False)
        blocks = tuple(block for block, _ in changes.blocks())
        self.blocks = blocks if changes.is_whole else self.blocks + blocks
        BlockReader(self._sum).feed(b"".join(blocks))
        return next(self._missed(), None)

    def _missed(self) -> Iterator[str]:
        for name, table in self.store.tables.items():
            saved = self._sum.tables.get(name, Table())
            keys = [*_differing(table.rows, saved.rows)]
            for column, values in table.columns.items():
                keys += _differing(values, saved.columns.get(column, {}))
            if name in self.store.open:
                keys += self.store.open[name].changed_since_saved(saved.rows)
            for key in keys:
                yield f"the key {key!r:.80} of its keyed state {name!r} is not as it was saved"


class _OpenValues(dict[Hashable, Any]):
    """Keeps each value that its mapping closes, as one that the task can no longer reach."""

    def __init__(self) -> None:
        self._closed: list[tuple[Hashable, Any, Any]] = []

    def __delitem__(self, key: Hashable) -> None:
        value = self.pop(key)
        self._closed.append((key, value, deepcopy(value)))

    def changed_since_saved(self, rows: Mapping[Hashable, Any]) -> Iterator[Hashable]:
        for key, value in self.items():
            if type(row := rows.get(key)) is not bytes or not same(value, value_codec.decode(row)):
                yield key
        yield from (key for key, value, as_closed in self._closed if not same(value, as_closed))
        del self._closed[:-_REMEMBERED]


class _WatchedStore(KeyedStore):
    def __init__(self) -> None:
        super().__init__()
        self.open: dict[str, _OpenValues] = {}

    def mapping(self, name: str, check_key: Callable[[Any], None]) -> KeyedMapping:
        mapping = super().mapping(name, check_key)
        if name not in self.open:
            mapping.open = self.open[name] = _OpenValues()
        return mapping


def _differing(live: Mapping[Hashable, Any], saved: Mapping[Hashable, Any]) -> Iterator[Hashable]:
    if live != saved:
        yield from live.keys() ^ saved.keys()
        yield from (key for key in live if key in saved and not same(live[key], saved[key]))

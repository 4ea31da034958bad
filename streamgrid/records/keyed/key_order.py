"""The keys of a large dict, in a form that can be read in slices while the dict changes.

A dict's own iterator fails once a key is added, and listing millions of keys in one go would stop
the stream. So the list is kept up as the dict grows, from the dict's end, where the new keys are.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any


class KeyOrder:
    def __init__(self, rows: dict[Any, Any]) -> None:
        self.added: list[Hashable] = [*rows]
        self.removed: list[Hashable] = []
        """Each cancels the first mention in `added` that is not yet cancelled. Both only grow."""
        self._rows = rows

    @property
    def is_wasteful(self) -> bool:
        return 2 * len(self.removed) > len(self._rows)

    def catch_up(self) -> None:
        if new := len(self._rows) + len(self.removed) - len(self.added):
            self.added += reversed([*islice(reversed(self._rows), new)])

    def before_removal(self, key: Hashable) -> None:
        self.catch_up()
        self.removed.append(key)

    def slices(self, size: int) -> Iterator[list[Hashable]]:
        """The keys as they are now, oldest first. No step takes long, so some slices are empty."""
        self.catch_up()
        return self._slices(size, len(self.added), len(self.removed))

    def _slices(self, size: int, added: int, removed: int) -> Iterator[list[Hashable]]:
        cancelled = Counter[Hashable]()

        def stands(key: Hashable) -> bool:
            if key not in cancelled:
                return True
            if (count := cancelled.pop(key)) > 1:
                cancelled[key] = count - 1
            return False

        for at in range(0, removed, size):
            cancelled.update(self.removed[at : min(at + size, removed)])
            yield []
        for at in range(0, added, size):
            keys = self.added[at : min(at + size, added)]
            yield [*filter(stands, keys)] if cancelled else keys

"""The dict that `ctx.keyed` returns.

Its table holds numbers and text as they are, and any other value encoded. A value that the task
has been given or has stored is *open*, since the task may change it in place. A flush encodes each
open value again, which shows whether it has changed. The value stays open for as long as anything
else refers to any part of it, so no change can be missed.
"""

import gc
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from types import NoneType
from typing import Any

from streamgrid.protocol import value_codec
from streamgrid.protocol.value_codec import UnencodableError
from streamgrid.records.keyed.tables import Table

MOST_OPEN = 4096
"""With more open values than this, a flush would hold up the stream."""
_AS_THEY_ARE = frozenset({NoneType, bool, int, float, str})
_MUTABLE = frozenset({dict, list, set, bytearray, deque, Counter, OrderedDict, defaultdict})
_NESTS = _MUTABLE | {tuple}
_ABSENT: Any = object()


class KeyedMapping(MutableMapping[Any, Any]):
    def __init__(self, name: str, table: Table, check_key: Callable[[Any], None]) -> None:
        self.open: dict[Hashable, Any] = {}
        self._name, self._table, self._rows, self._check_key = name, table, table.rows, check_key
        self._flush_at = MOST_OPEN

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __repr__(self) -> str:
        return f"<ctx.keyed({self._name!r}) with {len(self)} keys>"

    def __getitem__(self, key: Hashable) -> Any:
        if (value := self.get(key, _ABSENT)) is _ABSENT:
            raise KeyError(key)
        return value

    def get(self, key: Hashable, default: Any = None, /) -> Any:
        if self.open and key in self.open:
            return self.open[key]
        if (value := self._rows.get(key, _ABSENT)) is _ABSENT:
            return default
        if type(value) is bytes and type(value := value_codec.decode(value)) in _NESTS:
            self._keep_open(key, value)
        return value

    def __setitem__(self, key: Hashable, value: Any) -> None:
        if is_new := key not in self._rows:
            self._check_key(key)
        if (kind := type(value)) in _AS_THEY_ARE or kind is bytes:
            self.open.pop(key, None)
            self._table.before_write((key,))
            self._rows[key] = value_codec.encode_plain(value) if kind is bytes else value
            return
        if is_new:  # it takes its place in the order now, and its value at the next flush
            self._table.before_write((key,))
            self._rows[key] = None
        self._keep_open(key, value)

    def __delitem__(self, key: Hashable) -> None:
        if key not in self._rows:
            raise KeyError(key)
        self.open.pop(key, None)
        self._table.remove(key)

    def popitem(self) -> tuple[Any, Any]:
        if not self._rows:
            raise KeyError("popitem(): the keyed state is empty")
        key = next(reversed(self._rows))
        return key, self.pop(key)

    def clear(self) -> None:
        for key in list(self._rows):
            del self[key]

    def flush(self) -> UnencodableError | None:
        """Puts the open values into the table. One that cannot travel stays open, and is named."""
        changed, failure = {}, None
        for key in list(self.open):
            try:
                data = value_codec.encode_quickly(self.open[key])
            except UnencodableError:
                failure = failure or self._explain(key)
                continue
            if type(before := self._rows[key]) is not bytes or data != before:
                changed[key] = data
            if not _is_shared([self.open[key]]):
                del self.open[key]
        self._table.before_write(changed)
        self._rows.update(changed)
        self._flush_at = MOST_OPEN + 2 * len(self.open)
        return failure

    def _keep_open(self, key: Hashable, value: Any) -> None:
        if len(self.open) >= self._flush_at:
            self.flush()
        self.open[key] = value

    def _explain(self, key: Hashable) -> UnencodableError | None:
        try:
            value_codec.encode(self.open[key], f"ctx.keyed({self._name!r})[{key!r:.80}]")
        except UnencodableError as error:
            return error.with_traceback(None)
        return None


def _references(level: list[Any]) -> list[int]:
    return [*map(sys.getrefcount, level)]


def _references_of_unshared() -> int:
    holder: list[list[None]] = [[]]
    return _references([holder[0]])[0]


_UNSHARED = _references_of_unshared()


def _is_shared(level: list[Any]) -> bool:
    """Whether a part that can change has a reference from more than its container and `level`."""
    while level:
        counts = _references(level)
        if max(counts) > _UNSHARED and any(
            count > _UNSHARED and _can_change(part)
            for part, count in zip(level, counts, strict=True)
        ):
            return True
        level = [part for part in gc.get_referents(*level) if type(part) in _NESTS]
    return False


def _can_change(part: object) -> bool:
    return any(map(_can_change, part)) if type(part) is tuple else type(part) in _MUTABLE

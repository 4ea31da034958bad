"""Fields of a record by name, at any depth: finding, renaming, keeping and dropping them.

A name with dots stands for the field of that very name, and also for each path into nested records
that it spells. Nothing here changes what is nested in a record, since other records may share that.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

Record = dict[str, Any]
Path = tuple[str, ...]
_SEQUENCES = (list, tuple)


def values_at(value: Any, name: str) -> Iterator[Any]:
    """All that the name stands for, even in the items of lists."""
    if isinstance(value, dict):
        if name in value:
            yield value[name]
        for outer, inner in _cuts(name):
            yield from values_at(value.get(outer), inner)
    elif isinstance(value, _SEQUENCES):
        for item in value:
            yield from values_at(item, name)


def without(value: Any, names: Iterable[str]) -> Any:
    """A copy that lacks all that the names stand for, even in the items of lists."""
    if isinstance(value, _SEQUENCES):
        return [without(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    rest = value.copy()
    for name in names:
        rest.pop(name, None)
        if "." in name:
            for outer, inner in _cuts(name):
                if outer in rest:
                    rest[outer] = without(rest[outer], (inner,))
    return rest


def only(record: Record, names: tuple[str, ...]) -> Record:
    """A copy with just what the names stand for, in their order."""
    kept = {}
    for key, inner in _branches(names).items():
        if key in record and (inner is None or isinstance(record[key], (dict, *_SEQUENCES))):
            kept[key] = record[key] if inner is None else _only_within(record[key], inner)
    return kept


def renamed(record: Record, names: Mapping[str, str]) -> Record:
    """All are renamed at once. A top-level field keeps its place, and a nested one comes last."""
    lifted = {}
    for old, new in names.items():
        if "." in old and old not in record and (found := find(record, old)):
            lifted[old, new] = found[1]
    if lifted:
        record = without(record, [old for old, _ in lifted])
    taken = {new for old, new in names.items() if old in record}
    result = {
        names.get(key, key): value
        for key, value in record.items()
        if key in names or key not in taken
    }
    return result | {new: value for (_, new), value in lifted.items()} if lifted else result


def exploded(record: Record, name: str) -> list[Record]:
    """A record for each item of the field, or one with None if it has none. Raises TypeError."""
    path, items = find(record, name) or ((), None)
    if items is None:
        return [record]
    if not isinstance(items, _SEQUENCES):
        raise TypeError(f'explode takes a list, but "{name}" is of type {type(items).__name__}')
    return [_with(record, path, item) for item in items or [None]]


def find(record: Record, name: str) -> tuple[Path, Any] | None:
    """The first path that the name spells through dicts alone, and the value there."""
    if name in record:
        return (name,), record[name]
    for outer, inner in _cuts(name):
        if isinstance(nested := record.get(outer), dict) and (found := find(nested, inner)):
            return (outer, *found[0]), found[1]
    return None


def is_within(name: str, outers: Iterable[str]) -> bool:
    """Whether the name is one of `outers`, or that of a field inside one."""
    return any(name == outer or name.startswith(f"{outer}.") for outer in outers)


def _with(record: Record, path: Sequence[str], value: Any) -> Record:
    return record | {path[0]: _with(record[path[0]], path[1:], value) if path[1:] else value}


def _only_within(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, _SEQUENCES):
        return [_only_within(item, names) for item in value]
    return only(value, names) if isinstance(value, dict) else None


@lru_cache(1024)
def _branches(names: tuple[str, ...]) -> dict[str, tuple[str, ...] | None]:
    """For each key that the names may begin with, the names within it, or None for all of it."""
    branches: dict[str, tuple[str, ...] | None] = {}
    for name in names:
        branches[name] = None
        for outer, inner in _cuts(name):
            if (earlier := branches.get(outer, ())) is not None:
                branches[outer] = (*earlier, inner)
    return branches


@lru_cache(1024)
def _cuts(name: str) -> list[tuple[str, str]]:
    return [(name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == "."]

"""What has been done to a disk, and what a power cut may leave of it. No I/O.

A *history* is a list of events since the disk was empty. Files and folders are numbered *nodes*.

- A file's data and mode are certain once the file is synced. Until then each write may be lost,
  cut short or left as zeros, whatever becomes of the others.
- A name is certain once its folder is synced, and syncing what it names does nothing for it.
- A rename is atomic, and is certain only once both of its folders are synced.
- Changes to one name keep their order, and a folder is removed only after what was in it.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

ROOT = 0
_RANDOM_CUTS = 3


@dataclass(frozen=True)
class Create:
    node: int
    mode: int
    """This includes the type, as `st_mode` does."""
    mtime: int


@dataclass(frozen=True)
class Write:
    node: int
    offset: int
    data: bytes
    mtime: int


@dataclass(frozen=True)
class Truncate:
    node: int
    size: int
    mtime: int


@dataclass(frozen=True)
class Chmod:
    node: int
    mode: int


@dataclass(frozen=True)
class Rename:
    """A creation or a link has no `old`, and a removal no `new`. Each is a folder and a name."""

    node: int
    old: tuple[int, str] | None
    new: tuple[int, str] | None

    @property
    def places(self):
        return {self.old, self.new} - {None}

    @property
    def folders(self):
        return {folder for folder, _ in self.places}

    def must_follow(self, earlier):
        return self.places & earlier.places or (not self.new and self.node in earlier.folders)


@dataclass(frozen=True)
class Sync:
    node: int


@dataclass(frozen=True)
class Promise:
    """The world has been told something that must outlast any crash from now on."""

    value: object


@dataclass(frozen=True)
class Boot:
    """All that comes before this is on the disk."""


class Entry(NamedTuple):
    path: str
    node: int
    mode: int
    data: bytes
    mtime: int


def promised(history):
    return next((each.value for each in reversed(history) if isinstance(each, Promise)), None)


def tree(history):
    """Every file and folder that has a path, with folders ahead of what is in them."""
    modes, mtimes, data, names = {}, {}, defaultdict(bytes), defaultdict(dict)
    for event in history:
        match event:
            case Create(node, mode, mtime):
                modes[node], mtimes[node] = mode, mtime
            case Chmod(node, mode):
                modes[node] = mode
            case Write(node, offset, new, mtime):
                old = data[node].ljust(offset, b"\0")
                data[node], mtimes[node] = old[:offset] + new + old[offset + len(new) :], mtime
            case Truncate(node, size, mtime):
                data[node], mtimes[node] = data[node][:size].ljust(size, b"\0"), mtime
            case Rename(node, old, new):
                if old:
                    del names[old[0]][old[1]]
                if new:
                    names[new[0]][new[1]] = node

    def walk(folder, prefix):
        for name, node in sorted(names[folder].items()):
            yield Entry(prefix + name, node, modes[node], data[node], mtimes[node])
            yield from walk(node, f"{prefix}{name}/")

    return list(walk(ROOT, ""))


def unsynced(history):
    """Maps the index of each change that may be lost to it and those that it cannot do without."""
    awaited, needs = {}, {}
    for index, event in enumerate(history):
        match event:
            case Write(node) | Truncate(node) | Chmod(node):
                awaited[index], needs[index] = {node}, {index}
            case Rename():
                renames = (each for each in needs if isinstance(history[each], Rename))
                earlier = [needs[each] for each in renames if event.must_follow(history[each])]
                awaited[index], needs[index] = event.folders, {index}.union(*earlier)
            case Sync(node):
                for each in needs:
                    awaited[each].discard(node)
                certain = set().union(*(needs[each] for each in needs if not awaited[each]))
                needs = {each: needs[each] - certain for each in needs.keys() - certain}
            case Boot():
                needs = {}
    return dict(sorted(needs.items()))


def power_cuts(history, random):
    """Yields histories that a power cut at the end of this one may leave.

    Of the unsynced changes these keep none, all, each alone, all but each, and a few random sets.
    """
    needs = unsynced(history)
    choices = [set(), set(needs), *needs.values(), *(_all_but(each, needs) for each in needs)]
    for kept in dict.fromkeys(map(frozenset, choices)):
        yield _after_cut(history, {each: history[each] for each in kept}, needs)
    for _ in range(_RANDOM_CUTS if needs else 0):
        kept = set().union(*(needs[each] for each in needs if random.random() < 0.7))
        torn = {each: _torn(history[each], random) for each in sorted(kept)}
        yield _after_cut(history, torn, needs)


def cuts_of_leftovers(history, killed_at):
    """Yields the power cuts that lose what was unsynced when an earlier process was killed."""
    needs = unsynced(history)
    if leftovers := [each for each in needs if each < killed_at]:
        for kept in (set(), *(_all_but(each, needs) for each in leftovers)):
            yield _after_cut(history, {each: history[each] for each in kept}, needs)


def _all_but(lost, needs):
    return {each for each in needs if lost not in needs[each]}


def _after_cut(history, kept, uncertain):
    events = (kept.get(at) if at in uncertain else event for at, event in enumerate(history))
    return [*filter(None, events), Boot()]


def _torn(change, random):
    if not isinstance(change, Write):
        return change
    part = change.data[: random.randrange(len(change.data))]
    with_zeros = part.ljust(len(change.data), b"\0")
    return replace(change, data=random.choice([change.data, part, with_zeros]))

"""The files that a path with wildcards stands for, and which instance reads each.

Links are followed. Each file or folder is given once, under the name that takes the fewest links.
"""

import errno
import heapq
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from streamgrid.files import posix_fnmatch
from streamgrid.files.confinement import UNCONFINED, Confinement

LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_WILDCARD = re.compile(r"[*?[]")
_NUMBER = re.compile(r"[0-9]+")


class Listing(NamedTuple):
    paths: list[str]
    """The matching paths, in order of name."""
    unlisted: dict[str, OSError]
    """The places that could not be listed, and so may hide more matches."""
    hard_links: dict[str, str]
    """The names that are left out, each with the name under which its file is listed."""


class _Step(NamedTuple):
    links: int
    """The number of symbolic links that the path goes through."""
    path: str
    rest: tuple[str, ...]
    """The parts of the pattern that are still to match."""


def files(pattern: str, confinement: Confinement = UNCONFINED) -> Listing:
    """A path that exists under that very name is not taken for a pattern."""
    return _Walk(pattern, False, confinement).listing if is_glob(pattern) else _just(pattern)


def folders(pattern: str, confinement: Confinement) -> Listing:
    return _Walk(pattern, True, confinement).listing if is_glob(pattern) else _just(pattern)


def _just(path: str) -> Listing:
    return Listing([path], {}, {})


def is_glob(path: str) -> bool:
    return bool(_WILDCARD.search(path)) and not os.path.lexists(path)


def fits(name: str, pattern: str) -> bool:
    is_hidden = name.startswith(".") and not pattern.startswith(".")
    return name == pattern or (not is_hidden and posix_fnmatch.matches(name, pattern))


def reader_of(path: str, readers: int) -> int:
    """Goes by the name alone, so that instances always agree. Numbered files alternate."""
    numbers = sum(map(int, _NUMBER.findall(path)))
    return (numbers + zlib.crc32(os.fsencode(_NUMBER.sub("", path)))) % readers


class _Walk:
    def __init__(self, pattern: str, wants_folders: bool, confinement: Confinement) -> None:
        self._confinement = confinement
        self.listing, self._wants_folders = Listing([], {}, {}), wants_folders
        self._reached: dict[tuple[int, int, int], _Step] = {}
        root = next(folder for folder in Path(pattern).parents if os.path.isdir(folder))
        parts = Path(pattern).relative_to(root).parts
        if parts[-1] == "**" and not wants_folders:
            parts = (*parts, "*")
        self._steps = [_Step(0, str(root), parts)]
        while self._steps:
            step = heapq.heappop(self._steps)
            try:
                self._take(step)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR) or os.path.islink(step.path):
                    self.listing.unlisted[step.path] = error
        self.listing.paths.sort()

    def _take(self, step: _Step) -> None:
        status = self._status(step)
        if stat.S_ISDIR(status.st_mode) != (bool(step.rest) or self._wants_folders):
            return
        first = self._reached.setdefault((status.st_dev, status.st_ino, len(step.rest)), step)
        if first is not step:
            if not (step.rest or step.links) and first.path != step.path:
                self.listing.hard_links[step.path] = first.path
        elif step.rest:
            for later in self._steps_from(step):
                heapq.heappush(self._steps, later)
        else:
            self.listing.paths.append(step.path)

    def _status(self, step: _Step) -> os.stat_result:
        """A broken link that matches is listed, since opening it will say what is missing."""
        try:
            return self._confinement.status(step.path)
        except FileNotFoundError:
            if step.rest or self._wants_folders:
                raise
            return os.lstat(step.path)

    def _steps_from(self, step: _Step) -> Iterator[_Step]:
        part, rest = step.rest[0], step.rest[1:]
        if not _WILDCARD.search(part):
            path = os.path.join(step.path, part)
            yield _Step(step.links + os.path.islink(path), path, rest)
            return
        if part == "**":
            yield step._replace(rest=rest)
            rest = step.rest
        with self._confinement.scanning(step.path) as entries:
            for entry in entries:
                may_be_folder = entry.is_symlink() or entry.is_dir()
                if (may_be_folder or not rest) and fits(entry.name, part):
                    path = os.path.join(step.path, entry.name)
                    yield _Step(step.links + entry.is_symlink(), path, rest)

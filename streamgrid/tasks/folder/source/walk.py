"""Lists the source, one folder at a time and in sorted order."""

import errno
import os
import sqlite3
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from streamgrid.tasks.folder import staging_names
from streamgrid.tasks.folder.attributes import describe
from streamgrid.tasks.folder.events import Problem
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.tasks.folder.messages import Entry, Listing
from streamgrid.tasks.folder.source import removal
from streamgrid.tasks.folder.tree import Tree, is_empty, join, names_in, status_of

TABLE = "inodes (identity TEXT PRIMARY KEY, path BLOB) WITHOUT ROWID"
CHUNK = 500
VANISHED = "has vanished"
GONE = FileNotFoundError, NotADirectoryError
_READABLE = stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH


class Scope(NamedTuple):
    """What a pass compares, and how."""

    verifies: bool
    is_complete: bool = True
    selects: Callable[[bytes, os.stat_result], bool] | None = None


class Walker:
    def __init__(
        self, tree: Tree, excludes: Excludes, scratch: sqlite3.Connection, *, removes: bool
    ) -> None:
        self.unreadable: bytes | None = None
        """The first path that could not be read."""
        self.removes = removes
        self._tree, self._excludes, self._scratch = tree, excludes, scratch
        self._reads_anything = os.geteuid() == 0

    def obstacle(self) -> str | None:
        """Why what has been listed may be less than the source really has."""
        if self.unreadable is not None:
            return "a part of the source cannot be read"
        return "the source is empty" if is_empty(self._tree.root) else None

    def walk(self, scope: Scope) -> Generator[Listing | Problem]:
        ahead = [b""]
        while ahead:
            folders = yield from self.list(path := ahead.pop(), scope)
            ahead += (join(path, name) for name in reversed(folders))

    def list(
        self, path: bytes, scope: Scope, lingering: Sequence[bytes] = ()
    ) -> Generator[Listing | Problem, None, Sequence[bytes]]:
        """Returns the names of the folders in it. What is `lingering` is not yet to be deleted."""
        folders: list[bytes] = []
        try:
            with self._tree.holding(path) as folder:
                names = self.names(folder)
                own = describe(os.fstat(folder), folder)
                own.name = path
                for at in range(0, len(names) or 1, CHUNK):
                    is_last = at + CHUNK >= len(names)
                    listing = Listing(own, [], [], [], is_last, scope.is_complete, scope.verifies)
                    yield from self._fill(listing, folder, names[at : at + CHUNK], scope)
                    listing.others += lingering if is_last else ()
                    folders += listing.folders
                    if not scope.is_complete:
                        listing.others.clear()
                    yield listing
        except OSError as error:
            yield self._problem(path, error)
        return folders

    def names(self, folder: int) -> Sequence[bytes]:
        """Leaves out what another sync is still writing into the source."""
        if only := self._tree.only:
            if (status := status_of(folder, only)) and stat.S_ISDIR(status.st_mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            return [only]
        names = (name for name in names_in(folder) if not staging_names.is_hidden(name))
        # A name that is removed and made again meanwhile can come twice.
        return sorted({*(removal.put_back(folder, [*names]) if self.removes else names)})

    def is_excluded(self, path: bytes, name: bytes, status: os.stat_result) -> bool:
        return bool(self._excludes.patterns) and self._excludes.cover(
            join(path, name), is_folder=stat.S_ISDIR(status.st_mode)
        )

    def _fill(
        self, listing: Listing, folder: int, names: Sequence[bytes], scope: Scope
    ) -> Iterator[Problem]:
        path = listing.folder.name
        for name in names:
            try:
                status = os.lstat(name, dir_fd=folder)
                if self.is_excluded(path, name, status):
                    continue
                if stat.S_ISDIR(status.st_mode):
                    listing.folders.append(name)
                elif scope.selects and not scope.selects(join(path, name), status):
                    listing.others.append(name)
                else:
                    listing.entries.append(self._entry(path, folder, name, status))
            except OSError as error:
                listing.others.append(name)
                if not self._excludes.cover(join(path, name), is_folder=True):
                    yield self._problem(join(path, name), error)

    def _entry(self, path: bytes, folder: int, name: bytes, status: os.stat_result) -> Entry:
        is_sure = self._reads_anything or status.st_mode & _READABLE == _READABLE
        if (
            not is_sure
            and stat.S_ISREG(status.st_mode)
            and not os.access(name, os.R_OK, dir_fd=folder)
        ):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        entry = describe(status, folder, name)
        if status.st_nlink > 1:
            entry.first = self._first_link(join(path, name), status)
        return entry

    def _first_link(self, path: bytes, status: os.stat_result) -> bytes:
        identity = f"{status.st_dev}:{status.st_ino}"
        query = "SELECT path FROM inodes WHERE identity = ?"
        for (first,) in self._scratch.execute(query, [identity]).fetchall():
            try:
                if (
                    first != path
                    and (found := self._tree.status(first))
                    and os.path.samestat(found, status)
                ):
                    return bytes(first)
            except OSError:
                break
        self._scratch.execute("REPLACE INTO inodes VALUES (?, ?)", [identity, path])
        return b""

    def _problem(self, path: bytes, error: OSError) -> Problem:
        if path and isinstance(error, GONE):
            return Problem(path, VANISHED)
        self.unreadable = self.unreadable or path
        return Problem.of(path, "read", error)

"""Finds the files that have changed, and lists each once it has been seen to stay the same.

It polls, since notifications miss what another machine writes to a share, and have limits. Folders
that have lately changed are *active*, and are looked at more often than the whole tree is. It goes
by its own monotonic clock, and never by what a file's times say of its age.
"""

import math
import os
import sqlite3
import stat
import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from streamgrid.tasks.folder.events import Problem
from streamgrid.tasks.folder.messages import Listing
from streamgrid.tasks.folder.source.walk import CHUNK, GONE, Scope, Walker
from streamgrid.tasks.folder.tree import Tree, join

TABLES = (
    "seen (folder, name, version, since, PRIMARY KEY (folder, name)) WITHOUT ROWID",
    "listed (folder PRIMARY KEY) WITHOUT ROWID",
)
"""`since` is when a version was first seen, until it is listed. A folder's own row has no name."""

_FOLDER, _MISSING, _UNREADABLE = range(3)
"""The versions of what is not a file that can be looked at."""
_AFTER_ANY_NAME = b"\xff" * 1024
_ACTIVE_FOR = 60.0
_REST_AFTER_ACTIVE, _REST_AFTER_ALL = 4, 20
"""A round is followed by so many times its length of rest."""
_COMPARE_EVERY, _RETRY_AFTER = 3600.0, 60.0


class _Sighting(NamedTuple):
    is_due: bool = False
    folders: Sequence[bytes] = ()
    """The folders in it that this round is to look at too."""


class Watcher:
    def __init__(
        self, tree: Tree, walker: Walker, scratch: sqlite3.Connection, settle: float
    ) -> None:
        self.next_round_at = 0.0
        self._tree, self._walker, self._scratch, self._settle = tree, walker, scratch, settle
        self._tick = min(max(settle / 4, 0.05), 1.0)
        self._active: dict[bytes, float] = {}
        self._failed: set[bytes] = set()
        self._survey_at = self._survey_rest = 0.0
        self._compare_at = time.monotonic() + _COMPARE_EVERY

    def retry_soon(self) -> None:
        """Brings forward the next comparison of everything, since something was left undone."""
        soon = time.monotonic() + max(_RETRY_AFTER, 4 * self._survey_rest)
        self._compare_at = min(self._compare_at, soon)

    def round(self, scope: Scope) -> Generator[Listing | Problem | None]:
        """Yields None now and then, so that its caller can do other things."""
        began = time.monotonic()
        if compares_all := began >= self._compare_at:
            self._start_over(began)
            scope = scope._replace(is_complete=True, verifies=self._walker.removes)
        is_survey, cutoff = compares_all or began >= self._survey_at, began - self._settle
        scope = scope._replace(selects=partial(self._is_due, scope, cutoff))
        ahead = [b""] if is_survey else sorted(self._active, reverse=True)
        spent = 0.0
        while ahead:
            looked_at = time.monotonic()
            sighting = yield from self._look_at(path := ahead.pop(), cutoff, is_survey)
            spent += time.monotonic() - looked_at
            if sighting.is_due:
                yield from self._list(path, scope, cutoff)
            ahead += (join(path, name) for name in reversed(sighting.folders))
        now = time.monotonic()
        if is_survey:
            self._survey_rest = max(self._tick, _REST_AFTER_ALL * spent)
            self._survey_at = now + self._survey_rest
        self.next_round_at = now + max(self._tick, 0 if is_survey else _REST_AFTER_ACTIVE * spent)

    def _start_over(self, now: float) -> None:
        self._scratch.execute("UPDATE seen SET since = ? WHERE since IS NULL", [-math.inf])
        self._compare_at, self._walker.unreadable = now + _COMPARE_EVERY, None
        self._scratch.execute("DELETE FROM listed")
        self._failed.clear()

    def _look_at(
        self, path: bytes, cutoff: float, is_survey: bool
    ) -> Generator[None, None, _Sighting]:
        folders: list[bytes] = []
        earliest = math.inf
        try:
            with self._tree.holding(path) as folder:
                names = [b"", *self._walker.names(folder)]
                for at in range(0, len(names), CHUNK):
                    found = self._versions(path, folder, names[at : at + CHUNK])
                    end = names[at + CHUNK] if at + CHUNK < len(names) else _AFTER_ANY_NAME
                    changed, since = self._record(path, found, names[at], end)
                    among = found if is_survey else changed
                    folders += (name for name in among if found.get(name) == _FOLDER)
                    earliest = min(earliest, since)
                    yield
        except OSError as error:
            self._active.pop(path, None)
            if isinstance(error, GONE) or path in self._failed:
                return _Sighting()
            self._failed.add(path)
            return _Sighting(is_due=True)  # so that the listing says what is wrong
        self._failed.discard(path)
        if earliest < math.inf:
            self._active.setdefault(path, 0.0)
        elif self._active.get(path, math.inf) < time.monotonic():
            del self._active[path]
        return _Sighting(earliest <= cutoff, folders)

    def _versions(self, path: bytes, folder: int, names: Sequence[bytes]) -> dict[bytes, int]:
        versions = {}
        for name in names:
            try:
                status = os.lstat(name, dir_fd=folder) if name else os.fstat(folder)
            except OSError as error:
                if not isinstance(error, GONE):
                    versions[name] = _UNREADABLE
                continue
            if not (name and self._walker.is_excluded(path, name, status)):
                is_folder = name and stat.S_ISDIR(status.st_mode)
                versions[name] = _FOLDER if is_folder else _version(status)
        return versions

    def _record(
        self, path: bytes, found: dict[bytes, int], start: bytes, end: bytes
    ) -> tuple[list[bytes], float]:
        """Returns the names that have changed, and the earliest `since` in this range of names."""
        query = "SELECT name, version, since FROM seen WHERE folder = ? AND name >= ? AND name < ?"
        rows = self._scratch.execute(query, [path, start, end]).fetchall()
        known, now = {name: version for name, version, _ in rows}, time.monotonic()
        present = dict.fromkeys(known, _MISSING) | found
        changed = [name for name, version in present.items() if known.get(name) != version]
        self._scratch.executemany(
            "REPLACE INTO seen VALUES (?, ?, ?, ?)",
            ((path, name, present[name], now) for name in changed),
        )
        for inner in (join(path, name) for name in changed if known.get(name) == _FOLDER):
            forget = "DELETE FROM seen WHERE folder = ? OR folder BETWEEN ? AND ?"
            self._scratch.execute(forget, [inner, inner + b"/", inner + b"/" + _AFTER_ANY_NAME])
        if changed and known:
            self._active[path] = now + _ACTIVE_FOR
        waiting = (
            since for name, version, since in rows if since is not None and present[name] == version
        )
        return changed, min(waiting, default=now if changed else math.inf)

    def _list(self, path: bytes, scope: Scope, cutoff: float) -> Iterator[Listing | Problem]:
        """A missing name must settle too, so a renamed file is not deleted before it is sent."""
        query = "SELECT name FROM seen WHERE folder = ? AND version = ? AND since > ?"
        lingering = [name for (name,) in self._scratch.execute(query, [path, _MISSING, cutoff])]
        settled = "WHERE folder = ? AND since <= ?"
        query = f"SELECT name FROM seen {settled} AND version = {_MISSING} LIMIT {CHUNK}"
        gone = [name for (name,) in self._scratch.execute(query, [path, cutoff])]
        if self._scratch.execute("INSERT OR IGNORE INTO listed VALUES (?)", [path]).rowcount:
            scope = scope._replace(is_complete=True)  # which clears what earlier runs have left
        for each in self._walker.list(path, scope, lingering):
            if isinstance(each, Listing) and each.is_last:
                each.gone = gone
            yield each
        self._scratch.execute(
            f"DELETE FROM seen {settled} AND version = {_MISSING}", [path, cutoff]
        )
        self._scratch.execute(f"UPDATE seen SET since = NULL {settled}", [path, cutoff])

    def _is_due(self, scope: Scope, cutoff: float, path: bytes, status: os.stat_result) -> bool:
        folder, _, name = path.rpartition(b"/")
        query = "SELECT 1 FROM seen WHERE folder = ? AND name = ? AND version = ? AND since <= ?"
        is_due = self._scratch.execute(query, [folder, name, _version(status), cutoff]).fetchall()
        return bool(is_due) and (scope.selects is None or scope.selects(path, status))


def _version(status: os.stat_result) -> int:
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

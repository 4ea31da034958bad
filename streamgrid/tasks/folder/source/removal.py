"""Removes a source's file once every destination has it, unless it has changed or is being written.

Each destination has a sender of its own. They note what has been stored in a *ledger* that they
share, and the last to note a file claims and removes it. A lost ledger only costs a comparison.
"""

import errno
import fcntl
import os
import signal
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from streamgrid.files.durability import closing, ignoring
from streamgrid.files.staging import move_unless_taken
from streamgrid.tasks.folder.events import Action, Change, Problem
from streamgrid.tasks.folder.tree import FILE, Tree, status_of

_ASIDE = b".streamgrid-removing"
"""A file is renamed before its last check, so that the file which is removed is the one checked."""
_OF_FILE = "WHERE source = ? AND path = ? AND run = ?"
_GET_GENERATION = 0x80087601
"""Linux's FS_IOC_GETVERSION."""
_SHARES = "nfs", "nfs4", "cifs", "smb3"
_CHANGED = "changed after it was sent, so it was not removed"
_IN_USE = "is still open for writing, so it was not removed"


class Ledger(NamedTuple):
    path: Path | None
    """None if there is one destination."""
    run: str
    destinations: int


class _Row(NamedTuple):
    """What one destination has of a file."""

    version: str
    identity: str
    claimant: str | None
    """The destination whose sender has begun to remove the file."""


def version_of(status: os.stat_result) -> str:
    """The ctime of a file with several links changes when another of them is removed."""
    return _version_without_ctime(status) + (
        str(status.st_ctime_ns) if status.st_nlink == 1 else ""
    )


def identity_of(file: int, status: os.stat_result) -> str:
    """A new file often gets the inode of one that was just removed, but not its generation."""
    with suppress(OSError):
        return f"{status.st_ino}:{fcntl.ioctl(file, _GET_GENERATION, bytes(8)).hex()}"
    return str(status.st_ino)


class Remover:
    def __init__(self, tree: Tree, source: bytes, ledger: Ledger) -> None:
        self._tree, self._source, self._ledger = tree, source, ledger
        self._destination = ""
        self._waiting: dict[bytes, None] = {}
        if ledger.path:
            ledger.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._rows = sqlite3.connect(ledger.path or "", timeout=60, check_same_thread=False)
        self._rows.execute("PRAGMA synchronous = EXTRA")
        self._rows.execute(
            "CREATE TABLE IF NOT EXISTS stored (source, path, run, destination, version, identity,"
            " claimant, PRIMARY KEY (source, path, run, destination)) WITHOUT ROWID"
        )

    def close(self) -> None:
        self._rows.close()

    def begin(self, destination: str) -> None:
        """A dry run does not call this, and so leaves the rows of a real one alone."""
        self._destination = destination
        with self._rows:
            forget = "DELETE FROM stored WHERE source = ? AND run != ?"
            self._rows.execute(forget, [self._source, self._ledger.run])

    def earlier_state(self, path: bytes, identity: str) -> tuple[int, int] | None:
        """The size and mtime that this very file had when the destination stored it."""
        row = self._stored(path).get(self._destination)
        if row is None or row.identity != identity or row.claimant is not None:
            return None
        _, size, mtime, _ = row.version.split(":")
        return int(size), int(mtime)

    def is_unsent(self, path: bytes, status: os.stat_result) -> bool:
        rows = self._stored(path)
        if (own := rows.get(self._destination)) is None or own.version not in _versions_of(status):
            return True
        if self._is_ours_to_remove(rows):
            self._waiting[path] = None
        return False

    def note_stored(self, files: dict[bytes, tuple[str, str]]) -> None:
        """Takes the version and the identity of each file."""
        source, run, destination = self._source, self._ledger.run, self._destination
        with self._rows:
            self._rows.executemany(
                "REPLACE INTO stored VALUES (?, ?, ?, ?, ?, ?, NULL)",
                ((source, path, run, destination, *each) for path, each in files.items()),
            )
        self._waiting |= dict.fromkeys(files)

    def remove(self) -> Iterator[Change | Problem]:
        """Removes what it now may. A file that is open for writing waits for the next call."""
        waiting, self._waiting, ready, gone = self._waiting, {}, {}, []
        for path in waiting:
            if self._is_ours_to_remove(rows := self._stored(path)):
                if (objection := self._attempt(path, rows, only_checks=True)) and objection.text:
                    yield from self._keep(objection)
                else:
                    ready[path] = rows
        for path in self._claim(ready):
            if (objection := self._attempt(path, ready[path], only_checks=False)) is None:
                yield Change(Action.REMOVE, path)
            if objection and objection.text:
                yield from self._keep(objection)
            else:
                gone.append(path)
        with self._rows:
            self._rows.executemany(
                f"DELETE FROM stored {_OF_FILE} AND claimant = ?",
                [(self._source, path, self._ledger.run, self._destination) for path in gone],
            )

    def in_use(self) -> Iterator[Problem]:
        return (Problem(path, _IN_USE) for path in self._waiting)

    def _is_ours_to_remove(self, rows: dict[str, _Row]) -> bool:
        return len(rows) >= self._ledger.destinations and all(
            row.claimant in (None, self._destination) for row in rows.values()
        )

    def _claim(self, ready: dict[bytes, dict[str, _Row]]) -> list[bytes]:
        """After a crash, a claim lets us go on, and keeps a new file from replacing this one."""
        if not ready:
            return []
        with self._rows:
            self._rows.execute("BEGIN IMMEDIATE")
            paths = [path for path, rows in ready.items() if self._stored(path) == rows]
            self._rows.executemany(
                f"UPDATE stored SET claimant = ? {_OF_FILE}",
                [(self._destination, self._source, path, self._ledger.run) for path in paths],
            )
        return paths

    def _keep(self, objection: Problem) -> Iterator[Problem]:
        if objection.text == _IN_USE:
            self._waiting[objection.path] = None
        else:
            yield objection

    def _attempt(self, path: bytes, rows: dict[str, _Row], *, only_checks: bool) -> Problem | None:
        """Returns why the file stays. That has no text if the file has gone anyway."""
        try:
            folder, name = self._tree.locate(path)
            objection = _remove(folder, name, {row.version for row in rows.values()}, only_checks)
        except (FileNotFoundError, NotADirectoryError):
            objection = ""
        except OSError as error:
            return Problem.of(path, "removed", error)
        return None if objection is None else Problem(path, objection)

    def _stored(self, path: bytes) -> dict[str, _Row]:
        query = f"SELECT destination, version, identity, claimant FROM stored {_OF_FILE}"
        rows = self._rows.execute(query, [self._source, path, self._ledger.run])
        return {destination: _Row(*rest) for destination, *rest in rows}


def is_routine(problem: Problem) -> bool:
    """A sender that watches will send the file again, and need not complain."""
    return problem.text == _CHANGED


def put_back(folder: int, names: list[bytes]) -> Iterator[bytes]:
    """Yields the names, once the files that a crash left renamed have their own again."""
    for name in names:
        with suppress(BlockingIOError, FileNotFoundError):
            if name.endswith(_ASIDE) and name != _ASIDE and _is_readable_file(folder, name):
                with closing(os.open(name, FILE, dir_fd=folder)) as file:
                    with ignoring(errno.EBADF, errno.ENOLCK):  # as on NFS
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # or it is being removed
                    name = _move_back(folder, name)
            yield name


def _is_readable_file(folder: int, name: bytes) -> bool:
    is_regular = stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode)
    return is_regular and os.access(name, os.R_OK, dir_fd=folder)


def _remove(folder: int, name: bytes, versions: set[str], only_checks: bool) -> str | None:
    """`versions` are those that the destinations have."""
    status = os.lstat(name, dir_fd=folder)
    if not versions <= _versions_of(status):
        return _CHANGED
    with ExitStack() as stack:
        if stat.S_ISREG(status.st_mode):
            file = stack.enter_context(closing(os.open(name, FILE, dir_fd=folder)))
            if (has_lease := _take_lease(file)) is False:
                return _IN_USE
            if not only_checks and (aside := _move_aside(folder, name, file)):
                present = status_of(folder, aside)
                is_same = present and _version_without_ctime(present) in _versions_of(status)
                was_opened = has_lease and fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_RDLCK
                if was_opened or not is_same:
                    _move_back(folder, aside)
                    return _IN_USE if is_same else _CHANGED
                name = aside
        if not only_checks:
            os.unlink(name, dir_fd=folder)
    return None


def _move_aside(folder: int, name: bytes, file: int) -> bytes | None:
    """Returns None if the name is too long to add to."""
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with ignoring(errno.ENAMETOOLONG):
        if not move_unless_taken(name, name + _ASIDE, folder):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return name + _ASIDE
    return None


def _move_back(folder: int, aside: bytes) -> bytes:
    name = aside.removesuffix(_ASIDE)
    free = (b"%s.~%d~" % (name, number) if number else name for number in count())
    return next(each for each in free if move_unless_taken(aside, each, folder))


def _take_lease(file: int) -> bool | None:
    """Linux refuses a lease on a file that is open for writing. None means that we cannot tell."""
    if not hasattr(fcntl, "F_SETLEASE"):
        return None
    try:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal would end us
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return None if _is_share(os.fstat(file).st_dev) else False
    except OSError:
        return None
    return True


@cache
def _is_share(device: int) -> bool:
    """These file systems refuse a lease on a file that nobody writes, too."""
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]
    return any(
        each.split()[2] == number and each.split(" - ")[1].split()[0] in _SHARES for each in mounts
    )


def _versions_of(status: os.stat_result) -> set[str]:
    """The file may have had other links when it was stored."""
    return {version_of(status), _version_without_ctime(status)}


def _version_without_ctime(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:"

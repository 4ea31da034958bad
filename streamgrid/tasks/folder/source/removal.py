"""Removes a source's file once every destination has it, unless it has changed or is being written.

Each destination has a sender of its own. They note what has been stored in a *ledger* that they
share, and the last to note a file removes it. A ledger that is lost only costs a new comparison.
"""

import errno
import fcntl
import os
import signal
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from streamgrid.files.durability import ignoring
from streamgrid.files.staging import move_unless_taken
from streamgrid.tasks.folder.events import Action, Change, Problem
from streamgrid.tasks.folder.tree import FILE, Tree, closing, status_of

_ASIDE = b".streamgrid-removing"
"""A file is renamed before its last check, so that the file which is removed is the one checked."""
_SHARES = "nfs", "nfs4", "cifs", "smb3"
_CHANGED = "changed after it was sent, so it was not removed"
_IN_USE = "is still open for writing, so it was not removed"


class Ledger(NamedTuple):
    path: Path | None
    """None if there is one destination."""
    run: str
    destinations: int


def version_of(status: os.stat_result) -> str:
    """The ctime of a file with several links changes when another of them is removed."""
    return _version_without_ctime(status) + (
        str(status.st_ctime_ns) if status.st_nlink == 1 else ""
    )


class Remover:
    def __init__(self, tree: Tree, source: bytes, ledger: Ledger) -> None:
        self.destination = ""
        self._tree, self._source, self._ledger = tree, source, ledger
        self._waiting: dict[bytes, str] = {}
        if ledger.path:
            ledger.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._rows = sqlite3.connect(ledger.path or "", timeout=60, check_same_thread=False)
        with self._rows:
            self._rows.execute(
                "CREATE TABLE IF NOT EXISTS stored (source, path, run, destination, version,"
                " PRIMARY KEY (source, path, run, destination)) WITHOUT ROWID"
            )
            forget = "DELETE FROM stored WHERE source = ? AND run != ?"
            self._rows.execute(forget, [source, ledger.run])

    def close(self) -> None:
        self._rows.close()

    def has_kept(self, path: bytes) -> bool:
        """Whether the destination got its file from us, and the source's was not then removed."""
        return self.destination in self._stored(path)

    def is_unsent(self, path: bytes, status: os.stat_result) -> bool:
        if self._stored(path).get(self.destination) != (version := version_of(status)):
            return True
        self._waiting[path] = version
        return False

    def note_stored(self, files: dict[bytes, str]) -> None:
        self._write((path, self.destination, version) for path, version in files.items())
        self._waiting |= files

    def remove(self) -> Iterator[Change | Problem]:
        """Removes what it now may. A file that is open for writing waits for the next call."""
        waiting, self._waiting, ready = self._waiting, {}, {}
        for path, version in waiting.items():
            stored = self._stored(path)
            if [*stored.values()].count(version) >= self._ledger.destinations:
                if objection := self._attempt(path, version, only_checks=True):
                    yield from self._keep(path, version, objection)
                else:
                    ready[path] = stored
        # The rows go first, or after a crash a new file of that name could replace the only copy.
        with self._rows:
            forget = "DELETE FROM stored WHERE source = ? AND path = ?"
            self._rows.executemany(forget, ((self._source, path) for path in ready))
        for path, stored in ready.items():
            if objection := self._attempt(path, waiting[path], only_checks=False):
                self._write(
                    (path, *each)
                    for each in stored.items()
                    if objection.text in (_CHANGED, _IN_USE)
                )
                yield from self._keep(path, waiting[path], objection)
            else:
                yield Change(Action.REMOVE, path)

    def in_use(self) -> Iterator[Problem]:
        return (Problem(path, _IN_USE) for path in self._waiting)

    def _keep(self, path: bytes, version: str, objection: Problem) -> Iterator[Problem]:
        if objection.text == _IN_USE:
            self._waiting[path] = version
        elif objection.text:
            yield objection

    def _attempt(self, path: bytes, version: str, *, only_checks: bool) -> Problem | None:
        """Returns why the file stays. That has no text if the file has gone anyway."""
        try:
            folder, name = self._tree.locate(path)
            objection = _remove(folder, name, version, only_checks)
        except (FileNotFoundError, NotADirectoryError):
            objection = ""
        except OSError as error:
            return Problem.of(path, "removed", error)
        return None if objection is None else Problem(path, objection)

    def _stored(self, path: bytes) -> dict[str, str]:
        query = "SELECT destination, version FROM stored WHERE source = ? AND path = ? AND run = ?"
        return dict(self._rows.execute(query, [self._source, path, self._ledger.run]))

    def _write(self, rows: Iterable[tuple[bytes, str, str]]) -> None:
        source, run = self._source, self._ledger.run
        with self._rows:
            self._rows.executemany(
                "REPLACE INTO stored VALUES (?, ?, ?, ?, ?)",
                ((source, path, run, destination, version) for path, destination, version in rows),
            )


def is_routine(problem: Problem) -> bool:
    """A sender that watches will send the file again, and need not complain."""
    return problem.text == _CHANGED


def put_back(folder: int, names: list[bytes]) -> Iterator[bytes]:
    """Yields the names, once the files that a crash left renamed have their own again."""
    for name in names:
        if not name.endswith(_ASIDE) or name == _ASIDE:
            yield name
            continue
        with (
            suppress(BlockingIOError, FileNotFoundError),
            closing(os.open(name, FILE, dir_fd=folder)) as file,
        ):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # or another sender is removing it
            yield _move_back(folder, name)


def _remove(folder: int, name: bytes, version: str, only_checks: bool) -> str | None:
    status = os.lstat(name, dir_fd=folder)
    if version not in (version_of(status), _version_without_ctime(status)):
        return _CHANGED
    with ExitStack() as stack:
        if stat.S_ISREG(status.st_mode):
            file = stack.enter_context(closing(os.open(name, FILE, dir_fd=folder)))
            if (has_lease := _take_lease(file)) is False:
                return _IN_USE
            if not only_checks and (aside := _move_aside(folder, name, file)):
                present = status_of(folder, aside)
                is_same = present and version.startswith(_version_without_ctime(present))
                if not is_same or (
                    has_lease and fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_RDLCK
                ):
                    _move_back(folder, aside)
                    return _IN_USE if is_same else _CHANGED
                name = aside
        if not only_checks:
            os.unlink(name, dir_fd=folder)
    return None


def _move_aside(folder: int, name: bytes, file: int) -> bytes | None:
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    with ignoring(errno.ENAMETOOLONG):
        if move_unless_taken(name, name + _ASIDE, folder):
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


def _version_without_ctime(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:"

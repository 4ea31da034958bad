"""Answers each Want: with the file, with word that the receiver's is the same, or with a Skip."""

import os
import stat
from collections.abc import Generator
from typing import NamedTuple

from streamgrid.tasks.folder.attributes import describe
from streamgrid.tasks.folder.events import Action, Change, Problem
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.tasks.folder.messages import Abandon, Begin, End, Entry, Same, Signed, Skip, Want
from streamgrid.tasks.folder.source.batch import SMALL, Batch
from streamgrid.tasks.folder.source.contents import ChangedError, SourceFile
from streamgrid.tasks.folder.source.removal import Remover, identity_of, version_of
from streamgrid.tasks.folder.source.report import Report
from streamgrid.tasks.folder.source.walk import GONE, VANISHED
from streamgrid.tasks.folder.source.wants import Wants
from streamgrid.tasks.folder.tree import Tree


class InFlight(NamedTuple):
    size: int
    has_travelled: bool
    version: str
    identity: str
    """Only a file that is to be removed has a version, and only a regular one an identity."""


class Answers:
    def __init__(
        self,
        tree: Tree,
        excludes: Excludes,
        wants: Wants,
        report: Report,
        remover: Remover | None,
        *,
        watches: bool,
    ) -> None:
        self.batch = Batch()
        self.in_flight: dict[bytes, InFlight] = {}
        """The files that have been answered for, until the receiver has stored them."""
        self.is_dry_run = False
        self._tree, self._excludes, self._wants, self._report = tree, excludes, wants, report
        self._remover, self._watches = remover, watches
        self._present: bytes | None = None
        self._extended: dict[bytes, str] = {}
        """The versions of files that begin with all that the receiver's have."""

    def answer(self, want: Want, theirs: Signed | None) -> Generator[None]:
        """Yields whenever the batch is full."""
        tally, self._present = self._report.tally, want.path
        done_before, is_answered = tally.done_bytes, True
        try:
            if self._excludes.cover(want.path):
                self.batch.add(Skip(want.path))
            elif stat.S_ISREG(want.mode):
                with SourceFile(self._tree.open_file(want.path)) as file:
                    is_answered = yield from self._answer_with(file, want, theirs)
            else:
                self._answer_without_contents(want)
        except ChangedError:
            is_answered = self._watches or not self._wants.postpone(want)
            self.batch.add(Skip(want.path) if is_answered else Abandon())
            if is_answered and not self._watches:
                self._report.add(Problem(want.path, "keeps changing, so it was not sent"))
        except OSError as error:
            self._fail(want.path, error)
        tally.done += is_answered
        tally.done_bytes = done_before + want.size * (is_answered and stat.S_ISREG(want.mode))
        if is_answered:
            self._extended.pop(want.path, None)

    def on_refusal(self, path: bytes) -> None:
        self.in_flight.pop(path, None)
        if path == self._present:
            self._present = None

    def stored(self, paths: list[bytes]) -> None:
        files = {path: each for path in paths if (each := self.in_flight.pop(path, None))}
        for path, each in files.items():
            if each.has_travelled:
                self._report.sent(path, each.size)
        if self._remover:
            self._remover.note_stored(
                {path: (each.version, each.identity) for path, each in files.items()}
            )

    def _answer_with(
        self, file: SourceFile, want: Want, theirs: Signed | None
    ) -> Generator[None, None, bool]:
        status = file.status
        if not stat.S_ISREG(status.st_mode):
            raise FileNotFoundError
        if self._watches and (status.st_size, status.st_mtime_ns) != (want.size, want.mtime):
            raise ChangedError
        file.wait_for_tick()
        entry = describe(status, file.descriptor)
        entry.name = want.path
        identity = identity_of(file.descriptor, status) if self._remover else ""
        if want.sha256:
            return (yield from self._compare(file, entry, want, identity))
        if self._begin(entry, want, status, identity, is_sparse=file.is_sparse):
            done_before = self._report.tally.done_bytes
            for piece in file.pieces(theirs):
                self.batch.add_content(piece)
                if self.batch.is_full:
                    self._report.tally.done_bytes = done_before + min(file.position, want.size)
                    yield
                    if self._present is None:
                        self.batch.add(Skip(want.path))
                        return True
            self.batch.add(End(file.digest()))
            self._await_storing(want.path, status, identity)
        return True

    def _compare(
        self, file: SourceFile, entry: Entry, want: Want, identity: str
    ) -> Generator[None, None, bool]:
        for _ in file.skim(want.length):
            self.batch.read += min(want.length, SMALL)
            if self.batch.is_full:
                yield
        is_prefix = file.digest() == want.sha256
        if not (is_prefix and want.length == entry.size):
            if is_prefix:
                self._extended[want.path] = version_of(file.status)
            want.sha256 = b""
            self._wants.put_first(want)
            return False
        if self._remover and want.inode == (file.status.st_ino, file.status.st_ctime_ns):
            self._report.add(Problem(want.path, "is the destination's own file, so it stays"))
            self.batch.add(Skip(want.path))
        else:
            self.batch.add(Same(entry, want.sha256), entry)
            if not self.is_dry_run:
                self._await_storing(want.path, file.status, identity, has_travelled=False)
            elif self._remover:
                self._report.add(Change(Action.REMOVE, want.path))
        return True

    def _answer_without_contents(self, want: Want) -> None:
        folder, name = self._tree.locate(want.path)
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            raise FileNotFoundError
        entry = describe(status, folder, name)
        entry.name = want.path
        if self._begin(entry, want, status):
            self.batch.add(End(b""))
            self._await_storing(want.path, status)

    def _begin(
        self,
        entry: Entry,
        want: Want,
        status: os.stat_result,
        identity: str = "",
        *,
        is_sparse: bool = False,
    ) -> bool:
        """In a dry run this only says what would happen, and returns False."""
        path, remover, supersedes = want.path, self._remover, None
        if remover and want.exists:
            is_extended = self._extended.get(path) == version_of(status)
            supersedes = (
                (want.length, want.modified)
                if is_extended
                else remover.earlier_state(path, identity)
            )
        if not self.is_dry_run:
            self.batch.add(Begin(entry, want.exists, is_sparse, supersedes), entry)
            return True
        if remover and want.length and not supersedes:
            self._report.add(Change(Action.BACKUP, path))
        self._report.sent(path, entry.size * stat.S_ISREG(status.st_mode))
        if remover:
            self._report.add(Change(Action.REMOVE, path))
        self.batch.add(Skip(path))
        return False

    def _await_storing(
        self, path: bytes, status: os.stat_result, identity: str = "", *, has_travelled: bool = True
    ) -> None:
        size = status.st_size * stat.S_ISREG(status.st_mode)
        version = version_of(status) if self._remover else ""
        self.in_flight[path] = InFlight(size, has_travelled, version, identity)

    def _fail(self, path: bytes, error: OSError) -> None:
        is_gone = isinstance(error, GONE)
        self.batch.add(Skip(path, is_unreadable=not is_gone))
        if not (is_gone and self._watches):
            self._report.add(
                Problem(path, VANISHED) if is_gone else Problem.of(path, "read", error)
            )

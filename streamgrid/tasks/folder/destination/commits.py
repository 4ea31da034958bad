"""Publishes files in batches: sync them, rename them, sync their folders, and tell the sender.

One sync serves the first step of one commit and the third of the commit before it.

A file that is published just before a crash would look unchanged to the next run, and would never
get a receipt. So with receipts each commit first writes a *journal*, which the next run replays.
"""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from streamgrid.files.durability import SyncBatch, closing
from streamgrid.files.staging import move_unless_taken
from streamgrid.tasks.folder import delta
from streamgrid.tasks.folder.destination.comparison import hash_file
from streamgrid.tasks.folder.destination.folders import Folders, has_time
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.messages import Stored, StoredFile
from streamgrid.tasks.folder.tree import FILE, names_in, parent_of, status_of

TABLE = "unpublished (path BLOB PRIMARY KEY) WITHOUT ROWID"


class Staged(NamedTuple):
    path: bytes
    size: int
    sha256: bytes
    part: bytes | None = None
    """None if the file is in its place already."""
    exists: bool = False
    supersedes: tuple[int, int] | None = None


class Commits:
    def __init__(self, workspace: Workspace, folders: Folders) -> None:
        self.staged: list[Staged] = []
        self._workspace, self._tree, self._folders = workspace, workspace.tree, folders
        self._number = secrets.randbits(48)
        self._syncing: list[Staged] | None = None
        self._published: list[Staged] = []
        self._journals: set[int] = set()
        self._old_journals: list[bytes] = []
        # If the source removes its files, the next run verifies any that it still has.
        self._has_journal = workspace.has_receipts and not (
            workspace.has_only_copy or workspace.is_dry_run
        )

    @property
    def has_work(self) -> bool:
        return bool(self.staged or self._published or self._workspace.unsynced)

    @property
    def is_idle(self) -> bool:
        """Whether every file has been stored, and has its receipt."""
        return not (self.staged or self._published or self._journals) and self._syncing is None

    def begin(self) -> SyncBatch:
        """The caller runs the batch, in any thread, and then calls `end`."""
        workspace = self._workspace
        if self._has_journal and self.staged:
            self._write_journal()
        self._syncing, self.staged = self.staged, []
        batch, workspace.unsynced = workspace.unsynced, SyncBatch()
        return batch

    def end(self) -> None:
        workspace = self._workspace
        if self._published or self._number - 1 in self._journals:
            workspace.replies.append(
                Stored(self._number - 1, [*map(self._stored, self._published)])
            )
        self._published, last_folder = [], None
        for staged in self._syncing or ():
            try:
                if self.publish(staged):
                    self._published.append(staged)
                    if (folder := parent_of(staged.path)) != last_folder:
                        workspace.unsynced.add(self._tree.locate(staged.path)[0])
                        last_folder = folder
            except OSError as error:
                workspace.fail(staged.path, "written", error)
                self.give_up(staged.path, staged.part)
        if self._number in self._journals:
            workspace.unsynced.add(self._tree.root)  # so that a Stored follows, whatever has failed
        self._syncing, self._number = None, self._number + 1

    def publish(self, staged: Staged) -> bool:
        if staged.part is None:
            return True
        folder, name = self._tree.locate(staged.path)
        if not staged.exists:
            if move_unless_taken(staged.part, name, folder):
                return True
            if name not in names_in(folder):
                self._workspace.collide(staged.path)
                self.give_up(staged.path, staged.part)
                return False
        if (status := status_of(folder, name)) and stat.S_ISDIR(status.st_mode):
            os.rmdir(name, dir_fd=folder)
            self._folders.forget(staged.path)
        elif status and not _is_superseded(status, staged, folder):
            self._workspace.save_only_copy(staged.path, status)
        os.rename(staged.part, name, src_dir_fd=folder, dst_dir_fd=folder)
        return True

    def give_up(self, path: bytes, part: bytes | None = None) -> None:
        """Notes that the destination lacks the source's file, and removes what there is of it."""
        self._workspace.scratch.execute("REPLACE INTO unpublished VALUES (?)", [path])
        if part:
            with suppress(OSError):
                os.unlink(part, dir_fd=self._tree.locate(path)[0])

    def was_given_up(self, path: bytes) -> bool:
        query = "SELECT 1 FROM unpublished WHERE path = ?"
        return bool(self._workspace.scratch.execute(query, [path]).fetchall())

    def on_noted(self, number: int) -> None:
        if number in self._journals:
            self._journals.remove(number)
            self._remove_journal(self._workspace.names.journal(number))

    def replay(self) -> Iterator[None]:
        if not self._has_journal:
            return
        root = self._tree.root
        self._old_journals = [*filter(self._workspace.names.is_journal, names_in(root))]
        for name in self._old_journals:
            with open(os.open(name, FILE, dir_fd=root), "rb") as journal:
                data = journal.read()
            with suppress(msgspec.DecodeError):  # it is torn, so none of its files was published
                for each in msgspec.msgpack.decode(data, type=list[StoredFile]):
                    yield from self._confirm(each)

    def end_pass(self) -> None:
        self._workspace.scratch.execute("DELETE FROM unpublished")
        while self._old_journals:
            self._remove_journal(self._old_journals.pop())

    def abandon(self, *, is_damaged: bool) -> None:
        """Leaves what the next run can go on from."""
        for staged in (*self.staged, *(self._syncing or ())):
            if is_damaged or staged.size < delta.WORTH_SIGNING:
                self.give_up(staged.path, staged.part)

    def _stored(self, staged: Staged) -> StoredFile:
        if self._workspace.has_receipts:
            return StoredFile(staged.path, staged.size, staged.sha256)
        return StoredFile(staged.path)

    def _confirm(self, stored: StoredFile) -> Iterator[None]:
        with suppress(OSError):
            status = self._tree.status(stored.path)
            if status and stat.S_ISREG(status.st_mode) and status.st_size == stored.size:
                with closing(self._tree.open_file(stored.path)) as file:
                    if (yield from hash_file(file)) == stored.sha256:
                        self.staged.append(Staged(stored.path, stored.size, stored.sha256))

    def _write_journal(self) -> None:
        self._folders.touch(b"")
        name, root = self._workspace.names.journal(self._number), self._tree.root
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(FileNotFoundError):  # the disk was full at the last attempt
            os.unlink(name, dir_fd=root)
        with open(os.open(name, flags, 0o600, dir_fd=root), "wb") as journal:
            journal.write(msgspec.msgpack.encode([*map(self._stored, self.staged)]))
            self._workspace.unsynced.add(journal.fileno())
        self._workspace.unsynced.add(root)
        self._journals.add(self._number)

    def _remove_journal(self, name: bytes) -> None:
        self._folders.touch(b"")
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._tree.root)


def _is_superseded(status: os.stat_result, staged: Staged, folder: int) -> bool:
    """Another source may have put a file of its own in the place of our earlier version."""
    if staged.supersedes is None:
        return False
    size, mtime = staged.supersedes
    return status.st_size == size and has_time(mtime, status, folder)

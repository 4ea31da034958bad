"""Makes the destination's folders, and gives each its mode and time once it is filled."""

import errno
import math
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto

import msgspec
from msgspec.structs import replace

from streamgrid.files.durability import ignoring
from streamgrid.files.full_disk import needs_room
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.events import Action
from streamgrid.tasks.folder.messages import Entry
from streamgrid.tasks.folder.tree import names_in, parent_of, status_of

TABLE = "folders (path BLOB PRIMARY KEY, entry BLOB, is_touched INT) WITHOUT ROWID"

_COARSEST = 2 * 10**9
_decode = msgspec.msgpack.Decoder(Entry).decode


class Presence(Enum):
    OLD = auto()
    NEW = auto()
    """It is empty, or in a dry run it is not there at all."""
    BARRED = auto()
    """It could not be made, so nothing in it is compared."""


class Folders:
    def __init__(self, workspace: Workspace, *, was_missing: bool) -> None:
        self._workspace, self._tree = workspace, workspace.tree
        self._unseen: set[bytes] = set()
        """The folders that have been announced, and whose names their parents did not have."""
        self._barred: set[bytes] = set()
        self._root_is_new = was_missing
        self._imagined: bytes | None = None
        """The prefix of the paths that a dry run would have made."""
        self._touched: bytes | None = None

    def expect_new(self, path: bytes) -> None:
        self._unseen.add(path)

    def enter(self, entry: Entry) -> Presence:
        """Raises an error only if the disk is full, and may then be called again."""
        path = entry.name
        try:
            is_barred = path and parent_of(path) in self._barred
            presence = Presence.BARRED if is_barred else self._enter(entry)
        except OSError as error:
            if needs_room(error):
                raise
            self._workspace.fail(path, "written", error)
            presence = Presence.BARRED
        self._unseen.discard(path)
        (self._barred.add if presence is Presence.BARRED else self._barred.discard)(path)
        return presence

    def touch(self, path: bytes) -> None:
        """Comes before any change in a folder, which its mode may forbid, and its time shows."""
        if path == self._touched or self._workspace.is_dry_run or self._tree.only:
            return
        self._workspace.scratch.execute("UPDATE folders SET is_touched = 1 WHERE path = ?", [path])
        folder, self._touched = self._tree.folder(path), path
        if (mode := os.fstat(folder).st_mode) & stat.S_IRWXU != stat.S_IRWXU:
            with ignoring(errno.EPERM):
                os.chmod(folder, stat.S_IMODE(mode) | stat.S_IRWXU)

    def forget(self, path: bytes) -> None:
        """The folder has been deleted."""
        self._workspace.scratch.execute("DELETE FROM folders WHERE path = ?", [path])
        self._touched = None

    def is_imagined(self, path: bytes) -> bool:
        """Whether the path is in a folder that a dry run would have made, most lately."""
        return self._imagined is not None and path.startswith(self._imagined)

    def restore(self) -> Iterator[None]:
        """Goes from the inside out, since a folder's mode may shut us out of it."""
        workspace, self._touched = self._workspace, None
        query = "SELECT entry FROM folders WHERE is_touched ORDER BY path DESC"
        for (encoded,) in workspace.scratch.execute(query):
            entry = _decode(encoded)
            try:
                folder = self._tree.folder(entry.name)
                self._apply(entry, folder)
                workspace.unsynced.add(folder)
            except OSError as error:
                workspace.fail(entry.name, "written", error)
            yield
        workspace.scratch.execute("UPDATE folders SET is_touched = 0 WHERE is_touched")

    def _enter(self, entry: Entry) -> Presence:
        workspace, path = self._workspace, entry.name
        if self.is_imagined(path):
            workspace.change(Action.MKDIR, path)
            return Presence.NEW
        presence = self._make(path) if path else Presence.NEW if self._root_is_new else Presence.OLD
        self._root_is_new = False
        if presence is Presence.BARRED or self._tree.only:
            return presence
        if presence is Presence.NEW:
            workspace.change(Action.MKDIR, path)
            if workspace.is_dry_run:
                self._imagined = path and path + b"/"
                return presence
        status = os.fstat(folder := self._tree.folder(path))
        is_set = presence is Presence.OLD and workspace.restorer.are_set(entry, status, folder)
        is_same = is_set and has_time(entry.mtime, status, folder)
        if presence is Presence.OLD and not is_same:
            workspace.change(Action.UPDATE, path)
        if not workspace.is_dry_run:
            workspace.unsynced.add(folder)  # a run that was killed may have left it unsynced
            if not is_set:  # at once, since it may have been more open than its files should be
                self._apply(replace(entry, mode=entry.mode | stat.S_IRWXU), folder)
            row = [path, msgspec.msgpack.encode(entry), not is_same or path == self._touched]
            workspace.scratch.execute("REPLACE INTO folders VALUES (?, ?, ?)", row)
        return presence

    def _make(self, path: bytes) -> Presence:
        workspace = self._workspace
        parent, name = self._tree.locate(path)
        status = status_of(parent, name)
        if status and path in self._unseen and name not in names_in(parent):
            workspace.collide(path)
            return Presence.BARRED
        if status and stat.S_ISDIR(status.st_mode):
            is_shut = not os.access(name, os.R_OK | os.X_OK, dir_fd=parent)
            if is_shut and not workspace.is_dry_run:
                with suppress(NotImplementedError):
                    os.chmod(name, stat.S_IRWXU, dir_fd=parent, follow_symlinks=False)
            return Presence.OLD
        self.touch(parent_of(path))
        is_in_the_way = status and not workspace.save_only_copy(path, status)
        if not workspace.is_dry_run:
            if is_in_the_way:
                os.unlink(name, dir_fd=parent)
            os.mkdir(name, stat.S_IRWXU, dir_fd=parent)
            workspace.unsynced.add(parent)
        return Presence.NEW

    def _apply(self, entry: Entry, folder: int) -> None:
        with ignoring(errno.EPERM):  # we may write in another user's folder, but not set its time
            self._workspace.restorer.apply(entry, folder)


def has_time(mtime: int, status: os.stat_result, folder: int) -> bool:
    """Some file systems round a time. The ctimes, which they set themselves, show by how much."""
    if not (error := abs(mtime - status.st_mtime_ns)):
        return True
    unit = math.gcd(_COARSEST, status.st_mtime_ns, status.st_ctime_ns)
    return unit >= 100 and error < math.gcd(unit, os.fstat(folder).st_ctime_ns)

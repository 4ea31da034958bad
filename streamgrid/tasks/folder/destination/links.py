"""Makes hard links, once the files that they lead to have been published."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from streamgrid.tasks.folder.destination.commits import Commits, Staged
from streamgrid.tasks.folder.destination.comparison import Comparison
from streamgrid.tasks.folder.destination.folders import Folders, has_time
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.events import Action
from streamgrid.tasks.folder.messages import Entry, Want
from streamgrid.tasks.folder.tree import parent_of


class Links:
    def __init__(
        self, workspace: Workspace, folders: Folders, comparison: Comparison, commits: Commits
    ) -> None:
        self._workspace, self._tree = workspace, workspace.tree
        self._folders, self._comparison, self._commits = folders, comparison, commits

    def make(self) -> Iterator[None]:
        for path, entry in self._comparison.deferred("links"):
            try:
                yield from self._make(path, entry)
            except OSError as error:
                self._workspace.fail(path, "written", error)
            yield

    def _make(self, path: bytes, entry: Entry) -> Iterator[None]:
        """Where there can be no link, the file is sent as any other."""
        workspace, verifies = self._workspace, self._workspace.has_only_copy
        first, present = self._first(entry), self._status(path)
        if first and present and os.path.samestat(first, present):
            if not verifies:
                return
        elif entry.first in self._comparison.obstructed:
            if not present:  # nor, in a dry run, need its folder be
                workspace.want(Want(path, entry.mode, entry.size, entry.mtime))
                return
        elif workspace.is_dry_run:
            if present:
                workspace.save_only_copy(path, present)
            workspace.change(Action.LINK, path)
            if workspace.has_only_copy:
                workspace.change(Action.REMOVE, path)
            return
        elif first and (part := self._stage(path, entry.first)):
            try:
                if not self._commits.publish(Staged(path, 0, b"", part, exists=bool(present))):
                    return
            except OSError:
                self._commits.give_up(path, part)
                raise
            workspace.change(Action.LINK, path)
            verifies |= workspace.has_receipts
        yield from self._comparison.compare(path, entry, verifies=verifies)

    def _first(self, entry: Entry) -> os.stat_result | None:
        """The file to link to, if the destination's is the source's."""
        status = None if self._commits.was_given_up(entry.first) else self._status(entry.first)
        if status is None or stat.S_IFMT(status.st_mode) != stat.S_IFMT(entry.mode):
            return None
        has_size = not stat.S_ISREG(entry.mode) or status.st_size == entry.size
        return status if has_size and has_time(entry.mtime, status, self._tree.root) else None

    def _stage(self, path: bytes, first: bytes) -> bytes | None:
        self._folders.touch(parent_of(path))
        with self._tree.holding(parent_of(path)) as folder:
            part = self._workspace.names.part(path.rpartition(b"/")[2])
            with suppress(FileNotFoundError):
                os.unlink(part, dir_fd=folder)
            home, name = self._tree.locate(first)
            with suppress(OSError):
                os.link(name, part, src_dir_fd=home, dst_dir_fd=folder, follow_symlinks=False)
                return part
        return None

    def _status(self, path: bytes) -> os.stat_result | None:
        if not self._folders.is_imagined(path):
            with suppress(FileNotFoundError, NotADirectoryError):
                return self._tree.status(path)
        return None

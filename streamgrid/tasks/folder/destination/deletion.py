"""Deletes what the source does not have: at the end of a pass, and either all of it or nothing."""

import os
import stat
from collections.abc import Iterator

from streamgrid.tasks.folder.destination.folders import Folders
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.events import Action, Problem
from streamgrid.tasks.folder.tree import join, names_in, parent_of

TABLES = (
    "extraneous (path BLOB PRIMARY KEY) WITHOUT ROWID",
    "doomed (path BLOB PRIMARY KEY, is_folder INT) WITHOUT ROWID",
)


class Deletion:
    def __init__(self, workspace: Workspace, folders: Folders, limit: int | None) -> None:
        self._workspace, self._tree, self._scratch = workspace, workspace.tree, workspace.scratch
        self._folders, self._limit = folders, limit

    def add(self, path: bytes) -> None:
        self._scratch.execute("REPLACE INTO extraneous VALUES (?)", [path])

    def has_deleted(self, path: bytes) -> bool:
        return bool(self._scratch.execute("SELECT 1 FROM doomed WHERE path = ?", [path]).fetchall())

    def run(self) -> Iterator[None]:
        workspace, scratch = self._workspace, self._scratch
        scratch.execute("DELETE FROM doomed")
        for (path,) in scratch.execute("SELECT path FROM extraneous"):
            yield from self._collect(path)
        scratch.execute("DELETE FROM extraneous")
        (count,) = scratch.execute("SELECT count(*) FROM doomed").fetchone()
        obstacle = workspace.obstacle
        if self._limit is not None and count > self._limit:
            obstacle = obstacle or f"the limit is {self._limit:,}"
        if count and obstacle:
            scratch.execute("DELETE FROM doomed")
            extra = f"{count:,} file{'s' * (count > 1)} that the source lacks"
            workspace.replies.append(
                Problem(b"", f"nothing is deleted, since {obstacle}; the destination has {extra}")
            )
        failures = []
        for path, is_folder in scratch.execute("SELECT * FROM doomed ORDER BY path DESC"):
            try:
                self._delete(path, is_folder)
            except OSError as error:
                workspace.fail(path, "deleted", error)
                failures += [(path,)] * is_folder
            yield
        scratch.executemany("DELETE FROM doomed WHERE path = ?", failures)
        self._tree.forget()

    def _collect(self, top: bytes) -> Iterator[None]:
        """What is excluded stays, and so do the folders that lead to it."""
        ahead = [top]
        while ahead:
            try:
                if (status := self._tree.status(path := ahead.pop())) is None:
                    continue
                is_folder = stat.S_ISDIR(status.st_mode)
                if self._workspace.excludes.cover(path, is_folder=is_folder):
                    self._spare(parent_of(path))
                    continue
                if is_folder:
                    ahead += [join(path, name) for name in names_in(self._tree.folder(path))]
                self._scratch.execute("REPLACE INTO doomed VALUES (?, ?)", [path, is_folder])
            except OSError as error:
                self._workspace.fail(path, "deleted", error)
                self._spare(parent_of(path))
            yield

    def _spare(self, path: bytes) -> None:
        while self._scratch.execute("DELETE FROM doomed WHERE path = ?", [path]).rowcount:
            path = parent_of(path)

    def _delete(self, path: bytes, is_folder: bool) -> None:
        if not self._workspace.is_dry_run:
            self._folders.touch(parent_of(path))
            folder, name = self._tree.locate(path)
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)
            if is_folder:
                self._folders.forget(path)
        self._workspace.change(Action.DELETE, path)

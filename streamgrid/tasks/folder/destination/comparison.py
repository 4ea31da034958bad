"""Compares what the sender lists with what the destination has, and asks for what differs."""

import os
import stat
from collections.abc import Generator, Iterator
from hashlib import sha256

import msgspec

from streamgrid.files.durability import closing
from streamgrid.tasks.folder import delta, staging_names
from streamgrid.tasks.folder.destination.deletion import Deletion
from streamgrid.tasks.folder.destination.folders import Folders, Presence, has_time
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.events import Action, Problem
from streamgrid.tasks.folder.messages import Entry, Listing, Want
from streamgrid.tasks.folder.tree import (
    FILE,
    FOLDER,
    checked,
    is_empty,
    join,
    names_in,
    parent_of,
    status_of,
)

TABLES = "links (path BLOB, entry BLOB)", "blocked (path BLOB, entry BLOB)"
"""Hard links wait for their files, and a file that has a folder in its way waits for deletions."""

_PIECE = 2**20
_decode = msgspec.msgpack.Decoder(Entry).decode


def hash_file(file: int) -> Generator[None, None, bytes]:
    digest = sha256()
    while data := os.read(file, _PIECE):
        digest.update(data)
        yield
    return digest.digest()


class _Visit:
    """A folder whose listings are coming in."""

    def __init__(self, path: bytes, presence: Presence) -> None:
        self.path, self.presence = path, presence
        self.unlisted: set[bytes] | None = None if presence is Presence.OLD else set()
        """Its names that the listings have yet to mention. None until they are needed."""
        self.leftovers: set[bytes] = set()
        """Our staging files that no listed file has a use for."""


class Comparison:
    def __init__(self, workspace: Workspace, folders: Folders, deletion: Deletion) -> None:
        self._workspace, self._tree = workspace, workspace.tree
        self._folders, self._deletion = folders, deletion
        self._visit: _Visit | None = None
        self.obstructed: set[bytes] = set()
        """The files that will not be written, because a folder stays in their way."""

    def take(self, listing: Listing) -> Iterator[None]:
        """Raises an error only if the disk is full, and may then be called again."""
        path = listing.folder.name
        visit = self._visit
        if visit is None or visit.path != path:
            visit = _Visit(path, self._folders.enter(listing.folder))
        self._visit = None if listing.is_last else visit
        return iter(()) if visit.presence is Presence.BARRED else self._compare_all(visit, listing)

    def compare(self, path: bytes, entry: Entry, *, verifies: bool) -> Iterator[None]:
        """Compares one file, outside any listing."""
        with self._tree.holding(parent_of(path)) as folder:
            name = path.rpartition(b"/")[2]
            status = status_of(folder, name)
            if not (status and not verifies and self._is_up_to_date(entry, status, folder, name)):
                yield from self._ask(path, entry, status, folder, name, verifies)

    def has_attributes(self, entry: Entry, status: os.stat_result, file: int) -> bool:
        is_set = self._workspace.restorer.are_set(entry, status, file)
        return is_set and has_time(entry.mtime, status, self._tree.root)

    def update(self, path: bytes, entry: Entry, file: int) -> None:
        self._workspace.change(Action.UPDATE, path)
        if not self._workspace.is_dry_run:
            self._workspace.restorer.apply(entry, file)
            self._workspace.unsynced.add(file)

    def deferred(self, table: str) -> Iterator[tuple[bytes, Entry]]:
        for path, entry in self._workspace.scratch.execute(f"SELECT * FROM {table}"):
            yield path, _decode(entry)
        self._workspace.scratch.execute(f"DELETE FROM {table}")

    def unblock(self) -> Iterator[None]:
        for path, entry in self.deferred("blocked"):
            if not self._deletion.has_deleted(path):
                self._complain_of_folder(path)
            elif not entry.first:
                self._workspace.want(Want(path, entry.mode, entry.size, entry.mtime))
            yield

    def _compare_all(self, visit: _Visit, listing: Listing) -> Iterator[None]:
        if visit.presence is Presence.NEW:
            self._ask_for_all(listing)
            return
        try:
            with self._tree.holding(visit.path) as folder:
                is_complete = listing.is_complete and not self._tree.only
                if is_complete or listing.folders:
                    self._note_names(visit, folder, listing)
                yield from self._compare_entries(visit, folder, listing)
                if is_complete and listing.is_last:
                    self._clear(visit, folder)
                self._discard_parts(visit.path, folder, listing.gone)
        except OSError as error:
            self._workspace.fail(visit.path, "compared", error)

    def _ask_for_all(self, listing: Listing) -> None:
        path = listing.folder.name
        for name in listing.folders:
            self._folders.expect_new(join(path, name))
        for entry in listing.entries:
            if entry.first:
                self._defer("links", join(path, entry.name), entry)
            elif self._can_make(path, entry):
                self._workspace.want(
                    Want(join(path, entry.name), entry.mode, entry.size, entry.mtime)
                )

    def _unlisted(self, visit: _Visit, folder: int) -> set[bytes]:
        if visit.unlisted is None:
            visit.unlisted = set(names_in(folder))
            hidden = [name for name in visit.unlisted if name.startswith(staging_names.PREFIX)]
            own = {*filter(self._workspace.names.is_own, hidden)}
            visit.leftovers = {name for name in own if not self._workspace.names.is_journal(name)}
            visit.unlisted -= own
        return visit.unlisted

    def _note_names(self, visit: _Visit, folder: int, listing: Listing) -> None:
        unlisted = self._unlisted(visit, folder)
        for name in listing.folders:
            if name not in unlisted:
                self._folders.expect_new(join(visit.path, name))
        unlisted.difference_update(listing.folders, listing.others)
        if visit.leftovers:
            names = (*listing.others, *(entry.name for entry in listing.entries))
            visit.leftovers.difference_update(map(self._workspace.names.part, names))

    def _compare_entries(self, visit: _Visit, folder: int, listing: Listing) -> Iterator[None]:
        for entry in listing.entries:
            name = self._tree.only or entry.name
            try:
                if status := status_of(folder, checked(name)):
                    if not self._tree.only:
                        self._unlisted(visit, folder).remove(name)
                    is_plain = not (entry.first or listing.verifies)
                    if is_plain and self._is_up_to_date(entry, status, folder, name):
                        continue
                path = join(visit.path, entry.name)
                if status and stat.S_ISDIR(status.st_mode) and not _is_empty(folder, name):
                    self._make_way(path, entry)
                elif entry.first:
                    self._defer("links", path, entry)
                else:
                    yield from self._ask(path, entry, status, folder, name, listing.verifies)
            except KeyError:  # the destination finds a file by this name, but lists it by another
                self._workspace.collide(join(visit.path, entry.name))
            except OSError as error:
                self._workspace.obstacle = "a part of the destination cannot be read"
                self._workspace.fail(join(visit.path, entry.name), "compared", error)

    def _is_up_to_date(
        self, entry: Entry, status: os.stat_result, folder: int, name: bytes
    ) -> bool:
        return _looks_same(entry, status, folder, name) and self._workspace.restorer.are_set(
            entry, status, folder, name
        )

    def _ask(
        self,
        path: bytes,
        entry: Entry,
        status: os.stat_result | None,
        folder: int,
        name: bytes,
        verifies: bool,
    ) -> Iterator[None]:
        workspace = self._workspace
        want = Want(path, entry.mode, entry.size, entry.mtime, exists=bool(status))
        if status and stat.S_ISREG(status.st_mode):
            want.length = status.st_size
        if not stat.S_ISREG(entry.mode):
            is_same = status and self._is_up_to_date(entry, status, folder, name)
            if (is_same and not workspace.has_only_copy) or not self._can_make(
                parent_of(path), entry
            ):
                return
        elif status and stat.S_ISREG(status.st_mode) and os.access(name, os.R_OK, dir_fd=folder):
            with closing(os.open(name, FILE, dir_fd=folder)) as file:
                if not (yield from self._look_into(file, want, entry, folder, verifies)):
                    return
        if stat.S_ISREG(entry.mode) and entry.size >= delta.WORTH_SIGNING:
            want.has_version = want.length >= delta.WORTH_SIGNING or bool(
                status_of(folder, workspace.names.part(name))
            )
        workspace.want(want)

    def _look_into(
        self, file: int, want: Want, entry: Entry, folder: int, verifies: bool
    ) -> Generator[None, None, bool]:
        """Returns False if the file needed only new attributes."""
        workspace, status = self._workspace, os.fstat(file)
        is_set = self.has_attributes(entry, status, file)
        may_stay = status.st_size == entry.size and (is_set or may_update(status, workspace))
        if may_stay and not verifies and has_time(entry.mtime, status, folder):
            self.update(want.path, entry, file)
            return False
        may_have_grown = workspace.has_only_copy and status.st_size < entry.size
        if (verifies and may_stay) or may_have_grown:
            want.sha256 = yield from hash_file(file)
            want.inode, want.modified = (status.st_ino, status.st_ctime_ns), status.st_mtime_ns
        return True

    def _can_make(self, folder: bytes, entry: Entry) -> bool:
        is_device = stat.S_ISCHR(entry.mode) or stat.S_ISBLK(entry.mode)
        if is_device and not self._workspace.restorer.is_root:
            problem = Problem(join(folder, entry.name), "is a device, which only root may make")
            self._workspace.replies.append(problem)
            return False
        return True

    def _make_way(self, path: bytes, entry: Entry) -> None:
        if self._workspace.deletes and not self._tree.only:
            self._deletion.add(path)
            self._defer("blocked", path, entry)
            if entry.first:
                self._defer("links", path, entry)
        else:
            self._complain_of_folder(path)

    def _complain_of_folder(self, path: bytes) -> None:
        text = "cannot be written: the destination has a folder of that name, which is not empty"
        self._workspace.replies.append(Problem(path, text))
        self.obstructed.add(path)

    def _defer(self, table: str, path: bytes, entry: Entry) -> None:
        row = [path, msgspec.msgpack.encode(entry)]
        self._workspace.scratch.execute(f"INSERT INTO {table} VALUES (?, ?)", row)

    def _clear(self, visit: _Visit, folder: int) -> None:
        if self._workspace.deletes:
            for name in sorted(self._unlisted(visit, folder)):
                self._deletion.add(join(visit.path, name))
        for name in () if self._workspace.is_dry_run else visit.leftovers:
            self._folders.touch(visit.path)
            os.unlink(name, dir_fd=folder)

    def _discard_parts(self, path: bytes, folder: int, names: list[bytes]) -> None:
        for name in () if self._workspace.is_dry_run else names:
            if status_of(folder, part := self._workspace.names.part(self._tree.only or name)):
                self._folders.touch(path)
                os.unlink(part, dir_fd=folder)


def may_update(status: os.stat_result, workspace: Workspace) -> bool:
    """A file with other hard links is replaced instead, as they may be outside the destination."""
    return status.st_nlink == 1 and (workspace.restorer.is_root or status.st_uid == os.geteuid())


def _looks_same(entry: Entry, status: os.stat_result, folder: int, name: bytes) -> bool:
    if entry.mtime != status.st_mtime_ns and not has_time(entry.mtime, status, folder):
        return False
    if stat.S_ISREG(status.st_mode):
        return entry.size == status.st_size
    if stat.S_ISLNK(status.st_mode):
        return entry.target == os.readlink(name, dir_fd=folder)
    return entry.size == status.st_rdev


def _is_empty(folder: int, name: bytes) -> bool:
    with closing(os.open(name, FOLDER, dir_fd=folder)) as inner:
        return is_empty(inner)

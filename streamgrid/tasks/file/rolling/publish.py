"""Gives complete files their names: once each, over no other file, and inside the output folder.

A file leaves the hidden folder by the very rename that names it. So a file that is not there has
been published, whatever has become of it since, unless this runner has seen it there and has not
published it. Every call blocks.
"""

import os
import re
from contextlib import suppress
from functools import reduce
from pathlib import Path

from streamgrid.errors import BadRecordError, StreamgridError
from streamgrid.files.durability import sync_folder
from streamgrid.files.name_template import numbered
from streamgrid.files.permissions import Access, Permissions, with_execute
from streamgrid.files.staging import StagingFile, move_unless_taken
from streamgrid.records.formats.encoder import WriteOptions
from streamgrid.tasks import compression
from streamgrid.tasks.file.io_thread import Disk
from streamgrid.tasks.file.output_encoding import FileEncoder
from streamgrid.tasks.file.rolling.pending_files import PartFile, PendingFiles, name_of

_MAX_KNOWN = 10_000


class Publisher:
    def __init__(
        self, disk: Disk, pending: PendingFiles, writing: WriteOptions, path: str, mode: int | None
    ) -> None:
        self.next_seq = 0
        self.are_modes_kept = True
        self._path, self._mode = path, mode
        self._disk, self._pending, self._writing = disk, pending, writing
        self._within = disk.confinement.writing_in
        self._codec = compression.codec_of(path)
        self._known: set[tuple[str, str]] = set()
        """The name patterns for which `next_seq` is already past every file that was on disk."""
        self._unsynced: set[Path] = set()
        self._synced_parents: set[Path] = set()
        """The folders whose subfolders are known to be on the disk, until `sync_folders`."""

    def publish(self, part: PartFile, access: Access) -> None:
        with self._within(self._pending.complete) as complete:
            self._publish(part, complete / name_of(part["id"]), access)

    def sync_folders(self) -> None:
        while self._unsynced:
            with suppress(FileNotFoundError), self._within(self._unsynced.pop()) as folder:
                sync_folder(folder)
        self._synced_parents.clear()
        self._pending.tidy()

    def _publish(self, part: PartFile, plain: Path, access: Access) -> None:
        shown = self._pending.complete / plain.name
        is_final = not (self._codec or part.get("widened") or self._writing.format == "parquet")
        ready = plain if is_final else plain.with_suffix(".ready")
        if plain.exists():
            if plain.lstat().st_size != part["length"]:
                raise self._tampered(f"changed {shown}", "remove it and resume")
            if ready != plain:
                self._rewrite(part, plain, ready)
        self._unsynced.add(self._pending.complete)
        if not ready.exists():
            if part["id"] in self._pending.waiting:
                raise self._tampered(f"removed {shown}", "resume")
            # The runner that named it may have been killed before it synced.
            names = part["before"].split("/")[:-1]
            self._unsynced.add(reduce(_subfolder, names, self._pending.complete.parent))
            return
        if ready != plain:
            sync_folder(plain.parent)  # or the original could come back, and be published again
        with StagingFile(ready) as staged:
            # The output folder hands its group and ACL down to here.
            model = Permissions.of_new(plain.with_name("probe"))
            self.are_modes_kept &= staged.set_permissions(model, access, self._mode)
            staged.sync()
        folder = self._make_folders(part["before"].split("/")[:-1], access)
        with self._within(folder) as here:
            self._name(part, staged, here)
        self._unsynced.add(folder)
        self._pending.waiting.discard(part["id"])

    def _tampered(self, deed: str, way_out: str) -> StreamgridError:
        """An error that fails the job at once, but keeps its checkpoint and its other files."""
        cause = (
            f"something else {deed} before it had its name; have other programs leave "
            f".streamgrid-* alone, and {way_out} to go on without its records"
        )
        return self._disk.failure(cause, BadRecordError)

    def _rewrite(self, part: PartFile, plain: Path, ready: Path) -> None:
        """Gives a file its final form. The original goes only once its replacement is durable."""
        with StagingFile(ready, create=True) as staged:
            staged.rewind(0)
            if self._writing.format == "parquet":
                from streamgrid.tasks.file.parquet.files import ParquetFile

                with ParquetFile() as parquet:
                    parquet.write(staged.descriptor, plain, part["encoder"])
            else:
                encoder = FileEncoder(self._path, self._writing, {"encoder": dict(part["encoder"])})
                for block in encoder.rewritten(plain, is_compressed=False):
                    staged.write(block)
            staged.sync()
        sync_folder(ready.parent)
        plain.unlink()

    def _name(self, part: PartFile, staged: StagingFile, folder: Path) -> None:
        before, after = os.path.basename(part["before"]), os.path.basename(part["after"])
        if _has_link(folder, staged.path):  # a crash left the file under both names
            sync_folder(folder)
            staged.path.unlink()
            return
        seq = max(part["seq"], self.next_seq)
        if (kind := (part["before"], after)) not in self._known:
            seq = max(seq, _highest(folder, before, after) + 1)
            self._known = {kind} if len(self._known) >= _MAX_KNOWN else self._known
            self._known.add(kind)
        self.next_seq = seq
        while not staged.publish(folder / numbered(before, self.next_seq, after)):
            self.next_seq += 1
        self.next_seq += 1

    def _make_folders(self, names: list[str], access: Access) -> Path:
        """Each is on the disk before a file goes into it, or a power cut could take both."""
        folder = self._pending.complete.parent
        for name in names:
            parent = folder
            while not (folder := _subfolder(parent, name)).is_dir():
                with self._within(parent) as here:
                    self._make_folder(here / folder.name, access)
                self._synced_parents.discard(parent)
            if parent not in self._synced_parents:
                with self._within(parent) as here:
                    sync_folder(here)
                self._synced_parents.add(parent)
        return folder

    def _make_folder(self, folder: Path, access: Access) -> None:
        """The folder is as closed as its files, since their names may come from their records.

        So it gets its own name only once it has its permissions.
        """
        draft = folder.with_name(f"{self._pending.staging.stem}.folder")
        with suppress(FileNotFoundError):
            draft.rmdir()
        draft.mkdir()
        mode = None if self._mode is None else with_execute(self._mode) | 0o700
        descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            Permissions.of(descriptor).give(descriptor, access, mode)
        finally:
            os.close(descriptor)
        with self._within(draft) as here:
            sync_folder(here)
        if not move_unless_taken(draft, folder):
            draft.rmdir()


def _subfolder(parent: Path, name: str) -> Path:
    """If a record's value names a link or a file, its folder is beside that instead."""
    while (path := parent / name).is_symlink() or (path.exists() and not path.is_dir()):
        name += "%"
    return path


def _highest(folder: Path, before: str, after: str) -> int:
    pattern = re.compile(f"{re.escape(before)}([0-9]{{8,12}}){re.escape(after)}")
    with os.scandir(folder) as entries:
        found = (pattern.fullmatch(entry.name) for entry in entries)
        return max((int(each[1]) for each in found if each), default=0)


def _has_link(folder: Path, file: Path) -> bool:
    status = file.lstat()
    others = folder.iterdir() if status.st_nlink > 1 else ()
    return any(os.path.samestat(each.lstat(), status) for each in others)

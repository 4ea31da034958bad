"""The staging files of a rolling `file.write`, which are in two hidden folders.

Files that are being filled are in NAME.part, which is removed with the job. Complete files are in
NAME.complete, which is not, so that no way of ending a job destroys one. Each file is named by its
`id`, and none is held open.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from streamgrid.errors import StreamgridError, TransientError
from streamgrid.files.durability import sync_folder
from streamgrid.files.permissions import set_mode
from streamgrid.files.staging import StagingFile
from streamgrid.tasks.file.io_thread import Disk, FirstError

_BLOCK = 4 * 2**20
_IN_USE = "in-use"
"""An empty file, so that a program which clears away empty folders spares NAME.part."""


class PartFile(TypedDict):
    """One of the output files. This is a stored format."""

    id: int
    before: str
    after: str
    """The file's path within the output folder is `before`, its number, and `after`."""
    period: int
    """The start of the file's period, in microseconds."""
    due: float
    """The file is complete once the watermark reaches this."""
    length: int
    """The uncompressed size. Any more bytes on disk are from after the checkpoint."""
    encoder: dict[str, Any]
    widened: NotRequired[bool]
    """The file is a CSV that has more columns than its header."""
    seq: NotRequired[int]
    """The number that a complete file gets, unless that name is taken."""


class PendingFiles:
    """`add` and `finish` only queue work for `flush`. The other methods block.

    One that has found the disk full may be called again, and goes on from where it failed.
    """

    def __init__(self, disk: Disk, folder: str, name: str) -> None:
        self.staging, self.complete = Path(folder, f"{name}.part"), Path(folder, f"{name}.complete")
        self._tidying = threading.Lock()
        """This is held to put a file in `complete`, or to remove that folder."""
        self._is_complete_synced = False
        """The name of `complete` is on the disk, so a file may be moved there."""
        self.waiting: set[int] = set()
        """The ids that this runner has seen in `complete`, and has not published."""
        self._disk = disk
        self._lock: int | None = None
        self._queue = deque[tuple[int, bytes | None]]()
        self._unwritten: dict[int, list[bytes]] = {}
        self._finished = deque[int]()
        """These two hold the work that `flush` has taken from the queue, until it is done."""
        self._whole: dict[int, int] = {}
        """The size that a file had before a write which has not succeeded."""
        self._added = self._written = 0
        self._unsynced: set[int] = set()
        self._writes = FirstError()

    @property
    def is_full(self) -> bool:
        return self._added - self._written >= _BLOCK or len(self._queue) > 10_000

    def add(self, part: PartFile, data: bytes) -> None:
        self._queue.append((part["id"], data))
        self._added += len(data)
        part["length"] += len(data)

    def finish(self, part: PartFile) -> None:
        self._queue.append((part["id"], None))

    def restore(self, open: Iterable[PartFile], done: Iterable[PartFile], *, is_new: bool) -> None:
        """Puts the folders back as they were when these files were saved."""
        folder = self.staging.parent
        if is_new:
            if not folder.is_dir():
                raise self._disk.failure(f"the folder {folder} does not exist; create it")
            self.staging.mkdir(0o700, exist_ok=True)
        if self._lock is None:
            self._lock_out_others()
        sync_folder(folder)
        for hidden in filter(Path.is_dir, (self.staging, self.complete)):
            set_mode(hidden, 0o700)
        lengths = {str(part["id"]): part["length"] for part in open}
        kept = {str(part["id"]) for part in done}
        for name in os.listdir(self.complete) if self.complete.is_dir() else ():
            if name in lengths:
                (self.complete / name).replace(self.staging / name)
            elif name.partition(".")[0] not in kept:
                (self.complete / name).unlink()
            else:
                self.waiting.add(int(name.partition(".")[0]))
        (self.staging / _IN_USE).touch(0o600)
        for name in {*os.listdir(self.staging), *lengths} - {_IN_USE}:
            path = self.staging / name
            if name in kept:
                self._move_to_complete(name)
            elif name not in lengths:
                path.unlink()
            elif not path.exists():
                raise self._missing(path)
            else:
                with StagingFile(path) as staged:
                    if not staged.rewind(lengths[name]):
                        raise self._missing(path)

    def flush(self) -> None:
        for id, data in [self._queue.popleft() for _ in range(len(self._queue))]:
            self._unwritten.setdefault(id, []).append(data or b"")
            if data is None:
                self._finished.append(id)
        with self._writes:
            if self._unwritten:  # a program that clears away old files may have removed it
                (self.staging / _IN_USE).touch(0o600)
            for id in list(self._unwritten):
                self._write(id)
            while self._finished:
                self._move_to_complete(str(self._finished[0]))
                self._finished.popleft()

    def sync(self) -> None:
        self.flush()
        if not self._unsynced:
            return
        with self._writes:
            for id, folder in product(self._unsynced, (self.staging, self.complete)):
                with suppress(FileNotFoundError), StagingFile(folder / str(id)) as staged:
                    staged.sync()
            for folder in (self.staging, self.complete):
                with suppress(FileNotFoundError):
                    sync_folder(folder)
        self._unsynced.clear()

    def tidy(self) -> None:
        with self._tidying, suppress(OSError):
            self.complete.rmdir()
            self._is_complete_synced = False

    def close(self) -> None:
        if self._lock is not None:
            self.tidy()
            os.close(self._lock)

    def _write(self, id: int) -> None:
        with StagingFile(self.staging / str(id), create=True) as staged:
            if id not in self._whole:
                self._whole[id] = os.fstat(staged.descriptor).st_size
            elif not staged.rewind(self._whole[id]):
                raise self._missing(staged.path)
            size = staged.write(b"".join(self._unwritten[id]))
        del self._unwritten[id], self._whole[id]  # only now, since closing may fail on NFS
        self._written += size
        self._unsynced.add(id)

    def _move_to_complete(self, name: str) -> None:
        with self._tidying:
            if not (self._is_complete_synced and self.complete.is_dir()):
                self.complete.mkdir(0o700, exist_ok=True)
                sync_folder(self.complete.parent)
                self._is_complete_synced = True
            (self.staging / name).replace(self.complete / name)
            self.waiting.add(int(name))

    def _lock_out_others(self) -> None:
        try:
            lock = os.open(self.staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            raise self._missing(self.staging) from None
        try:
            self._disk.lock(lock, self.staging.name)
        except TransientError:
            os.close(lock)
            raise
        self._lock = lock

    def _missing(self, path: Path) -> StreamgridError:
        cause = f"its unfinished {path} is gone or cut short; put it back, or start the job afresh"
        return self._disk.failure(cause, StreamgridError)

"""The staging files of a rolling `file.write`, which are in two hidden folders.

Files that are being filled are in NAME.part, which is removed with the job. Complete files are in
NAME.complete, which is not, so that no way of ending a job destroys one. Each file is named by its
`id`, and none is held open.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
        self._disk, self._within = disk, disk.confinement.writing_in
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
        with self._reaching(self.staging) as staging:
            if is_new:
                if not staging.parent.is_dir():
                    folder = self.staging.parent
                    raise self._disk.failure(f"the folder {folder} does not exist; create it")
                staging.mkdir(0o700, exist_ok=True)
            if self._lock is None:
                self._lock_out_others(staging)
            sync_folder(staging.parent)
        lengths = {name_of(part["id"]): part["length"] for part in open}
        kept = {name_of(part["id"]) for part in done}
        with self._within(self.staging) as staging, self._within(self.complete) as complete:
            for hidden in filter(Path.is_dir, (staging, complete)):
                set_mode(hidden, 0o700)
            for name in os.listdir(complete) if complete.is_dir() else ():
                if name in lengths:
                    (complete / name).replace(staging / name)
                elif name.partition(".")[0] not in kept:
                    (complete / name).unlink()
                else:
                    self.waiting.add(int(name.partition(".")[0]))
            _mark_in_use(staging)
            for name in {*os.listdir(staging), *lengths} - {_IN_USE}:
                if name in kept:
                    self._move_to_complete(staging / name)
                elif name not in lengths:
                    (staging / name).unlink()
                elif not _rewind(staging / name, lengths[name]):
                    raise self._missing(self.staging / name)

    def flush(self) -> None:
        for id, data in [self._queue.popleft() for _ in range(len(self._queue))]:
            self._unwritten.setdefault(id, []).append(data or b"")
            if data is None:
                self._finished.append(id)
        with self._writes, self._within(self.staging) as staging:
            if self._unwritten:  # a program that clears away old files may have removed it
                _mark_in_use(staging)
            for id in list(self._unwritten):
                self._write(id, staging / name_of(id))
            while self._finished:
                self._move_to_complete(staging / name_of(self._finished[0]))
                self._finished.popleft()

    def sync(self) -> None:
        self.flush()
        if not self._unsynced:
            return
        with (
            self._writes,
            self._within(self.staging) as staging,
            self._within(self.complete) as complete,
        ):
            for id, folder in product(self._unsynced, (staging, complete)):
                with suppress(FileNotFoundError), StagingFile(folder / name_of(id)) as staged:
                    staged.sync()
            for folder in (staging, complete):
                with suppress(FileNotFoundError):
                    sync_folder(folder)
        self._unsynced.clear()

    def tidy(self) -> None:
        with self._tidying, suppress(OSError), self._reaching(self.complete) as complete:
            complete.rmdir()
            self._is_complete_synced = False

    def close(self) -> None:
        if self._lock is not None:
            self.tidy()
            os.close(self._lock)

    @contextmanager
    def _reaching(self, hidden: Path) -> Iterator[Path]:
        """Yields the way to a hidden folder's own name."""
        with self._within(hidden.parent) as folder:
            yield folder / hidden.name

    def _write(self, id: int, path: Path) -> None:
        with StagingFile(path, create=True) as staged:
            if id not in self._whole:
                self._whole[id] = os.fstat(staged.descriptor).st_size
            elif not staged.rewind(self._whole[id]):
                raise self._missing(self.staging / path.name)
            size = staged.write(b"".join(self._unwritten[id]))
        del self._unwritten[id], self._whole[id]  # only now, since closing may fail on NFS
        self._written += size
        self._unsynced.add(id)

    def _move_to_complete(self, file: Path) -> None:
        with self._tidying:
            with self._reaching(self.complete) as complete:
                if not (self._is_complete_synced and complete.is_dir()):
                    complete.mkdir(0o700, exist_ok=True)
                    sync_folder(complete.parent)
                    self._is_complete_synced = True
            with self._within(self.complete) as complete:
                file.replace(complete / file.name)
            self.waiting.add(int(file.name))

    def _lock_out_others(self, staging: Path) -> None:
        try:
            lock = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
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


def name_of(id: int) -> str:
    """An id comes from saved state, and must never be a path."""
    return f"{id:d}"


def _mark_in_use(staging: Path) -> None:
    with StagingFile(staging / _IN_USE, create=True) as mark:
        os.utime(mark.descriptor)


def _rewind(path: Path, length: int) -> bool:
    with suppress(FileNotFoundError), StagingFile(path) as staged:
        return staged.rewind(length)
    return False

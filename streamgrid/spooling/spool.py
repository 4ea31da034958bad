"""A spool: a stretch of a byte stream on disk, which grows at its end and is freed at its start."""

import math
import weakref
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path

from streamgrid.errors import TaskError
from streamgrid.files.durability import sync_file, sync_folder
from streamgrid.spooling.spool_files import CheckedFile, SpoolFile, files_in, open_file

DEFAULT_CAPACITY, LEAST_CAPACITY = 256 * 2**20, 2**20
_LEAST_FILE = 2**16
_FILES = 16


class Spool:
    """A spool without a folder has nameless files, which go when it does."""

    def __init__(
        self, folder: Path | None, capacity: int, saved: float = math.inf, *, checked: bool = False
    ) -> None:
        """A power cut can leave holes. Only the stretch that leads to offset `saved` is kept.

        With `checked`, what is appended gets checksums, by which damage is found and left out.
        """
        self.end = 0
        self._folder = folder
        self._kind = CheckedFile if checked and folder else SpoolFile
        self._file_size = max(_LEAST_FILE, capacity // _FILES)
        self._files: list[SpoolFile] = []
        # Several threads use a spool, and it is closed only once all have let go of it.
        weakref.finalize(self, _close_all, self._files).atexit = False
        for file in map(open_file, files_in(folder) if folder else ()):
            if file.start != self.end:
                if self._files and file.start > saved:
                    file.remove()
                    continue
                self.reset(file.start)
            self._files.append(file)
            self.end = file.end

    @property
    def start(self) -> int:
        return self._files[0].start if self._files else self.end

    def append(self, data: bytes) -> None:
        """Appends all of `data`, or none of it if this raises."""
        last = self._files[-1] if self._files else None
        if not isinstance(last, self._kind) or self.end - last.start >= self._file_size:
            self._files.append(last := self._kind(self._folder, self.end))
        last.append(data)
        self.end = last.end

    def read(self, offset: int, size: int) -> bytes:
        """Returns at least one byte, and at most `size`."""
        index = bisect_right(self._files, offset, key=lambda each: each.start)
        if not (data := self._files[index - 1].read(offset, size)):
            raise TaskError("something else has cut its spool short")
        return data

    def sync(self, since: int) -> int:
        """Makes all from `since` on survive a power cut, and returns the offset where that ends.

        Another thread may append meanwhile, and may release what lies before `since`.
        """
        end = self.end
        files = [file for file in self._files.copy() if file.end > since]
        for file in files:
            file.sync()
        if self._folder and any(file.start >= since for file in files):
            sync_folder(self._folder)
        return end

    def release(self, offset: int) -> None:
        """Frees most of what lies before `offset`."""
        while len(self._files) > 1 and self._files[1].start <= offset:
            self._files.pop(0).remove()

    def truncate(self, offset: int) -> None:
        """An append that has a checksum goes as a whole."""
        while self._files and self._files[-1].start >= offset:
            self._files.pop().remove()
        if self._files:
            self._files[-1].truncate(offset)
        self.end = self._files[-1].end if self._files else offset

    def reset(self, offset: int) -> None:
        """Empties the spool, which then goes on at `offset`."""
        self.truncate(self.start)
        self.end = offset


def _close_all(files: list[SpoolFile]) -> None:
    for file in files:
        file.close()


def sync(folder: Path) -> None:
    """Makes a sink's spool survive a power cut. Another process may be using it."""
    for path in files_in(folder):
        with suppress(FileNotFoundError), path.open("rb") as file:  # unless it has been released
            sync_file(file.fileno())
    for each in (folder, *folder.parents[:2]):  # the folder of all spools may be new too
        sync_folder(each)

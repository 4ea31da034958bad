"""The files that a spool is made of. Each holds a stretch of the stream, as raw bytes.

These are stored formats, in which OFFSET is that of the file's first byte.

OFFSET.spool1   has nothing more
OFFSET.spool2   has OFFSET.sums beside it, which lists the length and the hash of each append
"""

import os
import re
import struct
import tempfile
from contextlib import ExitStack
from pathlib import Path

from xxhash import xxh3_64_intdigest

from streamgrid.files.durability import sync_file
from streamgrid.files.format_versions import NewerFormatError

_NAME = re.compile(r"[0-9]+\.spool(?P<version>[0-9]+)")
_VERSION = 2
_SUM = struct.Struct("!IQ")
"""An append's length, and its XXH3 with its offset in the stream as the seed."""


class SpoolFile:
    """Opens or creates the file that begins at `start`. Without a folder it has no name."""

    SUFFIX = ".spool1"

    def __init__(self, folder: Path | None, start: int) -> None:
        self._path = folder / f"{start:020}{self.SUFFIX}" if folder else None
        self._data = _open(self._path)
        self.start, self.end = start, start + os.fstat(self._data).st_size

    def append(self, data: bytes) -> None:
        _write(self._data, data, self.end - self.start)
        self.end += len(data)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._data, min(size, self.end - offset), offset - self.start)

    def truncate(self, offset: int) -> None:
        os.ftruncate(self._data, offset - self.start)
        self.end = offset

    def sync(self) -> None:
        sync_file(self._data)

    def close(self) -> None:
        os.close(self._data)

    def remove(self) -> None:
        self.close()
        if self._path:
            self._path.unlink(missing_ok=True)


class CheckedFile(SpoolFile):
    """As it is opened, this is cut off at the first append that a crash has lost or damaged."""

    SUFFIX = ".spool2"

    def __init__(self, folder: Path | None, start: int) -> None:
        with ExitStack() as on_failure:
            super().__init__(folder, start)
            on_failure.callback(os.close, self._data)
            self._sums_path = self._path.with_suffix(".sums") if self._path else None
            self._sums = _open(self._sums_path)
            on_failure.callback(os.close, self._sums)
            for descriptor in self._data, self._sums:
                _forget_cached(descriptor)
            self.truncate(self.end)
            on_failure.pop_all()

    def append(self, data: bytes) -> None:
        entry = _SUM.pack(len(data), xxh3_64_intdigest(data, self.end))
        _write(self._sums, entry, self._appends * _SUM.size)
        super().append(data)
        self._appends += 1

    def truncate(self, offset: int) -> None:
        """Keeps only the whole and intact appends before `offset`."""
        end, self._appends = self.start, 0
        while len(entry := os.pread(self._sums, _SUM.size, self._appends * _SUM.size)) == _SUM.size:
            length, digest = _SUM.unpack(entry)
            if end + length > offset or xxh3_64_intdigest(self.read(end, length), end) != digest:
                break
            end += length
            self._appends += 1
        os.ftruncate(self._sums, self._appends * _SUM.size)
        super().truncate(end)

    def sync(self) -> None:
        super().sync()
        sync_file(self._sums)

    def close(self) -> None:
        super().close()
        os.close(self._sums)

    def remove(self) -> None:
        if self._sums_path:
            self._sums_path.unlink(missing_ok=True)
        super().remove()


def open_file(path: Path) -> SpoolFile:
    kind = CheckedFile if path.suffix == CheckedFile.SUFFIX else SpoolFile
    return kind(path.parent, int(path.stem))


def files_in(folder: Path) -> list[Path]:
    """The files of a spool, in order. Raises NewerFormatError."""
    files = []
    for file in sorted(folder.glob("*.spool*")):
        if named := _NAME.fullmatch(file.name):
            if file.suffix not in (SpoolFile.SUFFIX, CheckedFile.SUFFIX):
                raise NewerFormatError(file, named["version"], _VERSION)
            files.append(file)
    return files


def _open(path: Path | None) -> int:
    if path:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _write(descriptor: int, data: bytes, position: int) -> None:
    written = 0
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], position + written)


def _forget_cached(descriptor: int) -> None:
    """After a failed sync, the cache may hold pages that will never reach the disk."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

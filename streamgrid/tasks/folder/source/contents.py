"""Reads one file of the source, and makes sure that it did not change meanwhile."""

import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from hashlib import sha256

from streamgrid.tasks.folder import delta
from streamgrid.tasks.folder.messages import Content, Copy, Data, Keep, Signed, Zeros

_PIECE = 256 * 2**10
_ZEROS = bytes(_PIECE)
_SECOND = 10**9
_CLOCK_TICK, _COARSE_TICK = 0.02, 2.0
"""Two writes this close together may leave a file with the same times."""


class ChangedError(Exception):
    pass


class SourceFile(AbstractContextManager["SourceFile"]):
    """Owns `descriptor`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.status = os.fstat(descriptor)
        self.is_sparse = self.status.st_blocks * 512 < self.status.st_size
        self.position = 0
        self._hash = sha256()

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def wait_for_tick(self) -> None:
        """After this, any write shows in the file's times."""
        ctime = self.status.st_ctime_ns
        tick = _CLOCK_TICK if ctime % _SECOND else _COARSE_TICK
        if abs(age := (time.time_ns() - ctime) / _SECOND) < tick:
            time.sleep(tick - age)

    def skim(self, length: int) -> Iterator[None]:
        """Only hashes the first `length` bytes."""
        while data := self._read(min(_PIECE, length - self.position), self.position):
            self._take(data)
            yield

    def pieces(self, theirs: Signed | None) -> Iterator[Content]:
        if theirs and theirs.staged:
            for data in delta.common_prefix(self._read, theirs.staged):
                yield Keep(self._take(data))
        if theirs and theirs.published:
            for data, offset in delta.matches(self._read, self.position, theirs.published):
                yield self._literal(data) if offset is None else Copy(offset, self._take(data))
        while data := self._read(_PIECE, self.position):
            yield self._literal(data)

    def digest(self) -> bytes:
        """The hash of what has been read. Raises ChangedError if that may never have been so."""
        then, now = self.status, os.fstat(self.descriptor)
        if (then.st_size, then.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            raise ChangedError
        if then.st_ctime_ns != now.st_ctime_ns:  # some programs put the mtime back
            raise ChangedError
        return self._hash.digest()

    def _read(self, length: int, offset: int) -> bytes:
        length = min(length, self.status.st_size - offset)
        return os.pread(self.descriptor, length, offset) if length > 0 else b""

    def _take(self, data: bytes) -> int:
        self._hash.update(data)
        self.position += len(data)
        return len(data)

    def _literal(self, data: bytes) -> Data | Zeros:
        self._take(data)
        return Zeros(len(data)) if _ZEROS.startswith(data) else Data(data)

"""Recognises a followed file by its bytes, under any name.

A *mark* is a fingerprint of up to MARK bytes. A file is known by two marks: its head, and the tail
of what has been read.
"""

import codecs
import errno
import fcntl
import hashlib
import os
import re
import struct
import sys
import zlib
from contextlib import AbstractContextManager, suppress
from typing import Any

from streamgrid.files.confinement import UNCONFINED, Confinement
from streamgrid.files.permissions import Access, access_of
from streamgrid.tasks import compression

MARK = 1024
_STEP = 2**20
_GET_GENERATION = 0x80007601 | struct.calcsize("l") << 16
_WIDE = re.compile(rb"[^\0]\0{1,3}[^\0]")
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CONTROLS = bytes([*range(0x04, 0x07), *range(0x10, 0x1A)])
"""The control characters that neither colour a log nor separate its fields."""
_STRAY_NULS = re.compile(rb"\0(?<!\0\0)\0{0,2}(?!\0)")

Mark = list[Any]
"""The offset of some bytes, their length, and their digest."""


def mark_of(start: int, data: bytes) -> Mark:
    return [start, len(data), hashlib.blake2b(data, digest_size=12).hexdigest()]


class MovedError(Exception):
    """The files have changed since they were listed."""


class OpenFile(AbstractContextManager["OpenFile"]):
    """A file, read as if it were decompressed. Raises MovedError unless `name` has `inode`."""

    def __init__(self, name: str, inode: int, confinement: Confinement = UNCONFINED) -> None:
        try:
            descriptor = confinement.open_file(name)
        except FileNotFoundError:
            raise MovedError from None
        if (status := os.fstat(descriptor)).st_ino != inode:
            os.close(descriptor)
            raise MovedError
        self._file = open(descriptor, "rb", 0)  # noqa: SIM115
        self.identity = [inode, _generation(descriptor, status)]
        self.codec = compression.codec_of(name)
        self._content = compression.unpacked(self.codec, self._file)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def access(self) -> Access:
        return access_of(self._file.fileno())

    def length(self) -> int:
        """The length of the content, which may take reading all of it. Raises DamageError."""
        return self._content.seek(sys.maxsize) if self.codec else self.status().st_size

    def last_extent(self, start: int, size: int) -> int:
        """The offset, from `start` to `size`, after which the file is only a hole."""
        descriptor = self._file.fileno()
        try:
            while start < size:
                data = os.lseek(descriptor, start, os.SEEK_DATA)
                start = os.lseek(descriptor, data, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return start
        return size

    def read_some(self, start: int, size: int) -> bytes:
        """Raises DamageError, but only once everything before the damage has been returned."""
        if not self.codec:
            return os.pread(self._file.fileno(), size, start)
        content: Any = self._content
        content.seek(start)
        data: bytes = content.read1(size)
        return data

    def read(self, start: int, size: int) -> bytes:
        """Returns fewer than `size` bytes only at the end of the file, or at damage."""
        data = b""
        try:
            while len(data) < size and (
                more := self.read_some(start + len(data), size - len(data))
            ):
                data += more
        except compression.DamageError:
            self._file.seek(0)
            self._content = compression.unpacked(self.codec, self._file)
        return data

    def has(self, *marks: Mark) -> bool:
        return all(mark_of(mark[0], self.read(mark[0], mark[1])) == mark for mark in marks)

    def mark_before(self, end: int) -> Mark:
        start = max(0, end - MARK)
        return mark_of(start, self.read(start, end - start))

    def head(self, size: int) -> Mark:
        """The mark of the first text. A writer that does not append may leave zeros before it."""
        start, step, size = 0, MARK, sys.maxsize if self.codec else size
        while block := self.read(start, min(step, size - start)):
            if block != bytes(len(block)):
                start += len(block) - len(block.lstrip(b"\0"))
                return mark_of(start, self.read(start, min(MARK, size - start)))
            start, step = start + len(block), _STEP
        return mark_of(0, b"")


def _generation(descriptor: int, status: os.stat_result) -> int:
    """Returns 0 if the file system will not say. The marks alone then identify the file."""
    if sys.platform == "linux":
        with suppress(OSError):
            return int.from_bytes(fcntl.ioctl(descriptor, _GET_GENERATION, bytes(8)), "little")
    return round(getattr(status, "st_birthtime", 0) * 10**6)


def text_end(file: OpenFile, size: int | None = None, least: int = 0) -> int:
    """The offset of the file's trailing zeros, which are room that its writer has yet to fill."""
    size = file.status().st_size if size is None else size
    if file.codec or size <= least or file.read(size - 1, 1) != b"\0":
        return size
    end = file.last_extent(least, size)
    while end > least:
        start = max(least, end - _STEP)
        if (block := file.read(start, end - start)) != bytes(len(block)):
            end = start + len(block.rstrip(b"\0"))
            break
        end = start
    latest = file.read(max(0, end - MARK), min(end, MARK))
    if file.read(0, 2) in _WIDE_MARKS or _WIDE.search(latest):  # a character may end in zeros
        return size if size - end < 4 else end + end % 2
    return end


def is_distinctive(file: OpenFile, end: int) -> bool:
    """Whether the text before `end` is more than a header, or than one line repeated."""
    start = max(0, end - MARK)
    lines = file.read(start, end - start).replace(b"\0", b"").splitlines()
    if start:  # the first line may be cut short, and a long one may fill the whole mark
        return len(lines) in (1, 2) or len(set(lines[1:])) > 1
    return len(set(lines)) > 1


def is_noise(file: OpenFile) -> bool:
    """Whether the file begins with random bytes, as `shred` leaves it."""
    head = file.read(0, MARK)
    return len(zlib.compress(head)) > len(head) == MARK


def is_binary(data: bytes, *, is_start: bool) -> bool:
    """Text in UTF-16 counts as binary, since its lines do not end with the byte of a newline."""
    if is_start:
        head = data[:MARK]
        if _oddities(head) >= (1 if "\ufffd" in head.decode(errors="replace") else 2):
            return True
    samples = [data[-MARK:], data] if b"\0" in data else [data[-MARK:]]
    return any(_oddities(each) >= max(4, len(each) // 50) for each in samples)


def _oddities(data: bytes) -> int:
    controls = len(data) - len(data.translate(None, _CONTROLS))
    return controls + (len(_STRAY_NULS.findall(data)) if b"\0" in data else 0)

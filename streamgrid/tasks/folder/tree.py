"""Reaches what lies beneath a folder, one name at a time by descriptor, and follows no link."""

import errno
import os
import socket
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamgrid.files.durability import closing
from streamgrid.tasks.folder.messages import Location

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_TO_PASS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
_KEPT_OPEN = 16
_SLASH, _NUL = b"/\0"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Tree:
    """Owns `root`. In a tree of `only` one file, every path leads to that file."""

    def __init__(self, root: int, only: bytes | None = None) -> None:
        self.root, self.only = root, only
        self._open = OrderedDict[bytes, int]()

    def close(self) -> None:
        self.forget()
        os.close(self.root)

    def move_to(self, root: int) -> None:
        self.close()
        self.root = root

    def forget(self) -> None:
        """Closes the folders that were kept open, since they may have been moved or deleted."""
        while self._open:
            os.close(self._open.popitem()[1])

    def folder(self, path: bytes) -> int:
        """The descriptor is good until the tree is next used."""
        if not path or self.only:
            return self.root
        missing = []
        while path and path not in self._open:
            missing.append(path)
            path = parent_of(path)
        if path:
            self._open.move_to_end(path)
        folder = self._open.get(path, self.root)
        for path in reversed(missing):
            name = checked(path.rpartition(b"/")[2])
            folder = self._open[path] = os.open(name, FOLDER, dir_fd=folder)
            if len(self._open) > _KEPT_OPEN:
                os.close(self._open.popitem(last=False)[1])
        return folder

    def locate(self, path: bytes) -> tuple[int, bytes]:
        """Returns the folder that holds `path`, and the name that it has there."""
        if self.only:
            return self.root, self.only
        parent, _, name = path.rpartition(b"/")
        return self.folder(parent), checked(name)

    @contextmanager
    def holding(self, path: bytes) -> Iterator[int]:
        """Like `folder`, but the descriptor is good for the whole block."""
        with closing(os.dup(self.folder(path))) as folder:
            yield folder

    def open_file(self, path: bytes) -> int:
        folder, name = self.locate(path)
        return os.open(name, FILE, dir_fd=folder)

    def status(self, path: bytes) -> os.stat_result | None:
        return status_of(*self.locate(path))

    def location(self) -> Location:
        inodes = [_inode(status) for status in [self.only and self.status(self.only)] if status]
        folder = os.dup(self.root)
        with suppress(PermissionError):  # nothing above it is within our reach, then
            while (inode := _inode(os.fstat(folder))) not in inodes:
                inodes.append(inode)
                folder, child = os.open("..", _TO_PASS, dir_fd=folder), folder
                os.close(child)
        os.close(folder)
        return Location(_BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname(), inodes)


def checked(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or _SLASH in name or _NUL in name:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return name


def join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def parent_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0]


def names_in(folder: int) -> Iterator[bytes]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield os.fsencode(entry.name)


def is_empty(folder: int) -> bool:
    with os.scandir(folder) as entries:
        return next(entries, None) is None


def status_of(folder: int, name: bytes) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino

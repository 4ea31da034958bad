"""Syncs files so that they survive a power cut."""

import ctypes
import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamgrid.errors import cause_of

_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EPERM}
"""The errors of a file system that cannot sync, or of a folder that may not be read."""
_SYNCED_SINGLY = 32


class SyncError(OSError):
    """A sync has failed. The kernel may have dropped the data, so a second sync proves nothing."""


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    """Like `suppress`, for an OSError with one of these codes."""
    try:
        yield
    except OSError as error:
        if error.errno not in codes:
            raise


@contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_file(descriptor: int) -> None:
    """On macOS a plain fsync leaves the data in the drive's cache, which a power cut empties."""
    try:
        if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
            with ignoring(*_UNSUPPORTED, errno.ENOTTY):  # as on a network share
                fcntl.fcntl(descriptor, full_sync)
                return
        os.fsync(descriptor)
    except OSError as error:
        raise SyncError(error.errno, cause_of(error)) from None


def sync_folder(folder: Path) -> None:
    with ignoring(*_UNSUPPORTED):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)


class SyncBatch:
    """Files and folders to sync together.

    A few are synced one by one, which leaves other programs' data alone. For more than that, one
    sync of each file system takes a fraction of the time.
    """

    def __init__(self) -> None:
        self._files: dict[tuple[int, int], int] = {}
        self._devices: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._files)

    def add(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if len(self._files) <= _SYNCED_SINGLY or status.st_dev not in self._devices:
            if (inode := (status.st_dev, status.st_ino)) not in self._files:
                self._files[inode] = os.dup(descriptor)
            self._devices.add(status.st_dev)

    def run(self) -> None:
        try:
            if len(self._files) <= _SYNCED_SINGLY:
                for descriptor in self._files.values():
                    with ignoring(errno.EINVAL, errno.ENOTSUP):
                        sync_file(descriptor)
            else:  # the oldest descriptor hears of every error since it was opened
                oldest = {device: each for (device, _), each in reversed(self._files.items())}
                for descriptor in oldest.values():
                    sync_file_system(descriptor)
        finally:
            self.close()

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1])


def sync_file_system(descriptor: int) -> None:
    if (syncfs := getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)) is None:
        os.sync()
    elif syncfs(descriptor):
        raise SyncError(code := ctypes.get_errno(), os.strerror(code).lower())


def make_lasting_folder(folder: Path) -> None:
    """Makes a private folder, and any above it, so that all of its path survives a power cut.

    A folder that exists is synced too, since whoever made it may have been killed before it could.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder = folder.resolve()
    for each in (folder, *folder.parents):
        if os.path.ismount(each):
            break
        sync_folder(each.parent)

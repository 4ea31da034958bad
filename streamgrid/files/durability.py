"""Syncs files so that they survive a power cut, and removes temporary ones."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamgrid.errors import cause_of

_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EPERM}
"""The errors of a file system that cannot sync, or of a folder that may not be read."""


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


def remove_temporary(path: str) -> None:
    """Removes a file or a folder of files, but nothing deeper, in case the path is a mistake."""
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
        return
    for name in os.listdir(path):
        os.unlink(os.path.join(path, name))
    os.rmdir(path)

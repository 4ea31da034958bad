"""Writes a file under a hidden name, and gives it its real name only once it is whole.

A staging file is private until just before it is published, because only then is it known what has
gone into it. It is published by a rename, so a crash leaves the old content or the new. The steps
are separate calls, so that a writer of many files can sync each folder once. Every call blocks.
"""

import ctypes
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from streamgrid.files.confinement import unfollowed
from streamgrid.files.durability import sync_file, sync_folder
from streamgrid.files.permissions import Access, Permissions, set_mode

_PRIVATE = 0o600
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1


class StagingFile(AbstractContextManager["StagingFile"]):
    """Opens the file at `path` to add to its end. Call `rewind` first if it may be left over."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path = path
        with suppress(FileNotFoundError):
            if not path.lstat().st_mode & stat.S_IWUSR:  # a crash came after `set_permissions`
                with open(path, "rb", 0, opener=unfollowed) as file:
                    set_mode(file.fileno(), _PRIVATE)
        self.descriptor = unfollowed(path, os.O_WRONLY | (os.O_CREAT if create else 0))
        os.lseek(self.descriptor, 0, os.SEEK_END)

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def rewind(self, length: int) -> bool:
        """Makes the file private and `length` bytes long again. Returns False if it is shorter."""
        set_mode(self.descriptor, _PRIVATE)
        if (size := os.fstat(self.descriptor).st_size) > length:
            os.ftruncate(self.descriptor, length)
        os.lseek(self.descriptor, length, os.SEEK_SET)
        return size >= length

    def write(self, *blocks: bytes) -> int:
        """Writes up to 1,024 blocks, and returns their size."""
        size, done = sum(map(len, blocks)), os.writev(self.descriptor, blocks)
        while done < size:  # a short write does not say why it stopped, but the next one does
            done += os.write(self.descriptor, b"".join(blocks)[done:])
        return size

    def sync(self) -> None:
        sync_file(self.descriptor)

    def set_permissions(self, model: Permissions, access: Access, mode: int | None) -> bool:
        """Applies `model`, with `mode` or else within `access`. Returns whether that took hold."""
        return model.give(self.descriptor, access, mode)

    def publish(self, target: Path, *, replace: bool = False) -> bool:
        """Returns False if the name is taken. The new name is durable once its folder is synced."""
        if not replace:
            return move_unless_taken(self.path, target)
        self.path.replace(target)
        return True


@contextmanager
def replacing(target: Path, staging_path: Path) -> Iterator[StagingFile]:
    """Yields an empty staging file, which durably replaces `target` unless the block fails."""
    try:
        with StagingFile(staging_path, create=True) as staged:
            staged.rewind(0)
            yield staged
            staged.sync()
        staged.publish(target, replace=True)
    except BaseException:
        with suppress(OSError):
            staging_path.unlink()
        raise
    sync_folder(target.parent)


def replace_file(path: Path, data: bytes) -> None:
    """Replaces a small file with one that only its owner can read."""
    with replacing(path, path.with_suffix(".new")) as staged:
        staged.write(data)


def move_unless_taken(
    source: Path | bytes, target: Path | bytes, folder: int | None = None
) -> bool:
    """A rename that never overwrites. On some file systems a crash can leave both names.

    With the descriptor of a `folder`, the two are names in it.
    """
    if rename := _renameat2():
        at = _AT_FDCWD if folder is None else folder
        if not rename(at, bytes(source), at, bytes(target), _RENAME_NOREPLACE):
            return True
        if (code := ctypes.get_errno()) == errno.EEXIST:
            return False
        if code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise OSError(code, os.strerror(code))
    try:
        os.link(source, target, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
    except OSError:  # the name is taken, or the file system has no hard links either
        try:
            taken = os.lstat(target, dir_fd=folder)
        except FileNotFoundError:
            os.rename(source, target, src_dir_fd=folder, dst_dir_fd=folder)
            return True
        if not os.path.samestat(os.lstat(source, dir_fd=folder), taken):  # or a crash left both
            return False
    if folder is None:  # without a sync, a power cut could leave neither name
        sync_folder(Path(os.fsdecode(target)).parent)
    else:
        sync_file(folder)
    os.unlink(source, dir_fd=folder)
    return True


@cache
def _renameat2() -> Any:
    return getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)

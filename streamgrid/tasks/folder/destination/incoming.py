"""A file that is arriving, under a hidden name beside the place where it is to be published.

A call that fails because the disk is full changes nothing that matters, and may be made again.
"""

import errno
import os
import stat
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from hashlib import sha256

from streamgrid.files.durability import closing
from streamgrid.tasks.folder import delta
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.messages import Begin, Content, Copy, Data, Keep, Signature, Signed
from streamgrid.tasks.folder.tree import FILE, status_of

_PRIVATE = 0o600
_TO_WRITE = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
_PAGE = bytes(4096)
_LONGEST_RUN = 16 * 2**20
_SYNC_EVERY = 16 * 2**20
"""A large file goes to the disk as it arrives, which leaves little to wait for at its end."""


class Incoming:
    def __init__(self, workspace: Workspace, begin: Begin) -> None:
        self.begin, self.size = begin, 0
        self._workspace, self._hash = workspace, sha256()
        self.file: int | None = None
        """Only a regular file is open."""
        self._published: int | None = None
        self._has_old_tail = False
        folder, name = workspace.tree.locate(begin.entry.name)
        self.part = workspace.names.part(name)
        try:
            self._create(folder)
        except FileExistsError:
            self._take_over(folder)

    def close(self) -> None:
        for file in self.file, self._published:
            if file is not None:
                os.close(file)
        self.file = self._published = None

    def take(self, piece: Content) -> None:
        if self.file is None:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        if isinstance(piece, Data):
            data = piece.data
        else:
            length = min(max(piece.length, 0), _LONGEST_RUN)
            if isinstance(piece, Keep):
                data = os.pread(self.file, length, self.size)
            else:
                data = (
                    self._copy(piece.offset, length) if isinstance(piece, Copy) else bytes(length)
                )
        if not isinstance(piece, Keep):
            self._write(self.file, data)
        if self.size % _SYNC_EVERY + len(data) >= _SYNC_EVERY:
            self._workspace.unsynced.add(self.file)
        self._hash.update(data)
        self.size += len(data)

    def finish(self, digest: bytes) -> bool:
        """Returns False if the file is not what the sender read."""
        workspace, entry = self._workspace, self.begin.entry
        if self.file is None:
            folder, _ = workspace.tree.locate(entry.name)
            workspace.restorer.apply(entry, folder, self.part)
            workspace.unsynced.add(folder)
            return True
        if digest != self._hash.digest() or self.size != entry.size:
            return False
        if self._has_old_tail or self.begin.is_sparse:
            os.ftruncate(self.file, self.size)
        workspace.restorer.apply(entry, self.file)
        workspace.unsynced.add(self.file)
        return True

    def _create(self, folder: int) -> None:
        entry = self.begin.entry
        kind = stat.S_IFMT(entry.mode)
        if kind == stat.S_IFREG:
            self.file = os.open(
                self.part, _TO_WRITE | os.O_CREAT | os.O_EXCL, _PRIVATE, dir_fd=folder
            )
        elif kind == stat.S_IFLNK and b"\0" not in entry.target:
            os.symlink(entry.target, self.part, dir_fd=folder)
        elif kind in (stat.S_IFIFO, stat.S_IFSOCK) or self._workspace.restorer.is_root:
            os.mknod(self.part, kind | _PRIVATE, entry.size, dir_fd=folder)
        else:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    def _take_over(self, folder: int) -> None:
        """What an earlier run left is used only if nothing else leads to it, or can reach it."""
        owners = os.geteuid(), self.begin.entry.owner, os.fstat(folder).st_uid
        if stat.S_ISREG(self.begin.entry.mode) and (file := _reopen(folder, self.part)) is not None:
            if os.fstat(file).st_uid in owners:
                self.file, self._has_old_tail = file, True
                return
            os.close(file)
        os.unlink(self.part, dir_fd=folder)
        self._create(folder)

    def _copy(self, offset: int, length: int) -> bytes:
        """If the file has gone, the hash will not match, and all of it is then asked for."""
        with suppress(OSError, OverflowError):
            if self._published is None:
                self._published = _open_regular(*self._workspace.tree.locate(self.begin.entry.name))
            return os.pread(self._published, length, offset)
        return b""

    def _write(self, file: int, data: bytes) -> None:
        if self._has_old_tail:
            os.ftruncate(file, self.size)
            self._has_old_tail = False
        for start, stop in _solid(data, self.size) if self.begin.is_sparse else [(0, len(data))]:
            while start < stop:
                start += os.pwrite(file, memoryview(data)[start:stop], self.size + start)


def sign(workspace: Workspace, path: bytes) -> Iterator[None]:
    """Describes what the destination has of a file, both unfinished and published."""
    staged = published = None
    with ExitStack() as stack, suppress(OSError):
        folder, name = workspace.tree.locate(path)
        folder = stack.enter_context(closing(os.dup(folder)))
        if (file := _reopen(folder, workspace.names.part(name))) is not None:
            staged = yield from _sign(file)
        published = yield from _sign(_open_regular(folder, name))
    workspace.replies.append(Signed(path, staged, published))


def _sign(file: int) -> Generator[None, None, Signature]:
    with closing(file):
        return (yield from delta.sign(partial(os.pread, file), os.fstat(file).st_size))


def _open_regular(folder: int, name: bytes) -> int:
    if not stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return os.open(name, FILE, dir_fd=folder)


def _reopen(folder: int, part: bytes) -> int | None:
    """The file is made private again, since a crash may have come after it was given its mode."""
    status = status_of(folder, part)
    if status and stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
        with suppress(PermissionError):
            with closing(os.open(part, FILE, dir_fd=folder)) as file:
                if not os.path.samestat(status, os.fstat(file)):
                    return None
                with suppress(OSError):  # the file system may keep no modes
                    os.chmod(file, _PRIVATE)
            if os.path.samestat(status, os.fstat(file := os.open(part, _TO_WRITE, dir_fd=folder))):
                return file
            os.close(file)
    return None


def _solid(data: bytes, position: int) -> Iterator[tuple[int, int]]:
    """The ranges of `data` between its pages of zeros, if it is written at `position`."""
    start = 0
    for at in range(-(position % len(_PAGE)), len(data), len(_PAGE)):
        page = data[max(at, 0) : at + len(_PAGE)]
        if _PAGE.startswith(page):
            yield start, max(at, 0)
            start = at + len(_PAGE)
    yield start, len(data)

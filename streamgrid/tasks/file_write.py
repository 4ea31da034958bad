"""`file.write`. Data goes to a hidden draft, which gets the file's name last of all."""

import asyncio
import errno
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

from streamgrid.api import Context, OutputPath, task
from streamgrid.tasks.disk import Disk, version
from streamgrid.tasks.passing import expect_bytes

IfExists = Literal["fail", "replace", "append"]

_EXISTS = "it already exists; remove it, or set if_exists to replace or append"
_BLOCK = 4 * 2**20
_MAX_GATHERED = 1024
_WRITE_BACK_EVERY = 8 * 2**20


@task(movable=False, role="sink")
async def write(
    ctx: Context, path: OutputPath, format: Literal["bytes"] = "bytes", if_exists: IfExists = "fail"
) -> str:
    """Writes a file, which appears under its name only when complete. Returns its path."""
    with Disk(ctx, path, "write") as disk:
        draft = _Draft(disk, path, if_exists)
        try:
            await disk.call(draft.begin)
            if if_exists == "append":
                while await disk.call(draft.copy_some_of_original):
                    pass
            async for batch in ctx.input:
                if draft.gather(expect_bytes(ctx, batch)):
                    await disk.call(draft.flush)
            await disk.call(draft.sync)
            await ctx.ready_to_commit()
            await disk.call(draft.publish)
        finally:
            await asyncio.to_thread(draft.remove)  # now, since a sync may hold the thread for long
            await disk.call(draft.close)
    return path


class _Draft:
    """The blocking half of `write`."""

    _file: BinaryIO

    def __init__(self, disk: Disk, path: str, if_exists: IfExists) -> None:
        self._disk = disk
        self._path = path
        self._if_exists = if_exists
        self._draft: Path | None = None
        self._original: os.stat_result | None = None
        self._gathered: list[bytes] = []
        self._size = self._flushed = self._written_back = 0

    def begin(self) -> None:
        self._target = Path(os.path.realpath(self._path))  # write through a link, not over it
        with suppress(FileNotFoundError):
            self._original = self._target.stat()
        if self._path.endswith("/") or self._target.is_dir():
            raise self._disk.failure("it is a folder; name a file")
        if not self._target.parent.is_dir():
            raise self._disk.failure(f"the folder {self._target.parent} does not exist; create it")
        if self._original:
            self._check_original(self._original)
        draft = self._target.with_name(f".{self._target.name[:48]}.{secrets.token_hex(4)}.part")
        mode = 0o600 if self._original else 0o666
        self._file = os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
        self._draft = draft
        if self._original:
            with suppress(PermissionError):
                os.fchown(self._file.fileno(), self._original.st_uid, self._original.st_gid)
            with suppress(PermissionError):
                os.fchmod(self._file.fileno(), self._original.st_mode & 0o777)

    def copy_some_of_original(self) -> bool:
        """Appending starts from a copy, so that a failed job leaves the original as it was."""
        if self._original is None:
            return False
        with self._target.open("rb") as original:
            original.seek(self._size)
            self.gather(block := original.read(_BLOCK))
        self.flush()
        return bool(block)

    def gather(self, data: bytes) -> bool:
        """Does not block. Says whether there is enough by now to be worth a trip to the thread."""
        self._gathered.append(data)
        self._size += len(data)
        return self._size - self._flushed >= _BLOCK or len(self._gathered) >= _MAX_GATHERED

    def flush(self) -> None:
        if not self._gathered:
            return
        written = os.writev(self._file.fileno(), self._gathered)
        if written < self._size - self._flushed:  # go on, if only to learn why it stopped
            self._file.write(b"".join(self._gathered)[written:])
            self._file.flush()
        self._gathered, self._flushed = [], self._size
        if self._size - self._written_back >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            # Starts the disk on what is new, which leaves the final sync little to wait for, and
            # frees what it has finished, which keeps a large copy from emptying the page cache.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self._size

    def sync(self) -> None:
        self.flush()
        os.fsync(self._file.fileno())
        self._file.close()

    def publish(self) -> None:
        assert self._draft
        if self._if_exists == "append" and self._original:
            if version(self._target.stat()) != version(self._original):
                raise self._disk.failure("something else changed it meanwhile; run the job again")
            self._draft.replace(self._target)
        elif self._if_exists == "replace":
            self._draft.replace(self._target)
        else:
            self._publish_unless_taken(self._draft)
        with suppress(OSError):  # some file systems cannot sync a folder
            folder = os.open(self._target.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def remove(self) -> None:
        if self._draft:
            with suppress(OSError):
                self._draft.unlink()

    def close(self) -> None:
        if self._draft:
            self.remove()  # in case `begin` was still under way the first time
            with suppress(OSError):  # on a full disk, closing fails too
                self._file.close()

    def _check_original(self, original: os.stat_result) -> None:
        if not stat.S_ISREG(original.st_mode):
            raise self._disk.failure("it is not a regular file")
        if self._if_exists == "fail":
            raise self._disk.failure(_EXISTS)
        if not os.access(self._target, os.W_OK):
            raise OSError(errno.EACCES, "")

    def _publish_unless_taken(self, draft: Path) -> None:
        try:
            os.link(draft, self._target)  # unlike a rename, this never overwrites
        except OSError:  # the name is taken, or the file system has no hard links
            if os.path.lexists(self._target):
                raise self._disk.failure("something else created it meanwhile") from None
            draft.rename(self._target)

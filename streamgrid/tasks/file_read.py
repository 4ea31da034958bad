"""`file.read`."""

import os
import stat
from collections.abc import Callable
from typing import Literal

from streamgrid.api import Context, InputPath, task
from streamgrid.tasks.disk import Disk, version

_BLOCK = 4 * 2**20
_CACHED_BLOCK = 256 * 2**10


@task(movable=False, role="source")
async def read(ctx: Context, path: InputPath, format: Literal["bytes"] = "bytes") -> None:
    """Sends a file or a block device. Fails if the file changes while it is being read."""
    with Disk(ctx, path, "read") as disk:
        # Without O_NONBLOCK, opening a named pipe would hang before we could refuse it.
        file = await disk.call(os.open, path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            before = await disk.call(os.fstat, file)
            if stat.S_ISDIR(before.st_mode):
                raise disk.failure("it is a folder; name one file, such as a tar of it")
            if not (stat.S_ISREG(before.st_mode) or stat.S_ISBLK(before.st_mode)):
                raise disk.failure("it is not a regular file")
            disk.claim(before)
            size = before.st_size
            if stat.S_ISBLK(before.st_mode):
                size = await disk.call(os.lseek, file, 0, os.SEEK_END)
            cached, offset = _cache_reader(file), 0
            ctx.progress(offset, size)
            while block := cached(offset) or await disk.call(os.pread, file, _BLOCK, offset):
                await ctx.emit(block)
                offset += len(block)
                ctx.progress(offset, size)
            if version(await disk.call(os.fstat, file)) != version(before):
                raise disk.failure("it changed while it was being read; copy it once it is at rest")
        finally:
            await disk.call(os.close, file)


def _cache_reader(file: int) -> Callable[[int], bytes | None]:
    """Reads what is already in memory, which is far quicker than a trip to the thread."""
    buffer = memoryview(bytearray(_CACHED_BLOCK))

    def read_cached(offset: int) -> bytes | None:
        try:
            return bytes(buffer[: os.preadv(file, [buffer], offset, os.RWF_NOWAIT)])
        except (AttributeError, OSError):  # it is not in memory, or this system cannot tell
            return None

    return read_cached

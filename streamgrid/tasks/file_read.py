"""`file.read`."""

import os
import stat
import time
from typing import Literal

from streamgrid.api import Context, InputPath, task
from streamgrid.tasks.disk import Disk, version
from streamgrid.tasks.fixed import keep_fixed

_SMALL_BLOCK, _LARGE_BLOCK = 256 * 2**10, 2**20
_BLOCKS_PER_TRIP = 4
_STRETCH = 8 * 2**20
_FAST = 100e6


@task(movable=False, role="source")
async def read(ctx: Context, path: InputPath, format: Literal["bytes"] = "bytes") -> None:
    """Sends a file or a block device. Fails if the file changes while it is being read."""
    keep_fixed(ctx, path=path)
    with Disk(ctx, path, "read") as disk:
        # Without O_NONBLOCK, opening a named pipe would hang before we could refuse it.
        file = await disk.call(os.open, path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            before = await disk.call(os.fstat, file)
            if stat.S_ISDIR(before.st_mode):
                raise disk.failure("it is a folder; name one file, such as a tar of it")
            if not (stat.S_ISREG(before.st_mode) or stat.S_ISBLK(before.st_mode)):
                raise disk.failure("it is not a regular file")
            size = before.st_size
            if stat.S_ISBLK(before.st_mode):
                size = await disk.call(os.lseek, file, 0, os.SEEK_END)
            identity = _identity(before)
            if ctx.state.setdefault("identity", identity) != identity:
                raise disk.failure(
                    "it has changed since the checkpoint, so the rest would not fit what was "
                    "sent; start the job afresh"
                )
            reader = _Reader(file, ctx.state.setdefault("offset", 0))
            ctx.progress(ctx.state["offset"], size)
            while blocks := await disk.call(reader.next_blocks):
                for end, block in blocks:
                    await ctx.emit(block)
                    ctx.state["offset"] = end
                    ctx.progress(end, size)
                    await ctx.safe_point()
            if _identity(await disk.call(os.fstat, file)) != identity:
                raise disk.failure("it changed while it was being read; copy it once it is at rest")
        finally:
            await disk.call(os.close, file)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """With the ctime, since some programs put the mtime back after they write."""
    return *version(status), status.st_ctime_ns


class _Reader:
    """Small blocks keep moves and resends cheap on a wide-area link; large ones save CPU.

    So blocks are large only while the file is being taken at more than _FAST bytes a second.
    """

    def __init__(self, file: int, offset: int) -> None:
        self._file = file
        self._offset = offset
        self._block = _SMALL_BLOCK
        self._stretch_began = time.monotonic(), offset

    def next_blocks(self) -> list[tuple[int, bytes]]:
        """Each with the offset at which it ends."""
        self._keep_pace()
        blocks: list[tuple[int, bytes]] = []
        while len(blocks) < _BLOCKS_PER_TRIP and (
            block := os.pread(self._file, self._block, self._offset)
        ):
            self._offset += len(block)
            blocks.append((self._offset, block))
        return blocks

    def _keep_pace(self) -> None:
        now, (since, start) = time.monotonic(), self._stretch_began
        if self._offset - start >= _STRETCH:
            fast = self._offset - start > _FAST * (now - since)
            self._block = _LARGE_BLOCK if fast else _SMALL_BLOCK
            self._stretch_began = now, self._offset

"""What the file tasks share: a thread for their I/O, and the wording of its errors."""

import asyncio
import errno
import fcntl
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import ParamSpec, TypeVar

from streamgrid.api import TaskError, TransientError
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import StreamgridError, cause_of
from streamgrid.files.full_disk import FullDiskError, needs_room

P = ParamSpec("P")
T = TypeVar("T")

MODE_NOT_KEPT = "the file system under {} keeps no permissions, so others there may read it"

_KINDS: dict[int | None, type[StreamgridError]] = {
    errno.ENOSPC: TransientError,
    errno.EDQUOT: TransientError,
    # These errors are worth a restart, so the job keeps its checkpoint.
    **dict.fromkeys((errno.EIO, errno.ESTALE, errno.EFBIG, errno.EROFS), StreamgridError),
}


class Disk(AbstractContextManager["Disk"]):
    """Runs one file's blocking calls off the loop, in order.

    Cancelling a call does not stop its thread, but a later one, such as the call that closes the
    file, always waits its turn.
    """

    def __init__(self, ctx: RecordContext, path: str, use: str) -> None:
        """Errors begin "cannot USE WORKER:PATH"."""
        self.has_worked = False
        """A long-running task sets this, so that a later error leaves its job resumable."""
        self.confinement = ctx.confinement
        self._ctx = ctx
        self._path = path
        self._use = use
        self._thread = ThreadPoolExecutor(max_workers=1)

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False)

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._explained(self._start(function, *args, **kwargs))

    async def call_with_room(
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Waits while the disk is full. `function` must be able to go on from any such failure."""

        async def attempt() -> asyncio.Future[T]:
            outcome = self._start(function, *args, **kwargs)
            try:
                await outcome
            except Exception as error:  # any other is raised below, where it is not tried again
                if needs_room(error):
                    raise self.failure(cause_of(error), FullDiskError) from None
            return outcome

        return await self._explained(await self._ctx.retry(attempt))

    def lock(self, descriptor: int, name: str) -> None:
        """Keeps other runners out of `name` until `descriptor` is closed. Raises TransientError."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self.failure(f"an earlier runner still has {name} open", TransientError) from None
        except OSError:
            pass  # the file system has no locks

    def failure(self, cause: str, kind: type[StreamgridError] = TaskError) -> StreamgridError:
        return kind(f"cannot {self._use} {self._ctx.worker}:{self._path}: {cause}")

    def _start(
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))

    async def _explained(self, outcome: Awaitable[T]) -> T:
        try:
            return await outcome
        except OSError as error:
            # A path that once worked is no mistake: its disk may not be mounted yet after a reboot.
            usual = StreamgridError if self._ctx.resumed or self.has_worked else TaskError
            raise self.failure(cause_of(error), _KINDS.get(error.errno, usual)) from None


class FirstError:
    """Guards the writes to a file. After one has failed, every later one raises the same error.

    The call that met the error may have been cancelled, and the kernel does not report it twice.
    A write that only needs room is the exception, since it is made again.
    """

    error: OSError | None = None

    def __enter__(self) -> None:
        if self.error:
            raise self.error

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, OSError) and not needs_room(error):
            self.error = error


def version(status: os.stat_result) -> tuple[int, int, int]:
    """A value that differs once the file has been changed or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns

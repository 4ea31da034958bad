"""Holds the sender or the receiver for a task, in the task's thread."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Protocol, TypeVar

from streamgrid.api import Context, TransientError
from streamgrid.tasks.file.io_thread import Disk


class _Closable(Protocol):
    def close(self) -> None: ...


Party = TypeVar("Party", bound=_Closable)


@asynccontextmanager
async def party(ctx: Context, disk: Disk, make: Callable[[], Party]) -> AsyncIterator[Party]:
    """It is closed whenever the task is cancelled, since its lock would keep out its successor."""
    stack = ExitStack()
    try:
        attempt = partial(disk.call, lambda: stack.enter_context(closing(make())))
        made = await ctx.wait(ctx.retry(attempt))
        disk.has_worked = True
        yield made
    except sqlite3.OperationalError as error:
        where = "its temporary folder or its state directory"
        raise TransientError(f'worker "{ctx.worker}" cannot write in {where}: {error}') from None
    finally:
        await asyncio.shield(disk.call(stack.close))

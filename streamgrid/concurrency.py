"""Small building blocks for waiting, shared by every kind of process."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Self


class Signal:
    """Lets coroutines wait for a condition on state that callbacks change."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        """Wakes each waiter whose condition now holds."""
        for future, condition in self._waiters.items():
            if not future.done() and condition():
                future.set_result(None)

    async def until(self, condition: Callable[[], object]) -> None:
        """Returns while `condition` holds; without yielding, if it already does."""
        while not condition():
            future = asyncio.get_running_loop().create_future()
            self._waiters[future] = condition
            try:
                await future
            finally:
                del self._waiters[future]

    async def within(self, seconds: float, condition: Callable[[], object]) -> bool:
        """Like `until`, but gives up after `seconds`. Says whether the condition holds."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.until(condition)
        return bool(condition())


class BackgroundTasks:
    """Owns tasks that come and go. Unlike in a TaskGroup, one's crash leaves the rest running.

    As a context manager, it cancels the tasks that are left at the end of the block.
    """

    def __init__(self, on_crash: Callable[[BaseException], None]) -> None:
        self._on_crash = on_crash
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def join(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def close(self) -> None:
        """Ends every task, even one that is spawned while the others are ending."""
        while self._tasks:
            self.cancel()
            await asyncio.wait(self._tasks)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_crash(error)


class Backoff:
    """Pauses that double up to a ceiling, jittered so that peers do not retry in step."""

    def __init__(self, first: float, ceiling: float) -> None:
        self._first = self._next = first
        self._ceiling = ceiling

    def reset(self) -> None:
        self._next = self._first

    async def pause(self) -> None:
        delay, self._next = self._next, min(self._next * 2, self._ceiling)
        await asyncio.sleep(delay * random.uniform(0.5, 1))


async def first_of(*waits: Coroutine[Any, Any, object]) -> None:
    """Returns once any of the coroutines has ended, however it did. The others are cancelled."""
    tasks = [asyncio.create_task(wait) for wait in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def subtask(coroutine: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs the coroutine until the block ends. An error in either is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(coroutine)
            yield
            task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class Stopwatch:
    """Adds up the time for which it is set, or inside `with` blocks, which may overlap."""

    def __init__(self) -> None:
        self._earlier = 0.0
        self._since: float | None = None
        self._blocks = 0

    @property
    def seconds(self) -> float:
        return self._earlier + (0.0 if self._since is None else time.monotonic() - self._since)

    def set(self, running: bool) -> None:
        if running and self._since is None:
            self._since = time.monotonic()
        elif not running and self._since is not None:
            self._earlier, self._since = self.seconds, None

    def __enter__(self) -> None:
        self._blocks += 1
        self.set(True)

    def __exit__(self, *_: object) -> None:
        self._blocks -= 1
        self.set(self._blocks > 0)

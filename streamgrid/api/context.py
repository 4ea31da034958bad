"""A running task's view of the runtime.

A task is saved only at a *safe point*: while it waits on `ctx.input`, in `ctx.safe_point()` or in
`ctx.wait()`. It resumes from the top with `ctx.state` restored, so at a safe point everything that
is still to do must be in `ctx.state`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import Any, TypeVar

T = TypeVar("T")

Batch = bytes | bytearray | memoryview | list[Any]


class StopReason(StrEnum):
    """Why the runtime cancelled a coroutine."""

    MOVED = "moved"
    """The task goes on elsewhere."""
    CANCELLED = "cancelled"
    """The job was cancelled or has failed."""


class Input(AsyncIterator[Any]):
    """The batches of all inputs: each a `bytes` or a list of records, in order per input."""

    origin: str
    """The task that sent the latest batch."""


class Context(ABC):
    """The first argument of every task."""

    job: str
    """The job's id."""
    name: str
    """The task's name in the pipeline."""
    worker: str
    """The worker that this coroutine runs on."""
    input: Input
    stop_reason: StopReason | None
    """Set when the runtime cancels the coroutine; None when it returns or raises by itself."""

    @property
    @abstractmethod
    def state(self) -> dict[str, Any]:
        """All that a task takes with it when it moves."""

    @property
    @abstractmethod
    def resumed(self) -> bool:
        """Whether this coroutine goes on from saved state."""

    @abstractmethod
    async def emit(self, batch: Batch) -> None:
        """Sends bytes or a list of records to every consumer, first waiting until all have room.

        The batch is sent whole or, if the call is cancelled, not at all. Not a safe point.
        """

    @abstractmethod
    async def safe_point(self) -> None:
        """Lets the runtime save the task here."""

    @abstractmethod
    async def wait(self, awaitable: Awaitable[T]) -> T:
        """Awaits the outside world at a safe point.

        If the task moves meanwhile the result is discarded, so it must be one that the resumed
        task can ask for again.
        """

    @abstractmethod
    def unsaveable(self) -> AbstractContextManager[None]:
        """A block in which there are no safe points, for work that `state` cannot describe."""

    @abstractmethod
    async def ready_to_commit(self) -> None:
        """Waits until every task that could still fail the job has finished or waits here too.

        A sink calls this between the end of its input and making its output visible.
        """

    @abstractmethod
    def progress(self, done: int, total: int) -> None:
        """Says how many of its bytes a source has sent, which gives the job a time left."""

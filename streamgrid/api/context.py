"""A running task's view of the runtime.

A task is saved only at a *safe point*: while it waits on `ctx.input` or `ctx.replies`, or in
`ctx.safe_point()`, `ctx.wait()` or `ctx.ready_to_commit()`. After a move or a crash it resumes from
the top with `ctx.state` restored, so at a safe point that must hold all that is still to do.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager
from enum import StrEnum
from os import PathLike
from typing import Any, TypeVar

from streamgrid.records.keyed.timers import Timers
from streamgrid.records.windowing.event_time import EventTime

T = TypeVar("T")

Batch = bytes | bytearray | memoryview | list[Any]


class StopReason(StrEnum):
    """Why the runtime cancelled a coroutine."""

    MOVED = "moved"
    """The task goes on elsewhere."""
    SUSPENDED = "suspended"
    """It may go on from a checkpoint, so whatever its saved state refers to must stay."""
    CANCELLED = "cancelled"
    """The job has ended for good."""


class Input(AsyncIterator[Any]):
    """The batches of all inputs: each a `bytes` or a list of records, in order per input."""

    origin: str
    """The task that sent the latest batch, by its name in the pipeline."""
    instance: str
    """Which of that task's instances did, as in `read.0`. With only one, it is `origin`."""


class Context(ABC):
    """The first argument of every task."""

    job: str
    """The job's id."""
    name: str
    """The task's name in the pipeline."""
    worker: str
    """The worker that this coroutine runs on."""
    index: int
    """Which of the task's instances this is, from 0."""
    parallelism: int
    """How many it has."""
    input: Input
    stop_reason: StopReason | None
    """Set when the runtime cancels the coroutine; None when it returns or raises by itself."""

    @property
    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What a move takes along and a checkpoint keeps, as a whole. See also `keyed`."""

    @abstractmethod
    def keyed(self, name: str = "state", *, per_instance: bool = False) -> MutableMapping[Any, Any]:
        """A dict for state that is large, of which checkpoints and moves carry what has changed.

        Values may be changed in place. If the task has a `key`, each key here must be a record's
        key, or a tuple that begins with it. The state then follows a change of `parallelism`.
        State that is `per_instance` may have any keys, and rules out such a change.
        """

    @abstractmethod
    def timers(self, name: str = "timers", clock: EventTime | None = None) -> Timers:
        """Timers by key, which go by the wall clock unless they are given the event time.

        When one is due and no batch has come, `input` yields an empty list.
        """

    @abstractmethod
    def event_time(
        self, lateness: float | None = None, idle_timeout: float | None = None
    ) -> EventTime:
        """The watermark of a task with `event_time=True`. Call this once, before taking input."""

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
    async def reply(self, data: bytes) -> None:
        """Sends up to 16 MiB back to the task's one input, first waiting until that has room.

        The producer must have no other consumer, and both tasks must be `movable=False`. No
        checkpoint holds a reply, so it must be one that can be asked for again. Not a safe point.
        """

    @property
    @abstractmethod
    def replies(self) -> AsyncIterator[bytes]:
        """What the task's one consumer passes to `reply`, until that consumer has finished.

        Waiting here is a safe point. A task that emits without waiting for each reply must take
        them in a subtask, or each of the two tasks may come to wait for the other.
        """

    @abstractmethod
    async def reject(self, record: Any, reason: str) -> None:
        """Fails the job, or with `on_error: skip` keeps the record in the rejects file.

        The file and line are given for a record of the latest batch. Not a safe point.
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
    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Awaits `attempt()`, again and again for as long as it raises TransientError.

        Nothing restarts, and the task's note has the error meanwhile. At the job's recovery
        deadline the job fails, and can be resumed. Not a safe point, unless within `wait`.
        """

    @abstractmethod
    def unsaveable(self) -> AbstractContextManager[None]:
        """A block in which there are no safe points, for work that `state` cannot describe."""

    @abstractmethod
    async def ready_to_commit(self) -> None:
        """Waits until every task that could still fail the job has finished or waits here too.

        A sink calls this between the end of its input and making its output visible. It is a
        safe point, and returns once a checkpoint holds the task here: after a crash the task
        comes back to it, so what follows must be harmless to do twice.
        """

    @abstractmethod
    def on_checkpoint(self, make_durable: Callable[[], Awaitable[object]]) -> None:
        """Has `make_durable` awaited each time that the state has been saved for a checkpoint.

        The task runs on meanwhile. The checkpoint counts only once the call returns, by when all
        that the task had written before the call must be able to survive a crash.
        """

    @abstractmethod
    def on_commit(self, commit: Callable[[dict[str, Any]], Awaitable[object]]) -> None:
        """Has `commit` awaited with a copy of a saved state, once no restart can go behind it.

        That is the time for what cannot be undone, such as acknowledging or publishing. The task
        runs on meanwhile. A state may be skipped, so each call must cover all that came before.
        """

    @abstractmethod
    def request_checkpoint(self) -> None:
        """Brings the next checkpoint forward, for a task that cannot go on before it commits."""

    @abstractmethod
    def never_ends(self) -> None:
        """Says that a source has no end of its own, so that its output is never complete.

        Cancelling the job then ends the source at a safe point, and delivers what it has sent.
        """

    @abstractmethod
    def expect_partitions(self, behind: Iterable[str], caught_up: Iterable[str] = ()) -> None:
        """Names the parts of a source that may still send, each in its own order of time.

        Windows wait for those that are `behind` for as long as it takes, and for those that have
        `caught_up` only a while. Each call replaces the last.
        """

    @abstractmethod
    def switch_partition(self, name: str) -> None:
        """Says which partition a source's next batches are of."""

    @abstractmethod
    def end_file(self) -> None:
        """Between two files in a stream of bytes, so that `decode` reads each as its own."""

    @abstractmethod
    def temporary_file(self, path: str | PathLike[str]) -> None:
        """Has the worker remove this file once the job has ended for good, even after a crash.

        It may also be a folder that holds only files.
        """

    @abstractmethod
    def warn(self, message: str) -> None:
        """Adds to the job's warnings. A restart takes back those since its checkpoint."""

    @abstractmethod
    def progress(self, done: int, total: int) -> None:
        """Says how many of its bytes a source has sent, which gives the job a time left."""

    @property
    @abstractmethod
    def input_since(self) -> float:
        """About when the latest batch came into the job, by this process's `time.monotonic()`."""

    @abstractmethod
    def note_backlog(self, since: float | None) -> None:
        """Says when the oldest data came that the task has yet to send or deliver, or None.

        A source gives the `time.monotonic()` at which it first saw that data, and another task the
        `input_since` that came with it. Until the next call, its age counts towards the job's lag.
        """

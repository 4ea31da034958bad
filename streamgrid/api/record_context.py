"""What built-in tasks see beyond the public context. None of it is promised to users."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from streamgrid.api.context import Batch, Context
from streamgrid.api.decorator import Role
from streamgrid.concurrency import Stopwatch
from streamgrid.files.confinement import UNCONFINED, Confinement
from streamgrid.files.permissions import Access
from streamgrid.records.batch import Problems, Records, Reject
from streamgrid.records.keyed.tables import Table
from streamgrid.records.windowing.watermarks import Tick

AnyTable = TypeVar("AnyTable", bound=Table)


class InputEnded(NamedTuple):
    """An input has ended. This may come again after a resume, and may not come for the last."""

    origin: str


class FileBoundary:
    """The bytes from `input.origin` have come to the end of one file, and another follows."""


class Inherited(NamedTuple):
    """What the instances of a task had in `ctx.state`, before its parallelism was changed."""

    states: Sequence[dict[str, Any]]
    key: Sequence[str]


Event = bytes | Records | Tick | InputEnded | FileBoundary


class RecordContext(Context):
    role: Role
    events: AsyncIterator[Event]
    """The same stream as `input`, with records left undecoded."""
    lineage: int | None
    """The latest batch's lineage, which the next emit takes on. None says nothing of time."""
    lineages: int
    wanted_fields: Sequence[str]
    """The fields that the task's consumers will look at."""
    blocked: Stopwatch
    """Runs while the task waits for its consumers to make room."""
    private_folder: Path | None = None
    """The task may make this folder in the worker's state directory. None if there is no worker."""
    confinement: Confinement = UNCONFINED
    """The task opens through this whatever its options or its state name."""
    inherited: Inherited | None = None
    """A task whose `ctx.state` can be merged must take this over before its first safe point."""

    @abstractmethod
    def table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        """A table of keyed state, to work on directly."""

    @property
    @abstractmethod
    def key_fields(self) -> Sequence[str]:
        """The fields by which records are shared out among the task's instances, if any."""

    @abstractmethod
    def owns(self, key: Any) -> bool:
        """Whether records with this key come to this instance."""

    @abstractmethod
    async def emit(self, batch: Batch | Records) -> None: ...

    @abstractmethod
    async def emit_to(self, batch: Records, outputs: Sequence[str]) -> None:
        """Sends each record to the consumers of the output that is named for its row."""

    @abstractmethod
    async def reject_all(self, bad: Sequence[Reject]) -> None: ...

    @abstractmethod
    async def notify(self, data: bytes) -> None:
        """Queues up to 4 MiB for the client that follows this task, which must be unmovable.

        It first waits, at a safe point, while the client is several MiB behind. What is still
        queued when the task returns, fails or restarts is lost.
        """

    @abstractmethod
    async def notified(self) -> None:
        """Waits, at a safe point, until the client has handled all that was queued by now."""

    @property
    @abstractmethod
    def access(self) -> Access:
        """Who may read all that the task has taken so far."""

    @abstractmethod
    def restrict(self, access: Access) -> None:
        """A task calls this before it emits data that not everybody may read."""

    @abstractmethod
    def unsendable(self, batch: Records) -> Problems:
        """Which records `emit` would refuse, and why. This check is slow."""

    @abstractmethod
    def pack(self, records: list[Any]) -> bytes:
        """Encodes records, for a task to hold them compactly. Any thread may call this."""

    @abstractmethod
    def unpack(self, data: bytes) -> list[Any]: ...

    @abstractmethod
    def top_up(self, latest: Records, size: float) -> Records:
        """Adds like batches that have already arrived behind `latest`, up to `size` records."""

    @property
    @abstractmethod
    def is_halting(self) -> bool:
        """Whether the job is to stop, once the task has taken the input that is on its way."""

    @abstractmethod
    def tick(self, tick: Tick) -> None:
        """Sends a tick, for a task that begins a lineage of its own."""

    @abstractmethod
    async def keep_late(self, late: Sequence[Reject], lateness: float) -> None:
        """Sets late records aside. With `lateness` seconds allowed, none would have been late."""

    @abstractmethod
    def count_guarded(self, cells: int) -> None: ...

    @abstractmethod
    def look_for(self, fields: Sequence[str], batch: Records) -> None:
        """Lets the job warn of a field that no record has, which is likely misspelt."""

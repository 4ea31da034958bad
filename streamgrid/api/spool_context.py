"""What the built-in tasks that have a spool see beyond the public context."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import NamedTuple

from streamgrid.api.record_context import RecordContext
from streamgrid.records.gaps import Gap


class SpoolServerInfo(NamedTuple):
    address: str
    folder: Path | None
    """Where the spool is. None for a client's source, since that may be another user."""
    is_client: bool = False
    """The spool server is the command that started the job."""
    is_ending: bool = False
    """The job is draining."""


class Outlet(NamedTuple):
    """How a task's outputs stand."""

    portion: int
    """How many bytes are best sent at a time."""
    delay: float
    """The seconds that data takes on the slowest of them, when that is full."""
    is_sending: bool
    """Some data is still on a link."""


class SpoolContext(RecordContext):
    save_every: float = math.inf
    """After so many bytes in or out, the task wants a checkpoint whether or not one is due.

    At twice as many since its latest commit, a source's spool is full.
    """

    @property
    @abstractmethod
    def deadline(self) -> float:
        """The job's recovery deadline."""

    @abstractmethod
    def note_silence(self, seconds: float) -> None:
        """Says for how long the task's command has been silent, or with 0 that it is not."""

    @abstractmethod
    def note_outage(self, cause: str | None) -> None:
        """Says why the spool server cannot reach its peer, or with None that it can."""

    @property
    @abstractmethod
    def has_only_copy(self) -> bool:
        """The task's data is from a source that may forget it at the next commit."""

    @property
    @abstractmethod
    def is_repeatable(self) -> bool:
        """After a restart, the task's input is the very same bytes again."""

    @property
    @abstractmethod
    def is_live(self) -> bool:
        """What the task has no room for is dropped before it is sent, so it should hold little."""

    @abstractmethod
    def withhold_credit(self, withholds: bool) -> None:
        """Has the producers count what an unmovable task takes meanwhile as not yet taken."""

    @property
    @abstractmethod
    def outlet(self) -> Outlet: ...

    @abstractmethod
    async def until_room(self) -> None:
        """Returns once `emit` would not have to wait."""

    @abstractmethod
    def count_gap(self, gap: Gap, *, is_new: bool) -> None:
        """Counts a gap. Unless it is new, it is the latest one, which has grown."""

    @abstractmethod
    async def until_draining(self) -> None:
        """Once the job is ending, a source is to send what it has spooled, and then return."""

    @abstractmethod
    async def spool_server(self) -> SpoolServerInfo:
        """Every instance of the task gets the same server, for as long as its worker lives."""

    @abstractmethod
    async def until_barrier_due(self) -> None:
        """Returns while a checkpoint waits for the task to take what lies before its barrier."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Fails the task as if it had raised `error`."""

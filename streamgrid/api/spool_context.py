"""What the built-in tasks that have a spool server see beyond the public context."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import NamedTuple

from streamgrid.api.record_context import RecordContext


class SpoolServerInfo(NamedTuple):
    address: str
    folder: Path | None
    """Where the spool is. None for a client's source, since that may be another user."""
    is_client: bool = False
    """The spool server is the command that started the job."""
    is_ending: bool = False
    """The job is draining."""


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

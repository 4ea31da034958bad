"""What the coordinator tells clients. Fields are the keys of `--json`, so none may go away."""

from enum import StrEnum
from typing import Any

from msgspec import Struct, field


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (JobState.PENDING, JobState.RUNNING)


class TaskState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


class WorkerState(StrEnum):
    UP = "up"
    DRAINING = "draining"
    DOWN = "down"


class Progress(Struct, frozen=True):
    done: int
    total: int


class TaskStatus(Struct, frozen=True):
    worker: str | None
    state: TaskState
    bytes_in: int
    bytes_out: int
    result: Any
    """In the value codec on the wire; the client decodes it."""
    progress: Progress | None = None
    note: str | None = None
    """What is out of the ordinary: a move under way, a broken connection, a busy runner."""


class ChannelStatus(Struct, frozen=True):
    """A stream edge, as its consumer has seen it since it came to its worker."""

    producer: str = field(name="from")
    consumer: str = field(name="to")
    connected: bool
    connections: int
    bytes_received: int
    bytes_queued: int


class Migration(Struct, frozen=True):
    task: str
    source: str = field(name="from")
    target: str = field(name="to")
    reason: str
    epoch: int
    at: float
    """When it completed or was aborted, in seconds since the job was submitted."""
    pause_ms: float | None = None
    error: str | None = None
    """Why it was aborted."""


class JobSummary(Struct, frozen=True):
    id: str
    name: str
    state: JobState
    error: str | None
    waiting_for: str | None
    submitted_at: float
    """Unix time."""
    elapsed: float


class JobStatus(JobSummary, frozen=True):
    scheduler: str
    tasks: dict[str, TaskStatus]
    channels: list[ChannelStatus]
    migrations: list[Migration]
    aborted_migrations: list[Migration]
    restarts: int = 0


class WorkerStatus(Struct, frozen=True):
    name: str
    labels: dict[str, str]
    state: WorkerState
    address: str
    tasks: list[str]
    """Each as JOB/TASK."""


class LinkStatus(Struct, frozen=True):
    source: str = field(name="from")
    target: str = field(name="to")
    bandwidth: float
    """The latest measurement, in bytes a second."""
    predicted: float
    """The mean of the last 60 seconds."""
    age: float
    error: str | None

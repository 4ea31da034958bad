"""What the coordinator stores. These classes, and those that they hold, are a stored format.

A new field with a default needs nothing more. Any other change needs a step in store.py.
"""

from msgspec import Struct

from streamgrid.protocol.orders import Counters
from streamgrid.protocol.spec import JobSpec
from streamgrid.protocol.status import JobState, Migration, TaskState


class WorkerRecord(Struct):
    name: str
    incarnation: str
    labels: dict[str, str]
    address: str
    draining: bool = False
    lost: str | None = None
    """What became of it, as in "has shut down"."""


class Placement(Struct, frozen=True):
    """Where one instance of a task is. Its epoch is never used again in the job."""

    worker: str
    incarnation: str
    epoch: int
    resumes: bool = False


class TaskRecord(Struct):
    state: TaskState = TaskState.PENDING
    placement: Placement | None = None
    may_commit: bool = False
    counters: Counters = Counters()
    result: bytes | None = None

    @property
    def live(self) -> bool:
        return self.state in (TaskState.PENDING, TaskState.RUNNING)


class MoveRecord(Struct):
    task: str
    source: Placement
    target: Placement
    reason: str
    committed: bool = False


class JobRecord(Struct):
    id: str
    spec: JobSpec
    submitted_at: float
    tasks: dict[str, TaskRecord]
    start_within: float | None = None
    state: JobState = JobState.PENDING
    outcome: JobState | None = None
    """The state that it takes once its workers have cleaned up."""
    error: str | None = None
    ended_at: float | None = None
    last_epoch: int = 0
    move: MoveRecord | None = None
    migrations: list[Migration] = []
    aborted_migrations: list[Migration] = []

    def new_placement(self, worker: WorkerRecord, *, resumes: bool = False) -> Placement:
        """The only place where epochs are given out."""
        self.last_epoch += 1
        return Placement(worker.name, worker.incarnation, self.last_epoch, resumes)

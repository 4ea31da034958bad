"""What clients ask of the coordinator. Each answer is Refused, or else the reply beneath it."""

from msgspec import Struct

from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.status import (
    Decision,
    Explanation,
    Fit,
    ForgottenWorker,
    JobStatus,
    JobSummary,
    LinkStatus,
    LogLine,
    Migration,
    Quantity,
    Revocation,
    Sample,
    TaskOutline,
    WorkerStatus,
)

MAX_WORKERS_TO_MEASURE = 16
LOG_PAGE = 1000


class ClientMessage(Struct, frozen=True, tag=True):
    """Each direct subclass in this module can be decoded."""


class Submit(ClientMessage, frozen=True):
    id: str
    """The client chooses the id, so that a repeated request starts no second job."""
    spec: JobSpec
    bundle: bytes | None = None
    start_within: float | None = None
    resume: str | None = None
    drop_state: tuple[str, ...] = ()
    disposable: bool = False
    """The cluster goes when the job does, so nothing is to be kept for resuming it."""
    attended: bool = False
    """The client sends Attend while it lives. After that, a job of the same name cancels this."""


class Attend(ClientMessage, frozen=True):
    """The command that submitted the job is still there. The answer is Accepted."""

    job: str


class GetJob(ClientMessage, frozen=True):
    job: str
    wait: float = 0.0
    """How long to hold the answer back for the job to end."""


class Cancel(ClientMessage, frozen=True):
    job: str
    discard: bool = False
    """Even an endless job ends at once, without delivering what it has taken."""


class StopJob(ClientMessage, frozen=True):
    job: str
    now: bool = False
    """The job stops at its latest checkpoint, without making another."""


class JobReply(ClientMessage, frozen=True):
    status: JobStatus


class CheckFit(ClientMessage, frozen=True):
    spec: JobSpec


class FitReply(ClientMessage, frozen=True):
    tasks: dict[str, Fit]


class ListJobs(ClientMessage, frozen=True):
    limit: int
    kept: bool = False
    """Lists the ended jobs that keep a checkpoint or files, however old, and no others."""


class JobsReply(ClientMessage, frozen=True):
    jobs: list[JobSummary]


class ListWorkers(ClientMessage, frozen=True):
    pass


class WorkersReply(ClientMessage, frozen=True):
    workers: list[WorkerStatus]


class ListLinks(ClientMessage, frozen=True):
    measure: bool = False


class LinksReply(ClientMessage, frozen=True):
    links: list[LinkStatus]


class GetHistory(ClientMessage, frozen=True):
    quantity: Quantity
    last: float | None = None
    """How many seconds to go back."""


class HistoryReply(ClientMessage, frozen=True):
    samples: list[Sample]
    now: float
    course: tuple[float, ...] = ()
    """The forecast of a bandwidth or a load for each second from `now`. `error` is its error."""
    error: float | None = None


class Explain(ClientMessage, frozen=True):
    job: str


class ExplanationReply(ClientMessage, frozen=True):
    explanation: Explanation


class GetOutline(ClientMessage, frozen=True):
    job: str


class OutlineReply(ClientMessage, frozen=True):
    tasks: dict[str, TaskOutline]


class GetLog(ClientMessage, frozen=True):
    job: str
    after: int | None
    """The cursor of the last answer. Without one, the answer has the last `tail` lines, or all."""
    tail: int | None = None


class LogReply(ClientMessage, frozen=True):
    job: str
    lines: list[LogLine]
    """There are at most LOG_PAGE lines."""
    cursor: int
    ended_for: float | None


class Tap(ClientMessage, frozen=True):
    job: str
    task: str
    count: int
    seconds: float


class TapReply(ClientMessage, frozen=True):
    records: list[str] | None
    """None if the task has ended."""


class GetNotifications(ClientMessage, frozen=True):
    """The answer is held back for some seconds while the task has nothing new."""

    job: str
    task: str
    epoch: int = 0
    handled: int = 0
    """How many items of the instance with that epoch the client has handled."""


class NotificationsReply(ClientMessage, frozen=True):
    job: str
    epoch: int = 0
    first: int = 0
    """The number of the first item, among those of the instance with that epoch."""
    items: list[bytes] = []
    ended: bool = False
    """The job has ended."""


class ListDecisions(ClientMessage, frozen=True):
    job: str
    limit: int
    stays: int | None = None
    """The most decisions to stay that are listed, since a steady job makes them without end."""


class DecisionsReply(ClientMessage, frozen=True):
    decisions: list[Decision]


class Migrate(ClientMessage, frozen=True):
    job: str
    task: str
    worker: str


class DrainWorker(ClientMessage, frozen=True):
    worker: str
    undo: bool = False


class MovesReply(ClientMessage, frozen=True):
    migrations: list[Migration]


class Revoke(ClientMessage, frozen=True):
    id_or_name: str


class RevokeReply(ClientMessage, frozen=True):
    revocation: Revocation


class ForgetWorker(ClientMessage, frozen=True):
    worker: str


class ForgetReply(ClientMessage, frozen=True):
    worker: ForgottenWorker

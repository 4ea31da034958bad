"""What the coordinator tells clients. Fields are the keys of `--json`, so none may go away."""

from enum import StrEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from streamgrid.files.permissions import OPEN, Access
from streamgrid.records.gaps import Gap

LINKS_TO_BE_MEASURED, TASKS_TO_START = "links to be measured", "its tasks to start"
"""What any job waits for at first. Neither calls for anything from its user."""
LimitKind = Literal["source", "cpu", "link", "task", "sink"]

THINNING = ((3600, 60), (86400, 3600))
"""Past each age, a history's samples give way to their mean over that many seconds."""
MAX_SINKS_APART = 6
"""The flow into each sink has a history of its own, unless there is one sink or more than these."""


class JobState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    CANCELLED = "cancelled"

    @property
    def ended(self) -> bool:
        return self not in (JobState.PENDING, JobState.RUNNING)


class TaskState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    CANCELLED = "cancelled"


class WorkerState(StrEnum):
    UP = "up"
    DRAINING = "draining"
    DOWN = "down"


class Progress(Struct, frozen=True):
    done: int
    total: int


class CopyProgress(Struct, frozen=True):
    """How far a moving task's keyed state has been copied ahead."""

    passes: int
    """The first pass copies everything, and each later one what has changed meanwhile."""
    done: int
    total: int
    """This and `done` count the entries of the present pass."""
    slowed: bool = False
    """The task is being slowed, so that the copy catches up."""


class Counters(Struct, frozen=True):
    """Totals over all of a task's instances. Whatever is replayed counts once."""

    bytes_in: int = 0
    bytes_out: int = 0
    progress: Progress | None = None
    rejected: int = 0
    late: int = 0
    lateness: float = 0.0
    """The seconds of `lateness` with which no record would have been late."""
    keyless: tuple[str, ...] | None = None
    """The fields of a joining key that no record has had. None until there are records."""
    unseen: tuple[str, ...] | None = None
    """The fields that the task looks at and no record has had. None until there are records."""
    warnings: tuple[str, ...] = ()
    """The latest warnings. `warned` counts them all."""
    warned: int = 0
    access: Access = OPEN
    """Who may read all that has gone into the task."""
    guarded: int = 0
    """The cells of a CSV that got a ' in front, lest a spreadsheet run them."""
    dropped: int = 0
    """The bytes that `max_lag` has dropped."""
    gaps: int = 0
    latest_gaps: tuple[Gap, ...] = ()

    @property
    def volume(self) -> int:
        return self.bytes_in + self.bytes_out


class TaskStatus(Struct, frozen=True):
    worker: str | None
    state: TaskState
    bytes_in: int
    bytes_out: int
    result: Any
    """The result is sent in the value codec, and the client decodes it."""
    progress: Progress | None = None
    note: str | None = None
    """What is out of the ordinary: a move under way, a broken connection, a busy runner."""
    rejected: int = 0
    """How many bad records the task has skipped."""
    late: int = 0
    """How many records came after a window of theirs had closed."""
    flow: float = 0.0
    """Bytes a second into the task, or out of a source, over the last few seconds."""
    connection_errors: dict[str, str] = {}
    """Why a stream has stayed broken, by the task at its other end."""
    worker_away: bool = False
    """The task is live, but its worker is not connected to the coordinator."""
    lag: float | None = None
    """For a sink of an endless stream, the age in seconds of the oldest data that it awaits."""
    dropped: int = 0
    """The bytes that a source's `max_lag` has dropped, summed over its live consumers."""
    gaps: int = 0
    latest_gaps: tuple[Gap, ...] = ()
    copy: CopyProgress | None = None


class PathState(StrEnum):
    ACTIVE = "active"
    STANDBY = "standby"
    """The path works, and carries no data for now."""
    STALLED = "stalled"
    """The path has connections, but none of them answers."""
    DOWN = "down"
    CLOSED = "closed"
    """The stream has ended, or no longer has the path."""

    @property
    def works(self) -> bool:
        return self in (PathState.ACTIVE, PathState.STANDBY)

    @property
    def fails(self) -> bool:
        return self in (PathState.STALLED, PathState.DOWN)


class Standby(StrEnum):
    """Why a path that works carries no data."""

    UNNEEDED = "unneeded"
    """The active paths carry all that there is to send."""
    BACKUP = "backup"
    NO_GAIN = "no_gain"
    """It was tried, and was too slow to raise the total."""
    SHARED = "shared"
    """It was tried, and what it carried was taken from the active paths."""
    CONTENDED = "contended"
    """It shares a bottleneck with the active paths, and would only crowd out others' traffic."""


class Remedy(StrEnum):
    """What an administrator could change on a host, so that a path does better."""

    LOAD_BBR = "load_bbr"
    ALLOW_BBR = "allow_bbr"
    UNLOCK_ROUTE = "unlock_route"
    """The route locks its congestion control."""
    RAISE_WMEM = "raise_wmem"


class PathStatus(Struct, frozen=True):
    """One of a stream's paths, as its producer sees it.

    A runner's counters may begin again. Clients get totals for the whole job in their place.
    """

    uplink: str | None
    """The producer's device, or else the consumer's. None if neither has named its uplinks."""
    relay: str | None
    address: str
    """The address that was dialled. Empty if the two ends meet at the relay."""
    state: PathState
    connections: int = 0
    flow: float = 0.0
    """Bytes a second, over the last second or two."""
    round_trip: float | None = None
    """The shortest, in seconds."""
    bytes_sent: int = 0
    bytes_resent: int = 0
    """The part of `bytes_sent` that had been sent before, on any path."""
    standby: Standby | None = None
    error: str | None = None
    """Why the path is down, or why one that is closed never connected."""
    full: bool = False
    """More is waiting than the path takes, so `flow` is all that it can carry."""
    loss: float = 0.0
    """The share of packets that the producer's host has lately had to send again."""
    lossy: bool = False
    """Packets are lost although no queue is full, on either side of a relay."""
    queueing: float = 0.0
    """The seconds that packets wait in queues, on the way to the relay or to the consumer."""
    contended: bool = False
    """Other traffic keeps a queue on the path."""
    congestion_control: str | None = None
    remedy: Remedy | None = None
    """What would help on the producer's host."""
    backup: bool = False
    metered: bool = False
    """This and `backup` say what an uplink at either end is. The coordinator fills them in."""
    throttled: bool = False
    """The path would take more, but the job's `max_rate` holds the stream back."""


class ChannelStatus(Struct, frozen=True):
    """A stream edge, as its consumer has seen it since it came to its worker."""

    producer: str = field(name="from")
    consumer: str = field(name="to")
    connected: bool
    connections: int
    bytes_received: int
    bytes_queued: int
    flow: float = 0.0
    """Bytes a second. The coordinator fills it in."""
    paths: tuple[PathStatus, ...] = ()
    """The coordinator fills these in. There are none between two tasks on one worker."""


class Migration(Struct, frozen=True):
    task: str
    source: str = field(name="from")
    target: str = field(name="to")
    reason: str
    epoch: int
    at: float
    """When the move completed or was aborted, in seconds since the job was submitted."""
    pause_ms: float | None = None
    error: str | None = None
    """Why the move was aborted."""
    copy_seconds: float | None = None
    """For how long keyed state was copied ahead while the task ran. None if it was not."""


class CheckpointStatus(Struct, frozen=True):
    number: int
    at: float
    """In seconds since the job was submitted; negative if the job that it resumes made it."""
    state_bytes: int


class Recovery(Struct, frozen=True):
    """One restart."""

    at: float
    """In seconds since the job was submitted."""
    reason: str
    checkpoint: int | None
    """The checkpoint that the job went back to. None for the beginning."""
    tasks: tuple[str, ...] = ()
    """The tasks that went back, while the others carried on. Empty if all went back."""


class Candidate(Struct, frozen=True):
    """A placement that a scheduler weighed."""

    placement: dict[str, str]
    """The worker of each task that it would move. Empty for staying as things are."""
    flow: float | None
    """Predicted bytes a second into the task; None if a link on the way was never measured."""
    pause: float = 0.0
    """The predicted pause, in seconds."""
    limit: str = ""
    copy: float = 0.0
    """The predicted seconds for which keyed state is copied ahead, before the pause."""


Action = Literal["place", "move", "stay"]


class Decision(Struct, frozen=True):
    """Flows and gains are in bytes a second into the task, or for a source out of it."""

    at: float
    """In seconds since the job was submitted."""
    action: Action
    task: str
    worker: str
    reason: str = ""
    flow: float | None = None
    """The flow when the decision was made."""
    candidates: tuple[Candidate, ...] = ()
    predicted_gain: float | None = None
    realised_gain: float | None = None
    """None for the first few seconds, and for good if the task ends or moves in that time."""
    aborted: bool = False


class JobSummary(Struct, frozen=True):
    id: str
    name: str
    state: JobState
    error: str | None
    waiting_for: str | None
    submitted_at: float
    """Unix time."""
    elapsed: float
    resumable: bool
    """The job has ended, and its checkpoint and unfinished files are being kept."""
    kept_files: dict[str, list[str]]
    """The temporary files that an ended job may still have, by worker."""
    note: str | None
    """Names a command that has long been silent, which may be stuck or only idle."""


class JobStatus(JobSummary, frozen=True):
    scheduler: str
    tasks: dict[str, TaskStatus]
    channels: list[ChannelStatus]
    migrations: list[Migration]
    aborted_migrations: list[Migration]
    restarts: int = 0
    recoveries: list[Recovery] = []
    checkpoint: CheckpointStatus | None = None
    checkpoint_problem: str | None = None
    resumed_from: str | None = None
    warnings: list[str] = []
    """What is missing from the output, or makes the output differ from an undisturbed run's."""
    endless: bool = False
    """The job has a source with no end of its own, so cancelling it delivers what it has taken."""
    undelivered: bool = False
    """The job has ended without delivering what it had taken, and that is being kept."""
    out_of_time: bool = False
    """The job has reached its time limit, and is ending or has ended for that reason."""


class Traffic(Struct, frozen=True):
    """The streams, moves and probes between one worker and the others, in bytes."""

    month: str
    """The month by UTC, as in 2026-03. `sent` and `received` count from its beginning."""
    sent: int
    received: int
    sending: float
    """This and `receiving` are bytes a second, over the last few seconds."""
    receiving: float
    max_rate: float | None
    monthly_budget: int | None

    @property
    def is_spent(self) -> bool:
        return self.monthly_budget is not None and self.sent + self.received >= self.monthly_budget


class UplinkState(StrEnum):
    UP = "up"
    DOWN = "down"
    """The device is there, but cannot be used."""
    MISSING = "missing"
    SPENT = "spent"
    """It has used its monthly budget."""


class UplinkStatus(Struct, frozen=True):
    device: str
    state: UplinkState
    traffic: Traffic
    """Unlike its worker's, this includes checkpoints and the control connection."""
    backup: bool = False
    error: str | None = None
    """What is wrong with the device, or else why the coordinator was not reached by it."""
    control: bool = False
    """The worker's connection to the coordinator goes by it."""


class WorkerStatus(Struct, frozen=True):
    name: str
    labels: dict[str, str]
    state: WorkerState
    address: str | None
    """The first of `addresses`. None if the worker does not listen."""
    tasks: list[str]
    """Each task is written JOB/TASK."""
    cores: int | None = None
    load: float | None = None
    """How many of its cores are busy, with anything."""
    traffic: Traffic | None = None
    guest: str | None = None
    """The id of its worker token, if it joined with one."""
    allow: tuple[str, ...] | None = None
    """The only task types that the worker runs."""
    addresses: tuple[str, ...] = ()
    uplinks: tuple[UplinkStatus, ...] = ()
    """Empty if the worker leaves the choice of device to the system's routing."""
    relaying: tuple[str, ...] = ()
    """The names of the jobs whose streams may pass through the worker."""
    revoked: bool = False
    address_error: str | None = None
    """Why another worker does not reach it at any address that its owner has advertised."""


class Revocation(Struct, frozen=True):
    token: str
    """The id of the worker token."""
    workers: list[str]
    """Those that last joined with it."""


class ForgottenWorker(Struct, frozen=True):
    name: str
    token: str | None
    """The id of its worker token, if it has one that is not revoked."""
    files: list[str]
    """Temporary files that no job needs, and that the worker had yet to remove."""


class Fit(Struct, frozen=True):
    """How a task suits the workers that are up, and that its `worker` and `labels` leave."""

    able: tuple[str, ...]
    unable: dict[str, str]
    """What is wrong with each of the other workers, as in "lacks numpy"."""
    shortage: str | None
    """What the task would wait for."""


class Sample(NamedTuple):
    time: float
    """Unix time."""
    value: float


class LinkStatus(Struct, frozen=True):
    """One direction of a link. Rates are in bytes a second, and times in seconds."""

    source: str = field(name="from")
    target: str = field(name="to")
    bandwidth: float | None
    """The latest measurement. None if the link has only carried flows that it did not limit."""
    age: float | None
    predicted: float | None
    """The predicted mean bandwidth of the next 10 seconds."""
    prediction_error: float | None
    """The recent error of predictions, as a share."""
    round_trip: float | None
    flow: float
    """What jobs are sending over the link."""
    probe_bytes: int
    """The bytes spent on probes since the coordinator started."""
    error: str | None
    """Why the latest probe failed."""


class Limit(Struct, frozen=True):
    kind: LimitKind
    task: str
    """For a link, the task that it feeds."""
    worker: str
    flow: float
    """Bytes a second: over the link, into the task, or out of a source."""
    source: str | None = field(name="from", default=None)
    target: str | None = field(name="to", default=None)
    connected: bool | None = None
    """This, `from` and `to` are set only for a link."""


class Explanation(Struct, frozen=True):
    id: str
    name: str
    state: JobState
    waiting_for: str | None
    limit: Limit | None
    lines: list[str]


class LogLine(Struct, frozen=True):
    time: float
    """Unix time, by the clock of the machine that the line came from."""
    worker: str | None
    """None for the coordinator."""
    text: str


class Quantity(NamedTuple):
    """Something whose history is kept."""

    kind: Literal["bandwidth", "round_trip", "load", "emitted", "delivered", "checkpoint"]
    source: str
    """The link's sending worker; the worker, for a load; or the job, for the last three kinds."""
    target: str = ""
    """The link's receiving worker, or the sink that was delivered to. Empty for all sinks."""


class TaskOutline(Struct, frozen=True):
    """A task's place in its job. Options are left out, since variables may have filled them."""

    uses: str
    group: str
    inputs: tuple[str, ...]
    needs: dict[str, str]
    destinations: tuple[str, ...]
    """The other workers to which the task could move now."""
    is_sink: bool = False

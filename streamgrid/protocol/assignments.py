"""How the coordinator steers a job: it states what should run, and runners state what does.

Assignments and reports are whole states, not changes. The latest one supersedes all before it, so
after a lost connection or a restart it is enough to say it again.
"""

from enum import StrEnum

from msgspec import Struct

from streamgrid.protocol.checkpoints import CheckpointAck, Round, TaskSnapshot
from streamgrid.protocol.job_spec import RecoverySpec, TaskSpec
from streamgrid.protocol.paths import Ticket, Uplink, Usage
from streamgrid.protocol.rate_schedule import RateSchedule
from streamgrid.protocol.status import ChannelStatus, CopyProgress, Counters, PathStatus

HANDOVER = ""
"""Stands for a hand-over among the streams of an order. No task can have this name."""


class Peer(Struct, frozen=True):
    """Where another task of the job is. Epoch 0 is a task that has not started."""

    worker: str = ""
    addresses: tuple[str, ...] = ()
    """Where its worker listens, the best first."""
    epoch: int = 0
    finished: bool = False
    index: int = 0
    """The index among its task's instances, which says what runner on that worker has it."""
    listens: bool = True
    guest: str | None = None
    """The id of its worker's token, if that is a worker token."""
    uplinks: tuple[Uplink, ...] = ()
    """Its worker's usable uplinks, the cheapest first."""


class Order(Struct, frozen=True):
    """One instance that a runner is to hold."""

    task: str
    epoch: int
    spec: TaskSpec
    arguments: dict[str, bytes]
    """The results of the tasks in `needs`, in the value codec. Empty once the instance runs."""
    inputs: dict[str, Peer]
    outputs: dict[str, Peer]
    relays: dict[str, tuple[str, ...]] = {}
    """For each input and output, and for a HANDOVER, the workers that may relay it, best first."""
    resumes: bool = False
    """The task is under way, so only its predecessor can give a new instance its state."""
    restore: TaskSnapshot | None = None
    """Start from this snapshot. It is left out once the instance runs."""
    predecessor: Peer | None = None
    """Set until the move is committed: fetch the state from this instance, and stand by."""
    park_for: int | None = None
    """Park, and hand over to the instance with this epoch."""
    successor: Peer | None = None
    """The successor, while it prepares. It may have to be called back."""
    arriving: dict[str, Peer] = {}
    """The same for an input or output that is moving, until its move is committed."""
    may_commit: bool = False
    round: Round = Round()
    stable_round: int = 0
    """No restart will take the task back to before this round."""
    drain: bool = False
    """The task is a source, and is to end so that the job can deliver what it has sent."""
    has_only_copy: bool = False
    """The task's data is from an endless source."""
    is_ending: bool = False
    """The job is draining."""
    deadline: float = RecoverySpec().deadline
    """How long the task may wait for its server."""
    secrets: dict[str, str] = {}
    """The worker fills in this and `paused` on the way to its runner."""
    paused: bool = False
    """The worker has used its monthly budget."""
    superseded: bool = False
    """The task has moved. This instance is held until it has delivered its snapshot."""
    duplex: tuple[str, ...] = ()
    """The input and the output, at most one of each, whose streams may carry replies."""
    repeatable: bool = False
    """After a restart, the task's input is the very same bytes again."""
    live: bool = False
    """The task's data is from a source with `max_lag`, so little of it may be on its way."""


class Assignment(Struct, frozen=True, tag=True):
    """All that one worker is to run of one job. An instance that is left out is retired."""

    job: str
    orders: tuple[Order, ...] = ()
    bundle: str | None = None
    attempts: dict[str, int] = {}
    """The attempt of each task that has restarted. No runner serves two attempts."""
    over: bool = False
    """The job has ended."""
    resumable: bool = False
    """This job, or another, may yet go on from its checkpoint."""
    discard: tuple[str, ...] = ()
    """The temporary files to remove, once the job's runners have gone."""
    grants: dict[str, bool] | None = None
    """The folders in which those files must be, if the job is a client token's."""
    tickets: tuple[Ticket, ...] = ()
    """Those of the job's tickets in which this worker is the relay or an end."""
    uplinks: tuple[Uplink, ...] | None = None
    """The worker fills in its usable ones, for its runner. None if it has named none."""
    max_rate: RateSchedule | None = None
    is_local_copy: bool = False
    """The job uses no network, so its `max_rate` holds for its stream within the runner."""

    def attempt_of(self, task: str) -> int:
        return self.attempts.get(task, 0)


class Phase(StrEnum):
    STARTING = "starting"
    PREPARED = "prepared"
    """A successor has its code and its connections."""
    RESTORED = "restored"
    """A successor has all of the state."""
    RUNNING = "running"
    COMMITTING = "committing"
    """The task is waiting in `ready_to_commit`."""
    FINISHED = "finished"
    """The task has returned, and its consumers have taken all that it sent."""
    FAILED = "failed"


class Fault(StrEnum):
    """What kind of failure an instance met, which says what may help."""

    CRASH = "crash"
    """A restart may help."""
    TRANSIENT = "transient"
    """The trouble should pass with time."""
    WORKER = "worker"
    """The fault is the worker's, so another worker or time may help."""
    OVERDUE = "overdue"
    """The task has itself waited until the deadline for the trouble to pass."""
    PERMANENT = "permanent"
    BAD_RECORD = "bad record"
    """Only a change to the pipeline can help, so the checkpoint is worth keeping."""
    DAMAGED = "damaged"
    """The saved state is damaged, so only another checkpoint can help."""
    START_OVER = "start over"
    """The task's output is lost, so it needs its whole input again."""
    STRANDED = "stranded"
    """A successor can reach every worker that it needs, but for its predecessor's."""


class InstanceStats(Struct, frozen=True):
    """Where an instance's time has gone, in seconds since it began, and what it would carry."""

    waiting: float
    """The time spent waiting for input."""
    blocked: float
    """The time spent held up by a consumer."""
    input_ready: dict[str, float]
    """For each input, the time with a frame there that the task had yet to take."""
    backed_up: dict[str, float]
    """For each output, the time with more to send than was being taken."""
    round_trips: dict[str, float] = {}
    """For each output, the shortest round trip on its connection."""
    transfer_size: int = 0
    """The bytes of state and of untaken output."""
    capped_windows: dict[str, int] = {}
    """For each output that would send more with a larger window, the `max_window` in force."""
    keyed_size: int = 0
    """The bytes of keyed state, which a move copies ahead. They are no part of `transfer_size`."""


class Handover(Struct, frozen=True):
    """How a predecessor's side of a move stands, once it has parked or failed to."""

    successor: int
    error: str | None = None


class FileInUse(Struct, frozen=True):
    path: str
    identity: str
    """This is the same for one file under any name, on any worker that can see it."""
    written: bool


class InstanceReport(Struct, frozen=True):
    task: str
    epoch: int
    phase: Phase
    counters: Counters | None = None
    seconds_here: float = 0.0
    """How long the instance had been running when its inputs' counters were read."""
    inputs: tuple[ChannelStatus, ...] = ()
    inputs_ended: bool = False
    paths: dict[str, tuple[PathStatus, ...]] = {}
    """For each output, its paths. For each input, those that this end has failed to dial."""
    stats: InstanceStats | None = None
    files: tuple[FileInUse, ...] = ()
    temporary_files: tuple[str, ...] = ()
    disconnected: tuple[str, ...] = ()
    """The tasks with which the instance's connection is broken."""
    silent: tuple[str, ...] = ()
    """The tasks with which it has a connection, but whose answers are long overdue."""
    unreached: tuple[str, ...] = ()
    """Those whose break has lasted, and that were never connected at their present addresses."""
    connection_errors: dict[str, str] = {}
    """The cause, for each of those breaks that has lasted long enough to tell a user."""
    paused: bool = False
    """The instance is paused because its worker has used its monthly budget."""
    barrier: int = 0
    """The latest round that the task has passed, here or before it moved."""
    overdue: float = 0.0
    """The seconds for which the open round has needed nothing of the task but a safe point."""
    ack: CheckpointAck | None = None
    committed: int | None = None
    """The latest round whose state the `on_commit` hooks have had. None if they want no more."""
    hurried: bool = False
    """The task has to wait for a checkpoint, or soon will."""
    spool_full: bool = False
    """The task's spool is full of what is yet to be committed."""
    endless: bool = False
    """The task has said that it never ends."""
    handover: Handover | None = None
    copy: CopyProgress | None = None
    state_received: int = 0
    pause: float | None = None
    note: str | None = None
    outage: str | None = None
    """Why the task is waiting for its server or its disk."""
    outage_of: str = "server"
    """Which of those two it waits for."""
    command_silence: float = 0.0
    """The seconds for which the task's command has been silent, once that is worth telling."""
    lag: float | None = None
    """The age of the oldest data that the task has yet to pass on, if its stream is endless."""
    result: bytes | None = None
    error: str | None = None
    fault: Fault = Fault.CRASH


class RunnerReport(Struct, frozen=True, tag=True):
    job: str
    instances: tuple[InstanceReport, ...]
    cpu: float = 0.0
    """The seconds of CPU time that the runner has used."""
    lag: float = 0.0
    """The seconds by which reports have been late, as when a task holds the loop."""
    lane: int = 0
    usage: Usage = {}
    """The runner's traffic since its last report. This is for its daemon, which misses none."""
    queued: float = 0.0
    """The seconds for which the runner has waited for a core."""
    attempt: int = 0
    retired: tuple[int, ...] = ()
    """The epochs of the instances that have wholly ended since its last report, for its daemon."""


class JobCleared(Struct, frozen=True, tag=True):
    """The job is over, and nothing of it still runs on this worker."""

    job: str
    discarded: tuple[str, ...] = ()

"""What the coordinator stores, and every way in which a job's record can change.

A `JobRecord` is frozen, and holds only read-only values. Other modules decide what is to happen,
and call one of its transitions. A transition that changes anything raises the record's `revision`,
which is how the job knows to save the record before it tells any worker.

These classes, and those that they hold, are a stored format. Any change needs a step in
job_store.py, or for a Checkpoint a new version in checkpoint_store.py. That holds for a new field
too, which an older release would otherwise drop when it rewrote the record.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

from msgspec import Struct, field
from msgspec.structs import force_setattr, replace

from streamgrid.measurement.path_totals import PathTotal, count, note_failures
from streamgrid.protocol.assignments import InstanceReport
from streamgrid.protocol.checkpoints import TaskSnapshot
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.status import Counters, JobState, Migration, Recovery, TaskState

KEPT_MIGRATIONS = 1000
KEPT_ABORTS = 20
KEPT_RECOVERIES = 20


class WorkerRecord(Struct):
    name: str
    incarnation: str
    """Empty once the worker's token is revoked, so that none of its instances is waited for."""
    labels: dict[str, str]
    addresses: tuple[str, ...] = ()
    draining: bool = False
    lost: str | None = None
    """What became of the worker, as in "has shut down"."""
    listens: bool = True
    guest: str | None = None
    """The id of its worker token. Only that token, or a stronger one, can have the name again."""
    allow: tuple[str, ...] | None = None
    uplinks: tuple[Uplink, ...] = ()
    """Those that are usable, the cheapest first."""
    timed_out: bool = False
    """It was lost only to silence, so it may still be running its tasks."""
    roots: tuple[str, ...] = ()


class Placement(Struct, frozen=True):
    """Where one instance of a task is. Its epoch is never used again in the job."""

    worker: str
    incarnation: str
    epoch: int


class TaskRecord(Struct, frozen=True):
    state: TaskState = TaskState.PENDING
    placement: Placement | None = None
    may_commit: bool = False
    counters: Counters = Counters()
    result: bytes | None = None
    home: str | None = None
    """The worker to which the task returns after a restart, if it can."""
    attempt: int = 0
    """The number of the job's restart that last took the task back."""

    @classmethod
    def restored(cls, snapshot: TaskSnapshot | None, home: str | None) -> Self:
        if snapshot is None:
            return cls(home=home)
        state = TaskState.FINISHED if snapshot.finished else TaskState.PENDING
        return cls(state, counters=snapshot.counters, result=snapshot.result, home=home)

    @property
    def live(self) -> bool:
        return self.state in (TaskState.PENDING, TaskState.RUNNING)


class MigrationRecord(Struct, frozen=True):
    task: str
    source: Placement
    target: Placement
    reason: str
    committed: bool = False


class RelayedLink(Struct, frozen=True):
    """Streams from one worker to another share their relays, if they have the same `via` labels."""

    source: str
    target: str
    labels: tuple[tuple[str, str], ...]
    walled: bool = False
    """Neither worker gets through to the other, so both wait at the relays to be dialled."""


class Checkpoint(Struct, frozen=True):
    number: int
    at: float
    """Unix time."""
    snapshots: dict[str, TaskSnapshot] = field(name="parts")
    """A task that has no snapshot starts from its beginning."""
    rounds: dict[str, int] = {}
    """The round in which each snapshot was taken."""

    @property
    def files(self) -> set[str]:
        return {file for snapshot in self.snapshots.values() for file in snapshot.files}


def state_file(round: int, epoch: int) -> str:
    return f"{round}-{epoch}.state"


class RestartStreak(Struct, frozen=True):
    """A region's restarts in a row. They end once a checkpoint has `task` past where it failed."""

    since: float
    task: str = ""
    volume: int = 0
    restarts: int = 0
    crashes: int = 0
    """The restarts that count towards the limit."""
    restart_at: float = 0.0
    worker: str = ""
    """Where `task` last failed."""
    cause: str = ""


class DrainRecord(Struct, frozen=True):
    """How a job is to end, once it has delivered what its endless sources have taken."""

    outcome: JobState
    error: str | None = None


class JobRecord(Struct, frozen=True, dict=True):
    id: str
    spec: JobSpec
    submitted_at: float
    tasks: Mapping[str, TaskRecord]
    start_within: float | None = None
    disposable: bool = False
    state: JobState = JobState.PENDING
    outcome: JobState | None = None
    """The state that the job takes once its workers have cleaned up."""
    error: str | None = None
    ended_at: float | None = None
    last_epoch: int = 0
    migration: MigrationRecord | None = field(default=None, name="move")
    """The migration that is under way."""
    migrations: Sequence[Migration] = []
    aborted_migrations: Sequence[Migration] = []
    released: Mapping[str, bytes] = {}
    """The results that tasks may start with. A restart takes back only those that it undoes."""
    stable_rounds: Mapping[str, int] = field(default_factory=dict, name="floors")
    """For each task that commits as it goes, the earliest round that it may go back to."""
    last_round: int = 0
    last_checkpoint: int = 0
    checkpoints: Sequence[int] = []
    """The numbers of the checkpoints that are kept, oldest first."""
    attempt: int = 0
    """How many restarts there have been, in all regions."""
    streaks: Sequence[RestartStreak] = []
    recoveries: Sequence[Recovery] = []
    temporary_files: Mapping[str, Sequence[str]] = {}
    """The paths of the job's temporary files on each worker."""
    resumable: bool = False
    ancestors: Sequence[str] = []
    """The jobs that this one goes on from: the first of the line, and the latest."""
    resumed_as: str | None = None
    warnings: Sequence[str] = []
    endless: Sequence[str] = []
    """The sources that have said that they never end."""
    orphan_carriers: Sequence[str] = field(default_factory=list, name="heirs")
    """The tasks whose state holds data from an endless source whose own state was dropped."""
    drain: DrainRecord | None = None
    keeps_files: bool = False
    """The job cannot be resumed, but its temporary files may be the only copy of some data."""
    relays: Sequence[tuple[RelayedLink, tuple[str, ...]]] = []
    """The links whose streams may pass through relays, each with those that it has."""
    path_totals: Mapping[str, Mapping[str, Sequence[PathTotal]]] = {}
    """What has gone by each path, by producer and then by consumer."""
    attended: bool = False
    """The job gives way to another of its name, once the command that submitted it is gone."""
    out_of_time: bool = False

    revision = 0  # counts changes in memory; it has no annotation, so it is not a stored field

    # Questions.

    @property
    def checkpoint_folder(self) -> str:
        """The folder of the job's checkpoints, which passes to any job that resumes it."""
        return self.ancestors[0] if self.ancestors else self.id

    @property
    def holds_name(self) -> bool:
        """An attended job that is cancelled does not keep it while it waits for its workers."""
        return not (self.state.ended or (self.attended and self.outcome is JobState.CANCELLED))

    def live_tasks(self, among: Iterable[str] | None = None) -> dict[str, Placement]:
        tasks = ((name, self.tasks[name]) for name in (self.tasks if among is None else among))
        return {name: task.placement for name, task in tasks if task.placement and task.live}

    def has_finished(self, names: Iterable[str]) -> bool:
        return all(self.tasks[name].state is TaskState.FINISHED for name in names)

    def unresumable_task(self) -> str | None:
        """Finds a task that has begun something that no other job could go on with."""
        begun = (name for name, task in self.tasks.items() if task.home)
        unfinished = (name for name in begun if not self.has_finished([name]))
        return next((name for name in unfinished if not self.spec.tasks[name].resumable), None)

    def is_released(self, name: str) -> bool:
        """Whether the task has the results of all the tasks that it needs."""
        return all(source in self.released for source in self.spec.tasks[name].needs.values())

    def standing_results(self, snapshots: Mapping[str, TaskSnapshot]) -> dict[str, bytes]:
        """The released results that outlast a restart. A task that runs again may give another."""
        finished = {name for name, snapshot in snapshots.items() if snapshot.finished}
        return {name: result for name, result in self.released.items() if name in finished}

    def unsaved_results(self, snapshots: Mapping[str, TaskSnapshot]) -> set[str]:
        """The tasks whose released results a restart would take back."""
        return self.released.keys() - self.standing_results(snapshots).keys()

    def standing_snapshots(
        self, snapshots: Mapping[str, TaskSnapshot], excused: Collection[str] = ()
    ) -> dict[str, TaskSnapshot]:
        """Leaves out each region that was built on a result which does not outlast a restart.

        The results of the `excused` tasks count as if they did.
        """
        undone = self.unsaved_results(snapshots).difference(excused)
        users = {name for name in snapshots if undone & set(self.spec.tasks[name].needs.values())}
        if not users:
            return dict(snapshots)
        tainted = {name for region in self.spec.regions() if users & set(region) for name in region}
        rest = {name: each for name, each in snapshots.items() if name not in tainted}
        return self.standing_snapshots(rest, excused)

    def with_finished_regions(
        self, snapshots: Mapping[str, TaskSnapshot]
    ) -> dict[str, TaskSnapshot]:
        """A region that has finished needs no checkpoint, since this record has its results."""
        return dict(snapshots) | {
            name: TaskSnapshot(self.tasks[name].counters, result=self.tasks[name].result)
            for region in filter(self.has_finished, self.spec.regions())
            for name in region
        }

    # Transitions of tasks.

    def place(self, name: str, worker: WorkerRecord) -> None:
        self._change_task(name, placement=self._new_placement(worker), home=worker.name)

    def start_task(self, name: str) -> None:
        self._change_task(name, state=TaskState.RUNNING)

    def finish_task(self, name: str, result: bytes | None) -> None:
        self._change_task(name, state=TaskState.FINISHED, result=result)

    def fail_task(self, name: str) -> None:
        self._change_task(name, state=TaskState.FAILED)

    def mark_endless(self, name: str) -> None:
        if name not in self.endless:
            self._change(endless=[*self.endless, name])

    def add_temporary_files(self, worker: str, paths: Iterable[str]) -> None:
        if known := [*dict.fromkeys([*self.temporary_files.get(worker, ()), *paths])]:
            self._change(temporary_files={**self.temporary_files, worker: known})

    def release_result(self, name: str, result: bytes) -> None:
        self._change(released={**self.released, name: result})

    def allow_commit(self, name: str) -> None:
        self._change_task(name, may_commit=True)

    def raise_stable_round(self, name: str, round: int) -> None:
        if round > self.stable_rounds.get(name, -1):
            self._change(stable_rounds={**self.stable_rounds, name: round})

    def choose_relays(self, relays: Sequence[tuple[RelayedLink, tuple[str, ...]]]) -> None:
        self._change(relays=relays)

    # Transitions of a migration.

    def begin_migration(self, name: str, worker: WorkerRecord, reason: str) -> MigrationRecord:
        source = self.tasks[name].placement
        assert source
        migration = MigrationRecord(name, source, self._new_placement(worker), reason)
        self._change(migration=migration)
        return migration

    def commit_migration(self) -> None:
        """Makes the successor the task's instance."""
        assert self.migration
        self._change_task(self.migration.task, placement=self.migration.target)
        self.commit_rescue([self.migration.task])

    def commit_rescue(self, names: Iterable[str]) -> None:
        """Counts the migration as made, and has these tasks restart on its target."""
        assert self.migration
        self._change(migration=replace(self.migration, committed=True))
        for name in names:
            self._change_task(name, home=self.migration.target.worker)

    def end_migration(self, ended: Migration) -> None:
        self._change(migration=None)
        if ended.error is None:
            self._change(migrations=[*self.migrations, ended][-KEPT_MIGRATIONS:])
        else:
            self._change(aborted_migrations=[*self.aborted_migrations, ended][-KEPT_ABORTS:])

    # Transitions of checkpoints and restarts.

    def begin_round(self) -> None:
        self._change(last_round=self.last_round + 1)

    def keep_checkpoints(self, numbers: Sequence[int]) -> None:
        self._change(checkpoints=numbers, last_checkpoint=max([self.last_checkpoint, *numbers]))

    def roll_back(
        self,
        names: Collection[str],
        snapshots: Mapping[str, TaskSnapshot],
        recovery: Recovery,
        emptied: str | None,
    ) -> None:
        """Leaves these tasks to be placed anew, if unfinished. Task `emptied` lost its output."""
        restored = {
            name: replace(
                TaskRecord.restored(snapshots.get(name), task.home),
                may_commit=task.may_commit and name != emptied,
                attempt=self.attempt + 1,
            )
            for name, task in self.tasks.items()
            if name in names
        }
        undone = self.unsaved_results(snapshots).intersection(names)
        self._change(
            tasks={**self.tasks, **restored},
            released={name: each for name, each in self.released.items() if name not in undone},
            attempt=self.attempt + 1,
            recoveries=[*self.recoveries, recovery][-KEPT_RECOVERIES:],
        )

    def set_streaks(self, streaks: Sequence[RestartStreak]) -> None:
        self._change(streaks=streaks)

    # Transitions of the whole job.

    def start(self) -> None:
        self._change(state=JobState.RUNNING)

    def run_out_of_time(self) -> None:
        self._change(out_of_time=True)

    def begin_drain(self, outcome: JobState, error: str | None = None) -> None:
        self._change(drain=DrainRecord(outcome, error))

    def decide_outcome(
        self, outcome: JobState, error: str | None, *, resumable: bool, keeps_files: bool
    ) -> None:
        self._change(
            outcome=outcome, error=error, resumable=resumable, keeps_files=keeps_files, drain=None
        )
        for name in [name for name, task in self.tasks.items() if task.live]:
            self._change_task(name, state=TaskState.STOPPED if resumable else TaskState.CANCELLED)

    def end(self, now: float) -> None:
        self._change(state=self.outcome, ended_at=now)

    def revive(self) -> None:
        self._change(
            state=JobState.RUNNING, resumable=False, outcome=None, error=None, ended_at=None
        )

    def cancel_after_end(self) -> None:
        self._change(state=JobState.CANCELLED, outcome=JobState.CANCELLED)

    def discard(self) -> None:
        self._change(resumable=False, keeps_files=False)

    def pass_state_to(self, job: str) -> None:
        self._change(resumable=False, resumed_as=job, temporary_files={})

    # These changes are not worth a write of their own, and go to the disk with the next transition.

    def update_counters(self, counters: Mapping[str, Counters]) -> None:
        """Every report has new counters, and a restarted coordinator is told them again."""
        tasks = {name: replace(self.tasks[name], counters=each) for name, each in counters.items()}
        force_setattr(self, "tasks", {**self.tasks, **tasks})

    def count_paths(self, report: InstanceReport) -> None:
        """Takes a report of the task's present instance."""
        if not report.paths:
            return
        name, totals = report.task, dict(self.path_totals)
        sent = dict(totals.get(name, {}))
        for peer, paths in report.paths.items():
            if peer in self.tasks and name in self.spec.tasks[peer].inputs:
                sent[peer] = count(sent.get(peer, ()), paths, report.epoch)
                totals[name] = sent
            elif peer in self.spec.tasks[name].inputs:
                theirs = totals.get(peer, {})
                totals[peer] = {**theirs, name: note_failures(theirs.get(name, ()), paths)}
        force_setattr(self, "path_totals", totals)

    def forget_files(self, worker: str, removed: Collection[str]) -> None:
        """If this change is lost, the worker is only asked to remove the files again."""
        files = dict(self.temporary_files)
        if left := sorted(set(files.pop(worker, ())).difference(removed)):
            files[worker] = left
        force_setattr(self, "temporary_files", files)

    def _new_placement(self, worker: WorkerRecord) -> Placement:
        """This is the only place where epochs are given out."""
        self._change(last_epoch=self.last_epoch + 1)
        return Placement(worker.name, worker.incarnation, self.last_epoch)

    def _change_task(self, name: str, **fields: object) -> None:
        if (task := replace(self.tasks[name], **fields)) != self.tasks[name]:
            self._change(tasks={**self.tasks, name: task})

    def _change(self, **fields: object) -> None:
        for name, value in fields.items():
            if value != getattr(self, name):
                force_setattr(self, name, value)
                force_setattr(self, "revision", self.revision + 1)

"""A job's checkpoints, as a state machine. No I/O.

Each region has its own rounds of barriers, so one that is slow or cannot be saved holds up no
other. A checkpoint is the latest complete round of every region.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import Checkpoint, JobRecord, Placement, state_file
from streamgrid.errors import listing
from streamgrid.protocol.assignments import InstanceReport, Phase
from streamgrid.protocol.checkpoints import CheckpointAck, Round, TaskSnapshot, origin_of
from streamgrid.protocol.status import TaskState
from streamgrid.units import format_duration

_BUDGET = 0.04
"""The share of a region's time that its rounds may cost."""
_IDLE_SLOWDOWN = 10
_MAX_PATIENCE = 600.0

KEPT = 2
"""How many checkpoints are kept. The older one is for when the latest turns out to be damaged."""


class _Refusal(NamedTuple):
    """A task has said that it cannot be saved, and no round has been completed since."""

    task: str
    since: float


class Region:
    """Tasks that streams join. A round that has all of their snapshots is a consistent cut."""

    def __init__(
        self,
        tasks: tuple[str, ...],
        record: JobRecord,
        cluster: Cluster,
        reports: Mapping[int, InstanceReport],
    ) -> None:
        self.tasks = tasks
        self.round = Round(record.last_round)  # which closes any from before a restart of ours
        self.began_at = -math.inf
        self.snapshots: dict[str, TaskSnapshot] = {}
        self.awaited: dict[str, Placement] = {}
        """The instance that owes each missing snapshot. Its task may since have moved on."""
        self.problem: str | None = None
        """Why the last round came to nothing."""
        self.problem_lasts = False
        self.store_errors: dict[str, tuple[int, str]] = {}
        """For each task, the latest round whose state our own disk refused, and why."""
        self._record = record
        self._cluster = cluster
        self._reports = reports
        self._cost = 0.0
        self._rested_at = -math.inf
        self._refusal: _Refusal | None = None
        self._earlier_snapshots: dict[str, TaskSnapshot] = {}
        self._progress: object = None
        self._progressed_at = 0.0

    @property
    def running(self) -> list[str]:
        return [name for name in self.tasks if self._record.tasks[name].state is TaskState.RUNNING]

    @property
    def live(self) -> dict[str, Placement]:
        return self._record.live_tasks(self.tasks)

    @property
    def unsaveable(self) -> str | None:
        """Why no round can save the region's running tasks."""
        for name in self.running:
            if not (task := self._record.spec.tasks[name]).checkpoint:
                return f'task "{name}" {task.why_unsaveable}'
        return None

    def is_incomplete(self, saved: Mapping[str, TaskSnapshot]) -> bool:
        """Whether a task that has yet to start has frames waiting, or a snapshot to start from."""
        unstarted, specs = self._unstarted(), self._record.spec.tasks
        return any(
            name in saved or not unstarted.issuperset(specs[name].inputs) for name in unstarted
        )

    def can_begin(self, saved: Mapping[str, TaskSnapshot]) -> bool:
        live = (task for name in self.tasks if (task := self._record.tasks[name]).live)
        settled = all(
            task.state is TaskState.RUNNING and task.placement.worker in self._cluster.connected
            for task in live
            if task.placement
        )
        return settled and bool(self.running) and not (self.unsaveable or self.is_incomplete(saved))

    def is_due(self, now: float) -> bool:
        interval, tasks = self._record.spec.recovery.checkpoint_every, self._record.tasks
        if now < max(self.began_at + interval, self._rested_at):
            return False
        idle = self.snapshots and self.snapshots == self._earlier_snapshots
        if idle and all(
            snapshot.counters == tasks[name].counters for name, snapshot in self.snapshots.items()
        ):
            return now >= self.began_at + _IDLE_SLOWDOWN * interval
        return True

    def is_hurried(self, now: float) -> bool:
        """A report from before the latest barrier may be asking for the round that is just over."""
        if self.problem and not self.owes(-1, now):
            return False
        return any(
            each.hurried and not 0 < each.barrier < self.round.number for each in self._committers()
        )

    def owes(self, last_round: int, now: float) -> bool:
        """Whether a waiter for a round after `last_round` gets one now, without the usual rest."""
        retry_at = self.began_at + self._record.spec.recovery.checkpoint_every
        return self.round.number <= last_round or (bool(self.problem) and now >= retry_at)

    def begin(self, number: int, now: float, patience: float, *, halt: bool) -> None:
        tasks = {name: self._record.tasks[name] for name in self.tasks}
        patience = max(patience, min(2 * self._cost, _MAX_PATIENCE))
        self.round = Round(number, True, patience, self._unstarted(), halt)
        self.began_at, self._cost, self.problem_lasts = now, 0.0, False
        self._earlier_snapshots, self.snapshots = self.snapshots, {}
        self.awaited, self._progress = self.live, None
        for name, task in tasks.items():
            if task.state is TaskState.FINISHED:
                self.snapshots[name] = TaskSnapshot(task.counters, result=task.result)

    def collect(self, now: float) -> bool:
        """Takes what the reports hold. Says whether that has completed the round."""
        if any(self._record.tasks[name].placement for name in self.round.unstarted):
            self.close(now)
        if not self.awaited:
            return False
        for name in list(self.awaited):
            if ack := self._ack_of(name):
                self._cost = max(self._cost, ack.cost)
                if ack.snapshot is None:
                    number, error = self.store_errors.get(name, (0, ""))
                    problem = error if number == self.round.number else ack.problem
                    self.close(now, f'task "{name}": {problem}', lasting=ack.lasting)
                    if ack.lasting and not ack.timed_out:
                        self._refusal = _Refusal(
                            name, self._refusal.since if self._refusal else now
                        )
                    return False
                self.snapshots[name] = ack.snapshot
                del self.awaited[name]
        if self.awaited:
            return False
        self.problem = self._refusal = None
        if not self.round.halt:
            self.close(now)
        return True

    def abandon(self, now: float) -> None:
        self.close(now)
        self.round, self._refusal = Round(self.round.number), None

    def close(self, now: float, problem: str | None = None, *, lasting: bool = False) -> None:
        self.round, self.awaited = replace(self.round, open=False), {}
        self._rested_at = now + self._cost * (1 / _BUDGET - 1)
        if problem:
            self.problem, self.problem_lasts = problem, lasting

    def laggards(self) -> list[str]:
        """Tasks that have yet to pass the barrier, as opposed to those still storing a snapshot."""
        reports = {name: self._reports.get(at.epoch) for name, at in self.awaited.items()}
        return [
            name
            for name, report in reports.items()
            if report is None or report.barrier < self.round.number
        ]

    def stuck_tasks(self, patience: float) -> list[str]:
        """The laggards that say they are overdue. One out of reach will answer or be restarted."""
        reports = (self._reports.get(self.awaited[name].epoch) for name in self.laggards())
        return [report.task for report in reports if report and report.overdue > patience]

    def standstill(self, now: float) -> str | None:
        """Describes an open round whose barriers are stuck behind data that does not move."""
        reports = filter(None, (self._reports.get(at.epoch) for at in self.live.values()))
        progress = [
            (each.barrier, each.counters, [channel.bytes_received for channel in each.inputs])
            for each in reports
        ]
        if progress != self._progress:
            self._progress, self._progressed_at = progress, now
        if now <= self._progressed_at + self.round.patience or not (late := self.laggards()):
            return None
        waited = format_duration(self.round.patience)
        return f"nothing has moved for {waited}, and the checkpoint waits for {listing(late, 3)}"

    def exemption(self, now: float, patience: float) -> str | None:
        """Why tasks may commit without a checkpoint. Only a task's own declaration will do."""
        name = self._refuser(now, patience)
        why_unsaveable = name and self._record.spec.tasks[name].why_unsaveable
        return self.unsaveable or (f'task "{name}" {why_unsaveable}' if why_unsaveable else None)

    def deadlock(self, now: float, patience: float) -> str | None:
        """Describes a task that needs a checkpoint to go on while another refuses every round."""
        if not (name := self._refuser(now, patience)) or self.exemption(now, patience):
            return None
        for report in self._committers():
            if report.spool_full:
                return (
                    f'task "{report.task}" has filled its spool while waiting for a checkpoint '
                    f'({self.problem}); let "{name}" be saved, or declare it with '
                    "@task(checkpoint=False)"
                )
        return None

    def _refuser(self, now: float, patience: float) -> str | None:
        refusal = self._refusal
        return refusal.task if refusal and now > refusal.since + patience else None

    def _committers(self) -> Iterator[InstanceReport]:
        for name in self.running:
            at = self._record.tasks[name].placement
            if at and (report := self._reports.get(at.epoch)) and report.committed is not None:
                yield report

    def _ack_of(self, name: str) -> CheckpointAck | None:
        number, task, awaited = self.round.number, self._record.tasks[name], self.awaited[name]
        report = self._reports.get(awaited.epoch)
        if report and report.ack and report.ack.round == number:
            snapshot = report.ack.snapshot
            if snapshot and not _is_own(snapshot, name, state_file(number, awaited.epoch)):
                return CheckpointAck(number, problem="its worker named a state that is not its own")
            return report.ack
        assert task.placement
        if awaited == task.placement:
            if task.state is TaskState.FINISHED:  # so its end frames stood for the barrier
                return CheckpointAck(number, TaskSnapshot(task.counters, result=task.result))
        elif self._reports[task.placement.epoch].barrier < number:
            self.awaited[name] = task.placement
        elif self._cluster.fate(awaited) or (report and report.phase is Phase.FAILED):
            return CheckpointAck(number, problem=f'its part was lost on worker "{awaited.worker}"')
        return None

    def _unstarted(self) -> frozenset[str]:
        tasks = self._record.tasks
        return frozenset(
            name for name in self.tasks if tasks[name].live and not tasks[name].placement
        )


def _is_own(snapshot: TaskSnapshot, task: str, state: str) -> bool:
    if snapshot.inherited or (snapshot.state and snapshot.state.file not in (None, state)):
        return False
    origins = map(origin_of, snapshot.files - {state})
    return all(origin and origin[0] == task for origin in origins)


class _Waiter(NamedTuple):
    """A result or a commit that waits for a task to be saved, in a round after `last_round`."""

    at: float
    last_round: int


class _Upload(NamedTuple):
    """A task's keyed state in a round, with all of the earlier files that it still needs."""

    round: int
    needs: Collection[str]


class Checkpoints:
    def __init__(
        self,
        record: JobRecord,
        cluster: Cluster,
        reports: Mapping[int, InstanceReport],
        kept: Iterable[Checkpoint],
        patience: float,
    ) -> None:
        self.kept = list(kept)
        self.regions = [Region(each, record, cluster, reports) for each in record.spec.regions()]
        self.region_of = {name: region for region in self.regions for name in region.tasks}
        self._record = record
        self._patience = patience
        self._interval = record.spec.recovery.checkpoint_every
        self._unwritten: dict[str, TaskSnapshot] = {}
        self._rounds: dict[str, int] = {}
        self._uploads: dict[str, _Upload] = {}
        """Each task's latest. Without it, rounds that keep failing would fill the disk."""
        self._write_at = math.inf
        self._begin_at = record.submitted_at + self._interval
        self._waiters: dict[str, _Waiter] = {}
        self._hopeless: set[str] = set()
        """The tasks that have waited for a checkpoint in vain, and are not to wait again."""

    @property
    def latest(self) -> Checkpoint | None:
        return self.kept[-1] if self.kept else None

    @property
    def snapshots(self) -> Mapping[str, TaskSnapshot]:
        return self.kept[-1].snapshots if self.kept else {}

    def stragglers(self) -> dict[str, Placement]:
        """Instances that have moved on, and still owe a snapshot."""
        owed = (each for region in self.regions for each in region.awaited.items())
        return {name: at for name, at in owed if at != self._record.tasks[name].placement}

    def files_in_use(self) -> set[str]:
        unwritten = Checkpoint(0, 0.0, self._unwritten)
        named = (checkpoint.files for checkpoint in (*self.kept, unwritten))
        return set[str]().union(*named, *(each.needs for each in self._uploads.values()))

    def settled_rounds(self) -> dict[str, int]:
        """A live task may yet build on any file of keyed state that it began after this round."""
        saved = self.latest.rounds if self.latest else {}
        begun = {name: upload.round - 1 for name, upload in self._uploads.items()}
        live = (name for name, task in self._record.tasks.items() if task.live)
        return {name: max(saved.get(name, 0), begun.get(name, 0)) for name in live}

    def problem(self, now: float) -> str | None:
        """Why some tasks are not being saved."""
        for region in self.regions:
            if problem := region.unsaveable or (region.running and region.problem):
                return problem
            if (waited := now - region.began_at) > self._patience and (late := region.laggards()):
                return f"waiting for {listing(late, 3)} for {format_duration(round(waited))}"
        return None

    def deadlock(self, now: float) -> str | None:
        deadlocks = (region.deadlock(now, self._patience) for region in self.regions)
        return next(filter(None, deadlocks), None)

    def awaits(self, name: str, epoch: int, round: int) -> bool:
        region = self.region_of.get(name)
        awaited = region.awaited.get(name) if region and region.round.number == round else None
        return awaited is not None and awaited.epoch == epoch

    def on_keyed_upload(self, name: str, round: int, needs: Collection[str]) -> None:
        self._uploads[name] = _Upload(round, needs)

    def on_store_error(self, name: str, round: int, error: str) -> None:
        """The runner will report the failure, but only we know its cause."""
        self.region_of[name].store_errors[name] = round, error

    def collect(self, now: float) -> None:
        """Closes rounds, and makes a checkpoint of the complete ones."""
        for region in self.regions:
            if region.round.open and region.collect(now):
                self._unwritten |= region.snapshots
                self._rounds |= dict.fromkeys(region.snapshots, region.round.number)
                self._write_at = min(self._write_at, now + self._interval)
        collecting = any(region.awaited for region in self.regions)
        if self._unwritten and (not collecting or self._waiters or now >= self._write_at):
            rounds = dict(self.latest.rounds) if self.latest else {}
            rounds |= {name: self._rounds[name] for name in self._unwritten}
            snapshots = {**self.snapshots, **self._unwritten}
            new = Checkpoint(self._record.last_checkpoint + 1, now, snapshots, rounds)
            self._keep([*self.kept, new][-KEPT:])
            uploads = self._uploads.items()
            self._uploads = {name: up for name, up in uploads if up.round > rounds.get(name, 0)}
            self._unwritten, self._write_at = {}, math.inf

    def begin(self, now: float) -> None:
        """Opens the rounds that are due. Regions go in step, so that they share the writes."""
        self._begin_at = min(self._begin_at, now + self._interval)  # the clock may have gone back
        waited_for = {
            self.region_of[name]: waiter.last_round for name, waiter in self._waiters.items()
        }
        due = [
            region
            for region in (self.regions if now >= self._begin_at else waited_for)
            if not region.round.open
            and (
                region.is_due(now)
                or (region in waited_for and region.owes(waited_for[region], now))
            )
        ]
        hurried = (each for each in self.regions if not each.round.open and each.is_hurried(now))
        self._open(dict.fromkeys([*due, *hurried]), now, halt=False)

    def halt(self, now: float) -> None:
        """Opens the rounds that end in a stop, in place of any others."""
        self._open([each for each in self.regions if not _is_halting(each)], now, halt=True)

    def obstacle_to_halting(self, now: float) -> str | None:
        if name := self._record.unresumable_task():
            return (
                f'task "{name}" has a command or a connection that would end with it, '
                "so the job can only be cancelled"
            )
        for region in self.regions:
            refused = region.round.halt and not region.round.open
            if obstacle := region.unsaveable or (refused and region.problem):
                return obstacle
            patience = region.round.patience
            if _is_halting(region) and (stuck := region.stuck_tasks(patience)):
                return f'task "{stuck[0]}" reached no safe point within {format_duration(patience)}'
            if _is_halting(region) and (standstill := region.standstill(now)):
                return standstill
        return None

    @property
    def halted(self) -> bool:
        """Whether every region that can be saved has been saved, and goes no further."""
        return not self._unwritten and all(
            _is_halting(region) and not region.awaited
            for region in self.regions
            if region.running and not region.is_incomplete(self.snapshots)
        )

    def secure(self, name: str, now: float) -> bool:
        """Whether the task's result may be released, or its commit allowed.

        That is so once no restart would undo it, so this asks for an early round. It is also so
        once no checkpoint is coming, since to wait might then be to wait for ever.
        """
        waiter = self._waiters.setdefault(name, _Waiter(now, self._record.last_round))
        is_saved = self._is_saved(name)
        if not is_saved and self._is_hopeless(name, waiter, now):
            self._hopeless.add(name)
        if settled := is_saved or name in self._hopeless:
            del self._waiters[name]
        return settled

    def exemption(self, name: str, now: float) -> str | None:
        """Why the task may commit without a checkpoint."""
        return self.region_of[name].exemption(now, self._patience)

    def stable_round_for(self, name: str, now: float) -> int:
        """A checkpoint that is merely late holds the task back, for as long as that takes."""
        if self.exemption(name, now):
            return self._record.last_round + 1
        if not self.latest or self._rests_on_a_late_result(name, now):
            return 0
        return self.latest.rounds.get(name, 0)

    def abandon(self, names: Collection[str], now: float) -> None:
        """Closes the rounds of these tasks, which make up whole regions."""
        for region in {self.region_of[name] for name in names}:
            region.abandon(now)
        for name in names:
            self._unwritten.pop(name, None)
            self._waiters.pop(name, None)
            self._hopeless.discard(name)

    def narrow_to(self, snapshots: Mapping[str, TaskSnapshot]) -> None:
        """Makes sure that no later restart goes back to a snapshot which this one has given up."""
        if self.latest and self.snapshots.keys() - snapshots.keys():
            rounds = {
                name: round for name, round in self.latest.rounds.items() if name in snapshots
            }
            number = self._record.last_checkpoint + 1
            self._keep([Checkpoint(number, self.latest.at, dict(snapshots), rounds)])

    def forget_unreadable(self) -> bool:
        """Drops the checkpoints that did not load. Says whether the latest was among them."""
        named = self._record.checkpoints[-1:]
        self._keep(self.kept)
        return named != self._record.checkpoints[-1:]

    def discard_damaged(self, name: str, snapshot: TaskSnapshot) -> None:
        self._keep([each for each in self.kept if each.snapshots.get(name) != snapshot])

    def _open(self, regions: Iterable[Region], now: float, *, halt: bool) -> None:
        if ready := [region for region in regions if region.can_begin(self.snapshots)]:
            self._record.begin_round()
            if now >= self._begin_at:  # or a region that is always in a hurry would starve the rest
                self._begin_at = now + self._interval
        for region in ready:
            region.begin(self._record.last_round, now, self._patience, halt=halt)

    def _keep(self, checkpoints: list[Checkpoint]) -> None:
        self.kept = checkpoints
        self._record.keep_checkpoints([each.number for each in checkpoints])

    def _is_saved(self, name: str) -> bool:
        record, region = self._record, self.region_of[name].tasks
        finished = {each for each, snapshot in self.snapshots.items() if snapshot.finished}
        if record.has_finished([name]):
            return name in finished or record.has_finished(region)
        committing = name in self.snapshots and self.snapshots[name].committing
        return committing and all(each in finished or record.tasks[each].live for each in region)

    def _rests_on_a_late_result(self, name: str, now: float) -> bool:
        """Whether a restart would discard the task's snapshot, since a result is not yet saved.

        A result that no round will save is not waited for.
        """
        record = self._record
        if not record.released:
            return False
        snapshots = record.with_finished_regions(self.snapshots)
        never_saved = [
            each
            for each in record.unsaved_results(snapshots)
            if self.exemption(each, now) or self.region_of[each].is_incomplete(self.snapshots)
        ]
        return name not in record.standing_snapshots(snapshots, excused=never_saved)

    def _is_hopeless(self, name: str, waiter: _Waiter, now: float) -> bool:
        region = self.region_of[name]
        if region.unsaveable or region.is_incomplete(self.snapshots):
            return True
        if not region.round.open:
            return region.problem_lasts and region.round.number > waiter.last_round
        if now <= max(waiter.at, region.began_at) + self._patience:
            return False
        # A restart can take a result back, but not a commit.
        if self._record.has_finished([name]):
            return bool(region.laggards())
        return bool(region.stuck_tasks(self._patience))


def _is_halting(region: Region) -> bool:
    return region.round.open and region.round.halt

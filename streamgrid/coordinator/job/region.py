"""One region's rounds of barriers: when one is due, and who holds it up. No I/O."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import JobRecord, Placement, state_file
from streamgrid.errors import listing
from streamgrid.protocol.assignments import InstanceReport, Phase
from streamgrid.protocol.checkpoints import CheckpointAck, Round, TaskSnapshot, origin_of
from streamgrid.protocol.status import TaskState
from streamgrid.units import format_duration

_BUDGET = 0.04
"""The share of a region's time that its rounds may cost."""
_IDLE_SLOWDOWN = 10
_MAX_PATIENCE = 600.0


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

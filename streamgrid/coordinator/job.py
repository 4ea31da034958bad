"""The life of a job, as a state machine. No I/O.

Events are noted as they come. `step` then makes every transition that they and the time allow,
and says what to do about it. Instructions are carried out in order, and a `Save` comes before
every `Send` that depends on it: no worker ever hears of a decision that could be forgotten.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator import recovery
from streamgrid.coordinator.assignments import farewell, orders_by_worker
from streamgrid.coordinator.checkpoints import Checkpoints
from streamgrid.coordinator.cluster import Cluster
from streamgrid.coordinator.liveness import Liveness
from streamgrid.coordinator.moves import MoveRequest, Moves
from streamgrid.coordinator.placing import Placing
from streamgrid.coordinator.records import Checkpoint, JobRecord, MoveRecord, Placement, TaskRecord
from streamgrid.errors import RequestError
from streamgrid.pipeline import graph
from streamgrid.protocol.orders import Assignment, Cleared, Fault, InstanceReport, Phase, Report
from streamgrid.protocol.status import JobState, TaskState
from streamgrid.scheduling.consultation import Advice
from streamgrid.units import format_duration

CLEANUP_TIMEOUT = 10.0


class Save(NamedTuple):
    checkpoint: Checkpoint | None = None
    """A new one, to be written before the record that names it."""


class Send(NamedTuple):
    worker: str
    assignment: Assignment


@dataclass
class StopRequest:
    error: str | None = None


class _Ending(NamedTuple):
    outcome: JobState
    error: str | None = None
    permanent: bool = False


class Job:
    def __init__(
        self,
        record: JobRecord,
        cluster: Cluster,
        safe_point_timeout: float,
        checkpoints: Iterable[Checkpoint] = (),
    ) -> None:
        self.record = record
        self.cluster = cluster
        self.reports: dict[int, InstanceReport] = {}
        """The latest from each instance, by epoch."""
        self.heard_at: dict[int, float] = {}
        self._liveness = Liveness(record, cluster, self.reports, self.heard_at)
        self.moves = Moves(record, cluster, self.reports, safe_point_timeout, self._rescue)
        self.placing = Placing(record, cluster, self.moves, self._liveness)
        self.checkpoints = Checkpoints(
            record, cluster, self.reports, checkpoints, safe_point_timeout
        )
        self._advice = Advice()
        self._stopping: StopRequest | None = None
        self._ending: _Ending | None = None
        self._absence: str | None = None
        self._held_up_since: float | None = None
        self._told: dict[str, Assignment | None] = {}
        self._uncleared: set[str] = set()
        self._cleanup_deadline = 0.0
        self._written = record.last_checkpoint
        self._changed = True

    # Events.

    def on_report(self, worker: str, report: Report, now: float) -> None:
        """Takes no notice of instances that are not, or no longer, that worker's to run."""
        for instance in report.instances:
            owners = {each.epoch: each.worker for each in self._placements(instance.task)}
            if owners.get(instance.epoch) == worker:
                self.reports[instance.epoch] = instance
                self.heard_at[instance.epoch] = now
            for path in instance.temporary_files if not self.record.state.ended else ():
                if path not in (known := self.record.temporary_files.setdefault(worker, [])):
                    known.append(path)
                    self._changed = True

    def on_join(self, worker: str, holds_job: bool) -> None:
        """A worker has connected, and may have missed anything that it was sent before."""
        if holds_job or worker in self._told:
            self._told[worker] = None
            self._changed = True

    def on_cleared(self, worker: str, cleared: Cleared) -> None:
        self.record.forget_files(worker, cleared.discarded)
        self._uncleared.discard(worker)

    def on_advice(self, advice: Advice) -> None:
        self._advice = replace(advice, move=advice.move or self._advice.move)  # not yet stepped
        if advice.error:
            self.fail(f'scheduler "{self.record.spec.scheduler.uses}" failed: {advice.error}')

    def migrate(self, task: str, worker: str) -> MoveRequest:
        if self.record.outcome:
            raise RequestError(f"job {self.record.id} has ended: {self.record.outcome}")
        if self.record.last_epoch == 0 and (shortage := self.placing.shortage()):
            raise RequestError(f"job {self.record.id} has not started: it waits for {shortage}")
        return self.moves.request(task, worker, "requested")

    def stop(self, *, at_once: bool = False) -> StopRequest:
        """The request gets an error if the job cannot be saved, and then the job goes on."""
        request = self._stopping = self._stopping or StopRequest()
        if at_once:
            self._ending = self._ending or _Ending(JobState.STOPPED)
        return request

    def cancel(self) -> None:
        self._ending = self._ending or _Ending(JobState.CANCELLED)

    def fail(self, error: str, *, permanent: bool = False) -> None:
        self._ending = self._ending or _Ending(JobState.FAILED, error, permanent)

    # Questions.

    def live_tasks(self) -> dict[str, Placement]:
        tasks = self.record.tasks.items()
        return {name: task.placement for name, task in tasks if task.placement and task.live}

    def report_of(self, name: str) -> InstanceReport | None:
        placement = self.record.tasks[name].placement
        return self.reports.get(placement.epoch) if placement else None

    def waiting_for(self, now: float) -> str | None:
        record = self.record
        if record.outcome:
            return None if record.state.ended else "its workers to clean up"
        if missing := self._absence or self.placing.shortage():
            return missing
        if self._stopping:
            return "a checkpoint to stop at"
        if record.setback and now < record.setback.restart_at:
            cause = record.recoveries[-1].reason.partition("\n")[0]
            return f"its next restart, since {cause}"
        if self._advice.awaited_links:
            return "links to be measured"
        return "its tasks to start" if record.state is JobState.PENDING else None

    # Transitions.

    def step(self, now: float) -> list[Save | Send]:
        record = self.record
        if not record.outcome:
            self._changed |= self.moves.step(now)
            self._refuse_overwriting_an_input()
            self._read_reports()
            self._recover(now)
            if not self._ending:
                self._advance(now)
            if self._ending:
                self._end(self._ending, now)
        if record.outcome and not record.state.ended:
            self._uncleared &= self.cluster.connected
            if not self._uncleared or now >= self._cleanup_deadline:
                record.state, record.ended_at, self._changed = record.outcome, now, True
        if not self._changed:
            return []
        self._changed = False
        self._forget_retired_instances()
        is_new, self._written = record.last_checkpoint > self._written, record.last_checkpoint
        return [Save(self.checkpoints.latest if is_new else None), *self._sends()]

    def _refuse_overwriting_an_input(self) -> None:
        """In time to matter, since no sink commits before every independent reader has reported."""
        files = [(report.task, file) for report in self.reports.values() for file in report.files]
        readers = {file.identity: name for name, file in files if not file.written}
        live = self.live_tasks()
        for name, file in files:
            if file.written and name in live and readers.get(file.identity, name) != name:
                self.fail(
                    f'task "{name}" would write {live[name].worker}:{file.path}, which is also '
                    f'the input of task "{readers[file.identity]}"; choose another path',
                    permanent=True,
                )

    def _read_reports(self) -> None:
        for name, placement in self.live_tasks().items():
            task, report = self.record.tasks[name], self.reports.get(placement.epoch)
            if report and report.counters:
                task.counters = report.counters
            if report and report.phase is Phase.FINISHED:
                task.result = report.result
                self._set(task, TaskState.FINISHED)
            elif report and report.phase not in (Phase.STARTING, Phase.FAILED):
                self._set(task, TaskState.RUNNING)

    def _recover(self, now: float) -> None:
        """A lost task that has nowhere else to go is waited for: its worker may only be away."""
        self._liveness.observe(now)
        self._absence = None
        live = self.live_tasks()
        failed = [r for name in live if (r := self.report_of(name)) and r.phase is Phase.FAILED]
        if failed:
            report = min(failed, key=lambda each: each.fault is not Fault.PERMANENT)
            name, worker = report.task, live[report.task].worker
            if report.fault is Fault.DAMAGED:
                self.checkpoints.discard_damaged(name, self.checkpoints.parts[name])
            reason = f'task "{name}" on worker "{worker}" failed: {report.error}'
            self._restart(name, reason, report.fault, now)
            return
        for name, placement in live.items():
            if loss := self._liveness.loss(placement):
                if self.placing.candidates(name) or placement.worker not in self.cluster.workers:
                    self._restart(name, f'task "{name}" was lost: {loss}', Fault.CRASH, now)
                    return
                self._absence = f'worker "{placement.worker}" to return, for task "{name}" ({loss})'

    def _restart(self, culprit: str, reason: str, fault: Fault, now: float) -> None:
        record, permanent = self.record, fault is Fault.PERMANENT
        if self._ending:
            return
        preface = "" if permanent else recovery.reason_to_give_up(record, fault, now)
        if preface is None:
            try:
                parts = recovery.roll_back(
                    record, self.checkpoints.latest, culprit, reason, fault, now
                )
            except recovery.NoWayBackError as error:
                preface = f"it cannot restart, since {error}; "
            else:
                self.moves.interrupt("the job restarted", now)
                self.checkpoints.abandon(now)
                self.checkpoints.narrow_to(parts)
                self._absence, self._changed = None, True
                return
        record.tasks[culprit].state = TaskState.FAILED
        self.fail(preface + reason, permanent=permanent)

    def _rescue(self, move: MoveRecord, trouble: str, now: float) -> bool:
        """Takes a task off a worker that it is stuck on, by way of the latest checkpoint."""
        record, placing = self.record, self.placing
        marooned = [
            name for name, at in self.live_tasks().items() if at.worker == move.source.worker
        ]
        if (
            not self._liveness.is_stalled(move.task, now)
            or not all(map(placing.is_movable, marooned))
            or any(region.unsaveable for region in self.checkpoints.regions)
            or recovery.reason_to_give_up(record, Fault.CRASH, now) is not None
            or self._ending
        ):
            return False
        move.committed = True
        self._restart(move.task, f'task "{move.task}" was cut off: {trouble}', Fault.CRASH, now)
        for name in marooned:
            record.tasks[name].home = move.target.worker
        return True

    def _advance(self, now: float) -> None:
        if self.checkpoints.collect(now):
            recovery.note_progress(self.record, self.checkpoints.parts, now)
            self._changed = True
        if self.record.has_finished(self.record.tasks):
            self._ending = _Ending(JobState.SUCCEEDED)
        elif self._stopping:
            self._come_to_a_stop(self._stopping, now)
        else:
            self._release_results(now)
            self._release_commits(now)
            advice, self._advice = self._advice, Advice(awaited_links=self._advice.awaited_links)
            self._changed |= self.placing.follow(advice, now)
            self._changed |= self.checkpoints.begin(now)
            self._mind_deadlines(now)

    def _come_to_a_stop(self, request: StopRequest, now: float) -> None:
        checkpoints = self.checkpoints
        if obstacle := checkpoints.obstacle_to_halting():
            request.error, self._stopping, self._changed = obstacle, None, True
            checkpoints.abandon(now)
        elif self._absence or checkpoints.halted:
            self._ending = _Ending(JobState.STOPPED)
        else:
            self._changed |= checkpoints.halt(now)

    def _release_results(self, now: float) -> None:
        record = self.record
        for spec in record.spec.tasks.values():
            for name in spec.needs.values():
                result = record.tasks[name].result
                if result and name not in record.released and self.checkpoints.secure(name, now):
                    record.released[name], self._changed = result, True

    def _release_commits(self, now: float) -> None:
        """Lets sinks publish once no task is left that could fail without them."""
        record = self.record
        waiting = [
            name
            for name in self.live_tasks()
            if (report := self.report_of(name))
            and report.phase is Phase.COMMITTING
            and not record.tasks[name].may_commit
        ]
        if not waiting:
            return
        finished = {name for name in record.tasks if record.has_finished([name])}
        if graph.can_finish(record.spec.tasks, finished, held=waiting) == finished:
            secured = [self.checkpoints.secure(name, now) for name in waiting]
            for name in waiting if all(secured) else ():
                record.tasks[name].may_commit = self._changed = True

    def _mind_deadlines(self, now: float) -> None:
        record = self.record
        if record.state is JobState.PENDING:
            first = (name for name in record.tasks if record.is_released(name))
            if all(record.tasks[name].state is not TaskState.PENDING for name in first):
                record.state, self._changed = JobState.RUNNING, True
            elif (
                record.start_within is not None and now > record.submitted_at + record.start_within
            ):
                waited = format_duration(record.start_within)
                self.fail(
                    f"it did not start within {waited}: it was waiting for {self.waiting_for(now)}"
                )
        missing = self._absence or (record.last_epoch and self.placing.shortage(released_only=True))
        if not missing:
            self._held_up_since = None
        elif self._held_up_since is None:
            self._held_up_since = now
        elif now - self._held_up_since >= (deadline := record.spec.recovery.deadline):
            self.fail(f"it waited {format_duration(deadline)} for {missing}")

    def _end(self, ending: _Ending, now: float) -> None:
        record, outcome = self.record, ending.outcome
        record.outcome, record.error, self._changed = outcome, ending.error, True
        record.resumable = self._is_worth_keeping(ending)
        self.moves.abandon(f"the job has ended: {outcome}", now)
        self.checkpoints.abandon(now)
        for task in record.tasks.values():
            if task.live:
                task.state = TaskState.STOPPED if record.resumable else TaskState.CANCELLED
        self._uncleared = set(record.temporary_files)
        if outcome is not JobState.SUCCEEDED:
            self._uncleared |= self._told.keys()
        self._cleanup_deadline = now + CLEANUP_TIMEOUT

    def _is_worth_keeping(self, ending: _Ending) -> bool:
        if self.record.disposable or ending.outcome is not JobState.FAILED:
            return ending.outcome is JobState.STOPPED
        # What was handed down is not dropped for a mistake in the pipeline that took it over.
        return bool(self.checkpoints.kept and (self.record.ancestors or not ending.permanent))

    def _sends(self) -> list[Send]:
        record = self.record
        orders = orders_by_worker(record, self.moves.current, self.checkpoints, self.cluster)
        sends = []
        for worker in sorted(orders.keys() | self._told.keys() | self._uncleared):
            if record.outcome:
                assignment = farewell(record, worker)
            else:
                own = tuple(orders.get(worker, ()))
                assignment = Assignment(
                    record.id,
                    own,
                    record.spec.bundle,
                    record.attempt,
                    resumable=not record.disposable,
                )
            if assignment != self._told.get(worker):
                self._told[worker] = assignment
                sends.append(Send(worker, assignment))
        return sends

    def _placements(self, name: str) -> list[Placement]:
        """Those of the task's instances that we listen to."""
        if (task := self.record.tasks.get(name)) is None:
            return []
        move, debtor = self.record.move, self.checkpoints.region_of[name].awaited.get(name)
        successor = move.target if move and move.task == name else None
        return [each for each in (task.placement, successor, debtor) if each]

    def _forget_retired_instances(self) -> None:
        current = {p.epoch for name in self.record.tasks for p in self._placements(name)}
        for epoch in self.reports.keys() - current:
            del self.reports[epoch], self.heard_at[epoch]

    def _set(self, task: TaskRecord, state: TaskState) -> None:
        self._changed |= task.state is not state
        task.state = state

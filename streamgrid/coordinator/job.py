"""The life of a job, as a state machine. No I/O.

Events are noted as they come. `step` then makes every transition that they and the time allow,
and says what to do about it. Instructions are carried out in order, and a `Save` comes before
every `Send` that depends on it: no worker ever hears of a decision that could be forgotten.
"""

from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.assignments import orders_by_worker
from streamgrid.coordinator.cluster import Cluster
from streamgrid.coordinator.moves import MoveRequest, Moves
from streamgrid.coordinator.records import JobRecord, Placement, TaskRecord
from streamgrid.errors import RequestError
from streamgrid.pipeline import graph
from streamgrid.protocol.orders import Assignment, InstanceReport, Phase, Report
from streamgrid.protocol.status import JobState, TaskState, WorkerState
from streamgrid.scheduling.consultation import Advice
from streamgrid.units import format_duration

CLEANUP_TIMEOUT = 10.0


class Save(NamedTuple):
    pass


class Send(NamedTuple):
    worker: str
    assignment: Assignment


class Job:
    def __init__(self, record: JobRecord, cluster: Cluster, safe_point_timeout: float) -> None:
        self.record = record
        self.cluster = cluster
        self.reports: dict[int, InstanceReport] = {}
        """The latest from each instance, by epoch."""
        self.heard_at: dict[int, float] = {}
        self.moves = Moves(record, cluster, self.reports, safe_point_timeout)
        self._advice = Advice()
        self._ending: tuple[JobState, str | None] | None = None
        self._told: dict[str, Assignment | None] = {}
        self._uncleared: set[str] = set()
        self._cleanup_deadline = 0.0
        self._changed = True

    # Events.

    def on_report(self, worker: str, report: Report, now: float) -> None:
        """Takes no notice of instances that are not, or no longer, that worker's to run."""
        for instance in report.instances:
            owners = {each.epoch: each.worker for each in self._placements(instance.task)}
            if owners.get(instance.epoch) == worker:
                self.reports[instance.epoch] = instance
                self.heard_at[instance.epoch] = now

    def on_join(self, worker: str, holds_job: bool) -> None:
        """A worker has connected, and may have missed anything that it was sent before."""
        if holds_job or worker in self._told:
            self._told[worker] = None
            self._changed = True

    def on_cleared(self, worker: str) -> None:
        self._uncleared.discard(worker)

    def on_advice(self, advice: Advice) -> None:
        self._advice = replace(advice, move=advice.move or self._advice.move)  # not yet stepped
        if advice.error:
            self.fail(f'scheduler "{self.record.spec.scheduler.uses}" failed: {advice.error}')

    def migrate(self, task: str, worker: str) -> MoveRequest:
        if self.record.outcome:
            raise RequestError(f"job {self.record.id} has ended: {self.record.outcome}")
        if self.record.last_epoch == 0 and (shortage := self._shortage()):
            raise RequestError(f"job {self.record.id} has not started: it waits for {shortage}")
        return self.moves.request(task, worker, "requested")

    def cancel(self) -> None:
        self._ending = self._ending or (JobState.CANCELLED, None)

    def fail(self, error: str) -> None:
        self._ending = self._ending or (JobState.FAILED, error)

    # Questions.

    def live_tasks(self) -> dict[str, Placement]:
        tasks = self.record.tasks.items()
        return {name: task.placement for name, task in tasks if task.placement and task.live}

    def report_of(self, name: str) -> InstanceReport | None:
        placement = self.record.tasks[name].placement
        return self.reports.get(placement.epoch) if placement else None

    def is_movable(self, name: str) -> bool:
        running = self.record.tasks[name].state is TaskState.RUNNING
        return running and not self.moves.immobility(name)

    def can_move(self, name: str, now: float) -> bool:
        return self.is_movable(name) and self.moves.welcome(name, now)

    def candidates(self, name: str) -> tuple[str, ...]:
        return self.cluster.candidates(self.record.spec.tasks[name])

    def to_place(self, now: float) -> list[str]:
        """The tasks for which the scheduler is to choose a worker."""
        evicted = [
            name
            for name, placement in self.live_tasks().items()
            if self.cluster.state(placement.worker) is WorkerState.DRAINING
            and self.can_move(name, now)
        ]
        return [name for name in (*self._startable(), *evicted) if self.candidates(name)]

    def waiting_for(self) -> str | None:
        if self.record.outcome:
            return None if self.record.state.ended else "its workers to clean up"
        if shortage := self._shortage():
            return shortage
        if self._advice.awaited_links:
            return "links to be measured"
        return "its tasks to start" if self.record.state is JobState.PENDING else None

    # Transitions.

    def step(self, now: float) -> list[Save | Send]:
        record = self.record
        if not record.outcome:
            self._changed |= self.moves.step(now)
            self._refuse_overwriting_an_input()
            self._read_reports()
            if not self._ending:
                self._follow_advice(now)
                self._release_commits()
                self._update_state(now)
            if self._ending:
                self._end(*self._ending, now)
        if record.outcome and not record.state.ended:
            self._uncleared &= self.cluster.connected
            if not self._uncleared or now >= self._cleanup_deadline:
                record.state, record.ended_at, self._changed = record.outcome, now, True
        if not self._changed:
            return []
        self._changed = False
        self._forget_retired_instances()
        return [Save(), *self._sends()]

    def _refuse_overwriting_an_input(self) -> None:
        """In time to matter, since no sink commits before every independent reader has reported."""
        files = [(report.task, file) for report in self.reports.values() for file in report.files]
        readers = {file.identity: name for name, file in files if not file.written}
        live = self.live_tasks()
        for name, file in files:
            if file.written and name in live and readers.get(file.identity, name) != name:
                self.fail(
                    f'task "{name}" would write {live[name].worker}:{file.path}, which is also '
                    f'the input of task "{readers[file.identity]}"; choose another path'
                )

    def _read_reports(self) -> None:
        for name, placement in self.live_tasks().items():
            task, report = self.record.tasks[name], self.reports.get(placement.epoch)
            phase = report.phase if report else Phase.STARTING
            if report and report.counters:
                task.counters = report.counters
            if report and phase is Phase.FINISHED:
                task.result = report.result
                self._set(task, TaskState.FINISHED)
            elif report and phase is Phase.FAILED:
                self._set(task, TaskState.FAILED)
                self.fail(f'task "{name}" on worker "{placement.worker}" failed: {report.error}')
            elif fate := self.cluster.fate(placement):
                self._set(task, TaskState.FAILED)
                self.fail(f'task "{name}" was lost: {fate}')
            elif phase is not Phase.STARTING:
                self._set(task, TaskState.RUNNING)

    def _follow_advice(self, now: float) -> None:
        """Advice was given on an earlier view, so whatever no longer fits is passed over."""
        advice, wanted = self._advice, self.to_place(now)
        self._advice = Advice(awaited_links=advice.awaited_links)
        for name in wanted:
            choice = advice.placements.get(name)
            worker = choice.worker if choice else self.record.spec.tasks[name].worker
            if worker is None or worker not in self.candidates(name):
                continue
            task = self.record.tasks[name]
            if task.placement is None:
                task.placement = self.record.new_placement(self.cluster.workers[worker])
                self._changed = True
            elif self.moves.welcome(name, now):
                self.moves.request(name, worker, f'worker "{task.placement.worker}" is draining')
        move = advice.move
        if move and self.can_move(move.task, now) and move.worker in self.candidates(move.task):
            self.moves.request(move.task, move.worker, move.reason)
        self._changed |= self.moves.take_up_requests(now)

    def _release_commits(self) -> None:
        """Lets sinks publish once no task is left that could fail without them."""
        tasks = self.record.tasks
        committing = {
            name
            for name in self.live_tasks()
            if (report := self.report_of(name)) and report.phase is Phase.COMMITTING
        }
        if waiting := [name for name in committing if not tasks[name].may_commit]:
            finished = {name for name, task in tasks.items() if task.state is TaskState.FINISHED}
            if graph.can_finish(self.record.spec.tasks, finished, held=waiting) == finished:
                for name in waiting:
                    tasks[name].may_commit = self._changed = True

    def _update_state(self, now: float) -> None:
        record = self.record
        if all(task.state is TaskState.FINISHED for task in record.tasks.values()):
            self._ending = JobState.SUCCEEDED, None
        elif record.state is JobState.PENDING:
            first = (name for name, spec in record.spec.tasks.items() if not spec.needs)
            if all(record.tasks[name].state is not TaskState.PENDING for name in first):
                record.state, self._changed = JobState.RUNNING, True
            elif (
                record.start_within is not None and now > record.submitted_at + record.start_within
            ):
                waited = format_duration(record.start_within)
                self.fail(
                    f"it did not start within {waited}: it was waiting for {self.waiting_for()}"
                )

    def _end(self, outcome: JobState, error: str | None, now: float) -> None:
        record = self.record
        record.outcome, record.error, self._changed = outcome, error, True
        self.moves.abandon(f"the job has ended: {outcome}", now)
        for task in record.tasks.values():
            if task.live:
                task.state = TaskState.CANCELLED
        self._uncleared = set() if outcome is JobState.SUCCEEDED else set(self._told)
        self._cleanup_deadline = now + CLEANUP_TIMEOUT

    def _sends(self) -> list[Send]:
        record = self.record
        orders = orders_by_worker(record, self.moves.current, self.cluster)
        sends = []
        for worker in sorted(orders.keys() | self._told.keys()):
            own = tuple(orders.get(worker, ()))
            assignment = Assignment(record.id, own, record.spec.bundle, over=bool(record.outcome))
            if assignment != self._told.get(worker):
                self._told[worker] = assignment
                sends.append(Send(worker, assignment))
        return sends

    def _startable(self) -> list[str]:
        """Nothing starts until every task has somewhere to run."""
        tasks = self.record.tasks
        if self.record.outcome or (self.record.last_epoch == 0 and self._shortage()):
            return []
        return [
            name
            for name, spec in self.record.spec.tasks.items()
            if tasks[name].placement is None
            and all(tasks[source].state is TaskState.FINISHED for source in spec.needs.values())
        ]

    def _shortage(self) -> str | None:
        shortages = [
            self.cluster.shortage(name, spec)
            for name, spec in self.record.spec.tasks.items()
            if self.record.tasks[name].placement is None and not self.candidates(name)
        ]
        return "; and ".join(shortages[:3]) or None

    def _placements(self, name: str) -> list[Placement]:
        task, move = self.record.tasks.get(name), self.record.move
        if move and move.task == name and not move.committed:
            return [move.source, move.target]
        return [task.placement] if task and task.placement else []

    def _forget_retired_instances(self) -> None:
        current = {p.epoch for name in self.record.tasks for p in self._placements(name)}
        for epoch in self.reports.keys() - current:
            del self.reports[epoch], self.heard_at[epoch]

    def _set(self, task: TaskRecord, state: TaskState) -> None:
        self._changed |= task.state is not state
        task.state = state

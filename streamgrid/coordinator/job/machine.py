"""The life of a job, as a state machine. No I/O.

Events are noted as they come. `step` then makes every transition that they and the time allow,
and says what to do about it. Any change to the job's record yields a `Save`, which comes before
every `Send`: no worker ever hears of a decision that could be forgotten.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.assignments import final_assignment, orders_by_worker
from streamgrid.coordinator.job.checkpoints import Checkpoints
from streamgrid.coordinator.job.commit import (
    advance_stable_rounds,
    owes_a_commit,
    release_commits,
    release_results,
)
from streamgrid.coordinator.job.endless_jobs import (
    Draining,
    awaited_server,
    endless_sources,
    is_undelivered,
)
from streamgrid.coordinator.job.failover import Ending, Failover
from streamgrid.coordinator.job.failure_detector import FailureDetector
from streamgrid.coordinator.job.job_record import (
    Checkpoint,
    JobRecord,
    Placement,
    RestartStreak,
)
from streamgrid.coordinator.job.lag import Lags
from streamgrid.coordinator.job.migration import MigrationRequest, Migrator
from streamgrid.coordinator.job.placement import Placer
from streamgrid.coordinator.job.relays import Links, Relays
from streamgrid.coordinator.job.time_limit import TimeLimit
from streamgrid.errors import RequestError
from streamgrid.protocol.assignments import (
    Assignment,
    InstanceReport,
    JobCleared,
    Phase,
    RunnerReport,
)
from streamgrid.protocol.status import LINKS_TO_BE_MEASURED, TASKS_TO_START, JobState, TaskState
from streamgrid.protocol.status_text import describe_time_limit
from streamgrid.scheduling.invocation import Advice
from streamgrid.units import format_duration

CLEANUP_TIMEOUT = 10.0
_TIME_TO_COMMIT = 10.0
"""How long a stop waits for tasks to act on its checkpoint."""
_TIME_TO_WIND_UP = 10.0
"""How long a job may run past its time limit, to be saved or to finish publishing."""


class Save(NamedTuple):
    checkpoint: Checkpoint | None = None
    """A new checkpoint, to be written before the record that names it."""


class Send(NamedTuple):
    worker: str
    assignment: Assignment


@dataclass
class StopRequest:
    error: str | None = None


class Job:
    def __init__(
        self,
        record: JobRecord,
        cluster: Cluster,
        safe_point_timeout: float,
        checkpoints: Iterable[Checkpoint] = (),
        links: Callable[[float], Links] = lambda _: {},
    ) -> None:
        self.record = record
        self.cluster = cluster
        self.reports: dict[int, InstanceReport] = {}
        """The latest report from each instance, by epoch."""
        self.heard_at: dict[int, float] = {}
        self.lags = Lags(record)
        detector = FailureDetector(record, cluster, self.reports, self.heard_at)
        self.placer = Placer(record, cluster, detector)
        self.migrator = Migrator(record, cluster, self.placer, self.reports, safe_point_timeout)
        self.checkpoints = Checkpoints(
            record, cluster, self.reports, checkpoints, safe_point_timeout
        )
        self.relays = Relays(record, cluster, self.reports, links)
        self._failover = Failover(
            record,
            self.reports,
            detector,
            self.placer,
            self.migrator,
            self.checkpoints,
            self.relays,
        )
        self.draining = Draining(
            record, self.checkpoints, self._failover, self.placer, safe_point_timeout
        )
        self._time_limit = TimeLimit(record)
        self._advice = Advice()
        self._stopping: StopRequest | None = None
        self._timed_stop: StopRequest | None = None
        self._ending: Ending | None = None
        self._told: dict[str, Assignment | None] = {}
        """What each worker was last sent. None if it may have missed that."""
        self._hosts: set[str] = set()
        """The workers that may have run something of the job, as opposed to only relaying."""
        self._uncleared: set[str] = set()
        self._cleanup_deadline = 0.0
        self._written = record.last_checkpoint
        self._saved_decisions: object = None
        self._first_step_at: float | None = None

    # Events.

    def on_report(self, worker: str, report: RunnerReport, now: float) -> None:
        """Takes no notice of instances that are not, or no longer, that worker's to run."""
        for instance in report.instances:
            owners = {each.epoch: each.worker for each in self._placements(instance.task)}
            if owners.get(instance.epoch) == worker:
                self.reports[instance.epoch] = instance
                self.heard_at[instance.epoch] = now
                if self.report_of(instance.task) is instance:
                    self.record.count_paths(instance)
                    self.lags.hear(instance, now)
                if instance.endless:
                    self.record.mark_endless(instance.task)
            if instance.temporary_files and not self.record.state.ended:
                self.record.add_temporary_files(worker, instance.temporary_files)

    def on_join(self, worker: str, holds_job: bool) -> None:
        """A worker has connected, and may have missed anything that it was sent before."""
        if holds_job or worker in self._told:
            self._told[worker] = None
        if holds_job and worker not in self.relays.in_use():
            self._hosts.add(worker)

    def on_cleared(self, worker: str, cleared: JobCleared) -> None:
        self.record.forget_files(worker, cleared.discarded)
        self._uncleared.discard(worker)

    def on_advice(self, advice: Advice) -> None:
        self._advice = replace(advice, move=advice.move or self._advice.move)  # not yet stepped
        if advice.error:
            self.fail(f'scheduler "{self.record.spec.scheduler.uses}" failed: {advice.error}')

    def migrate(self, task: str, worker: str) -> MigrationRequest:
        if self.record.outcome:
            raise RequestError(f"job {self.record.id} has ended: {self.record.outcome}")
        if self.record.last_epoch == 0 and (shortage := self.placer.shortage()):
            raise RequestError(f"job {self.record.id} has not started: it waits for {shortage}")
        return self.migrator.request(task, worker, "requested")

    def stop(self, *, at_once: bool = False) -> StopRequest:
        """The request gets an error if the job cannot be saved, and then the job goes on."""
        request = self._stopping = self._stopping or StopRequest()
        if at_once:
            self._ending = self._ending or Ending(JobState.STOPPED)
        return request

    def cancel(self, *, discard: bool = False) -> None:
        """An endless job first delivers what it has taken, unless it is to `discard` that."""
        if discard or not endless_sources(self.record):
            self._ending = self._ending or Ending(JobState.CANCELLED, discard=discard)
        elif not (self.record.outcome or self.record.drain):
            self.record.begin_drain(JobState.CANCELLED)

    def revive(self, now: float) -> bool:
        """Restarts an ended job from its checkpoint, if it can, so that it can be drained."""
        if not (self.record.resumable and self._failover.go_back("it was cancelled", now)):
            return False
        self.record.revive()
        self.cancel()
        return True

    def fail(self, error: str, *, permanent: bool = False) -> None:
        self._ending = self._ending or Ending(JobState.FAILED, error, permanent)

    # Questions.

    def report_of(self, name: str) -> InstanceReport | None:
        placement = self.record.tasks[name].placement
        return self.reports.get(placement.epoch) if placement else None

    def to_place(self, now: float) -> list[str]:
        """The tasks that need a worker: to start on, or because they must leave theirs."""
        evicted = (name for name in self.placer.evictions() if self.migrator.can_move(name, now))
        return [*self.placer.startable(now), *filter(self.placer.candidates, evicted)]

    def throttled_outputs(self, name: str) -> dict[str, float]:
        """The flow of each of a task's streams that the job's `max_rate` holds back."""
        report = self.report_of(name)
        return {
            consumer: sum(path.flow for path in paths)
            for consumer, paths in (report.paths.items() if report else ())
            if any(path.throttled for path in paths) and consumer in self.record.tasks
        }

    def waiting_for(self, now: float) -> str | None:
        record = self.record
        if record.outcome:
            return None if record.state.ended else "its workers to clean up"
        if missing := self._failover.absence or self.placer.shortage():
            return missing
        for name, placement in record.live_tasks().items():
            report = self.report_of(name)
            if report and report.paused and not self.placer.can_leave(name):
                return f'next month, since worker "{placement.worker}" has used its monthly budget'
        if self._stopping:
            return "a checkpoint to stop at"
        if server := awaited_server(self._live_reports()):
            return server
        for streak in reversed(record.streaks):
            if now < streak.restart_at or self._awaits_progress(streak):
                awaited = "its next restart" if now < streak.restart_at else "progress"
                return f"{awaited}, since {streak.cause}"
        if record.drain:
            return "what it has taken to be delivered"
        if self._advice.awaited_links:
            return LINKS_TO_BE_MEASURED
        return TASKS_TO_START if record.state is JobState.PENDING else None

    def _awaits_progress(self, streak: RestartStreak) -> bool:
        """A task that has been saved since its restart, and has had nothing to do, is well."""
        if streak.restarts <= 1:
            return False
        latest, report = self.checkpoints.latest, self.report_of(streak.task)
        snapshot = latest and latest.at > streak.restart_at and latest.snapshots.get(streak.task)
        if not (snapshot and report):
            return True
        return snapshot.counters != report.counters or owes_a_commit(self.record, report)

    # Transitions.

    def step(self, now: float) -> list[Save | Send]:
        record = self.record
        if self._first_step_at is None:
            self._start_timers(now)
        if not record.outcome:
            self._migrate(now)
            self._refuse_overwriting_an_input()
            self._read_reports()
            self.lags.step(now)
            if not self._ending:
                self._ending = self._failover.step(now)
            if not self._ending:
                self._advance(now)
            if not (self._ending or record.drain):
                self._keep_time_limit(now)
            if self._ending and not self._drain_first(self._ending, now):
                self._end(self._ending, now)
        if record.outcome and not record.state.ended:
            self._uncleared &= self.cluster.connected
            if not self._uncleared or now >= self._cleanup_deadline:
                record.end(now)
        self.relays.step(now)
        return self._instructions(now)

    def _start_timers(self, now: float) -> None:
        """Stored times are by an earlier coordinator's clock, which may be hours from ours."""
        self._first_step_at, streaks = now, self.record.streaks
        self.record.set_streaks([replace(each, since=now, restart_at=now) for each in streaks])

    def _instructions(self, now: float) -> list[Save | Send]:
        """Assignments follow from the record, the rounds, a move's phase and the workers."""
        record, rounds = self.record, [region.round for region in self.checkpoints.regions]
        revisions = record.revision, self.cluster.revision, self._time_limit.saving_period(now)
        decisions = revisions, rounds, self.migrator.is_preparing
        if decisions == self._saved_decisions and all(self._told.values()):
            return []
        self._saved_decisions = decisions
        self._forget_retired_instances()
        is_new, self._written = record.last_checkpoint > self._written, record.last_checkpoint
        return [Save(self.checkpoints.latest if is_new else None), *self._sends()]

    def _migrate(self, now: float) -> None:
        if not (stranded := self.migrator.step(now)):
            return
        if not self._ending and self._failover.find_detour():
            self.migrator.retry(f"{stranded}; trying again through relays", now)
        elif self._ending or not self._failover.rescue(stranded, now):
            self.migrator.abort(stranded, now)

    def _refuse_overwriting_an_input(self) -> None:
        """This is in time, since no sink commits before every independent reader has reported."""
        files = [(report.task, file) for report in self.reports.values() for file in report.files]
        readers = {file.identity: name for name, file in files if not file.written}
        live = self.record.live_tasks()
        for name, file in files:
            if file.written and name in live and readers.get(file.identity, name) != name:
                self.fail(
                    f'task "{name}" would write {live[name].worker}:{file.path}, which is also '
                    f'the input of task "{readers[file.identity]}"; choose another path',
                    permanent=True,
                )

    def _read_reports(self) -> None:
        record, reports = self.record, self._live_reports()
        record.update_counters({each.task: each.counters for each in reports if each.counters})
        for report in reports:
            if report.phase is Phase.FINISHED:
                record.finish_task(report.task, report.result)
            elif report.phase not in (Phase.STARTING, Phase.FAILED):
                record.start_task(report.task)

    def _advance(self, now: float) -> None:
        record = self.record
        self.checkpoints.collect(now)
        self._failover.note_progress(now)
        reports = self._live_reports()
        advance_stable_rounds(record, reports, self.checkpoints, now)
        if record.drain and self.draining.is_over:
            self._ending = Ending(record.drain.outcome, record.drain.error)
        elif record.has_finished(record.tasks):
            self._ending = Ending(JobState.SUCCEEDED)
        elif self._stopping:
            self._come_to_a_stop(self._stopping, reports, now)
        else:
            self._go_on(reports, now)

    def _go_on(self, reports: list[InstanceReport], now: float) -> None:
        record, checkpoints = self.record, self.checkpoints
        if record.drain:
            self.draining.step(reports, now)
        else:
            release_results(record, checkpoints, now)
            release_commits(record, reports, record.tasks, checkpoints, now)
        advice, self._advice = self._advice, Advice(awaited_links=self._advice.awaited_links)
        self.placer.follow(advice, now)
        self.migrator.follow(advice, now)
        checkpoints.begin(now)
        if record.state is JobState.PENDING:
            self._check_start(now)

    def _come_to_a_stop(
        self, request: StopRequest, reports: list[InstanceReport], now: float
    ) -> None:
        checkpoints = self.checkpoints
        if obstacle := checkpoints.obstacle_to_halting(now):
            request.error, self._stopping = obstacle, None
            checkpoints.abandon(self.record.tasks, now)
        elif self._failover.absence:
            self._ending = Ending(JobState.STOPPED)
        elif checkpoints.halted:
            is_overdue = not checkpoints.latest or now > checkpoints.latest.at + _TIME_TO_COMMIT
            if is_overdue or not any(owes_a_commit(self.record, each) for each in reports):
                self._ending = Ending(JobState.STOPPED)
        else:
            checkpoints.halt(now)

    def _check_start(self, now: float) -> None:
        record, began_at = self.record, self._first_step_at or 0.0
        first = [task for name, task in record.tasks.items() if record.is_released(name)]
        # A region that fails as it starts does not keep the others from counting as a running job.
        healthy = [task for task in first if not task.attempt] or first
        if all(task.state is not TaskState.PENDING for task in healthy):
            record.start()
        elif record.start_within is not None and now > began_at + record.start_within:
            waited = format_duration(record.start_within)
            self.fail(
                f"it did not start within {waited}: it was waiting for {self.waiting_for(now)}"
            )

    def _keep_time_limit(self, now: float) -> None:
        """Stops the job if it could be resumed, or else drains it if it is endless, or fails it."""
        record = self.record
        if not self._time_limit.is_reached(self.reports.values(), now):
            return
        record.run_out_of_time()
        is_overdue = self._time_limit.overrun(now) >= _TIME_TO_WIND_UP
        if self._is_worth_stopping():
            self._timed_stop = self._timed_stop or self.stop()
            if is_overdue or self._timed_stop.error:
                self.stop(at_once=True)
        elif endless_sources(record):
            self.cancel()
        elif is_overdue or not all(task.may_commit for task in record.tasks.values() if task.live):
            self._ending = Ending(JobState.FAILED)

    def _is_worth_stopping(self) -> bool:
        record = self.record
        left = (task for name, task in record.spec.tasks.items() if record.tasks[name].live)
        if record.disposable or not all(task.resumable for task in left):
            return False
        is_unsaveable = any(region.unsaveable for region in self.checkpoints.regions)
        return self._can_be_resumed(from_start=not is_unsaveable)

    def _drain_first(self, ending: Ending, now: float) -> bool:
        """A job that has failed, and that no other could go on from, delivers what it can."""
        record = self.record
        if ending.outcome is not JobState.FAILED or (record.drain and record.drain.error):
            return False
        if not is_undelivered(record) or self._can_be_resumed():
            return False
        if self._failover.go_back(f"it is ending, since {ending.error}", now):
            record.begin_drain(ending.outcome, ending.error)
            self._ending = None
        return self._ending is None

    def _end(self, ending: Ending, now: float) -> None:
        record, drain = self.record, self.record.drain
        outcome, error = ending.outcome, (drain and drain.error) or ending.error
        resumable = keeps_files = False
        if is_undelivered(record) and not ending.discard:
            resumable = self._can_be_resumed(from_start=outcome is JobState.STOPPED)
            has_committed = bool(record.temporary_files) and any(record.stable_rounds.values())
            keeps_files = has_committed and not resumable
        elif drain:
            outcome, error = drain.outcome, drain.error
        else:
            resumable = self._is_worth_keeping(ending)
        if record.out_of_time and record.spec.max_time and outcome is not JobState.SUCCEEDED:
            error = error or describe_time_limit(record.spec.max_time)
        record.decide_outcome(outcome, error, resumable=resumable, keeps_files=keeps_files)
        self.migrator.abandon(f"the job has ended: {outcome}", now)
        self.checkpoints.abandon(record.tasks, now)
        self._uncleared = set(record.temporary_files)
        if outcome is not JobState.SUCCEEDED:
            self._uncleared |= self._hosts
        self._cleanup_deadline = now + CLEANUP_TIMEOUT

    def _can_be_resumed(self, *, from_start: bool = False) -> bool:
        record, has_start = self.record, bool(self.checkpoints.kept or from_start)
        can_go_back = has_start and self._failover.can_go_back(record.tasks)
        return can_go_back and not record.unresumable_task()

    def _is_worth_keeping(self, ending: Ending) -> bool:
        if self.record.unresumable_task():
            return False
        if self.record.disposable or ending.outcome is not JobState.FAILED:
            return ending.outcome is JobState.STOPPED
        # What was handed down is not dropped for a mistake in the pipeline that took it over.
        return bool(self.checkpoints.kept and (self.record.ancestors or not ending.permanent))

    def _sends(self) -> list[Send]:
        record = self.record
        orders = orders_by_worker(
            record, self.migrator, self.checkpoints, self.relays, self.cluster
        )
        tickets = self.relays.tickets()
        self._hosts.update(orders)
        is_resumable = not record.disposable or bool(endless_sources(record))
        attempts = {name: task.attempt for name, task in record.tasks.items() if task.attempt}
        sends = []
        for worker in sorted(orders.keys() | tickets.keys() | self._told.keys() | self._uncleared):
            if record.outcome:
                assignment = final_assignment(record, worker)
            else:
                own = tuple(orders.get(worker, ()))
                assignment = Assignment(
                    record.id,
                    own,
                    self.placer.bundle_for(worker) if own else None,
                    attempts,
                    resumable=is_resumable,
                    tickets=tickets.get(worker, ()),
                    max_rate=record.spec.max_rate,
                    is_local_copy=record.spec.is_local_copy,
                )
            if assignment != self._told.get(worker):
                self._told[worker] = assignment
                sends.append(Send(worker, assignment))
        return sends

    def _live_reports(self) -> list[InstanceReport]:
        return [*filter(None, map(self.report_of, self.record.live_tasks()))]

    def _placements(self, name: str) -> list[Placement]:
        """The placements of the task's instances whose reports count."""
        if (task := self.record.tasks.get(name)) is None:
            return []
        move, awaited = self.record.migration, self.checkpoints.region_of[name].awaited.get(name)
        successor = move.target if move and move.task == name else None
        return [each for each in (task.placement, successor, awaited) if each]

    def _forget_retired_instances(self) -> None:
        current = {p.epoch for name in self.record.tasks for p in self._placements(name)}
        for epoch in self.reports.keys() - current:
            del self.reports[epoch], self.heard_at[epoch]

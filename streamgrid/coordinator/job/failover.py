"""What a job does about a failed or lost instance: restart its region, wait or give up. No I/O.

Only a task's own crashes count towards the job's limit of restarts. Trouble with a worker or with
the network is bounded by the job's deadline instead.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from streamgrid.coordinator.job.checkpoints import Checkpoints
from streamgrid.coordinator.job.failure_detector import FailureDetector
from streamgrid.coordinator.job.job_record import KEPT_RECOVERIES, JobRecord, RestartStreak
from streamgrid.coordinator.job.migration import Migrator
from streamgrid.coordinator.job.placement import Placer
from streamgrid.coordinator.job.region import Region
from streamgrid.coordinator.job.relays import Relays
from streamgrid.coordinator.job.restore_point import CannotRestoreError, restore_point
from streamgrid.protocol.assignments import Fault, InstanceReport, Phase
from streamgrid.protocol.status import JobState, Recovery, TaskState
from streamgrid.units import format_duration

_CERTAIN = (Fault.PERMANENT, Fault.BAD_RECORD, Fault.OVERDUE)
"""A restart would meet these faults again."""
_PASSING = (Fault.TRANSIENT, Fault.WORKER)
_FIRST_DELAY, _MAX_DELAY = 0.25, 10.0
_LONG_STABLE = 600.0


class Ending(NamedTuple):
    """How a job is to end."""

    outcome: JobState
    error: str | None = None
    permanent: bool = False
    discard: bool = False


@dataclass
class Failover:
    _record: JobRecord
    _reports: Mapping[int, InstanceReport]
    _detector: FailureDetector
    _placer: Placer
    _migrator: Migrator
    _checkpoints: Checkpoints
    _relays: Relays
    absence: str | None = None
    """The worker or the path that the job waits for, and why."""
    _failure: Ending | None = None
    _held_up_since: float | None = None

    def step(self, now: float) -> Ending | None:
        """Returns the failure with which the job must end, if it cannot go on."""
        self._detector.observe(now)
        self.absence = None
        if not self._failure and self._checkpoints.forget_unreadable():
            self._handle_damage(now)
        for region in self._checkpoints.regions:
            if not (self._failure or self._handle_failure(region, now)):
                self._handle_loss(region, now)
        shortage = self._relays.shortage()
        is_timed = bool(self.absence) or not (shortage and self._relays.wait_only_for_budgets())
        self.absence = self.absence or shortage or self._detector.unconnected_stream()
        self._check_deadline(self.absence if is_timed else None, now)
        if not self._failure and (deadlock := self._checkpoints.deadlock(now)):
            self._failure = Ending(JobState.FAILED, deadlock, permanent=True)
        return self._failure

    def find_detour(self) -> bool:
        """Gives relays to a hand-over that could not connect, if nothing else is wrong."""
        move = self._record.migration
        assert move
        source, target = move.source.worker, move.target.worker
        return self._detector.is_well(source) and self._relays.wall_off(source, target)

    def rescue(self, trouble: str, now: float) -> bool:
        """Restarts a migration's stranded task on its target, if that is allowed and called for."""
        record, move = self._record, self._record.migration
        assert move
        region = self._checkpoints.region_of[move.task]
        stranded = [name for name, at in region.live.items() if at.worker == move.source.worker]
        if (
            not self._detector.is_stalled(move.task, now)
            or not all(map(self._placer.is_movable, stranded))
            or region.unsaveable
            or self._reason_to_give_up(move.task, Fault.WORKER, now) is not None
            or not self.can_go_back([move.task])
        ):
            return False
        record.commit_rescue(stranded)
        self._restart(move.task, f'task "{move.task}" was cut off: {trouble}', Fault.WORKER, now)
        return True

    def can_go_back(self, culprits: Iterable[str]) -> bool:
        try:
            restore_point(self._record, self._checkpoints.latest, culprits)
        except CannotRestoreError:
            return False
        return True

    def go_back(self, reason: str, now: float) -> bool:
        """Restarts all of a job that is to drain, whatever its limits say, if it can."""
        record = self._record
        if not self.can_go_back(record.tasks):
            return False
        self._roll_back(record.tasks, reason, now)
        record.set_streaks([])
        self._failure = self._held_up_since = None
        return True

    def note_progress(self, now: float) -> None:
        """Ends each streak of restarts that is long past, or that a checkpoint shows to be over."""

        def goes_on(streak: RestartStreak) -> bool:
            snapshot = self._checkpoints.snapshots.get(streak.task)
            passed = snapshot and (snapshot.finished or snapshot.counters.volume > streak.volume)
            return not passed and now <= streak.restart_at + _LONG_STABLE

        self._record.set_streaks([*filter(goes_on, self._record.streaks)])

    def _handle_damage(self, now: float) -> None:
        """A task that has yet to start must not start from an earlier point than its neighbours."""
        for region in self._checkpoints.regions:
            if not self._failure and (name := self._yet_to_start(region)):
                self._restart(name, "its latest checkpoint is damaged", Fault.DAMAGED, now)

    def _yet_to_start(self, region: Region) -> str | None:
        tasks = self._record.tasks
        if not any(tasks[name].home for name in region.tasks):
            return None
        return next((name for name in region.tasks if tasks[name].state is TaskState.PENDING), None)

    def _handle_failure(self, region: Region, now: float) -> bool:
        live = region.live
        reports = (self._reports.get(placement.epoch) for placement in live.values())
        if not (failed := [each for each in reports if each and each.phase is Phase.FAILED]):
            return False
        report = min(failed, key=lambda each: each.fault not in _CERTAIN)
        name, worker, starting = report.task, live[report.task].worker, []
        if report.fault is Fault.DAMAGED:  # other regions lose that checkpoint too
            self._checkpoints.discard_damaged(name, self._checkpoints.snapshots[name])
            starting = [*filter(None, map(self._yet_to_start, self._checkpoints.regions))]
        elif report.fault is Fault.WORKER or self._fails_there_again(name, worker, now):
            self._placer.avoid(worker, now)
        reason = f'task "{name}" on worker "{worker}" failed: {report.error}'
        self._restart(name, reason, report.fault, now, also=starting)
        return True

    def _fails_there_again(self, name: str, worker: str, now: float) -> bool:
        """A task that could be elsewhere may owe its failures to a sick worker."""
        return self._streak_of(name, now).worker == worker and self._placer.has_refuge(name)

    def _handle_loss(self, region: Region, now: float) -> None:
        """A worker that may only be away is waited for, unless a restart would do better."""
        detector, live = self._detector, region.live
        if not (losses := {name: loss for name, at in live.items() if (loss := detector.loss(at))}):
            return
        away = (name for name, at in live.items() if name in losses or detector.is_quiet(at.worker))
        homeless = {name for name in away if not self._placer.has_refuge(name)}
        for name, loss in losses.items():
            worker = live[name].worker
            if not detector.is_beyond_return(live[name]):
                if homeless or not (detector.has_shut_down(worker) or self._gives_up_on(name)):
                    continue
                self._placer.avoid(worker, now)
            self._restart(name, f'task "{name}" was lost: {loss}', Fault.WORKER, now)
            return
        name = max(losses, key=homeless.__contains__)
        self.absence = f'worker "{live[name].worker}" to return, for task "{name}" ({losses[name]})'

    def _gives_up_on(self, name: str) -> bool:
        worker = self._record.live_tasks()[name].worker
        return self._detector.is_presumed_dead(name, worker) and self.can_go_back([name])

    def _restart(
        self, culprit: str, reason: str, fault: Fault, now: float, also: Iterable[str] = ()
    ) -> None:
        record, permanent = self._record, fault is Fault.PERMANENT
        preface = "" if fault in _CERTAIN else self._reason_to_give_up(culprit, fault, now)
        if preface is None:
            streaks = self._streaks_after(culprit, reason, fault, now)
            try:
                emptied = culprit if fault is Fault.START_OVER else None
                self._roll_back([culprit, *also], reason, now, emptied)
            except CannotRestoreError as error:
                preface = f"it cannot restart, since {error}; "
            else:
                record.set_streaks(streaks)
                return
        record.fail_task(culprit)
        self._failure = Ending(JobState.FAILED, preface + reason, permanent)

    def _roll_back(
        self, culprits: Collection[str], reason: str, now: float, emptied: str | None = None
    ) -> None:
        """Raises CannotRestoreError, changing nothing, if there is no way back."""
        record, latest = self._record, self._checkpoints.latest
        tasks, snapshots = restore_point(record, latest, culprits, emptied)
        is_saved = latest and not emptied and not tasks.isdisjoint(latest.snapshots)
        recovery = Recovery(
            round(now - record.submitted_at, 3),
            reason,
            latest.number if latest and is_saved else None,
            tuple(name for name in record.tasks if name in tasks and tasks != record.tasks.keys()),
        )
        record.roll_back(tasks, snapshots, recovery, emptied)
        if record.migration and record.migration.task in tasks:
            self._migrator.interrupt("the job restarted", now)
        self._checkpoints.abandon(tasks, now)
        self._checkpoints.narrow_to(snapshots)

    def _check_deadline(self, absence: str | None, now: float) -> None:
        record = self._record
        missing = absence or (record.last_epoch and self._placer.shortage(released_only=True))
        if not missing:
            self._held_up_since = None
        elif self._held_up_since is None:
            self._held_up_since = now
        elif now - self._held_up_since >= (deadline := record.spec.recovery.deadline):
            self._failure = self._failure or Ending(
                JobState.FAILED, f"it waited {format_duration(deadline)} for {missing}"
            )

    def _streak_of(self, name: str, now: float) -> RestartStreak:
        region = self._checkpoints.region_of[name].tasks
        own = (each for each in self._record.streaks if each.task in region)
        return next(own, RestartStreak(now))

    def _reason_to_give_up(self, culprit: str, fault: Fault, now: float) -> str | None:
        """A phrase to put before the failure, if the region has restarted as much as it may."""
        record, streak = self._record, self._streak_of(culprit, now)
        policy = record.spec.recovery
        # A job gets past its failure each time that it starts over, so no streak would run out.
        fresh_starts = sum(
            each.checkpoint is None and culprit in (each.tasks or record.tasks)
            for each in record.recoveries
        )
        if fault is Fault.START_OVER and fresh_starts >= min(policy.restarts, KEPT_RECOVERIES):
            return "after starting over, " if fresh_starts else ""
        if fault in _PASSING and now >= streak.since + policy.deadline:
            return f"after trying for {format_duration(now - streak.since)}, "
        if fault not in _PASSING and streak.crashes >= policy.restarts:
            plural = "" if streak.crashes == 1 else "s"
            return f"after {streak.crashes} restart{plural}, " if streak.crashes else ""
        return None

    def _streaks_after(
        self, culprit: str, reason: str, fault: Fault, now: float
    ) -> list[RestartStreak]:
        """The first restart is at once, and each further one waits twice as long as the last."""
        last, task = self._streak_of(culprit, now), self._record.tasks[culprit]
        delay = last.restarts and min(_FIRST_DELAY * 2 ** min(last.restarts - 1, 16), _MAX_DELAY)
        longer = RestartStreak(
            last.since,
            culprit,
            task.counters.volume,
            restarts=last.restarts + 1,
            crashes=last.crashes + (fault not in _PASSING),
            restart_at=now + delay,
            worker=task.placement.worker if task.placement else "",
            cause=reason.partition("\n")[0],
        )
        return [*(each for each in self._record.streaks if each != last), longer]

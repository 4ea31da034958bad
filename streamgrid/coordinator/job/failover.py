"""What a job does about a failed or lost instance: restart, wait or give up. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from streamgrid.coordinator.job.checkpoints import Checkpoints
from streamgrid.coordinator.job.failure_detector import FailureDetector
from streamgrid.coordinator.job.job_record import (
    KEPT_RECOVERIES,
    Checkpoint,
    JobRecord,
    RestartStreak,
)
from streamgrid.coordinator.job.migration import Migrator
from streamgrid.coordinator.job.placement import Placer
from streamgrid.coordinator.job.relays import Relays
from streamgrid.errors import StreamgridError
from streamgrid.protocol.assignments import Fault, InstanceReport, Phase
from streamgrid.protocol.checkpoints import TaskSnapshot
from streamgrid.protocol.status import JobState, Recovery, TaskState
from streamgrid.units import format_duration

_CERTAIN = (Fault.PERMANENT, Fault.BAD_RECORD)
"""A restart would meet these faults again."""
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
        if not (self._failure or self._handle_damage(now) or self._handle_failure(now)):
            self._handle_loss(now)
        is_timed = bool(self.absence) or not self._relays.wait_only_for_budgets()
        self.absence = self.absence or self._relays.shortage()
        self._check_deadline(self.absence if is_timed else None, now)
        if not self._failure and (deadlock := self._checkpoints.deadlock(now)):
            self._failure = Ending(JobState.FAILED, deadlock, permanent=True)
        return self._failure

    def rescue(self, trouble: str, now: float) -> bool:
        """Restarts a migration's stranded task on its target, if that is allowed and called for."""
        record, move = self._record, self._record.migration
        assert move
        stranded = [
            name for name, at in record.live_tasks().items() if at.worker == move.source.worker
        ]
        if (
            not self._detector.is_stalled(move.task, now)
            or not all(map(self._placer.is_movable, stranded))
            or any(region.unsaveable for region in self._checkpoints.regions)
            or _reason_to_give_up(record, Fault.CRASH, now) is not None
            or not self.can_go_back()
        ):
            return False
        record.commit_rescue(stranded)
        self._restart(move.task, f'task "{move.task}" was cut off: {trouble}', Fault.CRASH, now)
        return True

    def can_go_back(self) -> bool:
        try:
            restore_point(self._record, self._checkpoints.latest)
        except CannotRestoreError:
            return False
        return True

    def go_back(self, reason: str, now: float) -> bool:
        """Restarts a job that is to drain, whatever its limits say, if there is a way back."""
        if not self.can_go_back():
            return False
        self._roll_back(next(iter(self._record.tasks)), reason, Fault.TRANSIENT, now)
        self._record.end_streak()
        self._failure = self._held_up_since = None
        return True

    def note_progress(self, now: float) -> None:
        """Ends the streak of restarts if it is long past, or a checkpoint shows it to be over."""
        if streak := self._record.streak:
            snapshot = self._checkpoints.snapshots.get(streak.task)
            passed = snapshot and (snapshot.finished or snapshot.counters.volume > streak.volume)
            if passed or now > streak.restart_at + _LONG_STABLE:
                self._record.end_streak()

    def _handle_damage(self, now: float) -> bool:
        """A task that has yet to start must not start from an earlier point than its neighbours."""
        if not self._checkpoints.forget_unreadable():
            return False
        for name, task in self._record.tasks.items():
            if task.state is TaskState.PENDING:
                self._restart(name, "its latest checkpoint is damaged", Fault.DAMAGED, now)
                return True
        return False

    def _handle_failure(self, now: float) -> bool:
        live = self._record.live_tasks()
        reports = (self._reports.get(placement.epoch) for placement in live.values())
        if not (failed := [each for each in reports if each and each.phase is Phase.FAILED]):
            return False
        report = min(failed, key=lambda each: each.fault not in _CERTAIN)
        name = report.task
        if report.fault is Fault.DAMAGED:
            self._checkpoints.discard_damaged(name, self._checkpoints.snapshots[name])
        reason = f'task "{name}" on worker "{live[name].worker}" failed: {report.error}'
        self._restart(name, reason, report.fault, now)
        return True

    def _handle_loss(self, now: float) -> None:
        """A task that has nowhere else to go is waited for: its worker may only be away."""
        for name, placement in self._record.live_tasks().items():
            if loss := self._detector.loss(placement):
                if self._placer.candidates(name) or self._detector.is_beyond_return(placement):
                    self._restart(name, f'task "{name}" was lost: {loss}', Fault.CRASH, now)
                    return
                self.absence = f'worker "{placement.worker}" to return, for task "{name}" ({loss})'

    def _restart(self, culprit: str, reason: str, fault: Fault, now: float) -> None:
        record, permanent = self._record, fault is Fault.PERMANENT
        preface = "" if fault in _CERTAIN else _reason_to_give_up(record, fault, now)
        if preface is None:
            try:
                self._roll_back(culprit, reason, fault, now)
            except CannotRestoreError as error:
                preface = f"it cannot restart, since {error}; "
            else:
                return
        record.fail_task(culprit)
        self._failure = Ending(JobState.FAILED, preface + reason, permanent)

    def _roll_back(self, culprit: str, reason: str, fault: Fault, now: float) -> None:
        """Restarts the job. Raises CannotRestoreError, changing nothing, if it cannot."""
        record, latest = self._record, self._checkpoints.latest
        emptied = culprit if fault is Fault.START_OVER else None
        snapshots = restore_point(record, latest, emptied)
        number = latest.number if latest and not emptied else None
        recovery = Recovery(round(now - record.submitted_at, 3), reason, number)
        record.extend_streak(_streak_after(record, culprit, fault, now))
        record.roll_back(snapshots, recovery, emptied)
        self._migrator.interrupt("the job restarted", now)
        self._checkpoints.abandon(now)
        self._checkpoints.narrow_to(snapshots)
        self.absence = None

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


class CannotRestoreError(StreamgridError):
    pass


def restore_point(
    record: JobRecord, checkpoint: Checkpoint | None, emptied: str | None = None
) -> dict[str, TaskSnapshot]:
    """The snapshots that the job would go on from. A region that has finished stays finished.

    Task `emptied` has lost its output unpublished, so its region goes back to the beginning.
    """
    snapshots = record.with_finished_regions(checkpoint.snapshots if checkpoint else {})
    if emptied:
        if record.ancestors:
            raise CannotRestoreError(f"its beginning was in job {record.ancestors[-1]}")
        region = next(each for each in record.spec.regions() if emptied in each)
        snapshots = {name: snapshot for name, snapshot in snapshots.items() if name not in region}
    snapshots = record.standing_snapshots(snapshots)
    for name, task in record.tasks.items():
        snapshot = snapshots.get(name)
        if (
            task.may_commit
            and name != emptied
            and not (snapshot and (snapshot.committing or snapshot.finished))
        ):
            raise CannotRestoreError(
                f'task "{name}" may have committed its output, which no intact checkpoint records'
            )
        saved_in = checkpoint.rounds.get(name, 0) if checkpoint and snapshot else 0
        if saved_in < record.stable_rounds.get(name, 0) and not (snapshot and snapshot.finished):
            raise CannotRestoreError(_why_unprotected(record, name))
    if record.ancestors and not checkpoint:
        raise CannotRestoreError(
            f"the state that it took from job {record.ancestors[-1]} is damaged"
        )
    return snapshots


def _why_unprotected(record: JobRecord, name: str) -> str:
    region = next(each for each in record.spec.regions() if name in each)
    for other in region:
        if why_unsaveable := record.spec.tasks[other].why_unsaveable:
            return (
                f'task "{other}" {why_unsaveable}, and "{name}" cannot take back what it has done'
            )
    return f'task "{name}" cannot take back what it has done since any intact checkpoint'


def _reason_to_give_up(record: JobRecord, fault: Fault, now: float) -> str | None:
    """A phrase to put before the failure, if the job has restarted as much as it may."""
    policy, streak = record.spec.recovery, record.streak or RestartStreak(now)
    # A job gets past its failure each time that it starts over, so that count would never run out.
    fresh_starts = sum(each.checkpoint is None for each in record.recoveries)
    if fault is Fault.START_OVER and fresh_starts >= min(policy.restarts, KEPT_RECOVERIES):
        return "after starting over, " if fresh_starts else ""
    if fault is Fault.TRANSIENT and now >= streak.since + policy.deadline:
        return f"after trying for {format_duration(now - streak.since)}, "
    if fault is not Fault.TRANSIENT and streak.crashes >= policy.restarts:
        plural = "" if streak.crashes == 1 else "s"
        return f"after {streak.crashes} restart{plural}, " if streak.crashes else ""
    return None


def _streak_after(record: JobRecord, culprit: str, fault: Fault, now: float) -> RestartStreak:
    """The first restart is at once, and each further one waits twice as long as the last."""
    streak = record.streak or RestartStreak(now)
    delay = streak.restarts and min(_FIRST_DELAY * 2 ** min(streak.restarts - 1, 16), _MAX_DELAY)
    return RestartStreak(
        streak.since,
        culprit,
        record.tasks[culprit].counters.volume,
        restarts=streak.restarts + 1,
        crashes=streak.crashes + (fault is not Fault.TRANSIENT),
        restart_at=now + delay,
    )

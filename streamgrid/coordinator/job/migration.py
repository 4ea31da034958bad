"""A job's migrations: the requests for them, and the phases of the one under way. No I/O.

    PREPARING      the successor loads its code and dials; the task still runs
    COPYING        the task still runs, while its keyed state is copied ahead
    PARKING        the task is told to park at its next safe point
    HANDING_OVER   its snapshot crosses to the successor
    RESUMING       committed: the successor is the task, and connects its streams

Until the commit the predecessor is the task, and aborting costs nothing but the pause.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import JobRecord, MigrationRecord, Placement
from streamgrid.coordinator.job.placement import Placer
from streamgrid.errors import RequestError, suggest
from streamgrid.protocol.assignments import Fault, InstanceReport, Phase
from streamgrid.protocol.status import Migration, TaskState, WorkerState
from streamgrid.scheduling.invocation import Advice
from streamgrid.units import format_duration

PREPARE_TIMEOUT = 30.0
STALL_TIMEOUT = 10.0
"""A hand-over's timeout counts from its last progress, so a slow one may take any time."""
_SLOWEST_ENCODING = 2e6
"""The slowest rate, in bytes a second, at which a runner encodes state. It is silent meanwhile."""
_FIRST_BACKOFF, _MAX_BACKOFF = 5.0, 300.0


class MigrationPhase(Enum):
    PREPARING = "preparing"
    COPYING = "copying its state ahead"
    PARKING = "waiting for a safe point"
    HANDING_OVER = "handing over"
    RESUMING = "reconnecting"


class Commit(NamedTuple):
    pass


class Complete(NamedTuple):
    pause: float | None


class Abort(NamedTuple):
    reason: str
    stranded: bool = False
    """All that stands in the way is that the old worker cannot be reached."""


Verdict = Commit | Complete | Abort | None


class ActiveMigration:
    def __init__(self, record: MigrationRecord, now: float, safe_point_timeout: float) -> None:
        self.phase = MigrationPhase.RESUMING if record.committed else MigrationPhase.PREPARING
        self.copy_seconds: float | None = None
        """For how long keyed state was copied ahead, once that has caught up."""
        self._copy_began: float | None = None
        self._successor = record.target.epoch
        self._since = now
        self._safe_point_timeout = safe_point_timeout
        self._state_received = 0
        self._last_heard: InstanceReport | None = None

    @property
    def is_preparing(self) -> bool:
        return self.phase in (MigrationPhase.PREPARING, MigrationPhase.COPYING)

    def advance(
        self, old: InstanceReport | None, new: InstanceReport | None, now: float
    ) -> Verdict:
        """Takes the latest reports of the predecessor and the successor."""
        if self.phase is MigrationPhase.RESUMING:
            # A path that died since it was prepared must not hold up the move that would escape it.
            pause = new.pause if new else None
            overdue = now - self._since > STALL_TIMEOUT
            finished = new is not None and new.phase is Phase.FINISHED
            return Complete(pause) if pause is not None or finished or overdue else None

        handover = old.handover if old else None
        if handover and handover.successor != self._successor:
            handover = None  # left from an earlier move
        if problem := (new and new.error) or (handover and handover.error):
            return Abort(problem, stranded=new is not None and new.fault is Fault.STRANDED)

        successor_phase = new.phase if new else Phase.STARTING
        received = new.state_received if new else 0
        if successor_phase is Phase.RESTORED:
            self._enter(MigrationPhase.RESUMING, now)
            return Commit()
        if self.is_preparing:
            if old and old.copy and self._copy_began is None:
                self._copy_began = now
            if successor_phase is Phase.PREPARED:
                if self._copy_began is not None:
                    self.copy_seconds = round(now - self._copy_began, 3)
                self._state_received = received
                self._enter(MigrationPhase.PARKING, now)
                return None
            if old and old.copy and received > self._state_received:
                self._state_received = received
                self._enter(MigrationPhase.COPYING, now)
            if self.phase is MigrationPhase.COPYING:
                return self._abort_after(STALL_TIMEOUT, now, "its copy made no progress for")
            return self._abort_after(PREPARE_TIMEOUT, now, "the new worker was not ready within")
        if received > self._state_received or (handover and self.phase is MigrationPhase.PARKING):
            self._state_received = received
            self._enter(MigrationPhase.HANDING_OVER, now)
        if self.phase is MigrationPhase.PARKING:
            silent, self._last_heard = old is self._last_heard, old
            encoding = (
                old.stats.transfer_size / _SLOWEST_ENCODING if silent and old and old.stats else 0
            )
            return self._abort_after(
                self._safe_point_timeout + encoding, now, "it reached no safe point within"
            )
        return self._abort_after(STALL_TIMEOUT, now, "the hand-over made no progress for")

    def _enter(self, phase: MigrationPhase, now: float) -> None:
        self.phase, self._since = phase, now

    def _abort_after(self, limit: float, now: float, reason: str) -> Abort | None:
        return Abort(f"{reason} {format_duration(limit)}") if now - self._since > limit else None


@dataclass
class MigrationRequest:
    task: str
    worker: str
    reason: str
    settled: bool = False
    migration: Migration | None = None
    """This stays None if the task turns out to be on that worker already."""
    error: str | None = None


@dataclass
class Migrator:
    """Makes a job's migrations, one at a time."""

    _record: JobRecord
    _cluster: Cluster
    _placer: Placer
    _reports: Mapping[int, InstanceReport]
    _safe_point_timeout: float
    current: ActiveMigration | None = None
    _requests: deque[MigrationRequest] = field(default_factory=deque)
    """The first request is under way, if any is."""
    _backoffs: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each task, the last delay, and when that ends."""

    @property
    def is_preparing(self) -> bool:
        return self.current is not None and self.current.is_preparing

    def can_move(self, task: str, now: float) -> bool:
        """Whether a scheduler may move `task` now. Users' requests queue, and ignore back-off."""
        _, backoff_ends = self._backoffs.get(task, (0, now))
        return not self._requests and now >= backoff_ends and self._placer.is_movable(task)

    def clear_backoff(self, task: str) -> None:
        self._backoffs.pop(task, None)

    def request(self, task: str, worker: str, reason: str) -> MigrationRequest:
        tasks = self._record.tasks
        if task not in tasks and "via" in task.split("."):
            raise RequestError(
                f'the job has no task "{task}"; a stream with `via` uses its relays together, with '
                "no task to move: `status` lists its paths, and `drain` takes a relay out of use"
            )
        if task not in tasks:
            raise RequestError(f'the job has no task "{task}"; {suggest(task, tasks)}')
        request = MigrationRequest(task, worker, reason)
        if not self._is_met(request) and (objection := self._placer.objection(task, worker)):
            raise RequestError(f'cannot move task "{task}" to "{worker}": {objection}')
        self._requests.append(request)
        return request

    def follow(self, advice: Advice, now: float) -> None:
        """Queues a migration that is advised and still fits, and begins the next in the queue."""
        placer = self._placer
        evictions = [
            replace(advice.placements[name], reason=reason)
            for name, reason in placer.evictions().items()
            if name in advice.placements
        ]
        for move in (*evictions, advice.move):
            if (
                move
                and self.can_move(move.task, now)
                and move.worker in placer.candidates(move.task)
            ):
                self.request(move.task, move.worker, move.reason)
        while self._requests and not self.current and self._take_up(self._requests[0], now):
            pass

    def step(self, now: float) -> str | None:
        """Goes as far as the reports allow.

        If the task is stranded on a worker that cannot be reached, returns the cause. The caller
        must then `retry` by another way, restart the task on the target, or else `abort`.
        """
        if (move := self._record.migration) is None:
            return None
        if self.current is None:  # the record was read back from the store
            self._requests.appendleft(MigrationRequest(move.task, move.target.worker, move.reason))
            self.current = ActiveMigration(move, now, self._safe_point_timeout)
            if not move.committed:
                self.abort("the coordinator restarted", now)
                return None
        old, new = self._reports.get(move.source.epoch), self._reports.get(move.target.epoch)
        verdict = self.current.advance(old, new, now)
        if not move.committed:
            if old and old.phase is Phase.FINISHED:
                verdict = Abort("it finished first")
            elif fate := self._cluster.fate(move.target):
                verdict = Abort(fate)
            elif self.current.phase is MigrationPhase.COPYING and self._is_draining(move.target):
                verdict = Abort(f'worker "{move.target.worker}" began to drain')
        match verdict:
            case Commit():
                self._record.commit_migration()
            case Complete(pause):
                self._complete(pause, now)
            case Abort(reason, stranded=True):
                return reason
            case Abort(reason):
                if new and new.fault is Fault.WORKER:
                    self._placer.avoid(move.target.worker, now)
                self.abort(reason, now)
        return None

    def retry(self, error: str, now: float) -> None:
        """Ends this try. Its request stays first in the queue."""
        self._end(now, error=error)

    def abort(self, error: str, now: float) -> None:
        task = self._end(now, error=error).task
        last_delay, _ = self._backoffs.get(task, (_FIRST_BACKOFF / 2, now))
        delay = min(2 * last_delay, _MAX_BACKOFF)
        self._backoffs[task] = delay, now + delay
        self._settle(error=error)

    def interrupt(self, why: str, now: float) -> None:
        """Ends the migration that is under way. Requests that are queued still stand."""
        if (move := self._record.migration) and move.committed:
            self._complete(None, now)
        elif move:
            self.abort(why, now)

    def abandon(self, why: str, now: float) -> None:
        self.interrupt(why, now)
        while self._requests:
            self._settle(error=why)

    def _is_draining(self, target: Placement) -> bool:
        """A drain would otherwise wait for the rest of the copy, and then for another."""
        return self._cluster.state(target.worker) is WorkerState.DRAINING

    def _is_met(self, request: MigrationRequest) -> bool:
        placement = self._record.tasks[request.task].placement
        return placement is not None and placement.worker == request.worker

    def _take_up(self, request: MigrationRequest, now: float) -> bool:
        """Settles or begins the request. Returns False while its task is still starting."""
        record, task = self._record, self._record.tasks[request.task]
        if self._is_met(request):
            self._settle()
        elif objection := self._placer.objection(request.task, request.worker):
            self._settle(error=objection)
        elif task.placement is None and not record.is_released(request.task):
            self._settle(error="it has not started")
        elif task.placement and task.state is TaskState.RUNNING:
            worker = self._cluster.workers[request.worker]
            move = record.begin_migration(request.task, worker, request.reason)
            self.current = ActiveMigration(move, now, self._safe_point_timeout)
        else:
            return False
        return True

    def _complete(self, pause: float | None, now: float) -> None:
        migration = self._end(now, pause_ms=pause and round(pause * 1000, 1))
        self.clear_backoff(migration.task)
        self._settle(migration=migration)

    def _end(
        self, now: float, *, pause_ms: float | None = None, error: str | None = None
    ) -> Migration:
        move, at = self._record.migration, round(now - self._record.submitted_at, 3)
        assert move
        route = move.task, move.source.worker, move.target.worker
        copy = self.current.copy_seconds if self.current else None
        migration = Migration(*route, move.reason, move.target.epoch, at, pause_ms, error, copy)
        self._record.end_migration(migration)
        self.current = None
        return migration

    def _settle(self, *, migration: Migration | None = None, error: str | None = None) -> None:
        request = self._requests.popleft()
        request.settled, request.migration, request.error = True, migration, error

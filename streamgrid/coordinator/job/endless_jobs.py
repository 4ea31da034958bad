"""Ending an endless job: its sources end, and the rest runs on until it has delivered. No I/O.

What an endless source has sent may exist nowhere else: a broker forgets what is acknowledged, and a
log is rotated away. So the job keeps that data until it is delivered, or until a user discards it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from streamgrid.coordinator.job.checkpoints import Checkpoints
from streamgrid.coordinator.job.commit import release_commits, release_results
from streamgrid.coordinator.job.failover import Failover
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.coordinator.job.placement import Placer
from streamgrid.errors import listing
from streamgrid.pipeline.task_types import BACKLOG, SPOOLING
from streamgrid.protocol.assignments import InstanceReport
from streamgrid.units import format_duration


def endless_sources(job: JobRecord) -> list[str]:
    """Sources that say they never end, and those of unknown length whose every part is wanted.

    That holds for a source that acknowledges as it goes, or feeds only sinks that publish so.
    A command or a connection commits as well, but half of its stream may be worse than none.
    Whatever feeds an orphan carrier counts too, since that task delivers only once its input ends,
    and so does a source that is being recorded by way of a backlog.
    """
    spec = job.spec
    committers = {name for name in job.stable_rounds if spec.tasks[name].resumable}
    feeding_others = spec.upstream(set(spec.sinks()) - committers)
    feeding_orphans = spec.upstream(job.orphan_carriers)
    recorded = spec.upstream(name for name, task in spec.tasks.items() if task.uses == BACKLOG)
    own = {
        name
        for name in _open_ended(job)
        if name in job.endless
        or name in committers
        or name in recorded
        or name not in feeding_others
    }
    return [name for name in spec.sources() if name in own or name in feeding_orphans]


def carriers_of(job: JobRecord) -> set[str]:
    """The tasks that must finish to deliver the endless sources' data, or that check on them."""
    fed = job.spec.downstream(endless_sources(job))
    unfed = (name for name in job.spec.sinks() if not job.spec.tasks[name].inputs)
    needs = {name: set(job.spec.tasks[name].needs.values()) for name in unfed}
    return fed | {name for name, needed in needs.items() if needed and needed <= fed}


def sources_to_end(job: JobRecord) -> list[str]:
    """A source that is known to have an end is left to reach it, as a file must to be unpacked."""
    feeding = job.spec.upstream(carriers_of(job))
    return [name for name in _open_ended(job) if name in feeding]


def takers(job: JobRecord) -> list[str]:
    """The tasks by which endless data has, or may have, come into the job."""

    def has_taken(name: str) -> bool:
        counters = job.tasks[name].counters
        spools = name in job.endless and job.spec.tasks[name].uses in SPOOLING
        takes_untold = spools or _commits_unsaved(job, name)
        return bool(counters.bytes_out or counters.rejected) or (
            takes_untold and not job.has_finished([name])
        )

    return [*filter(has_taken, endless_sources(job)), *job.orphan_carriers]


def is_undelivered(job: JobRecord) -> bool:
    return not job.has_finished(job.spec.downstream(takers(job)))


def is_kept(job: JobRecord) -> bool:
    """Whether the job has ended, and still holds data that it has not delivered."""
    return job.keeps_files or (job.resumable and is_undelivered(job))


def about_kept_files(job: JobRecord) -> Iterator[str]:
    if job.keeps_files:
        paths = [f"{at}:{path}" for at, paths in job.temporary_files.items() for path in paths]
        yield (
            f"it could not deliver all that it had taken, so its unfinished files are kept "
            f"({listing(paths, 10)}); discarding job {job.id} removes them"
        )


def _commits_unsaved(job: JobRecord, name: str) -> bool:
    """Whether the task may acknowledge with no checkpoint, and so while we cannot hear it."""
    if not job.stable_rounds.get(name):
        return False
    return any(job.spec.tasks[each].why_unsaveable for each in job.spec.in_regions_of([name]))


def awaited_server(reports: Iterable[InstanceReport]) -> str | None:
    outages = (
        f'the {each.outage_of} of task "{each.task}" ({each.outage})'
        for each in reports
        if each.outage
    )
    return next(outages, None)


def _open_ended(job: JobRecord) -> list[str]:
    return [
        name
        for name in job.spec.sources()
        if name in job.endless
        or not (job.spec.tasks[name].replayable or job.tasks[name].counters.progress)
    ]


@dataclass
class Draining:
    _record: JobRecord
    _checkpoints: Checkpoints
    _failover: Failover
    _placer: Placer
    _patience: float
    obstacle: str | None = None
    """Why the job cannot deliver at present."""
    _progress: object = None
    _moved_at: float = 0.0
    _has_gone_back: bool = False

    @property
    def is_over(self) -> bool:
        """A job that took nothing publishes nothing, or it might replace a file by an empty one."""
        record = self._record
        has_stopped_taking = self.obstacle or record.has_finished(endless_sources(record))
        return bool(has_stopped_taking) and not is_undelivered(record)

    @property
    def holds_up(self) -> bool:
        """Whether an obstacle keeps the draining job from ending for now."""
        return bool(self.obstacle and self._record.drain) and not self.is_over

    def step(self, reports: Sequence[InstanceReport], now: float) -> None:
        record, checkpoints = self._record, self._checkpoints
        carriers = carriers_of(record)
        has_restarted = self._restart_if_stalled(carriers, reports, now)
        if is_undelivered(record) and not has_restarted:
            if not all(map(record.is_released, carriers)):
                release_results(record, checkpoints, now)
            release_commits(record, reports, carriers, checkpoints, now)

    def _awaited(self, reports: Sequence[InstanceReport]) -> str | None:
        """A worker, a server or a link that is missing, which no restart would bring back."""
        broken = (
            f'a connection between tasks "{each.task}" and "{other}": {cause}'
            for each in reports
            for other, cause in each.connection_errors.items()
        )
        return (
            self._failover.absence
            or self._placer.shortage(released_only=True)
            or awaited_server(each for each in reports if each.inputs)
            or next(broken, None)
        )

    def _restart_if_stalled(
        self, carriers: set[str], reports: Sequence[InstanceReport], now: float
    ) -> bool:
        """Restarts the job once, since a task may hang on input that a restart takes back."""
        tasks = [self._record.tasks[name] for name in sorted(carriers)]
        fed = [each for each in reports if each.task in carriers and each.inputs]
        # A sink that is emptying its spool takes nothing, but its state shrinks.
        held = [each.stats and each.stats.transfer_size for each in fed]
        arrived = [channel.bytes_received for each in fed for channel in each.inputs]
        progress = [(task.state, task.counters.volume) for task in tasks], held, arrived
        missing = self._awaited([each for each in reports if each.task in carriers])
        is_cut = any(each.disconnected or each.silent for each in fed)
        is_done = all(task.may_commit for task in tasks if task.live)
        if progress != self._progress or missing or is_cut or is_done:
            self._progress, self._moved_at = progress, now
        self.obstacle = missing and f"it waits for {missing}"
        if missing or now <= self._moved_at + self._patience:
            return False
        stall = f"nothing has moved for {format_duration(self._patience)}"
        if is_undelivered(self._record) and not self._has_gone_back:
            self._has_gone_back = True
            if self._failover.go_back(f"it is ending, and {stall}", now):
                return True
        problem = self._checkpoints.problem(now)
        self.obstacle = f"{stall} ({problem})" if problem else stall
        return False

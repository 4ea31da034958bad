"""The coordinator's metrics. Jobs are labelled `pipeline`, since `job` is Prometheus's own."""

from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import Metric

from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job_driver import Services
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.measurement.bottleneck import find_limits
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.status import (
    JobState,
    JobStatus,
    JobSummary,
    LimitKind,
    PathStatus,
    TaskState,
    WorkerState,
)
from streamgrid.protocol.worker_names import is_temporary
from streamgrid.transport.metrics_server import counter, gauge

_ENDED_JOBS = 100


class CoordinatorMetrics:
    def __init__(self, jobs: JobManager, services: Services) -> None:
        self._jobs = jobs
        self._services = services
        self._drops: dict[tuple[str, str], tuple[int, int]] = {}
        """The most bytes and gaps that have been shown, by job and source."""

    def health_problem(self) -> str | None:
        return next(filter(None, (driver.trouble for driver in self._jobs.active.values())), None)

    async def metrics(self) -> list[Metric]:
        latest = {job.name: job for job in await self._jobs.summaries(_ENDED_JOBS)}
        drivers = {driver.job.record.spec.name: driver for driver in self._jobs.active.values()}
        active = {name: self._jobs.status(driver.job) for name, driver in drivers.items()}
        limits = {name: find_limits(driver.activities()) for name, driver in drivers.items()}
        limit = gauge(
            "job_limit",
            "1 for the kind of limit that `why` names.",
            "pipeline kind",
            (
                (name, kind, found[0].kind == kind)
                for name, found in limits.items()
                for kind in get_args(LimitKind) * bool(found)
            ),
        )
        specs = {name: driver.job.record.spec for name, driver in drivers.items()}
        jobs = *_jobs(latest, active), limit, *_paths(active, specs)
        lags = _lags(active, {name: driver.job for name, driver in drivers.items()})
        live = lags, *self._dropping(active, specs)
        return [*self._workers(), *self._events(), *jobs, *live, *self._links()]

    def _dropping(self, active: dict[str, JobStatus], specs: dict[str, JobSpec]) -> list[Metric]:
        """A restart takes a source's counts back, but a counter must not fall."""
        shown, self._drops = self._drops, {}
        sizes, gaps = [], []
        for pipeline, job in active.items():
            for name, task in job.tasks.items():
                if specs[pipeline].tasks[name].max_lag:
                    size, count = shown.get((job.id, name), (0, 0))
                    size, count = max(size, task.dropped), max(count, task.gaps)
                    self._drops[job.id, name] = size, count
                    sizes.append((pipeline, name, size))
                    gaps.append((pipeline, name, count))
        return [
            counter("task_dropped_bytes", "What its max_lag has dropped.", "pipeline task", sizes),
            counter("task_gaps", "The gaps that this has left.", "pipeline task", gaps),
        ]

    def _workers(self) -> Iterator[Metric]:
        cluster, now = self._services.cluster, self._services.clock()
        measurements = self._services.monitor.measurements
        names = [name for name in cluster.workers if not is_temporary(name)]
        states = (
            (name, each, cluster.state(name) is each) for name in names for each in WorkerState
        )
        yield gauge("worker_state", "1 for the state that a worker is in.", "worker state", states)
        loads = ((name, measurements.load(name, now)) for name in names)
        yield gauge("worker_busy_cores", "Its cores that are busy with anything.", "worker", loads)
        cores = ((name, measurements.cores.get(name)) for name in names)
        yield gauge("worker_cores", "The cores that it may use.", "worker", cores)

    def _events(self) -> Iterator[Metric]:
        events = self._services.history.events
        ended = ((state, events[state]) for state in JobState if state.ended)
        yield counter("jobs_ended", "Jobs that have ended.", "state", ended)
        moves = ("completed", events["move"]), ("aborted", events["aborted move"])
        yield counter("migrations", "Moves of tasks.", "outcome", moves)
        yield counter("restarts", "Returns of jobs to a checkpoint.", "", [(events["restart"],)])

    def _links(self) -> Iterator[Metric]:
        links = self._services.monitor.links()
        for name, field, help in (
            ("bandwidth", "bandwidth", "A link's latest measurement."),
            ("forecast", "predicted", "Its predicted mean for the next 10 seconds."),
            ("flow", "flow", "What jobs are sending over it."),
        ):
            rows = ((link.source, link.target, getattr(link, field)) for link in links)
            yield gauge(f"link_{name}_bytes_per_second", help, "from to", rows)


def _jobs(latest: dict[str, JobSummary], active: dict[str, JobStatus]) -> Iterator[Metric]:
    states = ((name, each, job.state is each) for name, job in latest.items() for each in JobState)
    yield gauge(
        "job_state", "1 for the state of a pipeline's latest job.", "pipeline state", states
    )
    jobs = active.items()
    waiting = ((name, bool(job.waiting_for)) for name, job in jobs)
    yield gauge("job_waiting", "1 while it waits, as for a worker.", "pipeline", waiting)
    restarts = ((name, job.restarts) for name, job in jobs)
    yield counter("job_restarts", "Its returns to a checkpoint.", "pipeline", restarts)
    held_up = ((name, bool(job.checkpoint_problem)) for name, job in jobs)
    yield gauge("job_checkpoints_held_up", "1 while it is not being saved.", "pipeline", held_up)
    ages = ((name, job.checkpoint and job.elapsed - job.checkpoint.at) for name, job in jobs)
    yield gauge("job_checkpoint_age_seconds", "Since its latest checkpoint.", "pipeline", ages)
    broken = ((name, _unconnected_streams(job)) for name, job in jobs)
    yield gauge("job_unconnected_streams", "Its streams with no connection.", "pipeline", broken)
    # Gauges, because a restart takes them back, and a counter that falls is read as reset to 0.
    for name, field, help in (
        ("input_bytes", "bytes_in", "What a task has taken."),
        ("output_bytes", "bytes_out", "What it has sent."),
        ("flow_bytes_per_second", "flow", "Into it, or out of a source."),
        ("rejected_records", "rejected", "Bad records that it has skipped."),
        ("late_records", "late", "Records that came after their window had closed."),
    ):
        rows = ((p, t, getattr(task, field)) for p, job in jobs for t, task in job.tasks.items())
        yield gauge(f"task_{name}", help, "pipeline task", rows)


def _lags(active: dict[str, JobStatus], jobs: dict[str, Job]) -> Metric:
    rows = (
        (pipeline, name, "true" if jobs[pipeline].lags.never_ends(name) else "false", task.lag)
        for pipeline, job in active.items()
        for name, task in job.tasks.items()
    )
    labels = "pipeline task never_ends"
    return gauge("task_lag_seconds", "The age of the oldest data that a sink awaits.", labels, rows)


def _unconnected_streams(job: JobStatus) -> int:
    """A stream that has ended needs no connection."""
    live = (TaskState.PENDING, TaskState.RUNNING)
    return sum(
        not each.connected
        and all(job.tasks[end].state in live for end in (each.producer, each.consumer))
        for each in job.channels
    )


def _paths(active: dict[str, JobStatus], specs: dict[str, JobSpec]) -> Iterator[Metric]:
    """A series sums a task's instances and a worker's addresses, or there could be very many."""
    series = defaultdict[tuple[str, ...], list[PathStatus]](list)
    for name, job in active.items():
        for channel in job.channels:
            ends = [specs[name].group_of(end) for end in (channel.producer, channel.consumer)]
            for path in channel.paths:
                series[name, *ends, path.uplink or "", path.relay or ""].append(path)
    labels = "pipeline producer consumer uplink relay"
    for family, name, field, help in (
        (gauge, "flow_bytes_per_second", "flow", "What a stream is sending by a path."),
        (gauge, "connections", "connections", "The path's connections."),
        (counter, "sent_bytes", "bytes_sent", "What the job has sent by it."),
        (counter, "resent_bytes", "bytes_resent", "The part of that which was sent before."),
    ):
        rows = ((*key, sum(getattr(p, field) for p in paths)) for key, paths in series.items())
        yield family(f"path_{name}", help, labels, rows)
    down = ((*key, any(p.state.fails for p in paths)) for key, paths in series.items())
    yield gauge("path_down", "1 while it is down or stalled.", labels, down)
    trips = ((key, [p.round_trip for p in paths if p.round_trip]) for key, paths in series.items())
    shortest = ((*key, min(known, default=None)) for key, known in trips)
    yield gauge("path_round_trip_seconds", "Its shortest round trip.", labels, shortest)

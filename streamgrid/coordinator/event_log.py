"""Notices what happens to a job, for its log, its history and the metrics."""

from collections.abc import Iterator

from msgspec.structs import asdict

from streamgrid.coordinator.api import status
from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.outage_log import OutageLog
from streamgrid.coordinator.storage.history_store import History
from streamgrid.logging_setup import log
from streamgrid.measurement.flow_meter import Meter
from streamgrid.protocol import status_text
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.status import MAX_SINKS_APART, Quantity, Sample

_SAMPLE_EVERY = 1.0


class EventLog:
    def __init__(self, job: Job, meter: Meter, history: History) -> None:
        record = job.record
        self._job = job
        self._meter = meter
        self._history = history
        self._log = log.bind(job=record.id)
        self._move, self._attempt = record.migration, record.attempt
        self._checkpoint, self._sampled_at = record.last_checkpoint, 0.0
        self._started = {name for name, task in record.tasks.items() if task.placement}
        self._warned = {name: task.counters.warned for name, task in record.tasks.items()}
        self._outages = OutageLog(job)
        self._ends = _ends(record.id, record.spec)

    def after_step(self, now: float) -> None:
        record, history = self._job.record, self._history
        news = *self._on_move(), *self._on_restart(), *self._on_tasks(), *self._outages.lines(now)
        for text in news:
            history.say(record.id, text)
        if self._checkpoint != (number := record.last_checkpoint):
            self._checkpoint = number
            history.note(Quantity("checkpoint", record.id), Sample(now, number))
        if now >= self._sampled_at + _SAMPLE_EVERY and self._started:
            self._sampled_at = now
            self._sample_flows(now)
        if record.state.ended:
            history.events[record.state] += 1
            history.say(record.id, status_text.headline(status.job_summary(self._job, now)))

    def _sample_flows(self, now: float) -> None:
        """A flow that is not known leaves a gap, since it may well not be 0."""
        meter, placed = self._meter, self._job.record.live_tasks()
        for quantity, names in self._ends.items():
            running = [name for name in names if name in placed]
            if all(meter.knows_flow(name, now) for name in running):
                flow = sum(meter.flow(name, now) for name in running)
                self._history.note(quantity, Sample(now, flow))

    def _on_move(self) -> Iterator[str]:
        record = self._job.record
        before, self._move = self._move, record.migration
        if before and not (self._move and self._move.target == before.target):
            moves = (*record.migrations, *record.aborted_migrations)
            ended = next(move for move in moves if move.epoch == before.target.epoch)
            self._history.events["move" if ended.error is None else "aborted move"] += 1
            self._log.info(
                "task moved" if ended.error is None else "move aborted",
                **{key: value for key, value in asdict(ended).items() if value is not None},
            )
            yield status_text.describe_move(ended)

    def _on_restart(self) -> Iterator[str]:
        record = self._job.record
        new, self._attempt = record.attempt - self._attempt, record.attempt
        for recovery in record.recoveries[-new:] if new else ():
            self._started.difference_update(recovery.tasks or record.tasks)
            self._history.events["restart"] += 1
            self._log.warning("job restarted", **asdict(recovery))
            yield status_text.describe_recovery(recovery, in_full=True)

    def _on_tasks(self) -> Iterator[str]:
        for name, task in self._job.record.tasks.items():
            if task.placement and task.live and name not in self._started:
                self._started.add(name)
                yield f"{name} starts on {task.placement.worker}"
            if (new := task.counters.warned - self._warned[name]) > 0:
                for text in task.counters.warnings[-new:]:
                    yield f"warning from {name}: {text}"
            self._warned[name] = task.counters.warned


def _ends(job: str, spec: JobSpec) -> dict[Quantity, list[str]]:
    """The tasks whose flows make up each quantity. Sinks are kept apart: each may get a copy."""
    sinks = spec.sinks()
    is_apart = 1 < len({*map(spec.group_of, sinks)}) <= MAX_SINKS_APART
    ends = {Quantity("emitted", job): [n for n, task in spec.tasks.items() if not task.inputs]}
    for name in sinks:
        quantity = Quantity("delivered", job, spec.group_of(name) if is_apart else "")
        ends.setdefault(quantity, []).append(name)
    return ends

"""A job as clients see it: its status, its outline, and warnings about its output. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import asdict, replace

from streamgrid.coordinator.api import streams
from streamgrid.coordinator.job.endless_jobs import (
    about_kept_files,
    endless_sources,
    is_kept,
)
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job.migration import MigrationPhase
from streamgrid.measurement.bottleneck import SILENT_AFTER
from streamgrid.measurement.flow_meter import Meter
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import Phase
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import (
    CheckpointStatus,
    CopyProgress,
    Counters,
    JobState,
    JobStatus,
    JobSummary,
    TaskOutline,
    TaskState,
    TaskStatus,
)
from streamgrid.protocol.status_text import describe_max_rate, drop_warnings
from streamgrid.records.windowing.watermarks import lateness_option
from streamgrid.units import format_duration


def job_summary(job: Job, now: float) -> JobSummary:
    record = job.record
    elapsed = max(0.0, round((record.ended_at or now) - record.submitted_at, 3))
    files = record.temporary_files if record.state.ended else {}
    return JobSummary(
        record.id,
        record.spec.name,
        record.state,
        record.error,
        job.waiting_for(now),
        record.submitted_at,
        elapsed,
        record.resumable,
        {worker: list(paths) for worker, paths in sorted(files.items())},
        next(_silent_commands(job), None),
    )


def job_status(job: Job, now: float, meter: Meter | None = None) -> JobStatus:
    def flow(name: str, producer: str | None = None) -> float:
        is_running = record.tasks[name].state is TaskState.RUNNING
        return meter.flow(name, now, producer) if meter and is_running else 0.0

    record, live = job.record, job.record.live_tasks()
    reports = {name: report for name in live if (report := job.report_of(name))}
    tasks = {
        name: TaskStatus(
            task.placement.worker if task.placement else None if task.live else task.home,
            task.state,
            task.counters.bytes_in,
            task.counters.bytes_out,
            task.result,
            task.counters.progress,
            _note(job, name, now),
            task.counters.rejected,
            task.counters.late,
            flow(name),
            connection_errors=reports[name].connection_errors if name in reports else {},
            worker_away=name in live and live[name].worker not in job.cluster.connected,
            lag=job.lags.of(name, now),
            copy=_copy(job, name),
            **_drops(record, name),
        )
        for name, task in record.tasks.items()
    }
    return JobStatus(
        **asdict(job_summary(job, now)),
        scheduler=record.spec.scheduler.uses,
        tasks=tasks,
        channels=[
            replace(channel, flow=flow(channel.consumer, channel.producer))
            for channel in streams.channels(job, now)
        ],
        migrations=list(record.migrations),
        aborted_migrations=list(record.aborted_migrations),
        restarts=record.attempt,
        recoveries=list(record.recoveries),
        checkpoint=_checkpoint_status(job),
        checkpoint_problem=job.checkpoints.problem(now),
        resumed_from=record.ancestors[-1] if record.ancestors else None,
        warnings=[
            *record.warnings,
            *drop_warnings(tasks),
            *_record_warnings(record),
            *_task_warnings(record),
            *about_kept_files(record),
            *_address_warnings(job),
        ],
        endless=bool(endless_sources(record)),
        undelivered=is_kept(record),
        out_of_time=record.out_of_time and record.outcome is not JobState.SUCCEEDED,
    )


def _drops(job: JobRecord, name: str) -> dict[str, Any]:
    """A source shows what the tasks beside it have dropped."""
    if not job.spec.tasks[name].max_lag:
        return {}
    counters = [job.tasks[each].counters for each in job.spec.consumers()[name]]
    latest = (gap for each in counters for gap in each.latest_gaps)
    return {
        "dropped": sum(each.dropped for each in counters),
        "gaps": sum(each.gaps for each in counters),
        "latest_gaps": tuple(sorted(latest, key=lambda gap: gap.began)),
    }


def _checkpoint_status(job: Job) -> CheckpointStatus | None:
    latest = job.checkpoints.latest
    if latest is None or (job.record.outcome and not job.record.resumable):
        return None
    shares = {
        (job.record.spec.group_of(name) if each.inherited else name): each.handles
        for name, each in latest.snapshots.items()
        if each.handles
    }
    size = sum(handle.size for handles in shares.values() for handle in handles)
    return CheckpointStatus(latest.number, round(latest.at - job.record.submitted_at, 3), size)


def outline(job: Job) -> dict[str, TaskOutline]:
    spec = job.record.spec
    sinks = set(spec.sinks())
    return {
        name: TaskOutline(
            task.uses,
            spec.group_of(name),
            task.inputs,
            task.needs,
            job.placer.destinations(name),
            name in sinks,
        )
        for name, task in spec.tasks.items()
    }


def _note(job: Job, name: str, now: float) -> str | None:
    if not (task := job.record.tasks[name]).live:
        return None
    if task.placement is None:
        needed = job.record.spec.tasks[name].needs.values()
        late = [f'"{each}"' for each in needed if each not in job.record.released]
        return f"waiting for {', '.join(late)} to finish" if late else None
    if note := move_note(job, name):
        return note
    if task.placement.worker not in job.cluster.connected:
        return "its worker is not connected to the coordinator"
    if (report := job.report_of(name)) is None:
        return None
    if (silence := now - job.heard_at[report.epoch]) > SILENT_AFTER:
        return f"busy: its runner has not reported for {format_duration(round(silence))}"
    if report.phase is Phase.COMMITTING and not task.may_commit:
        return "waiting for the other tasks before it commits"
    if report.phase is Phase.STARTING and name in job.checkpoints.snapshots:
        return "restoring its saved state"
    if not report.note and job.throttled_outputs(name):
        return f"held back by {describe_max_rate(job.record.spec.max_rate, now)}"
    return report.note


def move_note(job: Job, name: str) -> str | None:
    """Says how far the task's move has come, if it is moving."""
    move, active = job.record.migration, job.migrator.current
    if not (move and active and move.task == name):
        return None
    copy = _describe_copy(_copy(job, name))
    return f'moving to "{move.target.worker}": {active.phase.value}{copy}'


def _copy(job: Job, name: str) -> CopyProgress | None:
    """A report may still tell of a copy that has caught up, or has been aborted."""
    move, active, report = job.record.migration, job.migrator.current, job.report_of(name)
    is_copying = move and move.task == name and active and active.phase is MigrationPhase.COPYING
    return report.copy if report and is_copying else None


def _describe_copy(copy: CopyProgress | None) -> str:
    if not copy:
        return ""
    part = "" if copy.passes == 1 else f" that changed meanwhile (pass {copy.passes})"
    slowed = "; it is slowed so that the copy catches up" if copy.slowed else ""
    return f", {copy.done / max(copy.total, 1):.0%} of {copy.total:,} entries{part}{slowed}"


def _silent_commands(job: Job) -> Iterator[str]:
    for name in job.record.live_tasks():
        if (report := job.report_of(name)) and report.command_silence:
            silence = format_duration(round(report.command_silence))
            yield f'the command of task "{name}" has been silent for {silence}'


def _address_warnings(job: Job) -> Iterator[str]:
    workers = {task.home for task in job.record.tasks.values()}
    return (error for worker, error in job.cluster.address_errors.items() if worker in workers)


def _task_warnings(job: JobRecord) -> Iterator[str]:
    for name, task in job.tasks.items():
        if earlier := task.counters.warned - len(task.counters.warnings):
            yield f'task "{name}" gave {_some(earlier, "earlier warning")}'
        yield from (f'task "{name}": {warning}' for warning in task.counters.warnings)


def _record_warnings(job: JobRecord) -> Iterator[str]:
    groups, specs = defaultdict[str, list[Counters]](list), {}
    for name, task in job.tasks.items():
        groups[group := job.spec.group_of(name)].append(task.counters)
        if (
            group not in specs or job.spec.tasks[name].wiring.rejects
        ):  # a combiner writes no rejects
            specs[group] = job.spec.tasks[name]
    for name, counters in groups.items():
        yield from (f'task "{name}" {each}' for each in _about_task(job, specs[name], counters))


def _about_task(job: JobRecord, spec: TaskSpec, counters: list[Counters]) -> Iterator[str]:
    if rejected := sum(each.rejected for each in counters):
        yield f"skipped {_some(rejected, 'bad record')}{_kept(job, spec.wiring.rejects)}"
    if late := sum(each.late for each in counters):
        yield (
            f"left {_some(late, 'late record')} out of windows that had closed"
            f"{_remedy(spec, late, max(each.lateness for each in counters))}"
            f"{_kept(job, spec.wiring.rejects)}"
        )
    if guarded := sum(each.guarded for each in counters):
        yield (
            f"put a ' before {_some(guarded, 'cell')} that a spreadsheet would run as a formula; "
            "set escape_formulas: false to write such text as it is"
        )
    for field in _in_all(each.unseen for each in counters):
        yield f'saw no record with a value for "{field}"; check the name'
    for field in _in_all(each.keyless for each in counters):
        yield f'sent no record with the field "{field}", which is the key of a task that it feeds'


def _remedy(spec: TaskSpec, late: int, needed: float) -> str:
    if not needed:
        return ""
    may_idle = (value_codec.decode(spec.options).get("window") or {}).get("idle_timeout")
    proviso = ", unless idle_timeout closed the windows" if may_idle else ""
    return f"; {lateness_option(needed)} would have held {'it' if late == 1 else 'them'}{proviso}"


def _in_all(fields: Iterable[tuple[str, ...] | None]) -> list[str]:
    """The fields that every instance names. None stands for one that has had no records."""
    known = [set(each) for each in fields if each is not None]
    return sorted(set.intersection(*known)) if known else []


def _some(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _kept(job: JobRecord, writer: str | None) -> str:
    if not writer:
        return ""
    spec = job.spec.tasks[writer]
    options = value_codec.decode(spec.options)
    place = f"{spec.worker}:{options['path']}" if spec.worker else options["path"]
    if options.get("roll") or job.state is JobState.SUCCEEDED:
        return f"; see {place}"
    return "" if job.state.ended else f"; see {place} once the job ends"

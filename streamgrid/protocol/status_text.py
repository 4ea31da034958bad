"""Statuses in words, the same on a terminal, in a job's log and in the dashboard."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, tzinfo

from streamgrid.errors import listing
from streamgrid.protocol.rate_schedule import RateSchedule
from streamgrid.protocol.status import (
    Candidate,
    Decision,
    JobStatus,
    JobSummary,
    LogLine,
    Migration,
    Recovery,
    TaskStatus,
    Traffic,
    UplinkState,
    UplinkStatus,
    WorkerStatus,
)
from streamgrid.units import format_duration, format_rate, format_size

_NOTICEABLE_COPY = 0.1


def headline(job: JobSummary) -> str:
    verb = "after" if job.state.ended else "for"
    text = f"job {job.name} ({job.id}) {job.state} {verb} {format_duration(job.elapsed)}"
    if job.error:
        return f"{text}: {job.error}"
    return f"{text}, waiting for {job.waiting_for}" if job.waiting_for else text


def remark(job: JobSummary) -> str:
    """Says in one line what is wrong with the job, if anything is."""
    waiting = f"waiting for {job.waiting_for}" if job.waiting_for else ""
    return (job.error or waiting or job.note or "").partition("\n")[0]


def format_lag(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.9995 else format_duration(seconds)


def describe_drops(size: int, gaps: int) -> str:
    return f"dropped {format_size(size)} in {gaps:,} gap{'s' * (gaps != 1)}"


def describe_timeliness(*tasks: TaskStatus) -> str:
    """The longest lag among these tasks, and all that they have dropped. Empty for neither."""
    lag = max((task.lag for task in tasks if task.lag is not None), default=None)
    size, gaps = sum(task.dropped for task in tasks), sum(task.gaps for task in tasks)
    parts = [] if lag is None else [f"lag {format_lag(lag)}"]
    return ", ".join(parts + [describe_drops(size, gaps)] * bool(gaps))


def task_remark(task: TaskStatus, otherwise: str = "") -> str:
    """A task's lag or drops, and then its note if it has one."""
    return "; ".join(filter(None, [describe_timeliness(task), task.note or otherwise]))


def drop_warnings(tasks: Mapping[str, TaskStatus]) -> Iterator[str]:
    for name, task in tasks.items():
        if task.latest_gaps:
            yield (
                f'task "{name}" {describe_drops(task.dropped, task.gaps)} rather than deliver it '
                f"late; the latest gap is {task.latest_gaps[-1]}"
            )


def describe_max_rate(schedule: RateSchedule | None, now: float) -> str:
    rate = schedule.rate_at(now) if schedule else None
    return f"the job's --max-rate of {format_rate(rate)}" if rate else "the job's --max-rate"


def describe_time_limit(max_time: float) -> str:
    return f"it reached its time limit of {format_duration(max_time)}"


def describe_kept(job: JobSummary) -> str:
    """Says what an ended job still takes up room with."""
    count = sum(map(len, job.kept_files.values()))
    files = f"{count} file{'s' * (count != 1)} on {listing(job.kept_files, 3)}" if count else ""
    return " and ".join(filter(None, ["checkpoint" * job.resumable, files]))


def moves_of(status: JobStatus) -> list[Migration]:
    return sorted((*status.migrations, *status.aborted_migrations), key=lambda move: move.epoch)


def describe_move(move: Migration) -> str:
    route = f"from {move.source} to {move.target} at {format_duration(move.at)}"
    if move.error:
        return f"{move.task} did not move {route}: {move.error}"
    pause = "" if move.pause_ms is None else f", pausing {move.pause_ms:.0f} ms"
    copy = f" after copying for {format_duration(move.copy_seconds)}" if move.copy_seconds else ""
    return f"{move.task} moved {route}{copy}{pause}: {move.reason}"


def describe_copies(status: JobStatus) -> list[str]:
    """Describes each task whose keyed state is being copied ahead of a move."""
    return [f"{name} is {task.note}" for name, task in status.tasks.items() if task.copy]


def describe_cost(copy: float, pause: float) -> str:
    """Describes the predicted times of a move. Empty if it has neither."""
    parts = [f"{format_duration(copy)} of copying"] * (copy >= _NOTICEABLE_COPY)
    return " and ".join(parts + [f"a pause of {format_duration(pause)}"] * bool(pause))


def describe_recovery(recovery: Recovery, *, in_full: bool = False) -> str:
    point = f"checkpoint {recovery.checkpoint}" if recovery.checkpoint else "the beginning"
    reason = recovery.reason if in_full else recovery.reason.partition("\n")[0]
    tasks = f" {listing(recovery.tasks, 4)}" if recovery.tasks else ""
    return f"restarted{tasks} from {point} at {format_duration(recovery.at)}: {reason}"


def describe_recoveries(status: JobStatus, told: int) -> Iterator[str]:
    """Describes the restarts after the first `told`. Each traceback is given only once."""
    details = [each.reason.partition("\n")[2] for each in status.recoveries]
    for index in range(max(0, len(details) - status.restarts + told), len(details)):
        is_new = details[index] not in details[:index]
        yield describe_recovery(status.recoveries[index], in_full=is_new)


def describe_connection_errors(errors: dict[str, str]) -> str | None:
    """Describes the first of a task's broken streams, if it has any."""
    return next((f'no connection with "{task}": {cause}' for task, cause in errors.items()), None)


def describe_outage(worker: str, uplink: UplinkStatus, *, in_full: bool = False) -> str:
    """Describes an uplink that is not up."""
    subject = f"uplink {uplink.device} of {worker}"
    if uplink.state is UplinkState.SPENT:
        return f"{subject} has used its monthly budget"
    cause = f": {uplink.error}" if in_full and uplink.error else ""
    return f"{subject} is {uplink.state}{cause}"


def describe_verdict(decision: Decision) -> str:
    verb = {"place": "goes to", "move": "moves to", "stay": "stays on"}[decision.action]
    text = f"{decision.task} {verb} {decision.worker}" + " (aborted)" * decision.aborted
    return f"{text}: {decision.reason}" if decision.reason else text


def describe_candidate(candidate: Candidate) -> str:
    where = ", ".join(f"{task} on {worker}" for task, worker in candidate.placement.items())
    if candidate.flow is None:
        return f"{where}: {candidate.limit}"
    cost = describe_cost(candidate.copy, candidate.pause)
    limit = f", limited by {candidate.limit}" if candidate.limit else ""
    return f"{where or 'as it is'}: {format_rate(candidate.flow)}{cost and f' after {cost}'}{limit}"


def describe_grounds(decision: Decision) -> list[str]:
    """Describes a decision's candidates, and what came of the decision."""
    lines = [*map(describe_candidate, decision.candidates)]
    if decision.flow is not None:
        predicted, realised = map(_gain, (decision.predicted_gain, decision.realised_gain))
        lines.append(
            f"flow {format_rate(decision.flow)}; gain predicted {predicted}, realised {realised}"
        )
    return lines


def describe_load(worker: WorkerStatus) -> str:
    return "-" if worker.load is None else f"{worker.load:.1f} of {worker.cores}"


def duties(worker: WorkerStatus) -> list[str]:
    return [*worker.tasks, *(f"(relays {job})" for job in worker.relaying)]


def describe_traffic(traffic: Traffic | None) -> tuple[str, str, str]:
    """Returns the sending rate, the receiving rate, and this month's total."""
    if traffic is None:
        return "-", "-", "-"
    cap = f" of {format_rate(traffic.max_rate)}" if traffic.max_rate else ""
    budget = "" if traffic.monthly_budget is None else f" of {format_size(traffic.monthly_budget)}"
    return (
        format_rate(traffic.sending) + cap,
        format_rate(traffic.receiving) + cap,
        format_size(traffic.sent + traffic.received) + budget,
    )


def uplink_rows(workers: Iterable[WorkerStatus]) -> Iterator[tuple[str, ...]]:
    """Yields each uplink's worker, device, state and traffic, and a remark."""
    for worker in workers:
        for uplink in worker.uplinks:
            notes = (
                "backup" * uplink.backup,
                "reaches the coordinator" * uplink.control,
                uplink.error,
            )
            note = "; ".join(filter(None, notes))
            yield worker.name, uplink.device, uplink.state, *describe_traffic(uplink.traffic), note


def _gain(gain: float | None) -> str:
    return "-" if gain is None else f"{'-' if gain < 0 else '+'}{format_rate(abs(gain))}"


def describe_time(at: float, zone: tzinfo | None = None) -> str:
    """The default zone is this machine's."""
    return f"{datetime.fromtimestamp(at, UTC).astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"


def describe_line(line: LogLine, zone: tzinfo | None = None) -> str:
    return f"{describe_time(line.time, zone)} [{line.worker or 'coordinator'}] {line.text}"

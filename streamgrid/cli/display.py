"""Reports on standard output: JSON for programs, aligned text for people."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, time
from typing import Any

import click
import msgspec

from streamgrid.cli.common import printable
from streamgrid.protocol.status import (
    Candidate,
    Decision,
    JobStatus,
    Migration,
    Recovery,
    TaskStatus,
)
from streamgrid.units import format_duration, format_rate, format_size


def print_json(value: object) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def if_known(value: float | None, spell: Callable[[float], str]) -> str:
    return "-" if value is None else spell(value)


def print_status(status: JobStatus) -> None:
    click.echo(printable(headline(status)))
    print_table(
        ("TASK", "WORKER", "STATE", "IN", "OUT", ""),
        (
            (name, task.worker or "-", task.state, *_volumes(task), task.note or result_text(task))
            for name, task in status.tasks.items()
        ),
    )
    for migration in moves_of(status)[-10:]:
        click.echo(printable(describe_move(migration)))
    for recovery in status.recoveries[-5:]:
        click.echo(printable(describe_recovery(recovery)))
    if checkpoint := status.checkpoint:
        age = format_duration(max(0.0, status.elapsed - checkpoint.at))
        when = f"{age} before it ended" if status.state.ended else f"{age} ago"
        size = format_size(checkpoint.state_bytes)
        click.echo(f"checkpoint {checkpoint.number}: {size} of state, {when}")
    if status.checkpoint_problem:
        click.echo(printable(f"checkpoints are held up: {status.checkpoint_problem}"))
    for warning in status.warnings:
        click.echo(printable(f"warning: {warning}"))
    if status.resumable:
        click.echo(how_to_resume(status))


def headline(status: JobStatus) -> str:
    verb = "after" if status.state.ended else "for"
    text = (
        f"job {status.name} ({status.id}) {status.state} {verb} {format_duration(status.elapsed)}"
    )
    if status.error:
        return f"{text}: {status.error}"
    return f"{text}, waiting for {status.waiting_for}" if status.waiting_for else text


def moves_of(status: JobStatus) -> list[Migration]:
    return sorted((*status.migrations, *status.aborted_migrations), key=lambda move: move.epoch)


def describe_move(move: Migration) -> str:
    route = f"from {move.source} to {move.target} at {format_duration(move.at)}"
    if move.error:
        return f"{move.task} did not move {route}: {move.error}"
    pause = "" if move.pause_ms is None else f", pausing {move.pause_ms:.0f} ms"
    return f"{move.task} moved {route}{pause}: {move.reason}"


def describe_recovery(recovery: Recovery) -> str:
    point = f"checkpoint {recovery.checkpoint}" if recovery.checkpoint else "the beginning"
    reason = recovery.reason.partition("\n")[0]
    return f"restarted from {point} at {format_duration(recovery.at)}: {reason}"


def how_to_resume(status: JobStatus) -> str:
    return (
        f"to go on: `streamgrid submit FILE --resume {status.id}`; "
        f"to discard its state and unfinished files: `streamgrid cancel {status.id}`"
    )


def describe_decision(decision: Decision) -> str:
    verb = {"place": "goes to", "move": "moves to", "stay": "stays on"}[decision.action]
    headline = f"{format_duration(decision.at)}: {decision.task} {verb} {decision.worker}"
    headline += " (aborted)" if decision.aborted else ""
    lines = [f"{headline}: {decision.reason}" if decision.reason else headline]
    lines += map(_describe_candidate, decision.candidates)
    if decision.flow is not None:
        gains = decision.predicted_gain, decision.realised_gain
        predicted, realised = (if_known(gain, _format_gain) for gain in gains)
        lines.append(
            f"flow {format_rate(decision.flow)}; gain predicted {predicted}, realised {realised}"
        )
    return "\n  ".join(lines)


def _describe_candidate(candidate: Candidate) -> str:
    where = ", ".join(f"{task} on {worker}" for task, worker in candidate.placement.items())
    if candidate.flow is None:
        return f"{where}: {candidate.limit}"
    pause = f" after a pause of {format_duration(candidate.pause)}" if candidate.pause else ""
    limit = f", limited by {candidate.limit}" if candidate.limit else ""
    return f"{where or 'as it is'}: {format_rate(candidate.flow)}{pause}{limit}"


def _format_gain(gain: float) -> str:
    return f"{'-' if gain < 0 else '+'}{format_rate(abs(gain))}"


def result_text(task: TaskStatus) -> str:
    if task.result is None:
        return ""
    text = json.dumps(_jsonable(task.result), ensure_ascii=False)
    return f"returned {text}" if len(text) <= 200 else f"returned {text[:200]}... (see --json)"


def _volumes(task: TaskStatus) -> tuple[str, str]:
    return format_size(task.bytes_in), format_size(task.bytes_out)


def _jsonable(value: Any) -> Any:
    """A task may return anything that the value codec carries, which is more than JSON does."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.fields(value)
        return {field.encode_name: _jsonable(getattr(value, field.name)) for field in fields}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {str(_jsonable(key)): _jsonable(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_jsonable(item) for item in value]
    return value.isoformat() if isinstance(value, date | time) else str(value)

"""Reports on standard output: JSON for programs, aligned text for people."""

import base64
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, time
from fractions import Fraction
from typing import Any

import click
import msgspec

from streamgrid.errors import printable
from streamgrid.protocol import path_text
from streamgrid.protocol.status import Decision, Fit, JobStatus, TaskStatus
from streamgrid.protocol.status_text import (
    describe_grounds,
    describe_move,
    describe_recovery,
    describe_verdict,
    headline,
    moves_of,
    task_remark,
)
from streamgrid.records.number_spelling import written
from streamgrid.units import format_duration, format_size

START_OVER = "to go on: run it again, with a longer --max-time if it has to start over"
_LARGEST_NUMBER = 10**4300
"""Python neither writes nor reads a longer integer as JSON."""
_MOST_DECIMAL_BITS = 2**18
"""Writing an integer in decimal takes time by the square of its length."""


class Validation(msgspec.Struct, frozen=True):
    valid: bool
    error: str | None
    tasks: dict[str, Fit] | None
    """None if the workers were not checked."""


class TaskType(msgspec.Struct, frozen=True):
    name: str
    summary: str
    movable: bool
    options: dict[str, Any]
    """The JSON Schema of its options."""


def print_json(value: object) -> None:
    click.echo(json.dumps(_jsonable(value), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo("\n".join(tabulate(headings, rows)))


def tabulate(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [[printable(cell).replace("\n", " ") for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def if_known(value: float | None, formatter: Callable[[float], str]) -> str:
    return "-" if value is None else formatter(value)


def print_status(status: JobStatus) -> None:
    click.echo(printable(headline(status)))
    print_table(
        ("TASK", "WORKER", "STATE", "IN", "OUT", ""),
        (
            (
                name,
                task.worker or "-",
                task.state,
                *_volumes(task),
                task_remark(task, result_text(task)),
            )
            for name, task in status.tasks.items()
        ),
    )
    if paths := [*path_text.rows(status)]:
        print_table(path_text.HEADINGS, paths)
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
    elif advice := how_to_start_over(status):
        click.echo(advice)


def how_to_start_over(status: JobStatus) -> str | None:
    """For a job that its time limit has ended, and that cannot be resumed."""
    if not (status.out_of_time and status.state.ended):
        return None
    return START_OVER if status.state == "failed" else "to go on: start a new job"


def how_to_resume(status: JobStatus) -> str:
    cancelling = (
        "to deliver what it has taken and end it"
        if status.undelivered
        else "to discard its state and unfinished files"
    )
    return (
        f"to go on: `streamgrid submit FILE --resume {status.id}`; "
        f"{cancelling}: `streamgrid cancel {status.id}`"
    )


def describe_decision(decision: Decision) -> str:
    verdict = f"{format_duration(decision.at)}: {describe_verdict(decision)}"
    return "\n  ".join([verdict, *describe_grounds(decision)])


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
    if isinstance(value, int) and abs(value) >= _LARGEST_NUMBER:
        return written(value) if value.bit_length() <= _MOST_DECIMAL_BITS else hex(value)
    if isinstance(value, Fraction):
        return "/".join(map(written, value.as_integer_ratio())).removesuffix("/1")
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    if isinstance(value, Mapping):
        return {str(_jsonable(key)): _jsonable(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [_jsonable(item) for item in value]
    return value.isoformat() if isinstance(value, date | time) else str(value)

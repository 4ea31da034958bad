"""`submit`, `status`, `wait`, `stop`, `cancel` and `jobs`: the life of a job on a cluster."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgrid.cli.shared_options import (
    FILE,
    Remote,
    drop_state_option,
    json_option,
    max_rate_option,
    max_time_option,
    say,
    scheduler_option,
    talks_to_coordinator,
)
from streamgrid.errors import RequestError
from streamgrid.units import format_duration, parse_duration

if TYPE_CHECKING:
    from streamgrid.client import AsyncClient
    from streamgrid.protocol.rate_schedule import RateSchedule
    from streamgrid.protocol.status import JobStatus, JobSummary

_TIME_TO_FAIL = 0.5
"""Lets a job that has not started fail, and say why, before the client gives up on it."""
_EXPLAIN_AFTER = 10.0
_timeout_option = partial(click.option, "--timeout", type=parse_duration, metavar="DURATION")


@click.command()
@click.argument("file", type=FILE)
@scheduler_option
@click.option("--wait", is_flag=True, help="Follow the job, and exit as it ends. Ctrl-C detaches.")
@_timeout_option(help="Fail the job if it has not started by then. With --wait, also stop waiting.")
@click.option("--resume", metavar="JOB", help="Go on from a stopped or failed job's checkpoint.")
@drop_state_option
@max_rate_option
@max_time_option
@json_option
@talks_to_coordinator
def submit(
    remote: Remote,
    file: Path,
    scheduler: str | None,
    wait: bool,
    timeout: float | None,
    resume: str | None,
    drop_state: tuple[str, ...],
    max_rate: "RateSchedule | None",
    max_time: float | None,
    as_json: bool,
) -> None:
    """Start a pipeline on the cluster, and print the job's id."""
    from streamgrid.cli import display
    from streamgrid.client import validation
    from streamgrid.client.async_client import submit_loaded
    from streamgrid.pipeline.plan import checkpoint_warnings
    from streamgrid.protocol.status import LINKS_TO_BE_MEASURED, TASKS_TO_START

    pipeline = validation.load(file, local=False, scheduler=scheduler)
    pipeline = pipeline.limited(max_rate, max_time)
    for warning in checkpoint_warnings.warnings(pipeline.spec):
        say(f"warning: {warning}")

    async def start(client: "AsyncClient") -> "JobStatus":
        return await client.status(
            await submit_loaded(client, pipeline, timeout, resume, drop_state)
        )

    status = remote.ask(start)
    if not as_json:
        click.echo(status.id)
    if wait:
        _follow(remote, status.id, as_json, timeout and timeout + _TIME_TO_FAIL)
        return
    if as_json:
        display.print_json(status)
    for warning in status.warnings:
        say(f"warning: {warning}")
    if status.waiting_for not in (None, LINKS_TO_BE_MEASURED, TASKS_TO_START):
        say(f"waiting for {status.waiting_for}")


@click.command()
@click.argument("job")
@json_option
@talks_to_coordinator
def status(remote: Remote, job: str, as_json: bool) -> None:
    """Show a job. JOB is an id, or a pipeline's name for its latest job."""
    from streamgrid.cli import display

    found = remote.ask(lambda client: client.status(job))
    (display.print_json if as_json else display.print_status)(found)


@click.command()
@click.argument("job")
@_timeout_option(help="Stop waiting, and leave the job as it is.")
@json_option
@talks_to_coordinator
def wait(remote: Remote, job: str, timeout: float | None, as_json: bool) -> None:
    """Follow a job, and exit as it ends. Ctrl-C only detaches."""
    _follow(remote, job, as_json, timeout)


@click.command()
@click.argument("job")
@click.option("--now", is_flag=True, help="Stop at the latest checkpoint, without making another.")
@json_option
@talks_to_coordinator
def stop(remote: Remote, job: str, now: bool, as_json: bool) -> None:
    """Save a job and halt it, for `submit --resume`."""
    from streamgrid.cli import display
    from streamgrid.protocol import status_text

    ended = remote.ask(
        _with_hint(
            job,
            lambda client, job: client.stop(job, now=now),
            "if a job can be resumed at all, --now stops it at its latest checkpoint",
            "--now stops at the latest checkpoint, and what was done since is then done again",
        ),
        lambda: "the job still stops once it is saved; --now stops it at its latest checkpoint",
    )
    if as_json:
        display.print_json(ended)
    if ended.state != "stopped":
        raise RequestError(f"too late to stop: {status_text.headline(ended)}")
    say(status_text.headline(ended))
    if ended.resumable:
        say(display.how_to_resume(ended))


@click.command()
@click.argument("job")
@click.option("--discard", is_flag=True, help="End even an endless job without delivering.")
@json_option
@talks_to_coordinator
def cancel(remote: Remote, job: str, discard: bool, as_json: bool) -> None:
    """End a job for good, and remove its checkpoints and unfinished output.

    An endless job first delivers what it has taken.
    """
    from streamgrid.cli import display
    from streamgrid.protocol import status_text

    ended = remote.ask(
        _with_hint(
            job,
            lambda client, job: client.cancel(job, discard=discard),
            "--discard ends it all the same, and loses that data",
            "--discard ends the job at once, and loses that data",
        ),
        lambda: "the job still ends once it has delivered; --discard ends it at once",
    )
    if as_json:
        display.print_json(ended)
    if ended.state != "cancelled":
        raise RequestError(f"too late to cancel: {status_text.headline(ended)}")
    for warning in ended.warnings if ended.endless else ():
        say(f"warning: {warning}")
    say(status_text.headline(ended))


def _with_hint(
    job: str,
    request: "Callable[[AsyncClient, str], Awaitable[JobStatus]]",
    if_refused: str,
    if_slow: str,
) -> "Callable[[AsyncClient], Awaitable[JobStatus]]":
    """Names the flag that overrides a refusal or a wait, since the coordinator knows no flags."""
    import asyncio

    waiting = f"waiting for the data that is on its way; see `streamgrid why {job}`; {if_slow}"

    async def ask(client: "AsyncClient") -> "JobStatus":
        found = await client.status(job)
        notice = asyncio.get_running_loop().call_later(_EXPLAIN_AFTER, say, waiting)
        try:
            return await request(client, found.id)
        except RequestError as refusal:
            raise RequestError(f"{refusal}; {if_refused}") from None
        finally:
            notice.cancel()

    return ask


@click.command()
@click.option(
    "--limit",
    type=click.IntRange(0, 10**6),
    default=50,
    metavar="N",
    show_default=True,
    help="How many of the latest to list, beside all that are active.",
)
@click.option(
    "--kept", is_flag=True, help="List instead every ended job that keeps a checkpoint or files."
)
@json_option
@talks_to_coordinator
def jobs(remote: Remote, limit: int, kept: bool, as_json: bool) -> None:
    """List the latest jobs, and all that are active."""
    from streamgrid.cli import display
    from streamgrid.protocol import status_text

    async def ask(client: "AsyncClient") -> "tuple[list[JobSummary], list[JobSummary]]":
        keeping = await client.jobs(kept=True)
        return keeping if kept else await client.jobs(limit), keeping

    found, keeping = remote.ask(ask)
    if as_json:
        display.print_json(found)
        return
    rows = (
        (
            job.id,
            job.name,
            job.state,
            status_text.describe_time(job.submitted_at),
            format_duration(job.elapsed),
            status_text.describe_kept(job),
            status_text.remark(job),
        )
        for job in found
    )
    display.print_table(("ID", "NAME", "STATE", "SUBMITTED", "TIME", "KEEPS", ""), rows)
    if {job.id for job in keeping} - {job.id for job in found}:
        say("older jobs keep checkpoints or files; --kept lists them")


def _follow(remote: Remote, job: str, as_json: bool, timeout: float | None) -> None:
    from streamgrid.cli.progress import ProgressFollower

    with ProgressFollower() as follower:
        ended = remote.follow(
            lambda client: follower.follow(client, job, timeout),
            lambda: f"detached, and the job goes on\nto end it: `streamgrid cancel {job}`",
        )
    follower.conclude(ended, as_json)

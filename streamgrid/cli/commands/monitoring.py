"""`why`, `decisions`, `top`, `logs` and `tap`: what is happening, and why."""

import json
import math
import os
import sys
from typing import TYPE_CHECKING, Any

import click

from streamgrid.cli.shared_options import Remote, json_option, say, talks_to_coordinator
from streamgrid.errors import printable
from streamgrid.units import format_duration, parse_duration

if TYPE_CHECKING:
    from streamgrid.client import AsyncClient


@click.command()
@click.argument("job")
@json_option
@talks_to_coordinator
def why(remote: Remote, job: str, as_json: bool) -> None:
    """Say what limits a job now, and what would help."""
    from streamgrid.cli import display

    explanation = remote.ask(lambda client: client.why(job))
    if as_json:
        display.print_json(explanation)
    else:
        click.echo(printable("\n".join(explanation.lines)))


@click.command()
@click.argument("job")
@click.option(
    "--limit",
    type=click.IntRange(1, 10_000),
    default=20,
    show_default=True,
    help="How many of the latest.",
)
@json_option
@talks_to_coordinator
def decisions(remote: Remote, job: str, limit: int, as_json: bool) -> None:
    """Show what a job's scheduler decided, and what came of it."""
    from streamgrid.cli import display

    found = remote.ask(lambda client: client.decisions(job, limit))
    if as_json:
        display.print_json(found)
        return
    for decision in found:
        click.echo(printable(display.describe_decision(decision)))
    if not found:
        say("its scheduler has decided nothing")


@click.command()
@click.option("--once", is_flag=True, help="Print one picture, as it does without a terminal.")
@json_option
@talks_to_coordinator
def top(remote: Remote, once: bool, as_json: bool) -> None:
    """Show workers, jobs, flows and moves, live. q quits."""
    from streamgrid.cli import display, top_view

    if as_json:
        display.print_json(remote.ask(top_view.gather))
    elif once or not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        click.echo("\n".join(top_view.draw(remote.ask(top_view.gather))))
    else:
        remote.ask(top_view.show_live, reconnect_for=math.inf)


@click.command()
@click.argument("job")
@click.option(
    "-f",
    "--follow/--no-follow",
    default=True,
    help="Go on until the job ends, which is the default. Ctrl-C only detaches.",
)
@click.option(
    "-n", "--tail", type=click.IntRange(0, 10**6), metavar="N", help="Begin with the last N lines."
)
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each.")
@talks_to_coordinator
def logs(remote: Remote, job: str, follow: bool, tail: int | None, as_json: bool) -> None:
    """Show what a job prints on every worker, and what happens to it."""
    from msgspec.structs import asdict

    from streamgrid.protocol.status_text import describe_line

    async def show(client: "AsyncClient") -> None:
        async for line in client.logs(job, follow=follow, tail=tail):
            text = printable(describe_line(line))
            click.echo(_json_line(asdict(line)) if as_json else text)

    (remote.follow if follow else remote.ask)(show, lambda: "detached, and the job goes on")


@click.command()
@click.argument("job")
@click.argument("task")
@click.option("-n", "--count", type=int, default=10, metavar="N", show_default=True)
@click.option(
    "--timeout",
    type=parse_duration,
    default="10s",
    metavar="DURATION",
    show_default=True,
    help="Make do with fewer after this.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one list, not a line for each.")
@talks_to_coordinator
def tap(remote: Remote, job: str, task: str, count: int, timeout: float, as_json: bool) -> None:
    """Print a sample of what a task sends, or of what a sink takes."""
    from streamgrid.cli import display

    records = remote.ask(lambda client: client.tap(job, task, count=count, timeout=timeout))
    if as_json:
        display.print_json(records)
    for record in () if as_json else records:
        click.echo(_json_line(record))
    if not records:
        say(f"nothing passed in {format_duration(timeout)}; `streamgrid why {job}` may say why")


def _json_line(value: Any) -> str:
    """Readable in any language, with whatever is not printable escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)

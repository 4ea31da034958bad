"""Commands about workers and links, and moving tasks among them."""

import click

from streamgrid.cli.common import Remote, json_option, say, talks_to_coordinator
from streamgrid.units import format_duration, format_rate


@click.command()
@json_option
@talks_to_coordinator
def workers(remote: Remote, as_json: bool) -> None:
    """List the workers."""
    from streamgrid.cli import display

    found = remote.ask(lambda client: client.workers())
    if as_json:
        display.print_json(found)
        return
    rows = (
        (w.name, w.state, w.address, ",".join(map("=".join, w.labels.items())), " ".join(w.tasks))
        for w in found
    )
    display.print_table(("NAME", "STATE", "ADDRESS", "LABELS", "TASKS"), rows)


@click.command()
@click.option("--measure", is_flag=True, help="Measure every link first.")
@json_option
@talks_to_coordinator
def links(remote: Remote, measure: bool, as_json: bool) -> None:
    """List the measured links between workers."""
    from streamgrid.cli import display

    found = remote.ask(lambda client: client.links(measure=measure))
    if as_json:
        display.print_json(found)
        return
    rows = (
        (
            link.source,
            link.target,
            format_rate(link.bandwidth),
            format_rate(link.predicted),
            format_duration(link.age),
            link.error or "",
        )
        for link in found
    )
    display.print_table(("FROM", "TO", "LATEST", "60 S MEAN", "AGE", ""), rows)
    if not found and not measure:
        say("no scheduler has needed a link measured yet; --measure measures them all")


@click.command()
@click.argument("job")
@click.argument("task")
@click.argument("worker")
@json_option
@talks_to_coordinator
def migrate(remote: Remote, job: str, task: str, worker: str, as_json: bool) -> None:
    """Move a running task, and return once it has moved."""
    from streamgrid.cli import display

    move = remote.ask(lambda client: client.migrate(job, task, worker), lambda: "the move goes on")
    if as_json:
        display.print_json(move)
    say(display.describe_move(move) if move else f"{task} is already on {worker}")


@click.command()
@click.argument("worker")
@click.option("--undo", is_flag=True, help="Let the worker take tasks again.")
@json_option
@talks_to_coordinator
def drain(remote: Remote, worker: str, undo: bool, as_json: bool) -> None:
    """Move every task off a worker, and give it no new ones.

    Fails, naming them, if tasks remain that cannot move.
    """
    from streamgrid.cli import display

    moves = remote.ask(lambda client: client.drain(worker, undo=undo), lambda: "the drain goes on")
    if as_json:
        display.print_json(moves)
    for move in moves:
        say(display.describe_move(move))
    say(f"{worker} takes tasks again" if undo else f"{worker} is drained, and can be stopped")


COMMANDS = (workers, links, migrate, drain)

"""`migrate` and `drain`: moving tasks by hand."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

import click

from streamgrid.cli.shared_options import Remote, json_option, say, talks_to_coordinator
from streamgrid.errors import RequestError, StreamgridError

if TYPE_CHECKING:
    from streamgrid.client import AsyncClient
    from streamgrid.protocol.status import Migration

_POLL = 0.5


@click.command()
@click.argument("job")
@click.argument("task")
@click.argument("worker")
@json_option
@talks_to_coordinator
def migrate(remote: Remote, job: str, task: str, worker: str, as_json: bool) -> None:
    """Move a running task, and return once it has moved."""
    from streamgrid.cli import display
    from streamgrid.protocol import status_text

    async def only_job() -> list[str]:
        return [job]

    async def ask(client: "AsyncClient") -> "Migration | None":
        async with _telling_of_copies(client, only_job):
            return await client.migrate(job, task, worker)

    move = remote.ask(ask, lambda: "the move goes on")
    if as_json:
        display.print_json(move)
    say(status_text.describe_move(move) if move else f"{task} is already on {worker}")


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
    from streamgrid.protocol import status_text

    async def ask(client: "AsyncClient") -> "list[Migration]":
        async def jobs_there() -> set[str]:
            there = (each for each in await client.workers() if each.name == worker)
            return {task.partition("/")[0] for each in there for task in each.tasks}

        try:
            async with _telling_of_copies(client, jobs_there):
                return await client.drain(worker, undo=undo)
        except RequestError as refusal:
            states = {each.name: each.state for each in await client.workers()}
            if states.get(worker) != "draining":
                raise
            raise RequestError(f"{refusal}\n--undo lets it take tasks again") from None

    moves = remote.ask(ask, lambda: "the drain goes on")
    if as_json:
        display.print_json(moves)
    for move in moves:
        say(status_text.describe_move(move))
    say(f"{worker} takes tasks again" if undo else f"{worker} is drained, and can be stopped")


@asynccontextmanager
async def _telling_of_copies(
    client: "AsyncClient", jobs: Callable[[], Awaitable[Iterable[str]]]
) -> AsyncIterator[None]:
    """Says how far each copy of keyed state in these jobs has come, while the block runs."""
    import asyncio

    from streamgrid.cli.copy_news import CopyNews

    async def tell() -> None:
        news = CopyNews()
        while True:
            await asyncio.sleep(_POLL)
            with suppress(StreamgridError):  # which is for the block's own request to report
                for job in await jobs():
                    for line in news.lines(await client.status(job)):
                        say(line)

    telling = asyncio.create_task(tell())
    try:
        yield
    finally:
        telling.cancel()
        await asyncio.wait([telling])

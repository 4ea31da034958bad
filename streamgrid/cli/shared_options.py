"""What commands share: options, exit statuses, and a way to run their coroutines."""

import math
import signal
from collections.abc import Awaitable, Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from streamgrid.errors import ConfigError, StreamgridError, printable

if TYPE_CHECKING:
    from streamgrid.client import AsyncClient
    from streamgrid.protocol.rate_schedule import RateSchedule

T = TypeVar("T")
Callback = TypeVar("Callback", bound=Callable[..., Any])

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130
FILE = click.Path(path_type=Path)


class Commands(click.Group):
    """Turns our errors into a message and an exit status, and lists commands in our order."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StreamgridError as error:
            say(str(error))
            ctx.exit(BAD_USAGE if isinstance(error, ConfigError) else FAILED)
        except KeyboardInterrupt as interrupt:
            say(f"interrupted: {interrupt}" if interrupt.args else "interrupted")
            ctx.exit(INTERRUPTED)


def say(message: str) -> None:
    """Writes a message for people to stderr. Standard output is kept for data."""
    click.echo(printable(message), err=True)


def parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ConfigError(f'the label "{text}" is not of the form KEY=VALUE')
    return key, value


def split_task_types(flags: tuple[str, ...]) -> tuple[str, ...] | None:
    return tuple(each.strip() for text in flags for each in text.split(",")) or None


def check_task_types(patterns: tuple[str, ...]) -> None:
    from streamgrid import plugins, tasks
    from streamgrid.pipeline import allowlist

    allowlist.check(patterns, {*tasks.BUILTINS, *plugins.installed(plugins.TASKS)})


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, SIGTERM and, unless it is ignored as under nohup, a closed terminal."""
    hangup = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


def complete(work: Awaitable[T], if_interrupted: Callable[[], str] = lambda: "") -> T:
    """Runs `work`. A stop signal cancels it, and lets it clean up."""
    import asyncio

    import uvloop

    async def main() -> T:
        task = asyncio.ensure_future(work)
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        return await task

    try:
        return uvloop.run(main())
    except asyncio.CancelledError:
        raise KeyboardInterrupt(*filter(None, [if_interrupted()])) from None


class Remote(NamedTuple):
    """The coordinator that a command talks to."""

    coordinator: str | None
    token_file: Path | None

    def ask(
        self,
        request: "Callable[[AsyncClient], Awaitable[T]]",
        if_interrupted: Callable[[], str] = lambda: "",
        **client_options: Any,
    ) -> T:
        from streamgrid.client.async_client import AsyncClient, report_outages

        async def session() -> T:
            client = AsyncClient(self.coordinator, token_file=self.token_file, **client_options)
            async with client:
                report_outages(client, say)
                return await request(client)

        return complete(session(), if_interrupted)

    def follow(
        self, request: "Callable[[AsyncClient], Awaitable[T]]", if_interrupted: Callable[[], str]
    ) -> T:
        """Like `ask`, but outlasts any outage of the coordinator, even one that has begun."""
        from streamgrid.client.async_client import expect_coordinator

        def patiently(client: "AsyncClient") -> Awaitable[T]:
            expect_coordinator(client)
            return request(client)

        return self.ask(patiently, if_interrupted, reconnect_for=math.inf)


def connection_options(command: Callback) -> Callback:
    token_help = "A file that holds the cluster's token. [default: $STREAMGRID_TOKEN]"
    address_help = (
        "The coordinator's address. [default: $STREAMGRID_COORDINATOR, or 127.0.0.1:7410]"
    )
    command = click.option("--token-file", type=FILE, metavar="FILE", help=token_help)(command)
    return click.option("--coordinator", metavar="HOST:PORT", help=address_help)(command)


def talks_to_coordinator(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the connection options, and passes them on as one Remote."""

    @connection_options
    @wraps(command)
    def wrapper(coordinator: str | None, token_file: Path | None, **options: Any) -> None:
        command(Remote(coordinator, token_file), **options)

    return wrapper


def _max_rate(text: str) -> "RateSchedule":
    from streamgrid.pipeline.job_limits import parse_max_rate

    return parse_max_rate(text)


def _max_time(text: str) -> float:
    from streamgrid.pipeline.job_limits import parse_max_time

    return parse_max_time(text)


max_rate_option = click.option(
    "--max-rate",
    type=_max_rate,
    metavar="RATE",
    help="Send no faster than this, such as 20Mbit/s or '08:00,20Mbit/s 19:00,off'.",
)
max_time_option = click.option(
    "--max-time", type=_max_time, metavar="DURATION", help="End after this long, such as 6h."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
scheduler_option = click.option(
    "--scheduler",
    metavar="NAME",
    help="adaptive, paper, static or module:Class, in place of the pipeline's.",
)
drop_state_option = click.option(
    "--drop-state",
    metavar="TASK",
    multiple=True,
    help="When resuming, let this task's saved state go. May be repeated.",
)

"""`pipe`: one stream from this machine to a file or a command on another."""

import math
import sys
from typing import TYPE_CHECKING, Any

import click

from streamgrid.cli.shared_options import (
    FAILED,
    Remote,
    json_option,
    max_rate_option,
    max_time_option,
    parse_label,
    say,
    talks_to_coordinator,
)
from streamgrid.units import format_duration, format_rate, format_size, parse_duration, parse_size

if TYPE_CHECKING:
    from streamgrid.client import AsyncClient
    from streamgrid.protocol.status import JobStatus

_STOPPED = "the pipe was stopped before its end"


@click.command(options_metavar="[OPTIONS] [--", context_settings={"allow_interspersed_args": False})
@click.option("--to", "target", metavar="WORKER", required=True, help="The one at the far end.")
@click.option(
    "--from",
    "source",
    metavar="WORKER",
    help="The one on this machine.  [default: a temporary one]",
)
@click.option(
    "--via",
    metavar="KEY=VALUE",
    multiple=True,
    help="Also use relays with this label, whenever that is faster. May be repeated.",
)
@click.option(
    "--source-command",
    metavar="CMD",
    help="Send this shell command's output instead of stdin, and fail if it does.",
)
@click.option("--output", metavar="PATH", help="The file to write there, instead of a COMMAND.")
@click.option(
    "--if-exists",
    type=click.Choice(["fail", "replace", "append"]),
    help="What to do if that file is there.  [default: fail]",
)
@click.option(
    "--mode",
    metavar="MODE",
    help="That file's, such as 644.  [default: 600, or that of a file on stdin]",
)
@click.option(
    "--spool", type=parse_size, metavar="SIZE", help="Disk to use at each end.  [default: 256MiB]"
)
@click.option(
    "--name", help="The job's. A second pipe of one name is refused while the first runs."
)
@click.option(
    "--max-lag",
    type=parse_duration,
    metavar="DURATION",
    help="Drop the oldest data rather than deliver it later than this.",
)
@click.option(
    "--cut-at",
    type=click.Choice(["lines", "keyframes"]),
    help="What --max-lag drops: lines, or MPEG-TS video up to a key frame.  [default: lines]",
)
@max_rate_option
@max_time_option
@json_option
@click.argument("command", nargs=-1, metavar="COMMAND...]")
@talks_to_coordinator
def pipe(remote: Remote, via: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Send stdin to a file or a command on another worker.

    It outlives broken links, dead relays and a restarted coordinator. Ctrl-C stops it.

    \b
      streamgrid pipe --to office --via role=relay \\
          --source-command 'tar c photos' -- tar x -C /backup
    """
    from streamgrid.cli import display
    from streamgrid.cli.progress import ProgressFollower
    from streamgrid.client.pipe import PipeOptions, in_terms_of_flags, piping
    from streamgrid.client.time_limit import OutOfTimeError, time_limit
    from streamgrid.protocol import path_text, status_text

    if bool(flags["output"]) == bool(flags["command"]):
        raise click.UsageError("give either --output PATH or -- COMMAND...")
    for flag, value in ("--if-exists", flags["if_exists"]), ("--mode", flags["mode"]):
        if value is not None and not flags["output"]:
            raise click.UsageError(f"{flag} goes with --output")
    if flags["max_lag"] is not None and flags["max_lag"] <= 0:
        raise click.UsageError("--max-lag must be more than 0, such as 2s")
    if flags["cut_at"] and not flags["max_lag"]:
        raise click.UsageError("--cut-at goes with --max-lag")
    options = PipeOptions(via=dict(map(parse_label, via)) if via else None, **flags)

    async def send(client: "AsyncClient") -> "JobStatus":
        with ProgressFollower(may_prompt=options.source_command is not None) as follower:
            async with time_limit(options.max_time), piping(client, options, follower.say) as job:
                return in_terms_of_flags(await follower.follow(client, job))

    try:
        status = remote.ask(send, lambda: _STOPPED, reconnect_for=math.inf)
    except OutOfTimeError as error:
        raise OutOfTimeError(f"{error}\n{display.START_OVER}") from None
    if as_json:
        display.print_json(status)
    elif options.command and (printed := status.tasks["sink"].result):
        sys.stdout.buffer.write(printed.encode(errors="surrogateescape"))
    for warning in status.warnings:
        say(f"warning: {warning}")
    if status.state != "succeeded":
        say(status_text.headline(status))
        if status.out_of_time:
            say(display.START_OVER)
        raise click.exceptions.Exit(FAILED)
    size, seconds = status.tasks["sink"].bytes_in, status.elapsed
    sent = f"sent {format_size(size)} in {format_duration(seconds)} ({format_rate(size / seconds)})"
    if dropped := status.tasks["source"].dropped:
        sent += f", and dropped {format_size(dropped)}"
    shares = (path_text.shares(each, in_all=True) for each in path_text.with_paths(status))
    say(": ".join([sent, *filter(None, shares)]))

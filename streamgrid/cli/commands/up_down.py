"""`up` and `down`: starting and stopping a whole cluster on other machines."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgrid.cli.shared_options import FILE, Callback, json_option, say
from streamgrid.errors import ConfigError

if TYPE_CHECKING:
    from streamgrid.deploy.daemon_status import Report


def _place_options(command: Callback) -> Callback:
    ssh_help = "A cluster file, whose hosts are reached through ssh."
    ray_help = "A running Ray cluster: auto, HOST:PORT or ray://HOST:PORT."
    command = click.option("--ssh", type=FILE, metavar="FILE", help=ssh_help)(command)
    return click.option("--ray", metavar="ADDRESS", help=ray_help)(command)


@click.command()
@_place_options
@click.option("--port", type=click.IntRange(1, 65535), help="On Ray: the coordinator's port.")
@click.option("--state-dir", metavar="DIR", help="On Ray: where each node keeps its files.")
@click.option("--token-file", type=FILE, metavar="FILE", help="By default, this user's own token.")
@json_option
def up(
    ray: str | None,
    ssh: Path | None,
    port: int | None,
    state_dir: str | None,
    token_file: Path | None,
    as_json: bool,
) -> None:
    """Start a coordinator and workers, on Ray or over SSH.

    It prints the coordinator's address. Run it again to start whatever is missing.
    """
    from streamgrid.deploy import up_down
    from streamgrid.transport.security.tokens import given_token

    with redirect_stdout(sys.stderr):  # Ray prints its warnings
        report = up_down.start(ray, ssh, given_token(token_file), port, state_dir)
    _show(report, as_json)
    if report.coordinator:
        say(f"to use it: export STREAMGRID_COORDINATOR={report.coordinator}")
        if not as_json:
            click.echo(report.coordinator)
    report.raise_problems()


@click.command()
@_place_options
@click.option("--token-file", hidden=True, expose_value=False)
@json_option
def down(ray: str | None, ssh: Path | None, as_json: bool) -> None:
    """Stop what `up` started. Active jobs go on at the next `up`."""
    from streamgrid.deploy import up_down

    with redirect_stdout(sys.stderr):
        report = up_down.stop(ray, ssh)
    _show(report, as_json)
    report.raise_problems()


@click.command(hidden=True)
def agent() -> None:
    """Carry out one request of `up --ssh` or `down` on this host."""
    import msgspec

    from streamgrid.deploy.ssh.host_agent import AgentRequest, carry_out

    try:
        request = msgspec.json.decode(sys.stdin.buffer.read(), type=AgentRequest)
    except msgspec.DecodeError:
        raise ConfigError("no request came on standard input") from None
    click.echo(b"\n" + msgspec.json.encode(carry_out(request)))


def _show(report: "Report", as_json: bool) -> None:
    from streamgrid.cli import display

    if as_json:
        display.print_json(report)
    else:
        rows = ((each.name, each.host, each.state) for each in report.daemons)
        say("\n".join(display.tabulate(("DAEMON", "HOST", "STATE"), rows)))
        for each in report.daemons:
            if each.note:
                say(f"note: {each.name} on {each.host}: {each.note}")

"""`token`: makes a cluster token, or derives a worker or client token from it."""

import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

import click

from streamgrid.cli.shared_options import (
    check_task_types,
    connection_options,
    parse_label,
    say,
    split_task_types,
)
from streamgrid.errors import ConfigError


@click.command()
@click.option("--worker", is_flag=True, help="Derive one that can only run a worker.")
@click.option("--name", help="With --worker: the only name that it may join under.")
@click.option(
    "--label",
    "labels",
    metavar="KEY=VALUE",
    multiple=True,
    help="With --name: a label by which it may be given tasks. May be repeated.",
)
@click.option(
    "--allow",
    metavar="TYPE",
    multiple=True,
    help="With --name: give it only these task types. May be repeated.",
)
@click.option("--client", is_flag=True, help="Derive one that can only copy, within its grants.")
@click.option(
    "--grant",
    "grants",
    metavar="WORKER:/FOLDER[:ro]",
    multiple=True,
    help="With --client: a folder that it may use, or with :ro only read. May be repeated.",
)
@connection_options
def token(
    worker: bool,
    client: bool,
    grants: tuple[str, ...],
    name: str | None,
    labels: tuple[str, ...],
    allow: tuple[str, ...],
    coordinator: str | None,
    token_file: Path | None,
) -> None:
    """Print a new cluster token, or one for a machine that you trust less.

    A client token may run `sync` and `pipe --output` within its grants, and runs no code.

    A worker with a worker token gets a task only if the task names it, or has labels that are in
    its token. The labels that it states itself count only for relays. Without --name, it runs
    nothing else.
    """
    from streamgrid.pipeline.grants import parse as parse_grants
    from streamgrid.protocol.job_spec import NAME, NAME_RULE
    from streamgrid.transport.security import certificates, tokens
    from streamgrid.transport.security.tls import Guest

    if name is not None and not (worker and NAME.fullmatch(name)):
        raise ConfigError(f"--name goes with --worker, and has {NAME_RULE}")
    if (labels or allow) and not name:
        raise ConfigError(
            "--label and --allow go with --worker --name; a token without a name only relays"
        )
    if client and worker:
        raise ConfigError("a token is for either a --client or a --worker")
    if client != bool(grants):
        raise ConfigError("--client and --grant WORKER:/folder go together")
    if client:
        guest = Guest.new_client(parse_grants(grants))
        _print_token(certificates.client_token(tokens.find_token(token_file), guest))
    elif worker:
        if types := split_task_types(allow):
            check_task_types(types)
        guest = Guest.new(name or "", dict(map(parse_label, labels)), types)
        _print_token(certificates.worker_token(tokens.find_token(token_file), guest))
    else:
        _print_token(tokens.new_token())
        return
    say(f"its id, by which it can be revoked, is {guest.id}")


def _print_token(token: str) -> None:
    """The shell has made the file of `> token` under the umask, which is usually open to all."""
    with suppress(OSError):  # it has no descriptor, or is another user's file
        status = os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(status.st_mode):
            os.fchmod(sys.stdout.fileno(), status.st_mode & stat.S_IRWXU)
    click.echo(token)

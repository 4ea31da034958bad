"""The flags of a command that takes ssh:// places."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click


def ssh_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags, and passes them on as one SshOptions, named `ssh`."""

    @click.option(
        "-e",
        "--ssh",
        metavar="COMMAND",
        help="The ssh command, with any options. [default: $STREAMGRID_SSH, or ssh]",
    )
    @click.option(
        "--remote-streamgrid",
        metavar="COMMAND",
        help="How to run streamgrid on an ssh host. [default: $STREAMGRID_REMOTE, or streamgrid]",
    )
    @click.option(
        "--ssh-ports",
        metavar="PORTS",
        help="The ports for direct connections with ssh hosts, or none. "
        "[default: $STREAMGRID_SSH_PORTS, or 7420-7429]",
    )
    @wraps(command)
    def wrapper(
        *arguments: Any,
        ssh: str | None,
        remote_streamgrid: str | None,
        ssh_ports: str | None,
        **options: Any,
    ) -> None:
        from streamgrid.temporary.ssh.login import SshOptions

        command(*arguments, ssh=SshOptions(ssh, remote_streamgrid, ssh_ports), **options)

    return wrapper

"""`serve-ssh`: what a command runs on the host of an ssh:// place."""

import os

import click

from streamgrid.cli.shared_options import complete


@click.command("serve-ssh", hidden=True)
def serve_ssh() -> None:
    """Run a temporary worker for the command at the other end of standard input and output."""
    from streamgrid.protocol import VERSION
    from streamgrid.temporary.ssh import GREETING

    incoming, outgoing = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # whatever is printed from now on must not be taken for a frame
    os.write(outgoing, b"\n%s%d\n" % (GREETING, VERSION))

    from streamgrid.temporary.ssh.far_end import serve

    complete(serve(incoming, outgoing))
    os._exit(0)  # the command waits for this, and unloading the modules takes a while

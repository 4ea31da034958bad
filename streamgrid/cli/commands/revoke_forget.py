"""`revoke` and `forget`: taking a worker out of a cluster for good."""

import click

from streamgrid.cli.shared_options import Remote, json_option, say, talks_to_coordinator
from streamgrid.errors import listing


@click.command()
@click.argument("id_or_name")
@json_option
@talks_to_coordinator
def revoke(remote: Remote, id_or_name: str, as_json: bool) -> None:
    """Revoke a worker or client token for good, and cut off whoever has it.

    A worker's name stands for the token that it last joined with. A client's jobs are cancelled.
    """
    from streamgrid.cli import display
    from streamgrid.protocol.grants import CLIENT_ID

    revoked = remote.ask(lambda client: client.revoke(id_or_name))
    if as_json:
        display.print_json(revoked)
    if CLIENT_ID.fullmatch(revoked.token):
        say(f"revoked client token {revoked.token}, and cancelled any jobs that it was running")
        return
    effect = f"cuts off {listing(revoked.workers)}" if revoked.workers else "no worker was using"
    say(f"revoked worker token {revoked.token}, which {effect}")


@click.command()
@click.argument("worker")
@json_option
@talks_to_coordinator
def forget(remote: Remote, worker: str, as_json: bool) -> None:
    """Remove a retired worker from every list, and free its name.

    Fails if it is connected, or if a job still has tasks or unfinished files there.
    """
    from streamgrid.cli import display

    forgotten = remote.ask(lambda client: client.forget(worker))
    if as_json:
        display.print_json(forgotten)
    say(f"{worker} is forgotten")
    if forgotten.files:
        say(f"files that no job needs may be left on it: {listing(forgotten.files)}")
    if forgotten.token:
        say(f"its token still works; to end that: `streamgrid revoke {forgotten.token}`")

"""`validate`: checks a pipeline file, and whether the cluster's workers could run it."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamgrid.cli.shared_options import FILE, Remote, json_option, say, talks_to_coordinator
from streamgrid.errors import StreamgridError

if TYPE_CHECKING:
    from streamgrid.pipeline.loader import Pipeline
    from streamgrid.protocol.status import Fit


@click.command()
@click.argument("file", type=FILE)
@click.option("--cluster", is_flag=True, help="Check it for `submit`, as --coordinator does too.")
@json_option
@talks_to_coordinator
def validate(remote: Remote, file: Path, cluster: bool, as_json: bool) -> None:
    """Check a pipeline without running it.

    Given a coordinator, this also says which of its workers cannot run which tasks, and why.
    """
    from streamgrid.cli import display
    from streamgrid.client import validation
    from streamgrid.pipeline.plan import checkpoint_warnings

    cluster = cluster or remote.coordinator is not None
    fits: dict[str, Fit] | None = None
    try:
        pipeline = validation.load(file, local=not cluster)
        if cluster or any(task.requires for task in pipeline.spec.tasks.values()):
            fits = _ask_cluster(remote, pipeline, insist=cluster)
        shortages = [fit.shortage for fit in (fits or {}).values() if fit.shortage]
        if shortages and cluster:
            raise StreamgridError(f"{file} would wait for " + "\n  and ".join(shortages))
    except StreamgridError as error:
        if as_json:
            display.print_json(display.Validation(valid=False, error=str(error), tasks=fits))
        raise
    if as_json:
        display.print_json(display.Validation(valid=True, error=None, tasks=fits))
    for warning in checkpoint_warnings.warnings(pipeline.spec):
        say(f"warning: {warning}")
    say(f"{file} is valid")


def _ask_cluster(remote: Remote, pipeline: "Pipeline", *, insist: bool) -> "dict[str, Fit] | None":
    """Which workers fit each task. None if no coordinator is known, or if it cannot be asked.

    With `insist`, a coordinator that the user has named must answer.
    """
    from streamgrid.client.async_client import ask
    from streamgrid.protocol.client_messages import CheckFit, FitReply
    from streamgrid.transport.net.addresses import given_coordinator
    from streamgrid.transport.security.tokens import own_token_file

    is_named = given_coordinator(remote.coordinator)
    if not (is_named or own_token_file().exists()):
        return None
    try:
        fits = remote.ask(lambda client: ask(client, CheckFit(pipeline.spec), FitReply)).tasks
    except StreamgridError as error:
        if insist and is_named:
            raise
        say(f"the workers were not checked: {error}")
        return None
    for task, fit in fits.items():
        for worker, inability in fit.unable.items():
            say(f'task "{task}" cannot run on worker "{worker}", which {inability}')
    return fits

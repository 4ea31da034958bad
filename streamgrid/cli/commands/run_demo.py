"""`run` and `demo`, which need no cluster because they make their own."""

import filecmp
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamgrid.cli.shared_options import (
    FILE,
    complete,
    drop_state_option,
    json_option,
    say,
    scheduler_option,
)
from streamgrid.errors import StreamgridError
from streamgrid.units import format_size

if TYPE_CHECKING:
    from streamgrid.protocol.status import JobStatus

_DEMO = Path(__file__).parents[1] / "templates" / "demo"
_DEMO_MEGABYTES = 120
_HOW_TO_RESUME = "run the same command to resume it, or add --fresh to start again"


@click.command()
@click.argument("file", type=FILE)
@scheduler_option
@click.option(
    "--network", type=FILE, metavar="FILE", help="A scenario to play between the workers."
)
@click.option(
    "--state-dir", type=FILE, metavar="DIR", help="Keep checkpoints here, and resume from them."
)
@click.option("--fresh", is_flag=True, help="Start again instead of resuming an earlier run.")
@drop_state_option
@json_option
def run(file: Path, **flags: Any) -> None:
    """Run a pipeline on this machine.

    Starts a worker for each name and label that FILE mentions. Ctrl-C ends the job, and an endless
    one first delivers what it has taken. With the same --state-dir, the next run goes on from where
    it was interrupted.
    """
    _run(file, **flags)


@click.command()
@json_option
def demo(as_json: bool) -> None:
    """Copy a file while links slow down: a task moves, then paths add up."""
    with tempfile.TemporaryDirectory(prefix="streamgrid-demo-") as folder:
        source, copy = Path(folder, "source.bin"), Path(folder, "copy.bin")
        with source.open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(_DEMO_MEGABYTES))
        say(
            f"Copying {format_size(source.stat().st_size)} from site-a to site-b through a relay.\n"
            "After 4 s the link to the relay falls to 512 KB/s, so the task moves elsewhere.\n"
            "After 9 s each link to site-b falls to 2.5 MB/s, so the stream takes three at once.\n"
        )
        pipeline, network = _DEMO / "copy.yaml", _DEMO / "network.yaml"
        variables = {"SOURCE": str(source), "COPY": str(copy)}
        _run(pipeline, network=network, variables=variables, as_json=as_json)
        if not filecmp.cmp(source, copy, shallow=False):
            raise StreamgridError("the copy differs from its source")
        say("verified: the copy is identical to its source")


def _run(file: Path, **flags: Any) -> None:
    from streamgrid.cli.progress import ProgressFollower
    from streamgrid.deploy.embedded.run import RunOptions, running

    options = RunOptions(**flags)
    follower = ProgressFollower()

    async def work() -> "JobStatus":
        with follower:
            async with running(file, options, follower.say, follower.note) as (client, job):
                return await follower.follow(client, job)

    status = complete(work(), lambda: _describe_interruption(follower.latest, options.state_dir))
    follower.conclude(status, options.as_json, f"once that is mended, {_HOW_TO_RESUME}")


def _describe_interruption(status: "JobStatus | None", state_dir: Path | None) -> str:
    if status and status.endless and status.state == "cancelled":
        return "the job has ended, and has delivered all that it had taken"
    if state_dir or (status and status.resumable):
        return f"the job was stopped; {_HOW_TO_RESUME}"
    if status and status.endless:
        return "the job was stopped before it had delivered all that it had taken, which is kept"
    return "the job was stopped, and its unfinished output removed"

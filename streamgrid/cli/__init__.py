"""The command line. Each command imports what it needs when it runs, so `--help` stays quick."""

import gc
import os

import click

from streamgrid.cli.commands.daemons import coordinator, worker
from streamgrid.cli.commands.dashboard import dashboard
from streamgrid.cli.commands.init_tasks_schema import init, schema, tasks
from streamgrid.cli.commands.jobs import cancel, jobs, status, stop, submit, wait
from streamgrid.cli.commands.migrate_drain import drain, migrate
from streamgrid.cli.commands.monitoring import decisions, logs, tap, top, why
from streamgrid.cli.commands.pipe import pipe
from streamgrid.cli.commands.revoke_forget import forget, revoke
from streamgrid.cli.commands.run_demo import demo, run
from streamgrid.cli.commands.serve_ssh import serve_ssh
from streamgrid.cli.commands.simulate import simulate
from streamgrid.cli.commands.sync import sync
from streamgrid.cli.commands.token import token
from streamgrid.cli.commands.up_down import agent, down, up
from streamgrid.cli.commands.validate import validate
from streamgrid.cli.commands.workers_links import links, workers
from streamgrid.cli.shared_options import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="streamgrid")
def streamgrid() -> None:
    """Stream processing that moves running tasks away from slow wide-area links.

    Try `streamgrid demo`, then `streamgrid init`.
    """


for group in (  # in the order of `--help`
    (demo, run, simulate),
    (token, coordinator, worker, up, down, agent, serve_ssh),
    (sync, pipe, submit, status, wait, stop, cancel, jobs),
    (decisions, why, top, logs, tap, dashboard),
    (workers, links, migrate, drain, revoke, forget),
    (validate, tasks, schema, init),
):
    for command in group:
        streamgrid.add_command(command)


def main() -> None:
    gc.set_threshold(20_000)  # with the usual 700, collecting takes a fifth of the time to start
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a standard stream is closed, and a socket must not take its number
    os.close(descriptor)
    streamgrid(prog_name="streamgrid")

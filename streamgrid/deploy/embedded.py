"""Runs one pipeline on a cluster that is made for it, and gone afterwards."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvloop

from streamgrid.client import AsyncClient, pipelines
from streamgrid.client.asynchronous import submit_loaded
from streamgrid.client.pipelines import StrPath
from streamgrid.deploy.local import Output, local_cluster
from streamgrid.deploy.planning import plan_workers
from streamgrid.emulation.scenario import Scenario
from streamgrid.errors import StreamgridError
from streamgrid.protocol.status import JobStatus


def run(
    pipeline: StrPath,
    *,
    scheduler: str | None = None,
    network: StrPath | None = None,
    variables: Mapping[str, str] | None = None,
) -> JobStatus:
    """Runs a pipeline on this machine, and returns its status once it has ended.

    `network` is a scenario file to play between the workers. `variables` fill in `${NAME}` in
    both files, ahead of the environment.
    """
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise StreamgridError(
            "an event loop is running here; use `await streamgrid.run_async(...)`"
        )
    return uvloop.run(
        run_async(pipeline, scheduler=scheduler, network=network, variables=variables)
    )


async def run_async(
    pipeline: StrPath,
    *,
    scheduler: str | None = None,
    network: StrPath | None = None,
    variables: Mapping[str, str] | None = None,
) -> JobStatus:
    """`run`, for asyncio programs."""

    def output(line: str) -> None:
        print(line, file=sys.stderr)

    async with running(pipeline, scheduler, network, variables, output) as (client, job):
        return await client.wait(job)


@asynccontextmanager
async def running(
    pipeline: StrPath,
    scheduler: str | None,
    network: StrPath | None,
    variables: Mapping[str, str] | None,
    output: Output,
) -> AsyncIterator[tuple[AsyncClient, str]]:
    """A client and the job's id. Leaving the block stops whatever still runs."""
    loaded = pipelines.load(pipeline, local=True, scheduler=scheduler, variables=variables)
    scenario = Scenario(Path(network), variables) if network else None
    workers = plan_workers(loaded.spec, scenario.workers if scenario else {})
    if scenario:
        scenario.check_names(workers)
        scenario.refuse_loads()
    async with local_cluster(workers, loaded.folder, scenario, output) as client:
        yield client, await submit_loaded(client, loaded)

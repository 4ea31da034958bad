"""Runs one pipeline on a cluster that is made for it, and gone afterwards."""

import asyncio
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import uvloop

from streamgrid.client import AsyncClient, pipelines, stdio
from streamgrid.client.asynchronous import submit_loaded
from streamgrid.client.pipelines import StrPath
from streamgrid.deploy.local import Output, local_cluster
from streamgrid.deploy.planning import plan_workers
from streamgrid.emulation.scenario import Scenario
from streamgrid.errors import ConfigError, StreamgridError
from streamgrid.pipeline import requirements
from streamgrid.protocol.spec import STDIO, JobSpec
from streamgrid.protocol.status import JobState, JobStatus

if TYPE_CHECKING:
    from streamgrid.pipeline.loader import Pipeline

_TIME_TO_WIND_UP = 5.0


class Keeping(NamedTuple):
    """Where a run keeps its checkpoints, and what it does with those that it finds there."""

    state_dir: Path
    fresh: bool = False
    drop_state: tuple[str, ...] = ()

    @property
    def reminder(self) -> Path:
        """A file with the id of a job whose end nobody has been told of."""
        return self.state_dir / "unreported"


def run(
    pipeline: StrPath,
    *,
    scheduler: str | None = None,
    network: StrPath | None = None,
    variables: Mapping[str, str] | None = None,
    state_dir: StrPath | None = None,
) -> JobStatus:
    """Runs a pipeline on this machine, and returns its status once it has ended.

    `network` is a scenario file to play between the workers. `variables` fill in `${NAME}` in
    both files, ahead of the environment. With the same `state_dir`, a run that was interrupted, or
    that failed with a checkpoint, is resumed.
    """
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise StreamgridError(
            "an event loop is running here; use `await streamgrid.run_async(...)`"
        )
    return uvloop.run(
        run_async(
            pipeline, scheduler=scheduler, network=network, variables=variables, state_dir=state_dir
        )
    )


async def run_async(
    pipeline: StrPath,
    *,
    scheduler: str | None = None,
    network: StrPath | None = None,
    variables: Mapping[str, str] | None = None,
    state_dir: StrPath | None = None,
) -> JobStatus:
    """`run`, for asyncio programs."""

    def output(line: str) -> None:
        print(line, file=sys.stderr)

    keeping = Keeping(Path(state_dir)) if state_dir else None
    async with running(pipeline, scheduler, network, variables, output, keeping) as (client, job):
        return await client.wait(job)


@asynccontextmanager
async def running(
    pipeline: StrPath,
    scheduler: str | None,
    network: StrPath | None,
    variables: Mapping[str, str] | None,
    output: Output,
    keeping: Keeping | None = None,
    prints_json: bool = False,
) -> AsyncIterator[tuple[AsyncClient, str]]:
    """A client and the job's id. Leaving the block stops whatever still runs."""
    loaded = pipelines.load(pipeline, local=True, scheduler=scheduler, variables=variables)
    _check_packages(loaded.spec)
    used = {task.uses for task in loaded.spec.tasks.values()}
    if prints_json and "stdout" in used:
        raise ConfigError("--json and a stdout task cannot share standard output; leave one out")
    if keeping and not used.isdisjoint(STDIO):
        raise ConfigError(
            "a job that uses stdin or stdout cannot be resumed; leave out --state-dir"
        )
    scenario = Scenario(Path(network), variables) if network else None
    workers = plan_workers(loaded.spec, scenario.workers if scenario else {})
    if scenario:
        scenario.check_names(workers)
        scenario.refuse_loads()
    state_dir = keeping.state_dir if keeping else None
    async with AsyncExitStack() as stack:
        loaded = replace(loaded, spec=stack.enter_context(stdio.lending(loaded.spec, output)))
        client = await stack.enter_async_context(
            local_cluster(workers, loaded.folder, scenario, output, state_dir)
        )
        if keeping:
            job = await _resume_or_start(client, loaded, keeping, output)
            keeping.reminder.write_text(job)
        else:
            job = await submit_loaded(client, loaded, disposable=True)
        try:
            yield client, job
        finally:
            with suppress(TimeoutError, StreamgridError):  # the next run will stop it, if we cannot
                async with asyncio.timeout(_TIME_TO_WIND_UP):
                    await (client.stop(job) if keeping else client.cancel(job))
    if keeping:
        keeping.reminder.unlink(missing_ok=True)


def _check_packages(spec: JobSpec) -> None:
    """Or the job would wait for a worker that will never come."""
    wanted = sorted({each for task in spec.tasks.values() for each in task.requires})
    if wanted and (
        lack := requirements.lack(wanted, requirements.installed(requirements.packages_in(wanted)))
    ):
        raise ConfigError(f"{sys.executable} {lack}, which the pipeline requires")


async def _resume_or_start(
    client: AsyncClient, pipeline: "Pipeline", keeping: Keeping, output: Output
) -> str:
    if pipeline.spec.name not in {job.name for job in await client.jobs(limit=sys.maxsize)}:
        return await submit_loaded(client, pipeline)
    earlier = await client.status(pipeline.spec.name)
    unreported = keeping.reminder.exists() and keeping.reminder.read_text() == earlier.id
    if unreported and earlier.state is JobState.SUCCEEDED and not keeping.fresh:
        output(f"job {earlier.id} had already succeeded when it was interrupted")
        return earlier.id
    if not earlier.resumable:
        return await submit_loaded(client, pipeline)
    if keeping.fresh:
        await client.cancel(earlier.id)
        return await submit_loaded(client, pipeline)
    job = await submit_loaded(client, pipeline, None, earlier.id, keeping.drop_state)
    output(f"resuming job {earlier.id}")
    return job

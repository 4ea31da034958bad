"""Runs one pipeline on a cluster that is made for it, and gone afterwards."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import uvloop

from streamgrid.client import AsyncClient, stdio, validation
from streamgrid.client.async_client import submit_loaded
from streamgrid.client.validation import PipelineSource, StrPath
from streamgrid.deploy.embedded.cluster import Output, local_cluster
from streamgrid.deploy.embedded.state_dir import UNREPORTED, mark_unreported, scratch_dir
from streamgrid.emulation.scenario import KERNEL_ONLY, Scenario
from streamgrid.errors import ConfigError, RequestError, StreamgridError, printable
from streamgrid.pipeline import requirements
from streamgrid.pipeline.plan import checkpoint_warnings
from streamgrid.pipeline.plan.workers_for_run import plan_workers
from streamgrid.protocol.job_spec import STDIO, JobSpec
from streamgrid.protocol.status import JobState, JobStatus
from streamgrid.protocol.status_text import describe_recoveries

if TYPE_CHECKING:
    from streamgrid.pipeline.loader import Pipeline

_TIME_TO_WIND_UP = 5.0


class RunOptions(NamedTuple):
    """The flags of `run`."""

    scheduler: str | None = None
    network: StrPath | None = None
    variables: Mapping[str, str] | None = None
    state_dir: Path | None = None
    fresh: bool = False
    drop_state: tuple[str, ...] = ()
    as_json: bool = False


def run(
    pipeline: PipelineSource,
    *,
    scheduler: str | None = None,
    network: StrPath | None = None,
    variables: Mapping[str, str] | None = None,
    state_dir: StrPath | None = None,
) -> JobStatus:
    """Runs a pipeline's file or dict on this machine, and returns its status once it has ended.

    `network` is a scenario file to play between the workers. `variables` fill in `${NAME}` in
    both files, ahead of the environment. With the same `state_dir`, a run that was interrupted, or
    that failed with a checkpoint, is resumed. An endless job that has yet to deliver what it has
    taken is resumed even without one.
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
    pipeline: PipelineSource,
    *,
    scheduler: str | None = None,
    network: StrPath | None = None,
    variables: Mapping[str, str] | None = None,
    state_dir: StrPath | None = None,
) -> JobStatus:
    """`run`, for asyncio programs."""

    def output(line: str) -> None:
        print(line, file=sys.stderr)

    options = RunOptions(scheduler, network, variables, Path(state_dir) if state_dir else None)
    async with running(pipeline, options, output) as (client, job):
        restarts = 0
        async for status in client.watch(job, interval=1.0):
            for text in describe_recoveries(status, restarts):
                output(printable(text))
            restarts = status.restarts
        return status


@asynccontextmanager
async def running(
    pipeline: PipelineSource,
    options: RunOptions,
    output: Output,
    on_end: Callable[[JobStatus], None] = lambda _: None,
) -> AsyncIterator[tuple[AsyncClient, str]]:
    """Yields a client and the job's id. Leaving the block ends the job, and tells `on_end`."""
    variables = None if isinstance(pipeline, Mapping) and options.network else options.variables
    loaded = validation.load(pipeline, local=True, scheduler=options.scheduler, variables=variables)
    identity = Path(loaded.spec.name if isinstance(pipeline, Mapping) else pipeline)
    _check_packages(loaded.spec)
    used = {task.uses for task in loaded.spec.tasks.values()}
    if options.as_json and "stdout" in used:
        raise ConfigError("--json and a stdout task cannot share standard output; leave one out")
    if options.state_dir and not used.isdisjoint(STDIO):
        raise ConfigError(
            "a job that uses stdin or stdout cannot be resumed; leave out --state-dir"
        )
    for warning in checkpoint_warnings.warnings(loaded.spec):
        output(f"warning: {warning}")
    scenario = Scenario(Path(options.network), options.variables) if options.network else None
    workers = plan_workers(loaded.spec, scenario.workers if scenario else {})
    if scenario:
        scenario.check_names(workers)
        scenario.refuse("run", "loads", *KERNEL_ONLY)
    async with AsyncExitStack() as stack:
        state = options.state_dir or stack.enter_context(scratch_dir(identity, loaded.spec, output))
        loaded = replace(loaded, spec=stack.enter_context(stdio.attached(loaded.spec, output)))
        client = await stack.enter_async_context(
            local_cluster(workers, loaded.folder, scenario, output, state)
        )
        marker = state / UNREPORTED
        job = await _resume_or_start(client, loaded, options, marker, output)
        mark_unreported(state, job)
        try:
            yield client, job
        finally:
            status = await client.status(job)
            try:
                if not status.state.ended:
                    status = await _wind_up(client, status, options, output)
            finally:
                on_end(status)
                is_active = status.endless and not status.state.ended
                if not (options.state_dir or is_active or await _undelivered(client)):
                    marker.unlink()
    if options.state_dir:
        marker.unlink(missing_ok=True)


async def _wind_up(
    client: AsyncClient, status: JobStatus, options: RunOptions, output: Output
) -> JobStatus:
    """What is left undone here is done by the next run, which finds the job's checkpoint."""
    if options.state_dir or not status.endless:
        try:
            async with asyncio.timeout(_TIME_TO_WIND_UP):
                return await (client.stop if options.state_dir else client.cancel)(status.id)
        except (TimeoutError, StreamgridError) as error:
            if not (status.endless and isinstance(error, RequestError)):
                return status
    output("delivering what the job has taken; another Ctrl-C leaves that to the next run")
    try:
        return await client.cancel(status.id)
    except RequestError as error:
        output(str(error))
        return await client.stop(status.id, now=True)


async def _undelivered(client: AsyncClient) -> list[JobStatus]:
    jobs = await client.jobs(limit=sys.maxsize)
    halted = (job.id for job in jobs if job.state in (JobState.FAILED, JobState.STOPPED))
    return [status for job in halted if (status := await client.status(job)).undelivered]


async def _end_leftover_jobs(client: AsyncClient, options: RunOptions, output: Output) -> None:
    """Ends the jobs that earlier runs have left, and that cannot be resumed."""
    for job in await client.jobs(limit=0):
        output(f"job {job.id} was interrupted, and cannot be resumed")
        await _wind_up(client, await client.status(job.id), RunOptions(), output)
    for status in await _undelivered(client):
        if status.resumable:
            continue
        if options.fresh:
            output(f"what job {status.id} could not deliver is discarded, so as to start afresh")
            await client.cancel(status.id, discard=True)
        else:
            output(f"warning: earlier job {status.id}: {status.warnings[-1]}, as --fresh does")


def _check_packages(spec: JobSpec) -> None:
    """A job that lacks a package would wait for a worker that will never come."""
    wanted = sorted({each for task in spec.tasks.values() for each in task.requires})
    if wanted and (
        lack := requirements.lack(wanted, requirements.installed(requirements.packages_in(wanted)))
    ):
        raise ConfigError(f"{sys.executable} {lack}, which the pipeline requires")


async def _resume_or_start(
    client: AsyncClient, pipeline: "Pipeline", options: RunOptions, marker: Path, output: Output
) -> str:
    submit = partial(submit_loaded, client, pipeline, disposable=not options.state_dir)
    await _end_leftover_jobs(client, options, output)
    if pipeline.spec.name not in {job.name for job in await client.jobs(limit=sys.maxsize)}:
        return await submit()
    earlier = await client.status(pipeline.spec.name)
    goes_on = (options.state_dir or earlier.undelivered) and not options.fresh
    unreported = marker.exists() and marker.read_text() == earlier.id
    if goes_on and unreported and earlier.state is JobState.SUCCEEDED:
        output(f"job {earlier.id} had already succeeded when it was interrupted")
        return earlier.id
    if goes_on and earlier.resumable:
        job = await submit(resume=earlier.id, drop_state=options.drop_state)
        output(f"resuming job {earlier.id}")
        return job
    if earlier.resumable:
        try:
            await client.cancel(earlier.id)
        except RequestError as error:
            output(f"{error}; it is discarded, so as to start afresh")
            await client.cancel(earlier.id, discard=True)
    return await submit()

"""The job behind `pipe`."""

import asyncio
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamgrid.client import stdio
from streamgrid.client.async_client import AsyncClient, report_outages, session_of
from streamgrid.client.attendance import attending
from streamgrid.client.end_workers import await_worker, own_worker
from streamgrid.errors import ConfigError, ConnectError, RequestError
from streamgrid.files.permissions import parse_mode
from streamgrid.protocol import value_codec
from streamgrid.protocol.client_messages import Submit
from streamgrid.protocol.job_spec import (
    NAME,
    NAME_RULE,
    JobSpec,
    RecoverySpec,
    SchedulerSpec,
    TaskSpec,
)
from streamgrid.protocol.rate_schedule import RateSchedule
from streamgrid.protocol.status import JobStatus, WorkerState, WorkerStatus
from streamgrid.records.gaps import LiveCut
from streamgrid.spooling.endpoints.command import Command
from streamgrid.spooling.spool import DEFAULT_CAPACITY, LEAST_CAPACITY
from streamgrid.transport.security.tokens import is_client_token

_START_WITHIN = 30.0
_TIME_TO_CANCEL = 5.0
_RECOVERY = RecoverySpec(restarts=100, deadline=24 * 3600.0)
"""A pipe cannot be resumed, so it gives up late."""


class PipeOptions(NamedTuple):
    """The flags of `pipe`."""

    source: str | None
    target: str
    via: dict[str, str] | None
    source_command: str | None
    output: str | None
    if_exists: str | None
    command: tuple[str, ...]
    spool: int | None
    name: str | None
    mode: str | None
    max_rate: RateSchedule | None = None
    max_time: float | None = None
    max_lag: float | None = None
    cut_at: LiveCut | None = None


@asynccontextmanager
async def piping(
    client: AsyncClient, pipe: PipeOptions, output: Callable[[str], None]
) -> AsyncIterator[str]:
    """Yields the job's id. An exception that leaves the block cancels the job."""
    spec, job, line = _spec(pipe), secrets.token_hex(6), pipe.source_command
    report_outages(client, output)
    for name in filter(None, (pipe.source, pipe.target)):
        await await_worker(client, name, output)
    if pipe.via and not is_client_token(session_of(client).token):  # which is shown no relays
        _check_relays(pipe.via, await client.workers(), output)
    source = (
        None
        if line is None
        else Command(_shell_command(line), title="the source command", may_prompt=True)
    )
    async with AsyncExitStack() as stack:
        if pipe.source is None:
            own = await stack.enter_async_context(own_worker(client, ["stdin"], output))
            spec = _spec(pipe._replace(source=own.name, name=spec.name))
        spec = stack.enter_context(stdio.attached(spec, output, source))
        try:
            async with attending(client, Submit(job, spec, start_within=_START_WITHIN)):
                yield job
        except BaseException:
            await _cancel(client, job, output)
            raise


def in_terms_of_flags(status: JobStatus) -> JobStatus:
    """A task's advice names its options, which the user of `pipe` gives as flags."""
    error = status.error and status.error.replace("or set if_exists to", "or pass --if-exists with")
    return replace(status, error=error)


async def _cancel(client: AsyncClient, job: str, output: Callable[[str], None]) -> None:
    try:
        with suppress(RequestError):  # it was never accepted
            async with asyncio.timeout(_TIME_TO_CANCEL):
                await client.cancel(job)
    except (TimeoutError, ConnectError):
        output(
            f"the coordinator did not confirm that job {job} is cancelled; "
            "it will fail, unless all of the data had been sent"
        )


def _shell_command(line: str) -> list[str]:
    """With bash, a failure to the left of a `|` fails the whole line. `sh` may lack pipefail."""
    return [*(("bash", "-o", "pipefail") if shutil.which("bash") else ("sh",)), "-c", line]


def _spec(pipe: PipeOptions) -> JobSpec:
    def pinned(uses: str, worker: str | None, inputs: tuple[str, ...], **options: Any) -> TaskSpec:
        return TaskSpec(
            uses, value_codec.encode(options), inputs, worker=worker, movable=False, resumable=False
        )

    name = f"pipe-{secrets.token_hex(3)}" if pipe.name is None else pipe.name
    spool = DEFAULT_CAPACITY if pipe.spool is None else pipe.spool
    if not NAME.fullmatch(name):
        raise ConfigError(f"{name!r:.80} cannot be a name; use {NAME_RULE}")
    if spool < LEAST_CAPACITY:
        raise ConfigError("--spool must be at least 1MiB")
    if pipe.mode is not None:
        try:
            parse_mode(pipe.mode)
        except ValueError as error:
            raise ConfigError(f"--mode: {error}") from None
    source = pinned("stdin", pipe.source, (), spool=spool)
    tasks = {"source": replace(source, deterministic=True, max_lag=pipe.max_lag)}
    if pipe.max_lag:
        from streamgrid.pipeline.plan.live import live_task  # which is slow to import

        tasks["source.live"] = live_task("source", pipe.source, pipe.max_lag, pipe.cut_at)
    *_, sender = tasks
    if pipe.output is None:
        sink = pinned("exec", pipe.target, (sender,), command=list(pipe.command), spool=spool)
    elif os.path.isabs(pipe.output):
        writing = {"if_exists": pipe.if_exists or "fail", "mode": pipe.mode}
        sink = pinned("file.write", pipe.target, (sender,), path=pipe.output, **writing)
    else:
        raise ConfigError(f'--output is a path on worker "{pipe.target}", so start it with /')
    tasks["sink"] = sink if pipe.via is None else replace(sink, via={sender: pipe.via})
    scheduler = SchedulerSpec("adaptive", value_codec.encode({}))
    return JobSpec(
        name, tasks, scheduler, recovery=_RECOVERY, max_rate=pipe.max_rate, max_time=pipe.max_time
    )


def _check_relays(
    via: dict[str, str], workers: list[WorkerStatus], output: Callable[[str], None]
) -> None:
    up = (worker for worker in workers if worker.state is WorkerState.UP)
    if not any(via.items() <= worker.labels.items() for worker in up):
        output("warning: no worker that is up has the --via labels, so there is no relay for now")

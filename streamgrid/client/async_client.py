"""The client for asyncio programs."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from msgspec.structs import replace

from streamgrid.client import validation
from streamgrid.client.connection import CoordinatorSession, R
from streamgrid.client.sync.result import SyncResult
from streamgrid.client.validation import PipelineSource, StrPath
from streamgrid.errors import ConfigError, RequestError
from streamgrid.protocol import client_messages as m
from streamgrid.protocol import value_codec
from streamgrid.protocol.messages import Message
from streamgrid.protocol.status import (
    Decision,
    Explanation,
    ForgottenWorker,
    JobStatus,
    JobSummary,
    LinkStatus,
    LogLine,
    Migration,
    Quantity,
    Revocation,
    Sample,
    WorkerStatus,
)
from streamgrid.transport.net.addresses import DEFAULT_COORDINATOR, Address, given_coordinator
from streamgrid.transport.security.tokens import find_token
from streamgrid.units import parse_duration

if TYPE_CHECKING:
    from streamgrid.pipeline.loader import Pipeline

_MAX_SAMPLE = 1000
_WAIT_POLL, _LOG_POLL, _TAP_POLL = 1.0, 0.25, 0.025
_LAST_LINES_WITHIN = 1.0
"""For how long after a job's end its workers may still be sending what it printed."""
_BACKLOG_GAP = 2.0
"""The longest between two deliveries from a worker that has more lines than it may send at once."""


class AsyncClient:
    """Talks to a coordinator. Wherever a method takes `job`, that is an id or a pipeline's name.

    Args:
        coordinator: `host:port`; by default STREAMGRID_COORDINATOR, or else this machine.
        token: By default the one in `token_file`, or else in STREAMGRID_TOKEN.
        reconnect_for: How many seconds a request waits for a coordinator that has gone away.
    """

    def __init__(
        self,
        coordinator: str | None = None,
        *,
        token: str | None = None,
        token_file: StrPath | None = None,
        reconnect_for: float = 60.0,
    ) -> None:
        address = given_coordinator(coordinator) or DEFAULT_COORDINATOR
        token = token or find_token(Path(token_file) if token_file else None)
        self._session = CoordinatorSession(Address.parse(address), token, reconnect_for)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._session.close()

    async def submit(
        self,
        pipeline: PipelineSource,
        *,
        scheduler: str | None = None,
        variables: Mapping[str, str] | None = None,
        start_within: float | str | None = None,
        resume: str | None = None,
        drop_state: Collection[str] = (),
        max_rate: float | str | None = None,
        max_time: float | str | None = None,
    ) -> str:
        """Submits a pipeline's file, or a dict of the same, and returns the new job's id.

        `variables` fill in `${NAME}`, ahead of the environment. A job that is still pending after
        `start_within` seconds fails. `resume` names a stopped or failed job whose state the new
        one takes over, by task name, except that of the tasks in `drop_state`. `max_rate` and
        `max_time` are written as for the command, or are in bytes a second and seconds.
        """
        loaded = validation.load(pipeline, local=False, scheduler=scheduler, variables=variables)
        seconds = None if start_within is None else parse_duration(start_within)
        return await submit_loaded(
            self, loaded.limited(max_rate, max_time), seconds, resume, drop_state
        )

    async def sync(self, source: StrPath, /, *destinations: StrPath, **options: Any) -> SyncResult:
        """Does what `streamgrid.sync` does, with this client's cluster for `WORKER:` places."""
        from streamgrid.client.sync.transfer import sync_async

        return await sync_async(source, *destinations, client=self, **options)

    async def status(self, job: str) -> JobStatus:
        return await self._job(m.GetJob(job))

    async def watch(self, job: str, interval: float = 0.25) -> AsyncIterator[JobStatus]:
        """The job's status now, then every `interval` seconds, and last as it ended."""
        status = await self.status(job)
        yield status
        while not status.state.ended:
            status = await self._job(m.GetJob(status.id, interval))
            yield status

    async def wait(self, job: str, timeout: float | str | None = None) -> JobStatus:
        """The job's status once it has ended, in success or not. Raises TimeoutError."""
        seconds = None if timeout is None else parse_duration(timeout)
        status = await self.status(job)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not status.state.ended:
                    status = await self._job(m.GetJob(status.id, _WAIT_POLL))
        if not status.state.ended:
            cause = f", waiting for {status.waiting_for}" if status.waiting_for else ""
            raise TimeoutError(f"job {status.id} is still {status.state}{cause}")
        return status

    async def cancel(self, job: str, *, discard: bool = False) -> JobStatus:
        """Ends a job for good, even one that is stopped, and returns once it has.

        An endless job first delivers what it has taken, unless it is to `discard` that. Raises
        RequestError if it cannot at present, and then nothing is lost.
        """
        return await self._job(m.Cancel(job, discard))

    async def stop(self, job: str, *, now: bool = False) -> JobStatus:
        """Saves a job and halts it, for `submit` to resume. Returns once it has ended.

        Raises RequestError if it cannot be saved, and then it goes on. With `now` it is not saved
        anew, and what it has done since its latest checkpoint is done again when it resumes.
        """
        return await self._job(m.StopJob(job, now))

    async def jobs(self, limit: int = 50, *, kept: bool = False) -> list[JobSummary]:
        """The latest `limit` jobs and any older one that is still active, oldest first.

        With `kept`, they are instead all the ended jobs that still have a checkpoint or files.
        """
        return (await self._session.ask(m.ListJobs(limit, kept), m.JobsReply)).jobs

    async def decisions(self, job: str, limit: int = 100) -> list[Decision]:
        """The latest `limit` decisions of the job's scheduler, oldest first."""
        return (await self._session.ask(m.ListDecisions(job, limit), m.DecisionsReply)).decisions

    async def workers(self) -> list[WorkerStatus]:
        return (await self._session.ask(m.ListWorkers(), m.WorkersReply)).workers

    async def links(self, *, measure: bool = False) -> list[LinkStatus]:
        """The links that have been measured; with `measure`, all of them, just now."""
        return (await self._session.ask(m.ListLinks(measure), m.LinksReply)).links

    async def link_history(self, source: str, target: str) -> list[Sample]:
        """The bandwidth from one worker to another as (Unix time, bytes a second), oldest first."""
        request = m.GetHistory(Quantity("bandwidth", source, target))
        return (await self._session.ask(request, m.HistoryReply)).samples

    async def why(self, job: str) -> Explanation:
        """What limits the job now. Just after a start or a move, the answer takes a moment."""
        return (await self._session.ask(m.Explain(job), m.ExplanationReply)).explanation

    async def logs(
        self, job: str, *, follow: bool = False, tail: int | None = None
    ) -> AsyncIterator[LogLine]:
        """What the job has printed and met, or the last `tail` lines. With `follow`, to its end."""
        after, backlog_until = None, 0.0
        while True:
            page = await self._session.ask(m.GetLog(job, after, tail), m.LogReply)
            has_prints = any(line.worker for line in page.lines)
            if page.ended_for is not None and after is not None and has_prints:
                backlog_until = time.monotonic() + _BACKLOG_GAP
            has_ended = (page.ended_for or 0) > _LAST_LINES_WITHIN
            is_over = has_ended and time.monotonic() > backlog_until
            job, after = page.job, page.cursor
            for line in page.lines:
                yield line
            if len(page.lines) < m.LOG_PAGE:
                if not follow or is_over:
                    return
                await asyncio.sleep(_LOG_POLL)

    async def tap(
        self, job: str, task: str, *, count: int = 10, timeout: float | str = 10.0
    ) -> list[Any]:
        """Up to `count` records that a task sends or a sink takes, shortened, as JSON's types."""
        deadline = time.monotonic() + parse_duration(timeout)
        if not 0 < count <= _MAX_SAMPLE:
            raise ConfigError(f"a sample has 1 to {_MAX_SAMPLE} records, not {count}")
        records, is_first = list[Any](), True
        while len(records) < count and ((seconds := deadline - time.monotonic()) > 0 or is_first):
            request = m.Tap(job, task, count - len(records), max(seconds, 0.0))
            if (more := (await self._session.ask(request, m.TapReply)).records) is None:
                if is_first:
                    raise RequestError(f'task "{task}" has ended, so nothing passes through it')
                break
            records += map(json.loads, more)
            is_first = False
            await asyncio.sleep(0 if more else _TAP_POLL)  # its runner may be starting
        return records

    async def migrate(self, job: str, task: str, worker: str) -> Migration | None:
        """Returns once the task runs on `worker`; None if it already did."""
        reply = await self._session.ask(m.Migrate(job, task, worker), m.MovesReply)
        return next(iter(reply.migrations), None)

    async def drain(self, worker: str, *, undo: bool = False) -> list[Migration]:
        """Gives `worker` no new tasks, and moves those it has. Raises RequestError if any stay."""
        return (await self._session.ask(m.DrainWorker(worker, undo), m.MovesReply)).migrations

    async def revoke(self, id_or_name: str) -> Revocation:
        """Revokes a worker token for good, by its id or by a worker that last joined with it."""
        return (await self._session.ask(m.Revoke(id_or_name), m.RevokeReply)).revocation

    async def forget(self, worker: str) -> ForgottenWorker:
        """Removes a retired worker. Raises RequestError if it is connected, or a job needs it."""
        return (await self._session.ask(m.ForgetWorker(worker), m.ForgetReply)).worker

    async def _job(self, request: m.GetJob | m.Cancel | m.StopJob) -> JobStatus:
        status = (await self._session.ask(request, m.JobReply)).status
        tasks = {
            name: replace(task, result=task.result and value_codec.decode(task.result))
            for name, task in status.tasks.items()
        }
        return replace(status, tasks=tasks)


async def ask(client: AsyncClient, request: Message, expected: type[R]) -> R:
    """Makes a request that only our own commands need, and that the public methods leave out."""
    return await client._session.ask(request, expected)


def session_of(client: AsyncClient) -> CoordinatorSession:
    return client._session


def report_outages(client: AsyncClient, output: Callable[[str], None]) -> None:
    """From now on, `output` gets one line each time that the client waits for the coordinator."""
    client._session.on_loss = output


def expect_coordinator(client: AsyncClient) -> None:
    """From now on, even the client's first request waits for a coordinator that is away."""
    client._session.is_expected = True


async def submit_loaded(
    client: AsyncClient,
    pipeline: "Pipeline",
    start_within: float | None = None,
    resume: str | None = None,
    drop_state: Collection[str] = (),
    *,
    disposable: bool = False,
) -> str:
    """Like `AsyncClient.submit`, for a pipeline that the caller has already loaded."""
    if drop_state and not resume:
        raise ConfigError("there is state to drop only when a job is resumed")
    bundle = pipeline.bundle.data if pipeline.bundle else None
    job = secrets.token_hex(6)
    request = m.Submit(
        job, pipeline.spec, bundle, start_within, resume, tuple(drop_state), disposable
    )
    return (await ask(client, request, m.JobReply)).status.id

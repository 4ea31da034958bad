"""What the holder of a client token may ask. A request that is not listed here is refused.

The ids and names of a token's jobs are given the token's id as a prefix, and so is any id or name
that it asks about. It therefore has no way to name another's job, let alone to collide with it.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from streamgrid.coordinator.api.revoke_forget import Removals
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.errors import RequestError
from streamgrid.pipeline import grants
from streamgrid.protocol import client_messages as m
from streamgrid.protocol.grants import job_prefix
from streamgrid.protocol.messages import Message
from streamgrid.protocol.status import JobSummary, WorkerStatus
from streamgrid.transport.security.tls import Guest

_ABOUT_ONE_JOB = (m.GetJob, m.Cancel, m.GetLog, m.GetNotifications, m.Attend)
_SUBMIT_FIELDS = {"id", "spec", "start_within", "resume", "drop_state", "disposable", "attended"}
_LONGEST_NAME = 63
_ALL = 2**31


@dataclass
class ClientAccess:
    _token: Guest
    _answer: Callable[[Message], Awaitable[Message]]
    _jobs: JobManager
    _removals: Removals

    async def answer(self, request: Message) -> Message:
        self._removals.refuse_revoked(self._token)
        if isinstance(request, _ABOUT_ONE_JOB):
            return await self._answer(replace(request, job=await self._own_job(request.job)))
        match request:
            case m.Submit():
                reply = await self._answer(await self._confined(request))
                self._removals.end_revoked_jobs()  # it may have been revoked meanwhile
                return reply
            case m.ListJobs():
                return m.JobsReply(await self._own_jobs(request))
            case m.ListWorkers():
                everyone = await self._answer(request)
                assert isinstance(everyone, m.WorkersReply)
                granted = {grant.worker for grant in self._token.grants}
                return m.WorkersReply([_outline(w) for w in everyone.workers if w.name in granted])
        raise RequestError(
            f"client token {self._token.id} may not ask that: {grants.ONLY_COPIES}, and see or "
            "cancel its own jobs; this takes the cluster's token"
        )

    async def _confined(self, request: m.Submit) -> m.Submit:
        token = self._token
        spec = grants.confined(request.spec, token.id, token.grants)
        if extra := grants.set_beyond(request, _SUBMIT_FIELDS):
            raise RequestError(f"client token {token.id} may not give a job {extra[0]}")
        return replace(
            request,
            id=self._prefixed(request.id),
            spec=replace(spec, name=self._prefixed(spec.name)),
            resume=request.resume and await self._own_job(request.resume),
        )

    async def _own_job(self, id_or_name: str) -> str:
        job = await self._jobs.look_up(self._prefixed(id_or_name))
        if job is None or job.record.spec.owner != self._token.id:
            raise RequestError(f'client token {self._token.id} has no job "{id_or_name}"')
        return job.record.id

    async def _own_jobs(self, request: m.ListJobs) -> list[JobSummary]:
        every = await (
            self._jobs.summaries_of_kept() if request.kept else self._jobs.summaries(_ALL)
        )
        own = [job for job in every if job.id.startswith(job_prefix(self._token.id))]
        first = 0 if request.kept else len(own) - request.limit
        return [job for at, job in enumerate(own) if at >= first or not job.state.ended]

    def _prefixed(self, name: str) -> str:
        prefix = job_prefix(self._token.id)
        if len(whole := prefix + name.removeprefix(prefix)) <= _LONGEST_NAME:
            return whole
        digest = hashlib.blake2b(whole.encode(), digest_size=6).hexdigest()
        return whole[: _LONGEST_NAME - len(digest)] + digest


def _outline(worker: WorkerStatus) -> WorkerStatus:
    """Says nothing of what the worker does for others."""
    return WorkerStatus(worker.name, {}, worker.state, worker.address, [], allow=worker.allow)

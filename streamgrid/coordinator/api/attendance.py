"""Lets a job take the name of an attended job whose command has died.

A command attends its job by saying twice a second that it is there. Silence alone ends nothing,
since the command may only be cut off. It counts only once another job wants the name.
"""

import asyncio
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job_driver import Services
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.logging_setup import log
from streamgrid.protocol.client_messages import Submit

_PATIENCE = 5.0
_TIME_TO_RECONNECT = 2.5
_TIME_TO_CLEAN_UP = 2.0
"""The old job's workers get this long to end its tasks, since one of them may be away."""
_LOOK_EVERY = 0.05


class _Sighting(NamedTuple):
    at: float
    serving: asyncio.Task[Any]
    """What serves the command's connection, and so ends when that closes."""


class Attendance:
    def __init__(self, jobs: JobManager, services: Services) -> None:
        self._jobs = jobs
        self._services = services
        self._latest = WeakKeyDictionary[Job, _Sighting]()

    def note(self, job: Job) -> None:
        """Call this while answering a request from the job's command."""
        serving = asyncio.current_task()
        assert serving
        self._latest[job] = _Sighting(self._services.clock(), serving)

    async def make_way(self, request: Submit) -> None:
        """Cancels each attended job of the same name and owner whose command is gone."""
        for job in self._jobs.active_jobs().values():
            old = job.record
            is_namesake = (old.spec.name, old.spec.owner) == (request.spec.name, request.spec.owner)
            if (
                is_namesake
                and old.attended
                and old.id != request.id
                and await self._is_abandoned(job)
            ):
                log.info("cancelling a job whose command is gone", job=old.id, successor=request.id)
                await self._cancel(job)

    async def _is_abandoned(self, job: Job) -> bool:
        """Earlier silence on an open connection is not counted: we may have been cut off too."""
        clock, last = self._services.clock, self._latest.get(job)
        give_up_at = clock() + _PATIENCE
        while self._latest.get(job) is last and not job.record.state.ended:
            has_hung_up = last and last.serving.done() and clock() > last.at + _TIME_TO_RECONNECT
            if has_hung_up or clock() > give_up_at:
                return True
            await asyncio.sleep(_LOOK_EVERY)
        return False

    async def _cancel(self, job: Job) -> None:
        job.cancel(discard=True)
        self._jobs.poke()
        await self._services.stepped.within(_TIME_TO_CLEAN_UP, lambda: job.record.state.ended)

"""Passes a client's requests for a task's notifications on to its runner, and the answers back.

Nothing is kept here beyond a request. The runner has the items and the client has its position, so
whatever is lost on the way is asked for again. Only a live instance answers: a request to one that
is gone waits until the job has replaced it, or has ended.
"""

import itertools
import random
from dataclasses import dataclass

from streamgrid.coordinator.job.job_record import JobRecord, Placement
from streamgrid.coordinator.job_driver import Services
from streamgrid.errors import RequestError, suggest
from streamgrid.protocol.client_messages import GetNotifications, NotificationsReply
from streamgrid.protocol.messages import FetchNotifications, NotificationsFetched
from streamgrid.protocol.status import TaskState


@dataclass
class _Fetch:
    worker: str
    request: FetchNotifications
    answer: NotificationsFetched | None = None


class Notifications:
    def __init__(self, services: Services) -> None:
        self._send = services.send
        self._changed = services.stepped
        self._numbers = itertools.count(random.getrandbits(48))  # unlike our predecessor's
        self._open: dict[int, _Fetch] = {}

    async def take(self, job: JobRecord, request: GetNotifications) -> NotificationsReply:
        if (task := request.task) not in job.tasks:
            hint = suggest(task, job.tasks)
            raise RequestError(f'job {job.spec.name} has no task "{task}"; {hint}')
        while True:
            await self._changed.until(lambda: job.state.ended or _running(job, task))
            if (at := _running(job, task)) is None:
                return NotificationsReply(job.id, ended=True)
            handled = request.handled if request.epoch == at.epoch else 0
            if answer := await self._fetch(job, task, at, handled):
                return NotificationsReply(job.id, at.epoch, answer.first, answer.items)

    def hear(self, worker: str, answer: NotificationsFetched) -> None:
        if (fetch := self._open.get(answer.number)) and fetch.worker == worker:
            fetch.answer = answer
            self._changed.notify()

    def on_join(self, worker: str) -> None:
        """The worker may have missed a request, or its answer may have been lost."""
        for fetch in self._open.values():
            if fetch.worker == worker:
                self._send(worker, fetch.request)

    async def _fetch(
        self, job: JobRecord, task: str, at: Placement, handled: int
    ) -> NotificationsFetched | None:
        number = next(self._numbers)
        request = FetchNotifications(number, job.id, at.epoch, handled)
        fetch = self._open[number] = _Fetch(at.worker, request)
        try:
            self._send(at.worker, request)
            await self._changed.until(lambda: fetch.answer or _running(job, task) != at)
        finally:
            del self._open[number]
        return fetch.answer


def _running(job: JobRecord, name: str) -> Placement | None:
    task = job.tasks[name]
    return task.placement if task.state is TaskState.RUNNING else None

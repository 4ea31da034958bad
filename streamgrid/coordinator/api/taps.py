"""Asks a task's instances for a few of their records, and gathers the answers.

A runner hides the secrets of its own task. One from further upstream is known only to the worker
that gave it, so the records go by way of each such worker before anyone sees them.
"""

import itertools
import random
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from streamgrid.concurrency import Signal
from streamgrid.coordinator.job.machine import Job
from streamgrid.errors import RequestError, suggest
from streamgrid.pipeline.allowlist import runs_code
from streamgrid.protocol.client_messages import Tap
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.messages import (
    MAX_SAMPLED_RECORDS,
    Message,
    RecordsSampled,
    Redact,
    SampleRecords,
)
from streamgrid.protocol.status import TaskState
from streamgrid.tasks import BUILTINS

_MAX_INSTANCES = 8
_WATCH_FOR, _STARTING = 2.0, 0.2
_TIME_TO_ANSWER = 3.0


@dataclass
class _Gathering:
    awaited: list[str]
    """The worker of each instance that has yet to answer."""
    records: list[str] = field(default_factory=list)

    def is_complete(self) -> bool:
        return not self.awaited


class Taps:
    def __init__(self, send: Callable[[str, Message], None]) -> None:
        self._send = send
        self._numbers = itertools.count(random.getrandbits(48))  # unlike our predecessor's
        self._open: dict[int, _Gathering] = {}
        self._changed = Signal()

    async def take(self, job: Job, request: Tap) -> list[str] | None:
        """Returns records that pass in the next few seconds, or None if the task has ended."""
        record = job.record
        names = [n for n in record.tasks if request.task in (n, record.spec.group_of(n))]
        if not names:
            known = {record.spec.group_of(name) for name in record.tasks}
            raise RequestError(
                f'job {record.spec.name} has no task "{request.task}"; '
                + suggest(request.task, known)
            )
        tasks = [record.tasks[name] for name in names]
        if record.outcome or not any(task.live for task in tasks):
            return None
        places = [t.placement for t in tasks if t.placement and t.state is TaskState.RUNNING]
        places = random.sample(places, min(len(places), _MAX_INSTANCES))
        count = min(request.count, MAX_SAMPLED_RECORDS)
        seconds = min(request.seconds, _WATCH_FOR if places else _STARTING)
        workers = [at.worker for at in places]
        with self._gathering(workers) as (number, gathering):
            for at in places:
                self._send(at.worker, SampleRecords(number, record.id, at.epoch, count, seconds))
            await self._changed.within(
                seconds + _TIME_TO_ANSWER * bool(places),
                lambda: len(gathering.records) >= count or (places and gathering.is_complete()),
            )
        records = gathering.records[:count]
        for worker, secrets in _secrets_by_worker(job, names, workers).items() if records else ():
            with self._gathering([worker]) as (number, redacted):
                self._send(worker, Redact(number, record.id, sorted(secrets), records))
                await self._changed.within(_TIME_TO_ANSWER, redacted.is_complete)
            records = redacted.records[: len(records)]
        return records

    def hear(self, worker: str, answer: RecordsSampled) -> None:
        if (gathering := self._open.get(answer.number)) and worker in gathering.awaited:
            gathering.awaited.remove(worker)
            gathering.records += answer.records
            self._changed.notify()

    @contextmanager
    def _gathering(self, workers: Iterable[str]) -> Iterator[tuple[int, _Gathering]]:
        number = next(self._numbers)
        self._open[number] = _Gathering(list(workers))
        try:
            yield number, self._open[number]
        finally:
            del self._open[number]


def _secrets_by_worker(
    job: Job, tapped: list[str], origins: Collection[str]
) -> dict[str, set[str]]:
    """The secrets that may have come to the tapped tasks as data, by the worker that has them.

    A guest is shown no records but its own. Raises RequestError if they cannot be made safe.
    """
    spec, cluster, found = job.record.spec, job.cluster, dict[str, set[str]]()
    for name in _upstream(spec, tapped):
        task, worker = spec.tasks[name], job.record.tasks[name].home
        if not (task.secrets and worker):
            continue
        if worker not in cluster.connected:
            obstacle = "is down"
        elif cluster.workers[worker].guest and set(origins) != {worker}:
            obstacle = "is a guest"
        else:
            found.setdefault(worker, set()).update(task.secrets)
            continue
        if runs_code(task, BUILTINS):
            raise RequestError(
                f'these records may hold a secret of task "{name}", and its worker "{worker}" '
                f'{obstacle}, so cannot be asked to hide it; tap "{name}" or a task before it'
            )
    return found


def _upstream(spec: JobSpec, names: list[str]) -> list[str]:
    found = set[str]()
    for name, task in reversed(spec.tasks.items()):
        if name in found or name in names:
            found.update(task.inputs, task.needs.values())
    return sorted(found)

"""Ends the jobs of a temporary worker that is gone for good, and then forgets the worker.

A worker that has only fallen silent may be on a laptop that is asleep, so its jobs wait for it.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from streamgrid.concurrency import Signal
from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job_driver import JobDriver
from streamgrid.errors import StreamgridError
from streamgrid.protocol.worker_names import is_temporary

_LOOK_EVERY = 1.0
_TIME_TO_CALL_AGAIN = 300.0
"""A killed process hangs up, but so may a router or a proxy, whose trouble passes."""


@dataclass
class TemporaryWorkers:
    _cluster: Cluster
    _active: Mapping[str, JobDriver]
    _forget: Callable[[str], Awaitable[object]]
    _clock: Callable[[], float]
    _hung_up_at: dict[str, float] = field(default_factory=dict)
    _changed: Signal = field(default_factory=Signal)
    _is_due: bool = False

    def on_departure(self, name: str) -> None:
        if is_temporary(name):
            if not self._cluster.workers[name].lost:
                self._hung_up_at[name] = self._clock()
            self._is_due = True
            self._changed.notify()

    async def watch(self) -> None:
        while True:
            await self._changed.within(_LOOK_EVERY, lambda: self._is_due)
            self._is_due = False
            for name in [*filter(is_temporary, self._cluster.workers)]:
                await self._review(name)

    async def _review(self, name: str) -> None:
        if name in self._cluster.connected or name not in self._cluster.workers:
            self._hung_up_at.pop(name, None)
        elif drivers := [each for each in self._active.values() if _needs(each, name)]:
            for driver in drivers if self._is_gone(name) else ():
                driver.job.fail(f'the command that ran worker "{name}" has ended', permanent=True)
                driver.poke()
        elif self._cluster.workers[name].lost:
            with suppress(StreamgridError):  # it is tried again at the next look
                await self._forget(name)
                self._hung_up_at.pop(name, None)

    def _is_gone(self, name: str) -> bool:
        worker, now = self._cluster.workers[name], self._clock()
        has_left = bool(worker.lost) and not worker.timed_out
        return has_left or now > self._hung_up_at.get(name, now) + _TIME_TO_CALL_AGAIN


def _needs(driver: JobDriver, worker: str) -> bool:
    return any(task.worker == worker for task in driver.job.record.spec.tasks.values())

"""Asks workers about the packages that jobs require, and says who could run a pipeline."""

import asyncio
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

from streamgrid.concurrency import Signal
from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.placement import as_placed, misplaced_rejects, rejects_writers
from streamgrid.pipeline.requirements import packages_in
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.messages import FindPackages, FoundPackages, Message
from streamgrid.protocol.status import Fit
from streamgrid.protocol.worker_names import is_temporary

_PATIENCE = 3.0
_ASK_AGAIN_AFTER = 5.0
"""Someone may install what a job is waiting for."""


@dataclass
class PackageInventory:
    _cluster: Cluster
    _send: Callable[[str, Message], None]
    _active: Callable[[], Iterable[JobSpec]]
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _answered: dict[str, int] = field(default_factory=dict)
    _changed: Signal = field(default_factory=Signal)

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(_ASK_AGAIN_AFTER)
            self.ask(self._cluster.shared)

    def ask(self, workers: Collection[str], *specs: JobSpec) -> int | None:
        """Asks about the packages of `specs`, or of active jobs. Returns the question's number."""
        tasks = (task for spec in specs or self._active() for task in spec.tasks.values())
        if not (packages := packages_in({each for task in tasks for each in task.requires})):
            return None
        question = FindPackages(next(self._numbers), sorted(packages))
        for worker in itertools.filterfalse(is_temporary, workers):
            self._send(worker, question)
        return question.number

    def hear(self, worker: str, answer: FoundPackages) -> None:
        self._cluster.note_packages(worker, answer.versions)
        self._answered[worker] = answer.number
        self._changed.notify()

    async def take(self, spec: JobSpec) -> None:
        """Asks about a job's packages, and waits a few seconds at most for the answers."""
        workers = set(self._cluster.shared)
        if (number := self.ask(workers, spec)) is not None:
            await self._changed.within(
                _PATIENCE, lambda: all(self._answered.get(each, -1) >= number for each in workers)
            )

    async def fits(self, spec: JobSpec) -> dict[str, Fit]:
        await self.take(spec)
        fits: dict[str, Fit] = {}
        for name, task in as_placed(spec).items():
            if not task.wiring.index:
                written = name.removesuffix(".0") if task.wiring.group else name
                fits[written] = self._cluster.fit(written, task)
        for writer, owner in rejects_writers(spec).items():
            if shortage := misplaced_rejects(spec, writer, owner, self._cluster):
                fits[writer] = Fit((), {}, shortage)
        return fits

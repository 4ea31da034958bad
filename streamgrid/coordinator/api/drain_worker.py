"""`drain`: jobs move their own tasks and streams off a draining worker, and this watches."""

from collections.abc import Iterable

from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job_driver import Services
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.errors import RequestError, suggest
from streamgrid.protocol.client_messages import DrainWorker
from streamgrid.protocol.status import Migration, WorkerState


async def drain_worker(
    request: DrainWorker, jobs: JobManager, services: Services
) -> list[Migration]:
    """Returns the moves, once each task has left or is known to have to stay."""
    name, cluster = request.worker, services.cluster
    if (worker := cluster.workers.get(name)) is None:
        raise RequestError(f'there is no worker "{name}"; {suggest(name, cluster.workers)}')
    if worker.lost:
        raise RequestError(f'worker "{name}" is down: it {worker.lost}')
    cluster.set_draining(name, not request.undo)
    drains = [_WorkerDrain(job, name) for job in jobs.active_jobs().values()]
    await services.store.save_worker(worker)
    jobs.poke()
    if request.undo:
        return []
    await services.stepped.until(
        lambda: cluster.state(name) is WorkerState.UP or all(each.settled() for each in drains)
    )
    if stuck := [line for each in drains for line in each.stuck()]:
        heading = f'worker "{name}" stays draining, but still runs these:'
        raise RequestError("\n  ".join([heading, *stuck]))
    return [migration for each in drains for migration in each.moved()]


class _WorkerDrain:
    """Watches one job move its tasks off a draining worker."""

    def __init__(self, job: Job, worker: str) -> None:
        self._job = job
        self._worker = worker
        move = job.record.migration
        self._first_epoch = move.target.epoch if move else job.record.last_epoch + 1
        for task in job.record.tasks:
            job.migrator.clear_backoff(task)

    def settled(self) -> bool:
        move = self._job.record.migration
        if move and self._worker in (move.source.worker, move.target.worker):
            return False
        if self._job.relays.depending_on(self._worker) is None:
            return False
        return all(self._obstacle(task) for task in self._remaining())

    def stuck(self) -> list[str]:
        job = self._job.record.spec.name
        lines = [f"{job}/{task}: {self._obstacle(task) or 'undone'}" for task in self._remaining()]
        return lines + [
            f'{job}: its stream from "{link.source}" to "{link.target}" has no other path'
            for link in self._job.relays.depending_on(self._worker) or ()
        ]

    def moved(self) -> list[Migration]:
        return self._own(self._job.record.migrations)

    def _remaining(self) -> list[str]:
        live = self._job.record.live_tasks()
        return [task for task, at in live.items() if at.worker == self._worker]

    def _obstacle(self, task: str) -> str | None:
        if immobility := self._job.placer.immobility(task):
            return immobility
        if not self._job.placer.candidates(task):
            return "no other worker can take it"
        failures = (
            each for each in self._own(self._job.record.aborted_migrations) if each.task == task
        )
        return next(
            (f'its move to "{each.target}" failed: {each.error}' for each in failures), None
        )

    def _own(self, migrations: Iterable[Migration]) -> list[Migration]:
        return [
            each
            for each in migrations
            if each.epoch >= self._first_epoch and each.source == self._worker
        ]

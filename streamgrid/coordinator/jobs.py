"""All jobs: the active ones with their drivers, and the rest in the store."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from streamgrid.concurrency import Background
from streamgrid.coordinator import views
from streamgrid.coordinator.cluster import Cluster
from streamgrid.coordinator.driver import Driver, Services
from streamgrid.coordinator.job import Job
from streamgrid.coordinator.records import JobRecord, TaskRecord
from streamgrid.errors import RequestError, suggest
from streamgrid.logs import log, log_crash
from streamgrid.pipeline.bundle import Bundle
from streamgrid.protocol.messages import Submit
from streamgrid.protocol.status import JobStatus, JobSummary


class Jobs:
    def __init__(self, cluster: Cluster, services: Services) -> None:
        self.active: dict[str, Driver] = {}
        self._cluster = cluster
        self._services = services
        self._drivers = Background(log_crash)
        self._admitting = asyncio.Lock()

    async def adopt(self) -> None:
        """Takes up the jobs that were active when the coordinator last ran."""
        for record in await self._services.store.active_jobs():
            self._start(record)
            log.info("job adopted", job=record.id, name=record.spec.name)

    async def close(self) -> None:
        await self._drivers.close()

    async def submit(self, request: Submit) -> None:
        spec, store = request.spec, self._services.store
        bundle = Bundle(request.bundle) if request.bundle else None
        if spec.bundle != (bundle and bundle.digest):
            raise RequestError("the pipeline's modules do not match their hash")
        async with self._admitting:
            if await store.find_job(request.id):
                return
            for driver in self.active.values():
                if (other := driver.job.record).spec.name == spec.name and not other.state.ended:
                    raise RequestError(
                        f'a job named "{spec.name}" is already {other.state} ({other.id}); '
                        "wait for it, cancel it, or give this pipeline another name"
                    )
            tasks = {name: TaskRecord() for name in spec.tasks}
            record = JobRecord(
                request.id, spec, self._services.clock(), tasks, request.start_within
            )
            await store.save_job(record, bundle)
            self._start(record)
        log.info("job submitted", job=record.id, name=spec.name)

    async def find(self, id_or_name: str) -> Job:
        named = (d for d in reversed(self.active.values()) if d.job.record.spec.name == id_or_name)
        if driver := self.active.get(id_or_name) or next(named, None):
            return driver.job
        if record := await self._services.store.find_job(id_or_name):
            return self._job(record)
        known = await self._services.store.job_names()
        raise RequestError(f'there is no job "{id_or_name}"; {suggest(id_or_name, known)}')

    async def summaries(self, limit: int) -> list[JobSummary]:
        """Every active job, and the latest of the others; oldest first."""
        stored = await self._services.store.latest_jobs(limit)
        jobs = {record.id: self._job(record) for record in stored}
        jobs |= {job_id: driver.job for job_id, driver in self.active.items()}
        summaries = (views.summary(job, self._services.clock()) for job in jobs.values())
        return sorted(summaries, key=lambda summary: summary.submitted_at)

    def status(self, job: Job) -> JobStatus:
        status = views.status(job, self._services.clock())
        if (driver := self.active.get(status.id)) and driver.trouble:
            return replace(status, waiting_for=f"the coordinator's disk: {driver.trouble}")
        return status

    def poke(self) -> None:
        for driver in self.active.values():
            driver.poke()

    def by_worker(self) -> Mapping[str, list[tuple[Job, str]]]:
        """The live tasks on each worker."""
        tasks = defaultdict(list)
        for driver in self.active.values():
            for name, placement in driver.job.live_tasks().items():
                tasks[placement.worker].append((driver.job, name))
        return tasks

    def load(self) -> Counter[str]:
        return Counter({worker: len(tasks) for worker, tasks in self.by_worker().items()})

    def _job(self, record: JobRecord) -> Job:
        if driver := self.active.get(record.id):
            return driver.job
        return Job(record, self._cluster, self._services.config.safe_point_timeout)

    def _start(self, record: JobRecord) -> None:
        driver = self.active[record.id] = Driver(self._job(record), self._services)
        self._drivers.spawn(self._drive(driver))

    async def _drive(self, driver: Driver) -> None:
        await driver.run()
        del self.active[driver.job.record.id]
        self._services.stepped.notify()

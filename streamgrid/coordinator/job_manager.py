"""All jobs: the active ones with their drivers, and the rest in the store."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from streamgrid.concurrency import BackgroundTasks
from streamgrid.coordinator.api.status import job_status, job_summary
from streamgrid.coordinator.job import resume
from streamgrid.coordinator.job.endless_jobs import (
    endless_sources,
    is_kept,
)
from streamgrid.coordinator.job.job_record import Checkpoint, JobRecord, TaskRecord
from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job_driver import JobDriver, Services
from streamgrid.coordinator.storage.leftover_files import Cleanup
from streamgrid.coordinator.storage.sqlite import StoreError
from streamgrid.coordinator.storage.version_2 import upgraded_checkpoint
from streamgrid.errors import RequestError, suggest
from streamgrid.logging_setup import log, log_crash
from streamgrid.pipeline.bundle import Bundle
from streamgrid.protocol.client_messages import Submit
from streamgrid.protocol.status import JobState, JobStatus, JobSummary


class JobManager:
    def __init__(self, services: Services) -> None:
        self.active: dict[str, JobDriver] = {}
        self.cleanup = Cleanup(services)
        self._services = services
        self._drivers = BackgroundTasks(log_crash)

    def active_jobs(self) -> dict[str, Job]:
        return {job_id: driver.job for job_id, driver in self.active.items()}

    async def adopt(self) -> None:
        """Takes up the jobs that were active when the coordinator last ran."""
        store, checkpoint_store = self._services.store, self._services.checkpoint_store
        active = await self._by_our_clock(await store.active_jobs())
        resumable = [record for record in await store.jobs_to_clean_up() if record.resumable]
        for record in resumable:  # or a new job might discard one that is only in a newer format
            with suppress(StoreError):
                await self._checkpoints_of(record)
        in_use = {record.checkpoint_folder for record in active + resumable}
        await checkpoint_store.remove_all_but(in_use)
        for record in active:
            self._start(record, await self._checkpoints_of(record))
            log.info("job adopted", job=record.id, name=record.spec.name)

    async def close(self) -> None:
        await self._drivers.close()

    async def submit(self, request: Submit, bundle: Bundle | None) -> None:
        """Saves and starts a job. The request must already have passed admission."""
        spec, store = request.spec, self._services.store
        async with self.cleanup.lock:
            if await store.find_job(request.id):
                return
            old = (await self.find(request.resume)).record if request.resume else None
            if old:
                resume.check_resumable(old)
            for driver in self.active.values():
                if (other := driver.job.record).spec.name == spec.name and other.holds_name:
                    raise RequestError(
                        f'a job named "{spec.name}" is already {other.state} ({other.id}); '
                        "wait for it, cancel it, or give this pipeline another name"
                    )
            tasks, now = {name: TaskRecord() for name in spec.tasks}, self._services.clock()
            record = JobRecord(
                request.id,
                spec,
                now,
                tasks,
                request.start_within,
                request.disposable,
                attended=request.attended,
            )
            if old:
                await self._resume(old, record, bundle, request.drop_state)
            else:
                record = replace(record, warnings=await self._discard_failures(spec.name))
                await store.save_job(record, bundle=bundle)
                self._start(record)
        log.info("job submitted", job=record.id, name=spec.name)

    async def cancel(self, job_id: str, *, discard: bool) -> None:
        """Raises RequestError, and loses nothing, if what the job took cannot be delivered now."""
        job = await self.find(job_id)
        if job.record.outcome and not discard:
            job = await self._revive(job_id)
        job.cancel(discard=discard)
        self.poke()
        await self._services.stepped.until(
            lambda: job_id not in self.active or (not discard and job.draining.holds_up)
        )
        if job_id in self.active:
            raise RequestError(
                f"job {job_id} has yet to deliver what it has taken, and ends once it has: "
                f"{job.draining.obstacle}"
            )
        async with self.cleanup.lock:
            record = (await self.find(job_id)).record
            if is_kept(record) and not discard:
                raise RequestError(
                    f"job {job_id} cannot deliver what it has taken, which is being kept: "
                    f"{record.error or 'it has to be resumed first'}"
                )
            if record.resumable or record.keeps_files:
                record.cancel_after_end()
                await self.cleanup.discard(record)
        await self.cleanup.wait_until_cleared(job_id)

    async def set_aside(self) -> None:
        """Stops every active job, but drains any that holds data which no resume could deliver."""
        for driver in list(self.active.values()):
            job, record = driver.job, driver.job.record
            if endless_sources(record) and record.unresumable_task() and not record.outcome:
                job.cancel()
                driver.poke()
            else:
                job.stop(at_once=True)
                driver.poke()
                await self.wait_until_over(record.id)

    async def find(self, id_or_name: str) -> Job:
        if job := await self.look_up(id_or_name):
            return job
        known = await self._services.store.job_names()
        raise RequestError(f'there is no job "{id_or_name}"; {suggest(id_or_name, known)}')

    async def look_up(self, id_or_name: str) -> Job | None:
        named = (d for d in reversed(self.active.values()) if d.job.record.spec.name == id_or_name)
        if driver := self.active.get(id_or_name) or next(named, None):
            return driver.job
        if record := await self._services.store.find_job(id_or_name):
            return self._job(record, await self._checkpoints_of(record) if record.resumable else ())
        return None

    async def summaries(self, limit: int) -> list[JobSummary]:
        """Every active job, and the latest of the others; oldest first."""
        stored = await self._services.store.latest_jobs(limit)
        latest = {record.id: self._job(record) for record in reversed(stored)}
        older = [job for job_id, job in self.active_jobs().items() if job_id not in latest]
        return [job_summary(job, self._services.clock()) for job in (*older, *latest.values())]

    async def summaries_of_kept(self) -> list[JobSummary]:
        """Every ended job that still has a checkpoint or files; oldest first."""
        records = await self._services.store.jobs_to_clean_up()
        return [job_summary(self._job(record), self._services.clock()) for record in records]

    def status(self, job: Job) -> JobStatus:
        driver = self.active.get(job.record.id)
        status = job_status(job, self._services.clock(), driver.meter if driver else None)
        if driver and driver.trouble:
            return replace(status, waiting_for=f"the coordinator's disk: {driver.trouble}")
        return status

    async def wait_until_over(self, job: str) -> None:
        await self._services.stepped.until(lambda: job not in self.active)

    def poke(self) -> None:
        for driver in self.active.values():
            driver.poke()

    def by_worker(self) -> Mapping[str, list[tuple[Job, str]]]:
        """The live tasks on each worker."""
        tasks = defaultdict(list)
        for driver in self.active.values():
            for name, placement in driver.job.record.live_tasks().items():
                tasks[placement.worker].append((driver.job, name))
        return tasks

    def load(self) -> Counter[str]:
        return Counter({worker: len(tasks) for worker, tasks in self.by_worker().items()})

    async def _by_our_clock(self, active: list[JobRecord]) -> list[JobRecord]:
        """If the clock has gone back, so do the jobs' beginnings, and their own time runs on."""
        store = self._services.store
        latest = max([await store.latest_time(), *(record.submitted_at for record in active)])
        if not active or (setback := latest - self._services.clock()) <= 0:
            return active
        moved = [replace(record, submitted_at=record.submitted_at - setback) for record in active]
        with suppress(StoreError):  # each job saves itself before it does anything
            await store.save_job(*moved)
        return moved

    async def _resume(
        self, old: JobRecord, new: JobRecord, bundle: Bundle | None, drop: Collection[str]
    ) -> None:
        await self.wait_until_over(old.id)
        intact = await self._checkpoints_of(old)
        new, first = resume.restore_into(old, intact[-1] if intact else None, new, drop)
        await self._services.checkpoint_store.keep(new.checkpoint_folder, first)
        await self._services.store.save_job(new, old, bundle=bundle)
        self._start(new, [first])

    async def _revive(self, job_id: str) -> Job:
        """Runs an ended job again, if it holds data that it has yet to deliver."""
        await self.wait_until_over(job_id)
        async with self.cleanup.lock:
            job, store = await self.find(job_id), self._services.store
            record = job.record
            has_code = not record.spec.bundle or await store.bundle(record.spec.bundle)
            if has_code and is_kept(record) and job.revive(self._services.clock()):
                self._drive(job)
        return job

    async def _discard_failures(self, name: str) -> list[str]:
        """Or else a nightly job that kept failing would fill a disk with unfinished files.

        Returns a warning for each job of that name which is kept for the data that it holds.
        """
        warnings = []
        for record in await self._services.store.jobs_to_clean_up():
            if record.spec.name == name and is_kept(record):
                fate = "resumed or cancelled" if record.resumable else "discarded"
                warnings.append(
                    f"job {record.id} of the same name ({record.state}) has not delivered all "
                    f"that it took, and is kept until it is {fate}"
                )
            elif record.spec.name == name and record.resumable and record.state is JobState.FAILED:
                await self.wait_until_over(record.id)
                await self.cleanup.discard(record)
                log.info("discarded the checkpoint of a failed job", job=record.id, name=name)
        return warnings

    async def _checkpoints_of(self, record: JobRecord) -> list[Checkpoint]:
        store = self._services.checkpoint_store
        stored = await store.load(record.checkpoint_folder, record.checkpoints)
        return [upgraded_checkpoint(each, record.tasks) for each in stored]

    def _job(self, record: JobRecord, checkpoints: Iterable[Checkpoint] = ()) -> Job:
        if driver := self.active.get(record.id):
            return driver.job
        services = self._services
        timeout, links = (
            services.config.safe_point_timeout,
            services.monitor.measurements.link_views,
        )
        return Job(record, services.cluster, timeout, checkpoints, links)

    def _start(self, record: JobRecord, checkpoints: Iterable[Checkpoint] = ()) -> None:
        now = self._services.clock()  # which may be behind the clock that made the checkpoints
        self._drive(self._job(record, [replace(c, at=min(c.at, now)) for c in checkpoints]))

    def _drive(self, job: Job) -> None:
        driver = self.active[job.record.id] = JobDriver(job, self._services)
        self._drivers.spawn(self._run_to_end(driver))

    async def _run_to_end(self, driver: JobDriver) -> None:
        await driver.run()
        del self.active[driver.job.record.id]
        self._services.stepped.notify()

"""Answers to clients' requests. Each may be repeated without harm, should its answer be lost."""

import asyncio
import math
from itertools import permutations

from streamgrid.coordinator.api import status
from streamgrid.coordinator.api.attendance import Attendance
from streamgrid.coordinator.api.drain_worker import drain_worker
from streamgrid.coordinator.api.explain import Explainer
from streamgrid.coordinator.api.notifications import Notifications
from streamgrid.coordinator.api.revoke_forget import Removals
from streamgrid.coordinator.api.taps import Taps
from streamgrid.coordinator.cluster.packages import PackageInventory
from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job_driver import Services
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.errors import RequestError
from streamgrid.measurement.bottleneck import find_limits
from streamgrid.pipeline import admission
from streamgrid.pipeline.bundle import Bundle
from streamgrid.pipeline.named_files import beyond_roots
from streamgrid.protocol import client_messages as m
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.messages import Accepted, Message, unexpected
from streamgrid.protocol.status import Explanation, LinkStatus, Migration, WorkerStatus
from streamgrid.protocol.worker_names import is_temporary

_TIME_TO_SHOW, _POLL = 4.0, 0.2
"""A job that has just started or moved is given this long to show its limit."""


class RequestHandlers:
    def __init__(
        self, jobs: JobManager, inventory: PackageInventory, removals: Removals, services: Services
    ) -> None:
        self.taps = Taps(services.send)
        self.notifications = Notifications(services)
        self._attendance = Attendance(jobs, services)
        self._cluster = services.cluster
        self._jobs = jobs
        self._inventory = inventory
        self._removals = removals
        self._services = services

    async def answer(self, request: Message) -> Message:
        history = self._services.history
        match request:
            case m.Submit():
                bundle = Bundle(request.bundle) if request.bundle else None
                admission.admit(request.id, request.spec, bundle)
                self._refuse_beyond_roots(request.spec)
                await self._inventory.take(request.spec)
                await self._attendance.make_way(request)
                await self._jobs.submit(request, bundle)
                self._attendance.note(job := await self._jobs.find(request.id))
                return m.JobReply(self._jobs.status(job))
            case m.Attend():
                self._attendance.note(await self._jobs.find(request.job))
                return Accepted()
            case m.CheckFit():
                if problem := admission.flaw(request.spec):
                    raise RequestError(problem)
                self._refuse_beyond_roots(request.spec)
                return m.FitReply(await self._inventory.fits(request.spec))
            case m.GetJob():
                job = await self._jobs.find(request.job)
                await self._services.stepped.within(request.wait, lambda: self._is_over(job))
                return m.JobReply(self._jobs.status(job))
            case m.Cancel():
                job = await self._jobs.find(request.job)
                await self._jobs.cancel(job.record.id, discard=request.discard)
                return m.JobReply(self._jobs.status(await self._jobs.find(job.record.id)))
            case m.StopJob():
                return m.JobReply(self._jobs.status(await self._stop(request)))
            case m.ListJobs(kept=True):
                return m.JobsReply(await self._jobs.summaries_of_kept())
            case m.ListJobs():
                return m.JobsReply(await self._jobs.summaries(request.limit))
            case m.ListDecisions():
                job = await self._jobs.find(request.job)
                found = await history.decisions(job.record.id, request.limit, request.stays)
                return m.DecisionsReply(found)
            case m.GetHistory():
                return await history.of(request.quantity, request.last)
            case m.ListWorkers():
                return m.WorkersReply(self._workers())
            case m.ListLinks():
                return m.LinksReply(await self._links(request.measure))
            case m.Migrate():
                return m.MovesReply(await self._migrate(request))
            case m.DrainWorker():
                return m.MovesReply(await drain_worker(request, self._jobs, self._services))
            case m.Revoke():
                return m.RevokeReply(await self._removals.revoke(request.id_or_name))
            case m.ForgetWorker():
                return m.ForgetReply(await self._removals.forget(request.worker))
            case m.Explain():
                job = await self._jobs.find(request.job)
                return m.ExplanationReply(await self._explain(job.record.id))
            case m.GetOutline():
                return m.OutlineReply(status.outline(await self._jobs.find(request.job)))
            case m.GetLog():
                return await self._log(request)
            case m.GetNotifications():
                job = await self._jobs.find(request.job)
                return await self.notifications.take(job.record, request)
            case m.Tap():
                return m.TapReply(await self.taps.take(await self._jobs.find(request.job), request))
        raise unexpected(request)

    def _refuse_beyond_roots(self, spec: JobSpec) -> None:
        for name, task in spec.tasks.items():
            worker = self._cluster.workers.get(task.worker or "")
            if worker and (problem := beyond_roots(task, worker.roots)):
                raise RequestError(f'task "{spec.group_of(name)}" {problem}')

    def _is_over(self, job: Job) -> bool:
        return job.record.id not in self._jobs.active

    async def _stop(self, request: m.StopJob) -> Job:
        job = await self._jobs.find(request.job)
        # Stopping at once would discard its work. One that is ending keeps what it has taken.
        is_cancel_in_effect = job.record.unresumable_task() and not job.record.drain
        stopping = job.stop(at_once=request.now and not is_cancel_in_effect)
        self._jobs.poke()
        await self._services.stepped.until(lambda: stopping.error or self._is_over(job))
        if stopping.error:
            raise RequestError(
                f"job {job.record.id} goes on, since it cannot be saved: {stopping.error}"
            )
        return job

    async def _explain(self, job_id: str) -> Explanation:
        clock, monitor = self._services.clock, self._services.monitor
        give_up_at = clock() + _TIME_TO_SHOW
        while True:
            decisions = await self._services.history.decisions(job_id, 1)
            job, now = await self._jobs.find(job_id), clock()
            driver, summary = self._jobs.active.get(job_id), self._jobs.status(job)
            tasks = driver.activities() if driver else {}
            findings = find_limits(tasks)
            is_new = any(not (task.lately or task.is_silent) for task in tasks.values())
            is_starting = not (tasks or job.record.outcome or job.placer.shortage())
            if now >= give_up_at or not (is_starting or is_new or (tasks and not findings)):
                explainer = Explainer(job, tasks, monitor.measurements, now)
                return explainer.explain(summary, findings, next(iter(decisions), None))
            await asyncio.sleep(_POLL)

    async def _log(self, request: m.GetLog) -> m.LogReply:
        record = (await self._jobs.find(request.job)).record
        lines, cursor = await self._services.history.log_of(record.id, request.after, request.tail)
        ended_for = None if record.ended_at is None else self._services.clock() - record.ended_at
        if ended_for and ended_for < 0:  # it ended under an earlier coordinator's clock
            ended_for = math.inf
        return m.LogReply(record.id, lines, cursor, ended_for)

    def _workers(self) -> list[WorkerStatus]:
        running, measurements = self._jobs.by_worker(), self._services.monitor.measurements
        jobs = self._jobs.active_jobs().values()
        relays = {job.record.spec.name: job.relays.in_use() for job in jobs}
        return [
            WorkerStatus(
                name,
                worker.labels,
                self._cluster.state(name),
                next(iter(worker.addresses), None),
                [f"{job.record.spec.name}/{task}" for job, task in running.get(name, ())],
                measurements.cores.get(name),
                measurements.load(name, self._services.clock()),
                self._cluster.traffic.get(name),
                worker.guest,
                worker.allow,
                worker.addresses,
                self._cluster.uplinks.get(name, ()),
                tuple(job for job, used in relays.items() if name in used),
                worker.guest in self._cluster.revoked,
                self._cluster.address_errors.get(name),
            )
            for name, worker in sorted(self._cluster.workers.items())
            if not is_temporary(name)
        ]

    async def _links(self, measure: bool) -> list[LinkStatus]:
        monitor, workers = self._services.monitor, self._cluster.shared
        if measure:
            if len(workers) > m.MAX_WORKERS_TO_MEASURE:
                raise RequestError(
                    f"every link can be measured among at most {m.MAX_WORKERS_TO_MEASURE} "
                    f"workers, and there are {len(workers)}"
                )
            await monitor.measure(list(permutations(sorted(workers), 2)))
        return monitor.links()

    async def _migrate(self, request: m.Migrate) -> list[Migration]:
        job = await self._jobs.find(request.job)
        move = job.migrate(request.task, request.worker)
        self._jobs.poke()
        await self._services.stepped.until(lambda: move.settled)
        if move.error:
            raise RequestError(f'task "{move.task}" did not move to "{move.worker}": {move.error}')
        return [move.migration] if move.migration else []

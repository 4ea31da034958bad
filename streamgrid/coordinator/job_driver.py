"""Runs one job's state machine: steps it, carries out its instructions, asks its scheduler."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal
from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.event_log import EventLog
from streamgrid.coordinator.job.machine import Job, Save, Send
from streamgrid.coordinator.scheduling.loop import TICK, SchedulingLoop
from streamgrid.coordinator.scheduling.plugin_host import open_plugin_host
from streamgrid.coordinator.scheduling.probes import LinkMonitor
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.coordinator.storage.history_store import History
from streamgrid.coordinator.storage.job_store import JobStore
from streamgrid.coordinator.storage.sqlite import StoreError
from streamgrid.errors import ProtocolError
from streamgrid.logging_setup import log, log_crash
from streamgrid.measurement.bottleneck import Activity
from streamgrid.pipeline.bundle import Bundle
from streamgrid.protocol.assignments import RunnerReport
from streamgrid.protocol.messages import Message


@dataclass(frozen=True)
class Services:
    """The parts of the coordinator that jobs and request handlers share."""

    config: CoordinatorConfig
    cluster: Cluster
    store: JobStore
    checkpoint_store: CheckpointStore
    monitor: LinkMonitor
    history: History
    clock: Callable[[], float]
    send: Callable[[str, Message], None]
    load: Callable[[], Mapping[str, int]]
    stepped: Signal
    """This signal is notified after any job's instructions have been carried out."""


class JobDriver:
    def __init__(self, job: Job, services: Services) -> None:
        self.job = job
        self.trouble: str | None = None
        """Why a decision cannot be written down, which holds the job still."""
        self._services = services
        monitor, policy = services.monitor, services.config.probes
        self._scheduling = SchedulingLoop(job, monitor.measurements, monitor.prober, policy)
        self.meter = self._scheduling.meter
        self._event_log = EventLog(job, self.meter, services.history)
        self._log = log.bind(job=job.record.id)
        self._poked = Signal()
        self._due = True
        self._open_rounds: set[int] = set()

    def poke(self) -> None:
        """Call this after giving the job an event."""
        self._due = True
        self._poked.notify()

    def hear(self, worker: str, report: RunnerReport) -> None:
        self._scheduling.hear(worker, report, self._services.clock())
        self.poke()

    def activities(self) -> dict[str, Activity]:
        return self._scheduling.activities(self._services.clock())

    async def run(self) -> None:
        record, services = self.job.record, self._services
        scheduling = BackgroundTasks(self._crashed)
        scheduling.spawn(self._schedule())
        try:
            while not record.state.ended:
                await self._poked.within(TICK, lambda: self._due)
                self._due = False
                try:
                    instructions = self.job.step(now := services.clock())
                    self._event_log.after_step(now)
                    await self._follow(instructions)
                    await self._prune()
                except Exception as error:  # the job must still be able to end
                    self._crashed(error)
                services.stepped.notify()
        finally:
            await scheduling.close()
            services.history.record(record.id, self._scheduling.decision_log.close())
        self._log.info("job ended", state=str(record.state), error=record.error)

    async def _follow(self, instructions: list[Save | Send]) -> None:
        """A worker that restarts during the save must not get what was meant for the old one."""
        incarnation = self.job.cluster.incarnation
        meant = {
            each.worker: incarnation(each.worker) for each in instructions if isinstance(each, Send)
        }
        for each in instructions:
            if isinstance(each, Save):
                await self._save(each)
            elif incarnation(each.worker) == meant[each.worker]:
                self._send(each)

    def _send(self, instruction: Send) -> None:
        try:
            self._services.send(instruction.worker, instruction.assignment)
        except ProtocolError as error:
            self.job.fail(
                f'worker "{instruction.worker}" cannot be sent its arguments: {error}',
                permanent=True,
            )

    async def _save(self, save: Save) -> None:
        record, backoff = self.job.record, Backoff(0.1, 2.0)
        while True:
            try:
                if save.checkpoint:
                    await self._services.checkpoint_store.keep(
                        record.checkpoint_folder, save.checkpoint
                    )
                await self._services.store.save_job(record)
            except StoreError as error:
                if self.trouble != str(error):
                    self._log.error("cannot save the job; retrying", cause=str(error))
                self.trouble = str(error)
                await backoff.pause()
            else:
                self.trouble = None
                return

    async def _prune(self) -> None:
        """Runs only after a save, so that the record on the disk names nothing that is gone."""
        record, checkpoints = self.job.record, self.job.checkpoints
        store, folder = self._services.checkpoint_store, record.checkpoint_folder
        rounds = {each.round.number for each in checkpoints.regions if each.round.open}
        if record.state.ended and not record.resumable:
            await store.remove(folder)
        elif self._open_rounds - rounds:
            files, settled = checkpoints.files_in_use(), checkpoints.settled_rounds()
            await store.prune(folder, record.checkpoints, files, rounds, settled)
        self._open_rounds = rounds

    async def _schedule(self) -> None:
        job, services = self.job, self._services
        spec, config, monitor = job.record.spec, services.config, services.monitor
        data = await services.store.bundle(spec.bundle) if spec.bundle else None
        bundle = Bundle(data) if data else None
        async with open_plugin_host(
            spec.scheduler, bundle, config.scheduler_timeout, self._say
        ) as ask:
            while not job.record.outcome:
                question = self._scheduling.question(services.load(), services.clock())
                advice = await ask(question)
                step = self._scheduling.follow(advice, question, services.clock())
                self.poke()
                if advice.error:
                    return
                monitor.send_probes(step.probes)
                services.history.record(job.record.id, step.decisions)
                await asyncio.sleep(step.ask_again_in)

    def _say(self, line: str) -> None:
        self._log.info("scheduler output", line=line)
        self._services.history.say(self.job.record.id, line)

    def _crashed(self, error: BaseException) -> None:
        log_crash(error)
        self.job.fail(f"the coordinator met an internal error: {error!r}")

"""Accepts workers and clients, and passes on what each says."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.coordinator.api.client_access import ClientAccess
from streamgrid.coordinator.api.handlers import RequestHandlers
from streamgrid.coordinator.api.revoke_forget import Removals
from streamgrid.coordinator.cluster.address_checks import AddressChecks
from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.cluster.guest_access import GuestAccess
from streamgrid.coordinator.cluster.membership import Membership
from streamgrid.coordinator.cluster.packages import PackageInventory
from streamgrid.coordinator.cluster.temporary_workers import TemporaryWorkers
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.job_driver import Services
from streamgrid.coordinator.job_manager import JobManager
from streamgrid.coordinator.scheduling.probes import LinkMonitor
from streamgrid.coordinator.storage.checkpoint_server import CheckpointServer
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore, MemoryCheckpointStore
from streamgrid.coordinator.storage.history_store import History, HistoryStore
from streamgrid.coordinator.storage.job_store import JobStore
from streamgrid.coordinator.storage.sqlite import IN_MEMORY
from streamgrid.errors import ConnectError, RequestError, RevokedError, StreamgridError
from streamgrid.forecasting import registry as forecasters
from streamgrid.logging_setup import log, log_crash
from streamgrid.protocol import messages as m
from streamgrid.protocol.assignments import JobCleared, RunnerReport
from streamgrid.protocol.client_messages import DrainWorker
from streamgrid.state_dir import hold_state_dir
from streamgrid.transport.control_connection import ControlConnection, answer_hello
from streamgrid.transport.net import accept
from streamgrid.transport.net.addresses import Address, listen
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Role, Tls
from streamgrid.units import format_duration

DATABASE, HISTORY, CHECKPOINTS = "coordinator.db", "history.db", "checkpoints"
_CLIENT_IDLE = 60.0
_CLIENT_HEARTBEAT = 1.0
_CLOCK_TOLERANCE = 5.0


def _steady_clock() -> Callable[[], float]:
    """Returns a clock of Unix time that never steps."""
    offset = time.time() - time.monotonic()
    return lambda: time.monotonic() + offset


class Coordinator:
    address: Address

    def __init__(
        self,
        config: CoordinatorConfig,
        store: JobStore,
        checkpoint_store: CheckpointStore,
        history_store: HistoryStore,
        cluster: Cluster,
        clock: Callable[[], float],
    ) -> None:
        self._config = config
        self._clock = clock
        self._background = BackgroundTasks(log_crash)
        self.membership = Membership(config, cluster, store, self._on_departure)
        send = self.membership.send
        self._monitor = LinkMonitor(cluster, forecasters.find(config.forecaster), send, clock)
        self._address_checks = AddressChecks(cluster, send)
        self._history = History(history_store, self._monitor.measurements, clock)
        self._services = services = Services(
            config,
            cluster,
            store,
            checkpoint_store,
            self._monitor,
            self._history,
            clock,
            send,
            lambda: self._jobs.load(),
            Signal(),
        )
        self._jobs: JobManager = JobManager(services)
        active = self._jobs.active
        self._inventory = PackageInventory(
            cluster, send, lambda: (driver.job.record.spec for driver in active.values())
        )
        self._checkpoint_server = CheckpointServer(
            checkpoint_store, self._jobs.active_jobs, cluster.revoked, self._background
        )
        removals = Removals(self.membership, self._checkpoint_server, self._jobs, services)
        self._removals = removals
        self._temporary = TemporaryWorkers(cluster, active, removals.forget, clock)
        self._handlers = RequestHandlers(self._jobs, self._inventory, removals, services)

    @classmethod
    @asynccontextmanager
    async def serving(
        cls, config: CoordinatorConfig, state_dir: Path | None, token: str
    ) -> AsyncIterator[Self]:
        """Serves for the length of the block. Jobs outlive it, if there is a `state_dir`."""
        tls, clock = Tls(certificates.issue(token, Role.COORDINATOR)), _steady_clock()
        async with AsyncExitStack() as stack:
            port = stack.enter_context(listen(Address.parse(config.listen)))
            if state_dir:
                stack.enter_context(hold_state_dir(state_dir, CHECKPOINTS))
                jobs, history = state_dir / DATABASE, state_dir / HISTORY
                checkpoint_store = CheckpointStore(state_dir / CHECKPOINTS)
            else:
                jobs, history, checkpoint_store = IN_MEMORY, IN_MEMORY, MemoryCheckpointStore()
            store, history_store = JobStore(jobs, config.keep_jobs, clock), HistoryStore(history)
            for database in (store, history_store):
                await database.open()
                stack.push_async_callback(database.close)
            cluster = Cluster(await store.workers(), certificates.ticket_key(token))
            for revoked in (*config.revoked, *await store.revoked_tokens()):
                cluster.revoke(revoked)
            self = cls(config, store, checkpoint_store, history_store, cluster, clock)
            self.address = Address.of(port)
            for close in (self._history.save, self._background.close, self._jobs.close):
                stack.push_async_callback(close)
            self._check_clock(max(await self._history.restore(), await store.latest_time()))
            await self._jobs.adopt()
            self._removals.end_revoked_jobs()
            self._background.spawn(self._history.keep())
            self._background.spawn(self.membership.watch())
            self._background.spawn(self._inventory.keep())
            self._background.spawn(self._temporary.watch())
            if config.metrics:
                from streamgrid.coordinator.metrics import CoordinatorMetrics
                from streamgrid.transport import metrics_server

                metrics = CoordinatorMetrics(self._jobs, self._services)
                await stack.enter_async_context(
                    metrics_server.serving(config.metrics, "coordinator", metrics)
                )
            accepting = await stack.enter_async_context(BackgroundTasks(log_crash))
            accepting.spawn(
                accept.serve_tls(
                    port,
                    tls.accepting,
                    lambda *streams: self._accept(ControlConnection(*streams)),
                    partial(self._checkpoint_server.greet, tls),
                )
            )
            yield self

    async def set_jobs_aside(self) -> None:
        await self._jobs.set_aside()

    def _check_clock(self, latest_stored: float) -> None:
        if (behind := latest_stored - self._clock()) > _CLOCK_TOLERANCE:
            log.warning(
                "the clock is behind the times that were stored; it is wrong now, or was then",
                behind=format_duration(round(behind)),
            )

    def _on_departure(self, worker: str) -> None:
        self._monitor.on_disconnect(worker)
        self._temporary.on_departure(worker)
        self._jobs.poke()

    def _accept(self, connection: ControlConnection) -> None:
        self._background.spawn(self._serve(connection))

    async def _serve(self, connection: ControlConnection) -> None:
        try:
            await answer_hello(connection)
            answered_at = self._clock()
            first = await connection.receive(_CLIENT_IDLE)
            if isinstance(first, m.Join):
                with connection.heartbeats(self._config.heartbeat):
                    await self._serve_worker(connection, first, self._clock() - answered_at)
            elif (guest := connection.guest) and not guest.grants:
                raise RequestError(
                    f"{guest.title} can only run a worker; this takes the cluster's token"
                )
            else:
                await self._serve_client(connection, first)
        except ConnectError:
            pass
        except StreamgridError as error:
            log.warning("refused a peer", cause=str(error))
            connection.send(m.Refused(str(error), revoked=isinstance(error, RevokedError)))
        finally:
            await connection.close()

    async def _serve_client(self, connection: ControlConnection, request: m.Message) -> None:
        answer = self._handlers.answer
        if token := connection.guest:
            answer = ClientAccess(token, answer, self._jobs, self._removals).answer
        while True:
            try:
                with connection.heartbeats(_CLIENT_HEARTBEAT):
                    connection.send(await answer(request))
            except StreamgridError as error:
                connection.send(m.Refused(str(error)))
            request = await connection.receive(_CLIENT_IDLE)

    async def _serve_worker(
        self, connection: ControlConnection, join: m.Join, round_trip: float
    ) -> None:
        async with self.membership.session(join, connection):
            self._services.cluster.round_trips[join.name] = round_trip
            self._monitor.drop_probes(join.name)
            self._address_checks.on_join(join.name, join.advertised)
            self._inventory.ask([join.name])
            self._handlers.notifications.on_join(join.name)
            for job, driver in self._jobs.active.items():
                driver.job.on_join(join.name, holds_job=job in join.jobs)
            self._jobs.poke()
            ended = [job for job in join.jobs if job not in self._jobs.active]
            self._background.spawn(self._jobs.cleanup.settle_with(join.name, ended))
            access = GuestAccess(join.name, self._jobs.active_jobs)
            while True:
                message = await connection.receive()
                if not self.membership.is_current(join.name, connection):
                    return
                if isinstance(message, m.Leave):
                    await self.membership.lose(join.name, "has shut down")
                elif not connection.guest or access.admits(message, self._clock()):
                    await self._hear(join.name, message)

    async def _drain(self, worker: str) -> None:
        with suppress(StreamgridError):  # what has to stay will wait for the worker to return
            await self._handlers.answer(DrainWorker(worker))
        self.membership.send(worker, m.Drained())

    async def _hear(self, worker: str, message: m.Message) -> None:
        match message:
            case RunnerReport() if driver := self._jobs.active.get(message.job):
                driver.hear(worker, message)
                self._address_checks.on_report(worker, message, driver.job.record, self._clock())
            case JobCleared() if driver := self._jobs.active.get(message.job):
                driver.job.on_cleared(worker, message)
                driver.poke()
            case JobCleared():
                self._background.spawn(self._jobs.cleanup.on_cleared(worker, message))
            case RunnerReport() if message.instances:  # it missed the end of the job
                await self._jobs.cleanup.settle_with(worker, [message.job])
            case m.RollCall():
                self.membership.on_roll_call(worker, message)
            case m.Leaving():
                self._background.spawn(self._drain(worker))
            case m.Probed() if worker in (message.source, message.target):
                self._monitor.on_probed(message)
            case m.AddressChecked():
                self._address_checks.on_checked(worker, message)
            case m.LogLines():
                signed = (replace(line, worker=worker) for line in message.lines)
                self._history.add_lines(message.job, signed)
            case m.RecordsSampled():
                self._handlers.taps.hear(worker, message)
            case m.NotificationsFetched():
                self._handlers.notifications.hear(worker, message)
            case m.FoundPackages():
                self._inventory.hear(worker, message)
            case m.TrafficUsed():
                self._services.cluster.note_traffic(worker, message.traffic)
                self._services.cluster.uplinks[worker] = message.uplinks
            case m.Advertise():
                await self.membership.on_advertise(worker, message)
                self._jobs.poke()
            case m.WorkerLoad():
                self._monitor.measurements.on_load(worker, message, self._clock())
            case m.FetchBundle() if data := await self._services.store.bundle(message.digest):
                self.membership.send(worker, m.BundleData(message.digest, data))

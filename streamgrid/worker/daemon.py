"""The worker daemon: joins the coordinator, stays joined, and does as the coordinator says."""

import asyncio
import secrets
import time
from contextlib import AsyncExitStack, ExitStack, suppress
from itertools import count
from typing import NoReturn

from msgspec.structs import replace

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal, first_of
from streamgrid.errors import (
    ConfigError,
    ConnectError,
    ProtocolError,
    RejectedError,
    StreamgridError,
    UnreachableError,
    cause_of,
)
from streamgrid.logging_setup import log, log_crash
from streamgrid.pipeline import requirements
from streamgrid.pipeline.secrets import redact_samples
from streamgrid.protocol import messages as m
from streamgrid.protocol.assignments import Assignment, JobCleared, RunnerReport
from streamgrid.protocol.paths import Usage
from streamgrid.protocol.preamble import DAEMON, RELAY
from streamgrid.protocol.status import UplinkStatus
from streamgrid.spooling import spool_files
from streamgrid.state_dir import default_state_dir, hold_state_dir
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net import devices, rate_limit
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Role, Tls
from streamgrid.worker import cpu_load
from streamgrid.worker.allow_and_secrets import apply_allowlist, complete_order, look_up_secrets
from streamgrid.worker.bundles import BundleCache
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.inbound_port import Handler, WorkerServer
from streamgrid.worker.log_buffer import LogBuffer
from streamgrid.worker.monthly_traffic import TrafficCount
from streamgrid.worker.pidfiles import Pidfiles
from streamgrid.worker.probes import ProbeService
from streamgrid.worker.relay.duties import RelayDuties
from streamgrid.worker.relay.forwarder_process import ForwarderProcess
from streamgrid.worker.roots import Roots
from streamgrid.worker.runner_process import RunnerProcess
from streamgrid.worker.runners import LANES, RunnerPool, RunnerServices
from streamgrid.worker.spool_servers import SpoolServers
from streamgrid.worker.uplinks.availability import Uplinks
from streamgrid.worker.uplinks.control import CoordinatorDialler
from streamgrid.worker.uplinks.ports import UplinkPorts

_SPOOLS = "spools"
_RATE_LIMIT_FILE = "pace"
_SAVE_TRAFFIC_EVERY = 10
_SEND_LOGS_EVERY = 0.2


class Worker:
    _bundles: BundleCache
    _spool_servers: SpoolServers
    _counter: TrafficCount
    _limiter: RateLimiter
    _pidfiles: Pidfiles
    _probes: ProbeService
    _relaying: RelayDuties
    _runners: RunnerPool
    _server: WorkerServer
    _uplinks: Uplinks
    _uplink_ports: UplinkPorts

    def __init__(self, config: WorkerConfig, token: str) -> None:
        self._config = config
        self._credentials = certificates.issue(token, Role.WORKER)
        self._tls = Tls(self._credentials)
        self._state_dir = (config.state_dir or default_state_dir("workers", config.name)).absolute()
        self._roots = Roots(config, self._state_dir / _SPOOLS)
        self._incarnation = secrets.token_hex(8)
        self._background = BackgroundTasks(log_crash)
        self._changed = Signal()
        self._assignments: dict[str, Assignment] = {}
        self._given_secrets: dict[str, set[str]] = {}
        """The values given to each job. A task keeps a value even if the secret's file changes."""
        self._reported_traffic: m.TrafficUsed | None = None
        self._coordinator: ControlConnection | None = None
        self._has_joined = self._drained = self._over_budget = False
        self._log_buffer = LogBuffer()
        self._spare_runners: list[RunnerProcess] = []

    async def run(self, stop: asyncio.Event) -> None:
        """Serves until `stop` is set. Then it drains, until done or `stop` is set again."""
        config = self._config
        self._roots.announce()
        async with AsyncExitStack() as resources:
            await self._set_up(resources)
            membership = asyncio.create_task(self._stay_joined())
            membership.add_done_callback(lambda _: stop.set())
            await stop.wait()
            is_busy = self._runners.jobs or self._relaying.jobs
            if is_busy and self._coordinator and config.drain_timeout:
                stop.clear()
                await self._drain(stop)
            await self._runners.stop(self._assign)
            await asyncio.gather(*map(self._spool_servers.end, self._spool_servers.jobs))
            self._send_logs()
            self._send(m.Leave())
            membership.cancel()
            try:
                with suppress(asyncio.CancelledError):
                    await membership
            finally:
                await self._background.close()
                self._counter.add(self._limiter.take_usage())
                self._counter.save()
        log.info("stopped")

    async def _open_state(self, resources: AsyncExitStack) -> None:
        config, state_dir = self._config, self._state_dir
        resources.enter_context(hold_state_dir(state_dir, "code", "runners"))
        for folder in (state_dir / _SPOOLS).glob("*"):
            spool_files.files_in(folder)  # a job that met a newer format would fail, and remove it
        self._pidfiles = Pidfiles(state_dir / "runners")
        self._counter = TrafficCount(state_dir / "traffic.json", config)
        await self._pidfiles.end_survivors()
        rate_limit.reset(state_dir / _RATE_LIMIT_FILE, config.max_rate)
        for uplink in config.uplinks:
            rate_limit.reset(state_dir / _RATE_LIMIT_FILE, uplink.max_rate, uplink.device)
        self._limiter = RateLimiter(state_dir / _RATE_LIMIT_FILE)

    async def _set_up(self, resources: AsyncExitStack) -> None:
        await self._open_state(resources)
        config, state_dir = self._config, self._state_dir
        pidfiles, limiter = self._pidfiles, self._limiter
        self._bundles = BundleCache(state_dir / "code", self._send)
        self._spool_servers = SpoolServers(pidfiles, self._background)
        self._uplinks = Uplinks(config, self._counter, limiter, self._follow_uplinks)
        self._probes = ProbeService(
            config.name,
            self._tls,
            limiter,
            self._send,
            self._background,
            lambda: self._uplinks.usable,
        )
        services = RunnerServices(
            self._runner_setup(),
            self._bundles,
            pidfiles,
            self._spool_servers,
            self._counter,
            self._report,
            self._buffer_log_line,
            self._send,
            self._spare_runners,
        )
        self._runners = RunnerPool(services, self._background)
        self._server = WorkerServer(config, self._handler_for, self._background)
        resources.callback(self._server.close)
        forwarder = ForwarderProcess(
            config, state_dir / _RATE_LIMIT_FILE, pidfiles, self._count_relayed
        )
        self._relaying = RelayDuties(config, forwarder, self._server.admit, self._background)
        if config.listen:
            self._server.open(Address.parse(config.listen))
        if config.uplinks:
            self._start_uplinks()
        self._background.spawn(cpu_load.report(self._send))
        self._background.spawn(self._count_traffic())
        self._background.spawn(self._send_logs_regularly())
        if config.metrics:
            from streamgrid.transport import metrics_server
            from streamgrid.worker.metrics import WorkerMetrics

            metrics = WorkerMetrics(
                config.name,
                self._counter,
                self._runners,
                lambda: bool(self._coordinator),
                self._uplink_statuses,
            )
            await resources.enter_async_context(
                metrics_server.serving(config.metrics, "worker", metrics)
            )

    async def _drain(self, stop_again: asyncio.Event) -> None:
        log.info("moving tasks away before stopping; signal again to stop at once")
        self._send(m.Leaving())
        drained = self._changed.within(
            self._config.drain_timeout, lambda: self._drained or not self._coordinator
        )
        await first_of(drained, stop_again.wait())

    # The coordinator.

    async def _stay_joined(self) -> None:
        """Runners carry on while the coordinator is away."""
        address = Address.parse(self._config.coordinator)
        dialler = CoordinatorDialler(address, self._tls, self._uplinks, self._counter)
        backoff, last_error = Backoff(0.05, 2.0), ""
        while True:
            try:
                connection = await dialler.dial()
                try:
                    joined = await self._join(connection, dialler)
                    backoff.reset()
                    last_error = ""
                    while connection.device:
                        serving = self._serve(connection, joined, joined.timeout)
                        better = await dialler.replacement(connection, serving, joined)
                        with ExitStack() as once_joined:
                            once_joined.callback(connection.abort)
                            self._coordinator = connection = better
                            joined = await self._join(connection, dialler)
                    # Half of the timeout leaves the other half to reconnect in.
                    await self._serve(connection, joined, joined.timeout / 2)
                finally:
                    self._coordinator = None
                    self._changed.notify()
                    await connection.close()
            except (ConnectError, ProtocolError) as error:
                if isinstance(error, RejectedError) and not self._has_joined:
                    raise
                if last_error != (last_error := str(error)):
                    log.warning(
                        "not connected to the coordinator; retrying",
                        cause=last_error,
                        unreachable=isinstance(error, UnreachableError),
                    )
            await backoff.pause()

    async def _join(self, connection: ControlConnection, dialler: CoordinatorDialler) -> m.Joined:
        config = self._config
        try:
            addresses, bound = self._whereabouts(connection)
        except StreamgridError as error:
            if self._has_joined:  # a new address can go as quickly as it came
                raise ConnectError(str(error)) from None
            raise
        jobs = sorted({*self._runners.jobs, *self._spool_servers.jobs, *self._relaying.jobs})
        connection.send(
            m.Join(
                config.name,
                self._incarnation,
                config.labels,
                addresses,
                bound,
                jobs,
                config.allowed,
                self._uplinks.usable or (),
                config.advertised,
                self._roots.names,
            )
        )
        answer = await dialler.answer(connection)
        if isinstance(answer, m.Refused):
            if answer.revoked:  # TLS has shown that this is the coordinator's word
                raise ConfigError(f"{answer.reason}; ask for a new one from `streamgrid token`")
            raise RejectedError(answer.reason)
        if not isinstance(answer, m.Joined):
            raise m.unexpected(answer)
        self._coordinator, self._has_joined = connection, True
        self._changed.notify()
        self._bundles.ask_again()
        self._reported_traffic = None
        self._report_traffic()
        self._advertise()  # an uplink may have changed while the answer was on its way
        address = next(iter(addresses), "")
        by = {"uplink": connection.device} if connection.device else {}
        log.info("joined", name=config.name, coordinator=config.coordinator, address=address, **by)
        return answer

    async def _serve(
        self, connection: ControlConnection, joined: m.Joined, patience: float
    ) -> NoReturn:
        with connection.heartbeats(joined.heartbeat), connection.watching_address():
            while True:
                self._obey(await connection.receive(patience))

    def _obey(self, message: m.Message) -> None:
        match message:
            case Assignment() as assignment:
                self._assign(assignment)
            case m.BundleData() as bundle:
                self._bundles.receive(bundle)
            case m.FindPackages(number, names):
                self._send(m.FoundPackages(number, requirements.installed(names)))
            case m.RollCall() as call:
                self._send(call)
            case m.Drained():
                self._drained = True
                self._changed.notify()
            case m.SampleRecords() as sampling if not self._runners.request_samples(sampling):
                self._send(m.RecordsSampled(sampling.number, []))
            case m.FetchNotifications() as fetch:
                self._runners.fetch_notifications(fetch)
            case m.Redact() as request:
                self._redact(request)
            case m.ExpectProbe() as notice:
                self._probes.expect(notice)
            case m.CheckAddress() as check:
                self._background.spawn(self._probes.check_address(check))
            case m.Probe() as probe:
                self._background.spawn(self._probes.probe(probe))

    def _send(self, message: m.Message) -> None:
        if self._coordinator:
            self._coordinator.send(message)

    def _redact(self, request: m.Redact) -> None:
        present = look_up_secrets(request.secrets, self._config).values()
        known = {*present, *self._given_secrets.get(request.job, ())}
        try:
            records = redact_samples(request.records, known)
        except (ValueError, RecursionError):  # records from a guest need not be JSON
            records = []
        self._send(m.RecordsSampled(request.number, records))

    def _report(self, report: RunnerReport) -> None:
        if self._coordinator and not self._coordinator.congested:  # a later report supersedes it
            self._send_logs()  # so that a task's last words come before the news of its end
            self._coordinator.send_routine(report)
        self._check_budgets()

    def _buffer_log_line(self, job: str, line: str) -> None:
        self._log_buffer.add(job, line, time.time())
        self._changed.notify()

    def _send_logs(self) -> None:
        if self._coordinator and not self._coordinator.congested:
            for lines in self._log_buffer.take(time.monotonic()):
                self._coordinator.send(lines)

    async def _send_logs_regularly(self) -> None:
        while True:
            await self._changed.until(lambda: self._log_buffer)
            await asyncio.sleep(_SEND_LOGS_EVERY)
            self._send_logs()

    # Runners.

    def _assign(self, assignment: Assignment) -> None:
        self._assignments[assignment.job] = assignment
        if not assignment.orders:
            del self._assignments[assignment.job]
        self._relaying.assign(assignment)
        assignment, refusals = apply_allowlist(assignment, self._config)
        if refusals:
            self._send(RunnerReport(assignment.job, refusals))
        orders = tuple(
            complete_order(
                order, self._config, self._server.own_address, is_spent=self._over_budget
            )
            for order in assignment.orders
        )
        self._runners.assign(replace(assignment, orders=orders, uplinks=self._uplinks.usable))
        for order in orders:
            self._given_secrets.setdefault(assignment.job, set()).update(order.secrets.values())
        if assignment.over:
            self._given_secrets.pop(assignment.job, None)
            self._background.spawn(self._clear(assignment))

    def _assign_again(self) -> None:
        for assignment in list(self._assignments.values()):
            self._assign(assignment)

    def _runner_setup(self) -> m.RunnerSetup:
        return m.RunnerSetup(
            job="",
            worker=self._config.name,
            credentials=self._credentials,
            code=None,
            max_window=self._config.max_window,
            connect_timeout=self._config.connect_timeout,
            coordinator=self._config.coordinator,
            lanes=LANES,
            listens=not self._config.no_listen,
            spools=str(self._state_dir / _SPOOLS),
            rate_limit_file=str(self._state_dir / _RATE_LIMIT_FILE),
            restricted=self._config.allowed is not None,
            roots=self._roots.real,
        )

    def _handler_for(self, route: bytes) -> Handler | None:
        own: dict[bytes, Handler] = {DAEMON: self._probes.adopt, RELAY: self._relaying.adopt}
        return own.get(route) or self._runners.handler_for(route)

    async def _clear(self, last: Assignment) -> None:
        job, discard = last.job, last.discard
        await self._runners.until_gone(job)
        await self._spool_servers.end(job)
        for path in discard:
            try:
                with suppress(FileNotFoundError):
                    await asyncio.to_thread(self._roots.remove_temporary, path, last.grants)
            except (OSError, ValueError) as error:
                log.warning("cannot remove a temporary file", path=path, cause=cause_of(error))
        self._send(JobCleared(job, discard))

    # Uplinks.

    def _start_uplinks(self) -> None:
        config = self._config
        if problem := devices.why_unbindable():
            raise ConfigError(f"cannot use uplinks: {problem}")
        anywhere = "::" if ":" in Address.parse(config.coordinator).host else "0.0.0.0"
        self._uplink_ports = UplinkPorts(self._server, self._background)
        self._uplinks.start(None if config.no_listen else self._server.open(Address(anywhere, 0)))
        self._follow_uplinks()
        self._background.spawn(self._uplinks.watch())

    def _follow_uplinks(self) -> None:
        uplinks = self._uplinks
        if not self._config.no_listen:
            self._uplink_ports.follow(uplinks.present)
        self._relaying.set_uplinks(uplinks.usable)
        self._assign_again()
        self._advertise()
        self._report_traffic()

    def _advertise(self) -> None:
        if self._coordinator and (usable := self._uplinks.usable) is not None:
            self._send(m.Advertise(self._whereabouts(self._coordinator)[0], usable))

    def _whereabouts(self, connection: ControlConnection) -> tuple[tuple[str, ...], str]:
        """Returns the addresses to advertise, and the one that is bound.

        A worker that shares the coordinator's host can be reached there with no uplink.
        """
        addresses, bound = self._server.advertise(connection.local_host)
        is_by_uplinks = connection.device or self._uplinks.addresses
        return self._uplinks.addresses if is_by_uplinks else addresses, bound

    def _uplink_statuses(self) -> tuple[UplinkStatus, ...]:
        return self._uplinks.statuses(self._coordinator.device if self._coordinator else None)

    # Traffic.

    async def _count_traffic(self) -> None:
        for second in count():
            await asyncio.sleep(1.0)
            self._counter.add(self._limiter.take_usage())
            self._counter.update_rates()
            self._report_traffic()
            if second % _SAVE_TRAFFIC_EVERY == 0:
                await asyncio.to_thread(self._counter.save)

    def _count_relayed(self, usage: Usage) -> None:
        self._counter.add(usage)
        self._check_budgets()

    def _check_budgets(self) -> None:
        self._uplinks.review()
        if self._config.monthly_budget and not self._over_budget and self._counter.traffic.is_spent:
            self._report_traffic()

    def _report_traffic(self) -> None:
        traffic = self._counter.traffic
        if (used := m.TrafficUsed(traffic, self._uplink_statuses())) != self._reported_traffic:
            self._send(used)
            self._reported_traffic = used
        if traffic.is_spent != self._over_budget:
            self._over_budget = traffic.is_spent
            self._relaying.set_spent(traffic.is_spent)
            log.warning(
                "the monthly budget is used" if self._over_budget else "a new month's budget"
            )
            self._assign_again()

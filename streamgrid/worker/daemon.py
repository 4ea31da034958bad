"""Joins the coordinator, stays joined, and does as it says."""

import asyncio
import secrets
import socket
from contextlib import ExitStack, suppress

from streamgrid import statedir
from streamgrid.concurrency import Background, Backoff, Signal
from streamgrid.errors import ConnectError, ProtocolError, RejectedError
from streamgrid.logs import log, log_crash
from streamgrid.protocol import messages
from streamgrid.protocol.messages import (
    BundleData,
    Heartbeat,
    Join,
    Joined,
    Leave,
    Message,
    Probe,
    Probed,
    Refused,
    RunnerSetup,
)
from streamgrid.protocol.orders import Assignment, Cleared, Report
from streamgrid.protocol.preamble import DAEMON, tag
from streamgrid.transport import certificates, dialling
from streamgrid.transport.addresses import Address, listen
from streamgrid.transport.control import ControlConnection, dial_coordinator
from streamgrid.transport.tls import HANDSHAKE_TIMEOUT, Role, Tls
from streamgrid.worker import listener, load, probes
from streamgrid.worker.code import CodeStore
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.supervisor import Supervisor


class Worker:
    _code: CodeStore

    def __init__(self, config: WorkerConfig, token: str) -> None:
        self._config = config
        self._credentials = certificates.issue(token, Role.WORKER)
        self._tls = Tls(self._credentials)
        self._incarnation = secrets.token_hex(8)
        self._resources = ExitStack()
        self._background = Background(log_crash)
        self._changed = Signal()
        self._listening_on: Address | None = None
        self._coordinator: ControlConnection | None = None
        self._has_joined = self._stopping = False
        self._supervisors: dict[str, Supervisor] = {}
        self._alive: dict[Supervisor, str] = {}
        """Also holds those that are dismissed but whose runners have not yet gone."""

    async def run(self, stop: asyncio.Event) -> None:
        """Serves until `stop` is set, then stops its runners and tells the coordinator."""
        config = self._config
        state_dir = config.state_dir or statedir.default_state_dir("workers", config.name)
        with self._resources:
            self._resources.enter_context(statedir.hold(state_dir))
            self._code = CodeStore(state_dir.absolute() / "code", self._send)
            if config.listen:
                self._listen(Address.parse(config.listen))
            self._background.spawn(load.report(self._send))
            membership = asyncio.create_task(self._stay_joined())
            membership.add_done_callback(lambda _: stop.set())
            await stop.wait()
            self._stopping = True
            for job in list(self._supervisors):
                self._assign(Assignment(job, over=True))
            await self._changed.until(lambda: not self._alive)
            self._send(Leave())
            membership.cancel()
            try:
                with suppress(asyncio.CancelledError):
                    await membership
            finally:
                await self._background.close()
        log.info("stopped")

    # The coordinator.

    async def _stay_joined(self) -> None:
        """Runners carry on while the coordinator is away."""
        address = Address.parse(self._config.coordinator)
        backoff, complaint = Backoff(0.05, 2.0), ""
        while True:
            try:
                connection = await dial_coordinator(address, self._tls)
                try:
                    terms = await self._join(connection)
                    backoff.reset()
                    complaint = ""
                    await self._serve(connection, terms)
                finally:
                    self._coordinator = None
                    await connection.close()
            except (ConnectError, ProtocolError) as error:
                if isinstance(error, RejectedError) and not self._has_joined:
                    raise
                if complaint != (complaint := str(error)):
                    log.warning("not connected to the coordinator; retrying", cause=complaint)
            await backoff.pause()

    async def _join(self, connection: ControlConnection) -> Joined:
        config = self._config
        bound = self._listening_on or self._listen(Address(connection.local_host, 0))
        reachable = Address(connection.local_host, bound.port) if bound.is_wildcard else bound
        address = config.advertise or str(reachable)
        jobs = list(self._supervisors)
        connection.send(
            Join(config.name, self._incarnation, config.labels, address, str(bound), jobs)
        )
        while isinstance(answer := await connection.receive(HANDSHAKE_TIMEOUT), Heartbeat):
            pass
        if isinstance(answer, Refused):
            raise RejectedError(answer.reason)
        if not isinstance(answer, Joined):
            raise messages.unexpected(answer)
        self._coordinator, self._has_joined = connection, True
        self._code.ask_again()
        log.info("joined", name=config.name, coordinator=config.coordinator, address=address)
        return answer

    async def _serve(self, connection: ControlConnection, terms: Joined) -> None:
        with connection.heartbeats(terms.heartbeat):
            while True:
                # Half of the timeout leaves the other half to reconnect in.
                match await connection.receive(terms.timeout / 2):
                    case Assignment() as assignment:
                        self._assign(assignment)
                    case BundleData() as bundle:
                        self._code.receive(bundle)
                    case Probe() as probe:
                        self._background.spawn(self._probe(probe))

    def _send(self, message: Message) -> None:
        if self._coordinator:
            self._coordinator.send(message)

    def _report(self, report: Report) -> None:
        if self._coordinator and not self._coordinator.congested:  # the next one will say it all
            self._coordinator.send(report)

    # Runners.

    def _assign(self, assignment: Assignment) -> None:
        job = assignment.job
        if supervisor := self._supervisors.get(job):
            supervisor.assign(assignment)
            if supervisor.dismissed:
                del self._supervisors[job]
        elif assignment.orders and not self._stopping:
            config = self._config
            setup = RunnerSetup(
                job, config.name, self._credentials, None, config.max_window, config.connect_timeout
            )
            supervisor = Supervisor(assignment, setup, self._code, self._report)
            self._supervisors[job], self._alive[supervisor] = supervisor, job
            self._background.spawn(self._supervise(supervisor))
        if assignment.over:
            self._background.spawn(self._confirm_cleared(job))

    async def _supervise(self, supervisor: Supervisor) -> None:
        try:
            await supervisor.run()
        finally:
            log.info("runner stopped", job=self._alive.pop(supervisor))
            self._changed.notify()

    async def _confirm_cleared(self, job: str) -> None:
        await self._changed.until(lambda: job not in self._alive.values())
        self._send(Cleared(job))

    # Other workers.

    def _listen(self, address: Address) -> Address:
        port = self._resources.enter_context(listen(address))
        self._background.spawn(listener.serve(port, self._config.name, self._handler_for))
        self._listening_on = Address.of(port)
        log.info("listening", address=str(self._listening_on))
        return self._listening_on

    def _handler_for(self, route: bytes) -> listener.Handler | None:
        if route == DAEMON:
            return self._adopt
        routed = (each for job, each in self._supervisors.items() if tag(job) == route)
        return next((each.sockets.send for each in routed if each.sockets), None)

    def _adopt(self, sock: socket.socket, preamble: bytes) -> None:
        async def answer_probe() -> None:
            with suppress(ConnectError, ProtocolError):
                await probes.send(await dialling.accept(self._tls, sock, preamble))

        sock.setblocking(False)
        self._background.spawn(answer_probe())

    async def _probe(self, probe: Probe) -> None:
        try:
            name = self._config.name
            wire = await dialling.dial(self._tls, name, probe.source, probe.address, DAEMON)
            self._send(await probes.measure(probe.source, wire))
        except (ConnectError, ProtocolError) as error:
            self._send(Probed(probe.source, 0.0, error=str(error)))

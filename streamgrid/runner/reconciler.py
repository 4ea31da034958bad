"""Keeps a runner's instances in line with the latest assignment, and reports on them."""

import asyncio
import socket
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from streamgrid.api import StopReason
from streamgrid.api.spool_context import SpoolServerInfo
from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConnectError, ProtocolError
from streamgrid.protocol import messages
from streamgrid.protocol.assignments import Assignment, Order, Peer, RunnerReport
from streamgrid.protocol.messages import (
    Attach,
    AwaitState,
    FetchNotifications,
    JoinBond,
    NeedSpoolServer,
    NotificationsFetched,
    RecordsSampled,
    RunnerSetup,
    SampleRecords,
    SpoolServerReady,
)
from streamgrid.runner.cpu import CpuClock
from streamgrid.runner.dialler import PeerDialler
from streamgrid.runner.guest_check import Purpose, addressee, caller, vouches
from streamgrid.runner.instance.driver import Instance
from streamgrid.runner.instance.failures import SickWorkerError
from streamgrid.runner.state.checkpoint_client import CheckpointClient
from streamgrid.transport.channel.flow_control import DEFAULT_CAP
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.multipath.bond import Bond, LocalBond
from streamgrid.transport.multipath.bonds import Bonds
from streamgrid.transport.net import dial
from streamgrid.transport.net.accept import PendingHandshakes
from streamgrid.transport.net.connection import Connection, LocalConnection
from streamgrid.transport.net.devices import device_of
from streamgrid.transport.net.rate_limit import JobLimit, RateLimiter
from streamgrid.transport.security.tls import Tls

REPORT_EVERY = 0.2
_PURPOSE_TIMEOUT = 300.0
"""A prepared connection is silent until the hand-over ends. After this long it is redialled."""
_VOUCH_TIMEOUT = 8.0
_TIME_TO_RESUME = 0.5
"""Freeing a large state takes a core, which a successor or a peer on this machine may need."""


class Runner:
    def __init__(self, setup: RunnerSetup, daemon: ControlConnection) -> None:
        self._setup = setup
        self._daemon = daemon
        self._tls = Tls(setup.credentials)
        self._handshakes = PendingHandshakes()
        self._cpu = CpuClock()
        file = Path(setup.rate_limit_file) if setup.rate_limit_file else None
        job_limit = JobLimit(setup.max_rate, file, setup.job) if setup.max_rate else None
        self._limiter = RateLimiter(file, job_limit)
        self._instances: dict[int, Instance] = {}
        self._retired: list[int] = []
        self._spool_servers: dict[str, str | None] = {}
        self._background = BackgroundTasks(traceback.print_exception)
        self._retiring = BackgroundTasks(traceback.print_exception)
        self._bonds = Bonds(max(setup.max_window, DEFAULT_CAP), self._background)
        self._assignment = Assignment(setup.job)
        self._checkpoint_client = CheckpointClient(
            setup, self._tls, self._limiter, self._bonds, lambda: self._assignment.uplinks
        )
        self._changed = Signal()
        self._report_due = False

    async def run(self) -> None:
        """Returns once there is nothing left to run, or the daemon is gone."""
        reporting = self._background.spawn(self._report_regularly())
        reporting.add_done_callback(lambda _: self._daemon.abort())  # a mute runner had better die
        assignment = Assignment(self._setup.job)
        try:
            with suppress(ConnectError):
                while (assignment := await self._next_assignment()).orders:
                    self._follow(assignment)
                self._follow(assignment)
        finally:
            self._follow(Assignment(self._setup.job, over=True, resumable=assignment.resumable))
            self._report(0.0)  # for the last of its traffic
            await self._retiring.join()
            self._bonds.close()
            await self._background.close()

    def adopt(self, sock: socket.socket, preamble: bytes) -> None:
        """Takes a socket that the daemon accepted for this job."""
        self._background.spawn(self._accept(sock, preamble))

    async def _next_assignment(self) -> Assignment:
        while True:
            match message := await self._daemon.receive():
                case Assignment():
                    return message
                case SpoolServerReady():
                    self._spool_servers[message.task] = message.address
                    self._changed.notify()
                case SampleRecords():
                    self._background.spawn(self._show(message))
                case FetchNotifications():
                    self._background.spawn(self._fetch_notifications(message))
                case _:
                    raise messages.unexpected(message)

    async def _show(self, request: SampleRecords) -> None:
        instance = self._instances.get(request.epoch)
        records = await instance.ctx.tap.look(request.count, request.seconds) if instance else []
        self._daemon.send(RecordsSampled(request.number, records))

    async def _fetch_notifications(self, request: FetchNotifications) -> None:
        if instance := self._instances.get(request.epoch):
            first, items = await instance.ctx.notifications.fetch(request.handled)
            self._daemon.send(NotificationsFetched(request.number, first, items))

    async def _find_spool_server(self, order: Order) -> SpoolServerInfo:
        task, spec = order.task, order.spec
        folder = self._setup.folder_of(task)
        if spec.spool_server:
            return SpoolServerInfo(
                spec.spool_server, folder if spec.inputs else None, True, order.is_ending
            )
        self._daemon.send(NeedSpoolServer(task))
        await self._changed.until(lambda: task in self._spool_servers)
        if (address := self._spool_servers.pop(task)) is None:
            raise SickWorkerError("its spool server did not start; see the worker's log")
        return SpoolServerInfo(address, folder, is_ending=order.is_ending)

    def _follow(self, assignment: Assignment) -> None:
        self._assignment = assignment
        orders = {order.epoch: order for order in assignment.orders}
        for epoch in self._instances.keys() - orders.keys():
            instance = self._instances.pop(epoch)
            reason = self._stop_reason(assignment, instance.machine.order.task)
            self._retiring.spawn(self._retire(instance, reason))
        for epoch, order in orders.items():
            if epoch in self._instances:
                self._instances[epoch].follow(order)
            else:
                self._instances[epoch] = Instance(
                    order,
                    self._setup,
                    partial(self._dial, epoch),
                    self._checkpoint_client,
                    self._find_spool_server,
                    self._report_now,
                )
        self._changed.notify()

    async def _retire(self, instance: Instance, reason: StopReason) -> None:
        await instance.retire(reason)
        self._background.spawn(self._confirm_retirement(instance))

    async def _confirm_retirement(self, instance: Instance) -> None:
        """A task that restarts in another runner waits for this. Our own exit does not."""
        await instance.join_threads()
        self._retired.append(instance.machine.order.epoch)
        self._report_now()
        if instance.ctx.keyed_store.tables:
            await asyncio.sleep(_TIME_TO_RESUME)
            await instance.ctx.keyed_store.dispose()

    def _stop_reason(self, assignment: Assignment, task: str) -> StopReason:
        if assignment.over:
            return StopReason.SUSPENDED if assignment.resumable else StopReason.CANCELLED
        restarting = assignment.attempt_of(task) != self._setup.attempt
        return StopReason.SUSPENDED if restarting else StopReason.MOVED

    async def _dial(self, epoch: int, peer: Peer) -> Connection:
        setup = self._setup
        if peer.worker == setup.worker and peer.index % setup.lanes == setup.lane:
            near, far = self._local_pair()
            self._background.spawn(self._route(far))
            return near
        return await self._bonds.open(self._dialler(epoch, peer))

    def _local_pair(self) -> tuple[Connection, Connection]:
        if self._limiter.job_limit and self._assignment.is_local_copy:
            return LocalBond.pair(DEFAULT_CAP, self._limiter.job_limit)
        return LocalConnection.pair()

    def _dialler(self, epoch: int, peer: Peer) -> PeerDialler:
        return PeerDialler(
            self._setup, self._tls, self._limiter, lambda: self._assignment, epoch, peer
        )

    async def _accept(self, sock: socket.socket, preamble: bytes) -> None:
        with suppress(ConnectError):
            device = device_of(sock)
            greeting = dial.accept(self._tls, sock, preamble, self._limiter)
            connection, request = await self._handshakes.hold(sock, greeting)
            usable = self._assignment.uplinks or ()
            connection.uplink = next((each for each in usable if each.device == device), None)
            if not isinstance(request, JoinBond) or (device and not connection.uplink):
                connection.abort()
            elif bond := await self._bonds.accept(connection, request):
                await self._route(bond)

    async def _route(self, connection: Connection) -> None:
        """Gives a connection to the instance that its first message asks for."""
        try:
            async with asyncio.timeout(_PURPOSE_TIMEOUT):
                purpose = await connection.receive_message()
        except (ConnectError, ProtocolError, TimeoutError):
            purpose = None
        if not (
            isinstance(purpose, Purpose) and (instance := await self._taker(purpose, connection))
        ):
            connection.abort()
            return
        if isinstance(connection, Bond) and not isinstance(connection, LocalBond):
            dialler = self._dialler(addressee(purpose), Peer(epoch=caller(purpose)))
            self._bonds.dial_too(connection, dialler, at_once=self._assignment.uplinks is not None)
        if isinstance(purpose, Attach):
            instance.channels.accept(purpose, connection)
        elif isinstance(purpose, AwaitState):
            instance.succession.expect_successor(purpose, connection)
        else:
            instance.channels.rendezvous.keep(purpose.epoch, connection)

    async def _taker(self, purpose: Purpose, connection: Connection) -> Instance | None:
        """A guest may be quicker than the order that names it."""
        instance, guest = self._instances.get(addressee(purpose)), connection.guest
        if instance and guest:
            is_vouched_for = await self._changed.within(
                _VOUCH_TIMEOUT, lambda: vouches(instance.machine.order, purpose, guest)
            )
            return self._instances.get(addressee(purpose)) if is_vouched_for else None
        return instance

    def _report_now(self) -> None:
        self._report_due = True
        self._changed.notify()

    async def _report_regularly(self) -> None:
        lag = 0.0
        while True:
            due_at = time.monotonic() + REPORT_EVERY
            await self._changed.within(REPORT_EVERY, lambda: self._report_due)
            lag += max(0.0, time.monotonic() - due_at)
            self._report_due = False
            if not self._daemon.congested:
                self._report(lag)

    def _report(self, lag: float) -> None:
        setup, usage = self._setup, self._limiter.take_usage()
        reports = tuple(instance.report() for instance in self._instances.values())
        cpu, queued = self._cpu.read(), self._cpu.queued()
        retired, self._retired = tuple(self._retired), []
        self._daemon.send(
            RunnerReport(
                setup.job, reports, cpu, lag, setup.lane, usage, queued, setup.attempt, retired
            )
        )

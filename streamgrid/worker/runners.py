"""A worker's runner processes: one for each job, and more so that instances get a core each.

A region that restarts does so in new runners, while the job's other regions stay in the old ones.
"""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.child_process import GRACE
from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConnectError, StreamgridError, cause_of
from streamgrid.logging_setup import log, log_crash
from streamgrid.pipeline.secrets import redact
from streamgrid.protocol.assignments import (
    Assignment,
    Fault,
    InstanceReport,
    Order,
    Phase,
    RunnerReport,
)
from streamgrid.protocol.messages import (
    FetchNotifications,
    NeedSpoolServer,
    NotificationsFetched,
    RecordsSampled,
    RunnerSetup,
    SampleRecords,
    SpoolServerReady,
)
from streamgrid.protocol.preamble import route_to
from streamgrid.records.gaps import GAP_LINE
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net import rate_limit
from streamgrid.transport.net.fd_passing import SocketSender
from streamgrid.worker.bundles import BundleCache
from streamgrid.worker.inbound_port import Handler
from streamgrid.worker.monthly_traffic import TrafficCount
from streamgrid.worker.pidfiles import Pidfiles, ended_or_frozen
from streamgrid.worker.runner_process import RunnerProcess
from streamgrid.worker.spool_servers import SpoolServers

_GRACE_AT_RESTART = 1.0
_TIME_TO_RETIRE = 30
"""The seconds for which a runner with other work to do may keep a task from restarting."""
LANES = max(8, os.cpu_count() or 1)
"""The most runners that one attempt of a job has on this worker."""


class _Slot(NamedTuple):
    """Tells apart a job's runners on this worker."""

    attempt: int
    lane: int


class RunnerServices(NamedTuple):
    """What the daemon provides to all of its runners."""

    setup: RunnerSetup
    """The job, attempt, lane and code are filled in for each runner."""
    bundles: BundleCache
    pidfiles: Pidfiles
    spool_servers: SpoolServers
    traffic: TrafficCount
    report: Callable[[RunnerReport], None]
    log_line: Callable[[str, str], None]
    """Takes the job and a line of its output."""
    send: Callable[[RecordsSampled | NotificationsFetched], None]
    spares: list[RunnerProcess]
    """The processes that were started ahead of any job."""


class RunnerSupervisor:
    """Passes assignments down and reports up. If the runner dies, reports that in its place.

    It serves one attempt of one job. Only the coordinator can say what a new runner starts from.
    """

    def __init__(
        self,
        assignment: Assignment,
        slot: _Slot,
        services: RunnerServices,
        on_retirement: Callable[[], None],
    ) -> None:
        self.job = assignment.job
        self.assignment = assignment
        self.attempt, self._lane = slot
        self.restarting: set[int] = set()
        """The epochs of instances whose tasks are restarting, and which may not have ended."""
        self._max_rate = assignment.max_rate
        self._on_retirement = on_retirement
        self._services = services
        self._log = log.bind(job=self.job)
        self._changed = Signal()
        self._runner: ControlConnection | None = None
        self._last_output: deque[str] = deque(maxlen=10)
        self._death: tuple[str, Fault] | None = None
        self._secrets: set[str] = set()
        self.sockets: SocketSender | None = None
        self.assign(assignment)

    @property
    def dismissed(self) -> bool:
        return not self.assignment.orders

    def assign(self, assignment: Assignment) -> None:
        if self._runner and not (self._death or assignment.over):
            held = self.assignment.orders
            self.restarting |= {
                each.epoch for each in held if assignment.attempt_of(each.task) != self.attempt
            }
        self.assignment = assignment
        self._secrets.update(*(order.secrets.values() for order in assignment.orders))
        if self._runner:
            self._runner.send(assignment)
        self._changed.notify()

    def request_samples(self, request: SampleRecords) -> bool:
        """Returns False if the runner lacks the instance, or is too congested to be asked."""
        is_here = any(order.epoch == request.epoch for order in self.assignment.orders)
        if not (is_here and self._runner) or self._runner.congested:
            return False
        self._runner.send(request)
        return True

    def fetch_notifications(self, request: FetchNotifications) -> None:
        if self._runner and any(order.epoch == request.epoch for order in self.assignment.orders):
            self._runner.send(request)

    async def run(self, wait_for_turn: Callable[[], Awaitable[None]]) -> None:
        """Starts the runner after `wait_for_turn`. Returns once it is dismissed and gone."""
        async with BackgroundTasks(log_crash) as background:
            life = background.spawn(self._supervise(wait_for_turn))
            overdue = 0
            while not await self._changed.within(1.0, lambda: self.dismissed):
                self._report_death()
                if (overdue := overdue + 1 if self.restarting else 0) >= _TIME_TO_RETIRE:
                    life.cancel()
                    await asyncio.wait([life])
                    self._note_death("was ended, since a task in it would not stop", Fault.WORKER)
            if self._runner:
                await asyncio.wait([life], timeout=_GRACE_AT_RESTART if self.restarting else GRACE)

    async def _supervise(self, wait_for_turn: Callable[[], Awaitable[None]]) -> None:
        await wait_for_turn()
        setup = replace(self._services.setup, job=self.job, attempt=self.attempt, lane=self._lane)
        setup = replace(setup, max_rate=self._max_rate)
        try:
            async with AsyncExitStack() as stack:
                if self._max_rate and setup.rate_limit_file:
                    rate_limit.add_job(Path(setup.rate_limit_file), self.job)
                if digest := self.assignment.bundle:
                    code = await stack.enter_async_context(self._services.bundles.use(digest))
                    setup = replace(setup, code=str(code))
                cause, fault = await self._run_process(setup), Fault.CRASH
        except (OSError, StreamgridError) as error:
            cause = f"could not start: {cause_of(error)}"
            fault = Fault.WORKER if isinstance(error, OSError) else Fault.CRASH
        if not self.dismissed:
            self._note_death(cause, fault)

    def _note_death(self, cause: str, fault: Fault) -> None:
        self._log.error("runner died", cause=cause)
        self._death = "\n".join([f"its runner process {cause}", *self._last_output]), fault
        self._report_death()
        self._note_retired(set(self.restarting))

    def _note_retired(self, epochs: Collection[int]) -> None:
        if not self.restarting.isdisjoint(epochs):
            self.restarting.difference_update(epochs)
            self._on_retirement()

    async def _run_process(self, setup: RunnerSetup) -> str:
        if self._services.spares:
            process = self._services.spares.pop()
            process.on_output = self._log_output
        else:
            process = await RunnerProcess.start(self._services.pidfiles, self._log_output)
        async with BackgroundTasks(log_crash) as background, aclosing(process):
            self._log.info("runner started", pid=process.child.pid)
            self.sockets = process.sockets
            self._runner = runner = process.connection
            background.spawn(self._listen_to(runner))
            runner.send(setup)
            runner.send(self.assignment)
            return await ended_or_frozen(process.child)

    async def _listen_to(self, runner: ControlConnection) -> None:
        with suppress(ConnectError):
            while True:
                match await runner.receive():
                    case RunnerReport() as report:
                        self._services.traffic.add(report.usage)
                        self._services.report(report)
                        self._note_retired(report.retired)
                    case RecordsSampled() | NotificationsFetched() as answer:
                        self._services.send(answer)
                    case NeedSpoolServer(task=task) if not self.dismissed:
                        address = await self._services.spool_servers.address(
                            self.job, task, self._log_output
                        )
                        runner.send(SpoolServerReady(task, address))

    def _log_output(self, line: str) -> None:
        line = redact(line, self._secrets)
        if GAP_LINE.fullmatch(line):  # a command shows task output as it comes, but sums up gaps
            self._log.info("data dropped", gap=line)
        else:
            self._last_output.append(line[:500])
            self._log.info("task output", line=line)
        self._services.log_line(self.job, line)

    def _report_death(self) -> None:
        if self._death:
            error, fault = self._death
            failures = (
                InstanceReport(order.task, order.epoch, Phase.FAILED, error=error, fault=fault)
                for order in self.assignment.orders
            )
            self._services.report(RunnerReport(self.job, tuple(failures), lane=self._lane))


class RunnerPool:
    """Starts and dismisses runners as assignments come."""

    def __init__(self, services: RunnerServices, background: BackgroundTasks) -> None:
        self._services = services
        self._background = background
        self._changed = Signal()
        self._stopping = False
        self._supervisors: dict[str, dict[_Slot, RunnerSupervisor]] = {}
        self._alive: set[RunnerSupervisor] = set()
        """Includes the dismissed supervisors whose runners have not yet gone."""

    @property
    def jobs(self) -> list[str]:
        return list(self._supervisors)

    def assign(self, assignment: Assignment) -> None:
        slots = self._supervisors.pop(assignment.job, {})
        orders = defaultdict[_Slot, tuple[Order, ...]](tuple)
        for order in assignment.orders:
            attempt = assignment.attempt_of(order.task)
            orders[_Slot(attempt, order.spec.wiring.index % LANES)] += (order,)
        for slot, supervisor in list(slots.items()):
            supervisor.assign(replace(assignment, orders=orders.get(slot, ())))
            if supervisor.dismissed:
                del slots[slot]
        for slot, own in orders.items():
            if slot not in slots and not self._stopping:
                slots[slot] = RunnerSupervisor(
                    replace(assignment, orders=own), slot, self._services, self._changed.notify
                )
                self._alive.add(slots[slot])
                self._background.spawn(self._supervise(slots[slot]))
        if slots:
            self._supervisors[assignment.job] = slots

    def handler_for(self, route: bytes) -> Handler | None:
        index = route[-1]
        for job, slots in self._supervisors.items():
            for (attempt, lane), supervisor in slots.items():
                if lane == index % LANES and route_to(job, index, attempt) == route:
                    return supervisor.sockets.send if supervisor.sockets else None
        return None

    def request_samples(self, request: SampleRecords) -> bool:
        slots = self._supervisors.get(request.job, {})
        return any(each.request_samples(request) for each in slots.values())

    def fetch_notifications(self, request: FetchNotifications) -> None:
        for supervisor in self._supervisors.get(request.job, {}).values():
            supervisor.fetch_notifications(request)

    async def until_gone(self, job: str) -> None:
        await self._changed.until(lambda: all(each.job != job for each in self._alive))

    async def stop(self, assign: Callable[[Assignment], None]) -> None:
        """Has `assign` end every job here, and starts no more."""
        self._stopping = True
        for job, slots in list(self._supervisors.items()):
            resumable = any(each.assignment.resumable for each in slots.values())
            assign(Assignment(job, over=True, resumable=resumable))
        await self._changed.until(lambda: not self._alive)

    async def _supervise(self, supervisor: RunnerSupervisor) -> None:
        def earlier_attempts_are_gone() -> bool:
            alive = (each for each in self._alive if each.job == supervisor.job)
            earlier = (each for each in alive if each.attempt < supervisor.attempt)
            return not any(each.dismissed or each.restarting for each in earlier)

        try:
            await supervisor.run(lambda: self._changed.until(earlier_attempts_are_gone))
        finally:
            self._alive.remove(supervisor)
            file = self._services.setup.rate_limit_file
            if file and all(each.job != supervisor.job for each in self._alive):
                rate_limit.remove_job(Path(file), supervisor.job)
            log.info("runner stopped", job=supervisor.job)
            self._changed.notify()

"""A worker that runs within one command, for that command alone, and keeps nothing on the disk."""

import asyncio
import os
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace as replace_settings
from functools import partial
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from streamgrid.concurrency import first_of
from streamgrid.errors import StreamgridError
from streamgrid.logging_setup import redirected, show_trouble
from streamgrid.protocol import messages as m
from streamgrid.protocol.assignments import (
    Assignment,
    Fault,
    InstanceReport,
    Order,
    Peer,
    Phase,
    RunnerReport,
)
from streamgrid.protocol.grants import job_prefix
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security.certificates import client_in
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.daemon import Worker
from streamgrid.worker.inbound_port import Handler
from streamgrid.worker.monthly_traffic import TrafficCount
from streamgrid.worker.pidfiles import Pidfiles
from streamgrid.worker.runner_process import RunnerProcess

_NOT_OURS = "the worker is temporary, and runs only the tasks of the command that started it"


class TemporaryWorker(Worker):
    def __init__(self, config: WorkerConfig, token: str) -> None:
        # Only a task that needs a folder of its own would make this one.
        scratch = Path(tempfile.gettempdir(), f"streamgrid-{os.urandom(8).hex()}")
        super().__init__(replace_settings(config, state_dir=scratch, drain_timeout=0), token)
        self.name = config.name
        self._life: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def running(self, output: Callable[[str], None]) -> AsyncIterator[None]:
        """Yields once the worker is set up, but has yet to join. A runner starts meanwhile."""
        stop = asyncio.Event()
        with redirected(partial(show_trouble, self.name, output)):
            with suppress(OSError):  # a job will meet this too, and say so
                self._spare_runners.append(await RunnerProcess.start(Pidfiles(None), output))
            self._life = asyncio.create_task(self.run(stop))
        try:
            await asyncio.sleep(0)  # setting up waits for nothing
            if self._life.done():
                self._life.result()
            yield
        finally:
            stop.set()
            with suppress(StreamgridError):  # `joined`, or the command's client, has met it too
                await self._life

    async def joined(self) -> None:
        """Waits until the worker has joined. Raises what stops it from doing so."""
        assert self._life
        await first_of(self._changed.until(lambda: self._has_joined), asyncio.wait([self._life]))
        if self._life.done():
            self._life.result()

    async def _open_state(self, resources: AsyncExitStack) -> None:
        resources.push_async_callback(self._end_spare_runners)
        resources.callback(shutil.rmtree, self._state_dir, ignore_errors=True)
        self._pidfiles = Pidfiles(None)
        self._counter = TrafficCount(None, self._config)
        self._limiter = RateLimiter()

    async def _end_spare_runners(self) -> None:
        while self._spare_runners:
            await self._spare_runners.pop().aclose()

    def _runner_setup(self) -> m.RunnerSetup:
        """It may well be behind NAT, so its runners dial at once, and do not wait to be dialled."""
        return replace(super()._runner_setup(), rate_limit_file="", listens=False)

    def _obey(self, message: m.Message) -> None:
        about_tasks = Assignment | m.SampleRecords | m.Redact | m.FetchNotifications
        if isinstance(message, about_tasks | m.RollCall):
            super()._obey(message)

    def _handler_for(self, route: bytes) -> Handler | None:
        return self._runners.handler_for(route)


class VisitingWorker(TemporaryWorker):
    """Joins somebody's cluster, and runs only what its own command has submitted, word for word."""

    def __init__(self, config: WorkerConfig, token: str, submitted: Mapping[str, JobSpec]) -> None:
        super().__init__(config, token)
        self._submitted = submitted
        self._prefix = job_prefix(client.id) if (client := client_in(token)) else ""
        self._own_files: set[str] = set()

    @property
    def bare_join(self) -> m.Join:
        """What another process can join with, so as to leave in this worker's place."""
        return m.Join(self.name, self._incarnation, {}, (), "", [], self._config.allow)

    def _assign(self, assignment: Assignment) -> None:
        job = self._submitted.get(assignment.job.removeprefix(self._prefix))
        own = tuple(order for order in assignment.orders if job and _is_as_submitted(order, job))
        if refusals := tuple(_refusal(order) for order in assignment.orders if order not in own):
            self._send(RunnerReport(assignment.job, refusals))
        tickets = assignment.tickets if job else ()
        discard = tuple(path for path in assignment.discard if path in self._own_files)
        super()._assign(replace(assignment, orders=own, tickets=tickets, discard=discard))

    def _report(self, report: RunnerReport) -> None:
        self._own_files.update(*(each.temporary_files for each in report.instances))
        super()._report(report)


class RoutedWorker(TemporaryWorker):
    """Is told by its command how to reach each peer, since no one address serves them all."""

    def __init__(self, config: WorkerConfig, token: str) -> None:
        super().__init__(config, token)
        self._routes: dict[str, tuple[str, ...]] = {}

    def listen(self, ports: Sequence[int]) -> int:
        """Opens the first free one of `ports` to the network, or else any port. Returns it.

        With no `ports`, it opens one only to this machine. Call it before the worker has joined.
        """
        anywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        for port in ports:
            with suppress(StreamgridError):
                return self._server.open(Address(anywhere, port)).port
        return self._server.open(Address(anywhere if ports else "127.0.0.1", 0)).port

    def route(self, peer: str, addresses: tuple[str, ...]) -> None:
        self._routes[peer] = addresses
        self._assign_again()

    def _assign(self, assignment: Assignment) -> None:
        def routed(peers: Mapping[str, Peer]) -> dict[str, Peer]:
            return {
                task: replace(peer, addresses=self._routes.get(peer.worker, ()), uplinks=())
                for task, peer in peers.items()
            }

        orders = tuple(
            replace(order, inputs=routed(order.inputs), outputs=routed(order.outputs))
            for order in assignment.orders
        )
        super()._assign(replace(assignment, orders=orders))


def _is_as_submitted(order: Order, job: JobSpec) -> bool:
    """Compares all that says what the task does to this machine."""
    deeds = attrgetter("uses", "options", "spool_server", "secrets")
    submitted = job.tasks.get(order.task)
    return bool(submitted) and deeds(order.spec) == deeds(submitted) and not order.arguments


def _refusal(order: Order) -> InstanceReport:
    failure = InstanceReport(order.task, order.epoch, Phase.FAILED, fault=Fault.PERMANENT)
    return replace(failure, error=_NOT_OURS)

"""Carries large states between runners and the checkpoint store, each on a bond of its own."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Collection, Hashable, Mapping
from contextlib import aclosing, suppress
from weakref import WeakValueDictionary

from streamgrid.concurrency import BackgroundTasks
from streamgrid.coordinator.job.job_record import Placement, state_file
from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.coordinator.storage.sqlite import DamagedError, StoreError
from streamgrid.errors import ConnectError, ProtocolError
from streamgrid.logging_setup import log
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import (
    Accepted,
    FetchState,
    JoinBond,
    Message,
    Refused,
    Stored,
    StoreState,
)
from streamgrid.transport.multipath.bonds import Bonds
from streamgrid.transport.net import dial
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security.tls import Tls

_CAPACITY = 16 * 2**20
"""The most that one upload may be ahead of the disk."""
_REQUEST_TIMEOUT = 60.0


class CheckpointServer:
    def __init__(
        self,
        store: CheckpointStore,
        active_jobs: Callable[[], Mapping[str, Job]],
        revoked: Collection[str],
        background: BackgroundTasks,
    ) -> None:
        self._store = store
        self._active_jobs = active_jobs
        self._revoked = revoked
        self._background = background
        self._bonds = Bonds(_CAPACITY, background)
        self._serving: set[Connection] = set()
        self._guests_bonds = WeakValueDictionary[Hashable, Connection]()

    async def greet(self, tls: Tls, sock: socket.socket, preamble: bytes) -> None:
        """Returns once the socket has proved the token. Raises ConnectError if it does not."""
        connection, request = await dial.accept(tls, sock, preamble, RateLimiter())
        if isinstance(request, JoinBond):
            self._background.spawn(self._join(connection, request))
        else:
            connection.abort()

    def cut_off(self, guest: str) -> None:
        """Ends the transfers that a token had begun before it was revoked."""
        for bond in [each for each in self._serving if each.guest == guest]:
            bond.abort()

    async def _join(self, connection: Connection, request: JoinBond) -> None:
        if connection.guest in self._revoked:
            connection.abort()
        elif bond := await self._bonds.accept(connection, request):
            self._serving.add(bond)
            try:
                with suppress(ConnectError, ProtocolError, TimeoutError):
                    await self._serve(bond)
                    await bond.receive_message()  # hanging up first would drop what is on its way
            finally:
                self._serving.remove(bond)
                bond.abort()

    async def _serve(self, bond: Connection) -> None:
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            request = await bond.receive_message()
        match request:
            case StoreState() if job := self._active_jobs().get(request.job):
                await self._receive(bond, request, job)
            case FetchState() if job := self._active_jobs().get(request.job):
                await self._send(bond, request, job)
            case _:
                raise ConnectError("there is no such job")

    async def _receive(self, bond: Connection, request: StoreState, job: Job) -> None:
        name = state_file(request.round, request.epoch)

        def check_wanted() -> None:
            if not job.checkpoints.awaits(request.task, request.epoch, request.round):
                raise ConnectError("the round is over, or the instance is not the task's")

        async def chunks() -> AsyncIterator[bytes]:
            received = 0
            while received < request.size:
                chunk = (await bond.receive(Kind.CHUNK)).payload
                check_wanted()
                received += len(chunk)
                yield bytes(chunk)

        check_wanted()
        placement = job.checkpoints.region_of[request.task].awaited[request.task]
        self._admit(bond, request, job, {request.task: placement})
        bond.send_message(Accepted())
        try:
            await self._store.keep_state(job.record.checkpoint_folder, name, chunks())
        except StoreError as error:
            log.error("cannot store a task's state", job=request.job, cause=str(error))
            job.checkpoints.on_store_error(request.task, request.round, str(error))
            bond.send_message(Refused(str(error)))
        else:
            bond.send_message(Stored(name))

    async def _send(self, bond: Connection, request: FetchState, job: Job) -> None:
        """Refuses only what is damaged. After any other failure the runner is to ask again."""
        if request.file not in job.checkpoints.files_in_use():
            raise ConnectError("no checkpoint holds that state")
        states = {name: snapshot.state for name, snapshot in job.checkpoints.snapshots.items()}
        owners = (name for name, state in states.items() if state and state.file == request.file)
        self._admit(bond, request, job, {name: job.record.tasks[name].placement for name in owners})
        chunks = self._store.read_state(job.record.checkpoint_folder, request.file)
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    bond.send(Frame(Kind.CHUNK, payload=chunk))
                    await bond.drain()
        except StoreError as error:
            log.error("cannot read a task's state", job=request.job, cause=str(error))
            if not isinstance(error, DamagedError):
                raise ConnectError(str(error)) from None
            bond.send_message(Refused(str(error)))
        else:
            bond.send(Frame(Kind.CHUNK))

    def _admit(
        self, bond: Connection, request: Message, job: Job, tasks: Mapping[str, Placement | None]
    ) -> None:
        """Lifts a guest's quota, if it is the host of one of `tasks`.

        Such a bond can hold much, so it ends the guest's earlier transfer of the same kind.
        """
        if guest := bond.guest:
            hosts = (job.cluster.workers.get(each.worker) for each in tasks.values() if each)
            if guest not in (each.guest for each in hosts if each):
                raise ConnectError("the state is not that of one of the guest's tasks")
            transfer = guest, type(request), job.record.id, *tasks
            if earlier := self._guests_bonds.get(transfer):
                earlier.abort()
            self._guests_bonds[transfer] = bond
        bond.expect_data()

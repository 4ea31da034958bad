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
from streamgrid.protocol.checkpoints import keyed_file, origin_of
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import (
    Accepted,
    FetchState,
    JoinBond,
    Message,
    Refused,
    StateGone,
    Stored,
    StoreKeyed,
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
            case StoreKeyed() if job := self._active_jobs().get(request.job):
                await self._receive_keyed(bond, request, job)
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
        await self._keep(bond, request, job, name, chunks())

    async def _receive_keyed(self, bond: Connection, request: StoreKeyed, job: Job) -> None:
        task, epoch, round, log = request.task, request.epoch, request.round, request.log

        def check_wanted() -> Placement:
            """A base outlasts its round, and the changes of a round may outlast their instance."""
            if request.is_base and round <= job.record.last_round and task in job.record.tasks:
                placement = job.record.live_tasks([task]).get(task)
            elif job.checkpoints.awaits(task, epoch, round):
                placement = job.checkpoints.region_of[task].awaited[task]
            else:
                placement = None
            if not (placement and placement.epoch == epoch):
                raise ConnectError("the round is over, or the instance is not the task's")
            return placement

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := (await bond.receive(Kind.CHUNK)).payload:
                check_wanted()
                yield bytes(chunk)

        self._admit(bond, request, job, {task: check_wanted()})
        name = keyed_file(task, round, epoch, "base" if request.is_base else "log")
        needed = {each.file or "": each.size for each in (*request.builds_on, log) if each}
        named = {*needed, *filter(None, [request.pending])}
        if not all((origin := origin_of(file)) and origin[0] == task for file in named):
            raise ConnectError("the state is not the task's")
        if not request.is_base:
            job.checkpoints.on_keyed_upload(task, round, named)
        try:
            sizes = await self._store.sizes(job.record.checkpoint_folder, needed)
        except StoreError as error:
            raise ConnectError(str(error)) from None
        name = (log and log.file) or name
        if lost := [file for file, size in needed.items() if sizes.get(file, -1) < size]:
            bond.send_message(StateGone(f"the coordinator has lost {lost[0]}"))
        elif log and sizes[name] != log.size:
            bond.send_message(StateGone(f"{name} is not as it was written"))
        else:
            await self._keep(bond, request, job, name, chunks(), appends=bool(log))

    async def _keep(
        self,
        bond: Connection,
        request: StoreState | StoreKeyed,
        job: Job,
        name: str,
        chunks: AsyncIterator[bytes],
        *,
        appends: bool = False,
    ) -> None:
        bond.send_message(Accepted())
        folder = job.record.checkpoint_folder
        try:
            await self._store.keep_state(folder, name, chunks, appends=appends)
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
        snapshot = job.checkpoints.snapshots.get(task := request.task)
        is_owner = snapshot and request.file in snapshot.files
        self._admit(
            bond, request, job, {task: job.record.tasks[task].placement} if is_owner else {}
        )
        chunks = self._store.read_state(job.record.checkpoint_folder, request.file, request.size)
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
            kind = type(request), isinstance(request, StoreKeyed) and request.is_base
            transfer = guest, kind, job.record.id, *tasks
            if earlier := self._guests_bonds.get(transfer):
                earlier.abort()
            self._guests_bonds[transfer] = bond
        bond.expect_data()

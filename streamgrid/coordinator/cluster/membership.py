"""Workers' connections: who may join, who is still there, and sending to them."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.cluster.silences import Silences
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.job.job_record import WorkerRecord
from streamgrid.coordinator.storage.job_store import JobStore
from streamgrid.coordinator.storage.sqlite import StoreError
from streamgrid.errors import RequestError, RevokedError
from streamgrid.logging_setup import log
from streamgrid.pipeline import allowlist
from streamgrid.protocol.grants import is_own_worker, job_prefix
from streamgrid.protocol.job_spec import NAME, NAME_RULE
from streamgrid.protocol.messages import Advertise, Join, Joined, Message, RollCall
from streamgrid.protocol.worker_names import is_temporary
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security.tls import Guest
from streamgrid.units import format_duration

_KEPT_LOST = 100
_LOOKS_PER_BEAT = 4


@dataclass
class Membership:
    _config: CoordinatorConfig
    _cluster: Cluster
    _store: JobStore
    _on_departure: Callable[[str], None]
    listening_on: dict[str, str] = field(default_factory=dict)
    _connections: dict[str, ControlConnection] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _unanswered: set[tuple[str, RollCall]] = field(default_factory=set)

    def send(self, worker: str, message: Message) -> None:
        if connection := self._connections.get(worker):
            connection.send(message)

    def is_current(self, worker: str, connection: ControlConnection) -> bool:
        """A connection that we have dropped may still have messages in its buffer."""
        return self._connections.get(worker) is connection

    def revoke(self, token: str) -> list[str]:
        """Cuts off the workers that have this token, and returns their names."""
        names = self._cluster.revoke(token)
        for name in names:
            self._drop(name)
        return names

    def on_roll_call(self, worker: str, answer: RollCall) -> None:
        self._unanswered.discard((worker, answer))

    @asynccontextmanager
    async def session(self, join: Join, connection: ControlConnection) -> AsyncIterator[None]:
        """The worker is connected for the length of the block. Raises RequestError to refuse it."""
        name, cluster = join.name, self._cluster
        if guest := connection.guest:
            join = _under_token(join, guest)
        await self._check_name(join, guest)
        if stale := self._connections.get(name):
            stale.abort()
        earlier = cluster.workers.pop(name, None)
        same = earlier is not None and earlier.incarnation == join.incarnation
        draining = same and earlier is not None and earlier.draining
        record = WorkerRecord(
            name,
            join.incarnation,
            join.labels,
            join.addresses,
            draining,
            listens=bool(join.listening_on),
            guest=guest.id if guest else None,
            allow=join.allow,
            uplinks=join.uplinks,
            roots=join.roots,
        )
        if not same:
            cluster.packages.pop(name, None)
        if guest:
            cluster.guests[name] = guest
        cluster.workers[name], self._connections[name] = record, connection
        if not is_temporary(name):
            self.listening_on[name] = join.listening_on
        try:
            connection.send(Joined(self._config.heartbeat, self._config.worker_timeout))
            cluster.connect(name)
            cluster.silences.listen(0.0, cluster.workers, {name})
            if record != earlier:
                await self._store.save_worker(record)
            log.info("worker joined", worker=name, addresses=join.addresses, again=same)
            yield
        finally:
            if self.is_current(name, connection):
                del self._connections[name]
                cluster.disconnect(name)
                log.info("worker disconnected", worker=name)
                self._on_departure(name)

    async def on_advertise(self, name: str, news: Advertise) -> None:
        for address in news.addresses:
            Address.parse(address)
        worker = self._cluster.workers[name]
        if (worker.addresses, worker.uplinks) == (news.addresses, news.uplinks):
            return
        self._cluster.note_addresses(name, news.addresses, news.uplinks)
        with suppress(StoreError):  # the worker says it again when it joins a new coordinator
            await self._store.save_worker(worker)

    async def lose(self, name: str, fate: str) -> None:
        worker = self._cluster.workers[name]
        worker.lost = fate
        log.info("worker lost", worker=name, cause=fate)
        self._drop(name)
        with suppress(StoreError):  # unsaved, it would only be lost again after a restart
            await self._store.save_worker(worker)
            # Each token's are counted apart, or a guest could have the others' names forgotten.
            fellows = (
                each for each in self._cluster.workers.values() if each.guest == worker.guest
            )
            lost = [each.name for each in fellows if each.lost and not is_temporary(each.name)]
            if len(lost) > _KEPT_LOST:
                self._cluster.forget(lost[0])
                await self._store.forget_worker(lost[0])

    async def watch(self) -> None:
        config, cluster = self._config, self._cluster
        cluster.silences = silences = Silences(config.heartbeat, config.worker_timeout)
        interval, marks = config.heartbeat / _LOOKS_PER_BEAT, set[tuple[str, object, int]]()
        while True:
            await asyncio.sleep(interval)
            earlier = marks
            marks = {(name, each, each.bytes_received) for name, each in self._connections.items()}
            silences.listen(interval, cluster.workers, {name for name, *_ in marks - earlier})
            for name, worker in list(cluster.workers.items()):
                is_current = cluster.workers.get(name) is worker
                if is_current and not worker.lost and silences.has_timed_out(name):
                    worker.timed_out, silence = True, format_duration(config.worker_timeout)
                    await self.lose(name, f"has not been heard from for over {silence}")

    def _drop(self, name: str) -> None:
        self._cluster.disconnect(name)
        if connection := self._connections.pop(name, None):
            connection.abort()
        self._on_departure(name)

    async def _check_name(self, join: Join, guest: Guest | None) -> None:
        """A name in use is refused once its incumbent answers, and free once it is lost."""
        if not (NAME.fullmatch(join.name) or is_temporary(join.name)):
            raise RequestError(f"{join.name!r} cannot be a worker's name; use {NAME_RULE}")
        for address in join.addresses:
            Address.parse(address)
        while True:
            if guest:
                self._check_claim(join.name, guest)
            if (incumbent := self._connections.get(join.name)) is None:
                return
            worker = self._cluster.workers[join.name]
            if worker.incarnation == join.incarnation:
                return
            if await self._answers(join.name, incumbent):
                place = f", from {worker.addresses[0]}" if worker.addresses else ""
                raise RequestError(
                    f'a worker named "{join.name}" has already joined{place}; choose another --name'
                )

    def _check_claim(self, name: str, guest: Guest) -> None:
        if guest.id in self._cluster.revoked:
            raise RevokedError(f"{guest.title} has been revoked")
        if guest.grants and not (is_temporary(name) and is_own_worker(name, guest.id)):
            raise RequestError(f"{guest.title} cannot run a worker; that takes a worker token")
        if is_temporary(name) and not guest.grants:
            raise RequestError(f"{guest.title} cannot run the temporary worker of a command")
        if guest.name not in ("", name):
            raise RequestError(f'this worker token is only for --name "{guest.name}"')
        earlier = self._cluster.workers.get(name)
        if earlier and earlier.guest != guest.id and not guest.name:
            raise RequestError(
                f'the name "{name}" belongs to a worker with another token; choose another --name, '
                f"or ask for the token of `streamgrid token --worker --name {name}`"
            )

    async def _answers(self, name: str, incumbent: ControlConnection) -> bool:
        """Calls the roll, since on a slow link a dead worker's messages may still be arriving."""
        self._unanswered.add(call := (name, RollCall(next(self._numbers))))
        incumbent.send(call[1])
        try:
            while call in self._unanswered and self.is_current(name, incumbent):
                await asyncio.sleep(self._config.heartbeat / 10)
            return call not in self._unanswered
        finally:
            self._unanswered.discard(call)


def _under_token(join: Join, guest: Guest) -> Join:
    """Overrides what a guest says of itself wherever its token says otherwise."""
    if guest.grants:
        own = [job for job in join.jobs if job.startswith(job_prefix(guest.id))]
        join = replace(join, labels={}, jobs=own)
    return replace(
        join,
        incarnation=f"{guest.id}.{join.incarnation}",  # so it keeps nothing of another token's
        labels={**join.labels, **guest.labels},
        allow=allowlist.common(join.allow, guest.allow),
    )

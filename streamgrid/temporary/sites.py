"""The machines of a command's own cluster, each of which has one worker."""

import asyncio
import itertools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_address

from streamgrid.concurrency import BackgroundTasks, Backoff, Signal
from streamgrid.errors import ConnectError, ProtocolError, RejectedError, StreamgridError
from streamgrid.logging_setup import log_crash
from streamgrid.protocol.job_spec import as_name
from streamgrid.temporary.knock import knock
from streamgrid.temporary.ssh import messages as m
from streamgrid.temporary.ssh.login import Ssh
from streamgrid.temporary.ssh.tunnel import Tunnel, open_door
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Guest
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.temporary import RoutedWorker

_PAUSE_AFTER_REFUSAL = 60.0
"""A host may ban whoever fails to log in too often."""


class Site:
    door: Address
    """Where this machine reaches the worker's port, whatever the firewalls."""

    def __init__(self, title: str, name: str, allow: Sequence[str], changed: Signal) -> None:
        self.title = title
        self.name = f"{as_name(name)[:40]}-{os.urandom(3).hex()}"
        """No other command's worker has it, though that may listen where this one is sought."""
        self.life = 0
        """Counts the times that the worker has started or stopped, so it is odd while it is up."""
        self.port = 0
        self.failure: StreamgridError | None = None
        """Why the worker never started."""
        self._allow = tuple(dict.fromkeys(allow))
        self._changed = changed

    @property
    def is_up(self) -> bool:
        return self.life % 2 == 1

    def absolute(self, path: str) -> str:
        return path

    def _turn(self) -> None:
        self.life += 1
        self._changed.notify()


class LocalSite(Site):
    _worker: RoutedWorker

    def __init__(self, allow: Sequence[str], changed: Signal) -> None:
        super().__init__("this machine", "local", allow, changed)

    async def run(
        self, coordinator: Address, token: str, ports: Sequence[int], output: Callable[[str], None]
    ) -> None:
        config = WorkerConfig(name=self.name, coordinator=str(coordinator), allow=self._allow)
        self._worker = RoutedWorker(config, token)
        async with self._worker.running(output):
            self.port = self._worker.listen(ports)
            self.door = Address("127.0.0.1", self.port)
            self._turn()
            await asyncio.Future()

    async def knock(self, worker: str, addresses: Sequence[str], patience: float) -> str | None:
        return await knock(worker, addresses, patience)

    def route(self, worker: str, addresses: tuple[str, ...]) -> None:
        self._worker.route(worker, addresses)


class RemoteSite(Site):
    """Its worker is a guest, and nothing that its host says is taken on trust."""

    def __init__(self, ssh: Ssh, allow: Sequence[str], changed: Signal) -> None:
        super().__init__(str(ssh.login), ssh.login.host, allow, changed)
        self._ssh = ssh
        self._tunnel: Tunnel | None = None
        self._started: m.Started | None = None
        self._host_name = ssh.login.host
        self._numbers = itertools.count()
        self._knocks: dict[int, asyncio.Future[str | None]] = {}

    @property
    def door_to_source(self) -> str:
        """Where the host reaches the source's worker through ssh."""
        assert self._started
        return self._started.door_to_source

    @property
    def hosts(self) -> list[str]:
        """Where the host may be reached. Behind NAT, it does not know the first of these."""
        assert self._started
        return [self._host_name, *_if_address(self._started.server_host)]

    @property
    def hosts_of_this_machine(self) -> list[str]:
        assert self._started
        return _if_address(self._started.client_host)

    def absolute(self, path: str) -> str:
        assert self._started
        home = os.path.join("/", os.fsdecode(self._started.home))
        return (home.rstrip("/") + path[1:] or "/") if path.startswith("~") else path

    async def run(
        self,
        services: Callable[[], Mapping[m.Service, Address]],
        token: str,
        ports: Sequence[int],
        output: Callable[[str], None],
    ) -> None:
        """Logs in again whenever the connection is lost. Raises if the first login fails."""
        token = certificates.worker_token(token, Guest.new(self.name, allow=self._allow))
        backoff, last_cause = Backoff(0.2, 10.0), None
        async with BackgroundTasks(log_crash) as background:
            self.door = open_door(self._carry, background)
            self._host_name = await self._ssh.host_name()
            while True:
                earlier, life = self._started.process if self._started else None, self.life
                start = m.Start(self.name, token, self._allow, tuple(ports), earlier)
                try:
                    await self._stay(start, services, output)
                except (ConnectError, ProtocolError) as error:
                    if not self._started:
                        raise ConnectError(f"cannot use {self.title}: {error}") from None
                    if self.life > life:
                        backoff.reset()
                        output(
                            f"lost the ssh connection to {self.title}: {error}; logging in again"
                        )
                    elif str(error) != last_cause:
                        output(f"cannot log in to {self.title}: {error}; trying again")
                    last_cause = str(error)
                    if isinstance(error, RejectedError):
                        await asyncio.sleep(_PAUSE_AFTER_REFUSAL)
                await backoff.pause()

    async def knock(self, worker: str, addresses: Sequence[str], patience: float) -> str | None:
        """If the connection is lost meanwhile, no answer ever comes."""
        number = next(self._numbers)
        self._knocks[number] = answer = asyncio.get_running_loop().create_future()
        self._send(m.Knock(number, worker, tuple(addresses), patience))
        try:
            return address if (address := await answer) in addresses else None
        finally:
            del self._knocks[number]

    def route(self, worker: str, addresses: tuple[str, ...]) -> None:
        self._send(m.Route(worker, addresses))

    async def _stay(
        self,
        start: m.Start,
        services: Callable[[], Mapping[m.Service, Address]],
        output: Callable[[str], None],
    ) -> None:
        def hear(message: m.Message) -> None:
            match message:
                case m.Started() if not self.is_up and 0 < message.port < 2**16:
                    self._started, self.port = message, message.port
                    self._turn()
                case m.Knocked(number, address):
                    if (answer := self._knocks.get(number)) and not answer.done():
                        answer.set_result(address)
                case m.Said(text):
                    output(f"{self.title}: {text}")
                case _:
                    raise ProtocolError(f"unexpected message {type(message).__name__}")

        async with self._ssh.session(output) as pipes:
            self._tunnel = Tunnel(pipes, services, is_near=True)
            self._tunnel.send(start)
            try:
                await self._tunnel.run(hear)
            finally:
                self._tunnel = None
                if self.is_up:
                    self._turn()

    def _send(self, message: m.Message) -> None:
        if self._tunnel:
            self._tunnel.send(message)

    def _carry(self, sock: socket.socket) -> None:
        if self._tunnel:
            self._tunnel.carry(m.Service.WORKER, sock)
        else:
            sock.close()


def _if_address(text: str) -> list[str]:
    with suppress(ValueError):
        return [str(ip_address(text))] if "%" not in text else []
    return []

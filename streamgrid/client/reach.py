"""Gives each place of a command a worker, starting whatever is missing and ending it afterwards."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from streamgrid.client.async_client import AsyncClient, report_outages
from streamgrid.client.end_workers import await_worker, own_worker
from streamgrid.client.place import Place
from streamgrid.client.validation import StrPath
from streamgrid.errors import ConfigError
from streamgrid.temporary.ssh.login import Login, Ssh
from streamgrid.temporary.ssh.login import SshOptions as SshOptions

Output = Callable[[str], None]


class End(NamedTuple):
    worker: str
    path: str
    """It is absolute."""


@dataclass(frozen=True)
class Reached:
    client: AsyncClient
    _places: Sequence[Place]
    _find: Callable[[Place], Awaitable[End]]

    async def end(self, index: int) -> End:
        """Waits for the place with this index. Raises StreamgridError, and may be tried again."""
        return await self._find(self._places[index])


@asynccontextmanager
async def reaching(
    places: Sequence[Place],
    output: Output,
    *,
    client: AsyncClient | None = None,
    coordinator: str | None = None,
    token_file: StrPath | None = None,
    ssh: SshOptions | None = None,
    reads: Sequence[str] = ("folder.read",),
    writes: Sequence[str] = ("folder.write",),
) -> AsyncIterator[Reached]:
    """Yields once the first place, which is the source, has been reached.

    A cluster is contacted only if a place is on a worker: by `client`, or else by one that is made
    for `coordinator`. The workers that are started run only the task types that the source `reads`
    with, or that a destination `writes` with. Cancel their jobs before leaving the block.
    """
    allowed: dict[Login | None, list[str]] = {}
    for index, place in enumerate(places):
        if not place.worker:
            allowed.setdefault(place.login, []).extend(writes if index else reads)
    async with AsyncExitStack() as stack:
        if not any(place.worker for place in places):
            own = _own_cluster(places, allowed, ssh or SshOptions(), output)
            reached = await stack.enter_async_context(own)
        elif any(allowed):
            raise ConfigError(
                "an ssh:// place and a WORKER: place cannot be used together; reach both through "
                "ssh, or start a worker on the ssh host"
            )
        else:
            if client is None:
                client = AsyncClient(coordinator, token_file=token_file, reconnect_for=math.inf)
                report_outages(await stack.enter_async_context(client), output)
            standing = _standing_cluster(places, allowed.get(None), client, output)
            reached = await stack.enter_async_context(standing)
        await reached.end(0)
        yield reached


@asynccontextmanager
async def _standing_cluster(
    places: Sequence[Place], allow: Sequence[str] | None, client: AsyncClient, output: Output
) -> AsyncIterator[Reached]:
    async def find(place: Place) -> End:
        if place.worker:
            await await_worker(client, place.worker, output)
        return End(place.worker or own.name, place.path)

    async with AsyncExitStack() as stack:
        if allow:
            own = await stack.enter_async_context(own_worker(client, allow, output))
        yield Reached(client, places, find)


@asynccontextmanager
async def _own_cluster(
    places: Sequence[Place],
    allowed: dict[Login | None, list[str]],
    options: SshOptions,
    output: Output,
) -> AsyncIterator[Reached]:
    async with AsyncExitStack() as stack:
        logins = [login for login in allowed if login]
        ports = options.port_numbers() if logins else ()
        terminal = asyncio.Lock() if len(logins) > 1 else None
        hosts = {login: stack.enter_context(Ssh(login, options, terminal)) for login in logins}

        from streamgrid.temporary.cluster import OwnCluster  # while ssh logs in

        cluster = await stack.enter_async_context(
            OwnCluster.running(places[0].login, allowed, hosts, ports, output)
        )
        client = AsyncClient(str(cluster.address), token=cluster.token, reconnect_for=math.inf)

        async def find(place: Place) -> End:
            site = await cluster.site(place.login)
            return End(site.name, site.absolute(place.path))

        yield Reached(await stack.enter_async_context(client), places, find)

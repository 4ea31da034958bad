"""A command's own cluster: a coordinator in memory, and a worker on each machine of its places.

The coordinator listens only on this machine. Other hosts reach it through their ssh connections.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.daemon import Coordinator
from streamgrid.errors import StreamgridError
from streamgrid.logging_setup import log_crash, redirected, show_trouble
from streamgrid.temporary.routes import AnySite, Route
from streamgrid.temporary.sites import LocalSite, RemoteSite, Site
from streamgrid.temporary.ssh.login import Login, Ssh
from streamgrid.temporary.ssh.messages import Service
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security.tokens import new_token

_CONFIG = CoordinatorConfig(listen="127.0.0.1:0", worker_timeout=60.0)
"""An ssh connection notices its own death, and on a slow link a heartbeat waits behind data."""


@dataclass
class OwnCluster:
    address: Address
    token: str
    _sites: Mapping[Login | None, Site]
    _changed: Signal
    _reported: set[StreamgridError] = field(default_factory=set)

    @classmethod
    @asynccontextmanager
    async def running(
        cls,
        source_login: Login | None,
        allowed: Mapping[Login | None, Sequence[str]],
        hosts: Mapping[Login, Ssh],
        ports: Sequence[int],
        output: Callable[[str], None],
    ) -> AsyncIterator[Self]:
        """`allowed` has the task types of each machine, and None stands for this one."""
        token, changed = new_token(), Signal()
        sites: dict[Login | None, AnySite] = {
            login: RemoteSite(hosts[login], allow, changed) if login else LocalSite(allow, changed)
            for login, allow in allowed.items()
        }
        source = sites[source_login]

        def services() -> dict[Service, Address]:
            doors = {Service.SOURCE: source.door} if source.is_up else {}
            return {Service.COORDINATOR: address, **doors}

        async def supervise(site: Site, run: Callable[[], Awaitable[None]]) -> None:
            try:
                while True:
                    try:
                        await run()
                    except StreamgridError as error:
                        site.failure = error
                        changed.notify()
                    await changed.until(lambda: not site.failure)
            finally:
                site.failure = site.failure or StreamgridError(f"cannot start on {site.title}")
                changed.notify()

        async with AsyncExitStack() as stack:
            stack.enter_context(redirected(partial(show_trouble, "coordinator", output)))
            serving = Coordinator.serving(_CONFIG, None, token)
            address = (await stack.enter_async_context(serving)).address
            background = await stack.enter_async_context(BackgroundTasks(log_crash))
            for site in sites.values():
                if isinstance(site, LocalSite):
                    run = partial(site.run, address, token, ports, output)
                else:
                    run = partial(site.run, services, token, ports, output)
                background.spawn(supervise(site, run))
                if site is not source:
                    route = Route(source, site, changed, output)
                    background.spawn(route.keep(may_be_direct=bool(ports)))
            yield cls(address, token, sites, changed)

    async def site(self, login: Login | None) -> Site:
        """Waits until the machine's worker has started once. Raises what kept it from starting.

        The next call then tries again.
        """
        site = self._sites[login]
        if site.failure and site.failure in self._reported:
            self._reported.remove(site.failure)
            site.failure = None
            self._changed.notify()
        await self._changed.until(lambda: site.life or site.failure)
        if site.failure:
            self._reported.add(site.failure)
            raise site.failure
        return site

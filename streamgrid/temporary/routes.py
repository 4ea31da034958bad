"""Chooses how the source's worker and a destination's reach each other.

They start out through ssh, so nothing waits for a firewall that drops packets. Meanwhile each
knocks at the other's port, and if either gets through, that way takes the place of ssh.
"""

import asyncio
from collections.abc import Callable

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.logging_setup import log_crash
from streamgrid.temporary.sites import LocalSite, RemoteSite
from streamgrid.transport.net.addresses import Address

AnySite = LocalSite | RemoteSite

_FIRST_PATIENCE, _PATIENCE = 2.5, 8.0
_CHECK_EVERY, _LONGEST_PAUSE = 10.0, 300.0


class Route:
    def __init__(
        self, source: AnySite, target: AnySite, changed: Signal, output: Callable[[str], None]
    ) -> None:
        self._source, self._target = source, target
        self._changed = changed
        self._output = output
        self._said: str | None = None

    async def keep(self, *, may_be_direct: bool) -> None:
        """Chooses anew each time that either worker has restarted."""
        while True:
            await self._changed.until(lambda: self._source.is_up and self._target.is_up)
            self._set({}, is_through_ssh=True)
            try:
                async with BackgroundTasks(log_crash) as background:
                    if may_be_direct:
                        background.spawn(self._seek_direct_way())
                    else:
                        self._say("through ssh")
                    await self._until_either_stops()
            finally:
                self._say(self._said or "through ssh")  # it may be over before a knock times out

    async def _until_either_stops(self) -> None:
        lives = self._source.life, self._target.life
        await self._changed.until(lambda: (self._source.life, self._target.life) != lives)

    async def _seek_direct_way(self) -> None:
        """An address that has worked is kept beside any other, since it may only be very busy."""
        direct: dict[AnySite, list[str]] = {}
        found, patience, pause = None, _FIRST_PATIENCE, _CHECK_EVERY
        while True:
            earlier, found = found, await self._knock(patience)
            if found:
                dialler, address = found
                if address not in direct.setdefault(dialler, []):
                    direct[dialler].append(address)
                if not earlier:
                    self._say(f"directly, to {address}")
            else:
                self._say(f"through ssh, since {self._describe_closed_ports()}")
            self._set(direct, is_through_ssh=not found)
            await asyncio.sleep(pause)
            patience, pause = _PATIENCE, _CHECK_EVERY if direct else min(2 * pause, _LONGEST_PAUSE)

    async def _knock(self, patience: float) -> tuple[AnySite, str] | None:
        async def knock(dialler: AnySite, dialled: AnySite) -> tuple[AnySite, str] | None:
            addresses = [str(Address(host, dialled.port)) for host in _hosts(dialler, dialled)]
            address = await dialler.knock(dialled.name, [*dict.fromkeys(addresses)], patience)
            return (dialler, address) if address else None

        ends = self._source, self._target
        knocks = [asyncio.create_task(knock(*each)) for each in (ends, ends[::-1])]
        try:
            for answer in asyncio.as_completed(knocks):
                if found := await answer:
                    return found
            return None
        finally:
            for each in knocks:
                each.cancel()
            await asyncio.wait(knocks)

    def _set(self, direct: dict[AnySite, list[str]], *, is_through_ssh: bool) -> None:
        source, target = self._source, self._target
        door = target.door_to_source if isinstance(target, RemoteSite) else str(source.door)
        source.route(target.name, tuple(direct.get(source, ())))
        target.route(source.name, (*direct.get(target, ()), *([door] if is_through_ssh else ())))

    def _describe_closed_ports(self) -> str:
        ports = (f"{each.port} of {each.title}" for each in (self._target, self._source))
        return "neither port {} nor port {} can be reached".format(*ports)

    def _say(self, way: str) -> None:
        if way != self._said:
            self._output(f"data goes from {self._source.title} to {self._target.title} {way}")
        self._said = way


def _hosts(dialler: AnySite, dialled: AnySite) -> list[str]:
    if isinstance(dialled, RemoteSite):
        return dialled.hosts
    assert isinstance(dialler, RemoteSite)
    return dialler.hosts_of_this_machine

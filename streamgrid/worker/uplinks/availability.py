"""Follows a worker's uplinks as their devices come and go, and as their budgets run out."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

import psutil

from streamgrid.errors import listing, suggest
from streamgrid.logging_setup import log
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.status import UplinkState, UplinkStatus
from streamgrid.protocol.status_text import describe_time
from streamgrid.transport.net import devices
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.worker.config import UplinkConfig, WorkerConfig
from streamgrid.worker.monthly_traffic import TrafficCount

_LOOK_EVERY = 0.5


class Device(NamedTuple):
    number: int
    """The kernel's index, which is new each time that the device is plugged in."""
    is_running: bool
    hosts: tuple[str, ...]
    """Its first address of each family, with IPv4 first."""


def find_devices() -> dict[str, Device]:
    running = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses = psutil.net_if_addrs()

    def hosts_of(name: str) -> tuple[str, ...]:
        first: dict[int, str] = {}
        for family, host, *_ in addresses.get(name, ()):
            if family in (socket.AF_INET, socket.AF_INET6) and not ip_address(host).is_link_local:
                first.setdefault(family, host)
        return tuple(first.values())

    return {
        name: Device(number, name in running, hosts_of(name))
        for number, name in socket.if_nameindex()
    }


class Uplinks:
    def __init__(
        self,
        config: WorkerConfig,
        count: TrafficCount,
        limiter: RateLimiter,
        on_change: Callable[[], None],
    ) -> None:
        self.usable: tuple[Uplink, ...] | None = () if config.uplinks else None
        """The cheapest is first. None if the worker has named no uplinks."""
        self.addresses: tuple[str, ...] = ()
        """Where other workers are to dial this one, if it has named uplinks."""
        self.present: dict[str, int] = {}
        """The kernel's index of each named device that exists."""
        self._config = config
        self._count = count
        self._limiter = limiter
        self._on_change = on_change
        self._port: Address | None = None
        self._coordinator: str | None = None
        self._devices: dict[str, Device] = {}
        self._hosts: dict[str, tuple[str, ...]] = {}
        """The addresses that each device has, or last had."""
        self._obstacles: dict[str, str | None] = {}
        self._silent_since: dict[str, float] = {}
        self._conditions: dict[str, tuple[UplinkState, str | None]] = {}

    def start(self, port: Address | None) -> None:
        """`port` is where the worker listens, if it does."""
        self._port = port
        self._look()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            with suppress(OSError):  # such as running out of descriptors, which may pass
                self._look()

    def check_routes_to(self, coordinator: str) -> None:
        """From now on, an uplink that could not reach this IP address says so before it is used."""
        self._coordinator = coordinator
        with suppress(OSError):
            self._look()

    @property
    def unobstructed(self) -> list[Uplink]:
        """The usable uplinks that nothing on this host keeps from the coordinator."""
        return [each for each in self.usable or () if not self._obstacles.get(each.device)]

    def note_silence(self, device: str, since: float) -> None:
        """The coordinator did not answer by `device`. It stays in use, since others may."""
        self._silent_since.setdefault(device, since)
        self.review()

    def clear_silence(self, device: str) -> None:
        self._silent_since.pop(device, None)
        self.review()

    def statuses(self, control: str | None) -> tuple[UplinkStatus, ...]:
        def status(uplink: UplinkConfig) -> UplinkStatus:
            device = uplink.device
            state, error = self._conditions[device]
            traffic = self._count.of(device)
            return UplinkStatus(device, state, traffic, uplink.backup, error, device == control)

        return tuple(map(status, self._config.uplinks))

    def review(self) -> None:
        """Acts on the latest counts of traffic, and on the latest look at the devices."""
        if not self._config.uplinks:
            return
        usable, withdrawn = [], set[str]()
        for named in self._config.uplinks:
            is_metered, addresses = named.monthly_budget is not None, self._addresses_of(named)
            if self._judge(named.device) is UplinkState.UP:
                usable.append(Uplink(named.device, named.backup, is_metered, addresses))
            else:
                withdrawn.update(addresses)
        usable.sort(key=lambda each: each.cost)
        costs = {address: each.cost for each in usable for address in each.addresses}
        offered = (each for each in dict.fromkeys([*self._stated, *costs]) if each not in withdrawn)
        addresses = tuple(sorted(offered, key=lambda each: costs.get(each, 0)))
        present = {name: each.number for name, each in self._devices.items() if name in self._hosts}
        news = tuple(usable), addresses, present
        if news != (self.usable, self.addresses, self.present):
            self.usable, self.addresses, self.present = news
            self._on_change()

    def _look(self) -> None:
        self._devices = find_devices()
        for name in (each.device for each in self._config.uplinks):
            if device := self._devices.get(name):
                self._hosts[name] = hosts = device.hosts or self._hosts.get(name, ())
                if hosts and self._coordinator:
                    self._obstacles[name] = devices.obstacle(name, hosts[0], self._coordinator)
        self.review()

    def _judge(self, name: str) -> UplinkState:
        """Logs each change once."""
        is_spent = self._count.of(name).is_spent
        self._limiter.set_spent(name, is_spent)
        state, error = condition = self._condition(name, is_spent)
        if condition != self._conditions.get(name):
            self._conditions[name] = condition
            if state is not UplinkState.UP:
                log.warning(f"uplink {state}", device=name, cause=error)
            elif error:
                log.warning("uplink cannot reach the coordinator", device=name, cause=error)
            else:
                log.info("uplink up", device=name)
        return state

    def _condition(self, name: str, is_spent: bool) -> tuple[UplinkState, str | None]:
        if is_spent:
            return UplinkState.SPENT, "it has used its monthly budget"
        if (device := self._devices.get(name)) is None:
            return UplinkState.MISSING, self._absence(name)
        if not device.is_running:
            return UplinkState.DOWN, "it is switched off, or has no carrier"
        if not device.hosts:
            return UplinkState.DOWN, "it has no address"
        return UplinkState.UP, self._obstacles.get(name) or self._silence(name)

    def _silence(self, name: str) -> str | None:
        if (since := self._silent_since.get(name)) is None:
            return None
        return f"no answer from the coordinator by {name} since {describe_time(since)}"

    def _absence(self, name: str) -> str:
        """A device that was never seen may be mistyped, or may be a modem that is unplugged."""
        if name in self._hosts:
            return "the device has gone"
        state, error = self._conditions.get(name, (None, None))
        if state is UplinkState.MISSING and error:
            return error  # other devices come and go, which is no news of this one
        others = sorted(self._devices.keys() - self._hosts.keys())
        advice = f"this host has {listing(sorted(self._devices))}"
        if (guess := suggest(name, others)).endswith("?"):
            advice += f"; {guess}"
        return f'there is no device "{name}"; {advice}'

    @property
    def _stated(self) -> tuple[str, ...]:
        """The addresses that the worker's owner has given for the worker as a whole."""
        if self._config.advertise or not self._port or self._port.is_wildcard:
            return self._config.advertise
        return (str(self._port),)

    def _addresses_of(self, uplink: UplinkConfig) -> tuple[str, ...]:
        hosts = self._hosts.get(uplink.device, ())
        if uplink.advertise or not self._port:
            return uplink.advertise
        if self._stated:
            return tuple(each for each in self._stated if Address.parse(each).host in hosts)
        heard = (host for host in hosts if ":" not in host or ":" in self._port.host)
        return tuple(str(Address(host, self._port.port)) for host in heard)

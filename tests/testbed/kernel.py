"""A test bed whose links are the kernel's: a namespace for each worker, around a router.

The coordinator runs on the router. The host's own network is left as it is, and nothing inside has
a route out, so any number of beds can use the same addresses at once.

A link that has only a rate is shaped by the kernel. One that needs more, or has a shaped uplink at
either end, is routed through the delay line, and stays there.
"""

import asyncio
import json
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import AsyncExitStack, suppress
from functools import cache
from itertools import permutations, product
from pathlib import Path
from typing import Any

from streamgrid.emulation.proxy import Script
from streamgrid.emulation.scenario import DEVICE, Conditions, DeviceState, Direction, Scenario
from streamgrid.measurement.scheduler_views import Link
from tests.testbed import ROOT, shaping
from tests.testbed.cluster import Bed
from tests.testbed.delay_line import TUN
from tests.testbed.hosts import Host, Traffic
from tests.testbed.namespaces import TOOLS, KernelBedError, Namespace, finish, script, tool, unshare

_ROUTER = "10.0.0.1"
COORDINATOR = f"{_ROUTER}:7410"
_FORWARD = "echo 1 > /proc/sys/net/ipv4/ip_forward"
_POLL = 0.05
_DIRECTIONS: tuple[Direction, ...] = ("out", "in")
_LINE = "line"
_LINE_ROUTES = (
    f"link set {_LINE} addrgenmode none",
    f"link set {_LINE} txqueuelen 20000 up",
    f"route add default dev {_LINE} src {_ROUTER} table 1",
    # The rule for the router's own addresses moves back, so that control traffic can be diverted.
    "rule add priority 2 lookup local",
    "rule delete priority 0",
)
_ALLOW_DIVERSION = (
    f"cd /proc/sys/net/ipv4 && echo 1 > conf/{_LINE}/accept_local"
    " && echo 0 | tee ip_early_demux conf/*/rp_filter > /dev/null"
)
"""Lets packets enter the line though the router has a socket for them, and return from it."""


@cache
def why_unavailable() -> str | None:
    """None if this machine can run a kernel bed. Finds out by trying, in a passing namespace."""
    if missing := [name for name in TOOLS if not tool(name)]:
        return f"{', '.join(missing)} not found; the kernel bed needs iproute2 and util-linux"
    lane = shaping.Lane("near", 1, _ROUTER)
    commands = script([shaping.root("near"), *lane.create(), *lane.change(0), *lane.change(1e6)])
    ip, tc = tool("ip"), tool("tc")
    steps = (
        f"{_FORWARD} && {ip} link add near type veth && {ip} link set near up"
        f" && {ip} route add {_ROUTER} dev near congctl cubic && {tc} -batch -"
    )
    trial = subprocess.run([*unshare(), "sh", "-c", steps], input=commands, capture_output=True)
    if trial.returncode:
        return f"cannot shape traffic in a network namespace: {trial.stderr.decode().strip()}"
    return None


@cache
def why_no_delay_line() -> str | None:
    """None if a kernel bed can also play delay, loss, deep queues and uplinks."""
    usable = os.access(TUN, os.R_OK | os.W_OK)
    return why_unavailable() or (None if usable else f"the delay line cannot open {TUN}")


class KernelLinks:
    """Every link follows `script`, and every uplink `scenario`, but for those in `changed`."""

    router: Namespace

    def __init__(self, script: Script, scenario: Scenario | None = None) -> None:
        self.changed: dict[Link | tuple[str, str, Direction], Conditions] = {}
        self.hosts: dict[str, Host] = {}
        self._script = script
        self._scenario = scenario
        self._began_at = math.inf
        self._lifted = False
        self._lanes: dict[Link, shaping.Lane] = {}
        """The links that the kernel shapes."""
        self._uplinks: list[tuple[str, str]] = []
        """The workers' devices that the scenario has rules for."""
        self._scripted_states: dict[tuple[str, str], DeviceState] = {}
        self._hops: dict[str, Conditions] = {}
        """What the delay line was last told."""
        self._diversions: set[str] = set()
        self._resources = AsyncExitStack()

    async def lay(self, workers: Collection[str]) -> None:
        self.router = await self._namespace()
        await finish(await self.router.start("sh", "-c", _FORWARD))
        await self.router.batch("ip", ["link set lo up", f"address add {_ROUTER}/32 dev lo"])
        for number, name in enumerate(workers, 1):
            await self._add_host(name, number)
        commands = [shaping.root(host.port) for host in self.hosts.values()]
        shaped = {worker for worker, _ in self._uplinks}
        for link in permutations([name for name in workers if name not in shaped], 2):
            source, target = (self.hosts[end] for end in link)
            self._lanes[link] = shaping.Lane(target.port, source.number, source.subnet)
            commands += self._lanes[link].create()
        if not why_no_delay_line():
            await self._start_line()
        shaping_commands, routing_commands = self._changes()
        await self.router.batch("tc", commands + shaping_commands)
        await self.router.batch("ip", routing_commands)
        await self._follow_states()
        self._tc = await self._helper(tool("tc"), "-batch", "-")
        self._ip = await self._helper(tool("ip"), "-batch", "-")
        self._resources.push_async_callback(_stop, asyncio.create_task(self._play()))

    async def open_doorway(self, inside: str) -> str:
        """An address on this process's loopback that leads to `inside`."""
        program = str(Path(__file__).with_name("port_forward.py"))
        with socket.create_server(("127.0.0.1", 0)) as door:
            number = door.fileno()
            await self._helper(
                sys.executable, "-I", program, str(number), inside, pass_fds=[number]
            )
            return f"127.0.0.1:{door.getsockname()[1]}"

    def begin(self) -> None:
        """Starts the scenario's clock. Until then it stands at 0."""
        self._began_at = time.monotonic()

    @property
    def now(self) -> float:
        return max(0.0, time.monotonic() - self._began_at)

    def set(self, one: str, other: str, rate: float, delay: float = 0.0, **more: float) -> None:
        """Replaces all the conditions of both directions. `more` are those of `Conditions`."""
        self.changed[one, other] = self.changed[other, one] = Conditions(rate, delay, **more)
        self._apply()

    def set_rate(self, one: str, other: str, rate: float) -> None:
        """The link's other conditions stay as they are now."""
        for link in (one, other), (other, one):
            conditions = self.changed.get(link) or self._script(link, self.now)
            self.changed[link] = conditions._replace(rate=rate)
        self._apply()

    def lift_limits(self) -> None:
        """Leaves only the delays, so that what is still on its way soon arrives."""
        self._lifted = True
        self._apply()

    def set_uplink(
        self, worker: str, device: str, rate: float, delay: float = 0.0, **more: float
    ) -> None:
        """The same for a device, which the scenario must have a rule for."""
        self._check_scripted(worker, device)
        for direction in _DIRECTIONS:
            self.changed[worker, device, direction] = Conditions(rate, delay, **more)
        self._apply()

    async def set_state(self, worker: str, device: str, state: DeviceState) -> None:
        self._check_scripted(worker, device)
        await self.hosts[worker].set_state(device, state)

    async def close(self) -> None:
        """Raises whatever kept the links from following their script."""
        await self._resources.aclose()

    async def _namespace(self, beside: Namespace | None = None) -> Namespace:
        namespace = await Namespace.create(beside)
        self._resources.push_async_callback(namespace.close)
        return namespace

    async def _helper(self, *command: str, **options: Any) -> asyncio.subprocess.Process:
        process = await self.router.start(*command, **options)
        self._resources.push_async_callback(finish, process)
        return process

    async def _add_host(self, name: str, number: int) -> None:
        devices = self._scenario.devices(name) if self._scenario else []
        locked = bool(self._scenario and self._scenario.lock_cubic)
        namespace = await self._namespace(self.router)
        self.hosts[name] = Host(namespace, self.router, number, devices or [DEVICE], locked)
        self._uplinks += [(name, device) for device in devices]
        await self.hosts[name].plug_in()

    async def _start_line(self) -> None:
        """It sleeps for as long as no link needs it."""
        command = sys.executable, "-S", "-m", "tests.testbed.delay_line", _LINE
        self._line = await self._helper(*command, stdout=subprocess.PIPE, cwd=ROOT)
        if not await self._line.stdout.readline():
            await finish(self._line)
        await self.router.batch("ip", _LINE_ROUTES)
        await finish(await self.router.start("sh", "-c", _ALLOW_DIVERSION))

    def _check_scripted(self, worker: str, device: str) -> None:
        if (worker, device) not in self._uplinks:
            raise KernelBedError(f'the scenario has no rule for device "{device}" of "{worker}"')

    async def _play(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            self._apply()
            await self._follow_states()

    async def _follow_states(self) -> None:
        """Acts only when the scenario changes its word, so that `set_state` holds until then."""
        for worker, device in self._uplinks:
            state = self._scenario.device_state(worker, device, self.now)
            if state != self._scripted_states.get((worker, device)):
                self._scripted_states[worker, device] = state
                await self.set_state(worker, device, state)

    def _apply(self) -> None:
        for helper, commands in zip((self._tc, self._ip), self._changes(), strict=True):
            if commands:
                helper.stdin.write(script(commands))

    def _changes(self) -> tuple[list[str], list[str]]:
        """Brings the delay line up to date, and returns the commands for `tc` and for `ip`."""
        now, shaping_commands, diversions = self.now, [], set()
        for link in permutations(self.hosts, 2):
            conditions = self._in_force(link, self._script(link, now))
            if link in self._lanes and conditions == Conditions(conditions.rate):
                shaping_commands += self._lanes[link].change(conditions.rate)
                continue
            if lane := self._lanes.pop(link, None):
                shaping_commands += lane.change(math.inf)
            source, target = (self.hosts[end] for end in link)
            self._tell_line(f"{source.number} {target.number}", conditions)
            diversions |= {f"iif {d.port} to {target.subnet}" for d in source.devices.values()}
        for (worker, name), direction in product(self._uplinks, _DIRECTIONS):
            device = self.hosts[worker].devices[name]
            scripted = self._scenario.uplink(worker, direction, now, name)
            conditions = self._in_force((worker, name, direction), scripted)
            self._tell_line(f"{direction} {device.address}", conditions)
            diversions |= {f"iif {device.port} to {_ROUTER}", f"iif lo to {device.address}"}
        new, self._diversions = diversions - self._diversions, diversions
        return shaping_commands, [f"rule add priority 1 {each} lookup 1" for each in new]

    def _in_force(self, key: tuple[str, ...], scripted: Conditions) -> Conditions:
        conditions = self.changed.get(key, scripted)
        return Conditions(delay=conditions.delay) if self._lifted else conditions

    def _tell_line(self, hop: str, conditions: Conditions) -> None:
        if conditions != self._hops.get(hop):
            if reason := why_no_delay_line():
                raise KernelBedError(reason)
            self._hops[hop] = conditions
            self._line.stdin.write(script([json.dumps([hop, conditions._asdict()])]))


class KernelBed(Bed):
    """Rates count headers, as on a real link: 100 Mbit/s carries 11.96 MB/s of TCP payload."""

    links: KernelLinks

    def traffic(self, worker: str, device: str | None = None) -> Traffic:
        """All that has crossed the worker's devices, to and from the coordinator too."""
        return self.links.hosts[worker].traffic(device)

    async def start_coordinator(self) -> None:
        await super().start_coordinator()
        self.address = self._doorway

    async def _lay_links(self) -> None:
        if reason := why_unavailable():
            raise KernelBedError(reason)
        self.links = KernelLinks(self._script or (lambda *_: Conditions()), self._scenario)
        await self.links.lay(self._labels)
        self._doorway = await self.links.open_doorway(COORDINATOR)

    def _launcher(self, worker: str | None) -> Sequence[str]:
        namespace = self.links.hosts[worker].namespace if worker else self.links.router
        return (*namespace.launcher, "env", f"STREAMGRID_COORDINATOR={COORDINATOR}")


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task

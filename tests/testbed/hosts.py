"""A worker's namespace on the kernel bed, and the devices that join it to the router."""

import asyncio
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from streamgrid.emulation.scenario import DeviceState
from tests.testbed.namespaces import KernelBedError, Namespace

NETWORK = "10.0.0.0/16"
_LISTEN = "0A"


class Traffic(NamedTuple):
    """Bytes so far, with headers."""

    sent: int
    received: int


class Device(NamedTuple):
    name: str
    address: str
    gateway: str
    port: str
    """The router's end of the cable."""
    rank: int
    """Routing prefers the lowest. It also numbers the table for this source address."""


class Host:
    """Traffic leaves by the device that a socket is bound to, or whose address it has."""

    def __init__(
        self,
        namespace: Namespace,
        router: Namespace,
        number: int,
        devices: Sequence[str],
        lock_cubic: bool,
    ) -> None:
        self.namespace = namespace
        self.number = number
        self.subnet = f"10.0.{number}.0/24"
        self.devices = {
            name: Device(
                name,
                address=f"10.0.{number}.{4 * index + 2}",
                gateway=f"10.0.{number}.{4 * index + 1}",
                port=f"port{number}-{index}",
                rank=index + 1,
            )
            for index, name in enumerate(devices)
        }
        preferred = self.devices[devices[0]]
        self.address, self.port = preferred.address, preferred.port
        self._router = router
        self._states: dict[str, DeviceState] = dict.fromkeys(devices, "removed")
        self._changing = asyncio.Lock()
        # Cubic whatever this machine's default, so that machines agree on how TCP meets a change.
        self._congestion = "congctl lock cubic" if lock_cubic else "congctl cubic"

    async def plug_in(self) -> None:
        rules = [f"rule add from {d.address} lookup {d.rank}" for d in self.devices.values()]
        await self.namespace.batch("ip", ["link set lo up", *(rules if len(rules) > 1 else [])])
        for name in self.devices:
            await self.set_state(name, "up")

    async def set_state(self, name: str, state: DeviceState) -> None:
        """A device that comes back has its old address and, if it was removed, a new index."""
        device = self.devices[name]
        async with self._changing:
            if (before := self._states[name]) == state:
                return
            commands = []
            if before == "removed":
                cable = f"type veth peer name {name} netns {self.namespace.pid}"
                port = [*_configure(device.port, device.gateway), f"link set {device.port} up"]
                await self._router.batch("ip", [f"link add {device.port} {cable}", *port])
                commands += _configure(name, device.address)
            route = f"route add {NETWORK} via {device.gateway} dev {name} {self._congestion}"
            commands += {
                "removed": [f"link delete dev {name}"],
                "disabled": [f"link set dev {name} down"],
                "up": [
                    f"link set dev {name} up",
                    f"{route} metric {device.rank}",
                    f"{route} table {device.rank}",
                ],
            }[state]
            await self.namespace.batch("ip", commands)
            self._states[name] = state

    async def start(self, *command: object, **options: Any) -> asyncio.subprocess.Process:
        """The caller ends the program. Its input, its output and its errors are pipes."""
        return await self.namespace.start(*map(str, command), stdout=subprocess.PIPE, **options)

    async def run(self, *command: object) -> str:
        """Returns what the program prints, and raises if it fails."""
        process = await self.start(*command)
        try:
            out, err = await output_of(process)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise KernelBedError(f"{command[0]} failed: {(err or out).decode().strip()}")
        return out.decode()

    def listens_on(self, port: int) -> bool:
        tables = Path(f"/proc/{self.namespace.pid}/net").glob("tcp*")
        rows = (line.split() for table in tables for line in table.read_text().splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == _LISTEN for row in rows)

    def traffic(self, device: str | None = None) -> Traffic:
        """Of one device or of all. A device that is removed takes its counts with it."""
        lines = Path(f"/proc/{self.namespace.pid}/net/dev").read_text().splitlines()
        table = {name.strip(): rest.split() for name, _, rest in (x.partition(":") for x in lines)}
        rows = [table[name] for name in ([device] if device else self.devices) if name in table]
        return Traffic(sum(int(row[8]) for row in rows), sum(int(row[0]) for row in rows))


async def output_of(process: asyncio.subprocess.Process) -> tuple[bytes, bytes]:
    """Gives the program no input. On uvloop, even writing none fails once the program has ended."""
    process.stdin.close()
    return await process.communicate()


def _configure(device: str, address: str) -> list[str]:
    """With no IPv6 address, whose chatter would count as the worker's."""
    return [f"address add {address}/30 dev {device}", f"link set dev {device} addrgenmode none"]

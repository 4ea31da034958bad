"""What other programs get from "a" to "b". Each has a copy of the network to itself."""

import asyncio
import json
import shlex
import sys
import time
from contextlib import asynccontextmanager
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.paths import meter
from benchmarks.paths.network import Network, bare_links
from benchmarks.ssh import ssh
from tests.testbed.cluster import PATIENCE, within
from tests.testbed.hosts import Host, output_of
from tests.testbed.kernel import KernelLinks
from tests.testbed.stream import Arrivals

_METER = sys.executable, "-IS", meter.__file__
_IPERF_PORT = 5201
_HANDSHAKES = 10_000


async def by_iperf(
    folder: Path, network: Network, seconds: int, congestion: str = "cubic", flows: int = 1
) -> Arrivals:
    """Cubic is left to the route, since a route that locks it lets no program ask for it."""
    flags = () if congestion == "cubic" else ("--congestion", congestion)
    async with bare_links(folder, network) as links:
        return await iperf(links, seconds, "--parallel", flows, *flags)


async def iperf(links: KernelLinks, seconds: int, *flags: object) -> Arrivals:
    """The arrivals are the server's, in seconds since the test began."""
    a, b = links.hosts["a"], links.hosts["b"]
    async with _server(b, _IPERF_PORT, "iperf3", "-s1J", "--interval", 0.1) as server:
        async with asyncio.timeout(seconds + PATIENCE):
            _, (report, _) = await asyncio.gather(
                a.run("iperf3", "--client", b.address, "--time", seconds, *flags),
                output_of(server),
            )
    sums = [interval["sum"] for interval in json.loads(report)["intervals"]]
    totals = accumulate(each["bytes"] for each in sums)
    return Arrivals([(each["end"], total) for each, total in zip(sums, totals, strict=True)])


async def by_ssh(folder: Path, network: Network, seconds: int) -> Arrivals:
    with TemporaryDirectory(dir=folder) as own:
        async with bare_links(folder, network) as links, ssh(links, Path(own), "a", "b") as remote:
            sender = shlex.join([*_METER, "send", str(seconds)])
            receiver = shlex.join([*remote, shlex.join([*_METER, "receive"])])
            began_at = time.time()
            shell = await links.hosts["a"].start("sh", "-c", f"{sender} | {receiver}")
            return await _verified(links, seconds, began_at, shell)


async def by_mptcp(folder: Path, network: Network, seconds: int) -> Arrivals:
    """The kernel's own, with its default scheduler and a subflow on each uplink."""
    async with bare_links(folder, network, begin=False) as links:
        a, b = links.hosts["a"], links.hosts["b"]
        limits = "mptcp limits set subflows 8"
        endpoints = (
            f"mptcp endpoint add {device.address} dev {device.name} subflow"
            for device in a.devices.values()
        )
        await a.namespace.batch("ip", [limits, *endpoints])
        await b.namespace.batch("ip", [limits])
        async with _server(b, meter.PORT, *_METER, "receive", b.address) as receiver:
            began_at = time.time()
            links.begin()
            sender = await a.start(*_METER, "send", seconds, b.address)
            arrivals = await _verified(links, seconds, began_at, sender, receiver)
        used = [device for device in a.devices if a.traffic(device).sent > _HANDSHAKES]
        assert len(used) > 1, f"Multipath TCP used only {used}"
        return arrivals


async def _verified(
    links: KernelLinks, seconds: int, began_at: float, *ends: asyncio.subprocess.Process
) -> Arrivals:
    reading = asyncio.gather(*map(output_of, ends))
    await asyncio.wait([reading], timeout=seconds)
    links.lift_limits()
    printed = b"".join(errors for _, errors in await asyncio.wait_for(reading, 2 * PATIENCE))
    assert not any(end.returncode for end in ends), printed[-2000:]
    sent, received = sorted(map(json.loads, printed.splitlines()), key=len)
    assert sent["checksum"] == received["checksum"]
    return Arrivals(received["totals"]).since(began_at)


@asynccontextmanager
async def _server(host: Host, port: int, *command: object):
    server = await host.start(*command)
    try:
        assert await within(PATIENCE, lambda: host.listens_on(port)), f"{command} did not start"
        yield server
    finally:
        if server.returncode is None:
            server.kill()
            await server.wait()

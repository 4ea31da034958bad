"""The rootless emulator, with plain sockets in place of workers."""

import asyncio
import time

import pytest

from streamgrid.emulation.proxy import ProxyNetwork
from streamgrid.emulation.scenario import Scenario
from streamgrid.protocol.preamble import DAEMON, Preamble, tag

SIZE = 100_000


async def seconds_to_cross(scenario, *links):
    """Sends over all `links` at once. Returns the seconds until everything has arrived."""
    arrived = asyncio.Queue()

    async def receive(reader, writer):
        await arrived.put(len(await reader.read()))
        writer.close()

    async with await asyncio.start_server(receive, "127.0.0.1", 0) as server:
        address = "{}:{}".format(*server.sockets[0].getsockname())
        network = ProxyNetwork(scenario.conditions, "abc", lambda _: address, scenario.uplink)
        began = time.monotonic()
        try:
            for source, target in links:
                _, writer = await asyncio.open_connection(*network.address)
                writer.write(Preamble(tag(source), tag(target), DAEMON).pack().ljust(SIZE))
                writer.close()
            for _ in links:
                assert await arrived.get() == SIZE
            return time.monotonic() - began
        finally:
            await network.close()


@pytest.mark.parametrize(("direction", "links"), [("out", ["ab", "ac"]), ("in", ["ba", "ca"])])
async def test_a_workers_links_share_its_uplink(write, direction, links):
    rule = {"worker": "a", "direction": direction, "rate": 4 * SIZE}
    assert await seconds_to_cross(Scenario(write("net.yaml", {"uplinks": [rule]})), *links) > 0.45

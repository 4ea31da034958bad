"""`why` tells apart what holds a stream's paths back, on real TCP."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest

from tests.testbed.cluster import PATIENCE, RELAY, scenario_of
from tests.testbed.kernel import KernelBed, why_no_delay_line
from tests.testbed.stream import NOISE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(why_no_delay_line()), reason=str(why_no_delay_line())),
]

LINK = {"rate": "3MB/s", "delay": "20ms"}


@asynccontextmanager
async def streaming(folder, via, **network):
    workers = {"a": {}, "b": {}, "r1": RELAY}
    async with KernelBed(folder, workers, scenario_of(folder, **network)) as bed:
        source = NOISE | {"with": {"until": "never"}, "worker": "a"}
        edge = {"from": "source", "via": via} if via else "source"
        sink = {"uses": "checksum", "inputs": [edge], "worker": "b"}
        await bed.submit({"source": source, "sink": sink})
        yield bed


async def until_blamed(bed, cause):
    """Returns what `why` says, once it has given this cause and no other for a second."""
    agreed, deadline = 0, asyncio.get_running_loop().time() + PATIENCE
    while agreed < 5:
        text = "\n".join((await bed.client.why("job")).lines)
        causes = re.findall(r"^cause: ([^.]+)", text, re.MULTILINE)
        agreed = agreed + 1 if causes == [cause] else 0
        assert asyncio.get_running_loop().time() < deadline, text
        await asyncio.sleep(0.2)
    return text


async def test_loss_on_a_locked_route_comes_with_a_command_that_unlocks_it(tmp_path):
    links = [LINK | {"loss": "1%"}]
    async with streaming(tmp_path, None, links=links, lock_cubic=True) as bed:
        *_, obstacle, command = (await until_blamed(bed, "packet loss")).splitlines()
        assert obstacle.startswith("kernel: a has a route that locks out BBR")

        host = bed.links.hosts["a"]
        assert "congctl lock" in await host.run("ip", "route")
        await host.run("sh", "-c", command.replace("sudo ", ""))
        routes = await host.run("ip", "route", "show", "table", "all")
        assert "congctl cubic" in routes
        assert "congctl lock" not in routes


async def test_a_shared_uplink(tmp_path):
    uplinks = [{"worker": "a", "rate": "2MB/s"}]
    async with streaming(tmp_path, RELAY, links=[LINK], uplinks=uplinks) as bed:
        text = await until_blamed(bed, "a shared uplink")
    assert "more paths: would help only on another line" in text
    assert "kernel:" not in text


async def test_a_slow_relay(tmp_path):
    links = [LINK, {"between": ["r1", "b"], "rate": "40KB/s"}]
    async with streaming(tmp_path, RELAY, links=links) as bed:
        text = await until_blamed(bed, "a slow relay")
    assert "more paths: would help only through a faster relay labelled role=relay" in text

"""What the kernel bed plays beyond a rate. Each check is a bound that a busy machine keeps to."""

import asyncio
import json
import math
import sys
from contextlib import asynccontextmanager

import pytest

from tests.testbed.cluster import scenario_of
from tests.testbed.hosts import output_of
from tests.testbed.kernel import KernelLinks, why_no_delay_line
from tests.testbed.namespaces import KernelBedError

pytestmark = pytest.mark.skipif(bool(why_no_delay_line()), reason=str(why_no_delay_line()))

_SERVE = """
import hashlib, socket, threading
def answer(peer):
    peer.sendall(hashlib.file_digest(peer.makefile("rb"), "sha256").digest())
server = socket.create_server(("", 9000))
print(flush=True)
while True:
    threading.Thread(target=answer, args=[server.accept()[0]]).start()
"""
_SEND = """
import hashlib, json, os, socket, struct, sys, time
address, size, device, source = sys.argv[1:]
data, peer, began = os.urandom(int(size)), socket.socket(), time.monotonic()
peer.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
peer.settimeout(20)
peer.bind((source, 0))
peer.connect((address, 9000))
round_trip = time.monotonic() - began
try:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
except PermissionError:
    pass
peer.sendall(data)
peer.shutdown(socket.SHUT_WR)
assert peer.recv(32) == hashlib.sha256(data).digest()
[resent] = struct.unpack_from("I", peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104), 100)
congestion = peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).strip(b"\\0").decode()
print(json.dumps(dict(
    round_trip=round_trip, resent=resent, congestion=congestion, began=began, ended=time.monotonic()
)))
"""


@asynccontextmanager
async def network(folder, **keys):
    """Hosts "a" and "b". The router and "b" answer what they are sent with its hash."""
    scenario = scenario_of(folder, **keys)
    links, servers = KernelLinks(scenario.conditions, scenario), []
    try:
        await links.lay(["a", "b"])
        for namespace in links.router, links.hosts["b"].namespace:
            command = sys.executable, "-Sc", _SERVE
            servers.append(await namespace.start(*command, stdout=asyncio.subprocess.PIPE))
            await servers[-1].stdout.readline()
        yield links
    finally:
        for server in servers:
            server.kill()
            await output_of(server)
        await links.close()


async def send(links, size=0, to=None, device="", source=""):
    arguments = to or links.hosts["b"].address, size, device, source
    return json.loads(await links.hosts["a"].run(sys.executable, "-Sc", _SEND, *arguments))


async def test_tcp_crosses_a_link_that_delays_and_loses_packets(tmp_path):
    rule = {"rate": "50Mbit/s", "delay": "2ms", "jitter": "1ms", "loss": "2%"}
    async with network(tmp_path, links=[rule], lock_cubic=True) as links:
        sent = await send(links, 10**6)
    assert sent["round_trip"] > 0.004
    assert sent["resent"]
    assert sent["congestion"] == "cubic"


async def test_a_link_gains_a_delay_while_the_bed_runs(tmp_path):
    async with network(tmp_path) as links:
        links.set("a", "b", math.inf, 0.1)
        async with asyncio.timeout(10):
            while (sent := await send(links))["round_trip"] < 0.2:
                pass
    assert sent["congestion"] == "reno"


async def test_control_traffic_shares_an_uplink_with_the_links(tmp_path):
    async with network(tmp_path, uplinks=[{"worker": "a", "rate": "1MB/s"}]) as links:
        both = await asyncio.gather(send(links, 300_000), send(links, 300_000, to="10.0.0.1"))
    assert max(each["ended"] for each in both) - min(each["began"] for each in both) > 0.6


async def test_each_device_has_its_own_conditions_and_can_go_and_come_back(tmp_path):
    rules = [{"worker": "a", "device": "fibre"}, {"worker": "a", "device": "lte", "delay": "20ms"}]
    async with network(tmp_path, uplinks=rules) as links:
        host = links.hosts["a"]
        await send(links)
        assert host.traffic("lte").sent == 0
        assert (await send(links, source=host.devices["lte"].address))["round_trip"] > 0.04
        assert (await send(links, to="10.0.0.1", device="lte"))["round_trip"] > 0.04
        for state in "disabled", "removed":
            await links.set_state("a", "lte", state)
            with pytest.raises(KernelBedError, match=r"unreachable|No such device"):
                await send(links, device="lte")
            await links.set_state("a", "lte", "up")
            assert (await send(links, device="lte"))["round_trip"] > 0.04

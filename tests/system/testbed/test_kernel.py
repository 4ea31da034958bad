"""The test bed whose links are the kernel's."""

import asyncio
import os
import socket
import sys
import time

import psutil
import pytest

from streamgrid.emulation.scenario import Conditions, Scenario
from tests.testbed.cluster import RELAY, Bed, copy_through_relay
from tests.testbed.files import random_file, same_content
from tests.testbed.kernel import KernelBed, why_unavailable
from tests.testbed.namespaces import finish, tool

WORKERS = {"a": {}, "b": {}, "r1": RELAY}

needs_kernel = pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable()))


def scenario(folder, *rules):
    (path := folder / "network.yaml").write_text(f"links: [{', '.join(rules)}]")
    return Scenario(path)


@pytest.mark.parametrize("kind", [Bed, pytest.param(KernelBed, marks=needs_kernel)])
@pytest.mark.slow
async def test_a_scenario_plays_from_submission(kind, tmp_path, out):
    source = random_file(tmp_path / "source", 4 * 10**6)
    network = scenario(tmp_path, "{rate: 2MB/s}", "{from: r1, to: b, for: 2s, down: true}")
    async with kind(tmp_path, WORKERS, network) as bed:
        job = await bed.submit(copy_through_relay(source, out / "copy"), scheduler="static")
        status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error
    assert await same_content(source, out / "copy")
    assert status.elapsed > 3.9, "two seconds of outage, then two of copying"


@needs_kernel
@pytest.mark.slow
async def test_a_black_hole_stops_data_but_not_control(tmp_path, source, out):
    interfaces = socket.if_nameindex()
    async with KernelBed(tmp_path, WORKERS, Conditions(500_000)) as bed:
        assert socket.if_nameindex() == interfaces
        began = time.monotonic()
        job = await bed.submit(copy_through_relay(source, out / "copy"), scheduler="static")
        await bed.until(job, lambda status: status.tasks["write"].bytes_in)
        assert bed.traffic("b").received < 550_000 * (time.monotonic() - began) + 100_000

        bed.links.set("r1", "b", 0)
        before, at = bed.traffic("b").received, (await bed.client.status(job)).elapsed
        status = await bed.until(job, lambda status: status.elapsed > at + 1.5)
        assert bed.traffic("b").received - before < 250_000
        assert all(worker.state == "up" for worker in await bed.client.workers())

        bed.workers["r1"].pin(core := {min(os.sched_getaffinity(0))})
        assert [set(runner.cpu_affinity()) for runner in bed.workers["r1"].runners()] == [core]

        bed.links.set("a", "r1", 50e6)
        bed.links.set("r1", "b", 50e6)
        status = await bed.client.wait(job)
        assert bed.traffic("a").sent > source.stat().st_size
    assert status.state == "succeeded", status.error
    assert await same_content(source, out / "copy")


_ABANDON_A_BED = """
import asyncio, pathlib, sys
from tests.testbed.kernel import KernelBed

async def main():
    async with KernelBed(pathlib.Path(sys.argv[1]), {"a": {}}):
        print("up", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


@needs_kernel
async def test_a_killed_benchmark_leaves_nothing_running(tmp_path, pytestconfig, eventually):
    command = sys.executable, "-c", _ABANDON_A_BED, tmp_path
    owner = await asyncio.create_subprocess_exec(
        *command, stdout=asyncio.subprocess.PIPE, cwd=pytestconfig.rootpath
    )
    try:
        assert await owner.stdout.readline() == b"up\n"
        children = psutil.Process(owner.pid).children(recursive=True)
    finally:
        owner.kill()
        await owner.wait()
    await eventually(lambda: all(map(is_dead, children)))
    await owner.stdout.read()  # which closes the pipe that they shared


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@needs_kernel
@pytest.mark.skipif(not tool("nft"), reason="nft not found; firewalls need nftables")
@pytest.mark.slow
async def test_a_pipe_joins_two_sites_that_drop_every_inbound_connection(tmp_path, source, out):
    firewall = """table inet firewall { chain input {
        type filter hook input priority 0; policy drop; ct state established accept; }; }"""
    async with KernelBed(tmp_path, WORKERS, shut_in=["a", "b"]) as bed:
        for site in "ab":
            await finish(await bed.links.hosts[site].namespace.start(tool("nft"), firewall))
        pipe = await bed.start_pipe("--source-command", f"cat {source}", "--output", out / "copy")
        assert await pipe.exited() == 0, pipe.err
        assert bed.traffic("r1").received > source.stat().st_size
    assert await same_content(source, out / "copy")

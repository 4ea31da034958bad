"""Workers with no flags that are behind NAT, or get a new address, on the kernel bed."""

import time

import pytest

from streamgrid.transport.net.addresses import Address
from tests.testbed.cluster import RELAY, assert_intact, relays_used, scrambled_stream
from tests.testbed.hosts import NETWORK
from tests.testbed.kernel import KernelBed, why_unavailable
from tests.testbed.namespaces import KernelBedError, finish, tool

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(why_unavailable()), reason=str(why_unavailable())),
]

NAT = """table ip nat{number} {{
    chain inbound {{ type filter hook forward priority 0; ip daddr {subnet} ct state new drop; }}
    chain outbound {{ type nat hook postrouting priority 100; ip saddr {subnet} masquerade; }}
}}
"""


async def put_behind_nat(bed, *names):
    if not (nft := tool("nft")):
        pytest.skip("nft not found; NAT needs nftables")
    hosts = (bed.links.hosts[name] for name in names)
    rules = "".join(NAT.format(number=host.number, subnet=host.subnet) for host in hosts)
    try:
        await finish(await bed.links.router.start(nft, "-f", "-"), rules.encode())
    except KernelBedError as error:
        pytest.skip(f"this kernel cannot do NAT: {error}")


async def readdress(bed, name):
    """As a new DHCP lease does. Returns the address."""
    host = bed.links.hosts[name]
    [device], new = host.devices.values(), f"10.0.{host.number}.200"
    await bed.links.router.batch("ip", [f"route add {new} dev {device.port}"])
    commands = [
        f"address flush dev {device.name}",
        f"address add {new} peer {device.gateway} dev {device.name}",
        f"route add {NETWORK} via {device.gateway}",
    ]
    await host.namespace.batch("ip", commands)
    return new


def paced_stream(folder):
    tasks = scrambled_stream(folder / "stop")
    tasks["source"]["with"] |= {"block": 2**14, "rate": "1MB/s"}
    return tasks


async def until_it_flows(bed, job):
    """More arrives than can have been on its way."""
    before = (await bed.client.status(job)).tasks["sink"].bytes_in
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in > before + 500_000)


async def finish_unharmed(bed, job):
    (bed.folder / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert (status.restarts, status.aborted_migrations) == (0, [])
    return status


async def test_a_stream_goes_on_as_each_worker_gets_a_new_address(tmp_path):
    async with KernelBed(tmp_path, {"a": {}, "b": {}, "r1": RELAY, "r2": RELAY}) as bed:
        job = await bed.submit(paced_stream(tmp_path), scheduler="static")
        await until_it_flows(bed, job)
        hosts = {}
        for name in bed.workers:
            began, hosts[name] = time.monotonic(), await readdress(bed, name)
            await bed.workers[name].logged("joined", times=2)
            await until_it_flows(bed, job)
            assert time.monotonic() - began < 8  # a silent connection is given up after 10 s
        workers = await bed.client.workers()
        assert {each.name: Address.parse(*each.addresses).host for each in workers} == hosts
        assert not (await finish_unharmed(bed, job)).migrations


async def test_a_worker_behind_nat_streams_hands_over_and_is_probed(tmp_path):
    is_open = {"port": "open"}
    async with KernelBed(
        tmp_path, {"a": {}, "b": is_open, "r1": RELAY | is_open, "r2": RELAY}
    ) as bed:
        await put_behind_nat(bed, "a", "r2")
        tasks = paced_stream(tmp_path)
        tasks["relay"]["labels"] = is_open
        job = await bed.submit(tasks, scheduler="static")
        await until_it_flows(bed, job)
        for task, worker in [("relay", "r1"), ("relay", "b")]:
            await bed.client.migrate(job, task, worker)
        for worker in ("r2", "r1", "r2"):
            await bed.client.migrate(job, "scramble", worker)
        status = await finish_unharmed(bed, job)
        assert (relays_used(status), status.warnings) == (set(), [])
        probed = [link for link in await bed.client.links() if link.source == "a"]
        assert [(link.error, bool(link.probe_bytes)) for link in probed] == [(None, True)] * 2


async def test_two_sites_behind_nat_meet_at_a_relay(tmp_path):
    async with KernelBed(tmp_path, {"a": {}, "b": {}, "r1": RELAY}) as bed:
        await put_behind_nat(bed, "a", "b")
        tasks = paced_stream(tmp_path)
        for name in ("relay", "scramble"):
            tasks[name] |= {"worker": "a", "labels": {}}
        job = await bed.submit(tasks)
        await until_it_flows(bed, job)
        assert relays_used(await finish_unharmed(bed, job)) == {"r1"}


async def test_a_task_moves_between_two_sites_behind_nat(tmp_path):
    async with KernelBed(tmp_path, {"a": {}, "b": {}, "r1": RELAY, "r2": RELAY}) as bed:
        await put_behind_nat(bed, "r1", "r2")
        tasks = paced_stream(tmp_path)
        tasks["relay"] |= {"worker": "a", "labels": {}}
        job = await bed.submit(tasks, scheduler="static")
        await until_it_flows(bed, job)
        for worker in ("r2", "r1", "r2"):
            await bed.client.migrate(job, "scramble", worker)
        (tmp_path / "stop").touch()
        assert_intact(status := await bed.client.wait(job))
        [first] = status.aborted_migrations
        assert (status.restarts, first.error.endswith("through relays")) == (0, True)

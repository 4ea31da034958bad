"""Workers with several devices, on the kernel bed, routed as the manual says."""

import asyncio
import re
import signal
import sys
from contextlib import asynccontextmanager

import pytest

from streamgrid.transport.net.addresses import Address
from tests.testbed.cluster import (
    PATIENCE,
    RELAY,
    STREAMGRID,
    assert_intact,
    scenario_of,
    scrambled_stream,
    within,
)
from tests.testbed.hosts import NETWORK
from tests.testbed.kernel import COORDINATOR, KernelBed, why_no_delay_line
from tests.testbed.namespaces import KernelBedError, tool

pytestmark = pytest.mark.skipif(bool(why_no_delay_line()), reason=str(why_no_delay_line()))

BACKUP = {"device": "lte", "backup": True}
FAULT = "uplink cannot reach the coordinator"
RATE = 2e6
QUICK = {"heartbeat": 0.5, "worker_timeout": 3}
SCRAPE = """
from http.client import HTTPConnection
(metrics := HTTPConnection("127.0.0.1:7431")).request("GET", "/metrics")
print(metrics.getresponse().read().decode())
"""


@asynccontextmanager
async def site(folder, uplinks, name="a", **settings):
    """Worker `name` has a route by each device, and no rules. The other worker is ordinary."""
    rules = [{"worker": name, "device": each, "rate": RATE} for each in ("fibre", "dish", "lte")]
    config = folder / "site.yaml"
    bed = KernelBed(
        folder,
        {"a": {}, "b": {}},
        scenario_of(folder, uplinks=rules),
        flags={name: [f"--config={config}"]},
        **settings,
    )
    bed.write(config.name, {"uplinks": uplinks})
    async with bed:
        host = bed.links.hosts[name]
        await host.namespace.batch("ip", [f"rule del lookup {n}" for n in (1, 2, 3)])
        await set_rp_filter(host, 2)
        yield bed


async def set_rp_filter(host, mode):
    await host.run("sh", "-c", f"echo {mode} | tee /proc/sys/net/ipv4/conf/*/rp_filter")


async def silence(bed, name, device):
    """Drops whatever leaves by the device, whichever address it has."""
    await bed.links.hosts[name].namespace.batch(
        "tc", [f"qdisc add dev {device} root pfifo limit 0"]
    )


async def until_shown(bed, condition, name="a"):
    """Returns the worker, once `condition` holds of its uplinks by device."""
    async with asyncio.timeout(PATIENCE):
        while True:
            [worker] = (each for each in await bed.client.workers() if each.name == name)
            if worker.uplinks and condition({each.device: each for each in worker.uplinks}):
                return worker
            await asyncio.sleep(0.05)


def departures(bed):
    return [
        e for e in bed.coordinator.events if e["event"] in ("worker lost", "worker disconnected")
    ]


async def test_control_fails_over_and_returns_unnoticed(tmp_path):
    async with site(tmp_path, [BACKUP, "fibre", "dsh"], **QUICK) as bed:
        devices = bed.links.hosts["a"].devices
        fibre, lte = devices["fibre"].address, devices["lte"].address

        def hosts(worker):
            return [address.partition(":")[0] for address in worker.addresses]

        worker = await until_shown(bed, lambda uplinks: uplinks["fibre"].control)
        assert hosts(worker) == [fibre, lte]
        assert worker.uplinks[2].error.endswith('dish, fibre, lo, lte; did you mean "dish"?')

        bed.links.set_uplink("a", "fibre", 0)
        await until_shown(bed, lambda uplinks: uplinks["lte"].control)
        bed.links.set_uplink("a", "fibre", RATE)
        await until_shown(bed, lambda uplinks: uplinks["fibre"].control)

        await bed.links.set_state("a", "fibre", "removed")
        await until_shown(bed, lambda uplinks: uplinks["fibre"].state == "missing")
        assert hosts(await until_shown(bed, lambda uplinks: uplinks["lte"].control)) == [lte]
        assert not departures(bed)


def stream(folder, state):
    """Flows from "a" to "b", with `state` in a task on "a"."""
    tasks = scrambled_stream(folder / "stop")
    tasks["relay"] = {"uses": "workloads:hoard", "with": {"size": state}, "inputs": ["source"]}
    for name in ("relay", "scramble"):
        tasks[name] |= {"worker": "a", "labels": {}}
    return tasks


async def until_carried(bed, name, device, size):
    before = sum(bed.traffic(name, device))
    assert await within(PATIENCE, lambda: sum(bed.traffic(name, device)) > before + size)


async def finish(bed, job):
    (bed.folder / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert not status.restarts


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.slow
async def test_a_stream_outlives_a_spent_uplink_and_a_dead_one(tmp_path, name):
    dish = {"device": "dish", "monthly_budget": "3MB", "max_rate": "1MB/s"}
    async with site(tmp_path, ["fibre", dish, BACKUP], name, **QUICK) as bed:
        job = await bed.submit(stream(tmp_path, 0), scheduler="static")
        await until_shown(bed, lambda uplinks: uplinks["dish"].state == "spent", name)
        await until_carried(bed, name, "fibre", RATE)
        spent = sum(bed.traffic(name, "dish"))
        assert 3e6 < spent < 5e6
        assert sum(bed.traffic(name, "lte")) < 2e5

        await silence(bed, name, "fibre")
        await until_shown(bed, lambda uplinks: uplinks["lte"].control, name)
        await until_carried(bed, name, "lte", RATE)
        await finish(bed, job)
        assert sum(bed.traffic(name, "dish")) - spent < 1e4
        assert not departures(bed)

        await bed.workers[name].stop()
        await (await bed.start_worker(name)).logged("uplink spent", device="dish")


@pytest.mark.slow
async def test_a_worker_answers_by_the_device_that_it_is_dialled_on(tmp_path):
    async with site(tmp_path, ["fibre", "lte"], "b") as bed:
        host = bed.links.hosts["b"]
        await bed.links.set_state("b", "lte", "removed")
        await until_shown(bed, lambda uplinks: uplinks["lte"].state == "missing", "b")
        await bed.links.set_state("b", "lte", "up")
        worker = await until_shown(bed, lambda uplinks: uplinks["lte"].state == "up", "b")
        await set_rp_filter(host, 2)
        await silence(bed, "b", "fibre")
        for caller in (bed.links.hosts["a"], host):
            address = Address.parse(worker.addresses[1])
            dial = f"import socket; socket.create_connection({tuple(address)}, {PATIENCE / 3})"
            await caller.run(sys.executable, "-c", dial)


async def submit_large_state(bed, folder):
    """The whole job is on "a", so only its checkpoints cross the uplinks."""
    tasks = stream(folder, "12MB")
    tasks["sink"]["worker"] = "a"
    return await bed.submit(tasks, scheduler="static")


@pytest.mark.slow
async def test_a_large_state_goes_by_all_uplinks_and_outlives_one(tmp_path):
    async with site(tmp_path, ["fibre", "dish", BACKUP]) as bed:
        job = await submit_large_state(bed, tmp_path)
        await asyncio.gather(*(until_carried(bed, "a", each, RATE) for each in ("fibre", "dish")))
        await silence(bed, "a", "fibre")
        await bed.until(job, lambda status: status.checkpoint)
        worker = await until_shown(bed, lambda uplinks: uplinks["dish"].traffic.sent > 6e6)
        assert worker.traffic.sent < 1e6 > worker.uplinks[2].traffic.sent
        await finish(bed, job)
        assert not departures(bed)


@pytest.mark.slow
@pytest.mark.parametrize("shut_in", ["", "a", "b"])
async def test_a_probe_measures_the_free_uplinks_together(tmp_path, shut_in):
    """If "b" does not listen, it dials each of the addresses of "a".

    The uplink that falls silent carries control too, so it takes a request or a result with it.
    """
    async with site(tmp_path, ["fibre", "dish", BACKUP], shut_in=[shut_in]) as bed:
        links = await bed.client.links(measure=True)
        assert [(link.bandwidth > 0, link.error) for link in links] == [(True, None)] * 2
        for device in ("fibre", "dish"):
            assert min(bed.traffic("a", device)) > 1e5
        assert sum(bed.traffic("a", "lte")) < 1e5

        worker = await until_shown(bed, lambda uplinks: any(u.control for u in uplinks.values()))
        await silence(bed, "a", next(each.device for each in worker.uplinks if each.control))
        links = await bed.client.links(measure=True)
        assert [(link.bandwidth > 0, link.error) for link in links] == [(True, None)] * 2


@pytest.mark.slow
async def test_a_large_state_outlives_the_coordinator_and_comes_back_by_all_uplinks(tmp_path):
    async with site(tmp_path, ["fibre", "dish", BACKUP]) as bed:
        job = await submit_large_state(bed, tmp_path)
        await until_carried(bed, "a", "fibre", RATE)
        await bed.coordinator.stop(signal.SIGKILL)
        assert any(bed.state_dir.rglob("*.state")), "an upload was under way"
        await bed.start_coordinator()
        await bed.until(job, lambda status: status.checkpoint)

        for runner in bed.workers["a"].runners():
            runner.kill()
        await bed.until(job, lambda status: status.recoveries)
        (tmp_path / "stop").touch()
        assert_intact(status := await bed.client.wait(job))
        fibre, dish, lte = (bed.traffic("a", each).received for each in ("fibre", "dish", "lte"))
    assert [bool(each.checkpoint) for each in status.recoveries] == [True]
    assert min(fibre, dish) > 4e6 > 2e5 > lte


@pytest.mark.slow
async def test_two_sites_that_only_dial_out_meet_by_every_uplink(tmp_path, cli):
    rules = [{"worker": ["a", "b"], "device": ["fibre", "dish"], "rate": RATE}]
    flags = ["--uplink=fibre", "--uplink=dish", "--metrics=127.0.0.1:7431"]
    async with KernelBed(
        tmp_path,
        {"a": {}, "b": {}, "r1": RELAY},
        scenario_of(tmp_path, uplinks=rules),
        shut_in=["a", "b"],
        flags={"a": flags, "b": flags},
    ) as bed:
        job = await bed.submit(stream(tmp_path, 0), scheduler="static")
        for name in "ab":
            for device in ("fibre", "dish"):
                await until_carried(bed, name, device, RATE)

        top = (await cli("top", env=bed.env)).out
        assert len(re.findall(r"^  (fibre|dish) +up ", top, re.MULTILINE)) == 4
        assert set(re.findall(r"via r1 on (\w+) .*\(\d+%\)", top)) == {"fibre", "dish"}
        page = await bed.links.hosts["a"].run(sys.executable, "-c", SCRAPE)
        sent = re.findall(r'uplink_traffic_bytes_total.*direction="sent".* (.+)', page)
        assert [float(each) > RATE / 4 for each in sent] == [True, True]

        await silence(bed, "a", "fibre")
        await silence(bed, "b", "dish")
        await until_carried(bed, "b", "fibre", 2 * RATE)
        await finish(bed, job)
        assert not departures(bed)


@pytest.mark.slow
async def test_an_uplink_that_could_not_work_says_why_before_it_is_needed(tmp_path):
    async with site(tmp_path, ["fibre", BACKUP]) as bed:
        host = bed.links.hosts["a"]
        await set_rp_filter(host, 1)
        worker = await until_shown(bed, lambda uplinks: uplinks["lte"].error)
        assert [each.error for each in worker.uplinks] == [
            None,
            "strict rp_filter drops the replies that come by lte; "
            "run `sysctl -w net/ipv4/conf/lte/rp_filter=2`",
        ]
        await host.run(tool("ip"), "route", "del", NETWORK, "dev", "lte")
        await until_shown(
            bed, lambda uplinks: uplinks["lte"].error == "lte has no route to 10.0.0.1"
        )
        await bed.workers["a"].logged(FAULT, cause="lte has no route to 10.0.0.1")


@pytest.mark.slow
async def test_a_dead_line_is_noted_until_it_works_again(tmp_path):
    async with site(tmp_path, ["fibre", "dish", BACKUP], **QUICK) as bed:
        worker = await until_shown(bed, lambda uplinks: any(u.control for u in uplinks.values()))
        [dead] = (each.device for each in worker.uplinks if each.control)
        bed.links.set_uplink("a", dead, 0)
        worker = await until_shown(bed, lambda uplinks: uplinks[dead].error)
        [noted] = (each for each in worker.uplinks if each.error)
        assert noted.state == "up"
        assert noted.error.startswith(f"no answer from the coordinator by {dead} since 20")

        bed.links.set_uplink("a", dead, RATE)
        await until_shown(bed, lambda uplinks: not uplinks[dead].error)
        await bed.workers["a"].logged("uplink up", 2, device=dead)
        assert [e["cause"] for e in bed.workers["a"].events if e["event"] == FAULT] == [noted.error]
        assert sum(bed.traffic("a", "lte")) < 2e4
        assert {e["level"] for e in bed.coordinator.events} == {"info"}


def command(bed, *arguments):
    """For a host of the bed."""
    settings = f"STREAMGRID_COORDINATOR={COORDINATOR}", f"STREAMGRID_TOKEN={bed.token}"
    return "env", *settings, *STREAMGRID, *arguments


@pytest.mark.slow
async def test_a_command_gets_through_by_another_device(tmp_path):
    async with site(tmp_path, ["dish"]) as bed:
        host = bed.links.hosts["a"]

        async def others(to):
            imports = "from streamgrid.transport.net.devices import others_to"
            printed = await host.run(sys.executable, "-c", f"{imports}; print(*others_to({to!r}))")
            return printed.split()

        coordinator = Address.parse(COORDINATOR).host
        unplugged = [each for each in host.devices if each != "dish"]
        assert await others(coordinator) == list(host.devices)[1:]
        assert await others("127.0.0.1") == await others(host.address) == []

        for device in unplugged:
            await bed.links.router.batch("ip", [f"link set {host.devices[device].port} down"])
        assert "dish" in await host.run(*command(bed, "workers"))
        assert await others(coordinator) == ["dish"]

        await bed.coordinator.stop()
        with pytest.raises(KernelBedError, match=f"at {COORDINATOR}: no route to host$"):
            await host.run(*command(bed, "workers"))


@pytest.mark.slow
async def test_a_pipe_ends_and_another_starts_while_the_preferred_line_is_silent(tmp_path):
    async with site(tmp_path, ["fibre", "dish"], **QUICK) as bed:
        host, begun, go = bed.links.hosts["a"], tmp_path / "begun", tmp_path / "go"

        def pipe(source, name):
            flags = f"--source-command={source}", f"--output={tmp_path / name}"
            return host.run(*command(bed, "pipe", "--from=a", "--to=b", *flags))

        async with asyncio.timeout(2 * PATIENCE), asyncio.TaskGroup() as pipes:
            slow = f"touch {begun}; until [ -e {go} ]; do sleep 0.1; done; echo first"
            pipes.create_task(pipe(slow, "first"))
            assert await within(PATIENCE, begun.exists)
            await silence(bed, "a", "fibre")
            go.touch()
            await pipe("echo second", "second")
    assert [(tmp_path / name).read_text() for name in ("first", "second")] == [
        "first\n",
        "second\n",
    ]

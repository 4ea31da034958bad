"""A sync that meets a kill, an outage, a full disk or its limits."""

import asyncio
import os
import time
from contextlib import suppress
from signal import SIGKILL

import pytest

from tests.testbed import faults
from tests.testbed.cluster import CRAWL, PATIENCE
from tests.testbed.faults import Victim
from tests.testbed.trees import contents, make, snapshot

pytestmark = pytest.mark.slow

SIZE = 6 * 10**6


@pytest.fixture
def large(tmp_path):
    return make(tmp_path / "large", {"file": os.urandom(SIZE)})


@pytest.fixture
def long(tmp_path, long_source):
    """Its sync is still far from its end when `SIZE` bytes have arrived."""
    return make(tmp_path / "long", {"file": long_source.read_bytes()})


def staged(folder):
    with suppress(FileNotFoundError):  # it has just been published
        return sum(each.stat().st_size for each in folder.glob(".streamgrid-*.part"))
    return 0


async def job_of(bed):
    [job] = await bed.client.jobs(limit=0)
    return job.id


async def test_a_destination_that_is_down_holds_up_only_the_removal(
    make_bed, folder, copy, second, eventually
):
    bed, before = await make_bed("a", "b", "r1"), contents(folder)
    await bed.workers["r1"].stop(SIGKILL)
    places = f"a:{folder}", f"b:{copy}", f"r1:{second}"
    syncing = asyncio.create_task(bed.client.sync(*places, remove_source=True))
    await eventually(copy.exists)
    [first] = [
        job.id
        for job in await bed.client.jobs()
        if (await bed.client.status(job.id)).tasks["write"].worker == "b"
    ]
    assert (await bed.client.wait(first)).state == "succeeded"
    assert contents(copy) == contents(folder) == before
    await bed.start_worker("r1")
    assert (await syncing).ok
    assert (contents(second), contents(folder)) == (before, {"in": {"empty": {}}})


async def test_killed_runners_go_on_from_within_the_file(make_bed, long, copy, eventually):
    bed = await make_bed("a", "b", rate=2 * CRAWL)
    syncing = asyncio.create_task(bed.client.sync(f"a:{long}", f"b:{copy}"))
    await eventually(lambda: staged(copy) > 0.6 * SIZE)
    faults.send(SIGKILL, bed.workers["b"].runners())
    bed.links.open_all()
    sizes = set()
    await eventually(lambda: sizes.add(staged(copy)) or syncing.done())
    [result] = (await syncing).destinations
    status = await bed.client.status(result.job)
    assert (result.ok, status.restarts, snapshot(copy)) == (True, 1, snapshot(long))
    assert min(sizes - {0}) > 0.55 * SIZE


async def test_a_killed_command_goes_on_from_within_the_file(make_bed, long, copy, eventually):
    bed = await make_bed("b")
    command = await bed.spawn(
        "sync", str(long), f"b:{copy}", "--max-rate=2MB/s", TMPDIR=str(bed.scratch)
    )
    await eventually(lambda: staged(copy) > 0.6 * SIZE)
    await command.stop(SIGKILL)
    [result] = (await bed.client.sync(long, f"b:{copy}")).destinations
    assert (result.ok, snapshot(copy)) == (True, snapshot(long))
    assert result.transferred < (long / "file").stat().st_size - 0.55 * SIZE


async def test_a_sync_keeps_its_limits_and_the_next_goes_on(make_bed, cli, large, copy):
    bed, began = await make_bed("a", "b"), time.monotonic()
    places = f"a:{large}", f"b:{copy}"
    done = await cli("sync", *places, "--max-rate=4Mbit/s", "--max-time=2.5s", env=bed.env)
    assert (done.code, (copy / "file").exists()) == (1, False)
    assert "the same command goes on from here" in done.err
    assert (kept := staged(copy)) < 0.5e6 * (time.monotonic() - began)
    [result] = (await bed.client.sync(*places)).destinations
    assert (result.ok, snapshot(copy)) == (True, snapshot(large))
    assert result.transferred < 1.02 * SIZE - kept


async def test_a_watch_that_has_lost_a_destination_is_not_ok_at_its_time_limit(
    make_bed, folder, copy, second, eventually
):
    bed = await make_bed("a", "b", "r1")
    places = f"a:{folder}", f"b:{copy}", f"r1:{second}"
    syncing = asyncio.create_task(bed.client.sync(*places, watch=True, settle=0.1, max_time=12))
    await eventually(lambda: second.exists() and second.stat().st_mtime == folder.stat().st_mtime)
    await bed.workers["r1"].stop(SIGKILL)
    assert [each.ok for each in (await syncing).destinations] == [True, False]
    assert snapshot(copy) == snapshot(folder)


async def test_files_arrive_while_the_coordinator_is_stopped(make_bed, large, copy, eventually):
    bed = await make_bed("a", "b", rate=SIZE / PATIENCE)
    syncing = asyncio.create_task(bed.client.sync(f"a:{large}", f"b:{copy}"))
    await eventually(lambda: staged(copy))
    async with faults.stopped(Victim(bed, None)):
        bed.links.open_all()
        await eventually((copy / "file").exists)
        assert not syncing.done()
    assert ((await syncing).ok, snapshot(copy)) == (True, snapshot(large))


async def test_a_full_disk_holds_the_sync_until_there_is_room(
    small_disk, make_bed, large, copy, eventually
):
    (filler := small_disk(copy)).write_bytes(bytes(14 * 10**6))
    bed, before = await make_bed("a", "b"), contents(large)
    syncing = asyncio.create_task(bed.client.sync(f"a:{large}", f"b:{copy}", remove_source=True))
    await eventually(lambda: staged(copy))
    await bed.until(await job_of(bed), lambda status: "no space" in (status.waiting_for or ""))
    assert (contents(large), (copy / "file").exists()) == (before, False)
    filler.unlink()
    [result] = (await syncing).destinations
    assert (result.ok, contents(copy), contents(large)) == (True, before, {})
    assert result.transferred < 1.02 * SIZE

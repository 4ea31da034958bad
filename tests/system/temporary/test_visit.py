"""A command's temporary worker in a standing cluster."""

import asyncio
import os
import shlex
import signal
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from streamgrid import AsyncClient, ConfigError, ConnectError, sync_async
from streamgrid.client.reach import End, SshOptions
from tests.system.temporary.copying import copy, copy_between, reaching_files, submit
from tests.testbed.cluster import STREAMGRID
from tests.testbed.files import sha256


def stored(bed, database, query):
    with closing(sqlite3.connect(bed.state_dir / "coordinator" / database)) as db:
        return {value for row in db.execute(query) for value in row}


def has_forgotten(bed):
    return lambda: stored(bed, "coordinator.db", "SELECT name FROM workers") == set(bed.workers)


async def test_local_places_alone_contact_no_cluster_and_need_not_be_utf_8(
    source, out, monkeypatch
):
    monkeypatch.setenv("STREAMGRID_TOKEN", "not even a token")
    (here := out / os.fsdecode(b"\xfe")).mkdir()
    (there := out / os.fsdecode(b"\xff")).mkdir()
    os.link(source, here / "file")
    assert (await sync_async(here, there)).ok
    assert sha256(there / "file") == sha256(source)


async def test_ssh_places_and_workers_do_not_mix():
    with pytest.raises(ConfigError, match="cannot be used together"):
        async with reaching_files("ssh://host/a", "b:/b"):
            pass


@pytest.mark.slow
async def test_a_host_that_was_down_is_tried_again(source, out, tmp_path):
    script = f'test -e {tmp_path}/up && eval "$1"; echo down >&2; exit 255'
    ssh = SshOptions(shlex.join(["sh", "-c", script]), shlex.join(STREAMGRID), "none")
    async with reaching_files(source, f"ssh://host{out}/copy", ssh=ssh) as reached:
        with pytest.raises(ConnectError, match="cannot use host: down"):
            await reached.end(1)
        (tmp_path / "up").touch()
        assert (await copy(reached)).state == "succeeded"


async def test_it_works_both_ways_and_leaves_no_trace(make_bed, source, out, eventually):
    bed = await make_bed("b")
    for places in (source, f"b:{out}/there"), (f"b:{out}/there", out / "back"):
        async with reaching_files(*places, client=bed.client) as reached:
            assert (await copy(reached)).state == "succeeded"
            assert [worker.name for worker in await bed.client.workers()] == ["b"]
            assert await bed.client.links(measure=True) == []
    assert sha256(out / "back") == sha256(source)
    await eventually(has_forgotten(bed))
    assert not any("~" in str(each) for each in stored(bed, "history.db", "SELECT * FROM samples"))


@pytest.mark.slow
async def test_it_runs_nothing_but_what_its_command_submits(make_bed, source, out):
    bed = await make_bed("b")
    async with (
        reaching_files(source, f"b:{out}/copy", client=bed.client) as reached,
        AsyncClient(bed.address, token=bed.token) as other,
    ):
        own, far = await reached.end(0), await reached.end(1)
        for path in own.path, bed.write("private", "text"):
            status = await other.wait(
                await submit(other, copy_between(End(own.worker, str(path)), far))
            )
            assert "runs only the tasks of the command that started it" in status.error

        await bed.workers["b"].stop()
        spec = copy_between(own, far)
        unpinned = replace(spec, tasks={"read": replace(spec.tasks["read"], worker=None)})
        status = await other.status(await submit(reached.client, unpinned))
        assert status.waiting_for == 'a worker to join, for task "read" (workers up: none)'
    assert not list(out.iterdir())


@pytest.mark.slow
async def test_a_pipe_reaches_a_worker_that_does_not_listen(make_bed, source, out):
    bed = await make_bed("b", shut_in=["b"])
    with source.open("rb") as file:
        pipe = await bed.start_pipe("--output", out / "copy", stdin=file, source=None)
    assert await pipe.exited() == 0, pipe.err
    assert sha256(out / "copy") == sha256(source)


@pytest.mark.slow
async def test_a_job_waits_for_a_command_asleep_but_not_for_a_dead_one(make_bed, out, eventually):
    bed = await make_bed("b", heartbeat=0.2, worker_timeout=2)
    pipe = await bed.start_pipe("--output", out / "copy", stdin=subprocess.PIPE, source=None)
    pipe.process.stdin.write(b"one")
    await pipe.until(lambda status: status.tasks["sink"].bytes_in == 3)

    pipe.process.send_signal(signal.SIGSTOP)
    await bed.coordinator.logged("worker lost")
    await bed.coordinator.stop()
    await bed.start_coordinator()
    await bed.until("pipe", lambda status: "to return" in (status.waiting_for or ""))
    pipe.process.send_signal(signal.SIGCONT)
    pipe.process.stdin.write(b"two")
    await pipe.until(lambda status: status.tasks["sink"].bytes_in == 6)

    family = psutil.Process(pipe.process.pid).children(recursive=True)
    assert not any(bed.token in " ".join(each.cmdline()) for each in family)
    pipe.process.kill()
    status = await bed.client.wait("pipe", timeout=20)
    assert status.state == "failed"
    await eventually(has_forgotten(bed))
    await eventually(lambda: not list(out.iterdir()))
    assert not (await asyncio.to_thread(psutil.wait_procs, family, 20))[1]
    assert not list(bed.scratch.iterdir())

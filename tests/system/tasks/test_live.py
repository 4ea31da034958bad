"""Live streams: delivery without a checkpoint, `max_lag`, and a recording beside it."""

import asyncio
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from itertools import pairwise

import pytest

from streamgrid import run_async
from streamgrid.measurement.flow_meter import STALE_AFTER
from streamgrid.units import format_size
from tests.testbed import ROOT, footage

LINE = 100
FEED = """
import os, sys, time
stop, rate = sys.argv[1], int(sys.argv[2])
began, count = time.monotonic(), 0
while not os.path.exists(stop):
    due = int((time.monotonic() - began) * rate)
    sys.stdout.buffer.write(b"".join(b"%099d\\n" % number for number in range(count, due)))
    sys.stdout.flush()
    count = due
    time.sleep(0.01)
"""


def feed(stop, lines_a_second, **keys):
    command = [sys.executable, "-ISc", FEED, stop, lines_a_second]
    return {"uses": "exec", "with": {"command": [*map(str, command)]}, "worker": "a", **keys}


def player(path, before=""):
    command = ["sh", "-c", f'{before} cat > "$0"', path]
    return {"uses": "exec", "with": {"command": command}, "inputs": ["feed"], "worker": "b"}


def recorder(path):
    return {"uses": "file.write", "with": {"path": path}, "inputs": ["feed"], "worker": "b"}


def numbers(path):
    return [int(line) for line in path.read_bytes().splitlines()]


def assert_accounted_for(status, played):
    source, shown = status.tasks["feed"], numbers(played)
    assert shown == sorted(set(shown))
    assert source.dropped + LINE * len(shown) == source.bytes_out
    ends = [-1, *shown, source.bytes_out // LINE]
    assert source.gaps == sum(b - a > 1 for a, b in pairwise(ends)) > 0


def kill_runners(bed, worker):
    for process in bed.workers[worker].runners():
        if "streamgrid.runner" in " ".join(process.cmdline()):
            process.kill()


async def test_a_pipe_delivers_with_no_coordinator_and_once_after_a_restart(
    make_bed, out, eventually
):
    bed, copy = await make_bed("a", "b"), out / "copy"
    pipe = await bed.start_pipe("--", "sh", "-c", 'cat > "$0"', copy, stdin=subprocess.PIPE)

    async def send(word):
        pipe.process.stdin.write(word)
        await eventually(lambda: copy.exists() and copy.read_bytes().endswith(word))

    await send(b"one ")
    await pipe.until(lambda status: status.tasks["sink"].lag is not None)
    await bed.coordinator.stop(signal.SIGKILL)
    await send(b"two ")
    kill_runners(bed, "b")
    pipe.process.stdin.write(b"three ")
    await bed.start_coordinator()
    await send(b"four")
    pipe.process.stdin.close()
    assert await pipe.exited() == 0, pipe.err
    assert copy.read_bytes() == b"one two three four"


@pytest.mark.slow
async def test_a_feed_outruns_its_link_and_the_recording_has_it_all(make_bed, out, tmp_path):
    bed, stop = await make_bed("a", "b", rate=100_000), tmp_path / "stop"
    tasks = {"feed": feed(stop, 2000, max_lag="500ms"), "play": player(out / "played")}
    job = await bed.submit(tasks | {"record": recorder(out / "recorded")})
    status = await bed.until(job, lambda now: now.tasks["feed"].gaps > 1 and now.checkpoint)
    assert status.endless
    kill_runners(bed, "a")
    await bed.until(job, lambda now: now.restarts and now.tasks["feed"].gaps > 4)
    await bed.until(
        job, lambda now: (now.tasks["record"].lag or 0) > 1 > (now.tasks["play"].lag or 1)
    )
    _, limit, *lines = (await bed.client.why(job)).lines
    assert limit.startswith("limit: the link from a to b")
    assert any(re.match('lag: .* at "record", .* at "play"', line) for line in lines)
    assert any(re.match('dropping: .* to "play", held back by the link', line) for line in lines)
    stop.touch()
    bed.links.set("a", "b", 1e8)
    status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error
    assert numbers(out / "recorded") == [*range(status.tasks["feed"].bytes_out // LINE)]
    assert_accounted_for(status, out / "played")


@pytest.mark.slow
async def test_a_player_that_reads_nothing_holds_up_no_recording(
    make_bed, out, tmp_path, eventually
):
    bed, stop, go = await make_bed("a", "b"), tmp_path / "stop", tmp_path / "go"
    stuck = player(out / "played", f"until [ -e {go} ]; do sleep 0.05; done;")
    tasks = {"feed": feed(stop, 5000, max_lag="300ms"), "play": stuck}
    job = await bed.submit(tasks | {"record": recorder(out / "recorded")})
    await bed.until(job, lambda now: now.tasks["feed"].dropped > 10**6)
    before = await bed.until(job, lambda now: now.checkpoint)
    status = await bed.until(job, lambda now: now.checkpoint.number > before.checkpoint.number)
    assert status.tasks["play"].bytes_in < status.tasks["record"].bytes_in / 2
    limit = (await bed.client.why(job)).limit
    assert (limit.kind, limit.task) == ("sink", "play")
    cancelling = asyncio.create_task(bed.client.cancel(job))
    await eventually((out / "recorded").exists)
    go.touch()
    status = await cancelling
    assert (status.state, status.undelivered) == ("cancelled", False)
    assert len(numbers(out / "recorded")) * LINE == status.tasks["feed"].bytes_out
    assert_accounted_for(status, out / "played")


@pytest.mark.slow
async def test_a_player_that_dies_ends_the_job_with_its_recording_whole(make_bed, out, tmp_path):
    bed, die = await make_bed("a", "b", rate=100_000), tmp_path / "die"
    dying = player(out / "played", f"until [ -e {die} ]; do sleep 0.05; done; exit 3;")
    tasks = {"feed": feed(tmp_path / "stop", 2000, max_lag="1s"), "play": dying}
    job = await bed.submit(tasks | {"record": recorder(out / "recorded")})
    before = await bed.until(job, lambda now: (now.tasks["record"].lag or 0) > 2)
    bed.links.set("a", "b", 20_000)
    die.touch()
    status = await bed.until(
        job, lambda now: now.restarts and now.tasks["feed"].state == "finished"
    )
    status = await bed.until(
        job,
        lambda now: now.checkpoint.number > status.checkpoint.number and now.tasks["record"].lag,
    )
    assert status.tasks["record"].lag > before.tasks["record"].lag, "a restart keeps the data's age"
    bed.links.set("a", "b", 1e8)
    status = await bed.client.wait(job)
    assert "exited with status 3" in status.error
    assert (status.tasks["record"].state, status.undelivered) == ("finished", False)
    assert numbers(out / "recorded") == [*range(status.tasks["feed"].bytes_out // LINE)]


@pytest.mark.slow
async def test_a_pipe_with_no_daemon_of_its_own_reports_what_it_dropped(make_bed, out, write):
    bed, source = await make_bed("b"), write("lines", b"%099d\n" % 0 * 50_000)
    slow = "sh", "-c", "head -c 1 >/dev/null; sleep 1; wc -c"
    with source.open("rb") as file:
        pipe = await bed.start_pipe(
            "--max-lag=200ms", "--json", "--", *slow, stdin=file, source=None
        )
    assert await pipe.exited() == 0, pipe.err
    tasks = json.loads(pipe.out)["tasks"]
    assert 0 < tasks["source"]["dropped"] == 5_000_000 - 1 - int(tasks["sink"]["result"])
    assert all(gap["from"] <= gap["to"] for gap in tasks["source"]["latest_gaps"])
    news, *_, warning, closing = pipe.err.splitlines()
    assert "source.live" not in pipe.err, "the log has a line for each gap, and the terminal not"
    assert re.fullmatch("source dropped .* from .* to .* UTC", news)
    assert re.fullmatch('warning: task "source" dropped .* the latest gap is .* UTC', warning)
    sent, dropped = map(format_size, (tasks["sink"]["bytes_in"], tasks["source"]["dropped"]))
    assert re.fullmatch(f"sent {sent} in .*, and dropped {dropped}", closing)


async def test_records_pass_whole_when_nothing_is_late(write, out):
    write("in/1.csv", "id,name\n1,a\n2,b\n")
    write("in/2.csv", "id,name\n3,c\n")
    files = {"path": "in/*.csv"}
    csv = {"format": "csv"}
    tasks = {
        "rows": {"uses": "file.read", "with": files | csv, "max_lag": "1h"},
        "raw": {"uses": "file.read", "with": files, "max_lag": "1h"},
    }
    for source in "rows", "raw":
        for live in True, False:
            name, edge = f"{source}-{live}", {"from": source, "live": live}
            if source == "raw":
                tasks[f"{name}-decode"] = {"uses": "decode", "with": csv, "inputs": [edge]}
                edge = f"{name}-decode"
            tasks[name] = {
                "uses": "file.write",
                "with": csv | {"path": out / name},
                "inputs": [edge],
            }
    status = await run_async(write("p.yaml", {"tasks": tasks}))
    assert status.state == "succeeded", status.error
    assert [each.read_text().split() for each in out.iterdir()] == [
        ["id,name", "1,a", "2,b", "3,c"]
    ] * 4


@pytest.mark.slow
@pytest.mark.skipif(footage.MISSING or not shutil.which("socat"), reason="needs ffmpeg and socat")
async def test_the_guides_camera_is_played_and_recorded(out):
    with socket.socket(type=socket.SOCK_DGRAM) as viewer:
        viewer.bind(("127.0.0.1", 0))
        variables = {
            "FORMAT": "lavfi",
            "CAMERA": "testsrc2=s=160x120:d=1",
            "PLAYER": f"127.0.0.1:{viewer.getsockname()[1]}",
            "RECORDING": str(out / "show.ts"),
        }
        status = await run_async(ROOT / "configs/live.yaml", variables=variables)
        assert status.state == "succeeded", status.error
        assert viewer.recv(1316, socket.MSG_DONTWAIT).startswith(b"G")
    assert len(footage.frame_times(out / "show.ts")) == 25


@pytest.mark.slow
async def test_the_writer_of_rejects_is_not_behind_for_having_none(make_bed, write, out):
    bed, log = await make_bed("a"), write("log", "{}\n")
    reading = {"path": str(log), "format": "jsonl", "follow": True}
    tasks = {
        "read": {"uses": "file.read", "with": reading, "on_error": "skip", "worker": "a"},
        "write": {
            "uses": "file.write",
            "with": {"path": f"{out}.{{seq}}", "format": "jsonl", "roll": {"period": "1h"}},
            "inputs": ["read"],
            "worker": "a",
        },
    }
    job = await bed.submit(tasks)

    def keeps_up(status):
        lag = status.tasks["read.rejects"].lag
        return lag is not None and lag < STALE_AFTER

    await bed.until(job, keeps_up)
    assert (await bed.client.cancel(job)).state == "cancelled"

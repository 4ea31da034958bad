"""The command line, as a person or a script uses it."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

import streamgrid
from tests.testbed.cluster import RELAY, STREAMGRID, copy_through_relay, copy_via_relays


async def start(*arguments, **options):
    return await asyncio.create_subprocess_exec(*STREAMGRID, *map(str, arguments), **options)


async def test_the_starter_project_runs_and_is_never_overwritten(cli, tmp_path):
    assert (await cli("init", "project")).code == 0
    assert (await cli("validate", "project/pipeline.yaml")).code == 0
    outcome = await cli("run", "project/pipeline.yaml", "--json")
    status = json.loads(outcome.out)
    assert outcome.code == 0
    assert {
        "state": "succeeded",
        "error": None,
        "restarts": 0,
        "migrations": [],
    }.items() <= status.items()
    assert status["tasks"]["count"]["result"] == 3
    assert (tmp_path / "project/output.txt").read_text() == (
        tmp_path / "project/input.txt"
    ).read_text()
    again = await cli("init", "project")
    assert (again.code, "already there" in again.err) == (1, True)


@pytest.mark.slow
async def test_the_demo_moves_its_relay_adds_up_paths_and_verifies_its_copy(cli):
    outcome = await cli("demo")
    assert (outcome.code, outcome.out) == (0, "")
    assert "relay moved from relay-1 to relay-2" in outcome.err
    assert "paths that add up to" in outcome.err.partition("relay moved")[2]
    assert "verified" in outcome.err


@pytest.mark.slow
async def test_run_keeps_stdout_for_data_and_sets_its_exit_status(cli, write):
    odd = {"uses": "usertasks:echo", "with": {"value": "\x1b[2J"}}
    outcome = await cli("run", write("p.yaml", {"tasks": {"t": odd}}))
    assert (outcome.code, outcome.out) == (0, "")
    assert "[local] echoing \\x1b[2J" in outcome.err
    outcome = await cli("run", write("p.yaml", {"tasks": copy_through_relay("absent", "copy")}))
    assert (outcome.code, "absent: no such file" in outcome.err) == (1, True)
    for arguments in (
        ["absent.yaml"],
        [write("bad.yaml", "tasks: [")],
        ["p.yaml", "--scheduler", "x"],
    ):
        assert (await cli("run", *arguments)).code == 2


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
async def test_an_interrupted_run_leaves_no_process_and_no_output(
    write, source, out, eventually, tmp_path, how
):
    pipeline = write("p.yaml", {"tasks": copy_through_relay(source, out / "copy")})
    network = write("net.yaml", "links: [{to: b, rate: 100KB/s}]")
    env = os.environ | {"TMPDIR": str(tmp_path)}
    run = await start("run", pipeline, "--network", network, stderr=subprocess.PIPE, env=env)
    await eventually(lambda: list(out.iterdir()))
    workers = psutil.Process(run.pid).children()
    run.send_signal(how)
    _, err = await run.communicate()
    if how is signal.SIGINT:
        assert (run.returncode, b"the job was stopped" in err) == (130, True)

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert len(workers) == 4
    await eventually(lambda: not any(map(alive, workers)))
    assert list(out.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("copy", "rate", "megabytes", "row"),
    [
        (copy_through_relay, "5MB/s", 225, r"relay +relay-\d +running .* MB/s"),
        (copy_via_relays, "1MB/s", 135, r"write +b +running .* MB/s +\d+% direct, \d+% via relay-"),
    ],
    ids=["task", "paths"],
)
async def test_a_terminal_shows_progress(write, out, copy, rate, megabytes, row):
    os.truncate(source := write("source", b""), megabytes * 10**6)
    patterns = rf"MB of {megabytes}(\.0)? MB", r"\d s left", row
    pipeline = write("p.yaml", {"tasks": copy(source, out / "copy")})
    network = write("net.yaml", {"links": [{"to": "b", "rate": rate}]})
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    run = await start("run", pipeline, "--network", network, stderr=terminal, env=env)
    os.close(terminal)

    def has_it_all(shown):
        return all(re.search(each, shown.decode(errors="replace")) for each in patterns)

    def read_screen(enough):
        shown = b""
        with suppress(OSError):
            while not enough(shown) and (more := os.read(screen, 2**16)):
                shown += more
        return shown

    shown = await asyncio.to_thread(read_screen, has_it_all)
    with suppress(ProcessLookupError):
        run.send_signal(signal.SIGINT)
    await asyncio.to_thread(read_screen, lambda _: False)
    os.close(screen)
    assert (await run.wait(), has_it_all(shown)) == (130, True), shown


async def test_a_job_on_a_cluster_from_submit_to_cancel(bed, cli, write, tmp_path):
    async def ask(*arguments, code=0):
        outcome = await cli(*arguments, env=bed.env)
        assert outcome.code == code, outcome
        return json.loads(outcome.out) if "--json" in arguments else outcome.out + outcome.err

    idle = {"uses": "usertasks:idle", "with": {"gate": tmp_path / "gate"}, "labels": RELAY}
    job = (await ask("submit", write("nap.yaml", {"tasks": {"t": idle}}))).strip()
    assert "t moved from r1 to r2" in await ask("migrate", "nap", "t", "r2")
    assert "already on r2" in await ask("migrate", job, "t", "r2")
    assert re.search(r"r2 +up +127.0.0.1:\d+ .* role=relay +nap/t", await ask("workers"))
    assert "t moved from r2 to r1" in await ask("drain", "r2")
    status = await ask("status", "nap", "--json")
    assert status["id"] == job
    assert {"task": "t", "from": "r1", "to": "r2"}.items() <= status["migrations"][0].items()
    assert re.search(r"t +r1 +running", await ask("status", job))
    assert [w["state"] for w in await ask("workers", "--json")] == ["up", "up", "up", "draining"]
    assert len(await ask("links", "--measure", "--json")) == 12
    assert re.search(r"a +r1 +[\d.]+ [KMG]B/s", await ask("links"))
    assert "still running" in await ask("wait", job, "--timeout", "100ms", code=1)
    assert 'did you mean "nap"?' in await ask("status", "napp", code=1)
    assert "cancelled" in await ask("cancel", job)
    assert (await ask("wait", job, "--json", code=1))["state"] == "cancelled"
    assert re.search(f"{job} +nap +cancelled", await ask("jobs"))
    (tmp_path / "gate").touch()
    assert (await ask("submit", "nap.yaml", "--wait", "--json"))["state"] == "succeeded"
    assert "too late to cancel" in await ask("cancel", "nap", code=1)


@pytest.mark.slow
async def test_a_worker_that_never_joins(make_bed, cli, write):
    bed = await make_bed("a")
    pipeline = write("p.yaml", {"tasks": {"t": {"uses": "usertasks:echo", "worker": "ghost"}}})
    outcome = await cli("submit", pipeline, "--wait", "--timeout", "1s", env=bed.env)
    assert outcome.code == 1
    assert 'waiting for worker "ghost" to join, for task "t" (workers up: a)' in outcome.err
    assert (await bed.client.wait("p")).state == "failed"

    waiting = await start("submit", pipeline, "--wait", stderr=subprocess.PIPE, env=bed.env)
    assert b"ghost" in await waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    _, err = await waiting.communicate()
    assert (waiting.returncode, b"detached, and the job goes on" in err) == (130, True)
    outcome = await cli("wait", "p", "--timeout", "0", "--json", env=bed.env)
    assert (outcome.code, json.loads(outcome.out)["state"]) == (1, "pending")
    assert "has not started" in (await cli("migrate", "p", "t", "a", env=bed.env)).err


@pytest.mark.slow
async def test_tasks_and_schema_describe_the_built_ins(cli):
    described = (await cli("tasks")).out
    assert 'if_exists: fail | replace | append | backup (default "fail")' in described
    listed = [task["name"] for task in json.loads((await cli("tasks", "--json")).out)]
    uses = json.loads((await cli("schema")).out)["$defs"]["TaskModel"]["properties"]["uses"]
    assert uses["anyOf"][0]["enum"] == listed


def test_run_from_python(write, source, out, capfd):
    pipeline = write("p.yaml", {"tasks": copy_through_relay("${IN}", out / "copy")})
    assert streamgrid.run(pipeline, variables={"IN": str(source)}).state == "succeeded"
    assert (out / "copy").read_bytes() == source.read_bytes()
    assert capfd.readouterr() == ("", "")


def test_every_public_name_loads():
    assert all(getattr(streamgrid, name) for name in streamgrid.__all__)

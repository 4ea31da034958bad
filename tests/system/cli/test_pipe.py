"""`pipe`, and the commands and standard streams at the ends of a job."""

import asyncio
import hashlib
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from streamgrid import RequestError
from tests.testbed.cluster import PATIENCE, STREAMGRID, relays_used
from tests.testbed.files import random_file, sha256

RATE = 8e6
VIA = "--via=role=relay"


def arrived(size):
    return lambda status: status.tasks["sink"].bytes_in >= size


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def spooled(pid):
    """The bytes in the files of spools that a process holds open, with a name or none."""
    links = (f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd"))
    total = 0
    for link in links:
        with suppress(OSError):
            if os.readlink(link).endswith((".spool1", "(deleted)")):
                total += os.stat(link).st_size
    return total


async def test_stdin_goes_to_a_file_or_a_command(make_bed, source, out):
    bed = await make_bed("a", "b")
    with source.open("rb") as file:
        pipe = await bed.start_pipe("--output", out / "copy", stdin=file)
    assert await pipe.exited() == 0, pipe.err
    assert (sha256(out / "copy"), pipe.out) == (sha256(source), "")

    pipe = await bed.start_pipe("--output", out / "copy")
    assert await pipe.exited() == 1
    assert "or pass --if-exists with replace or append" in pipe.err

    hostile = "$(touch x); `y` > z"
    pipe = await bed.start_pipe("--", "sh", "-c", 'wc -c; echo "$0"', hostile)
    assert await pipe.exited() == 0, pipe.err
    assert pipe.out == f"0\n{hostile}\n"
    assert not list((bed.state_dir / "workers/b/spools").iterdir())


@pytest.mark.slow
async def test_a_failure_at_either_end_is_no_success(make_bed, source, out):
    bed = await make_bed("a", "b")

    async def failure(line, *sink):
        pipe = await bed.start_pipe("--source-command", line, *sink)
        assert await pipe.exited() == 1
        assert not list(out.iterdir())
        return pipe.err

    dying = f"cat {source}; echo no such dataset >&2; exit 3"
    error = await failure(dying, "--output", out / "copy")
    assert "exited with status 3; its stderr ends:\n  no such dataset" in error
    await failure(dying, "--", "sh", "-c", f"cat > /dev/null; touch {out}/looks-finished")
    error = await failure(
        f"cat {source}", "--", "sh", "-c", "cat >/dev/null; echo full >&2; exit 9"
    )
    assert '"sh" exited with status 9; its stderr ends:\n  full' in error
    for line in ("echo short", "yes"):
        assert "before it had read all of its input" in await failure(line, "--", "true")
    assert "status 4" in await failure("(exit 4) | cat", "--output", out / "copy")
    error = await failure("true", "--", "sh", "-c", "seq 300000 >&2; echo said; exit 1")
    assert "  300000\nits stdout ends:\n  said" in error
    assert "no shell is involved" in await failure("echo", "--", "tar x")


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        ([], 2, "either --output PATH or -- COMMAND"),
        (["--output", "copy"], 2, "start it with /"),
        (["--via", "relay", "--", "cat"], 2, "KEY=VALUE"),
    ],
)
async def test_bad_usage(cli, arguments, code, complaint):
    token = (await cli("token")).out.strip()
    env = os.environ | {"STREAMGRID_TOKEN": token, "STREAMGRID_COORDINATOR": "127.0.0.1:1"}
    outcome = await cli("pipe", "--from", "a", "--to", "b", *arguments, env=env)
    assert (outcome.code, complaint in outcome.err) == (code, True), outcome.err


@pytest.mark.slow
async def test_the_commands_notice_no_cut_link_dead_relay_or_restart(make_bed, tmp_path, out):
    source = random_file(tmp_path / "large", 60 * 10**6)
    bed, gate = await make_bed(rate=RATE), tmp_path / "gate"
    producer = f"echo >> {out}/starts; cat {source}; until [ -e {gate} ]; do sleep 0.05; done"
    pipe = await bed.start_pipe(
        *(VIA, "--spool=16MiB", "--source-command", producer),
        *("--", "sh", "-c", f"echo >> {out}/starts; sha256sum"),
    )
    await pipe.until(arrived(10e6))
    bed.links.set("a", "b", 0)
    relay = min(relays_used(await pipe.until(arrived(25e6))))
    await bed.workers[relay].stop(signal.SIGKILL)
    assert not (await pipe.until(arrived(35e6))).restarts
    await bed.coordinator.stop(signal.SIGKILL)
    await bed.start_coordinator()
    gate.touch()
    bed.links.open_all()
    assert await pipe.exited() == 0, pipe.err
    assert pipe.out.split()[0] == sha256(source)
    assert (out / "starts").read_text() == "\n\n"


@pytest.mark.slow
async def test_a_relay_that_cannot_be_reached_is_mentioned_and_stays_in_the_status(make_bed):
    bed = await make_bed("a", "b", "r1", rate=RATE)
    for end in "ab":
        bed.links.set(end, "r1", 0)
        bed.links.set("r1", end, 0)
    pipe = await bed.start_pipe(VIA, "--", "wc", "-c", stdin=subprocess.PIPE)
    pipe.process.stdin.write(b"data")
    async with asyncio.timeout(PATIENCE):
        await pipe.process.stderr.readuntil(b"from a to b, the path via r1 is down: ")
    assert b'cannot reach relay "r1"' in await pipe.process.stderr.readline()
    pipe.process.stdin.close()
    assert await pipe.exited() == 0, pipe.err
    assert "via r1" not in pipe.err
    [channel] = (await bed.client.status("pipe")).channels
    errors = [path.error for path in channel.paths if path.relay]
    assert errors
    assert all('cannot reach relay "r1"' in error for error in errors)


@pytest.mark.slow
async def test_the_runners_at_both_ends_and_the_first_worker_may_die(make_bed, tmp_path):
    source = random_file(tmp_path / "large", 40 * 10**6)
    bed = await make_bed("a", "b", rate=RATE)
    pipe = await bed.start_pipe("--", "sha256sum", stdin=subprocess.PIPE)
    pipe.process.stdin.write(source.read_bytes())
    await pipe.until(arrived(12e6))
    os.kill((await bed.workers["b"].logged("runner started"))["pid"], signal.SIGKILL)
    await pipe.until(lambda status: status.restarts and arrived(24e6)(status))
    await bed.workers["a"].stop(signal.SIGKILL)
    await bed.start_worker("a")
    pipe.process.stdin.close()
    assert await pipe.exited() == 0, pipe.err
    assert pipe.out.split()[0] == sha256(source)


@pytest.mark.slow
async def test_a_pipe_to_a_file_outlives_restarts_of_the_far_worker(make_bed, tmp_path, out):
    source = random_file(tmp_path / "large", 40 * 10**6)
    bed = await make_bed("a", "b", rate=RATE)
    pipe = await bed.start_pipe("--output", out / "copy", stdin=subprocess.PIPE)
    pipe.process.stdin.write(source.read_bytes())
    for size, how in ((14e6, signal.SIGTERM), (28e6, signal.SIGKILL)):
        await pipe.until(arrived(size))
        await bed.workers["b"].stop(how)
        await bed.start_worker("b")
    pipe.process.stdin.close()
    assert await pipe.exited() == 0, pipe.err
    assert sha256(out / "copy") == sha256(source)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.slow
async def test_a_blocked_sink_pushes_back_through_capped_spools(make_bed, tmp_path):
    bed, cap, gate = await make_bed("a", "b", safe_point_timeout=1), 2 * 2**20, tmp_path / "gate"
    os.mkfifo(gate)
    pipe = await bed.start_pipe(
        *(f"--spool={cap}", "--source-command", "head -c 12000000 /dev/zero"),
        *("--", "sh", "-c", f"read _ < {gate}; wc -c"),
    )
    server = (await bed.workers["b"].logged("holder started"))["pid"]
    await pipe.until(lambda status: "waiting for sink" in (status.checkpoint_problem or ""))
    assert 0 < spooled(pipe.process.pid) < cap + 2**20
    assert 0 < spooled(server) < 2 * cap + 2**20
    await asyncio.to_thread(gate.write_text, "\n")
    assert await pipe.exited() == 0, pipe.err
    assert pipe.out == "12000000\n"


@pytest.mark.parametrize("victim", ["worker", "holder"])
@pytest.mark.slow
async def test_a_sink_that_is_lost_sees_no_end_and_fails_the_pipe(
    make_bed, out, victim, eventually
):
    bed = await make_bed("a", "b")
    script = f"sleep 1000 & touch {out}/began; cat; touch {out}/looks-finished"
    pipe = await bed.start_pipe("--", "timeout", "1000", "sh", "-c", script, stdin=subprocess.PIPE)
    await eventually((out / "began").exists)
    for now in (False, True):
        with pytest.raises(RequestError, match="has a command or a connection that would end"):
            await bed.client.stop("pipe", now=now)
    server = psutil.Process((await bed.workers["b"].logged("holder started"))["pid"])
    tree = server.children(recursive=True)
    if victim == "holder":
        server.kill()
    else:
        await bed.workers["b"].stop(signal.SIGKILL)
    await eventually(lambda: all(map(is_gone, tree)))
    if victim == "worker":
        await bed.start_worker("b")
    assert await pipe.exited() == 1
    assert "cannot be taken up in mid-stream" in pipe.err
    assert [path.name for path in out.iterdir()] == ["began"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
async def test_a_pipe_that_is_stopped_leaves_nothing(make_bed, out, how):
    bed = await make_bed("a", "b")
    pipe = await bed.start_pipe("--output", out / "copy", stdin=subprocess.PIPE)
    pipe.process.stdin.write(b"the beginning")
    await pipe.until(arrived(1))
    pipe.process.send_signal(how)
    assert await pipe.exited() == (130 if how is signal.SIGINT else -how)
    assert (await bed.client.wait("pipe")).state == (
        "cancelled" if how is signal.SIGINT else "failed"
    )
    assert not list(out.iterdir())


@pytest.mark.slow
async def test_an_interrupt_is_not_the_end_though_the_coordinator_is_away(
    make_bed, out, eventually
):
    bed = await make_bed("a", "b")
    pipe = await bed.start_pipe("--output", out / "copy", stdin=subprocess.PIPE)
    pipe.process.stdin.write(b"the beginning")
    await pipe.until(arrived(1))
    await bed.coordinator.stop()
    pipe.process.send_signal(signal.SIGINT)
    pipe.process.stdin.close()  # as its producer would, dying of the same Ctrl-C
    assert await pipe.exited() == 130
    assert "did not confirm" in pipe.err
    await bed.start_coordinator()
    assert (await bed.client.wait("pipe")).state == "failed"
    await eventually(lambda: not list(out.iterdir()))


@pytest.mark.slow
async def test_what_a_sink_has_started_is_waited_for(make_bed, out):
    bed = await make_bed("a", "b")
    script = f"cat; (sleep 1.5; touch {out}/late) &"
    pipe = await bed.start_pipe("--", "sh", "-c", script)
    assert await pipe.exited() == 0, pipe.err
    assert (out / "late").exists()


@pytest.mark.slow
async def test_exec_ends_in_a_pipeline_with_a_secret(make_bed, write, source):
    write("secrets/password", "hunter-two\n")
    bed = await make_bed("a")
    await bed.start_worker("b", "--secrets-dir", str(bed.folder / "secrets"))

    async def run(script, secret="password"):
        sink = {"command": ["sh", "-c", script], "env": {"PASSWORD": {"secret": secret}}}
        tasks = {
            "cat": {
                "uses": "exec",
                "with": {"command": ["cat", source.name], "cwd": source.parent},
            },
            "sink": {"uses": "exec", "with": sink, "inputs": ["cat"], "worker": "b"},
        }
        return await bed.client.wait(await bed.submit(tasks))

    status = await run("sha256sum; printf $PASSWORD | sha256sum")
    digests = sha256(source), hashlib.sha256(b"hunter-two").hexdigest()
    assert status.tasks["sink"].result == "".join(f"{digest}  -\n" for digest in digests)
    assert "wrong: <secret>" in (await run("echo wrong: $PASSWORD >&2; exit 1")).error
    assert 'has no secret "other"' in (await run("cat", "other")).error
    stored = (path.read_bytes() for path in bed.state_dir.rglob("*") if path.is_file())
    assert not any(b"hunter-two" in content for content in stored)
    assert "hunter-two" not in str([daemon.events for daemon in bed.daemons])


@pytest.mark.parametrize(
    "middle", [{"uses": "relay"}, {"uses": "exec", "with": {"command": ["cat"]}}]
)
async def test_run_takes_stdin_and_stdout_with_or_without_checkpoints(write, middle):
    data, small = os.urandom(3 * 2**20), {"spool": "1MiB"}
    tasks = {
        "in": {"uses": "stdin", "with": small},
        "middle": middle | {"inputs": ["in"]},
        "out": {"uses": "stdout", "with": small, "inputs": ["middle"]},
    }
    pipeline = write("p.yaml", {"tasks": tasks, "recovery": {"checkpoint_every": 0.1}})
    process = await asyncio.create_subprocess_exec(
        *STREAMGRID, "run", pipeline, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert (await process.communicate(data))[0] == data
    assert process.returncode == 0


@pytest.mark.slow
async def test_standard_streams_are_refused_where_there_are_none(cli, write):
    tasks = {"in": {"uses": "stdin"}, "out": {"uses": "stdout", "inputs": ["in"]}}
    pipeline = write("p.yaml", {"tasks": tasks})
    assert "use `streamgrid run` or `pipe`" in (await cli("validate", "--cluster", pipeline)).err
    assert "cannot share standard output" in (await cli("run", "--json", pipeline)).err
    assert "cannot be resumed" in (await cli("run", "--state-dir=kept", pipeline)).err

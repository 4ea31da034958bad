"""Ending jobs whose sources have no end, and what users are told meanwhile."""

import asyncio
import signal
import socket
import subprocess
from contextlib import suppress

import pytest

from streamgrid import RequestError
from streamgrid.client import validation
from streamgrid.deploy.embedded.state_dir import UNREPORTED, scratch_dir
from tests.system.connectors.brokers.rig import closed_port
from tests.testbed.cluster import STREAMGRID

TICKER = """
import asyncio
import streamgrid

@streamgrid.task(role="source", checkpoint=False)
async def tick(ctx):
    for number in range(10**6):
        await ctx.emit(b"%d\\n" % number)
        await asyncio.sleep(0.01)
"""


def rolling(out, source):
    options = {"path": f"{out}/{{seq}}.log", "roll": {"period": "1d"}}
    sink = {"uses": "file.write", "with": options, "inputs": ["read"], "worker": "a"}
    return {"read": source | {"worker": "a"}, "write": sink}


def published(out):
    assert all(path.suffix == ".log" for path in out.iterdir())
    return "".join(path.read_text() for path in sorted(out.iterdir()))


async def cancel_once_flowing(bed, job):
    await bed.until(job, lambda status: status.tasks["write"].bytes_in and status.endless)
    assert (await bed.client.cancel(job)).state == "cancelled"


@pytest.mark.slow
async def test_run_shows_warnings_as_they_come_and_delivers_on_ctrl_c(write, out, eventually):
    log = write("logs/other", "").with_name("app.log")
    tasks = rolling(out, {"uses": "file.read", "with": {"path": log, "follow": True}})
    run = await asyncio.create_subprocess_exec(
        *STREAMGRID, "run", write("p.yaml", {"tasks": tasks}), stderr=subprocess.PIPE
    )
    try:
        await run.stderr.readuntil(b'warning: task "read": there was no')
        log.write_text("one\ntwo\n")
        await eventually(lambda: any(path.stat().st_size for path in out.glob(".*/*")))
    finally:
        run.send_signal(signal.SIGINT)
        rest = (await run.communicate())[1]
    assert (run.returncode, b"warning: " in rest, published(out)) == (130, False, "one\ntwo\n")


async def test_a_command_that_feeds_rolling_files_is_delivered(make_bed, out):
    bed = await make_bed("a")
    source = {"uses": "exec", "with": {"command": ["sh", "-c", "seq 3; exec sleep 600"]}}
    await cancel_once_flowing(bed, await bed.submit(rolling(out, source)))
    assert published(out) == "1\n2\n3\n"


@pytest.mark.slow
async def test_what_a_command_wrote_before_it_failed_is_delivered(make_bed, out, tmp_path):
    bed = await make_bed("a")
    script = f"seq 3; until [ -e {tmp_path}/gate ]; do sleep 0.02; done; exit 3"
    job = await bed.submit(
        rolling(out, {"uses": "exec", "with": {"command": ["sh", "-c", script]}})
    )
    await bed.until(job, lambda status: status.checkpoint and status.tasks["write"].bytes_in)
    (tmp_path / "gate").touch()
    status = await bed.client.wait(job)
    assert (status.state, "status 3" in status.error) == ("failed", True)
    assert published(out) == "1\n2\n3\n"


@pytest.mark.slow
async def test_a_port_is_delivered_even_after_a_stop(make_bed, out, eventually):
    bed = await make_bed("a")
    with closed_port() as address:
        port = int(address.partition(":")[2])
    source = {"uses": "tcp.listen", "with": {"host": "127.0.0.1", "port": port, "forever": True}}
    job = await bed.submit(rolling(out, source))
    await bed.until(job, lambda status: status.checkpoint)

    def send():
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)) as to:
            return to.send(b"one\ntwo\n")

    await eventually(send)
    await bed.until(job, lambda status: status.tasks["write"].bytes_in)
    assert (await bed.client.stop(job)).undelivered
    assert (await bed.client.cancel(job)).state == "cancelled"
    assert published(out) == "one\ntwo\n"


@pytest.mark.slow
async def test_a_source_without_safe_points_is_named_and_can_be_ended(make_bed, cli, write, out):
    bed = await make_bed("a")
    write("ticker.py", TICKER)
    pipeline = write("p.yaml", {"tasks": rolling(out, {"uses": "ticker:tick"})})
    for command in ("validate", "submit"):
        outcome = await cli(command, pipeline, env=bed.env)
        assert 'warning: task "read" is declared with checkpoint=False, so' in outcome.err
    await cancel_once_flowing(bed, "p")
    numbers = list(map(int, published(out).split()))
    assert numbers == list(range(len(numbers))) != []


def test_a_run_is_given_what_the_same_one_left_and_told_of_any_other(write):
    def scratch(log):
        tasks = rolling(".", {"uses": "file.read", "with": {"path": log, "follow": True}})
        pipeline = write("p.yaml", {"tasks": tasks})
        return scratch_dir(pipeline, validation.load(pipeline, local=True).spec, said.append)

    said = []
    with scratch("one.log") as left:
        (left / UNREPORTED).touch()
    with scratch("two.log") as other:
        assert f"--state-dir {left}" in said.pop()
    with scratch("one.log") as again:
        assert (again, other.exists(), said) == (left, False, [])


def spooled(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*.spool1")))


@pytest.mark.slow
@pytest.mark.parametrize("at_the_end", [False, True])
async def test_a_command_that_fails_leaves_all_that_was_taken_in_its_spool(
    make_bed, write, tmp_path, at_the_end
):
    bed, log = await make_bed("a"), write("logs/app.log", '{"n":1}\n{"n":2}\n')
    wait = "read line" if at_the_end else f"until [ -e {tmp_path}/gate ]; do sleep 0.02; done"
    chain = {
        "read": ("file.read", {"path": log, "format": "jsonl", "follow": True}),
        "sum": ("aggregate", {"values": {"n": "sum(n)"}}),
        "encode": ("encode", {"format": "jsonl"}),
        "load": ("exec", {"command": ["sh", "-c", f"{wait}; exit 3"]}),
    }
    job = await bed.submit(
        {
            name: {"uses": uses, "with": options, "inputs": [*chain][:at][-1:], "worker": "a"}
            for at, (name, (uses, options)) in enumerate(chain.items())
        }
    )
    earlier = (await bed.until(job, lambda s: s.checkpoint and s.tasks["sum"].bytes_in)).checkpoint
    await bed.until(job, lambda status: status.checkpoint.number > earlier.number + 1)
    if at_the_end:
        with pytest.raises(RequestError, match="being kept"):
            await bed.client.cancel(job)
    (tmp_path / "gate").touch()
    status = await bed.client.wait(job)
    assert (status.state, status.undelivered, spooled(tmp_path)) == ("failed", True, b'{"n":3}\n')
    await bed.client.cancel(job, discard=True)
    assert not spooled(tmp_path)


@pytest.mark.slow
async def test_a_run_delivers_what_a_killed_one_took_from_its_command(write, out, eventually):
    script = "[ -e once ] && exit; touch once; while seq 3; do sleep 0.02; done"
    tasks = rolling(out, {"uses": "exec", "with": {"command": ["sh", "-c", script]}})
    tasks["write"]["with"]["roll"] = {"size": 600}
    command = *STREAMGRID, "run", write("p.yaml", {"tasks": tasks})
    run = await asyncio.create_subprocess_exec(*command)
    try:
        await eventually(lambda: any(out.glob("*.log")))
        await eventually(lambda: any(path.stat().st_size for path in out.glob(".*.part/*")))
    finally:
        run.kill()
        await run.wait()
    before = sum(path.stat().st_size for path in out.glob("*.log"))
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0
    lines = published(out)
    assert (len(lines) > before, lines.replace("1\n2\n3\n", "")) == (True, "")


@pytest.mark.slow
async def test_later_runs_keep_what_could_not_be_printed_until_one_is_fresh(write, tmp_path):
    log = write("logs/app.log", "one\n")
    read = {"uses": "file.read", "with": {"path": log, "follow": True}}
    pipeline = write(
        "p.yaml", {"tasks": {"read": read, "out": {"uses": "stdout", "inputs": ["read"]}}}
    )

    async def run(*flags, stdout=subprocess.PIPE):
        process = await asyncio.create_subprocess_exec(
            *STREAMGRID, "run", pipeline, *flags, stdout=stdout, stderr=subprocess.PIPE
        )
        if process.stdout:
            await process.stdout.readline()
            process.send_signal(signal.SIGINT)
        return (await process.communicate())[1], spooled(tmp_path / "state")

    with open("/dev/full", "wb") as full:
        assert (await run(stdout=full))[1] == b"one\n"
    said, kept = await run()
    assert (b"as --fresh does" in said, kept) == (True, b"one\n")
    assert (await run("--fresh"))[1] == b""

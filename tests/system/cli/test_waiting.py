"""Commands that wait for a coordinator or a worker, and what they say meanwhile."""

import asyncio
import subprocess

import pytest

from streamgrid import RequestError, new_token
from streamgrid.client import end_workers, pipe
from tests.testbed.cluster import STREAMGRID


@pytest.mark.slow
async def test_following_begins_while_the_coordinator_is_down(make_bed, cli, tmp_path):
    bed = await make_bed("a")
    job = await bed.submit({"t": {"uses": "usertasks:idle", "with": {"gate": tmp_path / "gate"}}})
    stranger = await cli("wait", job, env=bed.env | {"STREAMGRID_TOKEN": new_token()})
    assert (stranger.code, stranger.err.startswith("wrong token")) == (1, True)

    await bed.coordinator.stop()
    followers = [
        await asyncio.create_subprocess_exec(
            *STREAMGRID, command, job, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=bed.env
        )
        for command in ("wait", "logs")
    ]
    for follower in followers:
        assert (await follower.stderr.readline()).endswith(b"connection refused; trying again\n")
    await bed.start_coordinator()
    (tmp_path / "gate").touch()
    for follower in followers:
        printed = b"".join(await follower.communicate())
        assert (follower.returncode, b"succeeded" in printed) == (0, True)


@pytest.mark.slow
async def test_a_pipe_waits_a_while_for_a_worker_that_has_never_joined(make_bed, out, monkeypatch):
    bed = await make_bed("a")
    sending = await bed.start_pipe("--source-command=echo hello", "--output", out / "copy")
    assert b'waiting for worker "b", which has never' in await sending.process.stderr.readline()
    await bed.start_worker("b")
    assert (await sending.exited(), (out / "copy").read_text()) == (0, "hello\n")

    monkeypatch.setattr(end_workers, "_JOIN_WITHIN", 0.1)
    misspelt = pipe.PipeOptions("a", "bb", None, None, None, None, ("cat",), None, None, None)
    with pytest.raises(RequestError, match='no worker "bb"; did you mean "b"'):
        async with pipe.piping(bed.client, misspelt, print):
            pass


@pytest.mark.slow
async def test_run_shows_a_traceback_at_the_first_failure_and_not_at_each(cli, write):
    write("buggy.py", "from streamgrid import task\n@task\nasync def it(ctx):\n    1 / 0\n")
    pipeline = write("p.yaml", {"tasks": {"t": {"uses": "buggy:it"}}, "recovery": {"restarts": 2}})
    outcome = await cli("run", pipeline)
    _, first, rest = outcome.err.split("restarted from")
    assert 'File "buggy.py", line 4' in first
    assert "Traceback" not in rest.partition("failed after")[0]

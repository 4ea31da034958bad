"""`--max-time`, on real daemons."""

import signal

import pytest

from tests.testbed.cluster import copy_via_relays
from tests.testbed.files import sha256


@pytest.mark.slow
async def test_a_job_stops_in_time_and_goes_on_from_there(make_bed, write, long_source, out, cli):
    bed = await make_bed("a", "b")
    file = write("copy.yaml", {"tasks": copy_via_relays(long_source, out / "copy")})
    stopped = await cli("submit", file, "--wait", "--max-rate=1MB/s", "--max-time=2s", env=bed.env)
    assert stopped.code == 1
    assert "it reached its time limit of 2 s" in stopped.err
    assert f"--resume {stopped.out.strip()}" in stopped.err
    status = await bed.client.status("copy")
    assert (status.state, status.out_of_time, (out / "copy").exists()) == ("stopped", True, False)

    ended = await bed.client.wait(await bed.client.submit(file, resume="copy", max_time="1h"))
    assert (ended.state, ended.out_of_time) == ("succeeded", False)
    assert sha256(out / "copy") == sha256(long_source)


@pytest.mark.slow
async def test_a_pipe_ends_in_time_even_with_no_coordinator(make_bed, long_source, out):
    bed = await make_bed("a", "b")
    with long_source.open("rb") as file:
        limits = "--max-rate=1MB/s", "--max-time=8s"
        pipe = await bed.start_pipe(*limits, "--output", out / "copy", stdin=file)
    await pipe.until(lambda status: status.tasks["sink"].state == "running")
    await bed.coordinator.stop(signal.SIGKILL)
    assert await pipe.exited() == 1
    assert "it reached its time limit of 8 s\nto go on: run it again" in pipe.err
    await bed.start_coordinator()
    ended = await bed.client.wait("pipe")
    assert (ended.state, ended.out_of_time, (out / "copy").exists()) == ("failed", True, False)

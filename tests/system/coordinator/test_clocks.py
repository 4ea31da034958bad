"""A coordinator that is restarted with its clock an hour out."""

import asyncio

import pytest

from tests.testbed.cluster import PATIENCE

BEHIND = "the clock is behind the times that were stored; it is wrong now, or was then"
SKEW = "import time; true = time.time; time.time = lambda: true() + {}"


@pytest.mark.slow
@pytest.mark.parametrize("error", [-3600, 3600])
async def test_jobs_and_their_times_go_on(make_bed, write, monkeypatch, error):
    bed = await make_bed("a", "b")
    await bed.client.wait(ended := await bed.submit({"t": {"uses": "usertasks:echo"}}, "ended"))
    ticks = {"uses": "workloads:metronome", "with": {"rate": 20, "count": 10**6}}
    job = await bed.submit({"t": ticks})
    await bed.client.links(measure=True)
    # A checkpoint shows before it is on the disk, but by then the one before it is.
    before = await bed.until(job, lambda status: status.checkpoint and status.checkpoint.number > 1)
    await bed.coordinator.stop()
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(write("skew/sitecustomize.py", SKEW.format(error)).parent))
        await bed.start_coordinator()
    assert [each["event"] for each in bed.coordinator.events].count(BEHIND) == (error < 0)

    after = await bed.until(job, lambda s: s.checkpoint.number > before.checkpoint.number + 1)
    assert before.checkpoint.at < after.checkpoint.at <= after.elapsed < max(error, 0) + PATIENCE
    assert after.restarts == 0
    await bed.workers["b"].logged("joined", times=2)
    assert [0 <= link.age < PATIENCE for link in await bed.client.links(measure=True)] == [True] * 2
    await bed.submit({"t": {"uses": "usertasks:echo"}}, "new")
    assert [each.name for each in await bed.client.jobs()] == ["ended", "job", "new"]
    async with asyncio.timeout(PATIENCE):
        assert "succeeded" in [line.text async for line in bed.client.logs(ended, follow=True)][-1]

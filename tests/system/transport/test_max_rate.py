"""A job's own limit on its rate."""

import asyncio
import time

import pytest

from streamgrid.pipeline import job_limits
from streamgrid.protocol.rate_schedule import DAY, RateSchedule
from tests.testbed.cluster import PATIENCE, RELAY, copy_through_relay, copy_via_relays, relays_used
from tests.testbed.files import sha256

pytestmark = pytest.mark.slow


def received(status):
    return sum(channel.bytes_received for channel in status.channels)


async def rate_over(bed, job, seconds):
    """Both ends of the span are the moments at which new counters are first seen."""

    async def next_reading(after):
        old = await bed.until(job, lambda status: status.elapsed >= after and received(status))
        return await bed.until(job, lambda status: received(status) > received(old))

    start = await next_reading(0)
    end = await next_reading(start.elapsed + seconds)
    return (received(end) - received(start)) / (end.elapsed - start.elapsed)


async def test_streams_share_the_limit_and_it_is_not_taken_for_the_links(make_bed, tmp_path):
    bed, stop = await make_bed("a", "b", "r1"), tmp_path / "stop"
    read = {"uses": "workloads:noise", "with": {"until": stop}, "worker": "a"}
    sink = {"uses": "checksum", "inputs": [{"from": "read", "via": RELAY}], "worker": "b"}
    job = await bed.submit({"read": read, "one": sink, "other": sink}, max_rate="5MB/s")
    await bed.until(job, lambda status: "--max-rate of 5.0" in (status.tasks["read"].note or ""))
    async with asyncio.timeout(PATIENCE):  # a busy machine delays the data, and the counters too
        while await rate_over(bed, job, 2) != pytest.approx(5e6, rel=0.15):
            pass
    lines = (await bed.client.why(job)).lines
    assert lines[1].startswith("limit: the job's --max-rate of 5.0 MB/s on a")
    stop.touch()
    ended = await bed.client.wait(job)
    assert (ended.restarts, relays_used(ended)) == (0, set())
    assert received(ended) < 1.15 * 5e6 * ended.elapsed
    assert ended.tasks["one"].result == ended.tasks["other"].result == ended.tasks["read"].result
    assert not [link for link in await bed.client.links() if (link.bandwidth or 1e9) < 6e6]
    await bed.workers["a"].logged("runner stopped")
    assert not list((bed.state_dir / "workers/a").glob("pace-*"))


async def test_no_task_moves_to_escape_the_limit(bed, source, out):
    job = await bed.submit(
        copy_through_relay(source, out / "copy"),
        max_rate="100kbit/s",
        scheduler={"uses": "adaptive", "with": {"window": "2s"}},
    )
    blame = "the limit is the job's --max-rate"
    async with asyncio.timeout(PATIENCE):
        while not any(blame in each.reason for each in await bed.client.decisions(job)):
            await asyncio.sleep(0.1)
    status = await bed.until(job, lambda status: status.elapsed > 4)
    assert (status.migrations, status.aborted_migrations, status.restarts) == ([], [], 0)


async def test_a_copy_on_one_worker_follows_the_timetable(make_bed, source, out, monkeypatch):
    bed = await make_bed("a")
    tasks = copy_via_relays(source, out / "copy")
    tasks["write"] |= {"worker": "a", "inputs": ["read"]}
    lifted_at = int(time.time()) + 4
    schedule = RateSchedule(((0, 5e5), (DAY // 2, None)), ((0, DAY // 2 - lifted_at % DAY),))
    monkeypatch.setattr(job_limits, "parse_max_rate", lambda _: schedule)
    job = await bed.client.submit(bed.write("copy.yaml", {"tasks": tasks}), max_rate="a timetable")
    ended = await bed.client.wait(job)
    assert 0 < ended.submitted_at + ended.elapsed - lifted_at < 15, "at the limit, it takes 24 s"
    assert sha256(out / "copy") == sha256(source)

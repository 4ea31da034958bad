import signal

import pytest

from streamgrid import RequestError
from streamgrid.client.notifications import notifications

TASKS = """
from pathlib import Path

from streamgrid import Context, task

@task(movable=False)
async def count(ctx: Context, last: int, size: int = 0, done: str = "") -> None:
    for number in range(last):
        await ctx.notify(b"%d" % number + b" " * size)
    await ctx.notified()
    if done:
        Path(done).touch()
"""


async def submit(bed, **options):
    bed.write("teller.py", TASKS)
    return await bed.submit({"count": {"uses": "teller:count", "with": options}})


async def test_a_task_waits_until_the_client_has_handled_every_item(make_bed, tmp_path):
    bed, taken = await make_bed("a"), []
    job = await submit(bed, last=3, done=tmp_path / "done")
    with pytest.raises(RequestError, match='has no task "cuont"; did you mean "count"'):
        await anext(notifications(bed.client, job, "cuont"))
    async for item in notifications(bed.client, "job", "count"):
        await bed.until(job, lambda status: status.checkpoint)
        taken.append(item)
        assert not (tmp_path / "done").exists()
    assert taken == [b"0", b"1", b"2"]
    assert (await bed.client.status(job)).state == "succeeded"
    assert [item async for item in notifications(bed.client, job, "count")] == []


@pytest.mark.slow
async def test_no_item_is_lost_or_repeated_when_the_coordinator_restarts(make_bed):
    bed, taken = await make_bed("a"), []
    job = await submit(bed, last=100_000, size=200)
    async for item in notifications(bed.client, job, "count"):
        taken.append(int(item))
        if len(taken) == 30_000:
            await bed.coordinator.stop(signal.SIGKILL)
            await bed.start_coordinator()
    assert taken == list(range(100_000))


@pytest.mark.slow
async def test_the_items_of_a_restarted_task_follow_those_that_had_come(make_bed):
    bed, taken = await make_bed("a"), []
    job = await submit(bed, last=40, size=2**19)
    async for item in notifications(bed.client, job, "count"):
        taken.append(int(item))
        if len(taken) == 10:
            bed.workers["a"].runners()[0].kill()
    assert taken == [*range(len(taken) - 40), *range(40)]
    assert 10 <= len(taken) - 40 < 40

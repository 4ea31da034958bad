"""Keyed state on real daemons: copied ahead of a move, saved as changes, and dealt out anew."""

import json
import sqlite3
from contextlib import closing

import pytest

from streamgrid import RequestError

TASKS = """
import asyncio, os
from streamgrid import task

def visit(number):
    return {"user": f"u{number * 7919 % 3000}", "at": number / 100, "size": number % 97}

@task(role="source")
async def visits(ctx, until: str):
    ctx.never_ends()
    while not os.path.exists(until):
        first = ctx.state.get("next", 0)
        await ctx.emit([visit(number) for number in range(first, first + 200)])
        ctx.state["next"] = first + 200
        await ctx.wait(asyncio.sleep(0.02))
    return ctx.state["next"]

@task(event_time=True)
async def by_minute(ctx):
    seen, time = ctx.keyed(), ctx.event_time()
    ends = ctx.timers("ends", time)
    async for batch in ctx.input:
        for record, watermark in zip(batch, time.advance(each["at"] for each in batch)):
            assert record["at"] >= watermark
            end = record["at"] // 60 * 60 + 60
            seen.setdefault((record["user"], end), {"sizes": []})["sizes"].append(record["size"])
            seen[record["user"]] = "x" * 100
            ends.set(record["user"], end)
        rows = [(user, seen.pop((user, end))["sizes"]) for user, end in ends.due()]
        await ctx.emit([{"user": user, "n": len(each), "sum": sum(each)} for user, each in rows])
"""
VALUES = {"n": "count()", "sum": "sum(size)"}
MINUTES = {"size": "1min", "time_field": "at", "time_format": "s"}
BY_MINUTE = "SELECT user, count(*), sum(size) FROM visits GROUP BY user, CAST(at / 60 AS INT)"
KINDS = {
    "own task": ({"uses": "keyedtasks:by_minute", "key": ["user"]}, BY_MINUTE),
    "windows": (
        {"uses": "aggregate", "with": {"by": "user", "values": VALUES, "window": MINUTES}},
        BY_MINUTE,
    ),
    "sessions": (
        {
            "uses": "aggregate",
            "with": {"by": "user", "values": VALUES, "window": MINUTES | {"size": None, "gap": 31}},
        },
        "SELECT user, count(*), sum(size) FROM visits GROUP BY user",
    ),
}


@pytest.fixture
def pipeline(write, tmp_path, out):
    write("keyedtasks.py", TASKS)

    def pipeline(count, parallelism):
        source = {"uses": "keyedtasks:visits", "with": {"until": tmp_path / "stop"}, "worker": "a"}
        sink = {"uses": "file.write", "with": {"path": out / "table", "format": "jsonl"}}
        tasks = {
            "visits": source,
            "count": count | {"inputs": ["visits"], "parallelism": parallelism},
            "write": sink | {"inputs": ["count"], "worker": "a"},
        }
        recovery = {"checkpoint_every": "100ms"}
        return write("job.yaml", {"tasks": tasks, "recovery": recovery, "scheduler": "static"})

    return pipeline


def assert_table_is_sqlites(status, path, query):
    assert (status.state, status.warnings) == ("succeeded", []), status.error
    visit = {}
    exec(TASKS, visit)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE visits (user, at, size)")
        records = map(visit["visit"], range(status.tasks["visits"].result))
        database.executemany("INSERT INTO visits VALUES (:user, :at, :size)", records)
        expected = sorted(database.execute(query))
    rows = map(json.loads, path.read_text().splitlines())
    assert sorted((row["user"], row["n"], row["sum"]) for row in rows) == expected


async def move_and_kill(bed, job, task):
    start = await bed.until(job, lambda now: now.state == "running" and now.checkpoint)
    sent = start.tasks["visits"].bytes_out + 150_000
    status = await bed.until(job, lambda now: now.tasks["visits"].bytes_out > sent)
    target = "a" if status.tasks[task].worker == "b" else "b"
    await bed.client.migrate(job, task, target)
    moved = await bed.until(job, lambda now: now.tasks[task].worker == target)
    await bed.until(job, lambda now: now.checkpoint.number > moved.checkpoint.number + 1)
    bed.workers[target].runners()[0].kill()
    again = await bed.until(job, lambda now: now.restarts)
    await bed.until(job, lambda now: now.checkpoint.number > again.checkpoint.number)


@pytest.mark.slow
async def test_keyed_state_outlasts_a_move_and_a_kill(make_bed, pipeline, tmp_path, out):
    bed, (count, query) = await make_bed("a", "b"), KINDS["own task"]
    job = await bed.client.submit(pipeline(count, 1))
    await move_and_kill(bed, job, "count")
    assert list(bed.state_dir.rglob("count.*.log"))
    (tmp_path / "stop").touch()
    assert_table_is_sqlites(await bed.client.wait(job), out / "table", query)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "counts"), [("windows", (2, 5, 3)), ("own task", (1, 3, 2)), ("sessions", (2, 1))]
)
async def test_a_job_that_is_rescaled_under_moves_and_kills_gives_sqlites_table(
    make_bed, pipeline, tmp_path, out, kind, counts
):
    bed, (count, query), job = await make_bed("a", "b"), KINDS[kind], None
    for parallelism in counts:
        if job:
            await bed.client.stop(job)
        if job and kind == "own task" and parallelism == 2:
            with pytest.raises(RequestError, match="shared out by another key"):
                await bed.client.submit(pipeline(count | {"key": ["size"]}, 2), resume=job)
        job = await bed.client.submit(pipeline(count, parallelism), resume=job)
        await move_and_kill(bed, job, "count.1" if parallelism > 1 else "count")
    (tmp_path / "stop").touch()
    assert_table_is_sqlites(await bed.client.wait(job), out / "table", query)

"""Windows and keys, from the source to the files that a job leaves."""

import json

import pytest

from streamgrid import run_async
from tests.system.tasks.record_jobs import counting, jsonl, lines_of, reading, succeeded, writing

MINE = """
import asyncio
from streamgrid import task

@task(role="source")
async def send(ctx, times: list[int], linger: bool = False, endless: bool = False):
    if endless:
        ctx.never_ends()
    if not ctx.resumed:
        await ctx.emit([{"t": t} for t in times])
    if linger:
        await ctx.wait(asyncio.Event().wait())

@task
async def origins(ctx):
    seen = ctx.state.setdefault("seen", set())
    async for _ in ctx.input:
        seen.add((ctx.input.origin, ctx.input.instance))
    return sorted(seen)
"""


@pytest.fixture
def run(write):
    write("mine.py", MINE)

    async def run(**tasks):
        return await run_async(write("p.yaml", {"tasks": tasks}))

    return run


async def test_an_unsorted_file_has_no_late_records(run, write, out):
    path = write("in.jsonl", jsonl({"k": k, "t": t} for k in "ab" for t in (0, 10, 20)))
    status = await run(
        read=reading(path),
        count=counting("read", size=10, time_field="t", idle_timeout="1ms"),
        write=writing(out / "o", "count"),
    )
    assert [row["n"] for row in lines_of(out / "o")] == [1] * 6
    assert (status.warnings, [*out.iterdir()]) == ([], [out / "o"])


@pytest.mark.slow
async def test_each_file_of_a_glob_has_its_own_order_and_late_records_are_kept(run, write, out):
    write("in/1.jsonl", jsonl({"k": 1, "t": t} for t in (0, 900)))
    last = write("in/2.jsonl", jsonl({"k": 1, "t": t} for t in (1, 500, 2)))
    status = await run(
        read=reading(last.parent / "*.jsonl"),
        count=counting("read", size=10, time_field="t", lateness=5),
        write=writing(out / "o", "count"),
    )
    assert [row["n"] for row in lines_of(out / "o")] == [2, 1, 1]
    [late] = lines_of(kept := out / "o.count.rejects")
    assert (late["file"], late["line"], late["record"]) == (str(last), 3, {"k": 1, "t": 2})
    [warning] = status.warnings
    assert "1 late record" in warning
    assert "lateness: 9min would" in warning
    assert warning.endswith(str(kept))


@pytest.mark.slow
async def test_years_that_are_read_as_seconds_are_warned_of(run, write, out):
    status = await run(
        read=reading(write("in.jsonl", jsonl({"k": 1, "t": t} for t in (2023, 2024)))),
        count=counting("read", size="1y", time_field="t"),
        write=writing(out / "o", "count"),
    )
    assert ['"t" looks like years' in each for each in status.warnings] == [True]


@pytest.mark.parametrize("endless", [True, pytest.param(False, marks=pytest.mark.slow)])
async def test_windows_of_windows_close_while_a_live_source_runs(make_bed, write, out, endless):
    bed = await make_bed("b")
    write("mine.py", MINE)
    options = {"times": [1, 15, 25, 35], "linger": True, "endless": endless}
    tasks = {
        "send": {"uses": "mine:send", "with": options},
        "short": counting("send", size=10, time_field="t"),
        "long": counting("short", size=20, time_field="window_start"),
        "write": writing(out / "o", "long"),
    }
    await bed.until(await bed.submit(tasks), lambda status: status.tasks["write"].bytes_in)


@pytest.mark.slow
async def test_with_nowhere_to_keep_it_a_late_record_fails_the_job(make_bed, write):
    bed = await make_bed("b")
    write("mine.py", MINE)
    tasks = {
        "send": {"uses": "mine:send", "with": {"times": [50, 1]}},
        "count": counting("send", size=10, time_field="t", lateness=0),
        "sink": {"uses": "mine:origins", "inputs": ["count"]},
    }
    status = await bed.client.wait(await bed.submit(tasks))
    assert status.state == "failed"
    assert "lateness: 49s" in status.error
    assert "rejects: /PATH" in status.error
    del tasks["count"]["with"]["window"]["lateness"]
    await succeeded(bed, await bed.submit(tasks, "again"))


@pytest.mark.parametrize("record", [{"id": 1}, {"customer": None}])
@pytest.mark.slow
async def test_a_key_that_one_input_lacks_fails_the_job(run, write, record):
    status = await run(
        orders=reading(write("orders.jsonl", jsonl([{"x": 1}, {"customer": 1}]))),
        customers=reading(write("customers.jsonl", json.dumps(record))),
        join={
            "uses": "mine:origins",
            "inputs": ["orders", "customers"],
            "parallelism": 2,
            "key": "customer",
        },
    )
    if "customer" in record:
        assert (status.state, status.warnings) == ("succeeded", [])
    else:
        assert '"customers" has no field "customer", which is the key of "join"' in status.error


@pytest.mark.slow
async def test_the_origin_is_the_name_in_the_pipeline(run):
    status = await run(
        send={"uses": "mine:send", "with": {"times": [1]}, "parallelism": 2},
        sink={"uses": "mine:origins", "inputs": ["send"]},
    )
    assert status.tasks["sink"].result == [("send", "send.0"), ("send", "send.1")]

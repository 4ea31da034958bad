"""`sql` and Parquet on real daemons."""

import random

import duckdb
import pytest

from streamgrid import run_async
from tests.system.tasks.record_jobs import lines_of, succeeded, writing

VALUES = """
    count(*) AS requests, count(*) FILTER (status >= 500) AS errors,
    quantile_cont(bytes, 0.95) AS p95, count(DISTINCT client) AS clients
"""
ENDLESS = """
import asyncio
from streamgrid import task

@task(role="source")
async def send(ctx):
    ctx.never_ends()
    await ctx.wait(asyncio.Event().wait())
"""


@pytest.mark.slow
async def test_an_access_log_through_a_move_and_kills_equals_duckdb(bed, write, out, tmp_path):
    dice, gate = random.Random(1), tmp_path / "gate"
    rows = [
        (
            n // 10,
            f"10.0.0.{dice.randrange(200)}",
            dice.choice([200, 200, 503]),
            dice.randrange(999),
        )
        for n in range(30_000)
    ]
    log = "".join(
        f'{client} - - [01/Mar/2026:12:{t // 60:02}:{t % 60:02} +0000] "GET / HTTP/1.1" '
        f'{status} {size} "-" "curl"\n'
        for t, client, status, size in rows
    )
    window = {"size": "10s", "time_field": "time", "lateness": 0}
    roll = {"period": "2min", "time_field": "time"}
    trickle = {"path": write("access.log", log), "gate": gate}
    tasks = {
        "read": {"uses": "usertasks:trickle", "with": trickle, "worker": "a"},
        "lines": {"uses": "decode", "with": {"format": "lines"}, "inputs": ["read"], "worker": "a"},
        "logs": {"uses": "parse", "with": {"format": "combined"}, "inputs": ["lines"]}
        | {"worker": "a"},
        "ask": {
            "uses": "sql",
            "with": {"query": f"SELECT {VALUES} FROM logs", "window": window},
            "inputs": ["logs"],
            "labels": {"role": "relay"},
        },
        "table": writing(out / "table.parquet", "ask", "parquet"),
        "archive": writing(out / "{seq}.pq", "logs", "parquet", roll=roll),
    }
    job = await bed.submit(tasks, scheduler="static", recovery={"checkpoint_every": 0.1})

    async def until_saved_anew():
        now = await bed.client.status(job)
        return await bed.until(
            job, lambda then: then.checkpoint and then.checkpoint.at > now.elapsed
        )

    status = await bed.until(job, lambda status: status.tasks["table"].bytes_in)
    target = {"r1": "r2", "r2": "r1"}[status.tasks["ask"].worker]
    await bed.client.migrate(job, "ask", target)
    for restarts, victim in enumerate([target, "b"], 1):
        await until_saved_anew()
        bed.workers[victim].runners()[-1].kill()
        await bed.until(job, lambda status, restarts=restarts: status.restarts >= restarts)
    gate.touch()
    status = await succeeded(bed, job)

    lines = ["t,client,status,bytes", *(",".join(map(str, row)) for row in rows)]
    csv = write("rows.csv", "\n".join(lines))
    with duckdb.connect() as database:

        def answer(query):
            return database.execute(query).fetchall()

        start = "epoch(TIMESTAMP '2026-03-01 12:00:00')"
        assert answer(
            f"SELECT epoch(window_start) - {start}, * EXCLUDE (window_start, window_end)"
            f" FROM '{out}/table.parquet'"
        ) == answer(f"SELECT t // 10 * 10, {VALUES} FROM '{csv}' GROUP BY 1 ORDER BY 1")
        assert rows == answer(
            f"SELECT epoch(time) - {start}, client, status, bytes FROM read_parquet('{out}/*.pq')"
        )
    assert (len(status.migrations), status.warnings) == (1, [])
    assert [each for each in out.iterdir() if each.name.startswith(".")] == []


@pytest.mark.slow
async def test_instances_answer_for_their_own_keys(write, out):
    path = write("in.csv", "k,x\n" + "".join(f"{n % 5},{n}\n" for n in range(100)))
    query = "SELECT k, median(x) AS m FROM read GROUP BY k"
    tasks = {
        "read": {"uses": "file.read", "with": {"path": path, "format": "csv"}},
        "ask": {"uses": "sql", "with": {"query": query}, "inputs": ["read"]}
        | {"parallelism": 2, "key": "k"},
        "write": writing(out / "o", "ask"),
    }
    status = await run_async(write("p.yaml", {"tasks": tasks}))
    assert status.state == "succeeded", status.error
    assert sorted((row["k"], row["m"]) for row in lines_of(out / "o")) == [
        (k, 47.5 + k) for k in range(5)
    ]


@pytest.mark.slow
async def test_an_endless_input_needs_a_window(write):
    write("mine.py", ENDLESS)
    tasks = {
        "send": {"uses": "mine:send"},
        "keep": {"uses": "filter", "with": {"where": "x"}, "inputs": ["send"]},
        "ask": {"uses": "sql", "with": {"query": "FROM keep"}, "inputs": ["keep"]},
    }
    status = await run_async(write("p.yaml", {"tasks": tasks}))
    assert "never ends, so its query would never run; add a window" in status.error

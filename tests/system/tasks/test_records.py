"""Record pipelines on real daemons."""

import csv
import random
import sqlite3
from collections import defaultdict

import pytest

from tests.system.tasks.record_jobs import counting, jsonl, lines_of, reading, succeeded, writing


@pytest.mark.slow
async def test_keyed_windows_through_moves_and_kills_equal_sqlite(bed, write, out, tmp_path):
    dice, gate = random.Random(5), tmp_path / "gate"
    rows = [
        (n // 20 + dice.randrange(5), f"h{dice.randrange(30)}", dice.choice([None, *range(50)]))
        for n in range(60_000)
    ]
    tasks = {}
    for site, own in (("a", rows[::2]), ("b", rows[1::2])):
        path = write(f"{site}.jsonl", jsonl({"t": t, "host": host, "x": x} for t, host, x in own))
        source = {"uses": "usertasks:trickle", "with": {"path": path, "gate": gate}}
        tasks[f"read-{site}"] = source | {"worker": site}
        parse = {"uses": "decode", "with": {"format": "jsonl"}, "inputs": [f"read-{site}"]}
        tasks[site] = parse | {"worker": site}
    tallies = {
        "n": "count()",
        "total": "sum(x)",
        "low": "min(x)",
        "high": "max(x)",
        "mean": "mean(x)",
    }
    options = {
        "by": "host",
        "values": tallies,
        "window": {"size": 10, "time_field": "t", "lateness": 5},
    }
    spread = {"parallelism": 2, "labels": {"role": "relay"}}
    tasks["keep"] = {"uses": "filter", "with": {"where": "x != 7"}, "inputs": ["a", "b"], **spread}
    tasks["sum"] = {"uses": "aggregate", "with": options, "inputs": ["keep"], **spread}
    tasks["write"] = writing(out / "table.csv", "sum", "csv")
    job = await bed.submit(tasks, scheduler="static", recovery={"checkpoint_every": 0.1})

    for restarts, name in enumerate(["sum.0", "keep.1"]):

        def is_under_way(status, restarts=restarts):
            running = all(
                status.tasks[each].state == "running"
                for each in ("sum.0", "sum.1", "keep.0", "keep.1")
            )
            return running and status.restarts >= restarts and status.tasks["write"].bytes_in

        status = await bed.until(job, is_under_way)
        await bed.client.migrate(
            job, name, target := {"r1": "r2", "r2": "r1"}[status.tasks[name].worker]
        )
        moved = await bed.client.status(job)
        await bed.until(
            job,
            lambda status, moved=moved: status.checkpoint and status.checkpoint.at > moved.elapsed,
        )
        bed.workers[target].runners()[-1].kill()
    await bed.until(job, lambda status: status.restarts >= 2)
    gate.touch()
    status = await succeeded(bed, job)

    with sqlite3.connect(":memory:") as database:
        database.execute("create table events (t, host, x)")
        database.executemany("insert into events values (?, ?, ?)", rows)
        expected = database.execute(
            "select strftime('%Y-%m-%dT%H:%M:%SZ', t / 10 * 10, 'unixepoch'), host,"
            " count(), sum(x), min(x), max(x), avg(x) from events where x is not 7 group by 1, 2"
        ).fetchall()
    with (out / "table.csv").open() as file:
        table = [[start, *rest] for start, _, *rest in csv.reader(file)][1:]
    assert sorted(table) == sorted(
        ["" if cell is None else str(cell) for cell in row] for row in expected
    )
    assert (len(status.migrations), status.warnings) == (2, [])


@pytest.mark.slow
async def test_instances_run_in_their_own_processes_and_equal_keys_meet(make_bed, write, out):
    bed, keys = await make_bed("a", "b"), ["a", None, 1, 1.0, *range(2, 30)] * 5
    for part in range(2):
        source = write(f"in/{part}.jsonl", jsonl({"k": key} for key in keys))
    tasks = {
        "read": reading(source.parent / "*.jsonl") | {"parallelism": 2},
        "tag": {
            "uses": "map",
            "with": {"function": "usertasks:whereabouts"},
            "inputs": ["read"],
            "parallelism": 3,
            "key": "k",
            "worker": "a",
        },
        "write": writing(out / "o", "tag"),
    }
    await succeeded(bed, await bed.submit(tasks))
    homes = defaultdict(set)
    for record in (records := lines_of(out / "o")):
        homes[record["k"]].add(record["pid"])
    assert len(records) == 2 * len(keys)
    assert {len(pids) for pids in homes.values()} == {1}
    assert len(set.union(*homes.values())) == 3


@pytest.mark.slow
async def test_a_slow_function_stops_with_its_backlog_and_is_rescaled(make_bed, write, out):
    """At its slow pace the function would need minutes for what is on its way to it."""
    bed, brake, count = await make_bed("a", "b"), write("brake", ""), 30_000
    records = ({"n": n, "k": n % 9, "brake": str(brake)} for n in range(count))
    tasks = {
        "read": reading(write("in.jsonl", jsonl(records))),
        "write": writing(out / "o", "call"),
    }

    async def submit(earlier, **instances):
        call = {"uses": "map", "with": {"function": "usertasks:dawdle"}, "inputs": ["read"]}
        pipeline = bed.write("job.yaml", {"tasks": tasks | {"call": call | instances}})
        return await bed.client.submit(pipeline, resume=earlier)

    job, written = None, 0
    for parallelism in (1, 2):
        job = await submit(job, parallelism=parallelism)
        await bed.until(job, lambda now, written=written: now.tasks["write"].bytes_in > written)
        written = (await bed.client.stop(job)).tasks["write"].bytes_in
    brake.unlink()
    await succeeded(bed, await submit(job, parallelism=3, key="k"))
    assert sorted(record["n"] for record in lines_of(out / "o")) == [*range(count)]


async def test_sums_taken_before_the_exchange_add_up(make_bed, write, out):
    bed = await make_bed("a", "b")
    write("in/0.jsonl", jsonl({"k": n % 3, "x": n} for n in range(3000)))
    source = write("in/1.jsonl", jsonl([{"k": 0, "x": 0.5}, {"k": 1, "x": "bad"}]))
    options = {"by": "k", "values": {"x": "sum(x)"}, "on_error": "skip"}
    tasks = {
        "read": reading(source.parent / "*.jsonl") | {"parallelism": 2},
        "sum": {"uses": "aggregate", "with": options, "inputs": ["read"], "parallelism": 2},
        "write": writing(out / "o", "sum"),
    }
    status = await succeeded(bed, await bed.submit(tasks))
    totals = {k: sum(range(k, 3000, 3)) + (k == 0) / 2 for k in range(3)}
    assert {row["k"]: row["x"] for row in lines_of(out / "o")} == totals
    assert [each["line"] for each in lines_of(out / "o.sum.rejects")] == [2]
    assert status.tasks["sum.0"].bytes_in + status.tasks["sum.1"].bytes_in < 1000


@pytest.mark.slow
async def test_windows_close_when_one_input_is_silent_and_then_all(make_bed, out, tmp_path):
    bed, more, end = await make_bed("a", "b"), tmp_path / "more", tmp_path / "end"
    steps = [
        [{"k": "x", "t": 1}, {"k": "x", "t": 15}],
        more,
        [{"k": "x", "t": 2}, {"k": "x", "t": 25}],
        end,
    ]
    tasks = {
        "busy": {"uses": "usertasks:script", "with": {"steps": steps}, "worker": "a"},
        "mute": {"uses": "usertasks:script", "with": {"steps": [end]}, "worker": "a"},
        "both": {"uses": "relay", "inputs": ["busy", "mute"]},
        "count": counting("both", size=10, time_field="t", idle_timeout=0.3),
        "lines": {
            "uses": "map",
            "with": {"set": {"line": "str(n)"}},
            "inputs": ["count"],
            "worker": "b",
        },
        "text": {"uses": "encode", "with": {"format": "lines"}, "inputs": ["lines"], "worker": "b"},
        "write": writing(out / "o", "text", "bytes"),
    }
    job = await bed.submit(tasks)
    await bed.until(job, lambda status: status.tasks["text"].bytes_out == len("1\n1\n"))
    more.touch()
    end.touch()
    status = await succeeded(bed, job)
    assert (out / "o").read_text() == "1\n1\n1\n"
    assert status.tasks["count"].late == 1
    assert "left 1 late record" in status.warnings[0]
    assert [each["record"] for each in lines_of(out / "o.count.rejects")] == [{"k": "x", "t": 2}]


@pytest.mark.slow
async def test_a_stalled_link_makes_nothing_late(make_bed, out, tmp_path):
    bed, gate = await make_bed("a", "b", rate=1e7), tmp_path / "gate"
    tasks = {
        site: {"uses": "usertasks:clock", "with": {"key": site, "gate": gate}, "worker": site}
        for site in "ab"
    }
    tasks["count"] = counting("a", "b", size=10, time_field="t", idle_timeout=0.5) | {"worker": "b"}
    job = await bed.submit(tasks | {"write": writing(out / "o", "count")}, scheduler="static")
    status = await bed.until(job, lambda status: status.tasks["write"].bytes_in)
    with bed.links.silenced("a", ["b"]):
        await bed.until(job, lambda later: later.elapsed > status.elapsed + 2)
    gate.touch()
    status = await succeeded(bed, job)
    assert status.tasks["count"].late == 0
    assert sum(row["n"] for row in lines_of(out / "o")) == sum(
        status.tasks[site].result for site in "ab"
    )


@pytest.mark.slow
async def test_windows_of_arrival_time_close_while_nothing_arrives(make_bed, out, tmp_path):
    bed, end = await make_bed("b"), tmp_path / "end"
    tasks = {
        "send": {"uses": "usertasks:script", "with": {"steps": [[{"k": 1}] * 3, end]}},
        "count": counting("send", size=0.2),
        "write": writing(out / "o", "count"),
    }
    await bed.until(job := await bed.submit(tasks), lambda status: status.tasks["write"].bytes_in)
    end.touch()
    await succeeded(bed, job)
    assert [row["n"] for row in lines_of(out / "o")] == [3]


@pytest.mark.slow
async def test_a_bad_record_fails_with_its_line_or_is_set_aside(make_bed, write, out):
    bed = await make_bed("a", "b")
    source = write("in.jsonl", jsonl([{"n": 1}, {"n": 0}, {"n": 4}]))

    def pipeline(**options):
        return {
            "read": reading(source),
            "invert": {
                "uses": "map",
                "with": {"set": {"line": "str(1 / n)"}, **options},
                "inputs": ["read"],
            },
            "write": writing(out / "o", "invert"),
        }

    status = await bed.client.wait(await bed.submit(pipeline()))
    assert (status.state, status.restarts) == ("failed", 0)
    assert f"{source}:2: `str(1 / n)` failed where n is 0" in status.error
    status = await succeeded(bed, await bed.submit(pipeline(on_error="skip")))
    assert [record["line"] for record in lines_of(out / "o")] == ["1.0", "0.25"]
    [reject] = lines_of(out / "o.invert.rejects")
    assert (reject["file"], reject["line"], reject["record"]) == (str(source), 2, {"n": 0})
    assert status.warnings == [f'task "invert" skipped 1 bad record; see b:{out}/o.invert.rejects']
    assert len(list(out.iterdir())) == 2


@pytest.mark.slow
async def test_a_writer_keeps_its_own_rejects_and_a_misspelt_field_is_pointed_out(
    make_bed, write, out
):
    bed = await make_bed("a", "b")
    tasks = {
        "read": reading(write("in.jsonl", jsonl([{"line": "a"}, {"line": 2}]))),
        "keep": {"uses": "filter", "with": {"where": "lien != 'x'"}, "inputs": ["read"]},
        "write": writing(out / "o", "keep", "lines", on_error="skip"),
    }
    status = await succeeded(bed, await bed.submit(tasks))
    assert (out / "o").read_text() == "a\n"
    assert [each["line"] for each in lines_of(out / "o.write.rejects")] == [2]
    assert 'no record with a value for "lien"' in status.warnings[0]


@pytest.mark.slow
async def test_a_selective_filter_ends_up_before_the_slow_link(make_bed, write, out):
    bed = await make_bed("a", "b", rate=300e3)
    source = write("in.jsonl", jsonl({"n": n, "pad": "x" * 100} for n in range(100_000)))
    tasks = {
        "read": reading(source),
        "keep": {"uses": "filter", "with": {"where": "n % 20 == 0"}, "inputs": ["read"]},
        "write": writing(out / "o", "keep"),
    }
    assert (await succeeded(bed, await bed.submit(tasks))).tasks["keep"].worker == "a"
    assert len(lines_of(out / "o")) == 5000

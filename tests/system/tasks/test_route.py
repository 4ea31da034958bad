"""`route` on real daemons, in pipelines that are given as dicts."""

from collections import Counter
from pathlib import Path

import pytest

import streamgrid
from tests.system.tasks.record_jobs import jsonl, lines_of, succeeded, writing

ROUTES = [
    {"name": "third", "condition": "n % 3 == 0"},
    {"name": "even", "condition": "n % 2 == 0"},
]


@pytest.mark.slow
async def test_each_record_takes_one_route_through_a_move_and_a_resume(bed, write, out, tmp_path):
    records = [{"n": n, "t": n // 100, "k": n % 7} for n in range(60_000)]
    source = {"path": write("in.jsonl", jsonl(records)), "gate": (gate := tmp_path / "gate")}
    window = {"size": 10, "time_field": "t"}
    spread = {"parallelism": 2, "labels": {"role": "relay"}}
    rest = [{"from": f"split.{name}", "via": {"role": "relay"}} for name in ("even", "_unmatched")]
    tasks = {
        "read": {"uses": "usertasks:trickle", "with": source, "worker": "a"},
        "decode": {"uses": "decode", "with": {"format": "jsonl"}, "inputs": ["read"]},
        "split": {"uses": "route", "with": {"routes": ROUTES}, "inputs": ["decode"], **spread},
        "count": {
            "uses": "aggregate",
            "with": {"by": "k", "values": {"n": "count()"}, "window": window},
            "inputs": ["split.third"],
            **spread,
        },
        "counts": writing(out / "counts", "count"),
        "rest": writing(out / "rest", "split") | {"inputs": rest},
    }
    job = await bed.submit(tasks, scheduler="static")
    status = await bed.until(job, lambda status: status.tasks["counts"].bytes_in)
    await bed.client.migrate(
        job, "split.0", {"r1": "r2", "r2": "r1"}[status.tasks["split.0"].worker]
    )
    await bed.client.stop(job)
    gate.touch()
    job = await bed.client.submit(bed.write("job.yaml", {"tasks": tasks}), resume=job)
    assert (await succeeded(bed, job)).warnings == []

    thirds = Counter((each["t"] // 10, each["k"]) for each in records[::3])
    counts = [(row["k"], row["n"]) for row in lines_of(out / "counts")]
    assert sorted(counts) == sorted((key, count) for (_, key), count in thirds.items())
    assert sorted(row["n"] for row in lines_of(out / "rest")) == [n for n in range(60_000) if n % 3]


@pytest.mark.slow
async def test_a_dict_is_run_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("n,ip\n1,a\n3,b\n")
    Path("twice.py").write_text("def twice(record):\n    return [record, record]\n")
    tasks = {
        "read": {"uses": "file.read", "with": {"path": Path("in.csv"), "format": "csv"}},
        "hide": {"uses": "map", "with": {"drop": "ip"}, "inputs": ["read"]},
        "split": {"uses": "route", "with": {"routes": ROUTES}, "inputs": ["hide"]},
        "twice": {"uses": "map", "with": {"function": "twice:twice"}, "inputs": ["split.third"]},
    }
    for name, source in {"a": "twice", "b": "split.even", "c": "split._unmatched"}.items():
        options = {"path": f"{name}.csv", "format": "csv"}
        tasks[name] = {"uses": "file.write", "with": options, "inputs": [source]}
    status = await streamgrid.run_async({"tasks": tasks})
    assert (status.state, status.warnings) == ("succeeded", [])
    assert [Path(f"{name}.csv").read_text() for name in "abc"] == ["n\n3\n3\n", "n\n", "n\n1\n"]

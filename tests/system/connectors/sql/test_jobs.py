"""`sql.write` in real jobs."""

import json
import sqlite3
from contextlib import closing

import pytest

from streamgrid import ConfigError
from tests.chaos import database as chaos
from tests.testbed.cluster import Bed

pytestmark = pytest.mark.slow


def lines(numbers):
    return "".join(json.dumps({"n": n}) + "\n" for n in numbers)


def tasks(log, url, follow=False, **land):
    read = {"path": log, "format": "jsonl", "follow": follow}
    return {
        "read": {"uses": "file.read", "with": read, "worker": "a"},
        "land": {"uses": "sql.write", "with": {"url": url, "table": "t"}, "inputs": ["read"]}
        | land,
    }


async def test_a_sample_of_the_chaos_series(postgres, tmp_path):
    assert await chaos.run(tmp_path, postgres, seed=1, rounds=2) == []


async def test_instances_go_through_an_outage_a_move_a_stop_and_a_cancel(
    postgres, make_bed, eventually
):
    def append(numbers):
        with log.open("a") as file:
            file.write(lines(numbers))

    def written():
        return [n for (n,) in postgres.query("SELECT n FROM t ORDER BY n")]

    bed = await make_bed("a", "b")
    log = bed.write("log", lines(range(100)))
    postgres.stop()
    try:
        job = await bed.submit(
            tasks(log, postgres.url, follow=True, parallelism=2, key="n"),
            recovery={"checkpoint_every": "100ms"},
        )
        status = await bed.until(
            job, lambda now: now.checkpoint and "reach" in str(now.waiting_for)
        )
        assert postgres.url not in str(status)
        await bed.client.migrate(
            job, "land.0", "a" if status.tasks["land.0"].worker == "b" else "b"
        )
        await bed.client.stop(job)
    finally:
        postgres.start()
    append(range(100, 200))
    job = await bed.client.submit(bed.folder / "job.yaml", resume=job)
    await eventually(lambda: postgres.query("SELECT to_regclass('t')") != [(None,)])
    await eventually(lambda: len(written()) >= 200)
    await bed.client.cancel(job)
    assert ((await bed.client.wait(job)).restarts, written()) == (0, list(range(200)))


async def test_a_stop_leaves_no_row_behind(postgres, make_bed, eventually):
    postgres.query("CREATE TABLE t (n int, mark int)")
    bed = await make_bed("a")
    bed.write("numbered.py", chaos.SOURCE)
    read = {"uses": "numbered:rows", "with": {"until": bed.folder / "end"}}
    job = await bed.submit(tasks(None, postgres.url) | {"read": read})
    await eventually(lambda: postgres.query("TABLE t"))
    await bed.client.stop(job)
    [(count,)] = postgres.query("SELECT count(*) FROM t")
    bed.write("end", "")
    status = await bed.client.wait(await bed.client.submit(bed.folder / "job.yaml", resume=job))
    assert status.tasks["read"].result["count"] == count == len(postgres.query("TABLE t"))


async def test_a_job_that_failed_on_its_last_row_can_be_resumed(postgres, make_bed):
    postgres.query("CREATE TABLE t (n int CHECK (n < 9))")
    bed = await make_bed("a")
    log, rejects = bed.write("log", lines(range(10))), bed.folder / "rejects"
    failed = await bed.client.wait(await bed.submit(tasks(log, postgres.url)))
    assert (failed.state, failed.resumable, failed.restarts) == ("failed", True, 0)
    assert "violates check constraint" in failed.error
    skipping = tasks(log, postgres.url, on_error="skip", rejects=rejects, worker="a")
    job = await bed.client.submit(bed.write("job.yaml", {"tasks": skipping}), resume=failed.id)
    assert (await bed.client.wait(job)).state == "succeeded"
    assert postgres.query("SELECT count(*) FROM t") == [(9,)]
    assert json.loads(rejects.read_text())["record"] == {"n": 9}


async def test_under_run_a_sqlite_path_starts_at_the_pipeline(cli, write, tmp_path):
    write("job/log", lines([1]))
    done = await cli("run", write("job/job.yaml", {"tasks": tasks("log", "sqlite:///logs.db")}))
    assert done.code == 0, done.err
    with closing(sqlite3.connect(tmp_path / "job/logs.db")) as connection:
        assert connection.execute("SELECT n FROM t").fetchall() == [(1,)]


async def test_a_sqlite_file_keeps_to_its_worker_and_its_root(tmp_path, out):
    async with Bed(tmp_path, {"a": {}}, flags={"a": [f"--root={out}"]}) as bed:
        (log := out / "log").write_text(lines([1]))
        (out / "link.db").symlink_to(tmp_path / "outside.db")
        with pytest.raises(ConfigError, match=r"(?s)needs worker: NAME|relative path"):
            await bed.submit(tasks(log, "sqlite:///relative.db"))
        job = await bed.submit(tasks(log, f"sqlite:///{out}/link.db", worker="a"))
        assert "outside the worker's --root" in (await bed.client.wait(job)).error
        job = await bed.submit(tasks(log, f"sqlite:///{out}/in.db", worker="a"))
        assert (await bed.client.wait(job)).state == "succeeded"
    assert not (tmp_path / "outside.db").exists()
    with closing(sqlite3.connect(out / "in.db")) as connection:
        assert connection.execute("SELECT n FROM t").fetchall() == [(1,)]

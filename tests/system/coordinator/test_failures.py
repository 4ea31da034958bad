"""Each failure names its cause, harms no other job, and leaves no output."""

import os

import pytest

from tests.testbed.cluster import RELAY, copy_through_relay

NO_RESTARTS = {"restarts": 0, "checkpoint_every": "1h"}


@pytest.fixture
async def bed(make_bed):
    return await make_bed("a", "r1", "b")


async def failure(bed, tasks, **pipeline):
    status = await bed.client.wait(await bed.submit(tasks, recovery=NO_RESTARTS, **pipeline))
    assert status.state == "failed"
    return status.error


@pytest.mark.slow
async def test_files_that_cannot_be_used(bed, source, out, write, tmp_path):
    taken, copy = write("taken", "precious"), out / "copy"
    os.mkfifo(tmp_path / "pipe")
    for read, written, cause in [
        (out / "absent", copy, f"cannot read a:{out}/absent: no such file or directory"),
        (out, copy, "it is a folder"),
        (tmp_path / "pipe", copy, "not a regular file"),
        (
            source,
            out / "no" / "copy",
            f"cannot write b:{out}/no/copy: the folder {out}/no does not",
        ),
        (source, taken / "copy", "not a directory"),
        (source, out, "it is a folder"),
        (source, tmp_path / "pipe", "not a regular file"),
        (source, taken, "already exists; remove it, or set if_exists"),
    ]:
        assert cause in await failure(bed, copy_through_relay(read, written))
        assert list(out.iterdir()) == []
    assert taken.read_text() == "precious"


@pytest.mark.parametrize("worker", ["a", "b"])
@pytest.mark.slow
async def test_an_output_that_is_the_input_under_another_name(bed, write, out, worker):
    source = write("tiny", "the only copy")
    (out / "alias").symlink_to(source)
    tasks, before = copy_through_relay(source, None), source.stat()
    tasks["write"] |= {"worker": worker, "with": {"path": out / "alias", "if_exists": "replace"}}
    assert "is also the" in await failure(bed, tasks)
    assert (source.stat().st_ino, source.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.slow
async def test_a_file_size_limit_under_the_sink(make_bed, source, out):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit to make a worker's writes fail")
    bed = await make_bed("a", "r1", "b")
    resource.prlimit(bed.workers["b"].process.pid, resource.RLIMIT_FSIZE, (10**6, 10**6))
    assert f"cannot write b:{out}/copy: file too large" in await failure(
        bed, copy_through_relay(source, out / "copy")
    )
    assert list(out.iterdir()) == []


@pytest.mark.slow
async def test_files_that_change_under_a_running_job(make_bed, source, out):
    bed = await make_bed("a", "r1", "b", rate=1e9)
    for meddle, cause in [
        (lambda: os.truncate(source, 10**7), "changed while it was being read"),
        (lambda: (out / "copy").write_text("theirs"), "something else created it meanwhile"),
    ]:
        bed.links.set("r1", "b", 10**6)
        job = await bed.submit(copy_through_relay(source, out / "copy"))
        await bed.until(job, lambda status: status.tasks["write"].bytes_in)
        meddle()
        bed.links.changed.clear()
        assert cause in (await bed.client.wait(job)).error
    assert [path.read_text() for path in out.iterdir()] == ["theirs"]


async def test_a_sink_that_has_all_its_data_publishes_nothing_if_another_branch_fails(
    bed, source, out, tmp_path
):
    audit = {
        "uses": "usertasks:fail_at_end",
        "inputs": ["read"],
        "with": {"gate": tmp_path / "gate"},
    }
    job = await bed.submit(
        copy_through_relay(source, out / "copy") | {"audit": audit}, recovery=NO_RESTARTS
    )
    await bed.until(job, lambda status: "before it commits" in (status.tasks["write"].note or ""))
    (tmp_path / "gate").touch()
    status = await bed.client.wait(job)
    assert (
        'task "audit" on worker "a" failed: ValueError: the figures do not add up' in status.error
    )
    assert 'File "usertasks.py", line' in status.error
    assert "runner/instance/driver.py" not in status.error
    assert list(out.iterdir()) == []


@pytest.mark.slow
async def test_tasks_that_misbehave_fail_their_own_job_only(make_bed, tmp_path):
    bed = await make_bed("a")
    bystander = await bed.submit(
        {"t": {"uses": "usertasks:idle", "with": {"gate": tmp_path / "gate"}}}, "other"
    )
    feed = {"uses": "usertasks:numbers", "with": {"count": 1}}
    text = {"uses": "usertasks:echo", "with": {"value": "text"}}
    for tasks, cause in [
        ({"t": {"uses": "usertasks:exits"}}, "SystemExit: 3"),
        ({"t": {"uses": "usertasks:forgets_to_await"}}, "without awaiting it"),
        (
            {
                "s": {"uses": "usertasks:leaves_an_emit_behind"},
                "t": {"uses": "checksum", "inputs": ["s"]},
            },
            "await it before returning",
        ),
        (
            {"s": {"uses": "usertasks:large_result"}}
            | {
                f"t{n}": {"uses": "usertasks:echo", "needs": {"value": "s"}, "worker": "a"}
                for n in range(17)
            },
            "cannot be sent its arguments",
        ),
        ({"t": {"uses": "usertasks:segfaults"}}, "its runner process was killed by signal 11"),
        ({"t": {"uses": "usertasks:returns_a_hash"}}, "its result is of type HASH"),
        (
            {"s": feed, "t": {"uses": "usertasks:header_first", "inputs": ["s"]}},
            "if not ctx.resumed",
        ),
        (
            {"s": feed, "t": {"uses": "checksum", "inputs": ["s"]}},
            'takes bytes, but "s" sends records',
        ),
        (
            {"s": text, "t": {"uses": "usertasks:echo", "needs": {"number": "s"}}},
            "got 'text' from task \"s\"",
        ),
    ]:
        assert cause in await failure(bed, tasks)
    (tmp_path / "gate").touch()
    assert (await bed.client.wait(bystander)).state == "succeeded"


@pytest.mark.slow
async def test_schedulers_that_misbehave_fail_their_own_job_only(make_bed, tmp_path):
    bed = await make_bed("r1", "r2", scheduler_timeout="1s")
    tasks = {"t": {"uses": "usertasks:idle", "with": {"gate": tmp_path / "gate"}, "labels": RELAY}}
    bystander = await bed.submit(
        tasks, "other", scheduler={"uses": "usertasks:Shuttle", "with": {"to": "r2"}}
    )
    for fault, cause in [
        ("raise", "ZeroDivisionError"),
        ("nonsense", "chose 'mars'"),
        ("die", "exited with status 7"),
        ("hang", "no answer within 1 s"),
    ]:
        error = await failure(
            bed, tasks, scheduler={"uses": "usertasks:Faulty", "with": {"fault": fault}}
        )
        assert error.startswith('scheduler "usertasks:Faulty" failed')
        assert cause in error
    status = await bed.until(bystander, lambda status: status.migrations)
    assert (status.migrations[0].target, status.migrations[0].reason) == ("r2", "my own reason")

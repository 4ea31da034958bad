"""Pipelines of many shapes, on real daemons."""

import asyncio
import gzip
import zlib

import pytest

from streamgrid import Client, RequestError
from tests.testbed.cluster import RELAY, copy_through_relay


@pytest.fixture
async def bed(make_bed):
    return await make_bed("a", "r1", "b")


def user(name, worker="a", inputs=(), needs=None, **options):
    task = {"uses": f"usertasks:{name}", "with": options, "inputs": list(inputs)}
    return task | {"needs": needs or {}, "worker": worker}


def write_to(path, source, **options):
    return {
        "uses": "file.write",
        "with": {"path": path, **options},
        "inputs": [source],
        "worker": "b",
    }


async def run(bed, tasks, name="job"):
    status = await bed.client.wait(await bed.submit(tasks, name))
    assert status.state == "succeeded", status.error
    return status


@pytest.mark.slow
async def test_several_copies_at_once_leave_their_files_and_nothing_else(bed, source, out, write):
    sources = {"large": source, "tiny": write("tiny", b"x"), "empty": write("empty", b"")}
    statuses = await asyncio.gather(
        *(run(bed, copy_through_relay(path, out / name), name) for name, path in sources.items())
    )
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {
        name: path.read_bytes() for name, path in sources.items()
    }
    relay, size = statuses[0].tasks["relay"], source.stat().st_size
    assert (relay.state, relay.bytes_in, relay.bytes_out) == ("finished", size, size)
    assert {job.name for job in await bed.client.jobs()} == set(sources)
    for worker in ("a", "b"):
        await bed.workers[worker].logged("runner stopped", times=3)
        assert bed.workers[worker].runners() == []


async def test_fan_out_through_the_built_in_tasks(bed, source, out):
    gz = {"codec": "gzip"}
    status = await run(
        bed,
        {
            "read": {"uses": "file.read", "with": {"path": source}, "worker": "a"},
            "gzip": {"uses": "compress", "with": gz | {"level": 1}, "inputs": ["read"]},
            "zstd": {"uses": "compress", "inputs": ["read"], "labels": RELAY},
            "unzstd": {"uses": "decompress", "inputs": ["zstd"], "worker": "b"},
            "sum": {"uses": "checksum", "inputs": ["unzstd"]},
            "plain": write_to(out / "plain", "sum"),
            "packed": write_to(out / "packed.gz", "gzip"),
        },
    )
    data = source.read_bytes()
    assert (out / "plain").read_bytes() == gzip.decompress((out / "packed.gz").read_bytes()) == data
    assert status.tasks["sum"].result == {"crc32": zlib.crc32(data), "length": len(data)}


@pytest.mark.slow
async def test_records_fan_in_and_out_with_their_types_whether_local_or_not(bed):
    status = await run(
        bed,
        {
            "near": user("numbers", "a", count=3000),
            "far": user("numbers", "b", count=2000, needs={"start": "near"}),
            "one": user("collect", "a", ["near", "far"]),
            "two": user("collect", "a", ["near"]),
        },
    )
    assert status.tasks["one"].result == {"near": [*range(3000)], "far": [*range(3000, 5000)]}
    assert status.tasks["two"].result == {"near": [*range(3000)]}


@pytest.mark.slow
async def test_a_file_is_there_for_the_task_that_needs_it(bed, source, out):
    again = {"uses": "file.read", "needs": {"path": "write"}, "worker": "b"}
    check = {"again": again, "sum": {"uses": "checksum", "inputs": ["again"]}}
    status = await run(bed, copy_through_relay(source, out / "copy") | check)
    assert status.tasks["sum"].result["crc32"] == zlib.crc32(source.read_bytes())


@pytest.mark.slow
async def test_a_consumer_that_stops_early_does_not_hold_up_its_producer(bed, source, out):
    await run(
        bed, copy_through_relay(source, out / "copy") | {"head": user("first_batch", "b", ["read"])}
    )
    assert (out / "copy").read_bytes() == source.read_bytes()


@pytest.mark.slow
async def test_replace_and_append_keep_the_files_mode_and_links(bed, out, write):
    (target := write("out/target", b"old ")).chmod(0o640)
    (out / "link").symlink_to(target)
    tasks = copy_through_relay(write("new", b"new"), None)
    for if_exists, expected in (("append", b"old new"), ("replace", b"new")):
        await run(bed, tasks | {"write": write_to(out / "link", "relay", if_exists=if_exists)})
        assert (target.read_bytes(), target.stat().st_mode & 0o777) == (expected, 0o640)
    assert (out / "link").is_symlink()


@pytest.mark.slow
async def test_each_job_keeps_its_own_code_even_on_a_worker_that_joins_later(make_bed, write):
    bed = await make_bed("a")
    write(
        "mine.py", "import helper, streamgrid\n@streamgrid.task\nasync def v(ctx): return helper.V"
    )
    write("helper.py", "V = 1")
    old = await bed.submit({"t": {"uses": "mine:v", "worker": "late"}}, "old")
    write("helper.py", "V = 2")
    new = await bed.submit({"t": {"uses": "mine:v", "worker": "late"}}, "new")
    assert 'worker "late" to join' in (await bed.client.status("old")).waiting_for
    await bed.start_worker("late")
    assert [(await bed.client.wait(job)).tasks["t"].result for job in (old, new)] == [1, 2]


@pytest.mark.slow
async def test_a_blocked_sink_stops_the_source_and_cancel_leaves_no_output(bed, out, write):
    with (huge := write("huge", b"")).open("wb") as file:
        file.truncate(10**10)
    blocked = {"blocked": user("collect", "b", ["relay"], gate=out / "never")}
    job = await bed.submit(copy_through_relay(huge, out / "copy") | blocked)
    readings = []

    def level(status):
        readings.append((status.elapsed, status.tasks["read"].bytes_out))
        return (
            readings[-1][1]
            and readings[-1][0] - min(t for t, n in readings if n == readings[-1][1]) > 1
        )

    assert (await bed.until(job, level)).tasks["read"].bytes_out < 50 * 10**6
    assert [path.name.startswith(".copy") for path in out.iterdir()] == [True]
    with pytest.raises(RequestError, match=f'"job" is already running \\({job}\\)'):
        await bed.submit(copy_through_relay(huge, out / "other"))
    assert (await bed.client.cancel("job")).state == "cancelled"
    assert list(out.iterdir()) == []


async def test_the_blocking_client(make_bed, write, tmp_path):
    bed = await make_bed("r1", "r2")
    idle = {"uses": "usertasks:idle", "with": {"gate": "${GATE}"}, "labels": RELAY}
    pipeline = write("p.yaml", {"tasks": {"t": idle}})

    def use():
        with Client(bed.address, token=bed.token) as client:
            job = client.submit(pipeline, variables={"GATE": str(tmp_path / "gate")})
            assert next(s for s in client.watch(job, 0.02) if s.state == "running").name == "p"
            assert client.migrate(job, "t", "r2").source == "r1"
            with pytest.raises(TimeoutError, match="still running"):
                client.wait(job, timeout=0.01)
            (tmp_path / "gate").touch()
            return client.wait(job)

    assert (await asyncio.to_thread(use)).tasks["t"].result == [("r1", False), ("r2", True)]

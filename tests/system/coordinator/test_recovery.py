"""Processes die and paths break under a running job, and its output is exact all the same."""

import filecmp
import os
import signal

import psutil
import pytest

from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.coordinator.storage.job_store import JobStore
from tests.testbed.cluster import CRAWL, RELAY, assert_intact, copy_through_relay, scrambled_stream

BRISK = {"checkpoint_every": "100ms"}


async def saved(bed, job, task="write"):
    """Waits for a checkpoint that holds some of the data."""
    flowing = await bed.until(job, lambda status: status.tasks[task].bytes_in)
    earlier = flowing.checkpoint.number if flowing.checkpoint else 0
    return await bed.until(job, lambda s: s.checkpoint and s.checkpoint.number > earlier + 1)


async def assert_copied(bed, job, source, out):
    bed.links.open_all()
    status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error
    assert filecmp.cmp(source, out / "copy", shallow=False)
    assert os.listdir(out) == ["copy"]
    assert not list(bed.folder.glob("state/streamgrid/coordinator/checkpoints/*"))
    return status


@pytest.fixture
def source(long_source):
    return long_source


@pytest.fixture
def slow_copy(make_bed, source, out):
    """Starts a copy that lasts until `assert_copied`, and returns once part of it is saved."""

    async def slow_copy(*workers, recovery=BRISK, **settings):
        bed = await make_bed(*workers, rate=1e9, **settings)
        bed.links.set("a", "r1", CRAWL)
        bed.links.set("a", "r2", CRAWL)
        tasks = copy_through_relay(source, out / "copy")
        job = await bed.submit(tasks, scheduler="static", recovery=recovery)
        return bed, job, await saved(bed, job)

    return slow_copy


@pytest.mark.slow
async def test_each_runner_is_killed_in_turn(make_bed, tmp_path):
    bed = await make_bed("a", "r1", "b", rate=2e7)
    job = await bed.submit(scrambled_stream(tmp_path / "stop"), recovery=BRISK)
    for restarts, worker in enumerate(["r1", "b", "a"], start=1):
        await saved(bed, job, "sink")
        bed.workers[worker].runners()[0].kill()
        await bed.until(job, lambda status, n=restarts: status.restarts == n)
    (tmp_path / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert all(each.checkpoint and "signal 9" in each.reason for each in status.recoveries)


async def test_a_killed_relay_is_replaced_without_waiting_for_the_timeout(slow_copy, source, out):
    bed, job, status = await slow_copy(worker_timeout="10min")
    await bed.workers[status.tasks["relay"].worker].stop(signal.SIGKILL)
    [recovery] = (await assert_copied(bed, job, source, out)).recoveries
    assert "has dropped its connections" in recovery.reason
    assert recovery.checkpoint


@pytest.mark.slow
async def test_a_frozen_relay_that_wakes_changes_nothing(slow_copy, source, out):
    bed, job, status = await slow_copy(heartbeat="250ms", worker_timeout="2s")
    old = bed.workers[worker := status.tasks["relay"].worker]
    frozen = [psutil.Process(old.process.pid), *old.runners()]
    for process in frozen:
        process.suspend()
    await bed.until(job, lambda s: s.tasks["relay"].worker not in (None, worker))
    for process in frozen:
        process.resume()
    await old.logged("runner stopped")
    await assert_copied(bed, job, source, out)


@pytest.mark.slow
async def test_a_pinned_task_waits_for_its_worker_whose_old_runner_is_ended(slow_copy, source, out):
    bed, job, _ = await slow_copy("a", "r1", "b", heartbeat="250ms", worker_timeout="2s")
    [survivor] = bed.workers["b"].runners()
    os.killpg(survivor.pid, signal.SIGSTOP)
    bed.workers["b"].process.kill()
    await bed.until(job, lambda status: 'worker "b" to return' in (status.waiting_for or ""))
    await (await bed.start_worker("b")).logged("ending a runner that an earlier daemon left")
    await assert_copied(bed, job, source, out)


@pytest.mark.slow
async def test_a_job_fails_at_its_deadline_and_cancel_clears_up_later(slow_copy, out, eventually):
    bed, job, _ = await slow_copy("a", "r1", "b", recovery=BRISK | {"deadline": "300ms"})
    await bed.workers["b"].stop()
    status = await bed.client.wait(job)
    assert 'it waited 0.3 s for worker "b" to return, for task "write"' in status.error
    assert status.resumable
    assert len(os.listdir(out)) == 1
    assert (await bed.client.cancel(job)).state == "cancelled"
    await bed.start_worker("b")
    await eventually(lambda: not os.listdir(out))


@pytest.mark.slow
async def test_a_relay_that_is_cut_off_from_every_worker_restarts_elsewhere(make_bed, tmp_path):
    bed = await make_bed(rate=2e7)
    job = await bed.submit(scrambled_stream(tmp_path / "stop"), recovery=BRISK)
    worker = (await saved(bed, job, "sink")).tasks["relay"].worker
    for other in bed.workers.keys() - {worker}:
        bed.links.set(worker, other, 0)
    (tmp_path / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert "was cut off" in status.recoveries[0].reason


@pytest.mark.slow
async def test_sigterm_moves_what_can_move(slow_copy, source, out):
    bed, job, status = await slow_copy()
    assert await bed.workers[status.tasks["relay"].worker].stop() == 0
    status = await assert_copied(bed, job, source, out)
    assert (status.restarts, len(status.migrations)) == (0, 1)


@pytest.mark.slow
async def test_a_source_that_changed_is_reported_not_spliced(slow_copy, source, out):
    bed, job, _ = await slow_copy("a", "r1", "b")
    before = source.stat()
    with source.open("r+b") as file:
        file.write(b"edited in place")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    bed.workers["r1"].runners()[0].kill()
    assert f"a:{source}: it has changed since the checkpoint" in (await bed.client.wait(job)).error
    assert os.listdir(out) == []


@pytest.mark.slow
async def test_a_task_that_always_crashes_fails_with_its_traceback(make_bed):
    bed = await make_bed("a")
    job = await bed.submit({"t": {"uses": "usertasks:fail_at_end"}}, recovery={"restarts": 2})
    status = await bed.client.wait(job)
    assert status.restarts == 2
    assert status.error.startswith('after 2 restarts, task "t" on worker "a" failed: ValueError')
    assert 'File "usertasks.py", line' in status.error


@pytest.mark.slow
async def test_a_large_state_moves_and_outlives_a_damaged_checkpoint(make_bed, tmp_path):
    bed = await make_bed("r1", "r2")
    options = {"gate": tmp_path / "gate", "size": 5_000_000}
    task = {"uses": "usertasks:keeps_a_secret", "with": options, "labels": RELAY}
    job = await bed.submit({"t": task}, scheduler="static", recovery=BRISK)
    await bed.client.migrate(job, "t", "r2")
    await bed.until(job, lambda status: status.checkpoint and status.checkpoint.number > 2)

    [runner] = bed.workers["r2"].runners()
    runner.suspend()
    await bed.coordinator.stop()
    runner.kill()
    [folder] = tmp_path.glob("state/streamgrid/coordinator/checkpoints/*")
    older, newest = await stored_checkpoints(folder, job)
    damaged = folder / newest.snapshots["t"].state.file
    data = bytearray(damaged.read_bytes())
    data[len(data) // 2] ^= 1
    damaged.write_bytes(data)
    await bed.start_coordinator()

    await bed.until(job, lambda status: status.restarts == 2)
    (tmp_path / "gate").touch()
    status = await bed.client.wait(job)
    assert [each.checkpoint for each in status.recoveries] == [newest.number, older.number]
    assert "does not match its checksum" in status.recoveries[1].reason
    assert status.tasks["t"].result == "intact"


async def stored_checkpoints(folder, job):
    store = JobStore(folder.parent.parent / "coordinator.db", keep_jobs=10)
    await store.open()
    record = await store.find_job(job)
    await store.close()
    return await CheckpointStore(folder.parent).load(job, record.checkpoints)


def fill(filler):
    with pytest.raises(OSError, match="No space left"):
        filler.write_bytes(bytes(70 * 10**6))


@pytest.mark.slow
async def test_a_full_disk_under_the_sink_holds_the_job_until_there_is_room(
    small_disk, slow_copy, source, out
):
    filler = small_disk(out, "64m")
    bed, job, _ = await slow_copy("a", "r1", "b", recovery=BRISK | {"restarts": 0})
    fill(filler)
    error = f"cannot write b:{out}/copy: no space left on device"
    status = await bed.until(job, lambda status: status.waiting_for)
    assert status.waiting_for == f'the disk of task "write" ({error})'
    assert status.tasks["write"].note.endswith(f"for its disk: {error}")
    lines = (await bed.client.why(job)).lines
    assert f'stalled: task "write" on b waits for its disk: {error}' in lines
    filler.unlink()
    assert not (await assert_copied(bed, job, source, out)).recoveries


@pytest.mark.slow
async def test_a_full_disk_under_the_coordinator_does_not_stop_the_data(
    small_disk, slow_copy, source, out, tmp_path
):
    filler = small_disk(tmp_path / "state" / "streamgrid" / "coordinator")
    bed, job, _ = await slow_copy("a", "r1", "b")
    fill(filler)
    await bed.until(job, lambda status: "the coordinator's disk" in (status.waiting_for or ""))
    [draft] = out.iterdir()
    size = draft.stat().st_size
    await bed.until(job, lambda _: draft.stat().st_size > size)
    bed.workers["r1"].runners()[0].kill()
    filler.unlink()
    await assert_copied(bed, job, source, out)


@pytest.mark.slow
async def test_a_region_restarts_once_its_threads_have_ended_and_another_carries_on(
    make_bed, tmp_path, out
):
    bed = await make_bed("a", "r1", "b", rate=1e6)
    sick = {"uses": "usertasks:straggles", "with": {"folder": out}, "worker": "b"}
    job = await bed.submit(scrambled_stream(tmp_path / "stop") | {"sick": sick})
    await bed.until(job, lambda status: status.tasks["sick"].state == "finished")
    (tmp_path / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert status.tasks["sick"].result == ["failed", "late"]
    assert [each.tasks for each in status.recoveries] == [("sick",)]
    assert {channel.connections for channel in status.channels} <= {0, 1}

"""Daemons whose terminal closes."""

import signal

import pytest

from tests.testbed.cluster import assert_intact, scrambled_stream


@pytest.mark.slow
async def test_a_hang_up_stops_a_daemon_in_order(make_bed):
    bed = await make_bed("a", "b", "r1", worker_timeout=60)
    job = await bed.submit(scrambled_stream(bed.folder / "stop"), scheduler="static")
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    successor = await bed.start_worker("r2", "--label=role=relay")
    successor.process.send_signal(signal.SIGSTOP)  # which keeps the drain from ending
    leaving = bed.workers["r1"]
    leaving.process.send_signal(signal.SIGHUP)
    await leaving.logged("stopping", signal="SIGHUP")
    leaving.process.send_signal(signal.SIGHUP)  # from the terminal, and again from its shell
    successor.process.send_signal(signal.SIGCONT)
    assert await leaving.exited() == 0
    (bed.folder / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert not status.restarts
    assert await bed.coordinator.stop(signal.SIGHUP) == 0
    await bed.coordinator.logged("stopping", signal="SIGHUP")


@pytest.mark.slow
async def test_under_nohup_a_hang_up_is_ignored(make_bed):
    bed = await make_bed("a")
    worker = await bed.spawn(
        "worker", "--name=b", under=["sh", "-c", 'trap "" HUP; exec "$@"', "-"]
    )
    await worker.logged("joined")
    worker.process.send_signal(signal.SIGHUP)
    assert await worker.stop() == 0
    assert [each["signal"] for each in worker.events if "signal" in each] == ["SIGTERM"]

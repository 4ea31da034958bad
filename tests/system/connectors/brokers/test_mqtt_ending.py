"""What a broker has been told that it may forget is never lost, however the job ends."""

import asyncio
import json
import signal
import subprocess

import pytest

from streamgrid import RequestError
from tests.system.connectors.brokers.narrow import NarrowBroker
from tests.testbed.cluster import STREAMGRID

pytest.importorskip("paho.mqtt", reason='needs the "mqtt" extra')
from streamgrid.connectors.mqtt.acks_and_repeats import CheckpointPacing

HANGING = {"uses": "map", "with": {"function": "ends:hang_on_13"}}
FAILING = {"uses": "ends:fail_on_13"}
PASSING = {"uses": "relay"}


@pytest.fixture
async def broker():
    async with NarrowBroker() as broker:
        yield broker


class Archive:
    """A pipeline from the broker into files that roll once a day."""

    def __init__(self, broker, folder, eventually):
        self._broker, self._folder, self._eventually = broker, folder, eventually
        self.out = folder / "out"
        self.out.mkdir()

    def tasks(self, middle):
        read = {"broker": self._broker.address, "topic": "in", "client_id": "reader"}
        write = {"path": f"{self.out}/{{seq}}.jsonl", "format": "jsonl", "roll": {"period": "1d"}}
        return {
            "read": {"uses": "mqtt.read", "with": read, "worker": "a"},
            "middle": middle | {"inputs": ["read"], "worker": "a"},
            "write": {"uses": "file.write", "with": write, "inputs": ["middle"], "worker": "a"},
        }

    def published(self):
        texts = (path.read_text() for path in sorted(self.out.glob("*.jsonl")))
        return [json.loads(line)["value"] for text in texts for line in text.splitlines()]

    def mend(self):
        (self._folder / "state").mkdir(exist_ok=True)
        (self._folder / "state" / "mended").touch()

    async def take(self, numbers):
        await self._eventually(lambda: self._broker.subscribed)
        self._broker.publish(numbers)
        await self._eventually(lambda: numbers[-1] in self._broker.acknowledged)

    async def run(self, middle):
        (self._folder / "p.yaml").write_text(json.dumps({"tasks": self.tasks(middle)}))
        return await asyncio.create_subprocess_exec(
            *STREAMGRID, "run", "p.yaml", cwd=self._folder, stderr=subprocess.PIPE
        )


@pytest.fixture
async def archive(broker, make_rig, tmp_path, eventually):
    return Archive(broker, tmp_path, eventually)


async def interrupt(run, how=signal.SIGINT):
    run.send_signal(how)
    return (await run.communicate())[1].decode()


async def test_ctrl_c_publishes_and_acknowledges_all_that_was_taken(archive, broker, tmp_path):
    run = await archive.run(PASSING)
    await archive.take(range(20))
    broker.publish(range(20, 30))
    assert "has delivered all that it had taken" in await interrupt(run)
    assert archive.published() == broker.acknowledged == list(range(len(broker.acknowledged)))
    assert [path.suffix for path in archive.out.iterdir()] == [".jsonl"]
    assert not list(tmp_path.glob("state/streamgrid/runs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["kill", "failure"])
async def test_a_run_without_a_state_dir_is_resumed_by_the_next(archive, broker, mishap):
    run = await archive.run(FAILING)
    await archive.take(range(13))
    if mishap == "kill":
        await interrupt(run, signal.SIGKILL)
    broker.publish([13])
    if mishap == "failure":
        assert b"run the same command to resume it" in (await run.communicate())[1]
    archive.mend()
    run = await archive.run(FAILING)
    await archive.take(range(14, 20))
    assert "resuming job" in await interrupt(run)
    assert sorted(set(archive.published())) == list(range(20))


@pytest.mark.slow
async def test_a_call_that_hangs_holds_acknowledgements_back(archive, broker, make_bed):
    bed = await make_bed("a", safe_point_timeout=0.5)
    job = await bed.submit(archive.tasks(HANGING), recovery={"checkpoint_every": "100ms"})
    await archive.take(range(13))
    broker.publish(range(13, 30))
    stuck = await bed.until(job, lambda status: status.checkpoint_problem)
    await bed.until(job, lambda status: status.elapsed > stuck.elapsed + 1.5)
    assert broker.acknowledged == list(range(13))
    archive.mend()
    await archive.take([30])
    assert (await bed.client.cancel(job)).state == "cancelled"
    assert archive.published() == list(range(31))


@pytest.mark.slow
async def test_cancelling_gets_past_a_call_that_never_returns(archive, broker, make_bed):
    bed = await make_bed("a", safe_point_timeout=3)
    job = await bed.submit(archive.tasks(HANGING), recovery={"checkpoint_every": "100ms"})
    await archive.take(range(13))
    before = (await bed.client.status(job)).tasks["read"].bytes_out
    broker.publish([13, 14])
    await bed.until(job, lambda status: status.tasks["read"].bytes_out > before)
    assert (await bed.client.cancel(job)).state == "cancelled"
    assert (archive.published(), broker.in_flight) == (list(range(13)), [13, 14])


@pytest.mark.slow
async def test_a_failed_job_outlives_a_new_one_of_its_name(archive, broker, make_bed):
    bed = await make_bed("a")
    failed = await bed.submit(archive.tasks(FAILING), recovery={"checkpoint_every": "100ms"})
    await archive.take(range(13))
    broker.publish([13])
    status = await bed.client.wait(failed)
    assert (status.state, status.resumable, status.undelivered) == ("failed", True, True)
    archive.mend()
    again = await bed.submit(archive.tasks(FAILING), recovery={"checkpoint_every": "100ms"})
    [warning] = (await bed.client.status(again)).warnings
    assert f"job {failed} of the same name" in warning
    await archive.take([14])
    assert (await bed.client.cancel(failed)).state == "cancelled"
    assert archive.published() == list(range(13))
    await bed.client.cancel(again)
    assert archive.published() == list(range(15))


@pytest.mark.slow
async def test_a_job_whose_worker_is_away_is_cancelled_once_that_is_back(
    archive, make_bed, cli, eventually
):
    bed = await make_bed("a")
    job = await bed.submit(archive.tasks(PASSING), recovery={"checkpoint_every": "100ms"})
    await archive.take(range(10))
    await bed.workers["a"].stop()
    with pytest.raises(RequestError, match=r'has yet to deliver.*worker "a"'):
        await bed.client.cancel(job)
    assert "--discard ends it all the same" in (await cli("cancel", job, env=bed.env)).err
    await bed.start_worker("a")
    assert (await bed.client.wait(job)).state == "cancelled"
    assert archive.published() == list(range(10))


@pytest.mark.slow
async def test_discarding_delivers_nothing(archive, make_bed):
    bed = await make_bed("a")
    job = await bed.submit(archive.tasks(PASSING), recovery={"checkpoint_every": "100ms"})
    await archive.take(range(10))
    await bed.client.stop(job)
    status = await bed.client.cancel(job, discard=True)
    assert (status.state, status.undelivered, list(archive.out.iterdir())) == (
        "cancelled",
        False,
        [],
    )


@pytest.mark.slow
async def test_a_narrow_window_does_not_wait_for_regular_checkpoints(archive, broker, make_bed):
    """At one window for each regular checkpoint, these would take over a minute and a half."""
    bed = await make_bed("a")
    job = await bed.submit(archive.tasks(PASSING), recovery={"checkpoint_every": "3s"})
    await archive.take(range(1000))
    await bed.client.cancel(job)
    assert (archive.published(), broker.dropped) == (list(range(1000)), [])


def test_checkpoints_are_hurried_only_for_a_window_that_may_be_full():
    pacing = CheckpointPacing()
    assert pacing.delay(32, 0.5) is None
    pacing.acknowledged(32, 1.0)
    assert [pacing.delay(31, 1.01), pacing.delay(32, 1.01), pacing.delay(32, 1.5)] == [None, 0, 0.4]
    for now in range(2, 14):
        assert not pacing.is_behind or now > 12
        pacing.acknowledged(32, now)
        pacing.delay(32, now + 0.01)
    assert pacing.is_behind
    pacing.delay(33, 13.02)
    assert (pacing.is_behind, pacing.delay(32, 13.03)) == (False, None)

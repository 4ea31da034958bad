"""A sink whose broker is down, beside one that writes rolling files from the same source."""

import asyncio
import json
import random

import pytest

from streamgrid import RequestError

pytest.importorskip("paho.mqtt", reason='needs the "mqtt" extra')
from tests.system.connectors.brokers.mosquitto import PROGRAM, Mosquitto

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM, reason="needs mosquitto")]


@pytest.fixture
async def broker(tmp_path, eventually):
    """It is down, and keeps what it is sent for the list `heard`."""
    broker = Mosquitto(tmp_path, eventually)
    await broker.start()
    broker.heard = await broker.listen("out")
    await broker.stop()
    yield broker
    await broker.close()


class Fork:
    """A followed log, which goes both to the broker and into files."""

    def __init__(self, bed, broker, eventually):
        self.bed, self._broker, self._eventually = bed, broker, eventually
        self._log, self._out, self.count = bed.write("log", ""), bed.folder / "files", 0
        self._out.mkdir()

    async def submit(self, deadline="1h", **options):
        read = {"path": self._log, "format": "jsonl", "follow": True}
        write = {"path": f"{self._out}/{{seq}}.jsonl", "format": "jsonl", "roll": {"period": 0.2}}
        send = {"broker": self._broker.address, "topic": "out"} | options
        tasks = {
            "read": {"uses": "file.read", "with": read, "worker": "a"},
            "write": {"uses": "file.write", "with": write, "inputs": ["read"], "worker": "a"},
            "send": {"uses": "mqtt.write", "with": send, "inputs": ["read"], "worker": "a"},
        }
        recovery = {"checkpoint_every": "100ms", "deadline": deadline}
        self.job = await self.bed.submit(tasks, recovery=recovery)

    async def resume(self):
        self.job = await self.bed.client.submit(self.bed.folder / "job.yaml", resume=self.job)

    def log(self, lines, padding=0):
        with self._log.open("a") as log:
            for n in range(self.count, self.count + lines):
                print(json.dumps({"n": n, "pad": random.randbytes(padding).hex()}), file=log)
        self.count += lines

    def published(self):
        return sum(path.read_bytes().count(b"\n") for path in self._out.glob("*.jsonl"))

    async def publishes(self, lines, padding=0):
        self.log(lines, padding)
        await self._eventually(lambda: self.published() == self.count)

    async def delivers_each_once(self):
        await self._broker.catch_up(self._broker.heard, self.count)
        numbers = [json.loads(message.payload)["n"] for message in self._broker.heard]
        assert numbers == list(range(self.count))


@pytest.fixture
async def fork(make_bed, broker, eventually):
    return Fork(await make_bed("a"), broker, eventually)


async def test_files_appear_through_an_outage_a_crash_and_a_stop(fork, broker):
    await fork.submit()
    await fork.publishes(300, padding=5000)
    status = await fork.bed.until(fork.job, lambda status: status.waiting_for)
    cause = f"cannot reach the broker at {broker.address}: connection refused"
    assert status.waiting_for == f'the server of task "send" ({cause})'
    assert (status.tasks["send"].note.endswith(f"for its server: {cause}"), status.restarts) == (
        True,
        0,
    )
    lines = (await fork.bed.client.why(fork.job)).lines
    assert f'stalled: task "send" on a waits for its server: {cause}' in lines
    await fork.bed.until(
        fork.job, lambda now: (now.tasks["send"].lag or 0) > 1 > (now.tasks["write"].lag or 0)
    )
    fork.bed.workers["a"].runners()[0].kill()
    await fork.publishes(10)
    await fork.bed.client.stop(fork.job)
    await fork.resume()
    await fork.publishes(10)
    await broker.start()
    await fork.delivers_each_once()


async def test_a_full_spool_pushes_back(fork, broker):
    await fork.submit(spool="1MiB")
    await fork.publishes(1)
    fork.log(2000, padding=5000)
    full = await fork.bed.until(fork.job, lambda status: status.tasks["send"].bytes_in > 2**21)
    status = await fork.bed.until(fork.job, lambda status: status.elapsed > full.elapsed + 1.5)
    assert status.tasks["send"].bytes_in < 5 * 2**20
    assert fork.published() * 10_000 <= status.tasks["send"].bytes_in
    await broker.start()
    await asyncio.gather(fork.publishes(0), fork.delivers_each_once())
    status = await fork.bed.until(fork.job, lambda status: status.checkpoint.state_bytes < 2**16)
    assert status.restarts == 0


async def test_at_its_deadline_the_job_fails_and_keeps_what_it_had_taken(fork, broker):
    await fork.submit(deadline="8s")
    await fork.publishes(10)
    status = await fork.bed.client.wait(fork.job)
    assert (status.state, status.restarts, status.undelivered) == ("failed", 0, True)
    assert "after trying for 8 s: cannot reach the broker" in status.error
    await broker.start()
    await fork.resume()
    await fork.delivers_each_once()


async def test_a_cancelled_job_ends_once_its_broker_is_back(fork, broker):
    await fork.submit()
    await fork.publishes(10)
    with pytest.raises(RequestError, match='it waits for the server of task "send"'):
        await fork.bed.client.cancel(fork.job)
    await broker.start()
    status = await fork.bed.client.wait(fork.job)
    assert (status.state, status.restarts) == ("cancelled", 0)
    await fork.delivers_each_once()

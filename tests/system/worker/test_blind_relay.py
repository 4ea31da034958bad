"""What a relay sees, what it can do to a stream, and what relaying costs it."""

import asyncio
import signal
import socket
from contextlib import suppress

import psutil
import pytest

from streamgrid.concurrency import BackgroundTasks, first_of
from streamgrid.transport.net.addresses import Address, connect, listen
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Guest
from tests.testbed.cluster import RELAY
from tests.testbed.files import sha256

MARKER = b"for the two ends alone\n"


class Wiretap:
    """Stands before a relay's port and keeps all that passes. It alters a byte at some places."""

    def __init__(self, port, places):
        self.seen = bytearray()
        self.places = list(places)
        self._port = port

    async def serve(self, relay, background):
        while True:
            near, _ = await asyncio.get_running_loop().sock_accept(self._port)
            background.spawn(self._join(near, relay))

    async def _join(self, near, relay):
        with near, suppress(OSError), await connect(Address.parse(relay)) as far:
            await first_of(self._copy(near, far), self._copy(far, near))

    async def _copy(self, source, sink):
        loop = asyncio.get_running_loop()
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := bytearray(await loop.sock_recv(source, 2**16)):
            self.seen += data
            if self.places and len(self.seen) > self.places[0] and len(data) > 2**12:
                del self.places[0]
                data[len(data) // 2] ^= 1
            await loop.sock_sendall(sink, data)


def copy(source, target):
    edge = {"from": "read", "via": RELAY}
    return {
        "read": {"uses": "file.read", "with": {"path": source}, "worker": "a"},
        "write": {"uses": "file.write", "with": {"path": target}, "inputs": [edge], "worker": "b"},
    }


async def traffic_of(bed, name, condition):
    while True:
        [worker] = (each for each in await bed.client.workers() if each.name == name)
        if worker.traffic and condition(worker.traffic):
            return worker.traffic
        await asyncio.sleep(0.05)


async def test_a_guest_relays_what_it_can_neither_read_nor_alter(make_bed, tmp_path, out):
    bed, source, crashes = await make_bed("a", "b", shut_in=["a", "b"]), tmp_path / "source", []
    source.write_bytes(MARKER * 500_000)
    token = certificates.worker_token(bed.token, Guest("rented", "r1", RELAY, ("relay",)))
    with listen(Address("127.0.0.1", 0)) as port:
        flags = f"--token-file={bed.write('r1.token', token)}", f"--advertise={Address.of(port)}"
        relay = await bed.start_worker("r1", *flags)
        tap = Wiretap(port, places=[10**6, 8 * 10**6])
        async with BackgroundTasks(crashes.append) as background:
            background.spawn(tap.serve((await relay.logged("listening"))["address"], background))
            tasks = copy(source, out / "copy")
            tasks["shipped"] = {"uses": "workloads:noise", "with": {"until": source}, "worker": "a"}
            tasks["sum"] = {"uses": "checksum", "inputs": ["shipped"], "worker": "a"}
            status = await bed.client.wait(await bed.submit(tasks))

    assert (status.state, status.restarts, tap.places, crashes) == ("succeeded", 0, [], [])
    assert sha256(out / "copy") == sha256(source)
    assert len(tap.seen) > 2 * source.stat().st_size
    assert MARKER not in tap.seen
    assert "runner started" not in [event["event"] for event in relay.events]
    assert list((bed.state_dir / "workers/a/code").iterdir())
    assert not list(bed.state_dir.glob("workers/r1/code/*"))
    counted = await traffic_of(bed, "r1", lambda found: found.sent > source.stat().st_size)
    assert counted.sent == counted.received


@pytest.mark.slow
async def test_a_relay_comes_back_without_the_coordinator_and_dies_without_a_restart(
    make_bed, tmp_path, eventually
):
    bed, stop = await make_bed("a", "b", shut_in=["a", "b"]), tmp_path / "stop"
    relay = await bed.start_worker("r1", "--label=role=relay", "--max-rate=8MB/s")
    job = await bed.submit(
        {
            "source": {"uses": "workloads:noise", "with": {"until": stop}, "worker": "a"},
            "sink": {"uses": "checksum", "inputs": ["source"], "worker": "b"},
        }
    )
    await bed.until(job, lambda status: status.tasks["sink"].bytes_in)

    await bed.coordinator.stop(signal.SIGKILL)
    psutil.Process((await relay.logged("forwarder started"))["pid"]).kill()
    forwarder = psutil.Process((await relay.logged("forwarder started", times=2))["pid"])
    await bed.start_coordinator()
    await bed.coordinator.logged("worker joined", times=3)

    await relay.stop(signal.SIGKILL)
    await eventually(lambda: is_gone(forwarder))
    await bed.start_worker("r2")
    stop.touch()
    status = await bed.client.wait(job)
    assert (status.state, status.restarts) == ("succeeded", 0)
    assert status.tasks["source"].result == status.tasks["sink"].result


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
async def test_a_relay_keeps_to_its_rate_and_its_budget(make_bed, source, out, eventually):
    bed = await make_bed("a", "b", shut_in=["a", "b"])
    limits = "--max-rate=2MB/s", "--monthly-budget=8MB"
    relay = await bed.start_worker("r1", "--label=role=relay", *limits)
    job = await bed.submit(copy(source, out / "copy"))
    status = await bed.until(job, lambda status: "budget" in (status.waiting_for or ""))
    assert status.elapsed > 1.8
    await eventually(lambda: not relay.runners())
    counted = await traffic_of(bed, "r1", lambda found: found.is_spent)
    assert counted.sent + counted.received < 11 * 10**6

    await bed.start_worker("r2", "--label=role=relay")
    assert (await bed.until(job, lambda status: status.state == "succeeded")).restarts == 0
    assert sha256(out / "copy") == sha256(source)

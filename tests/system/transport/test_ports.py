"""Whatever arrives on a port, a running job stays intact and real peers get through."""

import asyncio
import random
import resource
import secrets
import ssl
from contextlib import ExitStack, suppress

import msgpack
import psutil
import pytest

from streamgrid import AsyncClient, ConnectError
from streamgrid.protocol import VERSION, messages
from streamgrid.protocol.client_messages import Submit
from streamgrid.protocol.frames import HEADER, MAX_PAYLOAD, Kind
from streamgrid.protocol.job_spec import JobSpec, SchedulerSpec, TaskSpec
from streamgrid.protocol.paths import Path
from streamgrid.protocol.preamble import ANSWER_SIZE, DAEMON, Preamble, route_to, tag
from streamgrid.transport.control_connection import ControlConnection
from streamgrid.transport.multipath.machine import SILENCE
from streamgrid.transport.net import dial
from streamgrid.transport.net.accept import MAX_UNPROVEN
from streamgrid.transport.net.addresses import Address, connect, receive_exactly
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT, Role, Tls
from tests.testbed.cluster import PATIENCE, assert_intact, scrambled_stream

GARBAGE = random.Random(0).randbytes(2000)
CROWDED = "too many connections have yet to prove the token; dropping the oldest"


@pytest.fixture
def knock():
    """Opens a connection that stays open, and says nothing after `opening`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))

        async def knock(address, preamble=b"", opening=b""):
            sock = stack.enter_context(await connect(Address.parse(address)))
            if preamble:
                sock.send(preamble)
                await receive_exactly(sock, ANSWER_SIZE)
            sock.send(opening)
            return sock

        yield knock


def client_hello(tls):
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        tls.dialling.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="x").do_handshake()
    return outgoing.read()


async def secured(bed, tls):
    return await asyncio.open_connection(
        *Address.parse(bed.address), ssl=tls.dialling, server_hostname=Role.COORDINATOR.hostname
    )


async def hung_up_on(sock):
    """Returns once `sock` has been dropped on purpose; merely timing out comes too late."""
    async with asyncio.timeout(HANDSHAKE_TIMEOUT * 0.8):
        with suppress(ConnectionResetError):
            while await asyncio.get_running_loop().sock_recv(sock, 4096):
                pass


async def send_bad_openings(knock, doors, tls):
    hello = client_hello(tls)
    for door in doors:
        await hung_up_on(await knock(*door, GARBAGE))
        for opening in (b"", b"SGRD", hello[:20], hello):
            await knock(*door, opening)
            (await knock(*door, opening)).close()


async def dial_b(tls, address, route):
    """Returns the one connection of a new bond."""
    path = Path(address)
    request = messages.JoinBond(secrets.token_hex(16), "", path)
    connection = await dial.dial(tls, "x", "b", path, route, RateLimiter(), request)
    assert isinstance(await connection.receive_message(), messages.BondJoined)
    return connection


async def until_dropped(connection):
    """A bond would drop it for its silence too, but later."""
    async with asyncio.timeout(SILENCE * 0.8):
        while True:
            await connection.receive(*Kind)


async def send_bad_frames(address, route, tls):
    cut_off = HEADER.pack(Kind.MESSAGE, 0, 1000, 0) + b"cut off"
    for data in (GARBAGE, HEADER.pack(Kind.BYTES, 0, MAX_PAYLOAD + 1, 0), cut_off):
        connection = await dial_b(tls, address, route)
        connection._sock.send(data)
        if data is not cut_off:
            with pytest.raises(ConnectError):
                await until_dropped(connection)
        connection.abort()


async def send_bad_messages(bed, tls):
    def prefixed(body):
        return len(body).to_bytes(4) + body

    def hello(version):
        return prefixed(msgpack.packb({"type": "Hello", "protocol": version, "unknown": [{}]}))

    spec = JobSpec("loop", {"t": TaskSpec("relay", b"", ("t",))}, SchedulerSpec("static", b""))
    submit = prefixed(messages.encode(Submit("id", spec)))
    for data, reason in [
        (hello(VERSION + 1), f"protocol {VERSION}, and its peer {VERSION + 1}"),
        (hello(VERSION) + prefixed(GARBAGE), "cannot decode a message"),
        (hello(VERSION) + (messages.MAX_MESSAGE + 1).to_bytes(4), "over the limit"),
        (hello(VERSION) + submit, "must be listed before"),
    ]:
        reader, writer = await secured(bed, tls)
        writer.write(data)
        connection = ControlConnection(reader, writer)
        while not isinstance(answer := await connection.receive(PATIENCE), messages.Refused):
            pass
        connection.abort()
        assert reason in answer.reason
    _, writer = await secured(bed, tls)
    writer.write(hello(VERSION) + submit[:-1])
    writer.close()


async def crowd_in(knock, door, holder):
    before = holder.num_fds()
    crowd = [await knock(*door) for _ in range(MAX_UNPROVEN + 50)]
    await hung_up_on(crowd[49])
    assert holder.num_fds() < before + MAX_UNPROVEN + 20


@pytest.mark.slow
async def test_garbage_cut_off_input_and_silent_crowds(make_bed, knock, tmp_path):
    bed = await make_bed("b", "r1", "r2", rate=4e6)
    tasks = scrambled_stream(tmp_path / "stop")
    tasks["source"]["worker"] = "b"
    job = await bed.submit(tasks, scheduler="static")
    flowing = await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
    tls, worker = Tls(certificates.issue(bed.token, Role.WORKER)), bed.workers["b"]
    address = (await worker.logged("listening"))["address"]
    # Every place at which a stranger can wait, and the process that holds its socket meanwhile.
    daemon = psutil.Process(worker.process.pid)
    doors = {
        (bed.address, b""): psutil.Process(bed.coordinator.process.pid),
        (address, b""): daemon,
        (address, Preamble(tag("x"), tag("b"), DAEMON).pack()): daemon,
        (address, Preamble(tag("x"), tag("b"), route_to(job, 0)).pack()): worker.runners()[0],
    }

    await send_bad_openings(knock, doors, tls)
    await send_bad_messages(bed, tls)
    for route in (DAEMON, route_to(job, 0)):
        await send_bad_frames(address, route, tls)
    for door, holder in doors.items():
        await crowd_in(knock, door, holder)

    (await dial_b(tls, address, DAEMON)).abort()
    there = {"r1": "r2", "r2": "r1"}[flowing.tasks["scramble"].worker]
    async with AsyncClient(bed.address, token=bed.token) as newcomer:
        assert (await newcomer.migrate(job, "scramble", there)).target == there  # dials "b"
        (tmp_path / "stop").touch()
        assert_intact(await newcomer.wait(job))
    for each in (bed.coordinator, worker):
        assert [event["event"] for event in each.events].count(CROWDED) == 1
        assert len(each.events) < 50

"""The TCP connector."""

import asyncio
import signal
import socket
import struct
from unittest.mock import AsyncMock

import pytest

from streamgrid.api.spool_context import SpoolServerInfo
from streamgrid.runner.context.task_context import RunningContext
from streamgrid.spooling.endpoints.tcp import TcpLines
from streamgrid.spooling.server import SpoolServer
from streamgrid.spooling.spool import Spool
from tests.compatibility import states
from tests.testbed.cluster import RELAY


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@pytest.fixture
async def writers():
    """Our ends of the test's connections, which stay open until it is over."""
    writers = []
    yield writers
    for writer in writers:
        writer.transport.abort()


@pytest.fixture
async def serve(writers):
    """Starts a server on a port, and gives the queue of its connections."""
    servers = []

    async def serve(port):
        connections = asyncio.Queue()

        def accept(reader, writer):
            writers.append(writer)
            connections.put_nowait((reader, writer))

        servers.append(await asyncio.start_server(accept, "127.0.0.1", port))
        return servers[-1], connections

    yield serve
    for server in servers:
        server.close()


@pytest.fixture
def dial(writers):
    async def dial(port):
        while True:
            try:
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
            except ConnectionRefusedError:
                await asyncio.sleep(0.02)
            else:
                writers.append(writer)
                return reader, writer

    return dial


def tcp(how, port, worker, inputs=(), **options):
    options = {"host": "127.0.0.1", "port": port, **options}
    return {"uses": f"tcp.{how}", "with": options, "worker": worker, "inputs": inputs}


def reset(writer):
    linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()


async def bridge(bed, serve, dial, port):
    """A job from a port that it listens on, through a relay, to a server of ours."""
    server, connections = await serve(0)
    job = await bed.submit(
        {
            "in": tcp("listen", port, "a"),
            "relay": {"uses": "relay", "inputs": ["in"], "labels": RELAY},
            "out": tcp("connect", server.sockets[0].getsockname()[1], "b", ["relay"]),
        }
    )
    _, sender = await dial(port)
    sender.write(b"first")
    receiver, far_end = await connections.get()
    assert await receiver.readexactly(5) == b"first"
    return job, sender, receiver, far_end


@pytest.mark.slow
async def test_both_connections_outlive_a_dead_relay(bed, serve, dial, port, source):
    job, sender, receiver, far_end = await bridge(bed, serve, dial, port)
    sender.write(data := source.read_bytes())
    status = await bed.until(job, lambda status: status.tasks["out"].bytes_in > 10**6)
    await bed.workers[status.tasks["relay"].worker].stop(signal.SIGKILL)
    await bed.until(job, lambda status: status.restarts)
    sender.write_eof()
    assert await receiver.read() == data
    far_end.close()
    assert (await bed.client.wait(job)).state == "succeeded"


@pytest.mark.parametrize("loss", ["worker", "sender", "server"])
@pytest.mark.slow
async def test_a_lost_connection_is_never_taken_for_the_end(make_bed, serve, dial, port, loss):
    bed = await make_bed("a", "b", "r1")
    job, sender, receiver, far_end = await bridge(bed, serve, dial, port)
    if loss == "worker":
        await bed.workers["b"].stop(signal.SIGKILL)
        await bed.start_worker("b")
    else:
        reset(sender if loss == "sender" else far_end)
    status = await bed.client.wait(job)
    assert status.state == "failed"
    assert ("cannot be taken up" if loss == "worker" else "broke: connection reset") in status.error
    if loss != "server":
        with pytest.raises(ConnectionResetError):
            await receiver.read()


@pytest.mark.slow
async def test_lines_that_were_received_survive_a_killed_worker(
    make_bed, dial, port, out, eventually
):
    bed = await make_bed("a", "b")
    sink = {"command": ["dd", "bs=1", f"of={out}/lines"]}
    tasks = {
        "in": tcp("listen", port, "a", forever=True),
        "out": {"uses": "exec", "with": sink, "inputs": ["in"], "worker": "b"},
    }
    job = await bed.submit(tasks)
    (_, one), (_, other) = await dial(port), await dial(port)
    one.write(b"one: begun")
    other.write(b"x" * 2**21 + b"\nother: whole\n")
    await eventually(lambda: (out / "lines").exists() and (out / "lines").read_bytes())
    await bed.until(job, lambda status: "left out a line" in " ".join(status.warnings))
    await bed.coordinator.stop()  # so that nothing more is checkpointed
    one.write(b" and ended\nwithout a newline")
    one.write_eof()
    spools = bed.state_dir / "workers/a/spools"
    await eventually(lambda: any(b"newline" in each.read_bytes() for each in spools.glob("*/*")))
    await bed.workers["a"].stop(signal.SIGKILL)
    await bed.start_coordinator()
    await (await bed.start_worker("a")).logged("holder started")
    (await dial(port))[1].write(b"later\n")
    await eventually(lambda: (out / "lines").read_bytes().endswith(b"later\n"))
    expected = b"other: whole\none: begun and ended\nwithout a newline\nlater\n"
    assert (out / "lines").read_bytes() == expected
    await bed.until(job, lambda status: "was away for a while" in " ".join(status.warnings))
    await bed.client.cancel(job)
    assert not list(spools.iterdir())


@pytest.mark.slow
async def test_lines_go_on_after_a_restart_of_the_server_and_a_stop(make_bed, serve, port):
    bed = await make_bed("a")
    tasks = {
        "in": tcp("connect", port, "a", forever=True),
        "sum": {"uses": "checksum", "inputs": ["in"]},
    }
    job = await bed.submit(tasks)
    for number in (1, 2):
        server, connections = await serve(port)
        _, writer = await connections.get()
        writer.write(b"line\nand half")
        await bed.until(job, lambda status: status.tasks["sum"].bytes_in == 5 * number)  # noqa: B023
        server.close()
        reset(writer)
    await bed.until(job, lambda status: "keeps trying" in " ".join(status.warnings[1:]))
    await bed.client.stop(job)
    job = await bed.client.submit(bed.folder / "job.yaml", resume=job)
    _, connections = await serve(port)
    (await connections.get())[1].write(b"line\n")
    await bed.until(job, lambda status: status.tasks["sum"].bytes_in == 15)


async def test_lines_go_on_from_what_a_release_saved(port, tmp_path, monkeypatch):
    Spool(tmp_path, 2**20).append(b"sent on\nnot yet\n")
    options = {"host": "127.0.0.1", "port": port, "forever": True}
    with SpoolServer(lambda opening: TcpLines(**opening.options), print) as server:
        found = AsyncMock(return_value=SpoolServerInfo(server.address, tmp_path))
        monkeypatch.setattr(RunningContext, "spool_server", found)
        output = await states.go_on("tcp.listen", states.tcp_lines(tmp_path), options, endless=True)
    assert bytes(output) == b"not yet\n"


async def test_syslog_with_counts_comes_out_as_lines(make_bed, dial, port, out, eventually):
    bed = await make_bed("a")
    sink = {"command": ["dd", "bs=1", f"of={out}/lines"]}
    tasks = {
        "in": tcp("listen", port, "a", forever=True),
        "out": {"uses": "exec", "with": sink, "inputs": ["in"], "worker": "a"},
    }
    job = await bed.submit(tasks)
    _, sender = await dial(port)
    sender.write(b"7 <14>one7 <14>two")
    await eventually(lambda: (out / "lines").exists() and b"two\n" in (out / "lines").read_bytes())
    assert (out / "lines").read_bytes() == b"<14>one\n<14>two\n"
    await bed.client.cancel(job)


@pytest.mark.slow
async def test_a_server_that_is_down_is_waited_for_until_the_deadline(make_bed, serve, port):
    bed = await make_bed("a")
    read = {"uses": "file.read", "with": {"path": bed.write("data", "data")}, "worker": "a"}
    tasks = {"in": read, "out": tcp("connect", port, "a", ["in"])}
    cause = f"cannot connect to 127.0.0.1:{port}: connection refused"
    failed = await bed.client.wait(await bed.submit(tasks, recovery={"deadline": "200ms"}))
    assert f"after trying for 0.2 s: {cause}" in failed.error
    job = await bed.submit(tasks)
    status = await bed.until(job, lambda status: cause in (status.tasks["out"].note or ""))
    assert cause in status.waiting_for
    reader, writer = await (await serve(port))[1].get()
    assert await reader.read() == b"data"
    writer.close()
    status = await bed.client.wait(job)
    assert (status.state, status.restarts) == ("succeeded", 0)

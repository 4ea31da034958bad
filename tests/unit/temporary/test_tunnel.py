import asyncio
import os
import socket
from contextlib import AsyncExitStack

import pytest

from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import ConnectError, ProtocolError
from streamgrid.temporary.ssh import tunnel
from streamgrid.temporary.ssh.messages import Service
from streamgrid.temporary.ssh.pipes import Pipes
from streamgrid.temporary.ssh.tunnel import Tunnel, open_door


@pytest.fixture
def wire():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def tunnel_on(sock, services=dict, *, is_near=True):
    return Tunnel(Pipes(sock.fileno(), sock.fileno()), services, is_near=is_near)


async def test_a_stream_that_is_not_read_holds_up_no_other(wire):
    accepted, crashes = asyncio.Queue(), []
    async with AsyncExitStack() as stack:
        background = await stack.enter_async_context(BackgroundTasks(crashes.append))
        door = open_door(accepted.put_nowait, background)
        near = tunnel_on(wire[0])
        far = tunnel_on(wire[1], lambda: {Service.WORKER: door}, is_near=False)
        for end in near, far:
            background.spawn(end.run(print))

        async def streams_on(sock):
            reader, writer = await asyncio.open_connection(sock=sock)
            stack.callback(lambda: writer.transport.abort())  # a writer that is dropped closes
            return reader, writer

        async def connect(service):
            ours, theirs = socket.socketpair()
            theirs.setblocking(False)
            near.carry(service, theirs)
            return await streams_on(ours)

        _, flooder = await connect(Service.WORKER)
        flooded, _ = await streams_on(await accepted.get())
        flooder.write(flood := os.urandom(24 * 2**20))
        _, talker = await connect(Service.WORKER)
        listener, _ = await streams_on(await accepted.get())
        talker.write(words := os.urandom(6 * 2**20))
        talker.close()
        assert await listener.read() == words
        assert flooder.transport.get_write_buffer_size()
        assert await flooded.readexactly(len(flood)) == flood

        unoffered, _ = await connect(Service.COORDINATOR)
        assert await unoffered.read() == b""
    assert not crashes


async def test_a_connection_that_never_closes_is_found_dead(wire, monkeypatch):
    monkeypatch.setattr(tunnel, "_HEARTBEAT", 0.001)
    with pytest.raises(ConnectError, match="nothing has come"):
        await tunnel_on(wire[0]).run(print)


async def test_stray_text_ends_the_connection(wire):
    wire[1].send(b"You have new mail.\n")
    with pytest.raises(ProtocolError, match="something else writes"):
        await tunnel_on(wire[0]).run(print)

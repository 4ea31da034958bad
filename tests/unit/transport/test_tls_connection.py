"""What the end of one connection over TLS looks like, to itself and to its neighbours."""

import asyncio
import socket
from contextlib import ExitStack

import pytest

from streamgrid import new_token
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.net.tls_connection import TlsConnection
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Role, Tls

DATA = Frame(Kind.BYTES, payload=b"data")


@pytest.fixture
async def connect():
    tls = Tls(certificates.issue(new_token(), Role.WORKER))

    async def connect():
        with socket.create_server(("127.0.0.1", 0)) as server:
            ends = socket.create_connection(server.getsockname()), server.accept()[0]
        for end in ends:
            end.setblocking(False)
        sockets = (
            tls.dialling.wrap_socket(ends[0], False, False, server_hostname=Role.WORKER.hostname),
            tls.accepting.wrap_socket(ends[1], True, False),
        )
        near, far = (TlsConnection(each, RateLimiter()) for each in sockets)
        for each in (near, far):
            connections.callback(each.abort)
        await asyncio.gather(near.shake_hands(), far.shake_hands())
        return near, far

    with ExitStack() as connections:
        yield connect


async def write_until_lost(connection):
    while not connection.lost:
        connection.send(DATA)


async def read_until_lost(connection):
    while not connection.lost:
        await asyncio.sleep(0)


async def test_a_write_after_a_hang_up_is_no_violation_of_tls(connect):
    near, far = await connect()
    far.abort()
    await write_until_lost(near)
    assert near.lost in ("the connection was closed", "connection reset by peer", "broken pipe")


@pytest.mark.parametrize("notice", [write_until_lost, read_until_lost])
async def test_a_broken_connection_breaks_no_other(connect, notice):
    (near, far), (sender, receiver) = await connect(), await connect()
    far.send(DATA)
    far.abort()
    await notice(near)
    for _ in range(2):
        sender.send(DATA)
        assert (await receiver.receive(Kind.BYTES)).payload == DATA.payload
    assert (sender.lost, receiver.lost) == (None, None)

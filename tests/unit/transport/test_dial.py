"""Dials that fail: whose fault that is said to be, and what is left open."""

import asyncio
import select
import socket
import ssl
import struct
from types import SimpleNamespace

import pytest

from streamgrid.errors import ConnectError, UnreachableError
from streamgrid.protocol.messages import JoinBond
from streamgrid.protocol.paths import WHOLE_WORKER, Path
from streamgrid.protocol.preamble import DAEMON, Preamble, PreambleAnswer, tag
from streamgrid.transport.net import dial, rate_limit


async def test_a_spent_uplink_is_not_the_far_ends_refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(rate_limit, "device_of", lambda sock: "lte")
    for device in (WHOLE_WORKER, "lte"):
        rate_limit.reset(tmp_path / "pace", None, device)
    limiter = rate_limit.RateLimiter(tmp_path / "pace")
    limiter.set_spent("lte", True)

    async def answer(reader, writer):
        await reader.read(1)
        writer.write(PreambleAnswer.PROCEED.pack())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        path = Path(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        with pytest.raises(UnreachableError) as failure:
            await dial.dial(None, "a", "b", path, DAEMON, limiter, JoinBond("a", "", path))
    assert str(failure.value) == (
        f'worker "a" cannot reach worker "b" at {path.address}: '
        "uplink lte has used its monthly budget"
    )


async def test_a_socket_that_is_reset_before_tls_begins_is_closed():
    """One that is left open warns when it is collected, and that fails the test."""
    with socket.create_server(("127.0.0.1", 0)) as port:
        with socket.create_connection(port.getsockname()) as peer:
            sock, _ = port.accept()
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        select.select([sock], [], [])
    tls = SimpleNamespace(accepting=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    preamble = Preamble(tag("a"), tag("b"), DAEMON).pack()
    with pytest.raises(ConnectError):
        await dial.accept(tls, sock, preamble, rate_limit.RateLimiter())
    assert sock.fileno() == -1

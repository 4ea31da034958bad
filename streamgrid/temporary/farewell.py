"""Leaves the cluster in the name of a temporary worker whose command was killed.

A connection that closes does not show the coordinator whether the worker or the network has gone.
"""

import asyncio
import sys
from contextlib import suppress
from typing import NamedTuple

import msgspec

from streamgrid.concurrency import Backoff
from streamgrid.errors import ConnectError, StreamgridError
from streamgrid.protocol.messages import Join, Leave
from streamgrid.transport.control_connection import dial_coordinator
from streamgrid.transport.net.addresses import Address
from streamgrid.transport.security import certificates
from streamgrid.transport.security.tls import Role, Tls

_PATIENCE = 10.0


class Farewell(NamedTuple):
    coordinator: str
    token: str
    join: Join


async def say(farewell: Farewell) -> None:
    tls, backoff = Tls(certificates.issue(farewell.token, Role.WORKER)), Backoff(0.1, 2.0)
    with suppress(StreamgridError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            while not await _leave(farewell, tls):
                await backoff.pause()


async def _leave(farewell: Farewell, tls: Tls) -> bool:
    try:
        connection = await dial_coordinator(Address.parse(farewell.coordinator), tls)
    except ConnectError:
        return False
    connection.send(farewell.join)
    connection.send(Leave())
    with suppress(ConnectError):
        while True:  # the coordinator hangs up once it has heard
            await connection.receive()
    connection.abort()
    return True


if __name__ == "__main__":
    asyncio.run(say(msgspec.json.decode(sys.stdin.buffer.read(), type=Farewell)))

"""Measuring a link: the receiving worker dials the sending one, and times what it is sent.

Short probes lie, because shapers let a burst through and TCP starts slowly. So a probe is bounded
in both bytes and time, and only its second half counts.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from streamgrid.errors import ConnectError
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.transport.wire import Wire

MAX_BYTES = 2 * 2**20
_MIN_SECONDS, _MAX_SECONDS = 0.5, 3.0
_ROUND_TRIPS = 12
_CHUNK = 16 * 2**10


async def send(wire: Wire) -> None:
    chunk = Frame(Kind.CHUNK, payload=os.urandom(_CHUNK))  # incompressible, in case of a tunnel
    try:
        with suppress(ConnectError, TimeoutError):
            async with asyncio.timeout(3 * _MAX_SECONDS):
                await wire.receive(Kind.PING)
                for _ in range(MAX_BYTES // _CHUNK):
                    wire.send(chunk)
                    await wire.drain()
                await wire.receive(Kind.PING)  # never comes: the receiver hangs up when done
    finally:
        wire.abort()


async def measure(wire: Wire) -> float:
    """Bytes a second from the other end of `wire`."""
    began = time.monotonic()
    readings = [(0.0, wire.bytes_received)]
    try:
        wire.send(Frame(Kind.PING))
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_SECONDS) as deadline:
                for count in range(MAX_BYTES // _CHUNK):
                    await wire.receive(Kind.CHUNK)
                    readings.append((time.monotonic() - began, wire.bytes_received))
                    if count == 0:
                        seconds = min(
                            max(_ROUND_TRIPS * readings[1][0], _MIN_SECONDS), _MAX_SECONDS
                        )
                        deadline.reschedule(asyncio.get_running_loop().time() + seconds)
    finally:
        wire.abort()
    return settled_rate([*readings, (time.monotonic() - began, wire.bytes_received)])


def settled_rate(readings: Sequence[tuple[float, int]]) -> float:
    """The rate over the later half of (seconds, total bytes) readings that start at 0 seconds."""
    end, total = readings[-1]
    halfway = (readings[1][0] + end) / 2
    earlier = [reading for reading in readings if reading[0] <= halfway and reading[1] < total]
    since, before = earlier[-1] if earlier else readings[0]
    return (total - before) / (end - since)

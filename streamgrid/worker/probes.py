"""Measuring a link: one end dials the other, and the receiving one times what it is sent.

Short probes lie, because shapers let a burst through and TCP starts slowly. So a probe is bounded
in both bytes and time, and only its second half counts. It ends early once its rate is steady.

A probe travels on a bond, as a stream does. It is over before a bond could notice random loss, so
its connections take BBR at once.
"""

import asyncio
import math
import os
import socket
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec.structs import replace

from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConnectError, ProtocolError, UnreachableError
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.messages import (
    AddressChecked,
    CheckAddress,
    ExpectProbe,
    JoinBond,
    Message,
    Probe,
    Probed,
)
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.protocol.preamble import DAEMON
from streamgrid.transport.multipath.bonds import Bonds
from streamgrid.transport.net import dial
from streamgrid.transport.net.accept import PendingHandshakes
from streamgrid.transport.net.connection import Connection
from streamgrid.transport.net.devices import device_of
from streamgrid.transport.net.rate_limit import RateLimiter
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT, Tls

MAX_BYTES = 2 * 2**20
_MIN_SECONDS, _MAX_SECONDS = 0.5, 3.0
_ROUND_TRIPS = 12
_CHUNK = 16 * 2**10
MIN_BYTES = 12 * _CHUNK
"""Fewer bytes are too coarse to show that a rate is steady."""
_STEADY = 0.15
_ANNOUNCEMENT_TIMEOUT = 3.0
"""A guest may dial before the coordinator's notice of it has arrived."""


@dataclass
class _ProbeDialler:
    _origin: str
    _target: str
    _paths: Sequence[Path]
    _tls: Tls
    _limiter: RateLimiter

    def paths(self) -> Sequence[Path]:
        return self._paths

    async def dial(self, path: Path, request: JoinBond) -> Connection:
        connection = await dial.dial(
            self._tls, self._origin, self._target, path, DAEMON, self._limiter, request
        )
        connection.use_bbr()
        return connection


@dataclass
class ProbeService:
    """A worker's side of probes, whichever end dials."""

    _name: str
    _tls: Tls
    _limiter: RateLimiter
    _send: Callable[[Message], None]
    _background: BackgroundTasks
    _uplinks: Callable[[], Sequence[Uplink] | None]
    """Returns those that are usable now, or None if the system's routing decides."""
    _handshakes: PendingHandshakes = field(default_factory=PendingHandshakes)
    _expected: dict[ExpectProbe, float] = field(default_factory=dict)
    """The time until which each announced guest may come."""
    _changed: Signal = field(default_factory=Signal)

    def __post_init__(self) -> None:
        self._bonds = Bonds(2 * MAX_BYTES, self._background)

    async def probe(self, probe: Probe) -> None:
        """Dials the other end of the link, which may be the sending or the receiving one."""
        other = probe.target if self._name == probe.source else probe.source
        try:
            if (usable := self._uplinks()) is not None and not usable:
                raise ConnectError(f'worker "{self._name}" has no uplink that is up')
            bond = await self._bonds.open(
                _ProbeDialler(self._name, other, probe.paths, self._tls, self._limiter)
            )
        except ConnectError as error:
            self._report_failure(probe, error)
        else:
            bond.send_message(probe)
            await self._take_part(probe, bond)

    async def check_address(self, check: CheckAddress) -> None:
        """Any answer from the right worker shows that the address leads to it."""
        dialler = _ProbeDialler(self._name, check.worker, check.paths, self._tls, self._limiter)
        try:
            (await self._bonds.open(dialler)).abort()
        except ConnectError as error:
            cause = str(error) if isinstance(error, UnreachableError) else None
            self._send(AddressChecked(check.worker, cause))
        else:
            self._send(AddressChecked(check.worker))

    def expect(self, notice: ExpectProbe) -> None:
        """Lets a guest have one probe, if it comes in time."""
        now = time.monotonic()
        self._expected = {each: until for each, until in self._expected.items() if now < until}
        self._expected[notice] = now + 2 * HANDSHAKE_TIMEOUT
        self._changed.notify()

    def adopt(self, sock: socket.socket, preamble: bytes) -> None:
        """Takes a socket on which another worker has dialled this daemon."""
        sock.setblocking(False)
        answering = self._background.spawn(self._answer_probe(sock, preamble))
        answering.add_done_callback(lambda _: sock.close())  # it may be cancelled before it begins

    async def _answer_probe(self, sock: socket.socket, preamble: bytes) -> None:
        with suppress(ConnectError, ProtocolError, TimeoutError):
            device = device_of(sock)
            greeting = dial.accept(self._tls, sock, preamble, self._limiter)
            connection, request = await self._handshakes.hold(sock, greeting)
            usable = self._uplinks() or ()
            connection.uplink = next((each for each in usable if each.device == device), None)
            if not isinstance(request, JoinBond) or (device and not connection.uplink):
                connection.abort()
                return
            connection.use_bbr()
            if bond := await self._bonds.accept(connection, request):
                try:
                    async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                        probe = await bond.receive_message()
                    if isinstance(probe, Probe) and await self._admits(probe, bond.guest):
                        await self._take_part(probe, bond)
                finally:
                    bond.abort()

    async def _admits(self, probe: Probe, guest: str | None) -> bool:
        if guest is None:
            return True
        notice = ExpectProbe(probe.source, probe.target, guest)
        await self._changed.within(_ANNOUNCEMENT_TIMEOUT, lambda: notice in self._expected)
        return time.monotonic() < self._expected.pop(notice, -math.inf)

    async def _take_part(self, probe: Probe, connection: Connection) -> None:
        try:
            if self._name == probe.source:
                await _send_chunks(connection)
            else:
                self._send(await _measure(probe, connection))
        except (ConnectError, ProtocolError) as error:
            self._report_failure(probe, error)

    def _report_failure(self, probe: Probe, error: Exception) -> None:
        failure = Probed(probe.source, 0.0, error=str(error), target=probe.target)
        self._send(replace(failure, unreachable=isinstance(error, UnreachableError)))


async def _send_chunks(connection: Connection) -> None:
    chunk = Frame(Kind.CHUNK, payload=os.urandom(_CHUNK))  # incompressible, in case of a tunnel
    try:
        with suppress(ConnectError, TimeoutError):
            async with asyncio.timeout(3 * _MAX_SECONDS):
                await connection.receive(Kind.PING)
                connection.send(Frame(Kind.PONG))
                for _ in range(MAX_BYTES // _CHUNK):
                    connection.send(chunk)
                    await connection.drain()
                await connection.receive(Kind.PING)  # never comes: the receiver hangs up when done
    finally:
        connection.abort()


async def _measure(probe: Probe, connection: Connection) -> Probed:
    began = time.monotonic()
    readings = [(0.0, connection.bytes_received)]
    round_trip = None
    try:
        connection.expect_data()
        connection.send(Frame(Kind.PING))
        with suppress(TimeoutError):
            async with asyncio.timeout(_MAX_SECONDS) as deadline:
                await connection.receive(Kind.PONG)
                round_trip = time.monotonic() - began
                deadline.reschedule(asyncio.get_running_loop().time() + time_limit(round_trip))
                for _ in range(MAX_BYTES // _CHUNK):
                    await connection.receive(Kind.CHUNK)
                    readings.append((time.monotonic() - began, connection.bytes_received))
                    if is_steady(readings, round_trip):
                        break
    finally:
        connection.abort()
    readings.append((time.monotonic() - began, connection.bytes_received))
    rate = settled_rate(readings, round_trip or 0)
    return Probed(probe.source, rate, round_trip, connection.bytes_received, target=probe.target)


def time_limit(round_trip: float) -> float:
    return min(max(_ROUND_TRIPS * round_trip, _MIN_SECONDS), _MAX_SECONDS)


def is_steady(readings: Sequence[tuple[float, int]], round_trip: float) -> bool:
    """Says whether half of the time has passed, and the last two thirds of that half agree.

    In slow start, or at the end of a shaper's burst, they would not.
    """
    first, (end, total) = readings[1][0], readings[-1]
    if total < MIN_BYTES or end - first < time_limit(round_trip) / 2:
        return False
    thirds = (bisect(readings, (first + (end - first) * n / 3, math.inf)) for n in (1, 2))
    marks = [*(readings[index - 1] for index in thirds), readings[-1]]
    if marks[0] == marks[1]:
        return False
    middle, last = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(marks))
    return math.isclose(middle, last, rel_tol=_STEADY)


def settled_rate(readings: Sequence[tuple[float, int]], round_trip: float) -> float:
    """The rate over the later half of (seconds, total bytes) readings that start at 0 seconds.

    On a long link the rate is still rising, so the later half of the bytes counts, if that came in
    less time. A receiver that was held up finds a backlog, and reads too high a rate. So the result
    is no more than the rate since TCP's slow start.
    """
    first, (end, total) = readings[1][0], readings[-1]

    def rate_since(moment: float) -> float:
        earlier = [reading for reading in readings if reading[0] <= moment and reading[1] < total]
        since, before = earlier[-1] if earlier else readings[0]
        return (total - before) / (end - since)

    half_had_come = next(seconds for seconds, size in readings if 2 * size >= total)
    halfway = max((first + end) / 2, min(half_had_come, end - round_trip))
    return min(rate_since(halfway), rate_since(min(first + _ROUND_TRIPS * round_trip, halfway)))

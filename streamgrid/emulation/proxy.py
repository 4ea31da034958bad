"""Plays a scenario without root: a proxy that every connection between workers goes through.

Workers advertise its address instead of their own. The preamble of each connection says which two
workers it joins; after that the proxy passes bytes on through the sender's uplink, the link and the
receiver's uplink. It shapes a byte stream, so it has no packet loss and no TCP slow start.
"""

import asyncio
import math
import random
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from streamgrid.concurrency import BackgroundTasks
from streamgrid.emulation.scenario import Conditions, Direction
from streamgrid.errors import ProtocolError
from streamgrid.logging_setup import log_crash
from streamgrid.measurement.scheduler_views import Link
from streamgrid.protocol.preamble import PREAMBLE_SIZE, Preamble, tag
from streamgrid.transport.net.addresses import Address, connect, listen, receive_exactly

Script = Callable[[Link, float], Conditions]
"""What a link is like at a time, in seconds from the beginning."""
UplinkScript = Callable[[str, Direction, float], Conditions]
"""The same for one direction of a worker's uplink."""

_QUANTUM = 0.005
"""The time that one read occupies its link."""
_BURST = 0.02
"""How much idle time a link may make up for, since timers are coarse."""
_MIN_READ, _MAX_READ = 1500, 256 * 2**10
_QUEUE = 128 * 2**10
_MAX_READS_IN_FLIGHT = 1024


class _Bottleneck:
    """One direction of a link or of an uplink, at which connections take turns."""

    def __init__(self, conditions: Callable[[], Conditions]) -> None:
        self.conditions = conditions
        self._free_at = 0.0
        self._turn = asyncio.Lock()

    async def take(self, size: int) -> float:
        """Waits until `size` bytes have passed, and returns the delay that they have yet to see."""
        async with self._turn:
            while not (conditions := self.conditions()).rate:
                await asyncio.sleep(_BURST)
            self._free_at = max(self._free_at, time.monotonic() - _BURST) + size / conditions.rate
            await _sleep_until(self._free_at)
        return conditions.delay + random.uniform(0, conditions.jitter)


class _Shaper:
    """All that lies on the way from one worker to another."""

    def __init__(self, *bottlenecks: _Bottleneck) -> None:
        self._bottlenecks = bottlenecks

    @property
    def read_size(self) -> int:
        rate = min(each.conditions().rate for each in self._bottlenecks)
        return int(min(max(rate * _QUANTUM, _MIN_READ), _MAX_READ))

    async def transmit(self, size: int) -> float:
        """Waits until the way has taken `size` bytes, and says when they reach its far end."""
        delays = [await each.take(size) for each in self._bottlenecks]
        return time.monotonic() + sum(delays)


class ProxyNetwork:
    def __init__(
        self,
        script: Script,
        workers: Collection[str],
        locate: Callable[[str], str],
        uplinks: UplinkScript = lambda *_: Conditions(),
    ) -> None:
        """`locate` gives the address on which a worker really listens."""
        self._script = script
        self._uplinks = uplinks
        self._names = {tag(name): name for name in workers}
        self._locate = locate
        self._began_at = math.inf
        self._links: dict[Link, _Bottleneck] = {}
        self._uplink_ways: dict[tuple[str, Direction], _Bottleneck] = {}
        self._background = BackgroundTasks(log_crash)
        self._port = listen(Address("127.0.0.1", 0))
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _QUEUE)
        self.address = Address.of(self._port)
        self._background.spawn(self._serve())

    def begin(self) -> None:
        """Starts the scenario's clock. Until then it stands at 0."""
        self._began_at = time.monotonic()

    async def close(self) -> None:
        await self._background.close()
        self._port.close()

    def _now(self) -> float:
        return max(0.0, time.monotonic() - self._began_at)

    def _shaper(self, link: Link) -> _Shaper:
        own = self._links.setdefault(link, _Bottleneck(lambda: self._script(link, self._now())))
        return _Shaper(self._uplink(link[0], "out"), own, self._uplink(link[1], "in"))

    def _uplink(self, worker: str, direction: Direction) -> _Bottleneck:
        new = _Bottleneck(lambda: self._uplinks(worker, direction, self._now()))
        return self._uplink_ways.setdefault((worker, direction), new)

    async def _serve(self) -> None:
        while True:
            near, _ = await asyncio.get_running_loop().sock_accept(self._port)
            self._background.spawn(self._join(near))

    async def _join(self, near: socket.socket) -> None:
        with near, suppress(OSError, ProtocolError, KeyError):
            opening = await receive_exactly(near, PREAMBLE_SIZE)
            preamble = Preamble.unpack(opening)
            origin, target = self._names[preamble.origin], self._names[preamble.target]
            with await connect(Address.parse(self._locate(target))) as far:
                pumps = BackgroundTasks(log_crash)
                try:
                    there = pumps.spawn(_pump(near, far, self._shaper((origin, target)), opening))
                    back = pumps.spawn(_pump(far, near, self._shaper((target, origin))))
                    await asyncio.wait([there, back], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    await pumps.close()


async def _pump(
    source: socket.socket, sink: socket.socket, shaper: _Shaper, data: bytes = b""
) -> None:
    """Returns once the source's end, or the sink's failure, has crossed the link."""
    loop = asyncio.get_running_loop()
    in_flight = asyncio.Queue[tuple[float, bytes]](_MAX_READS_IN_FLIGHT)

    async def take(data: bytes) -> None:
        with suppress(OSError):
            while data := data or await loop.sock_recv(source, shaper.read_size):
                await in_flight.put((await shaper.transmit(len(data)), data))
                data = b""
                await asyncio.sleep(0)
        await in_flight.put((await shaper.transmit(0), b""))

    taking = BackgroundTasks(log_crash)
    taking.spawn(take(data))
    try:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                due, arrived = await in_flight.get()
                await _sleep_until(due)
                if not arrived:
                    return
                await loop.sock_sendall(sink, arrived)
    finally:
        await taking.close()


async def _sleep_until(moment: float) -> None:
    if (wait := moment - time.monotonic()) > 0:
        await asyncio.sleep(wait)

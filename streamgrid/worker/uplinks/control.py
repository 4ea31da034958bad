"""Dials the coordinator by the best uplink, and finds another before that one is missed.

The connection in use is kept until its replacement is ready. So the coordinator never sees the
worker leave, and a false alarm costs only a handshake.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, NoReturn

from streamgrid.concurrency import Backoff
from streamgrid.errors import ConnectError, UnreachableError
from streamgrid.protocol.messages import Joined, Message
from streamgrid.protocol.paths import Uplink
from streamgrid.transport.control_connection import ControlConnection, dial_coordinator
from streamgrid.transport.coordinator_race import dial_by_devices, discard
from streamgrid.transport.net.addresses import Address, is_within_host
from streamgrid.transport.security.tls import HANDSHAKE_TIMEOUT, Tls
from streamgrid.worker.monthly_traffic import TrafficCount
from streamgrid.worker.uplinks.availability import Uplinks
from streamgrid.worker.uplinks.line_checks import LineChecks

TICKS = 5
"""How often the connection is looked at in each heartbeat."""
_UNACKNOWLEDGED, _UNANSWERED, _UNUSABLE = 1.25, 2.0, 3.0
"""These are in heartbeats. The coordinator's kernel acknowledges even while its process is busy."""
_TIME_TO_ANSWER = 1.0


class Plan(NamedTuple):
    tiers: tuple[tuple[str, ...], ...]
    """The devices to dial by. Those of one tier race, and each tier is ahead of the next."""
    is_urgent: bool


class Watch:
    """Decides when the connection should move, and where to.

    Heartbeats go both ways, so on a sound connection both of the kernel's counts keep rising,
    however slow the link or long a message. It counts ticks, so that a pause of ours is no stall.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._counts = 0, 0
        self._idle = [0, 0]
        self._unusable = 0

    def tick(self, counts: tuple[int, int], usable: Sequence[Uplink]) -> Plan:
        """`counts` are the bytes acknowledged and received. Raises ConnectError to hang up."""
        for way, count in enumerate(counts):
            self._idle[way] = 0 if count > self._counts[way] else self._idle[way] + 1
        self._counts = counts
        own = next((each for each in usable if each.device == self._device), None)
        self._unusable = 0 if own else self._unusable + 1
        if self._unusable > _UNUSABLE * TICKS:
            raise ConnectError(f"uplink {self._device} can no longer be used")
        if own is None:
            return Plan(_tiers(usable), is_urgent=True)
        outward, inward = self._idle
        if outward >= _UNACKNOWLEDGED * TICKS or inward >= _UNANSWERED * TICKS:
            others = _tiers([each for each in usable if each is not own])
            return Plan((*others, (own.device,)), is_urgent=True)
        return Plan(_tiers([each for each in usable if each.cost < own.cost]), is_urgent=False)


def _tiers(usable: Sequence[Uplink]) -> tuple[tuple[str, ...], ...]:
    by_cost = groupby(usable, lambda each: each.cost)
    return tuple(tuple(each.device for each in tier) for _, tier in by_cost)


class CoordinatorDialler:
    def __init__(self, address: Address, tls: Tls, uplinks: Uplinks, count: TrafficCount) -> None:
        self._address = address
        self._tls = tls
        self._uplinks = uplinks
        self._count = count
        self._checks = LineChecks(address, uplinks)
        self._dial_took, self._unanswered = 0.0, 0

    async def dial(self) -> ControlConnection:
        if usable := self._uplinks.usable:
            return await self._dial_by(_tiers(usable))
        if usable is None or await is_within_host(self._address):
            return await dial_coordinator(self._address, self._tls)
        raise UnreachableError(f"cannot reach the coordinator at {self._address}: no uplink is up")

    async def answer(self, connection: ControlConnection) -> Message:
        """Awaits the answer to a Join, but leaves time to turn to another uplink if this one died.

        The coordinator counts our silence from the Join on. A slow link has shown itself in the
        dial, and a busy coordinator gets twice as long at each further try.
        """
        patience = HANDSHAKE_TIMEOUT
        if connection.device and len(self._uplinks.usable or ()) > 1:
            patience = min(self._dial_took + _TIME_TO_ANSWER * 2**self._unanswered, patience)
            self._unanswered += patience < HANDSHAKE_TIMEOUT
        answer = await connection.answer(patience)
        self._unanswered = 0
        return answer

    async def replacement(
        self, current: ControlConnection, serve: Coroutine[Any, Any, NoReturn], joined: Joined
    ) -> ControlConnection:
        """Runs `serve` until there is a better connection.

        Meanwhile it counts the connection's traffic, and checks the lines of the other uplinks.
        """
        device, timeout, tick = current.device, joined.timeout, joined.heartbeat / TICKS
        assert device
        watch, counted, plan = Watch(device), (0, 0), Plan((), is_urgent=False)
        serving = asyncio.create_task(serve)
        attempt = asyncio.create_task(self._follow(plan, timeout))
        try:
            self._uplinks.check_routes_to(current.remote_host)
            while True:
                await asyncio.wait(
                    [serving, attempt], timeout=tick, return_when=asyncio.FIRST_COMPLETED
                )
                if serving.done():
                    serving.result()
                counts = current.kernel_counts()
                self._count.add({device: (counts[0] - counted[0], counts[1] - counted[1])})
                counted = counts
                self._checks.tick(device, timeout)
                if plan != (plan := watch.tick(counts, self._uplinks.usable or ())):
                    discard(attempt)
                    attempt = asyncio.create_task(self._follow(plan, timeout))
                elif attempt.done():
                    return attempt.result()
        except BaseException:
            discard(attempt)
            raise
        finally:
            serving.cancel()
            self._checks.interrupt()

    async def _dial_by(self, tiers: Sequence[Sequence[str]]) -> ControlConnection:
        clock = asyncio.get_running_loop().time
        began, connection = clock(), await dial_by_devices(self._address, self._tls, tiers)
        self._dial_took = clock() - began
        return connection

    async def _follow(self, plan: Plan, timeout: float) -> ControlConnection:
        """A connection that works is given up only for one that is quick to shake hands."""
        backoff = Backoff(0.05, 2.0)
        while True:
            if not (plan.is_urgent and plan.tiers):
                await asyncio.sleep(timeout)
            if plan.tiers:
                with suppress(ConnectError, TimeoutError):
                    async with asyncio.timeout(timeout if plan.is_urgent else timeout / 2):
                        return await self._dial_by(plan.tiers)
                await backoff.pause()

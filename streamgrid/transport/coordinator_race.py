"""Dials the coordinator in several ways, the preferred ones first, and keeps one connection."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from streamgrid.errors import ConnectError, ProtocolError, RejectedError, UnreachableError
from streamgrid.transport.control_connection import ControlConnection, dial_coordinator
from streamgrid.transport.net.addresses import Address, other_devices_to
from streamgrid.transport.security.tls import Tls

_HEAD_START, _SYSTEM_HEAD_START = 0.5, 1.0
"""The seconds by which a tier of devices is ahead of the next, and the system's route of all."""
_LAST_CHANCE = 5.0
"""For how long other devices may hold back the news that the system's route has failed."""

_Dial = Callable[[], Coroutine[Any, Any, ControlConnection]]
_Attempt = asyncio.Task[ControlConnection]


async def dial_by_devices(
    address: Address, tls: Tls, tiers: Sequence[Sequence[str]]
) -> ControlConnection:
    """The devices of one tier race, and each tier is ahead of the next."""
    dials = [[partial(dial_coordinator, address, tls, device) for device in tier] for tier in tiers]
    return await _race(dials, _HEAD_START)


async def dial_by_any_route(address: Address, tls: Tls) -> ControlConnection:
    """Tries the host's other devices if the system's route fails or is slow.

    If all fail, the error is that of the system's route.
    """
    failure: ConnectError | ProtocolError | None = None

    async def by_system() -> ControlConnection:
        nonlocal failure
        try:
            return await dial_coordinator(address, tls)
        except (ConnectError, ProtocolError) as error:
            failure = error
            limit.reschedule(asyncio.get_running_loop().time() + _LAST_CHANCE)
            raise

    async def by_others() -> ControlConnection:
        if not (devices := await other_devices_to(address)):
            raise UnreachableError("no other device has a route")
        return await dial_by_devices(address, tls, [[device] for device in devices])

    with suppress(ConnectError, TimeoutError):
        async with asyncio.timeout(None) as limit:
            return await _race([[by_system], [by_others]], _SYSTEM_HEAD_START)
    assert failure
    raise failure


def discard(attempt: _Attempt) -> None:
    """Stops a dial, or hangs up if it has got through."""

    def hang_up(_: object) -> None:
        if not (attempt.cancelled() or attempt.exception()):
            attempt.result().abort()

    attempt.cancel()
    attempt.add_done_callback(hang_up)


async def _race(tiers: Sequence[Sequence[_Dial]], head_start: float) -> ControlConnection:
    attempts: list[_Attempt] = []
    try:
        for tier in tiers:
            attempts += (asyncio.create_task(dial()) for dial in tier)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if tier is tiers[-1] else head_start):
                    if winner := await _first_success(attempts):
                        attempts.remove(winner)
                        return winner.result()
    finally:
        for attempt in attempts:
            discard(attempt)
    raise _combined([attempt.exception() for attempt in attempts])


async def _first_success(attempts: list[_Attempt]) -> _Attempt | None:
    while True:
        winner = next((each for each in attempts if each.done() and not each.exception()), None)
        if winner or not (pending := [each for each in attempts if not each.done()]):
            return winner
        await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)


def _combined(errors: list[BaseException | None]) -> BaseException:
    """A refusal by one uplink alone may come from something in its way, such as a login page."""
    for error in errors:
        if error and not isinstance(error, ConnectError | ProtocolError):
            return error
    kinds = (RejectedError, UnreachableError, ConnectError)
    shared = (kind for kind in kinds if all(isinstance(each, kind) for each in errors))
    return next(shared, ConnectError)("; ".join(dict.fromkeys(map(str, errors))))

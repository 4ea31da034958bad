"""Finds the uplinks whose device is up but whose line is dead.

A check is a TCP handshake with the coordinator and nothing more, which is about 400 bytes. Checks
run only while the worker is connected by another uplink, so that a failure is the line's.
"""

import asyncio
import time
from typing import NamedTuple

from streamgrid.concurrency import BackgroundTasks
from streamgrid.logging_setup import log_crash
from streamgrid.protocol.paths import Uplink
from streamgrid.transport.net.addresses import Address, connect
from streamgrid.worker.uplinks.availability import Uplinks


class _Pauses(NamedTuple):
    after_answer: float
    after_silence: float


_FREE, _COSTLY = _Pauses(30.0, 5.0), _Pauses(600.0, 60.0)


class LineChecks:
    def __init__(self, coordinator: Address, uplinks: Uplinks) -> None:
        self._coordinator = coordinator
        self._uplinks = uplinks
        self._background = BackgroundTasks(log_crash)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._due: dict[str, float] = {}
        """A device that is not here is checked at once, as when control has just left it."""

    def tick(self, control: str, patience: float) -> None:
        """Starts the checks that are due. The connection by device `control` needs none."""
        idle = {each.device: each for each in self._uplinks.unobstructed if each.device != control}
        for device in [each for each in self._running if each not in idle]:
            self._running.pop(device).cancel()
            self._due.pop(device, None)
            self._uplinks.clear_silence(device)
        for device, uplink in idle.items():
            is_running = device in self._running and not self._running[device].done()
            if not is_running and time.monotonic() >= self._due.get(device, 0.0):
                self._running[device] = self._background.spawn(self._check(uplink, patience))

    def interrupt(self) -> None:
        """The checks under way are dropped, and the next tick starts them again."""
        self._background.cancel()

    async def _check(self, uplink: Uplink, patience: float) -> None:
        pauses, began_at = _COSTLY if uplink.cost else _FREE, time.time()
        try:
            (await connect(self._coordinator, patience, uplink.device)).close()
        except OSError:
            self._due[uplink.device] = time.monotonic() + pauses.after_silence
            self._uplinks.note_silence(uplink.device, began_at)
        else:
            self._due[uplink.device] = time.monotonic() + pauses.after_answer
            self._uplinks.clear_silence(uplink.device)

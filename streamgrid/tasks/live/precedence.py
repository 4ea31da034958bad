"""Lets a live stream have the link before a recording. A runner has both tasks, and one job."""

import time

from streamgrid.concurrency import Signal

_TURN, _PAUSE = 0.25, 2.25
"""A recording has a tenth of the time all the same, since its link may be another one."""


class Precedence:
    def __init__(self) -> None:
        self._claimants: set[object] = set()
        self._changed = Signal()
        self._turn_ends = 0.0

    def claim(self, claimant: object, is_claiming: bool) -> None:
        if is_claiming:
            self._claimants.add(claimant)
        elif claimant in self._claimants:
            self._claimants.remove(claimant)
            self._changed.notify()

    async def give_way(self) -> None:
        is_barred = self._claimants and time.monotonic() >= self._turn_ends
        if is_barred and not await self._changed.within(_PAUSE, lambda: not self._claimants):
            self._turn_ends = time.monotonic() + _TURN


PRECEDENCE = Precedence()

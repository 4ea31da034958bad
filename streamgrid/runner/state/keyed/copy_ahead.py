"""Copies keyed state to a successor while the task runs, so that it parks only for the remainder.

The first *pass* sends everything, and each later one what has changed during the one before. If the
passes do not shrink, the task is slowed: it may change only half as many entries as have been sent.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing, suppress

from streamgrid.errors import ConnectError
from streamgrid.protocol.messages import CaughtUp, PassEnded
from streamgrid.protocol.status import CopyProgress
from streamgrid.runner.state.keyed.blocks import send_block
from streamgrid.runner.state.keyed.changes import Capture, Tracker
from streamgrid.runner.state.keyed.pacing import Pace
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.transport.net.connection import Connection

WORTHWHILE = 64 * 2**10
"""A state of fewer bytes than this is simply sent once the task has parked."""
_REMAINDER = 0.02
"""The task may park once what is left would take these seconds."""
_SHRINKING, _STALLED = 0.6, 0.9
_BETWEEN_PASSES = 0.01


class CopyAhead:
    def __init__(
        self, store: KeyedStore, connection: Connection, on_progress: Callable[[], None]
    ) -> None:
        self._store, self._connection, self._on_progress = store, connection, on_progress
        self._tracker = Tracker(store, may_give_up=False)
        self._unsent: Capture | None = None
        self._passes = self._done = self._total = 0
        self._rate = 0.0
        """The entries a second of the best pass so far."""
        self._slows_task = False

    @property
    def progress(self) -> CopyProgress | None:
        if not self._passes:
            return None
        return CopyProgress(self._passes, self._done, self._total, self._slows_task)

    @property
    def holds_task(self) -> bool:
        return self._slows_task and self._remainder > (self._done + self._rate * _REMAINDER) / 2

    async def run(self) -> None:
        """Tells the successor once little is left, and then keeps it little until cancelled."""
        if self._store.weight() < WORTHWHILE:
            self._connection.send_message(CaughtUp())
            return
        with suppress(ConnectError):  # which is the successor's to report
            while not await self._catch_up():
                pass
            self._connection.send_message(CaughtUp())
            while True:
                await asyncio.sleep(_BETWEEN_PASSES)
                await self._catch_up()
        self.close()

    def last_pass(self) -> Capture:
        """Call this once `run` has been cancelled, just after a flush at a safe point."""
        if self._unsent:
            self._tracker.take_back(self._unsent)
        capture = self._tracker.capture(pinned=True)
        self.close()
        return capture

    def close(self) -> None:
        self._tracker.reset()
        self._slows_task = False
        self._on_progress()

    @property
    def _remainder(self) -> int:
        return self._tracker.count + self._store.open_values

    async def _catch_up(self) -> bool:
        """Makes one pass, and says whether the task might park after it."""
        began, connection = time.monotonic(), self._connection
        self._store.flush()
        capture = self._unsent = self._tracker.capture(pinned=False)
        self._passes, self._done, self._total = self._passes + 1, 0, capture.count
        self._on_progress()
        async with aclosing(Pace().read(capture)) as blocks:
            async for block, entries in blocks:
                await send_block(connection, block)
                self._done += entries
                self._on_progress()
        self._unsent = None
        connection.send_message(PassEnded())
        await connection.receive_message()
        took = time.monotonic() - began - (connection.round_trip or 0.0)
        self._rate = max(self._rate, capture.count / max(took, _REMAINDER))
        self._store.flush()
        left, was_slowed = self._tracker.count, self._slows_task
        if left <= self._rate * _REMAINDER:
            return True
        self._slows_task |= left > _SHRINKING * capture.count
        return was_slowed and left > _STALLED * capture.count  # one batch changes that much

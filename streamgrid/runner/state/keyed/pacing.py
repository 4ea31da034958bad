"""Reads a capture in the time that the runner's tasks leave, or else in a share of the time."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Iterator

from streamgrid.runner.state.keyed.changes import Capture

_OTHERS_SHARE = 4
_LONGEST_RUN, _LARGEST_RUN = 0.025, 2 * 2**20
_IDLE_TURN = 0.0005
"""If a turn of the loop is over within these seconds, nothing else wanted to run."""


class Pace:
    """Takes a fifth of a busy runner's time, and about half after `hurry_after` seconds."""

    def __init__(self, hurry_after: float = math.inf) -> None:
        self.given_way = 0.0
        """The seconds that it has left to others, when it could have gone on."""
        self._hurries_at = time.monotonic() + hurry_after

    async def read(self, capture: Capture) -> AsyncGenerator[tuple[bytes, int], None]:
        """Yields runs of its blocks, each with the number of entries in it."""
        blocks, length = capture.blocks(), 0.0
        while True:
            began = time.monotonic()
            run, entries = _take(blocks, began + length)
            if not run:
                return
            made_at = time.monotonic()
            yield run, entries
            waited = time.monotonic() - made_at  # in which others have had a turn
            if made_at >= self._hurries_at:
                length = min(waited, _LONGEST_RUN)
            elif (owed := _OTHERS_SHARE * (made_at - began) - waited) > 0:
                await self._give_way(owed)

    async def _give_way(self, seconds: float) -> None:
        began, given = time.monotonic(), 0.0
        while given < seconds:
            await asyncio.sleep(0)
            before, given = given, time.monotonic() - began
            if given - before <= _IDLE_TURN:
                break
        self.given_way += given


def _take(blocks: Iterator[tuple[bytes, int]], until: float) -> tuple[bytes, int]:
    run, size, entries = [], 0, 0
    for block, count in blocks:
        run.append(block)
        size, entries = size + len(block), entries + count
        if size >= _LARGEST_RUN or time.monotonic() >= until:
            break
    return b"".join(run), entries

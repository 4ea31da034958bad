"""Reads a capture in the time that the runner's tasks leave, or else in a fifth of the time."""

import asyncio
import time
from collections.abc import AsyncGenerator

from streamgrid.runner.state.keyed.changes import Capture

_OTHERS_SHARE = 4
_IDLE_TURN = 0.0005
"""If a turn of the loop is over within these seconds, nothing else wanted to run."""


async def paced(capture: Capture) -> AsyncGenerator[tuple[bytes, int], None]:
    """Yields its blocks, each with the number of entries in it."""
    owed, began = 0.0, time.monotonic()
    for block in capture.blocks():
        owed += _OTHERS_SHARE * (time.monotonic() - began)
        paused = time.monotonic()
        yield block
        owed -= time.monotonic() - paused
        while owed > 0:
            turn_began = time.monotonic()
            await asyncio.sleep(0)
            turn = time.monotonic() - turn_began
            owed = owed - turn if turn > _IDLE_TURN else 0.0
        owed, began = max(owed, 0.0), time.monotonic()

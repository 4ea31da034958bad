"""The time limit of a command whose job cannot go on without it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from streamgrid.errors import StreamgridError
from streamgrid.protocol.status_text import describe_time_limit

_TIME_FOR_THE_COORDINATOR = 2.0


class OutOfTimeError(StreamgridError):
    pass


@asynccontextmanager
async def time_limit(max_time: float | None) -> AsyncIterator[None]:
    """Cancels the block and raises OutOfTimeError, if no coordinator has ended the job in time."""
    try:
        async with asyncio.timeout(max_time and max_time + _TIME_FOR_THE_COORDINATOR) as timeout:
            yield
    except TimeoutError:
        if not (max_time and timeout.expired()):
            raise
        raise OutOfTimeError(describe_time_limit(max_time)) from None

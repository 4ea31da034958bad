"""What lets a sink go on taking input while its server is down.

A barrier reaches a sink only behind the data before it. So a sink that took nothing would hold up
its region's checkpoints, and with them every acknowledgement and every other sink. Instead it keeps
a bounded *backlog* in its state, which checkpoints cover and moves carry like any other.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol, TypeVar

from streamgrid.api import Context, TransientError
from streamgrid.concurrency import Signal

T = TypeVar("T")

DEFAULT_SPOOL = 64 * 2**20


class Retrier(Protocol):
    """A source's context, or a sink's backlog."""

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T: ...


class Backlog:
    """Says how much a sink may hold. A server that is merely slow earns it no room.

    After an outage the sink takes half as much as it delivers. Barriers thus keep coming, while the
    backlog, which makes checkpoints costly, shrinks to nothing.
    """

    def __init__(self, ctx: Context, capacity: int) -> None:
        self.changed = Signal()
        self._ctx = ctx
        self._capacity = capacity
        self._allowed = 0
        self._failing: set[object] = set()
        self._since: dict[int, float] = {}

    @property
    def is_stalled(self) -> bool:
        """A request has failed, and has not succeeded since."""
        return bool(self._failing)

    def take_over(self, held: int) -> None:
        """The sink has resumed with a backlog of `held` bytes."""
        self._allowed = min(held, self._capacity)

    def note_waiting(self, batches: Iterable[int]) -> None:
        """Takes the numbers of all batches that wait. A new one is as old as the latest input."""
        latest = self._ctx.input_since
        self._since = {number: self._since.get(number, latest) for number in batches}
        self._ctx.note_backlog(min(self._since.values(), default=None))

    def has_room(self, held: int) -> bool:
        return held < self._allowed

    def note_delivery(self, size: int, *, held: int) -> None:
        """The server has accepted `size` bytes, and `held` are left."""
        if not self._failing:
            self._allowed = min(self._allowed, held + size) - size // 2 if held else 0
        self.changed.notify()

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """`ctx.retry`, during which the sink is stalled once a try has failed."""

        async def watched() -> T:
            try:
                return await attempt()
            except TransientError:
                self._failing.add(watched)
                self._allowed = self._capacity
                self.changed.notify()
                raise

        try:
            return await self._ctx.retry(watched)
        finally:
            self._failing.discard(watched)

    async def until_done_or_stalled(self, work: asyncio.Task[Any]) -> None:
        work.add_done_callback(lambda _: self.changed.notify())
        await self.changed.until(lambda: work.done() or self._failing)

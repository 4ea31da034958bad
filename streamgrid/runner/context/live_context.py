"""The part of a running task's context that is about lag: measuring it, and keeping it short."""

import asyncio
import time
from collections.abc import Coroutine
from functools import cached_property
from typing import Any, TypeVar

from streamgrid.api.spool_context import Outlet
from streamgrid.concurrency import Stopwatch
from streamgrid.records.gaps import Gap
from streamgrid.runner.context.output_routing import Shipment
from streamgrid.runner.context.record_context import RunningRecordContext
from streamgrid.transport.channel.marks import MARK_EVERY

T = TypeVar("T")

KEPT_GAPS = 20
_CLOCK_SLACK = 365 * 86400
"""A saved time may be ahead after the clock was set, but only a Unix time is this far ahead."""


class RunningLiveContext(RunningRecordContext):
    _backlog_since: float | None = None

    @cached_property
    def withholding(self) -> Stopwatch:
        """Runs while the task gives no credit. Its input is then as good as waiting for it."""
        return Stopwatch()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        marker = asyncio.create_task(self._mark_regularly()) if self._channels.outputs else None
        try:
            return await super().run(coroutine)
        finally:
            if marker:
                marker.cancel()

    @property
    def lag(self) -> float | None:
        """None if all of the task's data is from sources that are known to end."""
        now = time.monotonic()
        if self._channels.inputs:
            ends = self._channels.inputs.values()
            if all(end.marks.lag(now) is None for end in ends):
                return None
        elif self._is_finite:
            return None
        return max(self._input_lag(now), now - (self._backlog_since or now))

    @property
    def input_since(self) -> float:
        now = time.monotonic()
        return now - self._input_lag(now)

    def note_backlog(self, since: float | None) -> None:
        if since is not None and not since <= time.monotonic() + _CLOCK_SLACK:
            raise ValueError(f"ctx.note_backlog() takes a past time.monotonic(), not {since}")
        self._backlog_since = since

    @property
    def is_repeatable(self) -> bool:
        return self._machine.order.repeatable

    @property
    def is_live(self) -> bool:
        return self._machine.order.live

    def withhold_credit(self, withholds: bool) -> None:
        self.withholding.set(withholds)
        for receiver in self._channels.inputs.values():
            receiver.withhold_credit(withholds)

    @property
    def outlet(self) -> Outlet:
        return self._router.outlet

    async def until_room(self) -> None:
        if not self._router.has_room():
            with self.blocked:
                await self._changed.until(self._router.has_room)

    def count_gap(self, gap: Gap, *, is_new: bool) -> None:
        counts = self._other_counts
        earlier = [*counts.latest_gaps]
        counted = 0 if is_new else earlier.pop().size
        self._count(
            dropped=counts.dropped + gap.size - counted,
            gaps=counts.gaps + is_new,
            latest_gaps=(*earlier, gap)[-KEPT_GAPS:],
        )

    @property
    def _is_finite(self) -> bool:
        spec = self._machine.order.spec
        return (self._will_end or spec.replayable) and not (self.endless or spec.max_lag)

    def _input_lag(self, now: float) -> float:
        flowing = (end for end in self._channels.inputs.values() if not end.inbox.ended)
        return max((end.marks.lag(now) or 0.0 for end in flowing), default=0.0)

    def _ship(self, shipment: Shipment, lineage: int | None) -> None:
        if self._machine.order.spec.max_lag:  # its consumers need the age of every batch
            self._router.mark(self.lag or 0.0, ahead=1)
        super()._ship(shipment, lineage)

    async def _mark_regularly(self) -> None:
        """A source that turns out to have an end goes on, or its last mark would age for ever."""
        has_begun = False
        while True:
            await asyncio.sleep(MARK_EVERY)
            has_begun |= (lag := self.lag) is not None
            if has_begun and not self._machine.held:
                self._router.mark(lag or 0.0)

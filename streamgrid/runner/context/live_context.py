"""The part of a running task's context that is about lag: measuring it, and keeping it short."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from streamgrid.api.spool_context import Outlet
from streamgrid.records.gaps import Gap
from streamgrid.runner.context.output_routing import Shipment
from streamgrid.runner.context.record_context import RunningRecordContext
from streamgrid.transport.channel.marks import MARK_EVERY

T = TypeVar("T")

KEPT_GAPS = 20


class RunningLiveContext(RunningRecordContext):
    _backlog_since: float | None = None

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
        elif self._will_end and not (self.endless or self._machine.order.spec.max_lag):
            return None
        return max(self._input_lag(now), now - (self._backlog_since or now))

    @property
    def input_since(self) -> float:
        now = time.monotonic()
        return now - self._input_lag(now)

    def note_backlog(self, since: float | None) -> None:
        self._backlog_since = since

    @property
    def is_repeatable(self) -> bool:
        return self._machine.order.repeatable

    @property
    def is_live(self) -> bool:
        return self._machine.order.live

    def withhold_credit(self, withholds: bool) -> None:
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

    def _input_lag(self, now: float) -> float:
        flowing = (end for end in self._channels.inputs.values() if not end.inbox.ended)
        return max((end.marks.lag(now) or 0.0 for end in flowing), default=0.0)

    def _ship(self, shipment: Shipment, lineage: int | None) -> None:
        if self._machine.order.spec.max_lag:  # its consumers need the age of every batch
            self._router.mark(self.lag or 0.0, ahead=1)
        super()._ship(shipment, lineage)

    async def _mark_regularly(self) -> None:
        while True:
            await asyncio.sleep(MARK_EVERY)
            if not self._machine.held and (lag := self.lag) is not None:
                self._router.mark(lag)

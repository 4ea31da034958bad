"""The part of a running task's context that is about keyed state, timers and event time."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

from streamgrid.api import TaskError
from streamgrid.api.plan_hints import RecordKey
from streamgrid.api.record_context import Event, Inherited
from streamgrid.protocol import value_codec
from streamgrid.protocol.status import Counters
from streamgrid.records.batch import Records
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.keyed.timers import Timers
from streamgrid.records.partitioning import Partitioner
from streamgrid.records.timestamps import SECOND, microseconds
from streamgrid.records.windowing.event_time import EventTime
from streamgrid.records.windowing.watermarks import Tick, Watermark, merge_watermarks
from streamgrid.runner.context.live_context import RunningLiveContext
from streamgrid.runner.state.keyed.store import KeyedStore
from streamgrid.runner.state.large_state import EncodedState
from streamgrid.units import parse_duration

T = TypeVar("T")
AnyTable = TypeVar("AnyTable", bound=Table)

_WATERMARK: Any = ("streamgrid", "watermark")
"""The key under which a user's watermark is saved beside `ctx.state`. It is a stored format."""
_TIMERS = "timers\t"
"""The names of the tables of timers begin with this, as no name of a user's can."""
_PER_INSTANCE = "instance\t"
"""Those of the tables that are not by key begin with this."""
_TIMER_STEP = 0.001
_SIMPLE_KEYS = (str, int, bytes)
_AHEAD = (
    "a record's time is ahead of the clock, and does not move the watermark; advance() takes "
    "seconds since 1970, so check the unit, the time zone and the clocks"
)


class RunningKeyedContext(RunningLiveContext):
    is_slowed: Callable[[], bool] = staticmethod(lambda: False)
    """Whether the task is to wait, so that a copy of its state can catch up."""
    _watermark: Watermark | None = None
    _event_time: EventTime | None = None
    _latest_batch: tuple[Records | None, int | None] = None, None
    _newest_record = -math.inf
    _has_ended = _owes_advance = False
    _last_wake: object = None

    @cached_property
    def keyed_store(self) -> KeyedStore:
        return KeyedStore()

    @cached_property
    def _saved_watermark(self) -> dict[str, Any]:
        return {}

    @cached_property
    def _timers(self) -> dict[str, tuple[Timers, EventTime | None]]:
        return {}

    @cached_property
    def _partitioner(self) -> Partitioner:
        return Partitioner(self._wiring.key, self.parallelism)

    # For the runtime.

    def encode_state(self) -> EncodedState:
        if failure := self.keyed_store.flush():
            raise failure
        if not self._saved_watermark:
            return super().encode_state()
        self._pacer.end_time_slice()
        return EncodedState(self.saved_state | {_WATERMARK: self._saved_watermark})

    def restore(self, state: dict[str, Any], counters: Counters) -> None:
        self._saved_watermark.update(state.pop(_WATERMARK, {}))
        super().restore(state, counters)

    def inherit(self, states: Sequence[dict[str, Any]], key: Sequence[str]) -> None:
        if any(name.startswith(_PER_INSTANCE) for name in self.keyed_store.tables):
            raise TaskError("it has state per instance, so its parallelism and key cannot change")
        if any(marks := [state.pop(_WATERMARK, {}) for state in states]):
            self._saved_watermark.update(merge_watermarks(marks, key))
        self.inherited = Inherited(states, key)

    async def commit(self, copy_state: Callable[[], dict[str, Any]]) -> None:
        await super().commit(lambda: {k: v for k, v in copy_state().items() if k != _WATERMARK})

    def ownership(
        self, record_key: RecordKey | None, options: Mapping[str, Any]
    ) -> Callable[[str, Any], bool] | None:
        """Returns a test of whether a table's key is this instance's, or None if all are."""
        if not self._wiring.key:
            return None
        if record_key:
            key_of = record_key(options, self._wiring.key)
            return lambda table, key: self.owns(key_of(table, key))
        return lambda table, key: (
            table.startswith(_PER_INSTANCE)  # which `inherit` refuses
            or self._owns_start_of(key[1] if table.startswith(_TIMERS) else key)
        )

    # For the task.

    def keyed(self, name: str = "state", *, per_instance: bool = False) -> MutableMapping[Any, Any]:
        self._guards_first_emit = False
        if per_instance:
            return self.keyed_store.mapping(_PER_INSTANCE + _checked(name), _check_can_travel)
        return self.keyed_store.mapping(_checked(name), self._check_key)

    def timers(self, name: str = "timers", clock: EventTime | None = None) -> Timers:
        self._guards_first_emit = False
        if not isinstance(clock, EventTime | None):
            raise TaskError(f"the clock of timers is ctx.event_time() or None, not {clock!r:.80}")
        if name not in self._timers:
            table = self.keyed_store.table(_TIMERS + _checked(name), TimedTable)
            now = (lambda: clock.watermark) if clock else self._wall_clock
            ended_at = self._last_event_time if clock else self._present
            self._timers[name] = Timers(table, now, self._check_key, ended_at), clock
        timers, own_clock = self._timers[name]
        if own_clock is not clock:
            raise TaskError(f'its timers "{name}" go by two clocks; give each a name of its own')
        return timers

    def event_time(
        self, lateness: float | None = None, idle_timeout: float | None = None
    ) -> EventTime:
        if not self._machine.order.spec.event_time:
            raise TaskError("it calls ctx.event_time(), for which it needs @task(event_time=True)")
        if self._event_time:
            raise TaskError("it calls ctx.event_time() twice; a task has one watermark")
        allowed = None if lateness is None else microseconds(_duration("lateness", lateness))
        idle_timeout = None if idle_timeout is None else _duration("idle_timeout", idle_timeout)
        self._watermark = Watermark(
            self.job, self.lineages or 1, allowed, idle_timeout, self._saved_watermark
        )
        self._event_time = EventTime(
            self._watermark,
            lambda: self._latest_batch,
            lambda: self._has_ended,
            self._present,
            self._on_advance,
        )
        return self._event_time

    def table(self, name: str, kind: type[AnyTable]) -> AnyTable:
        return self.keyed_store.table(name, kind)

    def owns(self, key: Any) -> bool:
        return not self._wiring.key or self._partitioner.index_of(key) == self.index

    @property
    def key_fields(self) -> Sequence[str]:
        return self._wiring.key

    async def safe_point(self) -> None:
        await super().safe_point()
        await self._let_copy_catch_up()

    async def wait(self, awaitable: Awaitable[T]) -> T:
        result = await super().wait(awaitable)
        await self._let_copy_catch_up()
        return result

    # Keys.

    def _check_key(self, key: Any) -> None:
        _check_can_travel(key)
        if self._wiring.key and not self._owns_start_of(key):
            raise TaskError(self._misfit(key))

    def _owns_start_of(self, key: Any) -> bool:
        if (count := len(self._wiring.key)) == 1:
            return self.owns(key[0] if type(key) is tuple and key else key)
        if type(key) is not tuple or len(key) < count:
            raise TaskError(self._misfit(key))
        return self.owns(key[:count])

    def _misfit(self, key: Any) -> str:
        fields = ", ".join(self._wiring.key)
        return (
            f"its `key` is ({fields}), so each key of its keyed state and timers must be that of a "
            f"record that it was given, or a tuple that begins so; {key!r:.80} is not"
        )

    # Taking input.

    async def _next_event(self) -> Event:
        await self._let_copy_catch_up()
        event = await super()._next_event()
        if isinstance(event, Records) and self._watermark:
            self._latest_batch = event, self.lineage
        elif isinstance(event, Tick) and self._watermark:
            self._watermark.hear(event, self._present(), self._latest_timer)
            if not event.source_event and self._watermark.speaks_for_all(event.lineage):
                self.tick(event._replace(lineage=0))
        if self._machine.order.spec.event_time:
            self.lineage = 0
        return event

    async def _next_batch(self) -> Any:
        """A task that has timers is given an empty batch when one is due and no other has come."""
        if not (self._timers or self._watermark):
            return await super()._next_batch()
        if self._owes_advance:
            raise TaskError(
                "it did not give the times of a batch to advance(), so its watermark would stand "
                "still; call that for each batch, with None for a record that has no time"
            )
        self._latest_batch = None, None
        while not self._wakes():
            if self._has_ended:
                raise StopAsyncIteration
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._until_next_timer()):
                        event = await self._next_event()
                    if isinstance(event, bytes | Records) and event:
                        self._owes_advance = bool(self._latest_batch[0])
                        return self._as_given(event)
            except StopAsyncIteration:
                self._has_ended = True
        await self.safe_point()
        return []

    def _wakes(self) -> bool:
        """A task that leaves its due timers alone is not woken for them again."""
        due = [(each.earliest, len(each)) for each, _ in self._timers.values() if each.has_due]
        is_news, self._last_wake = bool(due) and due != self._last_wake, due
        return is_news

    def _until_next_timer(self) -> float | None:
        waiting = (each for each, clock in self._timers.values() if not (clock or each.has_due))
        earliest = min((each.earliest for each in waiting), default=math.inf)
        return earliest - self._present() + _TIMER_STEP if earliest < math.inf else None

    def _on_advance(self, newest: float) -> None:
        self._owes_advance, self._newest_record = False, max(self._newest_record, newest)
        if self._watermark and self._watermark.stray and _AHEAD not in self._other_counts.warnings:
            self.warn(_AHEAD)

    def _present(self) -> float:
        return time.time()

    def _wall_clock(self) -> float:
        return math.inf if self._has_ended else self._present()

    def _last_event_time(self) -> float:
        """A task that has taken no record since it resumed knows only that none is yet to come."""
        return self._newest_record if self._newest_record > -math.inf else self._present()

    def _latest_timer(self) -> float:
        names = (_TIMERS + name for name, (_, clock) in self._timers.items() if clock)
        times = (at for name in names for at in self.table(name, TimedTable).by_time)
        return max(times, default=-math.inf) * SECOND

    async def _let_copy_catch_up(self) -> None:
        if self.is_slowed():
            await self._pacer.wait_until(lambda: not self.is_slowed())


def _check_can_travel(key: Any) -> None:
    if type(key) not in _SIMPLE_KEYS:
        try:
            data = value_codec.encode(key, "a key of its keyed state")
        except value_codec.UnencodableError as error:
            raise TaskError(str(error)) from None
        if value_codec.decode(data) != key:
            raise TaskError(f"{key!r:.80} cannot be a key of its keyed state; use None for NaN")


def _duration(option: str, value: object) -> float:
    try:
        return parse_duration(value.total_seconds() if isinstance(value, timedelta) else value)
    except ValueError as error:
        raise TaskError(f"the {option} of ctx.event_time(): {error}") from None


def _checked(name: str) -> str:
    if not (isinstance(name, str) and name.isprintable()):
        raise TaskError(f"keyed state and timers are named by text, and not by {name!r:.80}")
    return name

"""How far event time has surely come. Times are microseconds, but `now` is Unix time in seconds.

Each partition of each lineage, a path from a source to here, is taken to be in order to within
`lateness`. The watermark is that far behind the slowest. Only a lineage's own ticks can show that
it is idle, and they queue behind its records: so a stalled link or a moving task makes nothing
late.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import Struct

from streamgrid.records.batch import Records
from streamgrid.records.partitioning import Partitioner, keys_of
from streamgrid.records.timestamps import SECOND, microseconds

TICK_EVERY = 0.1
PATIENCE = 10.0
"""How long a partition that has caught up is waited for, unless `idle_timeout` says."""
SKEW = 60 * SECOND
"""How far a good clock may be ahead of this one."""
_LONG_RUN = 100

_LATENESS_UNITS = ((2 * 86400, 86400, "d"), (2 * 3600, 3600, "h"), (2 * 60, 60, "min"), (0, 1, "s"))


class Live(Struct, frozen=True, tag=True, array_like=True):
    """The source has no end in sight, so windows must not wait for one."""

    is_guess: bool = False
    """The source has not said so. It has only gone on for a while."""


class Expected(Struct, frozen=True, tag=True, array_like=True):
    """The partitions from which records may still come, as a change to those named before."""

    is_behind: dict[str, bool]
    ended: list[str] | None = None
    """The partitions that have ended. None stands for all that are not named here."""


class Switch(Struct, frozen=True, tag=True, array_like=True):
    """The records that follow are of this partition."""

    partition: str


SourceEvent = Live | Expected | Switch
"""What a source says of itself between its records, for the watermarks downstream."""


class Tick(NamedTuple):
    """For `seconds`, a lineage's source was free to send. Infinity means the lineage has ended."""

    lineage: int
    seconds: float
    sent_at: float = 0.0
    """Unix time at the source."""
    source_event: SourceEvent | None = None

    @property
    def is_last(self) -> bool:
        return math.isinf(self.seconds)

    @property
    def must_arrive(self) -> bool:
        """To miss any other tick only makes the lineage seem less idle."""
        return self.is_last or self.source_event is not None


class _Goal(NamedTuple):
    time: float
    set_at: float


class Watermark:
    """A resumed pipeline may number its lineages anew, so only the time outlasts a `job`.

    Without `lateness`, a lineage counts only once it is known to be live: until then it may end,
    and its records may be in any order.
    """

    def __init__(
        self,
        job: str,
        lineages: int,
        lateness: int | None,
        idle_timeout: float | None,
        saved: dict[str, Any],
    ) -> None:
        self.lateness = lateness or 0
        self.stray: int | None = None
        """A time that was far ahead of the clock, and would have closed windows."""
        self._awaits_ends = lateness is None
        self._idle_timeout = idle_timeout or math.inf
        self._patience = idle_timeout or PATIENCE
        self._saved = saved
        saved.setdefault("lateness", self.lateness)
        if saved.get("job") != job:
            reached, allowed = self.time, self.lateness_at(self.time)
            floors = saved.get("floors")
            saved.clear()
            saved.update(lateness=self.lateness, inherited=(reached, allowed))
            saved.update({"floors": floors} if floors else {})
            saved.update(
                time=reached, job=job, latest=[-math.inf] * lineages, quiet=[0.0] * lineages
            )
        self._latest: list[float] = saved["latest"]
        self._quiet: list[float] = saved["quiet"]
        self._live: set[int] = saved.setdefault("live", set())
        self._ahead: list[int] = saved.setdefault("ahead", [0] * lineages)
        """How many records in a row have been far ahead of the clock."""
        self._partitions = [
            _Partitions(own)
            for own in saved.setdefault("partitions", [{} for _ in range(lineages)])
        ]
        self._goals: dict[int, _Goal] = {}

    @property
    def time(self) -> float:
        """Every window that ends by now is closed."""
        reached: float = self._saved.get("time", -math.inf)
        return reached

    def lateness_at(self, mark: float) -> float:
        """The lateness with which `mark` was reached. A job may be resumed with another."""
        reached, earlier = self._saved.get("inherited", (None, None))
        allowed: float = earlier if mark == reached else self._saved["lateness"]
        return allowed

    def advance(self, lineage: int | None, times: Sequence[int], now: float) -> list[float]:
        """The watermark as each of these records arrives, so that batching changes nothing."""
        if lineage is None and times:  # the records could be of any lineage, so none is idle
            self._quiet[:] = [0.0] * len(self._quiet)
            self._goals.clear()
        if lineage is None or not times:
            return [self.time] * len(times)
        latest: float = max(times)
        credible: Sequence[float] = times
        if latest > (present := microseconds(now)):
            latest = max(credible := self._credible(lineage, times, present))
        else:
            self._ahead[lineage] = 0
        marks = self._marks(lineage, credible)
        if latest > -math.inf:
            self._partitions[lineage].reach(latest)
        self._quiet[lineage] = 0.0
        self._goals.pop(lineage, None)
        self._settle(lineage)
        return marks

    def floored(self, marks: list[float], batch: Callable[[], Records]) -> list[float]:
        """Raises each record's mark to that of the instance which had its key before a rescale."""
        for fields, floors in self._saved.get("floors", ()):
            owner = Partitioner(fields, len(floors)).index_of
            keys = keys_of(batch(), fields).values
            marks = [max(mark, floors[owner(key)]) for mark, key in zip(marks, keys, strict=True)]
        if "floors" in self._saved and all(
            max(floors) <= self.time for _, floors in self._saved["floors"]
        ):
            del self._saved["floors"]
        return marks

    def hear(self, tick: Tick, now: float, last_end: Callable[[], float]) -> None:
        """An idle lineage keeps up with the active ones, and without any goes on to `last_end`.

        A lineage never passes its source's clock, so a live window is not closed before its time.
        """
        partitions = self._partitions[lineage := tick.lineage]
        match tick.source_event:
            case Live():
                self._live.add(lineage)
            case Expected():
                partitions.expect(tick.source_event)
            case Switch(name):
                partitions.switch(name)
            case None if tick.is_last:
                self._latest[lineage] = self._quiet[lineage] = math.inf
            case None:
                partitions.wait(tick.seconds, self._patience)
                if not partitions.behind:
                    self._rest(tick, now, last_end)
        self._settle(lineage)

    def speaks_for_all(self, lineage: int) -> bool:
        """Whether every lineage is idle, and this is the first that has not ended."""
        live = (each for each, latest in enumerate(self._latest) if latest < math.inf)
        return next(live, None) == lineage and all(map(self._is_idle, range(len(self._quiet))))

    def _credible(self, lineage: int, times: Sequence[int], now: int) -> list[float]:
        """No time counts for more than the present, and one far ahead of that counts for nothing.

        A long run of such times from a source that has caught up is its clock, and not a stray.
        """
        credible: list[float] = []
        has_caught_up = not self._partitions[lineage].behind
        for moment in times:
            run = self._ahead[lineage] = self._ahead[lineage] + 1 if moment > now + SKEW else 0
            if run and self._counts(lineage):
                self.stray = moment
            is_stray = run and not (run >= _LONG_RUN and has_caught_up)
            credible.append(-math.inf if is_stray else min(moment, now))
        return credible

    def _marks(self, lineage: int, times: Sequence[float]) -> list[float]:
        own, ceiling = self._partitions[lineage].bounds()
        ceiling = min([ceiling, *self._latest[:lineage], *self._latest[lineage + 1 :]])
        floor, lateness = self.time + self.lateness, self.lateness
        if ceiling <= floor or not self._counts(lineage):
            return [self.time] * len(times)
        fronts = accumulate(times[:-1], max, initial=max(own, floor))
        return [(front if front < ceiling else ceiling) - lateness for front in fronts]

    def _rest(self, tick: Tick, now: float, last_end: Callable[[], float]) -> None:
        self._quiet[tick.lineage] += tick.seconds
        if self._idle_timeout < math.inf:  # which only a live source has a use for
            self._live.add(tick.lineage)
        if self._is_idle(tick.lineage):
            active = [
                each for lineage, each in enumerate(self._latest) if not self._is_idle(lineage)
            ]
            self._pursue(tick, _Goal(min(active) if active else last_end() + self.lateness, now))

    def _pursue(self, tick: Tick, next_goal: _Goal) -> None:
        """A tick may have been held up, so it vouches only for a goal set before it was sent."""
        goal = self._goals.setdefault(tick.lineage, next_goal)
        if tick.sent_at >= goal.set_at:
            present = (tick.sent_at - self._idle_timeout) * SECOND
            self._latest[tick.lineage] = max(self._latest[tick.lineage], min(goal.time, present))
            self._goals[tick.lineage] = next_goal

    def _counts(self, lineage: int) -> bool:
        return not self._awaits_ends or lineage in self._live

    def _is_idle(self, lineage: int) -> bool:
        """One tick is discounted, since the first may have come at once."""
        return self._quiet[lineage] >= self._idle_timeout + TICK_EVERY

    def _settle(self, lineage: int) -> None:
        if self._counts(lineage):
            self._latest[lineage] = max(self._latest[lineage], self._partitions[lineage].slowest)
        self._saved["time"] = max(self.time, min(self._latest) - self.lateness)


class _Partitions:
    """How far event time has come in each partition of one lineage.

    A source that names no partitions has one. A partition that is behind holds the lineage back for
    as long as it takes. One that has caught up may be empty for good, so it is waited for only a
    while. The keys of `saved` are a stored format:

    present   the partition that records are coming from
    latest    the latest time in each partition
    behind    the partitions that have more to send at once
    goal      the latest time in any partition, when the wait for the silent ones began
    silent    the partitions that were short of the goal, and have sent nothing since
    waited    the seconds of that wait
    """

    def __init__(self, saved: dict[str, Any]) -> None:
        if not saved:
            saved.update(present="", latest={}, behind=set(), goal=0, silent=set(), waited=0.0)
        self._saved = saved
        self._latest: dict[str, float] = saved["latest"]
        self.behind: set[str] = saved["behind"]
        self._silent: set[str] = saved["silent"]

    @property
    def slowest(self) -> float:
        return min(self._latest.values(), default=-math.inf)

    def bounds(self) -> tuple[float, float]:
        """The latest time in the present partition, and in the slowest of the others."""
        others = self._latest.copy()
        return others.pop(self._saved["present"], -math.inf), min(others.values(), default=math.inf)

    def expect(self, source_event: Expected) -> None:
        ended = (
            self._latest.keys() - source_event.is_behind.keys()
            if source_event.ended is None
            else source_event.ended
        )
        for name in ended:
            self._latest.pop(name, None)
            self.behind.discard(name)
            self._silent.discard(name)
        for name, is_behind in source_event.is_behind.items():
            self._latest.setdefault(name, -math.inf)
            (self.behind.add if is_behind else self.behind.discard)(name)

    def switch(self, name: str) -> None:
        self._saved["present"] = name

    def reach(self, time: float) -> None:
        name = self._saved["present"]
        self._latest[name] = max(self._latest.get(name, -math.inf), time)
        self._silent.discard(name)

    def wait(self, seconds: float, patience: float) -> None:
        """Silent partitions come only as far as the others were when the wait began.

        So when records flood into all at once, the first to be read does not make the rest late.
        """
        saved = self._saved
        saved["waited"] += seconds
        if saved["waited"] >= patience:
            for name in self._silent - self.behind:
                self._latest[name] = saved["goal"]
            self._silent.clear()
        if not self._silent:
            goal = max(self._latest.values(), default=-math.inf)
            self._silent.update(name for name, time in self._latest.items() if time < goal)
            saved.update(goal=goal, waited=0.0)


def merge_watermarks(saved: Sequence[Mapping[str, Any]], key: Sequence[str]) -> dict[str, Any]:
    """One watermark for the keys of several instances, among which `key` shared records out.

    It is the earliest of theirs. The later ones stay as *floors*, or a late record could open a
    window a second time.
    """
    times = [each.get("time", -math.inf) for each in saved]
    earliest = saved[times.index(min(times))]
    floors = {floor: None for each in saved for floor in each.get("floors", ())}
    if key and min(times) < max(times):
        floors[tuple(key), tuple(times)] = None
    merged = {
        name: earliest[name] for name in ("time", "lateness", "inherited") if name in earliest
    }
    return merged | ({"floors": [*floors]} if floors else {})


def lateness_option(seconds: float) -> str:
    """The `lateness` that covers so many seconds, as it is written in a pipeline."""
    scale, unit = next((scale, unit) for least, scale, unit in _LATENESS_UNITS if seconds >= least)
    return f"lateness: {math.ceil(seconds / scale)}{unit}"

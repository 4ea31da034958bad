"""Which of a bond's paths carry data. No I/O.

The *main* paths always do: the cheapest that works, and one more for each free uplink. The others
cost a relay's traffic or a metered uplink's budget, and may well share a bottleneck with the main
ones. So they are tried only while data is waiting, and kept only while they raise the total.
The payload itself does the measuring.
"""

import math
from collections.abc import Collection, Sequence
from enum import Enum, auto

from streamgrid.protocol.status import Standby
from streamgrid.transport.averages import DutyCycle
from streamgrid.transport.multipath.path import FULL, BondedPath

_GAIN = 1.1
_NEGLIGIBLE = 0.03
_OWN = 0.7
"""Paths have a bottleneck of their own if the total rose by this share of what they carry."""
_BEYOND_A_RIVAL = 2.2
"""No greater gain than this can come from crowding out one other flow."""
_PUSHED_OUT = 1.25
"""Relays that yield are left with less than this, where they share a queue with a rival."""
_FALLEN = 0.7
_STEADY, _SLOWEST_START = 1.03, 3.0
_RETRY_AFTER, _LONGEST_RETRY = 30.0, 240.0
_RETRY_SOON = 1.0
_RECHECK_AFTER, _RECHECK_COST = 20.0, 0.01
_CONFIRM_AFTER = 1.0
"""A modest gain with signs of a shared bottleneck may be chance, so it must show twice."""
_IDLE_AFTER = 2.0


class _Stage(Enum):
    RESTING = auto()
    TRYING = auto()
    KEPT = auto()


class PathChoice:
    def __init__(self) -> None:
        self.waiting = DutyCycle(memory=0.25)
        """Set while there is data that no active path has room for."""
        self._trials = _Trial(), _Trial()

    @property
    def is_measuring(self) -> bool:
        return any(trial.stage is _Stage.TRYING for trial in self._trials)

    def choose(self, paths: Collection[BondedPath], now: float) -> None:
        """Sets each path's `standby`. Paths of equal cost are preferred in the order given."""
        working = sorted((path for path in paths if path.works), key=lambda path: path.cost)
        usable = [path for path in working if not path.backup] or working
        active = _main_paths(usable)
        spare = [path for path in usable if path not in active]
        for path in paths:
            path.standby = None if path in active else Standby.BACKUP
            path.delay.yields = False
        is_waiting = self.waiting.share(now) > FULL
        for trial, metered in zip(self._trials, (False, True), strict=True):
            group = [path for path in spare if path.metered == metered]
            may_begin = is_waiting and not self.is_measuring
            standby = trial.judge(active, group, now, may_begin=may_begin)
            for path in group:
                path.standby = standby
                path.delay.yields = path.relayed and trial.stage is _Stage.KEPT
            active = active if standby else active + group


def _main_paths(cheapest_first: Sequence[BondedPath]) -> list[BondedPath]:
    main: list[BondedPath] = []
    covered: set[tuple[int, str]] = set()
    for path in cheapest_first:
        ends = enumerate((path.uplink, path.far_uplink))
        devices = {(end, uplink.device) for end, uplink in ends if uplink}
        if not main or (devices - covered and path.metered <= main[0].metered):
            main.append(path)
            covered |= devices
    return main


class _Trial:
    """Finds out whether a group of paths adds to what the active ones deliver without it."""

    def __init__(self) -> None:
        self.stage = _Stage.RESTING
        self._verdict = Standby.UNNEEDED
        self._since = -math.inf
        """When the stage began."""
        self._waiting_since = math.inf
        self._until = -math.inf
        """When the stage is to end, unless something changes before."""
        self._retry_after, self._retry_soon = _RETRY_AFTER, _RETRY_SOON
        self._baseline = 0.0
        self._displaces = self._has_gained = False
        self._tried: set[BondedPath] = set()
        self._needed_at = -math.inf

    def judge(
        self, active: list[BondedPath], group: list[BondedPath], now: float, *, may_begin: bool
    ) -> Standby | None:
        """Returns why the group is to rest, or None if it is to carry data."""
        if not (active and group):
            self.stage, self._verdict, self._until = _Stage.RESTING, Standby.UNNEEDED, -math.inf
        elif self.stage is _Stage.RESTING:
            self._waiting_since = min(self._waiting_since, now) if may_begin else math.inf
            self._consider(active, group, now)
        elif self._is_idle(active, now):
            self._rest(Standby.UNNEEDED, now, now)
        elif self.stage is _Stage.KEPT:
            self._review(active, group, now)
        elif now >= self._until:
            self._conclude(active, group, now)
        return self._verdict if self.stage is _Stage.RESTING else None

    def _consider(self, active: list[BondedPath], group: list[BondedPath], now: float) -> None:
        span, waited = _span(active), now - self._waiting_since
        flow = _flow(active, span, now)
        is_rising = flow > _STEADY * _flow(active, 2 * span, now)
        is_starting = is_rising or any(path.growing for path in active)
        if waited < span or (waited < _SLOWEST_START and is_starting):
            return
        if now < self._until and self._tried.issuperset(group):
            has_fallen = max(flow, _flow(active, 3 * span, now)) <= _FALLEN * self._baseline
            if not has_fallen or now < self._since + self._retry_soon:
                return
            self._retry_soon = min(2 * self._retry_soon, _RETRY_AFTER)
        self.stage, self._baseline, self._tried = _Stage.TRYING, flow, set(group)
        self._since = self._needed_at = now
        for path in group:
            for subflow in path.subflows:
                subflow.start_beside(flow)
        self._until = now + max(1.5, 4 * _span(active + group))

    def _conclude(self, active: list[BondedPath], group: list[BondedPath], now: float) -> None:
        span = (now - self._since) / 2
        carried, total = _flow(group, span, now), _flow(active + group, span, now)
        self._displaces = total - self._baseline < _OWN * carried
        if carried < _NEGLIGIBLE * total:
            self._reject(Standby.NO_GAIN, total, now)
        elif self._displaces and total < _GAIN * self._baseline:
            self._reject(Standby.SHARED, total, now)
        else:
            lost_in_a_recheck = 2 * _span(active + group) * carried / max(total, 1.0)
            self.stage, self._since = _Stage.KEPT, now
            self._until = now + max(_RECHECK_AFTER, lost_in_a_recheck / _RECHECK_COST)
            if (
                self._displaces
                and not self._has_gained
                and total < _BEYOND_A_RIVAL * self._baseline
            ):
                self._until = now + _CONFIRM_AFTER
            self._retry_soon, self._has_gained = _RETRY_SOON, True

    def _review(self, active: list[BondedPath], group: list[BondedPath], now: float) -> None:
        span = 3 * _span(active + group)
        own, total = _flow(active, span, now), _flow(active + group, span, now)
        displaces = self._displaces or own < _FALLEN * self._baseline
        is_settled = now > self._since + span
        is_contended = all(path.delay.contended for path in active) and displaces
        if is_settled and is_contended and total < _PUSHED_OUT * own:
            self._reject(Standby.CONTENDED, own, now)
        elif is_settled and total - own < _NEGLIGIBLE * total:
            self._reject(Standby.SHARED if displaces else Standby.NO_GAIN, own, now)
        elif now >= self._until:
            self._rest(Standby.UNNEEDED, now, now)
            self._retry_after = _RETRY_AFTER
        elif is_settled and total < _GAIN * self._baseline and displaces:
            self._rest(Standby.UNNEEDED, now, now)

    def _is_idle(self, active: list[BondedPath], now: float) -> bool:
        """The group is given only what overflows, so this holds once little does."""
        if any(path.full.share(now) > FULL / 2 for path in active):
            self._needed_at = now
        return now > self._needed_at + _IDLE_AFTER

    def _reject(self, verdict: Standby, flow: float, now: float) -> None:
        self._rest(verdict, now, now + self._retry_after)
        self._baseline, self._has_gained = min(self._baseline, flow), False
        self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY)

    def _rest(self, verdict: Standby, now: float, until: float) -> None:
        self.stage, self._verdict = _Stage.RESTING, verdict
        self._since, self._until, self._waiting_since = now, until, math.inf


def _span(paths: list[BondedPath]) -> float:
    """The shortest time over which the flow of these paths means something."""
    return min(max(0.3, *(3 * path.delay.horizon for path in paths)), 1.5)


def _flow(paths: list[BondedPath], seconds: float, now: float) -> float:
    return sum(path.delivered.rate(seconds, now) for path in paths)

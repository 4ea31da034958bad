"""How long a path takes when it is empty, and how long we let it take when it is full. No I/O.

A connection may have its rate times the path's `horizon` unacknowledged. That keeps a short queue
at the bottleneck, so the link never idles, yet little is stranded if the path dies, and the
host's other traffic is not held up.

Someone else's queue would squeeze such a window to nothing. So every few seconds a full path
*drains*: it holds back until none of its own data is queued, and takes the round trip that remains
as its new base. All paths of a host drain at the same moments, or each would take the others'
queue for a stranger's.
"""

import math

DRAIN_EVERY = 3.0
_MARGIN, _MARGIN_PER_ROUND_TRIP, _MAX_MARGIN = 0.04, 0.125, 0.08
_LEAST_MARGIN = 0.022
"""A local path needs only what a busy process takes to come back to it."""
_YIELDING = 0.5
_LOSS_ROUND_TRIPS = 2
"""Behind a lost packet, TCP holds back what has arrived for a round trip, or at times for two."""
_DRAINED = 0.85
"""This allows for a rate that is estimated too high."""
_TURNAROUND = 0.005
_DRAIN_FOR = 0.12
"""A drain lasts at least this long, so that all the paths through one queue have emptied it."""
_FOREIGN_QUEUE, _FOREIGN_SHARE = 0.03, 0.15
"""A drain leaves some 15 ms of our own queued on a short path, so a rival must add more."""
_UNKNOWN = 0.1


class PathDelay:
    def __init__(self) -> None:
        self.shortest = math.inf
        self.base = _UNKNOWN
        """The round trip with none of our own data queued."""
        self.lossy = False
        self.yields = False
        """It aims at a shorter queue, so that it gives way wherever it shares one."""
        self.draining = False
        self._drains = self._measured_drain = self._sampled_drain = 0
        self._was_queued = False
        self._period = -1
        self._drain_until = 0.0

    @property
    def is_known(self) -> bool:
        return self.shortest < math.inf

    @property
    def contended(self) -> bool:
        """The last two drains both left a queue."""
        return self._was_queued and self._is_queued

    @property
    def loss_allowance(self) -> float:
        return _LOSS_ROUND_TRIPS * self.base if self.lossy else 0.0

    @property
    def margin(self) -> float:
        """Beside a rival's queue, which grows between drains, it is for TCP to find our share."""
        own = min(_MARGIN + _MARGIN_PER_ROUND_TRIP * self.base, _MAX_MARGIN)
        own = min(own, _LEAST_MARGIN + 2 * self.shortest)
        if self.yields:
            return _YIELDING * own
        return max(own, self.base - self.shortest) if self.contended else own

    @property
    def horizon(self) -> float:
        """The round trip to aim for while the path is full."""
        return self.base + self.loss_allowance + self.margin

    @property
    def drained_horizon(self) -> float:
        """A base that is too long is at least halved, so that no error lasts."""
        return _DRAINED * max(self.shortest, self.base / 2) + _TURNAROUND

    def observe(self, round_trip: float) -> None:
        self.base = min(self.base, round_trip) if self.is_known else round_trip
        self.shortest = min(self.shortest, round_trip)

    def sample_drain(self) -> int:
        """Call this for a piece that is being sent. Returns the drain that it measures, or 0."""
        if self.draining:
            self._sampled_drain = self._drains
        return self._drains if self.draining else 0

    def observe_drained(self, drain: int, round_trip: float) -> None:
        if drain > self._measured_drain:
            self._measured_drain, self._was_queued, self.base = drain, self._is_queued, math.inf
        self.base = min(self.base, max(round_trip, self.shortest))

    def tick(self, now: float, *, is_full: bool) -> None:
        """A lossy path does not drain, since a loss would pass for a queue."""
        period, self._period = self._period, int(now / DRAIN_EVERY)
        if period != self._period:
            self.draining = is_full and self.is_known and not self.lossy
            self._drains += self.draining
            self._drain_until = now + _DRAIN_FOR
        elif now >= self._drain_until and self._sampled_drain == self._drains:
            self.draining = False

    @property
    def _is_queued(self) -> bool:
        return self.base - self.shortest > max(_FOREIGN_QUEUE, _FOREIGN_SHARE * self.shortest)

"""How old the data on a channel is, although its two ends have unrelated clocks. No I/O.

A producer sends a *mark* now and then: "once you have taken so many frames, you have had all that
came into the job before this moment". It names that moment by the consumer's clock, which it reads
in the acknowledgements. Those travel against the stream, so they seldom wait in a queue.
"""

import math
from collections import deque

MARK_EVERY = 0.5
_LATE = 1.2 * MARK_EVERY
_DRIFT = 0.001
"""No two clocks part by more than this share of the time."""
_MAX_WAITING = 10_000


class PeerClock:
    """Every delay makes the peer's clock look behind, so the reading furthest ahead is the best."""

    def __init__(self) -> None:
        self._ahead = -math.inf
        self._read_at = 0.0

    def observe(self, reading: float, now: float) -> None:
        self._ahead = max(reading - now, self._ahead - _DRIFT * (now - self._read_at))
        self._read_at = now

    def convert(self, moment: float, round_trip: float) -> float:
        return moment + self._ahead + round_trip / 2


class Marks:
    """A consumer's marks, each of which waits until the frames before it have been taken."""

    def __init__(self) -> None:
        self.waiting: deque[tuple[int, float]] = deque(maxlen=_MAX_WAITING)
        self._moment: float | None = None
        self._took = 0.0

    def add(self, frames: int, moment: float) -> None:
        self.waiting.append((frames, moment))

    def advance(self, consumed: int, now: float) -> None:
        while self.waiting and self.waiting[0][0] <= consumed:
            _, self._moment = self.waiting.popleft()
            self._took = max(0.0, now - self._moment)

    def lag(self, now: float) -> float | None:
        """How long the latest mark took, unless the next one is overdue by more."""
        return None if self._moment is None else max(self._took, now - self._moment - _LATE)

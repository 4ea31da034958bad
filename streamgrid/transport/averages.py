"""Recent averages, for code that is told the time. No I/O."""

import math
from collections import deque

_SPACING = 0.04
_HISTORY = 5.0


class DutyCycle:
    """The share of the time for which something has lately been so."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._is_so = False
        self._share = self._changed_at = 0.0

    def set(self, is_so: bool, now: float) -> None:
        if is_so != self._is_so:
            self._share, self._changed_at, self._is_so = self.share(now), now, is_so

    def share(self, now: float) -> float:
        kept = math.exp((self._changed_at - now) / self._memory)
        return self._is_so + (self._share - self._is_so) * kept


class Peak:
    """The highest of recent values. It fades with time."""

    def __init__(self) -> None:
        self.value = 0.0

    def observe(self, value: float, elapsed: float, memory: float) -> None:
        self.value = max(self.value * math.exp(-elapsed / memory), value)


class ByteCounter:
    """A total of bytes, with a few seconds of its past."""

    def __init__(self, now: float) -> None:
        self.total = 0
        self._past = deque([(now, 0)])

    def tick(self, now: float) -> None:
        if now - self._past[-1][0] >= _SPACING:
            self._past.append((now, self.total))
            while self._past[1][0] < now - _HISTORY:
                self._past.popleft()

    def rate(self, seconds: float, now: float) -> float:
        """The mean over at least the last `seconds`."""
        earlier = (each for each in reversed(self._past) if each[0] <= now - seconds)
        since, before = next(earlier, self._past[0])
        return (self.total - before) / max(now - since, _SPACING)

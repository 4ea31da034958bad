"""How many unconsumed bytes a producer may have outstanding. No I/O.

The window is twice what the consumer has lately taken, at its best, within the connection's
horizon. While the window is the limit that doubles it each time; once the link or the consumer is,
it stops growing. So it fills a long fast link, yet leaves little to replay or hand over otherwise.

What has been sent can no longer be dropped. So the window of a *live* channel may become far
smaller. While a frame has been out for longer than a full path explains, it holds no more than was
taken in that time. To shut it altogether would drain the link, and then leave it idle.
"""

import math
from collections import deque

MIN_WINDOW = 512 * 2**10
MIN_LIVE_WINDOW = 8 * 2**10
DEFAULT_CAP = 32 * 2**20
_LOCAL_CAP = 2 * 2**20
"""Within one runner there is no link to fill, so more would only cost memory."""
_TURNAROUND = 0.025
"""No horizon is shorter, since a busy process takes time to come back to a channel."""
_MEMORY = 3.0
_LIVE_SLACK = 0.1
_PORTIONS, _LEAST_PORTION = 8, 2 * 2**10


class SendWindow:
    def __init__(self, cap: int = DEFAULT_CAP, *, live: bool = False) -> None:
        self.is_live = live
        self._late_size = math.inf
        self._lately: deque[tuple[float, int]] = deque()
        self._least = MIN_LIVE_WINDOW if live else MIN_WINDOW
        self._configured_cap = cap
        self.reset()

    def reset(self, *, local: bool = False) -> None:
        """Forgets the link, since a new connection may lead elsewhere."""
        self._cap = min(self._configured_cap, _LOCAL_CAP) if local else self._configured_cap
        self.size = min(self._least, self._cap)
        self._consumed = 0
        self._counting_since: float | None = None
        self._peaks: deque[tuple[float, float]] = deque()  # falling rates, oldest first

    @property
    def is_capped(self) -> bool:
        return self.size == self._cap

    @property
    def usable(self) -> float:
        return min(self.size, self._late_size)

    @property
    def sendable(self) -> int:
        """A live channel is limited as frames are put, and then sends them all.

        One that waited for credit, which a live sink may withhold, would hold up the barriers.
        """
        return self._cap if self.is_live else self.size

    @property
    def portion(self) -> int:
        """A frame is acknowledged only when whole, so a link idles unless several are out."""
        return max(self.size // _PORTIONS, _LEAST_PORTION)

    def limit_to(self, cap: int) -> None:
        """Takes the most that the consumer will hold."""
        self._cap = min(self._cap, cap)
        self.size = min(self.size, self._cap)

    def observe(self, consumed: int, horizon: float, now: float) -> None:
        """Takes the bytes that were consumed since the last call."""
        if self.is_live and consumed:
            self._lately.append((now, consumed))
        if self._counting_since is None:
            self._counting_since = now
            return
        self._consumed += consumed
        horizon, seconds = max(horizon, _TURNAROUND), now - self._counting_since
        if seconds >= horizon:
            rate, self._consumed, self._counting_since = self._consumed / seconds, 0, now
            self._note_peak(rate, now)
        peak = max(self._peaks[0][1] if self._peaks else 0.0, self._consumed / horizon)
        self.size = min(max(self._least, round(2 * peak * horizon)), self._cap)

    def observe_oldest(self, age: float, horizon: float, now: float) -> None:
        """Takes the seconds for which a live channel's oldest frame has been waiting."""
        allowed = horizon + _LIVE_SLACK
        while self._lately and self._lately[0][0] < now - allowed:
            self._lately.popleft()
        self._late_size = sum(size for _, size in self._lately) if age > allowed else math.inf

    def _note_peak(self, rate: float, now: float) -> None:
        while self._peaks and self._peaks[-1][1] <= rate:
            self._peaks.pop()
        self._peaks.append((now, rate))
        while self._peaks[0][0] < now - _MEMORY:
            self._peaks.popleft()

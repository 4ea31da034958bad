"""What a sender can tell of losses beyond a relay. No I/O.

Its own kernel sees only the hop to the relay. The receiver reports packets that come out of order,
as they do after any loss. A queue that overflows loses packets in one burst, and then none for a
while, so only their rhythm tells a lossy hop from a full one.
"""

import math
from collections import deque

_RECURRENT, _RECURRENT_GAP, _RECURRENT_WITHIN = 3, 1.0, 20.0
_FREQUENT, _FREQUENT_HORIZONS = 5, 16


class FarLoss:
    def __init__(self) -> None:
        self._close = deque([-math.inf] * _FREQUENT, maxlen=_FREQUENT)
        self._apart = deque([-math.inf] * _RECURRENT, maxlen=_RECURRENT)

    def note(self, now: float, horizon: float) -> None:
        """Repairing one burst takes a round trip or two, all of which counts as one loss."""
        for times, gap in (self._close, horizon), (self._apart, max(_RECURRENT_GAP, 3 * horizon)):
            if now > times[-1] + gap:
                times.append(now)

    def is_recurrent(self, now: float) -> bool:
        """Whether losses may be what holds the relay's congestion control back."""
        return self._apart[0] > now - _RECURRENT_WITHIN

    def is_frequent(self, now: float, horizon: float) -> bool:
        """Whether waiting for lost packets takes up much of the time."""
        return self._close[0] > now - _FREQUENT_HORIZONS * horizon

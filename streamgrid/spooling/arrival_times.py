"""When each stretch of a stream arrived, in bounded memory. No I/O."""

from bisect import bisect_right

_RESOLUTION = 0.005
_MAX_STRETCHES = 4096


class ArrivalTimes:
    """Positions and times only rise. Stretches that are merged keep the earlier time."""

    def __init__(self) -> None:
        self._ends: list[int] = []
        self._times: list[float] = []

    def add(self, end: int, at: float) -> None:
        """Notes that all from the previous end up to position `end` arrived at the time `at`."""
        if self._times and at < self._times[-1] + _RESOLUTION:
            self._ends[-1] = end
            return
        self._ends.append(end)
        self._times.append(at)
        if len(self._ends) > _MAX_STRETCHES:
            self._thin()

    def release(self, position: int) -> None:
        """Forgets what lies before `position`."""
        count = bisect_right(self._ends, position)
        del self._ends[:count], self._times[:count]

    def of(self, position: int) -> float | None:
        """When the item at `position` arrived. None if it has yet to."""
        index = bisect_right(self._ends, position)
        return self._times[index] if index < len(self._times) else None

    def end_by(self, time: float) -> int:
        """The end of what had arrived by `time`, which must not be before the first stretch."""
        return self._ends[bisect_right(self._times, time) - 1]

    def _thin(self) -> None:
        """Merges the older half into stretches that are of about equal length in time."""
        half = len(self._times) // 2
        least = (self._times[half] - self._times[0]) / (half // 2)
        ends, times = self._ends[:1], self._times[:1]
        for end, at in zip(self._ends[1:half], self._times[1:half], strict=True):
            if at < times[-1] + least:
                ends[-1] = end
            else:
                ends.append(end)
                times.append(at)
        self._ends[:half], self._times[:half] = ends, times

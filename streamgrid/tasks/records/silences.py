"""How long the sources behind a task have been silent."""

from collections import defaultdict

from streamgrid.records.windowing.watermarks import TICK_EVERY, Live, Tick


class Silences:
    """Only a source's own ticks count, so a stalled link or a moving task is no silence.

    `live` is saved. It has the lineages whose sources have no end.
    """

    def __init__(self, live: set[int]) -> None:
        self._live = live
        self._seconds = defaultdict[int, float](float)

    def hear(self, tick: Tick) -> None:
        if tick.source_event == Live():
            self._live.add(tick.lineage)
        elif not tick.is_last:
            self._seconds[tick.lineage] += tick.seconds

    def end(self, lineage: int | None) -> None:
        """Data has come. None stands for any lineage."""
        for each in [*self._seconds] if lineage is None else [lineage]:
            self._seconds[each] = 0.0

    def has_lasted(self, lineage: int | None, seconds: float) -> bool:
        """One tick is discounted, since the first may have come at once."""
        lineages = self._live if lineage is None else self._live & {lineage}
        return min(map(self._seconds.__getitem__, lineages), default=0) >= seconds + TICK_EVERY

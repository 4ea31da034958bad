"""How far behind each sink of an endless stream is, also while it cannot say so itself. No I/O.

A sink that is not heard from, or that has had no mark since it started, may have delivered nothing
since its last word. So that word ages with the coordinator's clock.
"""

from typing import NamedTuple

from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.measurement.flow_meter import STALE_AFTER
from streamgrid.protocol.assignments import InstanceReport, Phase


class _Word(NamedTuple):
    lag: float | None
    heard_at: float


class Lags:
    def __init__(self, record: JobRecord) -> None:
        spec = record.spec
        self._record = record
        self._sources = {
            sink: spec.upstream([sink]).intersection(spec.sources())
            for sink in spec.sinks()
            if spec.tasks[sink].inputs
        }
        self._finite: set[str] = set()
        """The sources that have said that they have an end."""
        self._latest: dict[str, _Word] = {}

    def hear(self, report: InstanceReport, now: float) -> None:
        """Takes a report of a task's present instance."""
        name = report.task
        if name in self._sources:
            if report.lag is not None:
                self._latest[name] = _Word(report.lag, now)
            elif not self._is_fed(name):
                self._latest.pop(name, None)
        elif report.phase is Phase.RUNNING and not self._record.spec.tasks[name].inputs:
            (self._finite.add if report.lag is None else self._finite.discard)(name)

    def step(self, now: float) -> None:
        """A sink that has never spoken is behind by as long as it has been expected to."""
        for sink in self._sources.keys() - self._latest.keys():
            if self.never_ends(sink) and self._is_fed(sink):
                self._latest[sink] = _Word(None, now)

    def of(self, name: str, now: float) -> float | None:
        word = self._latest.get(name)
        if word is None or not self._record.tasks[name].live:
            return None
        if self._sources[name] <= self._finite and not self.never_ends(name):
            return None
        silence = now - word.heard_at
        lag = (word.lag or 0.0) + silence if silence > STALE_AFTER else word.lag
        return None if lag is None else round(lag, 3)

    def never_ends(self, sink: str) -> bool:
        """Whether one of its sources keeps its own pace, unlike an input of unknown size."""
        record, sources = self._record, self._sources.get(sink, ())
        return any(name in record.endless or record.spec.tasks[name].max_lag for name in sources)

    def _is_fed(self, sink: str) -> bool:
        """Whether marks are still to be expected."""
        return any(self._record.tasks[name].live for name in self._sources[sink] - self._finite)

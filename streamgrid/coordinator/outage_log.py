"""The lines by which a job's log tells of outages, which are gone from its status once over."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from streamgrid.coordinator.job.machine import Job
from streamgrid.units import format_duration

_WORTH_TELLING = 2.0


@dataclass
class OutageLog:
    _job: Job
    _began_at: dict[str, float] = field(default_factory=dict)
    _told: set[str] = field(default_factory=set)

    def lines(self, now: float) -> Iterator[str]:
        causes = dict(self._outages())
        for subject, began_at in self._began_at.items():
            if subject in self._told and subject not in causes:
                lasted = format_duration(round(now - began_at))
                yield f"no longer waiting for {subject}, after {lasted}"
        self._began_at = {subject: self._began_at.get(subject, now) for subject in causes}
        self._told &= causes.keys()
        for subject, cause in causes.items():
            if subject not in self._told and now >= self._began_at[subject] + _WORTH_TELLING:
                self._told.add(subject)
                yield f"waiting for {subject}: {cause}"

    def _outages(self) -> Iterator[tuple[str, str]]:
        """Yields each thing that is missing, with the cause."""
        job = self._job
        for name, at in job.record.live_tasks().items():
            if at.worker not in job.cluster.connected or job.cluster.silences.is_quiet(at.worker):
                yield f'worker "{at.worker}"', "the coordinator does not hear it"
            elif report := job.report_of(name):
                if report.outage:
                    yield f'the {report.outage_of} of task "{name}"', report.outage
                silent = dict.fromkeys((*report.silent, *report.disconnected), "nothing arrives")
                for other, cause in (silent | report.connection_errors).items():
                    one, two = sorted((name, other))
                    yield f'the stream between tasks "{one}" and "{two}"', cause

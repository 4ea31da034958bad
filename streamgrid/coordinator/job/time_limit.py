"""When a job's time is up. No I/O."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.protocol.assignments import InstanceReport

_SAVE_EVERY = 10.0


@dataclass
class TimeLimit:
    _record: JobRecord
    _reached_at: float = math.inf

    def is_reached(self, reports: Iterable[InstanceReport], now: float) -> bool:
        """The job is as old as its oldest instance, whatever a restart has done to our clock."""
        record = self._record
        if record.spec.max_time is None:
            return False
        age = max([now - record.submitted_at, *(each.seconds_here for each in reports)])
        if age >= record.spec.max_time or record.out_of_time:
            self._reached_at = min(self._reached_at, now)
        return self._reached_at <= now

    def overrun(self, now: float) -> float:
        """For how long this coordinator has known that the time is up."""
        return now - self._reached_at

    def saving_period(self, now: float) -> int:
        """The job is saved when this changes. A clock that is set back goes on from that save."""
        return 0 if self._record.spec.max_time is None else int(now / _SAVE_EVERY)

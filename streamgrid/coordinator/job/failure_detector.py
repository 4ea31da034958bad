"""What broken streams say about a job's instances, sooner than a timeout could. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import JobRecord, Placement
from streamgrid.errors import listing
from streamgrid.protocol.assignments import InstanceReport
from streamgrid.protocol.status import TaskState

_TIME_TO_RECONNECT = 0.3
_PERSISTENT = 1.0
_FRESH = 1.0
_OUTAGES_LISTED = 4

_Complaint = tuple[str, str]
"""A task, and a neighbour with which it has no connection."""


@dataclass
class FailureDetector:
    _record: JobRecord
    _cluster: Cluster
    _reports: Mapping[int, InstanceReport]
    _heard_at: Mapping[int, float]
    cut_off: Counter[str] = field(default_factory=Counter)
    """For each task, how many of its streams stay broken though both ends are well."""
    _vanished: set[str] = field(default_factory=set)
    _about_the_absent: dict[_Complaint, float] = field(default_factory=dict)
    _about_the_present: dict[_Complaint, float] = field(default_factory=dict)
    _progress: dict[str, tuple[int, float]] = field(default_factory=dict)

    def observe(self, now: float) -> None:
        running = {
            name: task.placement
            for name, task in self._record.tasks.items()
            if task.placement and task.state is TaskState.RUNNING
        }
        absent = {name for name, at in running.items() if at.worker not in self._cluster.connected}
        well = {
            name: self._reports[at.epoch]
            for name, at in running.items()
            if name not in absent and now - self._heard_at.get(at.epoch, -math.inf) < _FRESH
        }
        complaints = [
            (name, other) for name, report in well.items() for other in report.disconnected
        ]
        self._about_the_absent = {
            each: self._about_the_absent.get(each, now) for each in complaints if each[1] in absent
        }
        self._about_the_present = {
            each: self._about_the_present.get(each, now) for each in complaints if each[1] in well
        }
        self._vanished = {
            running[other].worker
            for (_, other), since in self._about_the_absent.items()
            if now - since >= _TIME_TO_RECONNECT
        }
        lasting = (
            each for each, since in self._about_the_present.items() if now - since >= _PERSISTENT
        )
        streams = dict.fromkeys(tuple(sorted(each)) for each in lasting)
        self.cut_off = Counter(name for stream in streams for name in stream)
        for name in running:
            volume = self._record.tasks[name].counters.volume
            if name not in self._progress or self._progress[name][0] != volume:
                self._progress[name] = volume, now

    def loss(self, placement: Placement) -> str | None:
        """Why the instance at `placement` is taken to be gone.

        One dropped connection proves little. A worker that has dropped both the coordinator and
        its streams is not worth waiting out a timeout for.
        """
        name, loss = placement.worker, self._cluster.fate(placement)
        if not loss and name in self._vanished:
            loss = f'worker "{name}" has dropped its connections'
        if not loss or self.is_beyond_return(placement):
            return loss
        outages = listing(self._cluster.last_outages(name), _OUTAGES_LISTED)
        return f"{loss}; it last reported that {outages}" if outages else loss

    def is_beyond_return(self, placement: Placement) -> bool:
        return self._cluster.incarnation(placement.worker) != placement.incarnation

    def is_stalled(self, name: str, now: float) -> bool:
        return name in self._progress and now - self._progress[name][1] >= _PERSISTENT

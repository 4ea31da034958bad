"""Whether a job's instances are gone, going by their workers and by their streams. No I/O.

That the coordinator cannot hear a worker proves little, since the fault may be at either end, and
the data may be flowing all the while. The tasks next to the worker's own are the better witnesses.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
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
    _witnesses: dict[str, InstanceReport] = field(default_factory=dict)
    _vanished: dict[str, str] = field(default_factory=dict)
    """The workers that both we and a neighbouring task have lost, and how."""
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
        well = self._witnesses = {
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
        silent = (other for report in well.values() for other in report.silent if other in running)
        unheard = filter(self._cluster.is_missed, (running[other].worker for other in silent))
        self._vanished = dict.fromkeys(unheard, "has gone silent") | {
            running[other].worker: "has dropped its connections"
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
        """Why the instance at `placement` is gone, or at least out of reach."""
        name, loss = placement.worker, self._cluster.fate(placement)
        if not loss and name in self._vanished:
            loss = f'worker "{name}" {self._vanished[name]}'
        if not loss or self.is_beyond_return(placement):
            return loss
        outages = listing(self._cluster.last_outages(name), _OUTAGES_LISTED)
        return f"{loss}; it last reported that {outages}" if outages else loss

    def is_beyond_return(self, placement: Placement) -> bool:
        return self._cluster.incarnation(placement.worker) != placement.incarnation

    def is_quiet(self, worker: str) -> bool:
        return self._cluster.silences.is_quiet(worker)

    def has_shut_down(self, worker: str) -> bool:
        known = self._cluster.workers[worker]
        return bool(known.lost) and not known.timed_out

    def is_presumed_dead(self, name: str, worker: str) -> bool:
        """Whether it is no use to wait longer for a task whose worker is out of reach."""
        silences = self._cluster.silences
        if silences.has_lasted(worker):
            return True
        is_heard = worker not in self._vanished and any(self._hearing(name))
        return not (is_heard or silences.is_shared(worker))

    def is_well(self, worker: str) -> bool:
        """Whether each task on the worker reports, and finds nothing wrong with its streams."""
        tasks = (name for name, at in self._record.live_tasks().items() if at.worker == worker)
        reports = map(self._witnesses.get, tasks)
        return all(each and not (each.disconnected or each.silent) for each in reports)

    def is_stalled(self, name: str, now: float) -> bool:
        return name in self._progress and now - self._progress[name][1] >= _PERSISTENT

    def unconnected_stream(self) -> str | None:
        """Describes a stream that fails to connect, and has yet to carry anything."""
        for name, report in self._witnesses.items():
            for other, cause in report.connection_errors.items():
                is_input = other in self._record.spec.tasks[name].inputs
                producer, consumer = (other, name) if is_input else (name, other)
                inputs = self._witnesses[consumer].inputs if consumer in self._witnesses else ()
                if any(each.producer == producer and not each.connections for each in inputs):
                    return f'a connection from task "{producer}" to "{consumer}": {cause}'
        return None

    def _hearing(self, name: str) -> Iterator[str]:
        """The neighbours that find nothing wrong with their stream with a running task."""
        specs = self._record.spec.tasks
        if self._record.tasks[name].state is TaskState.RUNNING:
            for other, report in self._witnesses.items():
                is_neighbour = other in specs[name].inputs or name in specs[other].inputs
                if is_neighbour and name not in (*report.disconnected, *report.silent):
                    yield other

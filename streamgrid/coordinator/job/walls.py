"""Which of a job's workers cannot dial each other, as when both are behind NAT. No I/O.

A stream that has worked at its workers' present addresses has met an outage, and no wall.
"""

from collections.abc import Mapping

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.protocol.assignments import InstanceReport


class Walls:
    def __init__(
        self, record: JobRecord, cluster: Cluster, reports: Mapping[int, InstanceReport]
    ) -> None:
        self.pairs = frozenset(
            frozenset((link.source, link.target)) for link, _ in record.relays if link.walled
        )
        self._record = record
        self._cluster = cluster
        self._reports = reports

    def is_between(self, *workers: str) -> bool:
        return frozenset(workers) in self.pairs

    def add(self, *workers: str) -> None:
        self.pairs |= {frozenset(workers)}

    def remove(self, *workers: str) -> None:
        self.pairs -= {frozenset(workers)}

    def observe(self) -> None:
        for report in self._reports.values():
            for other in report.unreached:
                if workers := self._failing_both_ways(report.task, other):
                    self.pairs |= {workers}

    def _failing_both_ways(self, one: str, other: str) -> frozenset[str] | None:
        """The workers of two tasks, if each that has an address to dial has done so in vain."""
        live, cluster = self._record.live_tasks(), self._cluster
        if not (one in live and other in live):
            return None
        for near, far in (one, other), (other, one):
            report = self._reports.get(live[near].epoch)
            if not report or live[near].worker not in cluster.connected:
                return None
            if cluster.listens(live[far].worker) and far not in report.disconnected:
                return None
        workers = frozenset((live[one].worker, live[other].worker))
        return workers if len(workers) > 1 and any(map(cluster.listens, workers)) else None

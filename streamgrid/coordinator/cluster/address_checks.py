"""Whether workers are reached at the addresses that their owners have given. No I/O.

A stream works as long as either end can dial, so it would hide a wrong address. If one works by
another address, its other worker is asked to try the given ones. That worker is known to have a
route to this one, which the coordinator or a bystander need not have.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.protocol.assignments import RunnerReport
from streamgrid.protocol.messages import AddressChecked, CheckAddress, Message
from streamgrid.protocol.paths import Path

CHECK_EVERY = 15.0
_MAX_ERROR = 500


@dataclass
class _Doubt:
    """A worker's given addresses, none of which is yet known to work."""

    addresses: tuple[str, ...]
    asked: str | None = None
    due_at: float = 0.0


@dataclass
class AddressChecks:
    _cluster: Cluster
    _send: Callable[[str, Message], None]
    _doubts: dict[str, _Doubt] = field(default_factory=dict)

    def on_join(self, worker: str, advertised: tuple[str, ...]) -> None:
        self._clear(worker)
        if advertised:
            self._doubts[worker] = _Doubt(advertised)

    def on_report(self, worker: str, report: RunnerReport, job: JobRecord, now: float) -> None:
        if not self._doubts:
            return
        for instance in report.instances:
            for task, paths in instance.paths.items():
                dialled = {each.address for each in paths if each.state.works and not each.relay}
                peer = job.tasks[task].placement if task in job.tasks else None
                if dialled and peer and peer.worker != worker:
                    self._review(worker, peer.worker, dialled, now)
                    self._review(peer.worker, worker, dialled, now)

    def on_checked(self, asked: str, result: AddressChecked) -> None:
        doubt = self._doubts.get(result.worker)
        if not (doubt and doubt.asked == asked and result.worker in self._cluster.connected):
            return
        if result.error:
            self._cluster.address_errors[result.worker] = (
                f'{result.error[:_MAX_ERROR]}; check the --advertise of "{result.worker}" '
                "and any firewall"
            )
        else:
            self._clear(result.worker)

    def _review(self, worker: str, peer: str, dialled: set[str], now: float) -> None:
        doubt, workers = self._doubts.get(worker), self._cluster.workers
        if not (doubt and self._cluster.connected >= {worker, peer}):
            return
        if not dialled.isdisjoint(doubt.addresses):
            self._clear(worker)
        elif now >= doubt.due_at:
            offered = [each for each in doubt.addresses if each in workers[worker].addresses]
            uplinks = workers[peer].uplinks or (None,)
            if paths := tuple(Path(at, None, uplink) for uplink in uplinks for at in offered):
                doubt.asked, doubt.due_at = peer, now + CHECK_EVERY
                self._send(peer, CheckAddress(worker, paths))

    def _clear(self, worker: str) -> None:
        self._doubts.pop(worker, None)
        self._cluster.address_errors.pop(worker, None)

"""A worker's metrics: what it knows even while the coordinator is away."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from prometheus_client.core import Metric

from streamgrid.protocol.status import UplinkState, UplinkStatus
from streamgrid.transport.metrics_server import Row, counter, gauge
from streamgrid.worker.monthly_traffic import TrafficCount
from streamgrid.worker.runners import RunnerPool


@dataclass(frozen=True)
class WorkerMetrics:
    name: str
    count: TrafficCount
    runners: RunnerPool
    is_joined: Callable[[], bool]
    uplinks: Callable[[], Sequence[UplinkStatus]] = tuple

    def health_problem(self) -> str | None:
        return None if self.is_joined() else "not connected to the coordinator"

    async def metrics(self) -> list[Metric]:
        name, traffic = self.name, self.count.traffic
        month = (name, "sent", traffic.sent), (name, "received", traffic.received)
        jobs, budget = len(self.runners.jobs), traffic.monthly_budget
        return [
            gauge("worker_jobs", "Jobs with tasks on this worker.", "worker", [(name, jobs)]),
            counter("worker_traffic_bytes", "Its data this month.", "worker direction", month),
            gauge("worker_budget_bytes", "Its monthly budget.", "worker", [(name, budget)]),
            *self._of_uplinks(),
        ]

    def _of_uplinks(self) -> list[Metric]:
        states: list[Row] = []
        month: list[Row] = []
        budgets: list[Row] = []
        for each in self.uplinks():
            key, traffic = (self.name, each.device), each.traffic
            states += ((*key, state, state is each.state) for state in UplinkState)
            month += (*key, "sent", traffic.sent), (*key, "received", traffic.received)
            budgets.append((*key, traffic.monthly_budget))
        return [
            gauge("uplink_state", "1 for the state it is in.", "worker device state", states),
            counter(
                "uplink_traffic_bytes", "Its data this month.", "worker device direction", month
            ),
            gauge("uplink_budget_bytes", "Its monthly budget.", "worker device", budgets),
        ]

"""What the measurements say that a group of tasks would do under any placement."""

import math
from collections import defaultdict
from collections.abc import Collection
from statistics import fmean

from streamgrid.measurement.flow_meter import COMPUTING, FAIR_SHARE
from streamgrid.measurement.scheduler_views import Flow, Link, LinkView, Usage, recent_mean
from streamgrid.scheduling.adaptive.relay_estimates import RelayEstimates
from streamgrid.scheduling.fluid_model import Flows, FluidModel, FluidTask, Resource, WorkerByTask
from streamgrid.scheduling.scheduler_api import View

_SATURATED = 0.85
_STARVED = 0.05
"""On a worker with no core to spare, this share of one shows that a task is computing."""
_NONE_TO_SPARE = 0.1
_MAX_OVER_RECENT, _RECENT = 1.3, 10.0
"""A link is believed to give at most so many times what it gave in the last so many seconds."""
_HEADROOM = 1.25
"""A link that carries a flow without holding it back is good for this much more."""
COARSE = 100_000.0
"""Below this rate so few packets arrive in a moment that their number says little."""


def is_coarse(link: LinkView, now: float) -> bool:
    """Whether the link has lately been measured, and has been too slow to judge by one figure."""
    recent = [each.value for each in link.samples if each.time >= now - _RECENT]
    return bool(recent) and max(recent) < COARSE


class ThroughputModel:
    """A link that was never measured has no limit here, and `is_known` says which those are."""

    def __init__(self, tasks: Collection[str], view: View, *, alarmed: bool) -> None:
        """When `alarmed`, links that limit a flow count at their present rate, not as forecast."""
        self.view = view
        self.alarmed = alarmed
        self.placement: WorkerByTask = {name: view.tasks[name].worker or "" for name in tasks}
        self._capacities: dict[Resource, float] = {}
        self._cpu_used: dict[str, float] = defaultdict(float)
        self._cpu_bound: set[str] = set()
        for name, worker in self.placement.items():
            usage = self.usage(name)
            self._cpu_used[worker] += usage.cpu
            if usage.busy >= _SATURATED and self._is_computing(worker, usage.cpu, usage.busy):
                self._cpu_bound.add(worker)
        self.fluid = FluidModel({name: self._as_fluid(name) for name in tasks})
        self.relays = RelayEstimates(
            view, self.placement, lambda link: self.capacity(("link", *link))
        )
        self.present = self.flows(self.placement)
        rates, limits = self.present
        ranked = sorted(limits, key=lambda source: (limits[source][0] == "task", rates[source]))
        self.limit = limits[ranked[0]] if ranked else None
        """The resource that holds back the slowest source. One that a move can change wins."""

    @property
    def flow(self) -> float:
        """What the sources are really sending just now."""
        return sum(self.usage(source).flow for source in self.present.rates)

    def flows(self, placement: WorkerByTask) -> Flows:
        if not (offers := self.relays.offers(placement)):
            return self.fluid.flows(placement, self.capacity)
        wider = {("link", *link): offer for link, offer in offers.items()}
        return self.fluid.flows(placement, lambda each: wider.get(each) or self.capacity(each))

    def offer(self, link: Link) -> float:
        """Returns what a link gives the tasks where they are, over all of its paths."""
        return self.relays.offers(self.placement).get(link) or self.capacity(("link", *link))

    def beside_copy(self, link: Link, bandwidth: float) -> tuple[float, float]:
        """Returns the speed of a copy over `link`, and the sources' rate meanwhile.

        A copy takes what the streams leave of the link, or else half of it.
        """
        used = sum(flow.rate for flow in self.view.link(*link).flows if self._is_own(flow))
        if used <= bandwidth / 2:
            return bandwidth - used, self.present.total
        halved: Resource = "link", *link
        flows = self.fluid.flows(
            self.placement, lambda each: bandwidth / 2 if each == halved else self.capacity(each)
        )
        return bandwidth / 2, min(flows.total, self.present.total)

    def after(self, moves: WorkerByTask) -> WorkerByTask:
        return {**self.placement, **moves}

    def links(self, placement: WorkerByTask, touching: Collection[str]) -> list[Link]:
        """Returns the links that the streams of the tasks in `touching` would cross."""
        edges = [(p, name) for name in touching for p in self.fluid.tasks[name].inputs]
        edges += [
            (name, c) for name in touching for c in self.view.tasks[name].outputs if c in placement
        ]
        crossed = ((placement[producer], placement[consumer]) for producer, consumer in edges)
        return [link for link in dict.fromkeys(crossed) if link[0] != link[1]]

    def is_known(self, link: Link) -> bool:
        """A link that these tasks are using cannot be probed, so it counts as known."""
        known = self.view.link(*link)
        own = known.in_use and any(map(self._is_own, known.flows))
        return bool(known.forecast or known.instants or own)

    def usage(self, task: str) -> Usage:
        return self.view.tasks[task].usage or Usage()

    def capacity(self, resource: Resource) -> float:
        if resource not in self._capacities:
            kind, one, other = resource
            if kind == "link":
                self._capacities[resource] = self._share_of(self.view.link(one, other))
            else:
                self._capacities[resource] = self._cores_on(one) if kind == "cpu" else 1.0
        return self._capacities[resource]

    def _as_fluid(self, name: str) -> FluidTask:
        """A task's own time limits it only if that is not CPU time, which depends on the worker."""
        task, usage, worker = self.view.tasks[name], self.usage(name), self.placement[name]
        if usage.busy >= _SATURATED:
            computing = self._is_computing(worker, usage.cpu, usage.busy)
            time = max(usage.busy_per_byte, usage.busy / max(usage.flow, 1.0))
        else:
            computing = self._is_computing(worker, usage.cpu_per_byte, usage.busy_per_byte)
            time = usage.busy_per_byte
        inputs = [producer for producer in task.inputs if producer in self.placement]
        ratio = usage.ratio if task.inputs else 1.0
        throttled = (  # the job's own limit goes with the task to any worker, as its time does
            ratio * self.view.tasks[consumer].shares.get(name, 1.0) / max(flow, 1.0)
            for consumer, flow in task.throttled.items()
        )
        time = max([0.0 if computing else time, *throttled])
        return FluidTask(inputs, ratio, usage.cpu_per_byte, time, task.shares)

    def _is_computing(self, worker: str, cpu: float, busy: float) -> bool:
        return cpu >= busy * (_STARVED if self._spare_cores(worker) < _NONE_TO_SPARE else COMPUTING)

    def _is_own(self, flow: Flow) -> bool:
        return (
            flow.job == self.view.job
            and flow.producer in self.placement
            and flow.consumer in self.placement
        )

    def _share_of(self, link: LinkView) -> float:
        """Returns the bandwidth that other flows leave, or else an equal share with them."""
        others = [flow.rate for flow in link.flows if not self._is_own(flow)]
        bandwidth = self._bandwidth(link)
        return max(bandwidth - sum(others), bandwidth / (len(others) + 1))

    def _bandwidth(self, link: LinkView) -> float:
        instants = [instant.value for instant in link.instants[-3:]]
        if instants and is_coarse(link, self.view.now):
            return recent_mean(link.samples, self.view.now, _RECENT)
        if instants and (self.alarmed or not link.forecast):
            # After a loss TCP delivers nothing and then a burst, so one instant says little.
            return max(instants[-1], fmean(instants))
        if not link.forecast:
            return math.inf
        # A forecaster may take its time over a change. What has just been seen bounds it.
        forecast, latest = link.forecast.mean, link.samples[-1]
        if instants:
            return min(max(forecast, min(instants[-2:])), _MAX_OVER_RECENT * max(instants))
        if self.view.now < latest.time + _RECENT:
            forecast = min(forecast, _MAX_OVER_RECENT * latest.value)
        return max(forecast, _HEADROOM * link.flow)

    def _cores_on(self, worker: str) -> float:
        """A runner's tasks share one interpreter, so more than a core is believed only if seen."""
        used = self._cpu_used[worker]
        if worker in self._cpu_bound:
            return used
        fair_share = min([FAIR_SHARE, *(self._cpu_used[each] for each in self._cpu_bound)])
        return max(used, min(1.0, max(self._spare_cores(worker) + used, fair_share)))

    def _spare_cores(self, name: str) -> float:
        worker = self.view.workers.get(name)
        return worker.cores - worker.load if worker and worker.load is not None else 1.0

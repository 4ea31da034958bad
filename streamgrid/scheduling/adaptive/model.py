"""What the measurements say that a group of tasks would do under any placement."""

import math
from collections import defaultdict
from collections.abc import Collection

from streamgrid.resources.views import Link, LinkView, Usage
from streamgrid.scheduling.fluid import Flows, Fluid, Placement, Resource, Stage
from streamgrid.scheduling.interface import View

_FLAT_OUT = 0.85
_COMPUTING = 0.6
"""A task that has this much of a core while it is busy is not waiting for anything else."""
_STARVED = 0.05
"""On a worker with no core to spare, this much is enough to tell that."""
_FAIR_SHARE = 0.25
"""Of a core: what a newcomer is taken to get on a worker that has none to spare."""
_FULL = 0.9


class Model:
    """A link that was never measured has no limit here, and `is_known` says which those are."""

    def __init__(self, tasks: Collection[str], view: View, *, alarmed: bool) -> None:
        """When `alarmed`, links that limit a flow count at their present rate, not as forecast."""
        self.view = view
        self.placement: Placement = {name: view.tasks[name].worker or "" for name in tasks}
        self.alarmed = alarmed
        self._capacities: dict[Resource, float] = {}
        self._cpu_used: dict[str, float] = defaultdict(float)
        self._cpu_bound: set[str] = set()
        self.fluid = Fluid({name: self._stage(name) for name in tasks})
        self.present = self.flows(self.placement)
        rates, limits = self.present
        ranked = sorted(limits, key=lambda source: (limits[source][0] == "task", rates[source]))
        self.limit = limits[ranked[0]] if ranked else None
        """What holds back the slowest source, preferring what a move could change."""

    def flows(self, placement: Placement) -> Flows:
        return self.fluid.flows(placement, self.capacity)

    def links(self, placement: Placement, touching: Collection[str]) -> list[Link]:
        """Those that the streams of the tasks in `touching` would cross."""
        edges = [(p, name) for name in touching for p in self.fluid.stages[name].inputs]
        edges += [
            (name, c) for name in touching for c in self.view.tasks[name].outputs if c in placement
        ]
        crossed = ((placement[producer], placement[consumer]) for producer, consumer in edges)
        return [link for link in dict.fromkeys(crossed) if link[0] != link[1]]

    def is_known(self, link: Link) -> bool:
        """A link in use cannot be probed, so it gets the benefit of the doubt."""
        return not self.view.needs_measuring(link, since=0)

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

    def _stage(self, name: str) -> Stage:
        task, usage, worker = self.view.tasks[name], self.usage(name), self.placement[name]
        inputs = [producer for producer in task.inputs if producer in self.placement]
        self._cpu_used[worker] += usage.cpu
        enough = _STARVED if self._spare_cores(worker) < 1 - _FULL else _COMPUTING
        time = usage.busy_per_byte
        if usage.busy < _FLAT_OUT:
            time *= usage.cpu_per_byte < enough * usage.busy_per_byte
        elif usage.cpu >= enough * usage.busy:
            self._cpu_bound.add(worker)
            time = 0.0
        else:
            time = max(time, usage.busy / max(usage.flow, 1.0))
        return Stage(inputs, usage.ratio if task.inputs else 1.0, usage.cpu_per_byte, time)

    def _share_of(self, link: LinkView) -> float:
        """What other flows leave, or else an equal share with them."""
        others = [
            flow.rate
            for flow in link.flows
            if flow.job != self.view.job or flow.consumer not in self.placement
        ]
        bandwidth = self._bandwidth(link)
        return max(bandwidth - sum(others), bandwidth / (len(others) + 1))

    def _bandwidth(self, link: LinkView) -> float:
        if link.instants and (self.alarmed or not link.forecast):
            return link.instants[-1].value
        if not link.forecast or (not link.instants and link.flow > link.forecast.mean):
            return math.inf
        # A dip that is already over is no reason to leave, whatever the forecaster made of it.
        present = min((instant.value for instant in link.instants[-2:]), default=0.0)
        return max(link.forecast.mean, present)

    def _cores_on(self, worker: str) -> float:
        """A runner's tasks share one interpreter, so more than a core is believed only if seen."""
        used = self._cpu_used[worker]
        if worker in self._cpu_bound:
            return used
        fair_share = min([_FAIR_SHARE, *(self._cpu_used[each] for each in self._cpu_bound)])
        return max(used, min(1.0, max(self._spare_cores(worker) + used, fair_share)))

    def _spare_cores(self, name: str) -> float:
        worker = self.view.workers.get(name)
        return worker.cores - worker.load if worker and worker.load is not None else 1.0

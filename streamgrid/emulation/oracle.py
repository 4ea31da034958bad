"""What a job's tasks truly get from a scenario. Schedulers never see this."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from streamgrid.emulation.scenario import Conditions, Scenario
from streamgrid.measurement.scheduler_views import Link, hops
from streamgrid.protocol.job_spec import JobSpec, TaskSpec
from streamgrid.scheduling.fluid_model import (
    Flows,
    FluidModel,
    FluidTask,
    Resource,
    Stream,
    WorkerByTask,
    fill,
)

TOP_RATE = 400e6
"""The rate of a task that the scenario gives none."""
_MOST_PLACEMENTS = 2000
_ROUNDING = 1e-3
"""A link with no more than these bytes a second to spare is full."""

Relays = Mapping[Stream, Sequence[str]]


def bottlenecks(link: Link, relay: str | None = None) -> list[Resource]:
    """Returns all that may limit one path: the direct one, or the one through `relay`."""
    if relay:
        return [each for hop in hops(link, relay) for each in bottlenecks(hop)]
    return [("uplink", link[0], "out"), ("link", *link), ("uplink", link[1], "in")]


class Traffic(NamedTuple):
    flows: Flows
    paths: dict[Stream, dict[str | None, float]]
    """What each stream between two workers sends by each relay, and directly under None."""
    held_back: set[Stream]
    """The streams that have filled all their paths, and so limit a source."""
    used: dict[Resource, float]
    full: set[Resource]
    """The links and uplinks that have nothing to spare."""


class GroundTruth:
    def __init__(self, spec: JobSpec, scenario: Scenario) -> None:
        self.scenario = scenario
        self.fluid = FluidModel(
            {name: self._as_fluid(name, task) for name, task in spec.tasks.items()}
        )
        self.conditions = lru_cache(maxsize=256)(self._conditions)
        self._streams = [(p, name) for name, task in spec.tasks.items() for p in task.inputs]

    def traffic(
        self, placement: WorkerByTask, relays: Relays, capacity: Callable[[Resource], float]
    ) -> Traffic:
        """Each stream fills its direct link, and then one relay after another, as a bond does."""
        capacity = cache(capacity)
        links = {(p, c): (placement[p], placement[c]) for p, c in self._streams}
        untried = {
            stream: [None, *(relay for relay in relays.get(stream, ()) if relay not in link)]
            for stream, link in links.items()
            if link[0] != link[1]
        }
        paths = {stream: dict[str | None, float]() for stream in untried}
        rates, used = defaultdict[str, float](float), defaultdict[Resource, float](float)

        def crossed(stream: Stream, link: Link) -> list[Resource]:
            return bottlenecks(link, untried[stream][0])

        def room(resource: Resource) -> float:
            left = capacity(resource) - used[resource]
            return 0.0 if resource[0] in ("link", "uplink") and left < _ROUNDING else max(left, 0)

        while True:
            loads = self.fluid.loads(placement, crossed)
            more = fill(loads, room)
            for source, rate in more.rates.items():
                rates[source] += rate
                for resource, load in loads[source].items():
                    used[resource] += rate * load
            for stream, (relay, *_) in untried.items():
                rate = self.fluid.intake(stream[0], more) * self.fluid.sent(*stream)
                paths[stream][relay] = paths[stream].get(relay, 0.0) + rate
            spilling = [
                stream
                for stream, ways in untried.items()
                if len(ways) > 1 and not all(map(room, crossed(stream, links[stream])))
            ]
            if not spilling:
                break
            for stream in spilling:
                del untried[stream][0]
        limits = {*more.limits.values()}
        held_back = {each for each in untried if not limits.isdisjoint(crossed(each, links[each]))}
        full = {each for each in used if each[0] in ("link", "uplink") and not room(each)}
        return Traffic(Flows(dict(rates), more.limits), paths, held_back, used, full)

    def _conditions(self, resource: Resource, time: float) -> Conditions:
        """Says what a link or an uplink is like."""
        kind, one, other = resource
        if kind == "link":
            return self.scenario.conditions((one, other), time)
        return self.scenario.all_uplinks(one, "out" if other == "out" else "in", time)

    def capacity(self, resource: Resource, halted: Collection[str], time: float) -> float:
        kind, one, _ = resource
        if kind == "cpu":
            return 1 / (1 + self.scenario.rivals(one, time))
        if kind == "task":
            return float(one not in halted and not self.scenario.traits(one).rests_at(time))
        return self.conditions(resource, time).rate

    def _as_fluid(self, name: str, task: TaskSpec) -> FluidTask:
        traits = self.scenario.traits(name)
        cpu = 1 / traits.cpu_rate if traits.cpu_rate else 0.0
        ratio, time = traits.ratio if task.inputs else 1.0, 1 / (traits.rate or TOP_RATE)
        return FluidTask(task.inputs, ratio, cpu, time, task.wiring.shares)


class Oracle:
    """Knows every link, and is always in the best place at no cost, with every relay in use."""

    def __init__(
        self, truth: GroundTruth, candidates: Mapping[str, Collection[str]], relays: Relays
    ) -> None:
        self.is_feasible = math.prod(map(len, candidates.values())) <= _MOST_PLACEMENTS
        self._truth = truth
        self._relays = relays
        choices = product(*candidates.values()) if self.is_feasible else ()
        self._placements = [dict(zip(candidates, each, strict=True)) for each in choices]
        self._known: dict[Resource, float] = {}
        self._best = Flows({}, {})

    def flows(self, halted: Collection[str], time: float) -> Flows:
        def capacity(resource: Resource) -> float:
            if resource not in self._known:
                self._known[resource] = self._truth.capacity(resource, halted, time)
            return self._known[resource]

        earlier, self._known = self._known, {}
        if not earlier or any(capacity(resource) != was for resource, was in earlier.items()):
            options = (
                self._truth.traffic(each, self._relays, capacity).flows for each in self._placements
            )
            self._best = max(options, key=lambda flows: flows.total)
        return self._best

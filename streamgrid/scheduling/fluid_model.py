"""A job as a fluid: how fast each source flows under a placement, and what stops it there.

Each byte from a source puts a load on everything downstream of it: on the links that it crosses,
scaled by how the tasks before them shrink or grow it, on workers' CPUs, and on each task's own
time. Sources speed up together, and each stops when something that it loads is full.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from streamgrid.measurement.scheduler_views import Link
from streamgrid.scheduling.scheduler_api import LOCAL_BANDWIDTH

Resource = tuple[Literal["link", "uplink", "cpu", "task"], str, str]
"""("link", from, to) or ("uplink", worker, direction) in bytes a second, ("cpu", worker, "") in
cores, or ("task", name, "")."""
WorkerByTask = Mapping[str, str]
Stream = tuple[str, str]
"""A producer and a consumer."""
Loads = dict[str, dict[Resource, float]]
"""How much of each resource one byte from each source takes."""


class FluidTask(NamedTuple):
    """`cpu` and `time` are seconds for each byte that the task takes, or that a source gives."""

    inputs: Sequence[str] = ()
    ratio: float = 1.0
    cpu: float = 0.0
    time: float = 0.0
    shares: Mapping[str, float] = MappingProxyType({})
    """How much of an input's output it gets, where that is not all."""


class Flows(NamedTuple):
    rates: dict[str, float]
    """The rate of each source."""
    limits: dict[str, Resource]
    """The resource that holds back each source, if any does."""

    @property
    def total(self) -> float:
        return sum(self.rates.values())


class FluidModel:
    def __init__(self, tasks: Mapping[str, FluidTask]) -> None:
        """Producers come before their consumers."""
        self.tasks = tasks
        self._intakes: dict[str, dict[str, float]] = {}  # for each task, per byte of each source
        for name, task in tasks.items():
            intake = self._intakes[name] = {} if task.inputs else {name: 1.0}
            for producer in task.inputs:
                for source, share in self._intakes[producer].items():
                    intake[source] = intake.get(source, 0.0) + share * self.sent(producer, name)
        self.size = sum(map(len, self._intakes.values()))
        """The work of one call of `flows` is proportional to this."""

    def sent(self, producer: str, consumer: str) -> float:
        """Returns the bytes that the consumer gets for each byte that the producer takes."""
        return self.tasks[producer].ratio * self.tasks[consumer].shares.get(producer, 1.0)

    def intake(self, task: str, flows: Flows) -> float:
        return sum(flows.rates[source] * share for source, share in self._intakes[task].items())

    def sources_of(self, task: str) -> Sequence[str]:
        return list(self._intakes[task])

    def flows(self, placement: WorkerByTask, capacity: Callable[[Resource], float]) -> Flows:
        return fill(self.loads(placement), capacity)

    def loads(
        self,
        placement: WorkerByTask,
        crossed: Callable[[Stream, Link], Iterable[Resource]] = lambda _, link: [("link", *link)],
    ) -> Loads:
        """`crossed` says what a stream between two workers passes through."""
        loads: Loads = {}

        def add(task: str, resource: Resource, per_byte: float) -> None:
            for source, share in self._intakes[task].items():
                if load := share * per_byte:
                    own = loads[source]
                    own[resource] = own.get(resource, 0.0) + load

        for name, task in self.tasks.items():
            worker = placement[name]
            if not task.inputs:
                loads[name] = {}
            for producer in task.inputs:
                if placement[producer] != worker:
                    for each in crossed((producer, name), (placement[producer], worker)):
                        add(producer, each, self.sent(producer, name))
            if task.cpu:
                add(name, ("cpu", worker, ""), task.cpu)
            if task.time:
                add(name, ("task", name, ""), task.time)
        return loads


def fill(loads: Loads, capacity: Callable[[Resource], float]) -> Flows:
    """Speeds the sources up together, until each is stopped by something that is full."""
    users: dict[Resource, list[str]] = defaultdict(list)
    demand: dict[Resource, float] = defaultdict(float)
    for source, own in loads.items():
        for resource, load in own.items():
            users[resource].append(source)
            demand[resource] += load
    room = {resource: capacity(resource) for resource in users}
    levels = [(room[resource] / demand[resource], resource) for resource in users]
    heapq.heapify(levels)

    flows = Flows(dict.fromkeys(loads, LOCAL_BANDWIDTH), {})
    while levels and len(flows.limits) < len(loads) and levels[0][0] < LOCAL_BANDWIDTH:
        level, resource = heapq.heappop(levels)
        rising = [source for source in users[resource] if source not in flows.limits]
        if not rising:
            continue
        present = room[resource] / sum(loads[source][resource] for source in rising)
        if present > level and not math.isclose(present, level):  # some left room by stopping
            heapq.heappush(levels, (present, resource))
            continue
        for source in rising:
            flows.rates[source], flows.limits[source] = level, resource
            for other, load in loads[source].items():
                room[other] -= level * load
    return flows

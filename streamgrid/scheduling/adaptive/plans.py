"""The search for better placements.

Every placement of the few movable tasks nearest the limit is tried, on a short list of workers for
each. Some gains take two moves, as when a compressor and its decompressor must both get past a
slow link, so one task at a time would not do.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from streamgrid.resources.views import Link
from streamgrid.scheduling.adaptive.model import Model
from streamgrid.scheduling.fluid import Flows

_MOST_TASKS = 3
_MOST_WORKERS = 24
_WORK = 1500
"""Bounds the placements tried, times the size of the graph."""
_RESTART = 0.05
_RESTART_ROUND_TRIPS = 8
"""For the commit, the new connections and their slow start."""
_RESENT = 128 * 2**10
"""On average half of a frame has arrived when a task moves, and comes again."""
_CODEC_RATE = 200e6
_LIGHT = 4 * 2**20
"""For luggage up to this, it is not worth measuring the link that would carry it."""


class Plan(NamedTuple):
    moves: dict[str, str]
    flows: Flows
    """At best, if some of its links were never measured."""
    pause: float
    links: list[Link]
    """Those that it depends on."""
    unknown: list[Link]

    @property
    def rate(self) -> float:
        return self.flows.total


def suspects(model: Model) -> list[str]:
    """The movable tasks nearest the limit, the nearest first."""
    tasks, placement, limit = model.view.tasks, model.placement, model.limit
    assert limit
    kind, one, _ = limit
    edges = [(p, name) for name, stage in model.fluid.stages.items() for p in stage.inputs]
    if kind == "link":
        crossing = [edge for edge in edges if (placement[edge[0]], placement[edge[1]]) == limit[1:]]
        nearest = [name for edge in crossing for name in edge[::-1]]
    else:
        nearest = [name for name in placement if placement[name] == one]
        nearest.sort(key=lambda name: -model.usage(name).cpu)
    found: list[str] = []
    queue, seen = deque(dict.fromkeys(nearest)), set(nearest)
    while queue and len(found) < _MOST_TASKS:
        task = tasks[queue.popleft()]
        if task.movable:
            found.append(task.name)
        for neighbour in (*task.inputs, *task.outputs):
            if neighbour in placement and neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
    return found


def plans(model: Model, tasks: list[str], shunned: set[str]) -> Iterator[Plan]:
    affordable = max(_WORK / model.fluid.size, 4)
    tasks = tasks[: max(1, int(math.log(affordable, 4)))]
    width = min(int(affordable ** (1 / len(tasks))), _MOST_WORKERS)
    shortlists = [_shortlist(model, name, tasks, width, shunned) for name in tasks]
    for workers in product(*shortlists):
        pairs = zip(tasks, workers, strict=True)
        if moves := {name: worker for name, worker in pairs if worker != model.placement[name]}:
            yield _plan(model, moves)


def _shortlist(
    model: Model, name: str, companions: list[str], width: int, shunned: set[str]
) -> list[str]:
    """Where it is, and the workers with the best links to the tasks around that are to stay."""
    view, here = model.view, model.placement[name]
    others = [
        worker for worker in view.tasks[name].candidates if worker != here and worker not in shunned
    ]
    if len(others) < width:
        return [here, *others]

    def anchors(side: str) -> list[str]:
        around = (each for task in companions for each in getattr(view.tasks[task], side))
        staying = (each for each in around if each in model.placement and each not in companions)
        return list(dict.fromkeys(model.placement[each] for each in staying))[:_MOST_TASKS]

    senders, receivers = anchors("inputs"), anchors("outputs")
    hoped_for = 2 * model.present.total

    def promise(worker: str) -> tuple[bool, float, float, int]:
        links = [*((s, worker) for s in senders), *((worker, r) for r in receivers)]
        peaks = (view.links[link].peak if link in view.links else hoped_for for link in links)
        host = view.workers[worker]
        spare = min(host.cores - (host.load or 0), 1)
        beside = worker in senders or worker in receivers
        return beside, min(peaks, default=0), round(spare, 1), -host.tasks

    return [here, *heapq.nlargest(width - 1, others, key=promise)]


def _plan(model: Model, moves: dict[str, str]) -> Plan:
    placement = {**model.placement, **moves}
    flows, links = model.flows(placement), model.links(placement, moves)
    round_trip = max((model.view.link(*link).round_trip or 0 for link in links), default=0)
    pause = 0.0
    for name, worker in moves.items():
        rate = max(model.fluid.intake(name, flows), 1.0)
        carrier = model.placement[name], worker
        luggage = model.usage(name).luggage
        known = model.is_known(carrier)
        speed = min(model.capacity(("link", *carrier)) if known else rate, _CODEC_RATE)
        pause += _RESTART + _RESTART_ROUND_TRIPS * round_trip + min(_RESENT / rate, 1.0)
        if luggage > _LIGHT:
            links.append(carrier)
        pause += luggage / max(speed, 1.0)
    return Plan(moves, flows, pause, links, [link for link in links if not model.is_known(link)])

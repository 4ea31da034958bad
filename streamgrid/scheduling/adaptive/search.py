"""The search for better placements.

Every placement of the few movable tasks nearest the limit is tried, on a short list of workers for
each. Some gains take two moves, as when a compressor and its decompressor must both get past a
slow link, so one task at a time would not do. Last, all the tasks on one worker are tried together.
"""

import heapq
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from streamgrid.measurement.scheduler_views import Link
from streamgrid.scheduling.adaptive.capacity_estimates import ThroughputModel
from streamgrid.scheduling.fluid_model import Flows

_MOST_TASKS = 3
_MOST_TOGETHER = 32
_FEWEST_WORKERS, _MOST_WORKERS = 4, 24
_SEARCH_BUDGET = 1500
"""The most placements that are tried, times the size of the graph."""
_RESTART = 0.05
_RESTART_ROUND_TRIPS = 8
"""A move takes these for the commit, the new connections and their slow start."""
_RESENT = 128 * 2**10
"""On average half of a frame has arrived when a task moves, and comes again."""
_LONGEST_RESEND = 5.0
_CODEC_RATE = 200e6
_COPY_RATE = 100e6
"""The bytes of keyed state that a runner copies in a second, if it has nothing else to do."""
_COPY_SHARE = 0.2
"""The share of its time that a busy task gives up to a copy."""
_LIKELY_SPEED = 1e6
"""The least that is assumed of an unmeasured link between a task's old and new workers."""
_TRANSFER_LINK_MAX_AGE = 60.0
_SMALL_TRANSFER = 4 * 2**20
"""For a transfer size up to this, it is not worth measuring the link that would carry it."""


class Plan(NamedTuple):
    moves: dict[str, str]
    flows: Flows
    """These are an upper bound if some of the plan's links were never measured."""
    pause: float
    links: list[Link]
    """The links that the plan depends on."""
    unknown: list[Link]
    slow_hops: Sequence[Link] = ()
    """For each relay that the plan's streams could use, the hop that limits it."""
    copy: float = 0.0
    """The seconds for which keyed state is copied ahead, while the tasks run where they are."""
    sent_meanwhile: float = 0.0
    """The bytes that the sources send in that time."""

    @property
    def rate(self) -> float:
        return self.flows.total


def tasks_near_limit(model: ThroughputModel, own: Collection[str]) -> list[str]:
    """Returns the movable tasks of `own` that are nearest the limit, the nearest first."""
    tasks, placement, limit = model.view.tasks, model.placement, model.limit
    assert limit
    kind, one, _ = limit
    edges = [(p, name) for name, task in model.fluid.tasks.items() for p in task.inputs]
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
        if task.movable and task.name in own:
            found.append(task.name)
        for neighbour in (*task.inputs, *task.outputs):
            if neighbour in placement and neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)
    return found


def plans(model: ThroughputModel, tasks: list[str], own: Collection[str]) -> Iterator[Plan]:
    affordable = max(_SEARCH_BUDGET / model.fluid.size, _FEWEST_WORKERS)
    tasks = tasks[: max(1, int(math.log(affordable, _FEWEST_WORKERS)))]
    most_workers = min(int(affordable ** (1 / len(tasks))), _MOST_WORKERS)
    choices = [_workers_to_try(model, name, tasks, most_workers) for name in tasks]
    for workers in product(*choices):
        pairs = zip(tasks, workers, strict=True)
        if moves := {name: worker for name, worker in pairs if worker != model.placement[name]}:
            yield _plan(model, moves)
    for worker in dict.fromkeys(model.placement[name] for name in tasks):
        there = [name for name, at in model.placement.items() if at == worker and name in own]
        together = [name for name in there if model.view.tasks[name].movable]
        if len(together) <= _MOST_TOGETHER and not {*together} <= {*tasks}:
            for target in _workers_to_try(model, together[0], together, most_workers)[1:]:
                if all(target in model.view.tasks[name].candidates for name in together):
                    yield _plan(model, dict.fromkeys(together, target))


def _workers_to_try(
    model: ThroughputModel, name: str, companions: list[str], most_workers: int
) -> list[str]:
    """Returns the task's worker, then those with the best links to its neighbours that stay."""
    view, here = model.view, model.placement[name]
    others = [worker for worker in view.tasks[name].candidates if worker != here]
    if len(others) < most_workers:
        return [here, *others]

    def anchors(around: Iterator[str]) -> list[str]:
        staying = (each for each in around if each in model.placement and each not in companions)
        return list(dict.fromkeys(model.placement[each] for each in staying))[:_MOST_TASKS]

    senders = anchors(each for task in companions for each in view.tasks[task].inputs)
    receivers = anchors(each for task in companions for each in view.tasks[task].outputs)
    best_seen = max(
        (view.link(*link).peak for link in model.links(model.placement, [name])), default=0
    )
    assumed = max(2 * model.present.total, best_seen / 2, 1)

    def bandwidth_of(link: Link) -> float:
        """The peak counts a little, so that a link that has fallen is still watched."""
        known = view.links.get(link)
        return known.forecast.mean + known.peak / 4 if known and known.forecast else assumed

    def promise(worker: str) -> tuple[bool, float, float, int]:
        links = [(s, worker) for s in senders] + [(worker, r) for r in receivers]
        host = view.workers[worker]
        spare = min(host.cores - (host.load or 0), 1)
        beside = worker in senders or worker in receivers
        return beside, min(map(bandwidth_of, links), default=0), round(spare, 1), -host.tasks

    return [here, *heapq.nlargest(most_workers - 1, others, key=promise)]


def _plan(model: ThroughputModel, moves: dict[str, str]) -> Plan:
    placement = model.after(moves)
    flows, links = model.flows(placement), model.links(placement, moves)
    crossed = [model.view.link(*link) for link in links]
    round_trip = max((link.round_trip or 0 for link in crossed), default=0)
    likely_speed = max([_LIKELY_SPEED, *(link.peak for link in crossed)])
    pause = copy = sent_meanwhile = 0.0
    for name, worker in moves.items():
        rate, transfer_size = max(model.fluid.intake(name, flows), 1.0), model.usage(name).luggage
        transfer_link = model.placement[name], worker
        speed = max(rate, likely_speed)
        # A way out is better tried than ruled out by an old measurement.
        if model.view.link(*transfer_link).measured_at > model.view.now - _TRANSFER_LINK_MAX_AGE:
            speed = model.capacity(("link", *transfer_link))
        if keyed_size := model.usage(name).keyed_size:
            seconds, rate_meanwhile = _copy_ahead(model, name, transfer_link, speed)
            copy, sent_meanwhile = copy + seconds, sent_meanwhile + seconds * rate_meanwhile
        if transfer_size + keyed_size > _SMALL_TRANSFER:
            links.append(transfer_link)
        pause += _RESTART + _RESTART_ROUND_TRIPS * round_trip + min(_RESENT / rate, _LONGEST_RESEND)
        pause += transfer_size / min(max(speed, 1.0), _CODEC_RATE)
    unknown = [link for link in links if not model.is_known(link)]
    paths = model.relays.paths(placement)
    measured = (path for path in paths if all(model.view.link(*hop).forecast for hop in path))
    links += [hop for path in measured for hop in path if hop not in links]
    slow_hops = [slower for slower, _ in paths]
    return Plan(moves, flows, pause, links, unknown, slow_hops, copy, sent_meanwhile)


def _copy_ahead(
    model: ThroughputModel, name: str, link: Link, bandwidth: float
) -> tuple[float, float]:
    """Returns the seconds that copying a task's keyed state takes, and the rate meanwhile."""
    usage, (speed, rate) = model.usage(name), model.beside_copy(link, bandwidth)
    speed = min(max(speed, 1.0), _COPY_RATE * max(1 - usage.cpu, _COPY_SHARE))
    if model.limit == ("cpu", link[0], ""):
        rate *= 1 - speed / _COPY_RATE
    return usage.keyed_size / speed, rate

"""Where a task starts: where its slowest link is fastest, and among equals beside its neighbours.

Only the favourite's links are probed, since a running task's own flow is the best measurement. If
they disappoint, another becomes the favourite.
"""

from streamgrid.measurement.scheduler_views import Link, hops
from streamgrid.protocol.status import Candidate
from streamgrid.scheduling.adaptive.reasons import MAX_CANDIDATES
from streamgrid.scheduling.scheduler_api import LOCAL_BANDWIDTH, Move, TaskView, View

_OPTIMISM = {"movable": (0.5, 3), "fixed": (1.5, 4)}
"""An unmeasured link is taken to give this multiple of the best seen, until this many working
candidates have been measured. A task that can never move is worth a longer look."""


class WorkerRanking:
    def __init__(self, task: TaskView, view: View) -> None:
        self._task = task
        senders = view.input_workers(task)
        receivers = [worker for name in task.outputs if (worker := view.tasks[name].worker)]
        self._links = {
            worker: [(s, worker) for s in dict.fromkeys(senders) if s != worker]
            + [(worker, r) for r in dict.fromkeys(receivers) if r != worker]
            for worker in task.candidates
        }
        self._shares = {
            link: _share(view, link)
            for links in self._links.values()
            for link in links
            if view.link(*link).forecast
        }
        for link, relays in _relays(task, view).items():
            if link in self._shares:
                paths = (hops(link, relay) for relay in relays if relay not in link)
                self._shares[link] += sum(min(_share(view, hop) for hop in path) for path in paths)
        multiple, enough = _OPTIMISM["fixed" if task.fixed else "movable"]
        tried = sum(bool(self._measured_bandwidth(worker)) for worker in task.candidates)
        assumed = 1 + (multiple * max(self._shares.values(), default=0) if tried < enough else 0)

        def merit(worker: str) -> tuple[float, int, bool, int]:
            links = self._links[worker]
            bandwidth = min(
                [self._shares.get(link, assumed) for link in links], default=LOCAL_BANDWIDTH
            )
            return bandwidth, -len(links), worker in senders, -view.workers[worker].tasks

        self._ranking = sorted(task.candidates, key=merit, reverse=True)

    @property
    def links_to_check(self) -> list[Link]:
        return self._links[self._ranking[0]] if len(self._ranking) > 1 else []

    @property
    def choice(self) -> Move:
        worker = self._ranking[0]
        if len(self._ranking) == 1:
            reason = "it is the only candidate"
        elif self._links[worker]:
            reason = "no other worker is known to have faster links"
        else:
            reason = "its streams cross no link there"
        return Move(
            self._task.name,
            worker,
            reason,
            tuple(map(self._candidate, self._ranking[:MAX_CANDIDATES])),
        )

    def _measured_bandwidth(self, worker: str) -> float | None:
        links = self._links[worker]
        return (
            min(self._shares[link] for link in links)
            if links and all(link in self._shares for link in links)
            else None
        )

    def _candidate(self, worker: str) -> Candidate:
        placement, links = {self._task.name: worker}, self._links[worker]
        if (bandwidth := self._measured_bandwidth(worker)) is None:
            return Candidate(placement, None, limit="not measured" if links else "no link")
        source, target = min(links, key=self._shares.__getitem__)
        return Candidate(
            placement, round(bandwidth, 0), limit=f"the link from {source} to {target}"
        )


def _share(view: View, link: Link) -> float:
    """Returns what one more stream would get of a link, or 0 if that is not known."""
    known = view.link(*link)
    return known.forecast.mean / (len(known.flows) + 1) if known.forecast else 0.0


def _relays(task: TaskView, view: View) -> dict[Link, tuple[str, ...]]:
    """Returns the relays that the task's streams could use, on each link that they might cross."""
    relays: dict[Link, tuple[str, ...]] = {}
    for name, relaying in task.relaying.items():
        if sender := view.tasks[name].worker:
            relays |= {(sender, worker): relaying.relays for worker in task.candidates}
    for consumer in map(view.tasks.__getitem__, task.outputs):
        if consumer.worker and (outward := consumer.relaying.get(task.name)):
            relays |= {(worker, consumer.worker): outward.relays for worker in task.candidates}
    return relays

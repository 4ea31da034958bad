"""Places tasks without waiting for probes, and shares its attention among a job's streams."""

from collections.abc import Iterable
from typing import Annotated

from annotated_types import Gt

from streamgrid.resources.views import Link, LinkView
from streamgrid.scheduling.adaptive.watch import Watch
from streamgrid.scheduling.interface import LOCAL_BANDWIDTH, Move, Scheduler, Stay, TaskView, View
from streamgrid.units import Duration

_MOST_MEASURED = 8
_UNMEASURED = 0.9
"""Of the best link seen: what one that was never measured is taken to give."""


class Adaptive(Scheduler):
    """Moves tasks to wherever the job's bottleneck is widest, when the gain beats the cost."""

    def __init__(
        self, window: Annotated[Duration, Gt(0)] = 10.0, margin: Annotated[float, Gt(0)] = 0.1
    ) -> None:
        self._settings = window, margin
        self._watches: list[Watch] = []
        self._watch_of: dict[str, Watch] = {}
        self._urgent: list[Link] = []

    def place(self, task: TaskView, view: View) -> str:
        """Where its slowest link is fastest, and among equals beside its neighbours."""
        senders, receivers = _neighbours(task, view)

        def links_of(worker: str) -> list[LinkView]:
            links = [*((s, worker) for s in senders), *((worker, r) for r in receivers)]
            return [view.link(*link) for link in links if link[0] != link[1]]

        options = {worker: links_of(worker) for worker in task.candidates}
        best_seen = max((link.peak for links in options.values() for link in links), default=0)

        def width(link: LinkView) -> float:
            bandwidth = link.forecast.mean if link.forecast else _UNMEASURED * best_seen + 1
            return bandwidth / (len(link.flows) + 1)

        def merit(worker: str) -> tuple[float, int, bool, int]:
            narrowest = min(map(width, options[worker]), default=LOCAL_BANDWIDTH)
            return narrowest, -len(options[worker]), worker in senders, -view.workers[worker].tasks

        return max(options, key=merit)

    def review(self, view: View) -> Move | Stay | None:
        """Looks at one group of tasks: one in trouble, or else the one longest left alone."""
        if not self._watches:
            self._watches = [Watch(group, *self._settings) for group in _groups(view)]
            self._watch_of = {name: watch for watch in self._watches for name in watch.tasks}
        active = [w for w in self._watches if any(view.tasks[name].movable for name in w.tasks)]
        self._urgent = []
        if not active:
            return None
        watch = min(active, key=lambda watch: (not watch.is_troubled(view), watch.looked_at))
        decision = watch.look(view)
        self._urgent = watch.urgent
        return decision

    def urgent_links(self, view: View) -> Iterable[Link]:
        return self._urgent

    def links_to_measure(self, task: TaskView, view: View) -> Iterable[Link]:
        """A task that can move starts at once, since its own flow is the best probe."""
        if task.running:
            return self._watch_of[task.name].routine if self._watch_of else ()
        if not task.fixed or len(task.candidates) == 1:
            return ()
        senders, receivers = _neighbours(task, view)
        if {*senders, *receivers} & {*task.candidates}:
            return ()
        candidates = task.candidates[:_MOST_MEASURED]
        inward = ((sender, worker) for sender in senders for worker in candidates)
        return [*inward, *((worker, receiver) for receiver in receivers for worker in candidates)]


def _neighbours(task: TaskView, view: View) -> tuple[list[str], list[str]]:
    receivers = [worker for name in task.outputs if (worker := view.tasks[name].worker)]
    return view.input_workers(task), receivers


def _groups(view: View) -> list[list[str]]:
    """The sets of tasks that are joined by streams, each with its producers first."""
    leaders: dict[str, str] = {}
    for first in view.tasks:
        reached = [first]
        while reached:
            if (name := reached.pop()) not in leaders:
                leaders[name] = first
                reached += [*view.tasks[name].inputs, *view.tasks[name].outputs]
    groups: dict[str, list[str]] = {}
    for name in view.tasks:
        groups.setdefault(leaders[name], []).append(name)
    return list(groups.values())

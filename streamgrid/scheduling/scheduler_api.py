"""What a scheduler sees, and what it may answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec import Struct

from streamgrid.measurement.scheduler_views import (
    PAPER_HISTORY,
    UNMEASURED,
    Link,
    LinkView,
    Usage,
    recent_mean,
)
from streamgrid.protocol.status import Candidate

LOCAL_BANDWIDTH = 1e12
"""Stands for a stream that stays on one worker. Finite, so that sums of it can be compared."""


class Relaying(Struct, frozen=True, kw_only=True):
    """The paths that one stream has besides its direct link."""

    relays: tuple[str, ...] = ()
    """The workers that its `via` lets it pass through, if they are not its own ends."""
    flows: dict[str, float] = {}
    """What each of its present relays carries, in bytes a second."""
    shared: bool = False
    """Some of its paths have been found to share a bottleneck."""


class TaskView(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    uses: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    shares: dict[str, float] = {}
    """How much of an input's output comes here, where that is not all, as with `parallelism`."""
    relaying: dict[str, Relaying] = {}
    """For each input that has `via`, or that passes through relays for want of a direct link."""
    worker: str | None = None
    """None until the task is placed, unless it is pinned."""
    candidates: tuple[str, ...] = ()
    """The workers that are up, are not draining, and match the task's pin and labels."""
    fixed: bool = False
    """The task's definition or a pin keeps it on the worker where it starts."""
    running: bool = False
    movable: bool = False
    """The task is running, and not fixed."""
    can_move: bool = False
    """A move would start now: none is under way, and the task is not backing off from one."""
    epoch: int = 0
    """0 until the task is placed, and new each time it moves."""
    seconds_here: float = 0.0
    bytes_received: int = 0
    """The bytes that have arrived on its input connections in `seconds_here`, read or not."""
    inputs_ended: bool = False
    bytes_in: int = 0
    """This and `bytes_out` count from when the job began."""
    bytes_out: int = 0
    bytes_left: int | None = None
    """None unless the task is a source that reports its progress."""
    usage: Usage | None = None
    """None for the task's first moments on each worker."""
    throttled: dict[str, float] = {}
    """The flow to each consumer whose stream the job's `max_rate` holds back."""


class WorkerView(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    labels: dict[str, str] = {}
    tasks: int = 0
    """How many tasks the worker runs, over all jobs."""
    cores: int = 1
    load: float | None = None
    """How many cores are expected to be busy, with anything."""
    settling: bool = False
    """Another job has just sent the worker a task, which the measurements do not show yet."""


class View(Struct, frozen=True, kw_only=True):
    """One job, and the cluster around it, at one moment."""

    job: str = ""
    now: float
    tasks: dict[str, TaskView]
    """Producers come before their consumers."""
    workers: dict[str, WorkerView]
    links: dict[Link, LinkView] = {}
    probe_credit: float = 0.0
    """The bytes that the job may still spend on probes."""
    probe_reserve: float = 0.0
    """The credit with which the job began."""

    def link(self, source: str, target: str) -> LinkView:
        return self.links.get((source, target), UNMEASURED)

    def bandwidth(self, source: str, target: str, history: float = PAPER_HISTORY) -> float:
        """The mean of the last `history` seconds, or what the link carries if that is more."""
        if source == target:
            return LOCAL_BANDWIDTH
        link = self.link(source, target)
        return max(recent_mean(link.samples, self.now, history), link.flow)

    def needs_measuring(self, link: Link, since: float) -> bool:
        return link[0] != link[1] and self.link(*link).needs_measuring(since)

    def input_workers(self, task: TaskView) -> list[str]:
        """One entry for each of the task's inputs that has a worker."""
        return [worker for name in task.inputs if (worker := self.tasks[name].worker)]


class Move(Struct, frozen=True):
    task: str
    worker: str
    reason: str
    candidates: tuple[Candidate, ...] = ()
    gain: float | None = None
    """The predicted gain, in bytes a second into the task."""


class Stay(Struct, frozen=True):
    """A decision not to move, for the record."""

    task: str
    reason: str
    candidates: tuple[Candidate, ...] = ()


class Scheduler(ABC):
    """Made once for each job, with the pipeline's options as keyword arguments."""

    def __init__(self) -> None:  # noqa: B027  (says that there are no options)
        pass

    @abstractmethod
    def place(self, task: TaskView, view: View) -> str | Move:
        """One of `task.candidates`, for a task that is starting or leaving a draining worker.

        A Move to it gives reasons for the record.
        """

    def review(self, view: View) -> Move | Stay | None:
        """Called several times a second while the job runs."""
        return None

    def links_to_measure(self, task: TaskView, view: View) -> Iterable[Link]:
        """Links to measure before `task` is placed, and again now and then while it is movable."""
        return ()

    def urgent_links(self, view: View) -> Iterable[Link]:
        """Links that the review just made is waiting for. They may use up the probe credit."""
        return ()

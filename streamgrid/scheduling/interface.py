"""What a scheduler sees, and what it may answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec import Struct

from streamgrid.resources.links import PAPER_HISTORY, Link, Sample, recent_mean

LOCAL_BANDWIDTH = 1e12
"""Stands for a stream that stays on one worker. Finite, so that sums of it can be compared."""


class TaskView(Struct, frozen=True, kw_only=True):
    name: str
    uses: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    worker: str | None = None
    """None until it is placed, unless it is pinned."""
    candidates: tuple[str, ...] = ()
    """The workers that are up, are not draining, and match its pin and labels."""
    movable: bool = False
    """It is running, and neither its definition nor a pin keeps it in place."""
    can_move: bool = False
    """A move would start now: none is under way, and it is not backing off from a failed one."""
    epoch: int = 0
    """0 until it is placed, and new each time it moves."""
    seconds_here: float = 0.0
    bytes_received: int = 0
    """On all of its input connections in those seconds, whether or not it has read them."""
    inputs_ended: bool = False
    bytes_in: int = 0
    """Since the job began, as is `bytes_out`."""
    bytes_out: int = 0


class WorkerView(Struct, frozen=True, kw_only=True):
    name: str
    labels: dict[str, str] = {}
    tasks: int = 0
    """How many it runs, over all jobs."""


class View(Struct, frozen=True, kw_only=True):
    """One job, and the cluster around it, at one moment."""

    now: float
    tasks: dict[str, TaskView]
    """Producers come before their consumers."""
    workers: dict[str, WorkerView]
    links: dict[Link, tuple[Sample, ...]] = {}
    """Measurements, oldest first."""

    def bandwidth(self, source: str, target: str, history: float = PAPER_HISTORY) -> float:
        """Mean bytes a second over the last `history` seconds; 0 for a link never measured."""
        if source == target:
            return LOCAL_BANDWIDTH
        return recent_mean(self.links.get((source, target), ()), self.now, history)

    def input_workers(self, task: TaskView) -> list[str]:
        """One entry for each of the task's inputs that has a worker."""
        return [worker for name in task.inputs if (worker := self.tasks[name].worker)]


class Move(Struct, frozen=True):
    task: str
    worker: str
    reason: str


class Scheduler(ABC):
    """Made once for each job, with the pipeline's options as keyword arguments."""

    def __init__(self) -> None:  # noqa: B027  (says that there are no options)
        pass

    @abstractmethod
    def place(self, task: TaskView, view: View) -> str:
        """One of `task.candidates`, for a task that is starting or leaving a draining worker."""

    def review(self, view: View) -> Move | None:
        """Called several times a second while the job runs."""
        return None

    def links_to_measure(self, task: TaskView, view: View) -> Iterable[Link]:
        """Links to measure before `task` is placed, and again now and then while it is movable."""
        return ()

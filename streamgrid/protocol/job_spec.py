"""A checked pipeline, as a client submits it and the coordinator stores it."""

import re
from collections.abc import Iterable

from msgspec import Struct, field

from streamgrid.protocol.grants import ClientTerms
from streamgrid.protocol.rate_schedule import RateSchedule

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}")
NAME_RULE = "up to 63 letters, digits, dots, dashes and underscores, with no dot or dash first"
MAX_PARALLELISM = 256
STDIO = ("stdin", "stdout")
"""The task types whose spool server is the client."""
DEFAULT_BACKLOG = 16 * 2**30


def as_name(text: str) -> str:
    return re.sub(r"[^\w.-]|^[.-]", "_", text, flags=re.ASCII)[:63]


class OutputRoute(Struct, frozen=True):
    """The instances of one consumer, among which records are shared out."""

    instances: tuple[str, ...]
    key: tuple[str, ...] = ()
    dealt_by: str | None = None
    """The field that holds the index of each record's instance."""
    joins: bool = False
    """The key brings these records together with those of another input."""


class Wiring(Struct, frozen=True, omit_defaults=True):
    """What follows for a task from the rest of its pipeline."""

    group: str | None = None
    """The task's name in the pipeline, if it is one of several instances."""
    index: int = 0
    parallelism: int = 1
    key: tuple[str, ...] = ()
    routes: tuple[OutputRoute, ...] = ()
    """A consumer that is in none of these routes gets everything."""
    rejects: str | None = None
    """The consumer that gets the task's bad records, and nothing else."""
    only_late: bool = False
    """That consumer gets only late records: a bad one fails the job."""
    shares: dict[str, float] = {}
    """How much of an input's output comes here, where that is not all."""
    fields: tuple[str, ...] = ()
    """The fields that the task's consumers will look at."""
    as_json: bool = False
    """All that the task sends will only be written as JSON."""
    lineages: dict[str, int] = field(default_factory=dict, name="trails")
    """How many lineages each input has, if windows of event time depend on them."""
    ticks: bool = False
    """The task passes ticks on, or as a source makes them."""
    groups: dict[str, str] = {}
    """For each sender that is one of several instances, its name in the pipeline."""
    outputs: dict[str, tuple[str, ...]] = {}
    """If the task has several outputs, those that each consumer gets."""


class TaskSpec(Struct, frozen=True):
    uses: str
    options: bytes
    """The `with` mapping, in the value codec."""
    inputs: tuple[str, ...] = ()
    needs: dict[str, str] = {}
    worker: str | None = None
    labels: dict[str, str] = {}
    movable: bool = True
    checkpoint: bool = True
    wiring: Wiring = Wiring()
    secrets: tuple[str, ...] = ()
    """The names of the secrets among the task's options."""
    via: dict[str, dict[str, str]] = {}
    """For each input that may pass through relays, the labels that those must have."""
    resumable: bool = True
    spool_server: str | None = field(default=None, name="holder")
    """The address of the client, if the client is the task's spool server."""
    requires: tuple[str, ...] = ()
    unsaveable_while: str = ""
    """When the task has said that it cannot be saved, as in "its command runs"."""
    replayable: bool = False
    """Running the job again loses and repeats nothing of this task's."""
    client: ClientTerms | None = None
    """What the task is held to, if a client token submitted it."""
    deterministic: bool = False
    """After a restart it sends the same bytes again, provided that it is given the same."""
    event_time: bool = False
    """The task is a user's, and may ask for its watermark."""
    max_lag: float | None = None
    """The task is a source, whose consumers are the loader's live and backlog tasks."""

    @property
    def why_unsaveable(self) -> str | None:
        """What the task has declared about being saved, as a phrase to follow its name."""
        if self.unsaveable_while:
            return f"cannot be saved while {self.unsaveable_while}"
        return None if self.checkpoint else "is declared with checkpoint=False"


class RecoverySpec(Struct, frozen=True):
    checkpoint_every: float = 1.0
    restarts: int = 5
    """The most restarts in a row, with no progress between them."""
    deadline: float = 3600.0
    """How long to wait for a worker to come back, or for a transient error to pass."""


class SchedulerSpec(Struct, frozen=True):
    uses: str
    options: bytes


class JobSpec(Struct, frozen=True):
    name: str
    tasks: dict[str, TaskSpec]
    """Every task comes after its inputs and after the tasks that it needs."""
    scheduler: SchedulerSpec
    bundle: str | None = None
    """The digest of the user's modules and included files, if there are any."""
    recovery: RecoverySpec = RecoverySpec()
    max_rate: RateSchedule | None = None
    """The most that the job may send from each worker."""
    max_time: float | None = None
    """The seconds after its submission at which the job is ended."""

    @property
    def owner(self) -> str | None:
        """The id of the client token that submitted the job, if one did."""
        return next((task.client.token for task in self.tasks.values() if task.client), None)

    def grants_on(self, worker: str) -> dict[str, bool] | None:
        """The folders that a client token's job may use on a worker. None for any other job."""
        terms = (task.client for task in self.tasks.values() if task.worker == worker)
        return next((each.folders for each in terms if each), {}) if self.owner else None

    @property
    def is_local_copy(self) -> bool:
        """Whether the job is two tasks that are pinned to one worker."""
        workers = [task.worker for task in self.tasks.values()]
        return len(workers) == 2 and workers[0] is not None and workers[0] == workers[1]

    def group_of(self, task: str) -> str:
        """Returns the name in the pipeline, which a task's instances share."""
        return self.tasks[task].wiring.group or task

    def consumers(self) -> dict[str, tuple[str, ...]]:
        """Returns, for each task, the tasks that it streams to."""
        found: dict[str, list[str]] = {name: [] for name in self.tasks}
        for name, task in self.tasks.items():
            for source in task.inputs:
                found[source].append(name)
        return {name: tuple(consumers) for name, consumers in found.items()}

    def sources(self) -> list[str]:
        """Returns the tasks that begin a stream."""
        consumers = self.consumers()
        return [name for name, task in self.tasks.items() if consumers[name] and not task.inputs]

    def sinks(self) -> list[str]:
        """Returns the tasks that pass nothing on, unless it is their rejects."""
        consumers = self.consumers()
        return [n for n, task in self.tasks.items() if {*consumers[n]} <= {task.wiring.rejects}]

    def downstream(self, tasks: Iterable[str]) -> set[str]:
        """Returns these tasks, and all that their data reaches."""
        reached = set(tasks)
        for name, task in self.tasks.items():
            if not reached.isdisjoint(task.inputs):
                reached.add(name)
        return reached

    def upstream(self, tasks: Iterable[str]) -> set[str]:
        """Returns these tasks, and all whose data reaches them."""
        reaching = set(tasks)
        for name, task in reversed(self.tasks.items()):
            if name in reaching:
                reaching.update(task.inputs)
        return reaching

    def with_repeatable_input(self) -> set[str]:
        """Returns the tasks that a restart gives the very same bytes again."""
        found: set[str] = set()
        for name, task in self.tasks.items():
            for source in task.inputs if len(task.inputs) == 1 else ():
                producer = self.tasks[source]
                is_steady = producer.deterministic and not producer.needs
                if is_steady and (source in found or not producer.inputs):
                    found.add(name)
        return found

    def regions(self) -> list[tuple[str, ...]]:
        """Returns the groups of tasks that streams join. Each is saved, and goes back, as one."""
        consumers, unseen, regions = self.consumers(), dict.fromkeys(self.tasks), []
        while unseen:
            region = [unseen.popitem()[0]]
            for name in region:
                for neighbour in (*self.tasks[name].inputs, *consumers[name]):
                    if neighbour in unseen:
                        del unseen[neighbour]
                        region.append(neighbour)
            regions.append(tuple(region))
        return regions

    def in_regions_of(self, names: Iterable[str]) -> set[str]:
        given = set(names)
        return {name for each in self.regions() if not given.isdisjoint(each) for name in each}

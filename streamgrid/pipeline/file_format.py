"""The shape of a pipeline file."""

from collections.abc import Container
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from streamgrid.api.options import Names
from streamgrid.pipeline import requirements
from streamgrid.protocol.job_spec import (
    DEFAULT_BACKLOG,
    MAX_PARALLELISM,
    NAME,
    NAME_RULE,
    RecoverySpec,
)
from streamgrid.records.gaps import LiveCut
from streamgrid.units import Duration, Size

_RECOVERY = RecoverySpec()


def _check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot be a name; use {NAME_RULE}")
    return name


Name = Annotated[str, AfterValidator(_check_name)]
Requirement = Annotated[str, AfterValidator(requirements.check)]


class Section(BaseModel):
    """A mapping in one of our YAML files. A key that we do not know is a mistake."""

    model_config = ConfigDict(extra="forbid")


class PluginModel(Section):
    uses: str = Field(description="A built-in, or module:name for your own")
    options: dict[str, Any] = Field({}, alias="with", description="Its options")


class EdgeModel(Section):
    producer: str = Field(alias="from", description="The task that streams to this one")
    via: dict[str, str] | None = Field(
        None, description="Also use relays with these labels, whenever that is faster"
    )
    live: bool | None = Field(
        None, description="Whether the max_lag of that task may drop data on this stream"
    )
    _output: str | None = PrivateAttr(None)

    @property
    def output(self) -> str | None:
        """Which of the producer's outputs it takes, if it was written as `TASK.OUTPUT`."""
        return self._output

    @property
    def written(self) -> str:
        return self.producer if self._output is None else f"{self.producer}.{self._output}"

    def resolve(self, tasks: Container[str]) -> None:
        self.producer, self._output = split_input(self.written, tasks)


def split_input(written: str, tasks: Container[str]) -> tuple[str, str | None]:
    """The task that an input names, and its output. A task's own name may have dots too."""
    task, _, output = written.rpartition(".")
    return (task, output) if written not in tasks and task in tasks else (written, None)


def _expand(edge: object) -> object:
    """A task's name may look like a number."""
    return edge if isinstance(edge, dict) else {"from": str(edge) if type(edge) is int else edge}


Edge = Annotated[EdgeModel, BeforeValidator(_expand, json_schema_input_type=str | EdgeModel)]


class TaskModel(PluginModel):
    edges: list[Edge] = Field([], alias="inputs", description="The tasks that stream to this one")
    needs: dict[str, str] = Field(
        {}, description="Option to task: start once that task has finished, with its result"
    )
    worker: Name | None = Field(None, description="Run on this worker, and never move")
    labels: dict[str, str] = Field({}, description="Run only on workers with all of these labels")
    requires: list[Requirement] = Field([], description="Run only on workers with these packages")
    parallelism: int = Field(1, ge=1, le=MAX_PARALLELISM, description="How many instances to run")
    key: Names = Field([], description="Records with equal values of these go to one instance")
    on_error: Literal["fail", "skip"] = Field("fail", description="What a bad record does")
    rejects: str | None = Field(None, description="The file in which skipped records are kept")
    max_lag: Duration | None = Field(
        None, gt=0, description="Have a source drop what would reach a live sink later than this"
    )
    cut_at: LiveCut | None = Field(None, description="Where max_lag may cut a stream of bytes")
    max_backlog: Size = Field(
        DEFAULT_BACKLOG, ge=2**20, description="The most disk for a recording beside max_lag"
    )

    @property
    def inputs(self) -> list[str]:
        return [edge.producer for edge in self.edges]

    @property
    def outputs_taken(self) -> dict[str, tuple[str, ...]]:
        """For each input that has several outputs, those that this task takes."""
        taken: dict[str, tuple[str, ...]] = {}
        for edge in self.edges:
            if edge.output is not None:
                taken[edge.producer] = tuple(sorted([*taken.get(edge.producer, ()), edge.output]))
        return taken


class RecoveryModel(Section):
    checkpoint_every: Duration = Field(
        _RECOVERY.checkpoint_every, gt=0, description="The least time between checkpoints"
    )
    restarts: int = Field(
        _RECOVERY.restarts,
        ge=0,
        le=10**9,
        description="How many restarts in a row, without progress, before the job fails",
    )
    deadline: Duration = Field(
        _RECOVERY.deadline, description="How long to wait for a worker, or for room on a disk"
    )


class PipelineModel(Section):
    name: Name | None = Field(None, description="The file's name, unless given")
    scheduler: Annotated[
        PluginModel | None,
        BeforeValidator(
            lambda value: {"uses": value} if isinstance(value, str) else value,
            json_schema_input_type=str | PluginModel,
        ),
    ] = Field(None, description="Decides where tasks run and when they move")
    recovery: RecoveryModel = Field(
        default_factory=lambda: RecoveryModel.model_validate({}),
        description="Checkpoints and restarts",
    )
    max_rate: str | float | None = Field(
        None, description="The most to send from each worker, perhaps by the time of day"
    )
    max_time: Duration | None = Field(None, gt=0, description="End the job after this long")
    include: list[str] = Field(
        [], description="Files beside the pipeline to ship with it; globs and folders too"
    )
    requires: list[Requirement] = Field([], description="Packages that every task's worker needs")
    tasks: dict[Name, TaskModel]

    def model_post_init(self, _: Any, /) -> None:
        for task in self.tasks.values():
            for edge in task.edges:
                edge.resolve(self.tasks)

    @cached_property
    def consumers(self) -> dict[str, list[str]]:
        """For each task, the tasks that have it as an input."""
        found: dict[str, list[str]] = {name: [] for name in self.tasks}
        for name, task in self.tasks.items():
            for source in found.keys() & task.inputs:
                found[source].append(name)
        return found

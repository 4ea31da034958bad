"""Turns a pipeline into a job specification, or says all that is wrong with it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from graphlib import CycleError
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from streamgrid.api import TaskDefinition
from streamgrid.api.decorator import role_of
from streamgrid.api.options import Options
from streamgrid.api.plan_hints import FOLDER, INPUTS, ROLE, PlanHints
from streamgrid.errors import ConfigError, OptionError, suggest
from streamgrid.pipeline import admission, graph
from streamgrid.pipeline.bundle import Bundle, included
from streamgrid.pipeline.file_format import PipelineModel, PluginModel, TaskModel
from streamgrid.pipeline.job_limits import with_limits
from streamgrid.pipeline.path_options import Paths
from streamgrid.pipeline.plan import checksum_verify, conversations, live, named_outputs, rejects
from streamgrid.pipeline.plan.parallelism import expand
from streamgrid.pipeline.plan.stage_checks import Stage, check_stages
from streamgrid.pipeline.secrets import SECRET_NAME, Placeholder, as_written, fill_secrets
from streamgrid.pipeline.shipped_files import shipped_files
from streamgrid.pipeline.task_types import COMMAND
from streamgrid.pipeline.yaml.document import Document, DocumentError
from streamgrid.pipeline.yaml.parser import Place
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import (
    STDIO,
    JobSpec,
    RecoverySpec,
    SchedulerSpec,
    TaskSpec,
    as_name,
)
from streamgrid.protocol.rate_schedule import RateSchedule


@dataclass(frozen=True)
class Registry:
    """What `uses` can name. Both lookups raise ConfigError."""

    task: Callable[[str], TaskDefinition]
    scheduler_options: Callable[[str], Options]
    default_scheduler: str


@dataclass(frozen=True)
class Pipeline:
    spec: JobSpec
    bundle: Bundle | None
    folder: Path

    def limited(
        self, max_rate: RateSchedule | float | str | None, max_time: float | str | None
    ) -> "Pipeline":
        return Pipeline(with_limits(self.spec, max_rate, max_time), self.bundle, self.folder)


def load(
    source: Path | Mapping[str, Any],
    registry: Registry,
    *,
    local: bool,
    scheduler: str | None = None,
    variables: Mapping[str, str] | None = None,
    text: str | None = None,
) -> Pipeline:
    """`local` says that every worker is on this machine, and `scheduler` overrides the file's.

    A dict is taken as a file in the working directory, but that may hold anything, so of the
    modules there only those that the pipeline imports are shipped.
    """
    is_file = isinstance(source, Path)
    document = Document(source, variables, text)
    model = document.parse(PipelineModel)
    folder = document.path.absolute().parent
    if problem := admission.excess(model.tasks):
        document.refuse(("tasks",), problem)
    chosen = model.scheduler
    if chosen is None or scheduler not in (None, chosen.uses):
        chosen = PluginModel.model_validate({"uses": scheduler or registry.default_scheduler})
    references = [chosen.uses]
    for name, task in model.tasks.items():
        references += (own := _references(task, registry))
        if not is_file and any(each.startswith("__main__:") for each in own):
            problem = "is in the running program, which workers cannot import; move it to a module"
            document.refuse(("tasks", name), f'"{own[0]}" {problem}')
    modules = {each.partition(":")[0] for each in references if ":" in each}
    files = included(document, folder, model.include)
    files += shipped_files(document, folder, model, registry.task)
    bundle = Bundle.collect(folder, modules, files, only_imported=not is_file)
    checker = _Checker(document, model, registry, folder if local else None)
    with ExitStack() as stack:
        copy = stack.enter_context(bundle.importable()) if bundle else folder
        try:
            scheduler_spec, tasks = checker.scheduler(chosen), checker.tasks()
        except DocumentError as error:  # tracebacks should point at the user's files, not copies
            raise error.replacing(str(copy), str(folder)) from None
        except ConfigError as error:
            raise ConfigError(str(error).replace(str(copy), str(folder))) from None
    name = model.name or as_name(document.path.stem)
    recovery = RecoverySpec(**model.recovery.model_dump())
    spec = JobSpec(name, tasks, scheduler_spec, bundle.digest if bundle else None, recovery)
    try:
        spec = with_limits(spec, model.max_rate, model.max_time)
    except ConfigError as error:
        document.refuse(("max_rate",), f"max_rate: {error}")
    if problem := admission.flaw(spec):
        document.refuse(("tasks",), problem)
    return Pipeline(spec, bundle, folder)


def _references(task: TaskModel, registry: Registry) -> list[str]:
    """What the task names that may be in a user's module, which cannot be imported yet."""
    if ":" not in task.uses and "function" in task.options:
        with suppress(ConfigError):  # which is reported with the task's other problems
            if registry.task(task.uses).traits.imports_function:
                return [str(task.options["function"])]
    return [task.uses]


class _Checker:
    def __init__(
        self, document: Document, model: PipelineModel, registry: Registry, folder: Path | None
    ) -> None:
        self.document, self.model, self.registry = document, model, registry
        self.paths = Paths(folder, self._complain)

    def scheduler(self, chosen: PluginModel) -> SchedulerSpec:
        try:
            self._check_options(
                ("scheduler",), chosen, self.registry.scheduler_options(chosen.uses)
            )
        except ConfigError as error:
            if chosen is not self.model.scheduler:
                raise
            self.document.complain(("scheduler", "uses"), str(error))
        return SchedulerSpec(chosen.uses, value_codec.encode(chosen.options))

    def tasks(self) -> dict[str, TaskSpec]:
        stages = {name: self._stage(name, task) for name, task in self.model.tasks.items()}
        stages = rejects.with_writers(stages, self.model, self.paths, self._complain)
        self.paths.refuse_clashes()
        self.paths.refuse_endless_files(self.model)
        self._check_stdio()
        self.document.raise_problems()
        named_outputs.check(stages, self.model, self._complain)
        stages = conversations.in_pairs(stages, self._complain)
        self.document.raise_problems()
        stages = self._in_order(checksum_verify.with_comparisons(stages, self._complain))
        check_stages(stages, self._complain)
        self.document.raise_problems()
        is_local = self.paths.are_local
        stages = live.with_buffers(stages, self.model, self._complain, is_local=is_local)
        self.document.raise_problems()
        try:
            return expand(self._in_order(stages))
        except ValueError as error:
            self.document.refuse(("tasks",), str(error))

    def _in_order(self, stages: Mapping[str, Stage]) -> dict[str, Stage]:
        """Raises ConfigError for a cycle or a deadlock."""
        try:
            tasks = graph.in_order({name: stage.spec for name, stage in stages.items()})
        except CycleError as error:
            cycle = error.args[1]
            message = f"tasks form a cycle: {' -> '.join(cycle)}; remove one of these edges"
            self.document.refuse(("tasks", cycle[0]), message)
        finishing = graph.can_finish(tasks)
        for name, task in tasks.items():
            for option, source in task.needs.items():
                if source not in finishing and task.inputs:
                    problem = (
                        f'would wait for ever: "{source}" cannot finish while the stream to a task '
                        "that has not started is backed up; give the waiting task its own source"
                    )
                    self._complain(name, ("needs", option), problem)
        self.document.raise_problems()
        return {name: stages[name] for name in tasks}

    def _stage(self, name: str, task: TaskModel) -> Stage:
        self._check_edges(name, task)
        try:
            definition = self.registry.task(task.uses)
        except ConfigError as error:
            self.document.complain(("tasks", name, "uses"), f'task "{name}": {error}')
            return Stage(TaskSpec(task.uses, b""))
        self._check_role(name, task, definition)
        self._check_needs(name, task, definition.options)
        self._lift_settings(name, task, definition.options)
        secrets = self._hide_secrets(name, task, definition.options)
        given = self._check_options(("tasks", name), task, definition.options, task.needs)
        hints = self._hints(name, task, definition, given)
        for secret in hints.secrets:
            if not SECRET_NAME.fullmatch(secret):
                self._complain(name, ("with",), f"has {secret!r:.80} for the name of a secret")
        self.paths.resolve(name, task, definition)
        spec = TaskSpec(
            task.uses,
            value_codec.encode(as_written(task.options)),
            tuple(dict.fromkeys(task.inputs)),
            task.needs,
            task.worker,
            task.labels,
            definition.movable,
            definition.checkpoint and hints.checkpoint,
            resumable=hints.resumable,
            unsaveable_while=hints.unsaveable_while,
            replayable=hints.replayable or definition.replayable or definition.role == "transform",
            deterministic=hints.deterministic,
            event_time=definition.event_time,
            secrets=tuple(dict.fromkeys([*secrets, *hints.secrets])),
            requires=tuple(dict.fromkeys([*self.model.requires, *task.requires])),
        )
        key = tuple(task.key or hints.groups_by or ()) if task.parallelism > 1 else ()
        skips = task.on_error == "skip"
        if task.rejects and not (skips or hints.keeps_late):
            self._complain(name, ("rejects",), "would never write its rejects; add on_error: skip")
        vias = {edge.producer: edge.via for edge in task.edges if edge.via is not None}
        stage = Stage(spec, hints, task.parallelism, key, definition.traits, skips)
        return stage._replace(vias=vias, outputs_taken=task.outputs_taken)

    def _hide_secrets(self, name: str, task: TaskModel, options: Options) -> tuple[str, ...]:
        """Puts placeholders in the task's options, and returns the names of the secrets."""
        names: list[str] = []

        def placeholder(secret: object) -> str:
            if isinstance(secret, str) and SECRET_NAME.fullmatch(secret):
                names.append(secret)
            else:
                self._complain(name, ("with",), f"has {secret!r:.80} for the name of a secret")
            return Placeholder(secret)

        task.options = fill_secrets(task.options, options, placeholder)
        for option, value in task.options.items():
            if isinstance(value, Placeholder) and options.path_use(option):
                self._complain(name, ("with", option), "has a secret for a path; write it out")
        return tuple(dict.fromkeys(names))

    def _lift_settings(self, name: str, task: TaskModel, options: Options) -> None:
        own = set(options.defaults)
        if task.uses == COMMAND and (task.max_lag or "max_lag" in task.options):
            own.remove("cut_at")  # which is otherwise for its segments
        settings = (*rejects.SETTINGS, *live.SETTINGS)
        lifted = [key for key in settings if key in task.options.keys() - own]
        if given := {key: task.options.pop(key) for key in lifted}:
            place, validate = ("tasks", name, "with"), TaskModel.model_validate
            if parsed := self.document.check({"uses": "", **given}, place, validate, dict):
                for key in given:
                    setattr(task, key, getattr(parsed, key))

    def _hints(
        self, name: str, task: TaskModel, definition: TaskDefinition, given: dict[str, Any] | None
    ) -> PlanHints:
        """The hints are not known if an option that bears on them comes from another task."""
        options = definition.options
        if definition.hints_for is None:
            timed = definition.event_time
            return PlanHints(event_time=timed, begins_lineage=timed)
        if not all(map(options.path_use, task.needs)):
            if task.parallelism > 1:
                self._complain(name, ("needs",), "cannot have both needs and parallelism")
            return PlanHints()
        folder = self.document.path.absolute().parent
        role = role_of(has_inputs=bool(task.inputs), has_consumers=bool(self.model.consumers[name]))
        try:
            if task.needs:
                given = options.convert(task.options | dict.fromkeys(task.needs, ""))
            if given is not None:
                setting = {FOLDER: folder, ROLE: role, INPUTS: tuple(dict.fromkeys(task.inputs))}
                return definition.hints_for(options.defaults | given | setting)
        except OptionError as error:
            option, *inner = error.option.split(".", 1)
            is_index = isinstance(task.options.get(option), list) and "".join(inner).isdecimal()
            place = ("tasks", name, "with", option, *(map(int, inner) if is_index else inner))
            self.document.complain(place, f'task "{name}": {error}')
        except ValidationError:  # which has been reported
            pass
        return PlanHints()

    def _check_stdio(self) -> None:
        for uses in STDIO:
            names = [name for name, task in self.model.tasks.items() if task.uses == uses]
            lacking = f"uses {uses}, which a submitted job lacks; use `streamgrid run` or `pipe`"
            for name in () if self.paths.are_local else names:
                self._complain(name, ("uses",), lacking)
            for name in names[1:]:
                problem = f'shares {uses} with "{names[0]}"; keep one of them'
                self._complain(name, ("uses",), problem)

    def _check_edges(self, name: str, task: TaskModel) -> None:
        known, written = self.model.tasks, [edge.written for edge in task.edges]
        for index, source in enumerate(written):
            if task.edges[index].producer not in known:
                problem = f'has unknown input "{source}"; {suggest(source, known.keys() - {name})}'
                self._complain(name, ("inputs", index), problem)
            elif source in written[:index]:
                problem = f'has the input "{source}" twice; remove one'
                self._complain(name, ("inputs", index), problem)
        for option, source in task.needs.items():
            if source not in known:
                problem = f'needs unknown task "{source}"; {suggest(source, known.keys() - {name})}'
                self._complain(name, ("needs", option), problem)

    def _check_role(self, name: str, task: TaskModel, definition: TaskDefinition) -> None:
        if definition.role == "source" and task.inputs:
            self._complain(name, ("inputs",), f"is a source ({task.uses}); remove its inputs")
        if definition.role in ("transform", "sink") and not task.inputs:
            problem = f"has nothing to read ({task.uses}); add inputs: [TASK]"
            self._complain(name, ("inputs",), problem)
        if definition.role == "sink":
            for consumer in self.model.consumers[name]:
                problem = f'reads from "{name}", which sends nothing; take that task\'s input'
                self._complain(consumer, ("inputs",), problem)

    def _check_needs(self, name: str, task: TaskModel, options: Options) -> None:
        for option in task.needs:
            if not options.accepts(option):
                problem = f'has no option "{option}"; {suggest(option, options.defaults)}'
                self._complain(name, ("needs", option), problem)
            elif option in task.options:
                problem = f'gets "{option}" from both "with" and "needs"; remove one'
                self._complain(name, ("needs", option), problem)

    def _check_options(
        self, place: Place, plugin: PluginModel, options: Options, later: Collection[str] = ()
    ) -> dict[str, Any] | None:
        return self.document.check(
            plugin.options, (*place, "with"), options.convert, options.json_schema, later
        )

    def _complain(self, task: str, place: Place, problem: str, fix: Place | None = None) -> None:
        self.document.complain(("tasks", task, *place), f'task "{task}" {problem}', fix)

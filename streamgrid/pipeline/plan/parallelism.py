"""Turns stages into the instances that run, each wired for its place in the pipeline.

A task with parallelism may also get a cut and a join, or a combiner.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from streamgrid.api.plan_hints import DEALT_BY, PlanHints
from streamgrid.pipeline.graph import MAX_EDGES, MAX_TASKS
from streamgrid.pipeline.plan.stage_checks import Stage
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import NAME, OutputRoute, TaskSpec, Wiring

MAX_LINEAGES = 10_000
_MAX_FIELDS = 100
"""No more fields than this are worth decoding ahead."""


def _with_cuts_and_joins(stages: Mapping[str, Stage]) -> dict[str, Stage]:
    """Puts a cut before the instances of a task that works on segments, and a join after them.

    Producers come before their consumers. Raises ValueError.
    """
    stages = {
        name: stage.with_spec(movable=True) if stage.hints.segmenting else stage
        for name, stage in stages.items()
    }
    result: dict[str, Stage] = {}
    joins: dict[str, str] = {}
    for name, stage in stages.items():
        inputs = tuple(
            source if stages[source].rejects == name else joins.get(source, source)
            for source in stage.spec.inputs
        )
        segmenting = stage.hints.segmenting
        if segmenting is None or stage.parallelism == 1:
            result[name] = stage.with_spec(inputs=inputs)
            continue
        cut, join = f"{name}.cut", f"{name}.join"
        for taken in stages.keys() & {cut, join}:
            raise ValueError(f'"{taken}" is a part of "{name}"; rename that task')
        consumer = next(
            other_name
            for other_name, other in stages.items()
            if name in other.spec.inputs and other_name != stage.rejects
        )
        cutter = TaskSpec(segmenting.cutter, value_codec.encode(dict(segmenting.options)), inputs)
        joiner = TaskSpec(segmenting.joiner, value_codec.encode(dict(segmenting.joining)), (name,))
        # The worker of one input is not to be shown the others.
        neighbour = result[inputs[0]].spec if len(inputs) == 1 else stage.spec
        cutter = _beside(neighbour, cutter)
        result[cut] = Stage(cutter, serves=name, beside=stage.spec.inputs[0], deals=True)
        result[name] = stage.with_spec(inputs=(cut,))
        joiner = _beside(stages[consumer].spec, joiner)
        result[join] = Stage(joiner, PlanHints(begins_lineage=True), serves=name, beside=consumer)
        joins[name] = join
    return result


def _beside(neighbour: TaskSpec, task: TaskSpec) -> TaskSpec:
    """Gives `task` the constraints of its neighbour, so that their stream need cross no link."""
    return replace(
        task, worker=neighbour.worker, labels=neighbour.labels, movable=neighbour.movable
    )


def _with_combiners(stages: Mapping[str, Stage]) -> Iterator[tuple[str, Stage]]:
    """Adds a combiner where it can follow each instance of the inputs, without an exchange."""
    for name, stage in stages.items():
        counts = {stages[source].parallelism for source in stage.spec.inputs}
        partial, uses = f"{name}.partial", stage.hints.combiner
        is_free = partial not in stages and NAME.fullmatch(f"{partial}.{stage.parallelism}")
        if uses and is_free and stage.parallelism > 1 and counts == {stage.parallelism}:
            hints = PlanHints("records", "records", fields=stage.hints.fields)
            combiner = Stage(replace(stage.spec, uses=uses), hints, stage.parallelism, serves=name)
            yield partial, combiner
            stage = stage.with_spec(inputs=(partial,))
        yield name, stage


def expand(stages: Mapping[str, Stage]) -> dict[str, TaskSpec]:
    """In `stages` and in the result, producers come before their consumers. Raises ValueError."""
    return _Expansion(dict(_with_combiners(_with_cuts_and_joins(stages)))).tasks()


class _Expansion:
    def __init__(self, stages: Mapping[str, Stage]) -> None:
        self._stages = stages
        self._consumers: dict[str, list[str]] = {name: [] for name in stages}
        for name, stage in stages.items():
            for source in stage.spec.inputs:
                if stages[source].rejects != name:
                    self._consumers[source].append(name)
        self._wanted: dict[str, tuple[str, ...]] = {}
        self._as_json: dict[str, bool] = {}
        self._timed: set[str] = set()
        """The stages on whose lineages a watermark depends."""
        for name in reversed(list(stages)):
            self._look_downstream(name)
        self._lineages: dict[str, int] = {}

    def tasks(self) -> dict[str, TaskSpec]:
        self._check_size()
        tasks: dict[str, TaskSpec] = {}
        for name, stage in self._stages.items():
            dealt_by = DEALT_BY if stage.deals else None
            routes = tuple(
                OutputRoute(
                    self._instances(consumer),
                    self._stages[consumer].key,
                    dealt_by,
                    self._joins(consumer),
                )
                for consumer in self._consumers[name]
                if self._is_split(name, consumer)
            )
            for index, instance in enumerate(self._instances(name)):
                if instance != name and instance in self._stages:
                    raise ValueError(f'"{instance}" is an instance of "{name}"; rename that task')
                tasks[instance] = self._task(name, index, routes)
                lineages = sum(tasks[instance].wiring.lineages.values())
                if lineages > MAX_LINEAGES:
                    raise ValueError(
                        f'over {MAX_LINEAGES} paths lead from the sources to "{name}", and windows '
                        "must follow each; lower the parallelism before it"
                    )
                self._lineages[instance] = 1 if stage.hints.begins_lineage else lineages or 1
        return tasks

    def _task(self, name: str, index: int, routes: tuple[OutputRoute, ...]) -> TaskSpec:
        stage = self._stages[name]
        hints, inputs, shares = stage.hints, list[str](), dict[str, float]()
        groups, via = dict[str, str](), dict[str, dict[str, str]]()
        for source in stage.spec.inputs:
            inputs += (feeders := self._feeders(source, name, index))
            written = self._stages[source].serves or self._stages[source].stands_for or source
            groups |= {each: written for each in feeders if each != written}
            if (labels := self._via(source, name)) is not None:
                via |= dict.fromkeys(feeders, labels)
            if self._stages[source].rejects == name:
                shares |= dict.fromkeys(feeders, 0.0)
            elif (share := self._share(source, name)) < 1:
                shares |= dict.fromkeys(feeders, share)
        carries_lineages = name in self._timed and not hints.begins_lineage
        served = self._stages[group := stage.serves or name]
        wiring = Wiring(
            group=group if served.parallelism > 1 else None,
            index=index,
            parallelism=served.parallelism,
            key=served.key,
            routes=routes,
            rejects=stage.rejects,
            only_late=bool(stage.rejects) and not stage.skips,
            shares=shares,
            fields=self._wanted[name],
            as_json=self._as_json[name],
            lineages={
                each: self._lineages[each]
                for each in inputs
                if carries_lineages or hints.event_time
            },
            ticks=carries_lineages,
            groups=groups,
            outputs={
                each: taken
                for consumer in self._consumers[name]
                if (taken := self._taken(name, consumer))
                for each in self._fed(name, consumer, index)
            },
        )
        return replace(stage.spec, inputs=tuple(inputs), wiring=wiring, via=via)

    def _taken(self, source: str, consumer: str) -> tuple[str, ...]:
        """The source's outputs that go to the consumer, or to the stage that this serves."""
        return self._stages[self._stages[consumer].serves or consumer].outputs_taken.get(source, ())

    def _share(self, source: str, consumer: str) -> float:
        """For want of better knowledge, a task's outputs are taken to be equally busy."""
        share = 1 / self._stages[consumer].parallelism if self._is_split(source, consumer) else 1.0
        if outputs := self._stages[source].hints.outputs:
            share *= len(self._taken(source, consumer)) / len(outputs)
        return share

    def _via(self, source: str, consumer: str) -> dict[str, str] | None:
        """A cut or a join is beside a neighbour, so that edge's `via` is for its other side."""
        written = [self._stages[name].serves or name for name in (source, consumer)]
        places = [
            self._stages[name].beside or own
            for name, own in zip((source, consumer), written, strict=True)
        ]
        if places[0] == places[1]:
            return None
        start, end = places if written[0] == written[1] else written
        return self._stages[end].vias.get(start)

    def _look_downstream(self, name: str) -> None:
        wanted: list[str] = []
        as_json = bool(self._consumers[name])
        for consumer in self._consumers[name]:
            hints, key = self._stages[consumer].hints, self._stages[consumer].key
            wanted += (*key, *hints.fields, *(self._wanted[consumer] if hints.passes else ()))
            relays_json = hints.passes and not hints.takes and self._as_json[consumer]
            as_json &= not key and (hints.writes_json or relays_json)
            if hints.event_time or (consumer in self._timed and not hints.begins_lineage):
                self._timed.add(name)
        self._wanted[name] = tuple(dict.fromkeys(wanted))[:_MAX_FIELDS]
        self._as_json[name] = as_json

    def _joins(self, name: str) -> bool:
        """Whether the key joins inputs. If it only groups, records without it are a group too."""
        stage = self._stages[name]
        return bool(stage.key) and len(stage.spec.inputs) > 1 and stage.hints.groups_by is None

    def _instances(self, name: str) -> tuple[str, ...]:
        count = self._stages[name].parallelism
        return (name,) if count == 1 else tuple(f"{name}.{index}" for index in range(count))

    def _is_split(self, source: str, consumer: str) -> bool:
        """Without a key, two tasks with as many instances are joined one to one instead."""
        stage = self._stages[consumer]
        is_even = self._stages[source].parallelism == stage.parallelism
        return stage.parallelism > 1 and bool(stage.key or not is_even)

    def _is_paired(self, source: str, consumer: str) -> bool:
        return self._stages[consumer].parallelism > 1 and not self._is_split(source, consumer)

    def _feeders(self, source: str, consumer: str, index: int) -> Sequence[str]:
        is_paired = self._is_paired(source, consumer)
        return (f"{source}.{index}",) if is_paired else self._instances(source)

    def _fed(self, source: str, consumer: str, index: int) -> Sequence[str]:
        is_paired = self._is_paired(source, consumer)
        return (f"{consumer}.{index}",) if is_paired else self._instances(consumer)

    def _check_size(self) -> None:
        tasks = sum(stage.parallelism for stage in self._stages.values())
        edges = sum(
            stage.parallelism * len(self._feeders(source, name, 0))
            for name, stage in self._stages.items()
            for source in stage.spec.inputs
        )
        if tasks > MAX_TASKS or edges > MAX_EDGES:
            raise ValueError(
                f"its {tasks} instances and {edges} streams are over the limit of {MAX_TASKS} "
                f"and {MAX_EDGES}; lower the parallelism"
            )

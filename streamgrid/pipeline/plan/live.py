"""Puts a task between a source with `max_lag` and each of its consumers.

A *live* consumer gets `SOURCE.live`, which drops what would come too late. A *recording* gets
`SOURCE.backlog`, which keeps everything until the link has room for it.
"""

from collections.abc import Mapping

from streamgrid.api.plan_hints import DataKind, PlanHints
from streamgrid.pipeline.file_format import PipelineModel, TaskModel
from streamgrid.pipeline.plan.stage_checks import Complain, Stage
from streamgrid.pipeline.task_types import BACKLOG, LIVE, STORING
from streamgrid.protocol import value_codec
from streamgrid.protocol.job_spec import DEFAULT_BACKLOG, TaskSpec
from streamgrid.records.gaps import LiveCut

SETTINGS = ("max_lag", "cut_at", "max_backlog")
"""A source's own keys, which may also be written among its options."""


def live_task(
    source: str,
    worker: str | None,
    max_lag: float,
    cut_at: LiveCut | None,
    max_backlog: int = DEFAULT_BACKLOG,
) -> TaskSpec:
    options = {"max_lag": max_lag, "cut_at": cut_at or "lines", "max_backlog": max_backlog}
    return _beside(source, worker, LIVE, options)


def with_buffers(
    stages: Mapping[str, Stage], model: PipelineModel, complain: Complain, *, is_local: bool
) -> dict[str, Stage]:
    result = dict(stages)
    is_one_worker = is_local and not any(
        each.worker or each.labels for each in model.tasks.values()
    )
    for name, task in model.tasks.items():
        _check_keys(name, task, model, complain)
        if task.max_lag is None:
            continue
        if problem := _misfit(name, stages, model, is_one_worker=is_one_worker):
            complain(name, ("max_lag",), problem)
            continue
        result[name] = result[name].with_spec(max_lag=task.max_lag, movable=False)
        kinds = _liveness(name, stages, model, complain)
        for consumer, is_live in kinds.items():
            own = f"{name}.{'live' if is_live else 'backlog'}"
            own += f".{consumer}" if [*kinds.values()].count(is_live) > 1 else ""
            if own in stages:
                complain(own, (), f'has the name of a part of "{name}"; rename it')
            result[own] = _buffer(name, task, stages[name].hints.gives, is_live=is_live)
            result[consumer] = _fed_by(result[consumer], name, own)
    return result


def _beside(source: str, worker: str | None, uses: str, options: Mapping[str, object]) -> TaskSpec:
    return TaskSpec(
        uses,
        value_codec.encode(options),
        (source,),
        worker=worker,
        movable=False,
        replayable=True,
        deterministic=True,
    )


def _buffer(name: str, source: TaskModel, gives: DataKind | None, *, is_live: bool) -> Stage:
    assert source.max_lag
    if is_live:
        spec = live_task(name, source.worker, source.max_lag, source.cut_at, source.max_backlog)
    else:
        spec = _beside(name, source.worker, BACKLOG, {"max_backlog": source.max_backlog})
    return Stage(spec, PlanHints(gives=gives, begins_lineage=True), stands_for=name)


def _fed_by(consumer: Stage, source: str, buffer: str) -> Stage:
    inputs = tuple(buffer if each == source else each for each in consumer.spec.inputs)
    vias = {buffer if each == source else each: via for each, via in consumer.vias.items()}
    return consumer.with_spec(inputs=inputs)._replace(vias=vias)


def _check_keys(name: str, task: TaskModel, model: PipelineModel, complain: Complain) -> None:
    for key in task.model_fields_set.intersection(SETTINGS) if task.max_lag is None else ():
        complain(name, (key,), f"has {key}, which goes with max_lag; set that, or remove it")
    for index, edge in enumerate(task.edges):
        if edge.live is not None and model.tasks[edge.producer].max_lag is None:
            problem = f'says whether it is live, but "{edge.producer}" has no max_lag'
            complain(name, ("inputs", index), problem)


def _misfit(
    name: str, stages: Mapping[str, Stage], model: PipelineModel, *, is_one_worker: bool
) -> str | None:
    task = model.tasks[name]
    if task.inputs or not model.consumers[name]:
        return "has max_lag, which is for a source; move it to the task where the stream begins"
    if not (stage := stages.get(name)) or stage.traits.speaks_to:
        return "cannot drop any part of a folder; remove max_lag"
    if task.parallelism > 1:
        return "has max_lag, and so one instance; remove parallelism"
    if not (task.worker or is_one_worker):
        return "has max_lag, so it keeps a queue on its worker's disk; give it worker: NAME"
    if stage.hints.gives == "records" and task.cut_at:
        return "sends records, which are dropped whole; remove cut_at"
    windowed = [each for each in _reached(name, model) if stages[each].hints.event_time]
    if windowed and stage.hints.gives != "bytes":
        return (
            f'has max_lag, behind which the windows of "{windowed[0]}" could not follow its time; '
            "give them a source of their own"
        )
    return None


def _liveness(
    name: str, stages: Mapping[str, Stage], model: PipelineModel, complain: Complain
) -> dict[str, bool]:
    """By default a consumer is a recording if it leads to storage, and another is live."""
    said: dict[str, bool] = {}
    stores: dict[str, bool] = {}
    for consumer in model.consumers[name]:
        index = model.tasks[consumer].inputs.index(name)
        if (live := model.tasks[consumer].edges[index].live) is not None:
            said[consumer] = live
            continue
        sinks = [each for each in _reached(consumer, model) if not model.consumers[each]]
        storing = [each for each in sinks if stages[each].spec.uses in STORING]
        stores[consumer] = bool(storing)
        if 0 < len(storing) < len(sinks):
            problem = (
                f'feeds both a live sink and the recording "{storing[0]}", which would lack what '
                f'max_lag drops; give the recording its own stream from "{name}", or write '
                f"{{from: {name}, live: true}}"
            )
            complain(consumer, ("inputs", index), problem)
    has_live = any(said.values()) or not all(stores.values())
    guessed = {consumer: not (is_storing and has_live) for consumer, is_storing in stores.items()}
    return said | guessed


def _reached(name: str, model: PipelineModel) -> list[str]:
    reached = [name]
    for each in reached:
        reached += (consumer for consumer in model.consumers[each] if consumer not in reached)
    return reached

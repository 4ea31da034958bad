"""Checks the inputs that name one of a task's outputs, as `split.errors` does."""

from collections.abc import Mapping

from streamgrid.api.plan_hints import UNMATCHED
from streamgrid.errors import listing, suggest
from streamgrid.pipeline.file_format import PipelineModel, TaskModel
from streamgrid.pipeline.plan.stage_checks import Complain, Stage


def check(stages: Mapping[str, Stage], model: PipelineModel, complain: Complain) -> None:
    """Every output must be read, so that no record is lost by an oversight."""
    for name, task in model.tasks.items():
        _check_inputs(name, task, stages, complain)
    read = {edge.written for task in model.tasks.values() for edge in task.edges}
    for name, stage in stages.items():
        for index, output in enumerate(stage.hints.outputs):
            if (written := f"{name}.{output}") in stages:
                complain(written, (), f'has the name of an output of "{name}"; rename it')
            elif written not in read:
                problem = f'has an output that no task reads; put "{written}" among some inputs'
                if output == UNMATCHED:
                    complain(name, ("with", "unmatched"), f"{problem}, or set unmatched: drop")
                else:
                    complain(name, ("with", "routes", index), f"{problem}, or remove that route")


def _check_inputs(
    name: str, task: TaskModel, stages: Mapping[str, Stage], complain: Complain
) -> None:
    vias: dict[str, dict[str, str] | None] = {}
    for index, edge in enumerate(task.edges):
        source, outputs = edge.producer, stages[edge.producer].hints.outputs
        known = [f"{source}.{output}" for output in outputs] or [source]
        if outputs and edge.output is None:
            problem = f'reads "{source}", which has several outputs; name any of {listing(known)}'
        elif edge.written not in known:
            problem = f'has unknown input "{edge.written}"; {suggest(edge.written, known)}'
        elif vias.setdefault(source, edge.via) != edge.via:
            problem = f'gets the outputs of "{source}" in one stream; give them the same via'
        else:
            continue
        complain(name, ("inputs", index), problem)

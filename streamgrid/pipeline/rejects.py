"""Where a task's skipped records go: to a `file.write` that the loader adds for it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from streamgrid.pipeline.model import TaskModel

SETTINGS = ("on_error", "rejects")
"""A task's own keys, which may also be written among its options."""


class Keeper(NamedTuple):
    worker: str | None
    labels: dict[str, str]
    options: dict[str, Any]


def keeper_for(name: str, tasks: Mapping[str, TaskModel]) -> Keeper:
    """Unless the task names a file, it is beside the nearest output that the task feeds."""
    task, output = tasks[name], _nearest_output(name, tasks)
    home = output if output and not (task.rejects and task.worker) else task
    beside = f"{output.options['path']}." if output else ""
    appends = output and output.options.get("if_exists") == "append"
    options = {
        "path": task.rejects or f"{beside}{name}.rejects",
        "format": "jsonl",
        "if_exists": "append" if appends else "replace",
    }
    return Keeper(home.worker, home.labels, options)


def _nearest_output(name: str, tasks: Mapping[str, TaskModel]) -> TaskModel | None:
    consumers: dict[str, list[str]] = {}
    for consumer, task in tasks.items():
        for source in task.inputs:
            consumers.setdefault(source, []).append(consumer)
    queue, seen = [name], {name}
    for each in queue:
        if tasks[each].uses == "file.write" and isinstance(tasks[each].options.get("path"), str):
            return tasks[each]
        queue += (new := [consumer for consumer in consumers.get(each, ()) if consumer not in seen])
        seen.update(new)
    return None

"""Which workers `run` and `simulate` make up for a pipeline."""

import re
from collections.abc import Mapping
from itertools import count

from streamgrid.protocol.job_spec import JobSpec

Labels = dict[str, str]

_PER_LABEL_SET = 2
"""Two, so that a labelled task has somewhere to move to."""


def plan_workers(spec: JobSpec, given: Mapping[str, Labels]) -> dict[str, Labels]:
    """The `given` workers, those that tasks are pinned to, and more for labels that none has."""
    workers = {name: dict(labels) for name, labels in given.items()}
    for task in spec.tasks.values():
        if task.worker:
            workers[task.worker] = task.labels | workers.get(task.worker, {})
    free = [task.labels for task in spec.tasks.values() if task.labels and not task.worker]
    free += [labels for task in spec.tasks.values() for labels in task.via.values() if labels]
    for labels in sorted(free, key=len, reverse=True):
        if not any(labels.items() <= has.items() for has in workers.values()):
            stem = re.sub(r"[^A-Za-z0-9]+", "-", "-".join(labels.values())).strip("-")[:40]
            names = (f"{stem or 'worker'}-{number}" for number in count(1))
            for _ in range(_PER_LABEL_SET):
                workers[next(name for name in names if name not in workers)] = dict(labels)
    return workers or {"local": {}}

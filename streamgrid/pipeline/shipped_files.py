"""The files that tasks name in their options, and that go with the job without an `include`."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from streamgrid.api import TaskDefinition
from streamgrid.errors import ConfigError
from streamgrid.pipeline.file_format import PipelineModel
from streamgrid.pipeline.yaml.document import Document


def shipped_files(
    document: Document, folder: Path, model: PipelineModel, find: Callable[[str], TaskDefinition]
) -> list[Path]:
    """Also makes each such option the file's name within the bundle. Raises ConfigError."""
    files = []
    for name, task in model.tasks.items():
        option = None
        with suppress(ConfigError):  # which is reported with the task's other problems
            option = None if ":" in task.uses else find(task.uses).traits.ships
        if not (option and isinstance(given := task.options.get(option), str)):
            continue
        path = Path(os.path.normpath(folder / os.path.expanduser(given)))
        if not path.is_relative_to(inside := os.path.normpath(folder)):
            problem = "is not inside the pipeline's folder; copy or link it there"
        elif not os.path.isfile(path):
            problem = f"is not a file in {folder}; it is read here, and shipped with the job"
        else:
            task.options[option] = path.relative_to(inside).as_posix()
            files.append(folder / task.options[option])
            continue
        document.complain(("tasks", name, "with", option), f'task "{name}": "{given}" {problem}')
    document.raise_problems()
    return files

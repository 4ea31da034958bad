"""The rules for options that name files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from streamgrid.api import TaskDefinition
from streamgrid.api.options import PathUse
from streamgrid.files import posix_fnmatch, sqlite_url
from streamgrid.files.name_template import NameTemplate, literal
from streamgrid.files.rotated_names import origins
from streamgrid.pipeline.file_format import PipelineModel, TaskModel
from streamgrid.pipeline.plan.stage_checks import Complain
from streamgrid.pipeline.task_types import SQL_WRITE

_MAX_PATH = 4096

_FLAG = TypeAdapter(bool)


@dataclass(frozen=True)
class _NamedFile:
    task: str
    option: str
    use: PathUse
    worker: str | None
    path: str
    rolls: bool = False
    follows: bool = False
    is_database: bool = False
    """Several tasks may write to one."""


class Paths:
    """Makes a pipeline's paths absolute, and refuses two tasks that would spoil one file.

    `folder` is where relative paths start when all workers are on this machine, and otherwise None.
    """

    def __init__(self, folder: Path | None, complain: Complain) -> None:
        self.are_local = folder is not None
        self.followers: list[str] = []
        """The tasks that follow files as they grow, and so never end."""
        self._folder, self._complain = folder, complain
        self._files: list[_NamedFile] = []
        self._single_writers: set[str] = set()
        """The tasks that write one file, which appears only once their input has ended."""

    def resolve(self, name: str, task: TaskModel, definition: TaskDefinition) -> None:
        options, traits = definition.options, definition.traits
        rolls = traits.writes_files and bool(task.options.get("roll"))
        if traits.writes_files and not rolls:
            self._single_writers.add(name)
        if follows := traits.reads_files and _is_true(task.options.get("follow")):
            self.followers.append(name)
        for option in options.defaults:
            if (use := options.path_use(option)) is None:
                continue
            self._require_worker(name, task)
            if isinstance(path := task.options.get(option), str):
                file = _NamedFile(name, option, use, task.worker, path, rolls, follows)
                task.options[option] = self._admit(file)
        if task.uses == SQL_WRITE and (path := sqlite_url.path_in(task.options.get("url"))):
            self._require_worker(name, task)
            file = _NamedFile(name, "url", PathUse.WRITE, task.worker, path, is_database=True)
            task.options["url"] = sqlite_url.PREFIX + self._admit(file)
        if task.parallelism > 1 and (traits.writes_files or follows):
            cause = "follows files from name to name" if follows else "writes one file"
            problem = f"{cause}, so it has one instance; remove parallelism"
            self._complain(name, ("parallelism",), problem)

    def resolve_rejects(self, name: str, worker: str | None, path: str) -> str:
        file = _NamedFile(name, "rejects", PathUse.WRITE, worker, path, path.endswith(".{seq}"))
        if not self.are_local and not (worker and os.path.isabs(path)):
            self._refuse(
                file, "has nowhere to keep its bad records; give it rejects: /PATH and a worker"
            )
            return path
        return self._admit(file)

    def _require_worker(self, name: str, task: TaskModel) -> None:
        if not self.are_local and task.worker is None:
            self._complain(name, ("worker",), "uses a file, so on a cluster it needs worker: NAME")

    def _admit(self, file: _NamedFile) -> str:
        if not _is_path(path := file.path):
            self._refuse(file, f"has {path!r:.80} for a path; name a file")
        elif self._folder is not None:
            folder = literal(str(self._folder)) if file.rolls else self._folder
            path = os.path.join(folder, os.path.expanduser(path))
            self._files.append(_as_on_disk(replace(file, worker=None, path=path)))
        elif os.path.isabs(path):
            self._files.append(_as_on_disk(file))
        else:
            self._refuse(file, f'has the relative path "{path}"; on a cluster, start it with /')
        return path

    def refuse_clashes(self) -> None:
        seen: dict[object, _NamedFile] = {}
        for file in sorted(self._files, key=lambda file: file.use is PathUse.WRITE):
            for identity in self._identities(file):
                other = seen.setdefault(identity, file)
                if file.is_database and other.is_database:
                    continue
                if other is not file and file.use is PathUse.WRITE and not file.rolls:
                    role = "input" if other.use is PathUse.READ else "output"
                    self._refuse(
                        file,
                        f"would write {file.path}, which is also the {role} of "
                        f'task "{other.task}"; choose another path',
                    )
        self._refuse_feedback()

    def refuse_endless_files(self, model: PipelineModel) -> None:
        sources = {name: name for name in self.followers}
        for name in (reached := list(sources)):
            fed = [consumer for consumer in model.consumers[name] if consumer not in sources]
            sources |= dict.fromkeys(fed, sources[name])
            reached += fed
            if name in self._single_writers:
                problem = f'would never finish its file, since "{sources[name]}" follows a log'
                way_out = "add roll: {period: 1h}, and {seq} in its path"
                self._complain(name, (), f"{problem}; {way_out}")

    def _refuse_feedback(self) -> None:
        """Refuses an output that a glob would take in on the next run."""
        outputs = [file for file in self._files if file.use is PathUse.WRITE]
        for glob in self._files:
            is_glob = glob.use is PathUse.READ and not {*"*?["}.isdisjoint(glob.path)
            for file in (file for file in outputs if file.worker == glob.worker):
                folder, name = os.path.split(file.path)
                earlier = (os.path.join(folder, each) for each in origins(name))
                if is_glob and _matches(file.path, glob.path):
                    self._refuse(
                        file,
                        f'would write {file.path}, which matches the glob of task "{glob.task}"'
                        "; write it elsewhere, or narrow the glob",
                    )
                elif glob.follows and any(_matches(each, glob.path) for each in earlier):
                    self._refuse(
                        file,
                        f'would write {file.path}, which task "{glob.task}" would take for a '
                        "rotated log; write it elsewhere",
                    )

    def _identities(self, file: _NamedFile) -> Iterator[object]:
        if not self.are_local:
            yield file.worker, os.path.normpath(file.path)
            return
        yield os.path.realpath(file.path)
        if os.path.exists(file.path):
            status = os.stat(file.path)
            yield status.st_dev, status.st_ino

    def _refuse(self, file: _NamedFile, problem: str) -> None:
        self._complain(file.task, ("with", file.option), problem)


def _is_true(option: object) -> bool:
    """An option is text when it comes from a variable."""
    with suppress(ValueError):  # the task's own check says what is wrong with it
        return _FLAG.validate_python(option)
    return False


def _as_on_disk(file: _NamedFile) -> _NamedFile:
    with suppress(ValueError):  # the task's own check says what is wrong with its template
        return replace(file, path=NameTemplate(file.path).sample) if file.rolls else file
    return file


def _is_path(text: str) -> bool:
    try:
        return 0 < len(os.fsencode(text)) <= _MAX_PATH and "\0" not in text
    except UnicodeEncodeError:
        return False


def _matches(path: str, pattern: str) -> bool:
    path, pattern = os.path.normpath(path), os.path.normpath(pattern)
    depth_fits = "**" in pattern or path.count("/") == pattern.count("/")
    return depth_fits and posix_fnmatch.matches(path, pattern.replace("**/", "*"))

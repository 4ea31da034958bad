"""The rules for options that name files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from streamgrid.api.options import Options, PathUse
from streamgrid.pipeline.document import Document
from streamgrid.pipeline.model import TaskModel

_MAX_PATH = 4096


@dataclass(frozen=True)
class _File:
    task: str
    option: str
    use: PathUse
    worker: str | None
    path: str


class Paths:
    """Makes a pipeline's paths absolute, and refuses two tasks that would spoil one file.

    `folder` is where relative paths start when all workers are on this machine, and otherwise None.
    """

    def __init__(self, document: Document, folder: Path | None) -> None:
        self._document = document
        self._folder = folder
        self._files: list[_File] = []

    def resolve(self, name: str, task: TaskModel, options: Options) -> None:
        for option in options.defaults:
            if (use := options.path_use(option)) is None:
                continue
            if self._folder is None and task.worker is None:
                self._document.complain(
                    ("tasks", name),
                    f'task "{name}" uses a file, so on a cluster it needs worker: NAME',
                )
            if task.parallelism > 1 and use is PathUse.WRITE and task.uses == "file.write":
                self._document.complain(
                    ("tasks", name, "parallelism"),
                    f'task "{name}" writes one file, so it has one instance; remove parallelism',
                )
            if isinstance(path := task.options.get(option), str):
                task.options[option] = self._admit(_File(name, option, use, task.worker, path))

    def resolve_rejects(self, name: str, worker: str | None, path: str) -> str:
        file = _File(name, "rejects", PathUse.WRITE, worker, path)
        if self._folder is None and not (worker and os.path.isabs(path)):
            self._complain(
                file, "has nowhere to keep its bad records; give it rejects: /PATH and a worker"
            )
            return path
        return self._admit(file)

    def _admit(self, file: _File) -> str:
        if not _is_path(path := file.path):
            self._complain(file, f"has {path!r:.80} for a path; name a file")
        elif self._folder is not None:
            path = os.path.join(self._folder, os.path.expanduser(path))
            self._files.append(replace(file, worker=None, path=path))
        elif os.path.isabs(path):
            self._files.append(file)
        else:
            self._complain(file, f'has the relative path "{path}"; on a cluster, start it with /')
        return path

    def refuse_clashes(self) -> None:
        seen: dict[object, _File] = {}
        for file in sorted(self._files, key=lambda file: file.use is PathUse.WRITE):
            for identity in self._identities(file):
                other = seen.setdefault(identity, file)
                if other is not file and file.use is PathUse.WRITE:
                    role = "input" if other.use is PathUse.READ else "output"
                    self._complain(
                        file,
                        f"would write {file.path}, which is also the {role} of "
                        f'task "{other.task}"; choose another path',
                    )
        self._refuse_feedback()

    def _refuse_feedback(self) -> None:
        """A glob would take in the output of an earlier run."""
        outputs = [file for file in self._files if file.use is PathUse.WRITE]
        for glob in self._files:
            if glob.use is PathUse.READ and not {*"*?["}.isdisjoint(glob.path):
                for file in outputs:
                    if file.worker == glob.worker and _matches(file.path, glob.path):
                        self._complain(
                            file,
                            f'would write {file.path}, which matches the glob of task "{glob.task}"'
                            "; write it elsewhere, or narrow the glob",
                        )

    def _identities(self, file: _File) -> Iterator[object]:
        if self._folder is None:
            yield file.worker, os.path.normpath(file.path)
            return
        yield os.path.realpath(file.path)
        if os.path.exists(file.path):
            status = os.stat(file.path)
            yield status.st_dev, status.st_ino

    def _complain(self, file: _File, message: str) -> None:
        place = ("tasks", file.task, "with", file.option)
        self._document.complain(place, f'task "{file.task}" {message}')


def _is_path(text: str) -> bool:
    try:
        return 0 < len(os.fsencode(text)) <= _MAX_PATH and "\0" not in text
    except UnicodeEncodeError:
        return False


def _matches(path: str, pattern: str) -> bool:
    path, pattern = os.path.normpath(path), os.path.normpath(pattern)
    depth_fits = "**" in pattern or path.count("/") == pattern.count("/")
    return depth_fits and fnmatchcase(path, pattern.replace("**/", "*"))

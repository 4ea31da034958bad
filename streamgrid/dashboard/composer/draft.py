"""The pipeline being composed. Its text is the truth, and every edit is a change to that."""

import os
import re
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from streamgrid.api.plan_hints import UNMATCHED
from streamgrid.dashboard.components.graph import Edge
from streamgrid.dashboard.composer import yaml_values
from streamgrid.dashboard.composer.yaml_edit import Baseline
from streamgrid.dashboard.composer.yaml_values import ABSENT, fingerprint, parse
from streamgrid.errors import ConfigError, cause_of
from streamgrid.files.permissions import OPEN, Permissions
from streamgrid.files.staging import replacing
from streamgrid.pipeline.file_format import split_input
from streamgrid.pipeline.yaml.document import MAX_SIZE, read_text
from streamgrid.pipeline.yaml.parser import Place, YamlError
from streamgrid.pipeline.yaml.variables import names_in
from streamgrid.protocol.job_spec import NAME, NAME_RULE

_UNDOS = 200
_VERIFY = "with", "verify"
_LINE_END = re.compile(r"\r\n?|\n")


class RejectedInput(NamedTuple):
    """What was typed in a field, and could not go into the text."""

    label: str
    text: str
    why: str
    instead_of: str
    """The fingerprint of the value that it was to replace."""


class Draft:
    def __init__(self) -> None:
        self.path = Path("pipeline.yaml").absolute()
        self.text = ""
        self.data: dict[str, Any] = {}
        """The values of the last text that could be parsed."""
        self.variables: dict[str, str] = {}
        self.rejected: dict[Place, RejectedInput] = {}
        self.openings = 0
        """How often the whole text has given way to another file's."""
        self._stored: str | None = None
        """What the file held when it was last opened or saved."""
        self._newline = "\n"
        self._earlier: deque[str] = deque(maxlen=_UNDOS)
        self._baseline = Baseline("")

    # The text and its file.

    @property
    def is_saved(self) -> bool:
        return self.text == _LINE_END.sub("\n", self._stored or "") and not self.rejected

    def set_text(self, text: str) -> None:
        if text != self.text:
            self._baseline = Baseline(text)
            self._advance(text)

    def undo(self) -> None:
        if self.rejected:
            self.rejected.popitem()
        elif self._earlier:
            self._take(self._earlier.pop())
            self._baseline = Baseline(self.text)

    def new(self) -> None:
        """Starts an empty draft, under a name that is free in the same folder."""
        paths = (self.path.with_name(f"{name}.yaml") for name in _numbered("pipeline"))
        self.variables = {}
        self._begin(next(path for path in paths if not os.path.lexists(path)), None)

    def open(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a file")
        self._begin(path.absolute(), read_text(path, MAX_SIZE))

    def would_overwrite(self, path: Path) -> bool:
        """Whether saving there would lose something that this draft did not come from."""
        with suppress(ConfigError):
            is_ours = path.absolute() == self.path and path.is_file()
            if is_ours and read_text(path, MAX_SIZE) == self._stored:
                return False
        return os.path.exists(path)

    def save(self, path: Path) -> None:
        stored = self.text.replace("\n", self._newline)
        _write_file(path, stored, None if self._stored is None else self.path)
        self._stored, self.path = stored, path.absolute()

    # What it says, as far as that makes sense.

    @property
    def tasks(self) -> dict[str, dict[str, Any]]:
        return _tasks(self.data)

    @property
    def edges(self) -> list[Edge]:
        tasks = self.tasks
        streams = (Edge(_producer(i, tasks), name) for name in tasks for i in _inputs(tasks[name]))
        needs = (Edge(str(p), name, o) for name in tasks for o, p in _needs(tasks[name]).items())
        return [edge for edge in dict.fromkeys([*streams, *needs]) if edge.producer in tasks]

    def get(self, place: Place) -> Any:
        return yaml_values.get(_expanded(self.data), place)

    def edge_setting(self, edge: Edge, key: str) -> Any:
        given = (each for each in self._inputs_on(edge) if isinstance(each, dict))
        return next(given, {}).get(key, ABSENT)

    def outputs_of(self, name: str) -> list[str]:
        """The task's outputs, if it has several."""
        task = self.tasks.get(name, {})
        routes = yaml_values.get(task, ("with", "routes"))
        if task.get("uses") != "route":
            return []
        names = (
            [yaml_values.get(each, ("name",)) for each in routes] if type(routes) is list else []
        )
        sends = yaml_values.get(task, ("with", "unmatched")) in (ABSENT, "send")
        return [str(each) for each in names if each is not ABSENT] + [UNMATCHED] * sends

    def outputs_on(self, edge: Edge) -> list[str]:
        """The producer's outputs that the edge carries, if it names any."""
        outputs = (split_input(_written(each), self.tasks)[1] for each in self._inputs_on(edge))
        return [output for output in outputs if output is not None]

    def _inputs_on(self, edge: Edge) -> list[Any]:
        tasks = self.tasks
        inputs = _inputs(tasks.get(edge.consumer, {}))
        return [each for each in inputs if _producer(each, tasks) == edge.producer]

    # Edits.

    def put(self, place: Place, value: Any) -> None:
        """Sets what is typed in a field. ABSENT removes it, with any mapping left empty."""
        with self._editing(place) as data:
            if place[0] == "scheduler":
                data |= _expanded(data)
            if place == ("scheduler", "uses"):
                yaml_values.put(data, ("scheduler", "with"), ABSENT)  # the old scheduler's options
            yaml_values.put(data, place, value)
            scheduler = data.get("scheduler")
            is_bare = isinstance(scheduler, dict) and scheduler.keys() == {"uses"}
            if is_bare and not isinstance(self.data.get("scheduler"), dict):
                data["scheduler"] = data["scheduler"]["uses"]

    def reject(self, place: Place, label: str, text: str, why: str) -> None:
        """Keeps the text until it is mended, or the value is changed in another way."""
        if (value := self._fingerprint(place)) is not None:
            self.rejected[place] = RejectedInput(label, text, why, value)

    def add_task(self, uses: str) -> str:
        stem = re.split("[.:]", uses)[-1][:50]
        stem = stem if NAME.fullmatch(stem) else "task"
        name = next(name for name in _numbered(stem) if name not in self.tasks)
        with self._editing() as data:
            yaml_values.put(data, ("tasks", name), {"uses": uses})
        return name

    def remove_task(self, name: str) -> None:
        with self._editing() as data:
            for edge in self.edges:
                if edge.producer == name:
                    _disconnect(data, edge)
            data["tasks"].pop(name, None)

    def rename_task(self, old: str, new: str) -> None:
        if not NAME.fullmatch(new):
            raise ConfigError(f"use {NAME_RULE}")
        if old not in self.tasks:
            raise ConfigError(f'there is no longer a task "{old}"')
        if self.get(("tasks", new)) is not ABSENT:
            raise ConfigError(f'there is already a task "{new}"')
        tasks = self.tasks
        with self._editing(renaming=(("tasks", old), new)) as data:
            for task in _tasks(data).values():
                for index, each in enumerate(inputs := _inputs(task)):
                    if _producer(each, tasks) == old:
                        inputs[index] = _rewritten(each, new + _written(each).removeprefix(old))
                needs = _needs(task)
                needs |= {option: new for option in needs if str(needs[option]) == old}
                if task.get("uses") == "checksum" and yaml_values.get(task, _VERIFY) == old:
                    yaml_values.put(task, _VERIFY, new)

    def rename_key(self, place: Place, name: str) -> None:
        with self._editing(renaming=(place, name)):
            pass

    def connect(self, edge: Edge, output: str | None = None) -> None:
        if edge.producer == edge.consumer:
            raise ConfigError("a task cannot feed itself")
        if output is not None:
            self.set_outputs(edge, [*self.outputs_on(edge), output])
            return
        with self._editing() as data:
            place = "tasks", edge.consumer
            if edge.option is not None:
                yaml_values.put(data, (*place, "with", edge.option), ABSENT)
                yaml_values.put(data, (*place, "needs", edge.option), edge.producer)
            elif edge not in self.edges:
                yaml_values.put(
                    data, (*place, "inputs"), [*_inputs(self.tasks[edge.consumer]), edge.producer]
                )

    def disconnect(self, edge: Edge) -> None:
        with self._editing() as data:
            _disconnect(data, edge)

    def set_on_edge(self, edge: Edge, key: str, value: Any) -> None:
        def altered(given: Any) -> Any:
            keys = (given if isinstance(given, dict) else {"from": given}) | {key: value}
            kept = {name: each for name, each in keys.items() if each is not ABSENT}
            return kept if len(kept) > 1 else _written(given)

        inputs, own = _inputs(self.tasks[edge.consumer]), self._inputs_on(edge)
        changed = [altered(each) if each in own else each for each in inputs]
        self.put(("tasks", edge.consumer, "inputs"), changed)

    def set_outputs(self, edge: Edge, outputs: Any) -> None:
        """The outputs share the edge's settings, and its place among the inputs."""
        if outputs is ABSENT or not outputs:
            raise ConfigError("name an output, or remove the edge")
        inputs, own = _inputs(self.tasks[edge.consumer]), self._inputs_on(edge)
        at = inputs.index(own[0]) if own else len(inputs)
        names = dict.fromkeys(f"{edge.producer}.{output}" for output in outputs)
        new = [_rewritten(deepcopy(own[0]), name) if own else name for name in names]
        rest = [each for each in inputs[at:] if each not in own]
        self.put(("tasks", edge.consumer, "inputs"), [*inputs[:at], *new, *rest])

    @contextmanager
    def _editing(
        self, field: Place | None = None, renaming: tuple[Place, str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields the values, to be changed."""
        try:
            text = self.text
            if not isinstance(parse(text) or {}, dict):
                raise YamlError(1, "it should be a mapping")
        except YamlError as error:
            raise ConfigError(f"mend the YAML first; line {error.line}: {error}") from None
        try:
            if renaming:
                text = self._baseline.rename(*renaming)
            yield (data := parse(text) or {})
            text = self._baseline.rewrite(data, field) if data or self.data else text
        except ConfigError:
            self._baseline = Baseline(self.text)
            raise
        if renaming:
            old, new = renaming[0], (*renaming[0][:-1], renaming[1])
            self.rejected = {yaml_values.moved(at, old, new): r for at, r in self.rejected.items()}
        self._advance(text)

    def _begin(self, path: Path, stored: str | None) -> None:
        if path != self.path:
            self.path, self.variables = path, {}
        self._stored, self.data, self.rejected = stored, {}, {}
        self._newline = max(("\n", "\r\n", "\r"), key=_LINE_END.findall(stored or "").count)
        self._take(_LINE_END.sub("\n", stored or ""))
        self._baseline = Baseline(self.text)
        self._earlier.clear()
        self.openings += 1

    def _advance(self, text: str) -> None:
        if text != self.text:
            self._earlier.append(self.text)
            self._take(text)

    def _take(self, text: str) -> None:
        self.text = text
        with suppress(YamlError):
            self.data = data if isinstance(data := parse(text), dict) else {}
        for place, rejected in list(self.rejected.items()):
            if self._fingerprint(place) != rejected.instead_of:
                del self.rejected[place]

    def _fingerprint(self, place: Place) -> str | None:
        """The fingerprint of a field's value, or None if there is no such field."""
        match place:
            case "variables", name:
                return "" if name in names_in(self.text) else None
            case "tasks", str(consumer), "edge", str(producer), str(key):
                edge = Edge(producer, consumer)
                value = self.outputs_on(edge) if key == "outputs" else self.edge_setting(edge, key)
                return fingerprint(value) if edge in self.edges else None
            case "tasks", name, *_ if name not in self.tasks:
                return None
        return fingerprint(self.get(place))


def _numbered(stem: str) -> Iterator[str]:
    return (stem if number == 1 else f"{stem}{number}" for number in count(1))


def _expanded(data: dict[str, Any]) -> dict[str, Any]:
    scheduler = data.get("scheduler")
    return data | {"scheduler": {"uses": scheduler}} if isinstance(scheduler, str) else data


def _tasks(data: dict[str, Any]) -> dict[str, dict[str, Any]]:
    tasks = given if isinstance(given := data.get("tasks"), dict) else {}
    return {name: task if isinstance(task, dict) else {} for name, task in tasks.items()}


def _inputs(task: dict[str, Any]) -> list[Any]:
    return given if isinstance(given := task.get("inputs"), list) else []


def _needs(task: dict[str, Any]) -> dict[str, Any]:
    return given if isinstance(given := task.get("needs"), dict) else {}


def _written(given: Any) -> str:
    return str(given.get("from") if isinstance(given, dict) else given)


def _rewritten(given: Any, name: str) -> Any:
    return given | {"from": name} if isinstance(given, dict) else name


def _producer(given: Any, tasks: Container[str]) -> str:
    return split_input(_written(given), tasks)[0]


def _disconnect(data: dict[str, Any], edge: Edge) -> None:
    place, task = ("tasks", edge.consumer), (tasks := _tasks(data)).get(edge.consumer, {})
    if edge.option is None:
        others = [each for each in _inputs(task) if _producer(each, tasks) != edge.producer]
        yaml_values.put(data, (*place, "inputs"), others or ABSENT)
    else:
        yaml_values.put(data, (*place, "needs", edge.option), ABSENT)


def _write_file(path: Path, text: str, source: Path | None) -> None:
    """Writes all of the text or none of it. A link stays a link.

    The file is no more open than the one that it replaces, or the `source` that it is a copy of.
    """
    real = Path(os.path.realpath(path))
    if (exists := os.path.exists(real)) and not real.is_file():
        raise ConfigError(f"{path} is not a file")
    if exists and not (os.access(real, os.W_OK) and real.stat().st_mode & 0o222):
        raise ConfigError(f"{path} is read-only; save under another name")
    new = real.with_name(f".{real.name}.{os.getpid()}")
    try:
        permissions = Permissions.of(real) if exists else Permissions.of_new(new)
        is_copy = source and source.exists() and source.resolve() != real
        access = Permissions.of(source).access if source and is_copy else OPEN
        with replacing(real, new) as staged:
            staged.write(text.encode())
            staged.set_permissions(permissions, access, None if is_copy else permissions.mode)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {cause_of(error)}") from None

"""A YAML file or a dict being checked. Its problems are gathered, then reported with places."""

import codecs
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from streamgrid.errors import ConfigError, cause_of, suggest
from streamgrid.pipeline.yaml.parser import Place, Tree, YamlError
from streamgrid.pipeline.yaml.python_values import PythonTree

T = TypeVar("T")
Schema = dict[str, Any]

MAX_SIZE = 2**20
MAX_PROBLEMS = 20
_MAPPING_EXPECTED = {"model_type", "dict_type", "dataclass_type"}
_UNKNOWN_KEY = {"extra_forbidden", "unexpected_keyword_argument"}


class Problem(NamedTuple):
    line: int
    place: Place
    message: str
    fix: Place | None = None
    """The option that would mend the problem, where that is not at `place`."""


class DocumentError(ConfigError):
    def __init__(self, message: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems)

    def replacing(self, old: str, new: str) -> "DocumentError":
        problems = [each._replace(message=each.message.replace(old, new)) for each in self.problems]
        return DocumentError(str(self).replace(old, new), problems)


class Document:
    def __init__(
        self,
        source: Path | Mapping[str, Any],
        variables: Mapping[str, str] | None = None,
        text: str | None = None,
    ) -> None:
        """`text` stands in for what the file holds. A dict has no variables."""
        self._is_file = isinstance(source, Path)
        self.path = source if isinstance(source, Path) else Path("pipeline")
        self._tree: Tree | PythonTree
        self._problems: list[Problem] = []
        given = {name: str(value) for name, value in (variables or {}).items()}
        try:
            if isinstance(source, Path):
                text = read_text(source, MAX_SIZE) if text is None else text
                self._tree = Tree(text, {**os.environ, **given})
            else:
                self._tree = PythonTree(source)
        except YamlError as error:
            problem = Problem(error.line, (), str(error))
            raise DocumentError(self._located(problem), [problem]) from None
        self.value = {} if self._tree.value is None else self._tree.value
        for place, flaw in self._tree.problems.items():
            self._note(Problem(flaw.line, place, str(flaw)))
        self.raise_problems()

    def complain(self, place: Place, message: str, fix: Place | None = None) -> None:
        """Raises ConfigError once there are too many problems, since each takes time to word."""
        self._note(Problem(self._tree.lines[self._nearest(place)], place, message, fix))

    def refuse(self, place: Place, message: str) -> NoReturn:
        """Raises ConfigError with this problem and all earlier ones."""
        self.complain(place, message)
        self._fail()

    def raise_problems(self) -> None:
        if self._problems:
            self._fail()

    def parse(self, model: type[T]) -> T:
        """The whole file as a pydantic model or a dataclass."""
        adapter = TypeAdapter(model)
        parsed = self.check(self.value, (), adapter.validate_python, adapter.json_schema)
        return self._fail() if parsed is None else parsed

    def check(
        self,
        value: Any,
        place: Place,
        validate: Callable[[Any], T],
        schema: Callable[[], Schema],
        supplied_later: Collection[str] = (),
    ) -> T | None:
        """Validates the `value` at `place`. Numbers in it become text where text is wanted."""
        try:
            return validate(value)
        except ValidationError as invalid:
            errors = invalid.errors()
        if sum(self._respell(value, place, error) for error in errors):
            return self.check(value, place, validate, schema, supplied_later)
        for error in errors:
            inner = error["loc"]
            if not (error["type"] == "missing" and len(inner) == 1 and inner[0] in supplied_later):
                whole = "the file" if self._is_file else "the dict"
                self.complain(place + inner, _explain(error, place, schema, whole))
        return None

    def _respell(self, value: Any, place: Place, error: ErrorDetails) -> bool:
        spelling = self._tree.spellings.get(place + error["loc"])
        if error["type"] != "string_type" or spelling is None or not error["loc"]:
            return False
        *parents, key = error["loc"]
        for parent in parents:
            value = value[parent]
        respelt: bool = value[key] != spelling
        value[key] = spelling
        return respelt

    def _nearest(self, place: Place) -> Place:
        while place and place not in self._tree.lines:
            place = place[:-1]
        return place

    def _located(self, problem: Problem) -> str:
        if self._is_file:
            return f"{self.path}:{problem.line}: {problem.message}"
        steps = (json.dumps(step, ensure_ascii=False) for step in self._nearest(problem.place))
        return f"{self.path}{''.join(f'[{step}]' for step in steps)}: {problem.message}"

    def _note(self, problem: Problem) -> None:
        """A repeated problem counts too, though it is shown once: an alias can make thousands."""
        if len(self._problems) == MAX_PROBLEMS:
            self._fail(f"{self.path}: there are more problems; fix these first")
        self._problems.append(problem)

    def _fail(self, *closing: str) -> NoReturn:
        problems = sorted(self._problems, key=lambda problem: problem.line)
        lines = dict.fromkeys(map(self._located, problems))
        raise DocumentError("\n".join([*lines, *closing]), problems)


def read_text(path: Path, max_size: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_size + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {cause_of(error)}") from None
    if len(data) > max_size:
        raise ConfigError(f"{path} is over the limit of {max_size} bytes for such a file")
    try:
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(
            f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8"
        ) from None


def _explain(error: ErrorDetails, base: Place, schema: Callable[[], Schema], whole: str) -> str:
    place, kind = base + error["loc"], error["type"]
    here, parent = _format_place(place) or whole, _format_place(place[:-1]) or whole
    if kind == "missing":
        return f'{parent} lacks "{place[-1]}"; add it'
    if kind in _UNKNOWN_KEY:
        known = _keys_at(error["loc"][:-1], schema())
        return f'{parent} has unknown key "{place[-1]}"; {suggest(str(place[-1]), known)}'
    if kind == "value_error":
        return f"{here}: {error['ctx']['error']}"
    wanted = error["msg"].removeprefix("Input ").partition(", unable")[0]
    if kind in _MAPPING_EXPECTED:
        wanted = "should be a mapping (key: value)"
    elif kind == "list_type":
        wanted = "should be a list, as in [a, b]"
    given = "empty" if error["input"] is None else f"{error['input']!r:.60}"
    joint = " " if wanted.startswith("should") else ": "
    return f"{here}{joint}{wanted}, but is {given}"


def _format_place(place: Place) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in place if step != "[key]"
    )
    return "".join(steps).removeprefix(".")


def _keys_at(place: Place, root: Schema) -> list[str]:
    def resolve(schema: Any) -> Schema:
        if not isinstance(schema, dict):
            return {}
        if "$ref" in schema:
            return resolve(root["$defs"][schema["$ref"].rpartition("/")[2]])
        return max(map(resolve, schema["anyOf"]), key=len) if "anyOf" in schema else schema

    schema = resolve(root)
    for step in place:
        inner = schema.get("properties", {}).get(step)
        schema = resolve(inner or schema.get("items") or schema.get("additionalProperties"))
    return list(schema.get("properties", ()))

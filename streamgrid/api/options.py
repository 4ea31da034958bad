"""A function's parameters as options: checked, converted and described from their annotations."""

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cached_property
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from streamgrid.units import Parsed

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic_core import ErrorDetails


class PathUse(Enum):
    READ = "read"
    WRITE = "write"


InputPath = Annotated[str, PathUse.READ]
"""An option that names a file the task reads on its worker."""

OutputPath = Annotated[str, PathUse.WRITE]
"""An option that names a file the task writes on its worker."""


Names = Annotated[
    list[str],
    Parsed(
        "names", lambda value: [value] if isinstance(value, str) else value, ("string", "array")
    ),
]
"""An option that is a list of names, or just one."""


class Options:
    """The parameters of a task after `ctx`, or of a constructor after `self`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._open_ended = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._hints = get_type_hints(function, include_extras=True)
        self.defaults = {
            each.name: ... if each.default is each.empty else each.default
            for each in parameters
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        }

    def accepts(self, name: str) -> bool:
        return self._open_ended or name in self.defaults

    def takes_mapping(self, name: str) -> bool:
        hint = self._hints.get(name)
        return any(
            (get_origin(each) or each) in (dict, Mapping) for each in (hint, *get_args(hint))
        )

    def path_use(self, name: str) -> PathUse | None:
        marks = get_args(self._hints.get(name))
        return next((mark for mark in marks if isinstance(mark, PathUse)), None)

    def convert(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The keyword arguments for `values`. Raises pydantic's ValidationError."""
        if self._plainly_valid(values):
            return dict(values)
        model = self._model.model_validate(values)
        converted = zip(self.defaults, (value for _, value in model), strict=False)
        return {**values, **{name: value for name, value in converted if name in values}}

    def json_schema(self) -> dict[str, Any]:
        """Leaves out private options, which begin with an underscore and have defaults."""
        schema = self._model.model_json_schema()
        del schema["title"]
        for name in (name for name in self.defaults if name.startswith("_")):
            if name not in schema.get("required", ()):
                del schema["properties"][name]
        return schema

    def _plainly_valid(self, values: Mapping[str, Any]) -> bool:
        """Spares most runners the import of pydantic, which is half of their start-up."""
        return values.keys() <= self.defaults.keys() and all(
            _fits(values[name], self._hints.get(name)) if name in values else default is not ...
            for name, default in self.defaults.items()
        )

    @cached_property
    def _model(self) -> "type[BaseModel]":
        from pydantic import ConfigDict, Field, create_model

        # Fields go by alias, since an option may well be called `json`, `copy` or `schema`.
        fields: dict[str, Any] = {
            f"option_{index}": (self._hints.get(name, Any), Field(default, alias=name))
            for index, (name, default) in enumerate(self.defaults.items())
        }
        config = ConfigDict(
            extra="ignore" if self._open_ended else "forbid", arbitrary_types_allowed=True
        )
        return create_model("Options", __config__=config, **fields)


def complaint(error: "ErrorDetails") -> str:
    """What pydantic says, fit for the middle of a sentence."""
    return error["msg"][:1].lower() + error["msg"][1:]


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = get_origin(hint), get_args(hint)
    if hint in (InputPath, OutputPath, Names):
        return _fits(value, parts[0])
    if origin is Literal:
        return type(value) is str and value in parts
    if origin in (Union, UnionType) and parts[1:] == (NoneType,):
        return value is None or _fits(value, parts[0])
    if origin is type(value) is list and parts:
        return all(_fits(item, parts[0]) for item in value)
    if origin is type(value) is dict and parts:
        return all(_fits(key, parts[0]) and _fits(item, parts[1]) for key, item in value.items())
    return type(value) is hint

"""A form's fields, from a JSON Schema; and their values as the text that people type. No I/O."""

import json
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from streamgrid.client.catalogue import format_type
from streamgrid.dashboard.composer import yaml_values
from streamgrid.dashboard.composer.yaml_values import ABSENT
from streamgrid.errors import ConfigError
from streamgrid.pipeline.yaml.parser import Place, YamlError

Schema = dict[str, Any]

_SECRET = re.compile(r"\{ *secret: +[\w.-]+ *\}")
_ESCAPES = re.compile(r'(\\[tnr])+|"(\\{1,2}[tnr])+"')
"""Text that is only this stands for characters that a browser lets nobody type."""
_EXPRESSIONS = {("map", "set"), ("aggregate", "values")}
_ENTRY = re.compile(r"""\s*("[^"]*"|'[^']*'|[^\s"'].*?):(?:\s+(.*)|)""", re.DOTALL)
_MAX_NESTING = 3
_WORDS = {
    "object": "key: value, one to a line",
    "array": "a list, with commas",
    "string": "text",
    "duration": "a duration, such as 10s",
    "size": "a size, such as 4MiB",
    "rate": "a rate, such as 512KB/s",
}
_UNITS = {
    "duration": ((3600, "h"), (60, "min"), (1, "s")),
    "size": ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")),
}


class Field(NamedTuple):
    place: Place
    label: str
    hint: str = ""
    types: frozenset[str] = frozenset()
    """The JSON types that it takes. An empty set stands for any."""
    choices: tuple[Any, ...] = ()
    default: str = ""
    has_expressions: bool = False
    """The field is a mapping whose values are taken as they are typed, quotes and all."""
    is_routes: bool = False
    """What is typed as such a mapping is kept as a list, with a name and a condition in each."""

    @property
    def is_mapping(self) -> bool:
        return self.types == {"object"}

    def format(self, value: Any) -> str:
        if value is ABSENT:
            return ""
        value = _as_conditions(value) if self.is_routes else value
        if isinstance(value, dict) and value and self.is_mapping:
            formatter = _format_expression if self.has_expressions else yaml_values.format_value
            return "\n".join(
                f"{yaml_values.format_value(k)}: {formatter(v)}" for k, v in value.items()
            )
        if isinstance(value, str) and self.types == {"string"} and re.fullmatch("[\t\n\r]+", value):
            return json.dumps(value)[1:-1]
        is_itself = isinstance(value, str) and self._as_typed(value) == value
        return value if is_itself else yaml_values.format_value(value)

    def read(self, text: str, earlier: Any = ABSENT) -> Any:
        """Raises ConfigError. Whether the value will do is for the loader to say."""
        if not text or (self.types != {"string"} and text.isspace()):
            return ABSENT
        if self.is_routes:
            conditions = _read_expressions(text, _as_conditions(earlier))
            return [{"name": name, "condition": each} for name, each in conditions.items()]
        if self.has_expressions:
            return _read_expressions(text, earlier)
        if (value := self._as_typed(text)) is ABSENT:
            example = "a `key: value` on each line" if self.is_mapping else "a list such as [a, b]"
            raise ConfigError(f"write {example}; quote a value that holds any of : # , [ ] {{ }}")
        return value

    def _as_typed(self, text: str) -> Any:
        if (not self.types or "string" in self.types) and _ESCAPES.fullmatch(text):
            return json.loads('"' + text.strip('"') + '"')
        if self.types == {"string"} and not _SECRET.fullmatch(text):
            return text
        is_listed = "array" in self.types and ("," in text or self.types == {"array"})
        try:
            value = yaml_values.parse(f"[{text}]" if is_listed and text[:1] != "[" else text)
        except YamlError:
            value = ABSENT
        has_comment = yaml_values.fingerprint(value).count("#") < text.count("#")
        if value is ABSENT or has_comment:
            return ABSENT if self.is_mapping or is_listed else text
        if self.is_mapping and not isinstance(value, dict):
            return ABSENT
        return text if value is None else value


def _as_conditions(routes: Any) -> Any:
    """Routes as a mapping, unless that would hide a mistake in them."""
    if not isinstance(routes, list):
        return routes
    sound = (each for each in routes if type(each) is dict and {*each} == {"name", "condition"})
    conditions = {str(each["name"]): each["condition"] for each in sound}
    return conditions if len(conditions) == len(routes) else routes


def _format_expression(value: Any) -> str:
    text = value if isinstance(value, str) else yaml_values.format_value(value)
    return text.strip().replace("\n", "\n  ")


def _read_expressions(text: str, earlier: Any) -> dict[str, Any]:
    """An indented line goes on with the one above. What is as it was `earlier` keeps its type."""
    read: dict[str, Any] = {}
    for entry in re.split(r"\n(?=\S)", text.strip()):
        if not ((found := _ENTRY.fullmatch(entry.rstrip())) and found[2]):
            raise ConfigError('write a `name: expression` on each line, as in `site: "paris"`')
        name = found[1][1:-1] if found[1][0] in "\"'" else found[1].rstrip()
        if name in read:
            raise ConfigError(f'"{name}" is there twice; remove one')
        old = yaml_values.get(earlier, (name,))
        is_same = old is not ABSENT and _format_expression(old) == found[2]
        read[name] = old if is_same else found[2].replace("\n  ", "\n")
    return read


def options_in(uses: str, schema: Schema) -> list[Field]:
    """A task's fields, with what their schema does not tell."""
    fields = []
    for field in fields_of(schema, ("with",)):
        if (uses, field.place[-1]) in _EXPRESSIONS:
            field = field._replace(hint="name: expression, one to a line", has_expressions=True)
        elif (uses, field.place[-1]) == ("route", "routes"):
            hint, types = "name: condition, one to a line", frozenset({"object"})
            field = field._replace(hint=hint, types=types, has_expressions=True, is_routes=True)
        elif field.place[-1] == "delimiter":
            field = field._replace(hint=f"{field.hint}; \\t is a tab")
        fields.append(field)
    return fields


def unknown_keys(
    value: Any, known: Sequence[Place], options: Place, place: Place = ()
) -> Iterator[tuple[Place, list[str]]]:
    """The places that no field is for, each with the names free beside it, the likeliest first."""
    if place in known or value is None or value is ABSENT:
        return
    depth = len(place)
    inner = (each for each in [*known, options] if len(each) > depth)
    keys = {str(each[depth]) for each in inner if yaml_values.is_within(each, place)}
    if not isinstance(value, dict):
        yield from [(place, [])] * bool(place)
        return
    free = keys - value.keys() - {"[key]"}
    for key, item in value.items():
        if key in keys:
            yield from unknown_keys(item, known, options, (*place, key))
        else:
            yield (*place, key), get_close_matches(key, free, len(free) + 1, cutoff=0)


def fields_of(schema: Schema, base: Place, only: tuple[str, ...] = ()) -> list[Field]:
    """An option that is itself a model gets a field for each of its keys."""
    found = _fields(schema, schema.get("$defs", {}), base, ())
    return [field for field in found if not only or field.place[len(base)] in only]


def _fields(model: Schema, defs: Schema, base: Place, inner: tuple[str, ...]) -> Iterator[Field]:
    for name, option in model.get("properties", {}).items():
        forms = [form for form in _forms(option, defs) if form.get("type") != "null"]
        if len(forms) == 1 and forms[0].get("properties") and len(inner) < _MAX_NESTING:
            yield from _fields(forms[0], defs, base, (*inner, name))
            continue
        kinds = (form.get("type", []) for form in forms)
        types = frozenset(t for kind in kinds for t in ([kind] if isinstance(kind, str) else kind))
        choices = [_choices(form) for form in forms]
        yield Field(
            (*base, *inner, name),
            ".".join((*inner, name)) + " *" * (name in model.get("required", ()) and not inner),
            option.get("description") or " or ".join(_how_to_type(form, defs) for form in forms),
            types,
            tuple(choice for each in choices for choice in each) if all(choices) else (),
            _format_default(option.get("default"), forms),
        )


def _format_default(default: Any, forms: list[Schema]) -> str:
    if isinstance(default, int | float):
        for form in forms:
            for factor, unit in _UNITS.get(form.get("format", ""), ()):
                if default >= factor and default % factor == 0:
                    return f"{default / factor:g}{unit}"
    return "" if default in (None, [], {}) else yaml_values.format_value(default)


def _forms(schema: Schema, defs: Schema) -> Iterator[Schema]:
    if "$ref" in schema:
        yield defs.get(schema["$ref"].rpartition("/")[2], {})
    elif "anyOf" in schema:
        for alternative in schema["anyOf"]:
            yield from _forms(alternative, defs)
    else:
        yield schema


def _how_to_type(form: Schema, defs: Schema) -> str:
    kind = form.get("format") or form.get("type")
    is_free_form = form.keys().isdisjoint({"const", "enum", "prefixItems", "properties"})
    if is_free_form and isinstance(kind, str) and kind in _WORDS:
        return _WORDS[kind]
    return format_type(form, defs)


def _choices(form: Schema) -> list[Any]:
    if form.get("type") == "boolean":
        return [True, False]
    return [form["const"]] if "const" in form else list(form.get("enum", ()))

"""Draws fields, hands on what is typed in them, and shows each problem under its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nicegui import ui

from streamgrid.dashboard.components import widgets
from streamgrid.dashboard.composer.draft import Draft
from streamgrid.dashboard.composer.problems import field_for, places_of
from streamgrid.dashboard.composer.schema_fields import Field
from streamgrid.dashboard.composer.yaml_values import ABSENT, is_within
from streamgrid.errors import ConfigError, printable
from streamgrid.pipeline.yaml.document import Problem
from streamgrid.pipeline.yaml.parser import Place

_InputElement = ui.input | ui.textarea | ui.select


class Form:
    """The form begins with a line for the problems at its `base` that no field can show."""

    def __init__(self, draft: Draft, on_typing: Callable[[], None], base: Place = ()) -> None:
        self.base = base
        """Where the places of its fields start."""
        self._draft = draft
        self._on_typing = on_typing
        self._inputs: dict[Place, _InputElement] = {}
        self._others = widgets.Text(style="bad")

    def add(
        self, field: Field, value: Any, put: Callable[[Any], object], known: Sequence[str] = ()
    ) -> None:
        """`put` may raise ConfigError. What is `known` is offered as the user types."""
        rejected = self._draft.rejected.get(self.base + field.place)
        element = _draw(field, rejected.text if rejected else field.format(value), known)

        def take() -> None:
            self._draft.rejected.pop(place := self.base + field.place, None)
            try:
                put(ABSENT if element.value is None else field.read(element.value, value))
            except ConfigError as error:
                self._draft.reject(place, field.label, element.value or "", str(error))
            self._on_typing()

        def retry() -> None:
            """Whatever had the text rejected may have changed since."""
            if self.base + field.place in self._draft.rejected:
                take()

        element.on_value_change(take).on("blur", retry, [])
        self._inputs[field.place] = element

    def show(self, problems: Iterable[Problem]) -> None:
        inputs = {self.base + at: each for at, each in self._inputs.items() if not each.is_deleted}
        marks = {place: rejected.why for place, rejected in self._draft.rejected.items()}
        others = []
        for problem in problems:
            for place in places_of(problem):
                if field := field_for(place, problem.message, inputs):
                    marks.setdefault(field, problem.message)
                elif is_within(place, self.base or ("scheduler",)):
                    others.append(problem.message)
        self._others.show("\n".join(dict.fromkeys(others)))
        for place, element in inputs.items():
            text = printable(marks[place]) if place in marks else None
            if element.props.get("error-message") != text:
                element.props.update({"error": bool(text), "error-message": text})


def _draw(field: Field, text: str, known: Sequence[str]) -> _InputElement:
    label = printable(field.label)
    element: _InputElement
    if field.choices:
        choices = dict.fromkeys(filter(None, [*map(field.format, field.choices), text]))
        element = ui.select([*choices], label=label, value=text or None, clearable=True)
    elif field.is_mapping or field.label == "query *" or "\n" in text:
        element = ui.textarea(label, value=text).props("autogrow debounce=300")
    else:
        element = ui.input(label, value=text, autocomplete=sorted(known)).props("debounce=300")
    hint = [field.hint] * (not field.choices) + [f"default {field.default}"] * bool(field.default)
    element.without_auto_validation()  # which would wipe our mark after each change
    element.props("dense outlined hide-bottom-space no-error-icon")
    element.props["hint"] = printable("; ".join(filter(None, hint))) or None
    return element

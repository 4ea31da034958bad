"""The settings of whatever is selected: a task, an edge, or else the pipeline."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from nicegui import ui

from streamgrid.client import catalogue
from streamgrid.dashboard.components import widgets
from streamgrid.dashboard.components.graph import Edge
from streamgrid.dashboard.composer.checker import CheckerProcess, options_of
from streamgrid.dashboard.composer.draft import Draft
from streamgrid.dashboard.composer.form import Form
from streamgrid.dashboard.composer.schema_fields import (
    Field,
    Schema,
    fields_of,
    options_in,
    unknown_keys,
)
from streamgrid.dashboard.composer.yaml_values import ABSENT
from streamgrid.errors import ConfigError, printable
from streamgrid.logging_setup import log
from streamgrid.pipeline.file_format import PipelineModel, TaskModel
from streamgrid.pipeline.plan import live, rejects
from streamgrid.pipeline.yaml.parser import Place
from streamgrid.pipeline.yaml.variables import names_in
from streamgrid.protocol.job_spec import STDIO
from streamgrid.scheduling.registry import DEFAULT

Selection = str | Edge | None

_TEXT, _MAPPING = frozenset({"string"}), frozenset({"object"})
_NAME = Field(("[key]",), "name", "", _TEXT)
"""A task's name. Its place is where pydantic reports a bad key."""
_VIA = Field(
    ("via",), "via", "Also use relays with these labels, whenever that is faster", _MAPPING
)
_LIVE = Field(("live",), "live", "", frozenset({"boolean"}), (True, False))
_LIFTED = (*rejects.SETTINGS, *live.SETTINGS)
_USES, *_SETTINGS = (
    f for f in fields_of(TaskModel.model_json_schema(), ()) if f.place != ("with",)
)


@cache
def task_summaries() -> dict[str, str]:
    """The task types that can be composed, which leaves out those that need a terminal."""
    types = catalogue.task_types(log.warning)
    return {uses: each.summary for uses, each in types.items() if uses not in STDIO}


@cache
def _schedulers() -> list[str]:
    return [*catalogue.schedulers(log.warning)]


@dataclass(eq=False)
class SettingsPanel:
    """`_edit` makes a change to the draft, and says what is then selected."""

    _draft: Draft
    _process: CheckerProcess
    _on_typing: Callable[[], None]
    _on_renamed: Callable[[str], None]
    _edit: Callable[[Callable[[], Selection]], Any]

    def __post_init__(self) -> None:
        self.workers: list[str] = []
        self._frame = ui.element().classes("stack")
        self._turn = 0
        """Counts selections, so that the late schema of an earlier one is not drawn."""
        self._asking = asyncio.Lock()
        self._options_frame: ui.element | None = None
        """Holds the fields that depend on `uses`."""
        self._drawn: Schema | None = None
        with self._frame:
            self._begin("")

    async def show(self, selection: Selection) -> None:
        self._turn += 1
        with self._frame.clear():
            if isinstance(selection, Edge):
                self._show_edge(selection)
            elif selection is None:
                self._show_pipeline()
            else:
                self._show_task(selection)
        await self.follow_type()

    async def follow_type(self) -> None:
        """Draws the fields that depend on `uses`, if they are not the ones that it calls for."""
        if self._options_frame is None:
            return
        turn, uses, is_task = self._turn, self._uses, bool(self.form.base)
        schema = await self.schema_of(uses, scheduler=not is_task, turn=turn)
        if turn != self._turn or uses != self._uses or self._frame.is_deleted:
            return
        if is_task:
            self._title.text = printable(f"Task: {uses}")
        if schema != self._drawn:
            self._drawn = schema
            with self._options_frame.clear():
                (self._show_options if is_task else self._show_scheduling)(uses, schema)

    async def schema_of(
        self, uses: str, *, scheduler: bool = False, turn: int | None = None
    ) -> Schema:
        """The options' schema. It is empty if it cannot be had, or if `turn` is out of date."""
        folder = self._draft.path.parent
        if ":" not in uses:
            return await asyncio.to_thread(options_of, uses, folder, scheduler=scheduler)
        async with self._asking:
            with suppress(ConfigError):  # the check says why
                if turn in (None, self._turn):
                    return await self._process.call(options_of, uses, folder, scheduler=scheduler)
        return {}

    @property
    def _uses(self) -> str:
        uses = self._draft.get((*(self.form.base or ("scheduler",)), "uses"))
        return str(uses) if uses is not ABSENT else "" if self.form.base else DEFAULT

    def _given(self, *place: str | int) -> Any:
        return self._draft.get(self.form.base + place)

    # The parts that stay while the user types.

    def _begin(
        self, title: str, base: Place = (), removal: tuple[str, Callable[[], None]] | None = None
    ) -> None:
        with widgets.row():
            self._title = ui.label(printable(title)).classes("title grow")
            if removal:
                widgets.button(removal[0], partial(self._edit, removal[1])).props("dense")
        self.form = Form(self._draft, self._on_typing, base)
        self._options_frame = self._drawn = None

    def _add_options_frame(self) -> None:
        with ui.element().classes("stack") as self._options_frame:
            widgets.Text(f"Importing {self._uses}…" * (":" in self._uses), "muted")

    def _show_task(self, name: str) -> None:
        def rename(value: Any) -> None:
            nonlocal name
            if (new := "" if value is ABSENT else str(value)) != name:
                self._draft.rename_task(name, new)
                name, form.base = new, ("tasks", new)
                self._on_renamed(new)

        title = f"Task: {self._draft.tasks[name].get('uses', '')}"
        self._begin(title, ("tasks", name), ("Remove task", lambda: self._draft.remove_task(name)))
        form = self.form
        form.add(_NAME, name, rename)
        self._add([_USES])
        self._add_options_frame()

    def _show_edge(self, edge: Edge) -> None:
        kind = "Stream" if edge.option is None else "Value"
        base = "tasks", edge.consumer, "edge", edge.producer
        self._begin(f"{kind} edge", base, ("Remove edge", partial(self._draft.disconnect, edge)))
        if edge.option is None:
            widgets.Text(f"{edge.producer} streams to {edge.consumer}.")
            self._add_outputs(edge)
            self._add_to_edge(edge, _VIA)
            places = (("tasks", edge.producer, *at, "max_lag") for at in ((), ("with",)))
            given = [*map(self._draft.get, places), self._draft.edge_setting(edge, "live")]
            if any(each is not ABSENT for each in given):
                widgets.Text("max_lag drops data on a live stream, and none on another.", "muted")
                self._add_to_edge(edge, _LIVE)
        else:
            widgets.Text(
                f"{edge.consumer} starts once {edge.producer} has finished, "
                f"with its result as {edge.option}."
            )

    def _add_outputs(self, edge: Edge) -> None:
        draft = self._draft
        known, taken = draft.outputs_of(edge.producer), draft.outputs_on(edge)
        if known or taken:
            field = Field(("outputs",), "outputs", ", ".join(known), frozenset({"array"}))
            self.form.add(field, taken or ABSENT, partial(draft.set_outputs, edge))

    def _add_to_edge(self, edge: Edge, field: Field) -> None:
        draft, key = self._draft, field.label
        self.form.add(field, draft.edge_setting(edge, key), partial(draft.set_on_edge, edge, key))

    def _show_pipeline(self) -> None:
        draft = self._draft
        self._begin("Pipeline")
        self._add(fields_of(PipelineModel.model_json_schema(), (), ("name",)))
        for name in names_in(draft.text):
            hint = "set in the environment" if name in os.environ else "for running; not saved"
            field = Field(("variables", name), f"${{{name}}}", hint, _TEXT)
            self.form.add(
                field, draft.variables.get(name, ABSENT), partial(self._set_variable, name)
            )
        schedulers = dict.fromkeys([*_schedulers(), self._uses])
        choice = ui.select([*schedulers], label="scheduler", value=self._uses)
        choice.props("dense outlined").on_value_change(
            lambda: self._edit(partial(draft.put, ("scheduler", "uses"), choice.value))
        )
        self._add_options_frame()

    # The parts that follow `uses`.

    def _show_options(self, uses: str, schema: Schema) -> None:
        widgets.Text(schema.get("description", ""), "muted")
        options, settings = options_in(uses, schema), []
        for field in _SETTINGS:
            key = field.place[0]  # the loader takes some from among the options, and prefers those
            is_lifted = key in _LIFTED and key not in schema.get("properties", ())
            is_there = is_lifted and self._given("with", key) is not ABSENT
            is_for_another = key in live.SETTINGS and self._given("inputs") is not ABSENT
            if is_for_another and not is_there and self._given(key) is ABSENT:
                continue
            settings.append(field._replace(place=("with", key)) if is_there else field)
            if is_there and self._given(key) is not ABSENT:
                settings.append(field)
        self._add_unknown_keys([_NAME, _USES, *options, *settings], "with")
        for field in options:
            producer = self._given("needs", field.place[1])
            hint = field.hint if producer is ABSENT else f"leave empty for the result of {producer}"
            self._add([field._replace(hint=hint)])
        ui.label("What it takes, and where it runs").classes("title")
        self._add(settings)

    def _show_scheduling(self, uses: str, schema: Schema) -> None:
        def set_option(place: Place, value: Any) -> None:
            if self._given("scheduler", "uses") is ABSENT:
                self._draft.put(("scheduler", "uses"), uses)
            self._draft.put(place, value)

        model = PipelineModel.model_json_schema()
        options = fields_of(schema, ("scheduler", "with"))
        settings = fields_of(model, (), ("recovery", "include", "requires"))
        elsewhere = [*fields_of(model, (), ("name", "tasks")), Field(("scheduler", "uses"), "")]
        self._add_unknown_keys([*options, *settings, *elsewhere], "scheduler", "with")
        for field in options:
            self.form.add(field, self._given(*field.place), partial(set_option, field.place))
        self._add(settings)

    def _add_unknown_keys(self, known: Sequence[Field], *options: str) -> None:
        """Keys that no field is for, such as mistyped ones, with the means to mend them."""
        base, draft = self.form.base, self._draft
        found = dict(unknown_keys(self._given(), [field.place for field in known], options))
        for place in draft.rejected:
            inner = place[len(base) :]
            is_option = place[: len(base) + len(options)] == base + options
            if is_option and all(field.place != inner for field in known):
                found.setdefault(inner, [])
        for place, names in found.items():
            with ui.element().classes("unknown-key"):
                self._add([Field(place, ".".join(map(str, place)).removeprefix("with."))])
                self._offer_fixes(place, names)

    def _offer_fixes(self, place: Place, names: list[str]) -> None:
        def rename() -> None:
            self._draft.rename_key(form.base + place, choice.value)

        def remove() -> None:
            self._draft.rejected.pop(form.base + place, None)
            self._draft.put(form.base + place, ABSENT)

        form = self.form
        with widgets.row():
            choice = ui.select(names, label="Rename to", on_change=partial(self._edit, rename))
            choice.props("dense outlined").classes("grow").visible = bool(names)
            widgets.button("Remove", partial(self._edit, remove)).props("dense")

    def _add(self, fields: Iterable[Field]) -> None:
        def put(place: Place, value: Any) -> None:
            if form.base and self._draft.get(form.base) is ABSENT:
                raise ConfigError(f'there is no longer a task "{form.base[-1]}"')
            self._draft.put(form.base + place, value)

        form = self.form
        known: dict[Place, Sequence[str]] = {
            ("worker",): self.workers,
            ("uses",): [*task_summaries()],
        }
        for field in fields:
            value = self._given(*field.place)
            form.add(field, value, partial(put, field.place), known.get(field.place, ()))

    def _set_variable(self, name: str, value: Any) -> None:
        self._draft.variables.pop(name, None)
        if isinstance(value, str):
            self._draft.variables[name] = value
        elif value is not ABSENT:
            raise ConfigError("a variable is text; give the secret to the option itself")

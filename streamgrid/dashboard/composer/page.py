"""Puts the palette, the graph, the settings and the YAML around one draft."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nicegui import background_tasks, ui

from streamgrid.client import AsyncClient
from streamgrid.client.async_client import submit_loaded
from streamgrid.dashboard.cluster_or_demo import ClusterConnection
from streamgrid.dashboard.components import widgets
from streamgrid.dashboard.components.graph import Edge
from streamgrid.dashboard.composer import checker
from streamgrid.dashboard.composer.canvas import Canvas
from streamgrid.dashboard.composer.checker import CheckerProcess
from streamgrid.dashboard.composer.draft import Draft
from streamgrid.dashboard.composer.problems import ProblemList
from streamgrid.dashboard.composer.settings_panel import Selection, SettingsPanel, task_summaries
from streamgrid.dashboard.pages.page_frame import Page
from streamgrid.errors import ConfigError
from streamgrid.pipeline.yaml.document import Problem

_STYLE = Path(__file__).with_name("style.css")
_CHECK_EVERY, _LOOK_EVERY, _SLOW = 0.25, 1.0, 3.0
_WAITING = "Still checking, which imports your modules…"


class ComposePage(Page):
    SECTION = "Compose"
    NEEDS_CLUSTER = False

    def __init__(
        self, connection: ClusterConnection, draft: Draft, process: CheckerProcess
    ) -> None:
        self._draft = draft
        self._process = process
        self._selection: Selection = None
        self._problem_list = ProblemList(draft, process)
        self._problems: list[Problem] = []
        """The problems that are shown now."""
        self._shown: str | None = None
        self._file: tuple[Path, int] | None = None
        self._form_is_stale = False
        """The YAML has changed since the form and the graph were drawn."""
        super().__init__(connection)

    def build(self) -> None:
        ui.add_css(_STYLE)
        with widgets.row():
            self._path = ui.input("File", value=str(self._draft.path))
            self._path.props("dense outlined").classes("grow file")
            self._unsaved = widgets.note("unsaved", "pill pending")
            widgets.button("New", lambda: self._replace_draft(with_file=False))
            widgets.button("Open", lambda: self._replace_draft(with_file=True))
            widgets.button("Save", self._save)
            widgets.button("Undo", lambda: self._edit(self._draft.undo))
            widgets.button("Run", self._run, main=True)
        with ui.element().classes("composer"):
            with widgets.card("palette", "Add a task"):
                self._build_palette(task_summaries())
            with widgets.card("drawing"):
                with widgets.row():
                    ui.label("Graph").classes("title grow")
                    widgets.button("Pipeline settings", lambda: self._select(None)).props("dense")
                self._canvas = Canvas(self._draft, self._select, self._join)
                with ui.element().classes("problems stack"):
                    self._waiting = widgets.Text(style="muted")
                    self._problem_text = widgets.Text(style="bad")
                with widgets.row() as self._again:
                    widgets.button("Check again", self._problem_list.recheck).props("dense")
                self._again.visible = False
            with widgets.card("settings"):
                self._settings = SettingsPanel(
                    self._draft, self._process, self._redraw, self._on_renamed, self._edit
                )
            with widgets.card("yaml", "YAML"):
                self._editor_frame = ui.element()
        ui.timer(_CHECK_EVERY, self._sync_with_draft)
        ui.timer(_CHECK_EVERY, self._check_changes)
        ui.timer(_LOOK_EVERY, self._problem_list.watch_modules)

    async def refresh(self, client: AsyncClient) -> None:
        workers = self._problem_list.workers = await client.workers()
        self._settings.workers = [worker.name for worker in workers]

    def _build_palette(self, types: dict[str, str]) -> None:
        def add(uses: str) -> object:
            return self._edit(partial(self._draft.add_task, uses)) if uses else None

        with ui.element().classes("types"):
            for uses, summary in types.items():
                button = widgets.button(uses, partial(add, uses)).props("dense flat align=left")
                button.props(remove="outline").props["title"] = summary
        own = ui.input("module:name").props("dense outlined hint='Your own; then Enter'")
        own.on("keydown.enter", lambda: add(own.value.strip()), [])

    def _build_editor(self) -> None:
        """Each file gets a new editor, or Ctrl-Z would bring back the text of the one before."""
        with self._editor_frame.clear():
            self._editor = ui.codemirror(self._draft.text, language="YAML", indent="  ")
        # The editor's own event has only what changed, in a text that we may just have replaced.
        whole = f"() => emit(getElement({self._editor.id}).editor.state.doc.toString())"
        self._editor.on("update:value", lambda e: self._on_yaml(e.args), js_handler=whole)

    # Keeping the parts in step.

    async def _select(self, selection: Selection) -> None:
        is_there = selection in self._draft.tasks or selection in self._draft.edges
        self._selection = selection if is_there else None
        self._redraw()
        await self._settings.show(self._selection)
        self._show_problems()

    async def _edit(self, change: Callable[[], Selection]) -> None:
        with self.reporting():
            await self._select(change() or self._selection)

    def _on_renamed(self, name: str) -> None:
        self._selection = name

    def _on_yaml(self, text: str) -> None:
        earlier = self._draft.data
        self._draft.set_text(text)
        self._form_is_stale |= self._draft.data != earlier
        self._editor.value = self._shown = text

    def _redraw(self) -> None:
        if self._file != (file := (self._draft.path, self._draft.openings)):
            self._path.value, self._file = str(self._draft.path), file
            self._build_editor()
        self._editor.value = self._shown = self._draft.text
        self._unsaved.visible = not self._draft.is_saved
        self._show_problems()

    def _show_problems(self) -> None:
        problems = self._problems = self._problem_list.problems
        lines = (f"line {each.line}: " * bool(each.line) + each.message for each in problems)
        self._problem_text.show("\n".join(lines))
        self._again.visible = bool(problems)
        self._settings.form.show(problems)
        self._canvas.show(self._selection, problems)

    async def _sync_with_draft(self) -> None:
        draft = self._draft
        self._unsaved.visible = not draft.is_saved
        if self._form_is_stale or ((draft.path, draft.openings), draft.text) != (
            self._file,
            self._shown,
        ):
            self._form_is_stale = False
            background_tasks.create(self._select(self._selection))  # it may wait for an import
            self._redraw()
        elif self._problems != self._problem_list.problems:
            self._show_problems()

    async def _check_changes(self) -> None:
        if self._problem_list.is_due(local=self.connection.is_embedded):
            await self._check()
            background_tasks.create(self._follow_type())  # it may wait for an import

    async def _follow_type(self) -> None:
        await self._settings.follow_type()
        self._show_problems()

    async def _check(self) -> checker.CheckResult:
        notice = asyncio.get_running_loop().call_later(_SLOW, self._waiting.show, _WAITING)
        try:
            return await self._problem_list.check(local=self.connection.is_embedded)
        finally:
            notice.cancel()
            self._waiting.show(None)
            self._show_problems()

    # What the user asks for.

    async def _join(self, producer: str, consumer: str, *, by_value: bool) -> None:
        def join() -> Selection:
            self._draft.connect(Edge(producer, consumer, option), output)
            return consumer

        option = output = None
        with self.reporting():
            if by_value:
                uses = str(self._draft.tasks[consumer].get("uses"))
                schema = await self._settings.schema_of(uses)
                if not (options := [*schema.get("properties", ())]):
                    raise ConfigError(f"{consumer} has no option that could take a result")
                question = f"Which option of {consumer} is to get the result of {producer}?"
                if (option := await widgets.choose(question, options)) is None:
                    return
            elif outputs := self._draft.outputs_of(producer):
                question = f"Which output of {producer} is to go to {consumer}?"
                if (output := await widgets.choose(question, outputs)) is None:
                    return
            await self._edit(join)

    async def _replace_draft(self, *, with_file: bool) -> None:
        with self.reporting():
            draft = self._draft
            replace = partial(draft.open, self._named_file()) if with_file else draft.new
            if draft.is_saved or await widgets.confirm("Drop the changes that are not saved?"):
                replace()
                await self._select(None)

    async def _save(self) -> None:
        with self.reporting():
            path = self._named_file()
            self._refuse_rejected_input()
            question = f"{path} holds something other than what was opened. Replace it?"
            if not self._draft.would_overwrite(path) or await widgets.confirm(question):
                self._draft.save(path)
                self._redraw()
                ui.notify("Saved")

    async def _run(self) -> None:
        with self.reporting():
            self._refuse_rejected_input()
            pipeline, problems = await self._check()
            if pipeline is None:
                raise ConfigError(f"It cannot run yet: {problems[0].message}")
            shortages = "".join(f"{each.message}\n" for each in self._problem_list.shortages())
            if shortages and not await widgets.confirm(f"{shortages}\nRun it anyway, and wait?"):
                return
            ui.navigate.to(f"/jobs/{await submit_loaded(self.connection.client, pipeline)}")

    def _refuse_rejected_input(self) -> None:
        if first := next(self._problem_list.rejections(), None):
            raise ConfigError(f"Mend this first: {first.message}")

    def _named_file(self) -> Path:
        if not (name := self._path.value.strip()) or "\0" in name:
            raise ConfigError("give the path of a file on the dashboard's machine")
        return Path(os.path.expanduser(name))

"""The draft's graph, on which tasks are selected and joined."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

from nicegui import ui

from streamgrid.dashboard.components import graph_layout, widgets
from streamgrid.dashboard.components.graph import Box, Caption, Edge, Graph
from streamgrid.dashboard.composer.draft import Draft
from streamgrid.dashboard.composer.problems import places_of
from streamgrid.dashboard.composer.settings_panel import Selection
from streamgrid.pipeline.yaml.document import Problem

_PORTS = {"stream": "its output", "value": "its result"}


class JoinHandler(Protocol):
    async def __call__(self, producer: str, consumer: str, *, by_value: bool) -> None: ...


class Canvas:
    """An edge is dragged from a port to a task, or made with a click on each."""

    def __init__(
        self, draft: Draft, select: Callable[[Selection], Awaitable[None]], join: JoinHandler
    ) -> None:
        self._draft = draft
        self._select = select
        self._join = join
        self._from: tuple[str, str] | None = None
        self._hint = widgets.Text(style="muted")
        self._graph = Graph(self._on_box, select, self._add_ports)

    def show(self, selection: Selection, problems: Sequence[Problem]) -> None:
        places = (place for problem in problems for place in places_of(problem))
        faulty = {place[1] for place in places if place[:1] == ("tasks",) and place[1:]}
        edges = self._draft.edges
        circular = graph_layout.on_cycles([edge[:2] for edge in edges])

        def box(name: str) -> Box:
            task = self._draft.tasks[name]
            place = "on any worker"
            if isinstance(labels := task.get("labels"), dict) and labels:
                place = "on " + ", ".join(f"{key}={value}" for key, value in labels.items())
            place = f"on {task['worker']}" if task.get("worker") else place
            style = "failed" * (name in faulty) + " selected" * (name == selection)
            return Box(str(task.get("uses", "")), place, style)

        def caption(edge: Edge) -> Caption:
            style = "selected" if edge == selection else "broken" * (edge[:2] in circular)
            return Caption(
                edge.option or ", ".join(self._draft.outputs_on(edge)) or "stream", style
            )

        boxes = {name: box(name) for name in self._draft.tasks}
        self._graph.show(boxes, {edge: caption(edge) for edge in edges})
        self._prompt()

    def _prompt(self) -> None:
        if self._from and self._from[0] in self._draft.tasks:
            name, port = self._from
            self._hint.show(f"Now choose the task that takes {_PORTS[port]} from {name}.")
            return
        self._from = None
        self._hint.show(
            "To join two tasks, drag a port to the other, or click one and then the other."
            if self._draft.tasks
            else "Add tasks from the palette, or open a file."
        )

    def _add_ports(self, name: str, box: ui.element) -> None:
        box.on("dragover.prevent", js_handler="() => {}")
        box.on("drop.prevent", partial(self._on_box, name), [])
        with ui.element().classes("ports"):
            for port, meaning in _PORTS.items():
                with ui.element("button").classes(f"port {port}").props("draggable=true") as button:
                    ui.label(port)
                button.props["title"] = f"Give {meaning} to another task"
                button.on("click", partial(self._begin, name, port), [])
                button.on("dragstart", partial(self._begin, name, port), [])

    def _begin(self, name: str, port: str) -> None:
        self._from = name, port
        self._prompt()

    async def _on_box(self, name: str) -> None:
        begun, self._from = self._from, None
        self._prompt()
        if begun and begun[0] != name:
            await self._join(begun[0], name, by_value=begun[1] == "value")
        else:
            await self._select(name)

"""One job: its graph, its flow, why it is no faster, and the means to steer it."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from nicegui import ui

from streamgrid.client import AsyncClient
from streamgrid.client.async_client import ask
from streamgrid.dashboard.cluster_or_demo import ClusterConnection
from streamgrid.dashboard.components import widgets
from streamgrid.dashboard.components.charts import Chart
from streamgrid.dashboard.components.graph import Edge, Graph
from streamgrid.dashboard.components.job_graph import graph_of, members_of
from streamgrid.dashboard.components.widgets import Cell, Text
from streamgrid.dashboard.pages.page_frame import Fallback, Page
from streamgrid.errors import StreamgridError, printable
from streamgrid.protocol import client_messages as m
from streamgrid.protocol import path_text, status_text
from streamgrid.protocol.status import (
    MAX_SINKS_APART,
    Decision,
    JobStatus,
    Limit,
    Quantity,
    Sample,
    TaskOutline,
    TaskState,
)
from streamgrid.units import format_duration, format_size

_MOVES, _PATHS = 8, 100
_WHY_EVERY = 2.0
_MAX_RESULT = 500
_DECISIONS, _STAYS = 15, 3
"""How many decisions are shown, and how many may be to stay, which is decided all the time."""


class JobPage(Page):
    def __init__(self, connection: ClusterConnection, job: str) -> None:
        self._job = job
        self._status: JobStatus | None = None
        self._outline: dict[str, TaskOutline] = {}
        self._is_endless = False
        self._limit: Limit | None = None
        self._cursor: int | None = None
        super().__init__(connection)

    def build(self) -> None:
        with widgets.row():
            self._name = Text(style="heading")
            self._state, self._facts = ui.label(), Text(style="muted grow")
            with widgets.row():
                self._stop_button = widgets.button("Stop", self._stop)
                self._cancel_button = widgets.button("Cancel", self._cancel)
        self._error = Text(style="card code bad")
        self._remarks = Text(style="card banner")
        with ui.element().classes("columns"):
            with ui.element().classes("stack"), widgets.card(title="Tasks"):
                self._graph = Graph(self._select, self._open_link)
                self._task = TaskPanel(self, self._redraw)
            with ui.element().classes("stack"):
                with widgets.card("why", "Why") as self._why_card:
                    self._why = widgets.LabelledLines()
                    self._why.show(["limit: looking…"])
                with widgets.card(title="Flow"):
                    self._chart = Chart()
                    self._moves = Text(style="moves")
        with widgets.card("paths", "Paths") as self._paths_card:
            self._paths_card.visible = False
            self._paths = widgets.LiveTable([each.capitalize() for each in path_text.HEADINGS])
        with widgets.card(title="Decisions"):
            self._decisions = Decisions()
        with widgets.card():
            self._log = widgets.Log()
        ui.timer(_WHY_EVERY, self._explain)

    async def refresh(self, client: AsyncClient) -> None:
        zone = await self.zone()
        status = await client.status(self._job)
        self._job = status.id
        if self._status is None and status.state.ended:
            self._chart.show_all()
        outline = (await ask(client, m.GetOutline(status.id), m.OutlineReply)).tasks
        self._status, self._outline = status, outline
        self._show_status(status)
        self._show_paths(status)
        self._redraw()
        latest = m.ListDecisions(status.id, _DECISIONS, _STAYS)
        self._decisions.show((await ask(client, latest, m.DecisionsReply)).decisions)
        await self._show_flow(client, status)
        page = await ask(client, m.GetLog(status.id, self._cursor, widgets.LOG_LINES), m.LogReply)
        self._cursor = page.cursor
        self._log.extend(status_text.describe_line(line, zone) for line in page.lines)

    def _show_status(self, status: JobStatus) -> None:
        if not self._name.text:
            ui.page_title(f"{status.name} - streamgrid")
        self._name.show(status.name)
        self._state.text = status.state
        self._state.classes(replace=f"pill {status.state}")
        elapsed = format_duration(status.elapsed if status.state.ended else round(status.elapsed))
        timeliness = status_text.describe_timeliness(*status.tasks.values())
        facts = status.id, elapsed, f"scheduler {status.scheduler}", timeliness
        self._facts.show(" · ".join(filter(None, facts)))
        self._stop_button.visible = not status.state.ended
        self._why_card.visible &= not status.state.ended
        self._cancel_button.visible = (
            not status.state.ended or status.resumable or status.undelivered
        )
        self._is_endless = status.endless
        self._error.show(status.error)
        remarks = [f"Waiting for {status.waiting_for}"] if status.waiting_for else []
        remarks += (f"Warning: {warning}" for warning in status.warnings)
        remarks += [f"To go on: streamgrid submit FILE --resume {status.id}"] * status.resumable
        self._remarks.show("\n".join(remarks))
        events = [
            (move.at, status_text.describe_move(move)) for move in status_text.moves_of(status)
        ]
        events += [(each.at, status_text.describe_recovery(each)) for each in status.recoveries]
        latest = [text for _, text in sorted(events, reverse=True)[:_MOVES]]
        self._moves.show("\n".join([*status_text.describe_copies(status), *latest]))

    def _show_paths(self, status: JobStatus) -> None:
        rows = [*islice(path_text.rows(status), _PATHS)]
        self._paths_card.visible = bool(rows)
        self._paths.show(
            (stream, name, widgets.state(state), *figures, Cell(remark, style="remark"))
            for stream, name, state, *figures, remark in rows
        )

    def _redraw(self) -> None:
        if status := self._status:
            limit = None if status.state.ended else self._limit
            self._task.show(status, self._outline)
            self._graph.show(*graph_of(status, self._outline, limit, self._task.name))

    async def _show_flow(self, client: AsyncClient, status: JobStatus) -> None:
        last, began = self._chart.last, status.submitted_at
        since = began + status.elapsed - last if last else began

        async def history(quantity: Quantity) -> list[Sample]:
            request = m.GetHistory(quantity, None if status.state.ended else last)
            samples = (await ask(client, request, m.HistoryReply)).samples
            return [sample for sample in samples if sample.time >= since]

        sinks = [*dict.fromkeys(task.group for task in self._outline.values() if task.is_sink)]
        together = f"into the {len(sinks)} sinks together" if len(sinks) > 1 else "into the sink"
        flows = {
            "out of the sources": await history(Quantity("emitted", status.id)),
            together: await history(Quantity("delivered", status.id)),
        }
        for sink in sinks if 1 < len(sinks) <= MAX_SINKS_APART else ():
            flows[f"into {sink}"] = await history(Quantity("delivered", status.id, sink))
        checkpoints = [each.time for each in await history(Quantity("checkpoint", status.id))]
        moves = [(began + each.at, f"{each.task} to {each.target}") for each in status.migrations]
        restarts = [(began + each.at, "restart") for each in status.recoveries]
        recent = ([mark for mark in marks if mark[0] >= since] for marks in (moves, restarts))
        self._chart.show_flow(flows, checkpoints, *recent)

    async def _explain(self) -> None:
        """Asks `why` apart from the refresh, since the answer can take a few seconds."""
        if not (self._status and self._status.state.ended):
            with suppress(StreamgridError):  # the refresh shows it
                explanation = await self.connection.client.why(self._job)
                self._limit = explanation.limit
                _headline, *points = explanation.lines
                self._why.show(points)
                self._why_card.visible = bool(points) and not explanation.state.ended

    def _select(self, box: str) -> None:
        self._task.select(members_of(self._outline)[box])

    def _open_link(self, edge: Edge) -> None:
        assert self._status
        members = members_of(self._outline)
        source, target = (self._status.tasks[members[end][0]].worker for end in edge[:2])
        if source and target and edge.option is None:
            subject = f"worker={source}" if source == target else f"from={source}&to={target}"
            ui.navigate.to(f"/resources?{subject}")

    async def _stop(self) -> None:
        async def stop(client: AsyncClient, *, now: bool = False) -> str:
            return status_text.headline(await client.stop(self._job, now=now))

        cost = "If it is stopped at once, what it did since its latest checkpoint is done again."
        at_once = Fallback("Stop at once", cost, partial(stop, now=True))
        await self.act(stop, "Save the job and halt it? It can be resumed later.", at_once)

    async def _cancel(self) -> None:
        async def cancel(client: AsyncClient, *, discard: bool = False) -> str:
            return status_text.headline(await client.cancel(self._job, discard=discard))

        if self._is_endless:
            cost = "Discarding ends it at once, and loses what it has not delivered."
            discard = Fallback("Discard", cost, partial(cancel, discard=True))
            await self.act(cancel, "Deliver what the job has taken, and end it for good?", discard)
        else:
            question = "End the job for good, and remove its checkpoints and unfinished output?"
            await self.act(cancel, question)


class TaskPanel:
    """The selected task, and the buttons that act on it."""

    def __init__(self, page: Page, redraw: Callable[[], None]) -> None:
        self._page = page
        self._redraw = redraw
        self._job = self._worker = ""
        self._hint = widgets.note("Select a task for more, or a flow for its link.")
        with ui.element().classes("stack panel") as self._panel:
            self._instance = ui.select([], label="Instance", on_change=redraw).props(
                "dense outlined"
            )
            self._facts, self._note = Text(), Text(style="warn")
            with widgets.row() as self._moving:
                self._target = (
                    ui.select([], label="Move to").props("dense outlined").classes("grow")
                )
                widgets.button("Migrate", self._migrate, main=True)
            with widgets.row() as self._actions:
                self._drain = widgets.button("", lambda: page.drain(self._worker))
                widgets.button("Sample its data", self._tap)
            self._sample = Text(style="code")
        self._panel.visible = False

    @property
    def name(self) -> str | None:
        name: str | None = self._instance.value
        return name

    def select(self, instances: list[str]) -> None:
        self._instance.set_options(instances, value=instances[0])
        self._instance.visible = len(instances) > 1
        self._panel.visible, self._hint.visible = True, False
        self._sample.show("")
        self._redraw()

    def show(self, status: JobStatus, outline: Mapping[str, TaskOutline]) -> None:
        if (name := self.name) is None or name not in status.tasks:
            return
        task, destinations = status.tasks[name], list(outline[name].destinations)
        self._job, self._worker = status.id, task.worker or ""
        facts = [f"{name}: {format_size(task.bytes_in)} in, {format_size(task.bytes_out)} out"]
        if task.progress and task.progress.total:
            facts.append(f"{task.progress.done / task.progress.total:.0%} done")
        facts += filter(None, [status_text.describe_timeliness(task)])
        facts += [f"{task.rejected} rejected"] * bool(task.rejected)
        facts += [f"{task.late} late"] * bool(task.late)
        facts += [f"returned {_format_result(task.result)}"] * (task.result is not None)
        self._facts.show(" · ".join(facts))
        is_running = self._actions.visible = task.state is TaskState.RUNNING
        stays = "It cannot move, or has nowhere to go." * (is_running and not destinations)
        self._note.show(task.note or stays)
        self._moving.visible, self._drain.text = bool(destinations), f"Drain {task.worker}"
        if self._target.options != destinations:
            self._target.set_options(destinations)

    async def _migrate(self) -> None:
        async def migrate(client: AsyncClient) -> str:
            if not (name and target):
                return "Choose a worker first."
            move = await client.migrate(self._job, name, target)
            return status_text.describe_move(move) if move else f"{name} is already on {target}"

        name, target = self.name, self._target.value
        await self._page.act(migrate)

    async def _tap(self) -> None:
        with self._page.reporting():
            self._sample.show("Waiting for data…")
            client, name, sample = self._page.connection.client, self.name or "", ""
            try:
                records = await client.tap(self._job, name, count=3, timeout=5)
                lines = [json.dumps(record, ensure_ascii=False) for record in records]
                sample = "\n".join(lines) or "Nothing passed."
            finally:
                if self.name == name:
                    self._sample.show(sample)


def _format_result(result: object) -> str:
    try:
        return f"{result!r:.{_MAX_RESULT}}"
    except ValueError:  # Python's limit on digits
        return "a number that is too long to show"


class Decisions:
    """The scheduler's decisions, newest first. Each opens to show its candidates."""

    def __init__(self) -> None:
        self._none = widgets.note("Its scheduler has decided nothing.")
        self._list = ui.element().classes("decisions")
        self._shown: dict[tuple[float, str], tuple[ui.expansion, widgets.Text]] = {}

    def show(self, decisions: Sequence[Decision]) -> None:
        wanted = {(each.at, each.task): each for each in decisions}
        for key in self._shown.keys() - wanted.keys():
            if not self._shown[key][0].value:  # it is being read
                self._shown.pop(key)[0].delete()
        for key, decision in wanted.items():
            if key not in self._shown:
                with self._list, ui.expansion().props("dense") as entry:
                    self._shown[key] = entry.classes(decision.action), widgets.Text()
                entry.move(target_index=0)
            entry, grounds = self._shown[key]
            entry.text = printable(
                f"{format_duration(key[0])}: {status_text.describe_verdict(decision)}"
            )
            grounds.show(
                "\n".join(status_text.describe_grounds(decision)) or "It named no candidates."
            )
        self._none.visible = not self._shown

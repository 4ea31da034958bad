"""Workers and links: how they stand, how they have been, and what is expected of them."""

from statistics import fmean

from nicegui import ui

from streamgrid.client import AsyncClient
from streamgrid.client.async_client import ask
from streamgrid.dashboard.cluster_or_demo import ClusterConnection
from streamgrid.dashboard.components import widgets
from streamgrid.dashboard.components.charts import Chart
from streamgrid.dashboard.components.link_matrix import NO_MATCH, LinkMatrix
from streamgrid.dashboard.components.widgets import Cell, Text
from streamgrid.dashboard.pages.page_frame import NO_WORKER, Page
from streamgrid.errors import listing
from streamgrid.protocol import status_text
from streamgrid.protocol.client_messages import MAX_WORKERS_TO_MEASURE, GetHistory, HistoryReply
from streamgrid.protocol.status import LinkStatus, Quantity, WorkerState, WorkerStatus
from streamgrid.units import format_duration, format_rate


class ResourcesPage(Page):
    SECTION = "Resources"

    def __init__(self, connection: ClusterConnection, source: str, target: str) -> None:
        self._chosen = source, target
        """The two ends of a link, or a worker and an empty string."""
        super().__init__(connection)

    def build(self) -> None:
        with widgets.card("history") as self._history:
            with widgets.row():
                self._subject = Text(style="title grow")
                self._drain = widgets.button("Drain", lambda: self.drain(self._chosen[0]))
                self._undo = widgets.button(
                    "Undo drain", lambda: self.drain(self._chosen[0], undo=True)
                )
            self._facts = Text()
            self._chart = Chart()
        with widgets.card() as self._bandwidth:
            with widgets.row():
                ui.label("Bandwidth").classes("title grow")
                self._filter = ui.input("Filter workers").props("dense outlined clearable")
                self._measuring = widgets.button("Measure all", self._measure)
            self._matrix = LinkMatrix(self._choose)
        with widgets.card(title="Workers"):
            self._nobody = Text(style="muted")
            self._workers = widgets.LiveTable(
                (
                    "Name",
                    "State",
                    "Busy cores",
                    "Sending",
                    "Receiving",
                    "This month",
                    "Labels",
                    "Tasks",
                ),
            )
        with widgets.card("uplinks", "Uplinks") as self._uplinks_card:
            self._uplinks_card.visible = False
            self._uplinks = widgets.LiveTable(
                ("Worker", "Uplink", "State", "Sending", "Receiving", "This month", "")
            )

    async def refresh(self, client: AsyncClient) -> None:
        everyone, links = await client.workers(), await client.links()
        words = (self._filter.value or "").lower().split()
        workers = [w for w in everyone if any(word in w.name.lower() for word in words or [""])]
        self._bandwidth.visible = bool(everyone)
        self._measuring.visible = 1 < len(everyone) <= MAX_WORKERS_TO_MEASURE
        names = [worker.name for worker in everyone]
        self._matrix.show(names, [worker.name for worker in workers], links, self._chosen)
        self._nobody.show("" if workers else NO_MATCH if everyone else NO_WORKER)
        self._workers.show(
            (
                Cell(worker.name, f"/resources?worker={worker.name}"),
                widgets.state(worker.state),
                status_text.describe_load(worker),
                *status_text.describe_traffic(worker.traffic),
                ", ".join(map("=".join, worker.labels.items())),
                Cell(listing(status_text.duties(worker), 4), style="remark"),
            )
            for worker in workers
        )
        self._uplinks_card.visible = any(worker.uplinks for worker in workers)
        self._uplinks.show(
            (worker, device, widgets.state(state), *traffic, Cell(remark, style="remark"))
            for worker, device, state, *traffic, remark in status_text.uplink_rows(workers)
        )
        source, target = self._chosen
        self._history.visible = bool(source)
        worker = next((each for each in everyone if (each.name, "") == self._chosen), None)
        self._drain.visible = bool(worker and worker.state is WorkerState.UP)
        self._undo.visible = bool(worker and worker.state is WorkerState.DRAINING)
        if source:
            quantity = Quantity("bandwidth" if target else "load", source, target)
            history = await ask(client, GetHistory(quantity, self._chart.last), HistoryReply)
            link = next(
                (each for each in links if (each.source, each.target) == quantity[1:]), None
            )
            self._subject.show(
                f"The link from {source} to {target}" if target else f"The CPU of {source}"
            )
            self._facts.show(
                _about_link(link, history) if target else _about_worker(worker, history)
            )
            self._chart.show_forecast(history, is_load=not target)

    async def _choose(self, source: str, target: str) -> None:
        self._chosen = source, target
        with self.reporting():
            ui.navigate.history.replace(f"resources?from={source}&to={target}")
            await self.refresh(self.connection.client)
            ui.run_javascript("scrollTo({top: 0, behavior: 'smooth'})")

    async def _measure(self) -> None:
        async def measure(client: AsyncClient) -> str:
            return f"{len(await client.links(measure=True))} links are known"

        await self.act(measure, "Probe every link that no job is using? Each takes a few MB.")


def _about_link(link: LinkStatus | None, history: HistoryReply) -> str:
    facts = [_outlook(history, format_rate(fmean(history.course or [0])))]
    if link and link.bandwidth is not None:
        age = format_duration(round(link.age or 0))
        facts.append(f"measured {format_rate(link.bandwidth)}, {age} ago")
    if link and link.round_trip is not None:
        facts.append(f"round trip {link.round_trip * 1000:.1f} ms")
    if link and link.flow:
        facts.append(f"carrying {format_rate(link.flow)}")
    if link and link.error:
        facts.append(f"its latest probe failed: {link.error}")
    return " · ".join(facts)


def _about_worker(worker: WorkerStatus | None, history: HistoryReply) -> str:
    if worker is None:
        return "There is no such worker."
    outlook = _outlook(history, f"{fmean(history.course or [0]):.1f} of {worker.cores} cores busy")
    return f"{outlook} · {worker.state} · {worker.address or 'dials out'}"


def _outlook(history: HistoryReply, figure: str) -> str:
    if not history.course:
        return "No forecast, since it has not been measured"
    band = "with no error known yet" if history.error is None else f"± {history.error:.0%}"
    return f"Forecast {figure} {band}"

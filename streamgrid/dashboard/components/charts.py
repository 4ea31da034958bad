"""Charts of a quantity over time."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, cycle
from typing import Any

from nicegui import ui

from streamgrid.dashboard.components.widgets import ACCENT
from streamgrid.protocol.client_messages import HistoryReply
from streamgrid.protocol.status import THINNING, Sample

SPANS = {120: "2 min", 600: "10 min", 3600: "1 h", 0: "All"}
_GREY, _ORANGE, _RED, _GREEN = "#8a94a3", "#c26a00", "#c0332b", "#1d7f4e"
_SINK_COLOURS = (ACCENT, "#7b3fb0", "#0f8b99", "#b8357f", "#6d7a12", "#1c2430")
_UNITS = ((1e9, "GB/s"), (1e6, "MB/s"), (1e3, "KB/s"), (1, "B/s"))
_LABELLED_MARKS = 5
_FLOW_EVERY, _LOAD_EVERY = 1.0, 10.0
_ZONE = "Intl.DateTimeFormat().resolvedOptions().timeZone"

_EchartSeries = dict[str, Any]


class Chart:
    def __init__(self) -> None:
        self._span = ui.toggle(SPANS, value=120).props(
            "dense no-caps unelevated padding='2px 10px'"
        )
        self._chart = ui.echart(_options("", []), renderer="svg").classes("chart")

    @property
    def last(self) -> float | None:
        """How many seconds the user wants to see."""
        return self._span.value or None

    def show_all(self) -> None:
        self._span.value = 0

    def show_flow(
        self,
        flows: Mapping[str, Sequence[Sample]],
        checkpoints: Iterable[float],
        moves: Sequence[tuple[float, str]],
        restarts: Sequence[tuple[float, str]],
    ) -> None:
        scale, unit = _unit(sample.value for samples in flows.values() for sample in samples)
        colours = chain([_GREY], cycle(_SINK_COLOURS))
        series = [
            _line(name, samples, scale, next(colours), _FLOW_EVERY)
            for name, samples in flows.items()
            if samples
        ]
        ticks = {"type": "scatter", "symbol": "rect", "symbolSize": [1.5, 8], "color": _GREEN}
        series.append(
            ticks
            | {
                "name": "checkpoints",
                "data": [[at * 1e3, 0] for at in checkpoints],
                "tooltip": {"show": False},
            }
        )
        series += [_marks("moves", moves, _ORANGE), _marks("restarts", restarts, _RED)]
        self._show(unit, series)

    def show_forecast(self, history: HistoryReply, *, is_load: bool) -> None:
        """Shows a load or a bandwidth. The band is the forecast, give or take its recent error."""
        course = [Sample(history.now + n, value) for n, value in enumerate(history.course)]
        values = (sample.value for sample in (*history.samples, *course))
        scale, unit = (1, "cores") if is_load else _unit(values)
        series = [
            _line("measured", history.samples, scale, ACCENT, _LOAD_EVERY if is_load else math.inf)
            | {"showSymbol": True, "symbolSize": 4},
            _line("forecast", course, scale, _ORANGE) | {"lineStyle": {"type": "dashed"}},
        ]
        if error := history.error:
            floor = [Sample(at, value * max(0, 1 - error)) for at, value in course]
            depth = [Sample(at, value * (error + min(error, 1))) for at, value in course]
            band = {"stack": "band", "lineStyle": {"opacity": 0}, "tooltip": {"show": False}}
            series.append(_line("", floor, scale, _ORANGE) | band)
            series.append(_line("error band", depth, scale, "#f0c48e") | band | {"areaStyle": {}})
        self._show(unit, series)

    def _show(self, unit: str, series: list[_EchartSeries]) -> None:
        if self._chart.options != (options := _options(unit, series)):
            self._chart.options.update(options)
            self._chart.update()


def _options(unit: str, series: list[_EchartSeries]) -> dict[str, Any]:
    shown = [each for each in series if each["name"] and (each["data"] or each.get("markLine"))]
    return {
        "animation": False,
        "grid": {"left": 44, "right": 16, "top": 32, "bottom": 84},
        "legend": {
            "type": "scroll",
            "bottom": 0,
            "itemWidth": 16,
            "data": [each["name"] for each in shown],
        },
        "tooltip": {"trigger": "axis", "renderMode": "richText", "confine": True},  # never HTML
        "xAxis": {
            "type": "time",
            "axisLabel": {"hideOverlap": True},
            ":name": _ZONE,
            "nameLocation": "middle",
            "nameGap": 28,
        },
        "yAxis": {"type": "value", "name": unit, "min": 0},
        "series": series,
    }


def _unit(rates: Iterable[float]) -> tuple[float, str]:
    peak = max(rates, default=0)
    return next((unit for unit in _UNITS if peak >= unit[0]), _UNITS[-1])


def _line(
    name: str, samples: Iterable[Sample], scale: float, colour: str, every: float = math.inf
) -> _EchartSeries:
    """Samples are due `every` so many seconds. The line is broken where several are missing."""
    data: list[tuple[int, float | None]] = []
    samples = list(samples)
    now = max([time.time(), *(at for at, _ in samples)])  # our clock may be behind theirs
    previous = None
    for at, value in samples:
        if previous is not None:
            spacing = max([every, *(span for age, span in THINNING if now - previous > age)])
            if at - previous > 3 * spacing:
                data.append((round((previous + at) / 2 * 1e3), None))
        data.append((round(at * 1e3), round(value / scale, 3)))
        previous = at
    return {"name": name, "type": "line", "data": data, "color": colour, "showSymbol": False}


def _marks(name: str, marks: Sequence[tuple[float, str]], colour: str) -> _EchartSeries:
    label = {
        "show": len(marks) <= _LABELLED_MARKS,
        "formatter": "{b}",
        "position": "end",
        "color": colour,
    }
    data = [{"xAxis": at * 1e3, "name": text} for at, text in marks]
    lines = {"symbol": "none", "silent": True, "label": label, "data": data} if data else None
    return {"name": name, "type": "line", "data": [], "color": colour, "markLine": lines}

"""Flow over time on one seed, in a panel for each scheduler."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.paper.results import UNTHROTTLED, Results, Run
from benchmarks.paper.table import size_name

_FLOW = {"color": "#1f5fa8", "linewidth": 1.2}
_THROTTLED = {"color": "#f6c9a8", "linewidth": 0}
_MOVE = {"color": "#222222", "linewidth": 0.8, "linestyle": "--"}
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "streamgrid",
}


def runs_to_plot(results: Results, seed: int | None = None) -> list[Run]:
    """The runs of one seed at the largest size.

    By default it is the seed whose static time is the median, or the longer of the middle two.
    With no static runs, the next scheduler decides.
    """
    for size in reversed(results.sizes):
        groups = [
            results.of(size, name) for name in results.schedulers(size) if name != UNTHROTTLED
        ]
        if groups:
            ranked = sorted(groups[0], key=lambda run: run.elapsed)
            chosen = ranked[len(ranked) // 2].trial.seed if seed is None else seed
            return [run for runs in groups for run in runs if run.trial.seed == chosen]
    return []


def draw(runs: list[Run], *paths: Path) -> None:
    with rc_context(STYLE):
        figure = Figure(figsize=(8, 0.9 + 1.5 * len(runs)), layout="constrained")
        panels = figure.subplots(len(runs), sharex=True, sharey=True, squeeze=False)[:, 0]
        longest = max(run.elapsed for run in runs)
        for panel, run in zip(panels, runs, strict=True):
            _draw_run(panel, run, longest)
        highest = max(max(_flow(run, longest)[1]) for run in runs)
        trial = runs[0].trial
        panels[-1].set(xlim=(0, longest * 1.01), ylim=(0, highest * 1.35))
        panels[-1].set_xlabel(
            f"Seconds since submission ({size_name(trial.size)}, seed {trial.seed})"
        )
        legend = [
            Line2D([], [], label="Flow at the sink", **_FLOW),
            Patch(label="The relay in use is throttled", **_THROTTLED),
            Line2D([], [], label="Move, with the new relay", **_MOVE),
        ]
        figure.legend(handles=legend, loc="outside upper center", ncols=3, frameon=False)
        for path in paths:
            figure.savefig(path, dpi=110, metadata={"Date": None})


def _draw_run(panel: Axes, run: Run, longest: float) -> None:
    panel.set_title(f"{run.trial.scheduler}: {run.elapsed:.1f} s", loc="left", fontweight="bold")
    panel.set_ylabel("MB/s")
    for start, end in run.throttled():
        panel.axvspan(start, end, **_THROTTLED)
    panel.plot(*_flow(run, longest), **_FLOW)
    for move in run.moves:
        panel.axvline(move.time, **_MOVE)
    line, before = 0, -longest
    for time, relay in [(0, run.first_relay), *((move.time, move.target) for move in run.moves)]:
        line, before = 1 - line if time - before < longest / 30 else 0, time
        place, offset = (time, 1), (3, -9 - 9 * line)
        panel.annotate(relay or "", place, offset, ("data", "axes fraction"), "offset points")


def _flow(run: Run, longest: float) -> tuple[list[float], list[float]]:
    """Times, and the MB/s over a few samples around each, since the sink counts whole blocks."""
    times, rates = [0.0], [0.0]
    span = 2 if longest < 100 else 4
    for first, last in zip(run.samples, run.samples[span:], strict=False):
        if last.time > first.time:
            times.append((first.time + last.time) / 2)
            rates.append((last.delivered - first.delivered) / (last.time - first.time) / 1e6)
    return [*times, run.elapsed, run.elapsed], [*rates, rates[-1], 0.0]

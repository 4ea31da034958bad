"""The experiment's figures: as Markdown beside the paper's own, and against their targets."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import fmean, stdev

from benchmarks.harness import PAYLOAD, Targets
from benchmarks.paper.results import UNTHROTTLED, VIA, Results, Run
from streamgrid.units import format_size
from tests.testbed.cluster import MBIT_100

FULL_SIZES = (588 * 10**6, 2600 * 10**6)
FULL_SEEDS = range(1, 11)

_TIMES = ("Mean s", "Longest", "Shortest", "Std dev", "KB/s")
_PUBLISHED = (
    ("588 MB", "no", "682.8", "1160", "371", "230.0", "882"),
    ("588 MB", "yes", "455.5", "654", "294", "134.6", "1322"),
    ("2.6 GB", "no", "3130.5", "4959", "2475", "693.8", "858"),
    ("2.6 GB", "yes", "2106.9", "2855", "1524", "357.1", "1275"),
)


def markdown(results: Results) -> str:
    setup = results.setup
    header = ("File", "Scheduler", "Runs", *_TIMES, "Over unthrottled", "Moves", "Probes", "CPU")
    rows = [
        _row(results, size, name) for size in results.sizes for name in results.schedulers(size)
    ]
    failures = [f"- {describe(run)}" for run in results.runs if run.error]
    paragraphs = [
        f"Measured on the {setup.bed} bed, at scale {setup.scale:g}, on {setup.cores} cores:",
        _table(header, rows),
        "Moves are the mean for a run. Probes are a share of the payload. CPU is how busy the\n"
        "whole machine was, on average, during the run in which it was busiest.",
        *(["Failed, and left out above:", "\n".join(failures)] if failures else []),
        "Yoshinaga and Koide (2006), ten runs each, on links whose free speed they do not give.\n"
        "Without migration is `static`, and with it is `paper`:",
        _table(("File", "Migration", *_TIMES), _PUBLISHED),
    ]
    return "\n\n".join(paragraphs) + "\n"


def describe(run: Run) -> str:
    trial = run.trial
    outcome = run.error or f"{run.elapsed:.1f} s, {len(run.moves)} moves, CPU {_cpu(run):.0%}"
    return f"{size_name(trial.size)}, {trial.scheduler}, seed {trial.seed}: {outcome}"


def size_name(size: int) -> str:
    return format_size(size).replace(".0 ", " ")


def check(results: Results, targets: Targets) -> None:
    verified = sum(not run.error for run in results.runs)
    figure = f"{verified} of {len(results.runs)} copies verified"
    targets.check(0 < verified == len(results.runs), figure, "all")
    if results.setup.scale != 1:
        print("The other targets apply only at full size.")
        return
    if runs := results.of(FULL_SIZES[-1], VIA):
        _check_via(runs, targets)
    if all(run.trial.scheduler == VIA for run in results.runs):
        return
    for size in FULL_SIZES:
        _check_times(results, size, targets)
    if runs := results.of(FULL_SIZES[-1], "adaptive"):
        share = max(_probe_share(run) for run in runs)
        figure = f"adaptive's probes cost at most {share:.2%} of a 2.6 GB run"
        targets.check(share <= 0.02, figure, "at most 2%")
    if rates := [run.idle_rate for run in results.runs if run.idle_rate is not None]:
        figure = f"an idle worker sends and receives at most {max(rates):.0f} B/s"
        targets.check(max(rates) < 1000, figure, "under 1 KB/s")
    else:
        targets.check(False, "no idle cluster was measured", "under 1 KB/s a worker")


def _check_via(runs: list[Run], targets: Targets) -> None:
    """At most two relays are throttled at once, so the oracle always has a whole link."""
    oracle = runs[0].trial.size / (MBIT_100 * PAYLOAD)
    ratio, worst = _mean(runs) / oracle, max(run.elapsed for run in runs) / oracle
    figure = (
        f"2.6 GB with via, {len(runs)} runs: {_mean(runs):.1f} s, {ratio:.3f} of the one-relay "
        f"oracle's {oracle:.1f} s, at worst {worst:.3f}"
    )
    targets.check(ratio <= 0.28, figure, "at most 0.28")


def _check_times(results: Results, size: int, targets: Targets) -> None:
    name = size_name(size)
    free, static, paper, adaptive = (
        results.of(size, scheduler) for scheduler in (UNTHROTTLED, "static", "paper", "adaptive")
    )
    seeds = [{run.trial.seed for run in runs} for runs in (static, paper, adaptive)]
    common = set.intersection(*seeds)
    complete = len(common) >= len(FULL_SEEDS) and common == set.union(*seeds) and bool(free)
    figure = f"{name}: {len(common)} seeds under all three schedulers, {len(free)} unthrottled runs"
    targets.check(complete, figure, "the same ten, and a reference")
    if adaptive and free:
        excess = _mean(adaptive) / _mean(free) - 1
        targets.check(excess <= 0.03, f"{name}: adaptive is {excess:+.1%} over unthrottled", "3%")
    if len(adaptive) > 1 and len(static) > 1:
        ours, theirs = _deviation(adaptive), _deviation(static)
        figure = f"{name}: adaptive's std dev is {ours:.1f} s, static's {theirs:.1f} s"
        targets.check(ours <= theirs / 10, figure, "at most a tenth")


def _row(results: Results, size: int, scheduler: str) -> list[str]:
    runs, free = results.of(size, scheduler), results.of(size, UNTHROTTLED)
    times = [run.elapsed for run in runs]
    return [
        size_name(size),
        scheduler,
        str(len(runs)),
        *(f"{seconds:.1f}" for seconds in (_mean(runs), max(times), min(times))),
        f"{_deviation(runs):.1f}" if len(runs) > 1 else "",
        f"{size / _mean(runs) / 1000:.0f}",
        f"{_mean(runs) / _mean(free) - 1:+.1%}" if free and scheduler != UNTHROTTLED else "",
        f"{fmean(len(run.moves) for run in runs):.1f}",
        f"{fmean(map(_probe_share, runs)):.2%}",
        f"{max(map(_cpu, runs)):.0%}",
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", "---", *["--:"] * (len(header) - 2)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _mean(runs: list[Run]) -> float:
    return fmean(run.elapsed for run in runs)


def _deviation(runs: list[Run]) -> float:
    return stdev(run.elapsed for run in runs)


def _probe_share(run: Run) -> float:
    return run.probe_bytes / run.trial.size


def _cpu(run: Run) -> float:
    busy = sum(now.cpu_busy * (now.time - before.time) for before, now in pairwise(run.samples))
    return busy / run.elapsed

"""The paper's experiment: a file crosses one of six relays while both sites throttle at random.

Writes runs.json, table.md, flow.svg and flow.png. The runs that the flags select replace their
like in runs.json; all others there are kept, and are in the report too.
"""

import argparse
import os
import sys
import tempfile
from itertools import product
from pathlib import Path

import uvloop

from benchmarks.harness import Targets, side_by_side
from benchmarks.paper import plot
from benchmarks.paper.results import UNTHROTTLED, VIA, Results, Setup, Trial
from benchmarks.paper.table import FULL_SEEDS, FULL_SIZES, check, describe, markdown
from benchmarks.paper.trial import BEDS, Laboratory
from streamgrid.units import parse_size
from tests.testbed import kernel
from tests.testbed.files import random_file

SCHEDULERS = ("static", "paper", "adaptive", UNTHROTTLED, VIA)
"""The slowest scheduler comes first, so that no long run is left to end the experiment alone."""
REFERENCE_RUNS = 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--sizes", nargs="+", type=parse_size, default=FULL_SIZES, help="before scaling")
    add("--seeds", nargs="+", type=int, default=list(FULL_SEEDS), help="of the throttlers")
    add("--schedulers", nargs="+", choices=SCHEDULERS, default=SCHEDULERS, help="which to run")
    add("--bed", choices=BEDS, default="kernel", help="what makes the links")
    add("--scale", type=float, default=1.0, help="a factor on sizes, holds and schedulers' times")
    add("--parallel", type=int, default=min(3 * os.cpu_count(), 6), help="beds side by side")
    add("--resume", action="store_true", help="skip the runs that runs.json already has")
    add("--report", action="store_true", help="run nothing; only report on runs.json")
    add("--plot-seed", type=int, help="if none, the seed whose static time is the median")
    add("--out", type=Path, default="results/paper", help="where the results go")
    add("--dir", help="where the source files and their copies go")
    options = parser.parse_args()
    if min(options.scale, options.parallel, *options.sizes) <= 0:
        parser.error("--scale, --parallel and --sizes must be more than 0")
    return options


def plan(options: argparse.Namespace) -> list[Trial]:
    """The longest trials come first."""
    sizes = sorted({round(size * options.scale) for size in options.sizes}, reverse=True)
    schedulers = [name for name in SCHEDULERS if name in options.schedulers]
    seeds = {UNTHROTTLED: range(1, REFERENCE_RUNS + 1)}
    return [
        Trial(size, scheduler, seed)
        for size, scheduler in product(sizes, schedulers)
        for seed in seeds.get(scheduler, sorted(set(options.seeds)))
    ]


def results_so_far(path: Path, setup: Setup) -> Results:
    results = Results.load(path) if path.exists() else Results(setup)
    if results.setup != setup:
        sys.exit(f"{path} was made with {results.setup}, not {setup}; choose another --out")
    return results


async def experiment(options: argparse.Namespace, raw: Path, folder: Path) -> None:
    results = results_so_far(raw, Setup(options.bed, options.scale, os.cpu_count()))
    trials = plan(options)
    done = {run.trial for run in results.runs} if options.resume else set()
    waiting = [trial for trial in trials if trial not in done]
    results.runs = [run for run in results.runs if run.trial not in waiting]
    total = len(results.runs) + len(waiting)
    sources = {size: random_file(folder / str(size), size) for size in {t.size for t in waiting}}
    os.sync()  # or a coordinator's first sync would wait for these files to be written back
    laboratory = Laboratory(results.setup, folder, sources)

    def measures_idle(trial: Trial) -> bool:
        """One cluster for each scheduler stays up a while after its job."""
        chosen = trial.size == trials[-1].size and trial.seed == min(options.seeds)
        return chosen and trial.scheduler not in (UNTHROTTLED, VIA) and options.bed == "kernel"

    async def carry_out(trial: Trial) -> None:
        results.runs.append(run := await laboratory.run(trial, measure_idle=measures_idle(trial)))
        results.save(raw)
        print(f"[{len(results.runs)}/{total}] {describe(run)}", flush=True)

    await side_by_side(options.parallel, (carry_out(t) for t in waiting if t.scheduler != VIA))
    # One such run moves as much as four others, and so has the machine to itself.
    await side_by_side(1, (carry_out(trial) for trial in waiting if trial.scheduler == VIA))


def report(results: Results, out: Path, plot_seed: int | None = None) -> Targets:
    (out / "table.md").write_text(table := markdown(results))
    print(f"\n{table}")
    if runs := plot.runs_to_plot(results, plot_seed):
        plot.draw(runs, out / "flow.svg", out / "flow.png")
    else:
        print("No run fits the plot, so none is drawn.")
    check(results, targets := Targets())
    return targets


def main() -> None:
    options = parse_options()
    raw = options.out / "runs.json"
    if not options.report:
        if options.bed == "kernel" and (reason := kernel.why_unavailable()):
            sys.exit(f"{reason}\n`make bench-paper-small` needs no namespaces")
        options.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="streamgrid-bench-", dir=options.dir) as scratch:
            uvloop.run(experiment(options, raw, Path(scratch).absolute()))
    if not raw.exists():
        sys.exit(f"there is no {raw} to report on; run the experiment, or choose another --out")
    sys.exit(bool(report(Results.load(raw), options.out, options.plot_seed).missed))


if __name__ == "__main__":
    main()

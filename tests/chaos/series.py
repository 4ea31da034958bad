"""Seeded runs on real daemons, under signals and cut links.

Each run has two or three faults that overlap, or with --aimed one fault in one phase. Every output
must equal a clean run's, and no process or temporary file may be left. With --sync the faults hit
`sync --watch --remove-source`, which may lose no file and publish none torn. To repeat one run:
--seed N --runs 1. A seed fixes the plan, but not the timing.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import uvloop

from tests.chaos import aimed, moving, overlapping, plan, stage
from tests.chaos.outcome import Outcome
from tests.chaos.phases import PHASES
from tests.testbed.cluster import Bed
from tests.testbed.files import random_file
from tests.testbed.kernel import why_no_delay_line


class Series(NamedTuple):
    plan_of: Callable
    make_bed: Callable
    prepare: Callable
    """Takes a new bed, and returns the function that carries out a plan on it."""
    runs: int
    """A shorter series is not expected to reach every role and phase."""
    beds: int


async def _like_a_clean_run(runs: ModuleType, size: int, bed: Bed) -> Callable:
    source = random_file(bed.folder / "source", size)
    return partial(runs.run, bed, source, expected=await runs.clean_run(bed, source))


async def _moving(bed: Bed) -> Callable:
    return partial(moving.run, bed)


AIMED = Series(
    plan.Plan.of,
    stage.make_bed,
    partial(_like_a_clean_run, aimed, stage.SOURCE_SIZE),
    runs=100,
    beds=3,
)
OVERLAPPING = Series(
    overlapping.Plan.of,
    overlapping.make_bed,
    partial(_like_a_clean_run, overlapping, overlapping.SOURCE_SIZE),
    runs=200,
    beds=8,
)
SYNC = Series(moving.Plan.of, moving.make_bed, _moving, runs=100, beds=4)


async def run_all(series: Series, folder: Path, seeds: Iterable[int], beds: int) -> list[Outcome]:
    plans, outcomes = deque(map(series.plan_of, seeds)), []

    expected = len(plans)

    async def use_one_bed() -> None:
        async with series.make_bed(Path(tempfile.mkdtemp(dir=folder))) as bed:
            run = await series.prepare(bed)
            while plans:
                outcome = await run(plans.popleft())
                outcomes.append(outcome)
                describe(outcome)
                if outcome.problems:
                    for daemon in bed.daemons:
                        daemon.events.clear()  # any crash among them has been counted
                    return

    async def work() -> None:
        while plans:
            await use_one_bed()

    async with asyncio.TaskGroup() as group:
        for _ in range(min(beds, len(plans))):
            group.create_task(work())
    assert len(outcomes) == expected, "a run was cancelled"
    return outcomes


def describe(outcome: Outcome) -> None:
    verdict = "FAILED" if outcome.problems else "ok" if outcome.landed else "ok, but did not land"
    print(f"{outcome.plan}: {verdict} ({outcome.summary})", flush=True)
    if outcome.problems:
        log = sorted(outcome.log, key=lambda event: event.get("time", ""))
        details = filter(None, (outcome.plan._asdict(), outcome.status))
        for line in (*outcome.problems, *details, *map(json.dumps, log)):
            print(f"    {line}", flush=True)


def tabulate(rows: Iterable, faults: Iterable[str], hits: Iterable[tuple]) -> list[str]:
    """Prints how many faults of each kind landed in each row. Returns the rows that are empty."""
    counts = Counter(hits)
    table = {str(row): [counts[row, fault] for fault in faults] for row in rows}
    print(f"\n{'':32}", *(f"{heading:>11}" for heading in (*faults, "all")))
    for row, cells in table.items():
        print(f"{row:32}", *(f"{cell:11}" for cell in (*cells, sum(cells))))
    return [row for row, cells in table.items() if not any(cells)]


def report(series: Series, outcomes: list[Outcome]) -> bool:
    """Prints the tables and the verdict. Returns whether the series passed."""
    landed = [outcome.plan for outcome in outcomes if outcome.landed]
    if series is AIMED:
        empty = tabulate(plan.ROLES, plan.FAULTS, ((each.role, each.fault) for each in landed))
        empty += tabulate(PHASES, plan.FAULTS, ((each.phase, each.fault) for each in landed))
        empty += plan.FAULTS.keys() - {each.fault for each in landed}
    else:
        hits = ((blow.place, blow.fault) for each in landed for blow in each.blows)
        places = moving.PLACES if series is SYNC else overlapping.PLACES
        empty = tabulate(places, overlapping.FAULTS, hits)
    failed = sorted(outcome.plan.seed for outcome in outcomes if outcome.problems)
    print(f"\n{len(outcomes) - len(failed)} of {len(outcomes)} runs were right and left nothing")
    print(f"in {len(landed)} of them, every fault landed")
    if failed:
        print(f"FAILED: seeds {failed}")
    if has_gaps := bool(empty) and len(outcomes) >= series.runs:
        print(f"FAILED: no fault landed for {empty}")
    return not (failed or has_gaps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.series", description=__doc__)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--aimed", action="store_true", help="on the emulator, with short timeouts")
    kind.add_argument("--sync", action="store_true", help="of a folder that is being written to")
    parser.add_argument("--dir", help="where the files go")
    parser.add_argument("--seed", type=int, default=1, help="the first seed; default: 1")
    parser.add_argument("--runs", type=int, help="default: 200, or 100 with --aimed or --sync")
    parser.add_argument("--beds", type=int, help="how many run at once; default: 3 to 8")
    options = parser.parse_args()
    if not options.aimed and (reason := why_no_delay_line()):
        sys.exit(f"{reason}; only --aimed can run here")
    series = AIMED if options.aimed else SYNC if options.sync else OVERLAPPING
    seeds = range(options.seed, options.seed + (options.runs or series.runs))
    with tempfile.TemporaryDirectory(prefix="streamgrid-chaos-", dir=options.dir) as folder:
        outcomes = uvloop.run(run_all(series, Path(folder), seeds, options.beds or series.beds))
    sys.exit(not report(series, outcomes))


if __name__ == "__main__":
    main()

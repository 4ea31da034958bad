"""Runs many schedules, or replays one: `python -m tests.simulation --help`."""

import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial

import click

from tests.simulation import schedule
from tests.simulation.bugs import BUGS


@click.command()
@click.option("--seed", type=int, help="Replay this schedule, and print its trace.")
@click.option("--seeds", default=200, show_default=True, help="How many schedules to run.")
@click.option("--first", default=0, show_default=True, help="The seed to begin with.")
@click.option("--jobs", default=1, show_default=True, help="How many processes to use.")
@click.option("--bug", type=click.Choice(list(BUGS)), help="Plant this defect first.")
def main(seed, seeds, first, jobs, bug):
    """Runs random jobs through random faults, and checks the guarantees."""
    replay = seed is not None
    chosen = [seed] if replay else range(first, first + seeds)
    tally, failed, cpu = Counter(), [], 0.0
    with ExitStack() as stack:
        each = stack.enter_context(ProcessPoolExecutor(jobs)).map if jobs > 1 else map
        for outcome, seconds in each(partial(_timed, bug=BUGS.get(bug)), chosen):
            tally += outcome.tally
            cpu += seconds
            if replay:
                print(*outcome.trace, f"fingerprint {outcome.fingerprint}", sep="\n")
            if outcome.violation:
                failed.append(outcome.seed)
                print(outcome.complaint + (f" --bug {bug}" if bug else ""), flush=True)
    print(*(f"{count:9,}  {event}" for event, count in sorted(tally.items())), sep="\n")
    print(f"{len(chosen) - len(failed):,} of {len(chosen):,} schedules passed", end=", ")
    print(f"at {cpu / len(chosen):.3f} s of CPU each")
    if failed:
        sys.exit(f"failed seeds: {' '.join(map(str, failed))}")


def _timed(seed, bug):
    began = time.process_time()
    return schedule.run(seed, bug), time.process_time() - began


if __name__ == "__main__":
    main()

"""How well a stream fills lossy links and adds up its paths, beside other programs."""

import sys
from pathlib import Path

from benchmarks.harness import PARALLEL, main
from benchmarks.paths.adding_up import random_networks, unequal
from benchmarks.paths.faults import failover, intermittent
from benchmarks.paths.filling import long_fast, lossy
from benchmarks.paths.plot import plot
from benchmarks.paths.restraint import fairness, shared_uplink, slow_source
from tests.testbed.kernel import why_no_delay_line
from tests.testbed.namespaces import tool

CASES = (
    *(lossy, long_fast, unequal, random_networks, failover, intermittent),
    *(shared_uplink, slow_source, fairness, plot),
)

if __name__ == "__main__":
    if reason := why_no_delay_line() or (not tool("iperf3") and "this benchmark needs iperf3"):
        sys.exit(reason)
    main(
        CASES,
        __doc__,
        seconds=20,
        parallel=PARALLEL,
        seeds={"type": int, "nargs": "+", "default": range(1, 51), "help": "default: 1 to 50"},
        only={"default": "", "help": "run only the rows of a case that have this in their name"},
        out={"type": Path, "default": "results/paths.svg", "help": "where the plot goes"},
    )

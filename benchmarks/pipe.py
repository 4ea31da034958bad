"""`pipe` beside `ssh` on the kernel bed, and what losing the direct link costs it.

Each time is that of the whole command, on a new cluster that has measured no link. The sender
has one uplink, so relays can stand in for the direct link but cannot add to it.
"""

import asyncio
import subprocess
import time
from statistics import median

from benchmarks.harness import main, own_bed
from benchmarks.ssh import ssh
from streamgrid.units import format_rate
from tests.testbed.cluster import MBIT_100, RELAY, scenario_of
from tests.testbed.files import random_file

WORKERS = {"a": {}, "b": {}, "r1": RELAY, "r2": RELAY}


def cluster(folder, direct):
    links = [{"rate": MBIT_100}, {"between": ["a", "b"], "rate": direct}]
    uplinks = [{"worker": "a", "rate": MBIT_100}]
    return own_bed(folder, WORKERS, scenario_of(folder, links=links, uplinks=uplinks))


def expected(source):
    with source.open("rb") as file:
        return subprocess.check_output("cksum", stdin=file, text=True)


async def by_ssh(folder, source, direct):
    async with cluster(folder, direct) as bed, ssh(bed.links, bed.folder, "a", "b") as command:
        with source.open("rb") as file:
            began = time.monotonic()
            process = await asyncio.create_subprocess_exec(
                *command, "cksum", stdin=file, stdout=subprocess.PIPE
            )
        printed, _ = await process.communicate()
        seconds = time.monotonic() - began
    assert printed.decode() == expected(source)
    return seconds


async def by_pipe(folder, source, direct, cut_at=None):
    async with cluster(folder, direct) as bed:
        with source.open("rb") as file:
            began = time.monotonic()
            pipe = await bed.start_pipe("--via=role=relay", "--", "cksum", stdin=file)
        if cut_at:
            await asyncio.sleep(cut_at)
            bed.links.set("a", "b", 0)
        assert await pipe.exited() == 0, pipe.err
        seconds = time.monotonic() - began
    assert pipe.out == expected(source)
    return seconds


async def benchmark(options, folder, targets):
    def compare(name, ours, theirs, target):
        figure = (
            f"{name}: {format_rate(ours)}, ssh {format_rate(theirs)}; {ours / theirs:.3f} times"
        )
        targets.check(ours >= target * theirs, figure, f"{target} times")

    size = options.size
    source, tenth = random_file(folder / "source", size), random_file(folder / "tenth", size // 10)
    theirs = size / await by_ssh(folder, source, MBIT_100)
    compare("clean link", size / await by_pipe(folder, source, MBIT_100), theirs, 0.95)
    theirs = size / 10 / await by_ssh(folder, tenth, MBIT_100 / 10)
    compare("slow direct link", size / await by_pipe(folder, source, MBIT_100 / 10), theirs, 8)

    short = random_file(folder / "short", round(10 * MBIT_100))
    usual = await by_pipe(folder, short, MBIT_100)
    cuts = (3 + 3 * run / options.runs for run in range(options.runs))
    losses = [await by_pipe(folder, short, MBIT_100, cut_at) - usual for cut_at in cuts]
    figure = f"the direct link is cut: {median(losses):.2f} s lost, at worst {max(losses):.2f}"
    targets.check(max(losses) <= 3, figure, "3 s")


if __name__ == "__main__":
    main(benchmark, __doc__, size="500MB", runs=4)

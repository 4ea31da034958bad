"""Forced moves of a relay and of a stateful task with random output, in a saturated stream.

The first round is on 100 Mbit/s links, and before every fifth move the task's input or output
link is slowed to 512 KB/s or silenced. The second is on bare loopback, with both cores busy.
"""

from collections import defaultdict
from itertools import cycle
from statistics import median

from benchmarks.harness import main
from streamgrid.emulation.scenario import Conditions
from tests.testbed.cluster import MBIT_100, RELAY, Bed, assert_intact, scrambled_stream

HOMES = {"relay": ("r1", "r2"), "scramble": ("r3", "r4")}
CHAIN = ("source", "relay", "scramble", "sink")
FAULTS = {
    "slow input": (-1, 512_000),
    "dead input": (-1, 0),
    "slow output": (+1, 512_000),
    "dead output": (+1, 0),
    "another slow input": (-1, 512_000),  # an odd number, so that each task meets every fault
}


async def one_round(folder, count, links):
    workers = {"a": {}, "b": {}} | {name: RELAY for pair in HOMES.values() for name in pair}
    pauses, faults, stop = defaultdict(list), cycle(FAULTS.items()), folder / "stop"
    async with Bed(folder, workers, links) as bed:
        job = await bed.submit(scrambled_stream(stop, rate=None), scheduler="static")
        for task, (home, _) in HOMES.items():
            await bed.client.migrate(job, task, home)
        for number, task in zip(range(count), cycle(HOMES)):
            seen = (await bed.client.status(job)).tasks["sink"].bytes_in
            status = await bed.until(job, lambda s, seen=seen: s.tasks["sink"].bytes_in > seen)
            here, label = status.tasks[task].worker, "healthy links"
            if links and number % 5 == 4:
                label, (side, rate) = next(faults)
                bed.links.set(here, status.tasks[CHAIN[CHAIN.index(task) + side]].worker, rate)
            there = next(name for name in HOMES[task] if name != here)
            move = await bed.client.migrate(job, task, there)
            pauses[label.removeprefix("another ")].append(move.pause_ms)
            if links:
                bed.links.changed.clear()
        stop.touch()
        assert_intact(status := await bed.client.wait(job))
        stop.unlink()
    for label, each in pauses.items():
        print(
            f"  {label}: {len(each)} moves, median {median(each):.0f} ms, worst {max(each):.0f} ms"
        )
    print(f"  {status.tasks['sink'].bytes_in / 1e6:.0f} MB, nothing lost or repeated")
    return median(pause for each in pauses.values() for pause in each)


async def benchmark(options, folder, targets):
    for name, links in (("100 Mbit/s", Conditions(MBIT_100, 0.001)), ("loopback", None)):
        print(name)
        pause = await one_round(folder, options.moves, links)
        targets.check(pause <= 50, f"median pause {pause:.0f} ms", "50 ms at most")


if __name__ == "__main__":
    main(benchmark, __doc__, moves=200)

"""What `adaptive` does about each kind of trouble, and about what only looks like trouble."""

import asyncio
import os
import random
import sys
import time
from contextlib import asynccontextmanager
from itertools import product
from statistics import median

from benchmarks.harness import PARALLEL, RELAYS, main, side_by_side, stream_on_own_bed
from streamgrid.emulation.scenario import Conditions
from streamgrid.units import format_rate, parse_duration
from tests.testbed.cluster import MBIT_100
from tests.testbed.files import random_file
from tests.testbed.kernel import why_unavailable
from tests.testbed.stream import TIMED

SIDES = {"input": "a", "output": "b"}
FALLS = {"4%": 0.04, "30%": 0.3, "silence": 0.0}
WARM_UP, AFTERMATH, WATCHED = 5, 5, 30


def _links(options):
    return Conditions(MBIT_100, options.delay, queue=options.queue)


async def falls(options, folder, targets, **unusual):
    links = _links(options)._replace(**unusual)
    setting = f", with {links.delay * 1000:g} ms of delay" if links.delay else ""
    setting += f", with a queue of {links.queue:g} s" if links.queue else ""

    async def seconds_lost(site, share):
        async with stream_on_own_bed(folder, links=links) as stream:
            await stream.start()
            await asyncio.sleep(WARM_UP + random.random())
            stream.bed.links.set_rate(site, await stream.where(), share * MBIT_100)
            fell_at = time.time()
            await asyncio.sleep(AFTERMATH)
            stream.bed.links.changed.clear()
            await stream.finish()
        before, after = stream.rate(fell_at - 3, fell_at), stream.rate(fell_at, fell_at + AFTERMATH)
        return AFTERMATH * (1 - after / before)

    rows = list(product(SIDES, FALLS))
    runs = (seconds_lost(SIDES[side], FALLS[fall]) for side, fall in rows * options.runs)
    results = await side_by_side(options.parallel or 3, runs)
    for index, (side, fall) in enumerate(rows):
        losses = results[index :: len(rows)]
        figure = (
            f"{side} link falls to {fall}{setting}: {median(losses):.2f} s lost, "
            f"at worst {max(losses):.2f}"
        )
        targets.check(max(losses) <= 2, figure, "2 s")


async def falls_with_delay(options, folder, targets):
    await falls(options, folder, targets, delay=0.04)


async def falls_with_deep_queues(options, folder, targets):
    await falls(options, folder, targets, queue=1.5)


async def false_alarms(options, folder, targets):
    def paced(**pace):
        return {"source": {"uses": "workloads:paced", "with": pace}}

    cases = {
        "a quiet source": paced(rate="2KB/s"),
        "a bursty source": paced(rate="100MB/s", burst="1s", rest="2s"),
        "a source with long bursts": paced(rate="100MB/s", burst="7s", rest="5s"),
        "a slow sink": {"sink": TIMED | {"with": {"rate": "1MB/s"}}},
        "a fall on every path": {},
    }

    async def watch(name, ends):
        async with stream_on_own_bed(folder, links=_links(options)) as stream:
            await stream.start(**ends)
            await asyncio.sleep(WARM_UP)
            for relay in () if ends else RELAYS:
                stream.bed.links.set_rate("a", relay, MBIT_100 / 10)
            await asyncio.sleep(WATCHED)
            moves = await stream.finish()
        targets.check(len(moves) <= 1, f"{len(moves)} moves with {name}", "at most 1")

    await side_by_side(options.parallel or 5, (watch(*case) for case in cases.items()))


async def heavy_state(options, folder, targets):
    """About 100 MB are left at 6 MB/s when the link halves, which saves 8 s at the very most."""
    source = {"uses": "file.read", "with": {"path": random_file(folder / "source", 160 * 10**6)}}
    for size, wanted in (("1MB", 1), ("200MB", 0)):
        async with stream_on_own_bed(folder, links=_links(options)) as stream:
            await stream.start(source, relay={"uses": "workloads:hoard", "with": {"size": size}})
            await asyncio.sleep(WARM_UP)
            stream.bed.links.set_rate("a", await stream.where(), MBIT_100 / 2)
            moves = await stream.finish()
        targets.check(len(moves) == wanted, f"{len(moves)} moves with {size} of state", str(wanted))


async def loaded_worker(options, folder, targets):
    async with stream_on_own_bed(folder, RELAYS[:2], _links(options)) as stream:
        cores = dict(zip(RELAYS[:2], sorted(os.sched_getaffinity(0)), strict=False))
        for relay, core in cores.items():
            stream.bed.workers[relay].pin({core})
        await stream.start(relay={"uses": "workloads:crunch", "with": {"rate": "5MB/s"}})
        await asyncio.sleep(WARM_UP)
        loaded, began = await stream.where(), time.time()
        async with rivals(3, cores[loaded]):
            await stream.bed.until(
                stream.job, lambda status: status.tasks["relay"].worker != loaded
            )
            left = time.time()
            await asyncio.sleep(WATCHED / 2)
            moves = await stream.finish()
    rates = (format_rate(stream.rate(*span)) for span in ((began + 1, left), (left + 1, left + 10)))
    figure = (
        f"left a loaded worker after {left - began:.1f} s, {' to '.join(rates)}, {len(moves)} moves"
    )
    targets.check(len(moves) == 1, figure, "1 move")


@asynccontextmanager
async def rivals(count, core):
    """Each process ends by itself, in case the benchmark is killed."""
    spin = "import time\nend = time.time() + 90\nwhile time.time() < end: pass"
    spinning = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", spin) for _ in range(count)
    ]
    try:
        for process in spinning:
            os.sched_setaffinity(process.pid, {core})
        yield
    finally:
        for process in spinning:
            process.kill()
            await process.wait()


async def way_back(options, folder, targets):
    async with stream_on_own_bed(folder, RELAYS[:2], _links(options)) as stream:
        await stream.start()
        await asyncio.sleep(WARM_UP)
        best = await stream.where()
        for relay in RELAYS[:2]:
            stream.bed.links.set_rate("a", relay, MBIT_100 * (0.04 if relay == best else 0.3))
        await stream.bed.until(stream.job, lambda status: status.migrations)
        await asyncio.sleep(WARM_UP)
        stream.bed.links.set_rate("a", best, MBIT_100)
        healed_at = time.monotonic()
        await stream.bed.until(stream.job, lambda status: status.tasks["relay"].worker == best)
        figure = f"went back {time.monotonic() - healed_at:.1f} s after its link healed"
        targets.check(len(await stream.finish()) == 2, figure, "there and back")


async def compressor(options, folder, targets):
    """Every link out of "a" is slow, and the two tasks may run anywhere."""
    async with stream_on_own_bed(folder, RELAYS[:2], _links(options)) as stream:
        for worker in ("b", *RELAYS[:2]):
            stream.bed.links.set_rate("a", worker, MBIT_100 / 25)
        pack, unpack = ({"uses": uses, "labels": {}} for uses in ("compress", "decompress"))
        await stream.start({"uses": "workloads:prose"}, pack=pack, unpack=unpack)
        await asyncio.sleep(2 * WARM_UP)
        places, now = [await stream.where(task) for task in ("pack", "unpack")], time.time()
        await stream.finish()
    rate = format_rate(stream.rate(now - 4, now))
    figure = f"compress on {places[0]}, decompress on {places[1]}: {rate} over 500 KB/s"
    targets.check(places[0] == "a" != places[1], figure, "one on each side of the slow link")


CASES = (
    *(falls, falls_with_delay, falls_with_deep_queues),
    *(false_alarms, heavy_state, loaded_worker, way_back, compressor),
)

if __name__ == "__main__":
    print(f"on the emulator, since {why}" if (why := why_unavailable()) else "on the kernel bed")
    main(
        CASES,
        __doc__,
        runs=3,
        parallel=PARALLEL,
        delay={"type": parse_duration, "default": 0.0, "help": "of every link, each way"},
        queue={"type": parse_duration, "help": "of every link; a fall does not empty it"},
    )

"""One stream that is moved all the time, beside many short jobs. Nothing may keep growing.

Of the short jobs, one in ten fails and one in ten is cancelled. The coordinator keeps a fifth as
many ended jobs as there are, so that its database reaches its cap within the run.
"""

import asyncio
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import main
from streamgrid.emulation.scenario import Conditions
from tests.testbed.cluster import (
    RELAY,
    Bed,
    assert_intact,
    copy_through_relay,
    scrambled_stream,
    within,
)
from tests.testbed.files import random_file
from tests.testbed.leaks import stray_files

RELAYS = ("r1", "r2", "r3")
RATE, MOVE_EVERY, SAMPLE_EVERY = 2e6, 3, 2
SLACK = {"MB of memory": 2, "descriptors": 4, "MB of disk": 2}
"""By how much the last quarter of the run may exceed the one before it."""


async def short_jobs(bed: Bed, count: int, seconds: float) -> Counter[str]:
    source, outcomes = random_file(bed.folder / "source", 100_000), Counter()
    (output := bed.folder / "output").mkdir()
    began, room = time.monotonic(), asyncio.Semaphore(4)

    async def one(number: int) -> None:
        copy, fate = output / str(number), {3: "failed", 7: "cancelled"}.get(number % 10)
        tasks = copy_through_relay(source, copy)
        if fate == "failed":
            tasks["relay"]["uses"] = "workloads:doomed"
        async with room:
            job = await bed.submit(tasks, f"short-{number}")
            if fate == "cancelled":
                await bed.client.cancel(job)
            status = await bed.client.wait(job)
        assert status.state == (fate or "succeeded"), status
        assert fate or copy.read_bytes() == source.read_bytes()
        copy.unlink(missing_ok=True)
        outcomes[str(status.state)] += 1

    async with asyncio.TaskGroup() as group:
        for number in range(count):
            await asyncio.sleep(began + number * seconds / count - time.monotonic())
            group.create_task(one(number))
    return outcomes


async def keep_moving(bed: Bed, job: str) -> None:
    for task, worker in zip(cycle(("relay", "scramble")), cycle(RELAYS)):
        await asyncio.sleep(MOVE_EVERY)
        if (await bed.client.status(job)).tasks[task].worker != worker:
            await bed.client.migrate(job, task, worker)


async def keep_sampling(bed: Bed, samples: dict[tuple[str, str], list[float]]) -> None:
    """Must begin before any short job, so that the runners that it finds are the long job's."""
    daemons = {"coordinator": bed.coordinator, **bed.workers}
    processes = {name: psutil.Process(each.process.pid) for name, each in daemons.items()}
    processes |= {f"runner on {name}": bed.workers[name].runners()[0] for name in "ab"}
    while True:
        for name, process in processes.items():
            samples[name, "MB of memory"].append(process.memory_info().rss / 1e6)
            samples[name, "descriptors"].append(process.num_fds())
        with suppress(FileNotFoundError):
            for part in ("coordinator", "workers"):
                samples[part, "MB of disk"].append(_size_of(bed.state_dir / part) / 1e6)
        for daemon in bed.daemons:
            daemon.events[:] = daemon.crashes()
        await asyncio.sleep(SAMPLE_EVERY)


def _size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*"))


def quarters(series: list[float]) -> list[float]:
    length = len(series) // 4
    return [median(series[at : at + length]) for at in range(0, 4 * length, length)]


async def benchmark(options, folder, targets):
    workers, stop = {"a": {}, "b": {}} | dict.fromkeys(RELAYS, RELAY), folder / "stop"
    samples = defaultdict(list)
    async with Bed(folder, workers, Conditions(RATE), keep_jobs=options.jobs // 5) as bed:
        job = await bed.submit(scrambled_stream(stop, rate=None), scheduler="static")
        await bed.until(job, lambda status: status.tasks["sink"].bytes_in)
        async with asyncio.TaskGroup() as group:
            chores = [*map(group.create_task, (keep_sampling(bed, samples), keep_moving(bed, job)))]
            outcomes = await short_jobs(bed, options.jobs, options.minutes * 60)
            for chore in chores:
                chore.cancel()
        stop.touch()
        assert_intact(status := await bed.client.wait(job))
        clean = await within(15, lambda: not stray_files(bed))
        targets.check(clean, f"{len(stray_files(bed))} temporary files left", "none")
    print(
        f"{status.elapsed / 60:.1f} minutes; {status.tasks['sink'].bytes_in / 1e6:.0f} MB intact "
        f"through {len(status.migrations)} moves; short jobs: {dict(outcomes)}"
    )
    for (name, unit), series in samples.items():
        *_, third, last = medians = quarters(series)
        figure = f"{name}, by quarter: {', '.join(f'{each:.1f}' for each in medians)} {unit}"
        targets.check(last - third <= SLACK[unit], figure, f"level within {SLACK[unit]}")


if __name__ == "__main__":
    main(benchmark, __doc__, minutes=20, jobs=1000)

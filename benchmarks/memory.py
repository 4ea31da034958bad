"""The peak resident memory of every process, on one path and on eight.

The inputs on one path are sparse files, but the copies take their full size on the disk.
"""

import asyncio
import re
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import Targets, main
from benchmarks.paths.network import DIRECT, bed_for, way, with_relays
from tests.testbed.cluster import RELAY, Bed, copy_through_relay, copy_via_relays
from tests.testbed.files import random_file, same_content

STALL = 10


def peak_of(process: psutil.Process) -> int:
    """The kernel's own high-water mark where there is one, so that no peak falls between looks."""
    with suppress(FileNotFoundError, TypeError):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024
    return process.memory_info().rss


async def peaks_during(bed: Bed, job: str, release: Path, every: float = 0.05) -> dict[str, int]:
    peaks = {}
    async for status in bed.client.watch(job, every):
        for name, daemon in {"coordinator": bed.coordinator, **bed.workers}.items():
            with suppress(psutil.Error, ProcessLookupError):
                processes = {name: psutil.Process(daemon.process.pid)}
                processes |= {f"runner on {name}": runner for runner in daemon.runners()}
                for role, process in processes.items():
                    peaks[role] = max(peaks.get(role, 0), peak_of(process))
        if status.elapsed > STALL:
            release.touch()
    assert status.state == "succeeded", status.error
    return peaks


def check(targets: Targets, case: str, peaks: dict[str, int]) -> None:
    print(", ".join(f"{role} {peak / 1e6:.0f}" for role, peak in sorted(peaks.items())))
    worst = max(peaks.values()) / 1e6
    targets.check(worst <= 150, f"{case}: largest process {worst:.0f} MB", "150 MB at most")


async def eight_paths(options, folder, targets):
    """Once all are in use, the longest goes silent for a time, and the others run far ahead."""
    names = [DIRECT, *(f"r{number}" for number in range(1, 8))]
    network = with_relays({name: way(50, 10 + 27 * index) for index, name in enumerate(names)})
    outage = {"between": ["b", names[-1]], "at": STALL, "for": 3, "down": True}
    network = network.having(links=[*network.keys["links"], outage])
    source, copy = random_file(folder / "source", options.small), folder / "copy"
    async with bed_for(folder, network) as bed:
        job = await bed.submit(copy_via_relays(source, copy))
        peaks = await peaks_during(bed, job, folder / "release", every=0.25)
        [channel] = (await bed.client.status(job)).channels
    assert await same_content(source, copy)
    used = sum(path.bytes_sent > options.small / 50 for path in channel.paths)
    targets.check(used == len(names), f"{used} paths each carried over 2% of the copy", "eight")
    check(targets, f"{options.small / 1e9:g} GB on eight paths", peaks)


async def one_path(options, folder, targets):
    source, copy, release = folder / "source", folder / "copy", folder / "release"
    stalled = {"uses": "workloads:stalled", "with": {"until": release}}
    cases = (options.small, {}), (options.large, {}), (options.large, stalled)
    for size, sink in cases:
        with source.open("wb") as file:
            file.truncate(size)
        tasks = copy_through_relay(source, copy)
        tasks["write"] |= sink
        async with Bed(folder, {"a": {}, "r1": RELAY, "b": {}}) as bed:
            peaks = await peaks_during(bed, await bed.submit(tasks), release)
        case = f"{size / 1e9:g} GB" + (f", sink stalled until {STALL} s" if sink else "")
        check(targets, case, peaks)
        for path in (copy, release):
            await asyncio.to_thread(path.unlink, missing_ok=True)


if __name__ == "__main__":
    main([one_path, eight_paths], __doc__, small="1GB", large="10GB")

"""What `sync` costs when the link costs nothing: for each file, for each byte, and to start."""

import asyncio
import json
import shutil
from contextlib import suppress
from itertools import product
from statistics import median

import psutil

from benchmarks.memory import peak_of
from benchmarks.sync.contenders import rsync, streamgrid, two_sites
from benchmarks.sync.trees import differences, extent, small_tree, text_file
from streamgrid.concurrency import subtask
from tests.testbed.cluster import STREAMGRID, copy_through_relay
from tests.testbed.files import random_file, same_content

_SHORT_RUNS = 3


async def small_files(options, folder, targets):
    """A first copy, and then runs that find nothing to do."""
    source, one = small_tree(folder / "source", options.files), small_tree(folder / "one", 1)
    first, unchanged = {}, {}
    async with two_sites(folder, None) as sites:

        async def again(contender, tree):
            copy = folder / f"{tree.name}-{contender.__name__}-0"
            assert extent(tree) == extent(copy)  # which also brings both into the caches
            return (await sites.run(contender(sites.server, tree, copy))).seconds

        for number, each in product(range(options.runs), (streamgrid, rsync)):
            run = await sites.copy(each, source, folder / f"source-{each.__name__}-{number}")
            first.setdefault(each, []).append(run.seconds)
        for each in streamgrid, rsync:
            await sites.copy(each, one, folder / f"one-{each.__name__}-0")
        for each in (streamgrid, rsync) * _SHORT_RUNS:
            unchanged.setdefault(each, []).append(
                (await again(each, source), await again(each, one))
            )
    assert not differences(source, folder / "source-streamgrid-0")

    ours, theirs = (median(first[each]) for each in (streamgrid, rsync))
    figure = f"{extent(source)}: {_spread(first[streamgrid])}, rsync {_spread(first[rsync])}"
    targets.check(ours <= 2 * theirs, f"{figure}; {theirs / ours:.2f} of its speed", "0.5")
    (ours, our_start), (theirs, their_start) = (
        map(median, zip(*unchanged[each], strict=True)) for each in (streamgrid, rsync)
    )
    ratio = (ours - our_start) / (theirs - their_start)
    figure = (
        f"no change: {ours:.2f} s, of which start-up is {our_start:.2f}; "
        f"rsync {theirs:.2f} and {their_start:.2f}; {ratio:.2f} times"
    )
    targets.check(ratio <= 2, figure, "2 times at most, start-up apart")


async def large_files(options, folder, targets):
    """Compression must not slow a link that is faster than it."""
    times = {}
    async with two_sites(folder, None) as sites:
        for name, make in ("random", random_file), ("text", text_file):
            (source := folder / name).mkdir()
            make(source / "file", options.size)
            for each in (streamgrid, rsync) * options.runs:
                run = await sites.copy(each, source, copy := folder / "copy")
                times.setdefault((name, each), []).append(run.seconds)
                assert await same_content(source / "file", copy / "file")
                shutil.rmtree(copy)
            ours, theirs = (_spread(times[name, each]) for each in (streamgrid, rsync))
            print(f"        {options.size / 1e9:g} GB, {name}: {ours}, rsync {theirs}")
    ratio = median(times["text", streamgrid]) / median(times["random", streamgrid])
    targets.check(ratio <= 1.1, f"text takes {ratio:.2f} of the time of random", "1.1 at most")


async def million(options, folder, targets):
    """A quarter of the files are in one folder."""
    times = []
    async with two_sites(folder, None) as sites:
        for count in options.files, 10 * options.files:
            source, copy, peaks = folder / f"source-{count}", folder / f"copy-{count}", {}
            small_tree(source / "deep", count - count // 4, largest=0)
            small_tree(source / "flat", count // 4, largest=0, each=count)
            async with subtask(_note_peaks(peaks)):
                command = streamgrid(sites.server, source, copy)
                first, again = await sites.run(command), await sites.run(command)
            assert extent(copy).files == count
            times.append(first.seconds)
            memory = ", ".join(f"{role} {peak / 1e6:.0f}" for role, peak in sorted(peaks.items()))
            figure = f"{count:,} files: {first.seconds:.1f} s, and {again.seconds:.1f} s again"
            targets.check(max(peaks.values()) <= 200e6, f"{figure}; MB: {memory}", "200 MB")
    ratio = times[1] / times[0]
    targets.check(ratio <= 11, f"ten times the files take {ratio:.1f} times as long", "11 at most")


async def tiny(options, folder, targets):
    source, pipeline = small_tree(folder / "source", 1), folder / "pipeline.yaml"
    tasks = copy_through_relay(random_file(folder / "file", 100), copy := folder / "copy")
    pipeline.write_text(json.dumps({"tasks": tasks}, default=str))
    times = {"sync": [], "run": [], "login": []}
    async with two_sites(folder, None) as sites:
        for number in range(_SHORT_RUNS):
            commands = {
                "sync": streamgrid(sites.server, source, folder / str(number)),
                "run": (*STREAMGRID, "run", pipeline),
                "login": (*sites.server.client, sites.server.address, "true"),
            }
            for name, command in commands.items():
                times[name].append((await sites.run(command)).seconds)
            assert not differences(source, folder / str(number))
            copy.unlink()
    allowed = median(times["run"]) + 2 * median(times["login"])
    figure = ", ".join(f"{name} {_spread(seconds)}" for name, seconds in times.items())
    targets.check(
        median(times["sync"]) <= allowed, figure, f"a run and two logins, {allowed:.2f} s"
    )


async def _note_peaks(peaks: dict[str, int]) -> None:
    while True:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, ProcessLookupError):
                if role := _role(process):
                    peaks[role] = max(peaks.get(role, 0), peak_of(process))
        await asyncio.sleep(0.25)


def _role(process: psutil.Process) -> str | None:
    words = process.cmdline()
    if "streamgrid.runner" in words:
        return f"{_role(process.parent())}'s runner"
    if "streamgrid" in words:
        return "far worker" if "serve-ssh" in words else "command"
    return None


def _spread(times: list[float]) -> str:
    return f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"

"""`tar c` of part of this machine's /usr, piped into `tar x` through three faults."""

import asyncio
import shlex
import signal
import subprocess
from pathlib import Path

from benchmarks.harness import main
from benchmarks.pipe import WORKERS
from streamgrid.emulation.scenario import Conditions
from streamgrid.units import format_duration, format_size
from tests.testbed.cluster import MBIT_100
from tests.testbed.kernel import KernelBed

ROOT = Path("/usr")


def choose(size):
    """The smallest folders and files that come to `size`, so that there are many files."""
    paths = [path for top in ("share", "include", "lib") for path in (ROOT / top).iterdir()]
    listing = subprocess.run(["du", "-sb0", *paths], capture_output=True, text=True).stdout
    entries = sorted(
        (int(n), path) for n, path in (e.split("\t") for e in listing.split("\0")[:-1])
    )
    chosen, total = [], 0
    for bytes_in_it, path in entries:
        if total < size:
            chosen.append(str(Path(path).relative_to(ROOT)))
            total += bytes_in_it
    return chosen, total


async def succeeds(*command):
    return await (await asyncio.create_subprocess_exec(*command)).wait() == 0


async def benchmark(options, folder, targets):
    chosen, total = choose(options.size)
    (out := folder / "out").mkdir()
    (names := folder / "names").write_text("\0".join(chosen))
    tar = shlex.join(["tar", "c", "-C", str(ROOT), "--null", "-T", str(names)])

    async with KernelBed(folder, WORKERS, Conditions(4 * MBIT_100)) as bed:
        pipe = await bed.start_pipe(
            "--via=role=relay", "--source-command", tar, "--", "tar", "x", "-C", out
        )

        async def until(share):
            return await pipe.until(lambda status: status.tasks["sink"].bytes_in > share * total)

        await until(0.2)
        bed.links.set("a", "b", 0)
        [channel] = (await until(0.4)).channels
        relay = max((path for path in channel.paths if path.relay), key=lambda p: p.flow).relay
        await bed.workers[relay].stop(signal.SIGKILL)
        await until(0.6)
        await bed.coordinator.stop(signal.SIGKILL)
        await bed.start_coordinator()
        assert await pipe.exited() == 0, pipe.err
        status = await bed.client.status("pipe")

    alike = all(
        [await succeeds("diff", "-r", "--no-dereference", ROOT / n, out / n) for n in chosen]
    )
    files = sum(1 for _ in out.rglob("*"))
    figure = (
        f"{files:,} files and folders, {format_size(status.tasks['sink'].bytes_in)} in "
        f"{format_duration(status.elapsed)}, {status.restarts} restarts: "
        f"{'identical' if alike else 'DIFFERENT'}"
    )
    targets.check(
        alike and total >= options.size, figure, f"{format_size(options.size)}, identical"
    )


if __name__ == "__main__":
    main(benchmark, __doc__, size="2GB")

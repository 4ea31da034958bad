"""Job B of the records benchmark and three of its kin, beside another checkout, taking turns."""

import random
import shutil
import time
from contextlib import AsyncExitStack
from statistics import median

import msgspec

from benchmarks.records import workload
from tests.testbed.cluster import Bed

_BY_TIME = {"time_field": "ts", "time_format": "s"}
JOBS = {
    "1,000 keys": ({}, 1),
    "100,000 keys": ({"by": "user"}, 1),
    "sliding windows": ({"window": _BY_TIME | {"size": "1min", "slide": "20s"}}, 0.25),
    "sessions": ({"window": _BY_TIME | {"gap": "3s"}}, 0.1),
}
"""The options of each, and its share of the lines."""


class OtherBed(Bed):
    def __init__(self, folder, workers, checkout):
        super().__init__(folder, workers)
        self._checkout = checkout

    def _launcher(self, worker):
        return "env", f"PYTHONPATH={self._checkout}"


def generate(folder, lines):
    dice, encode = random.Random(1), msgspec.json.Encoder().encode_lines
    folder.mkdir()
    with (folder / "all.jsonl").open("wb") as file:
        for first in range(0, lines, 10_000):
            records = [workload.request(number, dice) for number in range(first, first + 10_000)]
            file.write(encode([each | {"user": f"u{each['bytes']}"} for each in records]))
    return folder


async def timed(bed, source, options):
    """Returns the job's seconds, and a digest of its output."""
    (output := bed.folder / "output").mkdir()
    tasks = workload.pipeline("B", source, output)
    tasks["last"]["with"] |= options
    began = time.monotonic()
    status = await bed.client.wait(await bed.submit(tasks))
    seconds = time.monotonic() - began
    assert status.state == "succeeded", status.error
    digest = workload.digest(workload.read(output))
    shutil.rmtree(output)
    return seconds, digest


async def speed(options, folder, targets):
    if not options.against:
        print("        it needs --against")
        return
    shares = {share for _, share in JOBS.values()}
    sources = {each: generate(folder / str(each), round(options.lines * each)) for each in shares}
    for name in "own", "other":
        (folder / name).mkdir()
    beds = Bed(folder / "own", {"a": {}}), OtherBed(folder / "other", {"a": {}}, options.against)
    async with AsyncExitStack() as stack:
        for bed in beds:
            await stack.enter_async_context(bed)
        for name, (job, share) in JOBS.items():
            runs = [await timed(bed, sources[share], job) for bed in beds * options.runs]
            times, digests = zip(*runs, strict=True)
            assert len(set(digests)) == 1, f"the outputs differ with {name}"
            own, other = median(times[::2]), median(times[1::2])
            figure = f"{name}: {own:.2f} s against {other:.2f} s, or {own / other:.2f} times"
            targets.check(own <= other, figure, "1")

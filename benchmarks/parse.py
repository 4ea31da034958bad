"""An access log to JSON lines: `parse` beside a plain loop with the same regular expression.

They take turns, in one process each. Start-up is the time that the same job takes on 100 lines,
and is taken off. Every output is checked.
"""

import asyncio
import random
import re
import time
from functools import partial
from statistics import median

import msgspec

from benchmarks.harness import main
from tests.testbed.cluster import Bed

PATTERN = (
    r'^(?P<client>\S+) \S+ (?P<user>\S+) \[(?P<time>[^]]+)\] "(?P<method>\S+) (?P<path>\S+) '
    r'(?P<protocol>[^"]+)" (?P<status>\d+) (?P<bytes>\d+) "(?P<referer>[^"]*)" "(?P<agent>[^"]*)"'
)
AGENT = "Mozilla/5.0 (X11; Linux x86_64; rv:128.0) Gecko/20100101 Firefox/128.0"
TARGET = 0.7


def generate(path, lines):
    dice = random.Random(1)
    with path.open("w") as file:
        for n in range(lines):
            at = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(1_700_000_000 + n // 100))
            file.write(
                f'10.0.{dice.randrange(256)}.{dice.randrange(256)} - - [{at}] "GET /items/{n} '
                f'HTTP/1.1" {dice.choice([200, 404])} {n % 9973} "https://example.org/" "{AGENT}"\n'
            )
    return path


def by_hand(source, output):
    search, encode = re.compile(PATTERN).search, msgspec.json.Encoder().encode
    with source.open() as lines, output.open("wb") as file:
        for line in lines:
            record = search(line).groupdict()
            record["status"], record["bytes"] = int(record["status"]), int(record["bytes"])
            file.write(encode(record) + b"\n")


async def submitted(bed, options, source, output):
    tasks = {
        "read": {"uses": "file.read", "with": {"path": source, "format": "lines"}},
        "parse": {"uses": "parse", "with": options, "inputs": ["read"]},
        "write": {
            "uses": "file.write",
            "with": {"path": output, "format": "jsonl"},
            "inputs": ["parse"],
        },
    }
    job = await bed.submit({name: task | {"worker": "a"} for name, task in tasks.items()})
    status = await bed.client.wait(job)
    assert status.state == "succeeded", status.error


async def timed(contender, source, output, lines):
    began = time.monotonic()
    await contender(source, output)
    seconds = time.monotonic() - began
    with output.open("rb") as file:
        total = sum(msgspec.json.decode(line)["bytes"] for line in file)
    assert total == sum(n % 9973 for n in range(lines))
    output.unlink()
    return seconds


async def benchmark(options, folder, targets):
    sources = {lines: generate(folder / f"{lines}.log", lines) for lines in (100, options.lines)}
    async with Bed(folder, {"a": {}}) as bed:
        types = {"status": "int", "bytes": "int"}
        contenders = {
            "plain loop": partial(asyncio.to_thread, by_hand),
            "pattern": partial(submitted, bed, {"pattern": PATTERN, "types": types}),
            "combined": partial(submitted, bed, {"format": "combined"}),
        }
        times = {name: {lines: [] for lines in sources} for name in contenders}
        for _ in range(options.runs):
            for name, contender in contenders.items():
                for lines, source in sources.items():
                    times[name][lines].append(await timed(contender, source, folder / "out", lines))
    rates = {}
    for name, each in times.items():
        start_up, whole = map(median, each.values())
        rates[name] = options.lines / (whole - start_up)
        print(f"{name:<12}{rates[name] / 1000:8,.0f} k lines/s")
    ratio = rates["pattern"] / rates["plain loop"]
    targets.check(ratio >= TARGET, f"parse is {ratio:.2f} times the loop", f"at least {TARGET}")


if __name__ == "__main__":
    main(benchmark, __doc__, lines=1_000_000, runs=5)

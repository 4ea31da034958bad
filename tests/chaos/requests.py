"""Posts to `http.listen` while its processes are killed, and its job is stopped and resumed.

python -m tests.chaos.requests --rounds 12
"""

import argparse
import asyncio
import json
import signal
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from tests.testbed.cluster import PATIENCE, Bed, within
from tests.testbed.listening import free_port

FAULTS = ("runner", "spool server", "worker", "stop", "stop now")
_MODULES = {"runner": "streamgrid.runner", "spool server": "streamgrid.spooling"}
_CLIENTS, _RECORDS = 4, 3


class Clients:
    """None sends a request twice, so no record may come out twice."""

    def __init__(self, port):
        self.acknowledged = set()
        self._url, self._numbers = f"http://127.0.0.1:{port}", count()

    async def keep_posting(self):
        async with aiohttp.ClientSession() as session:
            for number in self._numbers:
                # Some requests are larger than the blocks in which a spool is read.
                padding = "x" * (100_000 if number % 50 == 0 else 10)
                records = [{"request": number, "padding": padding}] * _RECORDS
                with suppress(aiohttp.ClientError):
                    async with session.post(self._url, json=records) as response:
                        if response.status == 200:
                            self.acknowledged.add(number)
                await asyncio.sleep(0 if number in self.acknowledged else 0.03)

    async def until_more(self, more):
        goal = len(self.acknowledged) + more
        assert await within(PATIENCE, lambda: len(self.acknowledged) >= goal)


def kill(worker, victim):
    victims = [each for each in worker.runners() if _MODULES[victim] in each.cmdline()]
    assert victims, f"there is no {victim}"
    for process in victims:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def pipeline(port, out):
    rolling = {"path": f"{out}/{{seq}}.jsonl", "format": "jsonl", "roll": {"period": "1d"}}
    return {
        "in": {"uses": "http.listen", "with": {"port": port}, "worker": "a"},
        "out": {"uses": "file.write", "with": rolling, "inputs": ["in"], "worker": "b"},
    }


def delivered(out):
    lines = (line for path in out.glob("*.jsonl") for line in path.read_text().splitlines())
    return Counter(json.loads(line)["request"] for line in lines)


async def until_recovered(bed, job, restarts):
    """The spool server may answer all along, so only data that flows shows a new runner."""
    restarted = await bed.until(job, lambda status: status.restarts > restarts)
    sent = restarted.tasks["in"].bytes_out
    await bed.until(job, lambda status: status.tasks["in"].bytes_out > sent)


async def run(bed, faults, random):
    """Ends with a `cancel` under load. Returns how many requests were acknowledged."""
    port, out = free_port(), bed.folder / "out"
    out.mkdir(exist_ok=True)
    job, clients = await bed.submit(pipeline(port, out), recovery={"restarts": 99}), Clients(port)
    async with asyncio.TaskGroup() as group:
        posting = [group.create_task(clients.keep_posting()) for _ in range(_CLIENTS)]
        for fault in faults:
            await clients.until_more(random.randint(2 * _CLIENTS, 150))
            before = (await bed.client.status(job)).restarts
            if fault.startswith("stop"):
                await bed.client.stop(job, now=fault == "stop now")
                job = await bed.client.submit(bed.folder / "job.yaml", resume=job)
                continue
            if fault == "worker":
                await bed.workers["a"].stop(signal.SIGKILL)
                await bed.start_worker("a")
            else:
                kill(bed.workers["a"], fault)
            await until_recovered(bed, job, before)
        await clients.until_more(20)
        assert (await bed.client.cancel(job)).state == "cancelled"
        for each in posting:
            each.cancel()
    records = delivered(out)
    assert not clients.acknowledged - records.keys(), "acknowledged requests were lost"
    assert set(records.values()) == {_RECORDS}, "a request came out in part, or twice"
    return len(clients.acknowledged)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="how often each fault happens")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    random, faults = Random(flags.seed), [*FAULTS] * flags.rounds
    random.shuffle(faults)
    with TemporaryDirectory() as folder:
        async with Bed(Path(folder), {"a": {}, "b": {}}) as bed:
            acknowledged = await run(bed, faults, random)
    print(f"all {acknowledged} acknowledged requests came out once, after {dict(Counter(faults))}")


if __name__ == "__main__":
    asyncio.run(main())

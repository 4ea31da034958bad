"""A run in which two or three faults overlap, on links with delay and loss, under default settings.

read ─▶ stamp ─▶ write, and then fetch ─▶ back
 a     r1 or r2    b               b        a

The first stream also has a path through the blind relay v. `fetch` reads the file that `write` has
published, so it starts late, and in a region of its own.
"""

import asyncio
import random
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from streamgrid.emulation.scenario import Conditions
from tests.chaos.outcome import Outcome, check_aftermath
from tests.testbed import faults, partitions
from tests.testbed.cluster import RELAY
from tests.testbed.faults import Part, Victim
from tests.testbed.files import sha256
from tests.testbed.kernel import KernelBed

SOURCE_SIZE = 4 * 10**6 + 1
LINKS = Conditions(rate=800e3, delay=0.02, loss=0.005)
TIME_TO_FINISH = 120
_RELAYS, _VIA = ("r1", "r2"), {"role": "blind"}
SIGNALS = {"SIGKILL": faults.killed, "SIGSTOP": faults.stopped}
FAULTS: dict[str, Callable] = SIGNALS | {
    "control cut": partitions.control_cut,
    "data cut": partitions.data_cut,
    "isolated": partitions.isolated,
    "flapping": partitions.isolated,
}
PLACES = "coordinator", "source", "stateful", "spare", "blind relay", "sink"
_FLAPS, _UP_FOR = 3, 1.0


class Blow(NamedTuple):
    place: str
    part: Part
    fault: str
    at: float
    lasts: float

    def __str__(self) -> str:
        return f"{self.place} {self.part} {self.fault} at {self.at:.1f} s for {self.lasts:.1f} s"


class Plan(NamedTuple):
    seed: int
    blows: list[Blow]

    @classmethod
    def of(cls, seed: int) -> Self:
        """Each further fault begins during the first. Their lengths straddle every timeout."""
        chance, blows = random.Random(seed), []
        for place in chance.sample(PLACES, chance.choice([2, 3])):
            fault = chance.choice(
                [*SIGNALS, "control cut"] if place == "coordinator" else [*FAULTS]
            )
            has_parts = fault in SIGNALS and place != "coordinator"
            part = chance.choice(["daemon", "runner", "host"]) if has_parts else "host"
            first = blows[0] if blows else Blow("", "host", "", 0.0, 8.0)
            at = first.at + chance.uniform(0, min(first.lasts, 4.0) if blows else first.lasts)
            blows.append(Blow(place, part, fault, at, chance.uniform(0.5, 12)))
        return cls(seed, blows)

    def __str__(self) -> str:
        return f"seed {self.seed}: {'; '.join(map(str, self.blows))}"


def make_bed(folder: Path) -> KernelBed:
    workers = {"a": {}, "b": {}, "v": _VIA} | dict.fromkeys(_RELAYS, RELAY)
    return KernelBed(folder, workers, LINKS, gently=True)


async def clean_run(bed: KernelBed, source: Path) -> str:
    with tempfile.TemporaryDirectory(dir=bed.folder) as folder:
        status = await bed.client.wait(await _submit(bed, source, Path(folder)), TIME_TO_FINISH)
        assert status.state == "succeeded", status.error
        return sha256(Path(folder) / "back")


async def run(bed: KernelBed, source: Path, plan: Plan, expected: str) -> Outcome:
    outcome = Outcome(plan)
    for daemon in bed.daemons:
        daemon.events.clear()
    with tempfile.TemporaryDirectory(dir=bed.folder) as name:
        job = await _submit(bed, source, folder := Path(name))
        busy = (
            (await bed.until(job, lambda status: status.tasks["stamp"].worker))
            .tasks["stamp"]
            .worker
        )
        spare = next(each for each in _RELAYS if each != busy)
        workers = dict(zip(PLACES, (None, "a", busy, spare, "v", "b"), strict=True))
        await asyncio.gather(
            *(strike(Victim(bed, workers[each.place], each.part), each) for each in plan.blows)
        )
        with suppress(TimeoutError):
            await bed.client.wait(job, TIME_TO_FINISH)
        status = outcome.status = await bed.client.status(job)
        outcome.landed = status.elapsed > max(each.at for each in plan.blows)
        if await outcome.has_succeeded(bed):
            wrong = (each for each in ("copy", "back") if sha256(folder / each) != expected)
            outcome.problems += [f"its output {each} is wrong" for each in wrong]
        await check_aftermath(bed, outcome)
    return outcome


async def _submit(bed: KernelBed, source: Path, folder: Path) -> str:
    stamp = {"uses": "workloads:stamp", "with": {"gates": folder, "lag": 30_000}, "labels": RELAY}
    read, write = {"uses": "file.read"}, {"uses": "file.write"}
    return await bed.submit(
        {
            "read": read | {"with": {"path": source}, "worker": "a"},
            "stamp": stamp | {"inputs": [{"from": "read", "via": _VIA}]},
            "write": write
            | {"with": {"path": folder / "copy"}, "inputs": ["stamp"], "worker": "b"},
            "fetch": read | {"needs": {"path": "write"}, "worker": "b"},
            "back": write | {"with": {"path": folder / "back"}, "inputs": ["fetch"], "worker": "a"},
        }
    )


async def strike(victim: Victim, blow: Blow) -> None:
    await asyncio.sleep(blow.at)
    spells = _FLAPS if blow.fault == "flapping" else 1
    for spell in range(spells):
        await asyncio.sleep(_UP_FOR * bool(spell))
        async with FAULTS[blow.fault](victim):
            await asyncio.sleep(blow.lasts / spells)

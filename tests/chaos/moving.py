"""A run of `sync --watch --remove-source`, in which faults overlap while files are being written.

The source is on the host of worker a, and the command runs there. It is given either that worker's
folder or a local path. The destinations are on b and perhaps c.
"""

import asyncio
import random
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGCONT, SIGKILL, Signals
from typing import NamedTuple, Self

import psutil

from streamgrid.concurrency import subtask
from streamgrid.emulation.scenario import Conditions
from tests.chaos.audit import Audit
from tests.chaos.instrument import EXCLUDED, SETTLE, Instrument
from tests.chaos.outcome import Outcome, check_aftermath
from tests.chaos.overlapping import FAULTS, SIGNALS, Blow, strike
from tests.testbed.cluster import PATIENCE, Daemon, within
from tests.testbed.faults import Part, Victim, send
from tests.testbed.kernel import COORDINATOR, KernelBed

LINKS = Conditions(rate=3e6, delay=0.01, loss=0.002)
_WORKERS = {"coordinator": None, "source": "a", "destination": "b", "second destination": "c"}
PLACES = *_WORKERS, "command"
_TIME_TO_FINISH, _AUDIT_EVERY = 90, 0.25
_INTERRUPTED = 130


class Plan(NamedTuple):
    seed: int
    is_local: bool
    destinations: int
    blows: list[Blow]

    @classmethod
    def of(cls, seed: int) -> Self:
        """Each further fault begins during the first. One in five outlasts the timeouts."""
        chance, blows = random.Random(seed), []
        is_local, destinations = chance.random() < 0.25, chance.choice([1, 2])
        places = [each for each in PLACES if destinations > 1 or each != "second destination"]
        for place in chance.sample(places, chance.choice([2, 3])):
            has_parts = "destination" in place or place == ("command" if is_local else "source")
            faults = {
                "coordinator": [*SIGNALS, "control cut"],
                "command": ["SIGKILL", *SIGNALS],
                "source": [x for x in FAULTS if x not in SIGNALS] if is_local else None,
            }.get(place) or ["SIGKILL", "SIGKILL", *SIGNALS, *FAULTS]
            fault, part = chance.choice(faults), chance.choice(["daemon", "runner", "host"])
            at = blows[0].at + chance.uniform(0, min(blows[0].lasts, 2)) if blows else None
            lasts = chance.uniform(6, 8) if chance.random() < 0.2 else chance.uniform(0.2, 3)
            part = part if has_parts and fault in SIGNALS else "host"
            blows.append(Blow(place, part, fault, at or chance.uniform(0.5, 3.5), lasts))
        return cls(seed, is_local, destinations, blows)

    def __str__(self) -> str:
        ends = f"{'local' if self.is_local else 'worker'} to {self.destinations}"
        return f"seed {self.seed}: {ends}; {'; '.join(map(str, self.blows))}"


@dataclass
class Moved(Outcome):
    files: int = 0
    commands: int = 0
    elapsed: float = 0.0

    @property
    def summary(self) -> str:
        return f"{self.elapsed:.1f} s, files {self.files}, commands {self.commands}"


class Command:
    """The sync, which is run again whenever it has ended, as a service manager would do."""

    def __init__(self, bed: KernelBed, arguments: list[str], outcome: Moved) -> None:
        self.seen: set[psutil.Process] = set()
        self._bed, self._arguments, self._outcome = bed, arguments, outcome
        self._daemon: Daemon | None = None
        self._held = asyncio.Lock()

    async def keep_running(self) -> None:
        """It may end by itself only if it finds no coordinator as it starts."""
        bed, launcher = self._bed, self._bed.links.hosts["a"].namespace.launcher
        env = {"STREAMGRID_COORDINATOR": COORDINATOR, "TMPDIR": str(bed.scratch)}
        while True:
            async with self._held:
                self._daemon = await bed.spawn("sync", *self._arguments, under=launcher, **env)
            self._outcome.commands += 1
            if (code := await asyncio.shield(self._daemon.exited())) != -SIGKILL:
                said = "".join(each.get("text", "") for each in self._daemon.events[-1:])
                if "cannot reach" not in said:
                    self._outcome.problems.append(f"the command ended with {code}: {said}")
                await asyncio.sleep(1)

    def processes(self, part: Part = "host") -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            self.seen.update(family := self._daemon.family())
            return {"host": family, "daemon": family[:1], "runner": family[1:]}[part]
        return []

    async def strike(self, blow: Blow) -> None:
        await asyncio.sleep(blow.at)
        async with self._held:
            processes = self.processes(blow.part)
            self._outcome.landed &= bool(processes)
            send(Signals[blow.fault], processes)
            await asyncio.sleep(blow.lasts)
            send(SIGCONT, processes)

    async def interrupt(self) -> None:
        self.processes()
        if (code := await self._daemon.stop()) != _INTERRUPTED:
            self._outcome.problems.append(f"the command was interrupted, and ended with {code}")


def make_bed(folder: Path) -> KernelBed:
    return KernelBed(folder, {"a": {}, "b": {}, "c": {}}, LINKS, gently=True)


async def run(bed: KernelBed, plan: Plan) -> Outcome:
    outcome, began = Moved(plan, landed=True), time.monotonic()
    for daemon in bed.daemons:
        daemon.events.clear()
    with tempfile.TemporaryDirectory(dir=bed.folder) as name:
        (source := Path(name, "source")).mkdir()
        copies = {f"{each}:{name}/{each}": Path(name, each) for each in "bc"[: plan.destinations]}
        instrument, receipts = Instrument(source, plan.seed), Path(name, "receipts")
        audit = Audit(instrument, copies, receipts)
        flags = ["--watch", "--remove-source", f"--settle={SETTLE}s", f"--receipts={receipts}"]
        places = [str(source) if plan.is_local else f"a:{source}", *copies]
        command = Command(bed, [*places, *flags, f"--exclude=*{EXCLUDED}"], outcome)
        async with subtask(command.keep_running()), subtask(_keep_auditing(audit, outcome)):
            await within(PATIENCE, lambda: all(map(Path.exists, copies.values())))
            await asyncio.gather(instrument.work(), _harm(bed, command, instrument, outcome))
            instrument.write_last()  # which only a command that has recovered can see off
            give_up_at = time.monotonic() + _TIME_TO_FINISH
            while audit.leftovers() and time.monotonic() < give_up_at:
                await asyncio.sleep(_AUDIT_EVERY)
        await command.interrupt()
        outcome.problems += [each for each in audit.problems() if each not in outcome.problems]
        outcome.problems += [f"it left {each}" for each in audit.leftovers()]
        await _check_the_end(bed, command, outcome)
    outcome.files, outcome.elapsed = len(instrument.finished), time.monotonic() - began
    return outcome


async def _harm(bed: KernelBed, command: Command, instrument: Instrument, outcome: Moved) -> None:
    async def deal(blow: Blow) -> None:
        if blow.place == "command":
            await command.strike(blow)
            return
        victim = Victim(bed, _WORKERS[blow.place], blow.part)
        await asyncio.sleep(blow.at)
        outcome.landed &= bool(victim.processes())
        await strike(victim, blow._replace(at=0))

    try:
        await asyncio.gather(*map(deal, outcome.plan.blows))
        await asyncio.sleep(1)  # so that files are also written while the sync recovers
    finally:
        instrument.stop()


async def _keep_auditing(audit: Audit, outcome: Moved) -> None:
    while True:
        outcome.problems += [each for each in audit.problems() if each not in outcome.problems]
        await asyncio.sleep(_AUDIT_EVERY)


async def _check_the_end(bed: KernelBed, command: Command, outcome: Moved) -> None:
    for job in await bed.client.jobs(limit=0):
        outcome.problems.append(f"it left job {job.id} {job.state}")
        await bed.client.cancel(job.id)
    await check_aftermath(bed, outcome)
    await within(PATIENCE, lambda: not _alive(command.seen))
    outcome.problems += [f"it left {each}" for each in _alive(command.seen)]
    send(SIGKILL, command.seen)


def _alive(processes: set[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                alive.append(each)
    return alive

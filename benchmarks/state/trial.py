"""One job with a large state on a bed of its own, and all that is seen of it."""

import asyncio
import math
import shutil
import time
import tracemalloc
from contextlib import asynccontextmanager, suppress
from itertools import pairwise
from pathlib import Path
from signal import SIGKILL
from typing import NamedTuple

import psutil

from benchmarks.harness import own_bed
from benchmarks.memory import peak_of
from benchmarks.state import state_tasks
from benchmarks.state.state_tasks import key_of, value_of
from streamgrid.emulation.scenario import Conditions
from tests.testbed.cluster import RELAY, Bed
from tests.testbed.faults import send
from tests.testbed.kernel import KernelBed, why_unavailable

LINK = Conditions(400e6 / 8, 0.001)
HOMES = "r1", "r2"
ENTRY_BYTES = {"text": 100, "dicts": 100, "groups": 28, "windows": 36}
"""An aggregate's entry has a key of 12 bytes, and 8 for each number."""
_PATIENCE = 300
_SAMPLE = 64
"""A power of two, so that a dict of this share of the entries is as full as the whole."""


class Load(NamedTuple):
    shape: str
    entries: int
    is_busy: bool = False

    def __str__(self):
        return f"{self.entries:,} {self.shape}, {'busy' if self.is_busy else 'paced'}"

    @property
    def is_aggregate(self):
        return self.shape in ("groups", "windows")

    def plain_memory(self):
        """What a plain dict of the state takes, without the allocator's overhead."""
        tracemalloc.start()
        plain = dict(map(self._entry, range(self.entries // _SAMPLE)))
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size * self.entries / len(plain)

    def _entry(self, number):
        if not self.is_aggregate:
            return key_of(number), value_of(self.shape, number)
        key = (0, key_of(number)) if self.shape == "windows" else key_of(number)
        return key, (1, 1000 + number)


class Saved(NamedTuple):
    at: float
    size: int


class Trial:
    def __init__(self, bed, load):
        self.bed, self.load, self.churn = bed, load, bed.folder / "churn"
        self.checkpoints: list[Saved] = []
        self.peaks: dict[str, int] = {}
        self.slowed: list[float] = []
        """Each time at which the task was seen to be slowed for a copy."""
        self._taken = [(time.monotonic(), 0)]
        self._changed = asyncio.Event()

    async def submit(self):
        shutil.copy(state_tasks.__file__, self.bed.folder)
        self.job = await self.bed.submit(self._tasks(), scheduler="static")
        self.status = await self.bed.client.status(self.job)

    async def watch(self):
        size = 0  # the bystanders have checkpoints of their own, which leave it as it is
        async for status in self.bed.client.watch(self.job, 0.1):
            self.status, now, task = status, time.monotonic(), status.tasks["state"]
            if (saved := self.status.checkpoint) and saved.state_bytes != size:
                self.checkpoints.append(Saved(now, size := saved.state_bytes))
                self.note_peaks()
            if task.bytes_in != self._taken[-1][1]:
                self._taken.append((now, task.bytes_in))
            if task.copy and task.copy.slowed:
                self.slowed.append(now)
            self._changed.set()
        raise AssertionError(f"the job ended: {self.status.error}")

    async def until(self, condition):
        """Returns the time at which it was seen to hold."""
        async with asyncio.timeout(_PATIENCE):
            while not condition():
                self._changed.clear()
                await self._changed.wait()
        return time.monotonic()

    async def filled(self):
        if self.load.is_aggregate:
            return await self.until((self.bed.folder / "filled").exists)
        return await self.until(lambda: self._latest("sink")[2:] == [self.load.entries])

    async def saved(self, times=1):
        count = len(self.checkpoints) + times
        return await self.until(lambda: len(self.checkpoints) >= count)

    async def move(self):
        there = next(name for name in HOMES if name != self.status.tasks["state"].worker)
        return await self.bed.client.migrate(self.job, "state", there)

    async def kill(self):
        """Returns the seconds until the task takes input again."""
        self.note_peaks()
        killed_at = time.monotonic()
        send(SIGKILL, self.bed.workers[self.status.tasks["state"].worker].runners())
        await self.until(lambda: self.status.restarts)
        before = self.status.tasks["state"].bytes_in
        back_at = await self.until(lambda: self.status.tasks["state"].bytes_in > before)
        await self.saved()
        assert self.load.is_aggregate or self._latest("sink")[2] == self.load.entries
        return back_at - killed_at

    def note_peaks(self):
        for name, daemon in {"coordinator": self.bed.coordinator, **self.bed.workers}.items():
            with suppress(psutil.Error, OSError, TypeError):  # a runner may have just ended
                self.peaks[name] = max(self.peaks.get(name, 0), *map(peak_of, daemon.family()))

    def rate(self, start, end):
        """Changes a second as the sink counts them, or an aggregate's bytes of input a second."""
        counts = self._taken if self.load.is_aggregate else self._log("sink")
        first, *_, last = (each for each in counts if start <= each[0] <= end)
        return (last[1] - first[1]) / (last[0] - first[0])

    def longest_gap(self, log, start, end):
        return _longest_gap([line[0] for line in self._log(log)], start, end)

    def longest_unsaved(self, start, end):
        return _longest_gap([each.at for each in self.checkpoints], start, end)

    def _log(self, name):
        lines = (self.bed.folder / f"{name}.times").read_text().split("\n")[:-1]
        return [[*map(float, line.split())] for line in lines]

    def _latest(self, name):
        with suppress(OSError, IndexError), Path(self.bed.folder, f"{name}.times").open() as file:
            file.seek(max(0, file.seek(0, 2) - 200))
            return [*map(float, file.read().split("\n")[-2].split())]
        return []

    def _tasks(self):
        def own(uses, worker, **options):
            return {"uses": f"state_tasks:{uses}", "with": options, "worker": worker}

        (shape, entries, is_busy), folder = self.load, self.bed.folder
        if self.load.is_aggregate:
            source = own("visits", "a", entries=entries, is_busy=is_busy, filled=folder / "filled")
            options = {"by": "user", "values": {"n": "count()", "bytes": "sum(bytes)"}}
            if shape == "windows":
                options["window"] = {"size": "1h", "time_field": "at", "time_format": "s"}
            state = {"uses": "aggregate", "with": options}
        else:
            source = own("clock", "a")
            options = {"shape": shape, "entries": entries, "is_busy": is_busy, "churn": self.churn}
            state = {"uses": "state_tasks:holder", "with": options}
        return {
            "source": source,
            "state": state | {"inputs": ["source"], "labels": RELAY},
            "sink": own("sink", "a", log=folder / "sink.times") | {"inputs": ["state"]},
            **{name: own("bystander", name, log=folder / f"{name}.times") for name in HOMES},
        }


@asynccontextmanager
async def running(folder, load, link=LINK):
    workers = {"a": {}} | dict.fromkeys(HOMES, RELAY)
    async with own_bed(folder, workers, link, Bed if why_unavailable() else KernelBed) as bed:
        await (trial := Trial(bed, load)).submit()
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(trial.watch())
            yield trial
            watching.cancel()


def _longest_gap(times, start, end):
    """Among the gaps that reach into the span. One that is still open counts up to its end."""
    gaps = pairwise([*times, max(times[-1], end)] if times else [-math.inf, end])
    return max(later - earlier for earlier, later in gaps if later > start and earlier < end)

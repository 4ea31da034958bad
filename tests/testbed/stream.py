"""An endless stream on a test bed, timed at its sink."""

import bisect
from itertools import pairwise
from typing import NamedTuple

from tests.testbed.cluster import RELAY

NOISE = {"uses": "workloads:noise"}
PLAIN = {"uses": "relay"}
TIMED = {"uses": "workloads:stopwatch"}


class Arrivals(NamedTuple):
    totals: list[tuple[float, int]]
    """The time of each arrival, and the bytes that had come by then."""

    def since(self, moment: float) -> "Arrivals":
        """The same, with `moment` as time 0."""
        return Arrivals([(time - moment, total) for time, total in self.totals])

    def total(self, at: float) -> int:
        index = bisect.bisect(self.totals, at, key=lambda arrival: arrival[0])
        return self.totals[index - 1][1] if index else 0

    def rate(self, start: float, end: float) -> float:
        return (self.total(end) - self.total(start)) / (end - start)

    def longest_gap(self, start: float, end: float) -> float:
        times = [start, *(time for time, _ in self.totals if start < time < end), end]
        return max(later - earlier for earlier, later in pairwise(times))


class Stream:
    """A job from "a" to "b"."""

    def __init__(self, bed, stop, pipeline):
        self.bed, self._stop, self._pipeline = bed, stop, pipeline
        self.other_tasks = {}

    def add_failing_region(self):
        """Call this before `start`. The region is on the same workers, and fails until the end."""
        sink = {"uses": "workloads:unwell", "with": {"until": self._stop}, "worker": "b"}
        self.other_tasks = {"feed": self._source(NOISE), "post": sink | {"inputs": ["feed"]}}

    async def start(self, source=NOISE, sink=TIMED, **middle):
        """The stream crosses the tasks in `middle`, or else a relay task."""
        tasks = {"source": self._source(source)}
        for name, task in (middle or {"relay": PLAIN}).items():
            tasks[name] = {"inputs": [[*tasks][-1]], "labels": RELAY} | task
        await self._submit(tasks | {"sink": sink | {"inputs": [[*tasks][-1]], "worker": "b"}})

    async def start_via(self, labels, source=NOISE):
        """There is no task between the ends. With no `labels`, there is no relay either."""
        edge = {"from": "source", "via": labels} if labels else "source"
        sink = TIMED | {"inputs": [edge], "worker": "b"}
        await self._submit({"source": self._source(source), "sink": sink})

    async def where(self, task="relay"):
        return (await self.bed.client.status(self.job)).tasks[task].worker

    async def finish(self):
        """Compares the checksums at the two ends, if the source keeps one."""
        self._stop.touch()
        self.status = await self.bed.client.wait(self.job, timeout=120)
        assert self.status.state == "succeeded", self.status.error
        if isinstance(sent := self.status.tasks["source"].result, dict) and "crc32" in sent:
            assert self.status.tasks["sink"].result["sums"] == sent
        return self.status.migrations

    @property
    def arrivals(self):
        """At the sink, in Unix time, once the stream has finished."""
        return Arrivals(self.status.tasks["sink"].result["totals"])

    def rate(self, start, end):
        return self.arrivals.rate(start, end)

    def _source(self, source):
        until = {} if source["uses"] == "file.read" else {"until": self._stop}
        return source | {"with": source.get("with", {}) | until, "worker": "a"}

    async def _submit(self, tasks):
        self.job = await self.bed.submit(tasks | self.other_tasks, **self._pipeline)
        await self.bed.until(self.job, lambda status: status.state == "running")

"""One run of the paper's experiment, on a cluster of its own."""

import asyncio
import math
import tempfile
import time
import traceback
from contextlib import AsyncExitStack
from itertools import groupby, product
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

from benchmarks.harness import busy_share
from benchmarks.paper.results import UNTHROTTLED, VIA, Move, Run, Sample, Setup, Throttle, Trial
from streamgrid import JobStatus
from streamgrid.emulation.scenario import Conditions, Scenario
from streamgrid.measurement.probe_budget import ProbePolicy
from streamgrid.measurement.scheduler_views import Link
from tests.testbed import ROOT
from tests.testbed.cluster import Bed
from tests.testbed.files import same_content
from tests.testbed.kernel import KernelBed

BEDS = {"kernel": KernelBed, "emulator": Bed}

_CONFIGS = ROOT / "configs"
_SITES = ("site-a", "site-b")
_SPANS = {"static": {"history": 60}, "paper": {"history": 60, "window": 10}}
"""The options that shrink with the scale, in seconds at full size."""
_SAMPLE_EVERY = 0.5
_THROTTLE_STEP = 0.1
_HEAD_START = 3.0
"""Seconds that a job has to start its runners before the next cluster may start."""
_IDLE_SECONDS = 30.0


class PaperNetwork(Scenario):
    """Every hold lasts `scale` times as long as the file says."""

    def __init__(self, seed: int, scale: float) -> None:
        super().__init__(_CONFIGS / "paper-network.yaml", {"SEED": str(seed)})
        self._scale = scale
        self.free = self.conditions(_SITES, 0)

    def conditions(self, link: Link, time: float) -> Conditions:
        return super().conditions(link, time / self._scale)

    def throttles(self, until: float) -> list[Throttle]:
        times = [step * _THROTTLE_STEP for step in range(math.ceil(until / _THROTTLE_STEP))]
        found = []
        for link in product(_SITES, self.workers):
            for conditions, span in groupby(times, lambda at, link=link: self.conditions(link, at)):
                if conditions != self.free:
                    held = list(span)
                    start, end = round(held[0], 1), round(held[-1] + _THROTTLE_STEP, 1)
                    found.append(Throttle(*link, start, end))
        return found


class Laboratory:
    """Runs trials side by side, but starts one at a time, since a start is heavy on the CPU."""

    def __init__(self, setup: Setup, folder: Path, sources: dict[int, Path]) -> None:
        self._setup = setup
        self._folder = folder
        self._sources = sources
        self._starting = asyncio.Lock()

    async def run(self, trial: Trial, *, measure_idle: bool) -> Run:
        """A bed that breaks makes a failed run, and spares the runs beside it."""
        try:
            return await self._run(trial, measure_idle)
        except Exception as error:
            traceback.print_exc()
            return Run(trial=trial, elapsed=0.0, error=f"the bed failed: {error!r:.200}")

    async def _run(self, trial: Trial, measure_idle: bool) -> Run:
        network, source = PaperNetwork(trial.seed, self._setup.scale), self._sources[trial.size]
        throttled = trial.scheduler != UNTHROTTLED
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            copy = Path(folder, "copy")
            async with AsyncExitStack() as stack:
                async with self._starting:
                    bed = self._bed(Path(folder), network, throttled)
                    await stack.enter_async_context(bed)
                    if trial.scheduler == VIA:
                        bed.links.set(*_SITES, 0)
                    job = await bed.submit(**self._pipeline(trial, source, copy))
                    following = asyncio.create_task(_follow(bed, job))
                    stack.callback(following.cancel)
                    await asyncio.wait([following], timeout=_HEAD_START * self._setup.scale)
                status, samples = await following
                links = await bed.client.links()
                idle_rate = await _idle_rate(bed) if measure_idle else None
            error = None if status.state == "succeeded" else status.error or str(status.state)
            if not (error or await same_content(source, copy)):
                error = "the copy differs from its source"
            await asyncio.to_thread(copy.unlink, missing_ok=True)
        moves = [Move(m.at, m.source, m.target, m.reason, m.pause_ms) for m in status.migrations]
        relay = status.tasks.get("relay")
        return Run(
            trial=trial,
            elapsed=status.elapsed,
            error=error,
            first_relay=moves[0].source if moves else relay and relay.worker,
            moves=moves,
            probe_bytes=sum(link.probe_bytes for link in links),
            idle_rate=idle_rate,
            throttles=network.throttles(status.elapsed) if throttled else [],
            samples=samples,
        )

    def _bed(self, folder: Path, network: PaperNetwork, throttled: bool) -> Bed:
        return BEDS[self._setup.bed](
            folder,
            {site: {} for site in _SITES} | network.workers,
            network if throttled else network.free,
            gently=True,
            probes={"interval": ProbePolicy.interval * self._setup.scale},
        )

    def _pipeline(self, trial: Trial, source: Path, copy: Path) -> dict[str, Any]:
        tasks = YAML(typ="safe").load(_CONFIGS / "copy.yaml")["tasks"]
        tasks["read"]["with"]["path"], tasks["write"]["with"]["path"] = source, copy
        if trial.scheduler == UNTHROTTLED:
            tasks["relay"]["worker"] = "r1"
            return {"tasks": tasks, "scheduler": "static"}
        if trial.scheduler == VIA:
            tasks["write"]["inputs"] = [{"from": "read", "via": tasks.pop("relay")["labels"]}]
            return {"tasks": tasks}
        spans = _SPANS.get(trial.scheduler, {})
        options = {name: seconds * self._setup.scale for name, seconds in spans.items()}
        return {"tasks": tasks, "scheduler": {"uses": trial.scheduler, "with": options}}


async def _follow(bed: Bed, job: str) -> tuple[JobStatus, list[Sample]]:
    samples, before = [], psutil.cpu_times()
    async for status in bed.client.watch(job, _SAMPLE_EVERY):
        now = psutil.cpu_times()
        busy, before = round(busy_share(before, now), 2), now
        samples.append(Sample(round(status.elapsed, 3), status.tasks["write"].bytes_in, busy))
    return status, samples


async def _idle_rate(bed: KernelBed) -> float:
    await asyncio.sleep(_HEAD_START)  # for any probe under way to end
    began, before = time.monotonic(), {name: sum(bed.traffic(name)) for name in bed.workers}
    await asyncio.sleep(_IDLE_SECONDS)
    most = max(sum(bed.traffic(name)) - before[name] for name in bed.workers)
    return most / (time.monotonic() - began)

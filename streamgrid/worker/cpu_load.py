"""How busy the cores are that this worker may use, whoever is using them.

In a container, the CPU quotas of Linux's control groups can leave less than the machine has.
"""

import asyncio
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamgrid.protocol.messages import WorkerLoad

_EVERY = 1.0


class Quota(NamedTuple):
    cores: float
    used: float
    """The seconds of CPU time used so far by all processes that share the quota."""
    at: float

    def spare_since(self, earlier: "Quota") -> float:
        return max(0.0, self.cores - (self.used - earlier.used) / (self.at - earlier.at))


def read_quotas(process: Path = Path("/proc/self")) -> dict[Path, Quota]:
    """Reads the quotas of the process's group and of those above it. Any may change at any time."""
    quotas = {}
    with suppress(OSError, ValueError):  # there are no control groups
        groups = dict(_groups(process))
        for folder in groups.get("", ()):  # version 2
            with suppress(OSError, ValueError):  # the quota is missing, or is "max"
                quota, period = map(int, (folder / "cpu.max").read_text().split())
                counts = dict(map(str.split, (folder / "cpu.stat").read_text().splitlines()))
                used = int(counts["usage_usec"]) / 1e6
                quotas[folder] = Quota(quota / period, used, time.monotonic())
        for folder, accounts in zip(groups.get("cpu", ()), groups.get("cpuacct", ()), strict=False):
            with suppress(OSError, ValueError):
                if (quota := _number(folder / "cpu.cfs_quota_us")) > 0:
                    period = _number(folder / "cpu.cfs_period_us")
                    used = _number(accounts / "cpuacct.usage") / 1e9
                    quotas[folder] = Quota(quota / period, used, time.monotonic())
    return quotas


def _groups(process: Path) -> Iterator[tuple[str, list[Path]]]:
    """Yields each controller, with the folders of the process's group and its visible ancestors."""
    own: dict[str, Path] = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))
    for line in _lines(process / "mountinfo"):
        fields = line.split(" ")
        root, mounted_at, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            if controller in own and own[controller].is_relative_to(root):
                group = own[controller].relative_to(root)
                yield controller, [mounted_at / each for each in (group, *group.parents)]


def _lines(file: Path) -> list[str]:
    return file.read_bytes().decode(errors="surrogateescape").rstrip("\n").split("\n")


def _number(file: Path) -> int:
    return int(file.read_text())


async def report(send: Callable[[WorkerLoad], None]) -> None:
    await asyncio.sleep(2 * _EVERY)  # so that a short `run` never pays for the import
    import psutil

    with suppress(OSError):
        psutil.cpu_percent(percpu=True)
    latest = read_quotas()
    while True:
        await asyncio.sleep(_EVERY)
        try:
            percents = psutil.cpu_percent(percpu=True)
        except OSError:  # such as running out of descriptors, which may pass
            continue
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        own = [percents[core] for core in allowed if core < len(percents)] or percents
        earlier, latest = latest, read_quotas()
        send(load_of(own, earlier, latest))


def load_of(
    percents: Sequence[float], earlier: Mapping[Path, Quota], latest: Mapping[Path, Quota]
) -> WorkerLoad:
    """The part of a core that a quota withholds counts as busy, so the rest is truly to spare."""
    cores, spare = len(percents), len(percents) - sum(percents) / 100
    for group in earlier.keys() & latest.keys():
        cores = min(cores, math.ceil(latest[group].cores))
        spare = min(spare, latest[group].spare_since(earlier[group]))
    return WorkerLoad(cores, max(0.0, cores - spare))

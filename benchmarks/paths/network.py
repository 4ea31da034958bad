"""A network from "a" to "b" described by its paths, and a stream that is measured on it."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.harness import PAYLOAD, own_bed
from streamgrid.emulation.scenario import Conditions, Scenario
from tests.testbed.cluster import RELAY, scenario_of
from tests.testbed.kernel import KernelBed, KernelLinks
from tests.testbed.stream import NOISE, Arrivals, Stream

MBIT = 1e6 / 8
DIRECT = "direct"
SETTLED = 0.4
"""The share of a run after which its rate counts as settled: 8 s of 20."""


def way(mbits: float, round_trip_ms: float, loss: float = 0.0, **more: float) -> Conditions:
    """Each direction of a path."""
    return Conditions(mbits * MBIT, round_trip_ms / 2000, loss, **more)


def describe(path: Conditions) -> str:
    loss = f", {path.loss:.1%} loss" if path.loss else ""
    return f"{path.rate / MBIT:.3g} Mbit/s, {path.delay * 2000:.0f} ms{loss}"


def rule(conditions: Conditions) -> dict[str, float]:
    """The keys that give `conditions` in a scenario file."""
    usual = Conditions()._asdict()
    return {key: value for key, value in conditions._asdict().items() if value != usual[key]}


class Network(NamedTuple):
    keys: dict[str, Any]
    """Those of its scenario file."""
    relays: tuple[str, ...] = ()
    uplinks: tuple[str, ...] = ()

    def having(self, **keys: Any) -> "Network":
        return self._replace(keys=self.keys | keys)

    def scenario(self, folder: Path) -> Scenario:
        with TemporaryDirectory(dir=folder) as own:
            return scenario_of(Path(own), **self.keys)


def with_relays(paths: Mapping[str, Conditions]) -> Network:
    """Each name but `DIRECT` is a relay, which lies halfway.

    The rate and the loss are on the first leg of one relay and the second leg of the next.
    """
    rules = [{"between": ["a", "b"], **rule(paths[DIRECT])}]
    relays = tuple(name for name in paths if name != DIRECT)
    for index, relay in enumerate(relays):
        narrow, wide = ("a", "b") if index % 2 == 0 else ("b", "a")
        half = {"delay": paths[relay].delay / 2}
        rules.append({"between": [narrow, relay], **rule(paths[relay]), **half})
        rules.append({"between": [wide, relay], **half})
    return Network({"links": rules}, relays=relays)


def with_uplinks(paths: Mapping[str, Conditions]) -> Network:
    """Each name is a device of "a"."""
    rules = [{"worker": "a", "device": name, **rule(path)} for name, path in paths.items()]
    return Network({"uplinks": rules}, uplinks=tuple(paths))


class Transfer(Stream):
    """Its times are seconds since it was submitted."""

    began_at: float

    @property
    def now(self) -> float:
        return time.time() - self.began_at

    @property
    def arrivals(self) -> Arrivals:
        return super().arrivals.since(self.began_at)

    async def until(self, moment: float) -> None:
        await asyncio.sleep(moment - self.now)

    async def relayed(self) -> int:
        """The payload that has been sent through relays, as the runners count it."""
        [channel] = (await self.bed.client.status(self.job)).channels
        return sum(path.bytes_sent for path in channel.paths if path.relay)


@asynccontextmanager
async def bare_links(folder: Path, network: Network, begin: bool = True):
    """The hosts "a" and "b", with no daemons on them."""
    scenario = network.scenario(folder)
    links = KernelLinks(scenario.conditions, scenario)
    try:
        await links.lay(["a", "b"])
        if begin:
            links.begin()
        yield links
    finally:
        await links.close()


def bed_for(folder: Path, network: Network):
    workers = {"a": {}, "b": {}} | dict.fromkeys(network.relays, RELAY)
    flags = {"a": [f"--uplink={device}" for device in network.uplinks]}
    return own_bed(folder, workers, network.scenario(folder), flags=flags)


@asynccontextmanager
async def transfer_on(bed: KernelBed, block: int = 2**15, **source: Any):
    """A stream flows for as long as this is entered, and is then verified.

    The sink can time only whole blocks, so a slow network needs small ones.
    """
    stream = Transfer(bed, bed.folder / "stop", {})
    stream.began_at = time.time()
    noise = NOISE | {"with": {"block": block, **source}}
    await stream.start_via(RELAY if bed.workers.keys() - {"a", "b"} else None, noise)
    yield stream
    bed.links.lift_limits()
    await stream.finish()


@asynccontextmanager
async def transfer(folder: Path, network: Network, **source: Any):
    async with bed_for(folder, network) as bed, transfer_on(bed, **source) as stream:
        yield stream


async def by_streamgrid(folder: Path, network: Network, seconds: float, **source: Any) -> Arrivals:
    async with transfer(folder, network, **source) as stream:
        await stream.until(seconds)
    return stream.arrivals


class Shares(NamedTuple):
    """What was delivered, as a share of the payload that a rate has room for."""

    settled: float
    whole: float
    """With start-up."""

    @classmethod
    def of(cls, rate: float, arrivals: Arrivals, seconds: float) -> "Shares":
        rates = (arrivals.rate(start, seconds) for start in (SETTLED * seconds, 0))
        return cls(*(each / (rate * PAYLOAD) for each in rates))

    def __str__(self) -> str:
        return f"{self.settled:.1%} ({self.whole:.1%} with start-up)"


def chosen(options: Any, rows: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, row) for name, row in rows.items() if options.only in name]

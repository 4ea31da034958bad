"""Paths that die or fall silent."""

import asyncio
import random
import signal
from contextlib import suppress

from benchmarks.harness import side_by_side
from benchmarks.paths.network import (
    DIRECT,
    SETTLED,
    Network,
    bed_for,
    chosen,
    rule,
    transfer,
    way,
    with_relays,
    with_uplinks,
)
from tests.testbed.faults import Victim, send
from tests.testbed.files import random_file, same_content

_PATH = way(20, 40)
_RELAYS = with_relays(dict.fromkeys([DIRECT, "r1", "r2"], _PATH))
_UPLINKS = with_uplinks(dict.fromkeys(["up1", "up2", "up3"], _PATH))
_WATCHED = 4


async def _kill_relay(bed):
    send(signal.SIGKILL, Victim(bed, "r1").processes())


async def _silence_far_leg(bed):
    bed.links.set_rate("r1", "b", 0)


async def _silence_direct(bed):
    bed.links.set_rate("a", "b", 0)


async def _silence_uplink(bed):
    bed.links.set_uplink("a", "up1", 0)


async def _remove_uplink(bed):
    await bed.links.set_state("a", "up1", "removed")


FAULTS = {
    "a relay is killed": (_RELAYS, "r1", _kill_relay, {}),
    "a relay's far leg goes silent": (_RELAYS, "r1", _silence_far_leg, {}),
    "the direct link goes silent": (_RELAYS, None, _silence_direct, {}),
    "the only path in use goes silent": (_RELAYS, None, _silence_direct, {"rate": _PATH.rate / 2}),
    "an uplink goes silent": (_UPLINKS, "up1", _silence_uplink, {}),
    "an uplink is removed": (_UPLINKS, "up1", _remove_uplink, {}),
}
"""Each row has a network, the relay or uplink that is hit, the fault, and the source's options."""


async def failover(options, folder, targets):
    allowed = 0.3 + 4 * _PATH.delay

    async def measure(name, network, victim, fault, source):
        async with transfer(folder, network, block=2**14, **source) as stream:
            await stream.until(SETTLED * options.seconds + random.random())
            [channel] = (await stream.bed.client.status(stream.job)).channels
            flow = sum(path.flow for path in channel.paths if (path.relay or path.uplink) == victim)
            struck_at = stream.now
            await fault(stream.bed)
            await asyncio.sleep(_WATCHED)
        stall = stream.arrivals.longest_gap(struck_at, struck_at + _WATCHED)
        restarts, in_use = stream.status.restarts, flow > _PATH.rate / 4
        figure = f"{name}: a stall of {stall:.2f} s, {restarts} restarts"
        figure += "" if in_use else ", but the path was not in use"
        met = in_use and stall <= allowed and not restarts
        targets.check(met, figure, f"{allowed:.2f} s, no restart")

    rows = (measure(name, *row) for name, row in chosen(options, FAULTS))
    await side_by_side(options.parallel or 2, rows)


async def intermittent(options, folder, targets):
    """The file needs 52 s of the link, so it cannot cross within one spell."""
    up, silent, spells = 30, 12, 4
    outages = [{"at": up + n * (up + silent), "for": silent, "down": True} for n in range(spells)]
    network = Network({"links": [rule(way(0.064, 100)), *outages]})
    source, copy = random_file(folder / "source", 400_000), folder / "copy"
    write = {"uses": "file.write", "with": {"path": copy}, "inputs": ["read"], "worker": "b"}
    tasks = {"read": {"uses": "file.read", "with": {"path": source}, "worker": "a"}, "write": write}
    async with bed_for(folder, network) as bed:
        job = await bed.submit(tasks)
        with suppress(TimeoutError):
            async with asyncio.timeout(spells * (up + silent)):
                await bed.client.wait(job)
        status = await bed.client.status(job)
    same = status.state == "succeeded" and await same_content(source, copy)
    figure = (
        f"64 kbit/s, up for {up} s and silent for {silent} s: 400 KB "
        f"{'arrived' if same else 'had not arrived'} after {status.elapsed:.0f} s, "
        f"with {status.restarts} restarts"
    )
    targets.check(same, figure, "it arrives")

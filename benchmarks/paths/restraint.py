"""Where more paths or connections would gain nothing, or only take from others."""

import asyncio
import math

from benchmarks.harness import PAYLOAD, side_by_side
from benchmarks.paths.network import (
    DIRECT,
    SETTLED,
    Shares,
    bed_for,
    chosen,
    rule,
    transfer,
    transfer_on,
    way,
    with_relays,
)
from benchmarks.paths.peers import iperf

_UPLINK = way(40, 0)
_NAMES = DIRECT, "r1", "r2", "r3"


def _behind_one_uplink(paths, round_trip_ms, queue=0.1):
    network = with_relays(dict.fromkeys(_NAMES[:paths], way(math.inf, round_trip_ms)))
    return network.having(uplinks=[{"worker": "a", "queue": queue, **rule(_UPLINK)}])


SHARED = {
    "30 ms": _behind_one_uplink(4, 30),
    "100 ms, with a queue of 1 s": _behind_one_uplink(4, 100, queue=1.0),
}
RIVALS = {
    "one path of 30 ms, the flow comes second": (_behind_one_uplink(1, 30), False),
    "one path of 100 ms, the flow comes first": (_behind_one_uplink(1, 100), True),
    "four paths of 30 ms, the flow comes first": (_behind_one_uplink(4, 30), True),
    "four paths of 100 ms, the flow comes second": (_behind_one_uplink(4, 100), False),
}
_HEAD_START = 3


async def shared_uplink(options, folder, targets):
    async def measure(name, network):
        start, end = SETTLED * options.seconds, options.seconds
        async with transfer(folder, network) as stream:
            await stream.until(start)
            before = await stream.relayed()
            await stream.until(end)
            after = await stream.relayed()
        shares = Shares.of(_UPLINK.rate, stream.arrivals, end)
        relayed = (after - before) / (end - start) / stream.rate(start, end)
        figure = f"four paths share an uplink, {name}: {shares} of it, {relayed:.1%} relayed"
        targets.check(shares.settled >= 0.95 and relayed <= 0.05, figure, "95%, at most 5% relayed")

    await side_by_side(options.parallel or 2, (measure(*row) for row in chosen(options, SHARED)))


async def slow_source(options, folder, targets):
    """The relays' paths are as fast as the direct link, and shorter."""
    direct = way(40, 60)
    network = with_relays({DIRECT: direct, "r1": way(40, 20), "r2": way(40, 20)})
    async with transfer(folder, network, rate=direct.rate / 2) as stream:
        await stream.until(options.seconds)
        relayed = await stream.relayed()
    sent = stream.arrivals.total(options.seconds)
    figure = f"a source at half the direct link's rate: {relayed:,} of {sent:,} bytes relayed"
    targets.check(sent and not relayed, figure, "none")


async def fairness(options, folder, targets):
    """Two cubic flows take long to even out, so this case runs for half as long again."""
    seconds = round(1.5 * options.seconds)

    async def measure(name, network, flow_is_first):
        async def flow(bed):
            await asyncio.sleep(0 if flow_is_first else _HEAD_START)
            return await iperf(bed.links, seconds)

        async with bed_for(folder, network) as bed, asyncio.TaskGroup() as group:
            rival = group.create_task(flow(bed))
            await asyncio.sleep(_HEAD_START if flow_is_first else 0)
            async with transfer_on(bed) as stream:
                theirs = Shares.of(_UPLINK.rate, await rival, seconds).settled
                ended_at = stream.now
        ours = stream.rate(ended_at - (1 - SETTLED) * seconds, ended_at) / (_UPLINK.rate * PAYLOAD)
        figure = f"{name}: a cubic flow keeps {theirs:.0%}, and streamgrid has {ours:.0%}"
        targets.check(theirs >= 1 / 3, figure, "a third")

    rows = (measure(name, *row) for name, row in chosen(options, RIVALS))
    await side_by_side(options.parallel or 4, rows)

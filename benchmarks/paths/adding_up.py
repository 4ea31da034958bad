"""Paths that differ: whether they add up, and whether a poor one ever does harm."""

import asyncio
import math
import random
from statistics import median

from benchmarks.harness import PAYLOAD, side_by_side
from benchmarks.paths.network import (
    DIRECT,
    SETTLED,
    Shares,
    by_streamgrid,
    chosen,
    describe,
    rule,
    way,
    with_relays,
    with_uplinks,
)
from benchmarks.paths.peers import by_iperf

_FAST_IS_NEAR = way(45, 10), way(15, 60), way(3, 200)
_FAST_IS_FAR = way(3, 10), way(15, 60), way(45, 200)
_BY_RELAY, _BY_UPLINK = (DIRECT, "r1", "r2", "r3"), ("up1", "up2", "up3", "up4")
_LEAST = 0.97


def _relays(paths):
    return with_relays(dict(zip(_BY_RELAY, paths, strict=False)))


def _uplinks(paths):
    return with_uplinks(dict(zip(_BY_UPLINK, paths, strict=False)))


UNEQUAL = {
    "relays, the fastest nearest": (_relays, _FAST_IS_NEAR),
    "relays, the fastest farthest": (_relays, _FAST_IS_FAR),
    "uplinks, the fastest nearest": (_uplinks, _FAST_IS_NEAR),
    "uplinks, the fastest farthest": (_uplinks, _FAST_IS_FAR),
}


async def unequal(options, folder, targets):
    async def measure(name, lay_out, paths):
        total, end = sum(path.rate for path in paths), options.seconds
        arrivals = await by_streamgrid(folder, lay_out(paths), end)

        def is_full_from(at):
            return min(arrivals.rate(at, at + 2), arrivals.rate(at, end)) >= 0.9 * total * PAYLOAD

        moments = (step / 4 for step in range(4 * (end - 2)))
        full_at = next(filter(is_full_from, moments), math.inf)
        figure = f"{name}: 90% from {full_at:g} s, and {Shares.of(total, arrivals, end)} of the sum"
        targets.check(full_at <= 8, figure, "90% within 8 s")

    rows = (measure(name, *row) for name, row in chosen(options, UNEQUAL))
    await side_by_side(options.parallel or 2, rows)


def draw(seed):
    """Returns a kind of network, the network, and each of its paths as it would be alone."""
    dice = random.Random(seed)

    def between(low, high):
        return low * (high / low) ** dice.random()

    paths = [
        way(
            between(1, 20),
            between(10, 200),
            loss=dice.choice([0, 0, 0, 0.001, 0.01]),
            jitter=dice.choice([0, 0, 0.002, 0.01]),
            queue=dice.choice([0.05, 0.1, 0.3, 1.0]),
        )
        for _ in range(dice.randint(2, 4))
    ]
    kind = dice.choice(["relays", "relays", "uplinks", "uplinks", "relays behind one uplink"])
    network = _uplinks(paths) if kind == "uplinks" else _relays(paths)
    if kind == "relays behind one uplink":
        shared = way(between(1, 20), 0)
        network = network.having(uplinks=[{"worker": "a", **rule(shared)}])
        paths = [path._replace(rate=min(path.rate, shared.rate)) for path in paths]
    return kind, network, paths


async def random_networks(options, folder, targets):
    """A path is measured alone only if it has room for more than the stream could match."""
    start, end = SETTLED * options.seconds, options.seconds

    async def share_of_best(seed):
        kind, network, paths = draw(seed)
        ours = (await by_streamgrid(folder, network, end, block=2**13)).rate(start, end)
        rivals = [path for path in paths if ours < _LEAST * path.rate * PAYLOAD]
        alone = await asyncio.gather(
            *(
                by_iperf(folder, _relays([path]), end, congestion)
                for path in rivals
                for congestion in ("cubic", "bbr")
            )
        )
        others = (path.rate * PAYLOAD for path in paths if path not in rivals)
        best = max([*others, *(arrivals.rate(start, end) for arrivals in alone)])
        listed = "; ".join(map(describe, paths))
        print(f"        seed {seed}: {ours / best:.1%} of the best, {kind}: {listed}", flush=True)
        return ours / best, seed

    shares = await side_by_side(options.parallel or 8, map(share_of_best, options.seeds))
    (worst, seed), below = min(shares), sum(share < _LEAST for share, _ in shares)
    figure = (
        f"{len(shares)} random networks: at worst {worst:.1%} of the best single path (seed "
        f"{seed}), median {median(share for share, _ in shares):.0%}, {below} under {_LEAST:.0%}"
    )
    targets.check(not below, figure, f"never under {_LEAST:.0%}")

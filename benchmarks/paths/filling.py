"""One long link, with and without loss."""

import asyncio

from benchmarks.harness import side_by_side
from benchmarks.paths.network import (
    DIRECT,
    Shares,
    by_streamgrid,
    chosen,
    describe,
    way,
    with_relays,
)
from benchmarks.paths.peers import by_iperf, by_ssh

LOSSY = {
    "clean": (0.0, False, 0.9),
    "0.1% loss": (0.001, False, 0.9),
    "1% loss": (0.01, False, 0.8),
    "cubic locked, 0.1% loss": (0.001, True, 0.8),
}
"""Each row has the loss each way, whether the route locks cubic, and the target."""


async def lossy(options, folder, targets):
    async def compare(name, loss, locked, target):
        path, seconds = way(100, 100, loss), options.seconds
        network = with_relays({DIRECT: path}).having(lock_cubic=locked)
        better = {"iperf3 16 x cubic": ("cubic", 16)} if locked else {"iperf3 BBR": ("bbr", 1)}
        runs = {
            "streamgrid": by_streamgrid(folder, network, seconds, block=2**17),
            "ssh": by_ssh(folder, network, seconds),
            "iperf3 cubic": by_iperf(folder, network, seconds),
            **{peer: by_iperf(folder, network, seconds, *how) for peer, how in better.items()},
        }
        arrivals = await asyncio.gather(*runs.values())
        _report(name, path, dict(zip(runs, arrivals, strict=True)), seconds, target, targets)

    rows = (compare(name, *row) for name, row in chosen(options, LOSSY))
    await side_by_side(options.parallel or 1, rows)


async def long_fast(options, folder, targets):
    """One connection is held back by `tcp_wmem`, so eight show what the bed can carry."""
    path, seconds = way(400, 200), options.seconds
    network = with_relays({DIRECT: path})
    arrivals = {"streamgrid": await by_streamgrid(folder, network, seconds, block=2**18)}
    arrivals["iperf3 8 x BBR"] = await by_iperf(folder, network, seconds, "bbr", 8)
    arrivals["ssh"], arrivals["iperf3 cubic"] = await asyncio.gather(
        by_ssh(folder, network, seconds), by_iperf(folder, network, seconds)
    )
    ceiling = Shares.of(path.rate, arrivals["iperf3 8 x BBR"], seconds).settled
    _report(describe(path), path, arrivals, seconds, min(0.85, ceiling), targets)


def _report(name, path, arrivals, seconds, target, targets):
    shares = {who: Shares.of(path.rate, each, seconds) for who, each in arrivals.items()}
    ours = shares.pop("streamgrid")
    peers = ", ".join(f"{who} {share.settled:.1%}" for who, share in shares.items())
    targets.check(ours.settled >= target, f"{name}: {ours} of the link; {peers}", f"{target:.0%}")

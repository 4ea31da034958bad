"""Recorded links: a movable task beside the oracle, and three uplinks beside Multipath TCP."""

import asyncio
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.harness import PARALLEL, PAYLOAD, main, own_bed, side_by_side
from benchmarks.paths.network import Network, by_streamgrid
from benchmarks.paths.peers import by_mptcp
from streamgrid.emulation.comparison import compare
from streamgrid.emulation.scenario import Scenario, read_trace
from streamgrid.units import format_rate, parse_duration
from tests.testbed import ROOT
from tests.testbed.cluster import RELAY
from tests.testbed.kernel import why_no_delay_line

CONFIGS = ROOT / "configs"
NETWORK = CONFIGS / "traced-network.yaml"
JUDGED = "nyu-lte"
ENDLESS = 10**15
UPLINKS = "up1", "up2", "up3"
UPLINK_SETS = {JUDGED: (6, 60, 6), "starlink-autobahn": (1, 30, 1), "ucc-5g": (2, 30, 1)}
"""For each set: the draws, the seconds of each, and how many of its beds two cores carry."""
SETTLED = 5


class WithHeaders(Scenario):
    """The traces record TCP's payload, as the simulator takes them. The kernel counts frames."""

    queue = None

    def conditions(self, link, time):
        conditions = super().conditions(link, time)
        queue = self.queue if link[0] == "site-a" else None
        return conditions._replace(rate=conditions.rate / PAYLOAD, queue=queue)


def traces_of(options, name):
    if not any((folder := options.traces.absolute() / name).glob("*.csv")):
        sys.exit(f"{folder} holds no .csv files")
    return folder


def seeds_of(options, usual):
    return range(options.seed, options.seed + (options.draws or usual))


def variables(folder, seed):
    """The other links are 100 Mbit/s, or more where a trace would outrun that."""
    fastest = max(max(read_trace(path).rates) for path in folder.glob("*.csv"))
    other_links = f"{max(fastest, 12.5e6):.0f}B/s"
    paths = {"SOURCE": "source", "COPY": "copy", "TRACES": str(folder.absolute())}
    return paths | {"OTHER_LINKS": other_links, "SEED": str(seed)}


def simulate(folder, schedulers, seconds, seeds, first_seed=1):
    given = variables(folder, first_seed)
    results = compare(
        CONFIGS / "copy.yaml",
        NETWORK,
        schedulers,
        seeds=seeds,
        size=ENDLESS,
        duration=seconds,
        variables=given,
    )
    return {result.scheduler: result for result in results}


async def simulated(options, folder, targets):
    traces_of(options, JUDGED)
    folders = sorted({path.parent for path in options.traces.glob("*/*.csv")})
    run = partial(
        simulate,
        schedulers=["static", "paper", "adaptive"],
        seconds=options.seconds or 300,
        seeds=options.draws or 20,
        first_seed=options.seed,
    )
    print(
        "| Set | Oracle | `static` | `paper` | `adaptive` | Its moves | Its probes |",
        "|---" * 7 + "|",
        sep="\n",
    )
    with ProcessPoolExecutor() as pool:
        tables = dict(zip((folder.name for folder in folders), pool.map(run, folders), strict=True))
    for name, results in tables.items():
        *schedulers, oracle = results.values()
        shares, adaptive = (f"{each.of_oracle:.1%}" for each in schedulers), results["adaptive"]
        costs = f"{adaptive.moves:.1f}", f"{adaptive.probe_share:.1%}"
        print("|", " | ".join([name, format_rate(oracle.rate), *shares, *costs]), "|")
    share = tables[JUDGED]["adaptive"].of_oracle
    targets.check(share >= 0.85, f"adaptive delivers {share:.1%} of the oracle on {JUDGED}", "85%")


async def for_real(folder, network, seconds, scheduler="adaptive"):
    """The bytes at the sink after `seconds`, the moves, and the probes' bytes."""
    async with own_bed(folder, {"site-a": {}, "site-b": {}} | network.workers, network) as bed:
        stop = bed.folder / "stop"
        job = await bed.submit(
            {
                "read": {"uses": "workloads:noise", "with": {"until": stop}, "worker": "site-a"},
                "relay": {"uses": "relay", "inputs": ["read"], "labels": RELAY},
                "write": {"uses": "checksum", "inputs": ["relay"], "worker": "site-b"},
            },
            scheduler=scheduler,
        )
        await asyncio.sleep(seconds)
        status, links = await bed.client.status(job), await bed.client.links()
        stop.touch()
        bed.links.lift_limits()
        tasks = (await bed.client.wait(job, timeout=300)).tasks
    assert tasks["read"].result == tasks["write"].result is not None
    return (
        status.tasks["write"].bytes_in,
        len(status.migrations),
        sum(link.probe_bytes for link in links),
    )


async def against_simulation(options, folder, targets):
    traces, seeds, seconds = (
        traces_of(options, JUDGED),
        seeds_of(options, 3),
        options.seconds or 300,
    )
    runs = (for_real(folder, WithHeaders(NETWORK, variables(traces, s)), seconds) for s in seeds)
    real = await side_by_side(options.parallel or 5, runs)
    for seed, (delivered, moves, probed) in zip(seeds, real, strict=True):
        results = simulate(traces, ["adaptive"], seconds, 1, seed)
        simulated, oracle = (result.runs[0] for result in results.values())
        ratio = delivered / simulated.bytes
        figure = (
            f"seed {seed}: {delivered / 1e6:.0f} MB for real "
            f"({moves} moves, probes {probed / delivered:.1%}), "
            f"{simulated.bytes / 1e6:.0f} simulated ({simulated.moves} moves), "
            f"{oracle.bytes / 1e6:.0f} by the oracle; ratio {ratio:.3f}"
        )
        targets.check(abs(ratio - 1) <= 0.1, figure, "within 10%")


async def movable(options, folder, targets):
    """The oracle is on the best input link in every second, and moves at no cost."""
    traces, seconds = traces_of(options, JUDGED), options.seconds or 120

    async def share_of_oracle(seed):
        network = WithHeaders(NETWORK, variables(traces, seed))
        network.queue = options.queue
        delivered, moves, probed = await for_real(folder, network, seconds, options.scheduler)
        oracle = PAYLOAD * sum(
            max(network.conditions(("site-a", relay), at + 0.5).rate for relay in network.workers)
            for at in range(seconds)
        )
        print(
            f"        seed {seed}: {delivered / oracle:.1%} of {format_rate(oracle / seconds)}, "
            f"{moves} moves, probes {probed / max(delivered, 1):.1%}",
            flush=True,
        )
        return delivered / oracle

    runs = map(share_of_oracle, seeds_of(options, 10))
    shares = await side_by_side(options.parallel or 5, runs)
    figure = (
        f"{options.scheduler} delivers {fmean(shares):.1%} of the oracle on {JUDGED} over "
        f"{len(shares)} draws, at worst {min(shares):.1%}"
    )
    targets.check(fmean(shares) >= 0.85, figure, "85%")


def three_uplinks(traces, seed, queue):
    """The traces begin just after time 0, so that the worker can join before they do."""
    both_ways = {"worker": "a", "device": UPLINKS, "delay": "25ms"}
    out = {"direction": "out", "at": "1ms", "traces": traces / "*.csv", "queue": queue}
    return Network({"seed": seed, "uplinks": [both_ways, both_ways | out]}, uplinks=UPLINKS)


async def uplinks(options, folder, targets):
    for name in options.sets:
        draws, seconds, parallel = UPLINK_SETS[name]
        seconds, traces = options.seconds or seconds, traces_of(options, name)
        networks = [three_uplinks(traces, s, options.queue) for s in seeds_of(options, draws)]
        offered = [_offered(network.scenario(folder), seconds) for network in networks]
        ours = partial(by_streamgrid, block=2**15 if name == JUDGED else 2**18)
        runs = (by(folder, network, seconds) for by in (ours, by_mptcp) for network in networks)
        limit = options.parallel or parallel
        rates = [each.rate(SETTLED, seconds) for each in await side_by_side(limit, runs)]
        shares = [rate / total for rate, total in zip(rates, offered * 2, strict=True)]
        our_shares, their_shares = shares[: len(networks)], shares[len(networks) :]
        figure = (
            f"three uplinks on {name}, {format_rate(fmean(offered))} in all: streamgrid "
            f"{_listed(our_shares)}, MPTCP {_listed(their_shares)}"
        )
        if name == JUDGED:
            targets.check(fmean(our_shares) >= fmean(their_shares), figure, "MPTCP's share")
        else:
            print(f"        {figure}", flush=True)


def _offered(scenario, seconds):
    """The mean rate of payload that the uplinks have room for together."""
    return PAYLOAD * fmean(
        sum(scenario.uplink("a", "out", at + 0.5, device).rate for device in UPLINKS)
        for at in range(SETTLED, seconds)
    )


def _listed(shares):
    return f"{fmean(shares):.1%} ({', '.join(f'{share:.0%}' for share in shares)})"


if __name__ == "__main__":
    if reason := why_no_delay_line():
        print(f"{reason}, so only --case simulated can run", file=sys.stderr)
    main(
        [uplinks, movable, simulated, against_simulation],
        __doc__,
        traces={
            "type": Path,
            "required": True,
            "help": f"holds a folder of traces for each set, such as {JUDGED}",
        },
        sets={"nargs": "+", "choices": UPLINK_SETS, "default": UPLINK_SETS, "help": "for uplinks"},
        scheduler={"default": "adaptive", "help": "for movable"},
        seconds={"type": int, "help": "of each run; each case has its own default"},
        draws={"type": int, "help": "each case has its own default"},
        seed=1,
        queue={"type": parse_duration, "default": 0.5, "help": "of a traced link; default: 500ms"},
        parallel=PARALLEL,
    )

"""What failures cost a transfer at 100 Mbit/s, and whether a slow uplink passes for one.

All settings are the defaults. The sink's count goes back with the job, so work that is done twice
counts as lost.
"""

import asyncio
import random
import sys
import time
from statistics import median

from benchmarks.harness import RELAYS, main, own_bed, stream_on_own_bed
from benchmarks.paths.peers import iperf
from tests.testbed.cluster import RELAY, scenario_of
from tests.testbed.faults import Victim, killed, vanished
from tests.testbed.kernel import why_no_delay_line
from tests.testbed.namespaces import tool
from tests.testbed.stream import NOISE, PLAIN

WARM_UP, BASELINE, MARGIN = 8, 4, 2
REGION_SECONDS = 15
CASES = {
    "the relay's runner is killed": (killed, "runner", 3),
    "the relay's daemon is killed": (killed, "daemon", 3),
    "both are killed": (killed, "host", 3),
    "the relay vanishes": (vanished, "host", 4),
    "the coordinator is killed": (killed, None, 3),
}
"""Each case has a fault, the part of the relay that it hits, and the seconds that it may cost."""


async def seconds_lost(folder, fault, part, allowed):
    async with stream_on_own_bed(folder, RELAYS[:3]) as stream:
        await stream.start()
        await asyncio.sleep(WARM_UP + random.random())
        worker = await stream.where() if part else None
        struck_at = time.time()
        async with fault(Victim(stream.bed, worker, part or "daemon")):
            await asyncio.sleep(allowed + MARGIN)
            ended_at = time.time()
        await stream.finish()
    safe_at = struck_at - MARGIN  # before the checkpoint that it went back to
    usual = stream.rate(safe_at - BASELINE, safe_at)
    return (ended_at - safe_at) * (1 - stream.rate(safe_at, ended_at) / usual)


async def dead_processes(options, folder, targets):
    for name, (fault, part, allowed) in CASES.items():
        losses = [await seconds_lost(folder, fault, part, allowed) for _ in range(options.runs)]
        figure = f"{name}: {median(losses):.2f} s lost, at worst {max(losses):.2f}"
        targets.check(max(losses) <= allowed, figure, f"{allowed} s")


async def failing_region(options, folder, targets):
    """The time is counted from the start, when restarts come fastest."""

    async def rate(*, beside_failures):
        async with stream_on_own_bed(folder, RELAYS[:1]) as stream:
            if beside_failures:
                stream.add_failing_region()
            await stream.start(relay=PLAIN | {"worker": RELAYS[0]})
            began_at = time.time()
            await asyncio.sleep(REGION_SECONDS)
            await stream.finish()
        return stream.rate(began_at, began_at + REGION_SECONDS), stream.status.restarts

    alone, _ = await rate(beside_failures=False)
    beside, restarts = await rate(beside_failures=True)
    figure = (
        f"beside a region that restarts {restarts} times: {beside / alone:.1%} of its rate alone"
    )
    targets.check(beside >= 0.9 * alone and restarts > 1, figure, "90%")


async def saturated_uplink(options, folder, targets):
    """Cubic flows keep the queue of the relay's uplink full, and its heartbeats wait in it too."""
    if reason := why_no_delay_line() or (not tool("iperf3") and "this case needs iperf3"):
        sys.exit(reason)
    uplink = {"worker": "a", "rate": "2Mbit/s", "queue": "2s"}
    network = scenario_of(folder, links=[{"delay": "20ms"}], uplinks=[uplink])
    workers = {"a": RELAY, "b": {}, "c": {}, "spare": RELAY}
    async with own_bed(folder, workers, network) as bed:
        stop = folder / "stop"
        tasks = {
            "source": NOISE | {"with": {"until": stop}, "worker": "c"},
            "relay": PLAIN | {"inputs": ["source"], "labels": RELAY},
            "sink": {"uses": "checksum", "inputs": ["relay"], "worker": "b"},
        }
        job = await bed.submit(tasks, scheduler="static")
        await bed.until(job, lambda status: status.state == "running")
        await bed.client.migrate(job, "relay", "a")
        await iperf(bed.links, round(options.minutes * 60), "--parallel", 2)
        stop.touch()
        bed.links.lift_limits()
        status = await bed.client.wait(job, timeout=120)
    assert status.tasks["sink"].result == status.tasks["source"].result
    figure = f"{status.restarts} restarts in {options.minutes:g} minutes behind a full queue of 2 s"
    targets.check(not status.restarts, figure, "none")


if __name__ == "__main__":
    main([dead_processes, failing_region, saturated_uplink], __doc__, runs=3, minutes=10.0)

"""The resource service and the default scheduler, on real daemons."""

import asyncio
import json

import pytest

from tests.testbed import ROOT
from tests.testbed.cluster import PATIENCE, RELAY

CONFIGS = ROOT / "configs"
RATE = 4e6


def stream(stop, source=None, sink=None):
    source = source or {"uses": "workloads:noise", "with": {}}
    return {
        "source": source | {"with": source["with"] | {"until": stop}, "worker": "a"},
        "relay": {"uses": "relay", "inputs": ["source"], "labels": RELAY},
        "sink": (sink or {"uses": "checksum"}) | {"inputs": ["relay"], "worker": "b"},
    }


async def asked(ask, condition):
    """The first of the things that `ask` returns to meet `condition`."""
    async with asyncio.timeout(PATIENCE):
        while not (found := next(filter(condition, await ask()), None)):
            await asyncio.sleep(0.1)
    return found


@pytest.mark.parametrize(("site", "rate"), [("a", 0), ("b", RATE / 10)])
@pytest.mark.slow
async def test_it_leaves_a_bad_link_and_records_why(make_bed, tmp_path, cli, site, rate):
    bed, stop = await make_bed(rate=RATE), tmp_path / "stop"
    job = await bed.submit(stream(stop))
    status = await bed.until(job, lambda status: status.tasks["sink"].bytes_in > RATE)
    left = status.tasks["relay"].worker
    bed.links.set(site, left, rate)
    move = await asked(
        lambda: bed.client.decisions(job),
        lambda each: each.action == "move" and each.worker != left and each.realised_gain,
    )
    stop.touch()
    tasks = (await bed.client.wait(job)).tasks
    assert tasks["source"].result == tasks["sink"].result
    assert (f"from a to {left}" if site == "a" else f"from {left} to b") in move.reason
    assert move.predicted_gain > 0 < move.realised_gain
    assert f"relay moves to {move.worker}" in (await cli("decisions", job, env=bed.env)).out


@pytest.mark.parametrize(
    ("ends", "limit"),
    [
        ({"source": {"uses": "workloads:paced", "with": {"rate": "20KB/s"}}}, 'source "source"'),
        ({"sink": {"uses": "workloads:stopwatch", "with": {"rate": "1MB/s"}}}, 'sink "sink"'),
    ],
)
@pytest.mark.slow
async def test_it_names_a_limit_that_is_no_link_and_stays(make_bed, tmp_path, ends, limit):
    bed = await make_bed(rate=RATE)
    scheduler = {"uses": "adaptive", "with": {"window": "1s"}}
    job = await bed.submit(stream(tmp_path / "stop", **ends), scheduler=scheduler)
    await asked(
        lambda: bed.client.decisions(job), lambda each: each.at > 3 and limit in each.reason
    )
    assert (await bed.client.cancel(job)).migrations == []


@pytest.mark.slow
async def test_a_link_in_use_is_measured_unprobed_and_its_history_outlives_the_coordinator(
    make_bed, tmp_path, cli, write
):
    bed, stop = await make_bed("a", "b", "r1", rate=10 * RATE), tmp_path / "stop"
    bed.links.set("a", "r1", RATE, delay=0.01)
    job = await bed.submit(stream(stop))
    await asked(
        bed.client.links, lambda link: link.source == "a" and link.prediction_error is not None
    )
    used = {(link.source, link.target): link for link in await bed.client.links(measure=True)}[
        "a", "r1"
    ]
    assert (used.probe_bytes, used.flow > 0) == (0, True)
    assert used.round_trip > 0.015  # each of the emulator's timers may ring a millisecond early
    assert (await asked(bed.client.workers, lambda worker: worker.load is not None)).cores >= 1
    stop.touch()
    await bed.client.wait(job)

    history = await bed.client.link_history("a", "r1")
    await bed.coordinator.stop()
    await bed.start_coordinator()
    assert (await bed.client.link_history("a", "r1"))[: len(history)] == history
    assert len([link for link in await bed.client.links() if link.predicted]) >= 5
    assert (await bed.client.decisions(job))[0].action == "place"

    assert (await cli("links", "--export", "recorded", env=bed.env)).code == 0
    pipeline = write("p.yaml", {"tasks": stream(stop)})
    replay = await cli(
        "simulate", pipeline, "--network", "recorded/network.yaml", "--duration", "2s", "--json"
    )
    assert 0 < json.loads(replay.out)[-1]["rate"] < 1.5 * RATE


async def test_simulate_compares_schedulers_and_runs_no_task(cli, write, out):
    write("first.py", FIRST)
    pipeline = write("copy.yaml", (CONFIGS / "copy.yaml").read_text() + "requires: [absent]")
    network = write("net.yaml", "links: [{rate: 10MB/s}, {to: relay-1, at: 5s, rate: 1MB/s}]")
    command = ("simulate", pipeline, "--network", network, "--scheduler", "first:First", "adaptive")
    env = {"SOURCE": "absent", "COPY": str(out / "copy")}
    outcome = await cli(*command, "--seeds", 2, "--size", "100MB", "--json", env=env)
    first, adaptive, oracle = json.loads(outcome.out)
    assert oracle["seconds"] == pytest.approx(10, abs=0.1)
    assert first["of_oracle"] < 0.3 < 0.8 < adaptive["of_oracle"] < 1
    assert [run["seed"] for run in adaptive["runs"]] == [0, 1]
    assert not any(out.iterdir())
    refusal = await cli(*command, env=env)
    assert (refusal.code, "give its --size" in refusal.err) == (2, True)


FIRST = """
from streamgrid.scheduling import Scheduler

class First(Scheduler):
    def place(self, task, view):
        return task.candidates[0]
"""

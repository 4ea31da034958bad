"""Moves and broken connections change nothing about the result."""

import asyncio
import random

import pytest

from streamgrid import RequestError
from tests.testbed.cluster import RELAY, assert_intact, copy_through_relay, scrambled_stream


async def flowing(bed, job, task="sink"):
    """Returns once more data has reached `task`."""
    seen = (await bed.client.status(job)).tasks[task].bytes_in
    return await bed.until(job, lambda status: status.tasks[task].bytes_in > seen)


def other(worker):
    return {"r1": "r2", "r2": "r1"}[worker]


def idle(tmp_path, name="idle", **options):
    options["gate"] = tmp_path / "gate"
    return {"t": {"uses": f"usertasks:{name}", "with": options, "labels": RELAY}}


@pytest.mark.slow
async def test_every_task_of_a_busy_stream_moves_anywhere(bed, tmp_path):
    tasks = scrambled_stream(tmp_path / "stop", rate=None)
    for task in tasks.values():
        task |= {"worker": None, "labels": {}}
    job, dice = await bed.submit(tasks, scheduler="static"), random.Random(0)
    await flowing(bed, job)
    moves = [
        bed.client.migrate(job, dice.choice([*tasks]), dice.choice([*bed.workers]))
        for _ in range(40)
    ]
    moved = [move for move in await asyncio.gather(*moves) if move]
    (tmp_path / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert len(status.migrations) == len(moved) > 20
    assert all(move.pause_ms > 0 for move in moved)


@pytest.mark.parametrize(("task", "neighbour"), [("relay", "a"), ("scramble", "b")])
@pytest.mark.slow
async def test_a_move_off_a_dead_link(make_bed, tmp_path, task, neighbour):
    bed = await make_bed(rate=2e7)
    job = await bed.submit(scrambled_stream(tmp_path / "stop"), scheduler="static")
    here = (await flowing(bed, job)).tasks[task].worker
    bed.links.set(here, neighbour, 0)
    await bed.client.migrate(job, task, other(here))
    await flowing(bed, job)
    (tmp_path / "stop").touch()
    assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_a_move_onto_a_dead_link_is_aborted_and_costs_nothing(make_bed, tmp_path):
    bed = await make_bed(rate=2e7)
    job = await bed.submit(scrambled_stream(tmp_path / "stop"), scheduler="static")
    there = other((await flowing(bed, job)).tasks["relay"].worker)
    bed.links.set("a", there, 0)
    with pytest.raises(RequestError, match=f'worker "{there}" cannot reach worker "a"'):
        await bed.client.migrate(job, "relay", there)
    (tmp_path / "stop").touch()
    assert_intact(status := await bed.client.wait(job))
    assert (len(status.migrations), len(status.aborted_migrations)) == (0, 1)


@pytest.mark.slow
async def test_dropped_connections_resume_exactly(make_bed, tmp_path):
    bed = await make_bed("a", "r1", "b", rate=2e7)
    job = await bed.submit(scrambled_stream(tmp_path / "stop"))
    for cuts in range(10):
        await bed.until(
            job, lambda s, n=cuts: [c.connections > n for c in s.channels].count(True) >= 2
        )
        await flowing(bed, job)
        bed.links.cut_connections()
    (tmp_path / "stop").touch()
    assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_a_path_that_goes_silent_is_noticed_and_resumed(make_bed, tmp_path):
    bed = await make_bed("a", "r1", "b", rate=2e7)
    job = await bed.submit(scrambled_stream(tmp_path / "stop"))
    await flowing(bed, job)
    bed.links.set("r1", "b", 0)
    status = await bed.until(
        job, lambda status: 'no connection with "scramble"' in (status.tasks["sink"].note or "")
    )
    assert [*status.tasks["sink"].connection_errors] == ["scramble"]
    bed.links.changed.clear()
    (tmp_path / "stop").touch()
    assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_paper_places_by_measured_bandwidth_and_leaves_a_link_that_slows(make_bed, tmp_path):
    bed = await make_bed(rate=2e7)
    bed.links.set("a", "r1", 2e6)
    tasks = scrambled_stream(tmp_path / "stop")
    tasks["scramble"] |= {"worker": "b", "labels": {}}
    job = await bed.submit(
        tasks, scheduler={"uses": "paper", "with": {"window": "1s", "drop": 0.05}}
    )
    status = await bed.until(job, lambda status: status.tasks["sink"].bytes_in > 4e7)
    assert status.tasks["relay"].worker == "r2"
    links = {(link.source, link.target): link.predicted for link in await bed.client.links()}
    assert links["a", "r1"] < links["a", "r2"]
    bed.links.set("a", "r2", 5e4)
    [move] = (await bed.until(job, lambda status: status.migrations)).migrations
    assert (move.source, move.target) == ("r2", "r1")
    assert "of its peak" in move.reason
    (tmp_path / "stop").touch()
    assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_a_task_that_has_returned_moves_with_what_it_has_yet_to_deliver(bed, tmp_path):
    gate = tmp_path / "gate"
    job = await bed.submit(
        {
            "t": {"uses": "usertasks:numbers", "with": {"count": 50}, "labels": RELAY},
            "sink": {
                "uses": "usertasks:collect",
                "with": {"gate": gate},
                "inputs": ["t"],
                "worker": "b",
            },
        }
    )
    status = await bed.until(
        job, lambda s: s.channels and s.channels[0].bytes_queued == s.tasks["t"].bytes_out > 0
    )
    await bed.client.migrate(job, "t", other(status.tasks["t"].worker))
    gate.touch()
    status = await bed.client.wait(job)
    assert (status.tasks["t"].result, status.tasks["sink"].result) == (50, {"t": [*range(50)]})


async def test_finally_blocks_see_why_and_can_change_nothing(bed, tmp_path):
    sink = {"sink": {"uses": "checksum", "inputs": ["t"], "worker": "b"}}
    job = await bed.submit(idle(tmp_path, log=tmp_path / "log") | sink)
    await bed.client.migrate(job, "t", "r2")
    await bed.workers["r1"].logged("runner stopped")
    (tmp_path / "gate").touch()
    status = await bed.client.wait(job)
    assert status.tasks["t"].result == [("r1", False), ("r2", True)]
    assert status.tasks["sink"].result["length"] == 0
    assert (tmp_path / "log").read_text() == "r1 moved\nr2 None\n"


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("idle", {"poison": True}, r"ctx.state\['hash'\] is of type HASH"),
        ("never_safe", {}, "no safe point within 1 s"),
    ],
)
@pytest.mark.slow
async def test_a_task_that_cannot_be_saved_stays_and_goes_on(
    make_bed, tmp_path, task, options, cause
):
    bed = await make_bed("r1", "r2", safe_point_timeout="1s")
    job = await bed.submit(idle(tmp_path, task, **options))
    with pytest.raises(RequestError, match=cause):
        await bed.client.migrate(job, "t", "r2")
    if task == "never_safe":
        await bed.until(job, lambda status: "no safe point for" in (status.tasks["t"].note or ""))
    (tmp_path / "gate").touch()
    status = await bed.client.wait(job)
    assert (status.state, status.tasks["t"].worker) == ("succeeded", "r1")


@pytest.mark.slow
async def test_a_subtasks_safe_point_does_not_lose_the_batch_in_hand(bed, tmp_path):
    gate, inputs = tmp_path / "gate", ["source", "hold"]
    job = await bed.submit(
        {
            "source": {"uses": "usertasks:numbers", "with": {"count": 600}, "worker": "a"},
            "hold": {"uses": "usertasks:script", "with": {"steps": [gate]}, "worker": "a"},
            "t": {"uses": "usertasks:slow_with_a_ticker", "inputs": inputs, "labels": RELAY},
            "sink": {"uses": "usertasks:collect", "inputs": ["t"], "worker": "b"},
        }
    )
    here = (await bed.until(job, lambda status: status.tasks["sink"].bytes_in)).tasks["t"].worker
    await asyncio.gather(
        *(bed.client.migrate(job, "t", w) for w in [other(here), here] * 2), return_exceptions=True
    )
    gate.touch()
    status = await bed.client.wait(job)
    assert status.migrations
    assert status.tasks["sink"].result == {"t": [*range(600)]}


@pytest.mark.slow
async def test_a_tasks_own_timeout_does_not_wake_it_while_it_is_parked(make_bed, tmp_path):
    bed = await make_bed("r1", "r2")
    job = await bed.submit(idle(tmp_path, "counts_timeouts", log=tmp_path / "log"))
    for worker in ("r2", "r1", "r2"):
        await bed.client.migrate(job, "t", worker)
    (tmp_path / "gate").touch()
    assert (await bed.client.wait(job)).tasks["t"].result == len((tmp_path / "log").read_text())


@pytest.mark.slow
async def test_a_task_moves_while_its_producer_has_yet_to_start(bed, tmp_path):
    later = {"uses": "usertasks:echo", "needs": {"value": "t"}, "worker": "a"}
    relay = {"uses": "relay", "inputs": ["later"], "labels": RELAY}
    job = await bed.submit(idle(tmp_path) | {"later": later, "relay": relay})
    status = await bed.until(job, lambda status: status.state == "running")
    assert (await bed.client.migrate(job, "relay", other(status.tasks["relay"].worker))).pause_ms
    (tmp_path / "gate").touch()
    assert (await bed.client.wait(job)).state == "succeeded"


@pytest.mark.parametrize("scheduler", ["static", "adaptive"])
@pytest.mark.slow
async def test_a_job_does_not_wait_for_ever_on_a_dead_candidate(make_bed, source, out, scheduler):
    bed = await make_bed(rate=1e8)
    bed.links.set("a", "r1", 0)
    status = await bed.client.wait(
        await bed.submit(copy_through_relay(source, out / "copy"), scheduler=scheduler)
    )
    assert (status.state, status.tasks["relay"].worker) == ("succeeded", "r2")


@pytest.mark.slow
async def test_a_drained_worker_can_be_stopped_without_harm(bed, tmp_path):
    jobs = [await bed.submit(scrambled_stream(tmp_path / "stop"), name) for name in ("one", "two")]
    for job in jobs:
        for task in ("relay", "scramble"):
            await bed.client.migrate(job, task, "r1")
    moves = await bed.client.drain("r1")
    assert [(move.source, move.target) for move in moves] == [("r1", "r2")] * 4
    assert {w.name: w.state for w in await bed.client.workers()}["r1"] == "draining"
    assert await bed.workers["r1"].stop() == 0
    (tmp_path / "stop").touch()
    for job in jobs:
        assert_intact(await bed.client.wait(job))


@pytest.mark.slow
async def test_drain_names_what_has_to_stay(make_bed, source, out):
    bed = await make_bed("a", "r1", "b", rate=5e5)
    await flowing(bed, await bed.submit(copy_through_relay(source, out / "copy")), "write")
    with pytest.raises(RequestError, match="job/relay: no other worker can take it"):
        await bed.client.drain("r1")
    with pytest.raises(RequestError, match=r"job/write: file\.write stays on the worker"):
        await bed.client.drain("b")
    await bed.client.drain("b", undo=True)
    assert [worker.state for worker in await bed.client.workers()] == ["up", "up", "draining"]

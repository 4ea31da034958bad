"""What a failure takes back, and what the job only waits out."""

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.cluster.silences import Silences
from streamgrid.protocol.assignments import Fault, Phase
from streamgrid.protocol.checkpoints import CheckpointAck
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.status import ChannelStatus, Counters
from tests.unit.coordinator.job.story import CHAIN, LOOK, Story

BRANCH = {
    "feed": TaskSpec("mine:feed", b"", worker="a"),
    "post": TaskSpec("mine:post", b"", ("feed",), worker="b"),
}
EVERYONE = "a", "b", "r1", "r2"


def crash(story, task, fault=Fault.CRASH):
    story.report(story.where(task), task, Phase.FAILED, error="boom", fault=fault)


def epochs(story, tasks):
    return [story.job.record.tasks[name].placement.epoch for name in tasks]


def unprotected():
    """Its source has acknowledged what no checkpoint holds, so a restart would fail it."""
    story = Story(CHAIN | {"read": replace(CHAIN["read"], checkpoint=False)}).start()
    story.report("a", "read", Phase.RUNNING, committed=0)
    return story


# Regions.


def test_a_failure_takes_back_only_its_own_region():
    story = Story(CHAIN | BRANCH).start()
    story.checkpoint(1)
    before = epochs(story, CHAIN)
    crash(story, "post")
    assert epochs(story, CHAIN) == before
    assert story.told["a"].attempts == {"feed": 1, "post": 1}
    assert story.order("a", "feed").restore.counters.bytes_in == 1
    assert story.job.record.recoveries[0].tasks == ("feed", "post")


def test_a_healthy_region_is_saved_and_moved_while_another_fails_in_a_loop():
    story = Story(CHAIN | BRANCH).start()
    request = story.move_until(Phase.PREPARED)
    story.step(after=1)
    for worker, task in [("a", "read"), ("r1", "relay"), ("b", "write")]:
        crash(story, "post", Fault.TRANSIENT)
        story.step(after=1)
        story.acknowledge(worker, task)
    story.report("r2", "relay", Phase.RESTORED, pause=0.01)
    story.step(after=1)
    assert story.job.checkpoints.snapshots.keys() == CHAIN.keys()
    assert request.migration.target == "r2"


def test_a_job_is_running_although_one_region_fails_before_it_has_started():
    story = Story(BRANCH | {"lone": TaskSpec("mine:lone", b"", worker="a")})
    story.step()
    crash(story, "post", Fault.TRANSIENT)
    assert story.job.record.state == "pending"
    story.report("a", "lone", Phase.RUNNING)
    assert story.job.record.state == "running"


def test_each_region_has_its_own_allowance_of_restarts():
    story = Story(CHAIN | BRANCH, restarts=1).start()
    for task in ("post", "write"):
        crash(story, task)
        assert story.where(task)
    crash(story, "post")
    assert story.job.record.error.startswith('after 1 restart, task "post"')


def test_a_region_that_cannot_go_back_is_not_failed_by_another():
    story = Story(CHAIN | BRANCH | {"read": replace(CHAIN["read"], checkpoint=False)}).start()
    story.report("a", "read", Phase.RUNNING, committed=0)
    crash(story, "post")
    assert (story.job.record.outcome, story.job.record.attempt) == (None, 1)


@pytest.mark.parametrize(("culprit", "taken_back"), [("post", ("feed", "post")), ("write", ())])
def test_a_result_that_is_undone_takes_back_the_regions_that_have_used_it(culprit, taken_back):
    head = {"head": TaskSpec("mine:head", b"", ("read",), worker="a")}
    needy = {"feed": replace(BRANCH["feed"], needs={"value": "head"})}
    story = Story(CHAIN | head | BRANCH | needy).start()
    story.report("a", "head", Phase.FINISHED, result=b"\x01")
    story.step(after=11)
    story.report("a", "feed", Phase.RUNNING)
    crash(story, culprit)
    assert story.job.record.recoveries[0].tasks == taken_back
    assert bool(story.where("feed")) == bool(taken_back)


def test_a_damaged_checkpoint_takes_back_another_region_that_is_starting_from_it():
    story = Story(CHAIN | BRANCH).start()
    story.checkpoint(1)
    story.checkpoint(2)
    crash(story, "post")
    story.report("a", "feed", Phase.RUNNING)
    crash(story, "write")
    crash(story, "write", Fault.DAMAGED)
    story.step(after=1)
    assert story.order("a", "feed").restore.counters.bytes_in == 1


def test_sinks_that_decline_checkpoints_in_two_regions_do_not_wait_for_each_other():
    sinks = {name: TaskSpec("mine:sink", b"", worker="a") for name in ("one", "two")}
    story = Story(sinks).start()
    for name in sinks:
        story.report("a", name, Phase.COMMITTING)
    for name in [*sinks, *sinks]:
        refusal = CheckpointAck(story.order("a", name).round.number, problem="no", lasting=True)
        story.report("a", name, Phase.COMMITTING, ack=refusal)
    assert all(story.order("a", name).may_commit for name in sinks)


def test_a_region_that_is_always_in_a_hurry_does_not_keep_another_from_being_saved():
    story = Story(CHAIN | BRANCH).start()
    for _ in range(4):
        story.report("a", "feed", Phase.RUNNING, committed=0, hurried=True)
        story.acknowledge("a", "feed")
        story.acknowledge("b", "post")
        story.step(after=0.4)
    assert story.order("a", "read").round.open


# Silence.


@pytest.mark.parametrize("seconds", [10, 600])
def test_a_coordinator_that_was_cut_off_restarts_nothing_as_its_workers_come_back(seconds):
    story = Story().start()
    story.listen(seconds, deaf_to=EVERYONE)
    story.listen(5, deaf_to=["r1"], silent=("relay",))
    story.listen(60)
    assert (story.job.record.attempt, story.job.waiting_for(story.now)) == (0, None)


def test_a_worker_that_fell_silent_earlier_also_has_time_to_return_from_a_general_outage():
    story = Story().start()
    story.listen(4, deaf_to=["r1"])
    story.listen(10, deaf_to=EVERYONE)
    story.listen(9, deaf_to=["r1"], silent=("relay",))
    assert story.job.record.attempt == 0


def test_a_coordinator_that_starts_after_an_outage_gives_every_worker_time_to_rejoin():
    story = Story().start()
    story.listen(10, deaf_to=EVERYONE)
    story.cluster.silences = Silences()
    story.restart_coordinator()
    story.listen(9, deaf_to=["r1"], silent=("relay",))
    assert story.job.record.attempt == 0


def test_a_worker_that_does_not_come_back_with_the_others_is_given_up():
    story = Story().start()
    story.listen(10, deaf_to=EVERYONE)
    story.listen(11, deaf_to=["r1"], silent=("relay",))
    assert story.job.record.attempt == 1


def test_a_task_that_its_neighbours_still_hear_is_waited_for_but_not_for_ever():
    story = Story().start()
    story.listen(25, deaf_to=["r1"])
    assert story.job.record.attempt == 0
    assert 'worker "r1" to return' in story.job.waiting_for(story.now)
    story.listen(10, deaf_to=["r1"])
    assert story.job.record.attempt == 1


def test_a_task_that_nobody_hears_restarts_elsewhere_within_two_heartbeats():
    story = Story().start()
    story.listen(2, deaf_to=["r1"], silent=("relay",))
    story.advise()
    assert story.where("relay") == "r2"


@pytest.mark.parametrize(("round_trip", "seconds"), [(0.0, 2.5), (0.5, 4.0)])
def test_a_worker_with_another_uplink_is_given_time_to_turn_to_it(round_trip, seconds):
    story = Story().start()
    story.cluster.workers["r1"].uplinks = Uplink("fibre"), Uplink("lte")
    story.cluster.round_trips["r1"] = round_trip
    story.listen(seconds - LOOK, deaf_to=["r1"], silent=("relay",))
    assert story.job.record.attempt == 0
    story.listen(LOOK, deaf_to=["r1"], silent=("relay",))
    assert story.job.record.attempt == 1


def test_a_silent_stream_alone_loses_no_task():
    story = Story().start()
    story.listen(60, silent=("relay",))
    assert story.job.record.attempt == 0


def test_a_task_with_no_neighbour_restarts_once_its_worker_times_out():
    story = Story({"relay": replace(CHAIN["relay"], inputs=())}).start()
    story.listen(6, deaf_to=["r1"])
    assert story.job.record.attempt == 1


def test_nothing_restarts_while_the_region_has_to_wait_for_another_worker_anyway():
    story = Story().start()
    story.listen(100, deaf_to=["a", "r1"], silent=("relay",))
    assert story.job.record.attempt == 0
    assert 'worker "a" to return' in story.job.waiting_for(story.now)


def test_a_region_that_cannot_go_back_waits_for_a_silent_worker():
    story = unprotected()
    story.listen(100, deaf_to=["r1"], silent=("relay",))
    story.listen(1)
    assert (story.job.record.outcome, story.job.waiting_for(story.now)) == (None, None)


def test_a_cancel_waits_for_a_silent_source_that_may_have_acknowledged_something():
    story = unprotected()
    story.listen(10, deaf_to=EVERYONE)
    story.job.cancel()
    story.listen(10, deaf_to=EVERYONE)
    assert story.job.draining.holds_up


def test_relays_that_flap_spend_no_restart():
    story = Story(restarts=1).start()
    for _ in range(8):
        story.listen(3, deaf_to=[story.where("relay")], silent=("relay",))
        story.listen(15)
        story.advise()
        for name, at in story.job.record.live_tasks().items():
            story.report(at.worker, name, Phase.RUNNING)
    assert (story.job.record.attempt, story.job.record.outcome) == (8, None)


def test_a_stream_that_never_connects_is_named_at_once_and_waited_for_until_the_deadline():
    story = Story(deadline=20).start()
    story.report("a", "read", Phase.RUNNING, connection_errors={"relay": "no route"})
    story.report(
        "r1", "relay", Phase.RUNNING, inputs=(ChannelStatus("read", "relay", False, 0, 0, 0),)
    )
    awaited = 'a connection from task "read" to "relay": no route'
    assert story.job.waiting_for(story.now) == awaited
    story.listen(21)
    assert story.job.record.error == f"it waited 20 s for {awaited}"


# Sick workers.


def test_a_worker_that_cannot_start_a_runner_is_avoided_and_spends_no_restart():
    story = Story(restarts=0).start()
    crash(story, "relay", Fault.WORKER)
    story.advise()
    assert story.where("relay") == "r2"


def test_a_task_that_fails_twice_on_one_worker_is_tried_on_another():
    story, places = Story().start(), []
    for _ in range(2):
        crash(story, "relay")
        story.step(after=1)
        story.advise()
        places.append(story.where("relay"))
    assert places == ["r1", "r2"]
    story.step(after=200)
    assert story.job.placer.candidates("relay") == ("r1", "r2")


# Clocks and waits.


@pytest.mark.parametrize("jump", [-3600, 7200])
def test_a_coordinator_whose_clock_has_jumped_restarts_and_saves_as_usual(jump):
    story = Story().start()
    for _ in range(2):
        crash(story, "write", Fault.TRANSIENT)
    story.now += jump
    story.restart_coordinator()
    crash(story, "write", Fault.TRANSIENT)
    story.step(after=1)
    assert story.start().checkpoint(1)


def test_a_stop_fails_once_nothing_moves_behind_a_stuck_sink():
    story = Story().start()
    request = story.job.stop()
    story.step()
    story.acknowledge("a", "read")
    story.acknowledge("r1", "relay")
    for volume in range(3):
        story.report("b", "write", Phase.RUNNING, counters=Counters(volume))
        story.step(after=8)
    assert request.error is None
    story.step(after=3)
    assert request.error == "nothing has moved for 10 s, and the checkpoint waits for write"

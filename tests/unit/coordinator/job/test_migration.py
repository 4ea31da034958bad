"""Migrations in the job's state machine, fed events in awkward orders."""

import pytest

from streamgrid import RequestError
from streamgrid.cli.copy_news import CopyNews
from streamgrid.cli.top_view import Overview, draw
from streamgrid.coordinator.api.explain import Explainer
from streamgrid.coordinator.api.status import job_status, outline
from streamgrid.dashboard.components.job_graph import graph_of
from streamgrid.forecasting import Forecaster
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.protocol.assignments import Handover, Phase
from streamgrid.protocol.status import CopyProgress
from streamgrid.protocol.status_text import describe_move
from streamgrid.scheduling import Move
from streamgrid.scheduling.invocation import Advice
from streamgrid.units import format_duration
from tests.unit.coordinator.job.story import Story
from tests.unit.measurement.test_bottleneck import task


@pytest.fixture
def story():
    return Story().start()


def test_a_move_from_start_to_finish(story):
    request, old = story.job.migrate("relay", "r2"), story.order("r1", "relay").epoch
    story.step()
    new = story.order("r2", "relay")
    assert (new.predecessor.epoch, story.order("r1", "relay").park_for) == (old, None)
    assert new.epoch > max(peer.epoch for peer in (new.inputs | new.outputs).values())

    story.report("r2", "relay", Phase.PREPARED)
    assert story.order("r1", "relay").park_for == new.epoch
    assert story.order("b", "write").inputs["relay"].epoch == old, "nothing is fenced yet"

    story.report("r2", "relay", Phase.RESTORED)
    assert (story.order("r1", "relay"), story.order("r2", "relay").predecessor) == (None, None)
    assert story.order("b", "write").inputs["relay"].epoch == new.epoch
    assert not request.settled

    story.report("r2", "relay", Phase.RUNNING, pause=0.0125)
    assert (request.migration.source, request.migration.pause_ms) == ("r1", 12.5)


def copy_some(story, done):
    story.report("r1", "relay", Phase.RUNNING, copy=CopyProgress(1, done, 1000))
    story.report("r2", "relay", Phase.STARTING, state_received=done)
    return job_status(story.job, story.now)


def test_a_long_copy_is_shown_as_it_goes_and_then_recorded(story):
    request, news, told = story.job.migrate("relay", "r2"), CopyNews(), []
    story.step()
    for done in range(10, 1000, 10):
        told += news.lines(status := copy_some(story, done))
        story.step(after=1)
    progress = 'relay is moving to "r2": copying its state ahead, {}% of 1,000 entries'
    assert told == [progress.format(each) for each in (1, *range(10, 100, 10))]
    assert any(line.endswith(progress.format(99)) for line in draw(Overview([], [status])))
    assert "on r1, 99% copied" in graph_of(status, outline(story.job), None, None)[0]["relay"]
    tasks = {"relay": task("r1")}
    why = Explainer(story.job, tasks, MeasurementService(Forecaster), story.now)
    assert f"under way: {progress.format(99)}" in why.explain(status, [], None).lines

    story.report("r2", "relay", Phase.PREPARED)
    assert job_status(story.job, story.now).tasks["relay"].copy is None
    story.report("r2", "relay", Phase.RESTORED)
    story.report("r2", "relay", Phase.RUNNING, pause=0.02)
    assert request.migration.copy_seconds == 99
    assert f"copying for {format_duration(99)}, pausing 20 ms" in describe_move(request.migration)


def test_a_copy_to_a_worker_that_begins_to_drain_is_aborted(story):
    request = story.job.migrate("relay", "r2")
    story.step()
    copy_some(story, 10)
    story.job.cluster.set_draining("r2", True)
    story.step()
    assert (request.error, story.order("r2", "relay")) == ('worker "r2" began to drain', None)


def test_no_safe_point_aborts_unparks_and_backs_off(story):
    request = story.move_until(Phase.PREPARED)
    story.step(after=10.1)
    assert request.error == "it reached no safe point within 10 s"
    assert (story.order("r1", "relay").park_for, story.order("r2", "relay")) == (None, None)
    story.job.on_advice(Advice(move=Move("relay", "r2", "again")))
    assert story.step(after=1) == []
    story.job.on_advice(Advice(move=Move("relay", "r2", "again")))
    story.step(after=5)
    assert story.order("r2", "relay").epoch == 5, "an aborted move's epoch is not reused"


def test_a_slow_hand_over_goes_on_while_it_makes_progress(story):
    request = story.move_until(Phase.PREPARED)
    for received in range(1, 30):
        story.report("r2", "relay", Phase.PREPARED, state_received=received)
        story.step(after=9)
    assert not request.settled
    story.step(after=2)
    assert "no progress" in request.error


def test_a_hand_over_that_arrives_after_the_abort_commits_nothing(story):
    story.move_until(Phase.PREPARED)
    late = story.order("r2", "relay").epoch
    story.step(after=11)
    assert story.report("r2", "relay", Phase.RESTORED, epoch=late) == []
    assert story.job.record.tasks["relay"].placement.worker == "r1"


def test_the_failure_of_an_earlier_move_is_not_held_against_the_next(story):
    story.move_until(Phase.PREPARED)
    story.report("r1", "relay", Phase.RUNNING, handover=Handover(4, "cannot travel"))
    request = story.move_until(Phase.PREPARED)
    assert not request.settled


def test_the_old_instance_has_no_say_after_the_commit(story):
    old = story.order("r1", "relay").epoch
    story.move_until(Phase.RESTORED)
    story.report("r1", "relay", Phase.FAILED, epoch=old, error="late")
    story.cluster.workers["r1"].lost = "has shut down"
    story.step()
    assert story.job.record.outcome is None


def test_losing_the_target_costs_only_the_move(story):
    request = story.move_until(Phase.PREPARED)
    story.cluster.workers["r2"].incarnation = "second"
    story.step()
    assert (request.error, story.job.record.outcome) == ('worker "r2" has restarted', None)


def test_a_task_that_finishes_first_does_not_move(story):
    request = story.move_until(Phase.PREPARED)
    story.report("r1", "relay", Phase.FINISHED, result=b"\xc0")
    assert (request.error, story.job.record.tasks["relay"].state) == (
        "it finished first",
        "finished",
    )


def test_a_task_that_finishes_just_after_its_move_has_both_recorded(story):
    request = story.move_until(Phase.RESTORED)
    story.report("r2", "relay", Phase.FINISHED, result=b"\xc0")
    assert request.migration.target == "r2"
    assert story.job.record.tasks["relay"].state == "finished"


def test_moves_take_turns(story):
    story.move_until(Phase.RESTORED)
    back = story.job.migrate("relay", "r1")
    story.step()
    assert story.order("r1", "relay") is None
    story.report("r2", "relay", Phase.RUNNING, pause=0.01)
    assert story.order("r1", "relay").predecessor.worker == "r2"
    assert not back.settled


def test_a_restarted_coordinator_aborts_what_was_not_committed(story):
    story.move_until(Phase.PREPARED)
    story.restart_coordinator()
    assert (story.order("r1", "relay").park_for, story.order("r2", "relay")) == (None, None)


def test_a_restarted_coordinator_says_again_what_was_committed(story):
    story.move_until(Phase.RESTORED)
    story.told = dict.fromkeys(story.told)
    story.restart_coordinator()
    assert (story.order("r1", "relay"), story.order("r2", "relay").resumes) == (None, True)


@pytest.mark.parametrize(
    ("task", "worker", "objection"),
    [
        ("read", "r1", 'pinned to worker "a"'),
        ("relay", "b", "lacks the labels role=relay"),
        ("relay", "r22", 'did you mean "r2"?'),
        ("rellay", "r2", 'did you mean "relay"?'),
    ],
)
def test_impossible_moves_are_refused(story, task, worker, objection):
    with pytest.raises(RequestError, match=objection):
        story.job.migrate(task, worker)

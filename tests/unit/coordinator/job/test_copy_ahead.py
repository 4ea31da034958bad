"""The phase of a migration in which keyed state is copied ahead."""

import pytest

from streamgrid.protocol.assignments import Phase
from streamgrid.protocol.status import CopyProgress
from tests.unit.coordinator.job.story import Story


@pytest.fixture
def story():
    return Story().start()


def copy_ahead(story):
    request = story.job.migrate("relay", "r2")
    story.step()
    story.report("r1", "relay", Phase.RUNNING, copy=CopyProgress(1, 0, 100, False))
    story.report("r2", "relay", Phase.STARTING, state_received=1)
    return request


def test_a_copy_may_take_any_time_and_the_task_parks_only_after_it(story):
    request = copy_ahead(story)
    for received in range(2, 30):
        story.step(after=9)
        story.report("r2", "relay", Phase.STARTING, state_received=received)
    assert (request.settled, story.order("r1", "relay").park_for) == (False, None)
    story.report("r2", "relay", Phase.PREPARED, state_received=30)
    assert story.order("r1", "relay").park_for == story.order("r2", "relay").epoch
    story.step(after=10.1)
    assert request.error == "it reached no safe point within 10 s"


def test_a_copy_that_stalls_is_aborted_and_leaves_the_task_where_it_was(story):
    request = copy_ahead(story)
    story.step(after=10.1)
    assert request.error == "its copy made no progress for 10 s"
    assert (story.order("r1", "relay").successor, story.order("r2", "relay")) == (None, None)
    assert story.where("relay") == "r1"


def test_a_restarted_coordinator_aborts_a_copy(story):
    copy_ahead(story)
    story.restart_coordinator()
    assert (story.order("r1", "relay").successor, story.order("r2", "relay")) == (None, None)

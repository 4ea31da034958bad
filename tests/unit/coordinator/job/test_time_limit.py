"""How a job ends at its time limit."""

import pytest
from msgspec.structs import force_setattr, replace

from streamgrid.coordinator.job.machine import Save
from streamgrid.protocol.assignments import Phase
from streamgrid.protocol.status import Counters
from tests.unit.coordinator.job.story import CHAIN, Story

LIMIT = 60.0
REACHED = "it reached its time limit of 1 min 0 s"
SENT = Counters(bytes_out=100)


def limited(disposable=False, **source):
    story = Story(CHAIN | {"read": replace(CHAIN["read"], **source)}, disposable=disposable)
    record = story.job.record
    force_setattr(record, "spec", replace(record.spec, max_time=LIMIT))
    return story


def ending(story):
    record = story.job.record
    return record.outcome, record.resumable, record.error


def test_a_job_is_saved_and_stopped():
    story = limited().start()
    story.step(after=LIMIT - 1)
    assert not story.job.record.out_of_time
    story.step(after=1)
    story.step()
    assert story.order("a", "read").round.halt
    story.checkpoint(100)
    assert ending(story) == ("stopped", True, REACHED)


def test_a_job_that_is_slow_to_be_saved_stops_at_its_latest_checkpoint():
    story = limited().start()
    latest = story.checkpoint(100)
    story.step(after=LIMIT)
    story.restart_coordinator()
    story.step(after=10)
    assert ending(story) == ("stopped", True, REACHED)
    assert story.job.checkpoints.latest == latest


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize(("resumable", "outcome"), [(True, "stopped"), (False, "failed")])
def test_it_holds_while_a_worker_is_away(has_started, resumable, outcome):
    story = limited(resumable=resumable)
    (story.start() if has_started else story).lose("a")
    story.step(after=LIMIT)
    story.step()
    assert ending(story) == (outcome, resumable, REACHED)


@pytest.mark.parametrize("how", [{"resumable": False}, {"checkpoint": False}, {"disposable": True}])
def test_a_job_that_cannot_be_resumed_fails_and_publishes_nothing(how):
    story = limited(**how).start()
    story.report("b", "write", Phase.RUNNING, temporary_files=("/.part",))
    story.step(after=LIMIT)
    assert ending(story) == ("failed", False, REACHED)
    assert story.told["b"].discard == ("/.part",)


def deliver(story):
    story.report("a", "read", Phase.FINISHED, result=b"\xc0", counters=SENT)
    story.report("r1", "relay", Phase.FINISHED, result=b"\xc0")
    story.report("b", "write", Phase.COMMITTING)
    story.acknowledge("b", "write", phase=Phase.COMMITTING)
    assert story.order("b", "write").may_commit


def test_an_endless_job_that_cannot_be_resumed_delivers_first():
    story = limited(resumable=False).start()
    story.report("a", "read", Phase.RUNNING, endless=True, counters=SENT)
    story.checkpoint(100)
    story.report("a", "read", Phase.RUNNING, endless=True, counters=SENT)
    story.step(after=LIMIT)
    assert story.order("a", "read").drain
    deliver(story)
    story.report("b", "write", Phase.FINISHED, result=b"\xc0")
    assert ending(story) == ("cancelled", False, REACHED)


def test_a_job_that_is_publishing_may_finish():
    story = limited(disposable=True).start()
    deliver(story)
    story.step(after=LIMIT)
    story.report("b", "write", Phase.FINISHED, result=b"\xc0")
    assert ending(story) == ("succeeded", False, None)


def test_a_clock_that_has_gone_back_gives_the_job_no_more_time():
    story = limited(resumable=False)
    story.lose("a")
    story.step(after=1)
    assert story.step(after=10) == [Save()], "the time is noted although nothing happens"
    story = limited(resumable=False).start()
    story.report("a", "read", Phase.RUNNING, seconds_here=LIMIT)
    assert ending(story) == ("failed", False, REACHED)

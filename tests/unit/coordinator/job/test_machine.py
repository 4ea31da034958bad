"""The job's state machine, fed events in awkward orders."""

import pytest

from streamgrid.protocol.assignments import Fault, JobCleared, Phase
from streamgrid.protocol.job_spec import TaskSpec
from tests.unit.coordinator.job.story import CHAIN, Story


@pytest.fixture
def story():
    return Story().start()


def test_nothing_starts_until_every_task_has_a_worker():
    story = Story()
    story.cluster.disconnect("b")
    story.step()
    assert story.told == {}
    assert 'worker "b" to join, for task "write" (workers up: a, r1, r2)' in story.job.waiting_for(
        0
    )
    story.cluster.connect("b")
    assert story.start().job.record.state == "running"


def test_a_job_has_failed_only_once_its_workers_have_cleaned_up(story):
    story.cluster.disconnect("r1")
    story.report("r1", "relay", Phase.FAILED, error="bad input", fault=Fault.PERMANENT)
    assert story.told["b"].over
    assert story.job.record.state == "running"
    for worker in "ab":
        story.job.on_cleared(worker, JobCleared("id"))
    story.step()
    assert story.job.record.state == "failed"
    assert story.job.record.error == 'task "relay" on worker "r1" failed: bad input'


def test_a_sink_commits_after_the_tasks_that_could_fail_but_before_those_that_need_it():
    extra = {
        "audit": TaskSpec("checksum", b"", ("read",), worker="a"),
        "notify": TaskSpec("mine:notify", b"", needs={"path": "write"}, worker="a"),
    }
    story = Story(CHAIN | extra).start()
    story.report("a", "read", Phase.FINISHED, result=b"\xc0")
    story.report("r1", "relay", Phase.FINISHED, result=b"\xc0")
    story.report("b", "write", Phase.COMMITTING)
    assert not story.order("b", "write").may_commit
    story.report("a", "audit", Phase.FINISHED, result=b"\xc0")
    assert not story.order("b", "write").may_commit, "a crash would still undo the run-up"
    story.acknowledge("b", "write", phase=Phase.COMMITTING)
    assert story.order("b", "write").may_commit
    story.report("b", "write", Phase.FINISHED, result=b"\xa1x")
    assert story.order("a", "notify").arguments == {"path": b"\xa1x"}


def test_an_idle_job_does_not_wait_for_progress_once_it_is_saved_after_its_restarts():
    story = Story().start()
    story.checkpoint(7)
    for _ in range(2):
        story.report("b", "write", Phase.FAILED, error="oops")
        story.step(after=1)
        story.start()
    assert story.job.waiting_for(story.now).startswith("progress, since")
    story.checkpoint(7)
    assert story.job.record.streaks, "a further crash still counts towards the limit"
    assert story.job.waiting_for(story.now) is None

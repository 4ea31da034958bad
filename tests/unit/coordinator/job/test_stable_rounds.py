"""When tasks may commit, and what holds them back."""

import pytest
from msgspec.structs import replace

from streamgrid.protocol.assignments import Fault, Phase
from streamgrid.protocol.checkpoints import CheckpointAck
from tests.unit.coordinator.job.story import CHAIN, Story


def stable_round(story, **report):
    story.report("b", "write", Phase.RUNNING, committed=0, **report)
    return story.order("b", "write").stable_round


def test_a_job_fails_sooner_than_go_behind_a_commit():
    story = Story().start()
    story.checkpoint(100)
    story.checkpoint(200)
    assert stable_round(story) == story.job.record.last_round
    story.report("r1", "relay", Phase.FAILED, error="damaged", fault=Fault.DAMAGED)
    assert 'task "write" cannot take back' in story.job.record.error


def refuse_for_long(story, timed_out=False, **report):
    """The relay declines a round. Returns whether the sink may then commit unprotected."""
    story.step(after=1)
    number = story.job.record.last_round
    refusal = CheckpointAck(number, problem="no", lasting=True, timed_out=timed_out)
    story.report("r1", "relay", Phase.RUNNING, ack=refusal)
    assert stable_round(story, **report) == 0
    story.step(after=11)
    return story.job.record.stable_rounds["write"] > number


@pytest.mark.parametrize("timed_out", [False, True])
@pytest.mark.parametrize("declared", ["", "it is busy"])
def test_only_a_declaration_lets_tasks_commit_unprotected(declared, timed_out):
    story = Story(CHAIN | {"relay": replace(CHAIN["relay"], unsaveable_while=declared)}).start()
    assert refuse_for_long(story, timed_out) == (bool(declared) and not timed_out)


def test_a_task_that_hangs_holds_every_commit_back():
    story = Story().start()
    story.checkpoint(100)
    saved = stable_round(story)
    story.step(after=1)
    story.report("r1", "relay", Phase.RUNNING, overdue=600)
    story.step(after=600)
    assert stable_round(story) == saved
    assert "relay" in story.job.checkpoints.problem(story.now)


@pytest.mark.parametrize("timed_out", [False, True])
def test_a_full_spool_behind_a_task_that_refuses_to_be_saved_fails_the_job(timed_out):
    story = Story().start()
    refuse_for_long(story, timed_out, spool_full=True)
    error = story.job.record.error or ""
    assert ('let "relay" be saved, or declare it with' in error) != timed_out


def test_a_filling_spool_hurries_one_round():
    story = Story().start()
    story.checkpoint(100)
    story.checkpoint(200)
    number = stable_round(story)
    stable_round(story, hurried=True, barrier=number - 1)
    assert story.job.record.last_round == number
    stable_round(story, hurried=True, barrier=number)
    assert story.job.record.last_round == number + 1

"""A sink's lag, as the coordinator knows it."""

from streamgrid.coordinator.api.status import job_status
from streamgrid.protocol.assignments import Phase
from streamgrid.protocol.job_spec import TaskSpec
from tests.unit.coordinator.job.story import Story

TASKS = {"s": TaskSpec("exec", b"", worker="a"), "t": TaskSpec("exec", b"", ("s",), worker="b")}


def flowing(*, endless=False):
    story = Story(TASKS).start()
    story.report("a", "s", Phase.RUNNING, lag=0.0, endless=endless)
    story.report("b", "t", Phase.RUNNING, lag=0.25)
    return story


def lag(story, after=0.0):
    return job_status(story.job, story.now + after).tasks["t"].lag


def test_lag_is_steady_between_reports_grows_without_them_and_ends_with_the_sink():
    story = flowing()
    assert [lag(story, after) for after in (0, 0.2, 1.5, 30)] == [0.25, 0.25, 0.25, 30.25]
    story.report("b", "t", Phase.FINISHED, lag=0.25)
    assert lag(story) is None


def test_lag_grows_through_a_restart_until_a_mark_has_come():
    story = flowing()
    story.report("a", "s", Phase.FAILED, error="killed")
    story.step(after=5)
    assert (story.job.record.attempt, lag(story)) == (1, 5.25)
    story.report("b", "t", Phase.RUNNING)
    assert lag(story, after=1) == 6.25
    story.report("b", "t", Phase.RUNNING, lag=0.5)
    assert lag(story) == 0.5


def test_a_new_coordinator_counts_from_its_start_for_a_sink_that_it_never_hears():
    story = flowing(endless=True)
    story.restart_coordinator()
    assert (lag(story), lag(story, after=90)) == (None, 90)


def test_only_a_source_that_never_ends_is_worth_an_alert():
    assert [flowing(endless=each).job.lags.never_ends("t") for each in (False, True)] == [
        False,
        True,
    ]


def test_a_source_that_turns_out_to_have_an_end_leaves_no_lag():
    story = flowing()
    story.report("a", "s", Phase.RUNNING)
    assert lag(story) is None

"""What a command that follows a job says of its gaps."""

from types import SimpleNamespace

from streamgrid.cli.gap_news import GapNews
from streamgrid.protocol.status import TaskState, TaskStatus
from streamgrid.records.gaps import Gap


def said(news, now, dropped, gaps, latest):
    counts = {"dropped": dropped, "gaps": gaps, "latest_gaps": (latest,)}
    task = TaskStatus("a", TaskState.RUNNING, 0, 0, None, **counts)
    return [*news.lines(SimpleNamespace(elapsed=now, tasks={"feed": task}))]


def test_the_first_gap_is_told_at_once_and_a_flood_in_ever_fewer_lines():
    news, gap = GapNews(), Gap(0.0, 0.25, 100)
    lines = {n / 2: said(news, n / 2, 100 * (n + 1), n + 1, gap) for n in range(400)}
    assert [at for at in lines if lines[at]] == [0, 5, 15, 35, 75, 135, 195]
    assert lines[0] == [
        "feed dropped 100 B that came on 1970-01-01 from 00:00:00.000 to 00:00:00.250 UTC"
    ]
    assert lines[5] == [f"feed dropped 1.0 KB, with 10 new gaps; the latest is {gap}"]


def test_a_gap_that_grows_is_told_again_and_one_that_does_not_is_not():
    news, short, long = GapNews(), Gap(0.0, 1.0, 100), Gap(0.0, 9.0, 900)
    assert said(news, 0, 100, 1, short)
    assert said(news, 9, 900, 1, long) == [f"feed dropped 800 B more; the gap is now {long}"]
    assert not said(news, 99, 900, 1, long)

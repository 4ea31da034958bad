"""What a command that follows a job says of its paths."""

import pytest
from msgspec.structs import replace

from streamgrid.cli.progress import ProgressFollower
from streamgrid.protocol.status import (
    ChannelStatus,
    JobState,
    JobStatus,
    PathState,
    PathStatus,
    TaskState,
    TaskStatus,
)

DIRECT = PathStatus(None, None, "b:1", PathState.ACTIVE)
RELAYED = replace(DIRECT, relay="r1")


def down(path, error="timed out"):
    return replace(path, state=PathState.DOWN, error=error)


@pytest.fixture
def said(capsys):
    """Shows a job's two streams with these paths for some seconds, and returns the new lines."""
    follower, now = ProgressFollower(), 0
    workers = {"s": "a", "t": "b", "u": "b"}
    tasks = {name: TaskStatus(at, TaskState.RUNNING, 0, 0, None) for name, at in workers.items()}

    def said(seconds, *paths):
        nonlocal now
        channels = [ChannelStatus("s", to, True, 1, 0, 0, paths=paths) for to in "tu"]
        for _ in range(seconds):
            now += 1
            summary = "id", "copy", JobState.RUNNING, None, None, 0.0, now, False, {}, None
            follower._show(JobStatus(*summary, "static", tasks, channels, [], []))
        return [line.removeprefix("from a to b, ") for line in capsys.readouterr().err.splitlines()]

    return said


def test_a_path_that_stays_down_is_mentioned_once_and_so_is_its_return(said):
    assert said(10, DIRECT, down(RELAYED, error=None)) == []
    assert said(2, DIRECT, down(RELAYED)) == []
    assert said(60, DIRECT, down(RELAYED)) == ["the path via r1 is down: timed out"]
    assert said(60, DIRECT, down(RELAYED, "refused")) == []
    assert said(5, DIRECT, RELAYED) == ["the path via r1 is up"]


def test_a_stalled_path_is_mentioned_and_one_that_closes_is_not_back(said):
    stalled, closed = (replace(RELAYED, state=s) for s in (PathState.STALLED, PathState.CLOSED))
    assert said(5, DIRECT, stalled) == ["the path via r1 is stalled: it has stopped answering"]
    assert said(5, DIRECT, closed) == []


@pytest.mark.parametrize(("period", "lines"), [(2, 0), (5, 3), (50, 3)])
def test_a_path_that_flaps_makes_no_flood(said, period, lines):
    states = [down(RELAYED), RELAYED] * 50
    assert sum(len(said(period, DIRECT, state)) for state in states) == lines
    assert said(70, DIRECT, RELAYED) == ["the path via r1 is up"] * bool(lines)


def test_paths_that_fail_for_one_reason_share_a_line(said):
    relayed = (down(replace(DIRECT, relay=f"r{number}")) for number in range(8))
    assert said(5, DIRECT, *relayed) == [
        "the paths via r0, via r1, via r2 and 5 more are down: timed out"
    ]


def test_a_lone_path_and_a_spare_address_are_no_news(said):
    assert said(10, down(DIRECT)) == []
    assert said(10, DIRECT, down(replace(DIRECT, address="b:2"))) == []


@pytest.mark.parametrize("kind", ["backup", "metered"])
def test_a_costly_uplink_is_mentioned_when_it_comes_into_use(said, kind):
    costly = replace(DIRECT, uplink="wwan0", **{kind: True})
    assert said(10, DIRECT, replace(costly, state=PathState.STANDBY)) == []
    assert said(60, down(DIRECT), costly) == [
        "the path direct is down: timed out",
        f"the path direct on wwan0 is now in use, on a {kind} uplink",
    ]

"""What `status` says of each path, through moves, reconnections and the end of the job."""

import pytest
from msgspec.structs import replace

from streamgrid.cli.display import print_status
from streamgrid.cli.top_view import Overview, draw
from streamgrid.coordinator.api.status import job_status
from streamgrid.protocol import path_text
from streamgrid.protocol.assignments import Phase
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.status import (
    ChannelStatus,
    PathState,
    PathStatus,
    Traffic,
    UplinkState,
    UplinkStatus,
)
from tests.unit.coordinator.job.story import Story

UNUSED = Traffic("2026-01", 0, 0, 0, 0, None, None)
SPENT = UplinkStatus("wwan0", UplinkState.SPENT, UNUSED)
UNPLUGGED = UplinkStatus("eth0", UplinkState.DOWN, UNUSED, error="it has no carrier")


def path(sent=0, relay=None, address="b:1", state=PathState.ACTIVE, **fields):
    return PathStatus(None, relay, address, state, bytes_sent=sent, **fields)


def down(relay=None, error="timed out", uplink=None, address="b:1"):
    return PathStatus(uplink, relay, address, PathState.DOWN, error=error)


@pytest.fixture
def story():
    story = Story().start()
    takes(story)
    return story


def sends(story, *paths, worker="r1", phase=Phase.RUNNING):
    story.report(worker, "relay", phase, paths={"write": paths})


def takes(story, *failed):
    inputs = (ChannelStatus("relay", "write", True, 1, 0, 0),)
    story.report("b", "write", Phase.RUNNING, inputs=inputs, paths={"relay": failed})


def shown(story, *fields):
    [channel] = job_status(story.job, story.now).channels
    return [tuple(getattr(each, field) for field in fields) for each in channel.paths]


def test_totals_outlast_a_reconnection_a_restarted_coordinator_a_move_and_the_end(story):
    sends(story, path(100), path(50, "x", bytes_resent=5))
    sends(story, path(10), path(1, "x"))
    story.job.record.begin_round()  # Any transition saves the totals.
    story.step()
    story.restart_coordinator()
    sends(story, path(20), path(2, "x"))
    story.move_until(Phase.RESTORED)
    sends(story, path(900), worker="r2")
    takes(story)
    assert shown(story, "relay", "state", "bytes_sent", "bytes_resent") == [
        (None, "active", 1020, 0),
        ("x", "closed", 52, 5),
    ]
    sends(story, path(1000, flow=1.0), worker="r2", phase=Phase.FINISHED)
    story.job.cancel()
    story.step()
    story.restart_coordinator()
    assert shown(story, "state", "bytes_sent", "flow") == [("closed", 1120, 0), ("closed", 52, 0)]
    assert path_text.describe_totals(job_status(story.job, story.now)) == [
        "relay > write went 96% direct, 4% via x"
    ]


def test_a_plain_stream_stays_plain_when_its_consumer_changes_address(story, capsys):
    sends(story, path(100))
    sends(story, path(200, address="c:1"))
    assert shown(story, "address", "bytes_sent") == [("c:1", 300)]
    print_status(status := job_status(story.job, story.now))
    assert "direct" not in capsys.readouterr().out + "".join(draw(Overview([], [status])))


def test_the_consumer_adds_only_the_failures_that_the_producer_does_not_know(story):
    sends(story, path(1), down("x", error=None))
    takes(story, *(down(relay, "refused") for relay in (None, "x", "y")))
    assert shown(story, "relay", "state", "error") == [
        (None, "active", None),
        ("x", "down", "refused"),
        ("y", "down", "refused"),
    ]


def test_an_ended_job_keeps_the_paths_that_never_connected(story):
    takes(story, down("z", "refused"))
    sends(story, path(1), down("x"), path(relay="y", state=PathState.STANDBY))
    sends(story, path(2), down("x"), down("y"))
    story.job.cancel()
    story.step()
    story.restart_coordinator()
    assert [(row[1], row[2], row[-1]) for row in path_text.rows(job_status(story.job, 0))] == [
        ("direct", "closed", ""),
        ("via x", "closed", "it never connected: timed out"),
        ("via z", "closed", "it never connected: refused"),
    ]


def test_a_plain_stream_stays_plain_when_only_one_end_could_dial(story):
    takes(story, down(address="r1:1"))
    sends(story, down(address="b:1"))
    takes(story, down(address="r1:2"))
    sends(story, path(100))
    takes(story)
    sends(story, path(200, address="c:1"))
    assert shown(story, "address", "bytes_sent", "error") == [("c:1", 300, None)]


@pytest.mark.parametrize("worker", ["r1", "b"])
def test_a_path_is_down_for_the_reason_that_its_uplink_is(story, worker):
    story.cluster.uplinks[worker] = UNPLUGGED, UplinkStatus("eth1", UplinkState.UP, UNUSED), SPENT
    sends(story, *(down(uplink=device) for device in ("eth0", "eth1", "wwan0")))
    assert shown(story, "error") == [
        (f"uplink eth0 of {worker} is down: it has no carrier",),
        ("timed out",),
        (f"uplink wwan0 of {worker} has used its monthly budget",),
    ]


def test_a_path_is_down_for_the_reason_that_its_relay_is(story):
    sends(story, down("r2"))
    assert shown(story, "error") == [("timed out",)]
    story.cluster.set_draining("r2", True)
    assert shown(story, "error") == [('relay "r2" is draining',)]
    story.cluster.note_traffic("r2", replace(UNUSED, monthly_budget=0))
    assert shown(story, "error") == [('relay "r2" has used its monthly budget',)]
    story.lose("r2")
    assert shown(story, "error") == [('relay "r2" has shut down',)]


def test_a_path_costs_what_the_uplinks_at_its_two_ends_do(story):
    story.cluster.uplinks["r1"] = (UplinkStatus("eth0", UplinkState.UP, UNUSED),)
    story.cluster.workers["r1"].uplinks = Uplink("eth0"), Uplink("wwan0", backup=True)
    story.cluster.workers["b"].uplinks = (Uplink("eth0", metered=True, addresses=("b:2",)),)
    ways = ("eth0", "b:1"), ("eth0", "b:2"), ("wwan0", "b:1")
    sends(story, *(replace(path(address=address), uplink=device) for device, address in ways))
    assert shown(story, "backup", "metered") == [(False, False), (False, True), (True, False)]


@pytest.mark.parametrize(
    ("uplinks", "news"),
    [
        ((UNPLUGGED, UplinkStatus("eth1", UplinkState.UP, UNUSED)), ""),
        (
            (UNPLUGGED, UplinkStatus("eth1", UplinkState.UP, UNUSED, error="no route"), SPENT),
            "; it last reported that uplink wwan0 of a has used its monthly budget, "
            "uplink eth0 of a is down",
        ),
    ],
)
def test_a_worker_that_is_away_is_explained_by_its_uplinks_if_they_can_tell(story, uplinks, news):
    story.cluster.uplinks["a"] = uplinks
    story.lose("a")
    waiting_for = job_status(story.job, story.now).waiting_for
    assert waiting_for.endswith(f'(worker "a" has shut down{news})')


def test_paths_that_look_alike_are_summed(story):
    for _ in range(3):
        sends(story, path(1, "x", state=PathState.STANDBY), path(100, "x", flow=5.0))
    assert shown(story, "state", "bytes_sent", "flow") == [("active", 101, 5)]


def test_a_silent_producer_shows_no_flow(story):
    sends(story, path(1, flow=5.0))
    story.now += 3
    assert shown(story, "flow") == [(0,)]


def test_no_report_can_make_the_record_too_large_to_store(story):
    for number in range(600):
        sends(story, path(2**64 - 1 if number % 2 else 1), path(1, f"x{number}"))
    story.job.cancel()
    story.step()
    assert len(story.saved) < 20_000


def test_status_and_top_show_each_share_and_keep_text_as_text(story, capsys):
    sends(
        story,
        path(10**6, flow=3e6, round_trip=0.1, lossy=True, loss=0.01),
        path(3 * 10**6, "x", flow=1e6),
        path(address="b:2", state=PathState.DOWN, error="\x1b[2J"),
    )
    print_status(status := job_status(story.job, story.now))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-3:]] == [
        "relay > write direct to b:1 active 3.0 MB/s (75%) 1.0 MB (25%) - 100 ms "
        "loses 1.00% of packets",
        r"direct to b:2 down - - - - \x1b[2J",
        "via x active 1.0 MB/s (25%) 3.0 MB (75%) - -",
    ]
    assert draw(Overview([], [status]))[-1].split() == ["via", "x", "1.0", "MB/s", "(25%)"]

"""What `why` says of a link: its paths, what holds them back, and whether more would help."""

import os
import subprocess

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.api.explain import Explainer
from streamgrid.coordinator.api.explain_paths import COMMANDS
from streamgrid.coordinator.api.status import job_summary
from streamgrid.forecasting import Forecaster
from streamgrid.measurement.bottleneck import Finding
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.protocol.assignments import InstanceStats, Phase
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import (
    PathState,
    PathStatus,
    Remedy,
    Standby,
    Traffic,
    UplinkState,
    UplinkStatus,
)
from streamgrid.protocol.status_text import remark
from tests.testbed.kernel import why_unavailable
from tests.unit.coordinator.job.story import Story
from tests.unit.measurement.test_bottleneck import task

RELAYS = {"role": "relay"}
LINK = Finding("link", "t", "s")
DIRECT = PathStatus(None, None, "b:1", PathState.ACTIVE, 1, 3e6, 0.1, full=True)
CAPPED = Traffic("2026-01", 0, 0, 1e6, 1e6, 1e6, None)


def via(relay, standby=None, **fields):
    resting = {"state": PathState.STANDBY, "standby": standby, "flow": 0.0} if standby else {}
    return replace(DIRECT, **{"relay": relay, "flow": 1e6} | resting | fields)


def stream(labels=RELAYS):
    sink = TaskSpec("checksum", b"", ("s",), worker="b", via={"s": labels} if labels else {})
    return Story({"s": TaskSpec("file.read", b"", worker="a"), "t": sink}).start()


def why(story, *paths, limit=LINK, **report):
    story.report("a", "s", Phase.RUNNING, paths={"t": paths}, **report)
    tasks = {"s": task("a", "", "t"), "t": task("b", "s")}
    explainer = Explainer(story.job, tasks, MeasurementService(Forecaster), story.now)
    return "\n".join(explainer.explain(job_summary(story.job, story.now), [limit], None).lines)


@pytest.mark.parametrize(
    ("paths", "cause", "outlook"),
    [
        ([replace(DIRECT, lossy=True, loss=0.01), via("r1")], "packet loss", "another relay"),
        ([DIRECT, via("r1", Standby.SHARED)], "a shared uplink", "only on another line"),
        ([DIRECT, via("r1", Standby.NO_GAIN)], "a slow relay", "only through a faster relay"),
        ([DIRECT, via("r1", Standby.CONTENDED)], "a shared uplink", "only on another line"),
        ([replace(DIRECT, contended=True), via("r1")], "other traffic", "another relay"),
        ([DIRECT, via("r1", Standby.UNNEEDED)], None, "about to try via r1"),
    ],
)
def test_loss_a_shared_uplink_and_a_slow_relay_are_told_apart(paths, cause, outlook):
    lines = why(stream(), *paths).splitlines()
    causes = [line.split(".")[0] for line in lines if line.startswith("cause: ")]
    assert causes == ([f"cause: {cause}"] if cause else [])
    assert outlook in next(line for line in lines if line.startswith("more paths: "))


def test_a_stream_with_no_relay_is_told_what_it_lacks():
    text = why(stream(None), DIRECT)
    assert "no `via` labels" in text
    assert "\npaths:" not in text
    assert "no other worker labelled role=hub" in why(stream({"role": "hub"}), DIRECT)
    story = stream()
    story.cluster.note_traffic("r1", replace(CAPPED, monthly_budget=0))
    story.cluster.workers["r2"].listens = False
    assert (
        'no relay can be used; worker "r1" has used its monthly budget; '
        'worker "r2" runs with --no-listen'
    ) in why(story, DIRECT)


def test_a_relay_at_its_cap_is_named():
    story = stream()
    story.cluster.note_traffic("r1", CAPPED)
    text = why(story, DIRECT, via("r1"))
    assert "cause: relay r1 is at its --max-rate of 1.0 MB/s" in text
    assert "  via r1: 1.0 MB/s (25%), full, round trip 100 ms" in text
    assert "would help: a higher --max-rate on r1" in text


def test_uplinks_that_are_capped_in_reserve_or_gone_are_named():
    story = stream(None)
    story.cluster.uplinks["a"] = (
        UplinkStatus("eth0", UplinkState.UP, CAPPED),
        UplinkStatus("wwan0", UplinkState.UP, CAPPED, backup=True),
        UplinkStatus("wlan0", UplinkState.MISSING, CAPPED),
    )
    text = why(story, replace(DIRECT, uplink="eth0"), via(None, Standby.BACKUP, uplink="wwan0"))
    assert "uplink wwan0 of a is a backup, held in reserve; uplink wlan0 of a is missing" in text
    assert "a higher max_rate for uplink eth0 of a, which is capped at 1.0 MB/s; or comp" in text


def test_a_window_that_is_too_small_comes_before_more_paths():
    stats = InstanceStats(0, 0, {}, {}, capped_windows={"t": 10**6})
    assert "max_window" not in why(stream(), DIRECT, stats=stats)
    text = why(stream(), replace(DIRECT, full=False), stats=stats)
    assert "cause: max_window lets only 1.0 MB be on its way" in text
    assert "more paths: would not help" in text
    assert "would help: a larger max_window on both a and b" in text


def test_a_path_that_is_down_is_shown_even_if_the_source_is_the_limit():
    down = via("r1", state=PathState.DOWN, flow=0.0, error="connection refused")
    text = why(stream(), DIRECT, down, limit=Finding("source", "s"))
    assert "  via r1: down (connection refused)" in text
    assert "more paths: would not help, since no link is the limit" in text


def test_the_first_remedy_is_to_mend_the_paths_that_are_down():
    down = {"state": PathState.DOWN, "flow": 0.0}
    spare_address = replace(DIRECT, address="b:2", **down)
    assert "would help: compressing" in why(stream(), DIRECT, spare_address)
    text = why(stream(), DIRECT, spare_address, via("r1", **down), via("r2", **down))
    assert "would help: getting the paths via r1, via r2 to work; or compressing" in text


def test_a_scheduler_that_has_nothing_to_move_goes_unmentioned():
    assert "scheduler" not in why(stream(), DIRECT)


def test_a_broken_stream_has_the_cause_that_either_end_gives():
    story, broken = stream(None), LINK._replace(broken=True)
    assert "has no connection: nothing has answered yet" in why(story, limit=broken)
    text = why(story, limit=broken, connection_errors={"t": "b:1: connection refused"})
    assert 'from a to b. The stream from "s" to "t" has no connection: b:1: connection ref' in text
    assert "would help: checking both workers' --advertise and firewalls" in text
    story.report("b", "t", Phase.RUNNING, connection_errors={"s": "a:1: timed out"})
    assert "has no connection: a:1: timed out" in why(story, limit=broken)


@pytest.mark.parametrize("remedy", Remedy)
def test_the_command_for_an_administrator_is_given_once_with_its_worker(remedy):
    text = why(stream(), replace(DIRECT, remedy=remedy), via("r1", remedy=remedy))
    *_, introduction, command = text.splitlines()
    assert introduction.startswith("kernel: a ")
    assert (command.strip(), text.count("sudo")) == (COMMANDS[remedy], 1)


def test_the_commands_that_a_namespace_allows_do_their_job():
    if reason := why_unavailable():
        pytest.skip(reason)
    script = f"""
        sudo() {{ "$@"; }}
        ip link set lo up
        ip route add 10.1.0.0/16 dev lo congctl lock cubic
        ip route add 10.2.0.0/16 dev lo table 7 congctl lock cubic
        {COMMANDS[Remedy.UNLOCK_ROUTE]}
        {COMMANDS[Remedy.RAISE_WMEM]} > /dev/null
        ip route show table all
        cat /proc/sys/net/ipv4/tcp_wmem
    """
    env = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    shown = subprocess.check_output(["unshare", "-Urn", "sh", "-ec", script], env=env, text=True)
    assert (shown.count("congctl cubic"), shown.split()[-1]) == (2, str(64 * 2**20))


def test_a_list_of_jobs_flags_a_silent_command():
    story = stream()
    assert not remark(job_summary(story.job, story.now))
    story.report("b", "t", Phase.RUNNING, command_silence=7.2)
    flag = remark(job_summary(story.job, story.now))
    assert flag == 'the command of task "t" has been silent for 7 s'

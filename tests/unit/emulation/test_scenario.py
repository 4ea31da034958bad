import math
from itertools import groupby

import pytest

from streamgrid import ConfigError, RequestError
from streamgrid.emulation.history_export import export
from streamgrid.emulation.scenario import KERNEL_ONLY, Conditions, Scenario, read_trace
from streamgrid.protocol.status import LinkStatus, Sample, WorkerState, WorkerStatus

THROTTLED = "seed: %d\nthrottlers: [{worker: a, peers: [r1, r2, r3, r4, r5, r6]}]"
CLEAN = "seconds,mbit_per_s\n0,8\n1,0.8\n3,0\n"


def test_later_rules_override_earlier_ones_for_their_time(write):
    rules = """
    links:
      - {rate: 100Mbit/s, delay: 5ms}
      - {from: a, to: [r1, r2], at: 10s, rate: 512KB/s}
      - {between: [b, "*"], at: 20s, for: 5s, down: true}
    """
    at = Scenario(write("net.yaml", rules)).conditions
    assert at(("a", "r1"), 9.9) == at(("r1", "a"), 11) == Conditions(12.5e6, 0.005)
    assert at(("a", "r2"), 10) == Conditions(512e3, 0.005)
    assert [at(("r1", "b"), time).rate for time in (19, 20, 25)] == [12.5e6, 0, 12.5e6]


def held(scenario):
    """For each second of a long run, the relays whose link is throttled."""
    relays = [f"r{number}" for number in range(1, 7)]
    return [
        [relay for relay in relays if scenario.conditions((relay, "a"), time).rate < math.inf]
        for time in range(5000)
    ]


def test_the_papers_throttler_holds_one_link_at_a_time_as_its_seed_says(write):
    timeline = held(Scenario(write("net.yaml", THROTTLED % 1)))
    assert {len(relays) for relays in timeline} == {1}
    assert len({relays[0] for relays in timeline}) == 6
    holds = [len(list(seconds)) for _, seconds in groupby(timeline)][1:-1]
    assert min(holds) >= 60
    assert sorted(holds)[len(holds) // 2] <= 119
    assert timeline == held(Scenario(write("net.yaml", THROTTLED % 1)))
    assert timeline != held(Scenario(write("net.yaml", THROTTLED % 2)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{from: site-c, rate: 1MB/s}", 'no worker "site-c".*did you mean'),
        ("{rate: quick}", "not a rate such as"),
        ("{from: site-a}", "changes nothing"),
        ("{rat: 1MB/s}", 'did you mean "rate"'),
    ],
)
def test_mistakes_are_reported_with_their_line(write, rule, message):
    with pytest.raises(ConfigError, match=f"net.yaml:2: .*{message}"):
        Scenario(write("net.yaml", f"links:\n  - {rule}")).check_names(["site-a"])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "seconds,mbit_per_s\n1700000000,8\n1700000001,0.8\n1700000003,0\n",
        CLEAN.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nMy uplink\n\nSeconds; Mbit_per_s\n0;8\n;\n1;0,8\n3;0\n",
        'note,mbit_per_s,seconds\nx,"8.0",0\n"y, z",8e-1,1\n,0,3\n',
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(write, content):
    trace = read_trace(write("t.csv", content))
    assert [trace.rate_at(time) for time in (0, 0.9, 1, 2.9, 3, 4)] == [1e6, 1e6, 1e5, 1e5, 0, 1e6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0,8\n", "needs the header seconds,mbit_per_s"),
        ("seconds,mbit_per_s\n", "no rows"),
        (CLEAN + "4,-1", ":5: expected seconds and Mbit/s"),
        (CLEAN + "4,nan", ":5: expected"),
        (CLEAN + "4,1,5", ":5: expected"),
        (CLEAN + '4,"1,500"', ":5: expected"),
        ("seconds;mbit_per_s\n0;1,5\n1;1.500", ":3: expected one kind of decimal mark"),
        ("seconds\tmbit_per_s\n0\t950\n1\t1,500", ":3: .*thousands separator"),
        (CLEAN + "4", ":5: expected"),
        (CLEAN + "2,1", ":5: seconds must rise"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(write, content, message):
    write("t.csv", content)
    with pytest.raises(ConfigError, match=f"net.yaml:1: .*t.csv.*{message}"):
        Scenario(write("net.yaml", "links: [{trace: t.csv}]"))


def test_each_link_draws_a_different_trace_by_the_seed(write):
    for number in range(1, 7):
        write(f"traces/{number}.csv", f"seconds,mbit_per_s\n0,{number}")
    scenario = Scenario(
        write("net.yaml", "links: [{from: a, to: [w, x, y, z], traces: traces/*.csv}]")
    )

    def rates(seed):
        return [scenario.reseeded(seed).conditions(("a", relay), 5).rate for relay in "wxyz"]

    assert len(set(rates(1))) == 4
    assert rates(1) == rates(1) != rates(2)
    with pytest.raises(ConfigError, match="no file matches"):
        Scenario(write("net.yaml", "links: [{traces: nowhere/*.csv}]"))


def test_uplink_rules_name_devices_and_set_each_direction(write):
    rules = """
    uplinks:
      - {worker: a, device: [fibre, lte], rate: 8Mbit/s, loss: 1%}
      - {worker: a, device: lte, direction: out, rate: 80kbit/s, queue: 2s}
      - {worker: [a, b], delay: 5ms}
      - {worker: a, device: fibre, at: 10s, for: 5s, state: removed}
    """
    scenario = Scenario(write("net.yaml", rules))
    assert [scenario.devices(worker) for worker in "abc"] == [["fibre", "lte"], ["eth0"], []]
    assert scenario.uplink("a", "in", 0, "lte") == Conditions(1e6, 0.005, loss=0.01)
    assert scenario.uplink("a", "out", 0, "lte") == Conditions(1e4, 0.005, loss=0.01, queue=2)
    assert scenario.uplink("b", "out", 0) == Conditions(delay=0.005)
    assert scenario.uplink("c", "out", 0) == scenario.conditions(("a", "b"), 0) == Conditions()
    states = [scenario.device_state("a", "fibre", time) for time in (9, 10, 15)]
    assert states == ["up", "removed", "up"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("{worker: site-c, rate: 1MB/s}", 'no worker "site-c"'),
        ("{worker: site-a}", "changes nothing"),
        ("{worker: site-a, device: my phone}", '"my phone" cannot name a device'),
        ("{worker: site-a, state: removed, direction: in}", "both directions"),
        ("{worker: site-a, loss: 0.1%}", '`run` cannot play "loss"'),
        ("{worker: site-a, device: lte}", '`run` cannot play "device"'),
    ],
)
def test_an_uplink_that_cannot_be_played_is_reported_with_its_line(write, rule, message):
    def load():
        scenario = Scenario(write("net.yaml", f"uplinks:\n  - {rule}"))
        scenario.check_names(["site-a"])
        scenario.refuse("run", *KERNEL_ONLY)

    with pytest.raises(ConfigError, match=f"net.yaml:2: .*{message}"):
        load()


def test_exported_history_replays_in_step(tmp_path):
    def link(target):
        return LinkStatus("a", target, 0, 0, 0, 0, 0.02, 0, 0, None)

    history = {
        link("b"): [Sample(100, 1e6), Sample(110, 0), Sample(130, 2e6)],
        link("1"): [Sample(105, 3e6), Sample(120, 4e6)],
    }
    workers = [WorkerStatus("b", {"role": "${x}: y"}, WorkerState.UP, "", [])]
    scenario = Scenario(export(tmp_path / "out", workers, history))
    assert scenario.workers == {"1": {}, "a": {}, "b": {"role": "${x}: y"}}
    assert [scenario.conditions(("a", "b"), time).rate for time in (0, 10, 30)] == [1e6, 0, 2e6]
    assert [scenario.conditions(("a", "1"), time) for time in (0, 25)] == [
        Conditions(3e6, 0.01),
        Conditions(4e6, 0.01),
    ]
    with pytest.raises(RequestError, match="already exists"):
        export(tmp_path / "out", workers, history)

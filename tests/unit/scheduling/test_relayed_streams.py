"""Streams with `via`, as the simulator carries them and as they are measured and scheduled."""

import math

import pytest

from streamgrid.emulation.scenario import Scenario
from streamgrid.emulation.simulator import Simulation, SimulationSetup, run_oracle
from streamgrid.protocol.job_spec import JobSpec, SchedulerSpec, TaskSpec
from streamgrid.scheduling import Adaptive

RELAY, SITE = {"role": "relay"}, {"role": "site"}
RELAYS = ["r1", "r2"]
RATE = 2e6


@pytest.fixture
def simulate(write):
    def simulate(*rules, sites=("x", "y"), duration=30, **scenario):
        """The sink may run on any of `sites`, and its input may pass through both relays."""
        tasks = {
            "read": TaskSpec("source", b"", worker="a"),
            "write": TaskSpec("sink", b"", ("read",), labels=SITE, via={"read": RELAY}),
        }
        setup = SimulationSetup(
            JobSpec("job", tasks, SchedulerSpec("", b"")),
            {"a": {}} | dict.fromkeys(sites, SITE) | dict.fromkeys(RELAYS, RELAY),
            Scenario(write("net.yaml", {"links": [{"rate": RATE}, *rules], **scenario})),
            {"read": math.inf},
            duration,
        )
        run = Simulation(setup, Adaptive())
        run.rate, run.oracle = run.run().rate, run_oracle(setup).rate
        run.route = [move.target for move in run.migrations]
        return run

    return simulate


@pytest.mark.parametrize(
    ("uplinks", "links_worth"),
    [
        ([], 3),
        ([{"worker": "a", "rate": 1.5 * RATE}], 1.5),
        ([{"worker": "x", "direction": "in", "rate": RATE / 2}], 0.5),
        ([{"worker": "x", "direction": "out", "rate": RATE / 2}], 3),
        ([{"worker": "r1", "rate": RATE / 4}], 2.25),
        ([{"worker": "a", "device": ["fibre", "lte"], "rate": RATE}], 2),
        (
            [
                {"worker": "a", "device": ["fibre", "lte"], "rate": RATE},
                {"worker": "a", "device": "lte", "at": 15, "state": "removed"},
            ],
            1.5,
        ),
    ],
)
def test_paths_add_up_to_what_their_uplinks_allow(simulate, uplinks, links_worth):
    run = simulate(sites=["x"], uplinks=uplinks)
    assert run.oracle == pytest.approx(links_worth * RATE)
    assert 0.9 * run.oracle < run.rate < run.oracle


def test_each_link_is_credited_with_what_crossed_it_and_no_more(simulate):
    run = simulate({"from": "a", "to": "x", "rate": RATE / 4}, sites=["x"], duration=10)
    links = run.measurements.link_views(run.now)
    assert links["a", "x"].peak == pytest.approx(RATE / 4, rel=0.3)
    assert links["a", "x"].forecast.next == pytest.approx(RATE / 4, rel=0.05)
    for hop in (("a", "r1"), ("r1", "x")):
        assert links[hop].flow == pytest.approx(RATE, rel=0.05)
        assert links[hop].forecast.next == pytest.approx(RATE, rel=0.3)
        assert not links[hop].instants, "the other hop may be the limit"


def test_a_task_stays_where_relays_make_up_for_a_dead_link(simulate):
    rules = {"from": RELAYS, "to": "y", "rate": RATE / 10}, {"from": "a", "to": "x", "at": 10}
    assert simulate(rules[0], rules[1] | {"down": True}).route == []


@pytest.mark.parametrize("direct", [{"rate": RATE}, {"down": True}])
def test_a_task_moves_to_where_its_relays_deliver_more(simulate, direct):
    fall = {"from": RELAYS, "to": "x", "at": 15, "rate": RATE / 10}
    run = simulate({"from": "a", "to": ["x", "y"], **direct}, fall, duration=45)
    assert run.route == ["y"]
    assert 15 < run.migrations[0].at < 30


@pytest.mark.parametrize(
    "network",
    [
        {},
        {"uplinks": [{"worker": "a", "rate": 1.5 * RATE}]},
        {"uplinks": [{"worker": "a", "at": 15, "rate": RATE / 2}]},
        {"links": [{"rate": RATE}, {"from": "a", "to": RELAYS, "at": 15, "rate": RATE / 10}]},
    ],
)
def test_a_task_stays_when_its_paths_would_deliver_no_more_elsewhere(simulate, network):
    assert simulate(duration=60, **network).route == []

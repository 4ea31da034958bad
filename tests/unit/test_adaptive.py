"""The adaptive scheduler, driven through the real job and resource code by the simulator."""

import math

import pytest

from streamgrid.emulation.scenario import Scenario
from streamgrid.emulation.simulation import Setup, Simulation, run_oracle
from streamgrid.protocol.spec import JobSpec, SchedulerSpec, TaskSpec
from streamgrid.scheduling import Adaptive, Paper, Static

RELAY = {"role": "relay"}
RELAYS = ["r1", "r2", "r3"]
FULL = 12.5e6


def chain(**middle):
    tasks = {"read": TaskSpec("source", b"", worker="a")}
    for name, labels in (middle or {"relay": RELAY}).items():
        tasks[name] = TaskSpec(name, b"", ([*tasks][-1],), labels=labels)
    return tasks | {"write": TaskSpec("sink", b"", ([*tasks][-1],), worker="b")}


@pytest.fixture
def setup(write):
    def setup(*rules, graph=None, size=math.inf, duration=30, **scenario):
        graph = graph or chain()
        network = Scenario(write("net.yaml", {"links": [{"rate": FULL}, *rules], **scenario}))
        workers = {"a": {}, "b": {}, "c": {}} | dict.fromkeys(RELAYS, RELAY)
        sizes = {name: size for name, task in graph.items() if not task.inputs}
        return Setup(
            JobSpec("job", graph, SchedulerSpec("", b"")), workers, network, sizes, duration
        )

    return setup


@pytest.fixture
def simulate(setup):
    def simulate(*rules, scheduler=None, **details):
        simulation = Simulation(setup(*rules, **details), scheduler or Adaptive())
        simulation.outcome = simulation.run()
        simulation.route = [(move.task, move.target) for move in simulation.migrations]
        simulation.stays = [d.reason for d in simulation.decisions.values() if d.action == "stay"]
        return simulation

    return simulate


def fall(one, other, rate, at=10, **more):
    return {
        "between": [one, other],
        "at": at,
        **({"rate": rate} if rate else {"down": True}),
        **more,
    }


@pytest.mark.parametrize("site", ["a", "b"])
@pytest.mark.parametrize("share", [0.04, 0.3, 0])
def test_it_leaves_a_link_that_falls_on_either_side(simulate, site, share):
    run, undisturbed = simulate(fall(site, "r1", share * FULL)), simulate()
    assert (len(run.route), undisturbed.route) == (1, [])
    assert (undisturbed.outcome.bytes - run.outcome.bytes) / FULL < 2


@pytest.mark.parametrize("site", ["a", "b"])
def test_it_leaves_a_link_that_was_slow_from_the_start_for_a_path_that_is_good_throughout(
    simulate, site
):
    run = simulate(fall(site, "r1", 5e5, at=0), fall("b", "r2", 5e5, at=0))
    assert run.route == [("relay", "r3")]
    assert run.migrations[0].at < 5


def test_it_rides_out_a_hiccup(simulate):
    run = simulate(fall("a", "r1", 0, **{"for": 0.25}))
    assert run.route == []


def test_it_goes_back_when_the_better_path_returns(simulate):
    poor = {"from": "a", "to": ["r2", "r3"], "rate": 0.3 * FULL}
    run = simulate(poor, fall("a", "r1", 5e5, **{"for": 30}), duration=60)
    assert [target for _, target in run.route][1:] == ["r1"]
    assert 40 < run.migrations[1].at < 55


def test_it_finds_a_path_that_gets_better_while_nothing_gets_worse(simulate):
    run = simulate(fall("r3", "*", 4 * FULL, at=20), duration=300)
    assert run.route == [("relay", "r3")]


@pytest.mark.parametrize(
    ("tasks", "limit"),
    [
        ({"read": {"rate": "2KB/s"}}, 'source "read"'),
        ({"read": {"bursts": ["1s", "2s"]}}, 'source "read"'),
        ({"write": {"rate": "1MB/s"}}, 'sink "write"'),
    ],
)
def test_it_stays_when_no_link_is_the_limit_though_another_is_faster(simulate, tasks, limit):
    run = simulate(fall("r2", "*", 2 * FULL, at=5), tasks=tasks, duration=60)
    assert len(run.route) <= 1
    assert any(limit in reason for reason in run.stays)


def test_the_papers_rule_chases_a_quiet_source(simulate):
    run = simulate(tasks={"read": {"rate": "2KB/s"}}, duration=60, scheduler=Paper())
    assert len(run.route) >= 4


def test_it_stays_when_every_path_falls(simulate):
    run = simulate(fall("a", "*", FULL / 10), duration=120)
    assert run.route == []
    assert "no other placement is clearly faster" in run.stays[-1]


@pytest.mark.parametrize(("state", "moves"), [("1MB", 1), ("500MB", 0)])
def test_state_is_carried_only_if_the_gain_repays_it(simulate, state, moves):
    run = simulate(
        fall("a", "r1", FULL / 2), tasks={"relay": {"state": state}}, size=3e8, duration=99
    )
    assert (len(run.route), run.outcome.finished) == (moves, True)
    assert moves or any("would not repay" in reason for reason in run.stays)


def test_heavy_state_moves_in_the_end_if_the_trouble_lasts(simulate):
    run = simulate(fall("a", "r1", 5e5), tasks={"relay": {"state": "300MB"}}, duration=90)
    assert len(run.route) == 1


def test_it_does_not_set_out_over_a_link_too_slow_for_its_state(simulate):
    rules = fall("a", "r1", FULL / 4), {"from": "r1", "to": "r2", "rate": "100KB/s"}
    assert simulate(*rules, tasks={"relay": {"state": "20MB"}}).route == [("relay", "r3")]


def test_a_computing_task_leaves_a_loaded_worker_for_an_idle_one(simulate):
    loads = [{"worker": worker, "at": 10, "processes": 2} for worker in ("r1", "r2")]
    run = simulate(tasks={"relay": {"cpu_rate": "5MB/s"}}, loads=loads, duration=60)
    assert run.route == [("relay", "r3")]
    assert "the CPU of r1" in run.migrations[0].reason


def test_a_computing_task_stays_when_every_worker_is_loaded(simulate):
    loads = [{"worker": worker, "at": 10, "processes": 9} for worker in RELAYS]
    assert simulate(tasks={"relay": {"cpu_rate": "5MB/s"}}, loads=loads, duration=60).route == []


def test_a_compressor_and_its_decompressor_end_up_around_the_slow_link(simulate):
    tasks = {"pack": {"ratio": 0.1}, "unpack": {"ratio": 10}}
    run = simulate(fall("a", "*", 5e5, at=0), graph=chain(pack={}, unpack={}), tasks=tasks)
    places = {"pack": "a", "unpack": "a"} | dict(run.route)
    assert places["pack"] == "a" != places["unpack"]


def test_it_makes_two_moves_that_only_pay_together(simulate):
    """Alone, either move leaves raw data on one of the two slow links."""
    graph = chain(pack={}, relay=RELAY, unpack={})
    tasks = {"pack": {"ratio": 0.1}, "unpack": {"ratio": 10}}
    rules = [fall(site, "*", 5e5, at=0) for site in "ab"]
    run = simulate(*rules, graph=graph, tasks=tasks, duration=60)
    assert run.outcome.rate > 0.8 * 5e6


def test_it_helps_one_input_of_several(simulate):
    graph = chain() | {"other": TaskSpec("source", b"", worker="c")}
    graph["write"] = TaskSpec("sink", b"", ("relay", "other"), worker="b")
    graph = {name: graph[name] for name in ("read", "other", "relay", "write")}
    assert len(simulate(fall("a", "r1", 5e5), graph=graph).route) == 1


def test_streams_that_share_a_link_spread_out(simulate):
    graph = chain()
    for name, task in chain().items():
        inputs = tuple(f"{each}2" for each in task.inputs)
        graph[f"{name}2"] = TaskSpec(task.uses, b"", inputs, worker=task.worker, labels=task.labels)
    run = simulate({"to": ["r2", "r3"], "for": 10, "rate": 5e5}, graph=graph, duration=200)
    assert run.outcome.rate > 1.5 * FULL


def test_a_task_that_cannot_move_is_placed_by_probes_of_both_sides(simulate):
    graph = chain() | {"relay": TaskSpec("relay", b"", ("read",), labels=RELAY, movable=False)}
    run = simulate(fall("a", "r1", 5e5, at=0), fall("b", "r2", 5e5, at=0), graph=graph)
    assert [(each.action, each.worker) for each in run.decisions.values()] == [("place", "r3")]


def test_decisions_hold_their_candidates_and_both_gains(simulate):
    _, *decisions = simulate(fall("a", "r1", 0.3 * FULL, at=15), duration=40).decisions.values()
    assert [each.action for each in decisions] == ["stay", "move", "stay", "stay"]
    move, stay = decisions[1:3]
    assert [candidate.placement for candidate in move.candidates][:2] == [
        {},
        {"relay": move.worker},
    ]
    assert move.predicted_gain == pytest.approx(0.7 * FULL, rel=0.05)
    assert move.realised_gain == pytest.approx(0.7 * FULL, rel=0.3)
    assert (stay.predicted_gain, len(stay.candidates)) == (0, 3)
    assert abs(stay.realised_gain) < 0.01 * FULL


def test_probes_keep_to_the_budget_and_stop_when_they_could_not_help(simulate):
    busy = simulate(size=2.6e9, duration=300).outcome
    assert 0 < busy.probe_bytes <= 0.02 * busy.bytes
    assert simulate(tasks={"read": {"rate": "2KB/s"}}).outcome.probe_bytes == 0


def test_the_oracle_bounds_every_scheduler_and_a_seed_repeats(setup):
    throttlers = [{"worker": site, "peers": RELAYS, "hold": [5, 9]} for site in "ab"]
    case = setup(throttlers=throttlers, duration=60)
    static, adaptive, again = (
        Simulation(case, kind()).run() for kind in (Static, Adaptive, Adaptive)
    )
    assert static.bytes < adaptive.bytes < run_oracle(case).bytes == pytest.approx(60 * FULL)
    assert adaptive == again

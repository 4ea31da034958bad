"""The adaptive scheduler, driven through the real job and resource code by the simulator."""

import math
import random

import pytest

from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.emulation.scenario import Scenario
from streamgrid.emulation.simulator import Simulation, SimulationSetup, run_oracle
from streamgrid.measurement.probe_budget import ProbePolicy
from streamgrid.measurement.scheduler_views import Flow
from streamgrid.protocol.job_spec import JobSpec, SchedulerSpec, TaskSpec
from streamgrid.protocol.messages import Probed
from streamgrid.protocol.status_text import describe_candidate
from streamgrid.scheduling import Adaptive, Move, Paper, Static
from streamgrid.worker.probes import MAX_BYTES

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
    def setup(*rules, graph=None, size=math.inf, duration=30, probes=None, **scenario):
        graph = graph or chain()
        network = Scenario(write("net.yaml", {"links": [{"rate": FULL}, *rules], **scenario}))
        workers = {"a": {}, "b": {}, "c": {}} | dict.fromkeys(RELAYS, RELAY)
        sizes = {name: size for name, task in graph.items() if not task.inputs}
        return SimulationSetup(
            JobSpec("job", graph, SchedulerSpec("", b"")),
            workers,
            network,
            sizes,
            duration,
            CoordinatorConfig(probes=probes or ProbePolicy()),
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


@pytest.mark.parametrize("rate", [5e5, 0])
def test_it_starts_on_a_path_that_is_good_throughout(simulate, rate):
    run = simulate(fall("r1", "*", rate, at=0), fall("b", "r2", rate, at=0), duration=20)
    assert [each.worker for each in run.decisions.values() if each.action != "stay"][-1] == "r3"
    assert run.outcome.bytes > 12 * FULL


@pytest.mark.parametrize("reserve", [4 * 10**6, 32 * 10**6])
def test_it_looks_around_from_a_path_that_was_slow_all_along(simulate, reserve):
    run = simulate(fall("r1", "*", 5e5, at=0), probes=ProbePolicy(reserve=reserve))
    assert len(run.route) == 1
    assert run.migrations[0].at < 10


@pytest.mark.parametrize("site", ["a", "b"])
@pytest.mark.parametrize("at", [0, 20])
def test_after_an_outage_of_every_path_it_takes_one_that_returns(simulate, site, at):
    rules = fall(site, "*", 0, at=at, **{"for": 50 - at}), fall(site, "r1", 0, at=at)
    run = simulate(*rules, tasks={"read": {"rate": "1MB/s"}}, duration=90)
    assert run.outcome.bytes > (at + 20) * 1e6


@pytest.mark.parametrize("site", ["a", "b"])
def test_a_trickle_leaves_a_dead_link_promptly(simulate, site):
    run = simulate(
        fall(site, "r1", 0), tasks={"read": {"rate": "2KB/s"}, "relay": {"state": "3MB"}}
    )
    assert run.migrations[0].at < 13


def test_it_tries_the_only_way_out_again_after_an_abort(simulate):
    rules = fall("a", ["r1", "r3"], 0), fall("r1", "r2", 0, **{"for": 5})
    run = simulate(*rules, duration=40)
    assert run.route == [("relay", "r2")]
    assert any(decision.aborted for decision in run.decisions.values())


@pytest.mark.slow
def test_a_whole_chain_leaves_a_worker_whose_links_have_all_fallen(simulate):
    run = simulate(fall("r1", "*", 5e5), graph=chain(**dict.fromkeys("vwxyz", RELAY)), duration=60)
    assert sorted(task for task, _ in run.route) == list("vwxyz")
    assert run.outcome.bytes > 30 * FULL


def test_each_branch_of_a_fan_out_moves_at_most_twice(simulate):
    graph = chain() | {
        "other": TaskSpec("relay", b"", ("read",), labels=RELAY),
        "write2": TaskSpec("sink", b"", ("other",), worker="c"),
    }
    run = simulate(fall("a", ["r1", "r2"], 2e5), graph=graph, duration=60)
    assert dict(run.route) == {"relay": "r3", "other": "r3"}
    assert len(run.route) <= 3


def test_it_does_not_undo_a_users_move_for_a_modest_gain(setup):
    class Meddled(Simulation):
        def consult(self):
            if 10 <= self.time < 10.2:
                self._job.migrate("relay", "r2")
            super().consult()

    run = Meddled(setup(fall("r2", "*", FULL / 2, at=0), duration=60), Adaptive())
    run.run()
    assert [move.target for move in run.migrations] == ["r2"]


def test_it_tries_unknown_links_before_it_settles_for_one_known_to_be_poor(setup):
    class Informed(Simulation):
        def consult(self):
            for link in (("a", "r2"), ("r2", "b")) if 9.7 <= self.time < 10 else ():
                self.measurements.on_probed(link, Probed(link[0], 0.3 * FULL), self.now)
            super().consult()

    rules = fall("r2", "*", 0.3 * FULL, at=0), fall("a", "r1", 0)
    run = Informed(setup(*rules, tasks={"read": {"rate": 0.8 * FULL}}, duration=15), Adaptive())
    run.run()
    assert [move.target for move in run.migrations] == ["r3"]


def test_it_does_not_stay_on_a_poor_path_for_want_of_credit_to_try_another(simulate):
    rules = fall("r2", "b", 0.3 * FULL, at=0), fall("a", "r1", 0)
    run = simulate(*rules, probes=ProbePolicy(reserve=4_500_000), duration=55)
    assert run.route[-1] == ("relay", "r3")


def test_a_fall_that_every_link_shares_is_watched_for_longer(simulate):
    stall = fall("a", "r1", 0, **{"for": 1.5})
    assert simulate(fall("a", "*", FULL / 10), stall, duration=20).route == []


def test_a_link_that_was_probed_in_an_outage_is_not_written_off(simulate, write):
    rows = (f"{second},{8 + 3 * (second % 2)}" for second in range(60))
    trace = write("unsteady.csv", "\n".join(["seconds,mbit_per_s", *rows]))
    rules = (
        {"from": "a", "to": "r1", "trace": str(trace)},
        fall("a", "r2", 0, at=0, **{"for": 15}),
        fall("a", "r3", 1e5, at=0),
    )
    assert simulate(*rules, duration=50).route[-1] == ("relay", "r2")


@pytest.mark.slow
def test_among_unsteady_links_with_deep_queues_it_nears_the_oracle_with_few_probes(setup, write):
    """Each link is the best for 30 s in turn, and swings by a third from second to second."""
    noise, rules = random.Random(1), []
    for turn, relay in enumerate(RELAYS):
        levels = (24 if second // 30 % 3 == turn else 6 for second in range(180))
        rows = (f"{at},{level * noise.uniform(0.7, 1.3):.1f}" for at, level in enumerate(levels))
        trace = write(f"{relay}.csv", "\n".join(["seconds,mbit_per_s", *rows]))
        rules.append({"from": "a", "to": relay, "trace": str(trace), "queue": "1.5s"})
    case = setup(*rules, duration=180)
    outcome = Simulation(case, Adaptive()).run()
    assert outcome.bytes > 0.8 * run_oracle(case).bytes
    assert outcome.probe_bytes < 0.12 * outcome.bytes


def test_it_rides_out_a_hiccup(simulate):
    run = simulate(fall("a", "r1", 0, **{"for": 0.25}))
    assert run.route == []


def test_it_goes_back_when_the_better_path_returns(simulate):
    poor = {"from": "a", "to": ["r2", "r3"], "rate": 0.3 * FULL}
    run = simulate(poor, fall("a", "r1", 5e5, **{"for": 30}), duration=60)
    assert [target for _, target in run.route][1:] == ["r1"]
    assert 40 < run.migrations[1].at < 55


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_heavy_state_moves_in_the_end_if_the_trouble_lasts(simulate):
    run = simulate(fall("a", "r1", 5e5), tasks={"relay": {"state": "300MB"}}, duration=90)
    assert len(run.route) == 1


def test_keyed_state_delays_a_move_but_does_not_pause_it(simulate):
    run = simulate(fall("a", "r1", 5e5), tasks={"relay": {"keyed_state": "1GB"}}, duration=110)
    [move], decisions = run.migrations, run.decisions.values()
    [decision] = (each for each in decisions if each.action == "move")
    chosen = next(
        each for each in decision.candidates if each.placement.get("relay") == move.target
    )
    assert 10 + 8 <= decision.at < 25, "the advantage must last for a tenth of the copy"
    assert (chosen.copy, move.copy_seconds) == pytest.approx((80, 80), rel=0.05)
    assert (chosen.pause < 0.3, move.pause_ms < 300) == (True, True)
    assert " s of copying and a pause of " in describe_candidate(chosen)
    assert decision.realised_gain == pytest.approx(decision.predicted_gain, rel=0.1)
    assert not any(decision.at < each.at < move.at for each in decisions)


def test_keyed_state_stays_if_the_job_would_end_during_its_copy(simulate):
    traits = {"relay": {"keyed_state": "1GB"}}
    run = simulate(fall("a", "r1", 2e6), tasks=traits, size=1.8e8, duration=60)
    assert run.outcome.finished
    assert all(each.action != "move" for each in run.decisions.values())
    assert any("would not repay" in each and "of copying" in each for each in run.stays)


def test_a_copy_shares_a_link_with_the_stream_and_does_not_spoil_its_measurements(simulate):
    class StartsAtTheSource(Adaptive):
        def place(self, task, view):
            return Move(task.name, "r1", "")

    graph = {
        "read": TaskSpec("source", b"", worker="r1"),
        "grow": TaskSpec("relay", b"", ("read",), labels=RELAY),
        "write": TaskSpec("sink", b"", ("grow",), worker="r2"),
    }
    rules = fall("r3", "*", 0, at=0), fall("r1", "r2", 1e6, at=0)
    traits = {"grow": {"keyed_state": "5MB", "ratio": 10}}
    run = simulate(*rules, scheduler=StartsAtTheSource(), graph=graph, tasks=traits, duration=25)
    [decision] = (each for each in run.decisions.values() if each.action == "move")
    [move] = run.migrations
    assert (decision.candidates[1].copy, move.copy_seconds) == pytest.approx((10, 10), rel=0.1)
    assert min(each.value for each in run.measurements.links["r1", "r2"].view.samples) > 7e5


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


@pytest.mark.slow
def test_it_makes_two_moves_that_only_pay_together(simulate):
    """Alone, either move leaves raw data on one of the two slow links."""
    graph = chain(pack={}, relay=RELAY, unpack={})
    tasks = {"pack": {"ratio": 0.1}, "unpack": {"ratio": 10}}
    rules = [fall(site, "*", 5e5, at=0) for site in "ab"]
    run = simulate(*rules, graph=graph, tasks=tasks, duration=60)
    assert run.outcome.rate > 0.8 * 5e6


def with_inputs(count):
    """The chain, and more sources that go straight from "c" to its sink."""
    others = {f"other{n}": TaskSpec("source", b"", worker="c") for n in range(count)}
    graph = others | chain()
    return graph | {"write": TaskSpec("sink", b"", ("relay", *others), worker="b")}


@pytest.mark.parametrize("count", [1, 12])
def test_it_helps_one_input_of_several(simulate, count):
    assert len(simulate(fall("a", "r1", 5e5), graph=with_inputs(count)).route) == 1


def test_it_frees_a_dead_input_of_a_sink_that_others_keep_busy(simulate):
    run = simulate(fall("r1", "b", 0), graph=with_inputs(1), tasks={"write": {"rate": "5MB/s"}})
    assert len(run.route) == 1


@pytest.mark.slow
def test_a_slow_side_input_does_not_make_it_chase_small_gains(simulate):
    rules = fall("c", "b", 1e5, at=0), fall("r2", "*", 1.05 * FULL, at=0)
    assert simulate(*rules, graph=with_inputs(1), duration=60).route == []


@pytest.mark.slow
def test_streams_that_share_a_link_spread_out(simulate):
    graph = chain()
    for name, task in chain().items():
        inputs = tuple(f"{each}2" for each in task.inputs)
        graph[f"{name}2"] = TaskSpec(task.uses, b"", inputs, worker=task.worker, labels=task.labels)
    run = simulate({"to": ["r2", "r3"], "for": 10, "rate": 5e5}, graph=graph, duration=200)
    assert run.outcome.rate > 1.5 * FULL


def test_it_keeps_off_a_link_that_another_job_fills(setup):
    class Shared(Simulation):
        def consult(self):
            flow = Flow("other", "read", "relay", self.now, 0.2, FULL, limited=True)
            self.measurements.on_flow(("a", "r2"), flow, None)
            super().consult()

    run = Shared(setup(fall("a", "r1", 0.7 * FULL), fall("a", "r3", 0.7 * FULL, at=0)), Adaptive())
    run.run()
    assert run.migrations == []


def test_it_waits_for_a_worker_that_another_job_is_moving_to(setup):
    class Raced(Simulation):
        def consult(self):
            for worker in RELAYS if self.time < 15 else ():
                self.measurements.on_arrival(worker, "other", self.now)
            super().consult()

    run = Raced(setup(fall("a", "r1", FULL / 2)), Adaptive())
    run.run()
    assert [move.at > 17 for move in run.migrations] == [True]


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


@pytest.mark.slow
def test_probes_keep_to_the_budget_and_stop_when_they_could_not_help(simulate):
    busy = simulate(size=2.6e9, duration=300).outcome
    assert 0 < busy.probe_bytes <= 0.02 * busy.bytes
    quiet = simulate(tasks={"read": {"rate": "2KB/s"}}, duration=100).outcome
    assert quiet.probe_bytes <= 2 * MAX_BYTES, "only the two links that it starts on"


@pytest.mark.slow
def test_the_oracle_bounds_every_scheduler_and_a_seed_repeats(setup):
    throttlers = [{"worker": site, "peers": RELAYS, "hold": [5, 9]} for site in "ab"]
    case = setup(throttlers=throttlers, duration=60)
    static, adaptive, again = (
        Simulation(case, kind()).run() for kind in (Static, Adaptive, Adaptive)
    )
    assert static.bytes < adaptive.bytes < run_oracle(case).bytes == pytest.approx(60 * FULL)
    assert adaptive == again


def test_a_deep_queue_on_the_senders_uplink_holds_up_what_comes_after_a_fall(setup):
    class Meddled(Simulation):
        def consult(self):
            if 5.1 <= self.time < 5.3:
                self._job.migrate("relay", "r2")
            super().consult()

    def moved_at(**queue):
        uplinks = [
            {"worker": "a", "rate": FULL / 2, **queue},
            {"worker": "a", "at": 5, "rate": 1e5},
        ]
        run = Meddled(setup(uplinks=uplinks, duration=12), Static())
        run.run()
        return run.migrations[0].at

    assert moved_at(queue="1.5s") > moved_at() + 1


@pytest.mark.slow
def test_slow_links_that_only_seem_to_swing_cost_no_move_and_few_probes(simulate, write):
    """So few packets arrive in a second that the links all measure anything up to twice this."""
    noise, rules, rate = random.Random(1), [], 32_000
    for relay in RELAYS:
        rows = (f"{at},{8e-6 * rate * noise.uniform(0.1, 1.9):.3f}" for at in range(120))
        trace = write(f"{relay}.csv", "\n".join(["seconds,mbit_per_s", *rows]))
        rules.append({"from": "a", "to": relay, "trace": str(trace)})
    run = simulate(*rules, duration=120)
    assert run.route == []
    probes = (run.measurements.links["a", relay].probe_bytes for relay in RELAYS)
    assert sum(probes) < 0.15 * 120 * rate


@pytest.mark.parametrize("other", [40_000, FULL])
def test_it_leaves_a_slow_link_that_dies(simulate, other):
    rules = fall("a", "*", 40_000, at=0), fall("a", "r1", 0, at=30), fall("a", "r2", other, at=30)
    run = simulate(*rules, fall("a", ["r2", "r3"], 10_000, at=0, **{"for": 20}), duration=70)
    assert run.route[-1][1] != "r1"
    assert 30 < run.migrations[0].at < 50

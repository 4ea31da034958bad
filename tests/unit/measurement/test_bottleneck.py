"""Which link, core or task `why` names as the limit."""

import pytest

from streamgrid.measurement.bottleneck import Activity, Finding, find_limits
from streamgrid.measurement.flow_meter import Interval, Reading
from streamgrid.protocol.assignments import InstanceStats
from streamgrid.protocol.status import (
    ChannelStatus,
    Counters,
)


def task(worker, inputs="", outputs="", *, full="", input_ready="", silence=0, load=0, **shares):
    """One second of it. Tasks are named by letters."""

    def reading(at):
        def share(name):
            return at * shares.get(name, 0)

        stats = InstanceStats(
            share("waiting"),
            share("blocked"),
            {name: at * (name in input_ready) for name in inputs},
            {name: at * (name in full) for name in outputs},
        )
        ends = {name: ChannelStatus(name, "", True, 1, 1000 * at, 0) for name in inputs}
        cpu = share("cpu"), share("cpu") + share("neighbours"), share("queued")
        return Reading(at, at, 0, *cpu, Counters(), stats, ends)

    lately = Interval(reading(0), reading(1))
    return Activity(worker, inputs, outputs, lately, silence, (), 4, load, is_paused=False)


HELD = task("a", "", "t", full="t", blocked=0.95)


@pytest.mark.parametrize(
    ("consumer", "found"),
    [
        (task("b", "s", waiting=0.9), Finding("link", "t", "s")),
        (task("b", "s", waiting=0.5, cpu=0.4, neighbours=0.5), Finding("cpu", "t")),
        (task("b", "s", input_ready="s", cpu=0.05), Finding("sink", "t")),
        (task("b", "s", input_ready="s", cpu=0.05, load=4), Finding("sink", "t")),
        (task("b", "s", cpu=0.95), Finding("cpu", "t")),
        (task("b", "s", input_ready="s", cpu=0.2, queued=0.8), Finding("cpu", "t")),
        (task("b", "s", waiting=0.9, silence=5, load=1), Finding("cpu", "t")),
        (task("b", "s", waiting=0.9, silence=5), Finding("sink", "t")),
        (task("b", "s", "u", input_ready="s"), Finding("task", "t")),
        (
            task("b", "s", waiting=1)._replace(disconnected=["s"]),
            Finding("link", "t", "s", broken=True),
        ),
    ],
)
def test_what_holds_up_a_source(consumer, found):
    assert find_limits({"s": HELD, "t": consumer}) == [found]


def test_the_slow_branch_is_followed_and_a_quiet_source_comes_last():
    tasks = {
        "q": task("a", "", "t"),
        "s": task("a", "", "tu", full="u", blocked=0.9),
        "t": task("b", "qs", waiting=0.9),
        "u": task("c", "s", waiting=0.9),
    }
    assert find_limits(tasks) == [Finding("link", "u", "s"), Finding("source", "q")]


@pytest.mark.parametrize(
    "consumer",
    [
        task("b", "s", input_ready="s", waiting=1),
        task("b", "s", input_ready="s"),
        task("b", "s", waiting=1),
        task("b", "s")._replace(lately=None),
    ],
    ids=["idle", "busy", "hungry", "new"],
)
def test_a_spent_budget_is_the_one_limit_however_its_task_looks(consumer):
    tasks = {"s": HELD, "t": consumer._replace(is_paused=True)}
    assert find_limits(tasks) == [Finding("link", "t", "s")]


def test_only_the_streams_that_leave_a_spent_worker_are_put_down_to_its_budget():
    paused = task("a", "s", "u", input_ready="s")._replace(is_paused=True)
    tasks = {"s": HELD, "t": paused, "u": task("b", "t", waiting=1)}
    assert find_limits(tasks) == [Finding("link", "u", "t")]


def test_nothing_is_blamed_before_it_has_been_measured():
    assert find_limits({"s": HELD, "t": task("b", "s")._replace(lately=None)}) == []
    assert find_limits({"s": HELD}) == []


def test_a_source_is_not_blamed_while_a_task_downstream_is_missing():
    tasks = {"s": task("a", "", "t"), "t": task("b", "s", "u", waiting=1)}
    assert find_limits(tasks) == []
    assert find_limits(tasks | {"u": task("c", "t", waiting=1)}) == [Finding("source", "s")]


def unconnected(activity, age, lag):
    ends = {name: ChannelStatus(name, "", False, 0, 30, 0) for name in activity.inputs}
    readings = (
        each._replace(seconds=each.seconds + age, lag=each.seconds * lag, inputs=ends)
        for each in activity.lately
    )
    return activity._replace(lately=Interval(*readings))


@pytest.mark.parametrize(("age", "lag", "is_broken"), [(0, 0, True), (2, 1, False), (20, 1, True)])
def test_a_runner_that_blocks_is_given_longer_to_connect(age, lag, is_broken):
    source, sink = task("a", "", "t", full="t"), task("b", "s", waiting=1)
    tasks = {"s": unconnected(source, age, lag), "t": unconnected(sink, age, 0)}
    assert find_limits(tasks) == [Finding("link", "t", "s", broken=True)] * is_broken


def test_a_trickle_that_stops_at_a_later_link_is_put_down_to_that_link():
    tasks = {
        "s": task("a", "", "t"),
        "t": task("b", "s", "u", full="u", waiting=1),
        "u": task("c", "t", waiting=1),
    }
    silent = {"t": ChannelStatus("t", "u", True, 1, 1000, 0)}
    readings = (each._replace(inputs=silent) for each in tasks["u"].lately)
    tasks["u"] = tasks["u"]._replace(lately=Interval(*readings))
    assert find_limits(tasks)[0] == Finding("link", "u", "t")


def test_a_limit_is_found_behind_a_buffer_that_holds_up_no_source():
    tasks = {
        "s": task("a", "", "lr"),
        "l": task("a", "s", "p", full="p", waiting=1, blocked=0.9)._replace(is_buffer=True),
        "r": task("a", "s", "w")._replace(is_buffer=True),
        "p": task("b", "l", waiting=1),
        "w": task("b", "r", waiting=1),
    }
    assert find_limits(tasks) == [Finding("link", "p", "l"), Finding("source", "s")]

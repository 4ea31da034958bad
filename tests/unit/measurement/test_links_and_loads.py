"""Measuring: which flows count as a link's bandwidth, and which probes may start."""

import pytest

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import WorkerRecord
from streamgrid.coordinator.scheduling.probes import LinkMonitor
from streamgrid.forecasting import Battery, Forecaster
from streamgrid.measurement import links_and_loads
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.measurement.probe_budget import ProbeBudget, ProbePolicy, Prober
from streamgrid.measurement.scheduler_views import Flow
from streamgrid.protocol.messages import Probed, WorkerLoad
from streamgrid.protocol.paths import Path, Uplink

LINK = ("a", "b")


def carry(measurements, rate, limited, start=0.0, seconds=2, job="job", link=LINK):
    for tick in range(1, round(seconds * 5) + 1):
        now = start + tick / 5
        measurements.on_flow(link, Flow(job, "read", "write", now, 0.2, rate, limited), 0.01)
        view = measurements.link_views(now)[link]
    return view


@pytest.fixture
def measurements():
    return MeasurementService(Battery)


def test_a_flow_that_was_not_limited_is_only_a_lower_bound(measurements):
    assert carry(measurements, 1e6, limited=False).forecast is None
    measurements.on_probed(LINK, Probed("a", 4e6), 2.0)  # it shared the link with the flow
    assert carry(measurements, 1e6, limited=False, start=2).forecast.next == 5e6
    assert carry(measurements, 9e6, limited=False, start=4, seconds=5).forecast.next > 7e6


def test_flows_of_several_jobs_add_up_to_the_bandwidth(measurements):
    for tick in range(15):
        carry(measurements, 1e6, False, tick / 5, 0.2, job="other")
        view = carry(measurements, 3e6, True, tick / 5, 0.2)
    assert (view.samples[-1].value, view.round_trip) == (4e6, 0.01)
    view = carry(measurements, 4e6, True, start=3, seconds=3)  # the other has left
    assert {sample.value for sample in view.samples} == {4e6}


def test_the_fall_that_made_a_task_leave_is_remembered(measurements):
    carry(measurements, 9e6, limited=True, seconds=5)
    carry(measurements, 1e5, limited=True, start=5, seconds=0.4)
    view = measurements.link_views(7)[LINK]
    assert (view.samples[-1].value, view.flows, view.instants) == (1e5, (), ())
    assert view.peak == pytest.approx(9e6, rel=0.01)


def test_the_links_in_memory_are_bounded(measurements, monkeypatch):
    monkeypatch.setattr(links_and_loads, "MAX_LINKS", 3)
    for number in range(9):
        measurements.on_probed(("a", str(number)), Probed("a", 1.0), number)
        views = measurements.link_views(number)
    assert [target for _, target in views] == ["6", "7", "8"]


def test_a_forecaster_that_fails_gives_way_to_the_mean():
    class Broken(Forecaster):
        def learn(self, time, value):
            pass

        def predict(self, now, horizon):
            return 1 / 0

    measurements = MeasurementService(Broken)
    for now, busy in enumerate((1.0, 2.0, 3.0)):
        measurements.on_load("a", WorkerLoad(4, busy), now)
    assert measurements.load("a", 2) == 2


@pytest.fixture
def prober(measurements):
    return Prober(measurements, set("abcd"))


def test_a_worker_sends_one_probe_and_receives_one_at_a_time(prober):
    wanted = [LINK, ("a", "c"), ("c", "b"), ("b", "d"), ("c", "gone")]
    assert prober.start(wanted, 0) == [LINK, ("b", "d")]
    assert prober.start(wanted, 1) == []
    prober.finish(LINK, Probed("a", 1e6), 2)
    assert prober.start(wanted[1:], 2) == [("a", "c"), ("c", "b")]


def test_a_probe_that_is_never_answered_frees_its_workers(prober, measurements):
    prober.start([LINK], 0)
    assert prober.start([("a", "c")], 21) == [("a", "c")]
    assert measurements.links[LINK].error == '"b" did not answer'


@pytest.mark.parametrize(
    ("rate", "limited", "probed"),
    [(9e6, True, False), (0, True, False), (9e6, False, False), (1e3, False, True)],
)
def test_a_link_that_a_job_is_using_is_left_alone(prober, measurements, rate, limited, probed):
    carry(measurements, rate, limited)
    assert bool(prober.start([LINK], 2)) is probed


def test_routine_probes_spend_what_is_earned_and_urgent_ones_the_reserve(prober):
    budget = ProbeBudget(ProbePolicy(reserve=3 * 10**6))

    def probe(start, now):
        started = start([LINK], now, budget)
        prober.finish(LINK, Probed("a", 1e7, bytes_used=2 * 10**6), now + 0.2)
        return bool(started)

    assert not probe(prober.start_routine, 0)
    budget.earn(1e8, 0)
    assert [probe(prober.start_routine, now) for now in (100, 200)] == [True, False]
    assert [probe(prober.start, now) for now in (201, 202)] == [True, False]
    budget.earn(0, 10**6)
    assert budget.credit == 3 * 10**6


@pytest.mark.parametrize(("swing", "share"), [(0.02, 0.01), (0.06, 0.08), (0.6, 0.08)])
def test_unsteady_links_earn_more_probes_but_one_fall_does_not(swing, share):
    budget = ProbeBudget(ProbePolicy())
    for before, after in [(1e6, 1e4), *[(1e6, 1e6 * (1 - swing))] * 9]:
        budget.note_swing(before, after)
    budget.earn(1e6, 0)
    assert budget.credit - ProbePolicy.reserve == pytest.approx(share * 1e6)


def test_a_probe_leaves_by_every_free_uplink_and_spares_the_others():
    uplinks = Uplink("fibre"), Uplink("dish"), Uplink("lte", metered=True), Uplink("sat", True)
    site = WorkerRecord("a", "", {}, ("a:1",), uplinks=uplinks)
    cluster, sent = Cluster([site, WorkerRecord("b", "", {}, ("b:1",))]), {}
    LinkMonitor(cluster, Battery, sent.__setitem__, lambda: 0.0).send_probes([LINK])
    assert sent["a"].paths == tuple(Path("b:1", None, uplink) for uplink in uplinks[:2])


def test_the_other_end_dials_a_probe_unless_the_first_is_known_to_get_through():
    cluster, diallers = Cluster(WorkerRecord(name, "", {}, (f"{name}:1",)) for name in "ab"), []
    monitor = LinkMonitor(cluster, Battery, lambda name, _: diallers.append(name), lambda: 0.0)
    failure = Probed("a", 0.0, error="timed out", target="b", unreachable=True)

    def probe(*results):
        diallers.clear()
        monitor.send_probes([LINK])
        for result in results:
            monitor.on_probed(result)
        return diallers

    assert probe(failure, Probed("a", 1e6, target="b")) == ["b", "a"]
    assert probe(failure) == ["a"]
    assert probe(failure, failure) == ["b", "a"]

"""Which relays a stream is given, and who is told."""

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.job.job_record import WorkerRecord
from streamgrid.coordinator.job.relays import MAX_RELAYS, PATIENCE, relays_between
from streamgrid.errors import RequestError
from streamgrid.forecasting import Forecast
from streamgrid.measurement.scheduler_views import LinkView
from streamgrid.protocol.assignments import HANDOVER, Fault, JobCleared, Phase
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import JobState, PathState, PathStatus, Traffic
from tests.unit.coordinator.job.story import CHAIN, Story

RELAY = {"role": "relay"}
SPENT = Traffic("2026-01", 2, 0, 0.0, 0.0, max_rate=None, monthly_budget=1)
ACTIVE, STANDBY, DOWN = PathState.ACTIVE, PathState.STANDBY, PathState.DOWN


def copying(via=RELAY, shut_in=(), relays=2, **options):
    write = replace(CHAIN["write"], inputs=("read",), via={} if via is None else {"read": via})
    story = Story({"read": CHAIN["read"], "write": write}, **options)
    for name in shut_in:
        join(story, name, story.cluster.workers[name].labels, listens=False)
    for number in range(3, relays + 1):
        join(story, f"r{number}")
    return story


def join(story, name, labels=RELAY, *, listens=True, **more):
    addresses = (f"{name}:1",) if listens else ()
    story.cluster.workers[name] = WorkerRecord(
        name, "first", labels, addresses, listens=listens, **more
    )
    story.cluster.connect(name)


def chosen(story):
    """The stream's relays, on which its two ends and the holders of tickets must all agree."""
    story.step()
    relays = story.order("a", "read").relays.get("write", ())
    assert story.order("b", "write").relays.get("read", ()) == relays
    tickets = story.told["a"].tickets
    assert story.told["b"].tickets == tickets
    assert sorted(ticket.relay for ticket in tickets) == sorted(relays)
    for name in story.told.keys() - {"a", "b"}:
        assert story.told[name].tickets == tuple(each for each in tickets if each.relay == name)
    return set(relays)


def report_paths(story, direct=None, **relayed):
    states = {None: direct} | relayed if direct else relayed
    paths = tuple(PathStatus(None, relay, "", state) for relay, state in states.items())
    story.report("a", "read", Phase.RUNNING, paths={"write": paths})


def measured(**rates):
    return {
        ("a", name): LinkView(forecast=Forecast(rate, (rate,), None))
        for name, rate in rates.items()
    }


def test_a_relay_is_given_a_ticket_and_nothing_else():
    story = copying(shut_in=["b"], bundle="digest").start()
    assert chosen(story) == {"r1", "r2"}
    told = story.told["r1"]
    assert (told.orders, told.bundle) == ((), None)
    (ticket,) = told.tickets
    assert (ticket.addresses, ticket.ends) == (("r1:1",), {"a": ("a:1",), "b": ()})


@pytest.mark.parametrize(
    ("via", "shut_in", "relays"),
    [
        (None, [], set()),
        (None, ["a"], set()),
        (None, ["a", "b"], {"r1", "r2"}),
        ({}, [], {"r1", "r2"}),
        (RELAY, ["r1"], {"r2"}),
        ({"role": "other"}, [], set()),
    ],
)
def test_which_streams_have_relays(via, shut_in, relays):
    story = copying(via, shut_in).start()
    assert chosen(story) == relays == {*relays_between(story.cluster, via, "a", "b", {})}


def test_a_worker_that_does_not_allow_relaying_is_passed_over():
    story = copying()
    join(story, "r1", allow=("checksum",))
    assert chosen(story.start()) == {"r2"}


def test_relays_come_and_go_without_a_restart():
    story = copying().start()
    join(story, "r3")
    assert chosen(story) == {"r1", "r2", "r3"}
    story.lose("r1")
    story.cluster.note_traffic("r2", SPENT)
    assert chosen(story) == {"r3"}
    assert (story.job.record.attempt, story.job.waiting_for(story.now)) == (0, None)


def test_a_new_address_is_passed_on_under_the_same_secret():
    story = copying().start()
    (before,) = story.told["r1"].tickets
    story.cluster.note_addresses("b", ("b:2",), ())
    story.step()
    assert story.told["r1"].tickets == (replace(before, ends={"a": ("a:1",), "b": ("b:2",)}),)
    assert story.order("a", "read").outputs["write"].addresses == ("b:2",)


def test_secrets_differ_and_depend_on_the_key():
    secrets = set()
    for key in (b"one", b"another"):
        story = copying()
        story.cluster.ticket_key = key
        secrets |= {ticket.secret for ticket in story.start().told["a"].tickets}
    assert len(secrets) == 4


def test_a_restarted_coordinator_changes_no_ticket_while_workers_have_yet_to_rejoin():
    story = copying(shut_in=["a", "b"], relays=12).start()
    before, tickets = chosen(story), story.told["a"].tickets
    for name in story.cluster.workers:
        story.cluster.disconnect(name)
    story.restart_coordinator()
    for name in before:
        story.lose(name)
    for name in story.cluster.workers.keys() - before:
        story.cluster.connect(name)
    report_paths(story, **dict.fromkeys(before, ACTIVE))
    story.step(after=2 * PATIENCE)
    assert (chosen(story), story.told["a"].tickets) == (before, tickets)


def test_a_revoked_guest_loses_its_ticket_although_its_path_works():
    story = copying()
    join(story, "r1", guest="id")
    report_paths(story.start(), r1=ACTIVE)
    story.cluster.workers["r1"].incarnation = ""
    story.lose("r1")
    assert chosen(story) == {"r2"}


def test_the_fastest_are_chosen_and_only_an_idle_one_gives_way_to_a_much_faster():
    story = copying(relays=10)
    story.links |= measured(**{f"r{number}": 100.0 + number for number in range(1, 11)})
    first = chosen(story.start())
    assert story.order("a", "read").relays["write"] == tuple(f"r{n}" for n in range(10, 2, -1))
    report_paths(story, **dict.fromkeys(first, STANDBY) | {"r3": ACTIVE})
    story.links |= measured(r1=150.0)
    story.step(after=PATIENCE)
    assert chosen(story) == first
    story.links |= measured(r1=500.0)
    story.step(after=PATIENCE)
    assert chosen(story) == first ^ {"r1", "r4"}


def test_a_relay_that_stays_down_is_replaced_by_one_that_has_not_been_tried():
    story, tried = copying(relays=MAX_RELAYS + 2).start(), set()
    for _ in range(2):
        before = chosen(story)
        tried |= before
        report_paths(story, **dict.fromkeys(before, ACTIVE) | {min(before): DOWN})
        story.step(after=PATIENCE / 2)
        assert chosen(story) == before
        story.step(after=PATIENCE / 2)
        assert before - chosen(story) == {min(before)}
        assert len(chosen(story) - tried) == 1


def test_a_relay_that_is_down_stays_if_there_is_no_other():
    story = copying().start()
    report_paths(story, ACTIVE, r1=DOWN, r2=DOWN)
    story.step(after=2 * PATIENCE)
    assert chosen(story) == {"r1", "r2"}


def test_a_draining_relay_goes_once_another_path_works():
    story = copying().start()
    report_paths(story, DOWN, r1=ACTIVE, r2=DOWN)
    story.cluster.set_draining("r1", True)
    assert (chosen(story), story.job.relays.depending_on("r1")) == ({"r1", "r2"}, None)
    story.step(after=PATIENCE)
    assert [link.source for link in story.job.relays.depending_on("r1")] == ["a"]
    report_paths(story, STANDBY, r1=ACTIVE, r2=DOWN)
    assert (chosen(story), story.job.relays.depending_on("r1")) == ({"r2"}, [])


def test_a_job_with_no_path_starts_once_a_relay_joins():
    story = copying(shut_in=["a", "b", "r1", "r2"]).start()
    waiting_for = story.job.waiting_for(story.now)
    assert 'a path between workers "a" and "b"' in waiting_for
    assert 'worker "r1" runs with --no-listen, and a relay must listen' in waiting_for
    join(story, "r3")
    assert chosen(story.start()) == {"r3"}


@pytest.mark.parametrize("is_spent", [False, True])
def test_a_stream_that_loses_its_last_relay_waits(is_spent):
    story = copying(None, shut_in=["a", "b", "r2"], deadline=60).start()
    if is_spent:
        story.cluster.note_traffic("r1", SPENT)
    else:
        story.lose("r1")
    story.step()
    story.step()
    cause = "has used its monthly budget" if is_spent else "is down"
    assert f'worker "r1" {cause}' in story.job.waiting_for(story.now)
    story.step(after=60)
    assert story.job.record.outcome == (None if is_spent else JobState.FAILED)
    assert story.job.record.attempt == 0


def test_a_successor_and_its_peers_have_tickets_while_it_prepares():
    story = Story(CHAIN | {"write": replace(CHAIN["write"], via={"relay": {}})}).start()

    def meetings():
        return {(ticket.relay, *ticket.ends) for ticket in story.told["b"].tickets}

    before, after = {("a", "b", "r1"), ("r2", "b", "r1")}, {("a", "b", "r2"), ("r1", "b", "r2")}
    assert meetings() == before
    story.move_until(Phase.PREPARED)
    assert meetings() == before | after
    assert {*story.order("r2", "relay").relays["write"]} == {"a", "r1"}
    story.report("r2", "relay", Phase.RESTORED)
    assert meetings() == after
    assert {*story.order("b", "write").relays["relay"]} == {"a", "r1"}


def test_a_free_task_goes_where_it_needs_a_relay_only_if_it_must():
    story = Story(CHAIN | {"relay": TaskSpec("compress", b"", ("read",), labels=RELAY)})
    join(story, "a", {}, listens=False)
    join(story, "r2", listens=False)
    assert story.job.placer.candidates("relay") == ("r1",)
    story.cluster.disconnect("r1")
    assert story.job.placer.candidates("relay") == ("r2",)


def test_relays_are_told_of_the_end_but_not_waited_for():
    story = copying().start()
    story.job.cancel()
    story.step()
    assert story.told["r1"].over
    assert not story.told["r1"].tickets
    for name in ("a", "b"):
        story.job.on_cleared(name, JobCleared("id"))
    story.step()
    assert story.job.record.state is JobState.CANCELLED


def test_asking_to_move_a_via_says_what_to_do_instead():
    with pytest.raises(RequestError, match="`drain` takes a relay out of use"):
        copying().start().job.migrate("write.via", "r1")


def fail_to_dial(story, worker, *, unreached=True):
    task, other = ("read", "write") if worker == "a" else ("write", "read")
    complaint = {"disconnected": (other,), "unreached": (other,) * unreached}
    story.report(worker, task, Phase.RUNNING, **complaint)


@pytest.mark.parametrize("via", [None, RELAY])
def test_two_workers_that_cannot_dial_each_other_wait_at_relays(via):
    story = copying(via).start()
    fail_to_dial(story, "b")
    assert all(ticket.ends["a"] for ticket in story.told["a"].tickets)
    fail_to_dial(story, "a")
    assert chosen(story) == {"r1", "r2"}
    assert [ticket.ends for ticket in story.told["a"].tickets] == [{"a": (), "b": ()}] * 2


def test_a_worker_that_does_not_listen_is_not_expected_to_be_dialled():
    story = copying(None, shut_in=["a"]).start()
    fail_to_dial(story, "a")
    assert chosen(story) == {"r1", "r2"}


def test_an_outage_brings_in_no_relay():
    story = copying(None).start()
    for worker in "ab":
        fail_to_dial(story, worker, unreached=False)
    assert chosen(story) == set()


def test_a_wall_stands_until_the_direct_path_works():
    story = copying(None).start()
    for worker in "ab":
        fail_to_dial(story, worker)
    report_paths(story, DOWN, r1=ACTIVE)
    assert chosen(story) == {"r1", "r2"}
    report_paths(story, ACTIVE, r1=STANDBY)
    assert chosen(story) == set()


def handover_relays(story):
    old, new = (story.order(each, "relay").relays.get(HANDOVER, ()) for each in ("r1", "r2"))
    assert old == new
    return set(old)


def test_a_hand_over_between_workers_that_do_not_listen_has_relays_until_it_is_committed():
    story = Story()
    for name in ("r1", "r2"):
        join(story, name, listens=False)
    story.start().move_until(Phase.PREPARED)
    assert handover_relays(story) == story.job.relays.in_use() == {"a", "b"}
    story.report("r2", "relay", Phase.RESTORED)
    assert not story.job.relays.in_use()


def test_a_hand_over_that_cannot_connect_is_tried_through_relays_even_if_its_task_is_idle():
    story = Story().start()
    story.checkpoint(1)
    request = story.job.migrate("relay", "r2")
    story.listen(5)
    assert not handover_relays(story)
    story.report("r2", "relay", Phase.FAILED, error="no way", fault=Fault.STRANDED)
    assert handover_relays(story) == {"a", "b"}
    assert [ticket.ends for ticket in story.told["a"].tickets] == [{"r1": (), "r2": ()}]
    story.report("r2", "relay", Phase.RESTORED)
    story.report("r2", "relay", Phase.RUNNING, pause=0.1)
    assert (request.migration.target, story.job.record.attempt) == ("r2", 0)

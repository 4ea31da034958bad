"""An instance's races, as events in awkward orders."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from streamgrid.api import StopReason
from streamgrid.protocol.assignments import Handover, Order, Peer, Phase
from streamgrid.protocol.checkpoints import Round, StateHandle
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import Counters
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance.machine import Machine, Stage
from streamgrid.runner.state.large_state import EncodedState

STATE = EncodedState({"n": 1})
HANDLE = StateHandle(1, 2, b"x")
PREDECESSOR = Peer("a", ("a:1",), 1)
ROUTINE = (ev.Report, ev.FollowPeers, ev.SetTimer, ev.CancelTimer)


def opened(number, **changes):
    return Round(number, open=True, patience=30.0, **changes)


class Rig:
    """Stands in for the driver. Each method returns the instructions that are not routine."""

    def __init__(self, *inputs, **order):
        peers = dict.fromkeys(inputs, Peer())
        self.machine = Machine(Order("task", 5, TaskSpec("uses", b""), {}, peers, {}, **order))
        self.task, self.now = ev.TaskView(), 100.0
        self.encoding = ev.Encoded(STATE)
        self.timers = {}

    @property
    def report(self):
        return self.machine.report(self.task, self.now)

    def tell(self, event):
        instructions = self.machine.handle(event, self.task, self.now)
        for each in instructions:
            if isinstance(each, ev.SetTimer):
                self.timers[type(each.event)] = each
            elif isinstance(each, ev.CancelTimer):
                del self.timers[each.event]
        assert instructions.count(ev.Encode()) <= 1
        answered = self.tell(self.encoding) if ev.Encode() in instructions else []
        return [i for i in instructions if not isinstance(i, (*ROUTINE, ev.Encode))] + answered

    def order(self, **changes):
        return self.tell(ev.Ordered(replace(self.machine.order, **changes)))

    def set(self, **changes):
        self.task = replace(self.task, **changes)
        return self

    def wait(self, safe=True, **changes):
        """As the context does, it tells the machine only while that watches."""
        self.set(safe=safe, **changes)
        return self.tell(ev.TaskWaits()) if self.machine.watches_task else []

    def ring(self, kind):
        timer = self.timers.pop(kind)
        self.now += timer.seconds
        return self.tell(timer.event)

    def barrier(self, input, number):
        return self.tell(ev.BarrierArrived(input, opened(number)))


def running(*inputs, **order):
    rig = Rig(*inputs, **order)
    assert rig.tell(ev.Started()) == [ev.OpenChannels()]
    return rig


def passed_on(round):
    return ev.Broadcast(Frame(Kind.BARRIER, payload=msgpack.encode(round)))


def saved(number, *inputs):
    passing = [ev.Store(number, STATE), passed_on(opened(number))]
    return passing + [ev.DropBarrier(input) for input in inputs]


def handed_over(successor, barrier=0):
    return [ev.HandOver(successor, STATE, barrier, None, 100.0)]


# Checkpoints.


def test_a_task_is_not_watched_while_nothing_waits_for_it():
    rig = running("a", "b")
    assert not rig.machine.watches_task
    rig.order(round=opened(1))
    rig.barrier("a", 1)
    assert (rig.machine.watches_task, rig.machine.wants_safe_point) == (False, False)
    rig.barrier("b", 1)
    assert rig.machine.watches_task
    assert rig.machine.wants_safe_point
    assert rig.wait() == saved(1, "a", "b")
    assert (rig.machine.watches_task, rig.machine.wants_safe_point) == (False, False)


def test_the_order_may_come_before_the_barrier():
    rig = running("a").set(safe=True)
    assert rig.order(round=opened(1)) == []
    assert rig.barrier("a", 1) == saved(1, "a")


def test_the_order_may_come_after_the_barrier():
    rig = running("a").set(safe=True)
    assert rig.barrier("a", 1) == saved(1, "a")
    assert rig.order() == []  # from before the round
    assert rig.order(round=opened(1)) == []
    rig.tell(ev.StoreEnded(1, HANDLE))
    assert (rig.report.barrier, rig.report.ack.snapshot.state) == (1, HANDLE)


def test_a_barrier_of_a_round_that_is_closed_is_dropped_and_not_passed_on():
    rig = running("a").set(safe=True)
    rig.order(round=Round(1))
    assert rig.barrier("a", 1) == [ev.DropBarrier("a")]


def test_a_newer_barrier_frees_an_input_that_is_held_at_an_older_one():
    rig = running("a", "b").set(safe=True)
    rig.barrier("a", 1)
    assert rig.barrier("b", 2) == [ev.DropBarrier("a")]
    assert rig.timers[ev.PatienceOver].event == ev.PatienceOver(2)
    assert rig.tell(ev.PatienceOver(1)) == []
    assert rig.barrier("a", 2) == saved(2, "b", "a")
    assert not rig.timers


def test_inputs_that_have_ended_or_not_started_are_not_waited_for():
    rig, round = running("a", "b").set(safe=True), opened(1, unstarted=frozenset("b"))
    assert rig.order(round=round) == []
    assert rig.tell(ev.EndArrived("a")) == [ev.Store(1, STATE), passed_on(round)]


def test_a_round_that_is_given_up_is_still_passed_on():
    rig = running("a", "b")
    rig.barrier("a", 1)
    assert rig.ring(ev.PatienceOver) == [passed_on(opened(1)), ev.DropBarrier("a")]
    ack = rig.report.ack
    assert (ack.problem, ack.timed_out, ack.cost) == (
        'no barrier came from "b" within 30 s',
        True,
        30,
    )
    assert rig.barrier("b", 1) == [ev.DropBarrier("b")]


def test_a_busy_task_is_overdue_but_holds_up_no_input():
    rig = running("a")
    rig.barrier("a", 1)
    rig.now += 7
    assert (rig.report.overdue, rig.timers) == (7, {})
    rig.wait(safe=False, wants_input=True)
    rig.ring(ev.PatienceOver)
    assert rig.report.ack.problem == "no safe point came within 30 s"


def test_a_task_that_wants_input_in_an_unsaveable_block_declines_at_once():
    rig = running("a").set(wants_input=True, unsaveable=True)
    assert rig.barrier("a", 1) == [passed_on(opened(1)), ev.DropBarrier("a")]
    assert (rig.report.ack.lasting, rig.report.ack.timed_out) == (True, False)


def test_a_state_that_cannot_be_encoded_declines_the_round():
    rig = running().set(safe=True)
    rig.encoding = ev.Unencodable("it is odd")
    assert rig.order(round=opened(1)) == [passed_on(opened(1))]
    assert (rig.report.ack.problem, rig.machine.runs_hooks) == ("it is odd", False)


def test_a_store_that_outlasts_its_round_is_cancelled_and_its_answer_ignored():
    rig = running().set(safe=True)
    rig.order(round=opened(1))
    assert rig.order(round=opened(2)) == [ev.CancelStore(), *saved(2)]
    rig.tell(ev.StoreEnded(1, HANDLE))
    assert (rig.report.ack, rig.machine.runs_hooks) == (None, True)
    rig.tell(ev.StoreEnded(2, seconds=30.0, problem="no receipt came"))
    assert (rig.report.ack.cost, rig.report.ack.lasting) == (1.0, False)


@pytest.mark.parametrize(
    "event",
    [ev.CheckpointRequested(), ev.ReadyToCommit(), ev.TaskAnnounced(), ev.CoroutineEnded()],
)
def test_a_task_is_not_saved_in_the_midst_of_its_own_code(event):
    rig = running()
    rig.order(round=opened(1))
    assert rig.set(safe=True).tell(event) == []
    assert rig.tell(ev.Ticked()) == saved(1)


def test_a_halting_round_holds_the_task_until_it_is_closed():
    rig = running().set(safe=True)
    rig.order(round=opened(1, halt=True))
    rig.tell(ev.StoreEnded(1))
    assert rig.machine.held
    rig.order(round=Round(1))
    assert not rig.machine.held


def test_a_snapshot_says_that_its_task_was_ready_to_commit():
    rig = running()
    rig.tell(ev.ReadyToCommit())
    rig.set(safe=True).order(round=opened(1))
    rig.tell(ev.StoreEnded(1))
    assert (rig.report.phase, rig.report.ack.snapshot.committing) == (Phase.COMMITTING, True)


# Finishing.


def test_a_task_that_returns_with_a_barrier_pending_lets_its_end_stand_for_it():
    rig = running("a", "b")
    rig.barrier("a", 1)
    assert rig.tell(ev.Returned(b"result")) == [
        ev.Broadcast(Frame(Kind.END)),
        ev.Store(1, None),
        ev.DropBarrier("a"),
        ev.DiscardInput(True),
    ]
    assert not rig.timers
    rig.tell(ev.StoreEnded(1))
    assert (rig.report.ack.snapshot.result, rig.report.result) == (b"result", None)
    rig.tell(ev.Delivered())
    assert (rig.report.phase, rig.report.result) == (Phase.FINISHED, b"result")
    assert rig.barrier("b", 2) == [ev.Store(2, None), ev.DropBarrier("b")]


def test_a_task_that_has_returned_discards_no_input_while_it_is_parked():
    rig = running("a")
    rig.tell(ev.Returned(b"result"))
    handing_over, discarding = rig.set(safe=True).order(park_for=6)
    assert (handing_over.result, discarding) == (b"result", ev.DiscardInput(False))
    assert rig.order(park_for=None) == [ev.Dismiss(6), ev.DiscardInput(True)]


def test_an_instance_stops_only_once():
    rig, error = running(), ValueError()
    assert rig.tell(ev.Failed(error)) == [ev.Stop(StopReason.SUSPENDED, error)]
    assert rig.tell(ev.Failed(KeyError())) == []
    assert rig.order(superseded=True) == []
    assert rig.tell(ev.Retired(StopReason.CANCELLED)) == []
    assert rig.report.phase is Phase.FAILED


def test_a_budget_does_not_hold_a_task_that_is_leaving_or_has_returned():
    rig = running(paused=True)
    assert rig.machine.held
    rig.order(park_for=6)
    assert not rig.machine.held
    rig.order(park_for=None)
    assert rig.machine.held
    rig.set(returned=True).tell(ev.CoroutineEnded())
    assert not rig.machine.held


# Moves.


def test_a_task_parks_at_its_next_wait():
    rig = running()
    assert rig.order(park_for=6) == []
    assert (rig.machine.held, rig.machine.wants_safe_point) == (False, True)
    assert rig.wait(safe=False) == []
    assert rig.wait() == handed_over(6)
    assert (rig.machine.held, rig.machine.wants_safe_point) == (True, False)
    assert (rig.report.phase, rig.report.handover) == (Phase.RUNNING, Handover(6))
    assert rig.order() == []


def test_an_aborted_move_leaves_no_request_behind():
    rig = running()
    rig.order(park_for=6)
    assert rig.order(park_for=None) == [ev.Dismiss(6)]
    assert rig.set(safe=True).tell(ev.TaskWaits()) == []
    assert (rig.machine.held, rig.machine.wants_safe_point) == (False, False)


def test_a_move_goes_before_a_checkpoint_and_an_abort_lets_that_go_on():
    rig = running("a")
    rig.barrier("a", 1)
    rig.order(park_for=6)
    assert rig.wait() == handed_over(6)
    assert rig.order(park_for=None) == [ev.Dismiss(6), *saved(1, "a")]
    assert (rig.machine.held, rig.report.handover) == (False, None)


def test_a_second_move_may_take_the_place_of_the_first():
    rig = running().set(safe=True)
    rig.order(park_for=6)
    assert rig.order(park_for=7) == [ev.Dismiss(6), *handed_over(7)]


def test_a_task_whose_state_cannot_travel_runs_on():
    rig = running().set(safe=True)
    rig.encoding = ev.Unencodable("it is odd")
    assert rig.order(park_for=6) == []
    assert (rig.machine.held, rig.report.handover) == (False, Handover(6, "it is odd"))
    assert not rig.machine.wants_safe_point


def test_a_parked_task_leaves_its_channels_alone_whatever_comes():
    rig = running("a", "b").set(safe=True)
    rig.barrier("a", 1)
    rig.order(park_for=6)
    assert rig.ring(ev.PatienceOver) == []
    assert rig.barrier("b", 2) == []
    assert rig.order(round=Round(2)) == []
    assert rig.tell(ev.Ticked()) == []
    assert rig.order(park_for=None) == [ev.Dismiss(6), ev.DropBarrier("a"), ev.DropBarrier("b")]


def test_patience_that_ran_out_while_parked_begins_anew():
    rig = running("a", "b").set(safe=True)
    rig.barrier("a", 1)
    rig.order(park_for=6)
    rig.ring(ev.PatienceOver)
    rig.order(park_for=None)
    assert rig.report.ack is None
    rig.ring(ev.PatienceOver)
    assert (rig.report.ack.timed_out, rig.report.ack.cost) == (True, 30)


def test_a_task_that_parks_and_is_superseded_during_a_save_still_delivers_its_snapshot():
    rig = running().set(safe=True)
    rig.order(round=opened(1))
    assert rig.order(park_for=6) == handed_over(6, barrier=1)
    assert rig.order(park_for=None, superseded=True) == [ev.Stop(StopReason.MOVED)]
    assert rig.order() == []
    rig.tell(ev.StoreEnded(1, HANDLE))
    assert (rig.report.phase, rig.report.ack.snapshot.state) == (Phase.RUNNING, HANDLE)


def test_a_successor_stands_by_until_the_move_is_committed():
    rig = Rig(predecessor=PREDECESSOR, round=opened(3))
    rig.tell(ev.Prepared())
    assert rig.report.phase is Phase.PREPARED
    assert rig.tell(ev.Restored(barrier=3)) + rig.order() == []
    assert (rig.report.phase, rig.report.counters) == (Phase.RESTORED, None)
    assert rig.order(predecessor=None) == [ev.OpenChannels()]
    assert rig.machine.stage is Stage.RUNNING
    assert rig.wait() == []  # its predecessor has passed this round


def test_a_successor_whose_move_is_aborted_never_opens_its_channels():
    rig = Rig(predecessor=PREDECESSOR)
    rig.tell(ev.Prepared())
    rig.tell(ev.Retired(StopReason.MOVED))
    assert rig.tell(ev.Restored()) + rig.order(predecessor=None) == []


# Commits.


def committer(**order):
    return running(**order).set(safe=True, has_commit_hooks=True)


def test_a_save_is_committed_only_once_it_is_stable_and_one_at_a_time():
    rig = committer()
    assert rig.order(round=opened(1)) == saved(1)
    rig.tell(ev.StoreEnded(1))
    assert rig.order(round=Round(1), stable_round=1) == [ev.Commit(STATE)]
    for number in (2, 3):
        rig.order(round=opened(number))
        rig.tell(ev.StoreEnded(number))
        assert rig.order(round=Round(number), stable_round=number) == []
    assert rig.tell(ev.CommitEnded()) == [ev.Commit(STATE)]
    assert rig.report.committed == 1
    assert rig.tell(ev.CommitEnded()) == []
    assert rig.report.committed == 3


def test_a_task_that_no_round_can_save_commits_at_safe_points_and_rests_between():
    rig = committer().set(safe=False)
    assert rig.order(stable_round=1) == []
    assert rig.wait() == [ev.Commit(None)]
    assert rig.tell(ev.CommitEnded()) + rig.wait() == []
    assert rig.ring(ev.RestOver) == [ev.Commit(None)]
    assert rig.tell(ev.CommitEnded(skipped=True)) == []
    assert not rig.machine.runs_hooks


def test_nothing_is_committed_while_parked():
    rig = committer(park_for=6)
    rig.wait()
    assert rig.order(stable_round=1) == []


# Draining.


def test_a_source_is_frozen_and_only_then_interrupted():
    rig = running()
    rig.order(drain=True)
    assert rig.ring(ev.DrainDue) + rig.wait() == []
    assert rig.machine.held
    assert rig.ring(ev.DrainDue) == [ev.Interrupt()]
    assert not rig.machine.held


def test_a_source_without_safe_points_is_interrupted_where_it_is():
    rig = running(drain=True)
    assert rig.set(unsafe_for=2.9).ring(ev.DrainDue) == []
    assert rig.set(unsafe_for=3.2).ring(ev.DrainDue) == [ev.Interrupt()]


def test_a_source_with_a_spool_server_ends_by_itself():
    rig = running().set(safe=True, has_spool_server=True)
    assert rig.order(drain=True) + rig.ring(ev.DrainDue) == []
    assert (rig.machine.drain.begun, rig.machine.held) == (True, False)


def test_a_draining_source_first_commits_all_that_it_has_sent():
    rig = committer().set(counters=Counters(bytes_out=10))
    assert rig.order(drain=True) + rig.ring(ev.DrainDue) == []
    assert rig.report.hurried
    assert rig.order(round=opened(1)) + rig.ring(ev.DrainDue) == saved(1)
    rig.tell(ev.StoreEnded(1))
    assert rig.order(round=Round(1), stable_round=1) + rig.ring(ev.DrainDue) == [ev.Commit(STATE)]
    assert rig.tell(ev.CommitEnded()) + rig.ring(ev.DrainDue) == [ev.Interrupt()]


def test_a_draining_source_waits_for_only_so_many_rounds():
    rig = committer().set(counters=Counters(bytes_out=10))
    rig.order(drain=True)
    for number in (1, 2, 3):
        assert rig.ring(ev.DrainDue) == []
        rig.order(round=opened(number))
    assert rig.ring(ev.DrainDue) == [ev.Interrupt()]


def test_a_source_that_is_drained_while_parked_stays_held():
    rig = running().set(safe=True)
    rig.order(park_for=6)
    assert rig.order(drain=True) + rig.ring(ev.DrainDue) == [ev.Interrupt()]
    assert rig.machine.held
    rig.order(park_for=None)
    assert not rig.machine.held

"""Checkpoints and recovery in the job's state machine, fed events in awkward orders."""

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.job.machine import Save
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.protocol.assignments import Fault, Phase
from streamgrid.protocol.checkpoints import CheckpointAck, StateHandle, TaskSnapshot
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import Counters
from tests.unit.coordinator.job.story import CHAIN, Story


@pytest.fixture
def story():
    return Story().start()


def crash(story, worker="r1", task="relay", fault=Fault.CRASH, **fields):
    story.report(worker, task, Phase.FAILED, error="boom", fault=fault, **fields)


def test_a_checkpoint_is_written_once_every_task_has_acknowledged(story):
    story.step(after=1)
    story.acknowledge("a", "read")
    assert story.acknowledge("r1", "relay") == []
    save, *_ = story.acknowledge("b", "write")
    assert save == Save(story.job.checkpoints.latest)
    assert save.checkpoint.snapshots.keys() == CHAIN.keys()
    assert not story.order("a", "read").round.open


def test_a_round_that_only_one_task_has_answered_is_ignored(story):
    story.checkpoint(100)
    story.step(after=1)
    story.acknowledge("a", "read", 200)
    old = story.order("a", "read").epoch
    crash(story)
    order = story.order("a", "read")
    assert (order.restore.counters.bytes_in, story.told["a"].attempt_of("read")) == (100, 1)
    assert order.epoch > old
    assert not order.round.open


def test_two_checkpoints_are_kept(story):
    for volume in range(1, 6):
        story.checkpoint(volume)
    assert story.job.record.checkpoints == [4, 5]


def test_a_costly_round_puts_off_the_next(story):
    story.step(after=1)
    number = story.order("a", "read").round.number
    story.acknowledge("a", "read")
    story.acknowledge("b", "write")
    slow = CheckpointAck(number, TaskSnapshot(Counters()), cost=2.0)
    story.report("r1", "relay", Phase.RUNNING, ack=slow)
    story.step(after=40)
    assert not story.order("a", "read").round.open
    story.step(after=10)
    assert story.order("a", "read").round.open


def test_a_task_that_moves_while_it_is_being_stored_still_delivers_its_snapshot(story):
    story.step(after=1)
    old = story.order("r1", "relay")
    story.acknowledge("a", "read")
    story.acknowledge("b", "write")
    story.move_until(Phase.PREPARED)
    story.report("r2", "relay", Phase.RESTORED, barrier=old.round.number)
    assert story.order("r1", "relay").superseded
    story.acknowledge("r1", "relay", 7)
    assert story.job.checkpoints.snapshots["relay"].counters.bytes_in == 7
    assert story.order("r1", "relay") is None


def test_a_restarted_coordinator_closes_the_round_that_was_open(story):
    story.step(after=1)
    number = story.order("a", "read").round.number
    story.restart_coordinator()
    round = story.order("a", "read").round
    assert round.number > number or not round.open


def test_tasks_that_cannot_be_saved_hold_up_only_their_own_streams():
    story = Story(CHAIN | {"odd": TaskSpec("mine:odd", b"", worker="a", checkpoint=False)}).start()
    story.step(after=1)
    for worker, task in [("a", "read"), ("r1", "relay"), ("b", "write")]:
        story.acknowledge(worker, task)
    assert story.job.checkpoints.snapshots.keys() == CHAIN.keys()
    assert "checkpoint=False" in story.job.checkpoints.problem(story.now)


def test_a_result_is_released_only_once_no_restart_would_undo_it():
    extra = {
        "head": TaskSpec("mine:head", b"", ("read",), worker="a"),
        "later": TaskSpec("mine:later", b"", needs={"value": "head"}, worker="b"),
    }
    story = Story(CHAIN | extra).start()
    story.report("a", "head", Phase.FINISHED, result=b"\x01")
    assert story.order("b", "later") is None
    for worker, task in [("a", "read"), ("r1", "relay"), ("b", "write")]:
        story.acknowledge(worker, task)
    assert story.order("b", "later").arguments == {"value": b"\x01"}
    crash(story)
    assert (story.order("a", "head"), story.order("b", "later").arguments) == (
        None,
        {"value": b"\x01"},
    )


@pytest.fixture
def built_on_a_late_result():
    """Task `later` was given a result while the round that would save it was held up."""
    extra = {
        "head": TaskSpec("mine:head", b"", ("read",), worker="a"),
        "later": TaskSpec("mine:later", b"", needs={"value": "head"}, worker="b"),
    }
    story = Story(CHAIN | extra).start()
    story.report("a", "head", Phase.FINISHED, result=b"\x01")
    story.step(after=11)
    story.report("b", "later", Phase.RUNNING)
    story.step(after=1)
    story.acknowledge("b", "later")
    story.step(after=1)
    story.report("b", "later", Phase.RUNNING, committed=0)
    assert story.job.checkpoints.snapshots.keys() == {"later"}
    return story


def test_nothing_is_committed_that_rests_on_an_unsaved_result(built_on_a_late_result):
    story = built_on_a_late_result
    assert not story.order("b", "later").stable_round
    crash(story)
    assert (story.job.record.outcome, story.told["a"].attempt_of("read")) == (None, 1)


def test_commits_go_ahead_once_that_result_is_saved(built_on_a_late_result):
    story = built_on_a_late_result
    for worker, task in [("a", "read"), ("r1", "relay"), ("b", "write")]:
        story.acknowledge(worker, task)
    story.step(after=1)
    assert story.order("b", "later").stable_round == story.job.checkpoints.latest.rounds["later"]


def test_a_result_that_cannot_be_saved_excuses_only_the_tasks_that_need_it():
    extra = {
        "head": TaskSpec("mine:head", b"", ("read",), worker="a"),
        "later": TaskSpec("mine:later", b"", needs={"value": "head"}, worker="b"),
        "feed": TaskSpec("mine:feed", b"", worker="a", checkpoint=False),
        "peek": TaskSpec("mine:head", b"", ("feed",), worker="a"),
        "other": TaskSpec("mine:later", b"", needs={"value": "peek"}, worker="b"),
    }
    story = Story(CHAIN | extra).start()
    for task in ("head", "peek"):
        story.report("a", task, Phase.FINISHED, result=b"\x01")
    story.step(after=11)
    for task in ("later", "other"):
        story.report("b", task, Phase.RUNNING)
    story.step(after=1)
    for task in ("later", "other"):
        story.acknowledge("b", task)
    story.step(after=1)
    for task in ("later", "other"):
        story.report("b", task, Phase.RUNNING, committed=0)
    assert story.job.checkpoints.snapshots.keys() == {"later", "other"}
    assert not story.order("b", "later").stable_round
    assert story.order("b", "other").stable_round


def test_restarts_back_off_and_run_out():
    story, delays = Story(restarts=4).start(), []
    for _ in range(4):
        crash(story, "b", "write")
        delays.append(story.job.record.streaks[0].restart_at - story.now)
        assert bool(story.told["a"].orders) == (delays[-1] == 0)
        story.step(after=delays[-1])
    crash(story, "b", "write")
    assert delays == [0, 0.25, 0.5, 1]
    assert story.job.record.error == 'after 4 restarts, task "write" on worker "b" failed: boom'


@pytest.mark.parametrize(("volume", "outcome"), [(50, "failed"), (51, None)])
def test_only_getting_past_the_crash_renews_the_allowance(volume, outcome):
    story = Story(restarts=1).start()
    crash(story, counters=Counters(50))
    story.start().checkpoint(volume)
    crash(story)
    assert story.job.record.outcome == outcome


def test_a_transient_error_is_bounded_by_the_deadline_and_not_by_the_limit():
    story = Story(restarts=0, deadline=100).start()
    story.checkpoint(1)
    while not story.job.record.outcome:
        crash(story, "b", "write", Fault.TRANSIENT)
        story.step(after=10)
    assert story.job.record.error.startswith("after trying for 1 min 40 s")
    assert story.job.record.resumable


def test_a_pinned_worker_that_was_only_away_costs_no_restart(story):
    story.lose("b")
    assert 'worker "b" to return' in story.job.waiting_for(story.now)
    story.cluster.workers["b"].lost = None
    story.cluster.connect("b")
    story.step(after=100)
    assert (story.job.record.attempt, story.job.waiting_for(story.now)) == (0, None)


def test_a_task_that_cannot_move_restarts_only_where_its_files_are():
    story = Story(CHAIN | {"relay": replace(CHAIN["relay"], movable=False)}).start()
    story.lose("r1")
    assert 'worker "r1" to return' in story.job.waiting_for(story.now)


def test_a_lost_control_connection_alone_loses_no_task(story):
    story.cluster.disconnect("r1")
    for disconnected, attempt in [((), 0), (("relay",), 1)]:
        story.report("b", "write", Phase.RUNNING, disconnected=disconnected)
        story.step(after=0.5)
        assert story.job.record.attempt == attempt


def test_a_task_leaves_a_worker_whose_streams_stay_broken(story):
    for _ in range(4):
        story.report("r1", "relay", Phase.RUNNING)
        story.report("b", "write", Phase.RUNNING, disconnected=("relay",))
        story.step(after=0.5)
    assert story.job.to_place(story.now) == ["relay"]
    assert story.job.placer.candidates("relay") == ("r2",)


def test_a_task_that_still_flows_is_not_rolled_back_to_move_it(story):
    request = story.job.migrate("relay", "r2")
    story.step(after=3)
    story.report("r1", "relay", Phase.RUNNING, counters=Counters(1))
    crash(story, "r2", fault=Fault.STRANDED)
    assert not request.settled, "it is tried through relays"
    crash(story, "r2", fault=Fault.STRANDED)
    assert (request.error, story.job.record.attempt) == ("boom", 0)


def strand(story):
    request = story.job.migrate("relay", "r2")
    story.step(after=3)
    crash(story, "r2", fault=Fault.STRANDED)
    return request


def test_a_stranded_task_that_has_stalled_restarts_on_its_target(story):
    story.checkpoint(1)
    request = strand(story)
    assert (request.migration.target, story.job.record.attempt) == ("r2", 1)
    assert story.order("r2", "relay").restore.counters.bytes_in == 1


def test_a_rescue_with_no_way_back_costs_only_the_move(story):
    story.checkpoint(1)
    story.report("a", "read", Phase.RUNNING, committed=0)
    story.job.checkpoints.kept.clear()  # as if the file could not be read
    request = strand(story)
    assert (request.error, story.job.record.outcome) == ("boom", None)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_then_to_the_beginning(story):
    story.checkpoint(1)
    story.checkpoint(2)
    crash(story)
    for _ in range(2):
        crash(story, fault=Fault.DAMAGED)
        story.step(after=1)
    assert [each.checkpoint for each in story.job.record.recoveries] == [2, 1, None]


def test_no_checkpoint_from_before_a_commit_is_used(story):
    story.checkpoint(1)
    story.report("a", "read", Phase.FINISHED, result=b"\xc0")
    story.report("r1", "relay", Phase.FINISHED, result=b"\xc0")
    story.report("b", "write", Phase.COMMITTING)
    story.acknowledge("b", "write", 2, Phase.COMMITTING)
    crash(story, "b", "write")
    assert story.order("b", "write").may_commit
    assert story.order("a", "read") is None
    crash(story, "b", "write", Fault.DAMAGED)
    assert 'task "write" may have committed its output' in story.job.record.error


def test_a_task_that_has_yet_to_start_is_not_sent_further_back_than_the_rest(story):
    story.checkpoint(1)
    story.checkpoint(2)
    crash(story)
    story.report("a", "read", Phase.RUNNING)
    del story.job.checkpoints.kept[-1]  # as if the file could not be read
    story.restart_coordinator()
    story.step(after=1)
    assert [each.checkpoint for each in story.job.record.recoveries] == [2, 1]
    assert story.order("a", "read").restore.counters.bytes_in == 1


def test_a_stop_is_refused_for_a_task_that_reaches_no_safe_point(story):
    request = story.job.stop()
    story.step()
    story.report("a", "read", Phase.RUNNING, overdue=11.0)
    assert request.error == 'task "read" reached no safe point within 10 s'
    assert not story.order("a", "read").round.halt


@pytest.mark.parametrize("file", ["../../token", "1-1.state"])
def test_a_snapshot_that_names_anothers_file_is_refused(story, file):
    story.step(after=1)
    number = story.order("r1", "relay").round.number
    story.acknowledge("a", "read")
    story.acknowledge("b", "write")
    answer = CheckpointAck(number, TaskSnapshot(Counters(), StateHandle(1, 0, file=file)))
    story.report("r1", "relay", Phase.RUNNING, barrier=number, ack=answer)
    assert story.job.checkpoints.latest is None
    assert "not its own" in story.job.checkpoints.problem(story.now)


async def test_rounds_that_keep_failing_leave_only_the_keyed_state_that_is_still_needed(tmp_path):
    checkpoints = Story().start().job.checkpoints
    names = ["1-2.log", "2-2.log", "3-2.base", "4-2.log", "5-2.base", "6-2.log", "7-2.base"]
    (folder := tmp_path / "job").mkdir()
    for name in names:
        (folder / f"relay.{name}").touch()
    checkpoints.on_keyed_upload("relay", 6, {"relay.3-2.base", "relay.4-2.log", "relay.5-2.base"})
    files, settled = checkpoints.files_in_use(), checkpoints.settled_rounds()
    await CheckpointStore(tmp_path).prune("job", [], files, [], settled)
    assert sorted(path.name.removeprefix("relay.") for path in folder.iterdir()) == names[2:]

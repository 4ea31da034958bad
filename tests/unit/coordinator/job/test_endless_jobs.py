"""How an endless job ends, as its state machine sees it."""

import os
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.job.endless_jobs import (
    about_kept_files,
    endless_sources,
    is_kept,
    is_undelivered,
)
from streamgrid.coordinator.job.job_record import JobRecord, TaskRecord
from streamgrid.coordinator.job.resume import restore_into
from streamgrid.protocol.assignments import Fault, Phase
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import Counters, JobState, Progress
from streamgrid.spooling.spool import Spool
from streamgrid.tasks import spool_client
from tests.unit.coordinator.job.story import CHAIN, Story

SENT = Counters(bytes_out=100)


def following(tasks=CHAIN, counters=SENT, disposable=False):
    story = Story(tasks, disposable=disposable).start()
    story.checkpoint(100)
    story.report("a", "read", Phase.RUNNING, endless=True, committed=0, counters=counters)
    return story


def cancel(story, **how):
    story.job.cancel(**how)
    story.step()


@pytest.mark.parametrize(
    ("source", "committers", "is_endless"),
    [
        ({}, ["read"], True),
        ({}, ["write"], True),
        ({"resumable": False}, ["write"], True),
        ({}, [], False),
        ({"replayable": True}, ["write"], False),
        ({"resumable": False}, ["read"], False),  # half of a backup from a command is no backup
    ],
)
def test_a_source_that_does_not_say_is_judged_by_who_commits(source, committers, is_endless):
    story = Story(CHAIN | {"read": replace(CHAIN["read"], **source)}).start()
    for name in committers:
        story.report(CHAIN[name].worker, name, Phase.RUNNING, committed=0)
    assert endless_sources(story.job.record) == ["read"] * is_endless
    story.report("a", "read", Phase.RUNNING, counters=Counters(progress=Progress(1, 2)))
    assert not endless_sources(story.job.record)


def test_a_job_that_took_nothing_publishes_nothing():
    story = following(counters=Counters())
    cancel(story)
    assert story.order("a", "read").drain
    story.report("b", "write", Phase.COMMITTING)
    story.report("a", "read", Phase.FINISHED, result=b"\xc0")
    record = story.job.record
    assert (record.outcome, record.tasks["write"].may_commit) == (JobState.CANCELLED, False)


def test_a_finite_copy_in_the_same_job_is_neither_cut_short_nor_published():
    copy = {
        "get": TaskSpec("file.read", b"", worker="a", replayable=True),
        "put": TaskSpec("file.write", b"", ("get",), worker="b", replayable=True),
    }
    story = following(CHAIN | copy)
    cancel(story)
    story.restart_coordinator()
    for name, at in story.job.record.live_tasks().items():
        story.report(at.worker, name, Phase.RUNNING)
    assert [order.task for order in story.told["a"].orders if order.drain] == ["read"]
    story.report("b", "put", Phase.COMMITTING)
    story.report("a", "read", Phase.FINISHED, result=b"\xc0", counters=SENT)
    story.report("r1", "relay", Phase.FINISHED, result=b"\xc0")
    story.report("b", "write", Phase.COMMITTING)
    story.acknowledge("b", "write", phase=Phase.COMMITTING)
    assert [order.task for order in story.told["b"].orders if order.may_commit] == ["write"]
    story.report("b", "write", Phase.FINISHED, result=b"\xc0")
    record = story.job.record
    assert (record.outcome, record.resumable) == (JobState.CANCELLED, False)
    assert record.tasks["put"].state == "cancelled"


@pytest.mark.parametrize("disposable", [False, True])
def test_a_task_error_keeps_what_was_taken(disposable):
    story = following(disposable=disposable)
    story.report("b", "write", Phase.RUNNING, temporary_files=("/draft",))
    story.report("r1", "relay", Phase.FAILED, error="no", fault=Fault.PERMANENT)
    assert is_kept(story.job.record)
    assert (story.told["b"].resumable, story.told["b"].discard) == (True, ())


def test_a_job_that_can_neither_go_back_nor_deliver_keeps_its_files():
    unsaveable = replace(CHAIN["relay"], checkpoint=False, unsaveable_while="its command runs")
    story = Story(CHAIN | {"relay": unsaveable}).start()
    story.report("a", "read", Phase.RUNNING, endless=True, committed=0, counters=SENT)
    story.report("b", "write", Phase.RUNNING, temporary_files=("/draft",))
    story.report("r1", "relay", Phase.FAILED, error="killed")
    record = story.job.record
    assert 'since task "relay" cannot be saved while its command runs' in record.error
    assert (record.resumable, story.told["b"].discard) == (False, ())
    assert "b:/draft" in next(about_kept_files(record))


def test_discarding_does_not_wait_for_a_worker():
    story = following()
    story.lose("b")
    cancel(story)
    assert story.job.draining.holds_up
    assert 'worker "b" to return' in story.job.draining.obstacle
    cancel(story, discard=True)
    assert (story.job.record.outcome, is_kept(story.job.record)) == ("cancelled", False)


def test_records_that_were_all_skipped_have_been_taken():
    assert is_undelivered(following(counters=Counters(rejected=3)).job.record)


def test_a_drain_waits_for_a_broken_link_and_does_not_restart():
    story = following()
    story.job.cancel()
    story.report("b", "write", Phase.RUNNING, connection_errors={"relay": "timed out"})
    story.step(after=60)
    assert story.job.draining.obstacle.endswith('"write" and "relay": timed out')
    story.report("b", "write", Phase.RUNNING)
    assert story.job.record.attempt == 0


def test_a_port_may_have_spooled_what_it_has_yet_to_send():
    story = following(CHAIN | {"read": replace(CHAIN["read"], uses="tcp.listen")}, Counters())
    story.job.stop(at_once=True)
    story.step()
    assert is_kept(story.job.record)


def test_dropping_a_sources_state_does_not_drop_what_it_took():
    story = following()
    story.job.stop(at_once=True)
    story.step()
    old = story.job.record
    new = JobRecord("new", old.spec, 9.0, {name: TaskRecord() for name in old.tasks})
    new, _ = restore_into(old, story.job.checkpoints.latest, new, ["read"])
    assert (endless_sources(new), is_undelivered(new)) == (["read"], True)


def test_a_stop_with_no_way_back_keeps_the_files_and_offers_no_resume():
    story = Story(CHAIN | {"relay": replace(CHAIN["relay"], checkpoint=False)}).start()
    story.report("a", "read", Phase.RUNNING, endless=True, committed=0, counters=SENT)
    story.report("b", "write", Phase.RUNNING, temporary_files=("/draft",))
    story.job.stop(at_once=True)
    story.step()
    assert (story.job.record.resumable, story.job.record.keeps_files) == (False, True)


async def test_a_sink_syncs_its_spool_before_an_endless_source_may_forget(tmp_path, monkeypatch):
    assert not Story().start().order("b", "write").has_only_copy
    order, synced = following().order("b", "write"), []
    Spool(tmp_path, 2**20).append(b"line\n")
    monkeypatch.setattr("os.fsync", lambda file: synced.append(os.fstat(file).st_ino))
    ctx = Mock(has_only_copy=order.has_only_copy, state={"offset": -1, "spool": str(tmp_path)})
    await spool_client._SinkProgress(ctx, Mock(), 2**20).make_durable()
    assert {each.stat().st_ino for each in (tmp_path, *tmp_path.iterdir())} <= set(synced)

import os
import shutil
import time

import pytest

from streamgrid.errors import TaskError, TransientError
from streamgrid.tasks.folder.source import removal, watch
from streamgrid.tasks.folder.source.removal import Ledger
from tests.testbed.conversation import ALONE, Conversation, converse
from tests.testbed.trees import contents, make, snapshot

SETTLE = 0.2


def test_files_are_removed_and_folders_stay(source, copy):
    os.link(make(source, {"in": {"a": b"1"}, "link": "in"}) / "in/a", source / "twin")
    before = snapshot(source)
    foretold = converse(source, copy, ledger=ALONE, dry_run=True)
    assert snapshot(source) == before
    done = converse(source, copy, ledger=ALONE, has_receipts=True)
    assert (done.changes, done.problems) == (foretold.changes, [])
    assert sorted(each.path for each in done.receipts) == [b"in/a", b"twin"]
    assert contents(source) == {"in": {}}
    assert snapshot(copy) == before


def test_a_file_stays_until_every_destination_has_the_same_version(source, copy, tmp_path):
    ledger, second = Ledger(tmp_path / "ledger", "run", 2), tmp_path / "second"
    for _ in range(2):
        converse(make(source, {"a": b"1", "b": b"2"}), copy, ledger=ledger)
    (source / "b").write_bytes(b"22")
    converse(source, second, ledger=ledger)
    assert contents(source) == {"b": b"22"}
    converse(source, copy, ledger=ledger)
    assert contents(source) == {}
    assert contents(copy) == contents(second) == {"a": b"1", "b": b"22"}


def test_what_an_earlier_run_stored_does_not_count(source, copy, tmp_path):
    converse(make(source, {"a": b"1"}), copy, ledger=Ledger(tmp_path / "ledger", "old", 2))
    converse(source, tmp_path / "second", ledger=Ledger(tmp_path / "ledger", "new", 2))
    assert contents(source) == {"a": b"1"}


def test_a_copy_that_only_looks_the_same_is_not_trusted_and_is_not_lost(source, copy):
    make(source, {"same": b"1", "reused": b"new", "grown": b"ab", "kind": {}})
    make(copy, {"same": b"1", "reused": b"old", "grown": b"a", "kind": b"file"})
    foretold, done = (converse(source, copy, ledger=ALONE, dry_run=each) for each in (True, False))
    assert done.changes == foretold.changes
    assert done.tally.sent == 2
    kept = {"reused.~1~": b"old", "kind.~1~": b"file"}
    assert contents(copy) == {"same": b"1", "reused": b"new", "grown": b"ab", "kind": {}} | kept


def test_a_file_that_is_open_for_writing_stays(source, copy):
    with (make(source, {"a": b"1"}) / "a").open("ab"):
        done = converse(source, copy, ledger=ALONE)
    assert done.problems == ['"a" is still open for writing, so it was not removed']
    assert contents(source) == contents(copy) == {"a": b"1"}


def test_a_file_that_changes_after_it_was_sent_stays(source, copy):
    def change(_):
        (source / "a").write_bytes(b"2")

    done = converse(
        make(source, {"a": b"1"}), copy, ledger=ALONE, has_receipts=True, on_receipts=change
    )
    assert done.problems == ['"a" changed after it was sent, so it was not removed']
    assert contents(source) == {"a": b"2"}


def test_a_file_that_takes_the_name_at_the_last_moment_stays(source, copy, monkeypatch):
    move_aside = removal._move_aside

    def replace_first(*arguments):
        (make(source, {"newer": b"other"}) / "newer").rename(source / "a")
        return move_aside(*arguments)

    monkeypatch.setattr(removal, "_move_aside", replace_first)
    converse(make(source, {"a": b"1"}), copy, ledger=ALONE)
    assert contents(source) == {"a": b"other"}


def test_a_file_that_a_crash_left_renamed_gets_its_name_back(source, copy):
    converse(make(source, {"a.streamgrid-removing": b"1"}), copy, ledger=ALONE)
    assert (contents(source), contents(copy)) == ({}, {"a": b"1"})


def test_a_destination_that_is_the_source_by_another_way_removes_nothing(source, monkeypatch):
    monkeypatch.setattr("streamgrid.tasks.folder.destination.opening._refuse_overlap", lambda *_: 0)
    assert "own file" in converse(make(source, {"a": b"1"}), source, ledger=ALONE).problems[0]
    assert contents(source) == {"a": b"1"}


def test_deleting_cannot_go_with_removing(source, copy):
    with pytest.raises(TaskError, match="would undo"):
        converse(make(source, {}), copy, ledger=ALONE, delete=True)


def test_a_file_is_sent_only_once_it_has_settled(source, copy):
    with Conversation(make(source, {"old": b"1"}), copy, settle=SETTLE) as watching:
        watching.until(lambda: (copy / "old").exists())
        make(source, {"new": {"deep": {}}})
        for number in range(8):
            (source / "new/deep/a").write_bytes(b"%d" % number)
            written_at = time.monotonic()
            watching.turn()
        watching.until(lambda: contents(copy) == contents(source))
        assert time.monotonic() >= written_at + SETTLE
        watching.until(lambda: watching.tally.is_idle and snapshot(copy) == snapshot(source))
        quiet_until, travelled = time.monotonic() + 2 * SETTLE, watching.tally.transferred
        watching.until(lambda: time.monotonic() > quiet_until)
        assert watching.tally.transferred < travelled + 500
        assert not watching.problems


def test_a_renamed_file_is_never_missing_and_an_emptied_source_deletes_nothing(source, copy):
    make(source, {"in": {"a": b"1"}, "gone": {"b": b""}})
    with Conversation(source, copy, settle=SETTLE, delete=True) as watching:
        watching.until(lambda: contents(copy) == contents(source))
        (source / "in/a").rename(source / "in/b")
        shutil.rmtree(source / "gone")
        while contents(copy) != contents(source):
            assert b"1" in contents(copy / "in").values()
            watching.turn()
        shutil.rmtree(source / "in")
        watching.until(lambda: watching.problems)
        assert contents(copy) == {"in": {"b": b"1"}}


def test_a_watched_file_is_removed_once_its_writer_closes_it(source, copy):
    with Conversation(make(source, {}), copy, settle=SETTLE, ledger=ALONE) as watching:
        with (source / "a").open("wb", buffering=0) as file:
            for version in b"first", b"later":
                os.pwrite(file.fileno(), version, 0)
                watching.until(lambda: contents(copy) == contents(source))
        watching.until(lambda: not contents(source))
        (source / "a").write_bytes(b"another")
        watching.until(lambda: not contents(source))
        assert contents(copy) == {"a": b"another", "a.~1~": b"later"}
        assert not watching.problems


def test_a_watch_outlasts_its_source_and_repairs_its_destination(source, copy, monkeypatch):
    monkeypatch.setattr(watch, "_COMPARE_EVERY", 3 * SETTLE)
    with Conversation(make(source, {"a": b"1"}), copy, settle=SETTLE) as watching:
        watching.until(lambda: (copy / "a").exists())
        (copy / "a").unlink()
        watching.until(lambda: (copy / "a").exists())
        shutil.rmtree(source)
        watching.until(lambda: watching.problems)
        make(source, {"b": b"2"})
        watching.until(lambda: contents(copy) == {"a": b"1", "b": b"2"} and watching.tally.is_idle)
        shutil.rmtree(copy)
        with pytest.raises(TransientError, match="no longer the folder"):
            watching.until(lambda: False)

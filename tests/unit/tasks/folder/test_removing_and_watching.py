import os
import shutil
import time
from random import Random

import pytest

from streamgrid.errors import TaskError, TransientError
from streamgrid.tasks.folder.source import removal, walk, watch
from streamgrid.tasks.folder.source.removal import Ledger
from tests.testbed.conversation import ALONE, Conversation, converse
from tests.testbed.trees import contents, make, snapshot

SETTLE = 0.2
NOISE = Random(0).randbytes(2**21)


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger", "run", 2)


@pytest.fixture
def second(tmp_path):
    return tmp_path / "second"


def has_part(folder):
    return any(folder.glob(".streamgrid-*.part"))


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


def test_a_file_stays_until_every_destination_has_the_same_version(source, copy, second, ledger):
    for _ in range(2):
        converse(make(source, {"a": b"1", "b": b"2"}), copy, ledger=ledger)
    (source / "b").write_bytes(b"22")
    problems = converse(source, second, ledger=ledger).problems
    assert problems == ['"b" changed after it was sent, so it was not removed']
    assert contents(source) == {"b": b"22"}
    converse(source, copy, ledger=ledger)
    assert contents(source) == {}
    assert contents(copy) == contents(second) == {"a": b"1", "b": b"22"}


def test_hard_links_are_removed_once_both_destinations_have_them(source, copy, second, ledger):
    os.link(make(source, {"a": b"1"}) / "a", source / "twin")
    assert not any(converse(source, each, ledger=ledger).problems for each in (copy, second))
    assert contents(source) == {}


def test_a_dry_run_leaves_the_ledger_of_a_real_one_alone(source, copy, second, ledger):
    converse(make(source, {"a": b"1"}), copy, ledger=ledger)
    converse(source, second, ledger=ledger._replace(run="dry"), dry_run=True)
    converse(source, second, ledger=ledger)
    assert contents(source) == {}


@pytest.mark.parametrize("has_removed", [False, True])
def test_a_crash_while_removing_loses_and_leaves_nothing(
    source, copy, second, ledger, monkeypatch, has_removed
):
    def crash(folder, name, _):
        if has_removed:
            os.unlink(name, dir_fd=folder)
        raise KeyboardInterrupt

    monkeypatch.setattr("streamgrid.tasks.folder.source.answers.identity_of", lambda *_: "reused")
    converse(make(source, {"a": b"old"}), copy, ledger=ledger)
    with monkeypatch.context() as patch:
        patch.setattr(removal, "_move_aside", crash)
        with pytest.raises(KeyboardInterrupt):
            converse(source, second, ledger=ledger)
    if has_removed:
        converse(make(source, {"a": b"new"}), copy, ledger=ledger)
    converse(source, second, ledger=ledger)
    expected = {"a": b"new", "a.~1~": b"old"} if has_removed else {"a": b"old"}
    assert [*map(contents, (source, copy, second))] == [{}, expected, expected]


def test_two_senders_that_finish_together_do_not_both_remove(
    source, copy, second, ledger, monkeypatch
):
    claim = removal.Remover._claim

    def let_the_other_go_first(*arguments):
        monkeypatch.undo()
        converse(source, copy, ledger=ledger)
        make(source, {"a": b"new"})
        return claim(*arguments)

    converse(make(source, {"a": b"old"}), copy, ledger=ledger)
    monkeypatch.setattr(removal.Remover, "_claim", let_the_other_go_first)
    assert not any(converse(source, each, ledger=ledger).problems for each in (second, copy))
    assert contents(copy) == {"a": b"new", "a.~1~": b"old"}


def test_a_file_that_was_deleted_by_hand_is_not_replaced_by_its_namesake(source, copy, ledger):
    converse(make(source, {"a": b"old"}), copy, ledger=ledger)
    (make(source, {"next": b"new"}) / "next").rename(source / "a")
    converse(source, copy, ledger=ledger)
    assert contents(copy) == {"a": b"new", "a.~1~": b"old"}


def test_a_later_version_does_not_replace_the_file_of_another_source(source, copy, second, ledger):
    converse(make(source, {"a": b"ours"}), copy, ledger=ledger)
    converse(make(second, {"a": b"theirs"}), copy, ledger=ALONE)
    (source / "a").write_bytes(b"edit")
    converse(source, copy, ledger=ledger)
    assert contents(copy) == {"a": b"edit", "a.~1~": b"ours", "a.~2~": b"theirs"}


def test_a_file_that_had_only_grown_when_it_was_compared_is_not_trusted_later(source, copy):
    make(copy, {"a": NOISE[:100_000]})
    with Conversation(make(source, {"a": NOISE}), copy, ledger=ALONE) as conversation:
        conversation.until(lambda: has_part(copy))
        (source / "a").write_bytes(b"other")
        conversation.finish()
    assert contents(copy) == {"a": b"other", "a.~1~": NOISE[:100_000]}


def test_a_name_that_a_busy_folder_gives_twice_is_sent_once(source, copy, monkeypatch):
    monkeypatch.setattr(walk, "names_in", lambda _: [b"a", b"a"])
    done = converse(make(source, {"a": b"1"}), copy)
    assert (done.tally.wanted, done.problems) == (1, [])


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


def test_a_folder_or_a_link_with_such_a_name_is_sent_as_it_is(source, copy):
    tree = {"a.streamgrid-removing": {}, "b.streamgrid-removing": "nowhere"}
    assert not converse(make(source, tree), copy, ledger=ALONE).problems
    assert contents(copy) == tree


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


def test_a_watch_is_not_up_to_date_before_its_first_pass(source, copy):
    with Conversation(make(source, {"a": b"1"}), copy, settle=SETTLE) as watching:
        watching.until(lambda: watching.tally.is_idle)
        assert contents(copy) == {"a": b"1"}


def test_a_watched_folder_that_becomes_a_file_does_not_expose_its_neighbours(source, copy):
    make(source, {"watched": {}, "neighbour": b"1"})
    with Conversation(source / "watched", copy, settle=SETTLE, ledger=ALONE) as watching:
        watching.until(lambda: watching.tally.is_idle)
        (source / "watched").rmdir()
        (source / "watched").touch()
        watching.until(lambda: watching.problems or contents(copy))
    assert (contents(source), contents(copy)) == ({"watched": b"", "neighbour": b"1"}, {})


def test_a_watched_file_that_becomes_a_folder_is_reported(source, copy):
    with Conversation(make(source, {"a": b"1"}) / "a", copy, settle=SETTLE) as watching:
        watching.until(lambda: watching.tally.is_idle)
        (source / "a").unlink()
        (source / "a").mkdir()
        watching.until(lambda: watching.problems, seconds=5)
        assert "is a directory" in watching.problems[0]


@pytest.mark.parametrize("is_down", [False, True])
def test_a_watch_clears_what_it_has_of_a_file_that_was_renamed(source, copy, is_down):
    def has_caught_up():
        return (copy / "new").exists() and not has_part(copy)

    with Conversation(make(source, {"old": NOISE}), copy, settle=SETTLE) as watching:
        watching.until(lambda: has_part(copy))
        (source / "old").rename(source / "new")
        watching.until(lambda: is_down or has_caught_up(), seconds=5)
    with Conversation(source, copy, settle=SETTLE) as watching:
        watching.until(has_caught_up, seconds=5)
    assert contents(copy) == {"new": NOISE}

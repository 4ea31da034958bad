"""`dedupe`, by key alone, by the records' own time, and by arrival."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgrid.errors import OptionError
from streamgrid.records.keyed.tables import Table, TimedTable
from streamgrid.records.timestamps import SECOND
from streamgrid.tasks.records import dedupe
from streamgrid.testing import run_task

TIMED = {"by": "k", "within": "10s", "time_field": "t"}


def kept(pairs, step=1, **options):
    records = [{"k": key, "t": at} for key, at in pairs]
    batches = [records[at : at + step] for at in range(0, len(records), step)]
    outcome = run_task("dedupe", batches, options=TIMED | options, key="k")
    return [(each["k"], each["t"]) for each in outcome.records], outcome.warnings


def test_the_first_record_of_each_key_is_kept():
    records = [{"a": 1, "b": b, "n": n} for n, b in enumerate([1, 2, 1, None, None])]
    outcome = run_task("dedupe", [records[:1], records[1:]], options={"by": ["a", "b"]})
    assert [each["n"] for each in outcome.records] == [0, 1, 3]


def test_records_without_a_key_are_bad_and_not_repeats():
    outcome = run_task("dedupe", [[{}, {"k": [1]}, {}]], options={"by": "k", "on_error": "skip"})
    assert (outcome.records, len(outcome.rejects)) == ([], 3)


def test_within_counts_both_ways_from_a_record_that_was_kept():
    pairs = [("a", 20), ("a", 29), ("a", 19), ("b", 25), ("a", 30), ("a", 21), ("a", 39)]
    assert kept(pairs) == ([("a", 20), ("b", 25), ("a", 30)], [])


def test_a_record_too_late_to_check_is_passed_on_with_a_warning():
    pairs = [("a", 0), ("b", 100), ("a", 0)]
    passed, [warning] = kept(pairs, step=3)
    assert passed == pairs
    assert "lateness: 100s" in warning
    assert kept(pairs, lateness="100s") == (pairs[:2], [])


@settings(max_examples=15, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 60)), min_size=1, max_size=12))
def test_batching_changes_nothing(pairs):
    assert kept(pairs)[0] == kept(pairs, step=12)[0]


def test_by_arrival(monkeypatch):
    monkeypatch.setattr(dedupe, "time", SimpleNamespace(time=lambda: now))
    ctx = SimpleNamespace(state={}, table=lambda name, kind: kind())
    memory, clock, verdicts = dedupe._Memory(ctx, 10), dedupe._Arrival(ctx), []
    for now in (100, 109, 50, 110):  # noqa: B007
        times = clock.read([{}], {})
        verdicts.append(memory.admit("a", *times, *clock.advance(times)))
    assert verdicts == [True, False, False, True]


def test_memory_is_bounded():
    tables = {dedupe.SEEN: Table(), dedupe.EXPIRY: TimedTable()}
    memory = dedupe._Memory(SimpleNamespace(table=lambda name, kind: tables[name]), 10)
    for second in range(1000):
        assert memory.admit(second, second * SECOND, second * SECOND)
        memory.forget(second * SECOND)
    assert [len(table.rows) for table in tables.values()] == [10, 10]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"time_field": "t"}, "set within"), ({"lateness": 1}, "set time_field"), ({"by": []}, "one")],
)
def test_mistaken_options(options, message):
    with pytest.raises(OptionError, match=message):
        run_task("dedupe", [[]], options={"by": "k"} | options)

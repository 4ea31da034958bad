"""`aggregate`: groups, windows, watermarks and timestamps."""

import math
from collections import Counter
from decimal import Decimal
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgrid import TaskError
from streamgrid.records.batch import Values
from streamgrid.records.timestamps import SECOND, Timestamps
from streamgrid.records.watermarks import Tick, Watermark
from streamgrid.tasks import combining
from streamgrid.testing import run_task

ALL = {
    "rows": "count()",
    "n": "count(x)",
    "sum": "sum(x)",
    "min": "min(x)",
    "max": "max(x)",
    "mean": "mean(x)",
}
EVENTS = st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 60)), max_size=12)
NOON = 1772366400 * SECOND


def aggregate(inputs, **options):
    return run_task("aggregate", inputs, options={"values": {"n": "count()"}, **options})


def in_batches(events, size):
    records = [{"k": key, "t": time} for key, time in events]
    return [records[at : at + size] for at in range(0, len(records), size)]


def windows_of(inputs, **window):
    outcome = aggregate(inputs, by="k", window={"time_field": "t", **window})
    seconds = lambda text: Timestamps()(text) // SECOND  # noqa: E731
    rows = [
        (r["k"], seconds(r["window_start"]), seconds(r["window_end"]), r["n"])
        for r in outcome.records
    ]
    return sorted(rows), outcome.late


def test_missing_values_are_passed_over_as_in_sql():
    batches = [[{"k": 1, "x": 1}, {"k": 1.0}], [{"x": math.nan}, {"k": 1, "x": 4}]]
    assert aggregate(batches, by="k", values=ALL).records == [
        {"k": 1, "rows": 3, "n": 2, "sum": 5, "min": 1, "max": 4, "mean": 2.5},
        {"k": None, "rows": 1, "n": 0, "sum": None, "min": None, "max": None, "mean": None},
    ]


def test_an_empty_input_has_a_count_but_no_groups():
    assert aggregate([]).records == [{"n": 0}]
    assert aggregate([], by="k").records == []


def test_a_bad_record_counts_towards_nothing():
    batch = [{"k": "a", "x": 1}, {"k": "a", "x": "two"}, {"k": [], "x": 3}]
    outcome = aggregate([batch], by="k", values={"n": "count()", "x": "sum(x)"}, on_error="skip")
    assert (outcome.records, len(outcome.rejects)) == ([{"k": "a", "n": 1, "x": 1}], 2)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("bad", ["n/a", Decimal("1e1000000")])
def test_a_bad_record_does_not_spoil_those_after_it(bad, size):
    records = [{"v": bad}, {"v": 1}, {"v": 2}]
    batches = [records[at : at + size] for at in range(0, 3, size)]
    outcome = aggregate(batches, values={"low": "min(v)", "all": "sum(v)"}, on_error="skip")
    assert (outcome.records, len(outcome.rejects)) == ([{"low": 1, "all": 3}], 1)


def test_a_mean_may_be_too_large_for_a_float():
    outcome = aggregate([[{"v": 10**400}, {"v": 0}]], values={"m": "mean(v)"})
    assert outcome.records == [{"m": 5 * 10**399}]


def test_many_groups_are_sent_in_parts_that_survive_a_move():
    records = [{"k": n, "t": 0} for n in range(2500)]
    for window in (None, {"size": 1, "time_field": "t"}, {"gap": 1, "time_field": "t"}):
        assert [r["k"] for r in aggregate([records], by="k", window=window).records] == list(
            range(2500)
        )


@settings(max_examples=40)
@given(EVENTS, st.sampled_from([(10, 10), (10, 5), (10, 3)]), st.integers(0, 30), st.integers(1, 5))
def test_sliding_windows_equal_a_record_by_record_model(events, shape, lateness, batch):
    (size, slide), counts, late, latest = shape, Counter(), 0, -math.inf
    for key, time in events:
        starts = [start for start in range(time - size + 1, time + 1) if start % slide == 0]
        still_open = [start for start in starts if start + size > latest - lateness]
        counts.update((key, start, start + size) for start in still_open)
        late, latest = late + (still_open != starts), max(latest, time)
    expected = sorted((*window, n) for window, n in counts.items())
    assert windows_of(in_batches(events, batch), size=size, slide=slide, lateness=lateness) == (
        expected,
        late,
    )


@settings(max_examples=40)
@given(EVENTS, st.integers(1, 15), st.integers(1, 5))
def test_sessions_in_any_order_equal_those_of_the_sorted_input(events, gap, batch):
    sessions = []
    for key, time in sorted(events):
        if sessions and sessions[-1][0] == key and time < sessions[-1][2]:
            _, start, _, n = sessions.pop()
            sessions.append((key, start, time + gap, n + 1))
        else:
            sessions.append((key, time, time + gap, 1))
    assert windows_of(in_batches(events, batch), gap=gap, lateness=60) == (sessions, 0)


@settings(max_examples=40)
@given(EVENTS, st.integers(0, 20))
def test_how_records_are_batched_changes_no_session(events, lateness):
    one_by_one, together = (
        windows_of(in_batches(events, n), gap=7, lateness=lateness) for n in (1, 99)
    )
    assert one_by_one == together
    assert sum(row[-1] for row in together[0]) + together[1] == len(events)


def test_an_input_that_is_behind_is_not_late():
    inputs = {
        "ahead": in_batches([("a", 500), ("a", 900)], 1),
        "behind": in_batches([("b", t) for t in range(5)], 1),
    }
    assert windows_of(inputs, size=10) == (
        [("a", 500, 510, 1), ("a", 900, 910, 1), ("b", 0, 10, 5)],
        0,
    )


def test_arrival_time_needs_no_field():
    outcome = run_task(
        "aggregate",
        [[{}], [{}]],
        options={"values": {"n": "count()"}, "window": {"gap": "1h"}},
        compare=False,
    )
    assert [row["n"] for row in outcome.records] == [2]


def test_only_its_own_ticks_make_a_trail_idle():
    watermark = Watermark("job", 2, 0, 1.0, {})

    def tick(trail, times, sent_at=math.inf):
        for _ in range(times):
            watermark.hear(Tick(trail, 0.1, sent_at), 0, lambda: 90 * SECOND)
        return watermark.time / SECOND

    watermark.advance(0, [70 * SECOND])
    watermark.advance(1, [20 * SECOND])
    assert tick(1, 5) == 20
    assert tick(1, 10) == 70  # it keeps up with the active one
    assert tick(0, 15, sent_at=81) == 70
    assert tick(1, 2) == 80  # but none passes its source's clock
    assert tick(0, 1) == 90


def test_ticks_that_were_held_up_do_not_catch_up_with_the_others():
    watermark = Watermark("job", 2, 0, 1.0, {})
    watermark.advance(0, [70 * SECOND])
    watermark.advance(1, [20 * SECOND])
    for _ in range(50):
        watermark.hear(Tick(1, 0.1, sent_at=995), 1000, lambda: 0)
    assert watermark.time == 20 * SECOND
    watermark.hear(Tick(1, 0.1, sent_at=1000), 1000, lambda: 0)
    assert watermark.time == 70 * SECOND


def test_a_trail_that_ended_says_nothing_of_one_in_a_resumed_job():
    before = Watermark("old", 2, 0, None, saved := {})
    before.hear(Tick(0, math.inf), 0, lambda: 0)
    before.advance(1, [5])
    after = Watermark("new", 2, 0, None, saved)
    after.hear(Tick(1, math.inf), 0, lambda: 0)
    assert after.time == 5


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ("2026-03-01T12:00:00Z", ()),
        ("2026-03-01T23:00:00.000+1100", ()),
        ("2026-03-01 12:00:00,000", ()),
        ("2026/3/1 12:00:00", ()),
        ("01/Mar/2026:13:00:00 +0100", ()),
        ("Sun, 01 Mar 2026 12:00:00 GMT", ()),
        ("2026-03-01 13:00:00 CET", (None, "Europe/Paris")),
        ("01.03.2026 07:00", ("%d.%m.%Y %H:%M", "America/New_York")),
        ("2026-03-01t12:00:00z", ()),
        ("2026-03-01 9:00:00-03:00", ()),
        ("2026-03-01 1:00 PM", (None, "Europe/Paris")),
        ("Sun Mar  1 12:00:00 UTC 2026", ()),
        ("Sun, 01 Mar 2026 13:00:00 +0100 (CET)", ()),
        ("01.03.2026 12:00 UTC", ("%d.%m.%Y %H:%M %Z", "Asia/Tokyo")),
        ("1772366400", ()),
        *((1772366400 * 1000**power, ()) for power in range(4)),
        (1772366400.0, ()),
    ],
)
def test_spellings_of_noon(value, options):
    assert Timestamps(*options)(value) == NOON


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("01/03/2026", "time_format"),
        (20260301, "time_format"),
        (202603011200, "time_format"),
        ("20260301120000000", "time_format"),
        ("2026-03-01+02:00", "time_format"),
        ("2026-03-01 12:00 IST", "timezone"),
        (None, "missing"),
        (True, "not a time"),
        (math.nan, "not a time"),
    ],
)
def test_a_time_in_doubt_is_a_bad_record(value, message):
    with pytest.raises(TaskError, match=message):
        windows_of([[{"t": value}]], size=1)


VALUES = st.sampled_from([None, 1, 2**70, -3, True, 0.1, math.nan, "x"])
RECORDS = st.fixed_dictionaries(
    {"k": st.sampled_from(["a", None, 1, 1.0, math.nan, []]), "x": VALUES}
)
WHOLE_RECORDS = st.fixed_dictionaries({"k": st.sampled_from("ab"), "x": st.none() | st.integers()})


@pytest.mark.parametrize("most", [0, 100])
@settings(max_examples=40)
@given(st.lists(st.lists(WHOLE_RECORDS, max_size=4) | st.lists(RECORDS, max_size=3), max_size=4))
def test_summing_ahead_changes_nothing(most, batches):
    tallies = {name: text for name, text in ALL.items() if name not in ("min", "max")}
    options = {"by": "k", "values": tallies}
    with patch.object(combining, "MAX_GROUPS", most):
        ahead = run_task(combining.combine, batches, options=options).records
    ahead = [
        Values([row], combining.PARTIAL) if combining.PARTIAL in row else [row] for row in ahead
    ]
    fast, plain = (aggregate(each, **options, on_error="skip") for each in (ahead, batches))
    assert repr(fast.rejects) == repr(plain.rejects)
    assert {row["k"]: row for row in fast.records} == {row["k"]: row for row in plain.records}

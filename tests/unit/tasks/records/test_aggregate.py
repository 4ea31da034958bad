"""`aggregate`: groups, windows, watermarks and timestamps."""

import math
import re
import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgrid import TaskError
from streamgrid.errors import StreamgridError
from streamgrid.records.batch import PartialAggregates, Values
from streamgrid.records.timestamps import SECOND, Timestamps
from streamgrid.runner.context.task_context import RunningContext
from streamgrid.tasks.records import aggregate as aggregation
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
@pytest.mark.slow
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
    assert windows_of(inputs, size=10, lateness=0) == (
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


_TUMBLING_OR_SLIDING = """
    with recursive starts(at) as (
        select -60 / :slide * :slide union all select at + :slide from starts where at < 60
    )
    select k, at, at + :size, count(), count(x), sum(x), min(x), max(x), avg(x)
    from events join starts on at <= t and t < at + :size group by k, at
"""
_SESSIONS = """
    with marked as (
        select *, coalesce(t - lag(t) over (partition by k order by t) >= :gap, 0) as begins
        from events
    ), numbered as (select *, sum(begins) over (partition by k order by t) as session from marked)
    select k, min(t), max(t) + :gap, count(), count(x), sum(x), min(x), max(x), avg(x)
    from numbered group by k, session
"""


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.integers(-30, 60), st.none() | st.integers(-9, 9)),
        max_size=15,
    ).flatmap(st.permutations),
    st.sampled_from([{"size": 10}, {"size": 10, "slide": 5}, {"size": 10, "slide": 3}, {"gap": 7}]),
    st.integers(1, 6),
)
@pytest.mark.slow
def test_windows_over_any_order_of_a_finite_input_equal_sqlite(events, window, batch):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table events (k, t, x)")
        database.executemany("insert into events values (?, ?, ?)", events)
        query = _SESSIONS if "gap" in window else _TUMBLING_OR_SLIDING
        expected = database.execute(query, {"slide": window.get("size")} | window).fetchall()
    records = [dict(zip("ktx", event, strict=True)) for event in events]
    batches = [records[at : at + batch] for at in range(0, len(records), batch)]
    outcome = aggregate(batches, by="k", values=ALL, window={"time_field": "t", **window})
    rows = [
        (key, Timestamps()(start) // SECOND, Timestamps()(end) // SECOND, *values)
        for start, end, key, *values in map(dict.values, outcome.records)
    ]
    assert (sorted(rows), outcome.late, outcome.rejects) == (sorted(expected), 0, [])


@settings(max_examples=30)
@given(EVENTS, st.sampled_from([{"size": 10}, {"gap": 7}]), st.integers(0, 20))
def test_late_records_are_kept_with_the_lateness_that_holds_them(events, window, lateness):
    batches, window = in_batches(events, 4), {"time_field": "t", **window}
    outcome = aggregate(batches, by="k", window=window | {"lateness": lateness})
    kept = Counter((each["record"]["k"], each["record"]["t"]) for each in outcome.rejects)
    assert kept <= Counter(events)
    assert kept.total() == outcome.late == len(events) - sum(row["n"] for row in outcome.records)
    advice = [int(re.search(r"lateness: (\d+)s", each["reason"])[1]) for each in outcome.rejects]
    enough = max(advice, default=lateness)
    assert aggregate(batches, by="k", window=window | {"lateness": enough}).late == 0


def test_the_right_record_is_kept_as_late_beside_a_bad_one():
    batch = [{"t": "never"}, {"t": 500}, {"t": 1}]
    window = {"size": 10, "time_field": "t", "lateness": 0}
    outcome = aggregate([batch], window=window, on_error="skip")
    assert [each["record"] for each in outcome.rejects] == [{"t": "never"}, {"t": 1}]
    assert "lateness: 9min" in outcome.rejects[1]["reason"]
    with pytest.raises(TaskError, match="cannot be read"):
        aggregate([batch], window=window)


@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("place", [0, 2])
def test_a_time_far_ahead_of_the_clock_is_counted_and_makes_nothing_late(place, batch):
    events, far = [("a", t) for t in (1, 2, 3, 14)], 7 * 10**9
    events.insert(place, ("a", far))
    assert windows_of(in_batches(events, batch), size=10, lateness=0) == (
        [("a", 0, 10, 3), ("a", 10, 20, 1), ("a", far, far + 10, 1)],
        0,
    )


@pytest.mark.parametrize(
    ("times", "warnings"),
    [
        (["2025-10-26 02:00:00", "2025-10-26 02:59:59"], 1),
        (["2024-10-27 02:30:00", "26 Oct 2025 02:30:00"], 2),
        (["2025-10-26 01:59:59", "2025-10-26 03:00:00", "2025-03-30 02:30:00"], 0),
        (["2025-10-26 02:30:00+02:00", "2025-10-26 02:30:00 CET"], 0),
    ],
)
def test_a_time_that_came_twice_is_warned_of(times, warnings):
    window = {"time_field": "t", "size": "1h", "timezone": "Europe/Paris"}
    with patch.object(RunningContext, "warn") as warn:
        outcome = aggregate([[{"t": each}] for each in times], window=window)
    assert len({call.args for call in warn.mock_calls if "came twice" in call.args[0]}) == warnings
    assert sum(row["n"] for row in outcome.records) == len(times)


@pytest.mark.parametrize("by", ["status // 100", "a + b", "a, b", "path.lower()", "a or b"])
def test_an_expression_cannot_name_the_groups(by):
    with pytest.raises(StreamgridError, match="is an expression"):
        aggregate([[{"status": 200, "a": 1, "b": 2, "path": "/"}]], by=by)


@pytest.mark.parametrize("by", ["user-id", "bytes/s", "Price (USD)", "price in usd", "a + b", "%"])
def test_a_name_may_look_like_an_expression(by):
    outcome = aggregate([[{"user": 1}], [{by: 1, "a": 1, "b": 2}]], by=by)
    assert outcome.records == [{by: None, "n": 1}, {by: 1, "n": 1}]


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
@pytest.mark.slow
def test_summing_ahead_changes_nothing(most, batches):
    tallies = {name: text for name, text in ALL.items() if name not in ("min", "max")}
    options = {"by": "k", "values": tallies}
    with patch.object(aggregation, "MAX_GROUPS", most):
        ahead = run_task(aggregation.combine, batches, options=options).records
    ahead = [PartialAggregates([row]) if isinstance(row, list) else [row] for row in ahead]
    fast, plain = (aggregate(each, **options, on_error="skip") for each in (ahead, batches))
    assert repr(fast.rejects) == repr(plain.rejects)
    assert {row["k"]: row for row in fast.records} == {row["k"]: row for row in plain.records}


def test_no_name_of_a_source_or_a_field_makes_records_pass_for_partial_aggregates():
    batch = Values([{"k": "a", "\0partial": [7, []]}], "\0partial")
    assert aggregate([batch], by="k").records == [{"k": "a", "n": 1}]

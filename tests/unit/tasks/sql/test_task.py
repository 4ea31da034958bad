"""`sql`: its answers, types, windows and limits."""

import asyncio
import json
import math
import random
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import duckdb
import pytest

from streamgrid.errors import BadRecordError, OptionError
from streamgrid.records.batch import JsonLines, Values
from streamgrid.tasks.sql import database, engine, results
from streamgrid.tasks.sql.query import parse
from streamgrid.testing import run_task, run_task_async
from streamgrid.testing.case import Case
from tests.compatibility.saves import run

MINUTES = {"size": "1min", "time_field": "time", "lateness": 0}


@pytest.fixture(autouse=True)
def one_database(monkeypatch):
    """Each safe point costs two resumes, and a new database would be most of their time."""
    with database.sandbox(2**28) as shared:
        monkeypatch.setattr(engine, "sandbox", lambda *_: shared.cursor())
        yield monkeypatch


def ask(query, *batches, **options):
    inputs = batches[0] if batches and isinstance(batches[0], dict) else {"t": batches}
    return run_task("sql", inputs, options={"query": query, **options})


def at(second):
    return f"2026-03-01T12:{second // 60:02}:{second % 60:02}Z"


async def test_held_fractions_are_not_rounded_by_a_new_type():
    def case(**options):
        return Case("sql", {"t": [[{"x": 1.5}], [{"x": 2}]]}, {"query": "FROM t", **options})

    saved, _ = await run(case(), parks_at=lambda save: save.taken)
    with pytest.raises(BadRecordError, match='values of "x" that are no int'):
        await run(case(types={"x": "int"}), saved)


def test_percentiles_for_each_minute_equal_duckdbs(write):
    dice = random.Random(0)
    rows = [
        {"time": at(n // 2), "status": dice.choice([200, 503]), "took": dice.random(), "ip": n % 7}
        for n in range(300)
    ]
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    values = "count(*) FILTER (status >= 500) e, quantile_cont(took, .95) p, count(DISTINCT ip) d"
    batches = JsonLines(lines[:130]), JsonLines(lines[130:])
    outcome = ask(f"SELECT {values} FROM t", *batches, window=MINUTES)
    expected = duckdb.connect().execute(
        f"SELECT strftime(time::TIMESTAMP, '%Y-%m-%dT%H:%M:00Z'), {values} FROM read_json(?)"
        " GROUP BY 1 ORDER BY 1",
        [str(write("rows.jsonl", b"".join(lines)))],
    )
    got = [(r["window_start"], r["e"], r["p"], r["d"]) for r in outcome.records]
    assert (got, outcome.warnings) == (expected.fetchall(), [])


def test_values_come_back_as_they_went_in():
    record = {
        "huge": -(10**38 - 1),
        "long": 2**63 - 1,
        "money": Decimal("12345678901234567890.0123"),
        "float": math.inf,
        "text": "'); DROP TABLE t; --\0\\x00 é",
        "bytes": b"\0\\\xff",
        "moment": datetime(2026, 3, 1, 12, 0, 0, 1, UTC),
        "local": datetime(1, 1, 1),
        "date": date(2026, 3, 1),
        "clock": time(1, 2, 3, 4),
        "duration": timedelta(days=-400, microseconds=1),
        "id": UUID(int=5),
        "nested": {"a": [{"b": 1}, None], 'it\'s "odd"': True, "none": {}},
        "cases": {"k": 1, "K": 2},
        "ragged": [1, "a", {"b": None}],
        "null": None,
        'o"dd, name': 1,
    }
    [same, empty] = ask("FROM t", [record], [{}]).records
    assert (same, empty) == (record, dict.fromkeys(record))
    assert [*map(type, same.values())] == [*map(type, record.values())]


def test_types_widen_and_never_narrow():
    rows = [{"time": 0, "x": None}, {"time": 60, "x": 1}, {"time": 120, "x": 0.5}]
    rows += [{"time": 180, "x": 1}, {"time": 240}]
    outcome = ask("SELECT typeof(x) x FROM t", *([row] for row in rows), window=MINUTES)
    assert [row["x"] for row in outcome.records] == ["BIGINT"] + ["DOUBLE"] * 4


def test_a_value_of_another_kind_is_a_bad_record_only_if_the_query_uses_it():
    rows = [{"x": 1, "y": 1}, {"x": "-", "y": 2}, {"x": 2, "y": "-"}, {"x": 10**40}]
    outcome = ask("SELECT sum(x) x FROM t", Values(rows[:2]), rows[2:4], on_error="skip")
    assert outcome.records == [{"x": 3}]
    assert ["types: {x: text}" in each["reason"] for each in outcome.rejects] == [True, True]
    outcome = ask("SELECT x FROM t", rows[:4], types={"x": "text"})
    assert [row["x"] for row in outcome.records] == ["1", "-", "2", str(10**40)]


def test_declared_types_convert_or_reject():
    rows = [{"n": "7", "at": 5}, {"n": 1.5}, {"at": "soon"}, {"s": "\ud800"}]
    outcome = ask("FROM t", rows, types={"n": "int", "at": "timestamp"}, on_error="skip")
    assert outcome.records == [{"n": 7, "at": datetime.fromtimestamp(5, UTC)}]
    assert len(outcome.rejects) == 3


@pytest.mark.parametrize(
    ("query", "row"),
    [
        ("SELECT hour(time) a FROM t", {"a": 12}),
        ("SELECT left(time, 4) a FROM t", {"a": "2026"}),
        ("SELECT year(late) a, u.late b, t.later c FROM t", {"a": None, "b": None, "c": None}),
        ("SELECT late AS late, U.ID + 1 n FROM t ORDER BY n", {"late": None, "n": 2}),
        ("WITH w AS (FROM t) SELECT count(late) n FROM w", {"n": 0}),
        ("SELECT host.upper() a, u.id.abs() b FROM t", {"a": "LOWER", "b": 1}),
        ("SELECT host FROM t", {"host": "lower"}),
        ('SELECT "Host" FROM t', {"Host": "upper"}),
        ("SELECT 1 a, 2 a, 9::BIGNUM b FROM t", {"a": 1, "a_1": 2, "b": 9}),
    ],
)
def test_fields_are_found_or_are_null(query, row):
    record = {"time": at(0), "u": {"id": 1}, "Host": "upper", "host": "lower"}
    assert ask(query, [record]).records == [row]


def test_a_field_that_no_record_has_is_warned_of():
    [warning] = ask("SELECT statsu FROM t", [{"status": 1}]).warnings
    assert '"statsu"' in warning


def test_two_spellings_of_one_name_are_refused():
    with pytest.raises(BadRecordError, match="another case"):
        ask('SELECT a, "A" FROM t', [{"a": 1, "A": 2}])


def test_an_empty_input_has_a_count():
    assert ask("SELECT count(*) n, max(x) x FROM t").records == [{"n": 0, "x": None}]


def test_a_join_with_an_input_that_has_no_rows_in_a_window():
    inputs = {
        "1-a.b": [[{"time": 0, "k": 1}], [{"time": 60, "k": 1}], [{"time": 130, "k": 1}]],
        "Order": [[{"time": 61, "k": 1, "v": "x"}]],
    }
    query = 'SELECT k, v FROM "1-a.b" LEFT JOIN "order" USING (k)'
    assert [row["v"] for row in ask(query, inputs, window=MINUTES).records] == [None, "x", None]
    inputs["Order"] = []
    assert [row["v"] for row in ask(query, inputs, window=MINUTES).records] == [None] * 3


@pytest.mark.parametrize("join", ["LEFT", "FULL"])
def test_an_outer_join_must_say_whose_bounds_it_means(join):
    inputs = {"a": [[{"time": 1, "k": 1, "v": 2}]], "b": [[{"time": 1, "k": 2}]]}
    query = f"SELECT v, {{}}window_start FROM a {join} JOIN b USING (k) WHERE v = 2"
    with pytest.raises(OptionError, match=r"Ambiguous.*a\.window_start"):
        engine.check(parse(query.format("")), has_bounds=True)
    [row] = ask(query.format("a."), inputs, window=MINUTES).records
    assert row == {"window_start": "1970-01-01T00:00:00Z", "window_end": row["window_end"], "v": 2}


def test_a_query_may_use_the_bounds_and_late_records_are_kept():
    rows = [{"time": at(second)} for second in (5, 70, 6)]
    query = "SELECT window_start, epoch(time - window_start) s FROM t"
    outcome = ask(query, rows, window=MINUTES)
    assert outcome.records == [
        {"window_start": at(0), "window_end": at(60), "s": 5},
        {"window_start": at(60), "window_end": at(120), "s": 10},
    ]
    assert outcome.late == 1


@pytest.mark.parametrize(
    ("window", "by"),
    [({"size": 20, "slide": 10}, None), ({"gap": 10}, "k"), ({"size": "1mo"}, None)],
)
def test_windows_are_those_of_aggregate(window, by):
    rows = [{"k": k, "t": t} for k, t in [(1, 0), (1, 18), (2, 3), (1, 9), (1, 40)]]
    options = {"window": window | {"time_field": "t"}, "by": by}
    values = {"n": "count()", "s": "sum(t)"}
    expected = run_task("aggregate", [rows], options=options | {"values": values})
    outcome = ask("SELECT count() n, sum(t.t) s FROM t", rows[:2], rows[2:], **options)
    assert outcome.records == expected.records


def test_an_answer_in_any_order_is_sent_once(monkeypatch):
    monkeypatch.setattr(results, "_ROWS_AT_ONCE", 10)
    options = {"query": "SELECT n FROM t ORDER BY random()"}
    rows = [{"n": n} for n in range(50)]
    outcome = run_task("sql", {"t": [rows]}, options=options, compare=False)
    assert sorted(row["n"] for row in outcome.records) == [*range(50)]


@pytest.mark.slow
def test_local_days_and_the_querys_zone(one_database):
    one_database.undo()
    window = {"size": "1d", "time_field": "t", "timezone": "Asia/Tokyo", "time_format": "%Y %H"}
    [row] = ask("SELECT hour(t.t) h FROM t", [{"t": "2026 05"}], window=window).records
    assert (row["window_start"], row["h"]) == ("2026-01-01T00:00:00+09:00", 5)


@pytest.mark.slow
def test_a_query_that_outgrows_its_memory_fails_and_spills_nothing(
    one_database, tmp_path, monkeypatch
):
    one_database.undo()
    monkeypatch.chdir(tmp_path)
    query = "SELECT md5(range::TEXT) FROM t, range(100_000_000) ORDER BY 1"
    with pytest.raises(BadRecordError, match=r"query needs more.*raise memory.*add a window"):
        ask(query, [{}], memory="32MiB")
    assert [*tmp_path.iterdir()] == []


@pytest.mark.slow
def test_records_that_outgrow_the_memory_fail():
    batches = [[{"t": 0, "x": random.randbytes(2**20).hex()}] for _ in range(36)]
    with pytest.raises(BadRecordError, match=r"holds take more.*window\.lateness"):
        ask("FROM t", *batches, memory="32MiB", window={"size": 1, "time_field": "t"})


def test_a_query_that_fails_names_the_window_and_the_value():
    with pytest.raises(BadRecordError, match=f"from {at(0)}.*'x'.*try_cast"):
        ask("SELECT v::INT FROM t", [{"time": at(1), "v": "x"}], window=MINUTES)


async def test_a_long_query_leaves_the_loop_free_and_is_interrupted(monkeypatch):
    running, run = threading.Event(), engine.Engine.run

    def watched(*arguments):
        running.set()
        try:
            yield from run(*arguments)
        finally:
            running.clear()

    monkeypatch.setattr(engine.Engine, "run", watched)
    options = {"query": "SELECT sum(hash(range)) FROM t, range(1_000_000_000_000)"}
    job = asyncio.create_task(run_task_async("sql", {"t": [[{}]]}, options=options))
    assert await asyncio.to_thread(running.wait, 10)
    job.cancel()
    await asyncio.wait([job])
    assert not running.is_set()

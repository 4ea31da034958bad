"""Parquet files, read and written."""

import math
import stat
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import duckdb
import pytest

from streamgrid import StreamgridError
from streamgrid.api.record_context import RecordContext
from streamgrid.files.confinement import Confinement
from streamgrid.records.batch import Values
from streamgrid.testing import run_task

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.fixture(scope="module")
def duck():
    with duckdb.connect() as connection:
        yield connection


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.parquet"


def store(path, *batches, **options):
    options |= {"path": path, "format": "parquet"}
    return run_task("file.write", batches, options=options, compare="roll" not in options)


def load(path, **options):
    return run_task("file.read", options={"path": path, "format": "parquet", **options}).records


def types_in(duck, path):
    table = duck.read_parquet(str(path))
    return dict(zip(table.columns, map(str, table.types), strict=True))


def test_values_come_back_as_they_went_in(path):
    record = {
        "huge": 10**38 - 1,
        "vast": 10**60 + 1,
        "money": Decimal("0.10"),
        "float": -math.inf,
        "text": "é\0'",
        "bytes": b"\0\xff",
        "moment": NOON,
        "local": datetime(2026, 3, 1, 0, 0, 0, 1),
        "date": date(2026, 3, 1),
        "clock": time(1, 2, 3),
        "id": UUID(int=1),
        "nested": {"a": [{"b": 1}, None], "none": {}},
        "ragged": [1, "a"],
        "rows": None,
        'o"dd, name': True,
    }
    store(path, [record], [{}])
    assert load(path) == [record, dict.fromkeys(record)]
    assert [*path.parent.iterdir()] == [path]


def test_columns_appear_late_and_types_widen(path, duck):
    first = {"n": 1, "id": 2**60, "at": "2026-03-01T13:00:00+01:00", "s": "2026-03-01T12:00:00Z"}
    store(
        path,
        [first | {"u": {"a": 1}, "m": 1}],
        [{"n": 0.5, "id": 0.5, "s": "soon", "u": {"b": "x"}, "m": "1", "N": timedelta(minutes=1)}],
    )
    assert types_in(duck, path) == {
        "n": "DOUBLE",
        "id": "JSON",
        "at": "TIMESTAMP WITH TIME ZONE",
        "s": "VARCHAR",
        "u": "STRUCT(a BIGINT, b VARCHAR)",
        "m": "JSON",
        "N_1": "DOUBLE",
    }
    assert load(path) == [
        first | {"at": NOON, "u": {"a": 1, "b": None}, "m": 1, "N_1": None},
        {"n": 0.5, "id": 0.5, "at": None, "s": "soon", "u": {"a": None, "b": "x"}}
        | {"m": "1", "N_1": 60},
    ]


def test_columns_and_types_are_obeyed_and_what_does_not_fit_is_a_bad_record(path):
    rows = [{"a": "5", "b": 1, "c": 1}, {"a": "x"}, {"a": 2**63}, {"b": "\ud800"}]
    options = {"columns": ["b", "a"], "types": {"a": "int", "b": "text"}, "on_error": "skip"}
    assert len(store(path, rows, **options).rejects) == 3
    assert [[*row.items()] for row in load(path)] == [[("b", "1"), ("a", 5)]]


def test_no_records_make_a_file_with_no_rows(path, duck):
    store(path, keep_empty=False)
    assert not path.exists()
    store(path)
    assert load(path) == []
    store(path, Values([], header=["a"]), if_exists="replace")
    assert types_in(duck, path) == {"a": "VARCHAR"}


def test_appending_keeps_the_rows_the_types_and_the_mode(path, duck):
    duck.sql("SELECT 1::INT a, TIMESTAMP_NS '2026-01-01' t, 'x' s").write_parquet(str(path))
    path.chmod(0o640)
    with pytest.raises(StreamgridError, match="already exists"):
        store(path)
    store(path, [{"a": None, "s": "2026-03-01T12:00:00Z", "new": 2}], if_exists="append")
    assert [(row["a"], row["s"], row["new"]) for row in load(path)] == [
        (1, "x", None),
        (None, "2026-03-01T12:00:00Z", 2),
    ]
    assert [*types_in(duck, path).values()] == ["INTEGER", "TIMESTAMP_NS", "VARCHAR", "BIGINT"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_appending_changes_no_value(path, duck):
    pairs = {
        "Id": (2**60 + 1, 0.5),
        "later id": (0.5, 2**60 + 1),
        "flag": (True, 5),
        "status": (200, "n/a"),
        "shape": ({"a": 1}, [1]),
        "inner": ({"a": 1}, {"a": "x"}),
        "inner id": ([{"a": 2**60 + 1}], [{"a": 0.5}]),
        "wider": (1, 0.5),
        "gaps": ({"a": 1, "b": [1]}, {"a": None, "b": []}),
    }
    rows = [{name: pair[at] for name, pair in pairs.items()} for at in (0, 1)]
    store(path, rows[:1])
    store(path, rows[1:], if_exists="append")
    assert load(path) == rows
    assert load(path)[0]["flag"] is True
    kept = ["DOUBLE", "STRUCT(a BIGINT, b BIGINT[])"]
    assert [*types_in(duck, path).values()] == ["JSON"] * 7 + kept


def test_appending_rounds_no_decimal(path, duck):
    store(path, [{"x": Decimal("0.123")}])
    store(path, [{"x": 10**37}], if_exists="append")
    assert [row["x"] for row in load(path)] == [0.123, 10**37]


def test_another_kind_of_file_is_not_appended_to(write):
    with pytest.raises(StreamgridError, match="not Parquet"):
        store(path := write("notes", "some text, and not a table"), [{"a": 1}], if_exists="append")
    assert path.read_text() == "some text, and not a table"


def test_each_rolled_file_has_the_columns_of_those_before_it(tmp_path, duck):
    rows = [{"a": 0.5}, {"a": 1, "b": 1}, {"a": "x"}, {"c": True}]
    store(tmp_path / "{seq}.parquet", *([row] for row in rows), roll={"size": 1}, mode="600")
    files = sorted(tmp_path.iterdir())
    assert [[*types_in(duck, each).values()] for each in files] == [
        ["DOUBLE"],
        ["DOUBLE", "BIGINT"],
        ["VARCHAR", "BIGINT"],
        ["VARCHAR", "BIGINT", "BOOLEAN"],
    ]
    assert [{k: v for k, v in r.items() if v} for r in load(tmp_path / "*")] == rows
    assert {stat.S_IMODE(each.stat().st_mode) for each in files} == {0o600}


def test_reading_resumes_within_a_row_group_and_takes_nothing_from_the_path(tmp_path, duck):
    (folder := tmp_path / "day=1").mkdir()
    query = "SELECT range AS file_row_number FROM range(5000)"
    duck.execute(f"COPY ({query}) TO '{folder}/a.parquet' (ROW_GROUP_SIZE 2048)")
    assert load(folder / "*.parquet") == [{"file_row_number": n} for n in range(5000)]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-9], lambda data: data[:4] + b"\xff" * 40 + data[44:]],
)
def test_a_damaged_file_is_named(path, duck, damage):
    duck.sql("FROM range(100)").write_parquet(str(path))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StreamgridError, match=r"out\.parquet: it is cut short, damaged, or not"):
        load(path.parent / "*")


def test_decimals_that_would_lose_digits_are_refused(path, duck):
    """DuckDB writes none, so the precision is raised in the footer, where 38 is an L."""
    duck.sql("SELECT 1.25::DECIMAL(38, 2) AS price").write_parquet(str(path))
    path.write_bytes(path.read_bytes().replace(b"\x15\x04\x15L", b"\x15\x04\x15P"))
    for use in (load, lambda path: store(path, [{"price": 1}], if_exists="append")):
        with pytest.raises(StreamgridError, match='column "price" has decimals of 40 digits'):
            use(path)


def test_files_stay_within_the_root(tmp_path, monkeypatch):
    store(outside := tmp_path / "outside.parquet", [{"a": 0}])
    (root := tmp_path / "root").mkdir()
    monkeypatch.setattr(RecordContext, "confinement", Confinement([str(root)]))
    store(root / "one.parquet", [{"a": 1}])
    store(root / "r{seq}.parquet", [{"a": 2}], roll={"size": 1})
    assert load(root / "*") == [{"a": 1}, {"a": 2}]
    (link := root / "link").symlink_to(outside)
    for attempt in (lambda: load(link), lambda: store(link, if_exists="append")):
        with pytest.raises(StreamgridError, match="leads outside"):
            attempt()

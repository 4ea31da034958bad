"""`sql.write` on SQLite, through a move and a crash at every safe point."""

import re
import sqlite3
import stat
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from streamgrid import ConfigError, TaskError, TransientError, validate
from streamgrid.connectors.sql import rows
from streamgrid.connectors.sql.database import Delivery
from streamgrid.connectors.sql.sqlite import Sqlite
from streamgrid.connectors.sql.target import Target, split_table
from streamgrid.dashboard.composer import checker
from streamgrid.dashboard.composer.schema_fields import fields_of
from streamgrid.pipeline.named_files import named_files
from streamgrid.tasks import find
from streamgrid.testing import run_task
from tests.testbed import ROOT


class Database:
    def __init__(self, path):
        self.path = path

    def write(self, *batches, key=(), **options):
        options = {"url": f"sqlite:///{self.path}", "table": "t"} | options
        return run_task("sql.write", batches, options=options, key=key, compare=False)

    def query(self, statement="SELECT * FROM t"):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()


@pytest.fixture
def db(tmp_path):
    return Database(tmp_path / "a b?.db")


def delivery(*batches, **changes):
    blocks = {}
    for number, batch in enumerate(batches):
        builder = rows.BlockBuilder(())
        for record in batch:
            builder.add(record)
        blocks[number] = builder.finish()
    return Delivery("writer", "task", blocks, {}, 0, 0, True)._replace(**changes)


def test_each_row_is_written_once_and_a_second_run_adds_its_own(db):
    db.write([{"n": 1}, {"n": 2}], [{"n": 3, "late": "x"}])
    db.write([{"N": 1}])
    assert db.query() == [(1, None), (2, None), (3, "x"), (1, None)]
    assert stat.S_IMODE(db.path.stat().st_mode) == 0o600


def test_values_and_names(db):
    at, name = datetime(2024, 1, 2, tzinfo=UTC), 'x"); DROP TABLE t; --?1'
    record = {
        name: "a\0'",
        "at": at,
        "d": Decimal("0.10"),
        "big": 2**70,
        "j": {"a": [1]},
        "b": b"1",
    }
    db.write([record | {"f": 0.1, "null": None}], table='"a.""b"')
    assert db.query('SELECT * FROM "a.""b"') == [
        ("a\0'", at.isoformat(), "0.10", str(2**70), '{"a":[1]}', b"1", 0.1)
    ]


def test_the_last_row_of_a_key_prevails_and_keeps_what_it_does_not_name(db):
    db.write([{"k": 1, "a": 1, "b": 1}, {"k": 1, "a": 2}, {"k": 2}], [{"k": 2, "b": 3}], upsert="k")
    assert db.query() == [(1, 2, 1), (2, None, 3)]


def test_the_task_may_have_a_key(db):
    db.write([{"a": "x", "b": "y"}], key=["a", "b"], upsert=["a", "b"])
    assert db.query() == [("x", "y")]


def test_bad_records_are_each_rejected_once(db):
    db.query("CREATE TABLE t (n INT CHECK (n > 0) UNIQUE ON CONFLICT ROLLBACK, d DEFAULT 7)")
    db.query(
        "CREATE TRIGGER no BEFORE INSERT ON t WHEN new.n = 13 "
        "BEGIN SELECT RAISE(ROLLBACK, 'unlucky'); END"
    )
    early, late = [5, {"n": "\ud800"}, {1: 2}], [{"n": 0}, {"n": 1}, {"n": 13}, {"": 1}, {}]
    outcome = db.write([{"n": 1}, *early, *late, {"n": 2, "d": 1}], on_error="skip")
    assert db.query() == [(1, 7), (2, 1)]
    assert len(outcome.rejects) == 8
    assert all(record in [each["record"] for each in outcome.rejects] for record in late)


def test_a_refused_row_fails_the_job_before_its_neighbours_are_written(db):
    db.query("CREATE TABLE t (n CHECK (n > 0))")
    with pytest.raises(TaskError, match="CHECK constraint failed"):
        db.write([{"n": 1}, {"n": 0}])
    assert db.query() == []


@pytest.mark.parametrize(("new_fields", "kept"), [("ignore", [(1,), (2,)]), ("reject", [(2,)])])
def test_new_fields(db, new_fields, kept):
    db.query("CREATE TABLE t (n)")
    db.write([{"n": 1, "x": 1}, {"n": 2, "x": None}], new_fields=new_fields, on_error="skip")
    assert db.query() == kept


def test_blocks_that_come_again_are_passed_over_and_their_refusals_remembered(db):
    db.query("CREATE TABLE t (n CHECK (n > 0))")
    first, second = [{"n": 0}, {"n": 1}], [{"n": 2}]
    with closing(Sqlite(str(db.path), Target(None, "t", (), "add"))) as database:
        assert database.position("writer").blocks == 0
        for batches in ([first], [first, second], [first]):
            assert list(database.write(delivery(*batches)).refused) == [(0, 0)]
        assert db.query() == [(1,), (2,)]
        assert not database.write(delivery(first, second, second, settled=1)).refused
        db.query("DELETE FROM streamgrid_positions")
        with pytest.raises(TaskError, match="lost rows that it had confirmed"):
            database.write(delivery(first, confirmed=1))


@pytest.mark.slow
def test_a_locked_database_is_waited_for(db):
    with closing(sqlite3.connect(db.path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(TransientError, match=r"after trying for 1 s: .* database is locked"):
            db.write()


def test_mistakes_are_named(db):
    with pytest.raises(TaskError, match="put a decode task before it"):
        db.write(b"bytes")
    db.query("CREATE TABLE t (n)")
    with pytest.raises(TaskError, match="does not match any PRIMARY KEY"):
        db.write([{"n": 1}], upsert="n", on_error="skip")
    db.path.write_text("not a database" * 100)
    with pytest.raises(TaskError, match="file is not a database"):
        db.write()


def test_table_names():
    assert [*map(split_table, ["T", "a.b c", '"a.b"."c"""'])] == [
        (None, "T"),
        ("a", "b c"),
        ("a.b", 'c"'),
    ]
    with pytest.raises(ValueError, match=r"SCHEMA\.TABLE"):
        split_table("a.b.c")


def test_the_path_follows_the_rules_for_files(write, tmp_path):
    def check(url, **task):
        read = {"uses": "file.read", "with": {"path": "/in", "format": "jsonl"}, "worker": "a"}
        land = {"uses": "sql.write", "with": {"url": url, "table": "t"}, "inputs": ["read"]} | task
        return validate(write("job.yaml", {"tasks": {"read": read, "one": land, "two": land}}))

    check("sqlite:////logs.db", worker="a")
    with pytest.raises(ConfigError, match='also the input of task "read"'):
        check("sqlite:////in", worker="a")
    with pytest.raises(ConfigError, match="write it as postgresql") as caught:
        check("mysql://me:hunter2@127.0.0.1/db")
    assert "hunter2" not in str(caught.value)
    assert [*named_files("sql.write", {"url": "sqlite:////a.db"})] == [("url", "/a.db", True)]


def test_the_page_and_the_form(write, tmp_path):
    page = (ROOT / "docs/reference/tasks/sql-write.md").read_text()
    validate(write("example.yaml", re.findall("```yaml\n(.*?)```", page, re.DOTALL)[0]))
    assert not [
        option for option in find("sql.write").options.defaults if f"`{option}`" not in page
    ]
    fields = {each.label: each for each in fields_of(checker.options_of("sql.write", tmp_path), ())}
    assert fields["url *"].read("{secret: db}") == {"secret": "db"}
    assert fields["upsert"].read("[site, minute]") == ["site", "minute"]

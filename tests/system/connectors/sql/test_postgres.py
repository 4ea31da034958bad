"""`sql.write` on a real PostgreSQL, with no daemons."""

import asyncio
import os
import shutil
from contextlib import closing, suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest

from streamgrid import TaskError, TransientError
from streamgrid.connectors.sql.postgres import Postgres
from streamgrid.connectors.sql.postgres_login import parameters_for
from streamgrid.connectors.sql.target import Target
from streamgrid.records.formats import json_lines
from streamgrid.testing import run_task
from tests.system.connectors.brokers.servers import privately_certified, serving
from tests.testbed.postgres import PASSWORD
from tests.unit.connectors.sql.test_sqlite import delivery

pytestmark = pytest.mark.slow


def write(postgres, *batches, **options):
    options = {"url": postgres.url, "table": "t"} | options
    return run_task("sql.write", batches, options=options, compare=False)


def login(url, password=None, tls=None):
    return parameters_for(url, password, tls, None, None, None)


def opened(url):
    return closing(Postgres(login(url), Target(None, "t", (), "add")))


@pytest.mark.parametrize("upsert", [None, "k"])
def test_a_new_table_gives_back_what_went_in(postgres, upsert):
    record = {
        "k": 1,
        'a "%s" $1;': "tab\t\\N\n'é",
        "float": 0.1,
        "flag": True,
        "exact": Decimal("1.10"),
        "huge": 2**70,
        "raw": b"\0\\",
        "at": datetime(2024, 1, 2, 3, 4, 5, 6, UTC),
        "local": datetime(2024, 1, 2),
        "day": date(2024, 1, 2),
        "time": time(1, 2),
        "span": timedelta(days=-1, microseconds=5),
        "id": uuid4(),
        "nested": {"a": [1, None]},
    }
    postgres.query('DROP SCHEMA IF EXISTS "My logs" CASCADE; CREATE SCHEMA "My logs"')
    write(postgres, [record], [{"k": 2, "new": "x"}], table="My logs.T", upsert=upsert)
    assert postgres.query('SELECT * FROM "My logs"."T" ORDER BY k') == [
        (*record.values(), None),
        (2, *[None] * 13, "x"),
    ]


def test_values_take_the_types_of_a_table_that_exists(postgres):
    postgres.query(
        "CREATE TABLE t (id serial, at timestamptz, n int, j jsonb, a text[], d numeric)"
    )
    record = json_lines.read(b'{"n": 3.00, "j": "s", "d": 0.12345678901234567890123}')
    write(postgres, [record | {"at": "2024-01-02T03:00:00+03:00", "a": ['x"', None, 1]}])
    assert postgres.query("SELECT id > 0, at, n, j, a, d::text FROM t") == [
        (True, datetime(2024, 1, 2, tzinfo=UTC), 3, "s", ['x"', None, "1"], str(record["d"]))
    ]


@pytest.mark.parametrize("upsert", [None, "n"])
def test_refused_rows_are_bad_records(postgres, upsert):
    postgres.query(
        "CREATE TABLE known (id int PRIMARY KEY); CREATE TABLE t (n int PRIMARY KEY CHECK (n > 0), "
        "s text, j jsonb, other int REFERENCES known DEFERRABLE INITIALLY DEFERRED, "
        "twice int GENERATED ALWAYS AS (n * 2) STORED)"
    )
    flaws = [{"n": "x"}, {"n": 0}, {"s": "\0"}, {"j": ["\0"]}, {"other": 1}, {"xmin": 1}]
    bad = [{"n": 99} | flaw for flaw in (*flaws, {"x" * 64: 1}, {"n": 1.5}, {"twice": 1})]
    batch = [each for n, record in enumerate(bad, 1) for each in ({"n": n}, record)]
    outcome = write(postgres, batch[:5], batch[5:], upsert=upsert, on_error="skip")
    assert postgres.query("SELECT n FROM t ORDER BY n") == [(n,) for n in range(1, 10)]
    assert sorted(str(each["record"]) for each in outcome.rejects) == sorted(map(str, bad))


def test_several_rows_of_one_key(postgres):
    write(postgres, [{"a": 1, "b": n % 2, "n": n} for n in range(10)], upsert=["a", "b"])
    assert postgres.query("SELECT * FROM t ORDER BY b") == [(1, 0, 8), (1, 1, 9)]


def test_a_wrong_password_or_a_missing_right_fails_with_its_cause(postgres):
    def failure(url, **options):
        with pytest.raises(TaskError) as caught:
            write(postgres, [{"n": 1}], url=url, on_error="skip", **options)
        assert not isinstance(caught.value, TransientError)
        assert "hunter2" not in str(caught.value)
        return str(caught.value)

    write(postgres, [{"n": 1}])
    postgres.query(
        "CREATE ROLE clerk LOGIN PASSWORD 'hunter2'; GRANT USAGE ON SCHEMA public TO clerk"
    )
    clerk = postgres.url_for("clerk", "hunter2")
    assert "password authentication failed" in failure(postgres.url_for("admin", "hunter2"))
    assert 'database "postgresx" does not exist' in failure(clerk + "x")
    assert "does not support SSL" in failure(clerk, tls=True)
    assert "permission denied for table streamgrid_positions" in failure(clerk)
    postgres.query("GRANT SELECT, INSERT, UPDATE ON streamgrid_positions TO clerk")
    assert "permission denied for table t" in failure(clerk)
    assert "needs a primary key" in failure(postgres.url, upsert="n")
    postgres.query("GRANT INSERT ON t TO clerk")
    write(postgres, [{"n": 2}], url=clerk.replace(":hunter2", ""), password="hunter2")
    assert postgres.query("SELECT n FROM t") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://me:hunter2@db.example/x", "may show its password"),
        ("postgresql://me:hunter2/x@127.0.0.1/x", "cannot be read"),
        ("postgresql://me:x@hunter2@127.0.0.1/x", "cannot be read"),
        ("postgresql://me:hunter2%@127.0.0.1/x", "cannot be read"),
        ("postgresql://127.0.0.1/x?passfile=/hunter2", "its only parameters"),
        ("postgresql:///x", "names no host"),
    ],
)
def test_urls_that_are_refused_before_any_connection(url, message):
    with pytest.raises(TaskError, match=message) as caught:
        login(url)
    assert "hunter2" not in str(caught.value)


def test_tls_is_verified(postgres, tmp_path):
    privately_certified(tmp_path)
    owner = postgres.folder.stat()
    for name in ("server", "server.key"):
        os.chown(shutil.copy(tmp_path / name, postgres.folder), owner.st_uid, owner.st_gid)
    postgres.stop()
    postgres.start("ssl=on", "ssl_cert_file=../server", "ssl_key_file=../server.key")
    try:
        with pytest.raises(TaskError, match=r"^cannot write to .*certificate verify failed"):
            write(postgres, ca_file=str(tmp_path / "other"))
        write(postgres, [{"n": 1}], ca_file=str(tmp_path / "ca"))
        write(postgres, [{"n": 2}])
        assert postgres.query("SELECT n FROM t") == [(1,), (2,)]
    finally:
        postgres.stop()
        postgres.start()


async def test_a_commit_whose_answer_is_lost_is_not_repeated(postgres):
    postgres.query("CREATE TABLE t (n int)")
    armed = []

    async def relay(near_reader, near):
        far_reader, far = await asyncio.open_connection("127.0.0.1", postgres.port)

        async def pump(reader, writer):
            with closing(near), closing(far), suppress(OSError):
                while data := await reader.read(2**16):
                    if writer is near and b"COMMIT" in data and armed:
                        armed.clear()
                        break
                    writer.write(data)

        await asyncio.gather(pump(near_reader, far), pump(far_reader, near))

    async with serving(relay) as port:
        with opened(postgres.url_for("admin", PASSWORD, port)) as database:
            await asyncio.to_thread(database.position, "writer")
            armed.append(True)
            with pytest.raises(TransientError):
                await asyncio.to_thread(database.write, delivery([{"n": 1}]))
            assert postgres.query("SELECT n FROM t") == [(1,)]
            await asyncio.to_thread(database.write, delivery([{"n": 1}], [{"n": 2}]))
    assert postgres.query("SELECT n FROM t") == [(1,), (2,)]


def test_an_old_instance_that_froze_in_its_transaction_is_evicted(postgres):
    with opened(postgres.url) as old, opened(postgres.url) as new:
        old.position("writer")
        execute = old._execute

        def freeze_before_commit(statement, values=()):
            if statement.startswith("UPDATE"):
                with pytest.raises(TransientError, match="lock timeout"):
                    new.write(delivery([{"n": 1}], [{"n": 2}]))
                new.write(delivery([{"n": 1}], [{"n": 2}]))
            return execute(statement, values)

        old._execute = freeze_before_commit
        with pytest.raises(TransientError):
            old.write(delivery([{"n": 1}]))
        assert old.write(delivery([{"n": 1}])).blocks == 2
    assert postgres.query("SELECT n FROM t") == [(1,), (2,)]

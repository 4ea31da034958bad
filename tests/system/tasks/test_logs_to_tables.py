"""From the text of a log to a table by built-in tasks alone, with DuckDB's answer as the truth."""

import gzip
import hmac
import os
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import pytest

from streamgrid import ConfigError
from tests.system.tasks.record_jobs import jsonl, lines_of, reading, succeeded, writing

pytestmark = pytest.mark.slow

ON_RELAYS = {"labels": {"role": "relay"}}
MINUTE = "strftime(timezone('UTC', {}), '%Y-%m-%dT%H:%M:00Z')"


def chain(**steps):
    """Each step is a type and its options, and reads from the one before it."""
    inputs = ["read", *steps]
    return {
        name: {"uses": uses, "with": options, "inputs": [source]}
        for (name, (uses, options)), source in zip(steps.items(), inputs, strict=False)
    }


def by_minute(by, **values):
    window = {"size": "1min", "time_field": "time", "lateness": "60d"}
    return "aggregate", {"by": by, "values": {"n": "count()", **values}, "window": window}


def rows_of(path):
    rows = lines_of(path)
    return sorted((tuple(row[k] for k in row if k != "window_end") for row in rows), key=str)


def answer(query, path):
    """The query may use `lines`, which DuckDB itself cuts from the file and numbers."""
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
        database.execute("set variable path = ?", [str(path)])
        database.execute(
            "create view lines as select unnest(l) as line, generate_subscripts(l, 1) as n from"
            " (select string_split(rtrim(content, chr(10)), chr(10)) as l"
            " from read_text(getvariable('path')))"
        )
        return sorted(database.execute(query).fetchall(), key=str)


async def disturbed(bed, path, tasks, out, moved):
    """Feeds the file slowly, moves some tasks and kills them, and returns the table's rows."""
    gate = bed.folder / "gate"
    read = {"uses": "usertasks:trickle", "with": {"path": path, "gate": gate}, "worker": "a"}
    tasks = {name: task | ON_RELAYS for name, task in tasks.items()}
    tasks = {"read": read, **tasks, "write": writing(out / "table", [*tasks][-1])}
    job = await bed.submit(tasks, scheduler="static", recovery={"checkpoint_every": 0.1})
    status = await bed.until(job, lambda status: all(status.tasks[n].bytes_in for n in moved))
    for name in moved:
        target = {"r1": "r2", "r2": "r1"}[status.tasks[name].worker]
        await bed.client.migrate(job, name, target)
    after = (await bed.client.status(job)).elapsed
    await bed.until(job, lambda status: status.checkpoint and status.checkpoint.at > after)
    bed.workers[target].runners()[-1].kill()
    await bed.until(job, lambda status: status.restarts)
    gate.touch()
    status = await succeeded(bed, job)
    assert (len(status.migrations), status.warnings) == (len(moved), [])
    return rows_of(out / "table")


def access_log(count):
    dice, start = random.Random(3), datetime(2025, 12, 31, 23, 55, tzinfo=UTC)
    for n in range(count):
        at = (start + timedelta(seconds=n // 5, hours=1)).strftime("%d/%b/%Y:%H:%M:%S +0100")
        request = dice.choice([f"GET /item/{n} HTTP/1.1", f"POST /{n} HTTP/2.0", r"\x16\x03"])
        status, size = dice.choice([200, 404, 500]), dice.choice(["-", n])
        line = f'10.0.{n % 3}.{n % 250} - - [{at}] "{request}" {status} {size} "-" "a \\"b\\""\n'
        yield from [line] * dice.choice([1, 1, 2])


async def test_an_access_log(bed, write, out):
    path, statuses = write("access.log", "".join(access_log(3000))), bed.folder / "statuses.csv"
    statuses.write_text("code,meaning\n200,fine\n404,absent\n500,broken\n")
    tasks = chain(
        decode=("decode", {"format": "lines"}),
        parse=("parse", {"format": "combined", "keep": True}),
        once=("dedupe", {"by": "line", "within": "5s", "time_field": "time"}),
        name=("lookup", {"file": "statuses.csv", "match": {"status": "code"}}),
        hide=("map", {"set": {"client": "mask_ip(client)"}, "drop": "line"}),
        count=by_minute(["client", "meaning"], size="sum(bytes)", asked="count(method)"),
    )
    time = r"strptime(regexp_extract(line, '\[(.*)\]', 1), '%d/%b/%Y:%H:%M:%S %z')"
    query = rf"""
        select {MINUTE.format(time)}, regexp_extract(line, '^\d+\.\d+\.\d+\.') || '0', meaning,
            count(), sum(try_cast(regexp_extract(line, '" \d+ (\S+) "', 1) as int)),
            count() filter (line like '%HTTP/%')
        from (select distinct line from lines)
        join '{statuses}' on code = regexp_extract(line, '" (\d+) ', 1)::int group by all"""
    assert await disturbed(bed, path, tasks, out, ["decode", "once"]) == answer(query, path)


def events(start):
    return f"""(select rtrim(string_agg(line, chr(10) order by n), chr(10)) as event from
        (select *, sum(regexp_matches(line, '{start}')::int) over (order by n) as k from lines)
        group by k)"""


def joining(start):
    return "decode", {"format": "lines", "multiline": {"start": start}}


VACUUM = r'of table "(?P<name>[^"]+)"(?:.*tuples: (?P<removed>\d+) removed)?'
VACUUMS = rf"""
    select {MINUTE.format("(t[:19] || '+02')::timestamptz")},
        regexp_extract(m, 'of table "([^"]+)"', 1), count(),
        sum(try_cast(regexp_extract(m, 'tuples: (\d+) removed', 1) as int))
    from {{}} where m like '%of table "%' group by all"""
REAL_LOGS = {
    "logs-postgresql/pg_vacuums.log.gz": (
        chain(
            decode=joining(r"^\d{4}-"),
            only=("filter", {"where": "'of table \"' in line"}),
            parse=(
                "parse",
                {
                    "pattern": r"^(?P<time>\S+ \S+ \w+) .*?" + VACUUM,
                    "types": {"time": "time", "removed": "int"},
                },
            ),
            count=by_minute("name", removed="sum(removed)"),
        ),
        VACUUMS.format(f"(select event as t, event as m from {events('^[0-9]{4}-')})"),
    ),
    "logs-postgresql/pg_vacuums.json.gz": (
        chain(
            decode=("decode", {"format": "json"}),
            only=("filter", {"where": "'of table \"' in message"}),
            parse=("parse", {"field": "message", "pattern": VACUUM, "types": {"removed": "int"}}),
            time=("map", {"rename": {"timestamp": "time"}}),
            count=by_minute("name", removed="sum(removed)"),
        ),
        VACUUMS.format("(select line->>'timestamp' as t, line->>'message' as m from lines)"),
    ),
    "logs-jvm-gc/863_gc.log": (
        chain(
            decode=joining(r"^\d+\.\d+: "),
            parse=(
                "parse",
                {
                    "pattern": r"^[\d.]+: \[(?P<kind>[A-Za-z-]+)(?:.*real=(?P<real>[\d.]+))?",
                    "types": {"real": "float"},
                },
            ),
            count=("aggregate", {"by": "kind", "values": {"n": "count()", "most": "max(real)"}}),
        ),
        r"""select regexp_extract(event, '\[([A-Za-z-]+)', 1), count(),
            max(try_cast(regexp_extract(event, '(?s).*real=([\d.]+)', 1) as double))
        from """
        + events(r"^\d+\.\d+: ")
        + " group by all",
    ),
    "logs-jvm-gc/long_pause.log": (
        chain(
            decode=joining(r"^\d{4}-"),
            parse=(
                "parse",
                {
                    "pattern": r"^(?P<time>\S+): [\d.]+: .(?P<kind>\w+)(?:.*stopped: (?P<s>\S+))?",
                    "types": {"time": "time", "s": "float"},
                },
            ),
            count=by_minute("kind", most="max(s)"),
        ),
        rf"""select {MINUTE.format("strptime(event[:28], '%Y-%m-%dT%H:%M:%S.%g%z')")},
            regexp_extract(event, ': [\d.]+: .(\w+)', 1), count(),
            max(try_cast(regexp_extract(event, '(?s).*stopped: (\S+)', 1) as double))
        from {events("^[0-9]{4}-")} group by all""",
    ),
    "logs-mongodb/sharding_360_shard.log": (
        chain(
            decode=joining(r"^\d{4}-"),
            parse=(
                "parse",
                {
                    "pattern": r"^(?P<time>\S+) (?P<level>\w) (?P<part>\S+) +(?P<message>.*)",
                    "types": {"time": "time"},
                },
            ),
            count=by_minute(["level", "part"], longest="max(len(message))"),
        ),
        rf"""select {MINUTE.format("strptime(event[:28], '%Y-%m-%dT%H:%M:%S.%g%z')")},
            event[30], split_part(event, ' ', 3), count(),
            max(length(regexp_replace(event, '^\S+ \w \S+ +', '')))
        from {events("^[0-9]{4}-")} group by all""",
    ),
}


@pytest.mark.parametrize("name", REAL_LOGS)
async def test_a_real_log(name, make_bed, write, out):
    if not (corpus := os.environ.get("STREAMGRID_TEST_CORPUS")):
        pytest.skip("set STREAMGRID_TEST_CORPUS to a folder of public CSV, JSON and log files")
    bed = await make_bed()
    (tasks, query), original = REAL_LOGS[name], Path(corpus, name)
    data = original.read_bytes()
    path = write("log", gzip.decompress(data) if name.endswith(".gz") else data)
    expected = answer(query, path)
    assert len(expected) > 1

    [_, first, *_], direct = tasks, dict(tasks)
    read = reading(original, **direct.pop("decode")["with"])
    direct[first] = direct[first] | {"inputs": ["read"]}
    direct |= {"read": read, "write": writing(out / "direct", "count")}
    await succeeded(bed, await bed.submit(direct))
    assert rows_of(out / "direct") == expected
    assert await disturbed(bed, path, tasks, out, ["decode", "parse"]) == expected


async def test_dedupe_is_rescaled(make_bed, write, out):
    bed, records = await make_bed("a", "b"), [{"k": n % 50, "j": 0, "t": n} for n in range(100)]
    path, gate = write("in", jsonl(records + records)), bed.folder / "gate"
    tasks = chain(
        decode=("decode", {"format": "jsonl"}),
        once=("dedupe", {"by": ["j", "k"], "within": "1h", "time_field": "t"}),
    )
    tasks["read"] = {"uses": "usertasks:trickle", "with": {"path": path, "gate": gate}}
    tasks["write"] = writing(out / "o", "once")
    tasks["once"] |= {"parallelism": 2, "key": "k"}
    job = await bed.submit(tasks)
    await bed.until(job, lambda status: status.tasks["write"].bytes_in)
    await bed.client.stop(job)
    gate.touch()
    tasks["once"]["parallelism"] = 3
    await succeeded(
        bed, await bed.client.submit(bed.write("job.yaml", {"tasks": tasks}), resume=job)
    )
    assert sorted(lines_of(out / "o"), key=lambda each: each["k"]) == records[:50]


async def test_decode_sends_the_last_event_of_a_silent_log(make_bed, write, out):
    bed, log = await make_bed("a", "b"), write("logs/app.log", "1 a\n b\n")
    tasks = chain(
        decode=("decode", {"format": "lines", "multiline": {"start": "^1", "timeout": 0.2}})
    )
    tasks["read"] = reading(log, format="bytes", follow=True)
    tasks["write"] = writing(out / "{seq}", "decode", roll={"period": "1h"})
    job = await bed.submit(tasks)
    await bed.until(job, lambda status: status.tasks["write"].bytes_in)
    await bed.client.cancel(job)
    await bed.client.wait(job)
    assert [lines_of(each) for each in out.iterdir()] == [[{"line": "1 a\n b"}]]


async def test_a_hash_takes_its_key_from_the_worker(make_bed, write, out, monkeypatch):
    monkeypatch.setenv("LOG_KEY", "open sesame")
    bed, path = await make_bed("a", "b"), write("in", jsonl([{"ip": "::1"}]))

    def tasks(secret):
        hide = ("map", {"set": {"ip": f'hash(ip, secret="{secret}")'}, "on_error": "skip"})
        return {"read": reading(path), **chain(hide=hide), "write": writing(out / secret, "hide")}

    await succeeded(bed, await bed.submit(tasks("LOG_KEY")))
    assert lines_of(out / "LOG_KEY") == [
        {"ip": hmac.digest(b"open sesame", b"::1", "sha256").hex()}
    ]
    status = await bed.client.wait(await bed.submit(tasks("NO_SUCH_KEY")))
    assert 'has no secret "NO_SUCH_KEY"' in status.error
    for file, message in (("../in", "not inside"), ("absent.csv", "not a file")):
        with pytest.raises(ConfigError, match=message):
            await bed.submit(tasks("LOG_KEY") | chain(hide=("lookup", {"file": file, "match": {}})))

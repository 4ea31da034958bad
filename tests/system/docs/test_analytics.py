"""The guide from nginx logs to PostgreSQL and Parquet, beside DuckDB on the same lines."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.system.docs.pages import blocks
from tests.testbed import ROOT
from tests.testbed.cluster import Bed

duckdb = pytest.importorskip("duckdb", reason='needs the "sql" extra')
pytest.importorskip("psycopg", reason='needs the "postgres" extra')
from tests.testbed.postgres import MISSING, PASSWORD, Postgres  # noqa: E402

SITES = "east", "west", "north"
EXPECTED = r"""
WITH lines AS (
  SELECT parse_filename(filename, true) AS site, unnest(string_split(content, chr(10))) AS line
  FROM read_text(?)
), requests AS (
  SELECT site, regexp_extract(line, '\[(.*) \+0000\].*" (\d+) \d+ .* (\S+)$', ['t', 's', 'd']) AS r
  FROM lines WHERE line LIKE '%HTTP%'
)
SELECT site, epoch(date_trunc('minute', strptime(r.t, '%d/%b/%Y:%H:%M:%S')))::BIGINT, count(*),
       count(*) FILTER (r.s::INT >= 500), quantile_cont(r.d::DOUBLE, 0.95)
FROM requests GROUP BY ALL ORDER BY ALL
"""


def requests(draw, first, count):
    for second in range(first, first + count):
        time = datetime(2026, 3, 1, 11, 55, tzinfo=UTC) + timedelta(seconds=second)
        yield (
            f"203.0.113.{draw.randrange(1, 255)} - kim [{time:%d/%b/%Y:%H:%M:%S %z}] "
            '"GET /a HTTP/1.1" '
            f'{draw.choice([200, 200, 404, 502])} 512 "-" "curl/8" {draw.random():.3f}\n'
        )


@pytest.mark.slow
@pytest.mark.skipif(bool(MISSING), reason=str(MISSING))
async def test_three_sites_logs_become_duckdbs_table_through_a_kill(
    tmp_path, write, out, monkeypatch, eventually
):
    draw = random.Random(1)
    logs = {site: write(f"logs/{site}.log", "".join(requests(draw, 0, 300))) for site in SITES}
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    variables = {f"{site.upper()}_LOG": str(log) for site, log in logs.items()}
    with Postgres() as server:
        server.query(blocks("docs/guides/analytics.md", "sql")[0])
        variables |= {"ARCHIVE": str(out), "REJECTS": str(tmp_path)}
        variables["DATABASE"] = server.url.replace(f":{PASSWORD}", "")
        async with Bed(tmp_path, {name: {} for name in (*SITES, "office")}) as bed:
            job = await bed.client.submit(ROOT / "configs/nginx.yaml", variables=variables)
            await eventually(lambda: server.query("SELECT * FROM minutes"))
            bed.workers["office"].runners()[0].kill()
            for log in logs.values():
                with log.open("a") as file:
                    file.writelines(["not a request\n", *requests(draw, 300, 300)])
            await eventually(lambda: len(server.query("SELECT * FROM minutes")) >= 27)
            status = await bed.client.cancel(job)
        rows = server.query(
            "SELECT site, extract(epoch FROM window_start)::bigint, requests, errors, p95 "
            "FROM minutes ORDER BY 1, 2"
        )
    assert (status.state, status.restarts) == ("cancelled", 1)
    with duckdb.connect() as database:
        assert rows == database.execute(EXPECTED, [str(tmp_path / "logs/*")]).fetchall()
        kept = "SELECT count(*), list(DISTINCT client) FROM read_parquet(?)"
        archived = database.execute(kept, [f"{out}/*/*.parquet"]).fetchall()
    assert archived == [(1800, ["203.0.113.0"])]
    assert len(list(tmp_path.glob("*.rejects.*"))) == 3

"""What `validate` refuses, and what the database would refuse even if that did not."""

import duckdb
import pytest

from streamgrid import ConfigError, validate
from streamgrid.dashboard.composer import checker
from streamgrid.dashboard.composer.schema_fields import options_in
from streamgrid.errors import OptionError
from streamgrid.tasks.sql.database import sandbox
from streamgrid.tasks.sql.query import parse
from streamgrid.worker.config import WorkerConfig

PIPELINE = """\
tasks:
  web-logs: {{uses: file.read, with: {{path: in, format: jsonl, {reading}}}}}
  ask:
    uses: sql
    inputs: [web-logs]
    with:
      query: |
        SELECT
          {query}
    {more}
"""
OUTSIDE = [
    "FROM read_csv('{file}')",
    "FROM '{file}'",
    "FROM read_text('{file}')",
    "FROM glob('{folder}/*')",
    "FROM read_csv('http://127.0.0.1:9/x')",
    "COPY (SELECT 1) TO '{folder}/new.csv'",
    "ATTACH '{folder}/new.db'",
    "EXPORT DATABASE '{folder}/new'",
    "INSTALL '{file}'",
    "LOAD '{file}'",
    "SELECT getenv('HOME')",
    "SET enable_external_access = true",
    "SET temp_directory = '{folder}'",
    "RESET memory_limit",
    "SELECT 1; SET threads = 2",
    "FROM python_variable",
]


@pytest.fixture
def check(write):
    def check(query, more="", reading=""):
        validate(write("p.yaml", PIPELINE.format(query=query, more=more, reading=reading)))

    return check


@pytest.mark.parametrize(
    ("query", "problem"),
    [
        ('1 FORM "web-logs" x', r"on its line 2 \(1 FORM .*syntax error"),
        ("1 FROM web-logs", "double quotes"),
        ("1 FROM weblogs", 'line 2.*did you mean "web-logs"'),
        ("1", 'no use of the input "web-logs"'),
        ('quantil(x, 0.5) FROM "web-logs"', 'no function quantil.*did you mean "quantile'),
        ('x::INTT FROM "web-logs"', "INTT"),
        ('x, count(*) FROM "web-logs"', "GROUP BY"),
        ('? FROM "web-logs"', "parameter"),
        ('1 FROM "web-logs"; SELECT 2', "one SELECT"),
    ],
)
def test_validate_names_the_line_and_the_fault(check, query, problem):
    with pytest.raises(ConfigError, match=f'p.yaml:7: task "ask": query: .*{problem}'):
        check(query)


def test_instances_need_a_key(check):
    query = 'k, count(*) FROM "web-logs" GROUP BY k'
    with pytest.raises(ConfigError, match=r"p.yaml:10.*set key"):
        check(query, "parallelism: 2")
    check(query, "parallelism: 2\n    key: k")


@pytest.mark.parametrize(
    "query",
    [
        "SELECT if(a, 1, 2), coalesce(a, b), a.lower(), unnest(c), extract(year FROM d) FROM t",
        "SELECT rank() OVER (), a[1], a[1:2], [x + 1 FOR x IN c], {'a': 1}, a LIKE 'b' FROM t",
        "SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY x), mode() WITHIN GROUP (ORDER BY x)",
        "SELECT trim(a), position('a' IN b), d AT TIME ZONE 'UTC', d + INTERVAL 1 DAY, a->>'b'",
        "WITH RECURSIVE r AS (SELECT 1 n UNION ALL SELECT n + 1 FROM r WHERE n < 3) FROM r;",
        "PIVOT t ON a IN (1, 2) USING sum(b) -- a comment",
    ],
)
def test_ordinary_queries_are_taken(query):
    assert parse(query).text == query


@pytest.mark.parametrize(
    "query",
    [
        *OUTSIDE,
        "FROM query('SELECT 1')",
        "FROM enable_logging()",
        "FROM t, duckdb_settings()",
        "FROM t, information_schema.tables",
        "SELECT json_serialize_plan('SELECT 1') FROM t",
        "WITH x AS (DELETE FROM t RETURNING *) FROM x",
        "PRAGMA version",
        "",
    ],
)
def test_a_query_may_only_read_its_inputs(query):
    with pytest.raises(OptionError) as refusal:
        parse(query).check_tables(["t"])
    assert "no use of" not in str(refusal.value)


def test_the_database_reaches_nothing_outside(write, tmp_path):
    file = write("private.csv", "a\n1\n")
    with sandbox(2**26) as connection:
        python_variable = connection.sql("SELECT 1")  # noqa: F841
        for statement in OUTSIDE:
            with pytest.raises(duckdb.Error, match=r"disabled|locked|does not exist"):
                connection.execute(statement.format(file=file, folder=tmp_path))
    assert [*tmp_path.iterdir()] == [file]


def test_the_composers_form_takes_a_query_as_it_is_typed(tmp_path):
    fields = {each.label: each for each in options_in("sql", checker.options_of("sql", tmp_path))}
    query = "SELECT {'a': 1}, '#'\nFROM t"
    assert fields["query *"].read(query) == query
    assert fields["types"].read("status: int") == {"status": "int"}
    assert (fields["window.size"].read("1min"), fields["memory"].default) == ("1min", "1GiB")


def test_a_worker_with_roots_runs_a_query_only_if_it_is_allowed_to(tmp_path):
    allowed = WorkerConfig(roots=(tmp_path,)).allowed
    assert ("sql" in allowed, "sql.write" in allowed) == (False, True)
    assert "sql" in WorkerConfig(roots=(tmp_path,), allow=("sql",)).allowed

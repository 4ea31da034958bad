"""`lookup`, and the ways in which a key can fail to match."""

import pytest

from streamgrid.errors import BadRecordError, OptionError
from streamgrid.pipeline import allowlist
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.testing import run_task

HOSTS = "name,site,cores\nweb,Paris,8\ndb,Oslo,\n"


@pytest.fixture
def look_up(write, monkeypatch):
    def look_up(table, *records, file="t.csv", **options):
        monkeypatch.setenv("STREAMGRID_FILES", str(write(file, table).parent))
        options = {"file": file, "match": {"k": "name"}} | options
        return run_task("lookup", [[each] for each in records], options=options)

    return look_up


@pytest.mark.parametrize(
    ("file", "table"),
    [
        ("t.csv", HOSTS.encode()),
        ("t.txt", HOSTS.replace(",", ";").replace("\n", "\r\n").strip().encode("utf-16")),
        ("t.jsonl", b'{"name":"web","site":"Paris","cores":8}\n{"name":"db","site":"Oslo"}'),
        ("t.json", b'[{"name":"web","site":"Paris","cores":8},\n{"name":"db","site":"Oslo"}]'),
    ],
)
def test_the_other_columns_are_added(look_up, file, table):
    assert look_up(table, {"k": "web", "n": 1}, {"k": "db"}, file=file).records == [
        {"k": "web", "n": 1, "site": "Paris", "cores": 8},
        {"k": "db", "site": "Oslo", "cores": None},
    ]


def test_several_keys_and_chosen_fields(look_up):
    options = {"match": {"a.k": "name", "n": "cores"}, "fields": "site", "rename": {"site": "at"}}
    [record] = look_up(HOSTS, {"a": {"k": "web"}, "n": 8}, **options).records
    assert record == {"a": {"k": "web"}, "n": 8, "at": "Paris"}


def test_text_equals_the_number_that_it_spells(look_up):
    table = "name,v\n404,a\n1.1,b\n1.10,c\n007,d\nTRUE,e\n"
    keys = [404, "404", 404.0, 1.1, "1.10", "007", True, 7, "404.0", 1]
    outcome = look_up(table, *({"k": key} for key in keys), missing="keep")
    assert [each["v"] for each in outcome.records] == [*"aaabcde", None, None, None]


@pytest.mark.parametrize(
    ("key", "reason"),
    [("Web ", "but has name 'web'"), ("x", "its first has"), (None, "no row"), ([1], "neither")],
)
def test_a_record_without_a_row_is_bad(look_up, key, reason):
    with pytest.raises(BadRecordError, match=reason):
        look_up(HOSTS, {"k": key})


@pytest.mark.parametrize(
    ("missing", "left"), [("keep", [{"k": "x", "site": "own", "cores": None}]), ("drop", [])]
)
def test_no_miss_is_silent(look_up, missing, left):
    outcome = look_up(HOSTS, {"k": "x", "site": "own"}, missing=missing)
    assert outcome.records == left
    assert "no row with name 'x'" in outcome.warnings[0]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (HOSTS + "web,Rome,8\n", {}, "on both line 2 and line 4"),
        (HOSTS + "a,b,c,d\n", {}, r"t\.csv:4"),
        (HOSTS, {"fields": "sight"}, "no column"),
        (HOSTS, {"match": {"k": "nam"}}, 'did you mean "name"'),
        (HOSTS, {"rename": {"site": "cores"}}, "one name"),
        ("name,site\n", {}, "no rows"),
    ],
)
def test_a_faulty_table_is_refused(look_up, table, options, message):
    with pytest.raises(OptionError, match=message):
        look_up(table, {"k": "web"}, **options)


def test_rows_that_agree_may_repeat_a_key(look_up):
    [record] = look_up(HOSTS + "web,Paris,4\n", {"k": "web"}, fields="site").records
    assert record["site"] == "Paris"


@pytest.mark.parametrize("name", ["../t.csv", "{folder}/t.csv"])
def test_only_a_shipped_file_is_read(write, monkeypatch, name):
    folder = write("t.csv", HOSTS).parent
    monkeypatch.setenv("STREAMGRID_FILES", str(write("code/other", "").parent))
    options = {"file": name.format(folder=folder), "match": {"k": "name"}}
    with pytest.raises(OptionError, match="not among the files"):
        run_task("lookup", [[]], options=options)


def test_a_worker_that_takes_no_files_is_not_given_the_task():
    task = TaskSpec("lookup", b"")
    assert "takes a job's files" in allowlist.refusal(["lookup"], task)
    assert allowlist.refusal(["lookup", "map"], task) is None

"""`parse`, on lines as servers write them."""

from datetime import UTC, date, datetime

import pytest

from streamgrid.errors import BadRecordError, OptionError
from streamgrid.records.batch import Values
from streamgrid.records.parsing.syslog import latest_year
from streamgrid.testing import run_task

HEAD = "203.0.113.9 - ann [01/Mar/2026:00:30:07 +0100] "
HIT = HEAD + '"GET /a?b=c HTTP/1.1" 200 512 "https://example.org/" "curl/8.5"'


def parse(*lines, **options):
    return run_task("parse", [[{"line": line}] for line in lines], options=options).records


def reason(line, **options):
    outcome = run_task("parse", [[{"line": line}]], options=options | {"on_error": "skip"})
    assert outcome.records == []
    return outcome.rejects[0]["reason"]


def test_a_blank_line_is_passed_over_and_lines_that_end_in_cr_are_not_taken_for_one():
    assert parse("", HIT, " ", format="combined") == parse(HIT, format="combined")
    assert "bare CR" in reason(f"{HIT} 0.1\r{HIT} 0.2", format="combined")


def test_combined():
    assert parse(HIT, format="combined") == [
        {
            "client": "203.0.113.9",
            "user": "ann",
            "time": "2026-02-28T23:30:07Z",
            "method": "GET",
            "path": "/a?b=c",
            "protocol": "HTTP/1.1",
            "status": 200,
            "bytes": 512,
            "referer": "https://example.org/",
            "user_agent": "curl/8.5",
        }
    ]


@pytest.mark.parametrize(
    ("rest", "some"),
    [
        ('"GET / HTTP/1.0" 304 -', {"bytes": None, "referer": None, "user_agent": None}),
        ('"-" 408 0 "-" "-"', {"method": None, "request": None, "user_agent": None}),
        (r'"\x16\x03\x00" 400 0 "-" "-"', {"path": None, "request": r"\x16\x03\x00"}),
        ('"GET /a b HTTP/1.1" 400 0', {"path": "/a b", "protocol": "HTTP/1.1"}),
        ('"GET /old" 200 1', {"path": "/old", "protocol": None}),
        (r'"GET /caf\xC3\xA9\x00 HTTP/2.0" 200 1', {"path": r"/caf\xC3\xA9\x00"}),
        (r'"GET /caf\xC3\xA9 HTTP/2.0" 200 1', {"path": "/café"}),
        (r'"GET / HTTP/1.1" 200 1 "a\x22b" "\"c\\"', {"referer": 'a"b', "user_agent": '"c\\'}),
        ('"GET / HTTP/1.1" 200 1 "-" "x" rt=0.1 "y"', {"extra": 'rt=0.1 "y"'}),
    ],
)
def test_odd_requests(rest, some):
    [record] = parse(HEAD + rest, format="combined")
    assert {name: record.get(name) for name in some} == some


def test_values_at_the_end_get_names():
    ends = (' "10.0.0.1, 10.0.0.2" 0.250', ' "-" 0.1, 0.2 : 0.3 more', "")
    records = parse(*(HIT + end for end in ends), format="combined", extra=["via", "seconds"])
    assert [(each["via"], each["seconds"], each.get("extra")) for each in records] == [
        ("10.0.0.1, 10.0.0.2", 0.25, None),
        (None, "0.1, 0.2 : 0.3", "more"),
        (None, None, None),
    ]


@pytest.mark.parametrize(
    "line", ["-", "example.org:80 " + HIT, HIT[:-3], HIT.replace("01/", "32/")]
)
def test_what_is_not_an_access_log_is_not_misread(line):
    assert reason(line, format="combined")


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("Mar  1 13:00:00 web sshd[7]: a: b", ["web", "sshd", 7, "a: b"]),
        ("Mar 01 13:00:00 web kernel: [ 0.1] up", ["web", "kernel", None, "[ 0.1] up"]),
        ("Mar  1 13:00:00 web last message repeated", ["web", None, None, "last message repeated"]),
        ("Mar  1 13:00:00 ::1 postfix/smtpd[7]:x", ["::1", "postfix/smtpd", 7, "x"]),
        ("Mar  1 2024 13:00:00 web cron:", ["web", "cron", None, ""]),
        ("<13>Mar  1 13:00:00 ann: hi", [None, "ann", None, "hi", "user", "notice"]),
        ("<13>Mar  1 13:00:00 su[7]: hi", [None, "su", 7, "hi", "user", "notice"]),
        ("2024-03-01T14:00:00+0200 web (sd-pam)[7]: a\n b", ["web", "(sd-pam)", 7, "a\n b"]),
        ("<0>1 2024-03-01T12:00:00Z - - - - -", [*[None] * 3, "", "kern", "emerg", None, None]),
    ],
)
def test_syslog(line, values):
    [record] = parse(line, format="syslog", year=2024, timezone="Europe/Paris")
    assert [*record.values()] == ["2024-03-01T12:00:00Z", *values]


def test_structured_data():
    line = r'<165>1 - web app w1 ID7 [a@1 x="q\"\]" ip="1" ip="2"][b] ' + "\ufeff[hi]"
    [record] = parse(line, format="syslog")
    assert record["data"] == {"a@1": {"x": 'q"]', "ip": ["1", "2"]}, "b": {}}
    assert (record["time"], record["pid"], record["message"]) == (None, "w1", "[hi]")


@pytest.mark.parametrize(
    ("today", "month", "day", "year"),
    [
        (date(2026, 1, 1), 12, 31, 2025),
        (date(2025, 12, 31), 1, 1, 2026),
        (date(2026, 6, 1), 7, 1, 2025),
        (date(2026, 3, 1), 2, 29, 2024),
    ],
)
def test_a_day_is_in_the_last_year_that_had_it(today, month, day, year):
    assert latest_year(today, month, day) == year


def test_a_given_year_runs_on_over_new_year_and_stragglers():
    days = ["Dec 31", "Jan  1", "Dec 31", "Feb 29", "Nov  5", "Jan  2"]
    records = parse(*(f"{day} 12:00:00 web a: b" for day in days), format="syslog", year=2019)
    assert [int(each["time"][:4]) for each in records] == [2019, 2020, 2019, 2020, 2020, 2021]


def test_logfmt():
    line = r'at=1772366400 msg="a \"b\"\n" url=/x?y=z empty= dry n=007 dir="C:\dir" ok=TRUE'
    assert parse(line, format="logfmt", types={"at": "time", "n": "int", "ok": "bool"}) == [
        {"at": "2026-03-01T12:00:00Z", "msg": 'a "b"\n', "url": "/x?y=z", "empty": ""}
        | {"dry": True, "n": 7, "dir": r"C:\dir", "ok": True}
    ]
    assert "quotes" in reason('a=1 b="open', format="logfmt")
    assert "not logfmt" in reason("plain words", format="logfmt")


def test_other_fields_stay_and_the_text_goes():
    batch = [{"site": "x", "n": 0, "log": {"text": '{"n": 1}', "stream": "out"}}]
    options = {"format": "json", "field": "log.text"}
    [record] = run_task("parse", [batch], options=options).records
    assert record == {"site": "x", "n": 1, "log": {"stream": "out"}}
    assert parse('{"n": 1}', format="json", keep=True) == [{"line": '{"n": 1}', "n": 1}]
    assert "not an object" in reason("[1]", format="json")
    assert '"text" is missing' in reason("{}", format="json", field="text")


def test_a_pattern_with_types():
    options = {"pattern": r"(?<n>\S+) (?P<x>\S+)(?: (?P<rest>.*))?", "types": {"x": "float"}}
    assert parse("1 2.5 a\nb", "1 -", **options) == [
        {"n": "1", "x": 2.5, "rest": "a\nb"},
        {"n": "1", "x": None, "rest": None},
    ]
    assert reason("1 nan", **options) == """"x" cannot be read: 'nan' is not a number"""


@pytest.mark.parametrize("odd", [[], [""], ["-"], ["x"], ["!"], [None], ["9" * 5000]])
def test_a_batch_is_parsed_as_its_lines_are(odd):
    records = [{"line": line} for line in ["1", "02", *odd]]
    options = {"pattern": r"^(y)?(?P<n>[\w-]*)$", "types": {"n": "int"}, "on_error": "skip"}
    whole = run_task("parse", [records], options=options)
    apart = run_task("parse", [[each] for each in records], options=options)
    assert whole.records[:2] == [{"n": 1}, {"n": 2}]
    assert (whole.records, whole.rejects) == (apart.records, apart.rejects)


def test_a_line_that_does_not_match_is_named():
    batch = Values([{"line": "1"}, {"line": "x"}], "app.log", range(7, 9))
    with pytest.raises(BadRecordError, match=r"app\.log:8: it does not match"):
        run_task("parse", [batch], options={"pattern": r"(?P<n>\d)"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either format"),
        ({"pattern": "(a)"}, "names no field"),
        ({"pattern": "(?P<a>"}, "not a regular expression"),
        ({"format": "combined", "types": {"byte": "int"}}, 'did you mean "bytes"'),
        ({"format": "combined", "extra": "status"}, "two fields"),
        ({"format": "json", "year": 2024}, "for format: syslog"),
        ({"format": "syslog", "timezone": "Paris"}, "no time zone"),
    ],
)
def test_mistaken_options(options, message):
    with pytest.raises(OptionError, match=message):
        parse("", **options)


def test_the_year_goes_by_the_age_of_the_file():
    lines = [{"line": f"{day} 12:00:00 web a: b"} for day in ("Dec 31", "Jan  1", "Feb 29")]
    batch = Values(lines, modified=datetime(2016, 3, 5, tzinfo=UTC).timestamp())
    records = run_task("parse", [batch[:1], batch[1:]], options={"format": "syslog"}).records
    assert [each["time"][:10] for each in records] == ["2015-12-31", "2016-01-01", "2016-02-29"]

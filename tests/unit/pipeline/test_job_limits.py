import time
from datetime import UTC, datetime

import pytest

from streamgrid.client.validation import load
from streamgrid.errors import ConfigError
from streamgrid.pipeline.job_limits import parse_max_rate, parse_max_time


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        patch.setattr(time, "time", lambda: utc("2027-01-10 12:00"))
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(("text", "rate"), [("20Mbit/s", 2.5e6), (1e4, 1e4), ("off", None)])
def test_a_plain_rate_holds_at_all_times(text, rate):
    schedule = parse_max_rate(text)
    assert {schedule.rate_at(hour * 3600.0) for hour in range(24)} == {rate}


@pytest.mark.parametrize(
    ("when", "rate"),
    [
        ("2027-01-11 06:59:59", 3e6),
        ("2027-01-11 07:00", 1e6),
        ("2027-01-11 18:00", None),
        ("2027-01-11 22:30", 3e6),
        ("2027-03-28 00:59:59", 3e6),
        ("2027-03-28 06:00", 1e6),  # summer time has begun
        ("2031-11-01 06:00", 3e6),
        ("2026-06-01 07:00", 1e6),  # a worker's clock is behind
    ],
)
def test_a_timetable_goes_by_the_users_clock_and_round_midnight(in_berlin, when, rate):
    schedule = parse_max_rate(" 19:00,off  8:00,1 MB/s 23:30,3MB/s")
    assert schedule.rate_at(utc(when)) == rate
    assert schedule.scaled(1 / 4).rate_at(utc(when)) == (rate and rate / 4)


def test_summer_time_begins_to_the_second(in_berlin):
    assert parse_max_rate("08:00,off").utc_offsets[1] == (utc("2027-03-28 01:00"), 7200)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a rate"),
        ("10M", "is not a rate"),
        ("0", "write off for no limit"),
        ("08:00,0 09:00,off", "could mean a pause"),
        ("512", "below the least rate"),
        ("24:00,off", "'24:00' is not a time of day"),
        ("Mon-08:00,off", "'Mon-08:00' is not a time of day"),
        ("08:00,off 8:00,1MB/s", "8:00 twice"),
        ("08:00,off 19:00", "'19:00' is not a time and a rate"),
        ("1MB/s 19:00,off", "'1MB/s' is not a time and a rate"),
        ("08:00,fast", "'fast' is not a rate"),
    ],
)
def test_a_bad_rate_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_max_rate(text)


def test_a_time_limit_is_a_duration_above_zero():
    assert parse_max_time("6h") == 6 * 3600
    with pytest.raises(ValueError, match="more than 0"):
        parse_max_time("0s")


def test_a_pipeline_file_has_both_limits_and_flags_override_them(write):
    keys = {"tasks": {"t": {"uses": "stdin"}, "u": {"uses": "stdout", "inputs": ["t"]}}}
    loaded = load(write("p.yaml", keys | {"max_rate": "1MB/s", "max_time": "1h"}), local=True)
    assert (loaded.spec.max_rate.rate_at(0), loaded.spec.max_time) == (1e6, 3600)
    spec = loaded.limited("off", None).spec
    assert (spec.max_rate.rate_at(0), spec.max_time) == (None, 3600)
    with pytest.raises(ConfigError, match=r"p.yaml:\d+: max_rate: 'fast' is not a rate"):
        load(write("p.yaml", keys | {"max_rate": "fast"}), local=True)

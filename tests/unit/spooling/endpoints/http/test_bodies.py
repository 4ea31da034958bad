"""What the bodies of requests become, and why some are refused."""

import gzip
import json
from functools import partial

import pytest

from streamgrid.records.timestamps import read_datetime
from streamgrid.spooling.endpoints.http import otlp
from streamgrid.spooling.endpoints.http.bodies import (
    MAX_BODY,
    MAX_RECORD,
    RefusalError,
    json_records,
    unpacked,
)

packed = partial(gzip.compress, mtime=0)  # or the ids of tests would differ between workers
LINES = '{"a":1.50}\n{"b":"é\u2028"}\n'


def refusal_of(decode, body):
    with pytest.raises(RefusalError) as refusal:
        decode(unpacked(body))
    return f"{refusal.value.status.value} {refusal.value}"


@pytest.mark.parametrize(
    "body",
    [
        LINES.encode(),
        LINES.encode()[:-1],
        LINES.replace("\n", "\r\n").encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n\r\n").encode(),
        LINES.replace("\n", "").encode(),  # as `curl -d @FILE` sends it
        '[\n {\n"a":1.50},\n {"b":\r\n"é\u2028"}\n][]'.encode(),
        packed(LINES[:5].encode()) + packed(LINES[5:].encode()),
    ],
)
def test_records_keep_their_spelling_however_they_are_laid_out(body):
    assert json_records(unpacked(body)) == LINES.encode()


def test_records_up_to_the_limit_are_taken_wherever_they_lie():
    sizes = [MAX_RECORD // 2 - 9, MAX_RECORD - 8, 0, MAX_RECORD - 8, MAX_RECORD - 8]
    body = b"".join(b'{"a":"%b"}\n' % (b"x" * size) for size in sizes)
    assert json_records(body) == json_records(body + b"\n") == body


REFUSED = {
    "400 line 3: the record is not valid JSON (expecting value)": b'{}\n\n{"a":}\n{}',
    "400 line 1: the record is not valid JSON (expecting ',' delimiter on line 2)": b'{"a":1\n{}',
    "400 line 2: the record is not valid JSON (unterminated string)": b'{}\n{"a":"b',
    "400 line 1: a record must be a JSON object": b"a=1&b=2",
    "400 line 2: a record must be a JSON object": b"[{},\n7]",
    "400 line 1: the array lacks a comma, or its end": b"[{},{}",
    "400 line 2: it is not valid UTF-8": b'{}\n{"a":"\xe9"}',
    "400 line 1: the record is nested over 64 deep": b'{"a":' + b"[" * 64 + b"]" * 64 + b"}",
    "400 line 2: the record is nested over 64 deep": b'\n{"a":' + b"[" * 200_000,
    "400 the body is gzip that is damaged or cut short": packed(b"{}")[:-3],
    "413 line 1: the record is over the limit of 1 MiB": b'{"a":"%b"}' % (b"x" * MAX_RECORD),
    "413 line 2: the record is over the limit of 1 MiB": b'\n{"a":"%b"}' % (b"x" * 3 * MAX_RECORD),
    "413 the unpacked body is over the limit of 20 MiB": packed(b" " * 2**20) * 21,
}


@pytest.mark.parametrize("expected", REFUSED)
def test_a_bad_body_is_refused_with_its_line(expected):
    assert len(REFUSED[expected]) < MAX_BODY
    assert refusal_of(json_records, REFUSED[expected]) == expected


def pairs(**values):
    return [{"key": key.replace("_", "."), "value": value} for key, value in values.items()]


def request_of(*logs, resource=(), **scope):
    by_scope = {"scope": scope, "logRecords": logs}
    whole = {"resourceLogs": [{"resource": {"attributes": resource}, "scopeLogs": [by_scope]}]}
    return json.dumps(whole).encode()


def test_a_log_record_is_flattened_and_loses_no_attribute():
    log = {
        "timeUnixNano": "1544712660300000001",
        "observedTimeUnixNano": 1544712661000000000,
        "severityNumber": 18,
        "traceId": "5B8EFFF798038103D269B633813FC60C",
        "body": {"stringValue": "failed"},
        "fromTheFuture": [1],
        "attributes": pairs(
            time={"intValue": "9007199254740993"},
            host={"boolValue": False},
            ratio={"doubleValue": "NaN"},
            list={"arrayValue": {"values": [{"doubleValue": 1}, {}, {"bytesValue": "AQ=="}]}},
            map={"kvlistValue": {"values": pairs(a={"intValue": 0})}},
        ),
    }
    resource = pairs(service_name={"stringValue": "shop"}, host={"stringValue": "web1"})
    body = request_of(log, resource=resource, name="db", attributes=pairs(pool={"intValue": 2}))
    record = json.loads(otlp.log_records(body))
    assert record == {
        "time": "2018-12-13T14:51:00.300000001Z",
        "observed_time": "2018-12-13T14:51:01.000000000Z",
        "severity": "ERROR",
        "severity_number": 18,
        "body": "failed",
        "trace_id": "5b8efff798038103d269b633813fc60c",
        "scope_name": "db",
        **dict.fromkeys(["event_name", "span_id", "flags", "scope_version"]),
        "attributes.time": 9007199254740993,
        "host": False,
        "ratio": "NaN",
        "list": [1.0, None, "AQ=="],
        "map": {"a": 0},
        "pool": 2,
        "service.name": "shop",
        "resource.host": "web1",
    }
    assert read_datetime(record["time"], None).timestamp() == 1544712660.3


def test_a_log_record_without_a_time_has_that_of_its_arrival(monkeypatch):
    monkeypatch.setattr(otlp.time, "time_ns", lambda: 10**9)
    log = {"timeUnixNano": "0", "attributes": None, "body": {"stringValue": "cut \ud83d"}}
    record = json.loads(otlp.log_records(request_of(log)))
    assert (record["time"], record["body"]) == ("1970-01-01T00:00:01.000000000Z", "cut \ud83d")


@pytest.mark.parametrize("body", [b"", b"{}", b'{"resourceLogs": [{}]}'])
def test_an_empty_request_for_logs_succeeds(body):
    assert otlp.log_records(body) == b""


def test_bad_requests_for_logs_are_refused(monkeypatch):
    def refusal(body):
        return refusal_of(otlp.log_records, body)

    assert refusal(b'{\n"resourceLogs": [}').startswith("400 line 2: the body is not valid JSON")
    assert "logRecords[1].timeUnixNano" in refusal(request_of({}, {"timeUnixNano": "noon"}))
    assert refusal(b'{"level": "info"}').startswith("400 the body has no resourceLogs")
    deep = {}
    for _ in range(64):
        deep = {"arrayValue": {"values": [deep]}}
    assert refusal(request_of({"body": deep})) == "400 a value is nested over 64 deep"
    monkeypatch.setattr(otlp, "MAX_FLATTENED", 2**20)
    repeated = request_of(*[{}] * 20, resource=pairs(a={"stringValue": "x" * 2**16}))
    assert refusal(repeated).startswith("413 the body, with the attributes in each record,")

"""Turns an OTLP request for logs, in its JSON encoding, into one flat record for each log record.

As the specification asks, unknown fields are ignored, null stands for a field's default, and a
64-bit number may be written as text.
"""

import json
import math
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Annotated, Any

import msgspec

from streamgrid.records.formats import json_lines
from streamgrid.spooling.endpoints.http.bodies import (
    MAX_DEPTH,
    MAX_RECORD,
    RefusalError,
    bad,
    is_too_deep,
    text_of,
    too_large,
)

MAX_OBJECTS = 10**6
MAX_FLATTENED = 64 * 2**20
"""Each record repeats the attributes of its resource, so a small request can make a great deal."""
_SEVERITIES = ("TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL")
_TOO_DEEP = f"a value is nested over {MAX_DEPTH} deep"
_Nanoseconds = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Value(_Message):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | None = None
    bytes_value: str | None = None
    array_value: "_Array | None" = None
    kvlist_value: "_Pairs | None" = None


class _Pair(_Message):
    key: str | None = None
    value: _Value | None = None


class _Array(_Message):
    values: list[_Value] | None = None


class _Pairs(_Message):
    values: list[_Pair] | None = None


class _Attributed(_Message):
    attributes: list[_Pair] | None = None


class _Scope(_Attributed):
    name: str | None = None
    version: str | None = None


class _LogRecord(_Attributed):
    time_unix_nano: _Nanoseconds | None = None
    observed_time_unix_nano: _Nanoseconds | None = None
    severity_number: int | None = None
    severity_text: str | None = None
    body: _Value | None = None
    event_name: str | None = None
    trace_id: str | None = None
    span_id: str | None = None
    flags: int | None = None


class _ScopeLogs(_Message):
    scope: _Scope | None = None
    log_records: list[_LogRecord] | None = None


class _ResourceLogs(_Message):
    resource: _Attributed | None = None
    scope_logs: list[_ScopeLogs] | None = None


class _Request(_Message):
    resource_logs: list[_ResourceLogs] | None = None


def log_records(body: bytes) -> bytes:
    """Returns JSON lines. Raises RefusalError."""
    if body.count(b"{") > MAX_OBJECTS:
        raise RefusalError(HTTPStatus(413), f"the body has over {MAX_OBJECTS:,} objects")
    lines = bytearray()
    try:
        for number, record in enumerate(_flattened(_parse(text_of(body)), time.time_ns()), 1):
            line = json_lines.write(record)
            if len(line) > MAX_RECORD:
                raise too_large(f"log record {number}", MAX_RECORD)
            if line.count(b"{") + line.count(b"[") > MAX_DEPTH and is_too_deep(record):
                raise bad(_TOO_DEEP)
            lines += line + b"\n"
            if len(lines) > MAX_FLATTENED:
                raise too_large("the body, with the attributes in each record,", MAX_FLATTENED)
    except RecursionError:
        raise bad(_TOO_DEEP) from None
    return bytes(lines)


def _parse(text: str) -> _Request:
    try:
        request = msgspec.json.decode(text.strip() or "{}", type=_Request, strict=False)
    except msgspec.ValidationError as error:
        raise bad(f"the body is not an OTLP request for logs: {error}") from None
    except msgspec.DecodeError:
        request = _parse_leniently(text)
    if request.resource_logs is None and text.strip(" \t\r\n{}") and '"resourceLogs"' not in text:
        # Were its fields merely ignored, the sender would be told that its records are safe.
        raise bad("the body has no resourceLogs; send records that are not OTLP to another path")
    return request


def _parse_leniently(text: str) -> _Request:
    """`json` names the line of a fault, and reads half a surrogate pair, as a cut string has."""
    try:
        return msgspec.convert(json.loads(text), _Request, strict=False)
    except json.JSONDecodeError as error:
        cause = error.msg.lower().removesuffix(" at").removesuffix(" starting")
        raise bad(f"line {error.lineno}: the body is not valid JSON ({cause})") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise bad(f"the body is not an OTLP request for logs: {error}") from None


def _flattened(request: _Request, now: int) -> Iterator[dict[str, Any]]:
    for by_resource in request.resource_logs or ():
        of_resource = _mapping((by_resource.resource or _Attributed()).attributes)
        for by_scope in by_resource.scope_logs or ():
            of_scope = _mapping((scope := by_scope.scope or _Scope()).attributes)
            for log in by_scope.log_records or ():
                record = _fields(log, scope, now)
                _add(record, _mapping(log.attributes), "attributes.")
                _add(record, of_scope, "scope.")
                _add(record, of_resource, "resource.")
                yield record


def _fields(log: _LogRecord, scope: _Scope, now: int) -> dict[str, Any]:
    observed, level = log.observed_time_unix_nano or now, log.severity_number or 0
    named_level = _SEVERITIES[(level - 1) // 4] if 1 <= level <= 24 else None
    return {
        "time": _iso(log.time_unix_nano or observed),
        "observed_time": _iso(observed),
        "severity": log.severity_text or named_level,
        "severity_number": level or None,
        "body": _plain(log.body),
        "event_name": log.event_name or None,
        "trace_id": (log.trace_id or "").lower() or None,
        "span_id": (log.span_id or "").lower() or None,
        "flags": log.flags or None,
        "scope_name": scope.name or None,
        "scope_version": scope.version or None,
    }


def _add(record: dict[str, Any], attributes: dict[str, Any], prefix: str) -> None:
    for name, value in attributes.items():
        while name in record:
            name = prefix + name
        record[name] = value


def _mapping(pairs: list[_Pair] | None) -> dict[str, Any]:
    return {pair.key or "": _plain(pair.value) for pair in pairs or ()}


def _plain(value: _Value | None) -> Any:
    if value is None:
        return None
    if value.array_value:
        return [_plain(each) for each in value.array_value.values or ()]
    if value.kvlist_value:
        return _mapping(value.kvlist_value.values)
    if (number := value.double_value) is not None:
        return number if math.isfinite(number) else json.dumps(number)
    scalars = value.string_value, value.bool_value, value.int_value, value.bytes_value
    return next((each for each in scalars if each is not None), None)


def _iso(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{fraction:09}Z", time.gmtime(seconds))

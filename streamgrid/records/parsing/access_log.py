"""The combined and common log formats of nginx and Apache."""

import re
from collections.abc import Sequence
from functools import lru_cache

from streamgrid.records.parsing.field_types import as_number
from streamgrid.records.parsing.patterns import QUOTED, Fields
from streamgrid.records.timestamps import Timestamps, as_text

FIELDS = (
    *("client", "user", "time", "method", "path", "protocol", "status", "bytes"),
    *("referer", "user_agent", "ident", "request", "extra"),
)

# An ident has no dot or colon, so a line that begins with a virtual host is not misread.
_LINE = (
    r"([^ ]++) ([^ .:]++) (.+?) \[(\d\d/\w\w\w/\d{4}:\d\d:\d\d):([0-5]\d)( [-+]\d{4})\] "
    r'"(QUOTED)" (\d{3}|-) (\d{1,19}|-)(?: "(QUOTED)" "(QUOTED)"|(?! "))(?: ++(.*+))?'
)
_ESCAPED = re.compile(_LINE.replace("QUOTED", QUOTED), re.ASCII).fullmatch
_PLAIN = re.compile(_LINE.replace("QUOTED", '[^"]*+'), re.ASCII).fullmatch
"""This is twice as fast, and as good for a line that has no backslash."""
_REQUEST = re.compile(r"([A-Z][A-Z_-]*+) (?:(.+) (HTTP/[\d.]++)|(/[^ ]*+))").fullmatch
_ESCAPE = re.compile(r'\\(["\\])|(?:\\x[0-9A-Fa-f]{2})+')
_EXTRA = re.compile(rf'"({QUOTED})" *|([^ ]+(?:(?:(?<=,)| :) [^ ]+)*) *')
"""nginx lists the upstream servers that it tried as `0.1, 0.2 : 0.3`."""
_timestamps = Timestamps()


def parse_combined(text: str) -> Fields:
    if "\r" in text:
        raise ValueError("it has a bare CR, which no server logs; end the lines with LF or CRLF")
    has_escapes = "\\" in text
    if not (found := _ESCAPED(text) if has_escapes else _PLAIN(text)):
        raise ValueError("it is not in the combined or common log format; others need a pattern")
    client, ident, user, minute, second, zone, request, status, size, referer, agent, extra = (
        found.groups()
    )
    parts = _REQUEST(request)
    method, path, protocol, bare_path = parts.groups() if parts else (None,) * 4
    fields = {
        "client": None if client == "-" else client,
        "user": None if user in ("-", '""') else user,
        "time": f"{_minute_in_utc(minute + zone)}{second}Z",
        "method": method,
        "path": path or bare_path,
        "protocol": protocol,
        "status": None if status == "-" else int(status),
        "bytes": None if size == "-" else int(size),
        "referer": None if referer == "-" else referer,
        "user_agent": None if agent == "-" else agent,
    }
    if has_escapes:
        for name in ("user", "path", "referer", "user_agent"):
            fields[name] = fields[name] and _unescaped(str(fields[name]))
    if ident != "-":
        fields["ident"] = ident
    if not parts and request != "-":
        fields["request"] = request
    if extra:
        fields["extra"] = extra
    return fields


def parse_with_extras(names: Sequence[str], text: str) -> Fields:
    """Gives names to the values at the end of the line. Those that are left stay in `extra`."""
    fields = parse_combined(text)
    rest = fields.pop("extra", "")
    for name in names:
        fields[name] = None
        if found := _EXTRA.match(rest):
            value, rest = found[2] or _unescaped(found[1]), rest[found.end() :]
            fields[name] = None if value == "-" else as_number(value)
    if rest:
        fields["extra"] = rest
    return fields


@lru_cache(1024)
def _minute_in_utc(text: str) -> str:
    return as_text(_timestamps(text)).removesuffix("00Z")


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(_character, text)


def _character(escape: re.Match[str]) -> str:
    """What is not printable text stays escaped, since a database may refuse it."""
    if escape[1]:
        return escape[1]
    text = bytes.fromhex(escape[0].replace("\\x", "")).decode(errors="surrogateescape")
    return text if text.isprintable() else escape[0]

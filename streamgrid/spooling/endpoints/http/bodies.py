"""Turns the body of a request into JSON lines, or refuses the whole of it."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from http import HTTPStatus
from io import BytesIO

import msgspec

MAX_BODY = 20 * 2**20
MAX_RECORD = 2**20
MAX_DEPTH = 64
"""A record that has been acknowledged must be one that every later task can read."""
_GZIP = b"\x1f\x8b"
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
_decode_line = msgspec.json.Decoder(dict).decode


class RefusalError(Exception):
    """Nothing of the request was taken. The message is for its sender."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def bad(problem: str) -> RefusalError:
    return RefusalError(HTTPStatus.BAD_REQUEST, problem)


def too_large(what: str, limit: int) -> RefusalError:
    return RefusalError(HTTPStatus(413), f"{what} is over the limit of {limit // 2**20} MiB")


def unpacked(body: bytes) -> bytes:
    """No JSON begins as gzip does, so this need not rely on a header."""
    if not body.startswith(_GZIP):
        return body
    try:
        with gzip.GzipFile(fileobj=BytesIO(body)) as file:
            body = file.read(MAX_BODY + 1)
    except (OSError, EOFError, zlib.error):
        raise bad("the body is gzip that is damaged or cut short") from None
    if len(body) > MAX_BODY:
        raise too_large("the unpacked body", MAX_BODY)
    return body


def text_of(body: bytes) -> str:
    encoding = json.detect_encoding(body).removesuffix("-sig")
    try:
        return body.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = body[: error.start].decode(encoding, "replace").count("\n") + 1
        raise bad(f"line {line}: it is not valid {encoding.upper()}") from None


def is_too_deep(value: object, room: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not room or any(is_too_deep(item, room - 1) for item in items)


def json_records(body: bytes) -> bytes:
    """Takes any series of objects and arrays of objects, and keeps each record as it is spelt."""
    if _is_plain_lines(body):
        return body.removesuffix(b"\n") + b"\n"
    lines = bytearray()
    for record in _Scanner(text_of(body)).records():
        lines += record
        lines += b"\n"
    return bytes(lines)


def _is_plain_lines(body: bytes) -> bool:
    """Most bodies are, and to see that is several times quicker than to scan them."""
    try:
        for line in BytesIO(body):
            if len(line) > MAX_RECORD or line.count(b"{") + line.count(b"[") > MAX_DEPTH:
                return False
            _decode_line(line)
    except (msgspec.DecodeError, ValueError):
        return False
    return bool(body) and b"\r" not in body


class _Scanner:
    """It decodes within a window, so that a huge value is refused before it fills the memory."""

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._window, self._window_at = text[: 2 * MAX_RECORD], 0

    def records(self) -> Iterator[bytes]:
        while self._peek():
            if not self._skip("["):
                yield self._record()
            elif not self._skip("]"):
                yield self._record()
                while self._skip(","):
                    yield self._record()
                if not self._skip("]"):
                    raise bad(f"{self._line(self._at)}: the array lacks a comma, or its end")

    def _peek(self) -> str:
        space = _SPACE.match(self._text, self._at)
        assert space
        self._at = space.end()
        return self._text[self._at : self._at + 1]

    def _skip(self, mark: str) -> bool:
        is_next = self._peek() == mark
        self._at += is_next
        return is_next

    def _record(self) -> bytes:
        is_object, start = self._peek() == "{", self._at
        if not is_object:
            raise bad(f"{self._line(start)}: a record must be a JSON object")
        if start - self._window_at > MAX_RECORD // 2:
            self._window, self._window_at = self._text[start : start + 2 * MAX_RECORD], start
        try:
            value, end = _decode(self._window, start - self._window_at)
        except json.JSONDecodeError as error:
            raise self._explain(error) from None
        except RecursionError:
            raise self._too_deep() from None
        text = self._text[start : self._window_at + end]
        record = text.replace("\n", "").replace("\r", "").encode()  # no string has these bare
        if len(record) > MAX_RECORD:
            raise self._too_large()
        if text.count("{") + text.count("[") > MAX_DEPTH and is_too_deep(value):
            raise self._too_deep()
        self._at += len(text)
        return record

    def _explain(self, error: json.JSONDecodeError) -> RefusalError:
        at, is_cut = self._window_at + error.pos, len(self._window) == 2 * MAX_RECORD
        if at - self._at > MAX_RECORD or (is_cut and error.msg.startswith("Unterminated")):
            return self._too_large()
        cause = error.msg.lower().removesuffix(" at").removesuffix(" starting")
        begins, breaks = self._line(self._at), self._line(at)
        where = "" if breaks == begins else f" on {breaks}"
        return bad(f"{begins}: the record is not valid JSON ({cause}{where})")

    def _too_large(self) -> RefusalError:
        return too_large(f"{self._line(self._at)}: the record", MAX_RECORD)

    def _too_deep(self) -> RefusalError:
        return bad(f"{self._line(self._at)}: the record is nested over {MAX_DEPTH} deep")

    def _line(self, at: int) -> str:
        number = self._text.count("\n", 0, at) + 1
        return f"line {number}"

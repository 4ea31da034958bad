"""Turns what one TCP sender sends into whole lines.

A syslog sender may put a length before each message (RFC 6587) in place of a newline after it. Some
syslog and GELF senders end each message with a NUL. The first bytes show which framing is in use.
"""

import re
from collections.abc import Callable

from streamgrid.units import format_size

MAX_LINE = 2**20
_COUNT = re.compile(rb"[\r\n]*([1-9][0-9]{0,8}) (?=<[0-9]{1,3}>)")
_COUNT_BEGUN = re.compile(rb"[\r\n]*(?:[1-9][0-9]{0,8}(?: (?:<[0-9]{0,3})?)?)?")
_MESSAGE = re.compile(rb'<[0-9]{1,3}>|\{\s*"')
_NUL = re.compile(rb"\n?\0+")
_TOO_LONG = f"it left out a line of over {format_size(MAX_LINE)}"


class Framing:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._rest = bytearray()
        self._counts: bool | None = None
        self._nul_ends = False
        self._is_skipping = False
        self._to_skip = 0

    def feed(self, data: bytes) -> bytes:
        self._rest += data
        if self._counts is None:
            if b"\n" not in self._rest and _COUNT_BEGUN.fullmatch(self._rest):
                return b""
            self._counts = self._rest[:1].isdigit() and bool(_COUNT.match(self._rest))
        messages = self._counted() if self._counts else b""
        return messages if self._counts else messages + self._ended()

    def finish(self) -> bytes:
        """Returns what is left once the sender has closed its connection."""
        if not self._counts:
            return self.feed(b"\n") if self._rest else b""
        if not self._rest.strip():
            return b""
        self._warn("a sender closed in the middle of a message, which is passed on as it is")
        count = _COUNT.match(self._rest)
        return as_line(self._rest[count.end() if count else 0 :])

    def _counted(self) -> bytes:
        rest, lines = self._rest, []
        at = min(self._to_skip, len(rest))
        self._to_skip -= at
        while count := _COUNT.match(rest, at):
            end = count.end() + int(count[1])
            if int(count[1]) > MAX_LINE:
                self._warn(_TOO_LONG)
                self._to_skip = max(0, end - len(rest))
            elif end > len(rest):
                break
            else:
                lines.append(as_line(rest[count.end() : end]))
            at = min(end, len(rest))
        else:
            if len(rest) - at > MAX_LINE or not _COUNT_BEGUN.fullmatch(rest, at):
                self._warn("a sender's syslog messages lost their counts, so it is read by lines")
                self._counts = False
        del rest[:at]
        return b"".join(lines)

    def _ended(self) -> bytes:
        rest = self._rest
        self._nul_ends = self._nul_ends or bool(_MESSAGE.match(rest))
        if self._nul_ends and b"\0" in rest:
            rest[:] = _NUL.sub(b"\n", rest)
        end = rest.find(b"\n")
        if not self._is_skipping and (len(rest) if end < 0 else end) > MAX_LINE:
            self._warn(_TOO_LONG)
            self._is_skipping = True
        if self._is_skipping:
            self._is_skipping = end < 0
            del rest[: end + 1 or len(rest)]
        lines = bytes(rest[: rest.rfind(b"\n") + 1])
        del rest[: len(lines)]
        return lines


def as_line(message: bytes | bytearray) -> bytes:
    """A newline within the message is escaped as rsyslog does it."""
    return bytes(message).removesuffix(b"\n").replace(b"\n", b"#012") + b"\n"

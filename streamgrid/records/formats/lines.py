"""A stream of bytes as numbered lines in UTF-8, however it is cut, and in bounded memory."""

import codecs
import re
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

from streamgrid.errors import TaskError
from streamgrid.records.batch import Reject
from streamgrid.units import format_size

_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_COMPRESSED = {
    b"\x1f\x8b": ("gzip", "gz"),
    b"\x28\xb5\x2f\xfd": ("zstd", "zst"),
    b"\xfd7zXZ\0": ("xz", "xz"),
    **{b"BZh%d1AY&SY" % level: ("bzip2", "bz2") for level in range(1, 10)},
}
_UNREADABLE = {
    b"\x04\x22\x4d\x18": "lz4",
    b"PK\x03\x04": "zip",
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"\x1f\x9d": "compress",
}
_COUNTED = re.compile(rb"([1-9][0-9]{0,8}) (?=<[0-9]{1,3}>)")
_NULS = re.compile(rb"\0{4,}")
_LONG_RUN = 256
"""A shorter run of NULs within a line may be the padding of a field."""
EXCERPT = 1024
_SPOIL = "streamgrid.spoil"
"""Turns bytes that will not decode into invalid UTF-8, so that only their line is refused."""
codecs.register_error(_SPOIL, lambda error: ("\udcff", getattr(error, "end", 0)))


class Lines(NamedTuple):
    items: list[bytes]
    """The lines with their ends. The last line of the stream is given one."""
    numbers: Sequence[int]
    rejects: list[Reject]
    text: bytes | None = None
    """All the lines, joined, if they have no carriage return."""
    cut: Sequence[tuple[int, bool]] = ()
    """The number of each line that was too long, and whether it had an odd number of quotes."""


class Splitter:
    """With `any_end`, a carriage return ends a line by itself too.

    encoding   the encoding, once a byte-order mark, which overrules the option, has been looked for
    decoder    the state of the decoder of an encoding other than UTF-8
    rest       the unfinished line
    overlong   that line is past the limit, and `rest` is only its beginning
    line       its number
    nuls       how many NULs came last of all, which may be the start of a run
    """

    def __init__(
        self, source: str, encoding: str, limit: int, saved: dict[str, Any], *, any_end: bool
    ) -> None:
        self.source, self._encoding, self._limit = source, encoding, limit
        self._any_end = any_end
        self.warnings: list[str] = []
        """The warnings of the latest `feed`."""
        self._saved = saved
        saved.setdefault("rest", b"")
        saved.setdefault("line", 1)

    @property
    def not_text(self) -> str:
        encoding = self._saved["encoding"].upper()
        return f"it is not valid {encoding}; set encoding, as in cp1252 or latin-1"

    def feed(self, data: bytes, *, last: bool = False) -> Lines:
        saved = self._saved
        data, self.warnings = self.as_utf8(data, last), []
        if b"\0" in data or "nuls" in saved:
            data = self._without_holes(data, last)
        rest, first = saved["rest"], saved["line"]
        has_return = b"\r" in data or b"\r" in rest
        if self._any_end and has_return:
            items = (rest + data).splitlines(keepends=True)
        else:
            items = BytesIO(data).readlines() or [b""]
            items[0] = rest + items[0]
        if last and items[-1] and not items[-1].endswith(b"\n"):
            items[-1] += b"\n"
        saved["rest"] = b"" if items[-1].endswith(b"\n") else items.pop()
        saved["line"] += len(items)
        if first == 1 and items:
            self._refuse_wide_text(items[0])
            self._refuse_counted_syslog(items[0])
        text = None
        if len(items) > 1 and not (has_return or last):  # far quicker than joining them
            text = rest + memoryview(data)[: len(data) - len(saved["rest"])]
        lines = Lines(items, range(first, saved["line"]), [], text)
        if saved.get("overlong") or len(rest) + len(data) > self._limit:
            return self._without_overlong(lines)
        return lines

    def _without_holes(self, data: bytes, last: bool) -> bytes:
        """A crash or a truncation leaves NULs in place of text, and a new line begins after."""
        saved, dropped = self._saved, 0
        earlier = saved.pop("nuls", 0)
        data = bytes(min(earlier, _LONG_RUN)) + data
        earlier = max(0, earlier - _LONG_RUN)
        if not last and data.endswith(b"\0"):
            text = data.rstrip(b"\0")
            saved["nuls"], data = len(data) - len(text) + (0 if text else earlier), text

        def mend(run: re.Match[bytes]) -> bytes:
            nonlocal dropped
            before = data[run.start() - 1 : run.start()] if run.start() else saved["rest"][-1:]
            starts_line = before in (b"", b"\n", b"\r")
            if not starts_line and len(run[0]) < _LONG_RUN:
                return run[0]
            dropped += len(run[0]) + (0 if run.start() else earlier)
            return b"" if starts_line else b"\n"

        mended = _NULS.sub(mend, data)
        if dropped:
            self.warnings.append(
                f"{self.source} has {dropped:,} NULs in place of text, at line {saved['line']:,} "
                "or later, which are passed over"
            )
        return mended

    def _without_overlong(self, lines: Lines) -> Lines:
        saved, items, numbers, cut = self._saved, [], [], []
        reason = f"the line is longer than {format_size(self._limit)}; raise max_record"
        for number, item in zip(lines.numbers, lines.items, strict=True):
            if saved.pop("overlong", False) or len(item.rstrip(b"\r\n")) > self._limit:
                excerpt = item[: min(EXCERPT, self._limit)]
                lines.rejects.append(Reject(reason, excerpt, self.source, number))
                cut.append((number, item.count(b'"') % 2 == 1))
            else:
                items.append(item)
                numbers.append(number)
        if len((rest := saved["rest"]).rstrip(b"\r")) > self._limit or saved.get("overlong"):
            head, tail = rest[:EXCERPT], rest[EXCERPT:]
            odd_quote = b'"' * (tail[:-1].count(b'"') % 2)
            saved.update(overlong=True, rest=head + odd_quote + tail[-1:])
        return Lines(items, numbers, lines.rejects, cut=cut)

    def as_utf8(self, data: bytes, last: bool) -> bytes:
        """The first step of `feed`, for input that is not cut at its lines."""
        saved = self._saved
        if "encoding" not in saved:
            data = saved.pop("head", b"") + data
            telling = (*_MARKS, *_COMPRESSED, *_UNREADABLE)
            if not last and any(each.startswith(data) for each in telling):
                saved["head"] = data
                return b""
            self._refuse_compressed(data)
            mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
            saved["encoding"] = _MARKS.get(mark) or codecs.lookup(self._encoding).name
            data = data[len(mark) :]
        if saved["encoding"] in ("utf-8", "utf-8-sig"):
            return data
        decoder = codecs.getincrementaldecoder(saved["encoding"])(_SPOIL)
        if "decoder" in saved:
            decoder.setstate(saved["decoder"])
        try:
            text: str = decoder.decode(data, last)
        except UnicodeError as error:
            raise TaskError(f"{self.source}: {error}; check encoding") from None
        saved["decoder"] = decoder.getstate()
        return text.encode(errors="surrogatepass")

    def _refuse_compressed(self, head: bytes) -> None:
        for magic, (codec, suffix) in _COMPRESSED.items():
            if head.startswith(magic):
                raise TaskError(
                    f"{self.source} is compressed with {codec}; end the file's name in "
                    f".{suffix}, or put a decompress task before decode"
                )
        for magic, tool in _UNREADABLE.items():
            if head.startswith(magic):
                raise TaskError(
                    f"{self.source} is packed with {tool}, which cannot be read; unpack it "
                    "first, as with an exec task, or use gzip, zstd, xz or bzip2"
                )

    def _refuse_counted_syslog(self, line: bytes) -> None:
        if (count := _COUNTED.match(line)) and _COUNTED.match(line, count.end() + int(count[1])):
            raise TaskError(
                f"{self.source} is syslog with a count before each message, and no line ends; "
                "receive it with tcp.listen and forever: true, which makes a line of each"
            )

    def _refuse_wide_text(self, line: bytes) -> None:
        """Most UTF-16 is valid UTF-8 too, so no later check would notice."""
        even, odd = line[0:16:2], line[1:16:2]
        for order, zeros, letters in (("le", odd, even), ("be", even, odd)):
            if zeros and not any(zeros) and all(letters):
                raise TaskError(
                    f"{self.source} looks like UTF-16 without a byte-order mark; "
                    f"set encoding: utf-16-{order}"
                )

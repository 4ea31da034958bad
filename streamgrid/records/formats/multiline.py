"""Joins lines into events, such as a message with its stack trace, in bounded memory."""

import re
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from streamgrid.records.batch import Reject
from streamgrid.records.formats.lines import EXCERPT, Lines
from streamgrid.units import format_size


@dataclass(frozen=True)
class Joiner:
    """An event is whole only once the next begins, so the latest waits in `saved`.

    text       the lines of that event, each with a plain line feed at its end
    line       the number of its first line
    overlong   the event is past the limit, and `text` is only its beginning
    """

    start: re.Pattern[str]
    source: str
    limit: int
    saved: dict[str, Any]

    def feed(self, lines: Lines, *, last: bool) -> Lines:
        """Each item of the result is an event. A line that was too long spoils its whole event."""
        numbers: list[int] = []
        whole, starts = Lines([], numbers, []), self.start.search
        cut = [(each.line, each.record) for each in lines.rejects]
        too_long = {number for number, _ in cut}
        every = sorted([*zip(lines.numbers, lines.items, strict=True), *cut], key=itemgetter(0))
        for number, item in every:
            line = item.removesuffix(b"\n").removesuffix(b"\r")
            if starts(line.decode(errors="replace")):
                self._release(whole, numbers)
            if not self.saved:
                self.saved.update(text=bytearray(), line=number)
            self._add(line, number in too_long)
        if last:
            self._release(whole, numbers)
        return whole

    def _add(self, line: bytes, is_cut: bool) -> None:
        if "overlong" in self.saved:
            return
        text = self.saved["text"]
        text += line + b"\n"
        if is_cut or len(text) - 1 > self.limit:
            self.saved["overlong"] = True
            del text[min(EXCERPT, self.limit) :]

    def _release(self, whole: Lines, numbers: list[int]) -> None:
        if not self.saved:
            return
        text, number = bytes(self.saved.pop("text")), self.saved.pop("line")
        if self.saved.pop("overlong", False):
            reason = (
                f"the lines from here to the next start are longer than {format_size(self.limit)}; "
                "check multiline.start, or raise max_record"
            )
            whole.rejects.append(Reject(reason, text, self.source, number))
        else:
            whole.items.append(text.rstrip(b"\n") + b"\n")
            numbers.append(number)

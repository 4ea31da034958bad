"""The units in which a live stream is dropped, and how text is cut into them.

These state keys are a stored format.

line   the unfinished line
head   the start of the input, for as long as it may turn out to be MPEG-TS
"""

from typing import Any, NamedTuple

from streamgrid.errors import TaskError
from streamgrid.records.formats.options import MAX_RECORD
from streamgrid.tasks import mpegts

_PIECE = 4096
_CUT_AT_KEYFRAMES = "set cut_at: keyframes (--cut-at keyframes)"


class Piece(NamedTuple):
    data: bytes
    lead_in: bytes | None
    """What a consumer must be sent to begin here after a gap, or None if it cannot begin here."""


class Lines:
    """Gathers the whole lines of each batch into small pieces."""

    def __init__(self, state: dict[str, Any]) -> None:
        if "line" not in state:
            state.update(line=bytearray(), head=b"")
        self._state = state
        self._line: bytearray = state["line"]

    def feed(self, data: bytes) -> list[Piece]:
        if "head" in self._state:
            self._refuse_video(data)
        pieces = []
        if end := data.rfind(b"\n") + 1:
            pieces = _gather(bytes(self._line) + data[:end])
            self._line.clear()
        self._line += data[end:]
        if max([len(self._line), *(len(each) - 1 for each in pieces)]) >= MAX_RECORD:
            raise TaskError(
                f"its input is not text, since it has no newline in {MAX_RECORD >> 20}MiB; "
                f"if it is video, {_CUT_AT_KEYFRAMES}"
            )
        return [Piece(each, b"") for each in pieces]

    def finish(self) -> list[Piece]:
        """Returns an unfinished last line. A second call returns none."""
        line = bytes(self._line)
        self._line.clear()
        return [Piece(line, b"")] if line else []

    def _refuse_video(self, data: bytes) -> None:
        """The sync byte is a G, so text is told from video by having no zero byte."""
        head = (self._state.pop("head") + data)[: mpegts.SYNC_SPAN]
        if mpegts.IN_SYNC.match(head) and 0 in head:
            raise TaskError(f"its input is MPEG-TS video, and not lines; {_CUT_AT_KEYFRAMES}")
        if len(head) < mpegts.SYNC_SPAN and set(head[:: mpegts.PACKET]) <= {mpegts.SYNC}:
            self._state["head"] = head


def _gather(lines: bytes) -> list[bytes]:
    pieces, at = [], 0
    while at < len(lines):
        end = lines.rfind(b"\n", at, at + _PIECE) + 1 or lines.index(b"\n", at) + 1
        pieces.append(lines[at:end])
        at = end
    return pieces

"""Cuts MPEG-TS into segments that each decode alone. These state keys are a stored format.

rest        the packets of the next segment
partial     the start of an incomplete packet
offset      the offset of that packet in the stream
pat, pmt    the latest tables, with which each segment opens
begun       whether any video has come, so that the first segment has some
unfinished  by packet id: how much of an audio frame or the like has yet to come, and its packets
candidate   a frame that may begin a segment: `at` in rest, `pts`, `flagged`, and `head` until
            that has shown it to be a key frame
unfit       how many candidates since the last cut were `flagged` as key frames, but were unusable
warned      whether the task has warned of those
"""

from collections.abc import Callable
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.tasks import mpegts
from streamgrid.tasks.mpegts import MAX_HEAD, PACKET, REMUX

_MAX_FRAME = 2**17
_MANY_UNFIT = 3
_UNFIT = "depend on earlier frames (open GOPs or intra refresh)"
_CLOSE_THEM = "encode it with closed GOPs, or remove segment to run one command on all of it"


class KeyFrames:
    """A segment starts at a key frame only if no later frame can be shown before it.

    Such a frame, in an open GOP, is predicted from the segment before, and would be dropped.
    """

    def __init__(self, state: dict[str, Any], size: int, warn: Callable[[str], None]) -> None:
        if "offset" not in state:
            state.update(partial=b"", offset=0, pat=b"", pmt=b"", begun=False)
            state.update(unfinished={}, candidate=None, unfit=0, warned=False)
        self._state, self._size, self._warn = state, size, warn
        self._rest: bytearray = state["rest"]
        self._segments: list[bytes] = []
        self._program = mpegts.Program(state)

    def feed(self, data: bytes) -> list[bytes]:
        state = self._state
        data = state["partial"] + data
        whole = len(data) - len(data) % PACKET
        for at in range(0, whole, PACKET):
            try:
                self._take(data[at : at + PACKET])
            except IndexError:
                problem = f"its input is not MPEG-TS at byte {state['offset'] + at}"
                raise TaskError(f"{problem}; {REMUX}") from None
        state["partial"], state["offset"] = data[whole:], state["offset"] + whole
        segments, self._segments = self._segments, []
        return segments

    def finish(self) -> list[bytes]:
        state = self._state
        if state["partial"]:
            raise TaskError(f"its input ends within an MPEG-TS packet, at byte {state['offset']}")
        if not state["pmt"]:
            raise TaskError(f"its input has no MPEG-TS tables, and so no video; {REMUX}")
        for pid in list(state["unfinished"]):
            self._rest += state["unfinished"].pop(pid)[1]
        return [self._cut(len(self._rest))] if self._rest else []

    def why_uncut(self) -> str:
        if self._state["unfit"]:
            return f"its key frames {_UNFIT}; {_CLOSE_THEM}"
        return f"it has no key frame at which a decoder could start; {_CLOSE_THEM}"

    def _take(self, packet: bytes) -> None:
        if packet[0] != mpegts.SYNC:
            raise IndexError
        pid, starts = (packet[1] & 0x1F) << 8 | packet[2], bool(packet[1] & 0x40)
        if pid == self._program.video:
            if starts or self._state["candidate"]:
                self._watch_video(packet, starts)
            self._rest += packet
        elif pid in (mpegts.PAT, self._program.map_pid):
            if starts:
                self._read_table(pid, packet)
        elif pid != mpegts.NULL:
            self._keep_whole(pid, packet, starts)

    def _read_table(self, pid: int, packet: bytes) -> None:
        streams = self._state["pmt"][12:]
        self._program.read(pid, packet)
        if streams not in (b"", self._state["pmt"][12:]):
            raise TaskError(f"the streams of its input change on the way; {REMUX}")

    def _keep_whole(self, pid: int, packet: bytes, starts: bool) -> None:
        """Other streams' frames are interleaved with the video, and must not be cut in two."""
        unfinished, data = self._state["unfinished"], mpegts.payload(packet)
        missing, packets = unfinished.pop(pid, (0, b""))
        if starts:
            self._rest += packets
            missing, packets = mpegts.pes_size(data), b""
        if missing > len(data) and len(packets) < _MAX_FRAME:
            unfinished[pid] = missing - len(data), packets + packet
        else:
            self._rest += packets + packet

    def _watch_video(self, packet: bytes, starts: bool) -> None:
        state, rest, data = self._state, self._rest, mpegts.payload(packet)
        if starts:
            times = mpegts.times(data)
            if state["candidate"]:
                self._judge(state["candidate"], times)
            if times and state["begun"] and not state["candidate"] and len(rest) >= self._size:
                state["candidate"] = {"at": len(rest), "pts": times[0], "head": b""}
                state["candidate"]["flagged"] = mpegts.is_flagged_as_key(packet)
            state["begun"] = True
        if (candidate := state["candidate"]) and candidate["head"] is not None:
            candidate["head"] += data
            if is_key := mpegts.is_key_frame(candidate["head"], self._program.codec):
                candidate["head"] = None
            elif is_key is False or len(candidate["head"]) > MAX_HEAD:
                self._pass_over()

    def _judge(self, candidate: dict[str, Any], later: tuple[int, int] | None) -> None:
        """No frame is shown before it is decoded, so a late enough `dts` settles the matter."""
        shown_at, is_key = candidate["pts"], candidate["head"] is None
        if not (is_key and later) or mpegts.is_before(later[0], shown_at):
            self._pass_over()
        elif not mpegts.is_before(later[1], shown_at):
            self._segments.append(self._cut(candidate["at"]))

    def _pass_over(self) -> None:
        state = self._state
        state["candidate"], state["unfit"] = None, state["unfit"] + state["candidate"]["flagged"]
        if state["unfit"] == _MANY_UNFIT and not state["warned"]:
            self._warn(f"some of the video's key frames {_UNFIT}, so segments are larger")
            state["warned"] = True

    def _cut(self, end: int) -> bytes:
        state, packets = self._state, self._rest[:end]
        del self._rest[:end]
        state.update(candidate=None, unfit=0)
        return mpegts.tables(state["pat"], state["pmt"], mpegts.pids_in(packets)) + packets

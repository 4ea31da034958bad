"""Cuts MPEG-TS into frames, so that a gap harms none of those that are delivered.

These state keys are a stored format.

rest        the packets of the next piece
partial     the input that is not yet known to be a whole packet
skipped     how many bytes have been passed over in search of a packet, or None when in sync
pat, pmt    the latest tables
counters    by packet id: the continuity counter of the last packet before `rest`
unfinished  by packet id: how much of an audio frame or the like has yet to come, and its place
has_video   whether `rest` has any
padded      whether the latest packet of video had room to spare
pads_ends   whether this muxer pads only the last packet of a frame, or None until that shows
keyless     how many frames have come since the last at which a consumer could begin
unfit       how many since the last true key frame were only flagged as one
warned      the troubles of which the task has warned
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from streamgrid.errors import TaskError
from streamgrid.tasks import mpegts
from streamgrid.tasks.live.pieces import Piece
from streamgrid.tasks.mpegts import MAX_HEAD, PACKET, REMUX

_MAX_PIECE = 4 * 2**20
_MAX_WITHOUT_VIDEO = 2**18
_MAX_SKIPPED_AT_FIRST, _MAX_SKIPPED = 2**13, 4 * 2**20
_MANY_UNFIT, _MANY_KEYLESS = 2, 400
_NOT_MPEG_TS = f"its input is not MPEG-TS; {REMUX}, or for text set cut_at: lines (--cut-at lines)"
_NO_TABLES = f"its input has no MPEG-TS tables, and so no video; {REMUX}"
_WARNINGS = {
    "sync": "some of its input is not whole MPEG-TS packets, and is left out",
    "unfit": (
        "the video's key frames do not stand alone (open GOPs, intra refresh or no headers), so "
        "the picture is damaged for a moment after a gap; encode it with closed GOPs, as "
        "ffmpeg's -c:v libx264 -g 30 does"
    ),
    "keyless": (
        f"the video has had no key frame in {_MANY_KEYLESS} frames, and after a gap it can go on "
        "only at one; have the encoder make one every second, as with ffmpeg's -g 30"
    ),
}


class Frames:
    """A piece is one frame of video, with whatever came before it or in the middle of it.

    A frame does not state its size, so it is whole when the next begins. Most muxers show it a
    frame sooner, by padding its last packet. Packets stay in order, except that an audio frame
    which a cut would divide goes wholly into the later piece.
    """

    def __init__(self, state: dict[str, Any], warn: Callable[[str], None]) -> None:
        if "rest" not in state:
            state.update(rest=bytearray(), partial=b"", skipped=0, pat=b"", pmt=b"")
            state.update(counters={}, unfinished={}, has_video=False, padded=False, pads_ends=None)
            state.update(keyless=0, unfit=0, warned=[])
        self._state, self._warn = state, warn
        self._rest: bytearray = state["rest"]
        self._program = mpegts.Program(state)
        self._pieces: list[Piece] = []

    def feed(self, data: bytes) -> list[Piece]:
        state = self._state
        data, at = state["partial"] + data, 0
        while at + PACKET <= len(data):
            if state["skipped"] is None and data[at] == mpegts.SYNC:
                self._take(data[at : (at := at + PACKET)])
                continue
            at = self._find_sync(data, at)
            if state["skipped"] is not None:
                break
        state["partial"] = data[at:]
        return self._release()

    def finish(self) -> list[Piece]:
        """Returns all that is left, whole or not. A second call returns none."""
        state = self._state
        if not state["pmt"] and (self._rest or state["partial"]):
            raise TaskError(_NO_TABLES if self._rest else _NOT_MPEG_TS)
        state["unfinished"].clear()
        self._cut()
        if partial := state["partial"]:
            self._pieces.append(Piece(partial, None))
            state["partial"] = b""
        return self._release()

    def _release(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _find_sync(self, data: bytes, at: int) -> int:
        """Returns the place of the next packet, or else the first where one may yet prove to be."""
        state, found = self._state, mpegts.IN_SYNC.search(data, at)
        end = found.start() if found else max(at, len(data) - mpegts.SYNC_SPAN + 1)
        skipped = (state["skipped"] or 0) + end - at
        if skipped > (_MAX_SKIPPED if state["pmt"] else _MAX_SKIPPED_AT_FIRST):
            raise TaskError(_NOT_MPEG_TS)
        if skipped and state["pmt"]:
            self._warn_once("sync")
        state["skipped"] = None if found else skipped
        return end

    def _take(self, packet: bytes) -> None:
        pid, starts = (packet[1] & 0x1F) << 8 | packet[2], bool(packet[1] & 0x40)
        if pid == self._program.video and packet[3] & 0x10:
            self._take_video(packet, starts)
        else:
            if pid not in (mpegts.PAT, self._program.map_pid):
                self._watch_other(pid, packet, starts)
            elif starts:
                self._read_table(pid, packet)
            self._rest += packet
        if len(self._rest) > _MAX_WITHOUT_VIDEO:
            self._limit_size()

    def _take_video(self, packet: bytes, starts: bool) -> None:
        state = self._state
        if state["padded"] and state["pads_ends"] is not False:
            state["pads_ends"] = starts
        if starts and state["has_video"]:
            self._cut()
        self._rest += packet
        state["has_video"], state["padded"] = True, mpegts.is_padded(packet)
        if state["padded"] and state["pads_ends"]:
            self._cut()

    def _watch_other(self, pid: int, packet: bytes, starts: bool) -> None:
        unfinished, data = self._state["unfinished"], mpegts.payload(packet)
        missing, at = unfinished.pop(pid, (0, 0))
        if starts:
            missing, at = mpegts.pes_size(data), len(self._rest)
        if missing > len(data):
            unfinished[pid] = missing - len(data), at

    def _read_table(self, pid: int, packet: bytes) -> None:
        program, video = self._program, self._program.video
        with suppress(IndexError):  # A damaged table is soon repeated.
            program.read(pid, packet)
        if program.video != video:
            self._state["unfinished"].pop(program.video, None)
            self._state["has_video"] |= program.video in mpegts.pids_in(self._rest)

    def _limit_size(self) -> None:
        if not self._state["pmt"]:
            if len(self._rest) > _MAX_PIECE:
                raise TaskError(_NO_TABLES)
        elif len(self._rest) > _MAX_PIECE or not self._state["has_video"]:
            self._cut()

    def _cut(self) -> None:
        state = self._state
        if data := self._take_finished():
            can_begin = state["has_video"] and self._can_begin_at(data)
            lead_in = self._program.lead_in(state["counters"]) if can_begin else None
            self._pieces.append(Piece(data, lead_in))
            state["counters"].update(mpegts.counters_in(data))
        state["has_video"] = False

    def _take_finished(self) -> bytes:
        """Empties `rest` of all but the packets of unfinished audio frames."""
        unfinished, packets = self._state["unfinished"], bytes(self._rest)
        self._rest.clear()
        if not unfinished:
            return packets
        finished = bytearray()
        for at in range(0, len(packets), PACKET):
            pid = mpegts.pid_at(packets, at + 1)
            is_held = pid in unfinished and at >= unfinished[pid][1]
            (self._rest if is_held else finished).extend(packets[at : at + PACKET])
        unfinished.update({pid: (missing, 0) for pid, (missing, _) in unfinished.items()})
        return bytes(finished)

    def _can_begin_at(self, piece: bytes) -> bool:
        """Where true key frames do not come, those that the muxer flags have to do."""
        state = self._state
        is_key, is_flagged = self._kind_of(piece)
        state["unfit"] = 0 if is_key else state["unfit"] + is_flagged
        can_begin = is_key or (is_flagged and state["unfit"] >= _MANY_UNFIT)
        if can_begin and not is_key:
            self._warn_once("unfit")
        state["keyless"] = 0 if can_begin else state["keyless"] + 1
        if state["keyless"] == _MANY_KEYLESS:
            self._warn_once("keyless")
        return can_begin

    def _kind_of(self, piece: bytes) -> tuple[bool, bool]:
        """Whether the frame is a key frame, and whether the muxer says that it is."""
        head, is_flagged = b"", False
        for at in range(0, len(piece), PACKET):
            packet = piece[at : at + PACKET]
            if mpegts.pid_at(packet, 1) != self._program.video or not packet[3] & 0x10:
                continue
            if not head:
                if not packet[1] & 0x40:
                    break
                is_flagged = mpegts.is_flagged_as_key(packet)
            head += mpegts.payload(packet)
            is_key = mpegts.is_key_frame(head, self._program.codec)
            if is_key and mpegts.leads_open_gop(head, self._program.codec):
                self._warn_once("unfit")
            if is_key is not None or len(head) > MAX_HEAD:
                return bool(is_key), is_flagged
        return False, is_flagged

    def _warn_once(self, trouble: str) -> None:
        if trouble not in self._state["warned"]:
            self._state["warned"].append(trouble)
            self._warn(_WARNINGS[trouble])

"""As much of MPEG-TS (ISO/IEC 13818-1) as it takes to cut one. Damage raises IndexError."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from streamgrid.errors import TaskError

PACKET, SYNC = 188, 0x47
PAT, NULL = 0, 0x1FFF
REMUX = "pass it through `ffmpeg -i INPUT -map 0:v:0 -map 0:a:0? -c copy -f mpegts -` first"
IN_SYNC = re.compile(rb"\x47(?:.{187}\x47){3}", re.DOTALL)
"""Four packets in a row, which chance does not make."""
SYNC_SPAN = 3 * PACKET + 1
MAX_HEAD = 2**16
"""How far into a frame to look for its picture."""

_H264, _HEVC = 0x1B, 0x24
_VIDEO = (0x01, 0x02, _H264, _HEVC)
_UNIT = re.compile(rb"\x00\x00\x01(.)", re.DOTALL)
_GOP_AND_PICTURE = re.compile(rb"\x00\x00\x01\xb8...(.).*?\x00\x00\x01\x00(..)", re.DOTALL)
_WRAP = 2**33
_CRC = 4
_UNTIMED_VIDEO = b"\0\0\1\xe0\0\0\x80\0\0"
_END_OF_HEVC_SEQUENCE = _UNTIMED_VIDEO + b"\0\0\1\x48\x01"


class Program:
    """What the latest tables say. They are kept in `state`, as `pat` and `pmt`."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self._payloads: dict[int, bytes] = {}
        self.map_pid = map_pid(state["pat"]) if state["pat"] else None
        self.video, self.codec = video_of(state["pmt"]) if state["pmt"] else (-1, 0)

    def read(self, pid: int, packet: bytes) -> None:
        """Takes a packet in which one of the two tables starts."""
        if self._payloads.get(pid) == payload(packet):
            return
        table = section(packet)
        if pid == PAT:
            self._state["pat"], self.map_pid = table, map_pid(table)
        else:
            self._state["pmt"], (self.video, self.codec) = table, video_of(table)
        self._payloads[pid] = payload(packet)

    def lead_in(self, counters: Mapping[int, int]) -> bytes:
        """Readies a decoder for a key frame, whatever it has missed.

        `counters` has the continuity counter of each stream's last packet before that frame. An
        HEVC decoder that is told of a new sequence skips the frames that an open GOP predicts from
        the one before.
        """
        units = {PAT: _sealed(self._state["pat"])}
        units[map_pid(self._state["pat"])] = _sealed(self._state["pmt"])
        if self.codec == _HEVC:
            units[self.video] = _END_OF_HEVC_SEQUENCE
        packets = []
        for pid in sorted(counters, key=lambda pid: (pid != PAT, pid != self.map_pid)):
            counter = counters[pid]
            if pid in units:
                packets.append(_discontinuity(pid, counter - 1))
                packets.append(_packet(pid, units[pid], counter))
            else:
                packets.append(_discontinuity(pid, counter))
        return b"".join(packets)


def pid_at(data: bytes | bytearray, at: int = 0) -> int:
    return (data[at] & 0x1F) << 8 | data[at + 1]


def pids_in(packets: bytes | bytearray) -> set[int]:
    pairs = set(zip(packets[1::PACKET], packets[2::PACKET], strict=True))
    return {pid_at(bytes(pair)) for pair in pairs}


def counters_in(packets: bytes) -> dict[int, int]:
    """The continuity counter of each stream's last packet."""
    pids = (pid_at(packets, at + 1) for at in range(0, len(packets), PACKET))
    last = dict(zip(pids, packets[3::PACKET], strict=True))
    return {pid: flags & 0x0F for pid, flags in last.items() if pid != NULL}


def payload(packet: bytes) -> bytes:
    if not packet[3] & 0x10:
        return b""
    return packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]


def is_padded(packet: bytes) -> bool:
    """Whether the packet had room for more than it carries."""
    if not packet[3] & 0x20:
        return False
    length, flags = packet[4:6]
    if not length or not flags:
        return True
    return not flags & 0x0F and length > (7 if flags & 0x10 else 1)


def pes_size(start: bytes) -> int:
    """The size of the audio frame or the like that has this `start`, or 0 for anything else."""
    return 6 + int.from_bytes(start[4:6]) if start.startswith(b"\0\0\1") else 0


def section(packet: bytes) -> bytes:
    """The table that starts in `packet`, without its checksum."""
    data = payload(packet)
    data = data[1 + data[0] :]
    if (length := 3 + _length_at(data, 1)) > len(data):
        raise TaskError(f"its input lists too many streams for one MPEG-TS packet; {REMUX}")
    if _crc(data[:length]):
        raise IndexError
    return data[: length - _CRC]


def map_pid(pat: bytes) -> int:
    programs = [pid_at(pat, at + 2) for at in range(8, len(pat), 4) if any(pat[at : at + 2])]
    if len(programs) != 1:
        raise TaskError(f"its input has {len(programs)} programs, and must have one; {REMUX}")
    return programs[0]


def video_of(pmt: bytes) -> tuple[int, int]:
    """The packet id and the codec of the video stream."""
    videos = [(pid_at(entry, 1), entry[0]) for entry in _streams(pmt) if entry[0] in _VIDEO]
    if len(videos) != 1:
        raise TaskError(
            f"its input has {len(videos)} video streams in H.264, HEVC or MPEG-2, and must have "
            "one; choose one with ffmpeg's -map, or convert it with -c:v libx264"
        )
    return videos[0]


def tables(pat: bytes, pmt: bytes, present: Collection[int]) -> bytes:
    """Two packets of tables. They list only the `present` streams, or ffmpeg would fail."""
    kept = (entry for entry in _streams(pmt) if pid_at(entry, 1) in present)
    pmt = pmt[: _first_stream(pmt)] + b"".join(kept)
    return _packet(PAT, _sealed(pat)) + _packet(map_pid(pat), _sealed(pmt))


def times(pes: bytes) -> tuple[int, int] | None:
    """When the frame that starts here is shown, and when it is decoded."""
    if len(pes) < 19 or not pes[7] & 0x80:
        return None
    return _time_at(pes, 9), _time_at(pes, 14 if pes[7] & 0x40 else 9)


def is_before(one: int, other: int) -> bool:
    return (one - other) % _WRAP >= _WRAP // 2


def is_flagged_as_key(packet: bytes) -> bool:
    return bool(packet[3] & 0x20 and packet[4] and packet[5] & 0x40)


def is_key_frame(pes: bytes, codec: int) -> bool | None:
    """Whether a decoder can start here with nothing from before, or None if it is too soon to say.

    The packet's own flag is not enough: it is also set where a picture only begins to recover.
    """
    has_parameters = False
    for match in _UNIT.finditer(pes, 4):
        code = match[1][0]
        if codec == _H264:
            kind = code & 0x1F
            is_parameters, is_picture, is_key = kind == 7, 1 <= kind <= 5, kind == 5
        elif codec == _HEVC:
            kind = code >> 1 & 0x3F
            is_parameters, is_picture, is_key = kind == 33, kind < 32, 16 <= kind <= 21
        elif len(header := pes[match.end() : match.end() + 2]) < 2:
            return None
        else:
            is_parameters, is_picture, is_key = code == 0xB3, code == 0, header[1] >> 3 & 7 == 1
        if is_picture:
            return is_key and has_parameters
        has_parameters |= is_parameters
    return None


def leads_open_gop(pes: bytes, codec: int) -> bool:
    """Whether this MPEG-2 key frame is shown after frames that need the GOP before it."""
    if codec in (_H264, _HEVC) or not (match := _GOP_AND_PICTURE.search(pes)):
        return False
    is_closed, place = match[1][0] & 0x40, int.from_bytes(match[2]) >> 6
    return not is_closed and place > 0


def _streams(pmt: bytes) -> Iterator[bytes]:
    at = _first_stream(pmt)
    while at < len(pmt):
        yield pmt[at : (at := at + 5 + _length_at(pmt, at + 3))]


def _first_stream(pmt: bytes) -> int:
    return 12 + _length_at(pmt, 10)


def _length_at(data: bytes, at: int) -> int:
    return (data[at] & 0x0F) << 8 | data[at + 1]


def _time_at(pes: bytes, at: int) -> int:
    bits = int.from_bytes(pes[at : at + 5])
    return (bits >> 33 & 7) << 30 | (bits >> 17 & 0x7FFF) << 15 | bits >> 1 & 0x7FFF


def _sealed(table: bytes) -> bytes:
    """The payload of a packet that holds `table`."""
    table = table[:1] + (0xB000 | len(table) - 3 + _CRC).to_bytes(2) + table[3:]
    return (b"\0" + table + _crc(table).to_bytes(_CRC)).ljust(PACKET - 4, b"\xff")


def _packet(pid: int, data: bytes, counter: int = 0) -> bytes:
    """A payload of less than the full size is made up with zeros, which video may end in."""
    header = bytes([SYNC, 0x40 | pid >> 8, pid & 0xFF, 0x10 | counter])
    return (header + data).ljust(PACKET, b"\0")


def _discontinuity(pid: int, counter: int) -> bytes:
    header = bytes([SYNC, pid >> 8, pid & 0xFF, 0x20 | counter % 16, PACKET - 5, 0x80])
    return header.ljust(PACKET, b"\xff")


def _crc(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ 0x104C11DB7 if crc >> 31 else crc << 1
    return crc

"""How live video is cut, and what ffmpeg makes of it after a gap."""

import subprocess
from functools import cache
from itertools import chain, zip_longest

import pytest

from streamgrid import TaskError
from streamgrid.protocol import value_codec
from streamgrid.tasks import mpegts
from streamgrid.tasks.live.video import Frames
from streamgrid.tasks.mpegts import PACKET
from tests.testbed import footage

pytestmark = pytest.mark.skipif(bool(footage.MISSING), reason=str(footage.MISSING))
X264 = "-c:v libx264 -preset veryfast -x264-params scenecut=0:b-adapt=0"
X265 = "-c:v libx265 -preset ultrafast -x265-params log-level=none:scenecut=0:b-adapt=0"
CLEAN = {
    "h264": f"{X264} -bf 0",
    "b-frames": f"{X264} -bf 3",
    "constant rate": f"{X264} -muxrate 1M",
    "sized frames": f"{X264} -omit_video_pes_length 0",
    "open hevc": X265,
    "sized open hevc": f"{X265} -omit_video_pes_length 0",
    "mpeg2": "-c:v mpeg2video -bf 0 -sc_threshold 1000000000",
}
FRAMES, GOP, VIDEO, AUDIO = 72, 12, 0x100, 0x101


@cache
def encode(options, muxer="mpegts"):
    sources = "-f lavfi -i testsrc2=s=128x96:r=30:d=2.4 -f lavfi -i sine=d=2.4"
    command = f"ffmpeg -v error {sources} -g {GOP} -c:a aac {options} -f {muxer} -"
    return subprocess.run(command.split(), capture_output=True, check=True).stdout


def decode(data):
    """The checksum of each picture, and ffmpeg's complaints."""
    command = "ffmpeg -v warning -i - -fps_mode passthrough -f framecrc -"
    done = subprocess.run(command.split(), input=data, capture_output=True, check=True)
    lines = done.stdout.decode().splitlines()
    return [line.split(",")[5] for line in lines if line.startswith("0,")], done.stderr.decode()


def cut(data, step=10**7, warnings=None):
    """The cutter is made anew from its saved state for each batch."""
    state, pieces = {}, []
    warn = pytest.fail if warnings is None else warnings.append
    for at in range(0, len(data), step):
        pieces += Frames(state, warn).feed(data[at : at + step])
        state = value_codec.decode(value_codec.encode(state))
    pieces += Frames(state, warn).finish()
    assert Frames(state, warn).finish() == []
    return pieces


def joined(pieces):
    return b"".join(each.data for each in pieces)


def packets_of(data, wanted=lambda pid: True):
    packets = (data[at : at + PACKET] for at in range(0, len(data), PACKET))
    return [each for each in packets if wanted(mpegts.pid_at(each, 1))]


def entries(pieces):
    return [at for at, each in enumerate(pieces) if each.lead_in is not None]


def assert_survives_gaps(pieces, whole):
    *_, one, two, _, three, _ = [None, *entries(pieces)]
    runs = [pieces[one : one + 7], pieces[two : two + 2], pieces[three:]]
    pictures, complaints = decode(b"".join(run[0].lead_in + joined(run) for run in runs))
    assert complaints == ""
    assert len(pictures) >= 2 * GOP
    assert set(pictures) <= set(decode(whole)[0])


@pytest.mark.parametrize("options", CLEAN.values(), ids=CLEAN)
def test_what_is_left_after_gaps_decodes_to_the_same_pictures(options):
    data = encode(options)
    pieces = cut(data)
    assert joined(pieces) == data
    assert cut(data, step=1000) == pieces
    assert len(entries(pieces)) == FRAMES // GOP
    assert len(pieces) in (FRAMES, FRAMES + 1)
    assert_survives_gaps(pieces, data)


def test_audio_in_the_middle_of_frames_stays_whole():
    data = encode(X264)
    sound = packets_of(data, lambda pid: pid == AUDIO)
    rest = packets_of(data, lambda pid: pid != AUDIO)
    step = len(rest) // len(sound)
    runs = (b"".join(rest[at : at + step]) for at in range(0, len(rest), step))
    mixed = b"".join(chain(*zip_longest(runs, sound, fillvalue=b"")))
    pieces = cut(mixed, step=700)
    assert pieces == cut(mixed)
    assert packets_of(joined(pieces), lambda pid: pid == AUDIO) == sound
    assert_survives_gaps(pieces, data)


def test_a_frame_is_released_before_the_next_begins():
    pieces = cut(encode(X264))
    cutter = Frames({}, pytest.fail)
    prompt = [cutter.feed(each.data)[-1:] == [each] for each in pieces]
    assert sum(prompt) >= FRAMES - 4


def test_padding_within_frames_does_not_divide_them():
    packets = packets_of(encode(X264))
    for at, each in enumerate(packets):
        if mpegts.pid_at(each, 1) == VIDEO and not each[1] & 0x40 and not each[3] & 0x20:
            packets[at] = each[:3] + bytes([each[3] | 0x20, 0]) + each[4:-1]
    assert len(cut(b"".join(packets))) == FRAMES


@pytest.mark.parametrize(
    "options", [f"{X264}:intra-refresh=1", f"{X264}:open-gop=1:bframes=2", "-c:v mpeg2video -bf 2"]
)
def test_flagged_frames_do_where_there_are_no_clean_ones(options):
    warnings = []
    pieces = cut(encode(options), 5000, warnings)
    assert ["closed GOPs" in each for each in warnings] == [True]
    at = entries(pieces)[1]
    assert len(decode(pieces[at].lead_in + joined(pieces[at:]))[0]) > GOP


def test_closed_gops_of_mpeg2_may_have_b_frames():
    warnings = []
    cut(encode(f"{CLEAN['mpeg2']} -bf 2 -flags +cgop"), warnings=warnings)
    assert warnings == []


def test_a_long_time_without_a_key_frame_is_warned_of():
    pieces, warnings = cut(encode(X264)), []
    cut(pieces[0].data + joined(pieces[1:GOP]) * 80, warnings=warnings)
    assert ["no key frame" in each for each in warnings] == [True]


def test_a_feed_may_begin_anywhere_and_lose_sync():
    data, warnings = encode(X264), []
    middle = len(data) // PACKET // 12 * PACKET
    damaged = data[1000:middle] + b"G noise" * 100 + data[middle + 50 :]
    pieces = cut(damaged, 100, warnings)
    assert pieces == cut(damaged, warnings=[])
    assert ["left out" in each for each in warnings] == [True]
    assert len(entries(pieces)) == FRAMES // GOP - 1
    assert_survives_gaps(pieces, data)


def test_audio_goes_on_when_the_video_stops():
    data = encode(X264)
    sound = b"".join(packets_of(data, lambda pid: pid == AUDIO)) * 50
    assert len(joined(Frames({}, pytest.fail).feed(data + sound))) > len(data) + len(sound) * 0.7


def test_what_is_not_mpeg_ts_is_refused():
    for bad in [encode(X264, "flv"), b"a line\n" * 2000]:
        with pytest.raises(TaskError, match=r"not MPEG-TS; pass it through `ffmpeg"):
            Frames({}, pytest.fail).feed(bad)
    with pytest.raises(TaskError, match="not MPEG-TS"):
        cut(b"short\n")
    with pytest.raises(TaskError, match="no MPEG-TS tables"):
        cut(b"".join(packets_of(encode(X264), lambda pid: pid == VIDEO)))
    assert cut(b"") == []

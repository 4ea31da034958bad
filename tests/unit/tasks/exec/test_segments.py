"""Where streams are cut, and what the loader makes of `segment`."""

import re
from contextlib import nullcontext
from itertools import chain, zip_longest
from types import SimpleNamespace

import pytest

from streamgrid import ConfigError, TaskError
from streamgrid.client.validation import load
from streamgrid.protocol import value_codec
from streamgrid.tasks import mpegts
from streamgrid.tasks.exec.segments import joiner
from streamgrid.tasks.exec.segments.cutter import Cutter
from streamgrid.tasks.mpegts import PACKET
from tests.testbed import footage

needs_ffmpeg = pytest.mark.skipif(bool(footage.MISSING), reason=str(footage.MISSING))
X264 = ("-c:v", "libx264", "-preset", "veryfast", "-g", 12, "-bf", 3, "-x264-params")
OPEN_GOPS = (*X264, "open-gop=1:b-adapt=0:bframes=2:scenecut=0")


def cut(data, size, cut_at, step=5000, warnings=None):
    """The cutter is made anew from its saved state for each batch."""
    ctx = SimpleNamespace(state={}, warn=([] if warnings is None else warnings).append)
    segments = []
    for at in range(0, len(data), step):
        segments += Cutter(ctx, size, cut_at).feed(data[at : at + step])
        ctx.state = value_codec.decode(value_codec.encode(ctx.state))
    segments += Cutter(ctx, size, cut_at).finish()
    assert Cutter(ctx, size, cut_at).finish() == []
    return segments


def packets_of(data):
    return [data[at : at + PACKET] for at in range(0, len(data), PACKET)]


@pytest.fixture
def video(tmp_path):
    def video(*encoding):
        return footage.generate(tmp_path / "in.ts", 1.6, "128x96", *encoding)

    return video


@pytest.mark.parametrize("step", [1, 3, 100])
def test_bytes_and_lines(step):
    assert cut(b"abcdefgh", 4, "bytes", step) == [b"abcd", b"efgh"]
    assert cut(b"abcde", 4, "bytes", step) == [b"abcd", b"e"]
    lines = cut(b"a\nb\nc\ntoo long\nd\ne", 5, "lines", step)
    assert lines == [b"a\nb\n", b"c\n", b"too long\n", b"d\ne"]
    assert cut(b"", 4, "lines", step) == []


def test_several_inputs_do_not_tear_each_others_lines():
    cutter = Cutter(SimpleNamespace(state={}), 99, "lines")
    for origin, data in [("a", b"one\ntw"), ("b", b"1\n2"), ("a", b"o\nthree"), ("b", b"2")]:
        assert cutter.feed(data, origin) == []
    assert cutter.finish() == [b"one\n1\ntwo\nthree\n22"]


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr("streamgrid.tasks.exec.segments.cutter.MAX_SEGMENT", 100)
    with pytest.raises(TaskError, match="all one line"):
        cut(b"x" * 200, 10, "lines")


@needs_ffmpeg
@pytest.mark.parametrize(
    ("encoding", "count"),
    [
        ((*X264, "scenecut=0"), 4),
        ((*X264, "scenecut=0", "-output_ts_offset", 2**33 / 90_000 - 2.2), 4),
        ((*X264, "intra-refresh=1"), 1),
        (OPEN_GOPS, 1),
        (("-c:v", "libx265", "-g", 12, "-x265-params", "log-level=none:open-gop=0:scenecut=0"), 4),
        (("-c:v", "libx265", "-g", 12, "-x265-params", "log-level=none:b-adapt=0:scenecut=0"), 1),
        (("-c:v", "mpeg2video", "-g", 12, "-bf", 0, "-sc_threshold", 10**9), 4),
        (("-c:v", "mpeg2video", "-g", 12, "-bf", 2, "-sc_threshold", 10**9), 1),
    ],
    ids=["h264", "wrap", "intra refresh", "open h264", "hevc", "open hevc", "mpeg2", "open mpeg2"],
)
def test_segments_decode_alone_to_every_frame(video, write, encoding, count):
    whole = video(*encoding)
    segments = cut(whole.read_bytes(), 1, "keyframes")
    assert len(segments) == count
    assert segments == cut(whole.read_bytes(), 1, "keyframes", step=10**7)
    frames = [len(footage.frame_times(write("part.ts", each))) for each in segments]
    assert sum(frames) == 48


@needs_ffmpeg
def test_audio_that_is_interleaved_with_a_key_frame_stays_whole(video):
    packets = packets_of(video(*X264, "scenecut=0").read_bytes())
    sound = [each for each in packets if mpegts.pid_at(each, 1) == 0x101]
    rest = [each for each in packets if mpegts.pid_at(each, 1) != 0x101]
    step = len(rest) // len(sound)
    runs = (b"".join(rest[at : at + step]) for at in range(0, len(rest), step))
    segments = cut(b"".join(chain(*zip_longest(runs, sound, fillvalue=b""))), 1, "keyframes")
    heard = [[each for each in packets_of(part) if each in sound] for part in segments]
    assert [*chain(*heard)] == sound
    starts = [bool(each[0][1] & 0x40) for each in heard if each]
    assert len(starts) > 1
    assert all(starts)


@needs_ffmpeg
def test_open_gops_warn_and_past_the_limit_are_refused(video, monkeypatch):
    data, warnings = video(*OPEN_GOPS).read_bytes(), []
    cut(data, 1, "keyframes", warnings=warnings)
    assert ["open GOPs" in each for each in warnings] == [True]
    monkeypatch.setattr("streamgrid.tasks.exec.segments.cutter.MAX_SEGMENT", len(data) * 3 // 4)
    with pytest.raises(TaskError, match=r"open GOPs .*; encode it with closed GOPs"):
        cut(data, 1, "keyframes")


@needs_ffmpeg
def test_what_is_not_video_in_mpeg_ts_is_refused(video):
    data = video("-c:v", "mpeg4").read_bytes()
    for bad, message in [
        (data, "has 0 video streams in H.264"),
        (data[:PACKET] + b"\0" * PACKET, "not MPEG-TS at byte 188"),
        (data[: PACKET + 1], "ends within an MPEG-TS packet"),
        (b"", "no MPEG-TS tables"),
    ]:
        with pytest.raises(TaskError, match=message):
            cut(bad, 1, "keyframes")


@pytest.fixture
def tasks_of(write):
    def tasks_of(options, **keys):
        each = {"uses": "exec", "with": {"command": ["cat"], **options}, "inputs": ["read"]}
        tasks = {
            "read": {"uses": "file.read", "with": {"path": "/in"}, "worker": "a"},
            "each": each | keys,
            "sum": {"uses": "checksum", "inputs": ["each"], "labels": {"site": "b"}},
        }
        return load(write("p.yaml", {"tasks": tasks}), local=False).spec.tasks

    return tasks_of


def test_the_cut_and_the_join_go_with_their_neighbours(tasks_of):
    tasks = tasks_of({"segment": "1MB"}, parallelism=2, labels={"role": "relay"})
    assert {name: (t.inputs, t.worker, t.labels, t.movable) for name, t in tasks.items()} == {
        "read": ((), "a", {}, False),
        "each.cut": (("read",), "a", {}, False),
        "each.0": (("each.cut",), None, {"role": "relay"}, True),
        "each.1": (("each.cut",), None, {"role": "relay"}, True),
        "each.join": (("each.0", "each.1"), None, {"site": "b"}, True),
        "sum": (("each.join",), None, {"site": "b"}, True),
    }


def test_one_instance_needs_neither(tasks_of):
    tasks = tasks_of({"segment": "1MB"})
    assert [*tasks] == ["read", "each", "sum"]
    assert tasks["each"].movable
    assert not tasks_of({})["each"].checkpoint


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"segment": 0}, {}, "from 1B to 64MiB"),
        ({"segment": "1GB"}, {}, "from 1B to 64MiB"),
        ({"cut_at": "lines"}, {}, "also set segment"),
        ({"segment": 1}, {"inputs": []}, "this is a source"),
        ({"segment": 1}, {"parallelism": 2, "key": "x"}, "remove key"),
        ({}, {"parallelism": 2}, "set segment, or remove parallelism"),
    ],
)
def test_refusals(tasks_of, options, keys, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        tasks_of(options, **keys)


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (["/usr/bin/openssl", "enc", "-aes-256-ctr", "-K", "00", "-iv", "00"], "join: tar"),
        (["sh", "-c", "gzip | openssl aes-256-cbc -pass env:KEY | tr -d x"], "join: tar"),
        (["grep", "ERROR"], "cut_at: lines"),
        (["openssl", "enc", "-aes-256-cbc", "-d"], None),
        (["openssl", "dgst"], None),
    ],
)
def test_a_command_that_segments_would_spoil_is_refused(write, command, problem):
    def load_with(**more):
        each = {"uses": "exec", "with": {"command": command, "segment": 99, **more}}
        tasks = {
            "read": {"uses": "file.read", "with": {"path": "in"}},
            "each": each | {"inputs": ["read"]},
            "sum": {"uses": "checksum", "inputs": ["each"]},
        }
        return load(write("p.yaml", {"tasks": tasks}), local=True)

    with pytest.raises(ConfigError, match=problem) if problem else nullcontext():
        load_with()
    assert "each" in load_with(join="bytes").spec.tasks


@pytest.mark.parametrize(
    "beginning", [b"Salted__", b"age-encryption.org/v1\n", b"PK\3\4", b"\0\0\0\x20ftypisom"]
)
def test_an_output_that_is_a_whole_file_is_refused_unless_it_was_only_passed_on(beginning):
    with pytest.raises(TaskError, match="join: tar"):
        joiner.check_output(b"plain", bytearray(beginning))
    joiner.check_output(beginning, bytearray(beginning))

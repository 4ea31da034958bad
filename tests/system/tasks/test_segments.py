"""`exec` between two tasks: as one process, and once for each segment."""

import math
import os
import signal
import struct
import subprocess

import psutil
import pytest

from streamgrid import RequestError, run_async
from tests.system.docs.pages import blocks
from tests.testbed import ROOT, footage
from tests.testbed.cluster import RELAY, relays_used
from tests.testbed.files import random_file

BRISK = {"checkpoint_every": "100ms"}
LINES = [b"line %04d\n" % number for number in range(400)]
TENS = {"segment": 100, "cut_at": "lines"}
NUMBERED = b"".join(b"%d\n" % n + b"".join(LINES[10 * n : 10 * n + 10]) for n in range(40))
GATED = """echo $STREAMGRID_SEGMENT; cat
if [ $STREAMGRID_SEGMENT = 21 ]; then
  echo $$ >> started
  until [ -e gate ]; do sleep 0.05; done
fi"""
needs_ffmpeg = pytest.mark.skipif(bool(footage.MISSING), reason=str(footage.MISSING))


@pytest.fixture
def pipeline(tmp_path, write, out):
    def pipeline(script, options=None, source=None, **keys):
        source = source or write("lines", b"".join(LINES))
        options = {"command": ["sh", "-c", script], "cwd": tmp_path, **(options or {})}
        sink = {"uses": "file.write", "with": {"path": out / "result"}, "worker": "b"}
        return {
            "read": {"uses": "file.read", "with": {"path": source}, "worker": "a"},
            "each": {"uses": "exec", "with": options, "inputs": ["read"], "labels": RELAY, **keys},
            "write": sink | {"inputs": ["each"]},
        }

    return pipeline


@pytest.fixture
def started(tmp_path, eventually):
    """Waits for a command to have noted its process id, so many times."""

    async def started(times=1):
        path = tmp_path / "started"
        await eventually(lambda: path.exists() and path.read_text().count("\n") >= times)
        return psutil.Process(int(path.read_text().split()[-1]))

    return started


@pytest.fixture
def result(tmp_path, out):
    async def result(bed, job):
        (tmp_path / "gate").touch()
        status = await bed.client.wait(job)
        assert status.state == "succeeded", status.error
        return (out / "result").read_bytes()

    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def saved_anew(bed, job):
    """By a round that began after this call."""
    earlier = (await bed.until(job, lambda status: status.checkpoint)).checkpoint.number
    return await bed.until(job, lambda status: status.checkpoint.number > earlier + 1)


@pytest.mark.slow
async def test_a_filter_streams_logs_and_fails(make_bed, pipeline, result, source, out):
    bed = await make_bed("a", "r1", "b")
    failed = await bed.client.wait(await bed.submit(pipeline("cat; echo why >&2; exit 7")))
    assert "exited with status 7; its stderr ends:\n  why" in failed.error
    assert "result" not in os.listdir(out)
    job = await bed.submit(pipeline("echo hello >&2; gzip -1 | gunzip > /dev/stdout", {}, source))
    assert await result(bed, job) == source.read_bytes()
    await bed.workers["r1"].logged("task output", line="hello")


@pytest.mark.slow
async def test_a_filter_whose_command_is_a_result_is_not_saved(make_bed, pipeline, write, started):
    bed = await make_bed("a", "r1", "b")
    write("naming.py", "from streamgrid import task\n@task\nasync def it(ctx, it): return it\n")
    tasks = pipeline("")
    command = ["sh", "-c", "echo early; echo $$ >> started; cat; sleep 999"]
    tasks["name"] = {"uses": "naming:it", "with": {"it": command}}
    del tasks["each"]["with"]["command"]
    tasks["each"]["needs"] = {"command": "name"}
    tasks["read"] = {"uses": "workloads:metronome", "with": {"rate": 10, "count": 10**6}}
    tasks["text"] = {"uses": "encode", "with": {"format": "jsonl"}, "inputs": ["read"]}
    tasks["each"]["inputs"] = ["text"]
    job = await bed.submit(tasks, recovery=BRISK)
    await started()
    status = await bed.until(job, lambda s: "unsaveable" in (s.checkpoint_problem or ""))
    assert status.state == "running"


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "kill"])
async def test_a_filters_whole_tree_ends(make_bed, pipeline, started, eventually, how):
    bed = await make_bed("a", "r1", "b")
    job = await bed.submit(pipeline("trap '' TERM; sleep 999 & echo $! >> started; wait"))
    grandchild = await started()
    await (bed.client.cancel(job) if how == "cancel" else bed.workers["r1"].stop(signal.SIGKILL))
    assert await eventually(lambda: is_gone(grandchild))


async def test_segments_keep_their_order_though_a_later_one_ends_first(bed, pipeline, result):
    script = """n=$STREAMGRID_SEGMENT
    if [ $((n % 4)) = 0 ]; then until [ -e done$((n + 1)) ]; do sleep 0.01; done; fi
    if [ $n = 7 ]; then cat > /dev/null; else echo $n; cat; fi; touch done$n"""
    job = await bed.submit(pipeline(script, TENS, parallelism=3), recovery=BRISK)
    assert await result(bed, job) == NUMBERED.replace(b"7\n" + b"".join(LINES[70:80]), b"")
    tasks = (await bed.client.status(job)).tasks
    assert (tasks["each.cut"].worker, tasks["each.join"].worker) == ("a", "b")


@pytest.mark.slow
async def test_segments_may_pass_through_relays(make_bed, pipeline, result):
    bed = await make_bed("a", "b", "r1", "r2", shut_in=["a", "b", "r2"])
    tasks = pipeline("echo $STREAMGRID_SEGMENT; cat", TENS, parallelism=2, worker="r2")
    tasks["each"]["inputs"] = [{"from": "read", "via": RELAY}]
    tasks["write"]["inputs"] = [{"from": "each", "via": RELAY}]
    job = await bed.submit(tasks)
    assert await result(bed, job) == NUMBERED
    status = await bed.client.status(job)
    assert relays_used(status, "each.0") == relays_used(status, "each.join") == {"r1"}


@pytest.mark.slow
async def test_a_failed_segment_is_named_and_leaves_no_file(make_bed, pipeline, out, eventually):
    bed = await make_bed("a", "r1", "b")
    tasks = pipeline("cat; [ $STREAMGRID_SEGMENT != 31 ]", TENS, parallelism=2)
    status = await bed.client.wait(await bed.submit(tasks))
    assert 'segment 31: "sh" exited with status 1' in status.error
    await eventually(lambda: not os.listdir(out))


@pytest.mark.parametrize("parallelism", [1, 2])
@pytest.mark.slow
async def test_a_long_segment_is_saved_and_moves_twice(
    make_bed, pipeline, started, result, eventually, parallelism
):
    bed = await make_bed(safe_point_timeout="2s")
    tasks, name = (
        pipeline(GATED, TENS, parallelism=parallelism),
        ["each", "each.1"][parallelism - 1],
    )
    job = await bed.submit(tasks, scheduler="static", recovery=BRISK)

    async def move():
        here = (await bed.client.status(job)).tasks[name].worker
        await bed.client.migrate(job, name, {"r1": "r2", "r2": "r1"}[here])

    for times in (1, 2):
        command = await started(times)
        assert (await saved_anew(bed, job)).checkpoint_problem is None
        await move()
        await eventually(lambda command=command: is_gone(command))
    await started(3)
    if parallelism > 1:
        with pytest.raises(RequestError, match="safe point"):
            await move()
    assert await result(bed, job) == NUMBERED


@pytest.mark.slow
async def test_a_killed_worker_costs_no_segment(bed, pipeline, started, result):
    job = await bed.submit(pipeline(GATED, TENS, parallelism=2), scheduler="static", recovery=BRISK)
    await started()
    status = await saved_anew(bed, job)
    await bed.workers[status.tasks["each.1"].worker].stop(signal.SIGKILL)
    await started(2)
    assert await result(bed, job) == NUMBERED
    assert (await bed.client.status(job)).restarts == 1


@pytest.mark.slow
async def test_a_stopped_job_resumes_within_a_segment(bed, pipeline, started, result):
    job = await bed.submit(pipeline(GATED, TENS, parallelism=2))
    await started()
    await bed.client.stop(job)
    edited = bed.write("edited.yaml", {"tasks": pipeline(GATED, TENS, parallelism=3)})
    with pytest.raises(RequestError, match="another parallelism"):
        await bed.client.submit(edited, resume=job)
    assert (
        await result(bed, await bed.client.submit(bed.folder / "job.yaml", resume=job)) == NUMBERED
    )


@pytest.mark.slow
async def test_a_stuck_instance_holds_the_others_back(
    make_bed, pipeline, started, result, tmp_path
):
    bed, source = await make_bed(safe_point_timeout="1s"), random_file(tmp_path / "big", 60 * 2**20)
    script = GATED.replace("echo $STREAMGRID_SEGMENT;", "touch ran$STREAMGRID_SEGMENT;")
    tasks = pipeline(script, {"segment": "1MiB"}, source, parallelism=2)
    job = await bed.submit(tasks, recovery={"checkpoint_every": "1h"})
    await started()
    await bed.until(job, lambda _: (tmp_path / "ran24").exists())
    with pytest.raises(RequestError, match="goes on"):  # a regular round could be long in coming
        await bed.client.stop(job)
    assert not (tmp_path / "ran28").exists()
    assert await result(bed, job) == source.read_bytes()


@pytest.mark.slow
async def test_segments_larger_than_a_frame_pass_two_stages(bed, pipeline, result, tmp_path):
    source = random_file(tmp_path / "big", 45 * 10**6)
    tasks = pipeline("cat", {"segment": "20MB"}, source, parallelism=2)
    tasks["again"] = tasks["each"] | {"inputs": ["each"], "parallelism": 3}
    tasks["write"]["inputs"] = ["again"]
    assert await result(bed, await bed.submit(tasks)) == source.read_bytes()


@pytest.mark.slow
async def test_adaptive_takes_an_instance_off_a_slow_link(make_bed, pipeline, result, tmp_path):
    bed, source = await make_bed(rate=12e6), random_file(tmp_path / "big", 100 * 10**6)
    job = await bed.submit(pipeline("cat", {"segment": "1MB"}, source, parallelism=2))
    slowed = (await bed.until(job, lambda s: s.tasks["write"].bytes_in)).tasks["each.0"].worker
    bed.links.set("a", slowed, 3e5)
    await bed.until(
        job, lambda s: slowed not in (s.tasks["each.0"].worker, s.tasks["each.1"].worker)
    )
    assert await result(bed, job) == source.read_bytes()


@needs_ffmpeg
@pytest.mark.slow
async def test_the_video_pipeline_keeps_every_frame_in_its_time(tmp_path, out):
    video = footage.generate(tmp_path / "in.mp4", 6, "320x180")
    variables = {"VIDEO": str(video), "OUT": str(out / "out.ts"), "SEGMENT": "1", "HEIGHT": "90"}
    status = await run_async(ROOT / "configs" / "video.yaml", variables=variables)
    assert all(status.tasks[f"transcode.{index}"].bytes_out for index in range(3))
    times = footage.frame_times(out / "out.ts")
    assert len(times) == 180
    assert times == pytest.approx(footage.frame_times(video), abs=1e-4)
    footage.ffmpeg("-i", video, "-c:v", "copy", "-c:a", "aac", whole := tmp_path / "whole.ts")
    sound = footage.frame_times(whole, "a:0")
    assert footage.frame_times(out / "out.ts", "a:0") == pytest.approx(sound, abs=1e-3)


@needs_ffmpeg
@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "delay", "segment"),
    [("5.1(side)", 0, "1"), ("stereo", 9, "2MiB")],
    ids=["surround", "late"],
)
async def test_the_video_pipeline_finds_the_sound_of_a_segment(
    tmp_path, out, layout, delay, segment
):
    footage.ffmpeg(
        *("-f", "lavfi", "-i", "testsrc2=s=160x90:r=10:d=12", "-itsoffset", delay),
        *("-f", "lavfi", "-i", f"anullsrc=cl={layout}:d={12 - delay}"),
        *(*footage.H264, "-c:a", "ac3", video := tmp_path / "in.mkv"),
    )
    variables = {"VIDEO": str(video), "OUT": str(out / "out.ts"), "SEGMENT": segment}
    await run_async(ROOT / "configs" / "video.yaml", variables=variables | {"PARALLELISM": "1"})
    assert len(footage.frame_times(out / "out.ts")) == 120
    assert footage.frame_times(out / "out.ts", "a:0")[-1] == pytest.approx(12 - delay, abs=0.1)


@pytest.fixture
def transcode(out):
    async def transcode(video):
        paths = {"VIDEO": str(video), "OUT": str(out / "out.ts")}
        variables = paths | {"HEIGHT": "96", "SEGMENT": "1", "PARALLELISM": "1"}
        return await run_async(ROOT / "configs" / "video.yaml", variables=variables)

    return transcode


def first_picture(video):
    """As a player shows it, in 4 by 4 shades of grey."""
    asking = "-frames:v", "1", "-s", "4x4", "-pix_fmt", "gray", "-f", "rawvideo", "-"
    return list(
        subprocess.check_output(["ffmpeg", "-v", "error", "-nostdin", "-i", video, *asking])
    )


@needs_ffmpeg
@pytest.mark.parametrize(
    ("degrees", "width"),
    [(90, 54), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(0, 170), (180, 170)])],
)
@pytest.mark.slow
async def test_a_phones_video_comes_out_upright_and_in_eight_bits(
    transcode, tmp_path, out, degrees, width
):
    video = footage.generate(tmp_path / "in.mp4", 3, "320x180", "-pix_fmt", "yuv420p10le")
    if degrees:
        turn(video, degrees)
    assert (await transcode(video)).state == "succeeded"
    asking = "-select_streams", "v", "-show_entries", "stream=profile,width,height", "-of", "csv"
    found = subprocess.check_output(["ffprobe", "-v", "error", *asking, out / "out.ts"], text=True)
    assert found.split()[-1] == f"stream,High,{width},96"
    assert first_picture(out / "out.ts") == pytest.approx(first_picture(video), abs=8)
    times = footage.frame_times(video)
    assert footage.frame_times(out / "out.ts") == pytest.approx(times, abs=1e-4)


def turn(video, degrees):
    """Sets the first track's matrix, for which each release of ffmpeg has other flags."""
    data = bytearray(video.read_bytes())
    cos, sin = (round(part(math.radians(degrees))) << 16 for part in (math.cos, math.sin))
    struct.pack_into(
        ">5i", data, data.index(b"tkhd", data.rindex(b"moov")) + 44, cos, sin, 0, -sin, cos
    )
    video.write_bytes(data)


@needs_ffmpeg
@pytest.mark.slow
async def test_what_was_trimmed_off_a_video_stays_off(transcode, tmp_path, out):
    whole = footage.generate(tmp_path / "whole.mp4", 2, "160x90")
    footage.ffmpeg("-ss", 0.5, "-i", whole, "-c", "copy", video := tmp_path / "in.mp4")
    await transcode(video)
    assert len(footage.frame_times(out / "out.ts")) == len(footage.frame_times(video)) == 45


@needs_ffmpeg
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "shape"),
    [
        ("in.mkv", ("-c", "copy", "-aspect", "4:3"), "4:3"),
        ("in.mp4", ("-c", "copy", "-aspect", "4:3"), "4:3"),
        ("in.avi", ("-c:v", "libx264", "-bf", 2), "2:1"),
        ("in.mov", ("-c:v", "mpeg4"), "2:1"),
    ],
)
async def test_a_video_that_repacking_would_spoil_keeps_its_shape_and_frames(
    transcode, tmp_path, out, name, flags, shape
):
    plain = footage.generate(tmp_path / "plain.mp4", 2, "192x96")
    footage.ffmpeg("-i", plain, "-an", *flags, video := tmp_path / name)
    assert (await transcode(video)).state == "succeeded"
    asking = "-show_entries", "stream=display_aspect_ratio", "-of", "csv"
    found = subprocess.check_output(["ffprobe", "-v", "error", *asking, out / "out.ts"], text=True)
    assert found.split()[-1] == f"stream,{shape}"
    times = footage.frame_times(plain)  # which Matroska rounds to milliseconds
    assert footage.frame_times(out / "out.ts") == pytest.approx(times, abs=1e-3)


@needs_ffmpeg
@pytest.mark.slow
async def test_a_video_that_is_cut_short_is_no_success(transcode, tmp_path, out):
    video = footage.generate(tmp_path / "in.mkv", 2, "160x90")
    os.truncate(video, video.stat().st_size // 2)
    assert "is cut short" in (await transcode(video)).error
    assert not list(out.iterdir())


@needs_ffmpeg
@pytest.mark.slow
async def test_the_documented_examples(write, tmp_path, out):
    (lines,) = blocks("docs/reference/tasks/segments.md", "yaml")
    (sink,) = blocks("docs/guides/video.md", "yaml")
    paths = {"SOURCE": str(write("text", "ab\n" * 9)), "OUT": str(out / "upper")}
    await run_async(write("lines.yaml", lines), variables=paths)
    assert (out / "upper").read_text() == "AB\n" * 9
    head = (ROOT / "configs" / "video.yaml").read_text().partition("  write:")[0]
    uneven = ("-vf", "select='gt(random(0),0.5)'", "-fps_mode", "vfr", *footage.H264, "-g", 10)
    video = footage.generate(tmp_path / "in.mp4", 6, "320x180", *uneven)
    variables = {"VIDEO": str(video), "OUT": str(out / "out.mp4"), "SEGMENT": "1"}
    await run_async(write("mp4.yaml", head + sink), variables=variables)
    times = footage.frame_times(video)
    assert footage.frame_times(out / "out.mp4") == pytest.approx(times, abs=1e-4)

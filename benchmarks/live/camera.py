"""Real footage over three uplinks that replay LTE traces, beside SRT on the best one of them."""

import asyncio
import subprocess
import sys
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.harness import PAYLOAD, side_by_side
from benchmarks.live.feed import ALLOWED_LAG, MAX_LAG, Feed, percentile, piped, running
from benchmarks.paths.network import MBIT, bare_links, bed_for
from benchmarks.traces import JUDGED, UPLINKS, seeds_of, three_uplinks, traces_of
from streamgrid.tasks import mpegts
from streamgrid.tasks.mpegts import PACKET
from tests.testbed import footage
from tests.testbed.hosts import NETWORK
from tests.testbed.namespaces import tool

_RATE, _DATAGRAM, _VIDEO_PID, _QUEUE = 8 * MBIT, 7 * PACKET, 0x100, 0.5
_SRT, _SRT_PORT, _UDP_PORT, _TIME_TO_CONNECT = "srt-live-transmit", 5500, 5501, 1.5
_ENCODING = (
    "-c:v libx264 -preset superfast -pix_fmt yuv420p -force_key_frames expr:gte(t,n_forced) "
    "-b:v 7.5M -minrate 7.5M -maxrate 7.5M -bufsize 2M -c:a aac -b:a 64k"
)


class Seen(NamedTuple):
    """Shares are of all the frames that were played."""

    intact: float
    in_time: float
    damaged: int
    complaints: int
    lags: list[float]

    def __str__(self) -> str:
        lags = self.lags or [float("nan")]
        return (
            f"{self.in_time:.1%} intact and in time ({self.intact:.1%} intact), "
            f"{self.damaged} damaged, {self.complaints} complaints; lag {median(lags):.2f} s, "
            f"p99 {percentile(lags, 0.99):.2f}, at most {max(lags):.2f}"
        )


async def camera(options, folder, targets):
    if not (options.traces and options.video and tool(_SRT)) or footage.MISSING:
        sys.exit(f"--case camera needs --traces, --video, ffmpeg and {_SRT}")
    seconds, traces = options.seconds or 60, traces_of(options, JUDGED)
    networks = {seed: three_uplinks(traces, seed, _QUEUE) for seed in seeds_of(options, 6)}
    source = _encode(options.video, folder, seconds)
    runs = (by(folder, source, each) for each in networks.values() for by in (_by_pipe, _by_srt))
    feeds = await side_by_side(options.parallel or 6, runs)
    pictures, _ = await _decode(source)
    seen = await side_by_side(2, (_judge(feed, pictures) for feed in feeds))
    ours, theirs = seen[::2], seen[1::2]
    for (seed, network), our, their in zip(networks.items(), ours, theirs, strict=True):
        rates = _rates(network.scenario(folder), seconds).values()
        room = ", ".join(f"{fmean(each) / MBIT:.1f}" for each in rates)
        print(f"        seed {seed}, {room} Mbit/s:\n          pipe {our}\n          SRT  {their}")
    faults = sum(each.damaged + each.complaints for each in ours)
    targets.check(not faults, f"{faults} damaged frames and complaints from the decoder", "none")
    our_share, their_share = fmean(each.in_time for each in ours), fmean(x.intact for x in theirs)
    figure = f"{our_share:.1%} of the frames are intact and in time, by SRT {their_share:.1%}"
    targets.check(our_share > their_share, figure, "more than by SRT")


def _encode(video, folder, seconds):
    """A key frame a second, in a stream of a constant rate, so that it can be played by size."""
    once, looped = folder / "once.mp4", folder / "looped.ts"
    footage.ffmpeg("-i", video, "-t", seconds, *_ENCODING.split(), once)
    muxing = "-c", "copy", "-muxrate", round(8 * _RATE)
    footage.ffmpeg("-stream_loop", -1, "-i", once, "-t", seconds, *muxing, looped)
    return looped


def _rates(scenario, seconds):
    return {
        device: [scenario.uplink("a", "out", at + 0.5, device).rate for at in range(seconds)]
        for device in UPLINKS
    }


async def _by_pipe(folder, source, network):
    feed, flags = Feed(source, _RATE, _DATAGRAM), (f"--max-lag={MAX_LAG}s", "--cut-at=keyframes")
    async with bed_for(folder, network) as bed, piped(bed, feed, *flags):
        await feed.begin()
        bed.links.begin()
    return feed


async def _by_srt(folder, source, network):
    """The best uplink is the one that has room for the most of the feed, second by second."""
    feed, latency = Feed(source, _RATE, _DATAGRAM), f"latency={MAX_LAG * 1000:.0f}"
    rates = _rates(network.scenario(folder), round(feed.seconds))
    best = max(rates, key=lambda device: sum(min(x * PAYLOAD, _RATE) for x in rates[device]))
    async with bare_links(folder, network, begin=False) as links:
        a, b = links.hosts["a"], links.hosts["b"]
        route = f"route add {NETWORK} via {a.devices[best].gateway} dev {best} metric 0"
        await a.namespace.batch("ip", [route])
        listen = [_SRT, "-q", "-ll:fatal", f"srt://:{_SRT_PORT}?{latency}", "file://con"]
        send = [_SRT, "-q", "-ll:fatal", f"udp://127.0.0.1:{_UDP_PORT}?rcvbuf={2**22}"]
        async with (
            running(b, listen, feed.recorder),
            running(a, [*send, f"srt://{b.address}:{_SRT_PORT}?{latency}"]),
            running(a, [*feed.player, str(_UDP_PORT)]),
        ):
            await asyncio.sleep(_TIME_TO_CONNECT)
            await feed.begin()
            links.begin()
            await feed.until(feed.seconds + ALLOWED_LAG + 0.5)
        assert a.traffic(best).sent > a.traffic().sent / 2
    return feed


async def _decode(path):
    """The checksum of each picture by its time, and how many warnings and errors ffmpeg gave."""
    options = "-copyts -fps_mode passthrough -enc_time_base 1/90000 -f framecrc -"
    process = await asyncio.create_subprocess_exec(
        *("ffmpeg", "-nostdin", "-v", "repeat+warning", "-i", path, *options.split()),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    printed, complaints = await process.communicate()
    rows = (line.split(b",") for line in printed.splitlines() if line.startswith(b"0,"))
    return {int(row[2]): row[5] for row in rows}, len(complaints.splitlines())


async def _judge(feed, originals):
    pictures, complaints = await _decode(feed.copy)
    intact = [time for time, picture in pictures.items() if originals.get(time) == picture]
    sent, received = _frame_ends(feed.source), _frame_ends(feed.copy)
    units = [(sent[time], received[time]) for time in intact if time in received]
    lags = [lag for _, lag in feed.timed(units)]
    shares = (
        count / len(originals) for count in (len(intact), sum(x <= ALLOWED_LAG for x in lags))
    )
    return Seen(*shares, len(pictures) - len(intact), complaints, lags)


def _frame_ends(path):
    """The offset at which each frame ends, by the time at which it is shown."""
    data, ends, shown_at = path.read_bytes(), {}, None
    for at in range(0, len(data) - PACKET + 1, PACKET):
        if mpegts.pid_at(data, at + 1) == _VIDEO_PID and data[at + 3] & 0x10:
            if data[at + 1] & 0x40:
                shown_at, _ = mpegts.times(mpegts.payload(data[at : at + PACKET])) or (None, None)
            ends[shown_at] = at + PACKET
    return ends

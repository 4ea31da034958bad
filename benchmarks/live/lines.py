"""Numbered lines on one uplink, which the sender's traffic with the coordinator shares."""

import asyncio
import os
from statistics import median

from benchmarks.harness import side_by_side
from benchmarks.live.feed import (
    ALLOWED_LAG,
    MAX_LAG,
    Feed,
    is_connected,
    percentile,
    piped,
    running,
)
from benchmarks.paths.network import MBIT, bed_for, way, with_uplinks
from tests.testbed.cluster import PATIENCE, within
from tests.testbed.faults import Victim, killed
from tests.testbed.files import same_content

_LINE, _DIGITS = 500, 9
_UPLINK, _ROUND_TRIP_MS, _SOCAT_PORT = "up1", 40, 5400
_MAX_LAG_FLAG = f"--max-lag={MAX_LAG}s"
_ADDED_DELAY, _CARRIED, _RETURN = 0.02, 0.85, 1.5
_BEFORE, _AFTER = 3, 7
"""The seconds of feed on either side of an outage."""


def _feed(folder, mbits, seconds):
    source = folder / f"{os.urandom(4).hex()}.txt"
    with source.open("w") as file:
        for number in range(1, round(mbits * MBIT * seconds / _LINE) + 1):
            print(f"{number:0{_DIGITS}}{os.urandom((_LINE - _DIGITS) // 2).hex()}", file=file)
    return Feed(source, mbits * MBIT, _LINE)


def _bed(folder, mbits):
    return bed_for(folder, with_uplinks({_UPLINK: way(mbits, _ROUND_TRIP_MS)}))


def _arrivals(feed):
    """When each line came, and its lag. Lines must be whole, in order, and all accounted for."""
    sent, lines = feed.source.read_bytes(), feed.copy.read_bytes().splitlines(keepends=True)
    ends = [int(line[:_DIGITS]) * _LINE for line in lines]
    assert ends == sorted({*ends})
    assert lines == [sent[end - _LINE : end] for end in ends]
    assert len(lines) * _LINE + feed.dropped == len(sent), f"{feed.dropped} bytes count as dropped"
    return feed.timed([(end, place * _LINE) for place, end in enumerate(ends, 1)])


async def delay(options, folder, targets):
    """The coordinator is dead for the second third of the run, and is started for the last."""
    seconds = options.seconds or 45
    ours, theirs = (_feed(folder, 0.4, seconds) for _ in range(2))
    async with _bed(folder, 100) as bed:
        a, b = bed.links.hosts["a"], bed.links.hosts["b"]
        listen = ["socat", "-u", f"TCP-LISTEN:{_SOCAT_PORT}", "-"]
        connect = ["socat", "-u", "-", f"TCP:{b.address}:{_SOCAT_PORT},nodelay"]
        async with running(b, listen, theirs.recorder):
            assert await within(PATIENCE, lambda: b.listens_on(_SOCAT_PORT))
            async with running(a, theirs.player, connect), piped(bed, ours):
                await asyncio.gather(ours.begin(), theirs.begin())
                await ours.until(seconds / 3)
                async with killed(Victim(bed, None)):
                    await ours.until(2 * seconds / 3)
    both = _arrivals(ours), _arrivals(theirs)
    for third, name in enumerate(["is up", "is dead", "starts again"]):
        lags = [
            [lag for at, lag in each if int(3 * (at - lag) / seconds) == third] for each in both
        ]
        our_p99, their_p99 = (percentile(each, 0.99) for each in lags)
        figure = (
            f"the coordinator {name}: p99 {our_p99 * 1000:.1f} ms, socat {their_p99 * 1000:.1f}; "
            f"median {median(lags[0]) * 1000:.1f}, socat {median(lags[1]) * 1000:.1f}"
        )
        targets.check(our_p99 - their_p99 <= _ADDED_DELAY, figure, "20 ms more than socat")


async def overload(options, folder, targets):
    async def measure(mbits):
        feed = _feed(folder, 2 * mbits, options.seconds or 30)
        async with _bed(folder, mbits) as bed, piped(bed, feed, _MAX_LAG_FLAG):
            await feed.begin()
        arrivals = _arrivals(feed)
        worst = max(lag for _, lag in arrivals)
        carried = sum(at < feed.seconds for at, _ in arrivals) * _LINE / feed.seconds / mbits / MBIT
        figure = f"twice {mbits} Mbit/s: lag at most {worst:.2f} s, {carried:.1%} of the link used"
        met = worst <= ALLOWED_LAG and carried >= _CARRIED
        targets.check(met, figure, f"{ALLOWED_LAG} s, {_CARRIED:.0%}")

    await side_by_side(options.parallel or 3, map(measure, (0.5, 2, 8)))


async def outage(options, folder, targets):
    """What was on its way when the link went silent cannot be called back, and comes late."""

    async def measure(silent):
        feed, back_at = _feed(folder, 2, _BEFORE + silent + _AFTER), _BEFORE + silent
        async with _bed(folder, 4) as bed, piped(bed, feed, _MAX_LAG_FLAG):
            await feed.begin()
            await feed.until(_BEFORE)
            bed.links.set_uplink("a", _UPLINK, 0)
            await feed.until(back_at)
            bed.links.set_uplink("a", _UPLINK, 4 * MBIT, _ROUND_TRIP_MS / 2000)
        late = [at for at, lag in _arrivals(feed) if lag > ALLOWED_LAG]
        timely = (at for at, _ in _arrivals(feed) if at > max([back_at, *late]))
        took = min(timely, default=feed.now) - back_at
        figure = (
            f"silent for {silent:g} s: within {ALLOWED_LAG} s of the present after {took:.2f} s, "
            f"and {len(late) * _LINE / feed.rate:.2f} s of the feed came later than that"
        )
        targets.check(took <= _RETURN, figure, f"{_RETURN} s")

    await side_by_side(options.parallel or 4, map(measure, options.outages))


async def recording(options, folder, targets):
    """A live sink and a file share the uplink. Once the feed has ended, its limit is lifted."""

    async def measure(ratio):
        feed = _feed(folder, 4, options.seconds or 30)
        kept = feed.copy.with_name("recording")
        source = {"uses": "exec", "with": {"command": feed.player}, "worker": "a"}
        sink = {"inputs": ["source"], "worker": "b"}
        tasks = {
            "source": source | {"max_lag": f"{MAX_LAG}s"},
            "live": sink | {"uses": "exec", "with": {"command": feed.recorder}},
            "record": sink | {"uses": "file.write", "with": {"path": kept}},
        }
        async with _bed(folder, 4 * ratio) as bed:
            job = await bed.submit(tasks)
            await bed.until(job, is_connected)
            await feed.begin()
            await feed.until(feed.seconds)
            recorded = (await bed.client.status(job)).tasks["record"].bytes_in
            await feed.until(feed.seconds + ALLOWED_LAG)
            bed.links.lift_limits()
            status = await bed.client.wait(job, timeout=PATIENCE)
        assert status.state == "succeeded", status.error
        assert await same_content(feed.source, kept)
        feed.dropped = status.tasks["source"].dropped or 0
        arrivals, room = _arrivals(feed), ratio * feed.rate * feed.seconds
        lags, size = [lag for _, lag in arrivals], feed.source.stat().st_size
        live = sum(at < feed.seconds for at, _ in arrivals) * _LINE
        figure = (
            f"a link of {ratio} times the feed: the live sink gets {1 - feed.dropped / size:.1%}, "
            f"with a median lag of {median(lags):.2f} s and at most {max(lags):.2f}; it has "
            f"{live / room:.1%} of the link and the recording {recorded / room:.1%}"
        )
        is_fed = live >= _CARRIED * room if ratio < 1 else not feed.dropped
        target = f"{ALLOWED_LAG} s; all of the feed, or {_CARRIED:.0%} of the link"
        targets.check(is_fed and max(lags) <= ALLOWED_LAG, figure, target)

    await side_by_side(options.parallel or 2, map(measure, (1.25, 0.5)))

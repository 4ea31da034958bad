"""A file that is played at a steady rate from "a", and recorded as it arrives at "b"."""

import asyncio
import shlex
import sys
import time
from bisect import bisect_left
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.live import ends
from tests.testbed.cluster import PATIENCE, within

MAX_LAG = 2.0
ALLOWED_LAG = MAX_LAG + 0.5
_ENDS = sys.executable, "-IS", ends.__file__
_NOTICE = 0.2


class Feed:
    """Its times are seconds since it began to play."""

    def __init__(self, source: Path, rate: float, chunk: int) -> None:
        own = Path(mkdtemp(dir=source.parent))
        self.source, self.rate, self.copy, self._cue = source, rate, own / "copy", own / "cue"
        self.seconds = source.stat().st_size / rate
        self.player = [*_ENDS, "play", *map(str, (source, self._cue, rate, chunk))]
        self.recorder = [*_ENDS, "record", str(self.copy)]
        self.dropped = 0

    @property
    def now(self) -> float:
        return time.monotonic() - self._began_at

    async def begin(self) -> None:
        assert await within(PATIENCE, self.copy.exists), "the recorder did not start"
        self._began_at = time.monotonic() + _NOTICE
        (draft := self._cue.with_suffix(".new")).write_text(str(self._began_at))
        draft.rename(self._cue)
        await self.until(0)

    async def until(self, moment: float) -> None:
        await asyncio.sleep(moment - self.now)

    def timed(self, units: list[tuple[int, int]]) -> list[tuple[float, float]]:
        """Takes where each unit ends in the source and in the copy. Gives its arrival and lag."""
        rows = [line.split() for line in self.copy.with_suffix(".times").read_text().splitlines()]
        totals = [int(total) for _, total in rows]
        arrivals = (float(rows[bisect_left(totals, end)][0]) - self._began_at for _, end in units)
        return [(at, at - sent / self.rate) for at, (sent, _) in zip(arrivals, units, strict=True)]


def is_connected(status) -> bool:
    return any(path.connections for channel in status.channels for path in channel.paths)


@asynccontextmanager
async def piped(bed, feed: Feed, *flags: str):
    """The feed is ready to begin as this is entered, and has arrived once it is left."""
    pipe = await bed.start_pipe(
        *flags, "--source-command", shlex.join(feed.player), "--", *feed.recorder
    )
    await pipe.until(is_connected)
    yield
    await feed.until(feed.seconds + ALLOWED_LAG)
    bed.links.lift_limits()
    assert await asyncio.wait_for(pipe.exited(), PATIENCE) == 0, pipe.err
    feed.dropped = (await bed.client.status("pipe")).tasks["source"].dropped or 0


@asynccontextmanager
async def running(host, *commands: list[str]):
    """A shell's pipeline, of which only the first command has to be told to end."""
    first, *rest = map(shlex.join, commands)
    line = f"exec {first}" + "".join(f" > >({each})" for each in rest)
    process = await host.start("bash", "-c", line)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        process.stdin.close()
        await process.communicate()


def percentile(values, share: float) -> float:
    ordered = sorted(values)
    return ordered[int(share * (len(ordered) - 1))]

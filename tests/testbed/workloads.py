"""Tasks that benchmarks and tests ship beside their pipelines."""

import asyncio
import os
import random
import time
import zlib
from pathlib import Path

from streamgrid import Context, Duration, Rate, Size, TaskError, TransientError, task

STAMP_EVERY = 50_000
_TIMED_EVERY = 0.01


class Gate:
    """A place in a task at which another process can hold it, and see that it is there."""

    def __init__(self, folder: str | Path, name: str) -> None:
        self._shut, self._reached = Path(folder, f"{name}.shut"), Path(folder, f"{name}.reached")

    def shut(self) -> None:
        self._reached.unlink(missing_ok=True)
        self._shut.touch()

    def open(self) -> None:
        self._shut.unlink(missing_ok=True)

    @property
    def reached_at(self) -> float | None:
        """The Unix time at which a task came to the shut gate, if one has."""
        return self._reached.stat().st_mtime if self._reached.exists() else None

    async def go_through(self) -> None:
        if self._shut.exists():
            self._reached.touch()
        while self._shut.exists():
            await asyncio.sleep(0.01)


def add(sums: dict[str, int], data: bytes) -> None:
    """Keeps the same figures as the built-in `checksum`."""
    sums["crc32"] = zlib.crc32(data, sums.get("crc32", 0))
    sums["length"] = sums.get("length", 0) + len(data)


@task(role="source")
async def noise(
    ctx: Context, until: str, block: int = 256 * 2**10, rate: Rate | None = None
) -> dict[str, int]:
    """Sends blocks that all differ until the file `until` exists. Returns their checksum."""
    sums, pool = ctx.state.setdefault("sums", {}), os.urandom(2 * block)
    while not (sums and os.path.exists(until)):
        start = random.randrange(block)
        add(sums, data := pool[start : start + block])
        await ctx.emit(data)
        await (ctx.wait(asyncio.sleep(block / rate)) if rate else ctx.safe_point())
    return sums


@task(role="transform")
async def scramble(ctx: Context) -> dict[str, dict[str, int]]:
    """Stateful, and never the same twice: a rerun of any batch would change its checksums."""
    taken, given = ctx.state.setdefault("taken", {}), ctx.state.setdefault("given", {})
    async for batch in ctx.input:
        add(taken, batch)
        cut = random.randrange(len(batch))
        for part in (batch[cut:], os.urandom(random.randint(1, 64)) + batch[:cut]):
            add(given, part)
            await ctx.emit(part)
    return {"taken": taken, "given": given}


@task(role="sink")
async def stalled(ctx: Context, until: str) -> int:
    """Takes 100 MB, then nothing until the file `until` exists."""
    async for batch in ctx.input:
        ctx.state["length"] = ctx.state.get("length", 0) + len(batch)
        while ctx.state["length"] >= 10**8 and not os.path.exists(until):
            await asyncio.sleep(0.05)
    return ctx.state["length"]


@task(role="source")
async def paced(
    ctx: Context, until: str, rate: Rate, burst: Duration = 1, rest: Duration = 0
) -> int:
    """Sends at up to `rate` for `burst`, then nothing for `rest`, until the file `until` exists."""
    block = os.urandom(min(int(rate / 20), 256 * 2**10))
    while not os.path.exists(until):
        ends_at = time.monotonic() + burst
        while (now := time.monotonic()) < ends_at:
            await ctx.emit(block)
            ctx.state["length"] = ctx.state.get("length", 0) + len(block)
            await ctx.wait(asyncio.sleep(now + len(block) / rate - time.monotonic()))
        await ctx.wait(asyncio.sleep(rest))
    return ctx.state.get("length", 0)


@task(role="source")
async def prose(ctx: Context, until: str) -> dict[str, int]:
    """Like `noise`, but it compresses about tenfold."""
    words = [os.urandom(12).hex().encode() for _ in range(200)]
    sums, block = ctx.state.setdefault("sums", {}), b" ".join(random.choices(words, k=10_000))
    while not (sums and os.path.exists(until)):
        add(sums, block)
        await ctx.emit(block)
        await ctx.safe_point()
    return sums


@task(role="transform")
async def hoard(ctx: Context, size: Size) -> None:
    """A relay with `size` bytes of state."""
    ctx.state.setdefault("hoard", bytes(size))
    async for batch in ctx.input:
        await ctx.emit(batch)


@task(role="transform")
async def crunch(ctx: Context, rate: Rate) -> None:
    """A relay that needs a whole core to keep up `rate`."""
    async for batch in ctx.input:
        done_at = time.thread_time() + len(batch) / rate
        while time.thread_time() < done_at:
            sum(range(1000))
        await ctx.emit(batch)


@task(role="sink")
async def stopwatch(ctx: Context, rate: Rate | None = None) -> dict[str, object]:
    """Takes input at up to `rate`. Returns its checksum, and Unix times with the totals by then."""
    sums, totals = ctx.state.setdefault("sums", {}), ctx.state.setdefault("totals", [])
    async for batch in ctx.input:
        add(sums, batch)
        # Batches that come together make one entry, which keeps the checkpoints small.
        if len(totals) > 1 and time.time() - totals[-2][0] < _TIMED_EVERY:
            totals.pop()
        totals.append((time.time(), sums["length"]))
        if rate:
            await asyncio.sleep(len(batch) / rate)
    return {"sums": sums, "totals": totals}


@task(role="transform")
async def stamp(ctx: Context, lag: Size, gates: str) -> None:
    """Puts a running checksum into the stream at intervals, and keeps the last `lag` bytes back.

    So all of its state shows in its output, which depends neither on `lag` nor on batch sizes.
    """
    sums = ctx.state.setdefault("sums", {"length": 0})
    ctx.on_checkpoint(Gate(gates, "barrier").go_through)
    async for batch in ctx.input:
        await Gate(gates, "batch").go_through()
        stream, rest = bytearray(ctx.state.get("kept", b"")), memoryview(batch)
        while piece := rest[: STAMP_EVERY - sums["length"] % STAMP_EVERY]:
            add(sums, piece)
            stream += piece
            if sums["length"] % STAMP_EVERY == 0:
                stream += sums["crc32"].to_bytes(4)
            rest = rest[len(piece) :]
        ctx.state["kept"] = bytes(stream[-lag:])
        if due := stream[:-lag]:
            await ctx.emit(due)
    await ctx.emit(ctx.state["kept"])


@task(role="sink")
async def witness(ctx: Context, gates: str) -> dict[str, int]:
    """A checksum that syncs and commits as a file sink does, with a gate at each step."""
    sums, step = ctx.state.setdefault("sums", {}), "sync"
    ctx.on_checkpoint(lambda: Gate(gates, step).go_through())
    async for batch in ctx.input:
        add(sums, batch)
    step = "last-sync"
    await ctx.ready_to_commit()
    await Gate(gates, "commit").go_through()
    return sums


def _blocks(size: int):
    return ((n, random.Random(n).randbytes(10**6) * 50) for n in range(size // (50 * 10**6)))


def _entries(size: int):
    return ((f"key-{n:012}", n.to_bytes(8) * 10) for n in range(size // 100))


SHAPES = {"blocks": _blocks, "entries": _entries}
"""Each yields the items of a dict that encodes to about `size` bytes."""


@task(role="transform")
async def archive(ctx: Context, shape: str, size: Size) -> dict[str, bool]:
    """A relay with a large state, every item of which it checks at the end."""
    if inherited := "items" in ctx.state:
        items = ctx.state["items"]
    else:
        items = ctx.state["items"] = dict(SHAPES[shape](size))
    async for batch in ctx.input:
        await ctx.emit(batch)
    pairs = zip(items.items(), SHAPES[shape](size), strict=True)
    return {"inherited": inherited, "intact": all(found == made for found, made in pairs)}


@task(role="transform")
async def doomed(ctx: Context) -> None:
    """Fails at its first batch."""
    async for _ in ctx.input:
        raise TaskError("it was meant to fail")


@task(role="sink")
async def unwell(ctx: Context, until: str) -> None:
    """Fails for as long as the file `until` does not exist."""
    if not os.path.exists(until):
        raise TransientError("it was meant to fail for now")
    async for _ in ctx.input:
        pass


def add_kb(record: dict) -> dict:
    record["kb"] = record["bytes"] / 1024
    return record


@task(role="source")
async def metronome(ctx: Context, rate: int, count: int) -> None:
    """One record at a time, each with the moment that it was sent."""
    began = time.monotonic() - ctx.state.setdefault("n", 0) / rate
    while (n := ctx.state["n"]) < count:
        await ctx.wait(asyncio.sleep(began + n / rate - time.monotonic()))
        await ctx.emit([{"n": n, "sent": time.monotonic()}])
        ctx.state["n"] += 1


@task(role="sink", movable=False)
async def delays(ctx: Context) -> list[float]:
    """Returns each record's delay. The delays stay out of its state, which must not grow."""
    return [time.monotonic() - record["sent"] async for batch in ctx.input for record in batch]

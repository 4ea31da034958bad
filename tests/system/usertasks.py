"""Tasks and schedulers as users might write them, well or badly. Shipped beside test pipelines."""

import asyncio
import ctypes
import hashlib
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from streamgrid import Context, task
from streamgrid.scheduling import Move, Scheduler


async def exists(path):
    while not os.path.exists(path):
        await asyncio.sleep(0.01)


@task
async def numbers(ctx: Context, count: int, start: int = 0) -> int:
    for n in range(ctx.state.get("next", start), start + count):
        await ctx.emit([{"n": n, "pair": (n, {n})}])
        ctx.state["next"] = n + 1
        await ctx.safe_point()
    return start + count


@task
async def collect(ctx: Context, gate: str = "/") -> dict:
    await ctx.wait(exists(gate))
    async for batch in ctx.input:
        for record in batch:
            assert record.pop("pair") == (record["n"], {record["n"]})
            ctx.state.setdefault(ctx.input.origin, []).append(record["n"])
    return ctx.state


@task
async def echo(ctx: Context, value: Any = None, number: int = 0):
    print("echoing", value)
    return value


@task
async def first_batch(ctx: Context) -> int:
    return len(await anext(ctx.input))


@task
async def fail_at_end(ctx: Context, gate: str = "/"):
    async for _ in ctx.input:
        pass
    await exists(gate)
    raise ValueError("the figures do not add up")


@task
async def header_first(ctx: Context):
    await ctx.emit(b"header")


@task
async def exits(ctx: Context):
    raise SystemExit(3)


@task
async def segfaults(ctx: Context):
    ctypes.string_at(0)


@task
async def returns_a_hash(ctx: Context):
    return hashlib.sha256()


@task
async def idle(ctx: Context, gate: str, log: str = os.devnull, poison: bool = False) -> list:
    ctx.state.setdefault("route", []).append((ctx.worker, ctx.resumed))
    if poison:
        ctx.state["hash"] = hashlib.sha256()
    try:
        await ctx.wait(exists(gate))
        return ctx.state["route"]
    finally:
        with open(log, "a") as file:
            print(ctx.worker, ctx.stop_reason, file=file)
        if ctx.stop_reason:
            ctx.state["route"].clear()
            await ctx.emit(b"from a finally block")


@task
async def never_safe(ctx: Context, gate: str) -> str:
    await exists(gate)
    return ctx.worker


@task
async def holds_the_gil(ctx: Context, seconds: int, pid_file: str = os.devnull):
    child = subprocess.Popen(["sleep", "100"])
    await asyncio.sleep(0.3)  # lets the runner report that the task is running
    Path(pid_file).write_text(f"{os.getpid()} {child.pid}")
    ctypes.PyDLL(None).sleep(seconds)
    child.kill()
    child.wait()


@task
async def slow_with_a_ticker(ctx: Context):
    async def tick():
        while True:
            await ctx.wait(asyncio.sleep(0.001))

    ticker = asyncio.create_task(tick())
    try:
        async for batch in ctx.input:
            await asyncio.sleep(0.005)
            await ctx.emit(batch)
    finally:
        ticker.cancel()


@task
async def counts_timeouts(ctx: Context, gate: str, log: str) -> int:
    ctx.state.setdefault("timeouts", 0)
    while not os.path.exists(gate):
        try:
            async with asyncio.timeout(0.001):
                await ctx.wait(asyncio.Event().wait())
        except TimeoutError:
            ctx.state["timeouts"] += 1
            with open(log, "a") as file:
                file.write(".")
    return ctx.state["timeouts"]


@task
async def leaves_an_emit_behind(ctx: Context):
    ctx.state["stray"] = asyncio.create_task(ctx.emit(b"late"))


@task
async def forgets_to_await(ctx: Context):
    ctx.emit(b"lost")


@task
async def large_result(ctx: Context) -> bytes:
    return bytes(4_000_000)


@task
async def keeps_a_secret(ctx: Context, gate: str, size: int) -> str:
    if not ctx.resumed:
        ctx.state["secret"] = os.urandom(size)
        ctx.state["digest"] = hashlib.sha256(ctx.state["secret"]).digest()
    await ctx.wait(exists(gate))
    intact = hashlib.sha256(ctx.state["secret"]).digest() == ctx.state["digest"]
    return "intact" if intact and ctx.resumed else "lost"


class Shuttle(Scheduler):
    def __init__(self, to: str) -> None:
        self.to = to

    def place(self, task, view):
        return next(worker for worker in task.candidates if worker != self.to)

    def review(self, view):
        ready = [t for t in view.tasks.values() if t.can_move and t.worker != self.to]
        return Move(ready[0].name, self.to, "my own reason") if ready else None


class Faulty(Scheduler):
    def __init__(self, fault: str) -> None:
        self.fault, self.asked = fault, 0

    def place(self, task, view):
        return "mars" if self.fault == "nonsense" else task.candidates[0]

    def review(self, view):
        self.asked += 1
        if self.asked > 1:
            {"raise": lambda: 1 / 0, "die": lambda: os._exit(7), "hang": lambda: time.sleep(99)}[
                self.fault
            ]()


@task(role="source")
async def script(ctx: Context, steps: list[list[dict] | str]) -> None:
    """Sends each batch, and waits for each file."""
    while (at := ctx.state.setdefault("at", 0)) < len(steps):
        await (ctx.wait(exists(steps[at])) if isinstance(steps[at], str) else ctx.emit(steps[at]))
        ctx.state["at"] += 1


@task(role="source")
async def clock(ctx: Context, key: str, gate: str) -> int:
    """A record for each second of event time, a hundred times as fast."""
    while not os.path.exists(gate):
        await ctx.emit([{"k": key, "t": ctx.state.setdefault("t", 0)}])
        ctx.state["t"] += 1
        await ctx.wait(asyncio.sleep(0.01))
    return ctx.state["t"]


@task(role="source")
async def trickle(ctx: Context, path: str, gate: str) -> None:
    """Sends up to half of a file slowly, and the rest once the gate opens."""
    data = Path(path).read_bytes()
    while (at := ctx.state.setdefault("at", 0)) < len(data) // 2 and not os.path.exists(gate):
        await ctx.emit(data[at : at + 1000])
        ctx.state["at"] += 1000
        await ctx.wait(asyncio.sleep(0.03))
    await ctx.wait(exists(gate))
    await ctx.emit(data[at:])


def dawdle(record: dict) -> dict:
    """Is slow for as long as the file that the record names exists."""
    if os.path.exists(record["brake"]):
        time.sleep(0.05)
    return {"n": record["n"], "k": record["k"]}


async def whereabouts(record: dict) -> dict:
    return record | {"pid": os.getpid()}


@task(role="source")
async def slow_to_return(ctx: Context, size: int, gate: str) -> None:
    await ctx.emit(bytes(size))
    await exists(gate)


@task
async def straggles(ctx: Context, folder: str) -> list[str]:
    """Fails once, leaving a thread that writes later. Returns the files that it then finds."""

    def write_late():
        time.sleep(1.5)
        Path(folder, "late").touch()

    if not Path(folder, "failed").exists():
        Path(folder, "failed").touch()
        asyncio.get_running_loop().run_in_executor(None, write_late)
        raise RuntimeError("it was meant to fail once")
    return sorted(os.listdir(folder))

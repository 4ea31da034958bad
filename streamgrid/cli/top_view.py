"""The tables that `top` draws, and the loop that keeps them fresh on a terminal."""

import asyncio
import os
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from msgspec import Struct

from streamgrid.cli.display import tabulate
from streamgrid.client import AsyncClient
from streamgrid.client.async_client import report_outages
from streamgrid.errors import RequestError
from streamgrid.protocol import path_text, status_text
from streamgrid.protocol.status import (
    ChannelStatus,
    JobStatus,
    PathState,
    TaskState,
    WorkerState,
    WorkerStatus,
)
from streamgrid.units import format_duration, format_rate

_EVERY = 1.0
_ENDED_JOBS, _MOVES = 5, 20
_LATE_AFTER = 3.0

_Section = tuple[Sequence[str], Sequence[Sequence[str]]]


class Overview(Struct, frozen=True):
    workers: list[WorkerStatus]
    jobs: list[JobStatus]
    """Every active job, then the latest of those that have ended."""


async def gather(client: AsyncClient) -> Overview:
    jobs = []
    for job in await client.jobs(_ENDED_JOBS):
        with suppress(RequestError):  # it has just been forgotten
            jobs.append(await client.status(job.id))
    jobs.sort(key=lambda job: (job.state.ended, -job.submitted_at))
    return Overview(await client.workers(), jobs)


def draw(overview: Overview, height: int | None = None) -> list[str]:
    """The tables share `height`, and each has its most telling rows first."""
    workers, jobs = overview.workers, overview.jobs
    up = sum(worker.state is WorkerState.UP for worker in workers)
    active = sum(not job.state.ended for job in jobs)
    lines = [f"workers up: {up} of {len(workers)}; jobs active: {active}"]
    tables = [t for t in (_workers(workers), _jobs(jobs), _flows(jobs), _moves(jobs)) if t[1]]
    while height and len(tables) > 1 and height <= sum(2 + min(len(r), 2) for _, r in tables):
        tables.pop()  # or each would have only its headings
    sizes = [len(rows) for _, rows in tables]
    room = sum(sizes) if height is None else height - 1 - 2 * len(tables)
    for (headings, rows), share in zip(tables, _share_out(room, sizes), strict=True):
        shown = rows if share >= len(rows) else rows[: max(share - 1, 0)]
        lines += ["", *tabulate(headings, shown)]
        lines += [f"and {len(rows) - len(shown)} more"] * (len(shown) < len(rows))
    return lines


async def show_live(client: AsyncClient) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    report_outages(client, lambda _: None)  # the first line of the picture says it
    overview, gathered_at = await gather(client), time.monotonic()

    async def keep_fresh() -> None:
        nonlocal overview, gathered_at
        while True:
            await asyncio.sleep(_EVERY)
            overview, gathered_at = await gather(client), time.monotonic()

    console, refreshing = Console(), asyncio.create_task(keep_fresh())
    with _quit_key() as quit, Live(console=console, screen=True, auto_refresh=False) as live:
        try:
            while not (quit.done() or refreshing.done()):
                first, *rest = draw(overview, console.height)
                if (age := time.monotonic() - gathered_at) > _LATE_AFTER:
                    first = f"no answer from the coordinator for {format_duration(round(age))}"
                text = Text(
                    "\n".join([f"{first}; q quits", *rest]), no_wrap=True, overflow="ellipsis"
                )
                text.highlight_regex(r"(?<=\n\n).*", "reverse")
                live.update(text, refresh=True)
                await asyncio.wait([quit], timeout=_EVERY / 2)
            if refreshing.done():
                refreshing.result()
        finally:
            refreshing.cancel()


@contextmanager
def _quit_key() -> Iterator[asyncio.Future[None]]:
    """Yields a future that q completes. Other keys are not echoed."""
    loop = asyncio.get_running_loop()
    quit: asyncio.Future[None] = loop.create_future()
    if not sys.stdin.isatty():
        yield quit
        return

    def on_key() -> None:
        keys = b""
        with suppress(OSError):
            keys = os.read(0, 64)
        if (not keys or b"q" in keys.lower()) and not quit.done():
            quit.set_result(None)

    settings, blocks = termios.tcgetattr(0), os.get_blocking(0)
    tty.setcbreak(0)
    loop.add_reader(0, on_key)
    os.set_blocking(0, blocks)  # uvloop has just changed that, and for stdout too if they are one
    try:
        yield quit
    finally:
        loop.remove_reader(0)
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _share_out(room: int, sizes: list[int]) -> list[int]:
    """Each table gets an equal share of the rows, and short ones pass on what they do not need."""
    shares = [0] * len(sizes)
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        shares[index] = min(sizes[index], max(room, 0) // (len(sizes) - done))
        room -= shares[index]
    return shares


def _workers(workers: list[WorkerStatus]) -> _Section:
    def interest(worker: WorkerStatus) -> tuple[bool, bool]:
        return not status_text.duties(worker), worker.state is WorkerState.UP

    return ("WORKER", "STATE", "BUSY CORES", "SENDING", "RECEIVING", "TASKS"), [
        row for worker in sorted(workers, key=interest) for row in _worker_and_uplinks(worker)
    ]


def _worker_and_uplinks(worker: WorkerStatus) -> Iterator[Sequence[str]]:
    load, rates = status_text.describe_load(worker), status_text.describe_traffic(worker.traffic)
    yield worker.name, worker.state, load, *rates[:2], " ".join(status_text.duties(worker))
    for uplink in worker.uplinks:
        rates = status_text.describe_traffic(uplink.traffic)
        yield f"  {uplink.device}", uplink.state, "", *rates[:2], ""


def _jobs(jobs: list[JobStatus]) -> _Section:
    return ("JOB", "STATE", "TIME", "MOVES", "RESTARTS", ""), [
        (
            job.name,
            job.state,
            format_duration(round(job.elapsed)),
            str(len(job.migrations)),
            str(job.restarts),
            _remark(job),
        )
        for job in jobs
    ]


def _remark(job: JobStatus) -> str:
    timeliness = status_text.describe_timeliness(*job.tasks.values())
    return "; ".join(filter(None, [timeliness, status_text.remark(job)]))


def _flows(jobs: list[JobStatus]) -> _Section:
    return ("JOB", "STREAM", "LINK", "FLOW", ""), [
        row
        for job in jobs
        for channel in job.channels
        if job.tasks[channel.consumer].state in (TaskState.PENDING, TaskState.RUNNING)
        for row in _stream_and_paths(job, channel)
    ]


def _stream_and_paths(job: JobStatus, channel: ChannelStatus) -> Iterator[Sequence[str]]:
    """Paths that are only standing by are left to `status`, since rows are scarce."""
    ends, paths = (channel.producer, channel.consumer), channel.paths
    link = " > ".join(job.tasks[end].worker or "-" for end in ends)
    note = status_text.task_remark(job.tasks[channel.consumer])
    yield job.name, " > ".join(ends), link, format_rate(channel.flow), note
    if not path_text.is_plain(paths):
        for name, path in zip(path_text.names(paths), paths, strict=True):
            if path.flow or path.state not in (PathState.STANDBY, PathState.CLOSED):
                yield "", "", f"  {name}", path_text.flow_of(path, paths), path_text.remark(path)


def _moves(jobs: list[JobStatus]) -> _Section:
    moves = [(job.submitted_at + m.at, job, m) for job in jobs for m in status_text.moves_of(job)]
    moves.sort(key=lambda each: -each[0])
    copies = [("now", job.name, text) for job in jobs for text in status_text.describe_copies(job)]
    return ("WHEN", "JOB", "MOVE"), copies + [
        (
            time.strftime("%H:%M:%S %Z", time.localtime(at)),
            job.name,
            status_text.describe_move(move),
        )
        for at, job, move in moves[:_MOVES]
    ]

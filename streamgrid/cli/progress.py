"""Following a job on stderr: a live view on a terminal, a line for each event anywhere else."""

import asyncio
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Self

import click

from streamgrid.cli import display
from streamgrid.cli.copy_news import CopyNews
from streamgrid.cli.gap_news import GapNews
from streamgrid.cli.path_news import PathNews
from streamgrid.cli.shared_options import FAILED, say
from streamgrid.client import AsyncClient
from streamgrid.client.async_client import report_outages
from streamgrid.errors import ConnectError, printable
from streamgrid.protocol import path_text, status_text
from streamgrid.protocol.status import JobState, JobStatus, TaskStatus
from streamgrid.units import format_duration, format_rate, format_size

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_RATE_SPAN = 3.0
_ANNOUNCE_AFTER = 1.0
_TIME_TO_ANSWER = 3.0
_BRIEF_JOB = 5.0
"""A job that ends sooner shows its warnings only at its end, when their counts are final."""
_REPEAT_AFTER = 30.0
"""The pause before a warning that differs from an earlier one only in its numbers."""


class ProgressFollower:
    def __init__(self, *, may_prompt: bool = False, output: Callable[[str], None] = say) -> None:
        """If a command `may_prompt`, nothing is drawn over the terminal until data flows."""
        self.latest: JobStatus | None = None
        self._may_prompt, self._output = may_prompt, output
        self._stack = ExitStack()
        self._live: Live | None = None
        self._recent: deque[JobStatus] = deque()
        self._last_move = self._restarts = 0
        self._announced: dict[str, str | None] = {}
        self._warned: set[str] = set()
        self._most_paths: dict[tuple[str, str], int] = {}
        self._path_news, self._gap_news, self._copy_news = PathNews(), GapNews(), CopyNews()
        self._quiet_until: dict[str, float] = {}

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            live = Live(console=Console(stderr=True), auto_refresh=False, redirect_stdout=False)
            self._live = self._stack.enter_context(live)
        return self

    def __exit__(self, interruption: object, *_: object) -> None:
        self._stack.close()
        self._live = None
        if interruption and self.latest:
            self._warn(self.latest, final=True)

    def note(self, status: JobStatus) -> None:
        self.latest = status

    def say(self, message: str) -> None:
        if self._live:
            self._live.console.print(printable(message), markup=False, emoji=False, highlight=False)
        else:
            self._output(message)

    async def follow(
        self, client: AsyncClient, job: str, timeout: float | None = None
    ) -> JobStatus:
        """Returns the latest status, once the job has ended or `timeout` is up."""
        report_outages(client, self.say)
        statuses = client.watch(job)
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        try:
            async with asyncio.timeout(None if timeout is None else max(timeout, _TIME_TO_ANSWER)):
                self._show(status := await anext(statuses))
        except TimeoutError:
            raise ConnectError("the coordinator did not answer in time") from None
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                async for status in statuses:
                    self._show(status)
        return status

    def conclude(self, status: JobStatus, as_json: bool, how_to_resume: str | None = None) -> None:
        """Reports how a job stands, and exits with a failure unless it succeeded."""
        if as_json:
            display.print_json(status)
        else:
            for name, task in status.tasks.items():
                if result := display.result_text(task):
                    say(f"{name} {result}")
        for line in path_text.describe_totals(status):
            say(line)
        self._warn(status, final=True)
        say(status_text.headline(status))
        if status.resumable:
            say(how_to_resume or display.how_to_resume(status))
        elif advice := display.how_to_start_over(status):
            say(advice)
        if not status.state.ended:
            say(f"timed out: the job is still {status.state}, and has been left to go on")
        if status.state is not JobState.SUCCEEDED:
            raise click.exceptions.Exit(FAILED)

    def _warn(self, status: JobStatus, *, final: bool = False) -> None:
        told_as_news = () if final else [*status_text.drop_warnings(status.tasks)]
        warnings = [each for each in status.warnings if each not in told_as_news]
        if status.endless and status.checkpoint_problem and not final:
            warnings = [*warnings, f"no checkpoint is being made: {status.checkpoint_problem}"]
        for warning in warnings:
            kind = re.sub(r"\d[\d,.]*", "", warning)
            is_due = final or status.elapsed >= self._quiet_until.get(kind, 0.0)
            if is_due and warning not in self._warned:
                self.say(f"warning: {warning}")
                self._warned.add(warning)
                self._quiet_until[kind] = status.elapsed + _REPEAT_AFTER
        self._warned &= set(warnings)

    def _show(self, status: JobStatus) -> None:
        self.note(status)
        is_long = status.endless or status.resumed_from or status.elapsed > _BRIEF_JOB
        if is_long and not status.state.ended:
            self._warn(status)
        if status.restarts > self._restarts:
            self._recent.clear()  # the counters have gone back
            for text in status_text.describe_recoveries(status, self._restarts):
                self.say(text)
            self._restarts = status.restarts
        self._recent.append(status)
        while len(self._recent) > 2 and status.elapsed - self._recent[0].elapsed > _RATE_SPAN:
            self._recent.popleft()
        for move in status_text.moves_of(status):
            if move.epoch > self._last_move:
                self._last_move = move.epoch
                self.say(status_text.describe_move(move))
        for line in (*self._path_news.lines(status), *self._gap_news.lines(status)):
            self.say(line)
        self._announce_paths(status)
        self._may_prompt &= not any(task.bytes_out for task in status.tasks.values())
        if self._live and not self._may_prompt:
            self._live.update(self._render(status), refresh=True)
        elif status.elapsed > _ANNOUNCE_AFTER:
            for line in self._copy_news.lines(status):
                self.say(line)
            self._announce("waiting for", _news_of_waiting(status))
            for name, task in status.tasks.items():
                broken = status_text.describe_connection_errors(task.connection_errors)
                self._announce(f"{name} has", broken)

    def _announce(self, subject: str, text: str | None) -> None:
        if text and text != self._announced.get(subject):
            self.say(f"{subject} {text}")
        self._announced[subject] = text

    def _announce_paths(self, status: JobStatus) -> None:
        """Speaks when a stream has kept more paths than ever, so trials of relays pass unsaid."""
        if status.elapsed - self._recent[0].elapsed < _RATE_SPAN - 1:
            return
        recent = [_paths_in_use(each) for each in self._recent]
        for channel in path_text.with_paths(status):
            stream = channel.producer, channel.consumer
            kept = min(each.get(stream, 0) for each in recent)
            if kept > self._most_paths.get(stream, 1):
                self._most_paths[stream] = kept
                self.say(path_text.describe_sum(channel))

    def _render(self, status: JobStatus) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        earlier = self._recent[0]
        span = status.elapsed - earlier.elapsed
        tasks = Table("task", "worker", "state", box=None, pad_edge=False)
        tasks.add_column("bytes", justify="right")
        tasks.add_column("rate", justify="right")
        tasks.add_column()
        shares = _shares_by_consumer(status)
        for name, task in status.tasks.items():
            moved = _volume(task) - _volume(earlier.tasks[name])
            rate = format_rate(moved / span) if span and task.state == "running" else ""
            cells = (
                name,
                task.worker or "-",
                task.state,
                format_size(_volume(task)),
                rate,
                status_text.task_remark(task, shares.get(name, "")),
            )
            tasks.add_row(*(Text(printable(cell)) for cell in cells))
        if status.state.ended:
            return tasks
        done, total = _progress(status)
        if not total:
            return Group(Text(printable(status_text.headline(status))), tasks)
        speed = (done - _progress(earlier)[0]) / span if span else 0
        left = f"{format_duration(round((total - done) / speed))} left" if speed > 0 else ""
        bar = Table.grid(padding=(0, 2))
        amount = f"{format_size(done)} of {format_size(total)}"
        bar.add_row(ProgressBar(total, done, width=30), amount, left)
        return Group(Text(printable(status_text.headline(status))), bar, tasks)


def _news_of_waiting(status: JobStatus) -> str | None:
    """Leaves out a wait for the cause of a recent restart, which has been told with that."""
    causes = (each.reason.partition("\n")[0] for each in status.recoveries)
    is_told = status.waiting_for and any(map(status.waiting_for.endswith, causes))
    return None if is_told else status.waiting_for


def _paths_in_use(status: JobStatus) -> dict[tuple[str, str], int]:
    return {(each.producer, each.consumer): path_text.in_use(each) for each in status.channels}


def _shares_by_consumer(status: JobStatus) -> dict[str, str]:
    """A task with several such inputs has room only for its busiest."""
    channels = sorted(path_text.with_paths(status), key=lambda channel: channel.flow)
    return {channel.consumer: path_text.shares(channel) for channel in channels}


def _volume(task: TaskStatus) -> int:
    return task.bytes_in or task.bytes_out


def _progress(status: JobStatus) -> tuple[int, int]:
    sources = [task.progress for task in status.tasks.values() if task.progress]
    return sum(each.done for each in sources), sum(max(each.total, each.done) for each in sources)

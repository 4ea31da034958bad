"""Following a sync: a live view on a terminal, and a line now and then anywhere else."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Self

from streamgrid.cli.progress import ProgressFollower
from streamgrid.cli.shared_options import say
from streamgrid.client import AsyncClient
from streamgrid.client.sync.result import DestinationResult, SyncResult
from streamgrid.client.sync.transfer import Observer
from streamgrid.errors import printable
from streamgrid.protocol import path_text
from streamgrid.protocol.status import JobStatus
from streamgrid.tasks.folder.events import Action, Change, Tally
from streamgrid.units import format_duration, format_rate, format_size

if TYPE_CHECKING:
    from rich.live import Live

_RATE_SPAN = 10.0
_FIRST_LINE_AFTER, _LINE_EVERY = 5.0, 60.0


class SyncProgress(Observer):
    def __init__(
        self, *, has_many: bool, keeps_changes: bool, lists_changes: bool, is_quiet: bool
    ) -> None:
        self._has_many, self._is_quiet = has_many, is_quiet
        self._keeps_changes, self._lists_changes = keeps_changes, lists_changes
        self._stack = ExitStack()
        self._live: Live | None = None
        self._samples: dict[str, deque[tuple[float, Tally]]] = {}
        self._lines: dict[str, str] = {}
        self._shares: dict[str, str] = {}
        self._next_line_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._live = None

    def say(self, message: str) -> None:
        if not self._is_quiet:
            self._print(message)

    def _print(self, message: str) -> None:
        if self._live:
            self._live.console.print(
                printable(message), markup=False, emoji=False, highlight=False, soft_wrap=True
            )
        else:
            say(message)

    def on_change(self, result: DestinationResult, change: Change) -> None:
        if self._keeps_changes:
            super().on_change(result, change)
        elif self._lists_changes:
            line = self._about(result, printable(str(change)).replace("\n", "\\n"))
            if self._live and sys.stdout.isatty():
                self._print(line)
            else:
                with _unless_unread():
                    sys.stdout.write(line + "\n")
        elif change.action is Action.BACKUP:
            self._print(self._about(result, change.sentence()))

    def on_problem(self, result: DestinationResult, message: str) -> None:
        self._print(self._about(result, message))

    def on_progress(self, result: DestinationResult, tally: Tally) -> None:
        with _unless_unread():
            sys.stdout.flush()
        name, now = result.destination, time.monotonic()
        samples = self._samples.setdefault(name, deque())
        if samples and (samples[-1][1].is_idle or tally.done_bytes < samples[0][1].done_bytes):
            samples.clear()
        samples.append((now, tally))
        while len(samples) > 2 and now - samples[1][0] > _RATE_SPAN:
            samples.popleft()
        self._lines[name] = self._about(result, describe_progress(samples[0], samples[-1]))
        if self._is_quiet:
            return
        if sys.stderr.isatty():
            self._draw()
        elif tally.is_idle:
            self._next_line_at.pop(name, None)
        elif now >= self._next_line_at.setdefault(name, now + _FIRST_LINE_AFTER):
            self._next_line_at[name] = now + _LINE_EVERY
            self.say(self._lines[name])

    async def follow(
        self, result: DestinationResult, client: AsyncClient, job: str, reword: Callable[[str], str]
    ) -> JobStatus:
        if self._is_quiet:
            return await super().follow(result, client, job, reword)
        follower = ProgressFollower(output=lambda text: self.on_problem(result, reword(text)))
        status = await follower.follow(client, job)
        shares = (path_text.shares(each, in_all=True) for each in path_text.with_paths(status))
        self._shares[result.destination] = "".join(f": {each}" for each in shares if each)
        return status

    def conclude(self, outcome: SyncResult) -> None:
        for result in outcome.destinations:
            if not (self._is_quiet and result.ok) and (result.sent or not result.error):
                summary = summarise(result, outcome) + self._shares.get(result.destination, "")
                say(self._about(result, summary))

    def _about(self, result: DestinationResult, text: str) -> str:
        return f"{result.destination}: {text}" if self._has_many else text

    def _draw(self) -> None:
        """Nothing is drawn before there is progress, since ssh may be asking for a password."""
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            live = Live(
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._live = self._stack.enter_context(live)
        self._live.update(Text(printable("\n".join(self._lines.values()))), refresh=True)


def describe_progress(earlier: tuple[float, Tally], latest: tuple[float, Tally]) -> str:
    (began, first), (now, tally) = earlier, latest
    if tally.is_idle:
        return f"up to date, after sending {_files(tally.sent)}"
    more = "+" * tally.is_listing
    parts = [
        f"{tally.done:,} of {tally.wanted:,}{more} files",
        f"{format_size(tally.done_bytes)} of {format_size(tally.wanted_bytes)}{more}",
    ]
    if now > began and (speed := (tally.done_bytes - first.done_bytes) / (now - began)) > 0:
        left = format_duration(round(max(tally.wanted_bytes - tally.done_bytes, 0) / speed))
        parts += format_rate(speed), f"{'at least ' * tally.is_listing}{left} left"
    return ", ".join(parts) + (f" ({tally.files:,} listed so far)" if tally.is_listing else "")


def summarise(result: DestinationResult, outcome: SyncResult) -> str:
    send, delete, remove = (
        ("would send", "delete", "remove") if outcome.dry_run else ("sent", "deleted", "removed")
    )
    parts = [f"{send} {_files(result.sent)} ({format_size(result.sent_bytes)})"]
    parts += [f"{delete} {result.deleted:,}"] * bool(result.deleted)
    parts += [f"{remove} {result.removed:,} from the source"] * bool(result.removed)
    text = ", ".join(parts)
    if not outcome.dry_run:
        text += (
            f" in {format_duration(outcome.elapsed)}; {format_size(result.transferred)} travelled"
        )
    count = result.problem_count
    return text + (f"; {count:,} problem{'s' * (count > 1)}" if count else "")


@contextmanager
def _unless_unread() -> Iterator[None]:
    """A sync goes on when the reader of its list of changes has gone, as `head` does."""
    try:
        yield
    except BrokenPipeError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _files(count: int) -> str:
    return f"{count:,} file{'s' * (count != 1)}"

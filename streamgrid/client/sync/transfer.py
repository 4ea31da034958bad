"""Runs a sync's jobs, and hears what they tell of their work."""

import asyncio
import os
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import uvloop
from msgspec.structs import replace

from streamgrid.client.async_client import AsyncClient
from streamgrid.client.attendance import attending
from streamgrid.client.notifications import notifications
from streamgrid.client.place import Place
from streamgrid.client.reach import Reached, SshOptions, reaching
from streamgrid.client.sync import mistakes
from streamgrid.client.sync.options import READ, SyncOptions
from streamgrid.client.sync.result import (
    MOST_PROBLEMS,
    DestinationResult,
    SyncChange,
    SyncProblem,
    SyncResult,
)
from streamgrid.client.sync.wording import in_our_terms
from streamgrid.client.time_limit import OutOfTimeError, time_limit
from streamgrid.client.validation import StrPath
from streamgrid.concurrency import subtask
from streamgrid.errors import ConfigError, StreamgridError, cause_of, printable
from streamgrid.files.durability import closing
from streamgrid.protocol.client_messages import Submit
from streamgrid.protocol.status import JobState, JobStatus
from streamgrid.protocol.status_text import describe_time_limit
from streamgrid.tasks.folder import receipts
from streamgrid.tasks.folder.events import Change, Event, Problem, Receipt, Tally

_TIME_TO_CANCEL, _TRY_AGAIN_AFTER, _LOOK_EVERY = 5.0, 30.0, 0.5
_TOTALS = "files", "sent", "sent_bytes", "transferred", "deleted", "removed"
_decode = msgspec.msgpack.Decoder(list[Event]).decode


class Observer:
    """Is told of a sync as it goes. This one only keeps the changes, and prints the messages."""

    def say(self, message: str) -> None:
        print(printable(message), file=sys.stderr)

    def on_change(self, result: DestinationResult, change: Change) -> None:
        result.changes.append(SyncChange(change.action.value, os.fsdecode(change.path)))

    def on_problem(self, result: DestinationResult, message: str) -> None:
        pass

    def on_progress(self, result: DestinationResult, tally: Tally) -> None:
        pass

    async def follow(
        self, result: DestinationResult, client: AsyncClient, job: str, reword: Callable[[str], str]
    ) -> JobStatus:
        return await client.wait(job)


class Transfer:
    def __init__(
        self,
        source: StrPath,
        destinations: Sequence[StrPath],
        options: SyncOptions,
        observer: Observer,
    ) -> None:
        """Raises ConfigError. A path object is always a local path."""
        self._places = [_place(each) for each in (source, *destinations)]
        self._options, self._observer = options, observer
        options.check(self._places[0], self._places[1:])
        mistakes.refuse_several_sources(self._places[0], self._places[1:])
        self._must_be_folder = [str(each).endswith("/") for each in (source, *destinations)]
        self._results = [DestinationResult(str(place)) for place in self._places[1:]]
        self._run, self._began = secrets.token_hex(8), time.monotonic()
        self._working = len(destinations)
        self._idle: set[str] = set()
        self._held_up: set[str] = set()
        self._told: set[int] = set()

    @property
    def result(self) -> SyncResult:
        """What has been done so far."""
        is_ok, elapsed = all(each.ok for each in self._results), time.monotonic() - self._began
        return SyncResult(
            str(self._places[0]), is_ok, self._options.dry_run, round(elapsed, 3), self._results
        )

    async def run(self, **how_to_reach: Any) -> SyncResult:
        """Raises StreamgridError only if the source, or the cluster, cannot be reached."""
        options = self._options
        if not options.dry_run:
            mistakes.remember(self._places[0], self._places[1:])
            if options.receipts:
                self._write_receipts([], "")
        try:
            async with (
                time_limit(options.time_limit),
                reaching(self._places, self._observer.say, **how_to_reach) as reached,
                asyncio.TaskGroup() as group,
            ):
                for index in range(1, len(self._places)):
                    group.create_task(self._serve(reached, index))
        except OutOfTimeError as error:
            for result in self._results:
                result.error = None if result.ok else result.error or str(error)
        except ConfigError as error:  # there is no cluster, so rsync's host:/path may be meant
            place = next((each for each in self._places if each.worker), None)
            if place is None or any(each.login for each in self._places):
                raise
            way_out = f"to go through ssh instead, write ssh://{place.worker}{place.path}"
            raise ConfigError(f"{error}; {way_out}") from None
        return self.result

    async def _serve(self, reached: Reached, index: int) -> None:
        """While a watch goes on for others, a destination that has failed is tried again."""
        result, last_error = self._results[index - 1], None
        while True:
            try:
                is_over = await self._attempt(reached, index, result)
            except StreamgridError as error:
                result.error, is_over = str(error), False
            self._working -= 1
            goes_on = self._options.watch and self._working and not is_over
            if result.error and result.error != last_error:
                again = f"; trying again every {_TRY_AGAIN_AFTER:g} s" if goes_on else ""
                self._observer.on_problem(result, (last_error := result.error) + again)
            if not goes_on:
                return
            give_up_at = time.monotonic() + _TRY_AGAIN_AFTER
            while self._working and time.monotonic() < give_up_at:
                await asyncio.sleep(0.25)
            if not self._working:
                return
            self._working += 1

    async def _attempt(self, reached: Reached, index: int, result: DestinationResult) -> bool:
        """Returns whether the job was ended on purpose."""
        client, options = reached.client, self._options
        ends = await reached.end(0), await reached.end(index)
        name = options.job_name(self._places[0], self._places[index])
        reword = partial(in_our_terms, ends, (self._places[0], self._places[index]))
        target = ends[1]._replace(path=ends[1].path + "/" * self._must_be_folder[index])
        spec = options.job(name, ends[0], target, self._run, len(self._results))
        if spec.max_time:
            spec = replace(spec, max_time=max(spec.max_time - self.result.elapsed, 0.001))
        job = secrets.token_hex(6)
        try:
            async with attending(client, Submit(job, spec)) as job:
                result.job, result.error = job, None
                async with (
                    subtask(self._listen(client, job, result)),
                    subtask(self._note_waits(client, job, result.destination)),
                ):
                    status = await self._observer.follow(result, client, job, reword)
        except BaseException:
            with suppress(StreamgridError, TimeoutError):  # it was never accepted, or has no way on
                async with asyncio.timeout(_TIME_TO_CANCEL):
                    await client.cancel(job)
            raise
        is_at_rest = result.destination in self._idle
        is_watching = options.watch and is_at_rest and result.destination not in self._held_up
        if status.state is JobState.SUCCEEDED or (status.out_of_time and is_watching):
            result.ok = not (result.problem_count and options.watch)
        elif status.out_of_time:
            limit = describe_time_limit(options.time_limit or 0)
            result.error = f"{limit}; the same command goes on from here"
        elif not (is_at_rest and result.problem_count and status.tasks[READ].state == "failed"):
            result.error = reword(status.error or f"its job was {status.state}")
        return status.out_of_time or status.state is JobState.CANCELLED

    async def _note_waits(self, client: AsyncClient, job: str, destination: str) -> None:
        """A watch that has lost a worker says nothing more, and so seems to be still up to date."""
        if self._options.watch and self._options.max_time:
            async for status in client.watch(job, _LOOK_EVERY):
                if not status.out_of_time:
                    note = self._held_up.add if status.waiting_for else self._held_up.discard
                    note(destination)

    async def _listen(self, client: AsyncClient, job: str, result: DestinationResult) -> None:
        async for data in notifications(client, job, READ):
            try:
                events = _decode(data)
            except msgspec.DecodeError as error:
                raise StreamgridError(
                    f"the source sent what folder.read would not: {error}"
                ) from None
            for event in events:
                self._hear(result, event)
            stored = [each for each in events if isinstance(each, Receipt)]
            if stored and self._options.receipts:
                await asyncio.to_thread(self._write_receipts, stored, result.destination)

    def _hear(self, result: DestinationResult, event: Event) -> None:
        if isinstance(event, Tally):
            for name in _TOTALS:
                setattr(result, name, getattr(event, name))
            (self._idle.add if event.is_idle else self._idle.discard)(result.destination)
            self._observer.on_progress(result, event)
        elif isinstance(event, Change):
            self._observer.on_change(result, event)
        elif isinstance(event, Problem) and self._is_news(result, event):
            result.problem_count += 1
            if len(result.problems) < MOST_PROBLEMS:
                result.problems.append(SyncProblem(os.fsdecode(event.path), str(event)))
            self._observer.on_problem(result, str(event))

    def _is_news(self, result: DestinationResult, problem: Problem) -> bool:
        """A task that has restarted meets the same problems again."""
        key, count = hash((result.destination, problem)), len(self._told)
        self._told.add(key)
        return len(self._told) > count

    def _write_receipts(self, stored: list[Receipt], destination: str) -> None:
        parent, name = os.path.split(os.path.realpath(path := self._options.receipts or ""))
        try:
            with closing(os.open(parent, os.O_RDONLY)) as folder:
                receipts.append(folder, name, stored, destination)
        except OSError as error:
            raise StreamgridError(f"cannot write receipts to {path}: {cause_of(error)}") from None


def _place(given: StrPath) -> Place:
    return Place.parse(given if isinstance(given, str) else os.path.join(".", given))


def sync(source: StrPath, *destinations: StrPath, **options: Any) -> SyncResult:
    """Makes each destination hold what `source` holds, as `streamgrid sync` does.

    The options are that command's flags. A file that could not be synced raises nothing, so look at
    the result's `ok`.
    """
    with suppress(RuntimeError):
        asyncio.get_running_loop()
        raise StreamgridError(
            "an event loop is running here; use `await streamgrid.sync_async(...)`"
        )
    return uvloop.run(sync_async(source, *destinations, **options))


async def sync_async(source: StrPath, *destinations: StrPath, **options: Any) -> SyncResult:
    """`sync`, for asyncio programs."""
    reach = {
        key: options.pop(key) for key in ("client", "coordinator", "token_file") if key in options
    }
    ssh = SshOptions(*(options.pop(key, None) for key in ("ssh", "remote_streamgrid", "ssh_ports")))
    return await Transfer(source, destinations, SyncOptions(**options), Observer()).run(
        ssh=ssh, **reach
    )

"""The source's side of the conversation. Every call blocks, and all must come from one thread."""

import math
import os
import stat
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import msgspec

from streamgrid.errors import TaskError
from streamgrid.tasks.folder import delta
from streamgrid.tasks.folder import messages as m
from streamgrid.tasks.folder.attributes import Introductions
from streamgrid.tasks.folder.compression import LevelControl, Packer, Unpacker
from streamgrid.tasks.folder.events import Change, Problem, Receipt
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.tasks.folder.scratch import scratch_tables
from streamgrid.tasks.folder.source import removal, walk, wants, watch
from streamgrid.tasks.folder.source.answers import Answers
from streamgrid.tasks.folder.source.batch import LARGE, SMALL, Batch
from streamgrid.tasks.folder.source.report import Report
from streamgrid.tasks.folder.tree import Tree

_TIME_SLICE = 0.02
_MOST_IN_FLIGHT = 65_000
"""Empty files pack so small that the channel's window alone would admit millions."""
_DONE = object()


class Source(NamedTuple):
    path: str
    open_folder: Callable[[str], int]
    excludes: Sequence[str] = ()
    checksum: bool = False
    settle: float | None = None
    """With this, the source is watched."""
    ledger: removal.Ledger | None = None
    """With this, what has been stored is removed."""
    has_receipts: bool = False


class Turn(NamedTuple):
    batch: bytes | None
    rest: float
    """For how long there is nothing more to say, unless a reply comes."""


class Sender:
    def __init__(self, source: Source, report: Report) -> None:
        self.level = LevelControl()
        self.destination = ""
        self.is_done = False
        self._source, self._report = source, report
        self._root, tree = _open(source)
        self._tree = tree
        self._scratch = scratch_tables(walk.TABLE, wants.TABLE, *watch.TABLES)
        excludes, path = Excludes([*map(os.fsencode, source.excludes)]), os.fsencode(source.path)
        watches, removes = source.settle is not None, source.ledger is not None
        self._remover = source.ledger and removal.Remover(tree, path, source.ledger)
        self._walker = walk.Walker(tree, excludes, self._scratch, removes=False)
        self._watcher: watch.Watcher | None = None
        if source.settle is not None:
            self._watcher = watch.Watcher(tree, self._walker, self._scratch, source.settle)
        self._wants = wants.Wants(self._scratch)
        self._answers = Answers(tree, excludes, self._wants, report, self._remover, watches=watches)
        self._packer, self._introductions = Packer(), Introductions()
        self._unpacker = Unpacker[m.Reply](msgspec.msgpack.Decoder(list[m.Reply]), "folder.write")
        self._listings: Generator[m.Listing | Problem | None] | None = None
        self._answer: Generator[None] | None = None
        self._stored: list[m.Stored] = []
        self._deletes = self._is_in_pass = self._is_finishing = False
        self._may_begin = not (watches or removes)
        """Those two must first hear what the receiver is going to do."""
        self._listing_lead, self._was_listing, self._turn_began = 0.0, False, time.monotonic()
        terms = excludes.patterns, watches, removes, source.has_receipts
        self.hello = self._packer.pack([m.Hello(path, tree.location(), tree.only, *terms)], 0)

    def close(self) -> None:
        for work in (self._listings, self._answer, self._remover):
            if work:
                work.close()
        self._scratch.close()
        self._tree.close()

    # Speaking.

    def speak(self) -> Turn:
        """While there is listing to do, it gets half of the time, so the total is soon known."""
        now = time.monotonic()
        if self._listings:
            self._listing_lead += (now - self._turn_began) * (1 if self._was_listing else -1)
        else:
            self._begin_listing(now)
        self._turn_began = now
        is_busy = (not self._listings or self._listing_lead > 0) and self._send_files()
        if self._listings and not (is_busy or self._answers.batch.data):
            self._list(now + _TIME_SLICE)
            self._was_listing, self._listing_lead = True, min(self._listing_lead, 0)
            is_busy = True
        else:
            self._was_listing = False
        return Turn(self._pack(), 0 if is_busy or self._listings else self._rest())

    def _begin_listing(self, now: float) -> None:
        watcher, remover = self._watcher, self._remover
        if not self._may_begin or (watcher and now < watcher.next_round_at):
            return
        verifies = bool(self._source.checksum or remover)
        scope = walk.Scope(verifies, selects=remover.is_unsent if remover else None)
        if watcher is None:
            self._listings = self._walker.walk(scope)
        elif self._reopen():
            self._listings = watcher.round(scope._replace(is_complete=self._deletes))
        else:
            watcher.next_round_at = now + 1.0
            return
        self._may_begin, self._listing_lead = False, 0.0

    def _reopen(self) -> bool:
        """A folder that is watched for months may be unmounted, or replaced by another."""
        try:
            self._tree.move_to(self._source.open_folder(self._root))
        except OSError as error:
            self._report.add(Problem.of(b"", "read", error))
            return False
        return True

    def _list(self, until: float) -> None:
        assert self._listings
        batch, tally = self._answers.batch, self._report.tally
        for each in self._listings:
            if isinstance(each, m.Listing):
                batch.add(each, each.folder, *each.entries)
                tally.files += len(each.entries)
                self._is_in_pass, tally.is_listing, tally.is_idle = True, True, False
            elif each and not (self._watcher and each.text == walk.VANISHED):
                self._report.add(each)
            if batch.is_full or time.monotonic() > until:
                return
        self._listings, tally.is_listing = None, False
        if self._is_in_pass:
            batch.add(m.Listed(self._walker.obstacle()))
        else:
            self._end_pass()

    def _send_files(self) -> bool:
        """Returns False once there is nothing that may be sent yet."""
        batch = self._answers.batch
        while not batch.is_full:
            if self._answer is None:
                if len(self._answers.in_flight) >= _MOST_IN_FLIGHT:
                    return False
                batch.messages += self._wants.requests()
                if (wanted := self._wants.take()) is None:
                    return False
                self._answer = self._answers.answer(*wanted)
            if next(self._answer, _DONE) is _DONE:
                self._answer = None
        return True

    def _pack(self) -> bytes | None:
        batch, self._answers.batch = self._answers.batch, Batch()
        if not batch.messages:
            return None
        messages = [*self._introductions.needed_for(batch.entries), *batch.messages]
        is_bulk, began = batch.data >= SMALL // 2, time.thread_time()
        packed = self._packer.pack(messages, self.level.level or int(not is_bulk))
        if is_bulk:
            self.level.note_batch(len(packed), time.thread_time() - began)
            packed_size = max(self.level.rate * _TIME_SLICE, SMALL)  # large ones cost less time
            self._answers.batch.limit = min(int(packed_size * batch.data / len(packed)), LARGE)
        self._report.tally.transferred += len(packed)
        return packed

    def _rest(self) -> float:
        self.level.pause()
        wake_at = self._wants.next_attempt_at
        if self._watcher and self._may_begin:
            wake_at = self._watcher.next_round_at
        return max(wake_at - time.monotonic(), 0.001) if wake_at < math.inf else math.inf

    # Listening.

    def hear(self, batch: bytes) -> list[Receipt]:
        """Returns receipts, which must be durable before `acknowledge` is called."""
        tally, wanted = self._report.tally, []
        tally.transferred += len(batch)
        for reply in self._unpacker.unpack(batch):
            match reply:
                case m.Want():
                    wanted.append(reply)
                    tally.wanted_bytes += reply.size * stat.S_ISREG(reply.mode)
                case m.Signed():
                    if not all(map(delta.is_valid, filter(None, (reply.staged, reply.published)))):
                        raise TaskError("it was sent a signature that folder.write would not")
                    self._wants.on_signed(reply)
                case m.Stored():
                    self._stored.append(reply)
                case Change():
                    self._report.add(reply)
                case Problem():
                    self._report.add(reply)
                    self._answers.on_refusal(reply.path)
                case m.Declined():
                    self._answers.on_refusal(reply.path)
                case m.Load():
                    self.level.receiver_load = reply.share
                case m.Welcome():
                    self._welcome(reply)
                case m.Finished():
                    self._is_finishing = True
        self._wants.extend(wanted)
        tally.wanted += len(wanted)
        files = (file for each in self._stored for file in each.files if file.sha256)
        return [Receipt(file.path, file.size, file.sha256) for file in files]

    def acknowledge(self) -> None:
        for stored in self._stored:
            self._answers.stored([file.path for file in stored.files])
            if self._source.has_receipts:
                self._answers.batch.add(m.Noted(stored.commit))
        if self._stored:
            self._stored.clear()
            self._remove()
        if self._is_finishing:
            self._end_pass()

    def _welcome(self, welcome: m.Welcome) -> None:
        self.destination, self._deletes = os.fsdecode(welcome.destination), welcome.deletes
        self._answers.is_dry_run = welcome.is_dry_run
        self._wants.uses_signatures = not welcome.is_dry_run
        if self._remover and not welcome.is_dry_run:
            self._remover.begin(self.destination)
            self._walker.removes = True
        self._may_begin |= bool(self._watcher or self._remover)

    def _remove(self) -> None:
        for event in self._remover.remove() if self._remover else ():
            if not (self._watcher and isinstance(event, Problem) and removal.is_routine(event)):
                self._report.add(event)

    def _end_pass(self) -> None:
        self._report.tally.is_idle |= self._is_in_pass or not self._watcher
        self._is_in_pass = self._is_finishing = False
        self._wants.end_pass()
        self._remove()
        if self._watcher is None:
            for problem in self._remover.in_use() if self._remover else ():
                self._report.add(problem)
            self.is_done = True
            return
        if self._report.has_problems:
            self._watcher.retry_soon()
        self._may_begin, self._report.has_problems = True, False


def _open(source: Source) -> tuple[str, Tree]:
    """Also returns the root's path. For a single file, that is the folder that really holds it."""
    try:
        return source.path, Tree(source.open_folder(source.path))
    except NotADirectoryError:
        os.stat(source.path.rstrip("/"))
    folder, name = os.path.split(os.path.realpath(source.path))
    return folder, Tree(source.open_folder(folder), os.fsencode(name))

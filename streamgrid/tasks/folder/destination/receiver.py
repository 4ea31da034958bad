"""The destination's side of the conversation. Every call blocks, and all must come from one thread.

Long work is done by generators, a slice at a time, so that commits can come in between.
"""

import os
import stat
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from streamgrid.errors import TaskError, TransientError
from streamgrid.files.durability import SyncBatch, closing
from streamgrid.files.full_disk import needs_room
from streamgrid.tasks.folder import delta
from streamgrid.tasks.folder import messages as m
from streamgrid.tasks.folder.attributes import Restorer
from streamgrid.tasks.folder.compression import Packer, Unpacker
from streamgrid.tasks.folder.destination import commits, comparison, deletion, folders, incoming
from streamgrid.tasks.folder.destination.commits import Staged
from streamgrid.tasks.folder.destination.links import Links
from streamgrid.tasks.folder.destination.opening import Destination, open_destination
from streamgrid.tasks.folder.destination.workspace import Workspace
from streamgrid.tasks.folder.events import Problem
from streamgrid.tasks.folder.excludes import Excludes
from streamgrid.tasks.folder.scratch import scratch_tables
from streamgrid.tasks.folder.staging_names import StagingNames
from streamgrid.tasks.folder.tree import parent_of

_TIME_SLICE, _LOAD_PERIOD = 0.05, 0.25
_MOST_STAGED = 20_000
_REPLIES_AT_ONCE = 2000
_DONE = object()
_decoder = msgspec.msgpack.Decoder(list[m.Request])


class Receiver:
    def __init__(self, destination: Destination, greeting: bytes) -> None:
        self.batches, self.replies = deque[bytes](), deque[bytes]()
        """Another thread may add to the first of these, and take from the second."""
        self.has_failed_sync = False
        """Then what the page cache shows of the unfinished files may not be on the disk."""
        self._destination = destination
        self._packer, self._unpacker = Packer(), Unpacker[m.Request](_decoder, "folder.read")
        hello = _checked(self._unpacker.unpack(greeting), destination)
        names = StagingNames(hello.path)
        self.opened = opened = open_destination(destination, hello, names.mark)
        self._workspace = workspace = Workspace(
            opened.tree,
            names,
            Restorer(is_privileged=destination.confinement.is_privileged),
            Excludes(hello.excludes),
            scratch_tables(folders.TABLE, commits.TABLE, *comparison.TABLES, *deletion.TABLES),
            destination.deletes,
            destination.is_dry_run,
            hello.removes,
            hello.has_receipts,
        )
        self._folders = folders.Folders(workspace, was_missing=opened.was_missing)
        self._deletion = deletion.Deletion(workspace, self._folders, destination.max_delete)
        self._comparison = comparison.Comparison(workspace, self._folders, self._deletion)
        self._commits = commits.Commits(workspace, self._folders)
        self._links = Links(workspace, self._folders, self._comparison, self._commits)
        self._inbox = deque[m.Request]()
        self._job: Iterator[None] | None = self._commits.replay()
        self._stages = deque[Callable[[], Iterator[None]]]()
        """What is left of the pass. Each stage waits until all that came before it is stored."""
        self._incoming: incoming.Incoming | None = None
        self._garbled: set[bytes] = set()
        self._declined: list[m.Begin] = []
        self._is_in_pass = False
        self._busy, self._period_began = 0.0, time.monotonic()
        self._handlers: dict[type, Callable[[Any], Iterator[None] | None]] = {
            m.Listing: self._on_listing,
            m.Listed: self._on_listed,
            m.Sign: lambda sign: incoming.sign(workspace, sign.path),
            m.Begin: self._on_begin,
            **dict.fromkeys((m.Data, m.Zeros, m.Copy, m.Keep), self._on_content),
            m.End: self._on_end,
            m.Abandon: lambda _: self._put_aside(),
            m.Same: self._on_same,
            m.Skip: self._on_skip,
            m.Noted: lambda noted: self._commits.on_noted(noted.commit),
        }
        if destination.is_dry_run:  # no sender can then make it write
            del self._handlers[m.Begin], self._handlers[m.End], self._handlers[m.Sign]
        workspace.replies.append(
            m.Welcome(os.fsencode(destination.label), destination.deletes, destination.is_dry_run)
        )

    def close(self) -> None:
        self._job = None
        self._put_aside(is_useless=self.has_failed_sync)
        self._commits.abandon(is_damaged=self.has_failed_sync)
        self._workspace.unsynced.close()
        self._workspace.scratch.close()
        self._workspace.tree.close()

    # What another thread may ask.

    @property
    def has_work(self) -> bool:
        return bool(self._job or self._inbox or self.batches or self._may_go_on)

    @property
    def wants_commit(self) -> bool:
        return self._commits.has_work

    @property
    def awaits_commit(self) -> bool:
        """Whether nothing is gained by putting off the next commit."""
        is_ending = self._stages and not (self._workspace.unanswered or self._job)
        return self._commits.has_work and bool(is_ending or self.is_full)

    @property
    def is_full(self) -> bool:
        return len(self._commits.staged) >= _MOST_STAGED

    @property
    def _may_go_on(self) -> bool:
        if not self._stages or self._workspace.unanswered or not self._commits.is_idle:
            return False
        return len(self._stages) > 1 or not self._commits.has_work

    # Working.

    def step(self) -> None:
        """If this fails because the disk is full, it may be called again."""
        began, inbox = time.monotonic(), self._inbox
        try:
            while time.monotonic() < began + _TIME_SLICE:
                if self._job:
                    if next(self._job, _DONE) is _DONE:
                        self._job = None
                elif inbox:
                    self._take_message()
                elif self.batches:
                    self._unpack(self.batches.popleft())
                elif self._may_go_on:
                    self._job = self._stages.popleft()()
                else:
                    break
        finally:
            self._reply(began)

    def begin_commit(self) -> SyncBatch:
        if self._incoming and self._incoming.file is not None:
            self._workspace.unsynced.add(self._incoming.file)
        return self._commits.begin()

    def end_commit(self) -> None:
        began = time.monotonic()
        self._commits.end()
        self._reply(began)

    def _take_message(self) -> None:
        """On a full disk, what is to be deleted goes first. That needs the whole listing."""
        message = self._inbox[0]
        try:
            self._job = self._handlers[type(message)](message)
        except OSError as error:
            if not (needs_room(error) and self._workspace.deletes):
                raise
            if self._stages and self._stages[0] == self._deletion.run:
                self._job = self._stages.popleft()()
                return
            begin = (
                message if isinstance(message, m.Begin) else self._incoming and self._incoming.begin
            )
            if self._stages or not begin or not isinstance(message, m.Begin | m.Content):
                raise
            self._put_aside()
            self._workspace.replies.append(m.Declined(begin.entry.name))
            self._declined.append(begin)
        self._inbox.popleft()

    def _reply(self, began: float) -> None:
        now, replies = time.monotonic(), self._workspace.replies
        self._busy += now - began
        if (period := now - self._period_began) >= _LOAD_PERIOD and self._workspace.unanswered:
            replies.append(m.Load(self._busy / period))
            self._busy, self._period_began = 0.0, now
        for at in range(0, len(replies), _REPLIES_AT_ONCE):
            self.replies.append(self._packer.pack(replies[at : at + _REPLIES_AT_ONCE], 1))
        replies.clear()

    def _unpack(self, batch: bytes) -> None:
        restorer = self._workspace.restorer
        for message in self._unpacker.unpack(batch):
            if isinstance(message, m.Begin | m.Same):
                restorer.localise(message.entry)
            elif isinstance(message, m.Listing):
                for entry in (message.folder, *message.entries):
                    restorer.localise(entry)
            elif isinstance(message, m.Names):
                restorer.learn(message)
            if type(message) in self._handlers:
                self._inbox.append(message)

    # A pass.

    def _on_listing(self, listing: m.Listing) -> Iterator[None]:
        if not self._is_in_pass:
            self._check_root()
            self._is_in_pass = True
        return self._comparison.take(listing)

    def _check_root(self) -> None:
        """A folder that is written to for months may be renamed, deleted or mounted over."""
        tree, path = self.opened.tree, self.opened.path
        tree.forget()
        if self._destination.is_dry_run:
            return
        with suppress(OSError), closing(self._destination.confinement.open_folder(path)) as root:
            if os.path.samestat(os.fstat(root), os.fstat(tree.root)):
                return
        raise TransientError(f"{self._destination.label} is no longer the folder that it was")

    def _on_listed(self, listed: m.Listed) -> None:
        self._workspace.obstacle = listed.obstacle or self._workspace.obstacle
        self._stages += (self._deletion.run, self._comparison.unblock, self._ask_again)
        self._stages += (self._links.make, self._tidy, self._finish)

    def _ask_again(self) -> Iterator[None]:
        while self._declined:
            entry = (begin := self._declined.pop()).entry
            want = m.Want(entry.name, entry.mode, entry.size, entry.mtime, begin.exists)
            want.has_version = entry.size >= delta.WORTH_SIGNING
            self._workspace.want(want)
        return iter(())

    def _tidy(self) -> Iterator[None]:
        self._commits.end_pass()
        return self._folders.restore()

    def _finish(self) -> Iterator[None]:
        self._is_in_pass, self._workspace.obstacle = False, None
        self._garbled.clear()
        self._workspace.replies.append(m.Finished())
        return iter(())

    # A file.

    def _on_begin(self, begin: m.Begin) -> None:
        self._put_aside()
        try:
            self._folders.touch(parent_of(begin.entry.name))
            self._incoming = incoming.Incoming(self._workspace, begin)
        except OSError as error:
            if needs_room(error):
                raise
            self._fail(begin.entry.name, error)

    def _on_content(self, piece: m.Content) -> None:
        if self._incoming:
            try:
                self._incoming.take(piece)
            except OSError as error:
                if needs_room(error):
                    raise
                self._fail(self._incoming.begin.entry.name, error)

    def _on_end(self, end: m.End) -> None:
        self._workspace.unanswered -= 1
        if (file := self._incoming) is None:
            return
        begin, entry = file.begin, file.begin.entry
        try:
            if file.finish(end.sha256):
                file.close()
                self._incoming = None
                self._commits.staged.append(
                    Staged(
                        entry.name, file.size, end.sha256, file.part, begin.exists, begin.supersedes
                    )
                )
            elif entry.name in self._garbled:
                self._put_aside(is_useless=True)
                self._workspace.replies.append(
                    Problem(entry.name, "has twice arrived with the wrong hash")
                )
            else:
                self._put_aside(is_useless=True)
                self._garbled.add(entry.name)
                self._workspace.want(
                    m.Want(entry.name, entry.mode, entry.size, entry.mtime, begin.exists)
                )
        except OSError as error:
            self._fail(entry.name, error)

    def _on_same(self, same: m.Same) -> None:
        workspace, entry = self._workspace, same.entry
        workspace.unanswered -= 1
        try:
            with closing(workspace.tree.open_file(entry.name)) as file:
                status = os.fstat(file)
                if not self._comparison.has_attributes(entry, status, file):
                    if not (
                        stat.S_ISREG(status.st_mode) and comparison.may_update(status, workspace)
                    ):
                        workspace.want(
                            m.Want(entry.name, entry.mode, entry.size, entry.mtime, exists=True)
                        )
                        return
                    self._comparison.update(entry.name, entry, file)
                if not workspace.is_dry_run:
                    workspace.unsynced.add(file)
                    self._commits.staged.append(Staged(entry.name, entry.size, same.sha256))
        except OSError as error:
            self._fail(entry.name, error)

    def _on_skip(self, skip: m.Skip) -> None:
        self._workspace.unanswered -= 1
        self._put_aside()
        self._commits.give_up(skip.path)
        if skip.is_unreadable:
            self._workspace.obstacle = "a part of the source cannot be read"

    def _fail(self, path: bytes, error: OSError) -> None:
        self._workspace.fail(path, "written", error)
        self._put_aside(is_useless=True)
        self._commits.give_up(path)

    def _put_aside(self, *, is_useless: bool = False) -> None:
        """An unfinished file stays, if the next attempt could go on from it."""
        if (file := self._incoming) is None:
            return
        self._incoming = None
        with suppress(OSError):
            file.close()
        if is_useless or file.begin.entry.size < delta.WORTH_SIGNING:
            with suppress(OSError):
                os.unlink(file.part, dir_fd=self._workspace.tree.locate(file.begin.entry.name)[0])


def _checked(messages: list[m.Request], destination: Destination) -> m.Hello:
    if not (messages and isinstance(hello := messages[0], m.Hello)):
        raise TaskError("its input must come straight from folder.read")
    if hello.removes and destination.deletes:
        raise TaskError("delete would undo what remove_source has moved; leave one of them out")
    if hello.watches and destination.is_dry_run:
        raise TaskError("a dry run cannot watch; leave one of them out")
    return hello

"""Keyed state in checkpoints: a *base*, and after it the changes of each round.

An instance appends those changes to a *log* of its own, so a snapshot names a few files and how
much of each counts. Once most of that chain is outdated, a new base is uploaded beside the rounds.
The rounds since it began make it exact, and the files before it are then let go.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from streamgrid.concurrency import BackgroundTasks
from streamgrid.errors import ConnectError
from streamgrid.protocol.checkpoints import KeyedHandle, StateHandle, keyed_file
from streamgrid.protocol.messages import StoreKeyed
from streamgrid.runner.state.checkpoint_client import INLINE, CheckpointClient, StateGoneError
from streamgrid.runner.state.keyed.blocks import BlockReader, pack_list, unpack_list
from streamgrid.runner.state.keyed.changes import Capture, Tracker
from streamgrid.runner.state.keyed.pacing import Pace
from streamgrid.runner.state.keyed.store import KeyedStore

SMALL = 64 * 2**10
"""A state of up to this many bytes is saved whole each time, which is cheaper than tracking it."""
SLACK_ENTRIES, SLACK_BYTES = 1000, 2**20
_MOST_FILES = 32
_MOST_UNSAVED = 2**16
"""A move takes no more unsaved keys along. With more, the successor begins a new chain."""
_SOON_STORED = 4 * 2**20
_DISCOUNT = 1 / 6
"""Storing changes may take a fifth of the time, where storing a few MB whole may take 4%.

That holds even if everything has changed, or the longer rest would let everything change again.
"""
_HURRY_AFTER = 0.5
"""A longer round takes more of a busy task's time, or each might be longer than the last."""


class Stored(NamedTuple):
    handle: KeyedHandle
    cost: float
    """The seconds that count towards the rest before the next round."""


class ChainPosition(Struct, frozen=True):
    """What a successor needs to go on with a chain."""

    files: list[StateHandle]
    entries: int
    unsaved: dict[str, tuple[Any, Any]]
    """For each table that the chain has, the keys that were removed and written since."""


@dataclass
class _NextBase:
    file: str
    upload: asyncio.Task[None] | None = None
    followers: tuple[int, int] | None = None
    """How many files and entries the chain had before the first round that follows this base."""
    stored: StateHandle | None = None
    entries: int = 0


class Chain:
    def __init__(
        self,
        store: KeyedStore,
        client: CheckpointClient,
        job: str,
        task: str,
        epoch: int,
        background: BackgroundTasks,
    ) -> None:
        self._store, self._client, self._background = store, client, background
        self._job, self._task, self._epoch = job, task, epoch
        self._tracker = Tracker(store, may_give_up=True)
        self._files: list[StateHandle] = []
        self._entries = self._live_entries = 0
        """How many entries the files hold, and how many the store had when it was last saved."""
        self._may_append = False
        self._unsaved: Capture | None = None
        self._next_base: _NextBase | None = None

    # Saving.

    def capture(self, round: int) -> Capture | None:
        """Call this at a safe point, just after a flush."""
        if not self._store.tables:
            return None
        self._take_back()
        capture = self._unsaved = self._tracker.capture(pinned=True)
        if capture.is_whole:
            self._begin_anew()
        elif self._next_base:
            self._review(self._next_base)
        elif self._is_wasteful():
            base = self._next_base = _NextBase(keyed_file(self._task, round, self._epoch, "base"))
            whole = Capture.of_all(self._store)
            base.upload = self._background.spawn(self._compact(base, whole, round))
        return capture

    async def store(self, capture: Capture, round: int) -> Stored:
        """Raises ConnectError if the coordinator does not take the state."""
        began, live, pace = time.monotonic(), self._store.entries, Pace(_HURRY_AFTER)
        try:
            if not capture.is_empty:
                await self._append(capture, round, pace)
        except StateGoneError:
            self._tracker.reset()
            raise
        finally:
            capture.close()
        # Keys that are new would have to be sent however long the rounds were put off.
        rewritten = 1 - min(max(live - self._live_entries, 0) / max(capture.count, 1), 1)
        self._unsaved, self._live_entries = None, live
        if capture.is_whole and self._files[0].size <= SMALL:
            self._tracker.reset()
        took = time.monotonic() - began - pace.given_way
        is_small = capture.is_whole and self._files[0].size <= _SOON_STORED
        cost = took * rewritten * (1 if is_small else _DISCOUNT)
        return Stored(KeyedHandle(tuple(self._files), self._pending), cost)

    @property
    def _pending(self) -> str | None:
        return self._next_base.file if self._next_base else None

    async def _append(self, capture: Capture, round: int, pace: Pace) -> None:
        log, self._may_append = self._files[-1] if self._may_append else None, False
        files = tuple(each for each in self._files if each.file)
        request = StoreKeyed(
            self._job, self._task, self._epoch, round, False, log, files, self._pending
        )
        async with aclosing(pace.read(capture)) as blocks:
            inline = INLINE if capture.is_whole else 0
            handle = await self._client.store_keyed(request, _data_of(blocks), inline)
        self._files[len(self._files) - bool(log) :] = [handle]
        self._entries += capture.count
        self._may_append = not capture.is_whole

    async def _compact(self, base: _NextBase, whole: Capture, round: int) -> None:
        try:
            async with aclosing(Pace().read(whole)) as blocks:
                request = StoreKeyed(self._job, self._task, self._epoch, round, is_base=True)
                base.stored = await self._client.store_keyed(request, _data_of(blocks), 0)
            base.entries = whole.count
        except ConnectError:
            self._next_base = None  # a later round tries again

    def _review(self, base: _NextBase) -> None:
        if base.followers is None:
            base.followers, self._may_append = (len(self._files), self._entries), False
        if base.stored:
            files, entries = base.followers
            self._files[:files] = [base.stored]
            self._entries += base.entries - entries
            self._next_base = None

    def _is_wasteful(self) -> bool:
        least = max(self._files[0].size, self._store.weight())
        return (
            self._entries > 2 * self._store.entries + SLACK_ENTRIES
            or sum(file.size for file in self._files) > 2 * least + SLACK_BYTES
            or len(self._files) > _MOST_FILES
        )

    def _begin_anew(self) -> None:
        if self._next_base and self._next_base.upload:
            self._next_base.upload.cancel()
        self._files, self._entries, self._may_append, self._next_base = [], 0, False, None

    def _take_back(self) -> None:
        if self._unsaved:
            self._tracker.take_back(self._unsaved)
            self._unsaved = None

    # Going on from a checkpoint, or from a predecessor.

    async def restore(self, handle: KeyedHandle) -> None:
        self._entries = await load(self._store, self._client, self._task, handle)
        self._files, self._live_entries = [*handle.files], self._store.entries
        if sum(file.size for file in self._files) > SMALL:
            self._tracker.begin()

    def position(self) -> ChainPosition:
        """A store that is under way only adds to these files, and is not counted on."""
        pending = self._unsaved.readings if self._unsaved else {}
        unsaved = {}
        if self._tracker.count + (self._unsaved.count if self._unsaved else 0) <= _MOST_UNSAVED:
            for name, changes in self._tracker.changes.items():
                parts = [pending[name].changes, changes] if name in pending else [changes]
                known = [each for each in parts if each is not None and not each.is_whole]
                if len(known) == len(parts):
                    removed = [key for each in known for key in each.removed]
                    earlier = (key for each in known[:-1] for key in each.written)
                    written = [key for key in earlier if key not in changes.removed]
                    written += changes.written
                    unsaved[name] = pack_list(removed), pack_list(written)
        return ChainPosition([*self._files], self._entries, unsaved)

    def take_over(self, position: ChainPosition) -> None:
        self._files, self._entries = position.files, position.entries
        self._live_entries = self._store.entries
        self._tracker.begin()
        for name, changes in self._tracker.changes.items():
            if name in position.unsaved:
                removed, written = map(unpack_list, position.unsaved[name])
                changes.removed.update(removed)
                changes.before_write(written)
            else:
                changes.give_up()


async def load(
    store: KeyedStore,
    client: CheckpointClient,
    task: str,
    handle: KeyedHandle,
    keeps: Callable[[str, Any], bool] | None = None,
) -> int:
    """Returns how many entries the files held. Raises DamagedStateError."""
    entries = 0
    for file in handle.files:
        await client.fetch_into(task, file, (reader := BlockReader(store, keeps)).feed)
        reader.finish()
        entries += reader.entries
    return entries


async def _data_of(blocks: AsyncIterator[tuple[bytes, int]]) -> AsyncIterator[bytes]:
    async for block, _ in blocks:
        yield block

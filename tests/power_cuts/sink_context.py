"""Plays the runtime for a sink, whose checkpoints are the promises that its disk has to keep."""

from typing import NamedTuple

from streamgrid.files.confinement import UNCONFINED
from streamgrid.files.permissions import OPEN
from streamgrid.protocol import value_codec

FINISHED = "finished"


class Saved(NamedTuple):
    taken: int
    state: bytes


class SinkContext:
    """Resumes from the promised checkpoint, and makes one after each count of batches in `saves`.

    A checkpoint is committed one batch later, so that the sink has moved on by then.
    """

    job, name, worker = "job", "sink", "worker"
    is_live = is_repeatable = False
    input_since = 0.0
    confinement = UNCONFINED
    lineage, lineages, stop_reason, has_only_copy = 0, 1, None, True

    def __init__(self, disk, batches, saves, access=OPEN):
        saved = disk.promised
        self.resumed, self.access = bool(saved), access
        self.state = value_codec.decode(saved.state) if saved else {}
        self.input = self.events = self
        self._disk, self._batches, self._saves = disk, batches, saves
        self._taken = saved.taken if saved else 0
        self.server = self._uncommitted = None
        self._checkpoint_hooks, self._commit_hooks = [], []
        self.on_checkpoint = self._checkpoint_hooks.append
        self.on_commit = self._commit_hooks.append

    def __aiter__(self):
        return self

    async def __anext__(self):
        await self._commit()
        if self._taken == len(self._batches):
            raise StopAsyncIteration
        if self._taken in self._saves:
            await self._checkpoint()
        self._taken += 1
        return self._batches[self._taken - 1]

    async def ready_to_commit(self):
        if self._taken in self._saves:
            await self._checkpoint()

    async def spool_server(self):
        return self.server

    async def wait(self, awaitable):
        return await awaitable

    async def retry(self, attempt):
        return await attempt()

    async def reject_all(self, rejects):
        assert not rejects

    def fail(self, error):
        raise error

    def _ignore(self, *_):
        pass

    temporary_file = look_for = count_guarded = warn = note_silence = note_outage = _ignore
    note_backlog = _ignore

    async def _checkpoint(self):
        self._uncommitted = value_codec.encode(self.state, "the state")
        for make_durable in self._checkpoint_hooks:
            await make_durable()
        self._disk.promise(Saved(self._taken, self._uncommitted))

    async def _commit(self):
        state, self._uncommitted = self._uncommitted, None
        for commit in self._commit_hooks if state else ():
            await commit(value_codec.decode(state))

"""A follower on real files, with a stand-in for its context."""

import asyncio
import os
import tempfile

import pytest

from streamgrid.concurrency import Signal
from streamgrid.files.confinement import UNCONFINED
from streamgrid.files.permissions import OPEN
from streamgrid.protocol import value_codec
from streamgrid.tasks.file.follow import follower
from streamgrid.tasks.file.read import read


class Tail:
    """The task's context, and a hand on its life."""

    parallelism, confinement = 1, UNCONFINED
    job, name, worker, wanted_fields, resumed = "job", "read", "a", (), False

    def __init__(self, path, private_folder, **options):
        self.private_folder = private_folder
        self.options = {"path": str(path), "format": "lines", "follow": True} | options
        self.state, self.sent, self.warnings, self.partitions = {}, [], [], []
        self.access, self.accesses = OPEN, []
        self.task, self._naps, self._changed = None, 0, Signal()

    @property
    def lines(self):
        return [record["line"] for record in self.sent]

    async def look(self):
        """Starts the task if it is down, and lets it see all that has been done by now."""
        if not self.task:
            self.task = asyncio.create_task(read(self, **self.options))
            self.task.add_done_callback(lambda _: self._changed.notify())
        goal = self._naps + 3
        await self._changed.until(lambda: self._naps >= goal or self.task.done())
        if self.task.done():
            self.task.result()

    async def until(self, condition):
        while not condition():
            await self.look()

    async def kill(self):
        if task := self.task:
            task.cancel()
            await asyncio.wait([task])
        self.task, self.state = None, value_codec.decode(value_codec.encode(self.state))

    async def wait(self, awaitable):
        self._naps += awaitable.__name__ == "sleep"
        self._changed.notify()
        return await awaitable

    async def emit(self, batch):
        if len(batch):
            self.sent += [batch] if isinstance(batch, bytes) else batch.decoded()
            self.partitions.append(self.partition)
            self.accesses.append(self.access)

    def expect_partitions(self, behind, caught_up):
        self.expected, self.caught_up = behind, caught_up

    def switch_partition(self, name):
        assert name in self.expected or (self.options.get("multiline") and name in self.caught_up)
        self.partition = name

    def restrict(self, access):
        self.access &= access

    async def reject_all(self, bad):
        assert not bad

    def warn(self, text):
        self.warnings.append(text)

    def temporary_file(self, path):
        pass

    def note_backlog(self, since):
        pass

    def never_ends(self):
        pass


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "POLL", 0.001)
    monkeypatch.setattr(follower, "_SHARE_OF_TIME", 1000)
    monkeypatch.setattr(follower, "GRACE", 100)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs" / "app.log"


@pytest.fixture
async def follow(log, tmp_path):
    tails = []

    async def follow(path=log, **options):
        tails.append(Tail(path, tmp_path / "spools" / "job.read", **options))
        await tails[-1].look()
        return tails[-1]

    yield follow
    for tail in tails:
        await tail.kill()


@pytest.fixture
def grace_passes(monkeypatch):
    return lambda: monkeypatch.setattr(follower, "GRACE", 0.001)


@pytest.fixture(params=["running", "stopped"])
def meanwhile(request):
    """What comes after it happens between two looks, of one run or of two."""

    async def meanwhile(tail):
        if request.param == "stopped":
            await tail.kill()

    return meanwhile


@pytest.fixture
def forbidden(monkeypatch):
    """Folders that may not be listed, even by root."""
    folders, scandir = set(), os.scandir

    def guarded(path):
        if str(path) in map(str, folders):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    yield folders
    folders.clear()

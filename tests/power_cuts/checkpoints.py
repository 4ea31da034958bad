"""The scenario of a coordinator's checkpoints, and of the database that names them."""

import os
import sqlite3
import zlib
from functools import partial
from unittest.mock import Mock, patch

from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.job.job_record import state_file
from streamgrid.coordinator.job_driver import JobDriver
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.coordinator.storage.job_store import JobStore
from streamgrid.protocol.assignments import InstanceReport, Phase, RunnerReport
from streamgrid.protocol.checkpoints import (
    CheckpointAck,
    KeyedHandle,
    StateHandle,
    TaskSnapshot,
    keyed_file,
)
from streamgrid.protocol.status import Counters
from tests.unit.coordinator.job.story import CHAIN, Story

_FULL = 2
_STATE = b"a large state"


class Database(sqlite3.Connection):
    """Trusts SQLite's word: a commit is atomic, and lasts if `synchronous` is at least FULL."""

    def __init__(self, path):
        super().__init__(":memory:")
        self._path = path
        if data := path.read_bytes():
            self.deserialize(data)

    def __exit__(self, *failure):
        super().__exit__(*failure)
        (level,) = self.execute("PRAGMA synchronous").fetchone()
        with open(journal := self._path.with_suffix(".journal"), "wb", buffering=0) as file:
            file.write(self.serialize())
            os.fsync(file.fileno())
        journal.replace(self._path)
        if level >= _FULL:
            os.fsync(folder := os.open(self._path.parent, os.O_RDONLY))
            os.close(folder)


async def checkpoints(disk, *, is_keyed=False):
    """What the database names is intact, and is no older than what a worker has been told of."""
    # The database has its own folder, so that syncing it does nothing for the checkpoints.
    database = disk.root / "database"
    if not disk.history:
        database.mkdir()
        disk.settle()
    jobs, store = JobStore(database / "jobs", 1), CheckpointStore(disk.root / "checkpoints")
    with patch.object(sqlite3, "connect", Database):
        await jobs.open()
    try:
        if active := await jobs.active_jobs():
            await _check(active[0], store, disk.promised or 0)
        else:
            assert disk.promised is None
        if disk.is_recording and not (active and active[0].checkpoints):
            await _run_job(disk, jobs, store, is_keyed)
    finally:
        await jobs.close()


async def _check(record, store, promised):
    assert record.last_checkpoint >= promised
    intact = await store.load(record.checkpoint_folder, record.checkpoints)
    assert [each.number for each in intact] == list(record.checkpoints)
    for handle in (each for checkpoint in intact for each in checkpoint.snapshots["read"].handles):
        assert await _is_intact(store, record.checkpoint_folder, handle)


async def _is_intact(store, folder, handle):
    data = b"".join([each async for each in store.read_state(folder, handle.file, handle.size)])
    return (len(data), zlib.crc32(data)) == (handle.size, handle.crc32)


async def _upload(store, folder, name, log=None):
    async def chunks():
        yield _STATE

    await store.keep_state(folder, name, chunks(), appends=bool(log))
    size, crc32 = (log.size, log.crc32) if log else (0, 0)
    return StateHandle(size + len(_STATE), zlib.crc32(_STATE, crc32), file=name)


async def _whole_state(store, folder, round, epoch, _):
    return {"state": await _upload(store, folder, state_file(round, epoch))}


async def _chain(store, folder, round, epoch, files):
    """A log is begun and then appended to, and after that a new base replaces it."""
    if round == 2:
        files[-1] = await _upload(store, folder, files[-1].file, files[-1])
    elif round in (1, 3):
        name = keyed_file("read", round, epoch, "log" if round == 1 else "base")
        files[:] = [await _upload(store, folder, name)]
    return {"keyed": KeyedHandle(tuple(files))}


async def receipts(disk):
    """A task that has changed nothing since its receipt names those files without asking again."""
    store = CheckpointStore(disk.root / "checkpoints")
    if disk.promised:
        assert await _is_intact(store, "job", disk.promised)
    else:
        name = keyed_file("read", 1, 1, "log")
        disk.promise(log := await _upload(store, "job", name))
        disk.promise(await _upload(store, "job", name, log))


async def _run_job(disk, jobs, store, is_keyed):
    """So many checkpoints are made that the files of the first are pruned."""
    save, count, files = (_chain, 4, []) if is_keyed else (_whole_state, 3, [])
    story = Story({"read": CHAIN["read"]}).start()
    job = story.job
    services = Mock(config=CoordinatorConfig(), store=jobs, checkpoint_store=store)
    services.send = lambda *_: disk.promise(job.record.last_checkpoint)
    driver = JobDriver(job, services)

    async def step(after):
        await driver._follow(story.step(after))
        await driver._prune()

    while job.record.last_checkpoint < count:
        await step(after=60)
        order = story.order("a", "read")
        number = order.round.number
        saved = await save(store, job.record.checkpoint_folder, number, order.epoch, files)
        ack = CheckpointAck(number, TaskSnapshot(Counters(bytes_out=number), **saved))
        report = InstanceReport("read", order.epoch, Phase.RUNNING, barrier=number, ack=ack)
        job.on_report("a", RunnerReport("id", (report,)), story.now)
        await step(after=0)
    assert len(job.record.checkpoints) < 3
    assert not list(disk.root.glob("checkpoints/*/*.log"))


SCENARIOS = {
    "checkpoints": checkpoints,
    "chains": partial(checkpoints, is_keyed=True),
    "receipts": receipts,
}

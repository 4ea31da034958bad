"""The scenario of a coordinator's checkpoints, and of the database that names them."""

import os
import sqlite3
import zlib
from unittest.mock import Mock, patch

from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.job.job_record import state_file
from streamgrid.coordinator.job_driver import JobDriver
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.coordinator.storage.job_store import JobStore
from streamgrid.protocol.assignments import InstanceReport, Phase, RunnerReport
from streamgrid.protocol.checkpoints import CheckpointAck, StateHandle, TaskSnapshot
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


async def checkpoints(disk):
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
            await _run_job(disk, jobs, store)
    finally:
        await jobs.close()


async def _check(record, store, promised):
    assert record.last_checkpoint >= promised
    intact = await store.load(record.checkpoint_folder, record.checkpoints)
    assert [each.number for each in intact] == list(record.checkpoints)
    for name in set().union(*(each.files for each in intact)):
        assert [each async for each in store.read_state(record.checkpoint_folder, name)] == [_STATE]


async def _run_job(disk, jobs, store):
    """Three checkpoints are made, so that the first is pruned."""
    story = Story({"read": CHAIN["read"]}).start()
    job = story.job
    services = Mock(config=CoordinatorConfig(), store=jobs, checkpoint_store=store)
    services.send = lambda *_: disk.promise(job.record.last_checkpoint)
    driver = JobDriver(job, services)

    async def step(after):
        await driver._follow(story.step(after))
        await driver._prune()

    async def chunks():
        yield _STATE

    while job.record.last_checkpoint < 3:
        await step(after=60)
        order = story.order("a", "read")
        name = state_file(number := order.round.number, order.epoch)
        await store.keep_state(job.record.checkpoint_folder, name, chunks())
        handle = StateHandle(len(_STATE), zlib.crc32(_STATE), file=name)
        ack = CheckpointAck(number, TaskSnapshot(Counters(bytes_out=number), handle))
        report = InstanceReport("read", order.epoch, Phase.RUNNING, barrier=number, ack=ack)
        job.on_report("a", RunnerReport("id", (report,)), story.now)
        await step(after=0)
    assert len(job.record.checkpoints) < 3


SCENARIOS = {"checkpoints": checkpoints}

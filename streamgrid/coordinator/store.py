"""Jobs, their code and workers: what a restarted coordinator needs to carry on."""

from pathlib import Path

import msgspec

from streamgrid.coordinator.database import Database, Statement
from streamgrid.coordinator.records import JobRecord, WorkerRecord
from streamgrid.pipeline.bundle import Bundle

_SAVE_JOB = """
    INSERT INTO jobs VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET ended = excluded.ended, record = excluded.record
"""
_PRUNE_JOBS = """
    DELETE FROM jobs WHERE ended AND id != ? AND rowid NOT IN
        (SELECT rowid FROM jobs WHERE ended ORDER BY rowid DESC LIMIT ?)
"""
_PRUNE_BUNDLES = """
    DELETE FROM bundles WHERE digest NOT IN
        (SELECT bundle FROM jobs WHERE NOT ended AND bundle IS NOT NULL)
"""


class Store(Database):
    UPGRADES = (
        """
        CREATE TABLE jobs (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, ended INTEGER NOT NULL, bundle TEXT,
            record BLOB NOT NULL
        );
        CREATE INDEX jobs_by_name ON jobs (name);
        CREATE TABLE bundles (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
        CREATE TABLE workers (name TEXT PRIMARY KEY, record BLOB NOT NULL);
        """,
    )
    SYNCHRONOUS = "FULL"

    def __init__(self, path: Path, keep_jobs: int) -> None:
        super().__init__(path)
        self._keep_jobs = keep_jobs

    async def save_job(self, record: JobRecord, bundle: Bundle | None = None) -> None:
        """Stores the record as it is at the call, and returns once that is on the disk."""
        spec, ended = record.spec, record.state.ended
        row = record.id, spec.name, ended, spec.bundle, msgspec.msgpack.encode(record)
        statements: list[Statement] = [(_SAVE_JOB, row)]
        if bundle:
            statements.append(("REPLACE INTO bundles VALUES (?, ?)", (bundle.digest, bundle.data)))
        if ended:
            statements += (_PRUNE_JOBS, (record.id, self._keep_jobs)), (_PRUNE_BUNDLES, ())
        await self._write(*statements)

    async def save_worker(self, record: WorkerRecord) -> None:
        row = record.name, msgspec.msgpack.encode(record)
        await self._write(("REPLACE INTO workers VALUES (?, ?)", row))

    async def forget_worker(self, name: str) -> None:
        await self._write(("DELETE FROM workers WHERE name = ?", (name,)))

    async def workers(self) -> list[WorkerRecord]:
        return await self._read(WorkerRecord, "SELECT record FROM workers ORDER BY rowid")

    async def active_jobs(self) -> list[JobRecord]:
        return await self._read(JobRecord, "SELECT record FROM jobs WHERE NOT ended ORDER BY rowid")

    async def latest_jobs(self, limit: int) -> list[JobRecord]:
        return await self._read(
            JobRecord, "SELECT record FROM jobs ORDER BY rowid DESC LIMIT ?", limit
        )

    async def find_job(self, id_or_name: str) -> JobRecord | None:
        query = (
            "SELECT record FROM jobs WHERE ? IN (id, name) ORDER BY id = ? DESC, rowid DESC LIMIT 1"
        )
        return next(iter(await self._read(JobRecord, query, id_or_name, id_or_name)), None)

    async def job_names(self) -> list[str]:
        return await self._column("SELECT DISTINCT name FROM jobs")

    async def bundle(self, digest: str) -> bytes | None:
        found = await self._column("SELECT data FROM bundles WHERE digest = ?", digest)
        return next(iter(found), None)

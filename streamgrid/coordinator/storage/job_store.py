"""Jobs, their code, workers and revoked tokens: what a restarted coordinator needs to carry on."""

import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from streamgrid.coordinator.job.job_record import JobRecord, WorkerRecord
from streamgrid.coordinator.storage.sqlite import Database, Statement
from streamgrid.coordinator.storage.version_2 import upgraded_job, upgraded_worker
from streamgrid.pipeline.bundle import Bundle

_SAVE_JOB = """
    INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE
    SET ended = excluded.ended, remains = excluded.remains, record = excluded.record
"""
_PRUNE_JOBS = """
    DELETE FROM jobs WHERE ended AND NOT remains AND id != ? AND rowid NOT IN
        (SELECT rowid FROM jobs WHERE ended ORDER BY rowid DESC LIMIT ?)
"""
_PRUNE_BUNDLES = """
    DELETE FROM bundles WHERE digest NOT IN
        (SELECT bundle FROM jobs WHERE (NOT ended OR remains) AND bundle IS NOT NULL)
"""


class JobStore(Database):
    FIRST_VERSION = 1
    STEPS = (
        """
        CREATE TABLE jobs (
            id TEXT PRIMARY KEY, name TEXT NOT NULL, ended INTEGER NOT NULL,
            remains INTEGER NOT NULL, bundle TEXT, record BLOB NOT NULL
        );
        CREATE INDEX jobs_by_name ON jobs (name);
        CREATE INDEX jobs_with_remains ON jobs (ended, remains);
        CREATE TABLE bundles (digest TEXT PRIMARY KEY, data BLOB NOT NULL);
        CREATE TABLE workers (name TEXT PRIMARY KEY, record BLOB NOT NULL);
        """,
        "",  # Records have gained fields, whose defaults suit those that are stored.
        """
        UPDATE jobs SET record = upgraded_job(record);
        UPDATE workers SET record = upgraded_worker(record);
        """,
        """
        CREATE TABLE revoked_tokens (id TEXT PRIMARY KEY);
        CREATE TABLE clock (job_saved_at REAL NOT NULL);
        INSERT INTO clock VALUES (0)
        """,
    )
    FUNCTIONS = (upgraded_job, upgraded_worker)
    SYNCHRONOUS = "FULL"

    def __init__(self, path: Path, keep_jobs: int, clock: Callable[[], float] = time.time) -> None:
        super().__init__(path)
        self._keep_jobs = keep_jobs
        self._clock = clock

    async def save_job(self, *records: JobRecord, bundle: Bundle | None = None) -> None:
        """Stores the records as they are at the call, all or none, and returns once on the disk."""
        statements = [_saving(record) for record in records]
        statements.append(("UPDATE clock SET job_saved_at = ?", (self._clock(),)))
        if bundle:
            statements.append(("REPLACE INTO bundles VALUES (?, ?)", (bundle.digest, bundle.data)))
        if records[0].state.ended:
            statements += (_PRUNE_JOBS, (records[0].id, self._keep_jobs)), (_PRUNE_BUNDLES, ())
        await self._write(*statements)

    async def save_worker(self, record: WorkerRecord) -> None:
        row = record.name, msgspec.msgpack.encode(record)
        await self._write(("REPLACE INTO workers VALUES (?, ?)", row))

    async def forget_worker(self, name: str, *jobs: JobRecord) -> None:
        """Stores `jobs`, which no longer have files there, in the same transaction."""
        await self._write(("DELETE FROM workers WHERE name = ?", (name,)), *map(_saving, jobs))

    async def save_revocation(self, token: str) -> None:
        await self._write(("REPLACE INTO revoked_tokens VALUES (?)", (token,)))

    async def revoked_tokens(self) -> list[str]:
        return await self._column("SELECT id FROM revoked_tokens")

    async def latest_time(self) -> float:
        """When a job was last saved, by the clock of the coordinator that saved it."""
        return float((await self._column("SELECT job_saved_at FROM clock"))[0])

    async def workers(self) -> list[WorkerRecord]:
        return await self._read(WorkerRecord, "SELECT record FROM workers ORDER BY rowid")

    async def active_jobs(self) -> list[JobRecord]:
        return await self._read(JobRecord, "SELECT record FROM jobs WHERE NOT ended ORDER BY rowid")

    async def jobs_to_clean_up(self) -> list[JobRecord]:
        """The jobs that have ended, but can be resumed or have files on a worker."""
        return await self._read(
            JobRecord, "SELECT record FROM jobs WHERE ended = 1 AND remains = 1 ORDER BY rowid"
        )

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


def _saving(record: JobRecord) -> Statement:
    spec, remains = record.spec, record.resumable or bool(record.temporary_files)
    row = record.id, spec.name, record.state.ended, remains, spec.bundle
    return _SAVE_JOB, (*row, msgspec.msgpack.encode(record))

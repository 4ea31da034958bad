"""The coordinator's SQLite database. One thread serves it, so writes land in the order asked."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from streamgrid.coordinator.records import JobRecord, WorkerRecord
from streamgrid.errors import StreamgridError
from streamgrid.pipeline.bundle import Bundle

T = TypeVar("T")

_UPGRADES = (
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
"""Step n takes the database from version n to version n + 1. Released steps never change."""
FORMAT_VERSION = len(_UPGRADES)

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

Statement = tuple[str, tuple[Any, ...]]


class StoreError(StreamgridError):
    pass


class Store:
    def __init__(self, path: Path, keep_jobs: int) -> None:
        self._path = path
        self._keep_jobs = keep_jobs
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._db: sqlite3.Connection

    async def open(self) -> None:
        await self._call(self._open)

    async def close(self) -> None:
        await self._call(self._db.close)
        self._thread.shutdown()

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

    def _open(self) -> None:
        self._path.touch(mode=0o600)
        self._db = sqlite3.connect(self._path)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            self._db.close()
            raise StoreError(
                f"{self._path} is in format {version}, and this streamgrid reads up to "
                f"{FORMAT_VERSION}; upgrade streamgrid"
            )
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        for number, step in enumerate(_UPGRADES[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {step}; PRAGMA user_version = {number}; COMMIT")

    async def _write(self, *statements: Statement) -> None:
        def transact() -> None:
            with self._db:
                for statement in statements:
                    self._db.execute(*statement)

        await self._call(transact)

    async def _read(self, kind: type[T], query: str, *arguments: object) -> list[T]:
        try:
            rows = await self._column(query, *arguments)
            return [msgspec.msgpack.decode(data, type=kind) for data in rows]
        except msgspec.DecodeError as error:
            raise StoreError(f"the database {self._path} is damaged: {error}") from None

    async def _column(self, query: str, *arguments: object) -> list[Any]:
        return await self._call(lambda: [row[0] for row in self._db.execute(query, arguments)])

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(function))
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot use the database {self._path}: {error}") from None

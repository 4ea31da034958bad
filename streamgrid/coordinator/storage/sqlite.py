"""A versioned SQLite file. One thread serves it, so writes land in the order asked."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec

from streamgrid.errors import StreamgridError
from streamgrid.files.format_versions import NewerFormatError

T = TypeVar("T")
Statement = tuple[str, Sequence[Any]]

IN_MEMORY = Path(":memory:")


class StoreError(StreamgridError):
    pass


class DamagedError(StoreError):
    pass


class Database:
    FIRST_VERSION: ClassVar[int]
    """The oldest version that was ever released."""
    STEPS: ClassVar[Sequence[str]]
    """The first step creates that version, and each other makes the next. None may ever change."""
    FUNCTIONS: ClassVar[Sequence[Callable[[bytes], bytes]]] = ()
    """The steps may call these by name."""
    SYNCHRONOUS: ClassVar[str]

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._db: sqlite3.Connection

    async def open(self) -> None:
        await self._call(self._open)

    async def close(self) -> None:
        await self._call(self._db.close)
        self._thread.shutdown()

    def _open(self) -> None:
        if self._path != IN_MEMORY:
            self._path.touch(mode=0o600)
        self._db = sqlite3.connect(self._path)
        try:
            self._upgrade()
        except BaseException:
            self._db.close()
            raise

    def _upgrade(self) -> None:
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        steps = dict(enumerate(self.STEPS, start=self.FIRST_VERSION))
        if version and version not in steps:
            if version > max(steps):
                raise NewerFormatError(self._path, version, max(steps))
            raise StoreError(
                f"{self._path} is in format {version}, which no release of streamgrid wrote; "
                "move it away to start a new one"
            )
        self._db.executescript(
            "PRAGMA fullfsync = ON;"  # which makes a sync reach the disk on macOS
            f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {self.SYNCHRONOUS}"
        )
        for function in self.FUNCTIONS:
            self._db.create_function(function.__name__, 1, function)
        for number, step in steps.items():
            if number > version:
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
            raise DamagedError(f"the database {self._path} is damaged: {error}") from None

    async def _column(self, query: str, *arguments: object) -> list[Any]:
        return [row[0] for row in await self._rows(query, *arguments)]

    async def _rows(self, query: str, *arguments: object) -> list[Any]:
        return await self._call(lambda: self._db.execute(query, arguments).fetchall())

    async def _call(self, function: Callable[[], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(function))
        except (sqlite3.Error, OSError) as error:
            kind = DamagedError if type(error) is sqlite3.DatabaseError else StoreError
            raise kind(f"cannot use the database {self._path}: {error}") from None

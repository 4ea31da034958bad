"""Checkpoints on the coordinator's disk: a folder for each line of jobs.

    N.checkpoint    a header with a version and a checksum, then the msgpack of a Checkpoint
    R-E.state       a state too large to be in it, as instance E saved it in round R
    T.R-E.base      the keyed state of task T, which instance E began to upload in round R
    T.R-E.log       keyed state, or the changes to it, from round R on

What a file holds is never changed, though a log grows. A file counts only when a checkpoint names
it, and only as far as that says. A checkpoint counts only when a job's record names it.
"""

import asyncio
import math
import shutil
import struct
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

import msgspec

from streamgrid.coordinator.job.job_record import Checkpoint
from streamgrid.coordinator.storage.sqlite import DamagedError, StoreError
from streamgrid.errors import cause_of
from streamgrid.files.durability import sync_file, sync_folder
from streamgrid.files.format_versions import NewerFormatError
from streamgrid.files.permissions import private
from streamgrid.logging_setup import log
from streamgrid.protocol.checkpoints import origin_of

T = TypeVar("T")

VERSION = 2
"""The version covers the states too: their pieces, and the value codec."""
_MAGIC = b"SGCK"
_HEADER = struct.Struct("!4sIH")  # the checksum covers the version and all that follows
_CHECKED_FROM = 8
_CHUNK = 256 * 2**10


class CheckpointStore:
    """Every method raises StoreError if the disk fails it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lasting: set[str] = set()
        """The folders whose own paths this process has synced."""

    async def keep(self, folder: str, checkpoint: Checkpoint) -> None:
        """Returns once the checkpoint is on the disk, and so are the states kept before it."""
        body = msgspec.msgpack.encode(checkpoint)
        checksum = zlib.crc32(body, zlib.crc32(VERSION.to_bytes(2)))
        path = self._manifest(folder, checkpoint.number)

        def write() -> None:
            with _create(path) as file:
                file.write(_HEADER.pack(_MAGIC, checksum, VERSION) + body)
                _sync(file)
            self._make_name_last(path)

        await _call("write", path, write)

    async def load(self, folder: str, numbers: Iterable[int]) -> list[Checkpoint]:
        """Returns the checkpoints that are intact, and logs the others."""
        intact = []
        for number in numbers:
            path = self._manifest(folder, number)
            try:
                intact.append(_decode(await _call("read", path, path.read_bytes), path))
            except DamagedError as error:
                log.error("passing over a checkpoint", cause=str(error))
        return intact

    async def keep_state(
        self, folder: str, name: str, chunks: AsyncIterator[bytes], *, appends: bool = False
    ) -> None:
        """Keyed state outlasts a power cut at once, since a later round may name it unasked."""
        path = self._directory / folder / name
        file = await _call("write", path, lambda: _create(path, "ab" if appends else "wb"))
        try:
            async for chunk in chunks:
                await _call("write", path, file.write, chunk)
            await _call("write", path, _sync, file)
            if origin_of(name) and not appends:
                await _call("write", path, self._make_name_last, path)
        except BaseException:
            if not appends:
                path.unlink(missing_ok=True)
            raise
        finally:
            with suppress(OSError):  # on a full disk, closing fails too
                file.close()

    async def read_state(self, folder: str, name: str, size: int) -> AsyncGenerator[bytes, None]:
        path = self._directory / folder / name
        with await _call("read", path, lambda: path.open("rb")) as file:
            while chunk := await _call("read", path, file.read, min(size, _CHUNK)):
                size -= len(chunk)
                yield chunk

    async def sizes(self, folder: str, names: Iterable[str]) -> dict[str, int]:
        """Leaves out the files that are not there."""

        def look() -> dict[str, int]:
            paths = (self._directory / folder / name for name in names)
            return {path.name: path.stat().st_size for path in paths if path.exists()}

        return await _call("read", self._directory / folder, look)

    async def prune(
        self,
        folder: str,
        numbers: Iterable[int],
        files: Iterable[str],
        rounds: Iterable[int],
        settled_rounds: Mapping[str, int] = {},
    ) -> None:
        """Removes all but the checkpoints and states named, and what `rounds` are storing.

        Keyed state that a task has begun to store since its round in `settled_rounds` stays too.
        """
        kept = {*files, *(self._manifest(folder, number).name for number in numbers)}
        prefixes = tuple(f"{round}-" for round in rounds)

        def is_new(name: str) -> bool:
            if origin := origin_of(name):
                return origin[1] > settled_rounds.get(origin[0], math.inf)
            return name.startswith(prefixes)

        def prune() -> None:
            with suppress(OSError):
                for path in (self._directory / folder).iterdir():
                    if path.name not in kept and not is_new(path.name):
                        path.unlink(missing_ok=True)

        await asyncio.to_thread(prune)

    async def remove(self, folder: str) -> None:
        self._lasting.discard(folder)
        await asyncio.to_thread(shutil.rmtree, self._directory / folder, ignore_errors=True)

    async def remove_all_but(self, folders: Collection[str]) -> None:
        for entry in list(self._directory.glob("*")):
            if entry.name not in folders:
                await self.remove(entry.name)

    def _make_name_last(self, path: Path) -> None:
        for each in path.parents[: 1 if path.parent.name in self._lasting else 3]:
            sync_folder(each)
        self._lasting.add(path.parent.name)

    def _manifest(self, folder: str, number: int) -> Path:
        return self._directory / folder / f"{number}.checkpoint"


class MemoryCheckpointStore(CheckpointStore):
    """For a coordinator whose jobs end with it. It takes no state too large for a checkpoint."""

    def __init__(self) -> None:
        self._folders: dict[str, dict[int, Checkpoint]] = {}

    async def keep(self, folder: str, checkpoint: Checkpoint) -> None:
        self._folders.setdefault(folder, {})[checkpoint.number] = checkpoint

    async def load(self, folder: str, numbers: Iterable[int]) -> list[Checkpoint]:
        kept = self._folders.get(folder, {})
        return [kept[number] for number in numbers if number in kept]

    async def keep_state(
        self, folder: str, name: str, chunks: AsyncIterator[bytes], *, appends: bool = False
    ) -> None:
        raise StoreError("a temporary coordinator has no disk for a large state")

    async def read_state(self, folder: str, name: str, size: int) -> AsyncGenerator[bytes, None]:
        raise DamagedError(f"there is no state {name}")
        yield

    async def sizes(self, folder: str, names: Iterable[str]) -> dict[str, int]:
        return {}

    async def prune(
        self,
        folder: str,
        numbers: Iterable[int],
        files: Iterable[str],
        rounds: Iterable[int],
        settled_rounds: Mapping[str, int] = {},
    ) -> None:
        self._folders[folder] = {each.number: each for each in await self.load(folder, numbers)}

    async def remove(self, folder: str) -> None:
        self._folders.pop(folder, None)

    async def remove_all_but(self, folders: Collection[str]) -> None:
        self._folders = {name: each for name, each in self._folders.items() if name in folders}


def _decode(data: bytes, path: Path) -> Checkpoint:
    magic, checksum, version = _HEADER.unpack_from(data.ljust(_HEADER.size))
    if magic != _MAGIC or checksum != zlib.crc32(data[_CHECKED_FROM:]):
        raise DamagedError(f"{path} does not match its checksum")
    if version > VERSION:
        raise NewerFormatError(path, version, VERSION)
    return msgspec.msgpack.decode(data[_HEADER.size :], type=Checkpoint)


def _create(path: Path, mode: Literal["wb", "ab"] = "wb") -> BinaryIO:
    for entry in (path.parent.parent, path.parent):
        entry.mkdir(mode=0o700, exist_ok=True)
    return open(path, mode, opener=private)


def _sync(file: BinaryIO) -> None:
    file.flush()
    sync_file(file.fileno())


async def _call(use: str, path: Path, function: Callable[..., T], *arguments: object) -> T:
    try:
        return await asyncio.to_thread(function, *arguments)
    except OSError as error:
        missing = use == "read" and isinstance(error, FileNotFoundError)
        kind = DamagedError if missing else StoreError
        raise kind(f"cannot {use} {path}: {cause_of(error)}") from None

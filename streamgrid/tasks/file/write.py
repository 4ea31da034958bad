"""`file.write`. Data goes to a hidden staging file, which gets the file's name last of all.

These keys of the task's state are a stored format.

target     the file's real path
draft      the staging file's path
original   when appending, the version of the file that the staging file began as a copy of
length     how many bytes belong in the staging file; any more are from after the checkpoint
sealed     the staging file's version once it is whole, which identifies it under either name
backed_up  the permissions of the file to be backed up, which a crash may leave without its name
converted  the staging file is now the Parquet that was made of the first one's rows
"""

import asyncio
import errno
import hashlib
import os
import stat
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

from streamgrid.api import OutputPath, StopReason, TaskError, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError, StreamgridError
from streamgrid.files.confinement import unfollowed
from streamgrid.files.durability import SyncError, sync_folder
from streamgrid.files.permissions import Access, Permissions, parse_mode
from streamgrid.files.staging import StagingFile, move_unless_taken
from streamgrid.records.columns.values import TypeName
from streamgrid.records.formats.encoder import WriteOptions
from streamgrid.records.formats.options import FileFormat
from streamgrid.tasks.compression import codec_of
from streamgrid.tasks.file.io_thread import MODE_NOT_KEPT, Disk, FirstError, version
from streamgrid.tasks.file.output_encoding import FileEncoder
from streamgrid.tasks.file.parquet.staging import ParquetOptions
from streamgrid.tasks.file.rolling.options import Roll
from streamgrid.tasks.input_checks import blaming, expect_bytes, gather, keep_fixed, record_batches
from streamgrid.tasks.records.decode_encode import encoded
from streamgrid.tasks.sql import require_duckdb

IfExists = Literal["fail", "replace", "append", "backup"]

_EXISTS = "it already exists; remove it, or set if_exists to replace or append"
_BLOCK = 4 * 2**20
_MAX_GATHERED = 1024
_WRITE_BACK_EVERY = 8 * 2**20


class OutputFile:
    """One file, staged so that it can be resumed.

    It keeps the state in `saved` up to date. Every method but `gather` blocks.
    """

    target: Path
    """The way to the file, for as long as this is open. A link there is never followed."""
    _staged: StagingFile
    _syncing: StagingFile
    """A second descriptor. NFS may tell a write, and not the next sync, that earlier data is lost.

    Linux reports such a loss once to each descriptor, so this one still hears of it.
    """

    def __init__(
        self, disk: Disk, path: str, if_exists: IfExists, mode: int | None, saved: dict[str, Any]
    ) -> None:
        self._disk = disk
        self._path = path
        self._if_exists = if_exists
        self._mode = mode
        self._saved = saved
        self._folder = ExitStack()
        self._opened: list[StagingFile] = []
        self._is_copying = self._is_torn = False
        self._gathered = deque[bytes]()
        self._written = self._written_back = 0
        self._synced: int | None = None
        self._writes = FirstError()

    @property
    def staging_path(self) -> Path:
        return self.target.with_name(os.path.basename(self._saved["draft"]))

    def locate(self, owner: str) -> str:
        """Names the staging file after its `owner`, so that a restart leaves no second one."""
        confinement = self._disk.confinement
        target = Path(confinement.resolve(self._path, writes=True))  # a link stays a link
        self.target = (
            self._folder.enter_context(confinement.writing_in(target.parent)) / target.name
        )
        if self._saved.setdefault("target", str(target)) != str(target):
            raise self._disk.failure(
                f"it was saved while writing {self._saved['target']}; "
                "change the path back, or start the job afresh"
            )
        mark = hashlib.blake2b(owner.encode(), digest_size=4).hexdigest()
        draft = target.parent / f".{target.name[:48]}.{mark}.part"
        return str(self._saved.setdefault("draft", str(draft)))

    def was_published(self) -> bool:
        with suppress(FileNotFoundError):
            return "sealed" in self._saved and version(self.target.lstat()) == self._saved["sealed"]
        return False

    def open(self) -> None:
        self._close_descriptors()  # those of a try that found the disk full
        if "length" in self._saved:
            self._resume(self._saved["length"])
        else:
            self._begin()

    def gather_some_of_original(self) -> bool:
        """Appending starts from a copy, so that a failed job leaves the original as it was."""
        if self._is_copying:
            with open(self.target, "rb", opener=unfollowed) as original:
                original.seek(self._written)
                if block := original.read(_BLOCK):
                    self.gather(block)
            self._is_copying = bool(block)
        return self._is_copying

    def gather(self, data: bytes) -> bool:
        """Queues `data`. Returns whether the queue is now worth a call to `flush`."""
        self._gathered.append(data)
        self._saved["length"] += len(data)
        unwritten: int = self._saved["length"] - self._written
        return unwritten >= _BLOCK or len(self._gathered) >= _MAX_GATHERED

    def fill(self, write: Callable[[int], None]) -> None:
        """Has a library write the whole file, by its descriptor. This can be done again."""
        self._staged.rewind(0)
        write(self._staged.descriptor)
        self._saved["length"] = self._written = os.fstat(self._staged.descriptor).st_size

    def flush(self) -> None:
        """If this fails, what was gathered stays so, and the next call writes all of it again."""
        with self._writes:
            if self._is_torn and not self._staged.rewind(self._written):
                raise SyncError(errno.ENOSPC, "the disk was full, and has lost earlier writes")
            if blocks := self._gathered.copy():
                self._is_torn = True
                self._written += self._staged.write(*blocks)
                self._is_torn = False
            for _ in blocks:
                self._gathered.popleft()
        if self._written - self._written_back >= _WRITE_BACK_EVERY and hasattr(os, "posix_fadvise"):
            # This starts the disk on the new data, which leaves a sync little to wait for. It also
            # frees the pages that are written, so that a large copy does not empty the page cache.
            os.posix_fadvise(self._staged.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self._written

    def sync(self) -> None:
        with self._writes:
            if (written := self._written) != self._synced:
                self._syncing.sync()
                if self._synced is None:
                    sync_folder(self.target.parent)
                self._synced = written

    def seal(self) -> None:
        status = os.fstat(self._staged.descriptor)
        if status.st_size != self._saved["length"] or not status.st_nlink:
            raise self._disk.failure(f"something else changed or removed {self.staging_path.name}")
        self._saved["sealed"] = version(status)
        if self._if_exists == "backup":
            with suppress(FileNotFoundError):
                self._saved["backed_up"] = Permissions.of(self.target).as_numbers()

    def set_permissions(self, access: Access) -> bool:
        """Applies the permissions of the file to be replaced, or of a new one, within `access`.

        Returns whether the file system keeps them.
        """
        try:
            model = Permissions.of(self.target)
        except FileNotFoundError:
            if numbers := self._saved.get("backed_up"):
                model = Permissions.from_numbers(numbers)
            else:
                model = Permissions.of_new(self.staging_path.with_suffix(".mode.part"))
        is_kept = self._staged.set_permissions(model, access, self._mode)
        self._staged.sync()
        return is_kept

    def publish(self) -> None:
        if self.was_published():  # by a try that then found the disk full
            return
        if version(self.staging_path.lstat()) != self._saved["sealed"]:
            raise self._disk.failure(f"something else changed {self.staging_path.name}")
        if not (original := self._saved["original"]):
            self._back_up()
        elif version(self.target.lstat()) != original:
            raise self._disk.failure("something else changed it meanwhile; run the job again")
        replace = bool(original) or self._if_exists == "replace"
        if not self._staged.publish(self.target, replace=replace):
            raise self._disk.failure("something else created it meanwhile")

    def finish_publishing(self) -> None:
        sync_folder(self.target.parent)
        self.remove_staging_file()

    def withhold(self) -> None:
        """Clears the name as `publish` would, but puts no file there. This can be done twice."""
        if self._if_exists == "replace":
            self.target.unlink(missing_ok=True)
        self._back_up()
        sync_folder(self.target.parent)

    def remove_staging_file(self) -> None:
        if "draft" in self._saved and hasattr(self, "target"):
            with suppress(OSError):
                self.staging_path.unlink()

    def close(self) -> None:
        self._writes.error = OSError(errno.EBADF, "")
        self._close_descriptors()
        self._folder.close()

    def _close_descriptors(self) -> None:
        while self._opened:
            with suppress(OSError):  # on a full disk, closing fails too
                os.close(self._opened.pop().descriptor)

    def _back_up(self) -> None:
        """Moves the old file to the first free name that ends in a number."""
        if self._if_exists == "backup" and os.path.lexists(target := self.target):
            if not target.lstat().st_size:
                target.unlink()
                return
            names = (target.with_name(f"{target.name}.{number}") for number in count(1))
            while not move_unless_taken(target, next(names)):
                pass

    def _begin(self) -> None:
        original = None
        with suppress(FileNotFoundError):
            original = self.target.lstat()
        if self._path.endswith("/") or (original and stat.S_ISDIR(original.st_mode)):
            raise self._disk.failure("it is a folder; name a file")
        if not self.target.parent.is_dir():
            folder = os.path.dirname(self._saved["target"])
            raise self._disk.failure(f"the folder {folder} does not exist; create it")
        if original:
            if not stat.S_ISREG(original.st_mode):
                raise self._disk.failure("it is not a regular file")
            if self._if_exists == "fail":
                raise self._disk.failure(_EXISTS)
            is_as_asked = stat.S_IMODE(original.st_mode) == self._mode
            if not (os.access(self.target, os.W_OK) or is_as_asked):
                raise OSError(errno.EACCES, "")
        self._open_and_lock(create=True).rewind(0)
        self._is_copying = bool(original) and self._if_exists == "append"
        copied = version(original) if original and self._is_copying else None
        self._saved.update(original=copied, length=0)

    def _resume(self, length: int) -> None:
        path = self._saved["draft"]
        try:
            staged = self._open_and_lock(create=False)
        except FileNotFoundError:
            gone = f"its unfinished file {path} is gone; put it back, or start the job afresh"
            raise self._disk.failure(gone, StreamgridError) from None
        if not staged.rewind(length):
            raise self._disk.failure(f"{path} has been cut short; start the job afresh")
        self._written = self._written_back = length

    def _open_and_lock(self, *, create: bool) -> StagingFile:
        self._staged = StagingFile(self.staging_path, create=create)
        self._opened.append(self._staged)
        self._disk.lock(self._staged.descriptor, self.staging_path.name)
        self._syncing = StagingFile(self.staging_path)
        self._opened.append(self._syncing)
        return self._staged


def _hints(options: Mapping[str, Any]) -> PlanHints:
    _parsed(options["mode"])
    format = _write_options(options).format
    hints = PlanHints("bytes" if format == "bytes" else "records", writes_json=format == "jsonl")
    if (roll := options["roll"]) is None:
        return hints._replace(replayable=True)
    roll.check(format, options["if_exists"])
    fields = roll.template(options["path"], format).fields if options["path"] else ()
    timed = (roll.time_field,) if roll.time_field else ()
    return hints._replace(fields=(*fields, *timed), event_time=bool(timed))


def _write_options(options: Mapping[str, Any]) -> WriteOptions:
    if (format := options["format"]) != "parquet":
        if options["types"]:
            raise OptionError("types", f"format: {format} has no use for it; it is for parquet")
        return gather(WriteOptions, options)
    require_duckdb("format")
    if codec_of(options["path"] or ""):
        raise OptionError("path", "Parquet is compressed inside; end the name in .parquet")
    return gather(ParquetOptions, options)


def _parsed(mode: str | None) -> int | None:
    with blaming("mode"):
        return None if mode is None else parse_mode(mode)


@with_hints(_hints, Traits(writes_files=True))
@task(movable=False, role="sink")
async def write(
    ctx: RecordContext,
    path: OutputPath,
    format: FileFormat = "bytes",
    if_exists: IfExists = "fail",
    delimiter: str = ",",
    columns: list[str] | None = None,
    escape_formulas: bool = True,
    roll: Roll | None = None,
    mode: str | None = None,
    keep_empty: bool = True,
    types: dict[str, TypeName] | None = None,
) -> str | None:
    """Writes a file, or with roll many. Each appears under its name only when complete.

    Returns its path, or their folder. Unless it is given a `mode`, such as 640, a file is never
    more open than its sources, or than the file that it replaces. With `keep_empty: false`, a file
    of no bytes is not made, and `replace` then removes the old one.
    """
    bits = _parsed(mode)
    layout: dict[str, Any] = {"format": format, "delimiter": delimiter, "columns": columns}
    layout |= {"types": types} if format == "parquet" else {}
    rest = {"path": path, "escape_formulas": escape_formulas, "types": types}
    writing = _write_options(layout | rest)
    if ctx.state and ("shelf" in ctx.state) != bool(roll):
        was = "without" if roll else "with"
        raise TaskError(f"it was saved {was} roll; change that back, or start the job afresh")
    if roll:
        from streamgrid.tasks.file.rolling.writer import RollingWriter

        roll.check(format, if_exists)
        keep_fixed(ctx, path=path, **layout)
        return await RollingWriter(ctx, path, writing, roll, bits).run()
    keep_fixed(ctx, appending=if_exists == "append", **layout)
    async with AsyncExitStack() as stack:
        # Syncs have a thread of their own, so that writing goes on while a checkpoint is made.
        disk, syncer = (stack.enter_context(Disk(ctx, path, "write")) for _ in range(2))
        output = OutputFile(disk, path, if_exists, bits, ctx.state)
        await stack.enter_async_context(_located(ctx, disk, output, "first"))
        if await disk.call(output.was_published):
            await disk.call(output.finish_publishing)
            return path
        is_new = "length" not in ctx.state
        await _open(disk, output, copies=format != "parquet")

        async def make_durable(output: OutputFile = output) -> None:
            await disk.call_with_room(output.flush)
            await syncer.call(output.sync)

        ctx.on_checkpoint(make_durable)
        encoder = None
        if format != "bytes":
            encoder = FileEncoder(path, writing, ctx.state.setdefault("contents", {}))
            if is_new and ctx.state["original"]:
                output.gather(await disk.call(encoder.continue_file, output.target))
        async for data in _data(ctx, encoder):
            if output.gather(data):
                await disk.call_with_room(output.flush)
        await make_durable()
        await disk.call(output.seal)
        is_kept = keep_empty or ctx.state["length"] or ctx.state["original"]
        converts = format == "parquet" and is_kept and "converted" not in ctx.state
        if encoder and (converts or encoder.records.has_outgrown_header):
            # The first staging file stays until the job is over: a checkpoint may refer to it.
            saved: dict[str, Any] = {}
            first, output = output.staging_path, OutputFile(disk, path, if_exists, bits, saved)
            await stack.enter_async_context(_located(ctx, disk, output, "wide"))
            await _open(disk, output, copies=not converts)
            if converts:
                original = output.target if saved["original"] else None
                await _convert(disk, output, first, ctx.state["contents"]["encoder"], original)
                saved["converted"] = True
            else:
                pieces = encoder.rewritten(first, is_compressed=True)
                while (piece := await disk.call(next, pieces, None)) is not None:
                    output.gather(piece)
                    await disk.call_with_room(output.flush)
            await make_durable(output)
            await disk.call(output.seal)
            ctx.state.update(saved)
        await ctx.ready_to_commit()
        if not (keep_empty or ctx.state["length"]):
            await disk.call_with_room(output.withhold)
            return None
        if not await disk.call_with_room(output.set_permissions, ctx.access):
            ctx.warn(MODE_NOT_KEPT.format(f"{ctx.worker}:{path}"))
        await disk.call_with_room(output.publish)
        await disk.call(output.finish_publishing)
    return path


@asynccontextmanager
async def _located(
    ctx: RecordContext, disk: Disk, output: OutputFile, use: str
) -> AsyncIterator[None]:
    try:
        ctx.temporary_file(await disk.call(output.locate, f"{ctx.job}/{ctx.name}/{use}"))
        yield
    finally:
        if ctx.stop_reason is StopReason.CANCELLED:
            await asyncio.to_thread(output.remove_staging_file)
        await disk.call(output.close)


async def _open(disk: Disk, output: OutputFile, *, copies: bool) -> None:
    await disk.call_with_room(output.open)
    while copies and await disk.call(output.gather_some_of_original):
        await disk.call_with_room(output.flush)


async def _convert(
    disk: Disk, output: OutputFile, rows: Path, saved: dict[str, Any], original: Path | None
) -> None:
    from streamgrid.tasks.file.parquet.files import ParquetFile

    parquet = await disk.call(ParquetFile)
    try:
        await disk.call_with_room(output.fill, lambda to: parquet.write(to, rows, saved, original))
    finally:
        parquet.interrupt()  # if the task was cancelled
        await disk.call(parquet.close)


async def _data(ctx: RecordContext, encoder: FileEncoder | None) -> AsyncIterator[bytes]:
    if encoder is None:
        async for batch in ctx.input:
            yield expect_bytes(ctx, batch)
        return
    async for batch in record_batches(ctx):
        yield encoder.pack(await encoded(ctx, encoder.records, batch))
    yield encoder.pack(encoder.records.header(), last=True)

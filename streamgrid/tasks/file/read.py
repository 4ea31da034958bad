"""`file.read`. These keys of its state are a stored format. With `follow` it has a `Follower`'s.

ahead       the files still to read, each with its size, the present one last
listed      the version of each of those files when it was listed
done        the size on disk of the files that have been read
identity    the present file's identity when it was opened
offset      how much of the present file has been sent, in bytes or in rows of Parquet
decoder     the input that has yet to make a record
kinds       the type of each CSV column
census      the state of the inference of those types
uncounted   the files that the inference has still to scan, the present one last
counting    the offset and the decoder of the inference in that file
"""

import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from streamgrid.api import InputPath, TaskError, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import DataKind, PlanHints, Traits
from streamgrid.api.record_context import RecordContext
from streamgrid.errors import OptionError, cause_of
from streamgrid.files.confinement import Confinement, OutsideError
from streamgrid.files.permissions import Access, access_of
from streamgrid.records.formats.csv.column_types import TypeInference
from streamgrid.records.formats.decoder import Decoder
from streamgrid.records.formats.options import (
    MAX_RECORD,
    SAMPLE,
    DecimalMark,
    Multiline,
    ReadFileFormat,
    ReadOptions,
    Types,
)
from streamgrid.tasks import compression
from streamgrid.tasks.compression import Codec
from streamgrid.tasks.file import glob
from streamgrid.tasks.file.io_thread import Disk, version
from streamgrid.tasks.input_checks import gather, keep_fixed
from streamgrid.tasks.records.decode_encode import decoder_for, emit_decoded
from streamgrid.tasks.sql import require_duckdb
from streamgrid.units import Size

_SMALL_BLOCK = 256 * 2**10
BYTES_BLOCK, RECORDS_BLOCK = 2**20, 512 * 2**10
"""The large block sizes. Records must fit a frame with the line left from the block before."""
_BLOCKS_PER_TRIP = 4
_STRETCH = 8 * 2**20
_FAST = 100e6


class BlockReader:
    """Small blocks keep moves and resends cheap on a wide-area link; large ones save CPU.

    So blocks are large only while the file is being taken at more than _FAST bytes a second.
    Offsets count what comes out of the codec, so a compressed file is read again to reach one.
    """

    size: int
    access: Access
    modified: float
    _content: IO[bytes]

    def __init__(self, disk: Disk, path: str, codec: Codec | None, offset: int, large: int) -> None:
        self._disk, self._path, self._codec = disk, path, codec
        self._file: IO[bytes] | None = None
        self._offset = offset
        self._block, self._large = _SMALL_BLOCK, large
        self._stretch_began = time.monotonic(), offset

    def open(self) -> None:
        if stat.S_ISDIR(self._disk.confinement.status(self._path).st_mode):
            raise self._disk.failure(
                "it is a folder; name one file, such as a tar of it, or a glob"
            )
        file = self._file = open(self._disk.confinement.open_file(self._path), "rb", 0)  # noqa: SIM115
        status = os.fstat(file.fileno())
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)):
            raise self._disk.failure("it is not a regular file")
        self.size, self.access = status.st_size, access_of(file.fileno())
        self.modified = status.st_mtime
        if stat.S_ISBLK(status.st_mode):
            self.size = file.seek(0, os.SEEK_END)
            file.seek(0)
        if self._codec and not self.size:
            raise self._disk.failure(f"it is empty, which a {self._codec} file never is")
        self._content = compression.unpacked(self._codec, file)

    @property
    def descriptor(self) -> int:
        assert self._file
        return self._file.fileno()

    def identity(self) -> tuple[int, ...]:
        """The version and the ctime, since some programs put the mtime back after they write."""
        status = os.fstat(self.descriptor)
        return *version(status), status.st_ctime_ns

    def next_blocks(self) -> list[tuple[int, bytes]]:
        """Returns some blocks, each with the offset on disk at which it ends."""
        assert self._file
        self._keep_pace()
        blocks: list[tuple[int, bytes]] = []
        try:
            if self._content.tell() != self._offset:
                self._content.seek(self._offset)
            while len(blocks) < _BLOCKS_PER_TRIP and (block := self._content.read(self._block)):
                self._offset += len(block)
                blocks.append((self._file.tell() if self._codec else self._offset, block))
        except compression.DamageError as error:
            raise self._disk.failure(
                f"it is cut short, damaged, or not {self._codec} as its name says ({error})"
            ) from None
        return blocks

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _keep_pace(self) -> None:
        now, (since, start) = time.monotonic(), self._stretch_began
        if self._offset - start >= _STRETCH:
            fast = self._offset - start > _FAST * (now - since)
            self._block = self._large if fast else _SMALL_BLOCK
            self._stretch_began = now, self._offset


def _hints(options: Mapping[str, Any]) -> PlanHints:
    is_raw = gather(ReadOptions, options).format == "bytes"
    if options["rotated"] and glob.is_glob(options["path"]):
        raise OptionError("rotated", "it is for one log; give each its own task, without a glob")
    follow = options["follow"]
    if follow and options["format"] == "json":
        raise OptionError("follow", "an array does not grow at its end; set format: jsonl")
    if options["format"] == "parquet":
        require_duckdb("format")
        if follow:
            raise OptionError("follow", "a Parquet file can be read only once it is complete")
    is_fixed = is_raw and not (follow or glob.is_glob(options["path"]))
    gives: DataKind = "bytes" if is_raw else "records"
    return PlanHints(gives=gives, replayable=not follow, deterministic=is_fixed)


@with_hints(_hints, Traits(reads_files=True))
@task(movable=False, role="source")
async def read(
    ctx: RecordContext,
    path: InputPath,
    format: ReadFileFormat = "bytes",
    encoding: str = "utf-8",
    max_record: Size = MAX_RECORD,
    delimiter: str | None = None,
    decimal: DecimalMark | None = None,
    header_line: int | None = None,
    columns: list[str] | None = None,
    types: Types | None = None,
    sample: int = SAMPLE,
    follow: bool = False,
    rotated: str | None = None,
    multiline: Multiline | None = None,
) -> None:
    """Sends a file, a block device or the files of a glob; with follow, a log as it grows."""
    reading = ReadOptions(
        format,
        encoding,
        max_record,
        delimiter,
        decimal,
        header_line,
        columns,
        types,
        sample,
        multiline,
    )
    keep_fixed(ctx, path=path, format=format, multiline=bool(multiline))
    state = ctx.state
    if follow and "ahead" in state:
        raise TaskError("it was saved without follow; change that back, or start the job afresh")
    if follow or "files" in state:
        from streamgrid.tasks.file.follow.follower import Follower

        rotated = rotated and os.path.join(os.path.dirname(path), rotated)
        await Follower(ctx, path, rotated, reading, to_end=not follow).run()
        return
    if "ahead" not in state:
        with Disk(ctx, path, "read") as disk:
            found = _accept(ctx, disk, await disk.call(glob.files, path, ctx.confinement))
            own = [each for each in found if glob.reader_of(each, ctx.parallelism) == ctx.index]
            listed = await disk.call(_versions, own, ctx.confinement)
            ahead = [(each, listed[each][1] if each in listed else 0) for each in reversed(own)]
            state.update(ahead=ahead, listed=listed, done=0)
            if own and format == "csv" and types != "text":
                state["uncounted"] = found[::-1]
    if "uncounted" in state:
        await _infer_types(ctx, reading)
    later = sum(size for _, size in state["ahead"])
    while state["ahead"]:
        name, size = state["ahead"][-1]
        later -= size
        # A later file may go back in time, so the next one holds all windows open.
        ctx.expect_partitions([each[0] for each in state["ahead"][-2:]])
        ctx.switch_partition(name)
        with Disk(ctx, name, "read") as disk:
            size = await _send(ctx, disk, name, reading, later)
        state["done"] += size
        state["ahead"].pop()
        for key in ("identity", "offset", "decoder"):
            state.pop(key, None)
        if state["ahead"]:
            if reading.format == "bytes":
                ctx.end_file()
            await ctx.safe_point()


def _accept(ctx: RecordContext, disk: Disk, found: glob.Listing) -> list[str]:
    """Fails if a folder that may hide matches cannot be listed, unless it is a lost+found."""
    notes = [
        f"{ctx.worker}:{name} is a hard link to {first}, so it is read only under that name"
        for name, first in found.hard_links.items()
    ]
    for place, error in found.unlisted.items():
        is_harmless = error.errno in glob.LEADS_NOWHERE or "lost+found" in Path(place).parts
        if isinstance(error, OutsideError):
            raise disk.failure(f"{error}; narrow the glob")
        if not is_harmless:
            raise disk.failure(
                f"it cannot look in {place} ({cause_of(error)}), which may hold files that match; "
                "let the worker's user read that, or narrow the glob"
            )
        if place not in found.paths:  # opening it will say what is missing
            notes.append(f"it left out {ctx.worker}:{place}: {cause_of(error)}")
    if not found.paths:
        raise disk.failure("; ".join(["no file matches it", *notes[:1]]))
    for note in notes if ctx.index == 0 else ():
        ctx.warn(note)
    return found.paths


async def _send(ctx: RecordContext, disk: Disk, path: str, reading: ReadOptions, later: int) -> int:
    """Returns the file's size."""
    state, decoder, codec = ctx.state, None, None
    if reading.format not in ("bytes", "parquet"):
        decoder = decoder_for(ctx, reading, path, state.setdefault("decoder", {}))
        codec = compression.codec_of(path)
    large = RECORDS_BLOCK if decoder else BYTES_BLOCK
    reader = BlockReader(disk, path, codec, state.setdefault("offset", 0), large)
    try:
        await disk.call(reader.open)
        ctx.restrict(reader.access)
        identity = await disk.call(reader.identity)
        if _is_another(state.get("listed", {}).pop(path, identity), identity):
            raise disk.failure(
                "another file has taken its name since the files were listed, so some might be "
                "read twice or not at all; read them once they are at rest, or set follow"
            )
        if state.setdefault("identity", identity) != identity:
            raise disk.failure(
                "it has changed since the checkpoint, so the rest would not fit what was sent; "
                "start the job afresh"
            )
        done, total = state["done"], state["done"] + reader.size + later
        ctx.progress(done + min(state["offset"], reader.size), total)
        if is_parquet := reading.format == "parquet":
            require_duckdb("format")
            from streamgrid.tasks.file.parquet.reading import send_rows

            def on_progress(share: float) -> None:
                ctx.progress(done + int(share * reader.size), total)

            await send_rows(ctx, disk, path, reader.descriptor, on_progress)
        while not is_parquet and (blocks := await disk.call(reader.next_blocks)):
            for end, block in blocks:
                if decoder:
                    await emit_decoded(ctx, decoder, block, modified=reader.modified)
                else:
                    await ctx.emit(block)
                state["offset"] += len(block)
                ctx.progress(done + end, total)
                await ctx.safe_point()
        if await disk.call(reader.identity) != identity:
            raise disk.failure("it changed while it was being read; copy it once it is at rest")
        if decoder:
            await emit_decoded(ctx, decoder, b"", last=True, modified=reader.modified)
    finally:
        await disk.call(reader.close)
    return reader.size


def _is_another(listed: tuple[int, ...], opened: tuple[int, ...]) -> bool:
    """Whether a file was replaced. Growth alone, or a new inode alone, does not show that."""
    return listed[0] != opened[0] and listed[1:3] != opened[1:3]


def _versions(paths: list[str], confinement: Confinement) -> dict[str, tuple[int, ...]]:
    versions: dict[str, tuple[int, ...]] = {}
    for path in paths:
        with suppress(OSError):  # opening it will say why
            versions[path] = version(confinement.status(path))
    return versions


async def _infer_types(ctx: RecordContext, reading: ReadOptions) -> None:
    """Scans the CSV files to settle the types of their columns, before any row is sent.

    Every instance scans every file, so the types depend on neither row order nor who reads a row.
    """
    state = ctx.state
    inference = TypeInference(state.setdefault("census", {}))
    while state["uncounted"]:
        with Disk(ctx, path := state["uncounted"][-1], "read") as disk:
            await _count(ctx, disk, path, reading, inference)
        del state["uncounted"][-1], state["counting"]
        await ctx.safe_point()
    state["kinds"] = inference.kinds()
    del state["uncounted"]


async def _count(
    ctx: RecordContext, disk: Disk, path: str, reading: ReadOptions, inference: TypeInference
) -> None:
    saved = ctx.state.setdefault("counting", {"offset": 0, "decoder": {}})
    decoder = Decoder(reading, path, saved["decoder"], {})
    reader = BlockReader(disk, path, compression.codec_of(path), saved["offset"], RECORDS_BLOCK)
    try:
        await disk.call(reader.open)
        while blocks := await disk.call(reader.next_blocks):
            for _, block in blocks:
                if not decoder.count(block, inference):
                    return
                saved["offset"] += len(block)
                await ctx.safe_point()
        decoder.count(b"", inference, last=True)
    finally:
        await disk.call(reader.close)

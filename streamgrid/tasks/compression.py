"""The compression codecs, and the `compress` and `decompress` tasks.

In every codec a file is a run of frames, which are decompressed one by one. A codec's own state
cannot be saved. So `compress` writes small independent frames, and `decompress` saves the input of
the frame that it is in.
"""

import asyncio
import io
import sys
import zlib
from contextlib import ExitStack
from typing import IO, Annotated, Any, Literal, cast

from annotated_types import Ge, Le

from streamgrid.api import Context, TaskError, task
from streamgrid.api.decorator import with_hints
from streamgrid.api.plan_hints import PlanHints
from streamgrid.api.record_context import FileBoundary, RecordContext
from streamgrid.records.batch import Records
from streamgrid.tasks.input_checks import expect_bytes, keep_fixed

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

Codec = Literal["zstd", "gzip", "xz", "bzip2"]

LEVELS = {"zstd": (3, 19), "gzip": (6, 9), "xz": (6, 9), "bzip2": (9, 9)}
"""The default level and the highest level of each codec."""
SUFFIXES: dict[str, Codec] = {"gz": "gzip", "zst": "zstd", "xz": "xz", "bz2": "bzip2"}
_GZIP = 16 + zlib.MAX_WBITS
_SLICE = 64 * 2**10
_PIECE = 256 * 2**10
MAX_SAVED_FRAME = 8 * 2**20


@with_hints(lambda _: PlanHints("bytes", "bytes"))
@task(role="transform")
async def compress(
    ctx: Context, codec: Codec = "zstd", level: Annotated[int, Ge(1), Le(19)] | None = None
) -> None:
    """Compresses bytes into a stream that `decompress` or the codec's own tool can read."""
    _, highest = LEVELS[codec]
    if level is not None and not 1 <= level <= highest:
        raise TaskError(f"{codec} has levels 1 to {highest}, not {level}")
    keep_fixed(ctx, codec=codec)

    def pack(data: bytes) -> bytes:
        # Cut at fixed offsets, so that the output is the same whichever blocks file.read chose.
        pieces = (data[at : at + _PIECE] for at in range(0, len(data) or 1, _PIECE))
        return b"".join(make_frame(codec, piece, level) for piece in pieces)

    async for batch in ctx.input:
        ctx.state["begun"] = True
        await ctx.emit(await asyncio.to_thread(pack, expect_bytes(ctx, batch)))
    if not ctx.state.get("begun"):
        await ctx.emit(pack(b""))  # an empty file is not a valid compressed one


@with_hints(
    lambda _: PlanHints(
        "bytes", "bytes", unsaveable_while="it is inside a very long frame", deterministic=True
    )
)
@task(role="transform")
async def decompress(ctx: RecordContext, codec: Codec = "zstd") -> None:
    """Decompresses each input, and fails if one is damaged or cut short."""
    keep_fixed(ctx, codec=codec)
    inputs = ctx.state.setdefault("inputs", {})
    unpackers = {origin: _Unpacker(codec, origin, saved) for origin, saved in inputs.items()}
    with ExitStack() as hold:

        async def emit_all(unpacker: _Unpacker) -> None:
            while (piece := unpacker.next_piece()) is not None:
                hold.close()
                if not all(each.saveable for each in unpackers.values()):
                    hold.enter_context(ctx.unsaveable())
                await ctx.emit(piece)
                await ctx.safe_point()

        for unpacker in unpackers.values():
            await emit_all(unpacker)
        async for event in ctx.events:
            if isinstance(event, FileBoundary):
                # A boundary within a frame only separates the pieces of one split archive.
                if not inputs.get(ctx.input.instance, {}).get("input"):
                    ctx.end_file()
            elif isinstance(event, bytes | Records):
                if (sender := ctx.input.instance) not in unpackers:
                    inputs[sender] = {"input": bytearray(), "emitted": 0, "is_first": True}
                    unpackers[sender] = _Unpacker(codec, sender, inputs[sender])
                inputs[sender]["input"] += expect_bytes(ctx, event)
                await emit_all(unpackers[sender])
    if not unpackers:
        raise TaskError(f"its input is empty, which is not a {codec} stream")
    for origin, saved in inputs.items():
        if saved["input"]:
            raise TaskError(f'the {codec} stream from "{origin}" is cut short')


class _Unpacker:
    """Decompresses one input in bounded pieces.

    `saved` holds the input from the start of the present frame, and how much of that frame's
    output has been emitted. To resume, the frame is read again and that much is skipped. A frame
    longer than MAX_SAVED_FRAME is not kept, so nothing can be saved until it ends.
    Padding may follow any frame, but not come before the first.
    """

    def __init__(self, codec: Codec, origin: str, saved: dict[str, Any]) -> None:
        self._codec = codec
        self._origin = origin
        self._saved = saved
        self._begin_frame()

    def _begin_frame(self) -> None:
        self.saveable = True
        self._decoder = FrameDecoder(self._codec)
        self._fed = self._produced = 0

    def next_piece(self) -> bytes | None:
        """Returns more output, which may be empty, or None once more input is needed."""
        unread = self._saved["input"]
        data = b""
        if self._decoder.needs_input:
            if not (self._fed or "is_first" in self._saved) and unread.startswith(b"\0"):
                unread[:] = without_padding(self._codec, unread)
            if self._fed == len(unread):
                return None
            data = bytes(unread[self._fed : self._fed + _SLICE])
            self._fed += len(data)
        try:
            piece = self._decoder.decompress(data, _PIECE)
        except DamageError as error:
            raise TaskError(
                f'what "{self._origin}" sends is damaged, or is not {self._codec} ({error}); '
                "check the codec option"
            ) from None
        skip = self._saved["emitted"] - self._produced
        self._produced += len(piece)
        self._saved["emitted"] = max(self._saved["emitted"], self._produced)
        if (beyond := self._decoder.beyond) is not None:
            del unread[: self._fed - len(beyond)]
            self._saved.pop("is_first", None)
            self._saved["emitted"] = 0
            self._begin_frame()
        elif self._fed > MAX_SAVED_FRAME or not self.saveable:
            # Keeps the last slice, in which the next frame may begin.
            del unread[: max(0, self._fed - _SLICE)]
            self._fed, self.saveable = min(self._fed, _SLICE), False
        return piece[skip:]


class DamageError(Exception):
    """Compressed data is damaged or cut short."""


def codec_of(path: str) -> Codec | None:
    return SUFFIXES.get(path.rpartition(".")[2].lower())


def make_frame(codec: Codec, data: bytes, level: int | None = None) -> bytes:
    """Frames can be joined, and are then still one valid file."""
    level = level or LEVELS[codec][0]
    match codec:
        case "gzip":
            return zlib.compress(data, level, _GZIP)
        case "zstd":
            option = zstd.CompressionParameter
            return zstd.compress(
                data, options={option.compression_level: level, option.checksum_flag: 1}
            )
        case "xz":
            import lzma  # some Pythons are built without it, or bz2

            return lzma.compress(data, preset=level)
        case "bzip2":
            import bz2

            return bz2.compress(data, level)


def without_padding(codec: Codec, data: bytes) -> bytes:
    """Strips the zeros that tapes and `dd` add after a frame. Only zstd does not allow them."""
    return data if codec == "zstd" else data.lstrip(b"\0")


class FrameDecoder:
    """Decompresses one frame, in bounded pieces."""

    _decoder: Any
    _error: type[Exception]

    def __init__(self, codec: Codec) -> None:
        self.needs_input = True
        self._codec = codec
        match codec:
            case "gzip":
                self._decoder, self._error = zlib.decompressobj(_GZIP), zlib.error
            case "zstd":
                window = zstd.DecompressionParameter.window_log_max
                self._decoder = zstd.ZstdDecompressor(options={window: window.bounds()[1]})
                self._error = zstd.ZstdError
            case "xz":
                import lzma

                self._decoder, self._error = lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError
            case "bzip2":
                import bz2

                self._decoder, self._error = bz2.BZ2Decompressor(), OSError

    @property
    def beyond(self) -> bytes | None:
        """Once the frame has ended, the input that came after it."""
        return bytes(self._decoder.unused_data) if self._decoder.eof else None

    def decompress(self, data: bytes, limit: int) -> bytes:
        """Raises DamageError."""
        try:
            if self._codec == "gzip":
                piece = self._decoder.decompress(self._decoder.unconsumed_tail + data, limit)
                self.needs_input = len(piece) < limit
            else:
                piece = self._decoder.decompress(data, limit)
                self.needs_input = self._decoder.needs_input
        except self._error as error:
            raise DamageError(error) from None
        return cast(bytes, piece)


def unpacked(codec: Codec | None, file: IO[bytes]) -> IO[bytes]:
    """The content of `file`. Reading may raise DamageError. Closing may leave `file` open."""
    return io.BufferedReader(_Content(codec, file)) if codec else file


class _Content(io.RawIOBase):
    """Python's own readers of xz and bzip2 take a damaged later frame for the end of the file."""

    def __init__(self, codec: Codec, file: IO[bytes]) -> None:
        self._codec, self._file = codec, file
        self._frame, self._position = FrameDecoder(codec), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        assert whence == io.SEEK_SET
        if position < self._position:
            self._file.seek(0)
            self._frame, self._position = FrameDecoder(self._codec), 0
        while self._position < position and self._next(min(position - self._position, 2**20)):
            pass
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._next(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def _next(self, limit: int) -> bytes:
        piece = b""
        while not piece:
            if (data := self._frame.beyond) is not None:
                while not (data := without_padding(self._codec, data)):
                    if not (data := self._file.read(_SLICE)):
                        return b""
                self._frame = FrameDecoder(self._codec)
            elif not self._frame.needs_input:
                data = b""
            elif not (data := self._file.read(_SLICE)):
                raise DamageError("it ends in the middle of a frame")
            piece = self._frame.decompress(data, limit)
        self._position += len(piece)
        return piece

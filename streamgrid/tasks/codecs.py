"""zstd and gzip, whichever Python provides them."""

import gzip
import sys
import zlib
from typing import IO, Literal, cast

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["DAMAGE", "GZIP", "LEVELS", "Codec", "codec_of", "make_frame", "unpacked", "zstd"]

Codec = Literal["zstd", "gzip"]

GZIP = 16 + zlib.MAX_WBITS
LEVELS = {"zstd": (3, 19), "gzip": (6, 9)}
"""The default, and the highest."""
DAMAGE = (zlib.error, zstd.ZstdError, gzip.BadGzipFile, EOFError)
_SUFFIXES: dict[str, Codec] = {"gz": "gzip", "zst": "zstd"}


def codec_of(path: str) -> Codec | None:
    return _SUFFIXES.get(path.rpartition(".")[2].lower())


def make_frame(codec: Codec, data: bytes, level: int | None = None) -> bytes:
    """Frames can be joined, and are then still one valid file."""
    level = level or LEVELS[codec][0]
    if codec == "gzip":
        return zlib.compress(data, level, GZIP)
    parameter = zstd.CompressionParameter
    return zstd.compress(
        data, options={parameter.compression_level: level, parameter.checksum_flag: 1}
    )


def unpacked(codec: Codec | None, file: IO[bytes]) -> IO[bytes]:
    """Reading it raises one of DAMAGE. Closing it may leave `file` open."""
    if codec is None:
        return file
    return cast(IO[bytes], gzip.GzipFile(fileobj=file) if codec == "gzip" else zstd.ZstdFile(file))

"""Finds the blocks of the receiver's file in the sender's, wherever they have moved to.

rsync tries a rolling checksum at every byte, which is too slow in Python. Here each block names an
*anchor*: its first place that has a rare property of the bytes around it. The sender finds all such
places at the speed of C, and each that it recognises says where a block would begin.

A false match spoils the file's SHA-256, and the file is then sent whole.
"""

import math
import secrets
import struct
from collections.abc import Callable, Generator, Iterator
from zlib import crc32

from xxhash import xxh3_64_intdigest as block_hash

from streamgrid.tasks.folder.messages import Signature

Read = Callable[[int, int], bytes]
"""Takes a length and an offset, as `os.pread` does."""

WORTH_SIGNING = 32 * 2**10
_LEAST_BLOCK, _LARGEST_BLOCK = 2 * 2**10, 8 * 2**20
_USUAL_COUNT, _MOST_BLOCKS = 2**16, 2**19
_SUM = struct.Struct("<QIH")
"""A block's hash, and its anchor's key and offset. The offset is 0 if the block has no anchor."""
_MULTIPLIER, _WIDTH = 0x9E3779B97F4A7C1, 8
_MARK, _KEY = 0x5A, 48
_NEAR, _FAR = 2**10, 2**16 - _KEY
_MOST_TRIES = 64


def sign(read: Read, size: int) -> Generator[None, None, Signature]:
    """Yields after each block, so that its caller can do other things."""
    block = min(max(_LEAST_BLOCK, 2 * math.isqrt(size), size // _USUAL_COUNT), _LARGEST_BLOCK)
    seed, sums, at = secrets.randbits(64), bytearray(), 0
    while at < min(size, block * _MOST_BLOCKS) and (data := read(block, at)):
        offset = next(_anchors(data[:_NEAR]), 0) or next(_anchors(data[:_FAR]), 0)
        sums += _SUM.pack(block_hash(data, seed), crc32(data[offset : offset + _KEY]), offset)
        at += len(data)
        yield
    return Signature(at, block, seed, bytes(sums))


def is_valid(signature: Signature) -> bool:
    return _LEAST_BLOCK <= signature.block <= _LARGEST_BLOCK and not len(signature.sums) % _SUM.size


def common_prefix(read: Read, theirs: Signature) -> Iterator[bytes]:
    """Yields our first blocks, for as long as they are theirs too."""
    starts = range(0, theirs.size, theirs.block)
    for at, (their_hash, _, _) in zip(starts, _SUM.iter_unpack(theirs.sums), strict=False):
        data = read(min(theirs.block, theirs.size - at), at)
        if not data or block_hash(data, theirs.seed) != their_hash:
            return
        yield data


def matches(read: Read, at: int, theirs: Signature) -> Iterator[tuple[bytes, int | None]]:
    """Yields our bytes from `at` on, in pieces, each with its offset in their file if any."""
    blocks, size = _Blocks(theirs), theirs.block
    misses = next_search = 0
    while data := read(size, at):
        if (offset := blocks.offset_of(data)) is not None:
            misses = next_search = 0
        else:
            if misses >= next_search:
                data = data[: blocks.first_in(read(2 * size, at))]
                next_search = misses + misses // 16  # so new data costs little time, and few bytes
            misses += 1
        yield data, offset
        at += len(data)


class _Blocks:
    def __init__(self, signature: Signature) -> None:
        self._size, self._seed = signature.block, signature.seed
        self._offsets: dict[int, int] = {}
        self._anchors: dict[int, int] = {}
        for index, (digest, key, offset) in enumerate(_SUM.iter_unpack(signature.sums)):
            self._offsets.setdefault(digest, index * self._size)
            if offset:
                self._anchors.setdefault(key, offset)
        self._reach = self._size + max(self._anchors.values(), default=0) + _KEY

    def offset_of(self, data: bytes | memoryview) -> int | None:
        return self._offsets.get(block_hash(data, self._seed))

    def first_in(self, window: bytes) -> int | None:
        """Where one of the blocks begins, if any does within a block of the window's start."""
        view, tries = memoryview(window), 0
        for at in _anchors(window[: self._reach]):
            offset = self._anchors.get(crc32(view[at : at + _KEY]), at)
            if 0 < (start := at - offset) < self._size:
                if self.offset_of(view[start : start + self._size]) is not None:
                    return start
                if (tries := tries + 1) == _MOST_TRIES:
                    break
        return None


def _anchors(data: bytes) -> Iterator[int]:
    """A long multiplication is a rolling hash: each byte of the product mixes eight of `data`."""
    mixed = (int.from_bytes(data, "little") * _MULTIPLIER).to_bytes(len(data) + _WIDTH, "little")
    at, end = 2 * _WIDTH, max(len(data) - _KEY, 0)
    while (at := mixed.find(_MARK, at + 1, end)) > 0:
        yield at

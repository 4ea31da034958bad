"""Cuts a stream into the parts of an upload, without I/O. It keeps `saved`, the task's state."""

import base64
import hashlib
import io
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any
from urllib.parse import urlsplit

from streamgrid.units import Parsed, parse_size

MAX_PARTS = 10_000
MAX_IN_FLIGHT = 4
_SMALLEST, _LARGEST = 5 * 2**20, 5 * 2**30
_FIRST_SIZE, _LAST_SIZE, _GROW_AFTER, _DOUBLE_EVERY = 8 * 2**20, 512 * 2**20, 4000, 250
_EQUAL_SIZE = 32 * 2**20
_R2 = ".r2.cloudflarestorage.com"
_ROOM = 256 * 2**20
_SMALL_BLOCK = 32 * 2**10


def _part_size(value: object) -> int:
    if not _SMALLEST <= (size := parse_size(value)) <= _LARGEST:
        raise ValueError(f"{value!r} is not from 5MiB to 5GiB, which is what S3 allows")
    return size


PartSize = Annotated[int, Parsed("size", _part_size)]


def default_size(number: int) -> int:
    """A stream's length is not known ahead, so parts grow: a short one needs little memory.

    They grow late, in case the server demands equal parts and is not known to.
    """
    doublings = max(0, (number - 1 - _GROW_AFTER) // _DOUBLE_EVERY + 1)
    return min(_FIRST_SIZE << doublings, _LAST_SIZE)


def demands_equal_parts(endpoint: str) -> bool:
    """Goes by the address, since a server says so only at the end, when it is too late."""
    return (urlsplit(endpoint).hostname or "").endswith(_R2)


class PartCutter:
    def __init__(
        self, saved: dict[str, Any], fixed_size: int | None, *, equal: bool = False
    ) -> None:
        if "tail" not in saved:
            saved.update(length=0, parts=0, tail=[], unsent={})
        self._saved = saved
        self._tail_size = sum(map(len, saved["tail"]))
        if equal:
            so_far = (saved["length"] - self._tail_size) // max(saved["parts"], 1)
            fixed_size = so_far or fixed_size or _EQUAL_SIZE
        self._fixed_size = fixed_size
        self.equal = equal

    @property
    def size(self) -> int:
        """The size of the part that is being filled."""
        return self._fixed_size or default_size(self._saved["parts"] + 1)

    @property
    def has_room(self) -> bool:
        return len(self._saved["unsent"]) < min(max(_ROOM // self.size, 2), MAX_IN_FLIGHT)

    @property
    def unsent_size(self) -> int:
        return sum(sum(map(len, blocks)) for blocks in self._saved["unsent"].values())

    @property
    def overflows(self) -> bool:
        return bool(self._saved["parts"] + bool(self._tail_size) > MAX_PARTS)

    def add(self, data: bytes) -> None:
        tail = self._saved["tail"]
        if tail and len(tail[-1]) + len(data) <= _SMALL_BLOCK:
            tail[-1] += data
        else:
            tail.append(data)
        self._tail_size += len(data)
        self._saved["length"] += len(data)

    def cut(self, *, last: bool = False) -> int | None:
        """Moves a part from the tail to the unsent, if there is one, and returns its number.

        An empty object is one empty part.
        """
        saved, size = self._saved, min(self.size, self._tail_size)
        if size < self.size and not (last and (size or not saved["parts"])):
            return None
        blocks, rest, excess = saved["tail"], list[bytes](), self._tail_size - size
        while excess:
            block = blocks.pop()
            if len(block) > excess:
                blocks.append(block[:-excess])
            rest.insert(0, block[-excess:])
            excess -= len(rest[0])
        number: int = saved["parts"] + 1
        saved["unsent"][number] = blocks
        saved.update(tail=rest, parts=number)
        self._tail_size -= size
        return number


class PartBody(io.RawIOBase):
    """A part as the file that botocore sends, without a copy of its blocks.

    Closing it ends a request under way, whose thread cannot be cancelled.
    """

    def __init__(self, blocks: Sequence[bytes]) -> None:
        self._blocks = blocks
        self._starts = list(accumulate(map(len, blocks), initial=0))
        self._position = 0

    def md5(self) -> str:
        digest = hashlib.md5(usedforsecurity=False)
        for block in self._blocks:
            digest.update(block)
        return base64.b64encode(digest.digest()).decode()

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._starts[-1])[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self.closed:
            raise ConnectionAbortedError
        if size < 0:
            return self.readall()
        index = bisect_right(self._starts, self._position) - 1
        if index == len(self._blocks):
            return b""
        start = self._position - self._starts[index]
        data = self._blocks[index][start : start + size]
        self._position += len(data)
        return data

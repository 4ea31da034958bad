"""Reads followed files, and holds them open so that a removed file can be read to its end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from streamgrid.files.confinement import Confinement
from streamgrid.files.permissions import Access
from streamgrid.tasks import compression
from streamgrid.tasks.file.follow.file_bytes import MARK, Mark, MovedError, OpenFile, mark_of
from streamgrid.tasks.file.follow.positions import (
    Position,
    end_of,
    has_more,
    is_closed,
    is_compressed,
    marks_of,
)

MAX_HELD = 128
_BLOCK = 256 * 2**10


class Block(NamedTuple):
    data: bytes
    access: Access
    tail: Mark
    is_last: bool
    """The block reaches the present end of the file."""
    damage: str | None = None


class Handles:
    def __init__(self, confinement: Confinement) -> None:
        self.confinement = confinement
        self._held: dict[tuple[int, ...], OpenFile] = {}

    def get(self, position: Position) -> OpenFile | None:
        return self._held.get(_key(position))

    def keep(self, positions: Iterable[Position]) -> None:
        """Holds open up to MAX_HELD files, choosing those that have the most to lose."""
        ranked = sorted((each for each in positions if not is_closed(each)), key=_urgency)
        wanted = {_key(position): position for position in ranked[:MAX_HELD]}
        packed = {_key(position) for position in ranked if is_compressed(position)}
        for key in self._held.keys() - wanted.keys() - packed:
            self._held.pop(key).close()
        for key, position in wanted.items():
            if key not in self._held and len(self._held) < MAX_HELD:
                with suppress(MovedError, PermissionError):
                    self._held[key] = _open(position, self.confinement)

    def next_block(self, position: Position) -> Block:
        """Raises MovedError if the file is no longer the one that the position describes."""
        start = position["offset"]
        with self._using(position) as file:
            if file.codec:
                return self._unpack(position, file)
            size = end_of(position)
            data = file.read(start, min(_BLOCK, size - start))
            end = start + len(data)
            tail = mark_of(end - MARK, data[-MARK:]) if len(data) >= MARK else file.mark_before(end)
            # The marks are checked last, since the file may be truncated and regrow at any moment.
            if not (data and file.has(*marks_of(position))):
                raise MovedError
            return Block(data, file.access(), tail, end >= size)

    def reread(self, position: Position, start: int, end: int) -> bytes:
        """Reads part of an uncompressed file again. Raises MovedError as `next_block` does."""
        with self._using(position) as file:
            data = file.read(start, end - start)
            if len(data) < end - start or not file.has(*marks_of(position)):
                raise MovedError
            return data

    def _unpack(self, position: Position, file: OpenFile) -> Block:
        data, start, access = bytearray(), position["offset"], file.access()
        try:
            while len(data) < _BLOCK:
                if not (more := file.read_some(start + len(data), _BLOCK - len(data))):
                    return Block(bytes(data), access, position["tail"], True)
                data += more
        except compression.DamageError as error:
            self._held.pop(_key(position)).close()
            return Block(bytes(data), access, position["tail"], True, str(error))
        return Block(bytes(data), access, position["tail"], False)

    @contextmanager
    def _using(self, position: Position) -> Iterator[OpenFile]:
        if file := self.get(position):
            yield file
        elif (file := _open(position, self.confinement)).codec:
            # Reopening would decompress it from the start.
            self._held[_key(position)] = file
            yield file
        else:
            with file:
                yield file


def _key(position: Position) -> tuple[int, ...]:
    return position["number"], *position["identity"]


def _urgency(position: Position) -> tuple[bool, bool, int]:
    return not position.get("gone"), not has_more(position), -position["stamp"][1]


def _open(position: Position, confinement: Confinement) -> OpenFile:
    file = OpenFile(position["name"], position["identity"][0], confinement)
    if file.identity != position["identity"]:
        file.close()
        raise MovedError
    return file

"""What the follower saves about each file, and what it finds on disk."""

import os
from typing import Any, NamedTuple, NotRequired, TypedDict

from streamgrid.files.confinement import Confinement
from streamgrid.tasks import compression
from streamgrid.tasks.file.follow.file_bytes import Mark, OpenFile


class Symlink(NamedTuple):
    """A path that is a link, or that goes through one. This is a stored format."""

    name: str
    """The name of a folder ends in a slash."""
    target: str
    made: int

    @property
    def is_folder(self) -> bool:
        return self.name.endswith("/")

    @property
    def route(self) -> tuple[str, str]:
        return self.name, self.target


class Position(TypedDict):
    """How far one file has been read, and how to recognise it. This is a stored format.

    Offsets and marks refer to the content after it is decompressed.
    """

    number: int
    name: str
    """The path at which the file was last seen."""
    log: str
    identity: list[int]
    """The inode, and a generation that tells apart the files that have had that inode."""
    stamp: list[int]
    """The size and mtime when the marks were last checked. Nothing past that size is read."""
    end: NotRequired[int]
    """The offset of the zeros at the end of the file, if it has any. They are not read."""
    head: Mark
    tail: Mark
    """The mark of the bytes just before `offset`."""
    offset: int
    sum: NotRequired[list[int]]
    """An offset, and the CRC-32 from there to `offset`. Only release 0.1 saved none."""
    cuts: NotRequired[bytes]
    """The offsets of some line ends, each with the CRC-32 up to there, as `rewrites` packs them."""
    decoder: dict[str, Any]
    """The decoder's state. Until a `Decoder` can begin, the first bytes wait in "opening"."""
    live: bool
    skipped: NotRequired[bool]
    """The file is not to be read, for example because it was rotated before the job began."""
    spare: NotRequired[bool]
    """The file is skipped because it is the copy of a file that was not truncated."""
    link: NotRequired[list[Any]]
    """The `Symlink` by which the file was found."""
    raw: NotRequired[bool]
    """The file is not text, so its bytes are sent just as they come."""
    copied: NotRequired[list[Mark]]
    """Marks from before a copy of the file was begun, which that copy is sure to have."""
    heir: NotRequired[list[int]]
    """The inode and stamp of the file's copy, while the file is removed but still held open."""
    is_copy: NotRequired[bool]
    """The file is a copy, so no program is still writing to it."""
    gone: NotRequired[bool]
    """No name of the file can be found."""
    mid_line: NotRequired[bool]
    in_hole: NotRequired[bool]
    """Only zeros have been read so far."""
    closed: NotRequired[list[int]]
    """The file's stamp when the last of it was sent."""


class Entry(NamedTuple):
    """A file as it was found in a folder."""

    name: str
    log: str
    """The path of the log, which a file shares with the files that it is rotated to."""
    status: os.stat_result
    confinement: Confinement
    named: bool = False
    """The task's path matches the file's name."""
    live: bool = False
    """The file has not been rotated."""
    stray: bool = False
    """The name is not one of the log's, but the inode is that of a known file."""
    link: Symlink | None = None
    since: float = 0
    """A file that is new to the follower is read only if its mtime is at least this."""

    @property
    def key(self) -> tuple[int, int]:
        return self.status.st_dev, self.status.st_ino

    @property
    def stamp(self) -> list[int]:
        return [self.status.st_size, self.status.st_mtime_ns]

    @property
    def unpacked_name(self) -> str | None:
        return self.name.rpartition(".")[0] if compression.codec_of(self.name) else None

    def open(self) -> OpenFile:
        return OpenFile(self.name, self.status.st_ino, self.confinement)


def end_of(position: Position) -> int:
    return position.get("end", position["stamp"][0])


def is_closed(position: Position) -> bool:
    return position.get("skipped") or position.get("closed") == position["stamp"]


def is_compressed(position: Position) -> bool:
    return compression.codec_of(position["name"]) is not None


def has_more(position: Position) -> bool:
    may_have_more = is_compressed(position) or position["offset"] < end_of(position)
    return may_have_more and not is_closed(position)


def marks_of(position: Position) -> list[Mark]:
    return [position["head"], position["tail"]]

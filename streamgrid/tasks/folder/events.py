"""What `folder.read` tells the command that follows it. Paths are relative to the two folders."""

import os
from enum import StrEnum

from msgspec import Struct

from streamgrid.errors import cause_of


class Action(StrEnum):
    SEND = "send"
    MKDIR = "mkdir"
    LINK = "link"
    """A hard link is made."""
    UPDATE = "update"
    """Only a mode, a time, an owner or an extended attribute is set."""
    DELETE = "delete"
    REMOVE = "remove"
    """The file is removed from the source."""
    BACKUP = "backup"
    """The destination's earlier file is kept, under a numbered name."""


class Change(Struct, array_like=True, tag=64):
    action: Action
    path: bytes

    def __str__(self) -> str:
        return f"{self.action:6} {os.fsdecode(self.path) or '.'}"

    def sentence(self) -> str:
        """This is for a backup, which a user should hear of even without a list of changes."""
        name = os.fsdecode(self.path)
        return f'"{name}" may have been an only copy, so it is kept with a number, as "{name}.~1~"'


class Problem(Struct, array_like=True, frozen=True, tag=65):
    """Something that was left undone, while the rest went on."""

    path: bytes
    text: str
    """The rest of a sentence that begins with the path, or with no path the whole sentence."""

    @classmethod
    def of(cls, path: bytes, what: str, error: OSError) -> "Problem":
        return cls(path, f"{'' if path else 'the folder '}cannot be {what}: {cause_of(error)}")

    def __str__(self) -> str:
        return f'"{os.fsdecode(self.path)}" {self.text}' if self.path else self.text


class Receipt(Struct, array_like=True, tag=66):
    path: bytes
    size: int
    sha256: bytes


class Tally(Struct, tag=67, array_like=True):
    """Counts all that is not a folder as a file."""

    files: int = 0
    """The files that have been listed."""
    sent: int = 0
    sent_bytes: int = 0
    """The size of the files that have been sent, however little of them had to travel."""
    transferred: int = 0
    """The bytes that have travelled, both ways."""
    deleted: int = 0
    removed: int = 0
    problems: int = 0
    wanted: int = 0
    wanted_bytes: int = 0
    done: int = 0
    done_bytes: int = 0
    """This and `done` say how much of what is wanted has been dealt with."""
    is_listing: bool = False
    is_idle: bool = False


Event = Change | Problem | Receipt | Tally

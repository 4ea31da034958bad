"""What a client token grants, and how that travels with its jobs."""

import posixpath
import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple, Self

from msgspec import Struct

CLIENT_ID = re.compile(r"c[0-9a-f]{12}")


class Grant(NamedTuple):
    """This is a stored format, as part of a client token."""

    worker: str
    folder: str
    writes: bool = True

    def __str__(self) -> str:
        return f"{self.worker}:{self.folder}{'' if self.writes else ':ro'}"


class ClientTerms(Struct, frozen=True):
    """The coordinator puts these on each task of a client token's job."""

    token: str
    """The token's id."""
    folders: dict[str, bool]
    """The folders that the task may use on its worker, and whether it may write in each."""

    @classmethod
    def on(cls, worker: str, token: str, grants: Iterable[Grant]) -> Self:
        if is_own_worker(worker, token):
            return cls(token, {"/": True})
        return cls(token, {each.folder: each.writes for each in grants if each.worker == worker})


def job_prefix(token: str) -> str:
    """What the coordinator puts before the id and the name of each job of this token."""
    return f"{token}."


def is_own_worker(name: str, token: str) -> bool:
    """The name of a client's temporary worker has its token's id, so no other token can have it."""
    return name.partition("~")[2].startswith(token)


def normal(path: str) -> str:
    """An absolute path without `.`, `..` or a spare slash."""
    return posixpath.normpath("/" + path.lstrip("/"))


def lies_in(path: str, folders: Iterable[str]) -> bool:
    """Goes by the names alone. Only a worker can tell where links lead."""
    return path.startswith("/") and any(map(PurePosixPath(normal(path)).is_relative_to, folders))

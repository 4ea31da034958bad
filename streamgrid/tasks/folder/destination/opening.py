"""Opens and locks the destination, once it is known not to overlap the source."""

import errno
import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from streamgrid.errors import TaskError, TransientError, cause_of
from streamgrid.files.confinement import Confinement, OutsideError
from streamgrid.tasks.folder.messages import Hello
from streamgrid.tasks.folder.tree import Tree, checked

_LOCK = struct.Struct("hhqqi4x")


class Destination(NamedTuple):
    path: str
    confinement: Confinement
    label: str
    """What it is called in messages and receipts."""
    deletes: bool = False
    max_delete: int | None = None
    is_dry_run: bool = False
    mount: str | None = None
    """The mount point that the folder was under, if this job has opened it before."""


class Opened(NamedTuple):
    tree: Tree
    path: str
    """That of the tree's root."""
    was_missing: bool
    """In a dry run it still is, and the tree is then of a folder that has been deleted."""
    mount: str


def open_destination(destination: Destination, hello: Hello, mark: int) -> Opened:
    if destination.mount and not os.path.ismount(destination.mount):
        raise TransientError(f"{destination.label} was on {destination.mount}, which is unmounted")
    path, only = _root_of(destination, hello)
    tree, is_missing = _nearest(destination, path, only)
    try:
        _refuse_overlap(destination, hello, tree, is_missing)
        if not destination.is_dry_run:
            # This also syncs the path, which a run that was killed may have made and left unsynced.
            tree.move_to(destination.confinement.open_folder(path, writes=True, create=True))
            if not _lock(tree.root, mark):
                source = os.fsdecode(hello.path)
                raise TransientError(f"another sync of {source} is writing to {destination.label}")
        elif is_missing:
            tree.move_to(_nowhere())
    except BaseException as error:
        tree.close()
        if isinstance(error, OSError) and error.errno == errno.EROFS and not destination.mount:
            raise TaskError(f"cannot write {destination.label}: {cause_of(error)}") from None
        raise
    real = Path(os.path.realpath(path))
    return Opened(tree, path, is_missing, str(next(filter(os.path.ismount, (real, *real.parents)))))


def _root_of(destination: Destination, hello: Hello) -> tuple[str, bytes | None]:
    """A single file goes into the destination if that is a folder, and otherwise becomes it."""
    path = destination.path.rstrip("/") or "/"
    if hello.only is None:
        return path, None
    with suppress(FileNotFoundError, NotADirectoryError):
        os.close(destination.confinement.open_folder(path, writes=True))
        return path, checked(hello.only)
    if destination.path.endswith("/"):
        raise TaskError(
            f"{destination.label} is not a folder; make it first, or leave out the last slash to "
            "give the file that name"
        )
    folder, name = os.path.split(path)
    return folder, checked(os.fsencode(name))


def _nearest(destination: Destination, path: str, only: bytes | None) -> tuple[Tree, bool]:
    confinement, nearest = destination.confinement, path
    while True:
        try:
            return Tree(confinement.open_folder(nearest, writes=True), only), nearest != path
        except FileNotFoundError:
            nearest = os.path.dirname(confinement.resolve(nearest, writes=True))
        except OutsideError:
            if nearest == path:
                raise
            if destination.is_dry_run:  # the granted folder itself is missing
                return Tree(_nowhere(), only), True
            return Tree(confinement.open_folder(path, writes=True, create=True), only), True


def _nowhere() -> int:
    """A folder that has been deleted, so that nothing can be found or made in it."""
    with TemporaryDirectory() as folder:
        return os.open(folder, os.O_RDONLY)


def _refuse_overlap(destination: Destination, hello: Hello, tree: Tree, is_missing: bool) -> None:
    ours, theirs, source = tree.location(), hello.location, os.fsdecode(hello.path)
    if ours.boot != theirs.boot or not theirs.inodes:
        return
    if ours.inodes[0] == theirs.inodes[0] and not is_missing:
        relation = "is the same as"
    elif hello.only is None and theirs.inodes[0] in ours.inodes:
        relation = "is inside"
    elif hello.only is None and not is_missing and ours.inodes[0] in theirs.inodes:
        relation = "holds"
    else:
        return
    raise TaskError(
        f"the destination {destination.label} {relation} the source {source}; they may not overlap"
    )


def _lock(folder: int, mark: int) -> bool:
    """Keeps out other syncs of the same source, without a file that would have to be cleared.

    A folder can have only shared locks, so each takes one on its own byte and looks for another.
    """
    if not hasattr(fcntl, "F_OFD_SETLK"):
        with suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False
    try:
        fcntl.fcntl(folder, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, mark, 1, 0))
        other = fcntl.fcntl(
            folder, fcntl.F_OFD_GETLK, _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, mark, 1, 0)
        )
    except OSError:  # the file system has no locks
        return True
    return bool(_LOCK.unpack(other)[0] == fcntl.F_UNLCK)

"""A daemon's state directory: private to its user, and held by one daemon at a time."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamgrid.errors import StreamgridError, cause_of
from streamgrid.files.durability import make_lasting_folder, sync_folder

_OPEN = stat.S_IRWXG | stat.S_IRWXO
_SHARED = stat.S_ISVTX | stat.S_IWOTH


def default_state_dir(*parts: str) -> Path:
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(base, "streamgrid", *parts)


@contextmanager
def hold_state_dir(directory: Path, *folders: str) -> Iterator[None]:
    """Makes `directory` if need be, and locks it until the block or the process ends.

    The daemon clears out its `folders`, so one that is older than the lock is somebody else's.
    """
    try:
        for folder in () if (directory / "lock").is_file() else folders:
            if (directory / folder).exists():
                raise StreamgridError(
                    f"{directory / folder} is not streamgrid's, and would be emptied; "
                    "name a new folder with --state-dir"
                )
        make_lasting_folder(directory)
        _make_private(directory)
        (directory / "lock").touch()
        sync_folder(directory)  # or a power cut could leave the daemon's folders without the lock
        lock = (directory / "lock").open("a")
    except OSError as error:
        raise StreamgridError(
            f"cannot use the state directory {directory}: {cause_of(error)}; "
            "choose another with --state-dir"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StreamgridError(
                f"the state directory {directory} is in use by another daemon; "
                "stop that one, or choose another with --state-dir"
            ) from None
        yield


def _make_private(directory: Path) -> None:
    """A directory that is meant for all users, such as /tmp, is not ours to close."""
    mode = stat.S_IMODE(directory.stat().st_mode)
    if not mode & _OPEN:
        return
    if mode & _SHARED != _SHARED:
        with suppress(PermissionError):
            directory.chmod(mode & ~_OPEN)
            return
    raise StreamgridError(
        f"the state directory {directory} is open to other users, and is not ours to close; "
        f"name a new folder with --state-dir, such as {directory / 'streamgrid'}"
    )

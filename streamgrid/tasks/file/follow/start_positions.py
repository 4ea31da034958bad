"""The *start file* holds the positions that a job found when it began, as JSON. Every call blocks.

A restart without a checkpoint goes on from it. Otherwise the files rotated since then would look
older than the job, and would be skipped. An early checkpoint cannot do this work: a region with a
task that cannot be saved never has one, and to wait for one could be to wait for ever.
"""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import cast

from streamgrid.files.durability import make_lasting_folder, sync_folder
from streamgrid.files.staging import replace_file
from streamgrid.tasks.file.follow.positions import Position

NAME = "start.tracks1"
"""The suffix is the version of the format."""


def read(path: Path, owner: str) -> list[Position] | None:
    """Returns None if the job has only just begun. Raises ValueError if the file is damaged."""
    with suppress(FileNotFoundError):
        data = path.read_bytes()
        sync_folder(path.parent)  # its writer may have been killed before it could
        return cast(list[Position], json.loads(data))
    if (positions := _left_by_release_0_1(owner)) is not None:
        write(path, positions)
    return positions


def write(path: Path, positions: list[Position]) -> None:
    make_lasting_folder(path.parent)
    replace_file(path, json.dumps(positions).encode())


def _left_by_release_0_1(owner: str) -> list[Position] | None:
    """That release kept the file in the temporary folder, where any user could have put one."""
    mark = hashlib.blake2b(owner.encode(), digest_size=12).hexdigest()
    with suppress(OSError, ValueError):
        path = Path(tempfile.gettempdir(), f"streamgrid-follow-{mark}.tracks1")
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                return cast(list[Position], json.load(file))
    return None

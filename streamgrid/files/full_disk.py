"""Tells a call that may be made again once a disk has room from one that may not."""

import errno

from streamgrid.errors import TransientError
from streamgrid.files.durability import SyncError


class FullDiskError(TransientError):
    """Within `ctx.retry`, this shows that the task waits for its disk, and not for a server."""


def needs_room(error: BaseException | None) -> bool:
    """Whether the disk or a quota was full, and all that was written before is still intact."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_full and not isinstance(error, SyncError)

"""A receipts file has a line of JSON for each file that a destination has durably. Calls block."""

import errno
import fcntl
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from streamgrid.files.durability import ignoring, sync_file
from streamgrid.tasks.folder.events import Receipt


def append(folder: int, name: str, receipts: Iterable[Receipt], destination: str) -> None:
    """The file is opened each time, so that it can be rotated."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    lines = "".join(_line(receipt, destination, now) for receipt in receipts)
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(name, flags, 0o600, dir_fd=folder), "ab") as file:
        with suppress(OSError):  # or another destination's lines could look torn while they come
            fcntl.flock(file, fcntl.LOCK_EX)
        size = os.fstat(file.fileno()).st_size
        is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * is_torn + lines.encode(errors="backslashreplace"))
        file.flush()
        sync_file(file.fileno())
    with ignoring(errno.EINVAL):
        sync_file(folder)


def _line(receipt: Receipt, destination: str, time: str) -> str:
    fields = {
        "name": receipt.path.decode(errors="surrogateescape"),
        "size": receipt.size,
        "sha256": receipt.sha256.hex(),
        "destination": destination,
        "time": time,
    }
    return json.dumps(fields, ensure_ascii=False) + "\n"

"""The messages between a task and its spool server, which go over a Unix socket."""

import struct
from enum import IntEnum
from typing import Any

from msgspec import Struct

HEADER = struct.Struct("!BQI")
"""An operation, an offset in the stream, and the length of the payload."""
BLOCK = 256 * 2**10


class SpoolOp(IntEnum):
    DATA = 0
    """From a source's server, its offset is when it arrived, in monotonic microseconds."""
    # From the task.
    OPEN = 1
    COMMIT = 2
    """No restart will go back to before this offset."""
    CLOSE = 3
    """A sink has had everything. A source is to take nothing more from the endpoint."""
    # From the spool server.
    SPOOLED = 4
    DELIVERED = 5
    WARNING = 6
    DONE = 7
    FAILED = 8
    ACCESS = 9
    """Says who may read a source's data, before any of that data is sent."""
    SILENCE = 10
    """The offset is the seconds for which the endpoint's command has been silent, or 0."""
    OUTAGE = 11
    """The payload says why the endpoint cannot reach its peer. It is empty once it can."""


SpoolMessage = tuple[SpoolOp, int, bytes]
"""An operation, with its offset and its payload."""


class OpenRequest(Struct, frozen=True, kw_only=True):
    key: str
    is_sink: bool
    capacity: int
    resumed: bool
    warned: int
    """How many warnings the task has passed on."""
    folder: str | None = None
    endpoint: str = ""
    """The endpoint's `module:Class`. A spool server that already has an endpoint ignores this."""
    options: dict[str, Any] = {}
    repeatable: bool = False
    """Every instance of the sink is given the same bytes, so they need not wait for a commit."""
    live: bool = False
    is_ending: bool = False
    """The job is draining, so a source that can be resumed only sends what it has spooled."""


def pack(op: SpoolOp, offset: int, payload: bytes) -> list[bytes]:
    return [HEADER.pack(op, offset, len(payload)), payload]

"""The fixed-size exchange that opens a connection to a worker, before TLS.

It is all that a worker reads from a peer that has not proved the token, and it only selects who
gets the socket. The dialler repeats it inside TLS, where it cannot be forged.
"""

import hashlib
import struct
from enum import IntEnum
from typing import NamedTuple, Self

from streamgrid.errors import ProtocolError
from streamgrid.protocol import VERSION

MAGIC = b"SGRD"
_PREAMBLE = struct.Struct("!4sH8s8s8s")
_ROUTE = struct.Struct("!5sHB")
_ANSWER = struct.Struct("!4sHB")
PREAMBLE_SIZE = _PREAMBLE.size
ANSWER_SIZE = _ANSWER.size


def tag(name: str) -> bytes:
    """Returns a fixed-size stand-in for a worker's name or a job's id."""
    return hashlib.blake2b(name.encode(), digest_size=8).digest()


DAEMON = tag("")
"""The route to the worker daemon itself."""
RELAY = tag("/relay")
"""The route to a worker's relay service, which goes on as `relaying` describes."""
RELAYED = tag("/relayed")
"""A relay opens with this to say who is dialling. The preamble that it forwards follows at once."""
CHECKPOINTS = tag("/checkpoints")
"""The one route on the coordinator's port. It is not answered: TLS follows at once."""


def route_to(job: str, index: int, attempt: int = 0) -> bytes:
    """Returns the route to the runner that has a job's instances of this index and attempt."""
    return _ROUTE.pack(tag(job), attempt % 2**16, index)


def leads_to(job: str, route: bytes) -> bool:
    """Whether the route is to any of the job's runners."""
    _, attempt, index = _ROUTE.unpack(route)
    return route == route_to(job, index, attempt)


class Preamble(NamedTuple):
    origin: bytes
    target: bytes
    route: bytes
    version: int = VERSION

    def pack(self) -> bytes:
        return _PREAMBLE.pack(MAGIC, self.version, self.origin, self.target, self.route)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        magic, version, origin, target, route = _PREAMBLE.unpack(data)
        if magic != MAGIC:
            raise ProtocolError("the peer is not a streamgrid worker")
        return cls(origin, target, route, version)


class PreambleAnswer(IntEnum):
    PROCEED = 0
    NO_SUCH_JOB = 1
    WRONG_WORKER = 2
    WRONG_VERSION = 3

    def pack(self) -> bytes:
        return _ANSWER.pack(MAGIC, VERSION, self)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        magic, version, code = _ANSWER.unpack(data)
        if magic == MAGIC and version != VERSION:
            raise ProtocolError(f"it speaks protocol {version}, and this worker {VERSION}")
        if magic != MAGIC or code not in set(cls):
            raise ProtocolError("what answers there is not a streamgrid worker")
        return cls(code)

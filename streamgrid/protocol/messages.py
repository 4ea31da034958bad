"""The messages among daemons and runners, and the encoding of these and of `client_messages`.

Each is a msgpack map whose `type` key names the class.
"""

from functools import reduce
from operator import or_
from pathlib import Path

import msgspec
from msgspec import Struct

from streamgrid.errors import ProtocolError
from streamgrid.protocol.assignments import Assignment, JobCleared, RunnerReport
from streamgrid.protocol.checkpoints import StateHandle
from streamgrid.protocol.client_messages import ClientMessage
from streamgrid.protocol.paths import Path as NetworkPath
from streamgrid.protocol.paths import Uplink
from streamgrid.protocol.rate_schedule import RateSchedule
from streamgrid.protocol.status import (
    LogLine,
    Traffic,
    UplinkStatus,
)

MAX_MESSAGE = 64 * 2**20
MAX_SAMPLED_RECORDS = 100
MAX_LINE = 2000
"""The most characters in a line of a job's log."""


class _Message(Struct, frozen=True, tag=True):
    """Each direct subclass in this module can be decoded."""


# On any connection.


class Hello(_Message, frozen=True):
    protocol: int
    preamble: bytes = b""


class Accepted(_Message, frozen=True):
    pass


class Refused(_Message, frozen=True):
    reason: str
    revoked: bool = False
    """The worker's token has been revoked, so it is no use to ask again."""


class Heartbeat(_Message, frozen=True):
    pass


# Between a worker and the coordinator.


class Join(_Message, frozen=True):
    name: str
    incarnation: str
    """This is new each time the daemon starts, which tells a restart from a reconnection."""
    labels: dict[str, str]
    addresses: tuple[str, ...]
    listening_on: str
    """Empty if the worker does not listen."""
    jobs: list[str]
    """The jobs that the worker holds something of, so that it can be told how each stands."""
    allow: tuple[str, ...] | None = None
    uplinks: tuple[Uplink, ...] = ()
    """Those that are usable, the cheapest first."""
    advertised: tuple[str, ...] = ()
    """The addresses that its owner has given, as opposed to those that it has found."""
    roots: tuple[str, ...] = ()


class Advertise(_Message, frozen=True):
    """Replaces what the worker said in its Join, since an uplink has come or gone."""

    addresses: tuple[str, ...]
    uplinks: tuple[Uplink, ...]


class Joined(_Message, frozen=True):
    heartbeat: float
    timeout: float


class RollCall(_Message, frozen=True):
    """Another worker wants this one's name. Sending it back shows that the name is in use."""

    number: int


class Leaving(_Message, frozen=True):
    """The worker is about to stop, and asks for its tasks to be moved first."""


class Drained(_Message, frozen=True):
    """Every task that could move off the worker has moved."""


class Leave(_Message, frozen=True):
    pass


class FetchBundle(_Message, frozen=True):
    digest: str


class BundleData(_Message, frozen=True):
    digest: str
    data: bytes


class FindPackages(_Message, frozen=True):
    number: int
    names: list[str]


class FoundPackages(_Message, frozen=True):
    number: int
    versions: dict[str, str | None]


class Probe(_Message, frozen=True):
    """Dial the link's other end by `paths`, pass this on to it, and measure the link."""

    source: str
    target: str
    paths: tuple[NetworkPath, ...]


class ExpectProbe(_Message, frozen=True):
    """The guest with this token is about to dial for a probe. No other guest's is answered."""

    source: str
    target: str
    guest: str


class Probed(_Message, frozen=True):
    source: str
    bandwidth: float
    round_trip: float | None = None
    bytes_used: int = 0
    error: str | None = None
    target: str = ""
    unreachable: bool = False
    """The dial did not get through, so the other end may do better."""


class CheckAddress(_Message, frozen=True):
    """Dial this worker by `paths`, and hang up."""

    worker: str
    paths: tuple[NetworkPath, ...]


class AddressChecked(_Message, frozen=True):
    worker: str
    error: str | None = None
    """Why none of the paths got through."""


class WorkerLoad(_Message, frozen=True):
    cores: int
    busy: float
    """How many of the cores were busy over the last second."""


class TrafficUsed(_Message, frozen=True):
    traffic: Traffic
    uplinks: tuple[UplinkStatus, ...] = ()


class LogLines(_Message, frozen=True):
    job: str
    lines: list[LogLine]


class SampleRecords(_Message, frozen=True):
    """The worker passes this on to the instance's runner, and passes the answer back."""

    number: int
    job: str
    epoch: int
    count: int
    seconds: float


class RecordsSampled(_Message, frozen=True):
    number: int
    records: list[str]
    """The records are shortened, and in JSON."""


class Redact(_Message, frozen=True):
    """Asks the worker that has these secrets to hide them. The answer is RecordsSampled."""

    number: int
    job: str
    secrets: list[str]
    records: list[str]


class FetchNotifications(_Message, frozen=True):
    """The worker passes this on to the instance's runner, if it has one, and the answer back."""

    number: int
    job: str
    epoch: int
    handled: int


class NotificationsFetched(_Message, frozen=True):
    number: int
    first: int
    items: list[bytes]


# Between a daemon and a process that it starts.


class Credentials(Struct, frozen=True):
    """PEM text. The key is encrypted, so that it can pass through a file on its way to OpenSSL."""

    authority: str
    chain: str
    password: bytes

    def __repr__(self) -> str:
        return "Credentials(...)"


class RunnerSetup(_Message, frozen=True):
    job: str
    worker: str
    credentials: Credentials
    code: str | None
    max_window: int
    connect_timeout: float
    coordinator: str
    attempt: int = 0
    lane: int = 0
    """The runner has the instances whose index leaves this remainder, divided by `lanes`."""
    lanes: int = 1
    listens: bool = True
    spools: str = ""
    rate_limit_file: str = ""
    restricted: bool = False
    """The worker has --allow or --root."""
    roots: tuple[str, ...] = ()
    """The real paths of the worker's --root folders."""
    max_rate: RateSchedule | None = None
    """The job's own limit."""

    def folder_of(self, task: str) -> Path:
        return Path(self.spools, f"{self.job}.{task}")


class NeedSpoolServer(_Message, frozen=True):
    task: str


class SpoolServerReady(_Message, frozen=True):
    task: str
    address: str | None
    """None if the spool server did not start."""


# From a runner to the coordinator, on a bond that serves for one large state. The runner has the
# last word, which is Accepted.


class StoreState(_Message, frozen=True):
    """Once this is Accepted, chunks follow. Their answer is Stored."""

    job: str
    task: str
    epoch: int
    round: int
    size: int


class StoreKeyed(_Message, frozen=True):
    """Once this is Accepted, chunks follow up to an empty one. Their answer is Stored."""

    job: str
    task: str
    epoch: int
    round: int
    is_base: bool
    """It is a new base, which may take many rounds."""
    log: StateHandle | None = None
    """The file to append to, as it is now."""
    builds_on: tuple[StateHandle, ...] = ()
    """If any of these is missing, the answer is StateGone."""
    pending: str | None = None
    """The file of a new base that is being uploaded. The task needs no other earlier file."""


class StateGone(_Message, frozen=True):
    reason: str


class Stored(_Message, frozen=True):
    file: str


class FetchState(_Message, frozen=True):
    """The answer is the file's chunks, then an empty one."""

    job: str
    task: str
    file: str
    size: int


# First on each connection of a bond.


class JoinBond(_Message, frozen=True):
    """Each end of a bond has a name. The answer is BondJoined, or Refused."""

    sender: str
    addressee: str
    """Empty until the far end has answered, and then this may begin a new bond."""
    path: NetworkPath


class BondJoined(_Message, frozen=True):
    name: str
    uplink: Uplink | None
    """The uplink by which the connection came in."""


# Between two runners.


class Attach(_Message, frozen=True):
    """Makes this connection the one that carries a channel."""

    producer: str
    consumer: str
    epoch: int
    peer_epoch: int


class AwaitState(_Message, frozen=True):
    """Makes this connection the one over which instance `predecessor` hands over."""

    predecessor: int
    successor: int


class CallBack(_Message, frozen=True):
    """Offers this connection to an instance that has not got through. It answers as if it had."""

    epoch: int
    peer_epoch: int


class PassEnded(_Message, frozen=True):
    """Follows some chunks of keyed state. The answer is Accepted, once they have been applied."""


class CaughtUp(_Message, frozen=True):
    """So little keyed state is left to copy that the task may park."""


class StateFollows(_Message, frozen=True):
    parked_for: float


Message = _Message | ClientMessage | Assignment | RunnerReport | JobCleared

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    reduce(
        or_,
        [*_Message.__subclasses__(), *ClientMessage.__subclasses__()],
        Assignment | RunnerReport | JobCleared,
    )
)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes | bytearray | memoryview) -> Message:
    try:
        return _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"cannot decode a message: {error}") from None


def unexpected(message: Message) -> ProtocolError:
    return ProtocolError(f"unexpected message {type(message).__name__}")

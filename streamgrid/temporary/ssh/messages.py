"""What a command and the far end of its ssh connection say to each other."""

from enum import StrEnum

from msgspec import Struct


class Service(StrEnum):
    """What a stream through the ssh connection leads to."""

    COORDINATOR = "coordinator"
    SOURCE = "source"
    """The port of the source's worker, wherever that is."""
    WORKER = "worker"
    """The port of the far end's own worker."""


class ProcessId(Struct, frozen=True):
    pid: int
    started_at: float


class Start(Struct, frozen=True, tag=True):
    name: str
    token: str
    allow: tuple[str, ...]
    ports: tuple[int, ...]
    predecessor: ProcessId | None
    """The far end of the previous login, which may not know yet that its connection is dead."""


class Started(Struct, frozen=True, tag=True):
    process: ProcessId
    port: int
    door_to_source: str
    home: bytes
    client_host: str
    """This and the next are the two ends of the ssh connection, as sshd sees them."""
    server_host: str


class Knock(Struct, frozen=True, tag=True):
    """Asks at which of these addresses a worker answers."""

    number: int
    worker: str
    addresses: tuple[str, ...]
    patience: float


class Knocked(Struct, frozen=True, tag=True):
    number: int
    address: str | None


class Route(Struct, frozen=True, tag=True):
    worker: str
    addresses: tuple[str, ...]


class Said(Struct, frozen=True, tag=True):
    """A line for the user."""

    text: str


Message = Start | Started | Knock | Knocked | Route | Said

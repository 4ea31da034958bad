"""The ways across a link, and the tickets that let a stream pass through a relay."""

from msgspec import Struct

Usage = dict[str, tuple[int, int]]
"""The bytes sent and received, by each uplink's device and by the `WHOLE_WORKER`."""
WHOLE_WORKER = ""


class Uplink(Struct, frozen=True):
    """One of a worker's network devices, with what its owner has said of its cost."""

    device: str
    backup: bool = False
    """It carries data only while no other path works."""
    metered: bool = False
    """It has a budget, so it carries only what the free paths cannot."""
    addresses: tuple[str, ...] = ()
    """Those of its worker's advertised addresses that are known to be reached by it."""

    @property
    def cost(self) -> int:
        """Ranks uplinks: free ones, then metered ones, then backups."""
        return 2 * self.backup + self.metered


class Path(Struct, frozen=True):
    """One way to another process, as the end that dials it sees it."""

    address: str = ""
    """Where the far end listens. Empty if it meets us at the relay instead."""
    relay: str | None = None
    """The name of the worker that forwards the connections."""
    uplink: Uplink | None = None
    """The device to leave by. With none, the system's routing decides."""
    far_uplink: Uplink | None = None
    """The device by which the far end is reached, where that is known."""


class Ticket(Struct, frozen=True):
    """The coordinator's leave for two workers to meet at a relay, for one job.

    The relay and both ends are given the same ticket.
    """

    job: str
    relay: str
    addresses: tuple[str, ...]
    """Where the relay listens."""
    ends: dict[str, tuple[str, ...]]
    """The two workers, each with the addresses that it listens on, if it has any."""
    secret: bytes
    """A dialler proves that it knows this, and never sends it."""

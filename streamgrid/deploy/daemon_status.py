"""How each daemon is doing: as `up` and `down` report it, and as its log shows it. No I/O."""

import json

from msgspec import Struct

from streamgrid.errors import StreamgridError

COORDINATOR = "(coordinator)"
"""The coordinator's name among the daemons. No worker can have it."""
LISTEN_ADVICE = "choose another address with --listen"
"""What a daemon says of a port that is taken. `up` has no such flag."""
_DISCONNECTED = "not connected to the coordinator; retrying"


class DaemonStatus(Struct):
    name: str
    host: str
    state: str
    """A word such as "started", "running" or "failed"."""
    problem: str | None = None
    note: str | None = None
    """What is worth knowing, though nothing has failed."""


class Report(Struct):
    coordinator: str | None
    """The coordinator's address, if it is running."""
    daemons: list[DaemonStatus]

    def raise_problems(self) -> None:
        troubled = (each for each in self.daemons if each.problem)
        if lines := [f"{each.name} on {each.host}: {each.problem}" for each in troubled]:
            raise StreamgridError("\n".join(lines))


class Readiness:
    """Follows a daemon's log, to learn when it is ready or what is wrong."""

    def __init__(self, role: str) -> None:
        self.address: str | None = None
        """Set while the daemon listens as the coordinator, or is joined as a worker."""
        self.problem: str | None = None
        self._ready = "listening" if role == "coordinator" else "joined"
        self._last_plain_line = ""

    def read(self, line: str) -> None:
        try:
            event = dict(json.loads(line))
        except (ValueError, TypeError):
            self._last_plain_line = line.strip()
            return
        if event.get("event") == self._ready:
            self.address, self.problem = event["address"], None
        elif event.get("event") == _DISCONNECTED:
            prefix = "port blocked: " if event.get("unreachable") else ""
            self.address, self.problem = None, prefix + event["cause"]

    def on_exit(self) -> None:
        self.address, self.problem = None, self._last_plain_line or "it has ended; see its log"

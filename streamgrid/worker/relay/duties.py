"""Does what a worker's tickets ask of its daemon, as far as its owner's settings let it."""

import socket
from collections.abc import Callable, Sequence
from itertools import chain

from streamgrid.concurrency import BackgroundTasks
from streamgrid.pipeline import allowlist, task_types
from streamgrid.protocol.assignments import Assignment
from streamgrid.protocol.paths import Ticket, Uplink
from streamgrid.worker.config import WorkerConfig
from streamgrid.worker.relay.forwarder_process import ForwarderProcess
from streamgrid.worker.relay.service import Relay
from streamgrid.worker.relay.waiting import WaitingConnections


class RelayDuties:
    def __init__(
        self,
        config: WorkerConfig,
        forwarder: ForwarderProcess,
        admit: Callable[[socket.socket, bytes], None],
        background: BackgroundTasks,
    ) -> None:
        self._config = config
        self._relay = Relay(config.name, forwarder.forward, background)
        self._waiting = WaitingConnections(config.name, admit, background)
        self._tickets: dict[str, tuple[Ticket, ...]] = {}
        self.adopt = self._relay.adopt
        self.set_spent(False)
        background.spawn(forwarder.run())

    @property
    def jobs(self) -> list[str]:
        return list(self._tickets)

    def assign(self, assignment: Assignment) -> None:
        self._tickets[assignment.job] = tickets = () if assignment.over else assignment.tickets
        if not tickets:
            del self._tickets[assignment.job]
        self._relay.assign(assignment.job, tickets)
        self._wait_at_relays()

    def set_uplinks(self, usable: Sequence[Uplink] | None) -> None:
        """None leaves the way out to the system's routing."""
        self._relay.uplinks = [None] if usable is None else usable
        self._wait_at_relays()

    def set_spent(self, is_spent: bool) -> None:
        if not allowlist.common(self._config.allowed, [task_types.RELAY]):
            self._relay.refuse(f"does not have {task_types.RELAY} in its --allow")
        else:
            self._relay.refuse("has used its monthly budget" if is_spent else None)

    def _wait_at_relays(self) -> None:
        self._waiting.follow(chain(*self._tickets.values()), self._relay.uplinks)

"""A worker's one inbound port. It reads each connection's preamble, and passes the socket on."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass

from streamgrid.concurrency import BackgroundTasks
from streamgrid.logging_setup import log
from streamgrid.protocol import VERSION
from streamgrid.protocol.preamble import PREAMBLE_SIZE, RELAYED, Preamble, PreambleAnswer, tag
from streamgrid.transport.net import accept, devices
from streamgrid.transport.net.addresses import Address, listen, receive_exactly
from streamgrid.worker.config import WorkerConfig

Handler = Callable[[socket.socket, bytes], None]
"""Takes ownership of a socket, with the preamble that was read from it."""

_PREAMBLE_TIMEOUT = 5.0


@dataclass
class WorkerServer:
    _config: WorkerConfig
    _handler_for: Callable[[bytes], Handler | None]
    """Says who serves the route that a preamble names."""
    _background: BackgroundTasks
    _socket: socket.socket | None = None

    def open(self, address: Address) -> Address:
        """Opens the port, unless it is open already. Returns where it listens."""
        if self._socket is None:
            self._socket = listen(address)
            self._background.spawn(accept.serve(self._socket, self._greet))
            log.info("listening", address=str(Address.of(self._socket)))
        return Address.of(self._socket)

    async def serve_by(self, device: str) -> None:
        """Binds to `device` the connections that arrive by it. The port must be open."""
        assert self._socket
        with devices.listen_beside(self._socket, device) as port:
            await accept.serve(port, self._greet)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def advertise(self, local_host: str) -> tuple[tuple[str, ...], str]:
        """Returns the addresses that other workers are to dial, and the one that is bound."""
        if self._config.no_listen:
            return (), ""
        bound = self.open(Address(local_host, 0))
        reachable = Address(local_host, bound.port) if bound.is_wildcard else bound
        return self._config.advertise or (str(reachable),), str(bound)

    def own_address(self) -> str:
        """Returns where this worker's runners reach each other, even if it has --no-listen."""
        bound = self.open(Address("127.0.0.1", 0))
        loopback = Address("::1" if ":" in bound.host else "127.0.0.1", bound.port)
        return str(loopback if bound.is_wildcard else bound)

    def admit(self, sock: socket.socket, raw: bytes) -> None:
        """Answers a preamble. If someone here serves its route, the socket is detached for them."""
        preamble = Preamble.unpack(raw)
        handler = self._handler_for(preamble.route)
        if preamble.version != VERSION:
            answer = PreambleAnswer.WRONG_VERSION
        elif preamble.target != tag(self._config.name):
            answer = PreambleAnswer.WRONG_WORKER
        else:
            answer = PreambleAnswer.PROCEED if handler else PreambleAnswer.NO_SUCH_JOB
        sock.send(answer.pack())  # an idle socket has room for these few bytes
        if handler and answer is PreambleAnswer.PROCEED:
            handler(socket.socket(fileno=sock.detach()), raw)

    async def _greet(self, sock: socket.socket) -> None:
        with sock:
            async with asyncio.timeout(_PREAMBLE_TIMEOUT):
                raw = await receive_exactly(sock, PREAMBLE_SIZE)
                if Preamble.unpack(raw).route == RELAYED:
                    raw = await receive_exactly(sock, PREAMBLE_SIZE)
            self.admit(sock, raw)

"""A worker's one inbound port. It reads each connection's preamble, and passes the socket on."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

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


class _Port(NamedTuple):
    sock: socket.socket
    serving: asyncio.Task[None]


@dataclass
class WorkerServer:
    _config: WorkerConfig
    _handler_for: Callable[[bytes], Handler | None]
    """Says who serves the route that a preamble names."""
    _background: BackgroundTasks
    _port: _Port | None = None
    _is_fixed: bool = False
    _own_port: _Port | None = None

    def open(self, address: Address) -> Address:
        """Opens the port for good, unless it is open already. Returns where it listens."""
        self._is_fixed = True
        return Address.of((self._port or self._move_to(address)).sock)

    async def serve_by(self, device: str) -> None:
        """Binds to `device` the connections that arrive by it. The port must be open."""
        assert self._port
        with devices.listen_beside(self._port.sock, device) as port:
            await accept.serve(port, self._greet)

    def close(self) -> None:
        for port in filter(None, (self._port, self._own_port)):
            port.sock.close()

    def advertise(self, local_host: str) -> tuple[tuple[str, ...], str]:
        """Returns the addresses that other workers are to dial, and the one that is bound.

        A port that was not opened for good follows `local_host`.
        """
        if self._config.no_listen:
            return (), ""
        port = self._port
        if not (port and (self._is_fixed or Address.of(port.sock).host == local_host)):
            port = self._move_to(Address(local_host, 0))
        bound = Address.of(port.sock)
        reachable = Address(local_host, bound.port) if bound.is_wildcard else bound
        return self._config.advertise or (str(reachable),), str(bound)

    def own_address(self) -> str:
        """Returns where this worker's runners reach each other, whatever befalls its network."""
        self._own_port = self._own_port or self._listen(Address("127.0.0.1", 0))
        return str(Address.of(self._own_port.sock))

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

    def _move_to(self, address: Address) -> _Port:
        earlier, self._port = self._port, self._listen(address)
        if earlier:
            earlier.serving.add_done_callback(lambda _: earlier.sock.close())
            earlier.serving.cancel()
        log.info("listening", address=str(Address.of(self._port.sock)))
        return self._port

    def _listen(self, address: Address) -> _Port:
        sock = listen(address)
        return _Port(sock, self._background.spawn(accept.serve(sock, self._greet)))

    async def _greet(self, sock: socket.socket) -> None:
        with sock:
            async with asyncio.timeout(_PREAMBLE_TIMEOUT):
                raw = await receive_exactly(sock, PREAMBLE_SIZE)
                if Preamble.unpack(raw).route == RELAYED:
                    raw = await receive_exactly(sock, PREAMBLE_SIZE)
            self.admit(sock, raw)

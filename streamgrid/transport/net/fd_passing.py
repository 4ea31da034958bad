"""Passes accepted sockets from a worker daemon to a child, so that data bypasses the daemon."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Sequence

from streamgrid.protocol.preamble import PREAMBLE_SIZE

_MAX_WAITING = 128
_NO_PREAMBLE = bytes(PREAMBLE_SIZE)


class SocketSender:
    """Keeps each socket open until the child has it: macOS discards a socket in transit."""

    def __init__(self, unix_socket: socket.socket) -> None:
        self._unix_socket = unix_socket
        self._in_transit: deque[Sequence[socket.socket]] = deque()
        unix_socket.setblocking(False)
        asyncio.get_running_loop().add_reader(unix_socket.fileno(), self._read_receipts)

    def send(self, sock: socket.socket, preamble: bytes) -> None:
        self.send_group([sock], preamble)

    def send_group(self, group: Sequence[socket.socket], preamble: bytes = _NO_PREAMBLE) -> None:
        """Takes ownership of the sockets. If the child is too far behind, the peer must redial."""
        try:
            if len(self._in_transit) >= _MAX_WAITING:
                raise BlockingIOError
            socket.send_fds(self._unix_socket, [preamble], [sock.fileno() for sock in group])
        except OSError:
            _close(group)
        else:
            self._in_transit.append(group)

    def close(self) -> None:
        if self._unix_socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._unix_socket.fileno())
            self._unix_socket.close()
        while self._in_transit:
            _close(self._in_transit.popleft())

    def _read_receipts(self) -> None:
        try:
            receipts = self._unix_socket.recv(_MAX_WAITING)
        except BlockingIOError:
            return
        except OSError:
            receipts = b""
        if not receipts:
            self.close()
        for _ in receipts:
            _close(self._in_transit.popleft())


def receive_sockets(
    unix_socket: socket.socket, handle: Callable[[socket.socket, bytes], None]
) -> None:
    """Calls `handle` with each socket and its preamble, until the daemon closes its end."""
    receive_groups(unix_socket, 1, lambda group, preamble: handle(group[0], preamble))


def receive_groups(
    unix_socket: socket.socket, size: int, handle: Callable[[list[socket.socket], bytes], None]
) -> None:
    loop = asyncio.get_running_loop()

    def read() -> None:
        try:
            preamble, descriptors, _, _ = socket.recv_fds(unix_socket, PREAMBLE_SIZE, size)
            unix_socket.send(b"+")
        except BlockingIOError:
            return
        except OSError:
            loop.remove_reader(unix_socket.fileno())
            return
        group = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        for sock in group:
            sock.set_inheritable(False)
            sock.setblocking(False)
        if len(group) == size:
            handle(group, preamble)
        else:  # the process has run out of descriptors
            _close(group)

    unix_socket.setblocking(False)
    loop.add_reader(unix_socket.fileno(), read)


def _close(group: Sequence[socket.socket]) -> None:
    for sock in group:
        sock.close()

"""Syslog senders as an endpoint, which gives a JSON object for each message."""

import selectors
import socket
import struct
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from streamgrid.errors import TaskError
from streamgrid.records.formats import json_lines
from streamgrid.spooling.endpoints import EndpointHost
from streamgrid.spooling.endpoints.ports import receive_on
from streamgrid.spooling.endpoints.syslog_framing import as_line
from streamgrid.spooling.endpoints.tcp import TcpLines

_MAX_DATAGRAM = 2**16
_DATAGRAMS_AT_ONCE = 256
_RECEIVE_BUFFER = 8 * 2**20
_COUNT_EVERY = 1.0
_SO_MEMINFO, _MEMINFO = 55, struct.Struct("I28xI")
"""Linux's account of a socket: first the bytes that wait in it, and last the datagrams dropped."""


class SyslogMessages(TcpLines):
    name = "its port"

    def __init__(self, host: str, port: int, protocol: str) -> None:
        super().__init__(host, port, listens=protocol != "udp", deadline=0)
        self._takes_datagrams = protocol != "tcp"
        self._udp: socket.socket | None = None
        self._dropped, self._count_at = 0, 0.0

    def start(self, host: EndpointHost, *, is_sink: bool) -> None:
        super().start(host, is_sink=is_sink)
        if not self._takes_datagrams:
            return
        try:
            udp = self._udp = receive_on(*self._address)
        except TaskError:
            self.close()
            raise
        udp.setblocking(False)
        with suppress(OSError):  # Linux grants what it may, and other systems refuse
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER)
        self._selector.register(udp, selectors.EVENT_READ, partial(self._receive, udp))

    def stop_reading(self) -> None:
        super().stop_reading()
        if self._review_buffer():
            self._host.warn("it was ended with datagrams still unread, and lacks those")

    def close(self) -> None:
        super().close()
        if self._udp:
            self._udp.close()

    def _poll(self, timeout: float | None = None) -> bytes:
        if (now := time.monotonic()) >= self._count_at:
            self._count_at = now + _COUNT_EVERY
            self._review_buffer()
        return super()._poll(timeout or _COUNT_EVERY)

    def _take(self, sock: socket.socket, peer: str) -> bytes:
        return _records(super()._take(sock, peer), peer)

    def _receive(self, udp: socket.socket) -> bytes:
        records = []
        with suppress(BlockingIOError):
            for _ in range(_DATAGRAMS_AT_ONCE):
                message, (peer, *_) = udp.recvfrom(_MAX_DATAGRAM)
                records.append(_records(as_line(message.rstrip(b"\r\n\0")), peer))
        return b"".join(records)

    def _review_buffer(self) -> bool:
        """Warns of datagrams that the kernel has dropped, and says whether any are waiting."""
        waiting, dropped = 0, self._dropped
        if self._udp and sys.platform == "linux":
            with suppress(OSError, struct.error):
                account = self._udp.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
                waiting, dropped = _MEMINFO.unpack(account)
        if dropped != self._dropped:
            self._dropped = dropped
            self._host.warn(
                f"the kernel has dropped {dropped:,} datagrams so far, which came faster than "
                "they could be spooled; send by TCP, or raise net.core.rmem_max"
            )
        return bool(waiting)


def _records(lines: bytes, sender: str) -> bytes:
    now = datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    texts = (each.rstrip("\r") for each in lines.decode(errors="backslashreplace").split("\n"))
    return json_lines.write_lines(
        [{"line": text, "sender": sender, "received_at": now} for text in texts if text]
    )

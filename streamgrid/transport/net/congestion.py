"""Gives a socket BBR while that would serve it better, where the kernel allows it.

Otherwise a socket keeps the system's congestion control, and so shares a link as any other does.
"""

import errno
import socket
import struct
import sys
from contextlib import suppress

from streamgrid.protocol.status import Remedy
from streamgrid.transport.net.tcp_health import TcpCounters, TcpHealth, TcpMonitor

_BBR = "bbr"
_TCP_INFO = struct.Struct("=xB66xI4xII16xI40xI8xI24xQ32xI")
"""The fields of Linux's `struct tcp_info` that `_read` names."""
_TIMED_OUT = 4
_SO_MAX_PACING_RATE, _FASTEST_PACE = 47, 2**31 - 1


class Tuner:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._monitor: TcpMonitor | None = None
        self._default = self._algorithm = ""
        self._wants_bbr = False
        self._refusal: Remedy | None = None

    def poll(self, now: float) -> TcpHealth | None:
        """Call this about every 100 ms while data flows. It returns None except on Linux."""
        if not hasattr(socket, "TCP_INFO"):
            return None
        try:
            return self._poll(now)
        except OSError:  # the socket has been closed
            return None

    def pace(self, rate: float) -> None:
        """Spreads packets out. Unpaced, a window's worth leaves at once and overflows a queue."""
        if sys.platform == "linux":
            with suppress(OSError):
                rate = min(rate, _FASTEST_PACE)
                self._sock.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, round(rate))

    def use_bbr(self) -> None:
        """Takes BBR for good, if that is allowed. Call this before the first `poll`."""
        if hasattr(socket, "TCP_CONGESTION"):
            with suppress(OSError):
                self._use(_BBR)

    def _poll(self, now: float) -> TcpHealth:
        counters = self._read()
        if self._monitor is None:
            self._monitor = TcpMonitor(counters)
            name = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
            self._default = self._algorithm = name.rstrip(b"\0").decode()
        monitor = self._monitor
        monitor.observe(counters, now)
        self._choose(wants_bbr=monitor.wants_bbr)
        return TcpHealth(
            counters.round_trip,
            monitor.floor,
            monitor.loss,
            monitor.lossy,
            counters.reordered,
            counters.unsent > 0 and self._refusal is not None,
            monitor.cramped,
            self._algorithm,
            self._refusal if monitor.lossy else None,
            counters.timed_out,
        )

    def _read(self) -> TcpCounters:
        """An older kernel has fewer fields, which then read as 0."""
        raw = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        fields = _TCP_INFO.unpack(raw.ljust(_TCP_INFO.size, b"\0"))
        state, round_trip, ssthresh, cwnd, resent, unsent, packets, cramped_for, reordered = fields
        return TcpCounters(
            round_trip / 1e6,
            packets,
            resent,
            reordered,
            unsent,
            cramped_for / 1e6,
            in_slow_start=cwnd < ssthresh,
            timed_out=state == _TIMED_OUT,
        )

    def _choose(self, *, wants_bbr: bool) -> None:
        if wants_bbr == self._wants_bbr or self._default.startswith(_BBR):
            return
        self._wants_bbr = wants_bbr
        if wants_bbr:
            self._refusal = self._try_bbr()
        else:
            with suppress(PermissionError):
                self._use(self._default)

    def _try_bbr(self) -> Remedy | None:
        try:
            self._use(self._algorithm)  # only a route's lock refuses what is in use already
        except PermissionError:
            return Remedy.UNLOCK_ROUTE
        try:
            self._use(_BBR)
        except OSError as error:
            return Remedy.LOAD_BBR if error.errno == errno.ENOENT else Remedy.ALLOW_BBR
        return None

    def _use(self, algorithm: str) -> None:
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, algorithm.encode())
        self._algorithm = algorithm

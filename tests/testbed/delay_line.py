"""Plays the links that this kernel cannot: `python -m tests.testbed.delay_line DEVICE`.

It runs on the router, takes the packets that are routed to a TUN device, and writes them back once
they have crossed their hops. Each line of its input is JSON: a hop's name, and its conditions. An
uplink is named "out ADDRESS" or "in ADDRESS", and a link by the numbers of its hosts, "1 2".
It ends with its input.
"""

import fcntl
import json
import math
import os
import select
import socket
import struct
import sys
import time
from contextlib import suppress

from tests.testbed.packet_network import IP, Hop, Network, Packet

TUN = "/dev/net/tun"
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR = 0x1, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4 = 0x1, 0x2
_LARGEST = IP + 2**16
_TICK = 0.0005
"""A busy line works in rounds this far apart, since waking costs more than a packet does."""
_BATCH = 256


class DelayLine:
    def __init__(self, device: str) -> None:
        self._tun = os.open(TUN, os.O_RDWR | os.O_NONBLOCK)
        request = struct.pack("16sH22x", device.encode(), _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR)
        fcntl.ioctl(self._tun, _TUNSETIFF, request)
        fcntl.ioctl(self._tun, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4)
        self._network = Network(lambda data: os.write(self._tun, data), os.getpid())
        self._hops: dict[str, Hop] = {}
        self._ways: dict[bytes, tuple[Hop, ...]] = {}
        self._unread = b""

    def run(self) -> None:
        orders, network, last_round = sys.stdin.fileno(), self._network, 0.0
        while True:
            wait = max(0.0, network.next_event - time.monotonic())
            ready, _, _ = select.select(
                [orders, self._tun], [], [], None if wait == math.inf else wait
            )
            if (early := last_round + _TICK - time.monotonic()) > 0:
                time.sleep(early)
            now = last_round = time.monotonic()
            network.advance(now)
            if orders in ready:
                if not (text := os.read(orders, 2**16)):
                    return
                self._obey(now, text)
            self._take_packets(now)

    def _obey(self, now: float, text: bytes) -> None:
        *lines, self._unread = (self._unread + text).split(b"\n")
        for name, conditions in map(json.loads, lines):
            if name not in self._hops:
                self._hops[name] = Hop(self._network)
                self._ways.clear()
            self._hops[name].change(now, **conditions)

    def _take_packets(self, now: float) -> None:
        with suppress(BlockingIOError):
            for _ in range(_BATCH):
                data = os.read(self._tun, _LARGEST)
                if (way := self._ways.get(ends := data[IP + 12 : IP + 20])) is None:
                    way = self._ways[ends] = self._way(ends[:4], ends[4:])
                self._network.forward(now, Packet(data, way))

    def _way(self, source: bytes, target: bytes) -> tuple[Hop, ...]:
        out, back = f"out {socket.inet_ntoa(source)}", f"in {socket.inet_ntoa(target)}"
        names = out, f"{source[2]} {target[2]}", back
        return tuple(self._hops[name] for name in names if name in self._hops)


if __name__ == "__main__":
    with suppress(PermissionError):
        os.nice(-15)  # A wire does not wait for a core.
    line = DelayLine(sys.argv[1])
    print(flush=True)
    line.run()

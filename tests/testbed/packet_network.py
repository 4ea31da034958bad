"""Links that queue, pace, lose and delay IPv4 packets. No I/O, and time is an input.

A packet comes from a TUN device with its virtio header, so it may be a run of up to 64 KB of TCP
segments. A run stays whole, which is cheap, unless a loss, a full queue or a low rate cuts it up.
Rates, losses and queues count the frames that it stands for.
"""

import heapq
import math
import random
import struct
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

from tests.testbed.shaping import SHORT_QUEUE, STEEP, queue_limit

_VIRTIO = struct.Struct("=BBHHHH")
IP = _VIRTIO.size
"""Where a packet's IP header begins."""
_ETHERNET = 14
_FIN_AND_PUSH = 0x09
_LONGEST_TURN = 0.002
"""Seconds for which a run of segments may occupy a link."""


class Packet:
    __slots__ = ("_headers", "_segment", "data", "frames", "size", "way")

    def __init__(self, data: bytes, way: Sequence["Hop"]) -> None:
        self.data = data
        self.way = way
        """The hops that it has yet to enter."""
        self.frames = 1
        self.size = len(data) - IP + _ETHERNET
        if data[1]:
            tcp = IP + (data[IP] & 15) * 4
            self._headers = tcp + (data[tcp + 12] >> 4) * 4
            self._segment = _VIRTIO.unpack_from(data)[3]
            self.frames = -((self._headers - len(data)) // self._segment)
            self.size += (self.frames - 1) * (self._headers - IP + _ETHERNET)

    def frames_within(self, size: float) -> int:
        return self.frames if size >= self.size else int(size * self.frames / self.size)

    def part(self, first: int, end: int) -> "Packet":
        """The segments from `first` up to `end`, as a packet of their own."""
        if end - first == self.frames:
            return self
        head, skipped = bytearray(self.data[: self._headers]), first * self._segment
        payload = self.data[self._headers + skipped : self._headers + end * self._segment]
        tcp, length = IP + (head[IP] & 15) * 4, len(head) + len(payload)
        if end - first == 1:
            head[1] = 0
        if end < self.frames:
            head[tcp + 13] &= ~_FIN_AND_PUSH
        [sequence] = struct.unpack_from("!I", head, tcp + 4)
        struct.pack_into("!I", head, tcp + 4, (sequence + skipped) % 2**32)
        struct.pack_into("!H", head, IP + 2, length - IP)
        # A ones' complement sum of 16-bit words is a remainder by 0xFFFF. Of TCP's checksum the
        # kernel expects only the part that covers the addresses, the protocol and the length.
        struct.pack_into("!H", head, IP + 10, 0)
        struct.pack_into("!H", head, IP + 10, -int.from_bytes(head[IP:tcp]) % 0xFFFF)
        pseudo_header = int.from_bytes(head[IP + 12 : IP + 20]) + head[IP + 9] + length - tcp
        struct.pack_into("!H", head, tcp + 16, pseudo_header % 0xFFFF)
        return Packet(bytes(head) + payload, self.way)


class Network:
    """Carries packets along their ways, and gives those that get through to `deliver`."""

    def __init__(self, deliver: Callable[[bytes], object], seed: int = 0) -> None:
        self.random = random.Random(seed)
        self._deliver = deliver
        self._events: list[tuple[float, int, Callable, object]] = []
        self._order = count()

    @property
    def next_event(self) -> float:
        return self._events[0][0] if self._events else math.inf

    def call_at(self, time: float, action: Callable, argument: object) -> None:
        heapq.heappush(self._events, (time, next(self._order), action, argument))

    def advance(self, now: float) -> None:
        events = self._events
        while events and events[0][0] <= now:
            time, _, action, argument = heapq.heappop(events)
            action(time, argument)

    def forward(self, now: float, packet: Packet) -> None:
        if packet.way:
            hop, packet.way = packet.way[0], packet.way[1:]
            hop.enter(now, packet)
        else:
            self._deliver(packet.data)


class Hop:
    """One direction of a link or of an uplink: a queue, then the rate, the loss and the delay."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._rate = self._limit = math.inf
        self._delay = self._loss = self._jitter = self._peak = 0.0
        self._waiting: deque[Packet] = deque()
        self._backlog = 0
        self._sending: Packet | None = None
        self._unsent = self._since = 0.0
        """So many bytes of `_sending` were left at that time."""
        self._turn = 0
        self._until_loss = math.inf
        self._last_arrival = 0.0

    def change(
        self,
        now: float,
        rate: float,
        delay: float = 0.0,
        loss: float = 0.0,
        jitter: float = 0.0,
        queue: float | None = None,
    ) -> None:
        if self._sending and now > self._since:
            self._unsent = max(0.0, self._unsent - (now - self._since) * self._rate)
        if queue is None and (not rate or rate * STEEP < self._peak):
            self._waiting.clear()
            self._sending, self._backlog, self._peak = None, 0, 0.0
        self._rate, self._delay, self._jitter = rate, delay, jitter
        self._peak = max(self._peak, rate)
        self._limit = queue_limit(rate, queue or SHORT_QUEUE) if rate or queue else 0
        if loss != self._loss:
            self._loss = loss
            self._until_loss = self._draw_frames_until_loss()
        self._time_the_turn(now)

    def enter(self, now: float, packet: Packet) -> None:
        if self._rate == math.inf and not self._sending:
            self._propagate(now, packet)
        elif (fitting := packet.frames_within(self._limit - self._backlog)) > 0:
            self._waiting.append(packet := packet.part(0, fitting))
            self._backlog += packet.size
            if not self._sending:
                self._send_next(now)

    def _send_next(self, now: float) -> None:
        packet = self._waiting.popleft()
        self._backlog -= packet.size
        frames = max(1, packet.frames_within(self._rate * _LONGEST_TURN))
        if frames < packet.frames:
            self._waiting.appendleft(rest := packet.part(frames, packet.frames))
            self._backlog += rest.size
            packet = packet.part(0, frames)
        self._sending, self._unsent = packet, packet.size
        self._time_the_turn(now)

    def _time_the_turn(self, now: float) -> None:
        """Overrides the end that was reckoned at an earlier rate."""
        self._since = now
        self._turn += 1
        if self._sending and self._rate:
            self._network.call_at(now + self._unsent / self._rate, self._end_turn, self._turn)

    def _end_turn(self, now: float, turn: int) -> None:
        if turn == self._turn:
            packet, self._sending = self._sending, None
            self._propagate(now, packet)
            if self._waiting:
                self._send_next(now)

    def _propagate(self, now: float, packet: Packet) -> None:
        network, first = self._network, 0
        arrival = now + self._delay + self._jitter * network.random.random()
        arrival = self._last_arrival = max(arrival, self._last_arrival)
        while first < packet.frames:
            end = min(first + self._until_loss, packet.frames)
            if end > first:
                network.call_at(arrival, network.forward, packet.part(first, end))
            if end < packet.frames:
                self._until_loss = self._draw_frames_until_loss()
            else:
                self._until_loss -= end - first
            first = end + 1

    def _draw_frames_until_loss(self) -> float:
        if not self._loss:
            return math.inf
        return int(self._network.random.expovariate(-math.log1p(-self._loss)))

"""What the kernels and the networks between them do: connections that keep order, but not time."""

import errno
import math
from collections import Counter, deque
from dataclasses import dataclass
from enum import Enum

from streamgrid.transport.security.tls import Guest

LABELS = {"pool": "all"}
"""Of every worker and task, since no guest is given a task that has none."""
RELAY_LABELS = {"pool": "relays"}
"""Of the workers that only relay."""
LOOPBACK, ANYWHERE = "127.0.0.1", "0.0.0.0"
_LOCAL_BUFFER = 2**17
_SEGMENT = 1400


class Flag(Enum):
    """A segment that carries no data."""

    OPEN = "open"
    OPENED = "opened"
    END = "end"
    RESET = "reset"


@dataclass
class Link:
    """One direction between two hosts, or both directions of an uplink."""

    latency: float
    rate: float
    cut_until: float = 0.0
    slow_until: float = 0.0
    slowdown: float = 1.0
    unplugged_until: float = 0.0
    """Unlike a cut, this shows on the uplink's host."""


class Network:
    def __init__(self, loop, random):
        self.loop, self.random = loop, random
        self.ports = {}
        self.uplinks = {}
        """By host and device. The address of one is HOST.DEVICE."""
        self.guests = {}
        """The hosts that have only a worker token, each with the labels that it vouches for."""
        self.behind_nat = {}
        """The hosts that no other can dial, each with whether it will "drop" or "refuse" a try."""
        self._readdressed = Counter()
        self._buffer = random.choice([2**11, 2**13, 2**16])
        self._latency = random.choice([0.001, 0.02, 0.1])
        self._links = {}
        self._dialled = []

    def link(self, source, target):
        if (source, target) not in self._links:
            latency = self.random.uniform(0.1, 1) * (1e-3 if source == target else self._latency)
            rate = 1e9 if source == target else self.random.choice([1e5, 1e6, 1e8])
            self._links[source, target] = Link(latency, rate)
        return self._links[source, target]

    def add_uplink(self, host, device):
        latency = self.random.uniform(0, self._latency)
        self.uplinks[host, device] = Link(latency, self.random.choice([2e4, 1e6]))

    def address_of(self, host):
        """It is HOST at first, and then HOST.1, HOST.2 and so on."""
        return f"{host}.{count}" if (count := self._readdressed[host]) else host

    def readdress(self, host):
        """Nothing more arrives at the old address or from it, and no connection is told."""
        old = self.address_of(host)
        self._readdressed[host] += 1
        for end in self.ends_on(host):
            if end.ip == old:
                end.severed = end.peer.severed = True

    def is_withdrawn(self, ip):
        host, _, suffix = ip.partition(".")
        is_plain = ip not in (LOOPBACK, ANYWHERE) and (not suffix or suffix.isdigit())
        return is_plain and ip != self.address_of(host)

    def certificate_of(self, host):
        terms = Guest(host, host, self.guests.get(host, {})).terms
        subject = [("userId", host), ("pseudonym", host), ("description", terms)]
        return {"subject": [subject] if host in self.guests else []}

    def pair(self, source, target):
        buffer = _LOCAL_BUFFER if source == target else self._buffer
        near, far = End(self, source, target, buffer), End(self, target, source, buffer)
        near.peer, far.peer = far, near
        return near, far

    def dial(self, source, device, address):
        host, _, far_device = (source if address[0] == LOOPBACK else address[0]).partition(".")
        near, far = self.pair(source, host)
        far.address, far.ip = (host, address[1]), address[0]
        near.ip = LOOPBACK if far.ip == LOOPBACK else self.address_of(source)
        if host != source:
            near.device = device
            far.device = far_device if (host, far_device) in self.uplinks else None
            for end in (near, far):
                if end.device:
                    near.links.append(uplink := self.uplinks[end.address[0], end.device])
                    far.links.append(uplink)
        wall = self.behind_nat.get(host) if host != source else None
        near.severed = wall == "drop" or self.is_withdrawn(far.ip)
        far.closed = wall == "refuse"
        near.transmit(Flag.OPEN)
        self._dialled.append(near)
        return near

    def connections(self):
        """The dialling end of each that is open."""
        return [end for end in self._dialled if end.holders and not end.error]

    def ends_on(self, host):
        ends = (end for near in self._dialled for end in (near, near.peer))
        return [end for end in ends if end.address[0] == host]


class Resource:
    """What a descriptor refers to. It is closed when the last descriptor is."""

    def __init__(self):
        self.holders = []

    def notify(self):
        for holder in self.holders:
            holder.poll()


class Port(Resource):
    def __init__(self, network, address, device=None, ip=ANYWHERE):
        super().__init__()
        self.ip = ip
        self._key = address, device
        if self._key in network.ports:
            raise OSError(errno.EADDRINUSE, "")
        network.ports[self._key] = self
        self.address = address
        self.backlog = deque()
        self._network = network

    @property
    def readable(self):
        return bool(self.backlog)

    def close(self):
        del self._network.ports[self._key]
        for end in self.backlog:
            end.close()


class End(Resource):
    """One end of a connection, with whatever it has sent that is still on the way."""

    peer: "End"

    def __init__(self, network, host, remote_host, buffer):
        super().__init__()
        self.address = host, 0
        self.ip = host
        self.device = None
        self.links = [network.link(host, remote_host)]
        """All that its segments cross."""
        self.arrived = 0
        self.opened = self.ended = self.closed = False
        self.error = None
        self.resets_on_close = False
        self._vanished = False
        self.severed = False
        """Nothing that it sends will ever arrive, as when a firewall forgets the connection."""
        self.passed = deque()
        """Descriptors that were sent along with the data."""
        self._network = network
        self._room = buffer
        self._received = bytearray()
        self._in_flight = deque()

    @property
    def readable(self):
        return bool(self._received or self.ended or self.error)

    @property
    def writable(self):
        return bool(self._room or self.error)

    @property
    def is_sending(self):
        return bool(self._in_flight)

    @property
    def answered(self):
        return bool(self.opened or self.error)

    def send(self, data):
        if self.error:
            raise OSError(self.error, "")
        if not self._room:
            raise BlockingIOError
        data = bytes(data[: self._room])
        self._room -= len(data)
        if len(data) > _SEGMENT:
            cut = self._network.random.randrange(1, len(data))
            self.transmit(data[:cut])
            self.transmit(data[cut:])
        else:
            self.transmit(data)
        return len(data)

    def peek(self, size):
        return bytes(self._received[:size])

    def receive(self, size):
        if not self.readable:
            raise BlockingIOError
        if self.error and not self._received:
            raise OSError(self.error, "")
        data = bytes(self._received[:size])
        del self._received[:size]
        self.peer._room += len(data)
        self.peer.notify()
        return data

    def close(self):
        self.closed = True
        for descriptor in self.passed:
            descriptor.close()
        if self._vanished:
            return
        if self.resets_on_close or self._received:
            for _ in range(self._network.random.randint(0, len(self._in_flight))):
                self._in_flight.pop()  # it had yet to leave this host
            self.transmit(Flag.RESET)
        else:
            self.transmit(Flag.END)

    def vanish(self):
        """Has it close without a word. The peer finds out when it next sends."""
        self._vanished = True

    def reset(self):
        self.error = self.error or errno.ECONNRESET
        self._in_flight.clear()
        self.notify()

    def transmit(self, segment):
        now, latency, rate = self._network.loop.now, 0.0, math.inf
        for link in self.links:
            slowdown = link.slowdown if now < link.slow_until else 1.0
            latency, rate = latency + link.latency * slowdown, min(rate, link.rate / slowdown)
        latency = min(latency, 2.0) * (1 + self._network.random.random())
        ahead = self._in_flight[-1][0] if self._in_flight else -math.inf
        size = len(segment) if isinstance(segment, bytes) else 0
        due = max(ahead, now + latency) + size / rate
        self._in_flight.append((due, segment))
        if len(self._in_flight) == 1:
            self._deliver_at(due)

    def _deliver_at(self, when):
        loop = self._network.loop
        loop.call_at(when, self._deliver, context=loop.kernel)

    def _deliver(self):
        now = self._network.loop.now
        while self._in_flight and not self.severed:
            due, segment = self._in_flight[0]
            for link in self.links:
                if now < link.cut_until:  # each connection retransmits in its own time
                    due = link.cut_until + self._network.random.random()
            if now < due:
                self._deliver_at(due)
                return
            self._in_flight.popleft()
            self.peer._arrive(segment)

    def _arrive(self, segment):
        if segment is Flag.RESET:
            self.reset()
        elif self.closed or self.error:
            self.transmit(Flag.RESET)
        elif segment is Flag.OPEN:
            self._answer()
        elif segment is Flag.OPENED:
            self.opened = True
        elif segment is Flag.END:
            self.ended = True
        else:
            self._received += segment
            self.arrived += len(segment)
        self.notify()

    def _answer(self):
        ports = self._network.ports
        port = ports.get((self.address, self.device)) or ports.get((self.address, None))
        if port and port.ip in (ANYWHERE, self.ip):
            self.transmit(Flag.OPENED)
            port.backlog.append(self)
            port.notify()
        else:
            self.transmit(Flag.RESET)

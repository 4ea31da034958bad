"""Two BondMachines, joined by links in virtual time."""

import math
from collections import deque
from random import Random

from streamgrid.protocol.frames import FrameParser
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.transport.multipath.machine import BondMachine
from streamgrid.transport.multipath.path import PathKey
from streamgrid.transport.multipath.stream import INITIAL_CREDIT

CAPACITY = 2 * INITIAL_CREDIT
STEP = 0.005


class End:
    def __init__(self):
        self.machine = BondMachine(CAPACITY, 0.0)
        self.written, self.received = bytearray(), bytearray()
        self.is_taking = True
        self.allowance = None
        """The bytes that it may send in each step."""

    def write(self, size):
        data = Random(len(self.written)).randbytes(size)
        self.written += data
        self.machine.outgoing.write(data)


class Bottleneck:
    """A queue that several lanes share."""

    def __init__(self, rate):
        self.rate, self.free_at = rate, 0.0

    def pass_through(self, size, now):
        self.free_at = max(self.free_at, now) + size / self.rate
        return self.free_at


class Lane:
    """One direction of a connection. Its bytes arrive in order, and with no regard for frames."""

    def __init__(self, reader, subflow, rate, delay):
        self.reader, self.subflow, self.rate, self.delay = reader, subflow, rate, delay
        self.is_silent, self.bottleneck = False, None
        self.parser, self.read = FrameParser(), 0
        self._travelling, self._due = deque(), bytearray()

    def put(self, frames, now):
        for frame in frames:
            left = self.bottleneck.pass_through(frame.size, now) if self.bottleneck else now
            self._travelling.append((left + self.delay, frame.header + frame.payload))

    def step(self, now):
        while self._travelling and self._travelling[0][0] <= now:
            self._due += self._travelling.popleft()[1]
        machine, room = self.reader.machine, 0 if self.is_silent else round(self.rate * STEP)
        while count := min(room, len(self._due), len(buffer := self.parser.buffer())):
            buffer[:count] = self._due[:count]
            del self._due[:count]
            room, self.read = room - count, self.read + count
            for frame in self.parser.advance(count):
                self.reader.received += b"".join(machine.receive(self.subflow, frame, now))
            machine.note_read(self.subflow, self.read, now, mid_frame=self.parser.partial > 0)


class Wire:
    def __init__(self, path, forth, back):
        self.path = path
        """As the near end has it."""
        self.forth, self.back = self.lanes = forth, back

    def silence(self, is_silent=True):
        self.forth.is_silent = self.back.is_silent = is_silent


class Network:
    def __init__(self):
        self.now = 0.0
        self.near, self.far = self.ends = End(), End()
        self.wires = []

    @property
    def has_delivered(self):
        return self.far.received == self.near.written and self.near.received == self.far.written

    def connect(self, device, rate=1e6, delay=0.01):
        """Each device is a free uplink, so its path carries data from the start."""
        return self.connect_by(Path("far:1", uplink=Uplink(device)), rate, delay)

    def connect_by(self, path, rate=1e6, delay=0.01, bottleneck=None):
        lanes = []
        for end in (self.far, self.near):
            subflow = end.machine.add(PathKey(path, end is self.near), None, 0, self.now)
            lanes.append(Lane(end, subflow, rate, delay))
        lanes[0].bottleneck = bottleneck
        self.wires.append(wire := Wire(self.near.machine.paths[PathKey(path, True)], *lanes))
        return wire

    def kill(self, wire):
        self.wires.remove(wire)
        for lane in wire.lanes:
            lane.reader.machine.remove(lane.subflow, "reset", self.now)

    def run(self, seconds):
        deadline = self.now + seconds
        self.run_until(lambda: self.now >= deadline, within=math.inf)

    def run_until(self, condition, within=60.0):
        deadline = self.now + within
        while not condition():
            assert self.now < deadline, "the bond has stalled"
            self._step()

    def deliver(self, within=60.0):
        self.run_until(lambda: self.has_delivered, within)

    def _step(self):
        self.now += STEP
        for end in self.ends:
            machine = end.machine
            machine.make_room(0 if end.is_taking else len(end.received), self.now)
            silent = machine.tick(self.now) if machine.wake_at <= self.now else []
            frames = machine.transmit(self.now, end.allowance)
            for wire in list(self.wires):
                inward, outward = wire.lanes if end is self.far else reversed(wire.lanes)
                outward.put(frames.get(inward.subflow, ()), self.now)
                if inward.subflow in silent:
                    self.kill(wire)
        for wire in self.wires:
            for lane in wire.lanes:
                lane.step(self.now)

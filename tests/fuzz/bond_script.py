"""Reads any bytes as what a faulty peer does to one end of a bond."""

import math
import struct
from contextlib import suppress
from enum import IntEnum

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import Frame, Kind, Receipt
from streamgrid.protocol.paths import Path, Uplink
from streamgrid.transport.multipath.machine import BondMachine
from streamgrid.transport.multipath.path import PathKey
from streamgrid.transport.multipath.stream import INITIAL_CREDIT

STEP = struct.Struct("!BBHH")
"""An action, the connection that it is on, and two numbers."""

_PATHS = [
    Path("b:1", uplink=Uplink("fibre")),
    Path("b:1", uplink=Uplink("starlink")),
    Path("b:1", uplink=Uplink("lte", metered=True)),
    Path("b:1", "relay"),
]
_TEXT = bytes(range(251)) * (2 * INITIAL_CREDIT // 251)
"""Both streams are this, so a byte can be checked wherever it turns up."""
_MOST_STEPS = 200


class Action(IntEnum):
    CONNECT = 0
    RESET = 1
    WRITE = 2
    WAIT = 3
    PIECE = 4
    RECEIPT = 5
    WIDTH = 6


def bond_holds(data):
    """It refuses the peer, or it passes on the right bytes within its credit and keeps going."""
    end, steps = _End(), data[: len(data) - len(data) % STEP.size]
    with suppress(ProtocolError):
        for code, *arguments in STEP.iter_unpack(steps[: _MOST_STEPS * STEP.size]):
            end.undergo(Action(code % len(Action)), *arguments)
            end.respond()


class _End:
    def __init__(self):
        self._now = 1000.0
        self._machine = BondMachine(INITIAL_CREDIT, self._now)
        self._bytes_read = {}
        self._written = self._delivered = 0

    def undergo(self, action, which, first, second):
        machine, subflows = self._machine, list(self._bytes_read)
        subflow = subflows[which % len(subflows)] if subflows else None
        match action:
            case Action.CONNECT:
                key = PathKey(_PATHS[which % len(_PATHS)], dialled_here=first % 2 == 0)
                self._bytes_read[machine.add(key, None, 0, self._now)] = 0
            case Action.WRITE:
                machine.outgoing.write(text := _TEXT[self._written : self._written + 4 * first])
                self._written += len(text)
            case Action.WAIT:
                self._now += first / 1e4 + second / 1e9
            case Action.RESET if subflow:
                self._remove(subflow)
            case Action.PIECE if subflow:
                start = first << (which // 32)
                self._receive(subflow, Frame(Kind.PIECE, start, _TEXT[start : start + second]))
            case Action.RECEIPT if subflow:
                read = subflow.acknowledged + first % (subflow.sent - subflow.acknowledged + 2)
                receipt = Receipt(
                    second % (machine.outgoing.sent + 2), second**2, which / 100, first
                )
                self._receive(subflow, Frame(Kind.RECEIPT, read, receipt.pack()))
            case Action.WIDTH if subflow:
                self._receive(subflow, Frame(Kind.WIDTH, first << (second % 48)))

    def respond(self):
        machine, now = self._machine, self._now
        silent = machine.tick(now)
        for frames in machine.transmit(now).values():
            for frame in frames:
                if frame.kind is Kind.PIECE:
                    assert _TEXT.startswith(frame.payload, frame.number)
        for subflow in silent:
            self._remove(subflow)
        assert self._delivered + machine.incoming.held <= INITIAL_CREDIT
        assert math.isfinite(machine.wake_at)
        assert 0 <= machine.horizon < math.inf
        assert machine.wants_more or machine.outgoing.backlog
        for path in machine.paths.values():
            assert 0 <= path.status(now).flow < math.inf

    def _receive(self, subflow, frame):
        for data in self._machine.receive(subflow, frame, self._now):
            assert _TEXT.startswith(data, self._delivered)
            self._delivered += len(data)
        self._bytes_read[subflow] += frame.size
        self._machine.note_read(subflow, self._bytes_read[subflow], self._now, mid_frame=False)

    def _remove(self, subflow):
        del self._bytes_read[subflow]
        self._machine.remove(subflow, "reset", self._now)

"""Bonds in miniature, and what must hold of them.

A channel that loses its bond opens another and goes on, which would hide most defects of a bond.
So each bond is checked by itself, frame by frame.
"""

import sys
from collections import defaultdict, deque

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import Kind
from streamgrid.transport.multipath import machine, stream, subflow
from streamgrid.transport.multipath.bond import Bond
from streamgrid.transport.multipath.bonds import Bonds
from streamgrid.transport.multipath.path import BondedPath
from streamgrid.transport.multipath.path_choice import PathChoice
from tests.simulation.checks import observed


def install(world, patch):
    """Scales bonds so that a few records fill a path. Returns the bytes that one may hold."""
    random = world.random
    piece, capacity = random.choice([2**7, 2**8, 2**9]), random.choice([2**10, 2**12, 2**15])
    for module, name, value in [
        (subflow, "MIN_PIECE", piece),
        (subflow, "MAX_PIECE", 4 * piece),
        (subflow, "INITIAL_WINDOW", 2 * piece),
        (machine, "MIN_BACKLOG", 2**11),
        (subflow, "RECEIPT_FOR", 4 * piece),
        (machine, "RECEIPT_FOR", 4 * piece),
        (stream, "INITIAL_CREDIT", 2**10),
        (stream, "_LARGE", 2**10),
    ]:
        patch.setattr(module, name, value)
    create = Bonds.__init__
    patch.setattr(Bonds, "__init__", lambda bonds, _, *rest: create(bonds, capacity, *rest))
    _cut_unevenly(random, patch)
    if random.random() < 0.6:
        patch.setattr(PathChoice, "choose", observed(PathChoice.choose, _use_every_path))
    if random.random() < 0.25:
        _vary_widths(random, patch)
    return capacity


def _cut_unevenly(random, patch):
    """Left alone, pieces overlap only in a close race between two paths of unequal rates."""
    cut_lost = stream.SendStream.cut_lost

    def cut_in_two(outgoing, size):
        piece = cut_lost(outgoing, size)
        if len(piece.data) < 3 or random.random() < 0.5:
            return piece
        start, stop = sorted(random.sample(range(piece.start + 1, piece.stop), 2))
        outgoing.requeue(piece.between(start, piece.stop))
        return piece.between(piece.start, stop)

    patch.setattr(stream.SendStream, "cut_lost", cut_in_two)


def _use_every_path(_, paths, now):
    """No choice of paths may lose a byte, and few streams here last long enough to earn a relay."""
    for path in paths:
        if path.works:
            path.standby = None


def _vary_widths(random, patch):
    """The simulated network loses no packets, so no path would get a second connection."""

    def vary(path, *_):
        if random.random() < (0.5 if path.width == 1 else 0.05):
            path.width = random.randint(1, 3)

    patch.setattr(BondedPath, "tick", observed(BondedPath.tick, vary))


class BondChecks:
    def __init__(self, world, patch, capacity):
        self._world = world
        self._capacity = capacity
        self._on_the_way = defaultdict(deque)
        """The frames that each bond was given, and that its far end has yet to deliver."""
        for cls, method, observer in [
            (Bond, "add", self._on_connection),
            (Bond, "_transmit", self._on_transmit),
            (Bond, "_hang_up", self._on_end),
            (machine.BondMachine, "receive", self._on_receive),
            (stream.SendStream, "cut_lost", lambda *_: world.count("piece sent again")),
            (stream.SendStream, "cut_new", lambda *_: world.count("piece sent")),
        ]:
            patch.setattr(cls, method, observed(getattr(cls, method), observer))
        patch.setattr(Bond, "_deliver", self._compared(Bond._deliver))
        patch.setattr(stream.ReceiveStream, "receive", self._measured(stream.ReceiveStream.receive))

    def _on_connection(self, bond, connection, key, _):
        path, world = bond.machine.paths[key], self._world
        if key.dialled_here:
            ways = key.path.uplink and key.path.uplink.device, key.path.relay, key.path.address
            world.note("bond connected", " ".join([bond.name[:4], *filter(None, ways)]))
            world.tally["path with several connections"] += len(path.subflows) > 1

    def _on_transmit(self, bond, frames):
        self._on_the_way[bond.name] += frames

    def _on_end(self, bond):
        if isinstance(error := sys.exception(), ProtocolError):
            self._world.require(False, f"no needless failure: a bond broke: {error}")

    def _on_receive(self, bond_machine, flow, frame, _):
        if frame.kind is Kind.PIECE and frame.payload:
            path = bond_machine._inbound[flow].path
            if path.relayed:
                self._world.count("piece relayed")
            if path.uplink or path.far_uplink:
                self._world.count("piece by an uplink")

    def _compared(self, deliver):
        def compared(bond, frame):
            sent = self._on_the_way[bond.far_name]
            expected = sent.popleft() if sent else None
            self._world.require(
                expected and (frame.header, frame.payload) == (expected.header, expected.payload),
                "exactly once: a bond delivered a frame that was not the next to be sent",
            )
            deliver(bond, frame)

        return compared

    def _measured(self, receive):
        def measured(incoming, piece):
            world, before = self._world, incoming.arrived + incoming.held
            world.tally["piece out of order"] += piece.start > incoming.arrived
            ready = receive(incoming, piece)
            new = incoming.arrived + incoming.held - before
            world.tally["piece arrived twice"] += new == 0
            world.tally["piece partly new"] += 0 < new < len(piece.data)
            world.tally["credit used up"] += piece.stop == incoming.limit
            held = sum(len(each.data) for each in incoming._ahead)
            world.require(held <= self._capacity, f"bounded: a reorder buffer holds {held} bytes")
            return ready

        return measured

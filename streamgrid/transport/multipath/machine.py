"""One end of a bond, as a state machine. No I/O, and no clock.

It is told of connections, of the frames that they bring, and of the time. `transmit` says which
frames to send on which connection. Each piece goes where it will arrive first, and goes again
elsewhere if it is overdue while other connections answer. So a bond needs no connection in
particular, and loses nothing while it has none.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import Frame, Kind, Receipt
from streamgrid.protocol.paths import Uplink
from streamgrid.transport.averages import DutyCycle
from streamgrid.transport.multipath.path import MAX_CONNECTIONS, BondedPath, PathKey
from streamgrid.transport.multipath.path_choice import PathChoice
from streamgrid.transport.multipath.stream import Buffer, Piece, ReceiveStream, SendStream
from streamgrid.transport.multipath.subflow import MIN_PIECE, RECEIPT_DELAY, RECEIPT_FOR, Subflow

SILENCE = 10.0
"""A connection that has brought nothing for this many seconds is given up."""
MIN_BACKLOG = 256 * 2**10
BUSY_TICK, IDLE_TICK = 0.05, 1.0
_PING_AFTER, _STANDBY_PING_AFTER = 0.9, 4.0
_RESEND_EVERY = 0.02
_TAKEOVER = 0.1
"""The seconds that pass before other paths step in for one that has stopped."""
_FAR_FASTER = 5
_MAX_PATHS = 64
_MOSTLY = 0.5


@dataclass
class _Inbound:
    """What one connection has brought, and whether the peer has been told."""

    path: BondedPath
    read: int = 0
    read_at: float = 0.0
    told: int = 0
    tell_at: float = math.inf
    far_reordered: int = 0


class BondMachine:
    def __init__(self, capacity: int, now: float) -> None:
        """`capacity` is the most bytes to hold that are out of order or not yet taken."""
        self.paths: dict[PathKey, BondedPath] = {}
        self.outgoing, self.incoming = SendStream(), ReceiveStream()
        self.awaits_allowance = False
        """The latest `transmit` would have sent more, had it been allowed to."""
        self._throttled = DutyCycle(memory=0.25)
        self._capacity = capacity
        self._inbound: dict[Subflow, _Inbound] = {}
        self._choice = PathChoice()
        self._active: list[BondedPath] = []
        """The paths that carry data, the cheapest first."""
        self._control: list[tuple[Subflow, Frame]] = []
        self._widths_asked: dict[BondedPath, int] = {}
        self._limit_told = self.incoming.limit
        self._ticked_at = now
        self.make_room(0, now)

    # Questions.

    @property
    def horizon(self) -> float:
        """For how long the bond must be able to send before any of it has to be taken."""
        longest = max((path.delay.horizon for path in self._active), default=0.0)
        return longest + _TAKEOVER * (len(self._active) > 1)

    @property
    def round_trip(self) -> float | None:
        delays = (path.delay for path in self._active)
        return min((delay.shortest for delay in delays if delay.is_known), default=None)

    @property
    def wants_more(self) -> bool:
        """With too small a backlog, it would never pay to give a slow path a piece."""
        backlog = self.outgoing.backlog
        return backlog < MIN_BACKLOG or backlog < self.horizon * sum(
            subflow.rate for subflow in self._senders()
        )

    @property
    def wake_at(self) -> float:
        """When `tick` and `transmit` are next to be called, if nothing happens before."""
        wake_at = self._tick_at
        for inbound in self._inbound.values():
            wake_at = min(wake_at, inbound.tell_at)
        return wake_at

    def is_silent(self, now: float) -> bool:
        """Whether every connection has been asked, and the answer on each is long overdue."""
        if not self._inbound:
            return False
        heard_at = max(each.read_at for each in self._inbound.values())
        return all(subflow.is_unanswered(heard_at, now) for subflow in self._inbound)

    def is_throttled(self, now: float) -> bool:
        """Whether it has lately been the allowance that held the data back, and not the paths."""
        return self._throttled.share(now) > _MOSTLY

    def is_redundant(self, path: BondedPath) -> bool:
        return any(other.stands_in_for(path) for other in self.paths.values())

    # Events.

    def path(self, key: PathKey, now: float) -> BondedPath:
        if key not in self.paths:
            unused = [old for old, path in self.paths.items() if not path.subflows]
            if len(self.paths) >= _MAX_PATHS and unused:
                self._widths_asked.pop(self.paths.pop(unused[0]), None)
            self.paths[key] = BondedPath(key, now)
        return self.paths[key]

    def add(self, key: PathKey, uplink: Uplink | None, already_sent: int, now: float) -> Subflow:
        """Takes a new connection, which was accepted on `uplink`."""
        path = self.path(key, now)
        path.set_accepting_uplink(uplink)
        subflow = path.add(already_sent, now)
        self._inbound[subflow] = _Inbound(path)
        self._ping(subflow, now)
        self._choose_paths(now)
        return subflow

    def remove(self, subflow: Subflow, reason: str, now: float) -> None:
        path = self._inbound.pop(subflow).path
        path.subflows.remove(subflow)
        path.error = reason
        self._widths_asked.pop(path, None)
        self._control = [each for each in self._control if each[0] is not subflow]
        for piece in subflow.overdue(math.inf):
            self.outgoing.requeue(piece)
        self._choose_paths(now)

    def receive(self, subflow: Subflow, frame: Frame, now: float) -> list[Buffer]:
        """Returns the bytes of the stream that the frame has brought into order."""
        inbound = self._inbound[subflow]
        if frame.kind is Kind.PIECE:
            inbound.tell_at = min(inbound.tell_at, now + RECEIPT_DELAY if frame.payload else now)
            return (
                self.incoming.receive(Piece(frame.number, frame.payload)) if frame.payload else []
            )
        if frame.kind is Kind.RECEIPT:
            self._acknowledge(subflow, frame.number, Receipt.unpack(frame.payload), now)
        elif frame.kind is Kind.WIDTH:
            inbound.path.width_asked = min(max(frame.number, 1), MAX_CONNECTIONS)
        else:
            raise ProtocolError(f"a bond got an unexpected {frame.kind.name} frame")
        return []

    def note_read(self, subflow: Subflow, total: int, now: float, *, mid_frame: bool) -> None:
        """Takes the count of bytes read from a connection, once their frames have been received."""
        inbound = self._inbound[subflow]
        inbound.read, inbound.read_at, subflow.silent_for = total, now, 0.0
        if mid_frame:
            inbound.tell_at = min(inbound.tell_at, now + RECEIPT_DELAY)
        if total - inbound.told >= RECEIPT_FOR:
            inbound.tell_at = now

    def make_room(self, untaken: int, now: float) -> None:
        """Takes the number of bytes that are in order, and still take up room."""
        incoming = self.incoming
        incoming.limit = max(incoming.limit, incoming.arrived + self._capacity - untaken)
        if incoming.limit - self._limit_told > self._capacity / 4 and self._inbound:
            max(self._inbound.values(), key=lambda each: each.read_at).tell_at = now

    def tick(self, now: float) -> list[Subflow]:
        """Returns the connections that have been silent for too long."""
        if now < self._tick_at:
            return []
        # A stall of our own process is not held against the peer.
        elapsed, self._ticked_at = min(now - self._ticked_at, IDLE_TICK), now
        for subflow, inbound in self._inbound.items():
            subflow.silent_for += elapsed
            if subflow.silent_for > (_STANDBY_PING_AFTER if inbound.path.standby else _PING_AFTER):
                self._ping(subflow, now)
            if subflow.due_at <= now:
                self._suspect(subflow, now)
        if len(self._inbound) > 1:
            self._resend_lagging(now)
        total = sum(subflow.rate for subflow in self._senders())
        for subflow in self._senders():
            subflow.share = subflow.rate / total if total else 1.0
        for path in self.paths.values():
            path.tick(now)
            self._ask_for_width(path)
        self._choose_paths(now)
        return [subflow for subflow in self._inbound if subflow.silent_for >= SILENCE]

    # Instructions.

    def transmit(self, now: float, allowance: int | None = None) -> dict[Subflow, list[Frame]]:
        """Sends about `allowance` bytes of the stream at most. Receipts and pings need none."""
        frames: dict[Subflow, list[Frame]] = {}
        for subflow, frame in self._control:
            frames.setdefault(subflow, []).append(frame)
        self._control.clear()
        left = sys.maxsize if allowance is None else allowance
        while (chosen := self._next_carrier()) and left > 0:
            subflow, is_resend = chosen
            piece = self._cut(subflow, min(subflow.piece_size, max(left, MIN_PIECE)), is_resend)
            subflow.send(piece, now)
            frames.setdefault(subflow, []).append(Frame(Kind.PIECE, piece.start, piece.data))
            left -= len(piece.data)
        self.awaits_allowance = chosen is not None
        self._note_fullness(now)
        for subflow, inbound in self._inbound.items():
            if inbound.tell_at <= now or (inbound.tell_at < math.inf and subflow in frames):
                if subflow.writable:
                    frames.setdefault(subflow, []).append(self._receipt(subflow, inbound, now))
                else:  # so that a peer that does not read is owed only one
                    inbound.tell_at = now + BUSY_TICK
        return frames

    # Sending.

    def _senders(self) -> Iterator[Subflow]:
        for path in self._active:
            yield from path.senders

    def _next_carrier(self) -> tuple[Subflow, bool] | None:
        """Returns the connection for the next piece, and whether that piece is a lost one."""
        if self.outgoing.has_lost and (subflow := self._carrier_for_lost()):
            return subflow, True
        if self.outgoing.has_new and (subflow := self._carrier_for_new()):
            return subflow, False
        return None

    def _cut(self, subflow: Subflow, size: int, is_resend: bool) -> Piece:
        piece = self.outgoing.cut_lost(size) if is_resend else self.outgoing.cut_new(size)
        path = self._inbound[subflow].path
        path.bytes_sent += len(piece.data)
        path.bytes_resent += is_resend * len(piece.data)
        return piece

    def _carrier_for_lost(self) -> Subflow | None:
        """A connection that is late might be given the very bytes that it is late with."""
        free = (each for each in self._senders() if each.has_room and not each.is_late)
        return min(free, key=Subflow.arrival, default=None)

    def _carrier_for_new(self) -> Subflow | None:
        """Cheaper paths are filled first. Among equals, a piece goes where it will arrive first."""
        rivals: list[Subflow] = []
        for path, following in zip(self._active, [*self._active[1:], None], strict=False):
            rivals += path.senders
            if following and following.cost == path.cost:
                continue
            best = min(
                (each for each in rivals if each.has_room), key=Subflow.arrival, default=None
            )
            if best and self._is_worthwhile(best, rivals):
                return best
        return None

    def _is_worthwhile(self, subflow: Subflow, rivals: list[Subflow]) -> bool:
        """It is not, if faster connections would deliver the whole backlog before this piece."""
        arrival = subflow.arrival()
        sooner = sum(each.rate * max(0.0, arrival - each.arrival()) for each in rivals)
        return sooner <= self.outgoing.backlog

    def _note_fullness(self, now: float) -> None:
        self._throttled.set(self.awaits_allowance, now)
        self._choice.waiting.set(self.outgoing.has_new and not self.awaits_allowance, now)
        for path in self._active:
            free = [each for each in path.senders if each.has_room]
            path.full.set(2 * len(free) < path.width, now)
            for subflow in free:
                subflow.note_starved()

    def _acknowledge(self, subflow: Subflow, total: int, receipt: Receipt, now: float) -> None:
        inbound, was_stalled, before = self._inbound[subflow], subflow.stalled, subflow.in_flight
        self.outgoing.acknowledge(receipt.arrived, receipt.limit)
        carried_data = subflow.carries_data
        for flight in subflow.acknowledge(total, receipt.held_for, now):
            if flight.requeued:
                self.outgoing.withdraw(flight.piece)
        inbound.path.delivered.total += carried_data * (before - subflow.in_flight)
        if receipt.reordered != inbound.far_reordered:
            inbound.far_reordered = receipt.reordered
            inbound.path.note_far_loss(now)
        if was_stalled and not subflow.stalled:
            self._choose_paths(now)

    def _receipt(self, subflow: Subflow, inbound: _Inbound, now: float) -> Frame:
        reordered = subflow.health.reordered if subflow.health else 0
        stream = self.incoming
        receipt = Receipt(stream.arrived, stream.limit, now - inbound.read_at, reordered)
        inbound.told, inbound.tell_at, self._limit_told = inbound.read, math.inf, stream.limit
        frame = Frame(Kind.RECEIPT, inbound.read, receipt.pack())
        subflow.sent += frame.size
        return frame

    # Watching over the connections.

    @property
    def _tick_at(self) -> float:
        is_busy = self.outgoing.backlog or self._choice.is_measuring
        due_at = math.inf
        for subflow in self._inbound:
            is_busy = is_busy or subflow.in_flight > RECEIPT_FOR
            if subflow.flights and len(self._inbound) > 1:
                due_at = min(due_at, subflow.due_at)
        overdue_for = self._ticked_at - due_at
        until_due = max(-overdue_for, overdue_for / 4, _RESEND_EVERY)
        return self._ticked_at + min(BUSY_TICK if is_busy else IDLE_TICK, until_due)

    def _suspect(self, subflow: Subflow, now: float) -> None:
        """If no connection answers, the peer is busy or cut off, and sending again is no use."""
        due_at = subflow.due_at
        others = [each for each in self._inbound if each is not subflow]
        if any(each.progressed_at >= due_at and each.due_at > now for each in others):
            for piece in subflow.overdue(now):
                self.outgoing.requeue(piece)
        else:
            for other in others:
                self._ping(other, now)

    def _resend_lagging(self, now: float) -> None:
        """One slow piece may be what the whole stream is waiting for.

        Sending it again costs nothing where there is room to spare, and little where the rest of
        the bond is far faster than the connection that has it.
        """
        prompt = [each for each in self._senders() if each.is_prompt(now)]
        free = [] if self.outgoing.has_new else [each for each in prompt if each.has_room]
        for subflow in self._inbound:
            if not subflow.flights:
                continue
            elsewhere = sum(each.rate for each in prompt if each.delay is not subflow.delay)
            others = [each for each in free if each is not subflow]
            is_cheap = elsewhere > _FAR_FASTER * subflow.rate
            if others or is_cheap:
                is_free = any(each.delay is not subflow.delay for each in others)
                for piece in subflow.lagging(now, allow_for_loss=not is_free):
                    self.outgoing.requeue(piece)

    def _ping(self, subflow: Subflow, now: float) -> None:
        """A ping is an empty piece. A connection with anything in flight needs none."""
        if not subflow.flights:
            subflow.send(Piece(0, b""), now)
            self._control.append((subflow, Frame(Kind.PIECE)))

    def _ask_for_width(self, path: BondedPath) -> None:
        width = path.width_needed
        if path.subflows and not path.key.dialled_here and width != self._widths_asked.get(path):
            self._widths_asked[path] = width
            frame, subflow = Frame(Kind.WIDTH, width), path.subflows[0]
            subflow.sent += frame.size
            self._control.append((subflow, frame))

    def _choose_paths(self, now: float) -> None:
        self._choice.choose(self.paths.values(), now)
        active = [path for path in self.paths.values() if not path.standby]
        for path in self._active:
            if path.standby:
                path.full.set(False, now)
        self._active = sorted(active, key=lambda path: path.cost)

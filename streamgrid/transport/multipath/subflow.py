"""One connection's part in a bond: what it has in flight, its rate, and its window. No I/O.

All of it is measured from end to end. Behind a relay's buffers, that a socket takes more says
nothing. The receiver acknowledges every byte that it has read from the connection, so progress
shows even in the middle of a piece.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from streamgrid.errors import ProtocolError
from streamgrid.protocol.frames import HEADER, MAX_PIECE
from streamgrid.transport.averages import Peak
from streamgrid.transport.multipath.delay import PathDelay
from streamgrid.transport.multipath.stream import Piece
from streamgrid.transport.net.tcp_health import SHORT, TcpHealth

_SEGMENT, _OVERHEAD = 1400, HEADER.size + 22
"""A piece, its header and TLS's fill whole packets. A last, nearly empty one wastes a slow link."""
MIN_PIECE = 2 * _SEGMENT - _OVERHEAD
INITIAL_WINDOW = 32 * 2**10
RECEIPT_FOR, RECEIPT_DELAY = 16 * 2**10, 0.015
"""Fewer bytes than that wait this long for their receipt, which can then share a packet."""
_PIECE_TIME, _DRAINING_PIECE_TIME = 0.015, 0.004
_GROWTH = 1.2
"""A rate that rises by this much in a round trip is growing, and not just unsteady."""
_FLAT_ROUNDS = 3
"""At the start, the peer's buffers or its event loop may hold back a round or two."""
_TELLING = 16 * 2**10
"""With less in flight, a late acknowledgement is more likely a busy peer than a slow path."""
_GRACE = 0.06
_SILENT_FOR, _SILENT_ROUND_TRIPS = 0.7, 4
_BACKED_OFF_AFTER = 1.0
_PACE, _STARTING_PACE = 1.25, 2.2
_BURST = 512 * 2**10
"""Until a starting window is larger than this, pacing it would only slow its growth."""
_SQUEEZE, _PEAK_MEMORY = 3, 20.0
_TRAIN, _TRAIN_HORIZONS = 0.03, 8


@dataclass(slots=True)
class Flight:
    """A piece on its way, with the connection's state at the time that it left."""

    piece: Piece
    end: int
    """How many bytes the connection had been given, once it had this piece."""
    sent_at: float
    due_at: float
    acknowledged: int
    acknowledged_at: float
    sending_since: float
    """When the latest piece that had been acknowledged was sent."""
    is_starved: bool
    """The connection had lately had room and nothing to send."""
    drain: int
    """The drain that the piece measures, if any."""
    requeued: bool = False


class Subflow:
    def __init__(self, delay: PathDelay, already_sent: int, now: float) -> None:
        self.delay = delay
        self.flights: deque[Flight] = deque()
        self.sent = self.acknowledged = already_sent
        """These count all bytes on the connection, headers and acknowledgements included."""
        self.in_flight = 0
        self.rate = INITIAL_WINDOW / delay.horizon
        self.window = float(INITIAL_WINDOW)
        self.share = 1.0
        """Its part in the rate of the whole bond."""
        self.growing = True
        self.writable = True
        self.stalled = False
        """A piece is overdue, and nothing has been acknowledged since, though others answer."""
        self.progressed_at = now
        self.silent_for = 0.0
        self.health: TcpHealth | None = None
        self._is_measured = self._has_started = False
        self._round_trip = self._latest_round_trip = self._deviation = 0.0
        self._acknowledged_at = self._sending_since = now
        self._train = now, already_sent
        self._train_rate, self._peak_rate = Peak(), Peak()
        self._starved_until = self._flat_rounds = 0
        self._round_ends, self._round_rate, self._round_longest = 0, 0.0, 0.0

    @property
    def has_room(self) -> bool:
        return self.in_flight < self.window and self.writable

    @property
    def piece_size(self) -> int:
        seconds = _DRAINING_PIECE_TIME if self.delay.draining else _PIECE_TIME
        segments = round(min(self.rate * seconds, self.window / 4) / _SEGMENT)
        return min(max(MIN_PIECE, segments * _SEGMENT - _OVERHEAD), MAX_PIECE)

    @property
    def pace(self) -> float | None:
        """The rate that spreads a window over most of a round trip.

        At the start it is half, since cubic stops growing once it sees no gap in a round.
        """
        delay = self.delay
        window = max(self.window, self.rate * delay.horizon, INITIAL_WINDOW)
        if not SHORT < delay.shortest < math.inf or not (self._has_started or window > _BURST):
            return None
        return (_PACE if self._has_started else _STARTING_PACE) * window / delay.shortest

    @property
    def carries_data(self) -> bool:
        return bool(self.flights) and bool(self.flights[-1].piece.data)

    @property
    def is_late(self) -> bool:
        """It carries a piece that has been given to another connection too."""
        return bool(self.flights) and self.flights[0].requeued

    @property
    def has_backed_off(self) -> bool:
        """TCP doubles its wait after each try, so a new connection would find the link sooner."""
        if not (self.health and self.health.timed_out):
            return False
        return self.silent_for > _BACKED_OFF_AFTER + _SILENT_ROUND_TRIPS * self.health.round_trip

    @property
    def due_at(self) -> float:
        """When the next piece will be overdue."""
        return next((each.due_at for each in self.flights if not each.requeued), math.inf)

    def is_prompt(self, now: float) -> bool:
        """Whether nothing that it has in flight is behind time."""
        return not self.flights or self.flights[0].sent_at > now - self.delay.horizon

    def is_unanswered(self, heard_at: float, now: float) -> bool:
        """Whether the peer, last heard at `heard_at`, is silent beyond what a loss explains."""
        if not self.flights:
            return False
        first, queued = self.flights[0], self.health.round_trip if self.health else 0.0
        expected = max(first.due_at - first.sent_at, queued)
        return now > max(first.sent_at, heard_at) + _SILENT_FOR + _SILENT_ROUND_TRIPS * expected

    def arrival(self) -> float:
        """The seconds in which one more piece would arrive."""
        base = self.delay.base
        return max(base, self.in_flight / self.rate) - base / 2 + self.piece_size / self.rate

    def send(self, piece: Piece, now: float) -> None:
        if not self.flights:
            self.acknowledged = self.sent
            self._acknowledged_at = self._sending_since = now
        self.sent += HEADER.size + len(piece.data)
        self.in_flight = self.sent - self.acknowledged
        delay = self.delay
        expected = max(self._round_trip, delay.base, self.in_flight / self.rate)
        due_at = now + expected + 4 * self._deviation + delay.loss_allowance / 2 + _GRACE
        drain = delay.sample_drain()
        is_starved = self.acknowledged < self._starved_until or not self.flights
        marks = self.acknowledged, self._acknowledged_at, self._sending_since
        self.flights.append(Flight(piece, self.sent, now, due_at, *marks, is_starved, drain))
        if drain:
            self.note_starved()

    def start_beside(self, flow: float) -> None:
        """It may share a queue with that flow, which a usual first window would overflow."""
        if not self._is_measured:
            self.window = min(self.window, max(2 * MIN_PIECE, flow * _PIECE_TIME))

    def note_starved(self) -> None:
        """What is sent until all this has arrived says little of what the path could carry."""
        self._starved_until = self.sent

    def acknowledge(self, total: int, held_for: float, now: float) -> list[Flight]:
        """Takes the peer's count of bytes read, which it told `held_for` s after the last came."""
        if total > self.sent:
            raise ProtocolError(f"{total} bytes acknowledged, of {self.sent} sent")
        if total <= self.acknowledged or not self.flights:
            return []
        latest, landed = self.flights[0], []
        while self.flights and self.flights[0].end <= total:
            landed.append(latest := self.flights.popleft())
            if latest.drain:
                round_trip = now - held_for - latest.sent_at - self._own_time(latest)
                self.delay.observe_drained(latest.drain, round_trip)
        if landed:
            self._observe_round_trip(latest, now - held_for)
            self._sending_since = latest.sent_at
        if landed or total > latest.end - len(latest.piece.data):
            self._observe_rate(latest, total, now)
            self._observe_train(total, now)
            self.progressed_at, self.stalled = now, False
        self.acknowledged, self._acknowledged_at = total, now
        self.in_flight = self.flights[-1].end - total if self.flights else 0
        self.resize()
        return landed

    def overdue(self, now: float) -> Iterator[Piece]:
        """Gives up each piece whose time has passed."""
        self.stalled = self.stalled or self.progressed_at < self.due_at - _GRACE
        return self._give_up(lambda flight: flight.due_at <= now)

    def lagging(self, now: float, *, allow_for_loss: bool) -> Iterator[Piece]:
        """Gives up each piece that has taken longer than it should on its path."""
        delay = self.delay
        sent_by = now - _GRACE - (delay.horizon if allow_for_loss else delay.base + delay.margin)
        return self._give_up(lambda flight: flight.sent_at <= sent_by)

    def _give_up(self, is_late: Callable[[Flight], bool]) -> Iterator[Piece]:
        for flight in self.flights:
            if not flight.requeued:
                if not is_late(flight):
                    return
                flight.requeued = True
                yield flight.piece

    def resize(self) -> None:
        delay = self.delay
        if not self._is_measured:
            self.rate = self.window / delay.horizon
            return
        window = self.rate * (delay.drained_horizon if delay.draining else delay.horizon)
        is_empty = self._latest_round_trip < delay.horizon - delay.margin / 2
        if self.growing and is_empty and not delay.draining:
            # The pieces of a burst arrive at the link's own rate, which is as far as to grow.
            filling = self._train_rate.value * delay.horizon or math.inf
            ceiling = max(window, filling, INITIAL_WINDOW * 4)
            window = min(window + self.rate * delay.base, ceiling)
        awaiting_receipt = min(self.rate * RECEIPT_DELAY, RECEIPT_FOR) / 2
        # A slow link takes a while to carry even one piece. Its connections share that allowance.
        being_carried = MIN_PIECE * self.share * (1 if delay.draining else 3)
        least = min(window, self.rate * delay.base) + MIN_PIECE
        self.window = max(window + awaiting_receipt + being_carried, least)

    def _own_time(self, flight: Flight) -> float:
        """The time that the piece and the least window take up on the link.

        A rate that has fallen may be only our share of the link, squeezed by a rival's queue.
        """
        link_rate = min(max(self.rate, self._peak_rate.value), _SQUEEZE * self.rate)
        return (len(flight.piece.data) + MIN_PIECE) / link_rate

    def _observe_train(self, total: int, now: float) -> None:
        """Keeps the highest rate that has lately lasted for a moment, without a gap."""
        since, before = self._train
        if now - self._acknowledged_at > max(_TRAIN, self.delay.base / 4):
            self._train = now, total
        elif now - since >= _TRAIN:
            rate, memory = (total - before) / (now - since), _TRAIN_HORIZONS * self.delay.horizon
            self._train_rate.observe(rate, now - since, memory)
            self._train = now, total

    def _observe_round_trip(self, flight: Flight, now: float) -> None:
        sample = self._latest_round_trip = max(0.0, now - flight.sent_at)
        self._round_longest = max(self._round_longest, sample)
        self.delay.observe(sample)
        if self._round_trip:
            self._deviation += (abs(sample - self._round_trip) - self._deviation) / 4
        self._round_trip += (sample - self._round_trip) / (8 if self._round_trip else 1)
        if not flight.piece.data:  # a path that was slow must be able to earn a piece again
            self.rate = max(self.rate, MIN_PIECE / max(sample, _PIECE_TIME))

    def _observe_rate(self, flight: Flight, total: int, now: float) -> None:
        """The rate follows a steep rise at once, and anything else within a few round trips."""
        # What waited behind a lost packet arrives in a rush, but was not sent in one.
        seconds = max(now - flight.acknowledged_at, flight.sent_at - flight.sending_since, 1e-4)
        sample = (total - flight.acknowledged) / seconds
        queued = now - flight.sent_at > self.delay.horizon
        is_limit = not flight.is_starved or (queued and flight.end - flight.acknowledged > _TELLING)
        is_rising = sample > self.rate * (1 if self.growing else _GROWTH)
        if is_rising or (is_limit and not self._is_measured):
            self.rate, self._is_measured = sample, True
        elif is_limit or sample > self.rate:
            weight = (now - self._acknowledged_at) / (1.5 * self.delay.horizon)
            self.rate += (sample - self.rate) * min(weight, 1.0)
        self._peak_rate.observe(self.rate, now - self._acknowledged_at, _PEAK_MEMORY)
        if is_limit and flight.acknowledged >= self._round_ends:
            is_empty = self._round_longest < self.delay.base + self.delay.margin / 2
            has_grown = is_empty or self.rate >= _GROWTH * self._round_rate
            self._flat_rounds = 0 if has_grown else self._flat_rounds + 1
            self.growing = self._flat_rounds < (1 if self._has_started else _FLAT_ROUNDS)
            self._has_started = self._has_started or not self.growing
            self._round_ends, self._round_rate, self._round_longest = total, self.rate, 0.0

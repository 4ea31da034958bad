"""One path of a bond: its connections, what they deliver, and how many it needs. No I/O.

One TCP connection leaves a link idle if packets are lost at random and it may not use BBR, or if
the link holds more than the kernel's send buffer. Either way data waits while no queue forms, and
only then does a path get more connections. Where there is a queue the link is full, and more would
only take from other traffic.
"""

import math
from statistics import fmean
from typing import NamedTuple

from streamgrid.protocol.paths import Path, Uplink
from streamgrid.protocol.status import PathState, PathStatus, Remedy, Standby
from streamgrid.transport.averages import ByteCounter, DutyCycle
from streamgrid.transport.multipath.delay import PathDelay
from streamgrid.transport.multipath.far_loss import FarLoss
from streamgrid.transport.multipath.subflow import Subflow
from streamgrid.transport.net.tcp_health import HEAVY_LOSS, SHORT, TcpHealth, is_queue

MAX_CONNECTIONS = 32
FULL = 0.6
"""A path is full if it has had no room for this share of the time."""
_GAIN, _RELAYED_GAIN = 1.1, 1.4
"""Behind a relay no queue can be seen, so the gain must be more than one rival could give up."""
_MUCH_IN_FLIGHT = 1.5 * 2**20
"""Linux's usual send buffer holds less than twice this."""
_WIDTHS = (4, 10, 16, 24, MAX_CONNECTIONS)
"""Each step takes a dial and a slow start, so there are few."""
_CALM = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 120.0
_SHOWN_FOR, _STALL_SHOWN_AFTER = 1.5, 2.0


class PathKey(NamedTuple):
    path: Path
    """The path as its dialler lists it."""
    dialled_here: bool


class _Widening(NamedTuple):
    """What a path had before it was given more connections."""

    connections: int
    worthwhile: float
    """The flow that the new ones must reach to be kept."""


class BondedPath:
    def __init__(self, key: PathKey, now: float) -> None:
        self.key = key
        self.subflows: list[Subflow] = []
        self.delay = PathDelay()
        self.uplink: Uplink | None = None
        self.far_uplink: Uplink | None = None
        self.set_accepting_uplink(key.path.far_uplink)
        self.standby: Standby | None = Standby.UNNEEDED
        self.error: str | None = None
        self.width = 1
        """How many of the connections this end sends on."""
        self.width_asked = 1
        """How many the other end has asked for."""
        self.delivered = ByteCounter(now)
        self.full = DutyCycle(memory=0.5)
        self.bytes_sent = self.bytes_resent = 0
        self._widening: _Widening | None = None
        self._next_review = self._queued_at = 0.0
        self._pause = _FIRST_PAUSE
        self._far_loss = FarLoss()

    @property
    def relayed(self) -> bool:
        return self.key.path.relay is not None

    @property
    def backup(self) -> bool:
        return any(each.backup for each in (self.uplink, self.far_uplink) if each)

    @property
    def metered(self) -> bool:
        return any(each.metered for each in (self.uplink, self.far_uplink) if each)

    @property
    def cost(self) -> tuple[bool, bool, bool]:
        """A path with a lower cost is filled first."""
        return self.backup, self.metered, self.relayed

    @property
    def senders(self) -> list[Subflow]:
        return [each for each in self.subflows if not each.stalled][: self.width]

    @property
    def works(self) -> bool:
        return not all(each.stalled for each in self.subflows)

    @property
    def has_backed_off(self) -> bool:
        return bool(self.subflows) and all(each.has_backed_off for each in self.subflows)

    @property
    def growing(self) -> bool:
        return any(each.growing for each in self.senders)

    @property
    def width_needed(self) -> int:
        """A connection that is no longer used is kept until it has delivered what it has."""
        busy = [place for place, each in enumerate(self.subflows, 1) if each.carries_data]
        return max([self.width, *busy])

    def stands_in_for(self, other: "BondedPath") -> bool:
        """Whether this is the same way as `other`, dialled from the other end, and connected."""
        return (
            bool(self.subflows)
            and self.key.dialled_here != other.key.dialled_here
            and self._way == other._way
        )

    def set_accepting_uplink(self, uplink: Uplink | None) -> None:
        ends = self.key.path.uplink, uplink
        self.uplink, self.far_uplink = ends if self.key.dialled_here else reversed(ends)

    def add(self, already_sent: int, now: float) -> Subflow:
        if not self.subflows:  # it may now take another route
            self.delay, self.width, self._widening = PathDelay(), 1, None
        self.subflows.append(subflow := Subflow(self.delay, already_sent, now))
        self.error = None
        return subflow

    def note_far_loss(self, now: float) -> None:
        if self.relayed:
            self._far_loss.note(now, self.delay.base + self.delay.margin)

    def tick(self, now: float) -> None:
        self.delivered.tick(now)
        is_full = self.full.share(now) > FULL
        far_lossy = self._far_loss.is_frequent(now, self.delay.horizon)
        self.delay.lossy = far_lossy or any(each.lossy for each in self._health)
        self.delay.tick(now, is_full=is_full)
        for subflow in self.subflows:
            subflow.resize()
        if self._health and is_queue(self._queueing, self._floor):
            self._queued_at = now
        if len(self.subflows) < self.width:
            self._next_review = now + self._review_every
        elif is_full and self._health:
            is_urgent = self.width == 1 and self._outgrows_buffers and self._pause == _FIRST_PAUSE
            if is_urgent or now >= self._next_review:
                self._review_width(now)

    def status(self, now: float) -> PathStatus:
        health, uplink = self._health, self.uplink or self.far_uplink
        state = self._state(now)
        return PathStatus(
            uplink.device if uplink else None,
            self.key.path.relay,
            self.key.path.address,
            state,
            connections=len(self.subflows),
            flow=self.delivered.rate(_SHOWN_FOR, now),
            round_trip=self.delay.shortest if self.delay.is_known else None,
            bytes_sent=self.bytes_sent,
            bytes_resent=self.bytes_resent,
            standby=self.standby if state is PathState.STANDBY else None,
            error=self.error if state is PathState.DOWN else None,
            full=state is PathState.ACTIVE and self.full.share(now) > FULL,
            loss=self._loss,
            lossy=self.delay.lossy,
            queueing=self._queueing,
            contended=self.delay.contended,
            congestion_control=health[0].algorithm if health else None,
            remedy=self._remedy,
        )

    def _state(self, now: float) -> PathState:
        if not self.subflows:
            return PathState.DOWN
        waiting = (each.flights and each.silent_for > _STALL_SHOWN_AFTER for each in self.subflows)
        if all(waiting) or not self.works:
            return PathState.STALLED
        return PathState.STANDBY if self.standby else PathState.ACTIVE

    @property
    def _way(self) -> tuple[str | None, ...]:
        devices = (each.device if each else None for each in (self.uplink, self.far_uplink))
        return self.key.path.relay, *devices

    @property
    def _health(self) -> list[TcpHealth]:
        return [each.health for each in self.subflows[: self.width] if each.health]

    @property
    def _loss(self) -> float:
        return fmean(each.loss for each in self._health) if self._health else 0.0

    @property
    def _floor(self) -> float:
        return min(each.floor for each in self._health)

    @property
    def _queueing(self) -> float:
        health = self._health
        return max(0.0, fmean(each.round_trip for each in health) - self._floor) if health else 0.0

    @property
    def _remedy(self) -> Remedy | None:
        if refusal := next((each.refusal for each in self._health if each.refusal), None):
            return refusal
        return Remedy.RAISE_WMEM if self.width == MAX_CONNECTIONS and self._is_cramped else None

    @property
    def _is_cramped(self) -> bool:
        return 2 * sum(each.cramped for each in self._health) >= max(len(self._health), 1)

    @property
    def _outgrows_buffers(self) -> bool:
        """New connections take seconds to start, so they are dialled before a buffer is full."""
        if self.delay.base < SHORT or self._queueing > self.delay.margin / 2:
            return False
        is_nearing = self.growing and self._has_much_in_flight and not self.delay.lossy
        return self._is_cramped or is_nearing

    @property
    def _has_much_in_flight(self) -> bool:
        in_flight = sum(each.rate for each in self.senders) * self.delay.shortest
        return in_flight > self.width * _MUCH_IN_FLIGHT

    @property
    def _review_every(self) -> float:
        return max(0.5, 5 * self.delay.base)

    def _review_width(self, now: float) -> None:
        flow = self.delivered.rate(self._review_every, now)
        self._next_review = now + self._review_every
        # A rival's queue is empty for a moment each time that the rival backs off.
        calm = self._review_every if self.delay.lossy else max(self._review_every, _CALM)
        backs_off = any(each.refusal for each in self._health)
        if (before := self._widening) and not backs_off:
            if flow >= before.worthwhile:
                self._pause = _FIRST_PAUSE
            elif self.growing:
                return
            else:
                self.width, self._widening = before.connections, None
                self._next_review += self._pause
                self._pause = min(4 * self._pause, _LONGEST_PAUSE)
                return
        self._widening = None
        if self._outgrows_buffers:
            self._widen(_GAIN * flow)
        elif self.delay.contended or self._loss > HEAVY_LOSS:
            self.width = math.ceil(self.width / 2)
        elif now < self._queued_at + calm:
            if backs_off and self._queueing > self.delay.base / 2:
                self.width -= self.width > 1
        elif gain := self._gain_to_expect(now):
            self._widen(gain * flow)

    def _widen(self, worthwhile: float) -> None:
        if self.width < MAX_CONNECTIONS:
            self._widening = _Widening(self.width, worthwhile)
            self.width = next(each for each in _WIDTHS if each > self.width)

    def _gain_to_expect(self, now: float) -> float | None:
        """What more connections must gain, if with no queue in sight TCP holds the path back."""
        if self.delay.base < SHORT:
            return None
        if any(each.held_back for each in self._health) and (self.delay.lossy or not self.growing):
            return _GAIN
        is_suspect = self._has_much_in_flight or self._far_loss.is_recurrent(now)
        return _RELAYED_GAIN if self.relayed and is_suspect else None

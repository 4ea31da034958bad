"""What the kernel's counters say of a TCP connection, and when BBR would serve it better. No I/O.

A full queue drops packets when the round trip is at its longest. Loss with no such rise is noise
on the link, and backing off, as cubic does, only leaves the link idle. Cubic also leaves a long
link idle for many seconds after a start that went badly, with data waiting and no queue.
"""

import math
from collections import deque
from typing import NamedTuple

from streamgrid.protocol.status import Remedy
from streamgrid.transport.averages import Peak

HEAVY_LOSS = 0.03
SHORT = 0.01
"""With a shorter round trip, one connection of any kind fills a clean link at once."""
_QUEUE_SHARE, _QUEUE_SECONDS = 0.1, 0.003
_LOSS_PACKETS, _LOSS_SECONDS = 5000, 2.5
"""The share of packets lost is a mean over the shorter of these, so a burst is soon forgotten."""
_FEWEST_PACKETS = 200
_MEMORY = 30.0
_EPISODES, _CONVINCING = 6, 3
_ON_SUSPICION = 4.0
"""With fewer random losses than are convincing, a connection counts as lossy for only so long."""
_FEW, _BURST = 2, 0.08
"""More lost at once than that many, and than this share, is a queue that has overflowed."""
_CALM, _CALM_ROUND_TRIPS = 0.7, 3
"""A rival's queue is empty for a moment each time that the rival backs off, but not for so long."""
_CATCH_UP, _CATCH_UP_ROUND_TRIPS, _CATCH_UP_EVERY = 2.0, 20, 60.0
_CRAMPED_SHARE, _CRAMPED_OVER = 0.3, 0.7


class TcpCounters(NamedTuple):
    round_trip: float
    packets: int
    retransmitted: int
    reordered: int
    """How many packets have arrived out of order."""
    unsent: int
    cramped_for: float
    """The seconds for which the send buffer was all that held the connection back."""
    in_slow_start: bool
    timed_out: bool


class TcpHealth(NamedTuple):
    round_trip: float
    floor: float
    """The round trip with no queue."""
    loss: float
    lossy: bool
    reordered: int
    held_back: bool
    """It has more than its congestion control lets it send, and may not use BBR."""
    cramped: bool
    """Its send buffer is all that holds it back."""
    algorithm: str
    refusal: Remedy | None
    """Why the connection does not use BBR, although it is lossy."""
    timed_out: bool = False
    """It has had to send again for want of any answer, and has yet to recover."""


def is_queue(seconds: float, floor: float) -> bool:
    """Whether a rise of the round trip by `seconds` is more than jitter."""
    return seconds > _QUEUE_SHARE * floor + _QUEUE_SECONDS


class TcpMonitor:
    def __init__(self, first: TcpCounters) -> None:
        self.loss = 0.0
        self.floor = self._judged_floor = first.round_trip
        self.lossy = self.cramped = self.wants_bbr = False
        self._latest = first
        self._remembered = float(first.packets)
        """How many packets `loss` stands for."""
        self._round_trips: deque[float] = deque(maxlen=3)
        self._longest_queue = Peak()
        self._episodes: deque[tuple[float, bool]] = deque(maxlen=_EPISODES)
        """When packets were lost, and whether that was with no queue."""
        self._lossy_until = self._caught_up_at = self._observed_at = -math.inf
        self._cramped_share = 0.0
        self._held_back_since = math.inf

    def observe(self, counters: TcpCounters, now: float) -> None:
        before, self._latest = self._latest, counters
        self.floor = min(self.floor, counters.round_trip)
        if is_queue(self._judged_floor - self.floor, self.floor):
            # What passed for the floor had a queue in it, so the losses were not random after all.
            self._judged_floor, self._lossy_until = self.floor, -math.inf
            self._episodes = deque(((at, False) for at, _ in self._episodes), _EPISODES)
        self._round_trips.append(counters.round_trip)
        elapsed, self._observed_at = now - self._observed_at, now
        self._longest_queue.observe(counters.round_trip - self.floor, elapsed, _MEMORY)
        kept = math.exp(-elapsed / _CRAMPED_OVER)
        cramped_for = min(counters.cramped_for - before.cramped_for, _CRAMPED_OVER)
        self._cramped_share = kept * self._cramped_share + cramped_for / _CRAMPED_OVER
        packets = counters.packets - before.packets
        if packets > 0:
            lost = counters.retransmitted - before.retransmitted
            self._average_loss(lost, packets, elapsed)
            self._judge(lost, packets, now)
        self.lossy, self.cramped = now < self._lossy_until, self._cramped_share > _CRAMPED_SHARE
        self.wants_bbr = self._is_catching_up(now) or self.lossy

    def _average_loss(self, lost: int, packets: int, elapsed: float) -> None:
        remembered = min(self._remembered * math.exp(-elapsed / _LOSS_SECONDS), _LOSS_PACKETS)
        self._remembered = max(remembered, min(self._remembered, _FEWEST_PACKETS)) + packets
        self.loss += (lost / packets - self.loss) * packets / self._remembered

    def _judge(self, lost: int, packets: int, now: float) -> None:
        is_new = not self._episodes or now > self._episodes[-1][0] + self._latest.round_trip
        if lost <= 0 or not is_new or self._latest.timed_out:
            return
        is_random = lost <= max(_FEW, _BURST * packets) and self._had_room(now)
        self._episodes.append((now, is_random))
        recent = [random for at, random in self._episodes if at > now - _MEMORY]
        if is_random and (self.lossy or all(recent[-2:])):
            lasts = _MEMORY if sum(recent) >= _CONVINCING else _ON_SUSPICION
            self._lossy_until = max(self._lossy_until, now + lasts)

    def _had_room(self, now: float) -> bool:
        """Whether the queue cannot have been full. BBR keeps some, even on a link that is lossy."""
        rise = max(self._round_trips) - self.floor
        if now < self._lossy_until + _MEMORY and rise < self._longest_queue.value / 2:
            return True
        # Heavy loss is far more often a short queue than noise, so a smaller rise is enough.
        return not is_queue(rise * (3 if self.loss > HEAVY_LOSS else 1), self.floor)

    def _is_catching_up(self, now: float) -> bool:
        counters, floor = self._latest, self.floor
        is_calm = floor > SHORT and not is_queue(counters.round_trip - floor, floor)
        is_held_back = counters.unsent and is_calm and not (counters.in_slow_start or self.cramped)
        self._held_back_since = min(self._held_back_since, now) if is_held_back else math.inf
        has_waited = now > self._held_back_since + max(_CALM, _CALM_ROUND_TRIPS * floor)
        if has_waited and now > self._caught_up_at + _CATCH_UP_EVERY:
            self._caught_up_at = now + max(_CATCH_UP, _CATCH_UP_ROUND_TRIPS * floor)
        return now < self._caught_up_at

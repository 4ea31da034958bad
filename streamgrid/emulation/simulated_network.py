"""The simulated network: its queues, what probes take of it, and each stream's bond.

A queue holds nothing back from a fluid that is already flowing. It delays whatever comes next by
the same way: a probe, a dial, or a hand-over.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from streamgrid.emulation.oracle import GroundTruth, Traffic, bottlenecks
from streamgrid.measurement.scheduler_views import Link
from streamgrid.protocol.messages import Probed
from streamgrid.protocol.status import PathState, PathStatus, Standby
from streamgrid.scheduling.fluid_model import Resource
from streamgrid.transport.net.dial import REACH_TIMEOUT
from streamgrid.worker import probes

_DIAL, _DIAL_ROUND_TRIPS = 0.015, 5
_LAN_ROUND_TRIP = 0.0005
_FIRST_WINDOW = 14_600
_SHORT_QUEUE = 0.1
_STANDING_QUEUE = 0.05
"""The seconds of traffic that a stream keeps waiting at its bottleneck."""
_PROBE_QUEUE_ROUND_TRIPS = 2
_FASTEST_PROBE = probes.MAX_BYTES * 100
_RELAYS_JOIN_AFTER = 1.5
_FLOW_MEMORY = 1.0


class _Probe(NamedTuple):
    link: Link
    rate: float
    start: float
    end: float


class SimulatedNetwork:
    def __init__(self, truth: GroundTruth) -> None:
        self._truth = truth
        self._queued: dict[Resource, float] = {}
        self._probes: list[_Probe] = []
        self._used: Mapping[Resource, float] = {}

    def rate(self, link: Link, time: float, relay: str | None = None) -> float:
        return min(self._truth.conditions(each, time).rate for each in bottlenecks(link, relay))

    def round_trip(self, link: Link, time: float, relay: str | None = None) -> float:
        """The round trip while no queue is in the way."""
        crossed = (*bottlenecks(link, relay), *bottlenecks(link[::-1], relay))
        return max(
            sum(self._truth.conditions(each, time).delay for each in crossed), _LAN_ROUND_TRIP
        )

    def wait(self, link: Link, time: float) -> float:
        """The seconds that a packet sent now would spend in queues."""
        queues = (each for each in bottlenecks(link) if each in self._queued)
        return sum(self._queued[q] / max(self._truth.conditions(q, time).rate, 1) for q in queues)

    def dial_time(self, link: Link, time: float) -> float:
        """A queue that a stream keeps up delays each round trip, and any other only the first."""
        standing = _STANDING_QUEUE * any(each in self._queued for each in self._in_use(link))
        round_trip = self.round_trip(link, time) + standing
        return _DIAL + _DIAL_ROUND_TRIPS * round_trip + self.wait(link, time)

    def slow_start(self, link: Link, time: float) -> float:
        """The seconds that a new connection takes to fill the link."""
        round_trip = self.round_trip(link, time)
        in_flight = min(self.rate(link, time), _FASTEST_PROBE) * round_trip
        return round_trip * math.log2(max(in_flight / _FIRST_WINDOW, 1))

    def probe(self, link: Link, time: float) -> tuple[float, Probed]:
        """When a probe that starts at `time` ends, and what it finds."""
        if not self.rate(link, time) or self.wait(link, time) > REACH_TIMEOUT:
            return time + REACH_TIMEOUT, Probed(link[0], 0.0, error="timed out")
        round_trip, start = self.round_trip(link, time), time + self.dial_time(link, time)
        rate, limit = self.spare_rate(link, time), probes.time_limit(round_trip)
        settling = max(limit / 2, 3 * self.slow_start(link, time), probes.MIN_BYTES / rate)
        seconds = min(probes.MAX_BYTES / rate, limit, settling)
        self._probes.append(_Probe(link, rate, start, end := start + seconds))
        found = self.spare_rate(link, end - seconds / 4)
        return end, Probed(link[0], found, round_trip, round(rate * seconds))

    def taken_by_probes(self, time: float) -> dict[Resource, float]:
        taken = defaultdict[Resource, float](float)
        for probe in self._probes:
            for each in bottlenecks(probe.link) if probe.start <= time else ():
                taken[each] += probe.rate
        return taken

    def advance(self, traffic: Traffic, time: float, seconds: float) -> None:
        self._used = traffic.used
        standing = dict.fromkeys(traffic.full, _STANDING_QUEUE)
        for probe in self._probes:
            if probe.end <= time + seconds:
                crossed = bottlenecks(probe.link)
                narrowest = min(crossed, key=lambda each: self._truth.conditions(each, time).rate)
                standing[narrowest] = _PROBE_QUEUE_ROUND_TRIPS * self.round_trip(probe.link, time)
        self._probes = [probe for probe in self._probes if probe.end > time + seconds]
        earlier, self._queued = self._queued, {}
        for each in earlier.keys() | standing.keys():
            now = self._truth.conditions(each, time)
            kept = earlier.get(each, 0.0) - now.rate * seconds
            if now.queue is None:
                kept = min(kept, now.rate * _SHORT_QUEUE)
            added = now.rate * min(standing.get(each, 0.0), now.queue or _SHORT_QUEUE)
            if 0 < (queued := max(kept, added)) < math.inf:
                self._queued[each] = queued

    def spare_rate(self, link: Link, time: float) -> float:
        """A probe or a copy gets what the job leaves, or else an equal share with it."""
        rates = {each: self._truth.conditions(each, time).rate for each in bottlenecks(link)}
        left = (max(rate - self._used.get(each, 0.0), rate / 2) for each, rate in rates.items())
        return min(_FASTEST_PROBE, *left)

    def _in_use(self, link: Link) -> Iterator[Resource]:
        return (each for each in bottlenecks(link) if self._used.get(each))


class SimulatedBond:
    """The paths of one stream that has relays. A relay of None is the direct link."""

    def __init__(self, link: Link, network: SimulatedNetwork) -> None:
        self.link = link
        self._network = network
        self._seconds_full = 0.0
        self._is_full = False
        self._sent = defaultdict[str | None, float](float)
        self._flows = defaultdict[str | None, float](float)
        self._rates: Mapping[str | None, float] = {}

    def uses_relays(self, time: float) -> bool:
        return self._seconds_full >= _RELAYS_JOIN_AFTER or not self._network.rate(self.link, time)

    def carry(self, rates: Mapping[str | None, float], is_full: bool, seconds: float) -> None:
        self._rates, self._is_full = rates, is_full
        self._seconds_full += seconds * is_full
        for relay in {*rates, *self._flows}:
            rate = rates.get(relay, 0.0)
            self._sent[relay] += rate * seconds
            self._flows[relay] += (rate - self._flows[relay]) * seconds / _FLOW_MEMORY

    def paths(self, relays: Sequence[str], time: float) -> tuple[PathStatus, ...]:
        return tuple(self._path(relay, time) for relay in (None, *relays))

    def _path(self, relay: str | None, time: float) -> PathStatus:
        state, standby = PathState.ACTIVE, None
        if not self._network.rate(self.link, time, relay):
            state = PathState.DOWN
        elif relay and not self._rates.get(relay):
            was_tried = self._is_full and self.uses_relays(time)
            state, standby = PathState.STANDBY, Standby.SHARED if was_tried else Standby.UNNEEDED
        return PathStatus(
            None,
            relay,
            "",
            state,
            flow=self._flows[relay],
            round_trip=self._network.round_trip(self.link, time, relay),
            bytes_sent=round(self._sent[relay]),
            standby=standby,
        )

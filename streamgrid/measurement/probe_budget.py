"""Which probes may start. No I/O.

Only links that someone asks for are probed, and never one that a job is using. A worker sends one
probe and receives one at a time, since two would each see half of what they share.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import quantiles
from typing import NamedTuple

from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.measurement.scheduler_views import UNMEASURED, Link
from streamgrid.protocol.messages import Probed
from streamgrid.units import Duration, Share, Size

ANSWER_TIMEOUT = 20.0
_REST_FACTOR = 2
"""After a probe, its workers do no routine probe for this many times the probe's length."""
_REFILL = 10_000.0
"""A budget gains these bytes a second, so that a job whose links are idle can probe again."""
_SHORTEST_INTERVAL = 2.0
_SWINGS, _FEWEST_SWINGS = 120, 8
_HEAD_START = 0.25
"""The share of the reserve that routine probes of unsteady links may spend in advance."""
_STEADY = 0.05
"""A typical swing below this is noise in the measurement."""


@dataclass(frozen=True, kw_only=True)
class ProbePolicy:
    __pydantic_config__ = {"extra": "forbid"}

    share: Share = 0.01
    """What a job earns for probes, out of each byte that it delivers."""
    unsteady_share: Share = 0.08
    """The most that a job earns, on links that change much from second to second."""
    reserve: Size = 32 * 10**6
    """What a job starts with. This is kept for probes that a decision waits for."""
    interval: Duration = 20.0
    """The least time between routine probes of one steady link."""


class ProbeBudget:
    """One job's allowance of probe bytes."""

    def __init__(self, policy: ProbePolicy) -> None:
        self.credit = float(policy.reserve)
        self._unspent = _HEAD_START * policy.reserve
        """What routine probes have left of the earnings."""
        self._policy = policy
        self._share = policy.share
        self._swings: deque[float] = deque(maxlen=_SWINGS)

    @property
    def has_spare(self) -> bool:
        """Unsteady links must be looked at, whatever urgent probes have taken of the reserve."""
        return self.credit > self._policy.reserve or (self._boost > 1 and self._unspent > 0)

    @property
    def interval(self) -> float:
        return max(
            self._policy.interval / self._boost, min(self._policy.interval, _SHORTEST_INTERVAL)
        )

    def earn(self, payload: float, seconds: float) -> None:
        reserve = self._policy.reserve
        refilled = max(self.credit, min(self.credit + _REFILL * seconds, reserve))
        self.credit = min(refilled + self._share * payload, 2 * reserve)
        self._unspent = min(self._unspent + self._share * payload, reserve)

    def spend(self, size: int, *, routine: bool) -> None:
        self.credit -= size
        self._unspent -= size if routine else 0

    def note_swing(self, before: float, after: float) -> None:
        """Takes two successive bandwidths of a link that the job is using."""
        self._swings.append(abs(after - before) / max(before, after, 1.0))
        if self._policy.share and len(self._swings) >= _FEWEST_SWINGS:
            typical = quantiles(self._swings, method="inclusive")[-1]
            earned = min(2 * typical, self._policy.unsteady_share) if typical > _STEADY else 0
            self._share = max(self._policy.share, earned)

    @property
    def _boost(self) -> float:
        return self._share / self._policy.share if self._policy.share else 1.0


class _Probe(NamedTuple):
    began: float
    budget: ProbeBudget | None
    routine: bool = False


class Prober:
    def __init__(self, measurements: MeasurementService, connected: Collection[str]) -> None:
        self._measurements = measurements
        self._connected = connected
        self._running: dict[Link, _Probe] = {}
        self._sent_until: dict[str, float] = {}
        """When each worker's latest outgoing probe ended, or infinity while it runs."""
        self._received_until: dict[str, float] = {}
        self._rested_at: dict[str, float] = {}

    def start(
        self, links: Iterable[Link], now: float, budget: ProbeBudget | None = None
    ) -> list[Link]:
        """Starts those of `links` that may be probed now. The rest must be asked for again."""
        for link in [
            link for link, probe in self._running.items() if now > probe.began + ANSWER_TIMEOUT
        ]:
            self.finish(link, Probed(link[0], 0.0, error=f'"{link[1]}" did not answer'), now)
        views, started = self._measurements.link_views(now), []
        for link in links if budget is None or budget.credit > 0 else ():
            source, target = link
            if (
                source in self._connected
                and target in self._connected
                and not self.disturbs(link, now)
                and not views.get(link, UNMEASURED).in_use
            ):
                self._running[link] = _Probe(now, budget)
                self._sent_until[source] = self._received_until[target] = math.inf
                started.append(link)
        return started

    def start_routine(self, links: Iterable[Link], now: float, budget: ProbeBudget) -> list[Link]:
        """Starts at most one probe, of the link that has gone unmeasured for longest."""
        if not budget.has_spare or any(probe.budget is budget for probe in self._running.values()):
            return []
        views = self._measurements.link_views(now)
        for measured_at, link in sorted(
            (views.get(link, UNMEASURED).measured_at, link) for link in links
        ):
            rested = all(self._rested_at.get(end, now) <= now for end in link)
            due = now - measured_at >= budget.interval
            if rested and due and self.start([link], now, budget):
                self._running[link] = _Probe(now, budget, routine=True)
                return [link]
        return []

    def finish(self, link: Link, result: Probed, now: float) -> None:
        if (probe := self._running.pop(link, None)) is None:
            return
        self._sent_until[link[0]] = self._received_until[link[1]] = now
        if not result.error:  # waiting for a dead link has taken nothing from the others
            self._rested_at |= dict.fromkeys(link, now + _REST_FACTOR * (now - probe.began))
        if probe.budget:
            probe.budget.spend(result.bytes_used, routine=probe.routine)
        self._measurements.on_probed(link, result, now)

    def forget(self, worker: str, now: float) -> None:
        """Drops a worker's probes, whose silence then says nothing of their links."""
        for source, target in [link for link in self._running if worker in link]:
            del self._running[source, target]
            self._sent_until[source] = self._received_until[target] = now
        for known in (self._sent_until, self._received_until, self._rested_at):
            known.pop(worker, None)

    def disturbs(self, link: Link, since: float) -> bool:
        """Whether a probe may have shared the uplink or the downlink of `link` after `since`."""
        source, target = link
        return since < max(
            self._sent_until.get(source, since), self._received_until.get(target, since)
        )

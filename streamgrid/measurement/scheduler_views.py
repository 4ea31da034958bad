"""Measurements, as schedulers see them. Rates are in bytes a second."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from streamgrid.forecasting import Forecast
from streamgrid.protocol.status import Sample

Link = tuple[str, str]
"""The workers that data flows from and to."""

PAPER_HISTORY = 60.0
TRICKLE = 64_000.0
"""A flow below this leaves its link as good as idle."""


class Flow(Struct, frozen=True, gc=False):
    """What one channel carried over one link, in the fraction of a second up to `time`."""

    job: str
    producer: str
    consumer: str
    time: float
    seconds: float
    rate: float
    limited: bool
    """Whether the link held the flow back. If not, the rate is a lower bound on the bandwidth."""


class LinkView(Struct, frozen=True, kw_only=True):
    samples: tuple[Sample, ...] = ()
    """The link's bandwidth, oldest first: from probes, and each second from flows it limited."""
    instants: tuple[Sample, ...] = ()
    """The bandwidth several times a second, for the last second, while the link limits a flow."""
    forecast: Forecast | None = None
    peak: float = 0.0
    """The most that the link has given lately."""
    round_trip: float | None = None
    flows: tuple[Flow, ...] = ()
    """The latest flow of each channel that is on the link, in any job."""

    @property
    def flow(self) -> float:
        return sum(flow.rate for flow in self.flows)

    @property
    def measured_at(self) -> float:
        latest = self.instants or self.samples
        return latest[-1].time if latest else float("-inf")

    @property
    def in_use(self) -> bool:
        """Whether a probe might take from the link's flows, in which case it gets none."""
        spare = max(TRICKLE, self.forecast.next / 2 if self.forecast else 0)
        return bool(self.instants) or self.flow > spare

    def needs_measuring(self, since: float) -> bool:
        """Whether the link can be probed, and has not been measured since that time."""
        return self.measured_at < since and not self.in_use


UNMEASURED = LinkView()


class Usage(Struct, frozen=True, kw_only=True):
    """What a task does with its input; or, if it is a source, with its output."""

    flow: float = 0.0
    """Bytes a second. This, `busy` and `cpu` describe the last moment."""
    busy: float = 0.0
    """The share of its time in which it neither waits for input nor is held up by a consumer."""
    cpu: float = 0.0
    """The cores that the task uses."""
    ratio: float = 1.0
    """Bytes out for each byte in. This and the costs per byte cover the last several seconds."""
    busy_per_byte: float = 0.0
    cpu_per_byte: float = 0.0
    luggage: int = 0
    """About how many bytes a move would carry in its pause: `ctx.state`, and untaken output."""
    keyed_size: int = 0
    """About how many bytes of keyed state a move would copy first, while the task runs."""


def hops(link: Link, relay: str) -> tuple[Link, Link]:
    """The two links that a path through a relay is made of."""
    return (link[0], relay), (relay, link[1])


def recent_mean(samples: Sequence[Sample], now: float, seconds: float = PAPER_HISTORY) -> float:
    """The mean of the last `seconds`; failing that the latest sample, and failing that 0."""
    recent = [sample for sample in samples if sample.time >= now - seconds] or samples[-1:]
    return fmean(sample.value for sample in recent) if recent else 0.0

"""What has been measured of every link and of every worker's load, for all jobs. No I/O."""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from statistics import fmean

from streamgrid.forecasting import Forecaster
from streamgrid.measurement.displayed_rate import Throughput
from streamgrid.measurement.flow_meter import STALE_AFTER
from streamgrid.measurement.forecaster_fallback import Series
from streamgrid.measurement.scheduler_views import Flow, Link, LinkView
from streamgrid.protocol.messages import Probed, WorkerLoad
from streamgrid.protocol.status import Quantity, Sample
from streamgrid.protocol.worker_names import is_temporary

_PRESENT = 1.0
"""For how long a flow counts as being on the link, and the time that one sample covers."""
_OVERDUE = 0.5
_PEAK_HALF_LIFE = 3600.0
_OUTRUN = 1.2

ChannelKey = tuple[str, str, str]
"""A job, a producer and a consumer."""

MAX_LINKS = 10_000
_MAX_UNSAVED = 100_000
_SAVE_EVERY = {"bandwidth": 0.0, "round_trip": 10.0, "load": 10.0}
_REFRESH_EVERY = 0.02
_SETTLING = 2.5
"""Seconds from when a task is sent to a worker until its flows and its load show there."""


class LinkRecord:
    """One direction of one link, as a series with a forecast."""

    def __init__(self, forecaster: type[Forecaster], on_sample: Callable[[Sample], None]) -> None:
        self.bandwidth = Series(forecaster)
        self.round_trip: float | None = None
        self.error: str | None = None
        self.probe_bytes = 0
        self.view = LinkView()
        self._on_sample = on_sample
        self._flows: dict[ChannelKey, Flow] = {}
        self._carried: dict[ChannelKey, tuple[float, Throughput]] = {}
        """For each channel, when it was last heard of, and its throughput."""
        self._instants: deque[Sample] = deque()
        self._pending: list[Sample] = []
        self._pending_since = 0.0
        self._peak = Sample(0.0, 0.0)
        self._forecast_expires = math.inf

    def restore(self, sample: Sample) -> None:
        self.bandwidth.add(sample)
        self._reach(sample)
        self._forecast_expires = -math.inf

    def measured(self, sample: Sample) -> None:
        if self.bandwidth.samples:  # flows are judged a moment late, so a probe can overtake one
            sample = sample._replace(time=max(sample.time, self.bandwidth.samples[-1].time))
        self.restore(sample)
        self._on_sample(sample)

    def carried(self, flow: Flow, fills_path: bool) -> None:
        """The flows on a link add up to its bandwidth, if the link holds any of them back."""
        channel = flow.job, flow.producer, flow.consumer
        self._flows[channel] = flow
        self._expire(flow.time)
        throughput = self._carried[channel][1] if channel in self._carried else Throughput()
        throughput.add(flow.seconds, flow.rate * flow.seconds)
        self._carried[channel] = flow.time, throughput
        total = Sample(flow.time, sum(each.rate for each in self._flows.values()))
        self._reach(Sample(flow.time, flow.rate))
        if flow.limited:
            self._instants.append(total)
        if any(each.time < flow.time - _OVERDUE for each in self._flows.values()):
            self._pending.clear()  # it has left, perhaps, and the others have taken its share
        elif flow.limited or self._is_news(total.value, fills_path):
            if not self._pending:
                self._pending_since = flow.time - flow.seconds
            self._pending.append(total)
            if flow.time - self._pending_since >= 0.9 * _PRESENT:
                self._conclude()
        elif not self._instants:
            self._pending.clear()  # a burst, which a shaper lets through at any rate

    def carrying(self, now: float, besides: ChannelKey | None = None) -> float:
        """The link's flow over the last few seconds, whereas the view has that of an instant."""
        return math.fsum(
            throughput.rate
            for channel, (heard_at, throughput) in self._carried.items()
            if now <= heard_at + STALE_AFTER and channel != besides
        )

    def refresh(self, now: float) -> None:
        self._expire(now)
        samples, forecast = self.view.samples, self.view.forecast
        if now >= self._forecast_expires:
            samples, forecast = tuple(self.bandwidth.samples), self.bandwidth.forecast(now)
            self._forecast_expires = now + max(_PRESENT, (now - samples[-1].time) / 4)
        self.view = LinkView(
            samples=samples,
            instants=tuple(self._instants),
            forecast=forecast,
            peak=self._peak_at(now),
            round_trip=self.round_trip,
            flows=tuple(self._flows.values()),
        )

    def is_due(self, now: float) -> bool:
        return now >= self._forecast_expires or bool(self._flows or self.view.flows)

    def _is_news(self, rate: float, fills_path: bool) -> bool:
        """A lower bound is news if the forecast is too low, or if a full path gives the first."""
        return rate > _OUTRUN * self.view.forecast.next if self.view.forecast else fills_path

    def _expire(self, now: float) -> None:
        past = now - _PRESENT
        self._flows = {key: flow for key, flow in self._flows.items() if flow.time > past}
        self._carried = {
            channel: each for channel, each in self._carried.items() if now <= each[0] + STALE_AFTER
        }
        if self._instants and self._instants[-1].time <= past and self._pending:
            self._conclude()  # what made a task leave is worth remembering
        while self._instants and self._instants[0].time <= past:
            self._instants.popleft()
        if not self._flows:
            self._pending.clear()

    def _conclude(self) -> None:
        pending, self._pending, self.error = self._pending, [], None
        self.measured(Sample(pending[-1].time, fmean(sample.value for sample in pending)))

    def _reach(self, sample: Sample) -> None:
        if sample.value > self._peak_at(sample.time):
            self._peak = sample

    def _peak_at(self, now: float) -> float:
        return self._peak.value * math.pow(0.5, max(0, now - self._peak.time) / _PEAK_HALF_LIFE)


class MeasurementService:
    def __init__(self, forecaster: type[Forecaster]) -> None:
        self.links: dict[Link, LinkRecord] = {}
        """The link that was heard of longest ago comes first."""
        self.cores: dict[str, int] = {}
        self.unsaved: deque[tuple[Quantity, Sample]] = deque(maxlen=_MAX_UNSAVED)
        """New samples wait here for the history to take them."""
        self._forecaster = forecaster
        self._loads: dict[str, Series] = {}
        self._predicted_loads: dict[str, float] = {}
        self._arrivals: dict[str, tuple[str, float]] = {}
        self._saved_at: dict[Quantity, float] = {}
        self._views: dict[Link, LinkView] = {}
        self._refreshed_at = -math.inf

    # Events.

    def restore(self, quantity: Quantity, sample: Sample) -> None:
        """Takes history that was saved before a restart, oldest first."""
        link = quantity.source, quantity.target
        if quantity.kind == "bandwidth":
            self._link(link).restore(sample)
        elif quantity.kind == "round_trip":
            self._link(link).round_trip = sample.value

    def on_flow(
        self, link: Link, flow: Flow, round_trip: float | None, fills_path: bool = False
    ) -> None:
        self._link(link).carried(flow, fills_path)
        self._on_round_trip(link, round_trip, flow.time)

    def on_probed(self, link: Link, result: Probed, now: float) -> None:
        record = self._link(link)
        record.probe_bytes += result.bytes_used
        record.error = result.error
        record.measured(Sample(now, result.bandwidth + (0 if result.error else record.view.flow)))
        self._on_round_trip(link, result.round_trip, now)
        self._refreshed_at = -math.inf

    def on_load(self, worker: str, load: WorkerLoad, now: float) -> None:
        if worker not in self._loads:
            self._loads[worker] = Series(self._forecaster)
        self.cores[worker] = load.cores
        self._loads[worker].add(sample := Sample(now, load.busy))
        self._predicted_loads.pop(worker, None)
        self._save(Quantity("load", worker), sample)

    def on_arrival(self, worker: str, job: str, now: float) -> None:
        self._arrivals[worker] = job, now

    def forget(self, worker: str) -> None:
        """Forgets the load of a worker that has left. Its links are kept, in case it returns."""
        for known in (self.cores, self._loads, self._predicted_loads, self._arrivals):
            known.pop(worker, None)
        self._saved_at.pop(Quantity("load", worker), None)

    def forget_links(self, worker: str) -> None:
        for link in [link for link in self.links if worker in link]:
            self._drop(link)

    # Questions.

    def link_views(self, now: float) -> dict[Link, LinkView]:
        """The views are good until the next event or call."""
        if now >= self._refreshed_at + _REFRESH_EVERY:
            self._refreshed_at = now
            for link, record in self.links.items():
                if record.is_due(now):
                    record.refresh(now)
                    self._views[link] = record.view
        return self._views

    def load(self, worker: str, now: float) -> float | None:
        """How many of the worker's cores are expected to be busy."""
        if worker in self._loads and worker not in self._predicted_loads:
            forecast = self._loads[worker].forecast(now)
            self._predicted_loads[worker] = min(forecast.next, self.cores[worker])
        return self._predicted_loads.get(worker)

    def series(self, quantity: Quantity) -> Series | None:
        """Finds the series of a bandwidth or a load, if it has been measured."""
        if quantity.kind == "load":
            return self._loads.get(quantity.source)
        link = self.links.get((quantity.source, quantity.target))
        is_measured = quantity.kind == "bandwidth" and link and link.bandwidth.samples
        return link.bandwidth if link and is_measured else None

    def is_settling(self, worker: str, job: str, now: float) -> bool:
        """Whether another job has sent the worker a task that the measurements do not show yet."""
        sender, sent_at = self._arrivals.get(worker, (job, now))
        return sender != job and now < sent_at + _SETTLING

    def _link(self, link: Link) -> LinkRecord:
        record = self.links.pop(link, None)
        if record is None:
            record = LinkRecord(self._forecaster, partial(self._save, Quantity("bandwidth", *link)))
        self.links[link] = record
        if len(self.links) > MAX_LINKS:
            self._drop(next(iter(self.links)))
        return record

    def _drop(self, link: Link) -> None:
        del self.links[link]
        self._views.pop(link, None)
        self._saved_at.pop(Quantity("round_trip", *link), None)

    def _on_round_trip(self, link: Link, seconds: float | None, now: float) -> None:
        if seconds is not None:
            self.links[link].round_trip = seconds
            self._save(Quantity("round_trip", *link), Sample(now, seconds))

    def _save(self, quantity: Quantity, sample: Sample) -> None:
        if is_temporary(quantity.source) or is_temporary(quantity.target):
            return
        if pause := _SAVE_EVERY[quantity.kind]:
            if sample.time < self._saved_at.get(quantity, -math.inf) + pause:
                return
            self._saved_at[quantity] = sample.time
        self.unsaved.append((quantity, sample))

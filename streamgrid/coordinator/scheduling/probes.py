"""Runs the measurement service: sends its probes, and says how links stand."""

import asyncio
from collections.abc import Callable, Iterable
from typing import NamedTuple

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import WorkerRecord
from streamgrid.forecasting import Forecaster
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.measurement.probe_budget import Prober
from streamgrid.measurement.scheduler_views import UNMEASURED, Link
from streamgrid.protocol.messages import ExpectProbe, Message, Probe, Probed
from streamgrid.protocol.paths import Path
from streamgrid.protocol.status import LinkStatus
from streamgrid.protocol.worker_names import is_temporary

_POLL = 0.02


class _Way(NamedTuple):
    dialler: str
    dialled: str
    paths: tuple[Path, ...]
    guest: str | None
    """The id of the dialler's token, if it is a guest."""


class LinkMonitor:
    def __init__(
        self,
        cluster: Cluster,
        forecaster: type[Forecaster],
        send: Callable[[str, Message], None],
        clock: Callable[[], float],
    ) -> None:
        self.measurements = MeasurementService(forecaster)
        self.prober = Prober(self.measurements, cluster.shared)
        self._cluster = cluster
        self._send = send
        self._clock = clock
        self._ways: dict[Link, list[_Way]] = {}
        """For each probe under way, how it is being dialled, and what there is left to try."""
        self._proven: dict[frozenset[str], _Way] = {}
        """The way that last worked between two workers. If that fails, their link is down."""

    def send_probes(self, links: Iterable[Link]) -> None:
        """Asks the workers to run the probes that the prober has started."""
        for link in links:
            self._ways[link] = ways = self._ways_across(link)
            if ways:
                self._send_probe(link, ways[0])
            else:
                self.on_probed(Probed(link[0], 0.0, error="neither worker listens", target=link[1]))

    def on_probed(self, result: Probed) -> None:
        """If one end could not dial the other, the other has its turn."""
        link = result.source, result.target
        ways = self._ways.pop(link, [])
        if result.unreachable and len(ways) > 1:
            self._ways[link] = ways[1:]
            self._send_probe(link, ways[1])
            return
        if result.error:
            self._proven.pop(frozenset(link), None)
        elif ways:
            self._proven[frozenset(link)] = ways[0]
        self.prober.finish(link, result, self._clock())

    def drop_probes(self, worker: str) -> None:
        """A request or a result may have been lost with the worker's last control connection."""
        self.prober.forget(worker, self._clock())
        self._ways = {link: ways for link, ways in self._ways.items() if worker not in link}

    def on_disconnect(self, worker: str) -> None:
        self.drop_probes(worker)
        self.measurements.forget(worker)
        self._proven = {ends: way for ends, way in self._proven.items() if worker not in ends}

    async def measure(self, links: list[Link]) -> None:
        """Returns once each link has been probed, or is in use, or has lost a worker."""
        began = self._clock()
        while links:
            self.send_probes(self.prober.start(links, self._clock()))
            await asyncio.sleep(_POLL)
            views = self.measurements.link_views(self._clock())
            links = [
                link
                for link in links
                if self._cluster.connected.issuperset(link)
                and views.get(link, UNMEASURED).needs_measuring(began)
            ]

    def links(self) -> list[LinkStatus]:
        now = self._clock()

        def status(link: Link) -> LinkStatus:
            record, view = self.measurements.links[link], views[link]
            latest = view.samples[-1] if view.samples else None
            return LinkStatus(
                *link,
                bandwidth=latest.value if latest else None,
                age=round(now - latest.time, 3) if latest else None,
                predicted=view.forecast.mean if view.forecast else None,
                prediction_error=view.forecast.error if view.forecast else None,
                round_trip=record.round_trip,
                flow=record.carrying(now),
                probe_bytes=record.probe_bytes,
                error=record.error,
            )

        views = self.measurements.link_views(now)
        return [status(link) for link in sorted(views) if not any(map(is_temporary, link))]

    def _ways_across(self, link: Link) -> list[_Way]:
        """The end with more uplinks dials first, or else the receiving one."""
        ends = [self._cluster.workers[name] for name in reversed(link)]
        ends.sort(key=lambda end: -len(end.uplinks))
        ways = [
            _Way(dialler.name, dialled.name, _paths(dialler, dialled), dialler.guest)
            for dialler, dialled in (ends, ends[::-1])
            if dialled.addresses
        ]
        return [way for way in ways if way == self._proven.get(frozenset(link))] or ways

    def _send_probe(self, link: Link, way: _Way) -> None:
        if way.guest:
            self._send(way.dialled, ExpectProbe(*link, way.guest))
        self._send(way.dialler, Probe(*link, way.paths))


def _paths(dialler: WorkerRecord, dialled: WorkerRecord) -> tuple[Path, ...]:
    """The direct paths of a link. A probe spares metered and backup uplinks where it can."""
    far = {address: uplink for uplink in dialled.uplinks for address in uplink.addresses}
    paths = [
        Path(address, None, uplink, far.get(address))
        for uplink in dialler.uplinks or (None,)
        for address in dialled.addresses
    ]

    def cost(path: Path) -> tuple[int, int]:
        ends = [end for end in (path.uplink, path.far_uplink) if end]
        return sum(end.backup for end in ends), sum(end.metered for end in ends)

    least = min(map(cost, paths))
    return tuple(path for path in paths if cost(path) == least)

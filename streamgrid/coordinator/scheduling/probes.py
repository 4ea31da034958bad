"""Runs the measurement service: sends its probes, and says how links stand."""

import asyncio
from collections.abc import Callable, Iterable

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import WorkerRecord
from streamgrid.forecasting import Forecaster
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.measurement.probe_budget import Prober
from streamgrid.measurement.scheduler_views import UNMEASURED, Link
from streamgrid.protocol.messages import ExpectProbe, Message, Probe, Probed
from streamgrid.protocol.paths import Path
from streamgrid.protocol.status import LinkStatus

_POLL = 0.02


class LinkMonitor:
    def __init__(
        self,
        cluster: Cluster,
        forecaster: type[Forecaster],
        send: Callable[[str, Message], None],
        clock: Callable[[], float],
    ) -> None:
        self.measurements = MeasurementService(forecaster)
        self.prober = Prober(self.measurements, cluster.connected)
        self._cluster = cluster
        self._send = send
        self._clock = clock

    def send_probes(self, links: Iterable[Link]) -> None:
        """Asks the workers to run the probes that the prober has started."""
        for source, target in links:
            dialled, dialler = self._cluster.workers[source], self._cluster.workers[target]
            has_more_uplinks = len(dialled.uplinks) > len(dialler.uplinks)
            if not dialled.addresses or (has_more_uplinks and dialler.addresses):
                dialled, dialler = dialler, dialled
            if not dialled.addresses:
                self.on_probed(Probed(source, 0.0, error="neither worker listens", target=target))
                continue
            if dialler.guest:
                self._send(dialled.name, ExpectProbe(source, target, dialler.guest))
            self._send(dialler.name, Probe(source, target, _paths(dialler, dialled)))

    def on_probed(self, result: Probed) -> None:
        self.prober.finish((result.source, result.target), result, self._clock())

    def on_disconnect(self, worker: str) -> None:
        self.prober.forget(worker, self._clock())
        self.measurements.forget(worker)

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
        return [status(link) for link in sorted(views)]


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

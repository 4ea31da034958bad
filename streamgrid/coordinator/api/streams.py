"""A job's streams and their paths, put together from both ends' reports. No I/O."""

from collections.abc import Iterator

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.machine import Job
from streamgrid.measurement.flow_meter import STALE_AFTER
from streamgrid.measurement.path_totals import identity, merged, with_totals
from streamgrid.protocol.status import ChannelStatus, PathState, PathStatus, UplinkState
from streamgrid.protocol.status_text import describe_outage


def channels(job: Job, now: float) -> Iterator[ChannelStatus]:
    """Yields each live stream, and each that has ended if any of it crossed a link."""
    record = job.record
    for consumer, task in record.tasks.items():
        if task.live:
            for channel in report.inputs if (report := job.report_of(consumer)) else ():
                yield replace(channel, paths=paths_of(job, channel.producer, consumer, now))
            continue
        for producer in record.spec.tasks[consumer].inputs:
            if paths := paths_of(job, producer, consumer, now):
                received = sum(path.bytes_sent - path.bytes_resent for path in paths)
                yield ChannelStatus(producer, consumer, False, 0, received, 0, paths=paths)


def paths_of(job: Job, producer: str, consumer: str, now: float) -> tuple[PathStatus, ...]:
    """The producer's word counts, but only the consumer knows why its own dialling fails."""
    found = {identity(path): path for path in _reported(job, producer, consumer, now)}
    for failed in _reported(job, consumer, producer, now):
        known = found.setdefault(identity(failed), PathStatus(*identity(failed), PathState.DOWN))
        if known.state is PathState.DOWN and not known.error:
            found[identity(failed)] = replace(known, error=failed.error)
    totals = job.record.path_totals.get(producer, {}).get(consumer, ())
    placements = (job.record.tasks[end].placement for end in (producer, consumer))
    ends = [placement.worker for placement in placements if placement]
    paths = with_totals([_completed(path, job.cluster, ends) for path in found.values()], totals)
    return tuple(sorted(paths, key=lambda p: (p.relay or "", p.uplink or "", p.address)))


def _completed(path: PathStatus, cluster: Cluster, ends: list[str]) -> PathStatus:
    """Adds what a runner is not told: why an uplink or a relay was taken from it."""
    owner = next((name for name in ends if cluster.uplinks.get(name)), "")
    uplinks = [
        uplink
        for name in ends
        if (worker := cluster.workers.get(name))
        for uplink in worker.uplinks
        if (name, uplink.device) == (owner, path.uplink) or path.address in uplink.addresses
    ]
    cause = _cause_of_outage(path, cluster, owner) if path.state is PathState.DOWN else None
    return replace(
        path,
        error=cause or path.error,
        backup=any(uplink.backup for uplink in uplinks),
        metered=any(uplink.metered for uplink in uplinks),
    )


def _cause_of_outage(path: PathStatus, cluster: Cluster, owner: str) -> str | None:
    for uplink in cluster.uplinks.get(owner, ()):
        if uplink.device == path.uplink and uplink.state is not UplinkState.UP:
            return describe_outage(owner, uplink, in_full=True)
    if not (relay := cluster.workers.get(path.relay or "")):
        return None
    if relay.lost:
        return f'relay "{relay.name}" {relay.lost}'
    if cluster.is_spent(relay.name):
        return f'relay "{relay.name}" has used its monthly budget'
    return f'relay "{relay.name}" is draining' if relay.draining else None


def _reported(job: Job, task: str, peer: str, now: float) -> list[PathStatus]:
    report, tasks = job.report_of(task), job.record.tasks
    if not (report and tasks[task].live and tasks[peer].live):
        return []
    paths = merged(report.paths.get(peer, ()))
    is_stale = now > job.heard_at[report.epoch] + STALE_AFTER
    return [replace(path, flow=0.0) for path in paths] if is_stale else paths

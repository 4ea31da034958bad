"""A stream's paths in words, the same on a terminal and in the dashboard."""

from collections import Counter
from collections.abc import Iterator, Sequence

from streamgrid.errors import listing
from streamgrid.protocol.status import ChannelStatus, JobStatus, PathState, PathStatus, Standby
from streamgrid.units import format_rate, format_size

HEADINGS = ("STREAM", "PATH", "STATE", "FLOW", "SENT", "RESENT", "ROUND TRIP", "")
_STANDBY = {
    Standby.UNNEEDED: "not needed for now",
    Standby.BACKUP: "held in reserve until no other path works",
    Standby.NO_GAIN: "tried, and too slow to raise the total",
    Standby.SHARED: "tried, and it only took from the other paths",
    Standby.CONTENDED: "it would only crowd out others' traffic",
}
_SHARES_LISTED = 4


def is_plain(paths: Sequence[PathStatus]) -> bool:
    """Whether there is at most one direct path, so that naming it would tell a user nothing."""
    return len(paths) <= 1 and not any(path.relay or path.uplink for path in paths)


def with_paths(status: JobStatus) -> list[ChannelStatus]:
    return [channel for channel in status.channels if not is_plain(channel.paths)]


def names(paths: Sequence[PathStatus]) -> list[str]:
    """Names each path. An address is given only where nothing else tells two paths apart."""

    def name(path: PathStatus) -> str:
        route = f"via {path.relay}" if path.relay else "direct"
        return f"{route} on {path.uplink}" if path.uplink else route

    counts = Counter(map(name, paths))
    return [
        f"{name(path)} to {path.address}" if path.address and counts[name(path)] > 1 else name(path)
        for path in paths
    ]


def missed(paths: Sequence[PathStatus]) -> list[PathStatus]:
    """The paths that fail, but for unused addresses of a worker that is reached at another."""
    ways = {(path.uplink, path.relay) for path in paths if path.state.works}
    failing = (path for path in paths if path.state.fails)
    return [path for path in failing if path.bytes_sent or (path.uplink, path.relay) not in ways]


def remark(path: PathStatus) -> str:
    """Says why a path carries nothing, or less than it might."""
    if path.state is PathState.DOWN:
        return path.error or "it has not answered yet"
    if path.state is PathState.STALLED:
        return "it has stopped answering"
    if path.state is PathState.STANDBY:
        return _STANDBY[path.standby] if path.standby else ""
    if path.state is PathState.CLOSED and path.error:
        return f"it never connected: {path.error}"
    if not path.lossy:
        return ""
    return f"loses {path.loss:.2%} of packets" if path.loss else "loses packets further on"


def flow_of(path: PathStatus, paths: Sequence[PathStatus]) -> str:
    if not path.flow:
        return "-"
    return f"{format_rate(path.flow)} ({_share(path.flow, sum(each.flow for each in paths))})"


def round_trip_of(path: PathStatus) -> str:
    if path.round_trip is None:
        return "-"
    return f"{path.round_trip * 1000:.{int(path.round_trip < 0.01)}f} ms"


def rows(status: JobStatus) -> Iterator[tuple[str, ...]]:
    """Yields the cells under `HEADINGS`, for each path of each stream that is not plain."""
    for channel in with_paths(status):
        stream, paths = _stream(channel), channel.paths
        whole = sum(path.bytes_sent for path in paths)
        for name, path in zip(names(paths), paths, strict=True):
            sent, resent = path.bytes_sent, path.bytes_resent
            yield (
                stream if path is paths[0] else "",
                name,
                path.state,
                flow_of(path, paths),
                f"{format_size(sent)} ({_share(sent, whole)})" if sent else "-",
                format_size(resent) if resent else "-",
                round_trip_of(path),
                remark(path),
            )


def shares(channel: ChannelStatus, *, in_all: bool = False) -> str:
    """Lists each path's share of the present flow, or of all that was sent.

    Only a list that has to be cut is sorted, or equal paths would keep changing places.
    """
    amounts = [path.bytes_sent if in_all else path.flow for path in channel.paths]
    used = [each for each in zip(amounts, names(channel.paths), strict=True) if each[0]]
    if len(used) > _SHARES_LISTED:
        used.sort(reverse=True)
    parts = (f"{_share(amount, sum(amounts))} {name}" for amount, name in used)
    return listing(parts, _SHARES_LISTED)


def in_use(channel: ChannelStatus) -> int:
    return sum(path.state is PathState.ACTIVE and path.flow > 0 for path in channel.paths)


def describe_sum(channel: ChannelStatus) -> str:
    flow = format_rate(sum(path.flow for path in channel.paths))
    return (
        f"{_stream(channel)} has {in_use(channel)} paths that add up to {flow}: {shares(channel)}"
    )


def describe_totals(status: JobStatus) -> list[str]:
    return [
        f"{_stream(channel)} went {text}"
        for channel in with_paths(status)
        if (text := shares(channel, in_all=True))
    ]


def _stream(channel: ChannelStatus) -> str:
    return f"{channel.producer} > {channel.consumer}"


def _share(part: float, whole: float) -> str:
    return "<1%" if part < whole / 100 else f"{part / whole:.0%}"

"""What `why` says of one stream's paths: what holds them back, and whether more would help.

No I/O.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from streamgrid.coordinator.api.streams import paths_of
from streamgrid.coordinator.cluster.eligibility import format_labels
from streamgrid.coordinator.job.machine import Job
from streamgrid.errors import listing
from streamgrid.protocol import path_text
from streamgrid.protocol.status import PathState, PathStatus, Remedy, Standby, Traffic, UplinkState
from streamgrid.protocol.status_text import describe_outage
from streamgrid.units import format_rate, format_size

COMMANDS = {
    Remedy.LOAD_BBR: "sudo modprobe tcp_bbr",
    Remedy.ALLOW_BBR: (
        "sudo sysctl -w net.ipv4.tcp_allowed_congestion_control="
        '"$(cat /proc/sys/net/ipv4/tcp_allowed_congestion_control) bbr"'
    ),
    Remedy.UNLOCK_ROUTE: (
        "ip route show table all | sed -n 's/ *$//; s/congctl lock/congctl/p' "
        "| sudo xargs -rL1 ip route change"
    ),
    Remedy.RAISE_WMEM: "sudo sysctl -w net.ipv4.tcp_wmem='4096 16384 67108864'",
}
"""These are to be pasted into a shell, so no text from a user or a worker may go into them."""
_OBSTACLES = {
    Remedy.LOAD_BBR: "has not loaded BBR, which copes with loss",
    Remedy.ALLOW_BBR: "does not let the worker's user choose BBR, which copes with loss",
    Remedy.UNLOCK_ROUTE: "has a route that locks out BBR, which copes with loss",
    Remedy.RAISE_WMEM: "allows send buffers that are too small for this rate and round trip",
}
_PATHS_LISTED = 12
_NEAR_THE_CAP = 0.8
_SHARING = Standby.SHARED, Standby.CONTENDED


@dataclass
class PathExplainer:
    _job: Job
    _producer: str
    _consumer: str
    _source: str
    _target: str
    _now: float

    def __post_init__(self) -> None:
        job = self._job
        self._cluster = job.cluster
        self._via = job.record.spec.tasks[self._consumer].via.get(self._producer)
        paths = paths_of(job, self._producer, self._consumer, self._now)
        self._paths = [path for path in paths if path.state is not PathState.CLOSED]
        self._active = [path for path in self._paths if path.state is PathState.ACTIVE]

    @property
    def is_plain(self) -> bool:
        return path_text.is_plain(self._paths)

    @property
    def has_failures(self) -> bool:
        return not self.is_plain and any(path.state.fails for path in self._paths)

    def listing(self) -> Iterator[str]:
        if self.is_plain:
            return
        count = f"{len(self._active)} of {len(self._paths)} in use"
        yield f'paths: {count}, from "{self._producer}" to "{self._consumer}"'
        named = [*zip(path_text.names(self._paths), self._paths, strict=True)]
        named.sort(key=lambda each: (-each[1].flow, not each[1].state.fails))
        yield from (f"  {name}: {self._describe(path)}" for name, path in named[:_PATHS_LISTED])
        if len(named) > _PATHS_LISTED:
            yield f"  and {len(named) - _PATHS_LISTED} more, which `status` lists"

    def _describe(self, path: PathStatus) -> str:
        remark = path_text.remark(path)
        if path.state is not PathState.ACTIVE:
            return f"{path.state} ({remark})" if remark else path.state
        facts = [path_text.flow_of(path, self._paths) if path.flow else "idle"]
        facts += ["full"] * path.full
        facts += [f"round trip {path_text.round_trip_of(path)}"] * (path.round_trip is not None)
        return ", ".join(filter(None, [*facts, remark]))

    # What holds the paths back.

    def causes(self) -> Iterator[str]:
        if window := self._capped_window():
            yield (
                f"max_window lets only {format_size(window)} be on its way, "
                "which is too little for this rate and round trip"
            )
        if lossy := [path for path in self._active if path.lossy]:
            yield self._describe_loss(lossy)
        if shared := self._names(lambda path: path.standby in _SHARING):
            yield (
                f"a shared uplink. What went {shared} crossed the same bottleneck as the rest, "
                f"such as the line of {self._ends}"
            )
        if any(path.contended for path in self._active):
            yield "other traffic. It keeps a queue at the bottleneck, and is left its share"
        if slow := self._names(lambda path: bool(path.relay) and path.standby is Standby.NO_GAIN):
            yield f"a slow relay. Too little went {slow} to raise the total"
        for worker, cap in self._capped_relays().items():
            yield f"relay {worker} is at its --max-rate of {format_rate(cap)}"

    def _describe_loss(self, lossy: list[PathStatus]) -> str:
        worst = max(lossy, key=lambda path: path.loss)
        which = "The link" if self.is_plain else f"The path {self._names(lambda p: p is worst)}"
        lost = f"{worst.loss:.2%} of its packets" if worst.loss else "packets beyond its relay"
        text = f"packet loss. {which} loses {lost} although no queue is full"
        if not worst.congestion_control:
            return text
        connections = f"{worst.connections} connection{'s' * (worst.connections != 1)}"
        return f"{text}, and has {connections} with {worst.congestion_control}"

    # Whether more paths would help.

    def outlook(self) -> str:
        if self._capped_window():
            return "would not help until max_window is raised"
        if any(path.standby in _SHARING for path in self._paths):
            reasons = [f"would help only on another line, given with --uplink to {self._ends}"]
        elif untried := self._names(lambda path: path.standby is Standby.UNNEEDED):
            reasons = [f"may help, and the stream is about to try {untried}"]
        else:
            reasons = [self._about_relays(), *self._unused_relays()]
        return "; ".join([*reasons, *self._unused_uplinks()])

    def _about_relays(self) -> str:
        relayed = [path for path in self._paths if path.relay]
        if self._via is None and not relayed:
            if all(path.state.fails for path in self._paths):
                return "if neither end can dial the other, start a worker that both can reach"
            return "may help, but the stream has no `via` labels, so it uses no relay"
        labelled = f" labelled {format_labels(self._via)}" if self._via else ""
        if not relayed and not self._labelled():
            return f"may help, but there is no other worker{labelled} to be a relay"
        if all(path.state.fails for path in relayed):
            return "may help, but no relay can be used"
        if any(path.standby is Standby.NO_GAIN for path in relayed):
            return f"would help only through a faster relay{labelled}"
        return f"may help, unless they share a bottleneck; start another relay{labelled}"

    def _labelled(self) -> list[str]:
        wanted, ends = (self._via or {}).items(), (self._source, self._target)
        workers = sorted(self._cluster.workers.items())
        return [
            name for name, each in workers if name not in ends and wanted <= each.labels.items()
        ]

    def _unused_relays(self) -> list[str]:
        """Says what is wrong with the first few workers that have the labels and cannot relay."""
        if self._via is None:
            return []
        cluster, able = self._cluster, self._cluster.relays(self._via)
        used = {path.relay for path in self._active}
        return [
            f'worker "{name}" {inability}'
            if (inability := cluster.inability_to_relay(self._via, name))
            else cluster.condition(name)
            for name in self._labelled()
            if name not in able and name not in used
        ][:3]

    def _unused_uplinks(self) -> Iterator[str]:
        reserve = {path.uplink for path in self._paths if path.standby is Standby.BACKUP}
        for worker in (self._source, self._target):
            for uplink in self._cluster.uplinks.get(worker, ()):
                if uplink.state is not UplinkState.UP:
                    yield describe_outage(worker, uplink)
                elif uplink.backup and uplink.device in reserve:
                    yield f"uplink {uplink.device} of {worker} is a backup, held in reserve"

    # What would help.

    def repair(self) -> str | None:
        if self.is_plain or not (missed := path_text.missed(self._paths)):
            return None
        noun = "path" if len(missed) == 1 else "paths"
        return f"getting the {noun} {self._names(missed.__contains__)} to work"

    def remedies(self) -> Iterator[str]:
        """Yields the settings that are known to hold the stream back."""
        if self._capped_window():
            yield f"a larger max_window on both {self._source} and {self._target}"
        if any(path.remedy for path in self._active):
            yield "the command below"
        yield from (f"a higher --max-rate on {worker}" for worker in self._capped_relays())
        used = {path.uplink for path in self._active}
        for worker in (self._source, self._target):
            for uplink in self._cluster.uplinks.get(worker, ()):
                if uplink.device in used and (cap := reached_cap(uplink.traffic)):
                    where = f"uplink {uplink.device} of {worker}"
                    yield f"a higher max_rate for {where}, which is capped at {format_rate(cap)}"

    def commands(self) -> Iterator[str]:
        for remedy in dict.fromkeys(path.remedy for path in self._active if path.remedy):
            yield f"kernel: {self._source} {_OBSTACLES[remedy]}. An administrator there should run:"
            yield f"  {COMMANDS[remedy]}"

    def _capped_window(self) -> int | None:
        """A window that fills every path is large enough, though it may be at its cap."""
        if all(path.full for path in self._active):
            return None
        report = self._job.report_of(self._producer)
        return report.stats.capped_windows.get(self._consumer) if report and report.stats else None

    def _capped_relays(self) -> dict[str, float]:
        relays, traffic = (path.relay for path in self._active if path.relay), self._cluster.traffic
        return {name: cap for name in relays if (cap := reached_cap(traffic.get(name)))}

    def _names(self, is_meant: Callable[[PathStatus], bool]) -> str:
        named = zip(path_text.names(self._paths), self._paths, strict=True)
        return listing((name for name, path in named if is_meant(path)), 3)

    @property
    def _ends(self) -> str:
        return f"{self._source} or {self._target}"


def reached_cap(traffic: Traffic | None) -> float | None:
    """Returns the `max_rate`, if the traffic is about that in either direction."""
    if not (traffic and traffic.max_rate):
        return None
    is_near = max(traffic.sending, traffic.receiving) >= _NEAR_THE_CAP * traffic.max_rate
    return traffic.max_rate if is_near else None

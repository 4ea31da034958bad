"""Which relays each stream may pass through, and the tickets that let it. No I/O.

A stream has relays if it has `via` labels, if neither of its workers listens, or if they turn out
to be walled off from each other. A hand-over has relays in the last two cases. The choice is part
of the job's record, so a restarted coordinator goes on with it before any worker has rejoined.
"""

import hmac
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import msgspec

from streamgrid.coordinator.cluster.eligibility import Cluster, format_labels
from streamgrid.coordinator.job.job_record import JobRecord, Placement, RelayedLink, WorkerRecord
from streamgrid.coordinator.job.walls import Walls
from streamgrid.measurement.scheduler_views import UNMEASURED, Link, LinkView
from streamgrid.protocol.assignments import InstanceReport
from streamgrid.protocol.paths import Ticket
from streamgrid.protocol.status import PathState

MAX_RELAYS = 8
PATIENCE = 10.0
"""How long a path may take to work. Relays that work are changed no more often than this."""
_FORGIVEN_AFTER = 300.0
_MUCH_FASTER = 2.0
_WORKING = (PathState.ACTIVE, PathState.STANDBY)

Links = Mapping[Link, LinkView]


def relays_between(
    cluster: Cluster, via: Mapping[str, str] | None, source: str, target: str, links: Links
) -> tuple[str, ...]:
    """The relays that a new stream between these workers would be given, the best first."""
    if (link := _relayed_link(cluster, via, source, target)) is None:
        return ()
    return tuple(_rates(link, _candidates(cluster, link), links))[:MAX_RELAYS]


def describe_no_path(source: str, target: str, way_out: str) -> str:
    return (
        f'a path between workers "{source}" and "{target}", which run with --no-listen and so have '
        f"no address to try; {way_out}"
    )


def how_to_get_a_relay(cluster: Cluster, labels: Mapping[str, str]) -> str:
    if absent := cluster.ever_relays(labels):
        return cluster.condition(absent[0])
    if not labels:
        has_guests = any(worker.guest for worker in cluster.workers.values())
        proviso = "; a stream passes through a guest only by its `via` labels" if has_guests else ""
        return f"start a worker that listens{proviso}"
    way_out = f"start a worker that listens and has the labels {format_labels(labels)}"
    for name in sorted(cluster.connected):
        if labels.items() <= cluster.workers[name].labels.items():
            return f'{way_out}; worker "{name}" {cluster.inability_to_relay(labels, name)}'
    return way_out


@dataclass
class _Choice:
    """The relays of one link. A path through a relay goes by its name, and a direct one by None."""

    link: RelayedLink
    relays: list[str]
    reviewed_at: float
    streams: list[tuple[int, str]] = field(default_factory=list)
    """The epoch of each stream's producer, and the name of its consumer."""
    paths: dict[str | None, set[PathState]] | None = None
    """The states that the producers report. None until one of them has been heard from."""
    down_since: dict[str, float] = field(default_factory=dict)
    dropped_at: dict[str, float] = field(default_factory=dict)
    """When each relay was last replaced for a path that stayed down."""
    held_since: dict[str, float] = field(default_factory=dict)
    """The relays that are draining, but cannot be spared yet."""

    def observe(self, reports: Mapping[int, InstanceReport], now: float) -> None:
        heard = [reports[at].paths.get(name, ()) for at, name in self.streams if at in reports]
        paths: dict[str | None, set[PathState]] = {}
        for path in (path for stream in heard for path in stream):
            paths.setdefault(path.relay, set()).add(path.state)
        self.paths = paths if heard else None
        self.down_since = {
            name: self.down_since.get(name, now)
            for name in self.relays
            if name in paths and not self.works(name)
        }

    def works(self, relay: str | None) -> bool:
        return not self._states(relay).isdisjoint(_WORKING)

    def is_idle(self, relay: str) -> bool:
        return PathState.ACTIVE not in self._states(relay)

    def _states(self, relay: str | None) -> set[PathState]:
        return (self.paths or {}).get(relay, set())


class Relays:
    """Keeps a job's relays chosen, as its tasks move and as workers come and go."""

    def __init__(
        self,
        record: JobRecord,
        cluster: Cluster,
        reports: Mapping[int, InstanceReport],
        links: Callable[[float], Links],
    ) -> None:
        self._record = record
        self._cluster = cluster
        self._reports = reports
        self._links = links
        self._choices: dict[RelayedLink, _Choice] = {}
        self._walls = Walls(record, cluster, reports)
        self._surveyed: object = None
        self._now = 0.0

    def step(self, now: float) -> None:
        record, self._now = self._record, now
        move = record.migration
        moving = {move.source.worker, move.target.worker} if move else set()
        for link, choice in self._choices.items():
            # An old connection that works is of no use to a hand-over, which has to dial.
            if link.walled and choice.works(None) and {link.source, link.target} != moving:
                self._walls.remove(link.source, link.target)
        self._walls.observe()
        if self._surveyed != self._revisions:
            self._survey()
        for choice in self._choices.values():
            choice.observe(self._reports, now)
            self._revise(choice)
        record.choose_relays([(link, tuple(each.relays)) for link, each in self._choices.items()])
        self._surveyed = self._revisions

    def of(self, producer: str, consumer: str, source: str, target: str) -> tuple[str, ...]:
        """The relays that a stream has between these workers."""
        link = self._link(producer, consumer, source, target)
        return tuple(self._choices[link].relays) if link in self._choices else ()

    def of_handover(self) -> tuple[str, ...]:
        link = self._handover_link()
        return tuple(self._choices[link].relays) if link in self._choices else ()

    def wall_off(self, source: str, target: str) -> bool:
        """Has two workers meet at relays from now on, unless they do so already or none can."""
        link = RelayedLink(source, target, (), walled=True)
        if self._link_between(source, target, None) or not _candidates(self._cluster, link):
            return False
        self._walls.add(source, target)
        return True

    def in_use(self) -> set[str]:
        return {name for _, relays in self._record.relays for name in relays}

    def tickets(self) -> dict[str, tuple[Ticket, ...]]:
        """For each worker, the tickets in which it is the relay or an end."""
        meetings = {
            (relay, *sorted((link.source, link.target)))
            for link, relays in self._record.relays
            for relay in relays
        }
        tickets = defaultdict[str, tuple[Ticket, ...]](tuple)
        for names in sorted(meetings):
            ticket = self._ticket(*(self._cluster.workers[name] for name in names))
            for name in names:
                tickets[name] += (ticket,)
        return dict(tickets)

    def shortage(self) -> str | None:
        """What a running stream waits for, if it has no path at all."""
        cluster = self._cluster
        for link in self._pathless():
            if spent := self._spent_relay(link):
                return f"next month, since {cluster.condition(spent)}"
            way_out = how_to_get_a_relay(cluster, dict(link.labels))
            return describe_no_path(link.source, link.target, way_out)
        return None

    def wait_only_for_budgets(self) -> bool:
        return all(map(self._spent_relay, self._pathless()))

    def depending_on(self, relay: str) -> list[RelayedLink] | None:
        """The links that cannot spare a draining relay. None while another way is being tried."""
        choices = [each for each in self._choices.values() if relay in each.relays]
        if relay not in self.in_use():
            return []
        for choice in choices:
            if relay not in choice.held_since:
                return None
            has_direct = self._has_direct(choice.link) and not choice.link.walled
            has_others = has_direct or {*choice.relays} - {*choice.held_since}
            if has_others and self._now < choice.held_since[relay] + PATIENCE:
                return None
        return [choice.link for choice in choices] or None

    @property
    def _revisions(self) -> object:
        return self._record.revision, self._cluster.revision, self._walls.pairs

    def _link(self, producer: str, consumer: str, source: str, target: str) -> RelayedLink | None:
        via = self._record.spec.tasks[consumer].via.get(producer)
        return self._link_between(source, target, via)

    def _handover_link(self) -> RelayedLink | None:
        move = self._record.migration
        if not move or move.committed:
            return None
        ends = move.source, move.target
        if any(self._cluster.incarnation(each.worker) != each.incarnation for each in ends):
            return None
        return self._link_between(move.source.worker, move.target.worker, None)

    def _link_between(
        self, source: str, target: str, via: Mapping[str, str] | None
    ) -> RelayedLink | None:
        if self._walls.is_between(source, target):
            return RelayedLink(source, target, _sorted(via), walled=True)
        return _relayed_link(self._cluster, via, source, target)

    def _survey(self) -> None:
        """Finds the links that need relays. A successor needs its own while it prepares."""
        stored, earlier, self._choices = dict(self._record.relays), self._choices, {}

        def keep(link: RelayedLink) -> _Choice:
            if link not in self._choices:
                fresh = _Choice(link, list(stored.get(link, ())), self._now)
                self._choices[link] = earlier.get(link, fresh)
                self._choices[link].streams = []
            return self._choices[link]

        for producer, source, consumer, target in self._streams():
            if link := self._link(producer, consumer, source.worker, target.worker):
                keep(link).streams.append((source.epoch, consumer))
        if link := self._handover_link():
            keep(link)

    def _streams(self) -> Iterator[tuple[str, Placement, str, Placement]]:
        record, incarnation = self._record, self._cluster.incarnation
        places = defaultdict[str, list[Placement]](list)
        move = record.migration
        successor = [(move.task, move.target)] if move and not move.committed else []
        for name, placement in (*record.live_tasks().items(), *successor):
            if incarnation(placement.worker) == placement.incarnation:
                places[name].append(placement)
        for consumer, task in record.spec.tasks.items():
            for producer in task.inputs:
                for source in places[producer]:
                    yield from ((producer, source, consumer, each) for each in places[consumer])

    def _revise(self, choice: _Choice) -> None:
        link, now, workers = choice.link, self._now, self._cluster.workers
        present = [name for name in choice.relays if self._may_stay(choice, name)]
        kept = [name for name in present if not workers[name].draining]
        is_sparable = any(map(choice.works, (None, *kept)))
        held = [] if is_sparable else [name for name in present if name not in kept]
        choice.held_since = {name: choice.held_since.get(name, now) for name in held}
        spare = [name for name in _candidates(self._cluster, link) if name not in kept]
        free = max(1, MAX_RELAYS - len(held)) - len(kept)
        if spare and (free > 0 or now >= choice.reviewed_at + PATIENCE):
            choice.reviewed_at = now
            kept = _refilled(choice, kept, spare, max(0, free), self._links(now), now)
        if {*kept, *held} != {*choice.relays}:
            choice.relays = [*kept, *held][:MAX_RELAYS]

    def _may_stay(self, choice: _Choice, name: str) -> bool:
        """A relay that only we have lost touch with stays, for as long as its path works."""
        cluster = self._cluster
        if not cluster.may_relay(dict(choice.link.labels), name) or cluster.is_spent(name):
            return False
        return not cluster.workers[name].lost or choice.paths is None or choice.works(name)

    def _has_direct(self, link: RelayedLink) -> bool:
        return self._cluster.listens(link.source) or self._cluster.listens(link.target)

    def _pathless(self) -> list[RelayedLink]:
        bare = (link for link, relays in self._record.relays if not relays)
        return [link for link in bare if not self._has_direct(link)]

    def _spent_relay(self, link: RelayedLink) -> str | None:
        cluster = self._cluster
        present = filter(cluster.connected.__contains__, cluster.ever_relays(dict(link.labels)))
        return next(filter(cluster.is_spent, present), None)

    def _ticket(self, relay: WorkerRecord, *ends: WorkerRecord) -> Ticket:
        """The secret covers the guests' tokens, so whoever held a name before has lost it."""
        job, holders = self._record.id, [(each.name, each.guest) for each in (relay, *ends)]
        text = msgspec.msgpack.encode((job, holders))
        secret = hmac.digest(self._cluster.ticket_key, text, "sha256")
        is_walled = self._walls.is_between(*(end.name for end in ends))
        addresses = {end.name: () if is_walled else end.addresses for end in ends}
        return Ticket(job, relay.name, relay.addresses, addresses, secret)


def _relayed_link(
    cluster: Cluster, via: Mapping[str, str] | None, source: str, target: str
) -> RelayedLink | None:
    if source == target or (via is None and (cluster.listens(source) or cluster.listens(target))):
        return None
    return RelayedLink(source, target, _sorted(via))


def _sorted(labels: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
    return tuple(sorted((labels or {}).items()))


def _candidates(cluster: Cluster, link: RelayedLink) -> list[str]:
    ends = link.source, link.target
    return [name for name in cluster.relays(dict(link.labels)) if name not in ends]


def _refilled(
    choice: _Choice, kept: Sequence[str], spare: Sequence[str], free: int, links: Links, now: float
) -> list[str]:
    """Fills the free places, and replaces the relays that stay down or else one that is slow.

    A relay that has lately been replaced for being down is tried again only after all the others.
    """
    choice.dropped_at = {
        name: at for name, at in choice.dropped_at.items() if now < at + _FORGIVEN_AFTER
    }
    rates = _rates(choice.link, [*kept, *spare], links)
    queue = [name for name in rates if name in spare]
    queue.sort(key=lambda name: choice.dropped_at.get(name, -math.inf))
    chosen, queue = {*kept, *queue[:free]}, queue[free:]
    down = [name for name in kept if now >= choice.down_since.get(name, now) + PATIENCE]
    for old, new in zip(down, queue, strict=False):
        choice.dropped_at[old] = now
        chosen ^= {old, new}
    if queue and not (down or free or queue[0] in choice.dropped_at):
        slowest = min(filter(choice.is_idle, kept), key=rates.__getitem__, default=None)
        if slowest and rates[queue[0]] > _MUCH_FASTER * rates[slowest]:
            chosen ^= {slowest, queue[0]}
    return [name for name in rates if name in chosen]


def _rates(link: RelayedLink, relays: Iterable[str], links: Links) -> dict[str, float]:
    """What each relay is expected to carry, the best first. One not measured counts as average.

    Each link breaks ties in its own order, so that links spread over the relays.
    """
    shuffled = sorted(relays, key=lambda name: zlib.crc32(msgspec.msgpack.encode((name, link))))
    measured = {}
    for name in shuffled:
        hops = (links.get(hop, UNMEASURED) for hop in ((link.source, name), (name, link.target)))
        if known := [hop.forecast.mean for hop in hops if hop.forecast]:
            measured[name] = min(known)
    average = fmean(measured.values()) if measured else 0.0
    rates = ((name, measured.get(name, average)) for name in shuffled)
    return dict(sorted(rates, key=lambda each: -each[1]))

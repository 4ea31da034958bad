"""What relays add to a link, for the streams that may use them.

Where a stream flows, its paths are measured. Elsewhere a relay is good for the slower of its two
hops, and for nothing until both are known.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from streamgrid.measurement.scheduler_views import Link, hops
from streamgrid.scheduling.fluid_model import Stream, WorkerByTask
from streamgrid.scheduling.scheduler_api import Relaying, View

_RAMP = 5.0
"""The seconds that a new stream takes to bring in its relays, and to report what they carry."""
_FRESH = 10.0
_HEADROOM = 1.25


class RelayEstimates:
    def __init__(self, view: View, placement: WorkerByTask, share: Callable[[Link], float]) -> None:
        """`share` says what one link by itself offers the tasks in `placement`."""
        self._view = view
        self._placement = placement
        self._share = share
        self._streams = {
            (producer, name): view.tasks[name].relaying.get(producer)
            for name in placement
            for producer in view.tasks[name].inputs
            if producer in placement
        }
        self._relayed = {stream: each for stream, each in self._streams.items() if each}
        self._full_hops: dict[Link, float] = defaultdict(float)
        """What each hop carries of the streams that their paths hold back."""
        for stream, relaying in self._relayed.items():
            if self._is_held_back(stream):
                for relay, flow in relaying.flows.items():
                    for hop in hops(_link(stream, placement), relay):
                        self._full_hops[hop] += flow

    def offers(self, placement: WorkerByTask) -> dict[Link, float]:
        """Returns what the paths of each link deliver together, where that has relays."""
        return {link: self._together(link, streams) for link, streams in self._crossings(placement)}

    def paths(self, placement: WorkerByTask) -> list[tuple[Link, Link]]:
        """Returns the hops of each relay that a placement would newly rely on, the slower first."""
        pairs = (
            hops(link, relay)
            for link, streams in self._crossings(placement)
            if not self._are_on(link, streams)
            for relay in self._relays(link, streams)
        )
        return [(a, b) if self._hop(a) <= self._hop(b) else (b, a) for a, b in pairs]

    def is_in_doubt(self, hop: Link) -> bool:
        """Says whether a hop was never measured, or may be why its relay carries so little."""
        known = self._view.link(*hop)
        is_suspect = hop in self._full_hops or not known.forecast
        return is_suspect and known.needs_measuring(self._view.now - _FRESH)

    def _crossings(self, placement: WorkerByTask) -> Iterator[tuple[Link, list[Stream]]]:
        """A stream with no relays depends on its link alone, whatever else is on it."""
        if not self._relayed:
            return
        crossing = defaultdict[Link, list[Stream]](list)
        for stream in self._streams:
            crossing[_link(stream, placement)].append(stream)
        for link, streams in crossing.items():
            if link[0] != link[1] and self._relayed.keys() >= {*streams}:
                yield link, streams

    def _together(self, link: Link, streams: list[Stream]) -> float:
        direct = self._share(link)
        relayed = sum(min(map(self._hop, hops(link, r))) for r in self._relays(link, streams))
        relayings = [self._relayed[stream] for stream in streams]
        if self._are_on(link, streams):
            if any(map(self._is_held_back, streams)):
                return direct + _flow(relayings)
            return direct + max(relayed, _HEADROOM * _flow(relayings))
        if any(each.shared for each in relayings):
            # The bottleneck that the paths share may come along, and then relays add no more.
            links = {_link(stream, self._placement) for stream in streams}
            present = sum(map(self._share, links)) + _flow(relayings)
            return max(direct, min(direct + relayed, present))
        return direct + relayed

    def _hop(self, hop: Link) -> float:
        """Either hop may be what limits a full path, so only a fresh probe clears one."""
        known = self._view.link(*hop)
        if hop in self._full_hops:
            is_fresh = known.samples and self._view.now < known.samples[-1].time + _FRESH
            return max(self._full_hops[hop], known.samples[-1].value if is_fresh else 0.0)
        return self._share(hop) if known.forecast else 0.0

    def _relays(self, link: Link, streams: list[Stream]) -> list[str]:
        first, *others = (self._relayed[stream].relays for stream in streams)
        return [r for r in first if r not in link and all(r in each for each in others)]

    def _are_on(self, link: Link, streams: list[Stream]) -> bool:
        return all(_link(stream, self._placement) == link for stream in streams)

    def _is_held_back(self, stream: Stream) -> bool:
        """Says whether the stream has tried all its paths, and has more to send than they take."""
        has_settled = min(self._view.tasks[end].seconds_here for end in stream) >= _RAMP
        return has_settled and bool(self._view.link(*_link(stream, self._placement)).instants)


def _link(stream: Stream, placement: WorkerByTask) -> Link:
    return placement[stream[0]], placement[stream[1]]


def _flow(relayings: list[Relaying]) -> float:
    return sum(sum(each.flows.values()) for each in relayings)

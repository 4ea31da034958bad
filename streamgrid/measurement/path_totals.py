"""How much a job has sent by each path. No I/O.

A producer's counters begin again when it moves, restarts or connects anew, and go with it when it
ends. These totals outlast all of that. They are a part of the job's record, so a stored format.
"""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from streamgrid.protocol.status import PathState, PathStatus

_MAX_PATHS, _MAX_BYTES, _MAX_ERROR = 256, 2**62, 300
"""These keep a record fit to be stored, whatever a worker reports."""
_SUMMED = "connections", "flow", "bytes_sent", "bytes_resent"


class PathTotal(Struct, frozen=True, array_like=True):
    uplink: str | None
    relay: str | None
    address: str
    sent: int = 0
    resent: int = 0
    reading: tuple[int, int, int] = (0, 0, 0)
    """The producer's epoch and its two counters, when they were last added."""
    has_connected: bool = False
    error: str | None = None
    """Why it has never connected."""

    def plus(self, path: PathStatus, epoch: int) -> "PathTotal":
        last_epoch, sent, resent = self.reading
        if epoch != last_epoch or path.bytes_sent < sent or path.bytes_resent < resent:
            sent = resent = 0
        return replace(
            self.with_state_of(path),
            sent=min(self.sent + max(0, path.bytes_sent - sent), _MAX_BYTES),
            resent=min(self.resent + max(0, path.bytes_resent - resent), _MAX_BYTES),
            reading=(epoch, path.bytes_sent, path.bytes_resent),
        )

    def with_state_of(self, path: PathStatus) -> "PathTotal":
        if self.has_connected or path.state.works or path.connections or path.bytes_sent:
            return replace(self, has_connected=True, error=None)
        return replace(self, error=path.error[:_MAX_ERROR]) if path.error else self


def count(
    totals: Sequence[PathTotal], paths: Sequence[PathStatus], epoch: int
) -> tuple[PathTotal, ...]:
    """Adds what a report of one stream's producer has that is new.

    A path whose address has changed, as when the consumer has moved, keeps its total.
    """
    known, present = {identity(each): each for each in totals}, {*map(identity, paths)}
    for path in merged(paths[:_MAX_PATHS]):
        if (key := identity(path)) not in known:
            gone = (old for old in known if old[:2] == key[:2] and old not in present)
            busiest = max(gone, key=lambda old: known[old].sent, default=key)
            earlier = known.pop(busiest, PathTotal(*key))
            known[key] = PathTotal(
                *key, earlier.sent, earlier.resent, has_connected=earlier.has_connected
            )
        known[key] = known[key].plus(path, epoch)
    kept = (each for key, each in known.items() if each.sent or each.error or key in present)
    return tuple(kept)[-_MAX_PATHS:]


def note_failures(
    totals: Sequence[PathTotal], paths: Sequence[PathStatus]
) -> tuple[PathTotal, ...]:
    """Adds the paths that one stream's consumer has failed to dial, as far as there is room."""
    known = {identity(each): each for each in totals}
    for path in paths[:_MAX_PATHS]:
        if path.error:
            key = identity(path)
            known[key] = known.get(key, PathTotal(*key)).with_state_of(path)
    return tuple(known.values())[:_MAX_PATHS]


def with_totals(paths: Sequence[PathStatus], totals: Sequence[PathTotal]) -> Iterator[PathStatus]:
    """Yields the paths with their totals for counters, and then those that are no longer there.

    One that never connected is among those, unless the same way worked by another address.
    """
    known = {identity(each): each for each in totals}
    ways = {key[:2] for key, total in known.items() if total.has_connected}
    for path in paths:
        total = known.pop(identity(path), None)
        if total is None:
            yield path
        else:
            error = total.error if path.state is PathState.CLOSED else path.error
            yield replace(path, bytes_sent=total.sent, bytes_resent=total.resent, error=error)
    for key, total in known.items():
        if total.sent:
            yield PathStatus(
                *key, PathState.CLOSED, bytes_sent=total.sent, bytes_resent=total.resent
            )
        elif total.error and key[:2] not in ways:
            yield PathStatus(*key, PathState.CLOSED, error=total.error)


def merged(paths: Iterable[PathStatus]) -> list[PathStatus]:
    """Sums the paths that a user could not tell apart, as when each end dials the same relay."""
    found: dict[object, PathStatus] = {}
    for path in sorted(paths, key=lambda path: [*PathState].index(path.state)):
        if best := found.get(identity(path)):
            sums = {field: getattr(best, field) + getattr(path, field) for field in _SUMMED}
            path = replace(best, **sums)
        found[identity(path)] = path
    return [*found.values()]


def identity(path: PathStatus | PathTotal) -> tuple[str | None, str | None, str]:
    return path.uplink, path.relay, path.address

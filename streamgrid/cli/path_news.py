"""The lines that say when a job's paths fail, come back or begin to cost money. No I/O.

The streams between two workers share their paths, so news is of a link and is given once.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamgrid.errors import listing
from streamgrid.measurement.path_totals import identity, merged
from streamgrid.protocol import path_text
from streamgrid.protocol.status import JobStatus, PathState, PathStatus

_LASTING = 3.0
_STEADY = 60.0
_FLAPPING = 600.0
_NAMES_LISTED = 3


@dataclass
class _Condition:
    """Follows something that may flap. It begins or ends only once it has stayed so for a while.

    If it begins twice within `_FLAPPING` seconds, it ends only after `_STEADY` seconds.
    """

    holds: bool = False
    _differs_since: float | None = None
    _began_at: float = -math.inf
    _ends_after: float = _LASTING

    def changes(self, seen: bool | None, now: float) -> bool:
        """Takes what is seen now, which is None if nothing can be told."""
        if seen in (None, self.holds):
            self._differs_since = None
            return False
        if self._differs_since is None:
            self._differs_since = now
        if now < self._differs_since + (self._ends_after if self.holds else _LASTING):
            return False
        self.holds, self._differs_since = not self.holds, None
        if self.holds:
            self._ends_after = _STEADY if now < self._began_at + _FLAPPING else _LASTING
            self._began_at = now
        return True


class PathNews:
    def __init__(self) -> None:
        self._outages = defaultdict[object, _Condition](_Condition)
        self._expenses = defaultdict[object, _Condition](_Condition)

    def lines(self, status: JobStatus) -> Iterator[str]:
        """Takes each status of a job in turn. Paths that have the same news share a line."""
        for link, paths in _paths_by_link(status).items():
            news = defaultdict[str, list[str]](list)
            for name, text in self._news(link, paths, status.elapsed):
                news[text].append(name)
            for text, names in news.items():
                noun, verb = ("path", "is") if len(names) == 1 else ("paths", "are")
                yield f"{link}, the {noun} {listing(names, _NAMES_LISTED)} {verb} {text}"

    def _news(
        self, link: str, paths: Sequence[PathStatus], now: float
    ) -> Iterator[tuple[str, str]]:
        missed = path_text.missed(paths)
        named = [*zip(path_text.names(paths), paths, strict=True)]
        for name, path in named:
            outage = self._outages[link, identity(path)]
            has_failed = path in missed and bool(path.error or path.state is PathState.STALLED)
            if outage.changes(False if path.state.works else has_failed or None, now):
                yield name, f"{path.state}: {path_text.remark(path)}" if outage.holds else "up"
        for name, path in named:
            expense = self._expenses[link, identity(path)]
            is_costly = path.state is PathState.ACTIVE and (path.backup or path.metered)
            if expense.changes(is_costly, now) and expense.holds:
                yield name, f"now in use, on a {'backup' if path.backup else 'metered'} uplink"


def _paths_by_link(status: JobStatus) -> dict[str, list[PathStatus]]:
    found = defaultdict[str, list[PathStatus]](list)
    for channel in path_text.with_paths(status):
        source, target = (status.tasks[end].worker for end in (channel.producer, channel.consumer))
        found[f"from {source} to {target}"] += channel.paths
    return {link: merged(paths) for link, paths in found.items()}

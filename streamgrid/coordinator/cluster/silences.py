"""How long each worker has been silent, and whether that says more of it or of us. No I/O.

Time here passes only while the coordinator listens, so a pause of its own silences nobody.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

_QUIET, _TIME_TO_TURN, _TOGETHER = 1.75, 2.5, 3.0
"""These are in heartbeats."""
_ROUND_TRIPS_TO_JOIN = 3
_TIME_TO_RETURN = 10.0
"""When an outage ends, the workers that it cut off come back within about this many seconds."""
_PATIENCE = 5
"""For this many timeouts, a silent worker is waited for if its tasks may still be running."""


class _Return(NamedTuple):
    silent_from: float
    at: float


class Silences:
    def __init__(self, heartbeat: float = 1.0, timeout: float = 6.0) -> None:
        self._heartbeat, self._timeout = heartbeat, timeout
        self._now = 0.0
        self._deaf_at = 0.0
        """When we last heard nobody at all, as at our own start."""
        self._heard_at: dict[str, float] = {}
        self._returns: dict[str, _Return] = {}

    def listen(self, seconds: float, members: Collection[str], heard: Collection[str]) -> None:
        """Takes the `members` that were `heard` in the last `seconds`."""
        before, self._now = self._now, self._now + seconds
        if all(map(self.is_quiet, members)):
            self._deaf_at = before
        for name in filter(self.is_quiet, heard):
            self._returns[name] = _Return(self._heard_at[name], self._now)
        self._returns = {name: each for name, each in self._returns.items() if name in members}
        self._heard_at = {
            name: self._now if name in heard else self._heard_at.get(name, before)
            for name in members
        }

    def is_quiet(self, name: str) -> bool:
        """Whether the worker has missed a heartbeat."""
        return self._length(name) >= _QUIET * self._heartbeat

    def has_failed_to_turn(self, name: str, round_trip: float) -> bool:
        """Whether the worker has had time to notice a dead uplink, and to join by another."""
        needed = _TIME_TO_TURN * self._heartbeat + _ROUND_TRIPS_TO_JOIN * round_trip
        return self._length(name) >= needed

    def has_timed_out(self, name: str) -> bool:
        return self._length(name) >= self._timeout

    def is_shared(self, name: str) -> bool:
        """Whether most workers fell silent with this one, or some that did are just coming back."""
        quiet = [at for each, at in self._heard_at.items() if self.is_quiet(each)]
        fell_with_it = sum(self._began_with(name, at) for at in quiet)
        still_heard = len(self._heard_at) - len(quiet)
        return fell_with_it > still_heard or self._since_a_return(name) < _TIME_TO_RETURN

    def has_lasted(self, name: str) -> bool:
        """Whether the worker has had ample time to come back, since any that left with it did."""
        return min(self._length(name), self._since_a_return(name)) >= _PATIENCE * self._timeout

    def _length(self, name: str) -> float:
        return self._now - self._heard_at.get(name, self._now)

    def _began_with(self, name: str, silent_from: float) -> bool:
        own = self._heard_at.get(name, self._now)
        return abs(silent_from - own) <= _TOGETHER * self._heartbeat

    def _since_a_return(self, name: str) -> float:
        returns = (
            each.at
            for other, each in self._returns.items()
            if other != name and self._began_with(name, each.silent_from)
        )
        is_heard_since = self._heard_at.get(name, self._now) > self._deaf_at
        return self._now - max([-math.inf if is_heard_since else self._deaf_at, *returns])

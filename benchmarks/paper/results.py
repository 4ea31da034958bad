"""The raw record of the paper's experiment. Times are seconds since the job was submitted."""

from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

UNTHROTTLED = "unthrottled"
"""In place of a scheduler: a reference run, with no throttlers and the relay pinned."""
VIA = "via"
"""In place of a scheduler: no relay task and no direct link, and `via` over all six relays."""


class Trial(Struct, frozen=True):
    size: int
    scheduler: str
    seed: int


class Sample(Struct, frozen=True, array_like=True):
    time: float
    delivered: int
    """Bytes at the sink so far."""
    cpu_busy: float
    """The share of the whole machine that was in use since the sample before."""


class Move(Struct, frozen=True):
    time: float
    source: str
    target: str
    reason: str
    pause_ms: float | None


class Throttle(Struct, frozen=True):
    site: str
    relay: str
    start: float
    end: float


class Run(Struct, frozen=True, kw_only=True):
    trial: Trial
    elapsed: float
    error: str | None = None
    """None only if the job succeeded and its copy is the same as its source."""
    first_relay: str | None = None
    moves: list[Move] = []
    probe_bytes: int = 0
    idle_rate: float | None = None
    """Bytes a second, both ways, at the busiest worker once the job was over; if measured."""
    throttles: list[Throttle] = []
    samples: list[Sample] = []

    def throttled(self) -> list[tuple[float, float]]:
        """The spans in which a link to the relay then in use was throttled."""
        relays = [self.first_relay, *(move.target for move in self.moves)]
        times = [0.0, *(move.time for move in self.moves), self.elapsed]
        overlaps = [
            (max(came, throttle.start), min(left, throttle.end))
            for relay, came, left in zip(relays, times, times[1:], strict=False)
            for throttle in self.throttles
            if throttle.relay == relay
        ]
        spans: list[tuple[float, float]] = []
        for start, end in sorted(overlaps):
            if spans and start <= spans[-1][1]:
                spans[-1] = spans[-1][0], max(end, spans[-1][1])
            elif start < end:
                spans.append((start, end))
        return spans


class Setup(Struct, frozen=True):
    """What runs must have in common to be compared."""

    bed: str
    scale: float
    cores: int


class Results(Struct):
    setup: Setup
    runs: list[Run] = []

    @classmethod
    def load(cls, path: Path) -> Self:
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".part")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(path)

    @property
    def sizes(self) -> list[int]:
        return sorted({run.trial.size for run in self.runs if not run.error})

    def schedulers(self, size: int) -> list[str]:
        """The schedulers that have runs of this size, the simplest first."""
        names = {
            run.trial.scheduler for run in self.runs if run.trial.size == size and not run.error
        }
        usual = [
            name for name in (UNTHROTTLED, "static", "paper", "adaptive", VIA) if name in names
        ]
        return usual + sorted(names.difference(usual))

    def of(self, size: int, scheduler: str) -> list[Run]:
        """Only the runs that made a true copy."""
        return [
            run
            for run in self.runs
            if (run.trial.size, run.trial.scheduler) == (size, scheduler) and not run.error
        ]

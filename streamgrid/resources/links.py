"""Measured bandwidth for each direction of each link, and the paper's prediction from it."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

Link = tuple[str, str]
"""The workers that data flows from and to."""

PAPER_HISTORY = 60.0
_KEPT = 256


class Sample(NamedTuple):
    time: float
    bandwidth: float
    """In bytes a second; 0 if the link could not be measured."""
    error: str | None = None


def recent_mean(samples: Sequence[Sample], now: float, seconds: float = PAPER_HISTORY) -> float:
    """The mean of the last `seconds`; failing that the latest sample, and failing that 0."""
    recent = [sample for sample in samples if sample.time >= now - seconds] or samples[-1:]
    return fmean(sample.bandwidth for sample in recent) if recent else 0.0


class LinkHistory:
    def __init__(self) -> None:
        self._samples: dict[Link, deque[Sample]] = {}

    def record(self, link: Link, sample: Sample) -> None:
        self._samples.setdefault(link, deque(maxlen=_KEPT)).append(sample)

    def age(self, link: Link, now: float) -> float:
        return now - self._samples[link][-1].time if link in self._samples else math.inf

    def samples(self) -> dict[Link, tuple[Sample, ...]]:
        return {link: tuple(kept) for link, kept in self._samples.items()}

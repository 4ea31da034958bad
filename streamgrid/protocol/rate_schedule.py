"""The rate that a job may send at, by the time of day."""

from collections.abc import Sequence
from typing import Annotated, Self, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

T = TypeVar("T")

DAY = 86400
_Rate = Annotated[float, Meta(ge=1)]


class RateSchedule(Struct, frozen=True):
    rates: Annotated[tuple[tuple[int, _Rate | None], ...], Meta(min_length=1)]
    """Each second of the day from which a rate holds, in order. A rate of None is no limit."""
    utc_offsets: Annotated[tuple[tuple[int, int], ...], Meta(min_length=1)] = ((0, 0),)
    """Each Unix time from which the user's clock is so many seconds ahead of UTC, in order.

    A zone's name would not do, since not every machine can name its own, or knows another's.
    """

    def rate_at(self, now: float) -> float | None:
        """Returns the bytes a second that hold at a Unix time, or None if there is no limit."""
        offset = _in_force(self.utc_offsets, now, self.utc_offsets[0][1])
        return _in_force(self.rates, (now + offset) % DAY, self.rates[-1][1])

    def scaled(self, factor: float) -> Self:
        rates = tuple((since, rate and max(1.0, rate * factor)) for since, rate in self.rates)
        return replace(self, rates=rates)


def _in_force(changes: Sequence[tuple[int, T]], at: float, before_all: T) -> T:
    return next((value for since, value in reversed(changes) if since <= at), before_all)

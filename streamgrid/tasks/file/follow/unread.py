"""When the bytes of followed files that have yet to be sent were first seen. No I/O."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from streamgrid.spooling.arrival_times import ArrivalTimes
from streamgrid.tasks.file.follow.positions import Position, end_of, has_more, is_compressed


@dataclass
class _File:
    position: Position
    end: int = 0
    times: ArrivalTimes = field(default_factory=ArrivalTimes)


class Unread:
    """Files go by their numbers, so their bytes keep their age through a rotation."""

    def __init__(self) -> None:
        self._files: dict[int, _File] = {}

    @property
    def since(self) -> float | None:
        times = (file.times.of(file.position["offset"]) for file in self._files.values())
        return min(filter(None, times), default=None)

    @property
    def growing(self) -> list[Position]:
        """The files that are behind, and whose size says how much has been written to them."""
        positions = (file.position for file in self._files.values())
        return [each for each in positions if each["live"] and "end" not in each and has_more(each)]

    def adopt(self, positions: Iterable[Position], now: float) -> None:
        """Takes the positions of a new survey."""
        earlier, self._files = self._files, {}
        for position in filter(has_more, positions):
            file = earlier.get(position["number"])
            if file is None or _has_shrunk(file, position):
                file = _File(position)
            file.position, self._files[position["number"]] = position, file
            file.times.release(position["offset"])
            self.see(position, sys.maxsize if is_compressed(position) else end_of(position), now)

    def see(self, position: Position, end: int, now: float) -> None:
        if (file := self._files.get(position["number"])) and end > file.end:
            file.end = end
            file.times.add(end, now)

    def reach_end(self, position: Position) -> None:
        """Only reading shows where a compressed file ends."""
        if is_compressed(position):
            self._files.pop(position["number"], None)


def _has_shrunk(file: _File, position: Position) -> bool:
    """Zeros at a file's end may have been taken for data."""
    known = file.end if "end" in position else end_of(file.position)
    return end_of(position) < known and not is_compressed(position)

"""What must hold at every moment of a sync that removes what an instrument writes."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tests.chaos.instrument import Instrument, State

_HIDDEN = ".streamgrid-"
_NUMBERS = re.compile(r"(\.~\d+~)+$")
_LOOKS = 3
"""A look at a folder can miss a file that is being renamed."""


class Audit:
    def __init__(
        self, instrument: Instrument, destinations: Mapping[str, Path], receipts: Path
    ) -> None:
        self._instrument, self._destinations, self._receipts = instrument, destinations, receipts
        self._known: dict[tuple[int, int], State] = {}

    def problems(self) -> Iterator[str]:
        removed = {(each.name, each.state) for each in self._instrument.removed()}
        receipts = self._read_receipts()
        for place, folder in self._destinations.items():
            visible, vouched = set(), receipts.pop(place, set())
            for _ in range(_LOOKS):
                visible |= {*self._visible(folder)}
                if removed <= visible:
                    break
            for faulty, text in (
                (self._untrue(visible), "is torn at"),
                (self._untrue(vouched), "has a false receipt for"),
                (removed - visible, "has been removed, but is not at"),
                (removed - vouched, "has been removed with no receipt for"),
            ):
                yield from (f"{name} ({state}) {text} {place}" for name, state in faulty)
        yield from (f"there is a receipt for {place}" for place in receipts)

    def leftovers(self) -> list[Path]:
        """Any file of the source's, and any hidden one of a destination's."""
        copies = (path for folder in self._destinations.values() for path in _files(folder))
        return [*_files(self._instrument.folder), *(x for x in copies if _HIDDEN in x.name)]

    def _untrue(self, files: set[tuple[str, State]]) -> set[tuple[str, State]]:
        states = self._instrument.states
        return {(name, state) for name, state in files if state not in states.get(name, ())}

    def _visible(self, folder: Path) -> Iterator[tuple[str, State]]:
        for path in (each for each in _files(folder) if _HIDDEN not in each.name):
            with suppress(FileNotFoundError), path.open("rb") as file:
                status = os.fstat(file.fileno())
                if (key := (status.st_ino, status.st_ctime_ns)) not in self._known:
                    self._known[key] = State.of(file.read())
                yield _NUMBERS.sub("", str(path).removeprefix(f"{folder}/")), self._known[key]

    def _read_receipts(self) -> dict[str, set[tuple[str, State]]]:
        """A line is skipped if it is still being written, or was cut short by a kill."""
        receipts = {}
        for line in self._receipts.read_text().splitlines() if self._receipts.exists() else ():
            with suppress(json.JSONDecodeError):
                each = json.loads(line)
                file = _NUMBERS.sub("", each["name"]), State(each["size"], each["sha256"])
                receipts.setdefault(each["destination"], set()).add(file)
        return receipts


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)

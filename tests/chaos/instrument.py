"""Writes files into a folder as instruments do, and remembers each state that each file has had."""

import asyncio
import os
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from pathlib import Path
from threading import Event
from typing import BinaryIO, NamedTuple, Self

SETTLE = 0.3
EXCLUDED = ".tmp"
_SMALL, _MEDIUM, _LARGE = (16, 5_000), (40_000, 200_000), (2 * 10**6, 4 * 10**6)


class State(NamedTuple):
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(len(data), sha256(data).hexdigest())


@dataclass
class Finished:
    name: str
    state: State
    is_followed: bool = False
    """It was seen to have gone, and another file may have its name."""


class Instrument:
    """It never destroys a finished file itself, so every one must reach every destination."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.finished: list[Finished] = []
        self.states = defaultdict[str, set[State]](set)
        """A state is noted before the file has it."""
        self._seed, self._stopping = seed, Event()

    async def work(self) -> None:
        """Each writer has a thread, since an open waits while a stopped runner has a lease."""
        writers = self._small_files, self._slow_files, self._large_files, self._one_name
        await asyncio.gather(*(self._in_thread(each) for each in writers))

    def stop(self) -> None:
        """The files that have been begun are still finished."""
        self._stopping.set()

    def write_last(self) -> None:
        self._write(random.Random(self._seed), "last", _SMALL)

    def removed(self) -> list[Finished]:
        finished = [*self.finished]
        return [x for x in finished if x.is_followed or not (self.folder / x.name).exists()]

    async def _in_thread(self, writer) -> None:
        with ThreadPoolExecutor(1) as thread:
            chance = random.Random(f"{self._seed} {writer.__name__}")
            await asyncio.wrap_future(thread.submit(writer, chance))

    def _small_files(self, chance: random.Random) -> None:
        for number in count():
            if self._stopping.wait(chance.uniform(0, 0.3)):
                return
            name = f"run{number // 12}/{chance.choice(['', 'raw/', 'raw/deep/'])}small{number}"
            self._write(chance, name, _SMALL, draft=chance.choice(["", EXCLUDED]))

    def _slow_files(self, chance: random.Random) -> None:
        for number in count():
            if self._stopping.is_set():
                return
            self._write_slowly(chance, f"slow{number}", _MEDIUM)

    def _large_files(self, chance: random.Random) -> None:
        for number in range(2):
            self._stopping.wait(chance.uniform(0, 2))
            self._write_slowly(chance, f"images/large{number}", _LARGE)

    def _one_name(self, chance: random.Random) -> None:
        """The name is used again as soon as it is free, often for a file of the same size."""
        while not self._stopping.is_set():
            size = chance.choice([1_000, 1_000, 50_000])
            file = self._write(chance, "latest", (size, size), pieces=chance.choice([1, 1, 2]))
            while (self.folder / file.name).exists():
                if self._stopping.wait(0.005):
                    return
            file.is_followed = True

    def _write_slowly(self, chance: random.Random, name: str, sizes: tuple[int, int]) -> None:
        draft, rewrites = chance.choice(["", "", ".partial"]), chance.choice([0, 1, 2])
        self._write(chance, name, sizes, chance.randint(1, 4), rewrites, draft)

    def _write(self, chance, name, sizes, pieces=1, rewrites=0, draft="") -> Finished:
        """Appends the `pieces`, and then changes both ends of the file `rewrites` times."""
        path, size = self.folder / name, chance.randint(*sizes)
        path.parent.mkdir(parents=True, exist_ok=True)
        names, data = {name, name + draft}, bytearray()
        self._note(names, data)
        with open(f"{path}{draft}", "xb", buffering=0) as file:
            for step in range(pieces + rewrites):
                if step < pieces:
                    time.sleep(bool(step) * SETTLE * chance.choice([0.1, chance.uniform(1, 3)]))
                    self._put(file, names, data, len(data), chance.randbytes(-(-size // pieces)))
                else:
                    _await_reader(file)
                    for at in 0, len(data) - 16:
                        self._put(file, names, data, at, chance.randbytes(16))
            if draft == EXCLUDED:
                file.close()
            if draft:  # any other is renamed while it is open, or it might have been removed
                with suppress(FileNotFoundError):  # if it was all the same, the audit says so
                    os.rename(file.name, path)
        self.finished.append(finished := Finished(name, State.of(data)))
        return finished

    def _put(self, file: BinaryIO, names: set[str], data: bytearray, at: int, piece: bytes) -> None:
        data[at : at + len(piece)] = piece
        self._note(names, data)
        os.pwrite(file.fileno(), piece, at)

    def _note(self, names: set[str], data: bytearray) -> None:
        state = State.of(data)
        for name in names:
            self.states[name].add(state)


def _await_reader(file: BinaryIO) -> None:
    """A change can tear a copy only while the file is being read, which its atime may show."""
    read_at, give_up_at = os.fstat(file.fileno()).st_atime_ns, time.monotonic() + 4 * SETTLE
    while os.fstat(file.fileno()).st_atime_ns == read_at and time.monotonic() < give_up_at:
        time.sleep(0.002)

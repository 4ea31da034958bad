"""Keyed state for the simulated tasks, which can prove that it has lost nothing.

Each change follows from a seed and from how many came before, and `ctx.state` keeps that count. So
a task that resumes can make the same changes to a plain dict, and compare.
"""

import asyncio
import math
from contextlib import asynccontextmanager
from random import Random

from tests.simulation.loop import here
from tests.simulation.world import this_world

_KEYS = 24
_FIRST_CHANGES = 40
_MOST_MEDDLING = 25


@asynccontextmanager
async def ledger_of(ctx):
    ledger = Ledger(ctx)
    meddling = asyncio.create_task(ledger.meddle())
    try:
        yield ledger
    finally:
        meddling.cancel()
    ledger.check()


class Ledger:
    def __init__(self, ctx):
        self._ctx, self._world = ctx, this_world()
        self._entries, self._timers = ctx.keyed(), ctx.timers("alarms")
        self._dice = Random(ctx.state.setdefault("seed", self._world.random.getrandbits(32)))
        self._model, self._model_timers = {"heads": {}}, _PlainTimers()
        for _ in range(ctx.state.setdefault("changes", 0)):
            _change(self._model, self._model_timers, self._dice.random())
        self.heads = self._entries.setdefault("heads", {})
        """It is changed in place, long after it was looked up."""
        self.check()
        if not ctx.state["changes"]:
            self.change(_FIRST_CHANGES)

    def change(self, count):
        for _ in range(count):
            _change(self._entries, self._timers, roll := self._dice.random())
            _change(self._model, self._model_timers, roll)
        self._ctx.state["changes"] += count

    async def meddle(self):
        """Makes changes just while the state is being read, which chance would seldom do."""
        world = self._world
        for _ in range(_MOST_MEDDLING):
            await world.next(reading_in(here()), patience=None)
            if not self._ctx.stop_reason and world.random.random() < 0.6:
                self.change(world.random.choice([1, 2, 8]))

    def check(self):
        found = [*(dict(self._entries) | {"heads": {}}).items()], [*self._timers._table.rows]
        expected = [*self._model.items()], [*self._model_timers]
        self._world.require(
            found == expected, f"no loss: {self._ctx.name} has {found}, and had {expected}"
        )


def reading_in(process):
    """The event of a block of keyed state being read there."""
    return "block read", process


def _change(entries, timers, roll):
    rest, kind = divmod(int(roll * 2**40), 8)
    number, key = divmod(rest, _KEYS)
    match kind:
        case 0 | 1:
            entries[key] = number
        case 2 | 3 if isinstance(entries.get(key), list):
            entries[key][0].append(number % 100)
        case 2 | 3:
            entries[key] = [[]]
        case 4 | 5:
            entries.pop(key, None)
        case 6:
            timers.set(key % 4, _never(number))
        case 7:
            timers.cancel(key % 4, _never(number))


def _never(number):
    """A time that no clock reaches, since a timer that rang would be a change by chance."""
    return math.ldexp(1 + number % 2, 40)


class _PlainTimers(dict):
    def set(self, key, at):
        self[at, key] = None

    def cancel(self, key, at):
        self.pop((at, key), None)

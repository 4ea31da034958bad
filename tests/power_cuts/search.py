"""Crashes a scenario wherever that can make a difference, and has it recover from each crash.

A *scenario* is a coroutine function of a `Disk`. It checks that what it finds there keeps
`disk.promised`, goes on from there to its end, and calls `disk.promise` as it goes.
"""

import asyncio
from functools import partial
from random import Random

from tests.power_cuts.history import (
    Promise,
    Sync,
    cuts_of_leftovers,
    power_cuts,
    promised,
    tree,
    unsynced,
)

_CUT_TWICE = 4
"""How many of the recoveries from a power cut have their own power cut."""


class Search:
    def __init__(self, scenario, seed):
        self._scenario = scenario
        self._seed = seed
        self.survived = set()
        """The states that the scenario has recovered from. None is tried twice."""

    def run(self, disk):
        """Raises whatever the scenario does, with a note of the crash that led to it."""
        random = Random(self._seed)
        any_cut = partial(power_cuts, random=random)
        with asyncio.Runner() as self._runner:
            first = self._live(disk, [], record=True)
            cuts = self._cut_power(disk, first, 0, any_cut)
            for cut in random.sample(cuts, min(len(cuts), _CUT_TWICE)):
                self._cut_power(disk, self._live(disk, cut, record=True), len(cut), any_cut)
            # A process that is killed leaves unsynced changes, which the next may take for certain.
            for kill in _moments(first, 0):
                second = self._live(disk, first[:kill], record=True)
                self._cut_power(disk, second, kill, partial(cuts_of_leftovers, killed_at=kill))

    def _cut_power(self, disk, history, since, cuts_of):
        cuts = {}
        for moment in _moments(history, since):
            for cut in cuts_of(history[:moment]):
                files = tuple((each.path, each.mode, each.data) for each in tree(cut))
                cuts[state := (files, promised(cut))] = cut
                if state not in self.survived:
                    self._live(disk, cut, record=False, before=history[:moment])
                    self.survived.add(state)
        return list(cuts.values())

    def _live(self, disk, history, *, record, before=()):
        try:
            with disk.holding(history, record=record):
                self._runner.run(self._scenario(disk))
        except Exception as error:
            error.add_note(_describe(before or history, history))
            raise
        return disk.history


def _moments(history, since):
    """Any state that a crash can leave is also possible just before the next sync or promise."""
    ends = (at for at in range(since, len(history)) if isinstance(history[at], Sync | Promise))
    return [*ends, len(history)]


def _describe(before, after):
    uncertain = unsynced(before)
    lines = ["The crash came after these events, of which those marked ? were not synced:"]
    lines += [f"{' ?'[at in uncertain]} {event!r:.200}" for at, event in enumerate(before)]
    lines.append("It left:")
    lines += [f"  {each.path} {each.mode:o} {each.data!r:.100}" for each in tree(after)]
    return "\n".join(lines)

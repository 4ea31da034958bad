"""Counts what a sender does, and keeps the events that have yet to be told."""

from collections import deque

from streamgrid.tasks.folder.events import Action, Change, Problem, Tally

_REMEMBERED = 10_000


class Report:
    def __init__(self, tally: Tally, *, itemizes: bool) -> None:
        self.tally = tally
        self.events = deque[Change | Problem]()
        """Another thread may take from these."""
        self.has_problems = False
        """Something has been left undone in this pass."""
        self._itemizes = itemizes
        self._told: dict[Problem, None] = {}

    def add(self, event: Change | Problem) -> None:
        if isinstance(event, Problem):
            self._complain(event)
            return
        self.tally.deleted += event.action is Action.DELETE
        self.tally.removed += event.action is Action.REMOVE
        if self._itemizes or event.action is Action.BACKUP:
            self.events.append(event)

    def sent(self, path: bytes, size: int) -> None:
        self.tally.sent += 1
        self.tally.sent_bytes += size
        if self._itemizes:
            self.events.append(Change(Action.SEND, path))

    def verdict(self) -> str:
        others = self.tally.problems - 1
        return str(next(iter(self._told))) + (
            f", and {others:,} more left undone" if others else ""
        )

    def _complain(self, problem: Problem) -> None:
        """A sender that watches meets the same problem again at each attempt."""
        self.has_problems = True
        if problem not in self._told:
            self._told[problem] = None
            self.tally.problems += 1
            self.events.append(problem)
        if len(self._told) > _REMEMBERED:
            del self._told[next(iter(self._told))]

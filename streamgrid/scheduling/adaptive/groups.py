"""Which of a job's tasks are weighed together."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from streamgrid.scheduling.interface import TaskView, View

_MOST_SOURCES = 8


class Group(NamedTuple):
    tasks: list[str]
    """Producers come before their consumers."""
    own: set[str]
    """Those that may be moved for its sake."""


def groups(view: View) -> Iterator[Group]:
    """Tasks that are joined by streams.

    Where many sources meet, each is weighed alone up to there, with the others as background.
    """
    order = {name: position for position, name in enumerate(view.tasks)}

    def reach(first: str, neighbours: Callable[[TaskView], Iterable[str]]) -> list[str]:
        found, reached = set[str](), [first]
        while reached:
            if (name := reached.pop()) not in found:
                found.add(name)
                reached += neighbours(view.tasks[name])
        return sorted(found, key=order.__getitem__)

    grouped: set[str] = set()
    for first in view.tasks:
        if first in grouped:
            continue
        tasks = reach(first, lambda task: (*task.inputs, *task.outputs))
        grouped.update(tasks)
        sources = [name for name in tasks if not view.tasks[name].inputs]
        streams = (
            [reach(source, lambda task: task.outputs) for source in sources]
            if len(sources) > _MOST_SOURCES
            else []
        )
        uses = Counter(name for stream in streams for name in stream)
        for stream in streams:
            yield Group(stream, {name for name in stream if uses[name] == 1})
        yield Group(tasks, {name for name in tasks if uses[name] != 1})

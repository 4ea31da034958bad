"""Questions about the shape of a job."""

from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter

from streamgrid.protocol.spec import TaskSpec


def in_order(tasks: Mapping[str, TaskSpec]) -> dict[str, TaskSpec]:
    """Each task after those that it depends on. Raises graphlib.CycleError."""
    edges = {name: (*task.inputs, *task.needs.values()) for name, task in tasks.items()}
    return {name: tasks[name] for name in TopologicalSorter(edges).static_order()}


def can_finish(
    tasks: Mapping[str, TaskSpec], finished: Collection[str] = (), held: Collection[str] = ()
) -> set[str]:
    """The tasks that would finish, however much data flows, if those in `held` never did.

    Buffers are bounded, so a task that has not started stalls every task that streams to it.
    `tasks` must be in order.
    """
    done = set(finished)
    while True:
        stalled: set[str] = set()
        for name, task in reversed(list(tasks.items())):
            if name not in done and (name in stalled or not done.issuperset(task.needs.values())):
                stalled.update((name, *task.inputs))
        before = len(done)
        for name, task in tasks.items():
            if name not in stalled and name not in held and done.issuperset(task.inputs):
                done.add(name)
        if len(done) == before:
            return done

"""A checked pipeline, as a client submits it and the coordinator stores it."""

import re

from msgspec import Struct

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}")
NAME_RULE = "up to 63 letters, digits, dots, dashes and underscores, with no dot or dash first"


class TaskSpec(Struct, frozen=True):
    uses: str
    options: bytes
    """The `with` mapping, in the value codec."""
    inputs: tuple[str, ...] = ()
    needs: dict[str, str] = {}
    worker: str | None = None
    labels: dict[str, str] = {}
    movable: bool = True


class SchedulerSpec(Struct, frozen=True):
    uses: str
    options: bytes


class JobSpec(Struct, frozen=True):
    name: str
    tasks: dict[str, TaskSpec]
    """Every task comes after its inputs and after the tasks that it needs."""
    scheduler: SchedulerSpec
    bundle: str | None = None
    """The digest of the user's modules, if the pipeline uses any."""

    def consumers(self) -> dict[str, tuple[str, ...]]:
        """For each task, those that it streams to."""
        found: dict[str, list[str]] = {name: [] for name in self.tasks}
        for name, task in self.tasks.items():
            for source in task.inputs:
                found[source].append(name)
        return {name: tuple(consumers) for name, consumers in found.items()}

"""What passes between the coordinator and runners about checkpoints.

`TaskSnapshot` and all that it holds are also a stored format: see
coordinator/storage/checkpoint_store.py.
"""

import re

from msgspec import Struct

from streamgrid.protocol.status import Counters

_KEYED_FILE = re.compile(r"(.+)\.([0-9]{1,20})-[0-9]{1,20}\.(?:base|log)")


class Round(Struct, frozen=True):
    """One attempt to save tasks that stream to each other. It is also a barrier's payload."""

    number: int = 0
    """A number is never used again, by this job or by one that resumes it."""
    open: bool = False
    patience: float = 0.0
    """For how many seconds an instance may hold up its inputs for the round."""
    unstarted: frozenset[str] = frozenset()
    """The tasks that will send no barrier, since they have sent nothing at all."""
    halt: bool = False
    """The job is stopping, so a task that has been saved goes no further."""


class StateHandle(Struct, frozen=True):
    """A task's encoded state: here if it is small, or else in a file of the coordinator's."""

    size: int
    crc32: int
    data: bytes | None = None
    file: str | None = None


class KeyedHandle(Struct, frozen=True):
    """A task's keyed state: a base, and then changes. A file may have grown past its handle."""

    files: tuple[StateHandle, ...]
    pending: str | None = None
    """The file of a new base that is being uploaded, and must be kept."""


class Share(Struct, frozen=True):
    """All that one instance had."""

    state: StateHandle | None = None
    keyed: KeyedHandle | None = None

    @property
    def handles(self) -> list[StateHandle]:
        return [*filter(None, [self.state]), *(self.keyed.files if self.keyed else ())]


class Inheritance(Struct, frozen=True):
    """The state of a task before its parallelism changed. Each new instance takes its own keys."""

    shares: tuple[Share, ...]
    """These are in the order of the instances."""
    key: tuple[str, ...]
    """The fields by which records were shared out."""


class TaskSnapshot(Struct, frozen=True):
    """One task's share of a checkpoint."""

    counters: Counters
    state: StateHandle | None = None
    """None if the state is empty."""
    result: bytes | None = None
    committing: bool = False
    """The task was waiting in `ready_to_commit`."""
    keyed: KeyedHandle | None = None
    divisible: bool = False
    """Its `state` is only a watermark, and `ctx.state` is empty."""
    inherited: Inheritance | None = None

    @property
    def shares(self) -> tuple[Share, ...]:
        return self.inherited.shares if self.inherited else (Share(self.state, self.keyed),)

    @property
    def handles(self) -> list[StateHandle]:
        return [handle for share in self.shares for handle in share.handles]

    @property
    def files(self) -> set[str]:
        pending = self.keyed.pending if self.keyed else None
        return {*filter(None, [pending, *(handle.file for handle in self.handles)])}

    @property
    def finished(self) -> bool:
        return self.result is not None


def keyed_file(task: str, round: int, epoch: int, kind: str) -> str:
    """Names the `base` or `log` that an instance began in a round."""
    return f"{task}.{round}-{epoch}.{kind}"


def origin_of(file: str) -> tuple[str, int] | None:
    """The task and the round of a `keyed_file`. None for any other name."""
    found = _KEYED_FILE.fullmatch(file)
    return (found[1], int(found[2])) if found else None


class CheckpointAck(Struct, frozen=True):
    """An instance's answer to a round: its snapshot, or why there is none."""

    round: int
    snapshot: TaskSnapshot | None = None
    problem: str | None = None
    lasting: bool = False
    """The problem lies in the task, so the next round may well meet it too."""
    timed_out: bool = False
    """All that was wrong is that a barrier or a safe point did not come in time."""
    cost: float = 0.0
    """The seconds for which the round held up the task's streams, or used its worker's link."""

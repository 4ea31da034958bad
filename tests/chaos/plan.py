"""What a seed stands for: whom to hit, with what, and when."""

import random
from typing import NamedTuple, Self, get_args

from tests.chaos.phases import LAST_PHASES, MOVE_PHASES, PHASES, UPLOAD_PHASES
from tests.testbed import faults
from tests.testbed.faults import Part

INLINED, UPLOADED = 1_000, 1_500_000
"""Sizes of state, on either side of the 16 KiB that may ride in a report."""

SIGNALS = {"SIGKILL": faults.killed, "SIGSTOP": faults.stopped}
CONTROL_CUTS = {"reset": faults.reset, "control cut": faults.control_cut}
FAULTS = SIGNALS | CONTROL_CUTS | {"data cut": faults.data_cut, "isolated": faults.isolated}
TASK_AT = {"source": "read", "stateful": "stamp", "relay": "relay", "sink": "write"}
_PLACES = *TASK_AT, "move target", "blind relay"


class Role(NamedTuple):
    place: str
    part: Part

    def __str__(self) -> str:
        is_forwarder = self == ("blind relay", "runner")
        return f"{self.place} {'forwarder' if is_forwarder else self.part}"

    def exists_in(self, phase: str) -> bool:
        if self.place == "move target":
            return phase in MOVE_PHASES
        return not (phase in LAST_PHASES and self.part == "runner" and self.place != "sink")

    def faults(self) -> list[str]:
        """Links belong to machines, so one process of a worker can only be signalled."""
        if self.place == "coordinator":
            return [*SIGNALS, *SIGNALS, *CONTROL_CUTS]
        return [*SIGNALS, *FAULTS] if self.part == "host" else [*SIGNALS]


ROLES = [
    Role("coordinator", "daemon"),
    *(Role(place, part) for place in _PLACES for part in get_args(Part)),
]


class Plan(NamedTuple):
    seed: int
    phase: str
    role: Role
    fault: str
    brief: float | None
    """For how many seconds the fault lasts; None for until the cluster has acted on it."""
    after: int
    """How many bytes the source sends first."""
    state: int
    scheduler: str
    move_before: str | None
    moves_after: list[str]

    @classmethod
    def of(cls, seed: int) -> Self:
        """Phases and roles take turns. Their numbers share no factor, so every pair comes up."""
        chance = random.Random(seed)
        phase = [*PHASES][seed % len(PHASES)]
        roles = [role for role in ROLES if role.exists_in(phase)]
        role = roles[seed % len(roles)]
        return cls(
            seed,
            phase,
            role,
            fault=chance.choice(role.faults()),
            brief=chance.choice([None, chance.uniform(0, 1)]),
            after=chance.randrange(1, 3 * 10**6),
            state=UPLOADED if phase in UPLOAD_PHASES else chance.choice([INLINED, UPLOADED]),
            # `adaptive` would move the task off the links by which a move is held in its phase.
            scheduler="static" if phase in MOVE_PHASES else chance.choice(["static", "adaptive"]),
            move_before=chance.choice([None, "stamp", "relay"]),
            moves_after=chance.choices(["stamp", "relay"], k=chance.randint(1, 2)),
        )

    def __str__(self) -> str:
        length = "long" if self.brief is None else "brief"
        return f"seed {self.seed}: {self.role}, {self.fault} ({length}), {self.phase}"

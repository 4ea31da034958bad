"""Writes down a job's decisions, and what came of each. No I/O."""

from dataclasses import dataclass, field
from statistics import fmean

from msgspec.structs import replace

from streamgrid.protocol.status import Decision
from streamgrid.scheduling.consultation import Advice
from streamgrid.scheduling.interface import View

_SETTLING = 1.0
_OBSERVED = 4.0


@dataclass
class _Outcome:
    """The task's flow, once it has settled where the decision put it."""

    decision: Decision
    since: float | None = None
    flows: list[float] = field(default_factory=list)

    def entries(self) -> list[Decision]:
        if not self.flows or self.decision.flow is None:
            return []
        return [replace(self.decision, realised_gain=round(fmean(self.flows) - self.decision.flow))]


class Journal:
    def __init__(self, submitted_at: float) -> None:
        self._submitted_at = submitted_at
        self._open: list[_Outcome] = []

    def enter(self, advice: Advice, view: View) -> list[Decision]:
        """The decisions in `advice`, and again each earlier one whose gain is now known."""
        at = round(view.now - self._submitted_at, 3)
        moving = {*advice.placements, *([advice.move.task] if advice.move else [])}
        entries = [
            each for outcome in list(self._open) for each in self._observe(outcome, view, moving)
        ]

        def flow(task: str) -> float | None:
            usage = view.tasks[task].usage
            return round(usage.flow) if usage else None

        made = [
            Decision(at, "place", task, worker, flow=flow(task))
            for task, worker in advice.placements.items()
        ]
        if (move := advice.move) and view.tasks[move.task].can_move:
            gain = move.gain and round(move.gain)
            made.append(
                Decision(
                    at,
                    "move",
                    move.task,
                    move.worker,
                    move.reason,
                    flow(move.task),
                    move.candidates,
                    gain,
                )
            )
        if stay := advice.stay:
            worker = view.tasks[stay.task].worker or ""
            made.append(
                Decision(
                    at, "stay", stay.task, worker, stay.reason, flow(stay.task), stay.candidates, 0
                )
            )
        self._open += (_Outcome(decision) for decision in made if decision.flow is not None)
        return entries + made

    def close(self) -> list[Decision]:
        """Those whose gain was still being watched, with what has shown of it."""
        return [entry for outcome in self._open for entry in outcome.entries()]

    def _observe(self, outcome: _Outcome, view: View, moving: set[str]) -> list[Decision]:
        decision = outcome.decision
        task = view.tasks[decision.task]
        there = task.worker == decision.worker
        if there and task.usage and task.seconds_here >= _SETTLING:
            outcome.since = outcome.since or view.now
            outcome.flows.append(task.usage.flow)
        over = (
            not task.running
            or task.inputs_ended
            or task.name in moving
            or (task.can_move and not there)
        )
        if not over and view.now < (outcome.since or view.now) + _OBSERVED:
            return []
        self._open.remove(outcome)
        return outcome.entries()

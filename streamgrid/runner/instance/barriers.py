"""An instance's role in checkpoints: line up the barriers, save the task, and pass them on. No I/O.

A barrier stays at the head of its input, unconsumed, until the task passes it. So a move needs no
care: the successor is sent the same barriers again, and lines them up anew.

Each round is passed once, saved or not, and passing always puts the barrier on every output. So
no consumer waits for a barrier that its producer has given up on.
"""

from collections.abc import Callable, Iterable

from msgspec import msgpack
from msgspec.structs import replace

from streamgrid.protocol.checkpoints import CheckpointAck, Round, TaskSnapshot
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance.events import Instruction, TaskView
from streamgrid.runner.state.large_state import EncodedState
from streamgrid.units import format_duration

_MAX_COST_OF_FAILED_STORE = 1.0
"""A store that fails has mostly waited out a timeout, which uses no link."""


class Barriers:
    def __init__(self, inputs: Iterable[str], instruct: Callable[[Instruction], None]) -> None:
        self.round = Round()
        self.passed = 0
        """The latest round that the task has passed, here or before it moved."""
        self.aligned_at: float | None = None
        """Since when the pending round has needed nothing but a safe point."""
        self.ack: CheckpointAck | None = None
        self.halted = False
        """The task has been saved for its job to stop, and goes no further."""
        self.requested = False
        """The task has asked for a checkpoint since it last passed a barrier."""
        self._instruct = instruct
        self._unended = list(inputs)
        self._held: dict[str, Round] = {}
        self._volume_at_pass = 0
        self._stalled_at: float | None = None
        self._timer_is_set = False
        self._storing: CheckpointAck | None = None

    @property
    def pending(self) -> bool:
        return self.round.open and self.round.number > self.passed

    @property
    def storing(self) -> bool:
        """The task has passed a barrier, and its snapshot is not yet safe."""
        return self._storing is not None

    def is_hurried(self, task: TaskView) -> bool:
        return self.requested or task.counters.volume - self._volume_at_pass >= task.save_every

    def start(self, task: TaskView) -> None:
        self._volume_at_pass = task.counters.volume

    def resume_after(self, barrier: int) -> None:
        self.passed = barrier

    def request(self) -> None:
        self.requested = True
        self._instruct(ev.Report())

    def learn(self, round: Round) -> None:
        """Takes a round from an order or from a barrier, whichever comes first."""
        if (round.number, not round.open) > (self.round.number, not self.round.open):
            if self._storing:
                self._instruct(ev.CancelStore())
            self.round, self.ack, self._storing, self.halted = round, None, None, False
            self._stop_waiting()

    def hold(self, input: str, round: Round) -> None:
        self._held[input] = round

    def end(self, input: str) -> None:
        self._unended.remove(input)

    def drop_stale(self) -> None:
        """Takes every barrier out of the way but those of the pending round."""
        for round in self._held.values():
            self.learn(round)
        for input, round in list(self._held.items()):
            if not self.pending or round.number < self.round.number:
                del self._held[input]
                self._instruct(ev.DropBarrier(input))

    def step(self, task: TaskView, now: float) -> None:
        """Saves the task for the pending round, if it can be saved, or else limits the wait."""
        if not self.pending:
            return
        lagging = self._lagging()
        if not lagging and task.safe:
            self._stalled_at = self._stalled_at or now
            self._instruct(ev.Encode())
            return
        if not lagging:
            self.aligned_at = self.aligned_at or now
        if self._held and not lagging and task.wants_input and task.unsaveable:
            self.decline("it is in a ctx.unsaveable() block", task, now)
        elif not (self._held and (lagging or task.wants_input)):
            self._stop_stalling()
        elif not self._timer_is_set:
            self._stalled_at, self._timer_is_set = now, True
            self._instruct(ev.SetTimer(ev.PatienceOver(self.round.number), self.round.patience))

    def save(self, snapshot: TaskSnapshot, state: EncodedState, task: TaskView, now: float) -> None:
        self._storing = CheckpointAck(self.round.number, snapshot, cost=self._stalled_for(now))
        self.halted = self.round.halt
        self._instruct(ev.Store(self.round.number, None if snapshot.finished else state))
        self._pass(task, has_ended=snapshot.finished)

    def store_ended(self, end: ev.StoreEnded) -> None:
        if not ((ack := self._storing) and ack.snapshot and ack.round == end.round):
            return
        if end.problem:
            cost = ack.cost + min(end.seconds, _MAX_COST_OF_FAILED_STORE)
            self._acknowledge(CheckpointAck(ack.round, problem=end.problem, cost=cost))
        else:
            snapshot = replace(
                ack.snapshot, state=end.state, keyed=end.keyed, divisible=end.divisible
            )
            self._acknowledge(CheckpointAck(ack.round, snapshot, cost=ack.cost + end.seconds))

    def give_up(self, round: int, task: TaskView, now: float) -> None:
        if self._timer_is_set and round == self.round.number:
            self.forget_timer()
            lagging = self._lagging()
            missed = f'no barrier came from "{lagging[0]}"' if lagging else "no safe point came"
            problem = f"{missed} within {format_duration(self.round.patience)}"
            self.decline(problem, task, now, timed_out=True)

    def forget_timer(self) -> None:
        """The timer has rung. If the round is still pending, the next step sets another."""
        self._timer_is_set = False

    def decline(self, problem: str, task: TaskView, now: float, *, timed_out: bool = False) -> None:
        cost = self._stalled_for(now)
        self._pass(task)
        self._acknowledge(
            CheckpointAck(
                self.passed, problem=problem, lasting=True, timed_out=timed_out, cost=cost
            )
        )

    def _lagging(self) -> list[str]:
        excused = self._held.keys() | self.round.unstarted
        return [input for input in self._unended if input not in excused]

    def _stalled_for(self, now: float) -> float:
        return now - (self._stalled_at or now)

    def _pass(self, task: TaskView, *, has_ended: bool = False) -> None:
        self.passed, self._volume_at_pass = self.round.number, task.counters.volume
        self.requested = False
        self._stop_waiting()
        if not has_ended:  # or else its end frames stand for the barrier
            self._instruct(ev.Broadcast(Frame(Kind.BARRIER, payload=msgpack.encode(self.round))))
        self.drop_stale()

    def _acknowledge(self, ack: CheckpointAck) -> None:
        self.ack, self._storing = ack, None
        self._instruct(ev.Report())

    def _stop_waiting(self) -> None:
        self.aligned_at = None
        self._stop_stalling()

    def _stop_stalling(self) -> None:
        if self._timer_is_set:
            self._instruct(ev.CancelTimer(ev.PatienceOver))
        self._stalled_at, self._timer_is_set = None, False

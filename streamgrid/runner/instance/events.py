"""What an instance's machine is told, and the instructions that it gives in return."""

import math

from msgspec import Struct

from streamgrid.api import StopReason
from streamgrid.protocol.assignments import Order
from streamgrid.protocol.checkpoints import KeyedHandle, Round, StateHandle
from streamgrid.protocol.frames import Frame
from streamgrid.protocol.status import Counters
from streamgrid.runner.state.large_state import EncodedState


class TaskView(Struct, frozen=True):
    """How the task stands at the instant of an event."""

    safe: bool = False
    """The task is at a safe point."""
    unsafe_for: float = 0.0
    wants_input: bool = False
    unsaveable: bool = False
    """The task is in a `ctx.unsaveable()` block."""
    returned: bool = False
    counters: Counters = Counters()
    save_every: float = math.inf
    has_commit_hooks: bool = False
    has_spool_server: bool = False


class Event(Struct, frozen=True):
    """Something that has happened to an instance."""


# From the runner and the driver.


class Ordered(Event, frozen=True):
    order: Order


class Retired(Event, frozen=True):
    reason: StopReason


class Failed(Event, frozen=True):
    error: BaseException


class Prepared(Event, frozen=True):
    """A successor has its code and its connections."""


class Restored(Event, frozen=True):
    """A successor has all that its predecessor handed over."""

    barrier: int = 0
    result: bytes | None = None


class Started(Event, frozen=True):
    """The task has its state, and this instance is the one to run it."""


class Returned(Event, frozen=True):
    """The task's result stands, since no move can undo it any more."""

    result: bytes


class Delivered(Event, frozen=True):
    """The task's consumers have taken all that it sent, and no hook of its is running."""


# From the task's context.


class TaskWaits(Event, frozen=True):
    """The task has begun a wait, which may be a safe point. It says so only while watched."""


class TaskAnnounced(Event, frozen=True):
    """The task has said something that the coordinator should hear at once."""


class CheckpointRequested(Event, frozen=True):
    """The task cannot go on before its next commit."""


class ReadyToCommit(Event, frozen=True):
    """The task has called `ctx.ready_to_commit()`."""


class CoroutineEnded(Event, frozen=True):
    """The task's coroutine has returned or raised. A move may yet undo that."""


# From the channels.


class BarrierArrived(Event, frozen=True):
    """A barrier is at the head of an input, and stays there until `DropBarrier`."""

    input: str
    round: Round


class EndArrived(Event, frozen=True):
    """An input has nothing left but its end."""

    input: str


class Ticked(Event, frozen=True):
    """A second has passed. A task may become safe without a new wait, when a subtask ends."""


# Answers to instructions.


class Encoded(Event, frozen=True):
    state: EncodedState


class Unencodable(Event, frozen=True):
    problem: str


class StoreEnded(Event, frozen=True):
    round: int
    state: StateHandle | None = None
    seconds: float = 0.0
    problem: str | None = None
    keyed: KeyedHandle | None = None
    divisible: bool = False


class CommitEnded(Event, frozen=True):
    skipped: bool = False
    """The task's present state could not be encoded for its commit hooks."""


class PatienceOver(Event, frozen=True):
    """A round has held up an input for as long as it may."""

    round: int


class RestOver(Event, frozen=True):
    """The pause after a commit is over."""


class DrainDue(Event, frozen=True):
    """It is time for the next step in ending a source."""


# From the machine to itself.


class Parked(Event, frozen=True):
    """The task is at a safe point, and its order says to hand it over."""


class Unparked(Event, frozen=True):
    """The move has been aborted."""


class Instruction(Struct, frozen=True):
    """Something for the driver to do. It carries out each event's instructions in order."""


class Report(Instruction, frozen=True):
    """Send the coordinator a report without delay."""


class SetTimer(Instruction, frozen=True):
    """Bring `event` after so many seconds, in place of any earlier timer of its type."""

    event: Event
    seconds: float


class CancelTimer(Instruction, frozen=True):
    event: type[Event]


class OpenChannels(Instruction, frozen=True):
    """Connect to the task's peers, which shuts out its earlier instances."""


class FollowPeers(Instruction, frozen=True):
    order: Order


class DropBarrier(Instruction, frozen=True):
    input: str


class Broadcast(Instruction, frozen=True):
    """Put a barrier or the end on every output."""

    frame: Frame


class DiscardInput(Instruction, frozen=True):
    """Begin or cease to throw away the input of a task that has returned."""

    discards: bool


class Encode(Instruction, frozen=True):
    """Answer with `Encoded` or `Unencodable`, before the task runs or any other event is told."""


class Store(Instruction, frozen=True):
    """Run the task's checkpoint hooks and store its state. Answer with `StoreEnded`."""

    round: int
    state: EncodedState | None
    """None if the task has returned, which leaves nothing to make durable or to store."""


class CancelStore(Instruction, frozen=True):
    """The round of the latest `Store` is over."""


class Commit(Instruction, frozen=True):
    """Run the task's commit hooks. Answer with `CommitEnded`."""

    state: EncodedState | None
    """None stands for the task's present state, which has yet to be made durable."""


class HandOver(Instruction, frozen=True):
    successor: int
    state: EncodedState
    barrier: int
    result: bytes | None
    parked_at: float


class Dismiss(Instruction, frozen=True):
    """Hang up on a successor, so that nothing more is handed over to it."""

    successor: int


class Interrupt(Instruction, frozen=True):
    """Cancel a source's coroutine, which then counts as having returned."""


class Stop(Instruction, frozen=True):
    """Shut the task's context, cancel its coroutine and close its connections."""

    reason: StopReason
    error: BaseException | None = None

"""One coroutine of a task, in the runtime's own context, from its start to a chosen safe point."""

import asyncio
import traceback
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NoReturn

from msgspec.structs import replace

from streamgrid.api import StopReason
from streamgrid.concurrency import Signal
from streamgrid.errors import ConfigError
from streamgrid.protocol.assignments import Order
from streamgrid.protocol.frames import Frame, Kind
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.protocol.status import Counters
from streamgrid.protocol.value_codec import UnencodableError
from streamgrid.runner.context.keyed_context import RunningKeyedContext
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance.channels import Channels
from streamgrid.runner.instance.driver import encode_result
from streamgrid.runner.instance.machine import Machine
from streamgrid.runner.state.large_state import StateAssembler
from streamgrid.testing.case import Case
from streamgrid.testing.differences import CheckError
from streamgrid.testing.keyed_saves import KeyedSaves
from streamgrid.transport.channel.flow_control import SendWindow
from streamgrid.transport.channel.sender_receiver import ChannelReceiver, ChannelSender

DEADLINE = 1.0
"""The seconds for which `ctx.retry` keeps trying."""
_RUNTIME = ("streamgrid.runner.", "streamgrid.testing.")
_CLEAN_UP = 5.0
_STALL = 0.05


@dataclass(frozen=True)
class SavedTask:
    """A task at a safe point."""

    number: int
    stack: tuple[str, ...]
    """The lines of the task's own code that led here, innermost first."""
    wants_input: bool
    taken: int
    counters: Counters
    state: bytes
    keyed: tuple[bytes, ...] = ()
    """The blocks of its keyed state: a base, and then the changes up to each safe point."""

    def __str__(self) -> str:
        return _name_safe_point(self.number, self.stack)

    def decode_state(self) -> dict[str, Any]:
        assembler = StateAssembler()
        assembler.feed(self.state)
        return assembler.finish()


class _TrialContext(RunningKeyedContext):
    """Its keys are those of its input, and only a silence in its input lets time pass."""

    case: Case
    lists: "ListChannels"

    def owns(self, key: Any) -> bool:
        return not self.key_fields or key in self.case.keys

    def _present(self) -> float:
        return self.case.times[self.lists.taken] if self.case.origins else super()._present()


class TrialInstance:
    """Parks the task at the first safe point that `parks_at` accepts, if that is given."""

    def __init__(
        self,
        case: Case,
        origin: SavedTask | None,
        parks_at: Callable[[SavedTask], bool] | None,
        on_output: Callable[[Frame, bool], None],
    ) -> None:
        movable, checkpoint = case.definition.movable, case.definition.checkpoint
        spec = TaskSpec(case.name, b"", movable=movable, checkpoint=checkpoint, wiring=case.wiring)
        spec = replace(spec, event_time=case.definition.event_time)
        # It may commit at once, since there is no other task to wait for.
        order = Order(case.name, 1, spec, {}, {}, {}, may_commit=True, deadline=DEADLINE)
        self._machine = Machine(order)
        self._changed = Signal()
        self._lists = ListChannels(case, origin.taken if origin else 0, on_output, self._on_wait)
        self.ctx = _TrialContext(
            "test", "local", self._machine, self._lists, self._changed, self._tell, _no_spool_server
        )
        self._keyed = KeyedSaves(origin.keyed if origin else ())
        self.ctx.case, self.ctx.lists, self.ctx.keyed_store = case, self._lists, self._keyed.store
        if origin:
            self.ctx.restore(origin.decode_state(), origin.counters)
        self.save: SavedTask | None = None
        self.result: bytes | None = None
        self.met_safe_point = False
        self._number = origin.number + 1 if origin else 1
        self._parks_at = parks_at
        self._error: BaseException | None = None
        self._origin = origin
        self._coroutine = asyncio.create_task(self._live(case))

    @property
    def replies(self) -> list[bytes]:
        return self._lists.replies

    async def settle(self) -> None:
        """Waits until the task has parked or returned, or raises what it failed with."""
        while not await self._changed.within(
            _STALL, lambda: self._error or self.save or self.result
        ):
            if (task := self.ctx.view()).has_commit_hooks and task.safe:
                await self._commit_while_waiting()
        if self._error:
            raise self._error

    async def retire(self, reason: StopReason) -> None:
        """Waits for the task's clean-up too, so that no two instances overlap."""
        self.ctx.shut(reason)
        self._coroutine.cancel()
        self._changed.notify()
        await asyncio.wait([self._coroutine], timeout=_CLEAN_UP)
        self._coroutine.cancel()  # if its clean-up hangs

    def fail(self, error: BaseException) -> None:
        if not (self._error or self.ctx.stop_reason):
            self._error = error
            self._changed.notify()

    def _tell(self, event: ev.Event) -> None:
        """The machine only holds the task. With no channels or rounds, it asks for nothing."""
        if isinstance(event, ev.Failed):
            self.fail(event.error)
        else:
            self._machine.handle(event, self.ctx.view(), 0.0)

    def _on_wait(self) -> None:
        """A wait has begun, which may be a safe point."""
        if self._machine.held or self.ctx.stop_reason:
            return
        task = self.ctx.view()
        if task.safe:
            self.met_safe_point = True
            if not self._parks_at:
                self._check_keyed_state()
            elif (save := self._take_save(task)) and self._parks_at(save):
                self.save = save
                self._tell(ev.Ordered(replace(self._machine.order, park_for=2)))
        if task.wants_input and not self.save:
            self._lists.deliver()
        self._changed.notify()

    async def _commit_while_waiting(self) -> None:
        """The task may be waiting for a commit. One that is yet to crash gets only its origin."""
        with self.ctx.in_hook():
            if not self._parks_at:
                state = deepcopy(self.ctx.saved_state)
                await self.ctx.make_durable()
                await self.ctx.commit(lambda: deepcopy(state))
            elif self._origin:
                await self.ctx.commit(self._origin.decode_state)

    async def _live(self, case: Case) -> None:
        self._tell(ev.Started())
        client = asyncio.create_task(self._drop_notifications())
        try:
            coroutine = case.definition(self.ctx, **case.arguments())
            result = await self.ctx.run(coroutine)
            self.result = encode_result(result)
        except asyncio.CancelledError as error:
            failure = CheckError(f'task "{case.name}" let a CancelledError escape; catch it')
            failure.__cause__ = error
            self.fail(failure)
        except BaseException as error:
            self.fail(error)
        client.cancel()
        self._changed.notify()

    async def _drop_notifications(self) -> None:
        queue = self.ctx.notifications
        while True:
            await queue.fetch(queue.queued)

    def _take_save(self, task: ev.TaskView) -> SavedTask | None:
        ctx, stack = self.ctx, _task_stack()
        try:
            state = b"".join(ctx.encode_state().chunks())
        except UnencodableError as error:
            where = _name_safe_point(self._number, stack)
            self.fail(CheckError(f'task "{ctx.name}" cannot be saved at {where}: {error}'))
            return None
        if not self._save_keyed_state():
            return None
        taken, keyed = self._lists.taken, self._keyed.blocks
        return SavedTask(self._number, stack, task.wants_input, taken, task.counters, state, keyed)

    def _check_keyed_state(self) -> None:
        """Only a task that runs on can change a value long after that was saved."""
        store = self._keyed.store
        if store.tables and self._machine.order.spec.checkpoint and not store.flush():
            self._save_keyed_state()

    def _save_keyed_state(self) -> bool:
        if missed := self._keyed.save():
            where = "".join(f" ({line})" for line in _task_stack()[:1])
            text = f'task "{self.ctx.name}" would lose a change at a safe point{where}: {missed}'
            self.fail(CheckError(text))
        return not missed


class ListChannels(Channels):
    """A task's channels, with lists at their far ends. It has only what a context uses.

    At most one frame waits at a time, so what the task has taken is a prefix of the deliveries.
    `on_output` is also told whether a frame holds rejects.
    """

    def __init__(
        self,
        case: Case,
        taken: int,
        on_output: Callable[[Frame, bool], None],
        on_wait: Callable[[], None],
    ) -> None:
        self.inputs = {origin: ChannelReceiver(_ignore, _ignore) for origin in case.origins}
        self.outputs = {"output": _ListSender(lambda frame: on_output(frame, False))}
        if rejects := case.wiring.rejects:
            self.outputs[rejects] = _ListSender(lambda frame: on_output(frame, True))
        self.replies: list[bytes] = []
        self._reply_sender = None
        if len(self.inputs) == 1 and not case.definition.movable:
            self._reply_sender = _ListSender(
                lambda frame: self.replies.append(bytes(frame.payload))
            )
        self._name = case.name
        self._on_wait = on_wait
        self._deliveries = case.deliveries
        self._delivered = taken
        for origin, receiver in self.inputs.items():
            receiver.inbox.ended = case.ends[origin] < taken

    @property
    def taken(self) -> int:
        return self._delivered - self._waiting

    def reply_receiver(self) -> NoReturn:
        raise ConfigError(
            f'task "{self._name}" needs its consumer for ctx.replies; run it in a job'
        )

    def check_inputs(self) -> None:
        """The context calls this as each wait begins."""
        self._on_wait()

    def deliver(self) -> None:
        if not self._waiting and self._delivered < len(self._deliveries):
            origin, frame = self._deliveries[self._delivered]
            inbox = self.inputs[origin].inbox
            inbox.receive(frame._replace(number=inbox.received, lineage=0))
            self._delivered += 1

    @property
    def _waiting(self) -> bool:
        return any(receiver.inbox for receiver in self.inputs.values())


class _ListSender(ChannelSender):
    """A sender that keeps nothing, and so always has room."""

    def __init__(self, on_output: Callable[[Frame], None]) -> None:
        super().__init__(SendWindow(), _ignore, _ignore)
        self._on_output = on_output

    def put(self, frame: Frame) -> None:
        if frame.kind not in (Kind.TICK, Kind.ACCESS, Kind.BREAK):
            self._on_output(frame)


async def _no_spool_server(order: Order) -> NoReturn:
    raise ConfigError(f'task "{order.task}" needs a worker to hold its endpoint; run it in a job')


def _ignore(*_: object) -> None:
    pass


def _task_stack() -> tuple[str, ...]:
    strand: Any = asyncio.current_task()
    root = getattr(strand.get_coro(), "cr_frame", None)
    lines = []
    for frame, line in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(_RUNTIME):
            lines.append(f"{frame.f_code.co_filename}:{line}")
        if frame is root:
            break
    return tuple(lines)


def _name_safe_point(number: int, stack: tuple[str, ...]) -> str:
    return f"safe point {number} ({stack[0]})" if stack else f"safe point {number}"

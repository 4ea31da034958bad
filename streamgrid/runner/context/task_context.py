"""The context that a running task holds: its input, its output and its safe points.

The context decides nothing about checkpoints or moves. It tells the instance's machine what the
task does, and its `Pacer` reads from the machine whether the task may go on.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec.structs import replace

from streamgrid.api import Batch, Input, StopReason, TaskError
from streamgrid.api.decorator import role_of
from streamgrid.api.record_context import Event
from streamgrid.api.secret_context import SecretContext
from streamgrid.api.spool_context import SpoolContext, SpoolServerInfo
from streamgrid.concurrency import Signal, Stopwatch
from streamgrid.files.permissions import OPEN, Access
from streamgrid.pipeline.secrets import redact
from streamgrid.protocol.assignments import Order
from streamgrid.protocol.frames import MAX_PAYLOAD, Frame, Kind
from streamgrid.protocol.status import Counters, Progress
from streamgrid.records.batch import Records
from streamgrid.records.windowing.watermarks import Tick
from streamgrid.runner.context import batch_framing
from streamgrid.runner.context.inputs import InputGate
from streamgrid.runner.context.notifications import PAGE, NotificationQueue
from streamgrid.runner.context.outages import Outages
from streamgrid.runner.context.output_routing import Router, Shipment
from streamgrid.runner.context.pacing import Pacer, current_strand
from streamgrid.runner.context.tap import RecordTap
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance.arguments import secret_in
from streamgrid.runner.instance.channels import Channels
from streamgrid.runner.instance.machine import Machine
from streamgrid.runner.state.large_state import EncodedState

T = TypeVar("T")

OVERDRAFT = 8 * 2**20
"""How far past its windows a task may emit on the way to a safe point, when it is to be saved."""
MAX_TEMPORARY_FILES = 1000
_KEPT_WARNINGS, _MAX_WARNING = 10, 1000
_STRAY_EMIT = "a subtask was still emitting after the task returned; await it before returning"
_STRAY_REPLY = "a subtask was still replying after the task returned; await it before returning"


class RunningContext(SpoolContext, SecretContext):
    """Every way in or out of a task is here, and each is shut while the task is held."""

    def __init__(
        self,
        job: str,
        worker: str,
        machine: Machine,
        channels: Channels,
        changed: Signal,
        tell: Callable[[ev.Event], None],
        find_spool_server: Callable[[Order], Awaitable[SpoolServerInfo]],
        private_folder: Path | None = None,
    ) -> None:
        self.job, self.name, self.worker = job, machine.order.task, worker
        wiring = machine.order.spec.wiring
        self.index, self.parallelism = wiring.index, wiring.parallelism
        has_inputs = bool(channels.inputs)
        has_consumers = bool(channels.outputs.keys() - {wiring.rejects})
        self.role = role_of(has_inputs=has_inputs, has_consumers=has_consumers)
        self.input, self.events = InputIterator(self._next_batch), InputIterator(self._next_event)
        self.lineages = sum(wiring.lineages.values())
        self.wanted_fields = wiring.fields
        self.private_folder = private_folder
        self.lineage: int | None = None if has_inputs else 0
        self.stop_reason = None
        self.saved_state: dict[str, Any] = {}
        self._router = Router(channels.outputs, wiring)
        self._pacer = Pacer(machine, channels, self._router, changed, tell)
        self.waiting, self.blocked = Stopwatch(), self._pacer.blocked
        self.temporary_files: list[str] = []
        self.secrets = list(machine.order.secrets.values())
        self.tap = RecordTap(self.secrets)
        self.notifications = NotificationQueue(changed)
        self.outages = Outages(self.secrets, self._pacer.wait_while_held)
        self.command_silence = 0.0
        self.endless = False
        self._machine = machine
        self._channels = channels
        self._changed = changed
        self._tell = tell
        self._find_spool_server = find_spool_server
        self._checkpoint_hooks: list[Callable[[], Awaitable[object]]] = []
        self._commit_hooks: list[Callable[[dict[str, Any]], Awaitable[object]]] = []
        self._returned = self._is_interrupted = self._has_spool_server = False
        self._wiring = wiring
        self._inputs = InputGate(self._channels.inputs, wiring.lineages)
        self._is_sink = has_inputs and not has_consumers
        self._resumed = self._guards_first_emit = False
        self._input_waits = 0
        self._bytes_out = 0
        self._other_counts = Counters()

    # For the runtime.

    @property
    def counters(self) -> Counters:
        return replace(
            self._other_counts, bytes_in=self._inputs.bytes_taken, bytes_out=self._bytes_out
        )

    def view(self) -> ev.TaskView:
        return ev.TaskView(
            safe=self._pacer.safe,
            unsafe_for=self._pacer.unsafe_for,
            wants_input=self._input_waits > 0,
            unsaveable=self._pacer.unsaveable_blocks > 0,
            returned=self._returned,
            counters=self.counters,
            save_every=self.save_every,
            has_commit_hooks=bool(self._commit_hooks),
            has_spool_server=self._has_spool_server,
        )

    def encode_state(self) -> EncodedState:
        """Also ends the task's time slice, so that its checkpoint hooks can begin soon."""
        self._pacer.end_time_slice()
        return EncodedState(self.saved_state)

    def restore(self, state: dict[str, Any], counters: Counters) -> None:
        self.saved_state, self._resumed = state, True
        self._inputs.bytes_taken, self._bytes_out = counters.bytes_in, counters.bytes_out
        self._other_counts = counters

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T | None:
        """Holds back even a parked task's result or exception, since a move may yet undo it."""
        self._pacer.begin()
        may_restart = self._machine.order.spec.checkpoint
        self._guards_first_emit = may_restart and bool(self._channels.inputs)
        if self.access != OPEN:  # a job that resumes may have new consumers
            self._announce_access()
        try:
            result = await coroutine
        except asyncio.CancelledError:
            if self.stop_reason or not self._is_interrupted:
                raise
            current_strand().uncancel()
            return None
        finally:
            self._returned = True
            self._tell(ev.CoroutineEnded())
            await self._pacer.wait_while_held()
        await self._pacer.calls.refuse()
        if self._pacer.emits:
            raise TaskError(_STRAY_EMIT)
        return result

    def interrupt(self) -> None:
        """Cancels a source's coroutine, which then counts as having returned."""
        if self._pacer.main and not self._returned:
            self._is_interrupted = True
            self._pacer.main.cancel()

    def shut(self, reason: StopReason) -> None:
        self.stop_reason, self._pacer.is_shut = reason, True

    async def make_durable(self) -> None:
        for hook in self._checkpoint_hooks:
            await hook()

    async def commit(self, copy_state: Callable[[], dict[str, Any]]) -> None:
        for hook in self._commit_hooks:
            await hook(copy_state())

    @contextmanager
    def in_hook(self) -> Iterator[None]:
        """A task that has ended may have closed what its hooks use. That is no fault of it."""
        try:
            yield
        except Exception:
            if not (self._returned or self.stop_reason):
                raise

    # For the task.

    @property
    def state(self) -> dict[str, Any]:
        self._guards_first_emit = False
        return self.saved_state

    @property
    def resumed(self) -> bool:
        self._guards_first_emit = False
        return self._resumed

    def emit(self, batch: Batch | Records) -> Coroutine[Any, Any, None]:
        return self._pacer.calls.watch(self._emit(batch))

    def reply(self, data: bytes) -> Coroutine[Any, Any, None]:
        return self._pacer.calls.watch(self._reply(data))

    @property
    def replies(self) -> AsyncIterator[bytes]:
        return InputIterator(self._next_reply, "replies")

    async def notify(self, data: bytes) -> None:
        item = batch_framing.accept_bytes(data, "notify", PAGE)
        if self._machine.order.spec.movable:
            raise TaskError("it calls ctx.notify(), for which it needs movable=False")
        await self._pacer.wait_until(self.notifications.has_room)
        self.notifications.put(item)

    async def notified(self) -> None:
        queued = self.notifications.queued
        await self._pacer.wait_until(lambda: self.notifications.handled >= queued)

    async def safe_point(self) -> None:
        await self._pacer.wait_safely(None)

    async def wait(self, awaitable: Awaitable[T]) -> T:
        result: T = await self._pacer.wait_safely(awaitable)
        return result

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        return await self.outages.retry(attempt, self.deadline)

    def unsaveable(self) -> AbstractContextManager[None]:
        return self._pacer.unsaveable()

    async def ready_to_commit(self) -> None:
        if not self._channels.inputs_ended:
            raise TaskError("it called ctx.ready_to_commit() before the end of its input")
        self._tell(ev.ReadyToCommit())
        await self._pacer.wait_safely(self._changed.until(lambda: self._machine.order.may_commit))
        # What follows may close the very files that a hook is still syncing.
        await self._changed.until(lambda: not self._machine.runs_hooks)

    def on_checkpoint(self, make_durable: Callable[[], Awaitable[object]]) -> None:
        self._checkpoint_hooks.append(make_durable)

    def on_commit(self, commit: Callable[[dict[str, Any]], Awaitable[object]]) -> None:
        self._commit_hooks.append(commit)

    def request_checkpoint(self) -> None:
        if not self._machine.barriers.requested:
            self._tell(ev.CheckpointRequested())

    def never_ends(self) -> None:
        if self._channels.inputs:
            raise TaskError("it calls ctx.never_ends(), which only a source may")
        self.endless = True
        self._tell(ev.TaskAnnounced())

    def secret(self, name: str) -> str:
        return secret_in(self._machine.order, name)

    def warn(self, message: str) -> None:
        text = redact(str(message), self.secrets)[:_MAX_WARNING]
        text = text.encode(errors="backslashreplace").decode()
        counts = self._other_counts
        self._count(warnings=(*counts.warnings, text)[-_KEPT_WARNINGS:], warned=counts.warned + 1)

    def temporary_file(self, path: str | os.PathLike[str]) -> None:
        if (whole := os.path.abspath(path)) not in self.temporary_files:
            if len(self.temporary_files) >= MAX_TEMPORARY_FILES:
                raise TaskError(f"it has named more than {MAX_TEMPORARY_FILES} temporary files")
            self.temporary_files.append(whole)
            self._tell(ev.TaskAnnounced())

    def progress(self, done: int, total: int) -> None:
        if not (0 <= done < 2**63 and 0 <= total < 2**63):
            raise ValueError(f"ctx.progress() takes two counts of bytes, not {done} and {total}")
        self._count(progress=Progress(int(done), int(total)))

    @property
    def access(self) -> Access:
        return self._other_counts.access

    def restrict(self, access: Access) -> None:
        if (narrower := self.access & access) != self.access:
            self._count(access=narrower)
            self._announce_access()

    # For a task that has a spool server.

    @property
    def deadline(self) -> float:
        return self._machine.order.deadline

    def note_silence(self, seconds: float) -> None:
        self.command_silence = seconds

    def note_outage(self, cause: str | None) -> None:
        if cause:
            self.outages.note(self, cause)
        else:
            self.outages.end(self)

    @property
    def has_only_copy(self) -> bool:
        return self._machine.order.has_only_copy

    async def spool_server(self) -> SpoolServerInfo:
        self._has_spool_server = True
        return await self._find_spool_server(self._machine.order)

    async def until_draining(self) -> None:
        await self._changed.until(lambda: self._machine.drain.begun)

    async def until_barrier_due(self) -> None:
        await self._changed.until(lambda: self._machine.barriers.pending)

    def fail(self, error: BaseException) -> None:
        self._tell(ev.Failed(error))

    # Sending.

    def _announce_access(self) -> None:
        self._channels.broadcast(Frame(Kind.ACCESS, payload=msgspec.msgpack.encode(self.access)))

    def _count(self, **counts: Any) -> None:
        self._other_counts = replace(self._other_counts, **counts)

    async def _emit(self, batch: Batch | Records, outputs: Sequence[str] = ()) -> None:
        self._check_may_send()
        shipment = self._router.pack(accepted := batch_framing.accept(batch), outputs)
        if self.tap.wanted and not self._is_sink:
            self.tap.show(accepted)
        await self._send(shipment)

    def _check_may_send(self) -> None:
        if self._returned:
            self.fail(TaskError(_STRAY_EMIT))
        if self.stop_reason:
            raise asyncio.CancelledError
        if self._guards_first_emit:
            raise TaskError(
                "it emits before reading any input, which it would do again after each move; "
                "put that emit under `if not ctx.resumed:`"
            )

    async def _send(self, shipment: Shipment) -> None:
        lineage = self.lineage
        await self._pacer.wait_to_emit(OVERDRAFT)
        self._ship(shipment, lineage)

    def _ship(self, shipment: Shipment, lineage: int | None) -> None:
        self._bytes_out += shipment.size
        self._router.send(shipment, lineage)

    # Replies.

    async def _reply(self, data: bytes) -> None:
        payload = batch_framing.accept_bytes(data, "reply", MAX_PAYLOAD)
        sender = self._channels.reply_sender()
        await self._pacer.wait_to_reply(sender, OVERDRAFT)
        if self._returned:
            self.fail(TaskError(_STRAY_REPLY))
        sender.put(Frame(Kind.BYTES, payload=payload))

    async def _next_reply(self) -> bytes:
        receiver = self._channels.reply_receiver()
        await self._pacer.wait_until(lambda: receiver.inbox or receiver.released)
        if not receiver.inbox:
            raise StopAsyncIteration
        return bytes(receiver.take().payload)

    # Taking input.

    async def _next_batch(self) -> Any:
        while not (isinstance(event := await self._next_event(), bytes | Records) and event):
            pass
        return self._as_given(event)

    def _as_given(self, batch: bytes | Records) -> Any:
        return batch_framing.as_given(batch)

    async def _next_event(self) -> Event:
        self._guards_first_emit = False
        event = None
        while event is None and not self._channels.inputs_ended:
            if self._has_input():
                await self._pacer.wait_safely(None, for_input=True)
            else:
                await self._await_input()
            if isinstance(taken := self._inputs.take(), Access):
                self.restrict(taken)
            else:
                event = taken
            if not isinstance(event, bytes | Records):
                self._changed.notify()
        self._pacer.batch_taken()  # what follows the end is unsaved work too
        if event is None:
            raise StopAsyncIteration
        if self.tap.wanted and self._is_sink and isinstance(event, bytes | Records):
            self.tap.show(event)
        if isinstance(event, Tick) and self._wiring.ticks:
            self._router.tick(event)
        self.input.instance = instance = self._inputs.origin
        self.input.origin = self._wiring.groups.get(instance, instance)
        self.lineage = self._inputs.lineage
        return event

    async def _await_input(self) -> None:
        self._input_waits += 1
        try:
            with self.waiting:
                await self._pacer.wait_safely(self._changed.until(self._has_input), for_input=True)
        finally:
            self._input_waits -= 1

    def _has_input(self) -> bool:
        return self._inputs.ready or self._channels.inputs_ended or self.stop_reason is not None


class InputIterator(Input):
    def __init__(self, next_batch: Callable[[], Awaitable[Any]], name: str = "input") -> None:
        self.origin = self.instance = ""
        self._next_batch = next_batch
        self._name = name

    def __iter__(self) -> NoReturn:
        raise TypeError(f"write `async for batch in ctx.{self._name}`")

    def __anext__(self) -> Awaitable[Any]:
        return self._next_batch()

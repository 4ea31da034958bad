"""The life of one task on one worker: take over, run, deliver, and perhaps hand over.

An instance never decides anything about a move. Once parked it stays parked, and once restored it
stands by, until an order from the coordinator says otherwise.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from streamgrid import tasks
from streamgrid.api import StopReason, TaskDefinition, TaskError
from streamgrid.concurrency import Background, Signal
from streamgrid.errors import ConnectError, StreamgridError
from streamgrid.plugins import describe_failure
from streamgrid.protocol import values
from streamgrid.protocol.frames import Kind
from streamgrid.protocol.messages import Accepted, AwaitState, RunnerSetup
from streamgrid.protocol.orders import (
    FileInUse,
    Gauges,
    Handover,
    InstanceReport,
    Order,
    Peer,
    Phase,
)
from streamgrid.runner import handover
from streamgrid.runner.arguments import arguments_for, files_in_use
from streamgrid.runner.context import RunningContext
from streamgrid.runner.handover import Snapshot
from streamgrid.runner.streams import Dial, Streams
from streamgrid.runner.weighing import weigh
from streamgrid.transport.wire import Wire
from streamgrid.units import format_duration

MAX_RESULT = 4 * 2**20
_MAX_ERROR = 16_000
_LONG_UNSAFE = 5.0


class Instance:
    def __init__(
        self, order: Order, setup: RunnerSetup, dial: Dial, report_now: Callable[[], None]
    ) -> None:
        self.order = order
        self._code = setup.code
        self._dial = dial
        self._report_now = report_now
        self.changed = Signal()
        self._background = Background(self.fail)
        self.streams = Streams(order, setup, dial, self.changed, self.fail)
        self._ctx = RunningContext(setup.job, order.task, setup.worker, self)
        self._files: list[FileInUse] = []
        self._phase = Phase.STARTING
        self._started_at: float | None = None
        self._result: bytes | None = None
        self._error: str | None = None
        self._state_size = 0
        # As a successor.
        self._from_predecessor: Wire | None = None
        self._parked_at: float | None = None
        self._pause: float | None = None
        # As a predecessor.
        self._to_successor: dict[int, Wire] = {}
        self._handover: Handover | None = None
        self._background.spawn(self._live())

    def follow(self, order: Order) -> None:
        earlier, self.order = self.order, order
        self.streams.follow(order)
        if order.successor != earlier.successor:
            self._unpark()
            if earlier.successor and (wire := self._to_successor.pop(earlier.successor, None)):
                wire.abort()
            if successor := order.successor:
                self._ctx.safe_points.park(lambda: self._save_for(successor))
        self.changed.notify()

    def expect_successor(self, request: AwaitState, wire: Wire) -> None:
        for epoch in [epoch for epoch, each in self._to_successor.items() if each.lost]:
            del self._to_successor[epoch]
        self._to_successor[request.successor] = wire
        wire.send_message(Accepted())

    async def retire(self, job_is_over: bool) -> None:
        """Detaches the context first, so that `finally` blocks can emit nothing."""
        moved = self._ctx.safe_points.parked and not job_is_over
        self._stop(StopReason.MOVED if moved else StopReason.CANCELLED)
        await self._background.join()

    def report(self) -> InstanceReport:
        started = self._started_at is not None
        return InstanceReport(
            self.order.task,
            self.order.epoch,
            self._phase,
            counters=self._ctx.counters if started else None,
            seconds_here=time.monotonic() - self._started_at if self._started_at else 0.0,
            inputs=self.streams.input_status(),
            inputs_ended=self.streams.inputs_ended,
            gauges=self._gauges() if started else None,
            files=tuple(self._files),
            handover=self._handover,
            state_received=self._from_predecessor.bytes_received if self._from_predecessor else 0,
            pause=self._pause,
            note=self._note() if self._phase is Phase.RUNNING else None,
            result=self._result if self._phase is Phase.FINISHED else None,
            error=self._error,
        )

    async def await_commit(self) -> None:
        self._enter(Phase.COMMITTING)
        await self.changed.until(lambda: self.order.may_commit)

    def fail(self, error: BaseException) -> None:
        if self._ctx.stop_reason is None:
            text = _explain(error).replace(f"{self._code}/", "") if self._code else _explain(error)
            self._error = text[:_MAX_ERROR].encode(errors="backslashreplace").decode()
            self._stop(StopReason.CANCELLED)
            self._enter(Phase.FAILED)

    async def _live(self) -> None:
        definition = tasks.find(self.order.spec.uses)
        arguments = arguments_for(definition, self.order)
        self._files = await files_in_use(definition, arguments)
        if self.order.predecessor:
            await self._take_over(self.order.predecessor)
        elif self.order.resumes:
            raise TaskError("its saved state is gone")
        self.streams.open()
        self._started_at = time.monotonic()
        self._enter(Phase.RUNNING)
        if self._parked_at:
            self._background.spawn(self._time_the_pause(self._parked_at))
        if self._result is None:
            self._result = await self._run(definition, arguments)
            for sender in self.streams.outputs.values():
                sender.put(Kind.END)
        with self._ctx.blocked:
            await self._ctx.wait(self.changed.until(lambda: self.streams.delivered))
        self._enter(Phase.FINISHED)

    async def _run(self, definition: TaskDefinition, arguments: dict[str, Any]) -> bytes:
        try:
            coroutine = definition(self._ctx, **arguments)
            result = await self._ctx.run(coroutine, may_restart=definition.checkpoint)
        except BaseException as error:
            if self._ctx.stop_reason:
                raise asyncio.CancelledError from None
            raise TaskError(_explain(error)) from None
        encoded = values.encode(result, "its result")
        if len(encoded) > MAX_RESULT:
            raise TaskError(f"its result is over the limit of {MAX_RESULT} bytes; emit it instead")
        return encoded

    async def _take_over(self, predecessor: Peer) -> None:
        await self.streams.prepare()
        wire = self._from_predecessor = await self._dial(predecessor)
        try:
            asked_at = time.monotonic()
            wire.send_message(AwaitState(predecessor.epoch, self.order.epoch))
            await wire.receive_message()
            round_trip = time.monotonic() - asked_at
            self._enter(Phase.PREPARED)
            self._result, self._parked_at = await handover.receive(
                wire, self._ctx, self.streams, round_trip
            )
        except ConnectError as error:
            raise TaskError(f'the hand-over from "{predecessor.worker}" broke: {error}') from None
        finally:
            wire.abort()
        self._enter(Phase.RESTORED)
        await self.changed.until(lambda: self.order.predecessor is None)

    async def _time_the_pause(self, parked_at: float) -> None:
        await self.changed.until(lambda: self.streams.connected)
        self._pause = time.monotonic() - parked_at
        self._report_now()

    def _save_for(self, successor: int) -> None:
        parked_at = time.monotonic()
        try:
            snapshot = Snapshot.take(self._ctx, self.streams, self._result)
        except values.UnencodableError as error:
            self._unpark()  # nothing has left this worker, so it is safe to go on
            self._handover = Handover(successor, str(error))
        else:
            self._handover = Handover(successor)
            self._background.spawn(self._hand_over(successor, snapshot, parked_at))
        self._report_now()

    async def _hand_over(self, successor: int, snapshot: Snapshot, parked_at: float) -> None:
        # A broken wire is the successor's to report: only it knows whether it got everything.
        if wire := self._to_successor.get(successor):
            with suppress(ConnectError):
                await handover.send(wire, snapshot, self.streams, parked_at)

    def _unpark(self) -> None:
        self._ctx.safe_points.unpark()
        self._handover = None

    def _gauges(self) -> Gauges:
        inputs, outputs = self.streams.inputs, self.streams.outputs
        with suppress(Exception):  # a task's thread may be changing its state, or it may be odd
            self._state_size = min(weigh(self._ctx.saved_state), 2**62)
        return Gauges(
            self._ctx.waiting.seconds,
            self._ctx.blocked.seconds,
            {name: end.stocked.seconds for name, end in inputs.items()},
            {name: end.backed_up.seconds for name, end in outputs.items()},
            {name: end.round_trip for name, end in outputs.items() if end.round_trip},
            self._state_size + sum(end.outbox.held for end in outputs.values()),
        )

    def _note(self) -> str | None:
        unsafe_for = self._ctx.unsafe_for
        if self.order.spec.movable and unsafe_for > _LONG_UNSAFE:
            return self.streams.trouble or f"no safe point for {format_duration(round(unsafe_for))}"
        return self.streams.trouble

    def _enter(self, phase: Phase) -> None:
        self._phase = phase
        self._report_now()

    def _stop(self, reason: StopReason) -> None:
        if self._ctx.stop_reason:
            return  # cancelling twice would cut the task's own clean-up short
        self._ctx.stop_reason = reason
        self._background.cancel()
        self.streams.close()
        for wire in self._to_successor.values():
            wire.abort()
        self.changed.notify()


def _explain(error: BaseException) -> str:
    return str(error) if isinstance(error, StreamgridError) else describe_failure(error)

"""The context that a running task holds."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from streamgrid.api import Batch, Context, Input, TaskError
from streamgrid.concurrency import Signal
from streamgrid.protocol.frames import Kind
from streamgrid.protocol.orders import Counters
from streamgrid.protocol.status import Progress
from streamgrid.runner import batches
from streamgrid.runner.safepoints import SafePoints
from streamgrid.runner.streams import Streams

T = TypeVar("T")

OVERDRAFT = 8 * 2**20
"""How far past its windows a task may emit on the way to a safe point, when it is to move."""
_TIME_SLICE = 0.002


class RunningContext(Context):
    """Every way in or out of a task is here, and each is shut while the task is parked."""

    def __init__(
        self,
        names: tuple[str, str, str],
        streams: Streams,
        changed: Signal,
        await_commit: Callable[[], Awaitable[None]],
    ) -> None:
        self.job, self.name, self.worker = names
        self.input = _Input(self._next_batch)
        self.stop_reason = None
        self.safe_points = SafePoints()
        self.saved_state: dict[str, Any] = {}
        self.guards_first_emit = False
        """An emit is refused until the task has read input, or looked at whether it resumes."""
        self.last_safe = time.monotonic()
        """When it was last at a safe point, or held up by a consumer on its way to one."""
        self.waiting_for_room = 0
        self._streams = streams
        self._changed = changed
        self._await_commit = await_commit
        self._resumed = False
        self._bytes_in = self._bytes_out = 0
        self._progress: Progress | None = None
        self._turns = deque(streams.inputs.items())
        self._slice_ends = 0.0

    # For the runtime.

    @property
    def counters(self) -> Counters:
        return Counters(self._bytes_in, self._bytes_out, self._progress)

    def restore(self, state: dict[str, Any], counters: Counters) -> None:
        self.saved_state, self._resumed = state, True
        self._bytes_in, self._bytes_out = counters.bytes_in, counters.bytes_out
        self._progress = counters.progress

    async def unparked(self, condition: Callable[[], object] = lambda: True) -> None:
        """Returns once `condition` holds and the task is neither parked nor detached."""
        if self.safe_points.parked or not condition():
            await self._changed.until(
                lambda: self.stop_reason or (not self.safe_points.parked and condition())
            )
        if self.stop_reason:
            raise asyncio.CancelledError

    # For the task.

    @property
    def state(self) -> dict[str, Any]:
        self.guards_first_emit = False
        return self.saved_state

    @property
    def resumed(self) -> bool:
        self.guards_first_emit = False
        return self._resumed

    async def emit(self, batch: Batch) -> None:
        if self.stop_reason:
            raise asyncio.CancelledError
        if self.guards_first_emit:
            raise TaskError(
                "it emits before reading any input, which it would do again after each move; "
                "put that emit under `if not ctx.resumed:`"
            )
        kind, payloads = batches.split(batch)
        with self.unsaveable():
            await self._share_the_loop()
            self.waiting_for_room += 1
            try:
                if not self._has_room():
                    await self.unparked(self._has_room)
                    self.last_safe = time.monotonic()
                await self.unparked()
            finally:
                self.waiting_for_room -= 1
            for payload in payloads:
                self._bytes_out += len(payload)
                for sender in self._streams.outputs.values():
                    sender.put(kind, payload)

    async def safe_point(self) -> None:
        with self._waiting():
            await self._share_the_loop()
            await self.unparked()

    async def wait(self, awaitable: Awaitable[T]) -> T:
        with self._waiting():
            try:
                result = await awaitable
            except Exception:
                await self.unparked()
                raise
            await self._share_the_loop()
            await self.unparked()
        return result

    @contextmanager
    def unsaveable(self) -> Iterator[None]:
        self.safe_points.begin_hold()
        try:
            yield
        finally:
            self.safe_points.end_hold()

    async def ready_to_commit(self) -> None:
        if not self._streams.inputs_ended:
            raise TaskError("it called ctx.ready_to_commit() before the end of its input")
        await self._await_commit()
        await self.unparked()

    def progress(self, done: int, total: int) -> None:
        self._progress = Progress(int(done), int(total))

    async def _next_batch(self) -> Any:
        self.guards_first_emit = False
        while not self._streams.inputs_ended:
            with self._waiting():
                await self._share_the_loop()
                await self.unparked(self._has_input)
            for _ in range(len(self._turns)):  # inputs take turns, so that none starves
                origin, receiver = self._turns[0]
                self._turns.rotate(-1)
                if receiver.inbox and (frame := receiver.take()).kind is not Kind.END:
                    self.safe_points.batch_taken()
                    self._bytes_in += len(frame.payload)
                    self.input.origin = origin
                    return batches.batch_of(frame)
            self._changed.notify()
        raise StopAsyncIteration

    def _has_input(self) -> bool:
        return any(receiver.inbox for _, receiver in self._turns) or self._streams.inputs_ended

    def _has_room(self) -> bool:
        overdraft = OVERDRAFT if self.safe_points.wanted else 0
        return all(sender.has_room(overdraft) for sender in self._streams.outputs.values())

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.safe_points.begin_wait()
        try:
            yield
        finally:
            if self.safe_points.safe:
                self.last_safe = time.monotonic()
            self.safe_points.end_wait()

    async def _share_the_loop(self) -> None:
        """A task that never has to wait would otherwise starve acks, timers and other tasks."""
        if time.monotonic() >= self._slice_ends:
            await asyncio.sleep(0)
            self._slice_ends = time.monotonic() + _TIME_SLICE


class _Input(Input):
    def __init__(self, next_batch: Callable[[], Awaitable[Any]]) -> None:
        self.origin = ""
        self._next_batch = next_batch

    def __anext__(self) -> Awaitable[Any]:
        return self._next_batch()

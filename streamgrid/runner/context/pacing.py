"""When a running task must wait: while it is held, while its consumers are full, and for its turn.

Every wait of the task's passes through here, so this also knows when the task can be saved.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from streamgrid.concurrency import Signal, Stopwatch
from streamgrid.runner.context.forgotten_calls import ForgottenCalls
from streamgrid.runner.context.output_routing import Router
from streamgrid.runner.context.safepoints import SafePoints
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance.channels import Channels
from streamgrid.runner.instance.machine import Machine
from streamgrid.transport.channel.sender_receiver import ChannelSender

_TIME_SLICE = 0.005


class Pacer:
    def __init__(
        self,
        machine: Machine,
        channels: Channels,
        router: Router,
        changed: Signal,
        tell: Callable[[ev.Event], None],
    ) -> None:
        self.main: asyncio.Task[Any] | None = None
        """The task's own coroutine, once it runs."""
        self.calls = ForgottenCalls()
        self.blocked = Stopwatch()
        self.emits = self.unsaveable_blocks = 0
        """How many of each are under way."""
        self.is_overdrawn = self.is_shut = False
        self._machine = machine
        self._channels = channels
        self._router = router
        self._changed = changed
        self._tell = tell
        self._safe_points = SafePoints()
        self._last_safe = time.monotonic()
        self._slice_ends = 0.0

    @property
    def safe(self) -> bool:
        return self._safe_points.safe

    @property
    def unsafe_for(self) -> float:
        """Being held up by a consumer is not the task's doing, and is no time spent unsafe."""
        is_excused = self.safe or self.emits or not self.main
        return 0.0 if is_excused else time.monotonic() - self._last_safe

    def begin(self) -> None:
        self.main, self._last_safe = current_strand(), time.monotonic()

    def end_time_slice(self) -> None:
        self._slice_ends = 0.0

    def batch_taken(self) -> None:
        self._safe_points.batch_taken(current_strand())

    @contextmanager
    def unsaveable(self) -> Iterator[None]:
        self._safe_points.begin_hold()
        self.unsaveable_blocks += 1
        try:
            yield
        finally:
            self.unsaveable_blocks -= 1
            self._safe_points.end_hold()

    async def wait_to_emit(self, overdraft: int) -> None:
        """A task that is to be saved may go `overdraft` bytes past its windows."""

        def may_emit() -> bool:
            if self.is_shut or self._machine.held:
                return self.is_shut
            return self._router.has_room(overdraft if self._machine.wants_safe_point else 0)

        self.emits += 1
        self._safe_points.begin_hold()
        try:
            await self._share_the_loop()
            if not may_emit():
                with self.blocked:
                    await self._changed.until(may_emit)
                self._last_safe = time.monotonic()
        finally:
            self._safe_points.end_hold()
            self.emits -= 1
        if self.is_shut:
            raise asyncio.CancelledError
        self.is_overdrawn = self._machine.wants_safe_point and not self._router.has_room()

    async def wait_to_reply(self, sender: ChannelSender, overdraft: int) -> None:
        """This is no safe point, but it keeps no other strand from being at one.

        A task may go `overdraft` bytes past the window on its way to a barrier, since a producer
        that has been saved for its job to stop takes no more replies.
        """

        def may_reply() -> bool:
            if self.is_shut or self._machine.held:
                return self.is_shut
            return sender.has_room(overdraft if self._machine.barriers.pending else 0)

        await self._share_the_loop()
        await self._changed.until(may_reply)
        if self.is_shut:
            raise asyncio.CancelledError

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """A safe point that repays no overdraft: the consumer may be waiting for this strand."""
        while True:
            waiting = self._changed.until(lambda: self.is_shut or condition())
            await self.wait_safely(waiting, repays=False)
            if condition():  # another strand may have been quicker
                return

    async def wait_safely(
        self, awaitable: Awaitable[Any] | None, for_input: bool = False, repays: bool = True
    ) -> Any:
        try:
            await self.calls.refuse()
        except BaseException:
            _abandon(awaitable)
            raise
        strand = current_strand()
        self._safe_points.begin_wait(strand, leading=for_input or strand is self.main)
        try:
            if self._machine.watches_task:
                self._tell(ev.TaskWaits())
            self._channels.check_inputs()
            if repays and (self.is_overdrawn or self._machine.drain.frozen):
                await self._hold_back(awaitable)
            result = None if awaitable is None else await awaitable
            await self._share_the_loop()
            return result
        finally:
            try:
                await self.wait_while_held()
            finally:
                if self._safe_points.safe:
                    self._last_safe = time.monotonic()
                self._safe_points.end_wait()

    async def wait_while_held(self) -> None:
        """Defers even a timeout of the task's own: acting on one would repeat after the move."""
        cancelled = False
        while self._machine.held and not self.is_shut:
            try:
                await self._changed.until(lambda: self.is_shut or not self._machine.held)
            except asyncio.CancelledError:
                cancelled = True
        if cancelled or self.is_shut:
            raise asyncio.CancelledError

    async def _hold_back(self, postponed: Awaitable[Any] | None) -> None:
        """An overdraft is repaid where the task can be saved, or each save would add to it."""
        try:
            await self.wait_while_held()
            with self.blocked:
                await self._changed.until(lambda: self.is_shut or self._router.has_room())
        except asyncio.CancelledError:
            _abandon(postponed)
            raise
        self.is_overdrawn = False

    async def _share_the_loop(self) -> None:
        """A task that never has to wait would otherwise starve acks, timers and other tasks."""
        if time.monotonic() >= self._slice_ends:
            await asyncio.sleep(0)
            self._slice_ends = time.monotonic() + _TIME_SLICE


def current_strand() -> asyncio.Task[Any]:
    strand = asyncio.current_task()
    assert strand
    return strand


def _abandon(awaitable: Awaitable[Any] | None) -> None:
    """Closes a coroutine that will never be awaited now, so that Python does not warn of it."""
    if isinstance(awaitable, Coroutine):
        awaitable.close()

"""Drives an instance's machine: tells it what happens, and carries out its instructions.

The channels and the task's context report to the machine through `_tell`, and know nothing else of
their instance. No instruction waits: those that take time spawn a coroutine, which answers later.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from msgspec.structs import replace

from streamgrid import tasks
from streamgrid.api import StopReason, TaskDefinition, TaskError
from streamgrid.api.spool_context import SpoolServerInfo
from streamgrid.concurrency import BackgroundTasks, Signal
from streamgrid.errors import ConnectError, StreamgridError
from streamgrid.files.confinement import Confinement
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import (
    Fault,
    FileInUse,
    InstanceReport,
    InstanceStats,
    Order,
    Peer,
    Phase,
)
from streamgrid.protocol.messages import RunnerSetup
from streamgrid.protocol.status_text import describe_connection_errors
from streamgrid.runner.context.keyed_context import RunningKeyedContext
from streamgrid.runner.context.outages import Outage
from streamgrid.runner.instance import events as ev
from streamgrid.runner.instance import failures
from streamgrid.runner.instance.arguments import arguments_for, confine, files_in_use
from streamgrid.runner.instance.channels import Channels
from streamgrid.runner.instance.machine import Machine
from streamgrid.runner.instance.rendezvous import Dial
from streamgrid.runner.state.checkpoint_client import CheckpointClient
from streamgrid.runner.state.handover import Succession
from streamgrid.runner.state.keyed.chain import Chain
from streamgrid.runner.state.keyed.changes import Capture
from streamgrid.runner.state.large_state import EncodedState, weigh
from streamgrid.runner.state.restore import restore
from streamgrid.runner.threads import running_calls
from streamgrid.units import format_duration

MAX_RESULT = 4 * 2**20
_LONG_UNSAFE = 5.0


def encode_result(result: object) -> bytes:
    encoded = value_codec.encode(result, "its result")
    if len(encoded) > MAX_RESULT:
        raise TaskError(f"its result is over the limit of {MAX_RESULT} bytes; emit it instead")
    return encoded


class Instance:
    def __init__(
        self,
        order: Order,
        setup: RunnerSetup,
        dial: Dial,
        checkpoint_client: CheckpointClient,
        find_spool_server: Callable[[Order], Awaitable[SpoolServerInfo]],
        report_now: Callable[[], None],
    ) -> None:
        self.machine = Machine(order)
        self._code = setup.code
        self._checkpoint_client = checkpoint_client
        self._report_now = report_now
        self._changed = Signal()
        self._background = BackgroundTasks(self._fail)
        self._storing, self._committing = BackgroundTasks(self._fail), BackgroundTasks(self._fail)
        self._timers: dict[type[ev.Event], asyncio.TimerHandle] = {}
        self.channels = Channels(order, setup, dial, self._changed, self._tell)
        self.ctx = RunningKeyedContext(
            setup.job,
            setup.worker,
            self.machine,
            self.channels,
            self._changed,
            self._tell,
            find_spool_server,
            setup.folder_of(order.task),
        )
        store = self.ctx.keyed_store
        self.succession = Succession(setup, self.channels, self._background, store, self._changed)
        self.ctx.is_slowed = self.succession.slows_task
        self._chain = Chain(
            store, checkpoint_client, setup.job, order.task, order.epoch, self._background
        )
        terms = order.spec.client
        self.ctx.confinement = Confinement(setup.roots, terms.folders if terms else None)
        self._held = ExitStack()
        self._files: list[FileInUse] = []
        self._error: str | None = None
        self._fault = Fault.CRASH
        self._state_size = self._keyed_size = 0
        self._pause: float | None = None
        self._threads: set[Future[Any]] = set()
        self._background.spawn(self._live())

    def follow(self, order: Order) -> None:
        self._tell(ev.Ordered(order))
        self.channels.check_inputs()

    async def retire(self, reason: StopReason) -> None:
        self._tell(ev.Retired(reason))
        await self._storing.close()
        await self._committing.close()
        for timer in self._timers.values():
            timer.cancel()
        await self._background.join()
        self._held.close()

    async def join_threads(self) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, list(self._threads)), return_exceptions=True)

    # Events in, instructions out.

    def _tell(self, event: ev.Event) -> None:
        instructions = self.machine.handle(event, self.ctx.view(), time.monotonic())
        answers = [self._carry_out(instruction) for instruction in instructions]
        for answer in filter(None, answers):
            self._tell(answer)
        self._changed.notify()

    def _fail(self, error: BaseException) -> None:
        self._tell(ev.Failed(error))

    def _ring(self, event: ev.Event) -> None:
        """A barrier that is already there must not be reported as missing."""
        self.channels.check_inputs()
        self._tell(event)

    def _carry_out(self, instruction: ev.Instruction) -> ev.Event | None:
        """Returns the answer to `instruction`, if it has one at once."""
        match instruction:
            case ev.Report():
                self._report_now()
            case ev.SetTimer(event, seconds):
                self._cancel_timer(type(event))
                loop = asyncio.get_running_loop()
                self._timers[type(event)] = loop.call_later(seconds, self._ring, event)
            case ev.CancelTimer(kind):
                self._cancel_timer(kind)
            case ev.OpenChannels():
                self.channels.open()
            case ev.FollowPeers(order):
                self.channels.follow(order)
                self.succession.follow(order)
            case ev.DropBarrier(name):
                self.channels.drop_barrier(name)
            case ev.Broadcast(frame):
                self.channels.broadcast(frame)
            case ev.DiscardInput(discards):
                self.channels.discard_input(discards)
            case ev.Encode():
                try:
                    return ev.Encoded(self.ctx.encode_state())
                except value_codec.UnencodableError as error:
                    return ev.Unencodable(str(error))
            case ev.Store(round, state):
                keyed = self._chain.capture(round) if state else None
                self._storing.spawn(self._store(round, state, keyed, not self.ctx.saved_state))
            case ev.CancelStore():
                self._storing.cancel()
            case ev.Commit(saved):
                try:
                    state = saved or self.ctx.encode_state()
                except value_codec.UnencodableError:
                    return ev.CommitEnded(skipped=True)
                self._committing.spawn(self._commit(state, is_durable=saved is not None))
            case ev.HandOver():
                self.succession.hand_over(instruction, self.ctx.counters, self._chain.position())
            case ev.Dismiss(successor):
                self.succession.dismiss(successor)
            case ev.Interrupt():
                self.ctx.interrupt()
            case ev.Stop(reason, cause):
                self._stop(reason, cause)
        return None

    def _cancel_timer(self, kind: type[ev.Event]) -> None:
        if timer := self._timers.pop(kind, None):
            timer.cancel()

    def _stop(self, reason: StopReason, error: BaseException | None) -> None:
        """Shuts the context first, so that the task's `finally` blocks can emit nothing."""
        if error is not None:
            self._error = failures.explain(error, self._code, self.ctx.secrets)
            self._fault = failures.classify(error)
        self.ctx.shut(reason)
        self._background.cancel()
        self.channels.close()
        self.succession.close()

    # What takes time.

    async def _live(self) -> None:
        running_calls.set(self._threads)
        machine = self.machine
        definition = tasks.find_to_run(machine.order.spec.uses)
        given = arguments_for(definition, machine.order)
        arguments = await confine(machine.order.spec.uses, given, self.ctx.confinement, self._held)
        self._files = await files_in_use(definition, arguments)
        if machine.order.predecessor:
            await self._take_over(machine.order.predecessor)
        elif machine.order.resumes:
            raise StreamgridError("its runner has lost it")
        else:
            if snapshot := machine.order.restore:
                is_own = self.ctx.ownership(definition.traits.record_key, arguments)
                await restore(self.ctx, snapshot, self._checkpoint_client, self._chain, is_own)
            self._tell(ev.Started())
        if machine.result is None:
            self._tell(ev.Returned(await self._run(definition, arguments)))
        with self.ctx.blocked:
            await self.ctx.wait(
                self._changed.until(lambda: self.channels.delivered and not machine.runs_hooks)
            )
        self._tell(ev.Delivered())

    async def _take_over(self, predecessor: Peer) -> None:
        snapshot, state, parked_at = await self.succession.take_over(
            self.machine.order, predecessor, lambda: self._tell(ev.Prepared())
        )
        self.ctx.restore(state, snapshot.counters)
        self._chain.take_over(snapshot.chain)
        self._tell(ev.Restored(snapshot.barrier, snapshot.result))
        await self._changed.until(lambda: self.machine.has_started)
        self._background.spawn(self._time_the_pause(parked_at))

    async def _time_the_pause(self, parked_at: float) -> None:
        await self._changed.until(lambda: self.channels.connected)
        self._pause = time.monotonic() - parked_at
        self._report_now()

    async def _run(self, definition: TaskDefinition, arguments: dict[str, Any]) -> bytes:
        try:
            result = await self.ctx.run(definition(self.ctx, **arguments))
        except BaseException as error:
            if not (self.machine.order.drain and isinstance(error, Exception)):
                self._fail(error)
                raise asyncio.CancelledError from None
            self.ctx.warn(failures.explain(error, self._code, self.ctx.secrets))
            result = None  # it was to end anyway, and the rest must still deliver
        return encode_result(result)

    async def _store(
        self, round: int, state: EncodedState | None, changes: Capture | None, is_divisible: bool
    ) -> None:
        running_calls.set(self._threads)
        if state and not await self._make_durable():
            self._tell(ev.StoreEnded(round, problem="it ended while it was being saved"))
            return
        order, began, handle = self.machine.order, time.monotonic(), None
        try:
            if state and not state.is_empty:
                handle = await self._checkpoint_client.store(state, order.task, order.epoch, round)
            cost = time.monotonic() - began
            keyed, more = await self._chain.store(changes, round) if changes else (None, 0.0)
        except ConnectError as error:
            problem = f"its state could not be stored: {error}"
            self._tell(ev.StoreEnded(round, seconds=time.monotonic() - began, problem=problem))
        else:
            is_divisible = is_divisible and bool(handle or keyed)
            self._tell(ev.StoreEnded(round, handle, cost + more, None, keyed, is_divisible))

    async def _make_durable(self) -> bool:
        with self.ctx.in_hook():
            await self.ctx.make_durable()
            return True
        return False

    async def _commit(self, state: EncodedState, *, is_durable: bool) -> None:
        running_calls.set(self._threads)
        with self.ctx.in_hook():
            if not is_durable:
                await self.ctx.make_durable()
            await self.ctx.commit(state.decoded)
        self._tell(ev.CommitEnded())

    # Reports.

    def report(self) -> InstanceReport:
        task, channels = self.ctx.view(), self.channels
        is_running = self.machine.phase is Phase.RUNNING
        is_finishing = self.machine.phase is Phase.COMMITTING and self.machine.order.may_commit
        outage = self.ctx.outages.longest
        return replace(
            self.machine.report(task, time.monotonic()),
            inputs=channels.input_status(),
            inputs_ended=channels.inputs_ended,
            paths=channels.path_status(),
            stats=self._stats() if self.machine.has_started else None,
            files=tuple(self._files),
            temporary_files=tuple(self.ctx.temporary_files),
            disconnected=tuple(channels.troubles),
            unreached=channels.unreached,
            silent=channels.silent,
            connection_errors=channels.lasting_troubles if is_running else {},
            endless=self.ctx.endless,
            copy=self.succession.copy_progress,
            state_received=self.succession.bytes_received,
            pause=self._pause,
            note=self._note(task, outage) if is_running or is_finishing else None,
            outage=outage.cause if outage else None,
            outage_of=outage.of if outage else "server",
            command_silence=self.ctx.command_silence,
            lag=self.ctx.lag,
            error=self._error,
            fault=self._fault,
        )

    def _stats(self) -> InstanceStats:
        inputs, outputs = self.channels.inputs, self.channels.outputs
        with suppress(Exception):  # a task's thread may be changing its state, or it may be odd
            self._state_size = min(weigh(self.ctx.saved_state), 2**62)
            self._keyed_size = min(self.ctx.keyed_store.weight(), 2**62)
        withheld = self.ctx.withholding.seconds  # or a slow player would look like a slow link
        return InstanceStats(
            self.ctx.waiting.seconds - withheld,
            self.ctx.blocked.seconds,
            {name: end.input_ready.seconds + withheld for name, end in inputs.items()},
            {name: end.backed_up.seconds for name, end in outputs.items()},
            {name: end.round_trip for name, end in outputs.items() if end.round_trip},
            self._state_size + sum(end.outbox.held for end in outputs.values()),
            {name: end.capped_window for name, end in outputs.items() if end.capped_window},
            self._keyed_size,
        )

    def _note(self, task: ev.TaskView, outage: Outage | None) -> str | None:
        if self.machine.paused:
            return "paused: its worker has used its monthly budget"
        if broken := describe_connection_errors(self.channels.lasting_troubles):
            return broken
        if outage:
            waited = format_duration(round(outage.seconds))
            return f"it has waited {waited} for its {outage.of}: {outage.cause}"
        if silence := self.ctx.command_silence:
            return f"its command has been silent for {format_duration(round(silence))}"
        if self.machine.order.spec.checkpoint and task.unsafe_for > _LONG_UNSAFE:
            return f"no safe point for {format_duration(round(task.unsafe_for))}"
        return None

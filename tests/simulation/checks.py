"""What must hold at every step, and at the end. The checks watch the real code, and change nothing.

That each record comes once and in order is checked as it is taken, in tasks.py.
"""

from collections import defaultdict

from streamgrid.protocol import values
from streamgrid.protocol.status import JobState
from streamgrid.runner.context import RunningContext
from streamgrid.runner.instance import Instance
from streamgrid.runner.streams import Streams
from streamgrid.transport.channel import ChannelEnd, Receiver, Sender
from tests.simulation.system import OVERDRAFT
from tests.simulation.tasks import MAX_BATCH

_FRAMING = 1024
"""Allows for the credit that frames cost beyond their payloads."""


class Checks:
    def __init__(self, world, patch, max_window):
        self._world = world
        self._buffer_limit = max_window + OVERDRAFT + MAX_BATCH + _FRAMING
        self._epochs = set()
        self._owners = defaultdict(int)
        self._peers = defaultdict(int)
        for cls, method, observer in [
            (Instance, "__init__", self._on_instance),
            (Instance, "_enter", self._on_phase),
            (Instance, "_save_for", self._on_parked),
            (Streams, "open", self._on_open),
            (RunningContext, "emit", self._on_emit),
            (ChannelEnd, "bind", self._on_bind),
            (Sender, "put", self._on_put),
            (Receiver, "frame_received", self._on_frame),
        ]:
            patch.setattr(cls, method, _observed(getattr(cls, method), observer))

    def at_end(self, spec, status):
        require = self._world.require
        require(status.state is JobState.SUCCEEDED, f"success: {status.state}: {status.error}")
        if status.state is not JobState.SUCCEEDED:
            return
        results = {name: task.result for name, task in status.tasks.items()}
        for name, task in spec.tasks.items():
            self._check_result(name, task, results)

    def _check_result(self, name, task, results):
        require, result = self._world.require, results[name]
        options = values.decode(task.options)
        if "count" in options:
            require(len(result["sent"]) == options["count"], f"exactly once: {name} sent {result}")
        returned_early = "limit" in options and len(result["taken"]) >= options["limit"]
        for producer in task.inputs:
            taken = [number for origin, number in result["taken"] if origin == producer]
            sent = results[producer]["sent"]
            require(
                taken == (sent[: len(taken)] if returned_early else sent),
                f"exactly once: {producer} sent {sent}, and {name} took {taken}",
            )
        if needed := task.needs.get("after"):
            require(
                result["after"] == results[needed]["sent"],
                f"exactly once: {name} was given a result that {needed} did not end with",
            )
        if task.uses.endswith(":sink"):
            disks = self._world.disks.values()
            copies = [disk.published[name] for disk in disks if name in disk.published]
            require(
                copies == [result["taken"]],
                f"exactly once: {name} took {result['taken']}, and published {copies}",
            )

    # One owner.

    def _on_instance(self, instance, order, setup, *_):
        key = setup.job, order.epoch
        self._world.require(key not in self._epochs, f"one owner: {_name(order)} exists twice")
        self._epochs.add(key)

    def _on_open(self, streams):
        self._acts(streams._order)

    def _on_emit(self, ctx, _):
        if not ctx.stop_reason:
            self._acts(ctx._owner.order)

    def _acts(self, order):
        """Once an instance has begun, no earlier one of its task may do anything more."""
        latest = self._owners[order.task]
        self._world.require(
            order.epoch >= latest, f"one owner: {_name(order)} runs on after epoch {latest} began"
        )
        self._owners[order.task] = order.epoch

    def _on_bind(self, end, wire, epoch):
        if end.wire is wire:
            latest = self._peers[end]
            self._world.require(
                epoch >= latest, f"one owner: a channel went back from epoch {latest} to {epoch}"
            )
            self._peers[end] = epoch

    # Bounded buffers.

    def _on_put(self, sender, *_):
        self._bounded("an outbox", sender.outbox.held)
        self._world.tally["window filled"] += not sender.has_room()

    def _on_frame(self, receiver, _):
        self._bounded("an inbox", receiver.inbox.queued)

    def _bounded(self, what, size):
        self._world.require(size <= self._buffer_limit, f"bounded: {what} holds {size} bytes")

    # For the trace, and for faults to aim at.

    def _on_phase(self, instance, phase):
        self._world.note(f"instance {phase}", f"{_name(instance.order)} {instance._error or ''}")

    def _on_parked(self, instance, _):
        self._world.note("instance parked", _name(instance.order))


def _observed(method, observer):
    def observed(*arguments, **options):
        result = method(*arguments, **options)
        observer(*arguments)
        return result

    return observed


def _name(order):
    return f"{order.task}#{order.epoch}"

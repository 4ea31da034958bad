"""What must hold at every step, and at the end. The checks watch the real code, and change nothing.

That each record comes once and in order is checked as it is taken, in tasks.py.
"""

import math
import re
from collections import defaultdict

from streamgrid.coordinator.job.checkpoints import KEPT, Checkpoints
from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.storage.checkpoint_store import CheckpointStore
from streamgrid.errors import RequestError
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import Fault, InstanceReport, Phase
from streamgrid.protocol.status import JobState
from streamgrid.runner.context.task_context import RunningContext
from streamgrid.runner.instance import events, failures
from streamgrid.runner.instance.driver import Instance
from streamgrid.runner.instance.machine import Machine, Stage
from streamgrid.transport.channel.sender_receiver import ChannelEnd, ChannelReceiver, ChannelSender
from tests.simulation.system import OVERDRAFT
from tests.simulation.tasks import MAX_BATCH

_FRAMING = 1024
"""Allows for the credit that frames cost beyond their payloads."""
_CRASHES = "kill runner", "stop runner", "task exception"
_LOSSES = "kill worker", "terminate worker", "power cut"
_FIRST_ROUND_WITHIN = 5.0
"""This is the longest `checkpoint_every`."""


class Checks:
    def __init__(self, world, patch, max_window):
        self._world = world
        self._buffer_limit = max_window + OVERDRAFT + MAX_BATCH + _FRAMING
        self._epochs = set()
        self._setups, self._machines, self._reports = {}, {}, {}
        self._owners = defaultdict(int)
        self._peers = defaultdict(int)
        self._saveable_since = {}
        for cls, method, observer in [
            (Instance, "__init__", self._on_instance),
            (Checkpoints, "stable_round_for", self._on_stable_round),
            (Checkpoints, "begin", self._on_rounds_begun),
            (CheckpointStore, "keep", self._on_checkpoint),
            (RunningContext, "emit", self._on_emit),
            (ChannelEnd, "bind", self._on_bind),
            (ChannelSender, "put", self._on_put),
            (ChannelReceiver, "frame_received", self._on_frame),
        ]:
            patch.setattr(cls, method, observed(getattr(cls, method), observer))
        patch.setattr(Machine, "handle", self._watched(Machine.handle))
        patch.setattr(Job, "step", self._confined(Job.step))

    def at_end(self, spec, outcome):
        if isinstance(outcome, RequestError):
            self._check_failure(spec, str(outcome))
        elif outcome.state not in (JobState.SUCCEEDED, JobState.CANCELLED):
            self._check_failure(spec, f"{outcome.state}: {outcome.error}")
        else:
            self._check_results(spec, outcome)

    def only_rescues(self):
        """A move whose task no path leads to is completed by a restart. Nothing else may be.

        But a task may dawdle for longer than a cancelled job waits before it goes back once.
        """
        for line in self._world.trace:
            is_needless = "job restarted" in line and not re.search("was cut off|is ending", line)
            self._world.require(not is_needless, f"no needless restart: {line}")

    def _check_results(self, spec, outcome):
        """Of a cancelled job, only what was acknowledged has to have come all the way."""
        results = {name: task.result for name, task in outcome.tasks.items()}
        taken = spec.downstream(name for name, sent in self._world.acknowledged.items() if sent)
        self._world.tally["delivered on cancelling"] += bool(taken)
        for name in taken if outcome.state is JobState.CANCELLED else spec.tasks:
            state, task = outcome.tasks[name].state, spec.tasks[name]
            self._world.require(state == "finished", f"no loss: {name} is {state}")
            if task.inputs or results[name]:
                self._check_result(name, task, results)
            for route in task.wiring.routes:
                shared = [
                    number for each in route.instances for _, number in results[each]["taken"]
                ]
                self._world.require(
                    sorted(shared) == sorted(results[name]["sent"]),
                    f"exactly once: {name} sent {results[name]['sent']}, of which {shared} came",
                )

    def _check_failure(self, spec, error):
        """Every fault heals in time, so a job may fail for only three reasons.

        Damage has left it no checkpoint that it can safely go back to. Or it has had to commit
        without one, and a task was really lost. Or its tasks have crashed more than it allows.
        """
        tally = self._world.tally
        no_way_back = "no intact checkpoint" in error or "damaged" in error.partition(";")[0]
        no_way_back |= "cannot take back" in error or "no checkpoint of it is kept" in error
        damaged = tally["FAULT damaged checkpoint"]
        crashes = sum(tally[f"FAULT {each}"] for each in _CRASHES) + KEPT * damaged
        is_lost = crashes or any(tally[f"FAULT {each}"] for each in _LOSSES)
        self._world.require(
            (no_way_back and damaged)
            or (tally["unprotected"] and is_lost and "cannot take back" in error)
            or (crashes > spec.recovery.restarts and "failed: after " in error),
            f"success: {error}",
        )
        self._world.note("job rightly given up", error)

    def _check_result(self, name, task, results):
        require, result = self._world.require, results[name]
        options = value_codec.decode(task.options)
        if "count" in options:
            require(len(result["sent"]) == options["count"], f"exactly once: {name} sent {result}")
        returned_early = "limit" in options and len(result["taken"]) >= options["limit"]
        for producer in task.inputs:
            taken = [number for origin, number in result["taken"] if origin == producer]
            if results[producer] is None:  # it was ended, and may have sent more than this
                sent = self._world.acknowledged.get(producer, [])
                shared = min(len(taken), len(sent)) if returned_early else len(sent)
                require(taken[:shared] == sent[:shared], f"no loss: {producer} acknowledged {sent}")
                continue
            sent = results[producer]["sent"]
            if producer in task.wiring.shares:
                sent = [number for number in sent if number in taken]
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

    def _watched(self, handle):
        """Each instance is seen through its machine's events, instructions and reports."""

        def watched(machine, event, task, now):
            instructions = handle(machine, event, task, now)
            for instruction in instructions:
                match instruction:
                    case events.OpenChannels():
                        self._acts(machine)
                    case events.HandOver():
                        self._world.note("instance parked", _name(machine.order))
                    case events.Stop(error=error) if error is not None:
                        self._on_failure(machine.order, error)
                    case events.Report():
                        self._on_report(machine, machine.report(task, now))
            return instructions

        return watched

    # A failure takes back only its own region, and every region is saved.

    def _confined(self, step):
        def confined(job, now):
            record = job.record
            before, attempt = record.live_tasks(), record.attempt
            instructions = step(job, now)
            is_simple = not (record.drain or any(each.needs for each in record.spec.tasks.values()))
            if (new := record.attempt - attempt) and is_simple:
                reasons = " ".join(each.reason for each in record.recoveries[-new:])
                self._check_confinement(record, before, reasons)
            return instructions

        return confined

    def _check_confinement(self, record, before, reasons):
        for region in record.spec.regions():
            if "damaged" not in reasons and not any(f'"{name}"' in reasons for name in region):
                tasks = (record.tasks[name] for name in region if name in before)
                self._world.tally["region spared"] += 1
                self._world.require(
                    all(task.placement for task in tasks), f"regions: {region} restarts: {reasons}"
                )

    def _on_rounds_begun(self, checkpoints, now):
        for region in checkpoints.regions:
            if region.began_at == -math.inf and region.can_begin(checkpoints.snapshots):
                waited = now - self._saveable_since.setdefault(region, now)
                self._world.require(
                    waited <= _FIRST_ROUND_WITHIN, f"progress: {region.tasks} unsaved"
                )
            else:
                self._saveable_since.pop(region, None)

    # One owner.

    def _on_instance(self, instance, order, setup, *_):
        key = setup.job, order.epoch
        self._world.require(key not in self._epochs, f"one owner: {_name(order)} exists twice")
        self._epochs.add(key)
        self._setups[instance.machine], self._machines[instance.ctx] = setup, instance.machine

    def _on_emit(self, ctx, _):
        if not ctx.stop_reason:
            self._acts(self._machines[ctx])

    def _acts(self, machine):
        """Once an instance has begun, no earlier one of its task may do anything more.

        One from before a restart may, if it is cut off. The records would show if it were heard.
        """
        order, setup = machine.order, self._setups[machine]
        task = setup.job, setup.attempt, order.task
        latest = self._owners[task]
        self._world.require(
            order.epoch >= latest, f"one owner: {_name(order)} runs on after epoch {latest} began"
        )
        self._owners[task] = order.epoch

    def _on_bind(self, end, connection, epoch):
        if end.connection is connection:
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

    # No failure without a cause, since a restart would hide it.

    def _on_failure(self, order, error):
        text = failures.explain(error, None, ())
        headline = text.partition("\n")[0]
        self._world.note("instance failed", f"{_name(order)} {headline}")
        is_damaged = failures.classify(error) is Fault.DAMAGED
        excused = order.predecessor or is_damaged or "as expected" in headline
        self._world.require(excused, f"no needless failure: {_name(order)}: {text}")

    # For the trace, and for faults to aim at.

    def _on_report(self, machine, report):
        earlier = self._reports.get(machine, InstanceReport("", 0, Phase.STARTING))
        self._reports[machine] = report
        if report.phase is not earlier.phase and machine.stage not in (Stage.STOPPED, Stage.FAILED):
            self._world.note(f"instance {report.phase}", _name(report))
        if (ack := report.ack) and ack is not earlier.ack:
            event = "instance saved" if ack.snapshot else "instance not saved"
            self._world.note(event, f"{_name(report)} round {ack.round} {ack.problem or ''}")

    def _on_checkpoint(self, store, folder, checkpoint):
        snapshots = (
            name + "(finished)" * snapshot.finished
            for name, snapshot in checkpoint.snapshots.items()
        )
        self._world.note("checkpoint", f"{checkpoint.number} of {' '.join(snapshots)}")
        self._world.tally["checkpoint with uploads"] += bool(checkpoint.files)

    def _on_stable_round(self, checkpoints, name, now):
        self._world.tally["unprotected"] += bool(checkpoints.exemption(name, now))


def observed(method, observer):
    def wrapper(*arguments, **options):
        result = method(*arguments, **options)
        observer(*arguments)
        return result

    return wrapper


def _name(order):
    return f"{order.task}#{order.epoch}"

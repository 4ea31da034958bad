"""What holds a job back, whichever scheduler it has. No I/O.

Back-pressure points at the limit. From each source we follow the stream that is most backed up,
until we come to a link whose far end goes hungry, or to a task that nothing is holding up. A buffer
beside a source with `max_lag` passes no back-pressure on, so the search begins anew at each.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from streamgrid.measurement.flow_meter import (
    AT_TIMES,
    COMPUTING,
    FAIR_SHARE,
    NEARLY_ALWAYS,
    Interval,
)
from streamgrid.protocol.status import LimitKind

SILENT_AFTER = 2.0
_MOSTLY = 0.5
_SLOW_HANDSHAKE = 10.0
_URGENCY: tuple[LimitKind, ...] = ("link", "cpu", "sink", "task", "source")


class Activity(NamedTuple):
    """What one running task has been doing lately."""

    worker: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    lately: Interval | None
    silence: float
    """Seconds since the task's runner last reported."""
    disconnected: Sequence[str]
    cores: int
    load: float
    """How many of the worker's `cores` are busy."""
    is_paused: bool
    """Whether the task is paused because its worker has used its monthly budget."""
    throttled: Sequence[str] = ()
    """The outputs that the job's `max_rate` holds back."""
    is_buffer: bool = False
    """Whether the task takes its input at once, and drops or stores what it cannot send."""

    @property
    def is_silent(self) -> bool:
        return self.silence > SILENT_AFTER

    @property
    def is_dropping(self) -> bool:
        return bool(self.lately and self.lately.dropped and not self.is_silent)

    @property
    def is_flat_out(self) -> bool:
        """Whether the task's runner is always busy, with any of its tasks or their streams."""
        if (lately := self.lately) is None or self.is_silent:
            return False
        return lately.rate(lambda reading: reading.runner_cpu) + lately.queued >= NEARLY_ALWAYS


class Finding(NamedTuple):
    kind: LimitKind
    task: str
    """If the limit is a link, this is the consumer."""
    producer: str = ""
    broken: bool = False


def find_limits(tasks: Mapping[str, Activity]) -> list[Finding]:
    """Lists the limits, the most pressing first. There may be none while instances are new."""
    streams = [(p, name) for name, task in tasks.items() for p in task.inputs if p in tasks]
    found = [Finding("link", c, p, broken=True) for p, c in streams if _is_broken(tasks, p, c)]
    found += (Finding("link", c, p) for p, c in streams if _is_paused(tasks, p, c))
    found += _ends_of_back_pressure(tasks)
    found += (_link_or_cpu(tasks, p, c) for p, c in streams if _is_dead(tasks, p, c))
    found += (Finding("link", c, p) for p, c in streams if c in tasks[p].throttled)
    found = [each for each in found if each.kind != "source" or _has_a_way_out(tasks, each.task)]
    found = [each for each in found if each.kind == "link" or not tasks[each.task].is_paused]
    return sorted(dict.fromkeys(found), key=lambda each: _URGENCY.index(each.kind))


def _ends_of_back_pressure(tasks: Mapping[str, Activity]) -> Iterator[Finding]:
    """Where data is being dropped comes first. A buffer that only bides its time is no limit."""
    for name, task in sorted(tasks.items(), key=lambda each: not each[1].is_dropping):
        is_head = task.is_buffer or not any(producer in tasks for producer in task.inputs)
        found = _follow(tasks, name) if is_head else None
        if found and not (task.is_buffer and found == Finding("task", name)):
            yield found


def _follow(tasks: Mapping[str, Activity], name: str) -> Finding | None:
    while not (task := tasks[name]).is_silent:
        if (lately := task.lately) is None:
            return None
        consumer = max(task.outputs, key=lately.backed_up, default=None)
        if consumer is None or not _is_held_up(tasks, name, consumer):
            return _own_limit(name, task) if lately.waiting < NEARLY_ALWAYS else None
        if consumer not in tasks or _is_broken(tasks, name, consumer):
            return None
        if _is_connecting(tasks, name, consumer):
            return None
        if _goes_hungry(tasks, name, consumer):
            return _link_or_cpu(tasks, name, consumer)
        name = consumer
    return Finding("cpu" if task.load >= NEARLY_ALWAYS else _role(task), name)


def _has_a_way_out(tasks: Mapping[str, Activity], source: str) -> bool:
    """Windows take a trickle for a long time, even if a task downstream is gone."""
    reached = [source]
    for name in reached:
        if name not in tasks:
            return False
        reached += set(tasks[name].outputs).difference(reached)
    return True


def _is_held_up(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    sending = tasks[producer].lately
    assert sending
    is_short_of_room = sending.blocked >= AT_TIMES or tasks[producer].is_dropping
    return is_short_of_room or _is_stuck(tasks, producer, consumer)


def _is_stuck(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    """A trickle never blocks its producer, even on a dead link."""
    sending, receiving = tasks[producer].lately, consumer in tasks and tasks[consumer].lately
    if sending is None or (receiving and receiving.flow_from(producer)):
        return False
    return sending.backed_up(consumer) >= NEARLY_ALWAYS


def _is_dead(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    """Whether a connected stream carries nothing. No back-pressure need lead to that stream."""
    stream = tasks, producer, consumer
    if tasks[producer].is_silent or _is_broken(*stream) or _is_connecting(*stream):
        return False
    return _is_stuck(*stream) and _goes_hungry(*stream)


def _goes_hungry(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    task = tasks[consumer]
    if task.worker == tasks[producer].worker or task.is_silent or task.lately is None:
        return False
    return task.lately.input_ready(producer) < _MOSTLY and task.lately.waiting >= AT_TIMES


def _is_broken(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    sender, receiver = tasks[producer], tasks[consumer]
    if sender.is_silent or receiver.is_silent:
        return False
    never = receiver.lately and not any(each.inputs[producer].connected for each in receiver.lately)
    never = never and not _is_connecting(tasks, producer, consumer)
    return (
        bool(never and sender.lately)
        or consumer in sender.disconnected
        or producer in receiver.disconnected
    )


def _is_paused(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    """No gauge tells: a paused task looks idle or busy, depending on where it stopped."""
    sender, receiver = tasks[producer], tasks[consumer]
    if sender.worker == receiver.worker or _is_broken(tasks, producer, consumer):
        return False
    return sender.is_paused or receiver.is_paused


def _is_connecting(tasks: Mapping[str, Activity], producer: str, consumer: str) -> bool:
    """Each step of a handshake waits its turn behind a task's blocking calls."""
    sending, receiving = tasks[producer].lately, tasks[consumer].lately
    if not (sending and receiving) or receiving.start.inputs[producer].connected:
        return False
    return (sending.lagged or receiving.lagged) and receiving.end.seconds < _SLOW_HANDSHAKE


def _link_or_cpu(tasks: Mapping[str, Activity], producer: str, consumer: str) -> Finding:
    """A runner with no time for its sockets looks like a slow link."""

    def cpu_of(name: str) -> float:
        return lately.cpu if (lately := tasks[name].lately) else 0.0

    for end in (tasks[consumer], tasks[producer]):
        if end.is_flat_out:
            there = (name for name, task in tasks.items() if task.worker == end.worker)
            return Finding("cpu", max(there, key=cpu_of))
    return Finding("link", consumer, producer)


def _own_limit(name: str, task: Activity) -> Finding:
    assert task.lately
    cpu, is_crowded = task.lately.cpu, task.load > task.cores - 1 + NEARLY_ALWAYS
    computes = cpu + task.lately.queued >= COMPUTING or (is_crowded and cpu >= FAIR_SHARE)
    return Finding("cpu" if computes or task.is_flat_out else _role(task), name)


def _role(task: Activity) -> LimitKind:
    return "source" if not task.inputs else "task" if task.outputs else "sink"

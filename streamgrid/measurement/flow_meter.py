"""Turns one job's reports into each task's usage and each channel's flow. No I/O.

A link is what limits a channel when the producer is backed up although the consumer is waiting
with nothing to take. Those facts come from two workers, at different moments. So each interval
between two of the consumer's reports is judged once the producer's reports span all of it.

What arrives is divided among the stream's paths as the producer divided it. The direct link is
credited with its own part alone, and each relay's part is a lower bound on both of its hops.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.measurement.displayed_rate import Throughput
from streamgrid.measurement.scheduler_views import Flow, Link, Usage, hops
from streamgrid.protocol.assignments import InstanceReport, InstanceStats, RunnerReport
from streamgrid.protocol.status import ChannelStatus, Counters, PathState, PathStatus

COMPUTING = 0.6
"""A busy task that uses less than this share of a core is waiting for something else."""
FAIR_SHARE = 0.25
"""The share of a core that a task is taken to get on a worker that has none to spare."""
NEARLY_ALWAYS, AT_TIMES = 0.85, 0.2
"""These thresholds are shares of the time."""
STALE_AFTER = 2.0
"""For how many seconds a reading speaks for the present."""
_SHORTEST = 0.1
"""An interval that is any shorter is joined to the next."""
_JUST_NOW = 3
"""How many of the latest readings make up a task's present usage."""
_MEMORY = 10.0
_PRODUCER_PATIENCE = 1.0
_CONNECTING = 1.5
_TELLING = 1.0
"""The shortest interval that people are shown."""
_SLOW_START_ROUND_TRIPS = 10
_LOSSY_RAMP = 2.0
"""The further seconds that a bond takes to fill a path that loses packets."""
_ALL_DIRECT: Mapping[str | None, float] = {None: 1.0}


class Reading(NamedTuple):
    """An instance's running totals. `heard_at` is by our clock, and the rest are by its own."""

    heard_at: float
    seconds: float
    lag: float
    cpu: float
    """The instance's share of `runner_cpu`."""
    runner_cpu: float
    queued: float
    counters: Counters
    stats: InstanceStats
    inputs: Mapping[str, ChannelStatus]
    paths: Mapping[str, Sequence[PathStatus]] = MappingProxyType({})

    @property
    def busy(self) -> float:
        return self.seconds - self.stats.waiting - self.stats.blocked

    @property
    def handled(self) -> int:
        return self.counters.bytes_in if self.inputs else self.counters.bytes_out

    @property
    def arrived(self) -> int:
        """Like `handled`, but it does not wait for whole batches."""
        return sum(end.bytes_received for end in self.inputs.values()) or self.handled


class Interval(NamedTuple):
    start: Reading
    end: Reading

    @property
    def seconds(self) -> float:
        return self.end.seconds - self.start.seconds

    def rate(self, total: Callable[[Reading], float]) -> float:
        """How fast a total grew. If the total is in seconds, that is a share of the time."""
        return max(0.0, total(self.end) - total(self.start)) / self.seconds

    @property
    def flow(self) -> float:
        return self.rate(lambda reading: reading.arrived)

    @property
    def busy(self) -> float:
        return self.rate(lambda reading: reading.busy)

    @property
    def waiting(self) -> float:
        return self.rate(lambda reading: reading.stats.waiting)

    @property
    def blocked(self) -> float:
        return self.rate(lambda reading: reading.stats.blocked)

    @property
    def cpu(self) -> float:
        return self.rate(lambda reading: reading.cpu)

    @property
    def queued(self) -> float:
        return self.rate(lambda reading: reading.queued)

    @property
    def dropped(self) -> float:
        return self.rate(lambda reading: reading.counters.dropped)

    @property
    def lagged(self) -> bool:
        return self.rate(lambda reading: reading.lag) > AT_TIMES

    def flow_from(self, producer: str) -> float:
        return self.rate(lambda reading: reading.inputs[producer].bytes_received)

    def input_ready(self, producer: str) -> float:
        return self.rate(lambda reading: reading.stats.input_ready[producer])

    def backed_up(self, consumer: str) -> float:
        return self.rate(lambda reading: reading.stats.backed_up[consumer])

    def is_throttled(self, consumer: str) -> bool:
        return any(path.throttled for each in self for path in each.paths.get(consumer, ()))

    def shares(self, consumer: str) -> dict[str | None, float]:
        """How what was sent to a consumer was divided among relays. None is the direct link."""
        before, after = (_sent(reading.paths.get(consumer, ())) for reading in self)
        sent = after - before
        return {relay: size / sent.total() for relay, size in sent.items()}


class Observation(NamedTuple):
    link: Link
    flow: Flow
    round_trip: float | None
    fills_path: bool = False
    """The link is a hop of a relay that could carry no more."""


@dataclass
class _MeteredInstance:
    worker: str
    epoch: int
    cpu: float = 0.0
    readings: deque[Reading] = field(default_factory=lambda: deque(maxlen=12))
    handled: Throughput = field(default_factory=Throughput)
    inputs: dict[str, Throughput] = field(default_factory=lambda: defaultdict(Throughput))

    def count(self, interval: Interval) -> None:
        start, end = interval
        self.handled.add(interval.seconds, max(0, end.handled - start.handled))
        for producer in end.inputs:
            self.inputs[producer].add(
                interval.seconds, interval.flow_from(producer) * interval.seconds
            )


@dataclass
class _MeteredChannel:
    connection: object = None
    judged_until: float = -math.inf
    warm_at: float = math.inf
    shares: Mapping[str | None, float] = field(default_factory=lambda: _ALL_DIRECT)


class _TaskCosts:
    """A task's recent totals, which outlive its instances. They stand still while it is idle."""

    def __init__(self) -> None:
        self.handled = self.emitted = self.busy = self.cpu = 0.0
        self._age = 0.0

    def add(self, interval: Interval) -> None:
        """What a task does before its first byte is not counted as a cost of each byte."""
        start, end = interval
        self._age += interval.seconds
        working = end.handled and interval.busy > 0.5
        if working or end.handled > start.handled:
            kept, self._age = math.exp(-min(self._age, _MEMORY / 3) / _MEMORY), 0.0
            self.handled = kept * self.handled + end.handled - start.handled
            self.emitted *= kept
            self.busy = kept * self.busy + max(0.0, end.busy - start.busy)
            self.cpu = kept * self.cpu + end.cpu - start.cpu
        self.emitted += end.counters.bytes_out - start.counters.bytes_out


class Meter:
    def __init__(
        self, job: str, consumers: Mapping[str, Sequence[str]], buffers: Collection[str] = ()
    ) -> None:
        """`buffers` would send all that they take, however little of it there is room for now."""
        self.usage: dict[str, Usage] = {}
        """The usage of each task whose present instance has run for long enough to tell."""
        self._job = job
        self._consumers = consumers
        self._buffers = buffers
        self._instances: dict[str, _MeteredInstance] = {}
        self._costs = {name: _TaskCosts() for name in consumers}
        self._channels = {(p, c): _MeteredChannel() for p in consumers for c in consumers[p]}
        self._runner_cpu: dict[tuple[str, int, int], float] = {}

    def hear(
        self, worker: str, report: RunnerReport, now: float, *, is_copying: bool = False
    ) -> list[Observation]:
        """`report` must hold only instances that are their task's present one.

        `is_copying` says that the runner also spends time on a copy of keyed state.
        """
        fresh = [each for each in report.instances if self._is_due(worker, each)]
        if not fresh:
            return []
        self._share_out_cpu((worker, report.attempt, report.lane), report.cpu, fresh)
        for each in fresh:
            self._read(each, report, now, is_copying)
        edges = {(p.producer, each.task): None for each in fresh for p in each.inputs}
        edges |= {(each.task, c): None for each in fresh for c in self._consumers[each.task]}
        return [observation for edge in edges for observation in self._judge(*edge, now)]

    def lately(self, task: str, epoch: int) -> Interval | None:
        """The instance's last second or two, once it has run for that long."""
        instance = self._instances.get(task)
        if instance is None or instance.epoch != epoch:
            return None
        interval = Interval(instance.readings[0], instance.readings[-1])
        return interval if interval.seconds >= _TELLING else None

    def flow(self, task: str, now: float, producer: str | None = None) -> float:
        """The rate of a task's input, or a source's output, or of all that `producer` sends it."""
        if (instance := self._reporting(task, now)) is None:
            return 0.0
        return (instance.inputs[producer] if producer else instance.handled).rate

    def knows_flow(self, task: str, now: float) -> bool:
        """A task that we have not heard from may be flowing all the same."""
        instance = self._reporting(task, now)
        return instance is not None and instance.handled.seconds >= _TELLING

    def _reporting(self, task: str, now: float) -> _MeteredInstance | None:
        instance = self._instances.get(task)
        return (
            instance if instance and now <= instance.readings[-1].heard_at + STALE_AFTER else None
        )

    def _is_due(self, worker: str, report: InstanceReport) -> bool:
        if report.stats is None:
            return False
        instance = self._instances.get(report.task)
        if instance is None or instance.epoch != report.epoch:
            self._instances[report.task] = _MeteredInstance(worker, report.epoch)
            self.usage.pop(report.task, None)
            return True
        return report.seconds_here >= instance.readings[-1].seconds + _SHORTEST

    def _share_out_cpu(
        self, runner: tuple[str, int, int], total: float, reports: list[InstanceReport]
    ) -> None:
        """A runner's CPU time goes to its tasks by how busy each has been."""
        used = max(0.0, total - self._runner_cpu.get(runner, total))
        self._runner_cpu[runner] = total
        weights = {}
        for report in reports:
            if report.stats and (readings := self._instances[report.task].readings):
                busy = report.seconds_here - report.stats.waiting - report.stats.blocked
                weights[report.task] = max(busy - readings[-1].busy, 1e-3)
        whole = sum(weights.values())
        for task, weight in weights.items():
            self._instances[task].cpu += used * weight / whole

    def _read(
        self, report: InstanceReport, runner: RunnerReport, now: float, is_copying: bool
    ) -> None:
        assert report.stats
        instance, costs = self._instances[report.task], self._costs[report.task]
        inputs = {end.producer: end for end in report.inputs}
        counters = report.counters or Counters()
        clocks = report.seconds_here, runner.lag, instance.cpu, runner.cpu, runner.queued
        latest = Reading(now, *clocks, counters, report.stats, inputs, report.paths)
        readings = instance.readings
        if readings:
            instance.count(Interval(readings[-1], latest))
            if not (report.handover or is_copying):  # a move is no cost of the task's own
                costs.add(Interval(readings[-1], latest))
            lately = Interval(readings[-min(_JUST_NOW, len(readings))], latest)
            handled = max(costs.handled, 1.0)
            has_ratio = costs.handled and counters.bytes_out and report.task not in self._buffers
            self.usage[report.task] = Usage(
                flow=lately.flow,
                busy=lately.busy,
                cpu=lately.cpu,
                ratio=costs.emitted / handled if has_ratio else 1.0,
                busy_per_byte=costs.busy / handled,
                cpu_per_byte=costs.cpu / handled,
                luggage=report.stats.transfer_size,
                keyed_size=report.stats.keyed_size,
            )
        readings.append(latest)

    def _judge(self, producer: str, consumer: str, now: float) -> Iterator[Observation]:
        sender, receiver = self._instances.get(producer), self._instances.get(consumer)
        if not (sender and receiver) or sender.worker == receiver.worker:
            return
        channel = self._channels[producer, consumer]
        round_trip = sender.readings[-1].stats.round_trips.get(consumer)
        paths = sender.readings[-1].paths.get(consumer, ())
        lossy_ramp = _LOSSY_RAMP if any(path.lossy for path in paths) else 0.0
        unjudged = [each for each in receiver.readings if each.heard_at >= channel.judged_until]
        for interval in map(Interval._make, pairwise(unjudged)):
            start, end = interval
            if end.heard_at > max(sender.readings[-1].heard_at, now - _PRODUCER_PATIENCE):
                return
            channel.judged_until = end.heard_at
            status = end.inputs[producer]
            connection = sender.epoch, receiver.epoch, status.connections, status.connected
            if connection != channel.connection:
                ramp = _SLOW_START_ROUND_TRIPS * (round_trip or 0)
                channel.connection, channel.shares = connection, _ALL_DIRECT
                channel.warm_at = start.heard_at + max(_SHORTEST / 2, ramp)
                channel.warm_at += 0 if status.connected else _CONNECTING
            rate, cover = interval.flow_from(producer), _cover(sender.readings, interval)
            limited = (
                start.heard_at >= channel.warm_at + lossy_ramp
                and cover is not None
                and _is_starved(interval, producer, silent=not rate)
                and _is_backed_up(cover, consumer, silent=not rate)
                and not cover.is_throttled(consumer)
            )
            flow = Flow(
                self._job, producer, consumer, end.heard_at, interval.seconds, rate, limited
            )
            channel.shares = (cover and cover.shares(consumer)) or channel.shares
            direct = rate * channel.shares.get(None, 0.0)
            link = sender.worker, receiver.worker
            yield _on_direct_link(link, replace(flow, rate=direct), paths, round_trip)
            yield from _on_hops(link, flow, channel.shares)


def _on_direct_link(
    link: Link, flow: Flow, paths: Sequence[PathStatus], round_trip: float | None
) -> Observation:
    """A link that is left on standby has not shown what it can carry."""
    direct = [path for path in paths if not path.relay]
    if direct and all(path.state is PathState.STANDBY for path in direct):
        flow = replace(flow, limited=False)
    if len(direct) < len(paths):
        round_trip = min((path.round_trip for path in direct if path.round_trip), default=None)
    return Observation(link, flow, round_trip)


def _on_hops(link: Link, whole: Flow, shares: Mapping[str | None, float]) -> Iterator[Observation]:
    for relay, share in shares.items():
        if relay:
            flow = replace(whole, rate=whole.rate * share, limited=False)
            for hop in hops(link, relay):
                yield Observation(hop, flow, None, fills_path=whole.limited)


def _sent(paths: Sequence[PathStatus]) -> Counter[str | None]:
    sent = Counter[str | None]()
    for path in paths:
        sent[path.relay] += path.bytes_sent
    return sent


def _cover(readings: Sequence[Reading], interval: Interval) -> Interval | None:
    """The shortest interval of `readings` that spans another instance's `interval`."""
    before = [each for each in readings if each.heard_at <= interval.start.heard_at]
    after = [each for each in readings if each.heard_at >= interval.end.heard_at]
    return (
        Interval(before[-1], after[0]) if before and after and before[-1] is not after[0] else None
    )


def _is_starved(interval: Interval, producer: str, *, silent: bool) -> bool:
    """Other inputs may keep the consumer busy while one is dead."""
    input_ready, waiting = interval.input_ready(producer), interval.waiting
    return (
        input_ready <= 1 - NEARLY_ALWAYS and (silent or waiting >= AT_TIMES) and not interval.lagged
    )


def _is_backed_up(interval: Interval, consumer: str, *, silent: bool) -> bool:
    """A trickle never blocks its producer, even on a dead link."""
    backed_up, blocked = interval.backed_up(consumer), interval.blocked
    return backed_up >= NEARLY_ALWAYS and (silent or blocked >= AT_TIMES) and not interval.lagged

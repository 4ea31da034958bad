"""Simulated workers. They follow real assignments and give real reports, about a fluid.

There are no buffers: a stream flows at the rate of its bottleneck, or stands still while one of
its tasks is starting, parked or reconnecting. The delays below are those of real daemons. Nothing
crashes, and checkpoints cost nothing.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from streamgrid.emulation.oracle import GroundTruth, Traffic, bottlenecks
from streamgrid.emulation.simulated_network import SimulatedBond, SimulatedNetwork
from streamgrid.measurement.scheduler_views import Link
from streamgrid.protocol import value_codec
from streamgrid.protocol.assignments import (
    Assignment,
    Handover,
    InstanceReport,
    InstanceStats,
    Order,
    Phase,
    RunnerReport,
)
from streamgrid.protocol.checkpoints import CheckpointAck, TaskSnapshot
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.messages import WorkerLoad
from streamgrid.protocol.status import ChannelStatus, CopyProgress, Counters, Progress
from streamgrid.scheduling.fluid_model import Flows, Resource, Stream, WorkerByTask
from streamgrid.transport.channel.flow_control import MIN_WINDOW
from streamgrid.transport.net.dial import REACH_TIMEOUT

_RUNNER_START = 0.25
_HALF_FRAME = 128 * 2**10
_COPY_RATE = 100e6
_NO_RESULT = value_codec.encode(None)


@dataclass
class _SimulatedInstance:
    order: Order
    worker: str
    ready_at: float
    phase: Phase = Phase.STARTING
    error: str | None = None
    copied: float = 0.0
    """The bytes of keyed state that have come ahead. Each counts as an entry."""
    state_received: float = 0.0
    parked_at: float | None = None
    resumes_at: float | None = None
    pause: float | None = None
    seconds: float = 0.0
    waiting: float = 0.0
    blocked: float = 0.0
    backlog: float = 0.0
    received: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    input_ready: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    backed_up: dict[str, float] = field(default_factory=lambda: defaultdict(float))


class SimulatedWorkers:
    def __init__(
        self, job: str, spec: JobSpec, truth: GroundTruth, sizes: Mapping[str, float]
    ) -> None:
        """`sizes` has each source's size, which may be infinite."""
        self.handled = dict.fromkeys(spec.tasks, 0.0)
        self.changed = False
        """Whether an instance has entered a phase since the last reports."""
        self.network = SimulatedNetwork(truth)
        self._job = job
        self._truth = truth
        self._tasks = truth.fluid.tasks
        self._consumers = spec.consumers()
        self._sizes = sizes
        self._instances: dict[int, _SimulatedInstance] = {}
        self._present: dict[str, _SimulatedInstance] = {}
        self._bonds: dict[Stream, SimulatedBond] = {}
        self._ended: set[str] = set()
        self._resent = dict.fromkeys(sizes, 0.0)
        self._cpu_seconds: dict[str, float] = defaultdict(float)
        self._cpu_in_use: dict[str, float] = {}
        self._copy_rates: dict[Link, float] = {}

    def assign(self, worker: str, assignment: Assignment, time: float) -> None:
        held = {epoch for epoch, each in self._instances.items() if each.worker == worker}
        for order in assignment.orders:
            if (instance := self._instances.get(order.epoch)) is None:
                instance = _SimulatedInstance(order, worker, time + (0 if held else _RUNNER_START))
                self._instances[order.epoch] = instance
                if order.predecessor:
                    instance.ready_at += self._preparation(instance, time)
            instance.order = order
            if not order.predecessor:
                self._present[order.task] = instance
        for epoch in held - {order.epoch for order in assignment.orders}:
            del self._instances[epoch]

    def advance(self, time: float, seconds: float) -> None:
        self._copy_rates = {}
        for instance in self._instances.values():
            self._live(instance, time, seconds)
        running = {
            name: each
            for name, each in self._present.items()
            if each.phase is Phase.RUNNING and not each.order.park_for
        }
        placement = {
            name: self._present[name].worker if name in self._present else ""
            for name in self._tasks
        }
        halted = self._tasks.keys() - running.keys() | self._ended
        taken = self.network.taken_by_probes(time)
        for link, rate in self._copy_rates.items():
            taken |= {each: taken.get(each, 0.0) + rate for each in bottlenecks(link)}

        def capacity(resource: Resource) -> float:
            return self._truth.capacity(resource, halted, time) - taken.get(resource, 0.0)

        self._bond(placement)
        joined = [stream for stream, bond in self._bonds.items() if bond.uses_relays(time)]
        relays = {(p, c): self._present[p].order.relays[c] for p, c in joined}
        traffic = self._truth.traffic(placement, relays, capacity)
        self.network.advance(traffic, time, seconds)
        for stream, bond in self._bonds.items():
            bond.carry(traffic.paths.get(stream, {}), stream in traffic.held_back, seconds)
        self._account(self._net_of_resending(traffic.flows, seconds), traffic, placement, seconds)

    def reports(self, time: float) -> Iterator[tuple[str, RunnerReport]]:
        self.changed = False
        by_worker = defaultdict(list)
        for instance in self._instances.values():
            by_worker[instance.worker].append(self._report(instance, time))
        for worker, instances in by_worker.items():
            yield worker, RunnerReport(self._job, tuple(instances), self._cpu_seconds[worker])

    def load(self, worker: str, time: float) -> WorkerLoad:
        """Each worker has one core."""
        return WorkerLoad(
            1, min(1, self._truth.scenario.rivals(worker, time) + self._cpu_in_use.get(worker, 0))
        )

    # Instances.

    def _live(self, instance: _SimulatedInstance, time: float, seconds: float) -> None:
        order, phase = instance.order, instance.phase
        if phase is Phase.STARTING and time >= instance.ready_at:
            if not order.predecessor:
                phase = Phase.RUNNING
            elif instance.copied or all(
                self._is_reachable(*way, time) for way in self._ways_of(instance)
            ):
                link = order.predecessor.worker, instance.worker
                phase = Phase.PREPARED if self._copy_ahead(instance, link, time, seconds) else phase
            elif time >= instance.ready_at + REACH_TIMEOUT:
                phase, instance.error = Phase.FAILED, "it cannot reach its neighbours"
        elif phase is Phase.PREPARED and order.predecessor:
            old = self._instances[order.predecessor.epoch]
            if old.order.park_for == order.epoch:
                instance.parked_at = instance.parked_at or time
                transfer_size = self._transfer_size(old)
                link = old.worker, instance.worker
                crossing = self.network.round_trip(link, time) / 2 + self.network.wait(link, time)
                if time + seconds < instance.parked_at + crossing:
                    return
                carried = self.network.rate(link, time) * seconds
                instance.state_received = min(instance.state_received + carried, transfer_size)
                phase = Phase.RESTORED if instance.state_received >= transfer_size else phase
        elif phase is Phase.RESTORED and not order.predecessor:
            instance.resumes_at = instance.resumes_at or time + self._resumption(instance, time)
            if time + seconds / 2 < instance.resumes_at:
                return
            phase, instance.pause = Phase.RUNNING, time - (instance.parked_at or time)
            for source in self._truth.fluid.sources_of(order.task):
                self._resent[source] += _HALF_FRAME
        elif phase is Phase.RUNNING and self._ended.issuperset(
            self._truth.fluid.sources_of(order.task)
        ):
            phase = Phase.FINISHED
        self.changed |= phase is not instance.phase
        instance.phase = phase

    def _copy_ahead(
        self, successor: _SimulatedInstance, link: Link, time: float, seconds: float
    ) -> bool:
        """Says whether all of the keyed state has come. None of it changes meanwhile."""
        if (size := self._keyed_size(successor)) > successor.copied:
            rate = self._copy_rates[link] = min(self.network.spare_rate(link, time), _COPY_RATE)
            successor.copied += rate * seconds
        return successor.copied >= size

    def _copy_progress(self, old: _SimulatedInstance) -> CopyProgress | None:
        for each in self._instances.values():
            if each.copied and (was := each.order.predecessor) and was.epoch == old.order.epoch:
                size = self._keyed_size(old)
                return CopyProgress(1, min(round(each.copied), size), size)
        return None

    def _keyed_size(self, instance: _SimulatedInstance) -> int:
        return self._truth.scenario.traits(instance.order.task).keyed_state

    def _report(self, instance: _SimulatedInstance, time: float) -> InstanceReport:
        order = instance.order
        name, handled = order.task, self.handled[order.task]
        size = self._sizes.get(name, math.inf)
        started = instance.phase in (Phase.RUNNING, Phase.FINISHED)
        counters = Counters(
            round(handled) if order.inputs else 0,
            round(handled * self._tasks[name].ratio) if order.outputs else 0,
            Progress(round(handled), round(size)) if size < math.inf else None,
        )
        stats = InstanceStats(
            instance.waiting,
            instance.blocked,
            {producer: instance.input_ready[producer] for producer in order.inputs},
            {consumer: instance.backed_up[consumer] for consumer in order.outputs},
            {
                c: self.network.round_trip((instance.worker, peer.worker), time)
                for c, peer in order.outputs.items()
            },
            round(self._transfer_size(instance)),
            keyed_size=self._keyed_size(instance),
        )
        return InstanceReport(
            name,
            order.epoch,
            instance.phase,
            counters if started else None,
            instance.seconds,
            tuple(
                ChannelStatus(p, name, True, 1, round(instance.received[p]), 0)
                for p in order.inputs
            ),
            paths={
                consumer: bond.paths(relays, time)
                for consumer, relays in order.relays.items()
                if started and (bond := self._bonds.get((name, consumer)))
            },
            stats=stats if started else None,
            barrier=order.round.number,
            ack=CheckpointAck(order.round.number, TaskSnapshot(counters)),
            handover=Handover(order.park_for) if order.park_for else None,
            state_received=round(instance.copied + instance.state_received),
            copy=self._copy_progress(instance),
            pause=instance.pause,
            result=_NO_RESULT if instance.phase is Phase.FINISHED else None,
            error=instance.error,
        )

    def _transfer_size(self, instance: _SimulatedInstance) -> float:
        return self._truth.scenario.traits(instance.order.task).state + instance.backlog

    def _ways_of(self, successor: _SimulatedInstance) -> list[tuple[Link, Sequence[str]]]:
        """Returns each link that a successor has to dial, with the relays that it has there."""
        order, here = successor.order, successor.worker
        links = {name: (peer.worker, here) for name, peer in order.inputs.items()}
        links |= {name: (here, peer.worker) for name, peer in order.outputs.items()}
        if order.predecessor:
            links[order.task] = order.predecessor.worker, here
        return [
            (link, order.relays.get(name, ()))
            for name, link in links.items()
            if all(link) and link[0] != link[1]
        ]

    def _is_reachable(self, link: Link, relays: Sequence[str], time: float) -> bool:
        return any(self.network.rate(link, time, relay) for relay in (None, *relays))

    def _preparation(self, successor: _SimulatedInstance, time: float) -> float:
        """A successor dials its neighbours, and then its predecessor."""
        dials = (self.network.dial_time(link, time) for link, _ in self._ways_of(successor))
        *neighbours, predecessor = (min(each, REACH_TIMEOUT) for each in dials)
        return max(neighbours, default=0.0) + predecessor

    def _resumption(self, successor: _SimulatedInstance, time: float) -> float:
        """Attaching takes a round trip, and about half of slow start is lost."""
        network = self.network
        delays = (
            network.round_trip(link, time)
            + network.wait(link, time)
            + network.slow_start(link, time) / 2
            for link, _ in self._ways_of(successor)
        )
        return min(max(delays, default=0.0), REACH_TIMEOUT)

    # Flows.

    def _bond(self, placement: WorkerByTask) -> None:
        """Gives each stream that has relays a bond, and a new one once either end has moved."""
        earlier, self._bonds = self._bonds, {}
        for producer, instance in self._present.items():
            for consumer in filter(instance.order.relays.get, instance.order.outputs):
                link, bond = (
                    (instance.worker, placement[consumer]),
                    earlier.get((producer, consumer)),
                )
                if bond is None or bond.link != link:
                    bond = SimulatedBond(link, self.network)
                self._bonds[producer, consumer] = bond

    def _net_of_resending(self, flows: Flows, seconds: float) -> Flows:
        rates = {}
        for source, rate in flows.rates.items():
            resent = min(self._resent[source], rate * seconds)
            self._resent[source] -= resent
            left = self._sizes[source] - self.handled[source]
            rates[source] = min(rate * seconds - resent, left) / seconds
            if rate * seconds - resent >= left and source in self._present:
                self._ended.add(source)
        return Flows(rates, flows.limits)

    def _account(
        self, net: Flows, traffic: Traffic, placement: WorkerByTask, seconds: float
    ) -> None:
        """All that is upstream of a limit is backed up, and all that is downstream waits."""
        fluid, gross = self._truth.fluid, traffic.flows
        limits = set(gross.limits.values())
        backed_up: dict[str, bool] = {}
        self._cpu_in_use = defaultdict(float)
        for name in reversed(list(self._tasks)):
            task, worker = self._tasks[name], placement[name]
            full = [
                consumer
                for consumer in self._consumers[name]
                if backed_up[consumer] or (name, consumer) in traffic.held_back
            ]
            limiting = ("task", name, "") in limits or (
                task.cpu > 0 and ("cpu", worker, "") in limits
            )
            backed_up[name] = limiting or bool(full)
            rate = fluid.intake(name, net)
            self.handled[name] += rate * seconds
            self._cpu_in_use[worker] += rate * task.cpu
            self._cpu_seconds[worker] += rate * task.cpu * seconds
            if (instance := self._present.get(name)) is None or instance.phase is not Phase.RUNNING:
                continue
            idle = 0.0 if limiting else seconds * (1 - rate * max(task.time, task.cpu))
            instance.seconds += seconds
            instance.blocked += idle if full else 0.0
            instance.waiting += 0.0 if full else idle
            if not instance.order.park_for:
                instance.backlog = 1.5 * MIN_WINDOW * len(full)
            for consumer in full:
                instance.backed_up[consumer] += seconds
            for producer in task.inputs:
                arriving = fluid.intake(producer, gross) * fluid.sent(producer, name)
                instance.received[producer] += arriving * seconds
                if backed_up[name] and (producer, name) not in traffic.held_back:
                    instance.input_ready[producer] += seconds

"""Runs a job in simulated time, under the coordinator's own job and scheduling code."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct, structs

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.config import CoordinatorConfig
from streamgrid.coordinator.job.job_record import JobRecord, TaskRecord, WorkerRecord
from streamgrid.coordinator.job.machine import Job, Send
from streamgrid.coordinator.scheduling.loop import SchedulingLoop
from streamgrid.emulation.oracle import GroundTruth, Oracle
from streamgrid.emulation.scenario import Scenario
from streamgrid.emulation.simulated_workers import SimulatedWorkers
from streamgrid.errors import StreamgridError
from streamgrid.forecasting import registry as forecasters
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.measurement.probe_budget import Prober
from streamgrid.measurement.scheduler_views import Link
from streamgrid.protocol.job_spec import JobSpec
from streamgrid.protocol.messages import Probed
from streamgrid.protocol.status import Decision, Migration
from streamgrid.scheduling import Scheduler
from streamgrid.scheduling.invocation import consult

STEP = 0.05
_REPORT_STEPS, _LOAD_STEPS = 4, 20
_EPOCH = 1e9
"""The Unix time at which every simulation begins."""


class SimulationOutcome(Struct, frozen=True):
    seed: int
    seconds: float
    bytes: int
    """The bytes that the sources sent."""
    finished: bool
    moves: int = 0
    probe_bytes: int = 0

    @property
    def rate(self) -> float:
        return self.bytes / self.seconds


@dataclass(frozen=True)
class SimulationSetup:
    spec: JobSpec
    workers: Mapping[str, dict[str, str]]
    scenario: Scenario
    sizes: Mapping[str, float]
    """The size of each source, which may be infinite."""
    duration: float
    """When to stop if the job has not ended."""
    config: CoordinatorConfig = field(default_factory=CoordinatorConfig)

    def __post_init__(self) -> None:
        """Simulated workers have every package."""
        tasks = {name: structs.replace(task, requires=()) for name, task in self.spec.tasks.items()}
        object.__setattr__(self, "spec", structs.replace(self.spec, tasks=tasks))

    def cluster(self) -> Cluster:
        cluster = Cluster(WorkerRecord(name, "", labels) for name, labels in self.workers.items())
        for name in self.workers:
            cluster.connect(name)
        return cluster


class Simulation:
    def __init__(self, setup: SimulationSetup, scheduler: Scheduler) -> None:
        spec, cluster = setup.spec, setup.cluster()
        self.time = 0.0
        self.decisions: dict[tuple[float, str], Decision] = {}
        self.measurements = MeasurementService(forecasters.find(setup.config.forecaster))
        self._setup = setup
        self._scheduler = scheduler
        record = JobRecord("simulated", spec, _EPOCH, {name: TaskRecord() for name in spec.tasks})
        self._job = Job(
            record, cluster, setup.config.safe_point_timeout, links=self.measurements.link_views
        )
        self._prober = Prober(self.measurements, cluster.connected)
        self._scheduling = SchedulingLoop(
            self._job, self.measurements, self._prober, setup.config.probes
        )
        self._workers = SimulatedWorkers(
            record.id, spec, GroundTruth(spec, setup.scenario), setup.sizes
        )
        self._probes: list[tuple[float, Link, Probed]] = []
        self._steps = 0
        self._consult_at = 0.0

    @property
    def now(self) -> float:
        """The time by the coordinator's clock."""
        return _EPOCH + self.time

    @property
    def migrations(self) -> Sequence[Migration]:
        return self._job.record.migrations

    def run(self) -> SimulationOutcome:
        record = self._job.record
        while not record.outcome and self.time < self._setup.duration:
            self._step()
        self._record(self._scheduling.decision_log.close())
        if record.error:
            raise StreamgridError(record.error)
        return SimulationOutcome(
            self._setup.scenario.seed,
            round(self.time, 2),
            round(sum(self._workers.handled[source] for source in self._setup.sizes)),
            finished=bool(record.outcome),
            moves=len(self.migrations),
            probe_bytes=sum(link.probe_bytes for link in self.measurements.links.values()),
        )

    def consult(self) -> None:
        """One decision, from building the scheduler's view to acting on its advice."""
        now = self.now
        load = Counter(placement.worker for placement in self._job.record.live_tasks().values())
        question = self._scheduling.question(load, now)
        step = self._scheduling.follow(consult(self._scheduler, question), question, now)
        self._consult_at = self.time + step.ask_again_in - STEP / 2
        self._record(step.decisions)
        for link in step.probes:
            end, result = self._workers.network.probe(link, self.time)
            heapq.heappush(self._probes, (end, link, result))

    def _record(self, decisions: list[Decision]) -> None:
        self.decisions |= {(each.at, each.task): each for each in decisions}

    def _step(self) -> None:
        workers, now = self._workers, self.now
        while self._probes and self._probes[0][0] <= self.time:
            _, link, result = heapq.heappop(self._probes)
            self._prober.finish(link, result, now)
        if self._steps % _LOAD_STEPS == 0:
            for worker in self._setup.workers:
                self.measurements.on_load(worker, workers.load(worker, self.time), now)
        if workers.changed or self._steps % _REPORT_STEPS == 0:
            for worker, report in workers.reports(self.time):
                self._scheduling.hear(worker, report, now)
            self._step_job()
        if self.time >= self._consult_at:
            self.consult()
            self._step_job()
        workers.advance(self.time, STEP)
        self._steps += 1
        self.time = round(self._steps * STEP, 6)

    def _step_job(self) -> None:
        for instruction in self._job.step(self.now):
            if isinstance(instruction, Send):
                self._workers.assign(instruction.worker, instruction.assignment, self.time)


def run_oracle(setup: SimulationSetup) -> SimulationOutcome | None:
    """Runs the job at its best placement. Returns None if there are too many to try them all."""
    spec, cluster = setup.spec, setup.cluster()
    truth = GroundTruth(spec, setup.scenario)
    candidates = {name: cluster.candidates(task) for name, task in spec.tasks.items()}
    relays = {
        (producer, name): cluster.relays(labels)
        for name, task in spec.tasks.items()
        for producer, labels in task.via.items()
    }
    oracle = Oracle(truth, candidates, relays)
    if not oracle.is_feasible:
        return None
    sent, ended, steps = dict.fromkeys(setup.sizes, 0.0), set[str](), 0
    while len(ended) < len(sent) and steps * STEP < setup.duration:
        unready = {
            name
            for name, task in spec.tasks.items()
            if any(
                not ended.issuperset(truth.fluid.sources_of(each)) for each in task.needs.values()
            )
        }
        for source, rate in oracle.flows(ended | unready, round(steps * STEP, 6)).rates.items():
            sent[source] = min(sent[source] + rate * STEP, setup.sizes[source])
        ended = {source for source in sent if sent[source] == setup.sizes[source]}
        steps += 1
    return SimulationOutcome(
        setup.scenario.seed,
        round(steps * STEP, 2),
        round(math.fsum(sent.values())),
        len(ended) == len(sent),
    )

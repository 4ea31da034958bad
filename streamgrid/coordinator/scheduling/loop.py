"""What lies between a job, the measurement service and the job's scheduler. No I/O.

Reports go in and become measurements; a question comes out; its advice goes in and becomes moves,
probes and recorded decisions. The coordinator and the simulator both drive a job through this.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.job.machine import Job
from streamgrid.coordinator.job.migration import MigrationPhase
from streamgrid.coordinator.job.relays import MAX_RELAYS
from streamgrid.coordinator.scheduling.decision_log import DecisionLog
from streamgrid.measurement.bottleneck import Activity
from streamgrid.measurement.flow_meter import Meter, Observation
from streamgrid.measurement.links_and_loads import MeasurementService
from streamgrid.measurement.probe_budget import ProbeBudget, ProbePolicy, Prober
from streamgrid.measurement.scheduler_views import UNMEASURED, Link
from streamgrid.pipeline.task_types import BUFFERS
from streamgrid.protocol.assignments import Phase, RunnerReport
from streamgrid.protocol.status import Decision, Standby, TaskState
from streamgrid.scheduling import Relaying, TaskView, View, WorkerView
from streamgrid.scheduling.invocation import Advice, Question

TICK = 0.2
_HURRIED_TICK = 0.05
_FRESH_ENOUGH = 60.0
_PLACED_AT_ONCE = 8
"""Tasks are placed a few at a time, so that a large job does not hold up the coordinator."""
_SHARING = (Standby.SHARED, Standby.CONTENDED)


class SchedulingStep(NamedTuple):
    probes: list[Link]
    decisions: list[Decision]
    ask_again_in: float


class SchedulingLoop:
    def __init__(
        self, job: Job, measurements: MeasurementService, prober: Prober, policy: ProbePolicy
    ) -> None:
        record = job.record
        self._job = job
        self._measurements = measurements
        self._prober = prober
        self._consumers = record.spec.consumers()
        self._buffers = {name for name, task in record.spec.tasks.items() if task.uses in BUFFERS}
        self.meter = Meter(record.id, self._consumers, self._buffers)
        self.decision_log = DecisionLog(record.submitted_at)
        self._budget = ProbeBudget(policy)
        self._reserve = policy.reserve
        self._earned_at: tuple[float, int] | None = None
        self._waiting_since: float | None = None

    def hear(self, worker: str, report: RunnerReport, now: float) -> None:
        job = self._job
        job.on_report(worker, report, now)
        present = (each for each in report.instances if each.task in job.record.tasks)
        own = replace(
            report, instances=tuple(each for each in present if job.report_of(each.task) is each)
        )
        copy_link = self._copy_link()
        for observation in self.meter.hear(worker, own, now, is_copying=worker in copy_link):
            if observation.link == copy_link:  # the stream has only a part of that link
                observation = observation._replace(flow=replace(observation.flow, limited=False))
            self._observe(observation)
        move, active = job.record.migration, job.migrator.current
        if move and active and active.copy_seconds:  # the task arrives long after it was sent
            self._measurements.on_arrival(move.target.worker, job.record.id, now)

    def question(self, load: Mapping[str, int], now: float) -> Question:
        job = self._job
        self._earn(now)
        view = View(
            job=job.record.id,
            now=now,
            tasks={name: self._task_view(name, now) for name in job.record.tasks},
            workers=self._worker_views(load, now),
            links=self._measurements.link_views(now),
            probe_credit=self._budget.credit,
            probe_reserve=self._reserve,
        )
        to_place = tuple(name for name in job.to_place(now) if not job.placer.own_choice(name))
        # What was fresh when a wait began stays so, or a long round could never end.
        return Question(
            view, to_place[:_PLACED_AT_ONCE], _FRESH_ENOUGH + now - (self._waiting_since or now)
        )

    def follow(self, advice: Advice, question: Question, now: float) -> SchedulingStep:
        self._job.on_advice(advice)
        self._waiting_since = (self._waiting_since or now) if advice.awaited_links else None
        if advice.move:
            self._measurements.on_arrival(advice.move.worker, self._job.record.id, now)
        probes = self._prober.start(sorted(advice.awaited_links), now)
        probes += self._prober.start(advice.urgent_links, now, self._budget)
        hurried = advice.awaited_links or (advice.urgent_links and self._budget.credit > 0)
        hurried = hurried or len(advice.placements) == _PLACED_AT_ONCE
        if not hurried:
            probes += self._prober.start_routine(advice.watched_links, now, self._budget)
        decisions = self.decision_log.enter(advice, question.view, self._job.placer.eviction)
        return SchedulingStep(probes, decisions, _HURRIED_TICK if hurried else TICK)

    def activities(self, now: float) -> dict[str, Activity]:
        """What each running task is doing, if its worker is connected.

        A sink that has all of its input, and only waits for other tasks, is doing nothing.
        """
        job, measurements = self._job, self._measurements
        return {
            name: Activity(
                at.worker,
                job.record.spec.tasks[name].inputs,
                self._consumers[name],
                self.meter.lately(name, at.epoch),
                now - job.heard_at[at.epoch],
                report.disconnected,
                measurements.cores.get(at.worker, 1),
                measurements.load(at.worker, now) or 0.0,
                report.paused,
                tuple(job.throttled_outputs(name)),
                name in self._buffers,
            )
            for name, at in job.record.live_tasks().items()
            if at.worker in job.cluster.connected
            if (report := job.report_of(name)) and report.stats
            if report.phase is not Phase.COMMITTING or job.record.tasks[name].may_commit
        }

    def _task_view(self, name: str, now: float) -> TaskView:
        job, report = self._job, self._job.report_of(name)
        spec, task = job.record.spec.tasks[name], job.record.tasks[name]
        progress = task.counters.progress
        return TaskView(
            name=name,
            uses=spec.uses,
            inputs=spec.inputs,
            outputs=self._consumers[name],
            shares=spec.wiring.shares,
            relaying=dict(self._relaying(name)),
            worker=task.placement.worker if task.placement else job.placer.own_choice(name),
            candidates=job.placer.candidates(name),
            fixed=not spec.movable or spec.worker is not None,
            running=task.state is TaskState.RUNNING,
            movable=job.placer.is_movable(name),
            can_move=job.migrator.can_move(name, now),
            epoch=task.placement.epoch if task.placement else 0,
            seconds_here=report.seconds_here if report else 0.0,
            bytes_received=sum(end.bytes_received for end in report.inputs) if report else 0,
            inputs_ended=report.inputs_ended if report else False,
            bytes_in=task.counters.bytes_in,
            bytes_out=task.counters.bytes_out,
            bytes_left=max(0, progress.total - progress.done) if progress else None,
            throttled=job.throttled_outputs(name),
            usage=self.meter.usage.get(name) if report and report.stats else None,
        )

    def _relaying(self, consumer: str) -> Iterator[tuple[str, Relaying]]:
        job = self._job
        spec = job.record.spec.tasks[consumer]
        for producer in spec.inputs:
            report, flows = job.report_of(producer), dict[str, float]()
            paths = report.paths.get(consumer, ()) if report else ()
            for path in paths:
                if path.relay:
                    flows[path.relay] = flows.get(path.relay, 0.0) + path.flow
            labels = spec.via.get(producer)
            if labels is not None or flows:
                allowed = () if labels is None else job.cluster.relays(labels)
                relays = sorted(allowed, key=lambda name: name not in flows)[:MAX_RELAYS]
                shared = any(path.standby in _SHARING for path in paths)
                yield producer, Relaying(relays=tuple(relays), flows=flows, shared=shared)

    def _worker_views(self, load: Mapping[str, int], now: float) -> dict[str, WorkerView]:
        job, measurements = self._job, self._measurements
        pinned = {task.worker for task in job.record.spec.tasks.values()}
        return {
            name: WorkerView(
                name=name,
                labels=job.cluster.workers[name].labels,
                tasks=load.get(name, 0),
                cores=measurements.cores.get(name, 1),
                load=measurements.load(name, now),
                settling=measurements.is_settling(name, job.record.id, now),
            )
            for name in sorted(job.cluster.connected)
            if name in job.cluster.shared or name in pinned
        }

    def _copy_link(self) -> tuple[str, ...]:
        """The link over which keyed state is being copied ahead. Empty if none is."""
        move, active = self._job.record.migration, self._job.migrator.current
        is_copying = active and active.phase is MigrationPhase.COPYING
        return (move.source.worker, move.target.worker) if move and is_copying else ()

    def _observe(self, observation: Observation) -> None:
        link, flow, round_trip, fills_path = observation
        known = self._measurements.links.get(link)
        latest = known.bandwidth.samples[-1] if known and known.bandwidth.samples else None
        if flow.limited and self._prober.disturbs(link, flow.time - flow.seconds):
            # A probe that shares the path takes a good part of it, but about half at most.
            view = known.view if known else UNMEASURED
            expected = view.forecast.next if view.forecast else view.peak
            flow = replace(flow, limited=not expected / 3 < flow.rate < 0.8 * expected)
        self._measurements.on_flow(link, flow, round_trip, fills_path)
        if known and latest and (newer := known.bandwidth.samples[-1]) is not latest:
            self._budget.note_swing(latest.value, newer.value)

    def _earn(self, now: float) -> None:
        record = self._job.record
        sources = (name for name, spec in record.spec.tasks.items() if not spec.inputs)
        payload = sum(record.tasks[name].counters.bytes_out for name in sources)
        since, before = self._earned_at or (now, payload)
        self._budget.earn(max(0, payload - before), now - since)
        self._earned_at = now, payload

"""Where each task may run, given where its neighbours are, and which need a worker. No I/O.

Two workers can talk only if one of them listens, or through a relay.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.failure_detector import FailureDetector
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.coordinator.job.relays import describe_no_path, how_to_get_a_relay
from streamgrid.pipeline import allowlist, task_types
from streamgrid.protocol.job_spec import JobSpec, TaskSpec
from streamgrid.protocol.status import TaskState, WorkerState
from streamgrid.scheduling.invocation import Advice
from streamgrid.tasks import BUILTINS

_AVOIDED_FOR = 120.0


def as_placed(spec: JobSpec) -> dict[str, TaskSpec]:
    """Each cut and join has the type of the task that it is beside, so it goes where that may."""
    tasks, consumers = dict(spec.tasks), spec.consumers()
    for name in spec.tasks:
        if tasks[name].uses == task_types.JOIN:
            beside = consumers[name][0]
            beside = consumers[beside][0] if tasks[beside].uses == task_types.CUT else beside
            tasks[name] = replace(tasks[name], uses=tasks[beside].uses)
    for name, task in spec.tasks.items():
        if task.uses == task_types.CUT:
            beside = task.inputs[0] if len(task.inputs) == 1 else consumers[name][0]
            tasks[name] = replace(tasks[name], uses=tasks[beside].uses)
    return tasks


def rejects_writers(spec: JobSpec) -> dict[str, str]:
    """For each task that writes rejects, one of the instances whose rejects they are."""
    return {task.wiring.rejects: name for name, task in spec.tasks.items() if task.wiring.rejects}


def misplaced_rejects(spec: JobSpec, writer: str, owner: str, cluster: Cluster) -> str | None:
    """What a rejects writer waits for, if its worker is a guest that may not be given `owner`.

    Rejects are a task's input as it came, and the pipeline chose that guest only for an output.
    """
    worker = spec.tasks[writer].worker
    if worker not in cluster.workers or not cluster.distrust(spec.tasks[owner], worker):
        return None
    return (
        f'a place for the bad or late records of task "{spec.group_of(owner)}", since worker '
        f'"{worker}", which has its output, is a guest; give that task rejects: /PATH and a '
        "worker, and submit the job again"
    )


def _but(workers: tuple[str, ...], unwanted: str | None) -> tuple[str, ...]:
    """Leaves out the unwanted worker, unless there is no other."""
    return tuple(each for each in workers if each != unwanted) or workers


class _Gap(NamedTuple):
    """A worker that another has to reach, although neither of them listens."""

    worker: str
    via: dict[str, str] | None
    """The labels of the relays that could join the two. None if no relay is to."""


class Placer:
    """Knows which of a job's tasks need a worker, and which workers will do."""

    def __init__(self, record: JobRecord, cluster: Cluster, detector: FailureDetector) -> None:
        self._record = record
        self._cluster = cluster
        self._detector = detector
        self._avoided: dict[str, float] = {}
        """Until when each of these workers is a last resort."""

    def candidates(self, name: str) -> tuple[str, ...]:
        fit, task = self._possible(name), self._record.tasks[name]
        if name in self._detector.cut_off and self.is_movable(name):
            fit = _but(fit, task.home)
        for worker in sorted(self._avoided, key=self._avoided.__getitem__, reverse=True):
            if not (task.placement and task.placement.worker == worker):
                fit = _but(fit, worker)
        return fit

    def avoid(self, worker: str, now: float) -> None:
        """For a while, no task starts on the worker or moves there, if another will do."""
        self._avoided[worker] = now + _AVOIDED_FOR

    def has_refuge(self, name: str) -> bool:
        """Whether the task could restart on another worker, and one that answers."""
        others = (each for each in self._possible(name) if each != self._worker_of(name))
        return not all(map(self._detector.is_quiet, others))

    # Starting tasks.

    def startable(self, now: float) -> list[str]:
        """At first, nothing starts until every task has somewhere to run."""
        record = self._record
        if record.last_epoch == 0 and self.shortage():
            return []
        ready = [name for name in self._unplaced() if record.is_released(name)]
        if culprits := [each.task for each in record.streaks if now < each.restart_at]:
            resting = record.spec.in_regions_of(culprits)
            ready = [name for name in ready if name not in resting]
        return [name for name in ready if self.candidates(name)]

    def own_choice(self, name: str) -> str | None:
        """The worker to which a task goes without asking the scheduler."""
        task = self._record.tasks[name]
        returning = task.placement is None and task.home in self.candidates(name)
        return task.home if returning else self._bound_to(name)

    def follow(self, advice: Advice, now: float) -> None:
        """Advice was given on an earlier view, so whatever no longer fits is passed over."""
        self._avoided = {worker: until for worker, until in self._avoided.items() if now < until}
        for name in self.startable(now):
            choice = advice.placements.get(name)
            worker = self.own_choice(name) or (choice and choice.worker)
            if worker and worker in self.candidates(name):
                self._record.place(name, self._cluster.workers[worker])

    def shortage(self, *, released_only: bool = False) -> str | None:
        """What the tasks that have no candidates are waiting for."""
        shortages = [
            self._shortage_of(name)
            for name in self._unplaced()
            if not self.candidates(name) and (self._record.is_released(name) or not released_only)
        ]
        if not shortages:
            return None
        others = "" if self._record.spec.owner else f" ({self._cluster.describe_workers_up()})"
        return "; and ".join(shortages[:3]) + others

    # Moving tasks.

    def immobility(self, name: str) -> str | None:
        """Why the task can never move."""
        spec = self._record.spec.tasks[name]
        if not spec.movable:
            return f"{spec.uses} stays on the worker where it starts"
        return f'it is pinned to worker "{spec.worker}"' if spec.worker else None

    def is_movable(self, name: str) -> bool:
        return self._record.tasks[name].state is TaskState.RUNNING and not self.immobility(name)

    def can_leave(self, name: str) -> bool:
        return self.is_movable(name) and bool(self.candidates(name))

    def destinations(self, name: str) -> tuple[str, ...]:
        """The other workers to which the task could move now."""
        candidates = self.candidates(name) if self.is_movable(name) else ()
        return tuple(worker for worker in candidates if worker != self._worker_of(name))

    def objection(self, name: str, worker: str) -> str | None:
        """Why the task may not move to `worker`."""
        if not (task := self._record.tasks[name]).live:
            return f"it has {'finished' if task.state is TaskState.FINISHED else 'been stopped'}"
        if immobility := self.immobility(name):
            return immobility
        if worker not in self._fit(name):
            return self._cluster.objection(self._tasks[name], worker)
        if not (gap := self._gap(name, worker)):
            return None
        way_out = "" if gap.via is None else f"; {how_to_get_a_relay(self._cluster, gap.via)}"
        return f'neither "{worker}" nor "{gap.worker}" listens{way_out}'

    def evictions(self) -> dict[str, str]:
        """Why each task that should leave its worker should do so, the worst cut off first."""
        names = sorted(self._record.live_tasks(), key=lambda name: -self._detector.cut_off[name])
        return {name: reason for name in names if (reason := self.eviction(name))}

    def eviction(self, name: str) -> str | None:
        """Why a running task should leave its worker."""
        if (placement := self._record.tasks[name].placement) is None:
            return None
        worker = placement.worker
        if self._cluster.state(worker) is WorkerState.DRAINING:
            return self._cluster.condition(worker)
        if name in self._detector.cut_off and worker not in self.candidates(name):
            return f'worker "{worker}" is cut off from its neighbours'
        return None

    def bundle_for(self, worker: str) -> str | None:
        """The job's files are kept from a guest that could run none of the tasks that use them."""
        spec = self._record.spec
        users = (name for name, task in spec.tasks.items() if allowlist.uses_files(task, BUILTINS))
        known = self._cluster.workers.get(worker)
        if spec.bundle and known and known.guest:
            return None if all(self._is_barred(name, worker) for name in users) else spec.bundle
        return spec.bundle

    @cached_property
    def _tasks(self) -> dict[str, TaskSpec]:
        return as_placed(self._record.spec)

    @cached_property
    def _consumers(self) -> dict[str, tuple[str, ...]]:
        return self._record.spec.consumers()

    @cached_property
    def _rejects_writers(self) -> dict[str, str]:
        return rejects_writers(self._record.spec)

    def _unplaced(self) -> list[str]:
        tasks = self._record.tasks
        return [name for name, task in tasks.items() if task.live and not task.placement]

    def _bound_to(self, name: str) -> str | None:
        """The only worker for a task: its pin, or where one that cannot move has its files."""
        spec = self._record.spec.tasks[name]
        rooted = spec.checkpoint and not spec.movable
        return spec.worker or (self._record.tasks[name].home if rooted else None)

    def _shortage_of(self, name: str) -> str:
        """What a task that has no candidates is waiting for."""
        spec, fit = self._record.spec.tasks[name], self._fit(name)
        if misplaced := self._misplaced(name):
            return misplaced
        bound = self._bound_to(name)
        if bound in self._cluster.connected and not spec.worker and self._is_barred(name, bound):
            barrier = self._cluster.distrust(self._tasks[name], bound)
            return f'worker "{bound}", which has the files of task "{name}", but {barrier}'
        if not fit:
            return self._cluster.shortage(name, self._demands(name))
        cluster, gap = self._cluster, self._gap(name, fit[0])
        assert gap
        if others := sorted(filter(cluster.listens, cluster.ever_fit(self._demands(name)))):
            return describe_no_path(fit[0], gap.worker, cluster.condition(others[0]))
        return describe_no_path(fit[0], gap.worker, how_to_get_a_relay(cluster, gap.via or {}))

    def _misplaced(self, name: str) -> str | None:
        owner = self._rejects_writers.get(name)
        return owner and misplaced_rejects(self._record.spec, name, owner, self._cluster)

    def _demands(self, name: str) -> TaskSpec:
        spec, bound = self._tasks[name], self._bound_to(name)
        return spec if bound == spec.worker else replace(spec, worker=bound)

    def _is_barred(self, name: str, worker: str) -> bool:
        cluster = self._cluster
        distrust = worker in cluster.workers and cluster.distrust(self._tasks[name], worker)
        return bool(distrust or self._misplaced(name))

    def _worker_of(self, name: str) -> str | None:
        task = self._record.tasks[name]
        if task.placement:
            return task.placement.worker
        return self._bound_to(name) if task.live else task.home

    def _fit(self, name: str) -> tuple[str, ...]:
        """The workers that suit the task, whether or not it could reach its neighbours there."""
        if self._misplaced(name):
            return ()
        bound, connected = self._bound_to(name), self._cluster.connected
        if bound and bound == self._record.tasks[name].home and bound in connected:
            is_able = not self._cluster.inability(self._tasks[name], bound)
            return (bound,) if is_able else ()  # draining or not, it has nowhere else to restart
        return self._cluster.candidates(self._demands(name))

    def _possible(self, name: str) -> tuple[str, ...]:
        fit = self._fit(name)
        return fit if self._cluster.all_listen else self._within_reach(name, fit)

    def _whereabouts(self, name: str) -> Iterable[str]:
        return (worker,) if (worker := self._worker_of(name)) else self._fit(name)

    def _within_reach(self, name: str, fit: tuple[str, ...]) -> tuple[str, ...]:
        """If a worker that listens will do, the task goes nowhere that would force it to relay."""
        may_relay, here = not any(map(self._cluster.listens, fit)), self._worker_of(name)
        return tuple(
            each for each in fit if not self._gap(name, each, may_relay=may_relay or each == here)
        )

    def _gap(self, name: str, worker: str, *, may_relay: bool = True) -> _Gap | None:
        """What keeps the task from working on `worker`. A hand-over may use any relay."""
        cluster, tasks, specs = self._cluster, self._record.tasks, self._record.spec.tasks
        if cluster.listens(worker):
            return None
        streams = {each: specs[name].via.get(each) for each in specs[name].inputs}
        streams |= {each: specs[each].via.get(name) for each in self._consumers[name]}
        own = {name: None} if tasks[name].placement else {}
        for other, via in (own | streams).items():
            places = list(self._whereabouts(other)) if tasks[other].live else []
            if places and worker not in places and not any(map(cluster.listens, places)):
                labels = {} if via is None and (may_relay or other == name) else via
                if labels is None or not cluster.relays(labels):
                    return _Gap(places[0], labels)
        return None

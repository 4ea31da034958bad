"""Which of a job's tasks need a worker, and which workers will do. No I/O."""

from msgspec.structs import replace

from streamgrid.coordinator.cluster import Cluster
from streamgrid.coordinator.liveness import Liveness
from streamgrid.coordinator.moves import Moves
from streamgrid.coordinator.records import JobRecord
from streamgrid.protocol.spec import TaskSpec
from streamgrid.protocol.status import TaskState, WorkerState
from streamgrid.scheduling.consultation import Advice


class Placing:
    def __init__(
        self, record: JobRecord, cluster: Cluster, moves: Moves, liveness: Liveness
    ) -> None:
        self._record = record
        self._cluster = cluster
        self._moves = moves
        self._liveness = liveness

    def is_movable(self, name: str) -> bool:
        running = self._record.tasks[name].state is TaskState.RUNNING
        return running and not self._moves.immobility(name)

    def can_move(self, name: str, now: float) -> bool:
        return self.is_movable(name) and self._moves.welcome(name, now)

    def bound_to(self, name: str) -> str | None:
        """The only worker for a task: its pin, or where one that cannot move has its files."""
        spec = self._record.spec.tasks[name]
        rooted = spec.checkpoint and not spec.movable
        return spec.worker or (self._record.tasks[name].home if rooted else None)

    def candidates(self, name: str) -> tuple[str, ...]:
        task, bound = self._record.tasks[name], self.bound_to(name)
        if bound and bound == task.home and bound in self._cluster.connected:
            return (bound,)  # draining or not, it has nowhere else to restart
        candidates = self._cluster.candidates(self._demands(name))
        if name in self._liveness.cut_off and self.is_movable(name):
            return tuple(each for each in candidates if each != task.home) or candidates
        return candidates

    def eviction(self, name: str) -> str | None:
        """Why a running task should leave its worker."""
        if (placement := self._record.tasks[name].placement) is None:
            return None
        if self._cluster.state(placement.worker) is WorkerState.DRAINING:
            return f'worker "{placement.worker}" is draining'
        if name in self._liveness.cut_off and placement.worker not in self.candidates(name):
            return f'worker "{placement.worker}" is cut off from its neighbours'
        return None

    def to_place(self, now: float) -> list[str]:
        evicted = [
            name for name in self._record.tasks if self.eviction(name) and self.can_move(name, now)
        ]
        evicted.sort(key=lambda name: -self._liveness.cut_off[name])
        return [name for name in (*self._startable(now), *evicted) if self.candidates(name)]

    def own_choice(self, name: str) -> str | None:
        """Where a task goes without asking the scheduler."""
        task = self._record.tasks[name]
        returning = task.placement is None and task.home in self.candidates(name)
        return task.home if returning else self.bound_to(name)

    def shortage(self, *, released_only: bool = False) -> str | None:
        shortages = [
            self._cluster.shortage(name, self._demands(name))
            for name in self._unplaced()
            if not self.candidates(name) and (self._record.is_released(name) or not released_only)
        ]
        return "; and ".join(shortages[:3]) or None

    def follow(self, advice: Advice, now: float) -> bool:
        """Says whether anything has changed.

        Advice was given on an earlier view, so whatever no longer fits is passed over.
        """
        changed = False
        for name in self.to_place(now):
            choice, task = advice.placements.get(name), self._record.tasks[name]
            worker = self.own_choice(name) or (choice and choice.worker)
            if not worker or worker not in self.candidates(name):
                continue
            if task.placement is None:
                task.placement = self._record.new_placement(self._cluster.workers[worker])
                task.home, changed = worker, True
            elif self._moves.welcome(name, now):
                self._moves.request(name, worker, self.eviction(name) or "")
        move = advice.move
        if move and self.can_move(move.task, now) and move.worker in self.candidates(move.task):
            self._moves.request(move.task, move.worker, move.reason)
        return self._moves.take_up_requests(now) or changed

    def _demands(self, name: str) -> TaskSpec:
        spec, bound = self._record.spec.tasks[name], self.bound_to(name)
        return spec if bound == spec.worker else replace(spec, worker=bound)

    def _unplaced(self) -> list[str]:
        return [
            name for name, task in self._record.tasks.items() if task.live and not task.placement
        ]

    def _startable(self, now: float) -> list[str]:
        """At first, nothing starts until every task has somewhere to run."""
        record = self._record
        if record.setback and now < record.setback.restart_at:
            return []
        if record.last_epoch == 0 and self.shortage():
            return []
        return [name for name in self._unplaced() if record.is_released(name)]

"""A job's checkpoints, as a state machine. No I/O.

Each region has its own rounds of barriers, so one that is slow or cannot be saved holds up no
other. A checkpoint is the latest complete round of every region.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from streamgrid.coordinator.cluster.eligibility import Cluster
from streamgrid.coordinator.job.job_record import Checkpoint, JobRecord, Placement
from streamgrid.coordinator.job.region import Region
from streamgrid.errors import listing
from streamgrid.protocol.assignments import InstanceReport
from streamgrid.protocol.checkpoints import TaskSnapshot
from streamgrid.units import format_duration

KEPT = 2
"""How many checkpoints are kept. The older one is for when the latest turns out to be damaged."""


class _Waiter(NamedTuple):
    """A result or a commit that waits for a task to be saved, in a round after `last_round`."""

    at: float
    last_round: int


class _Upload(NamedTuple):
    """A task's keyed state in a round, with all of the earlier files that it still needs."""

    round: int
    needs: Collection[str]


class Checkpoints:
    def __init__(
        self,
        record: JobRecord,
        cluster: Cluster,
        reports: Mapping[int, InstanceReport],
        kept: Iterable[Checkpoint],
        patience: float,
    ) -> None:
        self.kept = list(kept)
        self.regions = [Region(each, record, cluster, reports) for each in record.spec.regions()]
        self.region_of = {name: region for region in self.regions for name in region.tasks}
        self._record = record
        self._patience = patience
        self._interval = record.spec.recovery.checkpoint_every
        self._unwritten: dict[str, TaskSnapshot] = {}
        self._rounds: dict[str, int] = {}
        self._uploads: dict[str, _Upload] = {}
        """Each task's latest. Without it, rounds that keep failing would fill the disk."""
        self._write_at = math.inf
        self._begin_at = record.submitted_at + self._interval
        self._waiters: dict[str, _Waiter] = {}
        self._hopeless: set[str] = set()
        """The tasks that have waited for a checkpoint in vain, and are not to wait again."""

    @property
    def latest(self) -> Checkpoint | None:
        return self.kept[-1] if self.kept else None

    @property
    def snapshots(self) -> Mapping[str, TaskSnapshot]:
        return self.kept[-1].snapshots if self.kept else {}

    def stragglers(self) -> dict[str, Placement]:
        """Instances that have moved on, and still owe a snapshot."""
        owed = (each for region in self.regions for each in region.awaited.items())
        return {name: at for name, at in owed if at != self._record.tasks[name].placement}

    def files_in_use(self) -> set[str]:
        unwritten = Checkpoint(0, 0.0, self._unwritten)
        named = (checkpoint.files for checkpoint in (*self.kept, unwritten))
        return set[str]().union(*named, *(each.needs for each in self._uploads.values()))

    def settled_rounds(self) -> dict[str, int]:
        """A live task may yet build on any file of keyed state that it began after this round."""
        saved = self.latest.rounds if self.latest else {}
        begun = {name: upload.round - 1 for name, upload in self._uploads.items()}
        live = (name for name, task in self._record.tasks.items() if task.live)
        return {name: max(saved.get(name, 0), begun.get(name, 0)) for name in live}

    def problem(self, now: float) -> str | None:
        """Why some tasks are not being saved."""
        for region in self.regions:
            if problem := region.unsaveable or (region.running and region.problem):
                return problem
            if (waited := now - region.began_at) > self._patience and (late := region.laggards()):
                return f"waiting for {listing(late, 3)} for {format_duration(round(waited))}"
        return None

    def deadlock(self, now: float) -> str | None:
        deadlocks = (region.deadlock(now, self._patience) for region in self.regions)
        return next(filter(None, deadlocks), None)

    def awaits(self, name: str, epoch: int, round: int) -> bool:
        region = self.region_of.get(name)
        awaited = region.awaited.get(name) if region and region.round.number == round else None
        return awaited is not None and awaited.epoch == epoch

    def on_keyed_upload(self, name: str, round: int, needs: Collection[str]) -> None:
        self._uploads[name] = _Upload(round, needs)

    def on_store_error(self, name: str, round: int, error: str) -> None:
        """The runner will report the failure, but only we know its cause."""
        self.region_of[name].store_errors[name] = round, error

    def collect(self, now: float) -> None:
        """Closes rounds, and makes a checkpoint of the complete ones."""
        for region in self.regions:
            if region.round.open and region.collect(now):
                self._unwritten |= region.snapshots
                self._rounds |= dict.fromkeys(region.snapshots, region.round.number)
                self._write_at = min(self._write_at, now + self._interval)
        collecting = any(region.awaited for region in self.regions)
        if self._unwritten and (not collecting or self._waiters or now >= self._write_at):
            rounds = dict(self.latest.rounds) if self.latest else {}
            rounds |= {name: self._rounds[name] for name in self._unwritten}
            snapshots = {**self.snapshots, **self._unwritten}
            new = Checkpoint(self._record.last_checkpoint + 1, now, snapshots, rounds)
            self._keep([*self.kept, new][-KEPT:])
            uploads = self._uploads.items()
            self._uploads = {name: up for name, up in uploads if up.round > rounds.get(name, 0)}
            self._unwritten, self._write_at = {}, math.inf

    def begin(self, now: float) -> None:
        """Opens the rounds that are due. Regions go in step, so that they share the writes."""
        self._begin_at = min(self._begin_at, now + self._interval)  # the clock may have gone back
        waited_for = {
            self.region_of[name]: waiter.last_round for name, waiter in self._waiters.items()
        }
        due = [
            region
            for region in (self.regions if now >= self._begin_at else waited_for)
            if not region.round.open
            and (
                region.is_due(now)
                or (region in waited_for and region.owes(waited_for[region], now))
            )
        ]
        hurried = (each for each in self.regions if not each.round.open and each.is_hurried(now))
        self._open(dict.fromkeys([*due, *hurried]), now, halt=False)

    def halt(self, now: float) -> None:
        """Opens the rounds that end in a stop, in place of any others."""
        self._open([each for each in self.regions if not _is_halting(each)], now, halt=True)

    def obstacle_to_halting(self, now: float) -> str | None:
        if name := self._record.unresumable_task():
            return (
                f'task "{name}" has a command or a connection that would end with it, '
                "so the job can only be cancelled"
            )
        for region in self.regions:
            refused = region.round.halt and not region.round.open
            if obstacle := region.unsaveable or (refused and region.problem):
                return obstacle
            patience = region.round.patience
            if _is_halting(region) and (stuck := region.stuck_tasks(patience)):
                return f'task "{stuck[0]}" reached no safe point within {format_duration(patience)}'
            if _is_halting(region) and (standstill := region.standstill(now)):
                return standstill
        return None

    @property
    def halted(self) -> bool:
        """Whether every region that can be saved has been saved, and goes no further."""
        return not self._unwritten and all(
            _is_halting(region) and not region.awaited
            for region in self.regions
            if region.running and not region.is_incomplete(self.snapshots)
        )

    def secure(self, name: str, now: float) -> bool:
        """Whether the task's result may be released, or its commit allowed.

        That is so once no restart would undo it, so this asks for an early round. It is also so
        once no checkpoint is coming, since to wait might then be to wait for ever.
        """
        waiter = self._waiters.setdefault(name, _Waiter(now, self._record.last_round))
        is_saved = self._is_saved(name)
        if not is_saved and self._is_hopeless(name, waiter, now):
            self._hopeless.add(name)
        if settled := is_saved or name in self._hopeless:
            del self._waiters[name]
        return settled

    def exemption(self, name: str, now: float) -> str | None:
        """Why the task may commit without a checkpoint."""
        return self.region_of[name].exemption(now, self._patience)

    def stable_round_for(self, name: str, now: float) -> int:
        """A checkpoint that is merely late holds the task back, for as long as that takes."""
        if self.exemption(name, now):
            return self._record.last_round + 1
        if not self.latest or self._rests_on_a_late_result(name, now):
            return 0
        return self.latest.rounds.get(name, 0)

    def abandon(self, names: Collection[str], now: float) -> None:
        """Closes the rounds of these tasks, which make up whole regions."""
        for region in {self.region_of[name] for name in names}:
            region.abandon(now)
        for name in names:
            self._unwritten.pop(name, None)
            self._waiters.pop(name, None)
            self._hopeless.discard(name)

    def narrow_to(self, snapshots: Mapping[str, TaskSnapshot]) -> None:
        """Makes sure that no later restart goes back to a snapshot which this one has given up."""
        if self.latest and self.snapshots.keys() - snapshots.keys():
            rounds = {
                name: round for name, round in self.latest.rounds.items() if name in snapshots
            }
            number = self._record.last_checkpoint + 1
            self._keep([Checkpoint(number, self.latest.at, dict(snapshots), rounds)])

    def forget_unreadable(self) -> bool:
        """Drops the checkpoints that did not load. Says whether the latest was among them."""
        named = self._record.checkpoints[-1:]
        self._keep(self.kept)
        return named != self._record.checkpoints[-1:]

    def discard_damaged(self, name: str, snapshot: TaskSnapshot) -> None:
        self._keep([each for each in self.kept if each.snapshots.get(name) != snapshot])

    def _open(self, regions: Iterable[Region], now: float, *, halt: bool) -> None:
        if ready := [region for region in regions if region.can_begin(self.snapshots)]:
            self._record.begin_round()
            if now >= self._begin_at:  # or a region that is always in a hurry would starve the rest
                self._begin_at = now + self._interval
        for region in ready:
            region.begin(self._record.last_round, now, self._patience, halt=halt)

    def _keep(self, checkpoints: list[Checkpoint]) -> None:
        self.kept = checkpoints
        self._record.keep_checkpoints([each.number for each in checkpoints])

    def _is_saved(self, name: str) -> bool:
        record, region = self._record, self.region_of[name].tasks
        finished = {each for each, snapshot in self.snapshots.items() if snapshot.finished}
        if record.has_finished([name]):
            return name in finished or record.has_finished(region)
        committing = name in self.snapshots and self.snapshots[name].committing
        return committing and all(each in finished or record.tasks[each].live for each in region)

    def _rests_on_a_late_result(self, name: str, now: float) -> bool:
        """Whether a restart would discard the task's snapshot, since a result is not yet saved.

        A result that no round will save is not waited for.
        """
        record = self._record
        if not record.released:
            return False
        snapshots = record.with_finished_regions(self.snapshots)
        never_saved = [
            each
            for each in record.unsaved_results(snapshots)
            if self.exemption(each, now) or self.region_of[each].is_incomplete(self.snapshots)
        ]
        return name not in record.standing_snapshots(snapshots, excused=never_saved)

    def _is_hopeless(self, name: str, waiter: _Waiter, now: float) -> bool:
        region = self.region_of[name]
        if region.unsaveable or region.is_incomplete(self.snapshots):
            return True
        if not region.round.open:
            return region.problem_lasts and region.round.number > waiter.last_round
        if now <= max(waiter.at, region.began_at) + self._patience:
            return False
        # A restart can take a result back, but not a commit.
        if self._record.has_finished([name]):
            return bool(region.laggards())
        return bool(region.stuck_tasks(self._patience))


def _is_halting(region: Region) -> bool:
    return region.round.open and region.round.halt

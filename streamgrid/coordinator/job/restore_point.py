"""Which tasks a restart takes back, to where, and whether it safely can. No I/O."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from streamgrid.coordinator.job.job_record import Checkpoint, JobRecord
from streamgrid.errors import StreamgridError
from streamgrid.protocol.checkpoints import TaskSnapshot


class CannotRestoreError(StreamgridError):
    pass


class RestorePoint(NamedTuple):
    tasks: set[str]
    """Those that go back. The others carry on."""
    snapshots: dict[str, TaskSnapshot]
    """All that still stand, whether or not their tasks go back."""


def restore_point(
    record: JobRecord,
    checkpoint: Checkpoint | None,
    culprits: Iterable[str],
    emptied: str | None = None,
) -> RestorePoint:
    """The culprits' regions go back, and so does any region that has used a result which they undo.

    A region that has finished stays finished. Task `emptied` has lost its output unpublished, so
    its region goes back to the beginning.
    """
    snapshots = record.with_finished_regions(checkpoint.snapshots if checkpoint else {})
    if emptied:
        if record.ancestors:
            raise CannotRestoreError(f"its beginning was in job {record.ancestors[-1]}")
        region = record.spec.in_regions_of([emptied])
        snapshots = {name: snapshot for name, snapshot in snapshots.items() if name not in region}
    point = _spread(record, snapshots, record.spec.in_regions_of(culprits))
    for name in filter(point.tasks.__contains__, record.tasks):
        snapshot = point.snapshots.get(name)
        if (
            record.tasks[name].may_commit
            and name != emptied
            and not (snapshot and (snapshot.committing or snapshot.finished))
        ):
            raise CannotRestoreError(
                f'task "{name}" may have committed its output, which no intact checkpoint records'
            )
        saved_in = checkpoint.rounds.get(name, 0) if checkpoint and snapshot else 0
        if saved_in < record.stable_rounds.get(name, 0) and not (snapshot and snapshot.finished):
            raise CannotRestoreError(_why_unprotected(record, name))
    if record.ancestors and not checkpoint:
        raise CannotRestoreError(
            f"the state that it took from job {record.ancestors[-1]} is damaged"
        )
    return point


def _spread(
    record: JobRecord, snapshots: Mapping[str, TaskSnapshot], tasks: set[str]
) -> RestorePoint:
    standing = record.standing_snapshots(snapshots, excused=record.tasks.keys() - tasks)
    undone = record.unsaved_results(standing) & tasks
    users = {
        name
        for name, spec in record.spec.tasks.items()
        if record.tasks[name].home and not undone.isdisjoint(spec.needs.values())
    }
    if users <= tasks:
        return RestorePoint(tasks, standing)
    return _spread(record, snapshots, tasks | record.spec.in_regions_of(users))


def _why_unprotected(record: JobRecord, name: str) -> str:
    region = next(each for each in record.spec.regions() if name in each)
    for other in region:
        if why_unsaveable := record.spec.tasks[other].why_unsaveable:
            return (
                f'task "{other}" {why_unsaveable}, and "{name}" cannot take back what it has done'
            )
    return f'task "{name}" cannot take back what it has done since any intact checkpoint'

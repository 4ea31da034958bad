"""Carrying one job's saved state into a new job, whose pipeline may differ. No I/O."""

from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from streamgrid.coordinator.job.endless_jobs import (
    takers,
)
from streamgrid.coordinator.job.job_record import Checkpoint, JobRecord, TaskRecord
from streamgrid.coordinator.job.rescale import (
    CannotRescaleError,
    deal,
    instances_by_group,
    is_rescaled,
)
from streamgrid.coordinator.job.restore_point import CannotRestoreError, restore_point
from streamgrid.errors import RequestError, suggest
from streamgrid.protocol.checkpoints import TaskSnapshot
from streamgrid.protocol.job_spec import JobSpec


def check_resumable(old: JobRecord) -> None:
    if old.resumable and old.state.ended:
        return
    if not old.state.ended:
        cause = f"it is still {old.state}; stop it first"
    elif old.resumed_as:
        cause = f"job {old.resumed_as} has taken over its state; resume that one"
    else:
        cause = f"it has ended ({old.state}), and no checkpoint of it is kept"
    raise RequestError(f"cannot resume job {old.id}: {cause}")


def restore_into(
    old: JobRecord, checkpoint: Checkpoint | None, new: JobRecord, drop: Collection[str]
) -> tuple[JobRecord, Checkpoint]:
    """Returns `new` with all that `old` kept, by task name, and its first checkpoint.

    Raises RequestError, changing nothing, if that would lose state which `drop` does not name.
    """
    known = {*map(old.spec.group_of, old.spec.tasks)}
    for name in drop:
        if name not in known:
            raise RequestError(f'job {old.id} has no task "{name}"; {suggest(name, known)}')
    try:
        if old.last_checkpoint and not checkpoint:
            raise CannotRestoreError("its checkpoints are damaged")
        saved = restore_point(old, checkpoint, old.tasks).snapshots
    except CannotRestoreError as error:
        way_out = f"`streamgrid cancel --discard {old.id}` clears it away"
        raise RequestError(f"cannot resume job {old.id}: {error}; {way_out}") from None
    before, after, started = old.spec, new.spec, {*map(old.spec.group_of, saved)}
    saved = {name: each for name, each in saved.items() if before.group_of(name) not in drop}
    dealt, refusals = _rescaled(saved, before, after)
    rescaled = {*map(after.group_of, dealt), *refusals}
    saved = {name: each for name, each in saved.items() if before.group_of(name) not in rescaled}
    snapshots = dealt | {
        name: snapshot for name, snapshot in saved.items() if _is_same(name, before, after)
    }
    if problems := [
        *refusals.values(),
        *dict.fromkeys(_losses(saved, before, after)),
        *_dead_ends(snapshots, before, after, started),
    ]:
        raise RequestError(
            "\n  ".join([f"cannot resume job {old.id} with this pipeline:", *problems])
        )

    homes = {name: old.tasks[name].home for name in snapshots if name in old.tasks}
    tasks = {name: TaskRecord.restored(snapshots.get(name), homes.get(name)) for name in new.tasks}
    dropped = (name for name in takers(old) if name not in snapshots)
    fed = {*map(before.group_of, before.downstream([*dropped, *old.orphan_carriers]))}
    taken_at = checkpoint.at if checkpoint else new.submitted_at
    first = Checkpoint(old.last_checkpoint + 1, taken_at, snapshots)
    resumed = replace(
        new,
        tasks=tasks,
        warnings=[*_discontinuities(snapshots, before, after)],
        endless=[name for name in old.endless if name in snapshots],
        orphan_carriers=[
            name for name in snapshots if after.group_of(name) in fed and tasks[name].live
        ],
        stable_rounds={name: 0 for name in old.stable_rounds if name in snapshots},
        released=old.standing_results(snapshots),
        ancestors=[old.checkpoint_folder, old.id],
        temporary_files=old.temporary_files,
        last_round=old.last_round,
        last_checkpoint=first.number,
        checkpoints=[first.number],
    )
    old.pass_state_to(new.id)
    return resumed, first


def _rescaled(
    saved: Mapping[str, TaskSnapshot], old: JobSpec, new: JobSpec
) -> tuple[dict[str, TaskSnapshot], dict[str, str]]:
    """The snapshots of the tasks that now have other instances, and why some cannot have them."""
    dealt: dict[str, TaskSnapshot] = {}
    refusals, after = {}, instances_by_group(new)
    for group, before in instances_by_group(old).items():
        if group in after and is_rescaled(before, after[group]):
            try:
                dealt |= deal(saved, before, after[group])
            except CannotRescaleError as error:
                way_out = _way_out(next(iter(before)), "change that back", old)
                refusals[group] = f'task "{group}" {error}; {way_out}'
    return dealt, refusals


def _streams(spec: JobSpec) -> set[tuple[str, str]]:
    """The pairs of tasks that streams join, by their names in the pipeline."""
    pairs = ((source, name) for name, task in spec.tasks.items() for source in task.inputs)
    own = {(group, group) for group in map(spec.group_of, spec.tasks)}
    return own | {(spec.group_of(source), spec.group_of(name)) for source, name in pairs}


def _is_same(name: str, old: JobSpec, new: JobSpec) -> bool:
    return name in new.tasks and new.tasks[name].uses == old.tasks[name].uses


def _losses(saved: Mapping[str, TaskSnapshot], old: JobSpec, new: JobSpec) -> Iterator[str]:
    for name, snapshot in saved.items():
        if name not in new.tasks and snapshot.handles:
            way_out = _way_out(name, "put it back", old)
            yield f'task "{name}" has saved state, but is gone; {way_out}'
        elif (
            name in new.tasks
            and not _is_same(name, old, new)
            and (snapshot.handles or snapshot.finished)
        ):
            was = f"was saved as {old.tasks[name].uses}, but now uses {new.tasks[name].uses}"
            yield f'task "{name}" {was}; {_way_out(name, "change it back", old)}'


def _dead_ends(
    snapshots: Mapping[str, TaskSnapshot], old: JobSpec, new: JobSpec, started: Collection[str]
) -> Iterator[str]:
    """Streams that would flow into a task which takes no more input, or never flow at all."""
    streams = _streams(old)
    for name, task in new.tasks.items():
        snapshot, undo = snapshots.get(name), "remove that input"
        for source in task.inputs:
            is_old = ((group := new.group_of(source)), new.group_of(name)) in streams
            if is_old and (group not in started or (snapshot and source in snapshots)):
                continue  # both ends are as they were
            if snapshot and (snapshot.finished or snapshot.committing):
                problem = f'task "{name}" has finished its input, and would not read "{source}"'
                yield f"{problem}; {_way_out(name, undo, new)}"
            elif (
                source in snapshots and snapshots[source].finished and not _keeps(name, source, new)
            ):
                problem = f'task "{name}" would get no input: "{source}" has nothing left to send'
                yield f"{problem}; {_way_out(source, undo, new)}"


def _discontinuities(
    snapshots: Mapping[str, TaskSnapshot], old: JobSpec, new: JobSpec
) -> Iterator[str]:
    """Where the new job's output will not be what a fresh run of its pipeline would give."""
    streams = _streams(old)
    for name, task in new.tasks.items():
        snapshot, was = snapshots.get(name), old.tasks.get(name)
        if snapshot and snapshot.finished and was and task.options != was.options:
            yield f'task "{name}" had finished, so its new options have no effect'
        for source in task.inputs:
            if _keeps(name, source, new):
                continue
            is_old = (new.group_of(source), new.group_of(name)) in streams
            if (
                source in snapshots
                and snapshots[source].counters.bytes_out
                and not (snapshot and is_old)
            ):
                yield f'task "{name}" gets only what "{source}" has yet to send'
            elif source not in snapshots and snapshot and snapshot.counters.bytes_in:
                yield f'task "{name}" keeps what it has had, and gets all of "{source}" after that'


def _keeps(name: str, source: str, spec: JobSpec) -> bool:
    return spec.tasks[source].wiring.rejects == name


def _way_out(name: str, undo: str, spec: JobSpec) -> str:
    if spec.tasks[name].inputs:
        cost = "lose all that it has taken in"
    else:
        cost = "start from the beginning, so that its consumers get the first part twice"
    return f"{undo}, or pass --drop-state {spec.group_of(name)} to {cost}"

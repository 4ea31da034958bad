"""Deals a task's saved state out anew, for a job that resumes with other instances. No I/O.

Records go to instances by their key's hash, so each new instance has a claim on some keys of every
old one. It is given all of their states, and takes what is its own as it reads them.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_

from streamgrid.pipeline.task_types import CUT, JOIN, MAP, MERGING, PART_OF
from streamgrid.protocol.checkpoints import Inheritance, TaskSnapshot
from streamgrid.protocol.job_spec import JobSpec, TaskSpec, Wiring
from streamgrid.protocol.status import Counters


class CannotRescaleError(Exception):
    """Its text follows the task's name in a sentence."""


def instances_by_group(spec: JobSpec) -> dict[str, dict[str, TaskSpec]]:
    groups: dict[str, dict[str, TaskSpec]] = {}
    for name, task in spec.tasks.items():
        groups.setdefault(spec.group_of(name), {})[name] = task
    return groups


def is_rescaled(old: Mapping[str, TaskSpec], new: Mapping[str, TaskSpec]) -> bool:
    """Takes a task's instances, with their helpers, in the old job and in the new."""
    before, after = _main(old)[0], _main(new)[0]
    is_other = old.keys() != new.keys() or before.wiring.key != after.wiring.key
    return before.uses == after.uses and is_other


def deal(
    saved: Mapping[str, TaskSnapshot], old: Mapping[str, TaskSpec], new: Mapping[str, TaskSpec]
) -> dict[str, TaskSnapshot]:
    """Returns a snapshot for each new instance. Raises CannotRescaleError."""
    if not (own := {name: saved[name] for name in old if name in saved}):
        return {}
    main = [name for name, task in new.items() if not _is_helper(task)]
    results = [each.result for name, each in own.items() if not _is_helper(old[name])]
    if any(each.committing for each in own.values()) or any(results) != all(results):
        raise CannotRescaleError("has begun to finish, so its instances must stay as they are")
    counters = [each.counters for name, each in own.items() if not _is_helper(old[name])]
    access = reduce(and_, (each.counters.access for each in own.values()))
    inheritance, result = _inheritance(own, old, _main(new)[0]), next(iter(results), None)
    return {
        name: TaskSnapshot(
            _total(counters) if name == main[0] else Counters(access=access),
            result=result,
            inherited=inheritance if name in main else None,
        )
        for name in new
    }


def _inheritance(
    own: Mapping[str, TaskSnapshot], old: Mapping[str, TaskSpec], new: TaskSpec
) -> Inheritance | None:
    if not any(each.handles for each in own.values()):
        return None
    before = _main(old)[0].wiring
    if any(
        each.state and not (each.divisible or old[n].uses in MERGING) for n, each in own.items()
    ):
        raise CannotRescaleError(
            "has state that was shared out by another parallelism or key, and is not keyed state, "
            "so it cannot be dealt out anew"
        )
    earlier = next((each.inherited for each in own.values() if each.inherited), None)
    key, count = (earlier.key, len(earlier.shares)) if earlier else (before.key, before.parallelism)
    if new.uses != MAP:
        _check_keys(key, count, new.wiring)
    in_order = sorted(own, key=lambda name: (_is_helper(old[name]), old[name].wiring.index))
    return earlier or Inheritance(tuple(own[name].shares[0] for name in in_order), key)


def _check_keys(key: Sequence[str], count: int, after: Wiring) -> None:
    """The state was shared out among `count` instances by `key`."""
    if (count > 1 and not key) or (after.parallelism > 1 and not after.key):
        raise CannotRescaleError("has keyed state, and no key by which to deal that out")
    if key and after.key and key != after.key:
        raise CannotRescaleError(
            f"has state that was shared out by another key, ({', '.join(key)}) and not "
            f"({', '.join(after.key)}). To keep it, resume with one instance and no key, and stop "
            "the job again before you set the new key"
        )


def _is_helper(task: TaskSpec) -> bool:
    return task.uses in (*PART_OF, CUT, JOIN)


def _main(instances: Mapping[str, TaskSpec]) -> list[TaskSpec]:
    return [task for task in instances.values() if not _is_helper(task)] or [*instances.values()]


def _total(counters: Sequence[Counters]) -> Counters:
    return Counters(
        bytes_in=sum(each.bytes_in for each in counters),
        bytes_out=sum(each.bytes_out for each in counters),
        rejected=sum(each.rejected for each in counters),
        late=sum(each.late for each in counters),
        lateness=max(each.lateness for each in counters),
        warnings=tuple(warning for each in counters for warning in each.warnings),
        warned=sum(each.warned for each in counters),
        access=reduce(and_, (each.access for each in counters)),
        guarded=sum(each.guarded for each in counters),
    )

"""The task types that a worker will run: its `--allow`, and its token's."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from streamgrid.errors import ConfigError, listing, suggest
from streamgrid.pipeline.task_types import PART_OF, PASSING_ON, RUNNING_CODE, USING_FILES
from streamgrid.protocol.job_spec import TaskSpec

Allowed = Sequence[str] | None
"""Patterns of task types. None allows every type."""


def refusal(allowed: Allowed, task: TaskSpec) -> str | None:
    """What to say of a worker that will not run `task`."""
    uses = PART_OF.get(task.uses, task.uses)
    if uses in USING_FILES and not takes_files(allowed):
        return f"cannot run {uses}, since only a worker that allows map or exec takes a job's files"
    if allowed is None or uses in PASSING_ON or _matches(allowed, uses):
        return None
    return f"does not allow {uses}, but only {listing(allowed) or 'what its token does not'}"


def common(one: Allowed, other: Allowed) -> tuple[str, ...] | None:
    """The patterns of either list that the other list covers."""
    if one is None or other is None:
        either = other if one is None else one
        return None if either is None else tuple(either)
    covered = (each for each in (*one, *other) if _matches(one, each) and _matches(other, each))
    return tuple(dict.fromkeys(covered))


def runs_code(task: TaskSpec, builtins: Collection[str]) -> bool:
    """Whether the task may do anything at all with its job's files and its secrets."""
    return task.uses in RUNNING_CODE or task.uses not in (*builtins, *PART_OF, *PASSING_ON)


def uses_files(task: TaskSpec, builtins: Collection[str]) -> bool:
    return task.uses in USING_FILES or runs_code(task, builtins)


def takes_files(allowed: Allowed) -> bool:
    """Whether to give a worker a job's files, which could replace any module that it imports."""
    if allowed is None or any(":" in pattern for pattern in allowed):
        return True
    return any(_matches(allowed, uses) for uses in RUNNING_CODE)


def check(allowed: Sequence[str], known: Collection[str]) -> None:
    """Raises ConfigError for a pattern that could never match."""
    for pattern in allowed:
        if ":" not in pattern and not any(fnmatchcase(uses, pattern) for uses in known):
            raise ConfigError(
                f'there is no task type "{pattern}" to allow; {suggest(pattern, known)}'
            )


def _matches(allowed: Sequence[str], uses: str) -> bool:
    """Only a pattern with a colon lets in users' own code."""
    return any((":" in each) == (":" in uses) and fnmatchcase(uses, each) for each in allowed)

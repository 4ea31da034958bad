"""The jobs that a client token may run. The coordinator checks them, and each worker does again.

Everything here is a list of what is allowed, so that a task type, an option or a field that is
added later is refused until it has been listed.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import permutations

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields, replace

from streamgrid.errors import ConfigError, RequestError, listing
from streamgrid.pipeline.named_files import named_files, options_of
from streamgrid.pipeline.task_types import LIVE
from streamgrid.protocol import value_codec
from streamgrid.protocol.grants import ClientTerms, Grant, is_own_worker, lies_in, normal
from streamgrid.protocol.job_spec import NAME, JobSpec, TaskSpec

_OPTIONS = {
    "folder.read": {
        *("path", "exclude", "checksum", "watch", "settle", "remove_source"),
        *("itemize", "_notify", "_destinations", "_run"),
    },
    "folder.write": {"path", "delete", "max_delete", "dry_run"},
    "stdin": {"spool"},
    LIVE: {"max_lag", "cut_at", "max_backlog"},
    "file.write": {"path", "if_exists", "mode"},
}
_JOBS = (["folder.read", "folder.write"], ["stdin", "file.write"], ["stdin", LIVE, "file.write"])
_JOB_FIELDS = {"name", "tasks", "scheduler", "recovery", "max_rate", "max_time"}
_TASK_FIELDS = {
    *("uses", "options", "inputs", "worker", "via", "spool_server", "client"),
    *("movable", "checkpoint", "resumable", "replayable", "unsaveable_while"),
    *("deterministic", "max_lag"),
}
_SCHEDULERS = ("adaptive", "static")
_LEAST_CHECKPOINT_INTERVAL = 0.1
ONLY_COPIES = "it may only run `sync` and `pipe --output`"


def parse(texts: Iterable[str]) -> tuple[Grant, ...]:
    """Takes the values of `--grant`. Raises ConfigError."""
    grants = tuple(dict.fromkeys(map(_parse_one, texts)))
    for wide, narrow in permutations(grants, 2):
        is_inside = wide.worker == narrow.worker and lies_in(narrow.folder, [wide.folder])
        if is_inside and wide.writes and not narrow.writes:
            raise ConfigError(f"--grant {narrow} would not hold, since {wide} lets it be written")
    return grants


def confined(spec: JobSpec, token: str, grants: Sequence[Grant]) -> JobSpec:
    """Returns the job with the token's terms on each task. Raises RequestError."""
    tasks = {
        name: replace(task, client=ClientTerms.on(task.worker or "", token, grants))
        for name, task in spec.tasks.items()
    }
    spec = replace(spec, tasks=tasks)
    if problem := next(_job_problems(spec), None):
        granted = listing(map(str, grants))
        raise RequestError(f"client token {token} {problem}; its grants are {granted}")
    return spec


def refusal(task: TaskSpec) -> str | None:
    """What to say of the client token whose task this is, if it may not run it."""
    return next(_task_problems(task, task.client), None) if task.client else None


def set_beyond(value: Struct, allowed: Collection[str]) -> list[str]:
    """The names of the fields that are not allowed, and yet have more than their defaults."""
    return [
        field.name
        for field in fields(value)
        if field.name not in allowed
        and getattr(value, field.name)
        != (field.default if field.default_factory is NODEFAULT else field.default_factory())
    ]


def _parse_one(text: str) -> Grant:
    worker, _, folder = text.removesuffix(":ro").partition(":")
    if not (NAME.fullmatch(worker) and folder.startswith("/") and folder.isprintable()):
        raise ConfigError(f"--grant takes WORKER:/folder or WORKER:/folder:ro, and not {text!r}")
    if ".." in folder.split("/") or folder.endswith(":rw"):
        raise ConfigError(f'--grant {text} has ".." or ":rw" in it; leave that out')
    return Grant(worker, normal(folder), not text.endswith(":ro"))


def _job_problems(spec: JobSpec) -> Iterator[str]:
    tasks = list(spec.tasks.values())
    is_copy = [task.uses for task in tasks] in _JOBS
    chain = [(), *((name,) for name in spec.tasks)]
    if not is_copy or [task.inputs for task in tasks] != chain[:-1]:
        yield f"may not submit this job: {ONLY_COPIES}"
    for name in set_beyond(spec, _JOB_FIELDS):
        yield f"may not give a job {name}"
    if spec.scheduler.uses not in _SCHEDULERS or spec.scheduler.options != value_codec.encode({}):
        yield "may not choose a scheduler"
    if not spec.recovery.checkpoint_every >= _LEAST_CHECKPOINT_INTERVAL:
        yield f"may not make checkpoints more often than every {_LEAST_CHECKPOINT_INTERVAL}s"
    yield from filter(None, map(refusal, tasks))


def _task_problems(task: TaskSpec, terms: ClientTerms) -> Iterator[str]:
    if task.uses not in _OPTIONS:
        yield f"may not run {task.uses}: {ONLY_COPIES}"
        return
    for name in set_beyond(task, _TASK_FIELDS):
        yield f"may not give a task {name}"
    options = {key: value for key, value in options_of(task).items() if value is not None}
    for name in sorted(map(str, options.keys() - _OPTIONS[task.uses])):
        yield f"may not give {task.uses} the option {name:.80}"
    if not (task.worker and terms.folders):
        yield f"may not use worker {task.worker!r:.80}"
    is_at_home = is_own_worker(task.worker or "", terms.token)
    if (task.spool_server or task.uses == "stdin") and not (is_at_home and task.spool_server):
        yield "may send only its own machine's input, so leave out --from"
    if task.uses == LIVE and not is_at_home:
        yield "may keep a queue only on its own machine"
    if task.uses not in ("stdin", LIVE) and not (
        options.get("path") and isinstance(options["path"], str)
    ):
        yield f"must give {task.uses} a path"
    for _, path, writes in named_files(task.uses, options):
        usable = (each for each, may_write in terms.folders.items() if may_write or not writes)
        if not lies_in(path, usable):
            yield f"may not {'change' if writes else 'read'} {task.worker}:{path}"

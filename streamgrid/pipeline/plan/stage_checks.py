"""A stage is a task as it was written. These checks come before it becomes its instances."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from streamgrid.api.plan_hints import NO_TRAITS, DataKind, PlanHints, Traits
from streamgrid.errors import listing
from streamgrid.pipeline.yaml.parser import Place
from streamgrid.protocol.job_spec import TaskSpec
from streamgrid.records.expressions import field_names


class Stage(NamedTuple):
    spec: TaskSpec
    hints: PlanHints = PlanHints()
    parallelism: int = 1
    key: tuple[str, ...] = ()
    traits: Traits = NO_TRAITS
    skips: bool = False
    """A bad record is set aside, and does not fail the job."""
    rejects: str | None = None
    """The stage that writes its skipped and late records."""
    serves: str | None = None
    """The stage for which this one is the combiner, the cut or the join."""
    beside: str | None = None
    """For a cut or a join, the neighbour whose constraints it shares."""
    vias: Mapping[str, dict[str, str]] = {}
    """For each input that has a `via`, its labels."""
    deals: bool = False
    """The stage says which of its consumer's instances gets each record."""
    stands_for: str | None = None
    """The source whose name its consumer sees as the origin of its batches."""
    outputs_taken: Mapping[str, tuple[str, ...]] = {}
    """For each input that has several outputs, those that it takes."""

    def with_spec(self, **changes: object) -> "Stage":
        return self._replace(spec=replace(self.spec, **changes))


class Complain(Protocol):
    """Notes a problem, which follows the task's name in a sentence, at a place within the task."""

    def __call__(self, task: str, place: Place, problem: str, fix: Place | None = None) -> None: ...


def check_stages(stages: Mapping[str, Stage], complain: Complain) -> None:
    """Complains of edges and instances that cannot work. Producers come before their consumers."""
    gives: dict[str, DataKind | None] = {}
    for name, stage in stages.items():
        given = {gives[source] for source in stage.spec.inputs} - {None}
        passed = next(iter(given)) if stage.hints.passes and len(given) == 1 else None
        gives[name] = stage.hints.gives or passed
        for index, source in enumerate(stage.spec.inputs):
            if stages[source].rejects != name and (
                mismatch := _mismatch(stages, source, name, gives[source])
            ):
                complain(name, ("inputs", index), *mismatch)
        if stage.parallelism > 1 and (problem := _indivisible(stage, gives[name])):
            complain(name, ("parallelism",), problem)
        if problem := field_names.objection(stage.key):
            complain(name, ("key",), f"cannot use its key: {problem}")
        for option, source in stage.spec.needs.items():
            if stages[source].parallelism > 1:
                problem = f'needs "{source}", whose instances each have a result of their own'
                complain(name, ("needs", option), f"{problem}; join them in one more task")


def _mismatch(
    stages: Mapping[str, Stage], source: str, name: str, given: DataKind | None
) -> tuple[str, Place | None] | None:
    """Why `name` cannot take what `source` gives, and the `format` that would mend it, if any."""
    stage, fix = stages[name], None
    shares_records = stage.parallelism > 1 and stage.hints.takes != "bytes"
    if given == "bytes" and (stage.hints.takes == "records" or shares_records):
        problem, coder = f'takes records, but "{source}" sends bytes; ', "a decode"
        if stages[source].traits.reads_files:
            problem += f'set format on "{source}", or '
            fix = "tasks", source, "with", "format"
    elif given == "records" and stage.hints.takes == "bytes":
        problem, coder = f'takes bytes, but "{source}" sends records; ', "an encode"
        if stage.traits.writes_files:
            problem += "set its format, or "
            fix = "tasks", name, "with", "format"
    else:
        return None
    return f"{problem}put {coder} task between them, with format: lines, jsonl or csv", fix


def _indivisible(stage: Stage, gives: DataKind | None) -> str | None:
    by = stage.hints.groups_by
    if stage.hints.segmenting:
        return "deals its segments out in turn; remove key" if stage.key else None
    if "bytes" in (stage.hints.takes, gives):
        fix = "set segment, or " if stage.hints.could_segment else ""
        return f"works on a stream of bytes, which instances would jumble; {fix}remove parallelism"
    if by == ():
        return "has one group, which instances cannot share; set by, or remove parallelism"
    if stage.hints.needs_key and not stage.key:
        return "would answer for chance shares of its records; set key, or remove parallelism"
    if by and (strays := [field for field in stage.key if field not in by]):
        return f"would split its groups by {listing(strays)}; take the key from the fields in by"
    return None

"""What a built-in task tells the loader about itself, given its options."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

DataKind = Literal["bytes", "records"]


DEALT_BY = "instance"
"""The field in which a cutter names the instance that a record is for."""
UNMATCHED = "_unmatched"
"""The output for the records that match no route."""


class Segmenting(NamedTuple):
    """The tasks that go before and after several instances of one that works on segments."""

    cutter: str
    options: Mapping[str, Any]
    """The cutter's options."""
    joiner: str
    joining: Mapping[str, Any] = {}
    """The joiner's options."""


class Traits(NamedTuple):
    """What holds for a task whatever its options, and so is known even while those are faulty."""

    reads_files: bool = False
    """The task reads the files at `path` as `format` says. With `follow`, it never ends."""
    writes_files: bool = False
    """The task writes one file at `path` as `format` says, or with `roll` a series of files."""
    imports_function: bool = False
    """The option `function` names a user's module, which must be shipped with the job."""
    ships: str | None = None
    """This option names a file in the pipeline's folder, which must be shipped with the job."""
    comparer: str | None = None
    """The helper that compares its result with that of the task which its `verify` names."""
    speaks_to: str | None = None
    """The task holds a conversation with each consumer, which must be of this type."""
    listens_to: str | None = None
    """The task replies to its one input, which must be of this type."""
    record_key: "RecordKey | None" = None
    """The task has tables of its own, and merges the states that it inherits by itself."""


NO_TRAITS = Traits()


class PlanHints(NamedTuple):
    """The defaults are what is assumed of a user's task."""

    takes: DataKind | None = None
    gives: DataKind | None = None
    passes: bool = False
    """The task gives what it took, or some of that."""
    fields: tuple[str, ...] = ()
    """The fields that the task looks at."""
    groups_by: tuple[str, ...] | None = None
    """Records that agree in these fields must reach one instance."""
    needs_key: bool = False
    """Which records meet in an instance bears on the output, so the pipeline must say."""
    combiner: str | None = None
    """A task with the same options, which shrinks its input before that is shared out."""
    segmenting: Segmenting | None = None
    """The task works on one segment at a time, so it can move, and can have instances."""
    could_segment: bool = False
    """With `segment` set, the task could have instances."""
    writes_json: bool = False
    event_time: bool = False
    """The task keeps a watermark."""
    keeps_late: bool = False
    """Records may come too late for the task, and are then kept with its rejects."""
    begins_lineage: bool = False
    checkpoint: bool = True
    unsaveable_while: str = ""
    """When the task cannot be saved, as in "its command runs". No checkpoint waits for that."""
    replayable: bool = False
    """Running the job again loses and repeats nothing that this task reads or publishes."""
    resumable: bool = True
    """Another job can go on from where this task was stopped."""
    deterministic: bool = False
    """After a restart it sends the same bytes again, provided that it is given the same."""
    outputs: tuple[str, ...] = ()
    """Each record goes to one of these, which consumers name as `TASK.OUTPUT`."""
    secrets: tuple[str, ...] = ()
    """The secrets that the task asks for by name, beside those that stand for its options."""


RecordKey = Callable[[Mapping[str, Any], Sequence[str]], Callable[[str, Any], Any]]
"""Given a task's options and its `key`, says of a table's key what the key of its records is."""
ROLE, FOLDER, INPUTS = "<role>", "<folder>", "<inputs>"
HintsFactory = Callable[[Mapping[str, Any]], PlanHints]
"""A factory is given every option, and values under the keys above. It raises OptionError."""

"""A job's record changes only through its transitions, and each change is saved.

`Story.step` also checks, in every test of the state machine, that no decision is left unsaved.
"""

from collections.abc import MutableMapping, MutableSequence, MutableSet
from typing import get_args, get_origin

import msgspec
import pytest

from streamgrid.coordinator.job import job_record
from streamgrid.coordinator.job.job_record import JobRecord
from streamgrid.coordinator.job.machine import Save
from streamgrid.protocol.assignments import JobCleared, Phase
from streamgrid.protocol.status import Counters
from tests.testbed import ROOT
from tests.unit.coordinator.job.story import Story


def types_within(kind):
    """This type, and those that it holds, as far as job_record.py declares them."""
    yield get_origin(kind) or kind
    is_ours = getattr(kind, "__module__", None) == job_record.__name__
    for each in [f.type for f in msgspec.structs.fields(kind)] if is_ours else get_args(kind):
        yield from types_within(each)


def test_a_record_holds_nothing_that_another_module_could_change():
    """So an assignment fails as it runs, and mypy refuses to change a collection."""
    for kind in types_within(JobRecord):
        if isinstance(kind, type):
            assert not issubclass(kind, MutableMapping | MutableSequence | MutableSet), kind
            assert not issubclass(kind, msgspec.Struct) or kind.__struct_config__.frozen, kind


def test_no_other_module_of_the_coordinator_forces_a_field():
    modules = (ROOT / "streamgrid/coordinator").rglob("*.py")
    forcing = [each.name for each in modules if "setattr" in each.read_text("utf-8")]
    assert forcing == ["job_record.py"]


def test_any_transition_is_saved_at_the_next_step_and_only_then():
    story = Story().start()
    story.job.record.mark_endless("read")
    assert story.step()[0] == Save()
    story.job.record.mark_endless("read")
    assert story.step() == []


def test_counters_cause_no_save():
    story = Story().start()
    assert story.report("a", "read", Phase.RUNNING, counters=Counters(0, 7)) == []
    assert story.job.record.tasks["read"].counters.bytes_out == 7


def test_files_that_were_removed_are_saved_with_the_end_of_the_job():
    story = Story().start()
    story.report("b", "write", Phase.RUNNING, temporary_files=("/staged",))
    story.job.cancel()
    story.step()
    story.job.on_cleared("b", JobCleared("id", ("/staged",)))
    assert story.step() == []
    story.step(after=10)
    assert msgspec.msgpack.decode(story.saved, type=JobRecord).temporary_files == {}


@pytest.mark.parametrize("key", ["move", "heirs", "floors"])
def test_renamed_fields_keep_their_stored_names_and_the_revision_is_not_stored(key):
    stored = msgspec.msgpack.decode(Story().start().saved)
    assert key in stored
    assert "revision" not in stored

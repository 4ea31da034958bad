"""Which saved states can be dealt out to other instances, and what each of those is given."""

import pytest
from msgspec.structs import replace

from streamgrid.coordinator.job.rescale import CannotRescaleError, deal, is_rescaled
from streamgrid.protocol.checkpoints import KeyedHandle, StateHandle, TaskSnapshot
from streamgrid.protocol.job_spec import TaskSpec, Wiring
from streamgrid.protocol.status import Counters

SMALL = StateHandle(1, 0, b"x")


def instances(count, key=("user",), uses="mine:count"):
    return {
        f"count.{index}": TaskSpec(uses, b"", wiring=Wiring("count", index, count, key))
        for index in range(count)
    }


def saved_by(tasks, **fields):
    def snapshot(name):
        keyed = KeyedHandle((StateHandle(1, 0, file=f"{name}.1-1.log"),))
        return TaskSnapshot(Counters(bytes_in=10, rejected=1), **{"keyed": keyed} | fields)

    return {name: snapshot(name) for name in tasks}


def test_only_another_count_or_key_of_the_same_task_is_a_rescale():
    assert is_rescaled(instances(2), instances(3))
    assert is_rescaled(instances(2), instances(2, ("page",)))
    assert not is_rescaled(instances(2), instances(2))
    assert not is_rescaled(instances(2), instances(3, uses="mine:other"))


def test_each_instance_is_given_every_share_in_order_and_the_first_has_the_counts():
    old = dict(sorted(instances(11).items()))
    dealt = deal(saved_by(old), old, instances(2))
    for snapshot in dealt.values():
        assert [each.file for each in snapshot.handles] == [f"count.{n}.1-1.log" for n in range(11)]
        assert snapshot.inherited.key == ("user",)
    counts = [(each.counters.bytes_in, each.counters.rejected) for each in dealt.values()]
    assert counts == [(110, 11), (0, 0)]


def test_a_second_rescale_before_any_checkpoint_deals_out_the_first_shares():
    first = deal(saved_by(instances(2)), instances(2), instances(1, ()))
    assert deal(first, instances(1, ()), instances(3))["count.2"].shares == first["count.0"].shares
    with pytest.raises(CannotRescaleError, match="another key"):
        deal(first, instances(1, ()), instances(3, ("page",)))


def test_a_task_without_state_may_change_its_key():
    dealt = deal(saved_by(instances(2), keyed=None), instances(2), instances(3, ("page",)))
    assert [each.inherited for each in dealt.values()] == [None] * 3


def test_a_watermark_can_be_dealt_out():
    dealt = deal(saved_by(instances(2), state=SMALL, divisible=True), instances(2), instances(3))
    assert [share.state for share in dealt["count.2"].shares] == [SMALL] * 2


@pytest.mark.parametrize(
    ("old", "fields", "new", "problem"),
    [
        (instances(2), {"state": SMALL}, instances(3), "is not keyed state"),
        (instances(2), {}, instances(2, ("page",)), "another key"),
        (instances(2, ()), {}, instances(1), "no key"),
        (instances(1), {}, instances(2, ()), "no key"),
        (instances(2), {"committing": True}, instances(3), "begun to finish"),
    ],
)
def test_what_cannot_be_dealt_out_is_refused(old, fields, new, problem):
    with pytest.raises(CannotRescaleError, match=problem):
        deal(saved_by(old, **fields), old, new)


def test_instances_must_all_have_finished_or_none():
    saved = saved_by(old := instances(2), keyed=None, result=b"\xc0")
    assert all(each.finished for each in deal(saved, old, instances(3)).values())
    saved["count.1"] = replace(saved["count.1"], result=None)
    with pytest.raises(CannotRescaleError, match="begun to finish"):
        deal(saved, old, instances(3))


@pytest.mark.parametrize("key", [(), ("page",)])
def test_map_needs_no_key(key):
    old = instances(2, (), "map")
    dealt = deal(saved_by(old, keyed=None, state=SMALL), old, instances(3, key, "map"))
    assert [share.state for share in dealt["count.2"].shares] == [SMALL] * 2

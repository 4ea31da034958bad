"""What `map` takes over from its earlier instances."""

from types import SimpleNamespace

import pytest

from streamgrid.api.record_context import Inherited
from streamgrid.records.batch import JsonLines, Values
from streamgrid.records.partitioning import Partitioner
from streamgrid.tasks.records import map_state

ROWS = [{"user": f"u{n % 5}", "n": n} for n in range(30)]


def instance(states=None, index=0, parallelism=1, key=()):
    partitioner = Partitioner(key, parallelism)
    return SimpleNamespace(
        state={},
        inherited=states and Inherited(states, key),
        lineage=3,
        index=index,
        parallelism=parallelism,
        key_fields=key,
        owns=lambda value: partitioner.index_of(value) == index,
    )


def rescaled(states, parallelism, key=()):
    instances = [instance(states, index, parallelism, key) for index in range(parallelism)]
    for ctx in instances:
        map_state.take_over(ctx)
    return instances


def midway():
    """The states of three instances, of which two are in the middle of a batch."""
    text = b"".join(b'{"user":"u%d","n":%d}\n' % (n % 5, n) for n in range(20, 30))
    first, second = instance(), instance()
    map_state.leave(first, Values(ROWS[:20], "a", range(20)))
    map_state.leave(second, JsonLines.of(text))
    return [first.state, {"returned": True}, second.state]


def rows_left(ctx):
    batches = [*iter(lambda: map_state.take_left(ctx), None)]
    assert not batches or ctx.lineage is None
    return [row for batch in batches for row in batch.decoded()]


@pytest.mark.parametrize("key", [(), ("user",)])
@pytest.mark.parametrize("counts", [[1], [2], [5], [5, 2]])
def test_each_record_that_was_under_way_goes_to_one_instance(counts, key):
    states = midway()
    for count in counts:
        instances = rescaled(states, count, key)
        states = [ctx.state for ctx in instances]
    shares = [*map(rows_left, instances)]
    assert sorted((row for share in shares for row in share), key=lambda row: row["n"]) == ROWS
    for ctx, share in zip(instances, shares, strict=True):
        assert not key or all(ctx.owns(row["user"]) for row in share)


def test_a_function_that_has_dropped_everything_is_still_reported_once():
    silent = [{"dropped": 2}, {"dropped": 3}]
    assert [ctx.state.get("dropped") for ctx in rescaled(silent, 3)] == [5, None, None]
    assert not any("dropped" in ctx.state for ctx in rescaled([*silent, {"returned": True}], 3))
